"""Propagates prompts to the other cached frames, by optical flow or with a tracker, independently of the student."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, override

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.adaptation.budget import Stage
from surgseg.adaptation.frame_sampling import CachedFrame
from surgseg.inference.teachers import SampledFrame, Teacher, TrackerTeacher
from surgseg.inference.tracking.base import BaseTracker
from surgseg.media.arrays import IGNORE_INDEX, ClassMasks, FrameScale, compute_intersection_and_union, resize_array
from surgseg.utils.optical_flow import SourceCoordinates, compute_backward_flow, make_pixel_grid, warp_array

MIN_RECONSTRUCTION_IOU = 0.6
"""A tracker cannot track an object, such as a needle, whose prompt it reproduces with no more than this IoU."""
FLOW_SCALE = FrameScale(short_side=256)
PATCH_SIZE = 7
MAX_PHOTOMETRIC_ERROR = 10
"""In gray levels. A patch that differs more than this from its source shows something else."""
MAX_FLOW_GRADIENT = 0.8
"""Flow that stretches or rotates a patch more than this has matched an arbitrary textureless patch."""


class PropagationRun(NamedTuple):
    """The frames on one side of a prompted frame, for which it is the nearest prompt of its objects.

    Attributes:
        source: The prompted frame, with only those objects' prompts.
        targets: The unprompted frames, from near to far.
    """

    source: CachedFrame
    targets: list[CachedFrame]


class FlowTeacher(Teacher):
    """Warps a frame's prompts along the optical flow. Patches that no longer match the frame are `IGNORE_INDEX`.

    Args:
        source: The prompted frame.
    """

    def __init__(self, source: CachedFrame) -> None:
        self._source_image = self._previous_image = FLOW_SCALE.apply(source.image)
        size = self._source_image.shape[:2]
        self._masks = {name: resize_array(mask.astype(np.float32), size) for name, mask in source.prompts.items()}
        self._coordinates = make_pixel_grid(size)

    @override
    def label_frame(self, frame: SampledFrame) -> ClassMasks:
        image = resize_array(frame.image, self._source_image.shape[:2])
        chained = warp_array(self._coordinates, compute_backward_flow(self._previous_image, image))
        # Refining against the prompted frame keeps the errors of the steps from accumulating.
        coordinates = warp_array(chained, compute_backward_flow(warp_array(self._source_image, chained), image))
        self._coordinates, self._previous_image = coordinates, image

        expected, observed = warp_array(self._source_image, coordinates).astype(np.float32), image.astype(np.float32)
        gain = np.median((observed[::8, ::8] + 8) / (expected[::8, ::8] + 8))
        error = cv2.blur(np.abs(observed - gain * expected).mean(2), (PATCH_SIZE, PATCH_SIZE))
        is_inside = ((coordinates > -1) & (coordinates < image.shape[1::-1])).all(2)
        is_valid = (
            is_inside & (error < MAX_PHOTOMETRIC_ERROR) & (_compute_flow_gradient(coordinates) < MAX_FLOW_GRADIENT)
        )
        return {
            name: np.where(is_valid, warp_array(mask, coordinates) > 0.5, IGNORE_INDEX).astype(np.uint8)
            for name, mask in self._masks.items()
        }


class VerifiedTrackerTeacher(TrackerTeacher):
    """Tracks only the objects whose prompts the tracker reproduces in the prompted frame itself.

    Args:
        tracker: The tracker, which is cloned.
        source: The prompted frame.
    """

    def __init__(self, tracker: BaseTracker, source: CachedFrame) -> None:
        super().__init__(tracker)
        size = source.image.shape[:2]
        prompts = {name: resize_array(mask.astype(np.float32), size) > 0.5 for name, mask in source.prompts.items()}
        self._tracker.step(source.image, prompts)
        for name, mask in self._tracker.step(source.image).items():
            intersection, union = compute_intersection_and_union(mask, prompts[name])
            if intersection <= MIN_RECONSTRUCTION_IOU * union:
                self._tracker.drop(name)


def propagate_prompts(
    create_teacher: Callable[[CachedFrame], Teacher], frames: Sequence[CachedFrame], stage: Stage
) -> dict[CachedFrame, ClassMasks]:
    """Label each unprompted frame from the nearest prompt of each object.

    Args:
        create_teacher: Creates the teacher for one run, given its prompted frame.
        frames: The frames of all videos, in order.
        stage: Propagation stops at its deadline.

    Returns:
        The masks of the frames that were reached.
    """
    labels: dict[CachedFrame, ClassMasks] = defaultdict(dict)
    steps = [(run, frame) for run in plan_propagation(frames) for frame in run.targets]
    for run, frame in stage.iterate_until_deadline(steps):
        if frame is run.targets[0]:
            teacher = create_teacher(run.source)
        labels[frame] |= teacher.label_frame(frame)
    return dict(labels)


def plan_propagation(frames: Sequence[CachedFrame]) -> Iterator[PropagationRun]:
    """Assign each unprompted frame to the nearest prompt of each object.

    Args:
        frames: The frames of all videos, in order.

    Yields:
        A forward and a backward run per prompted frame. Objects that are prompted in the same frames share runs.
    """
    for _, group in groupby(frames, key=lambda frame: frame.video_name):
        video_frames = list(group)
        objects_by_sources: dict[tuple[CachedFrame, ...], list[str]] = defaultdict(list)
        for name in dict.fromkeys(name for frame in video_frames for name in frame.prompts):
            objects_by_sources[tuple(frame for frame in video_frames if name in frame.prompts)].append(name)
        for sources, objects in objects_by_sources.items():
            nearest = {frame: _find_nearest_frame(sources, frame) for frame in video_frames if not frame.prompts}
            for source in sources:
                targets = [frame for frame in nearest if nearest[frame] is source]
                start = replace(source, prompts={name: source.prompts[name] for name in objects})
                yield PropagationRun(start, [frame for frame in targets if frame.number > source.number])
                yield PropagationRun(start, [frame for frame in reversed(targets) if frame.number < source.number])


def _find_nearest_frame(candidates: Sequence[CachedFrame], frame: CachedFrame) -> CachedFrame:
    return min(candidates, key=lambda candidate: abs(candidate.number - frame.number))


def _compute_flow_gradient(coordinates: SourceCoordinates) -> NDArray[Any]:
    """Return the norm of the flow's Jacobian, averaged over a neighbourhood, (H, W)."""
    jacobian = np.dstack(np.gradient(coordinates - make_pixel_grid(coordinates.shape), axis=(0, 1)))
    return cv2.blur(np.linalg.norm(jacobian, axis=2), (3 * PATCH_SIZE, 3 * PATCH_SIZE))
