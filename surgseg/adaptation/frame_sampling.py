"""Reads videos of any length once, and caches their prompted frames and an evenly spaced sample of the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from surgseg.adaptation.budget import Stage, TimeBudget
from surgseg.annotations.prompts import Prompts
from surgseg.inference.prompts import resolve_frame_prompts
from surgseg.inference.teachers import SampledFrame, check_prompted_frames, sample_frames
from surgseg.media.arrays import RGB, FrameScale, Mask
from surgseg.media.coco.video import JPEG_QUALITY
from surgseg.media.images import write_mask
from surgseg.media.mask_folder import escape_class_name
from surgseg.media.video import BrokenVideoError, Frame, Video

MAX_SAMPLED_FRAMES = 128
"""The number of unprompted frames, over all videos."""
MIN_SAMPLED_FRAMES_PER_VIDEO = 4
PREVIOUS_FRAME_GAP = 2
"""The number of frames between a sampled frame and the one against which its temporal consistency is checked."""
MAX_SHORT_SIDE = 480
"""The largest input size of an adapted model, and so of a cached image."""
READING_TIME_FRACTION = 0.3


@dataclass(eq=False)
class CachedFrame(SampledFrame):
    """A frame in memory. Its images are reduced to `MAX_SHORT_SIDE`, and its prompts are masks of the ROI's size.

    Attributes:
        video_name: The video's name in the adaptation directory.
        file_stem: The stem of the frame's files, from which `read_prompts` recovers its number.
        jpeg: The full frame, encoded.
    """

    video_name: str
    file_stem: str
    jpeg: bytes

    def write_masks(self, directory: Path, masks: Mapping[str, Mask]) -> None:
        """Write masks of this frame as `<object>/<file_stem>.png`.

        Args:
            directory: The parent of the object directories.
            masks: A mask of the full frame for each object.
        """
        for name, mask in masks.items():
            path = directory / escape_class_name(name) / f"{self.file_stem}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            write_mask(path, mask)

    def paste_masks(self, masks: Mapping[str, Mask]) -> dict[str, Mask]:
        """Convert masks of the ROI to masks of the full frame.

        Args:
            masks: A mask of the ROI for each object.

        Returns:
            The masks at `frame_size`.
        """
        return {name: self.roi.paste(mask, self.frame_size) for name, mask in masks.items()}


def cache_videos(
    videos: Mapping[str, Video], prompts: Mapping[str, Prompts], budget: TimeBudget
) -> tuple[list[CachedFrame], list[str]]:
    """Cache frames of several videos, with equal shares of `MAX_SAMPLED_FRAMES` and of the reading time.

    Args:
        videos: The videos by name.
        prompts: The prompts of each.
        budget: The job's time budget.

    Returns:
        The frames in order, and a note for each video that was read only in part.
    """
    capacity = max(MIN_SAMPLED_FRAMES_PER_VIDEO, MAX_SAMPLED_FRAMES // len(videos))
    frames, notes = [], []
    with budget.start_stage("Reading", READING_TIME_FRACTION) as stage:
        for index, (name, video) in enumerate(videos.items()):
            substage = stage.create_substage(1 / (len(videos) - index))
            video_frames, note = cache_video(video, name, prompts[name], capacity, substage, budget)
            frames += video_frames
            notes += [note] if note else []
    return frames, notes


def cache_video(
    video: Video, name: str, prompts: Prompts, capacity: int, stage: Stage, budget: TimeBudget
) -> tuple[list[CachedFrame], str]:
    """Cache the prompted frames and every n-th other frame, where n doubles whenever `capacity` is exceeded.

    Args:
        video: The video.
        name: Its name in the adaptation directory.
        prompts: Its prompts.
        capacity: The maximum number of unprompted frames.
        stage: After the last prompted frame, reading stops at its deadline.
        budget: Before the last prompted frame, only its deadline applies.

    Returns:
        The frames in order, and why a part of the video was not read, or an empty string.

    Raises:
        TimeoutError: If `budget` expires before the last prompted frame.
    """
    frames: list[CachedFrame] = []
    stride, note, last_prompted_number = 1, "", max(prompts, default=0)

    def is_selected(position: int) -> bool:
        return (position - 1) % stride == 0

    stage.progress_bar.reset(video.frame_count)
    try:
        for frame, sample in sample_frames(video, prompts, is_selected, PREVIOUS_FRAME_GAP, 2 * PREVIOUS_FRAME_GAP):
            frames.append(_cache_frame(video, name, frame, sample))
            if sum(cached.number not in prompts for cached in frames) > capacity:
                stride *= 2
                frames = [cached for cached in frames if cached.number in prompts or is_selected(cached.position)]
            stage.progress_bar.update(frame.number - stage.progress_bar.n)
            if frame.number < last_prompted_number:
                if budget.remaining_seconds < 0:
                    raise TimeoutError(
                        f"Timeout before the prompted frame {last_prompted_number} of {video.name}; increase minutes."
                    )
            elif stage.remaining_seconds < 0 and frame.number != video.frame_count:
                note = (
                    f"{video.name} was read only up to frame {frame.number} within the time budget; increase minutes."
                )
                break
    except BrokenVideoError as error:
        note = f"{error} The other frames were used."
    check_prompted_frames(video, prompts, {cached.number for cached in frames}, note)
    return frames, note


def _cache_frame(video: Video, video_name: str, frame: Frame, sample: SampledFrame) -> CachedFrame:
    jpeg = BytesIO()
    Image.fromarray(frame.image).save(jpeg, "JPEG", quality=JPEG_QUALITY)
    reduced_fields: dict[str, Any] = {
        "image": _limit_size(sample.image),
        "previous_image": None if sample.previous_image is None else _limit_size(sample.previous_image),
        "prompts": resolve_frame_prompts(sample.prompts, sample.image),
    }
    file_stem = video.images[frame.number].stem if video.images else f"frame_{frame.number:04d}"
    return CachedFrame(
        **vars(sample) | reduced_fields, video_name=video_name, file_stem=file_stem, jpeg=jpeg.getvalue()
    )


def _limit_size(image: RGB) -> RGB:
    scale = FrameScale(MAX_SHORT_SIDE)
    return scale.apply(image) if min(image.shape[:2]) > min(scale.compute_input_size(image.shape)) else image
