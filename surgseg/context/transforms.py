"""Geometric transforms in feature space, for normalization and for training-time and test-time augmentation.

A feature's name determines how it responds to a mirror, zoom, rotation, shift or change of speed. Transforming the
features is far faster than measuring transformed shapes. It is exact for a mirror and a shift, and otherwise
approximate.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surgseg.context.clock import TIME_STEPS_PER_SECOND
from surgseg.context.tasks import HANDS, TASKS, Task

FloatArray = NDArray[np.floating]

_X_POSITION = r"\.(x|left|right|(tip|end\d|point)_x)$"
_Y_POSITION = r"\.(y|top|bottom|(tip|end\d|point)_y)$"
_X_VECTOR = r"([._]dx|(reach|heading|moved)_x(_in_half_a_second)?)$"
_Y_VECTOR = r"([._]dy|(reach|heading|moved)_y(_in_half_a_second)?)$"
_AREA = r"\.(area|hole_area|overlap)$"
_LENGTH = r"\.[^.]*(distance|perimeter|span|opening|depth|width|tip_to_|moved|slip|area_)[^.]*$|\.tip_area$"
"""Includes the areas within a fixed window, which scale approximately as lengths do."""
_MOTION = r"\.(moved|slip)[^.]*$"
_LEFT, _RIGHT = HANDS.values()
_MIRRORED_TOKENS = [(_LEFT, _RIGHT), (".end1_", ".end2_"), (".left", ".right"), (".area_left", ".area_right")]
_CENTERING_STEPS = 30 * TIME_STEPS_PER_SECOND
_INITIAL_CENTRE = (320.0, 240.0)


class CameraTransform(NamedTuple):
    """The augmentation parameters of a batch of clips, each of shape (clips, 1, 1). `rotation` is in radians."""

    zoom: FloatArray
    rotation: FloatArray
    shift_x: FloatArray
    shift_y: FloatArray
    speed: FloatArray


class AugmentationRange(NamedTuple):
    """The ranges from which a `CameraTransform` is sampled.

    Attributes:
        zoom: The bounds of the log-uniform zoom factor.
        speed: The bounds of the log-uniform playback speed.
        max_rotation: The largest rotation in either direction, in radians.
        max_shift: The largest shift along each axis, in pixels.
    """

    zoom: tuple[float, float]
    speed: tuple[float, float]
    max_rotation: float
    max_shift: float

    def sample(self, clip_count: int, rng: np.random.Generator) -> CameraTransform:
        """Sample a transform for each clip of a batch.

        Args:
            clip_count: The batch size.
            rng: The random number generator.

        Returns:
            The parameters, in float32.
        """

        def sample_uniform(low: float, high: float) -> FloatArray:
            return rng.uniform(low, high, (clip_count, 1, 1)).astype(np.float32)

        return CameraTransform(
            zoom=np.exp(sample_uniform(*np.log(self.zoom))),
            rotation=sample_uniform(-self.max_rotation, self.max_rotation),
            shift_x=sample_uniform(-self.max_shift, self.max_shift),
            shift_y=sample_uniform(-self.max_shift, self.max_shift),
            speed=np.exp(sample_uniform(*np.log(self.speed))),
        )


class FeatureSpace:
    """The geometric type of each feature. Zooms and rotations are about the origin.

    Args:
        names: The feature names, in column order.

    Attributes:
        is_x_position: Whether each feature (features,) is the x coordinate of a point.
        is_y_position: The same for y.
        is_x: Whether each feature is the x component of a point or a vector.
        is_y: The same for y.
        is_angle: Whether each feature is the angle of a line.
    """

    def __init__(self, names: Sequence[str]) -> None:
        def match_names(pattern: str) -> NDArray[np.bool_]:
            return np.array([re.search(pattern, name) is not None for name in names])

        self.names = list(names)
        self.is_x_position, self.is_y_position = match_names(_X_POSITION), match_names(_Y_POSITION)
        self.is_x = self.is_x_position | match_names(_X_VECTOR)
        self.is_y = self.is_y_position | match_names(_Y_VECTOR)
        self.is_angle = match_names(r"\.slope$")
        is_length = self.is_x | self.is_y | match_names(_LENGTH)
        self._zoom_exponents = np.where(match_names(_AREA), 2, is_length).astype(np.float32)
        self._is_motion = match_names(_MOTION)
        # Each y feature directly follows its x feature.
        self._x_columns = np.flatnonzero(self.is_x[:-1] & self.is_y[1:])

    def augment(self, clips: FloatArray, transform: CameraTransform) -> FloatArray:
        """Apply a camera transform to each clip.

        Args:
            clips: Features (clips, steps, features), already resampled in time for `transform.speed`.
            transform: The parameters of each clip.

        Returns:
            A new array of the same shape.
        """
        speed_factors = np.where(self._is_motion, transform.speed, np.float32(1))
        clips = clips * (transform.zoom**self._zoom_exponents * speed_factors)
        x, y = clips[..., self._x_columns], clips[..., self._x_columns + 1]
        cosine, sine = np.cos(transform.rotation), np.sin(transform.rotation)
        clips[..., self._x_columns] = cosine * x - sine * y
        clips[..., self._x_columns + 1] = sine * x + cosine * y
        clips += transform.shift_x * self.is_x_position + transform.shift_y * self.is_y_position
        return clips


class HorizontalFlip:
    """Mirrors features about x = 0, which swaps the left and right graspers.

    Args:
        space: The features of a built-in task.
    """

    def __init__(self, space: FeatureSpace) -> None:
        self._signs = np.where(space.is_x | space.is_angle, -1, 1).astype(np.float32)
        columns = []
        for index, name in enumerate(space.names):
            mirrored_name = _mirror_name(name)
            if mirrored_name not in space.names:  # the pair of graspers is measured only from left to right
                mirrored_name = mirrored_name.replace(f"{_RIGHT}-{_LEFT}", f"{_LEFT}-{_RIGHT}")
                self._signs[index] *= -1 if space.is_x[index] or space.is_y[index] else 1
            columns.append(space.names.index(mirrored_name))
        self._columns = np.array(columns)

    def apply(self, values: FloatArray) -> FloatArray:
        """Mirror feature values.

        Args:
            values: Features (..., features).

        Returns:
            The features of the mirrored scene, in float32.
        """
        return np.asarray(values[..., self._columns] * self._signs, np.float32)


class RunningCentering:
    """Makes positions independent of the framing, by subtracting the graspers' mean position over the last 30 s.

    Args:
        space: The features of a built-in task.
    """

    def __init__(self, space: FeatureSpace) -> None:
        self._tip_columns = [[space.names.index(f"{name}.tip_{axis}") for axis in "xy"] for name in HANDS.values()]
        self._is_position = np.stack([space.is_x_position, space.is_y_position])
        self._centre = np.array(_INITIAL_CENTRE)
        self._step_count = 0

    def step(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Update the running mean and centre the next time step.

        Args:
            values: Features (features,).

        Returns:
            The features with positions relative to the running mean.
        """
        midpoint = values[self._tip_columns].mean(axis=0)
        if not np.isnan(midpoint[0]):
            self._step_count = min(self._step_count + 1, _CENTERING_STEPS)
            self._centre += (midpoint - self._centre) / self._step_count
        return values - self._centre @ self._is_position


def is_viewpoint_invariant(task: Task) -> bool:
    """Check whether a task's states are known to be independent of the camera.

    Args:
        task: The task.

    Returns:
        True for the built-in tasks. A custom task's states may depend on absolute positions.
    """
    return task in TASKS.values()


def get_flipped_output_order(output_count: int) -> list[int]:
    """Get the permutation that a horizontal flip applies to a built-in task's outputs.

    Args:
        output_count: The number of states, plus one if there is a gesture output.

    Returns:
        Output indices in which the two hands' holds and contacts are swapped.
    """
    return [2, 3, 0, 1, *range(4, output_count)]


def _mirror_name(name: str) -> str:
    for first, second in _MIRRORED_TOKENS:
        name = second.join(part.replace(second, first) for part in name.split(first))
    return name
