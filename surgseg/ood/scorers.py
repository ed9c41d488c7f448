"""Scorers, which compute the distances from one frame to a model's training data.

A current model stores a feature bank: descriptors of its training frames, for a nearest-neighbor search. A model of
release 0.1.0 or 0.2.0 stores color histograms.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.media.arrays import RGB, FrameScale

type FloatArray = NDArray[np.floating]
type OODScorer = Callable[[RGB], Distances]

THUMBNAIL_SIZE = (96, 128)
"""The height and width of the image from which a descriptor is computed."""
FEATURE_KEY_PREFIX = "features/"
"""The prefix of a feature bank's stored keys. A key without it holds one task's color histograms."""
_TASK_KEY_PREFIX = FEATURE_KEY_PREFIX + "tasks/"
_STORED_KEYS = {
    "mean": "centre",
    "scale": "unit",
    "whitening": "whitening",
    "stereo_embeddings": "stereo",
    "crop_fractions": "fractions",
}
"""The stored key of each array field of `FeatureBank`."""

HISTOGRAM_BINS = 7
"""The bin count on each of three axes: log green, log red minus log green, and log blue minus log green."""
HISTOGRAM_MIN, HISTOGRAM_MAX = np.array([-2.5, -0.5, -0.5]), np.array([0.31, 0.5, 0.5])
MIN_HISTOGRAM_SIMILARITY = 0.77
"""Frames of unseen JIGSAWS users score 0.81 or more, and in vivo frames at most 0.74."""


class Distances(NamedTuple):
    """A frame's nearest-neighbor distances, normalized so that values up to 1 are in distribution.

    Attributes:
        tasks: The distance to the nearest training frame of each task.
        stereo: The distance to the nearest stereo pair.
    """

    tasks: dict[str, float]
    stereo: float = math.inf


def create_thumbnail(image: RGB, crop_fraction: float = 1.0) -> RGB:
    """Resize a center crop of `image` to `THUMBNAIL_SIZE`, ignoring its aspect ratio.

    Args:
        image: An RGB frame (H, W, 3).
        crop_fraction: The fraction of each side to keep.

    Returns:
        The thumbnail (96, 128, 3).
    """
    top, left = (int(side * (1 - crop_fraction) / 2) for side in image.shape[:2])
    image = image[top : image.shape[0] - top, left : image.shape[1] - left]
    height, width = THUMBNAIL_SIZE
    stride = max(1, len(image) // (4 * height))
    interpolation = cv2.INTER_LINEAR if len(image) < height else cv2.INTER_AREA
    return np.asarray(cv2.resize(image[::stride, ::stride], (width, height), interpolation=interpolation))


@dataclass(frozen=True)
class FeatureBank:
    """Embeddings of training frames. A frame at a distance above 1 from all of them is out of distribution.

    The embedding of a descriptor is `(descriptor - mean) / scale @ whitening`.

    Attributes:
        mean: The mean descriptor (D,).
        scale: The divisor (D,) of each descriptor channel.
        whitening: The matrix (D, D) that shrinks the directions in which the training frames vary most.
        task_embeddings: The embeddings (N, D) of each task's frames.
        stereo_embeddings: The embeddings (N, D) of stereo pairs synthesized from the training frames.
        crop_fractions: The center crops of a frame to compare. There are several if training may have used crops.
    """

    mean: FloatArray
    scale: FloatArray
    whitening: FloatArray
    task_embeddings: Mapping[str, FloatArray]
    stereo_embeddings: FloatArray
    crop_fractions: FloatArray

    @property
    def is_fitted_on_batches(self) -> bool:
        """Whether the training frames came from a user's batches: at the model's working size, and possibly cropped."""
        return len(self.crop_fractions) > 1

    def compute_distances(self, descriptor: FloatArray) -> Distances:
        """Find the nearest neighbors of a descriptor.

        Args:
            descriptor: The descriptor (D,) of a thumbnail.

        Returns:
            The distances to each task and to the stereo pairs.
        """
        query = (descriptor - self.mean) / self.scale @ self.whitening

        def compute_min_distance(embeddings: FloatArray) -> float:
            return float(np.linalg.norm(embeddings - query, axis=1).min())

        task_distances = {task: compute_min_distance(rows) for task, rows in self.task_embeddings.items()}
        return Distances(task_distances, compute_min_distance(self.stereo_embeddings))

    def to_arrays(self) -> dict[str, FloatArray]:
        """Serialize the feature bank.

        Returns:
            Its arrays, under the keys that a model's state dict stores.
        """
        arrays = {FEATURE_KEY_PREFIX + key: getattr(self, field) for field, key in _STORED_KEYS.items()}
        return arrays | {_TASK_KEY_PREFIX + task: rows for task, rows in self.task_embeddings.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, FloatArray]) -> Self | None:
        """Deserialize a feature bank.

        Args:
            arrays: The output of `to_arrays`.

        Returns:
            The feature bank, or `None` if `arrays` contains none.
        """
        if FEATURE_KEY_PREFIX + _STORED_KEYS["mean"] not in arrays:
            return None
        task_embeddings = {
            key.removeprefix(_TASK_KEY_PREFIX): rows for key, rows in arrays.items() if key.startswith(_TASK_KEY_PREFIX)
        }
        fields = {field: arrays[FEATURE_KEY_PREFIX + key] for field, key in _STORED_KEYS.items()}
        return cls(task_embeddings=task_embeddings, **fields)


def create_scorer(
    arrays: Mapping[str, FloatArray], compute_descriptor: Callable[[RGB], FloatArray], frame_scale: FrameScale
) -> OODScorer | None:
    """Create the scorer for a model's stored OOD statistics.

    Args:
        arrays: A serialized `FeatureBank`, or the color histograms (N, 343) of each task.
        compute_descriptor: Runs the model's encoder on a thumbnail (96, 128, 3), and returns its descriptor (D,).
        frame_scale: The model's resizing rule.

    Returns:
        A function from an RGB frame to its distances, or `None` if `arrays` is empty.
    """
    bank = FeatureBank.from_arrays(arrays)
    if bank is None:
        return partial(_score_histogram, arrays) if arrays else None

    def score_features(image: RGB) -> Distances:
        if bank.is_fitted_on_batches:
            image = frame_scale.apply(image)
        descriptors = (compute_descriptor(create_thumbnail(image, fraction)) for fraction in bank.crop_fractions)
        return min(map(bank.compute_distances, descriptors), key=lambda distances: min(distances.tasks.values()))

    return score_features


def compute_color_histogram(image: RGB) -> NDArray[np.float32]:
    """Compute the histogram of brightness and hue, both relative to the frame's white point.

    Args:
        image: An RGB frame (H, W, 3).

    Returns:
        The square root of the normalized histogram, a unit vector (343,).
    """
    stride = max(1, len(image) // 192)
    pixels = cv2.resize(image[::stride, ::stride], (64, 48), interpolation=cv2.INTER_AREA).reshape(-1, 3) + 8.0
    white_point = np.percentile(pixels, 90, axis=0)
    red, green, blue = np.log(pixels / white_point).T
    colors = np.column_stack([green, red - green, blue - green])
    positions = (colors - HISTOGRAM_MIN) / (HISTOGRAM_MAX - HISTOGRAM_MIN) * HISTOGRAM_BINS
    bin_indices = positions.clip(0, HISTOGRAM_BINS - 1).astype(int) @ HISTOGRAM_BINS ** np.arange(3)
    counts = np.bincount(bin_indices, minlength=HISTOGRAM_BINS**3)
    return np.sqrt(counts / len(pixels)).astype(np.float32)


def _score_histogram(task_histograms: Mapping[str, FloatArray], image: RGB) -> Distances:
    histogram = compute_color_histogram(image)
    similarities = {task: float((rows @ histogram).max()) for task, rows in task_histograms.items()}
    return Distances({task: (1 - value) / (1 - MIN_HISTOGRAM_SIMILARITY) for task, value in similarities.items()})
