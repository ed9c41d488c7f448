"""Detection of video that is out of a model's training distribution, or shows another task than the expected one."""

import math
from enum import Enum
from typing import NamedTuple, Self

import cv2
import numpy as np

from surgseg.context import TASKS
from surgseg.media.arrays import RGB
from surgseg.ood.scorers import Distances, OODScorer

STEREO_RATIO = 0.95
"""A frame is a stereo pair if its distance to one is below this fraction of its distance to any monocular frame."""
TASK_MISMATCH_RATIO = 0.92
"""A frame shows another task if its distance to it is below this fraction of its distance to the expected task."""
HYSTERESIS_THRESHOLD = 1.12
"""The distance threshold for a video that was in distribution at the previous check."""
CHECK_INTERVAL_SECONDS = 0.5
SMOOTHING_FACTOR = 0.4
"""The weight of the latest check in the exponential moving average of the distances."""
MAX_DISTANCE = 1.5
"""Distances are clipped to this value before smoothing, which bounds the effect of one outlier."""
BLANK_INTENSITY_RANGE = 8
"""A frame whose intensities span less than this, as before a fade-in, is blank."""
SHOT_CHANGE_THRESHOLD = 25
"""The mean absolute difference from the last checked frame at which a new shot begins."""


class OODStatus(Enum):
    """Whether a model's prediction for a frame is reliable. A member's value is the template of its message."""

    IN_DISTRIBUTION = ""
    BLANK = "the frame is blank"
    OUT_OF_DISTRIBUTION = "the video is unlike the model's training data"
    STEREO = "the video looks like a stereo pair"
    TASK_MISMATCH = "the video looks like {detected_task}, not {expected_task}"

    @classmethod
    def from_message(cls, message: str) -> OODStatus:
        """Parse a message, such as `Result.doubt`.

        Args:
            message: The message of an `OODResult`.

        Returns:
            The status that produces `message`, or `OUT_OF_DISTRIBUTION` for any other text.
        """
        if message in cls:
            return cls(message)
        mismatch_prefix, _, _ = cls.TASK_MISMATCH.value.partition("{")
        return cls.TASK_MISMATCH if message.startswith(mismatch_prefix) else cls.OUT_OF_DISTRIBUTION

    @property
    def should_warn(self) -> bool:
        """Whether the user is warned. A blank frame has no reliable prediction, but requires no action."""
        return self in _REMEDIES

    @property
    def remedy(self) -> str:
        """The action to suggest in a warning, or an empty string if there is no warning."""
        return _REMEDIES.get(self, "")


_REMEDIES = {
    OODStatus.OUT_OF_DISTRIBUTION: "Make a model for this scene with `surgseg adapt`, or by fine-tuning.",
    OODStatus.STEREO: "Crop the video to one eye.",
    OODStatus.TASK_MISMATCH: "Check the task, or pass `--no-scene-check`.",
}


class OODResult(NamedTuple):
    """The outcome of OOD detection for one frame.

    Attributes:
        status: The category of the outcome.
        message: Why the prediction is unreliable, or an empty string. This is `Result.doubt`.
    """

    status: OODStatus = OODStatus.IN_DISTRIBUTION
    message: str = ""

    @classmethod
    def from_status(cls, status: OODStatus, **fields: str) -> Self:
        """Create a result with the standard message of `status`.

        Args:
            status: The category of the outcome.
            **fields: The values for the placeholders of the message template.

        Returns:
            The result.
        """
        return cls(status, status.value.format(**fields))


def is_blank(image: RGB) -> bool:
    """Check whether a frame is too uniform to show a scene.

    Args:
        image: An RGB frame (H, W, 3).

    Returns:
        Whether its intensities span less than `BLANK_INTENSITY_RANGE`.
    """
    return int(np.ptp(_subsample(image))) < BLANK_INTENSITY_RANGE


