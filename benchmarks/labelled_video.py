"""Videos with ground-truth masks, and the IoU protocol that the tracking benchmarks share."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from surgseg.data.jigsaws import JIGSAWSDirectory, read_true_masks
from surgseg.inference.prompts import Box
from surgseg.media.arrays import Mask, compute_intersection_and_union
from surgseg.media.mask_folder import MaskFolder
from surgseg.media.video import Video
from surgseg.utils.files import list_directories

MIN_PIXELS = 50
"""A mask with no more pixels than this counts as empty."""
GRASPERS = ["leftgrasper", "rightgrasper"]

MasksByFrame = Mapping[int, Mapping[str, Mask]]


class Clip(NamedTuple):
    name: str
    video: Video
    objects: list[str]
    targets: dict[int, dict[str, Mask]]
    """Each object's ground-truth mask, by ascending frame number."""


def load_scene_clips(data_directory: Path, split: str) -> list[Clip]:
    clips = []
    for directory in list_directories(data_directory / "new_scenes" / split):
        objects = [path.name for path in list_directories(directory / "masks")]
        targets = {number: dict(masks) for number, masks in MaskFolder(directory, objects)}
        clips.append(Clip(directory.name, Video(directory / "video.mp4"), objects, targets))
    return clips


def load_grasper_clips(data_directory: Path, split: str) -> list[Clip]:
    """Load the JIGSAWS trials that have masks, with their two graspers as the objects."""
    dataset, clips = JIGSAWSDirectory(data_directory / "jigsaws"), []
    for trial in sorted(set(dataset.list_labelled_trials()) & set(dataset.list_split_trials(split))):
        video, targets = Video(dataset.get_video_path(trial)), {}
        size = next(iter(video)).image.shape[:2]
        for number, paths in dataset.list_label_files(trial).items():
            masks = read_true_masks(paths, size)
            targets[number] = {name: masks.get(name, np.zeros(size, bool)) for name in GRASPERS}
        clips.append(Clip(trial.official_name, video, GRASPERS, targets))
    return clips


def compute_iou(first: Mask, second: Mask) -> float:
    intersection, union = compute_intersection_and_union(first, second)
    return float(intersection / max(1, union))


def compute_object_ious(clip: Clip, masks: MasksByFrame, prompted_frames: Collection[int] = (1,)) -> dict[str, float]:
    """Compute each object's mean IoU over the unprompted labelled frames in which either mask is non-empty."""
    numbers = [number for number in clip.targets if number not in prompted_frames]
    object_ious = {}
    for name in clip.objects:
        pairs = ((masks[number][name], clip.targets[number][name]) for number in numbers)
        ious = [compute_iou(mask, target) for mask, target in pairs if target.any() or mask.sum() > MIN_PIXELS]
        object_ious[name] = float(np.mean(ious))
    return object_ious


def compute_mean_iou(clip: Clip, masks: MasksByFrame, prompted_frames: Collection[int] = (1,)) -> float:
    return float(np.mean(list(compute_object_ious(clip, masks, prompted_frames).values())))


def compute_component_boxes(mask: Mask) -> list[Box]:
    """Compute a tight box around each connected component, as a user would draw one around each instrument."""
    _, _, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    components = statistics[1:].tolist()
    return [Box(x, y, x + width, y + height) for x, y, width, height, area in components if area > MIN_PIXELS]
