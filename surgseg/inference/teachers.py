"""Pseudo-labelling for `surgseg label` and `surgseg adapt`: `sample_frames` reads frames, a `Teacher` labels them."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import override

import cv2
import numpy as np
from scipy.special import expit

from surgseg.annotations.prompts import Prompt, Prompts
from surgseg.inference.prompts import crop_prompts
from surgseg.inference.segmenter import Segmenter
from surgseg.inference.tracking.base import BaseTracker
from surgseg.media.arrays import RGB, ClassMasks, Mask, Size, convert_scores_to_masks
from surgseg.media.roi import ROI, track_roi
from surgseg.media.video import Frame, Video
from surgseg.transforms.geometric import get_flipped_class_order

MIN_AGREEMENT = 0.75
MOTION_TOLERANCE = 0.015
"""The displacement between consecutive frames, in frame heights, up to which two masks still agree."""
NOISE_AREA_FRACTION = 1e-4
"""The fraction of a frame in which two masks may disagree without penalty."""


@dataclass(eq=False)
class SampledFrame:
    """A teacher's input. Instances compare and hash by identity.

    Attributes:
        number: The frame number.
        position: The frame's position in the video, from 1. It differs from `number` in a directory of images.
        image: The ROI, (H, W, 3).
        previous_image: The same ROI of a slightly earlier frame, if there is one.
        prompts: This frame's prompts by object name, in ROI coordinates.
        roi: The ROI's location in the frame.
        frame_size: The height and width of the full frame.
    """

    number: int
    position: int
    image: RGB
    previous_image: RGB | None
    prompts: dict[str, Prompt]
    roi: ROI
    frame_size: Size


def sample_frames(
    video: Video, prompts: Prompts, is_selected: Callable[[int], bool], gap: int = 0, max_gap: float = math.inf
) -> Iterator[tuple[Frame, SampledFrame]]:
    """Read the prompted and the selected frames of a video, in one pass.

    Args:
        video: The video.
        prompts: Its prompts, in the coordinates of the full frame.
        is_selected: Whether to sample the frame at a position. It may become stricter between frames.
        gap: How many frames before a selected frame its `previous_image` is taken. With 0 there is none.
        max_gap: The largest difference between the two frames' numbers, which may have gaps in a directory.

    Yields:
        Each full frame, and the teacher's input for it.
    """
    positions = {number: position for position, number in enumerate(video.images, 1)}
    history: deque[Frame] = deque(maxlen=gap)
    prompted_numbers = set()

    def get_position(number: int) -> int:
        return positions.get(number, number)

    def is_sampled(number: int) -> bool:
        return number in prompts or is_selected(get_position(number))

    def find_previous_frame(frame: Frame) -> Frame | None:
        candidates = [
            earlier
            for earlier in history
            if get_position(frame.number) - get_position(earlier.number) <= gap
            and frame.number - earlier.number <= max_gap
            and earlier.image.shape == frame.image.shape
        ]
        return min(candidates, key=lambda earlier: abs(frame.number - gap - earlier.number), default=None)

    frames = video.select(lambda number: is_sampled(number) or is_selected(get_position(number) + gap))
    for frame, roi in track_roi(frames):
        if is_sampled(frame.number):
            number, size, previous = frame.number, frame.image.shape[:2], find_previous_frame(frame)
            previous_image = roi.crop(previous.image) if previous else None
            roi_prompts = crop_prompts(prompts.get(number, {}), roi, size)
            prompted_numbers |= {number} & prompts.keys()
            yield (
                frame,
                SampledFrame(
                    number, get_position(number), roi.crop(frame.image), previous_image, roi_prompts, roi, size
                ),
            )
        history.append(frame)
    check_prompted_frames(video, prompts, prompted_numbers)


def check_prompted_frames(video: Video, prompts: Prompts, frame_numbers: Collection[int], cause: str = "") -> None:
    """Check that every prompted frame was read.

    Args:
        video: The video.
        prompts: Its prompts.
        frame_numbers: The frames that were read.
        cause: Why frames may be missing, for the error message.

    Raises:
        ValueError: If `prompts` contains a frame that is not in `frame_numbers`.
    """
    if missing := [number for number in prompts if number not in frame_numbers]:
        raise ValueError(f"{video.name} has no frame {min(missing)} to prompt; frames count from 1. {cause}".strip())


class Teacher(ABC):
    """Produces pseudo-labels for one sequence of frames, which it receives in order."""

    @abstractmethod
    def label_frame(self, frame: SampledFrame) -> ClassMasks:
        """Label the next frame.

        Args:
            frame: The frame.

        Returns:
            A mask of the ROI, at any resolution, for each object that the teacher can label in this frame.
        """


class ImageTeacher(Teacher):
    """Labels a model's classes with horizontal-flip averaging, in frames that agree with the previous frame.

    Args:
        segmenter: The model, with the classes to label.
    """

    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter = segmenter

    @override
    def label_frame(self, frame: SampledFrame) -> ClassMasks:
        if frame.previous_image is None:
            return {}
        masks, previous_masks = self._segment_with_flip(frame.image), self._segmenter.step(frame.previous_image)
        if any(compute_agreement(mask, previous_masks[name]) < MIN_AGREEMENT for name, mask in masks.items()):
            return {}
        return {name: mask.view(np.uint8) for name, mask in masks.items()}

    def _segment_with_flip(self, image: RGB) -> dict[str, Mask]:
        spec, objects = self._segmenter.engine.spec, self._segmenter.objects
        if spec.averages_mirror:
            return self._segmenter.step(image)
        probabilities = expit(self._segmenter.encode(image).scores[0])
        flipped = expit(self._segmenter.encode(np.ascontiguousarray(image[:, ::-1])).scores[0])
        unflipped = flipped[get_flipped_class_order(tuple(spec.classes)), :, ::-1]
        scores = probabilities + unflipped - 1  # Positive where the mean probability exceeds 0.5.
        channels = [spec.classes.index(name) for name in objects]
        return dict(zip(objects, convert_scores_to_masks(scores[channels], image.shape[:2]), strict=True))


class TrackerTeacher(Teacher):
    """Propagates prompts with a tracker. An object is labelled from its first prompt on.

    Args:
        tracker: The tracker. It is cloned, so its own state is unchanged.
    """

    def __init__(self, tracker: BaseTracker) -> None:
        self._tracker = tracker.twin()

    @override
    def label_frame(self, frame: SampledFrame) -> ClassMasks:
        return {name: mask.view(np.uint8) for name, mask in self._tracker.step(frame.image, frame.prompts).items()}


def compute_agreement(first: Mask, second: Mask) -> float:
    """Measure the temporal consistency of an object's masks in consecutive frames.

    Args:
        first: A boolean mask (H, W).
        second: A boolean mask (H, W).

    Returns:
        The fraction of both masks' pixels that lie within `MOTION_TOLERANCE` of the other mask.
    """
    kernel_size = 2 * round(MOTION_TOLERANCE * len(first)) + 1
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    matched_area = sum(
        int(cv2.dilate(other.view(np.uint8), kernel)[mask].sum()) for mask, other in ((first, second), (second, first))
    )
    noise_area = NOISE_AREA_FRACTION * first.size
    return float((matched_area + noise_area) / (np.count_nonzero(first) + np.count_nonzero(second) + noise_area))
