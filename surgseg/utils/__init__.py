"""Helpers that are not specific to segmentation. No module here imports from another surgseg package."""
