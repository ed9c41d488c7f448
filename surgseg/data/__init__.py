"""Data sets and DataModules, and a synthetic scene."""

from surgseg.data.base import SegmentationDataModule
from surgseg.data.endovis import EndoVis2017DataModule
from surgseg.data.folder import FolderDataModule
from surgseg.data.jigsaws import JIGSAWSDataModule
from surgseg.data.multitask import MultiTaskDataModule
from surgseg.data.tracking import TrackingDataModule
from surgseg.transforms.augmentation import Augmentation

__all__ = [
    "Augmentation",
    "EndoVis2017DataModule",
    "FolderDataModule",
    "JIGSAWSDataModule",
    "MultiTaskDataModule",
    "SegmentationDataModule",
    "TrackingDataModule",
]
