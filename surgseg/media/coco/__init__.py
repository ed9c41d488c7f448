"""The COCO instance format: parsing any tool's file, and storing a video's masks in one that CVAT imports.

`surgseg.annotations` builds data sets and prompts on this package.
"""

from surgseg.media.coco.document import CocoAnnotation, CocoFile, CocoImage, read_coco
from surgseg.media.coco.video import ANNOTATION_FILE, CocoMasks, CocoWriter

__all__ = ["ANNOTATION_FILE", "CocoAnnotation", "CocoFile", "CocoImage", "CocoMasks", "CocoWriter", "read_coco"]
