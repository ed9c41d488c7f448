"""Out-of-distribution (OOD) detection: whether a video is unlike a model's training data.

`surgseg.ood.fit` builds a model's feature bank and requires torch. Everything exported here runs without torch.
"""

from surgseg.ood.detector import OODDetector, OODResult, OODStatus, is_blank
from surgseg.ood.scorers import (
    FEATURE_KEY_PREFIX,
    THUMBNAIL_SIZE,
    FeatureBank,
    FloatArray,
    OODScorer,
    create_scorer,
    create_thumbnail,
)

__all__ = [
    "FEATURE_KEY_PREFIX",
    "THUMBNAIL_SIZE",
    "FeatureBank",
    "FloatArray",
    "OODDetector",
    "OODResult",
    "OODScorer",
    "OODStatus",
    "create_scorer",
    "create_thumbnail",
    "is_blank",
]
