"""Reads the pseudo-labels that `surgseg label` writes."""

import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel, ValidationError

from surgseg.data.frame_cache import load_cached_frames
from surgseg.data.sequences import LabelledFrame, LabelledSequence
from surgseg.media.arrays import RGB, ClassMasks, Mask, Size
from surgseg.media.images import read_mask
from surgseg.media.mask_folder import MaskFolder
from surgseg.media.roi import ROI
from surgseg.media.video import Video
from surgseg.utils.files import list_directories, write_atomically

MANIFEST_FILE = "model_labels.json"


class LabelManifest(BaseModel):
    """The content of `model_labels.json`, beside each video's `masks/`.

    The field names are stored keys. Releases up to 0.2.0 wrote only the first three.

    Attributes:
        video: The video's absolute path.
        classes: The labelled classes.
        frames: The number of labelled frames.
        video_checksum: The video's checksum when it was labelled.
        settings: The teacher's fingerprint and the options.
        complete: Whether labelling reached the end of the video.
        video_is_damaged: Whether frames of the video could not be decoded.
        pictures: The ROI by frame number, where it is not the full frame.
        checksums: The checksum of each class directory and of `coco/`, to detect edits.
        ood_frames: The number of frames that were skipped as out of distribution.
    """

    video: Path
    classes: list[str]
    frames: int
    video_checksum: str | None = None
    settings: dict[str, object] = {}
    complete: bool = True
    video_is_damaged: bool = False
    pictures: dict[int, ROI] = {}
    checksums: dict[str, str] = {}
    ood_frames: int = 0

    def is_same_job(self, other: LabelManifest) -> bool:
        """Compare the inputs of two runs.

        Args:
            other: Another run's manifest.

        Returns:
            Whether the video's content, the classes and the settings are equal.
        """
        return all(getattr(self, field) == getattr(other, field) for field in ("video_checksum", "classes", "settings"))


def read_manifest(directory: Path) -> LabelManifest:
    """Read `model_labels.json`.

    Args:
        directory: One video's labels.

    Returns:
        The manifest.

    Raises:
        ValueError: If the file is malformed.
    """
    path = directory / MANIFEST_FILE
    try:
        return LabelManifest(**json.loads(path.read_bytes()))
    except (TypeError, json.JSONDecodeError, ValidationError) as error:
        raise ValueError(f"{path} is damaged; label the video again.") from error


def write_manifest(directory: Path, manifest: LabelManifest) -> None:
    """Write `model_labels.json` atomically.

    Args:
        directory: One video's labels.
        manifest: The content.
    """
    with write_atomically(directory / MANIFEST_FILE) as path:
        path.write_text(json.dumps(manifest.model_dump(), default=str), encoding="utf-8")


def read_model_labels(root: Path, classes: list[str], is_included: Callable[[str], bool]) -> list[LabelledSequence]:
    """Read the pseudo-labels of several videos. Those of a damaged video are skipped with a warning.

    Args:
        root: The output directory of `surgseg label`, with a subdirectory per video.
        classes: The data set's classes.
        is_included: Whether to read the video of this name.

    Returns:
        A sequence per video, cropped to the ROI that the teacher labelled.

    Raises:
        FileNotFoundError: If no included video has labels.
        ValueError: If a video has a class that is not in `classes`.
    """
    sequences = []
    for directory in list_directories(root):
        if not (directory / MANIFEST_FILE).is_file() or not is_included(directory.name):
            continue
        manifest = read_manifest(directory)
        if unknown := set(manifest.classes) - set(classes):
            raise ValueError(f"{directory} has the class {min(unknown)!r}, which is not in {classes}; label it again.")
        if manifest.video_is_damaged:
            warnings.warn(
                f"{directory} is skipped because {manifest.video} is damaged; copy and label it again.", stacklevel=2
            )
        elif manifest.frames:
            sequences.append(LabelledSequence(directory.name, _read_frames(directory, manifest, classes)))
    if not sequences:
        raise FileNotFoundError(f"{root} has no model-labelled training video; create labels with surgseg label.")
    return sequences


def _read_frames(directory: Path, manifest: LabelManifest, classes: list[str]) -> list[LabelledFrame]:
    if not manifest.video.exists():
        raise FileNotFoundError(f"{directory} has labels of {manifest.video}, which does not exist; restore it.")
    video = Video(manifest.video)
    if manifest.video_checksum not in (None, video.checksum()):
        raise ValueError(f"{manifest.video} has changed since it was labelled into {directory}; label it again.")
    masks = MaskFolder(directory, manifest.classes)
    label_files = {number: list(masks.files[number].values()) for number in masks.numbers}
    if video.images and manifest.video_checksum is None:
        # Releases up to 0.2.0 numbered a directory's images by position, regardless of their names.
        numbers = dict(enumerate(video.images, 1))
        label_files = {numbers.get(position, position): paths for position, paths in label_files.items()}
    frames = load_cached_frames(manifest.video, label_files, _read_masks, classes)
    return [
        _crop_frame(frame, manifest.pictures.get(number)) for number, frame in zip(label_files, frames, strict=True)
    ]


def _read_masks(paths: list[Path], size: Size) -> dict[str, Mask]:
    return {unquote(path.parent.name): read_mask(path) for path in paths}


def _crop_frame(frame: LabelledFrame, roi: ROI | None) -> LabelledFrame:
    # Uncropped, the unlabelled eye of a stereo pair would label its objects as background.
    if roi is None:
        return frame
    return replace(
        frame,
        image=partial(_read_cropped_image, roi, frame.image),
        masks=partial(_read_cropped_masks, roi, frame.masks),
        lead_in=partial(_read_cropped_image, roi, frame.lead_in) if frame.lead_in else None,
    )


def _read_cropped_image(roi: ROI, read_image: Callable[[], RGB]) -> RGB:
    return roi.crop(read_image())


def _read_cropped_masks(roi: ROI, read_masks: Callable[[], ClassMasks]) -> ClassMasks:
    return {name: roi.crop(mask == 1).view("uint8") for name, mask in read_masks().items()}
