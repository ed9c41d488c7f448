"""Inference with trained models: predictors, the video pipeline, their backends and their results."""
