"""LightningModules for semantic and video object segmentation. Each carries its own classes and preprocessing."""

from surgseg.models.base import SegmentationModel
from surgseg.models.baselines import DeepLabV3Plus, LinkNet, TernausNet, UNet
from surgseg.models.callbacks import CalibrationCallback, LogOverlays
from surgseg.models.dinov2 import DINOv2
from surgseg.models.image import ImageModel
from surgseg.models.nested_unet import NestedUNet, NestedUNetLite
from surgseg.models.stcn import STCN
from surgseg.models.stcn_lite import STCNLite
from surgseg.models.video import VideoModel

__all__ = [
    "STCN",
    "CalibrationCallback",
    "DINOv2",
    "DeepLabV3Plus",
    "ImageModel",
    "LinkNet",
    "LogOverlays",
    "NestedUNet",
    "NestedUNetLite",
    "STCNLite",
    "SegmentationModel",
    "TernausNet",
    "UNet",
    "VideoModel",
]
