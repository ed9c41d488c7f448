"""Mask metrics as torchmetrics classes, and the training losses."""

from surgseg.metrics.boundary import HD95, NSD, BoundaryF, JAndF
from surgseg.metrics.overlap import Dice, IoU

__all__ = ["HD95", "NSD", "BoundaryF", "Dice", "IoU", "JAndF"]