class OODDetector:
    """The OOD detection state of one video.

    Args:
        scorer: Computes a frame's distances to the training data. With `None`, every frame is in distribution.
        task: The task that the video is expected to show, or an empty string.
        threshold: The largest distance at which a new scene is in distribution.
    """

    def __init__(self, scorer: OODScorer | None, task: str = "", threshold: float = 1.0) -> None:
        self.task, self.threshold = task, threshold
        self._scorer = scorer
        self._smoothed_distances: Distances | None = None
        self._next_check_time = -math.inf
        self._last_checked_pixels = np.zeros((48, 64, 3), np.uint8)
        self._result = OODResult()

    def check(self, image: RGB) -> OODResult:
        """Classify one frame independently of all others. The detector's state is unchanged.

        Args:
            image: The ROI (H, W, 3) of a frame.

        Returns:
            The result for `image`.
        """
        return OODDetector(self._scorer, self.task, self.threshold).update(image, time=0)

    def update(self, image: RGB, time: float) -> OODResult:
        """Classify the next frame of the video. The scorer runs once per `CHECK_INTERVAL_SECONDS`.

        Args:
            image: The ROI (H, W, 3) of the frame.
            time: The frame's timestamp, in seconds.

        Returns:
            The result for `image`, from distances that are smoothed over time.
        """
        if self._scorer is None:
            return OODResult()
        if is_blank(image):
            return OODResult.from_status(OODStatus.BLANK)
        # A warning takes several checks to trigger, but ends immediately with the shot that caused it.
        if self._result.status.should_warn and self._is_new_shot(image):
            self._smoothed_distances, self._next_check_time = None, time
        if time >= self._next_check_time:
            self._next_check_time, self._last_checked_pixels = time + CHECK_INTERVAL_SECONDS, _subsample(image)
            was_in_range = self._smoothed_distances and self._result.status is not OODStatus.OUT_OF_DISTRIBUTION
            threshold = HYSTERESIS_THRESHOLD if was_in_range else self.threshold
            self._smoothed_distances = _smooth_distances(self._smoothed_distances, self._scorer(image))
            self._result = self._classify_distances(self._smoothed_distances, threshold)
        return self._result

    def _is_new_shot(self, image: RGB) -> bool:
        return bool(cv2.absdiff(_subsample(image), self._last_checked_pixels).mean() > SHOT_CHANGE_THRESHOLD)

    def _classify_distances(self, distances: Distances, threshold: float) -> OODResult:
        nearest_task, distance = min(distances.tasks.items(), key=lambda item: item[1])
        if distances.stereo < min(STEREO_RATIO * distance, threshold):
            return OODResult.from_status(OODStatus.STEREO)
        if distance > threshold:
            return OODResult.from_status(OODStatus.OUT_OF_DISTRIBUTION)
        compatible_distances = [value for task, value in distances.tasks.items() if not self._is_other_task(task)]
        is_clearly_nearer = distance < TASK_MISMATCH_RATIO * min(compatible_distances, default=math.inf)
        if is_clearly_nearer and self._is_other_task(nearest_task):
            return OODResult.from_status(OODStatus.TASK_MISMATCH, detected_task=nearest_task, expected_task=self.task)
        return OODResult()

    def _is_other_task(self, task: str) -> bool:
        return task != self.task and task in TASKS and self.task in TASKS


def _subsample(image: RGB) -> RGB:
    return np.asarray(cv2.resize(image, (64, 48), interpolation=cv2.INTER_NEAREST))


def _smooth_distances(previous: Distances | None, current: Distances) -> Distances:
    def blend(old: float, new: float) -> float:
        return SMOOTHING_FACTOR * min(new, MAX_DISTANCE) + (1 - SMOOTHING_FACTOR) * min(old, MAX_DISTANCE)

    previous = previous or current
    task_distances = {task: blend(previous.tasks[task], distance) for task, distance in current.tasks.items()}
    return Distances(task_distances, blend(previous.stereo, current.stereo))
