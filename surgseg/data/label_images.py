"""Exports `Legend`, with which a custom data set reads its label images."""

from surgseg.annotations.legend import Legend

__all__ = ["Legend"]
