"""Fitting a feature bank, and its distance threshold, to a model's training frames."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surgseg.media.arrays import RGB
from surgseg.ood.scorers import FeatureBank, FloatArray, create_thumbnail
from surgseg.transforms.geometric import crop_randomly
from surgseg.transforms.photometric import apply_color_gain, convert_to_grayscale

UNNAMED_TASK = "any"
MAX_CHANNELS = 128
"""The channels of each feature map that enter a descriptor, which keeps the bank small relative to the weights."""
VARIANCE_FLOOR = 2.0
"""Whitening barely rescales directions whose variance, in units of one channel's, is below this value."""
TAIL_FACTOR = 1.6
"""The threshold is the probes' median distance plus this multiple of the gap to their 90th percentile."""
MIN_PROBE_COUNT = 32
MIN_THRESHOLD = 1.0
"""The threshold for frames so uniform that no probe differs from them."""
MIN_SEQUENCE_COUNT = 4
"""With fewer sequences, the distances between them do not predict the distance of a new one."""
MIN_GRAYSCALE_IOU = 0.7
"""Grayscale video is in distribution if the model's masks for it have this IoU with its masks for color."""
GRAYSCALE_FRAME_COUNT = 8
CROP_FRACTIONS = (1.0, 0.7, 0.45)
"""A user's loader may yield crops, which match only a part of a full frame."""
BATCH_SIZE = 16

type _Augmentation = Callable[[RGB, np.random.Generator], RGB]


class OODSample(NamedTuple):
    """One training frame.

    Attributes:
        task: The task's name, or an empty string if the batch has none.
        sequence: The sequence's name, or an empty string if the batch has none.
        thumbnail: The frame as uint8 (96, 128, 3), as from `create_thumbnail`.
        is_full_frame: Whether the thumbnail is known to show the uncropped frame.
    """

    task: str
    sequence: str
    thumbnail: Tensor
    is_full_frame: bool


def pool_descriptors(feature_maps: Sequence[Tensor]) -> Tensor:
    """Average each channel of an encoder's feature maps.

    The deepest map is excluded, because it has learned to ignore the background, which is most of a scene.

    Args:
        feature_maps: Feature maps (B, C, h, w), from fine to coarse.

    Returns:
        The descriptors (B, D).
    """
    pooled = [features[:, :MAX_CHANNELS].float().flatten(2).mean(2) for features in feature_maps[:-1] or feature_maps]
    return torch.cat(pooled, 1)


def fit_feature_bank(
    samples: Sequence[OODSample],
    frames: Sequence[Tensor],
    extract_features: Callable[[Tensor], Sequence[Tensor]],
    predict_scores: Callable[[Tensor], Tensor],
    device: torch.device,
) -> FeatureBank | None:
    """Fit a feature bank for a model in eval mode.

    Args:
        samples: At least one training frame. Duplicates count once.
        frames: Training frames (1, 3, H, W) from 0 to 255, on `device`, on which grayscale invariance is tested.
        extract_features: Maps uint8 images (B, 3, H, W) to the encoder's feature maps, from fine to coarse.
        predict_scores: Maps float images (B, 3, H, W) from 0 to 255 to scores that are positive where a class is.
        device: The model's device.

    Returns:
        The feature bank, or `None`, with a warning, if the encoder does not accept a thumbnail.
    """
    samples = list({sample.thumbnail.cpu().numpy().tobytes(): sample for sample in samples}.values())
    thumbnails = [np.ascontiguousarray(sample.thumbnail.cpu().numpy()) for sample in samples]
    rng = np.random.default_rng(0)

    def compute_descriptors(augmentations: Sequence[_Augmentation]) -> FloatArray:
        """Return the descriptors (augmentations, samples, D)."""
        images = [create_thumbnail(augment(image, rng)) for augment in augmentations for image in thumbnails]
        batches = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).split(BATCH_SIZE)
        descriptors = torch.cat([pool_descriptors(extract_features(batch.to(device))) for batch in batches])
        return descriptors.cpu().numpy().reshape(len(augmentations), len(samples), -1)

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        try:
            originals = compute_descriptors([lambda image, _: image])
        except Exception as error:  # A custom encoder may need a fixed size or more inputs; training must continue.
            warnings.warn(f"OOD detection is disabled: the encoder failed on a thumbnail: {error!r}", stacklevel=2)
            return None
        augmentations: list[_Augmentation] = [_crop_and_flip, _crop_and_scale_colors]
        if _is_grayscale_invariant(frames, predict_scores):
            augmentations.append(_crop_and_desaturate)
        probe_rounds = math.ceil(MIN_PROBE_COUNT / len(samples))
        descriptors = compute_descriptors([*augmentations, *[_create_probe] * probe_rounds, _create_stereo_pair])

    augmented, probes, (stereo,) = np.split(descriptors, [len(augmentations), -1])
    inliers = np.stack([*originals, *augmented], axis=1)
    return _build_feature_bank(samples, inliers, probes, stereo)


def _build_feature_bank(
    samples: Sequence[OODSample], inliers: FloatArray, probes: FloatArray, stereo: FloatArray
) -> FeatureBank:
    # Shapes: inliers (samples, variants, D), probes (rounds, samples, D), stereo (samples, D).
    mean, std = inliers.mean((0, 1)), inliers.std((0, 1))
    std += 0.1 * std.mean() + 1e-6  # A nearly constant channel must not dominate the distance.
    whitening = _compute_whitening(np.concatenate((inliers - mean) / std))
    inliers, probes, stereo = ((rows - mean) / std @ whitening for rows in (inliers, probes, stereo))
    tasks = np.array([sample.task or UNNAMED_TASK for sample in samples])
    threshold = _compute_threshold(probes, inliers, tasks, np.array([sample.sequence for sample in samples]))
    has_only_full_frames = all(sample.is_full_frame for sample in samples)
    return FeatureBank(
        mean=mean,
        scale=std * threshold,
        whitening=whitening,
        task_embeddings={str(task): np.concatenate(inliers[tasks == task]) / threshold for task in np.unique(tasks)},
        stereo_embeddings=stereo / threshold,
        crop_fractions=np.array([1.0] if has_only_full_frames else CROP_FRACTIONS, np.float32),
    )


def _compute_whitening(points: FloatArray) -> FloatArray:
    """Return the regularized PCA whitening matrix (D, D) of centered `points` (N, D)."""
    variances, directions = np.linalg.eigh(points.T @ points / len(points))
    return directions / np.sqrt(1 + variances / VARIANCE_FLOOR)


def _compute_threshold(
    probes: FloatArray, inliers: FloatArray, tasks: NDArray[np.str_], sequences: NDArray[np.str_]
) -> float:
    """Return the largest in-distribution distance.

    A probe simulates a frame of a new video, so in a task with enough sequences its own sequence is held out.
    """
    pairwise = torch.cdist(torch.from_numpy(probes), torch.from_numpy(np.concatenate(inliers))).numpy()
    distances = pairwise.reshape(*probes.shape[:2], *inliers.shape[:2]).min(3)  # (rounds, samples, samples)
    is_held_out = np.array([len(set(sequences[tasks == task])) >= MIN_SEQUENCE_COUNT for task in tasks])
    if is_held_out.any():
        distances = np.where(sequences[:, None] == sequences, np.inf, distances)[:, is_held_out]
    median, percentile_90 = np.quantile(distances.min(2), (0.5, 0.9))
    return float(max(median + TAIL_FACTOR * (percentile_90 - median), MIN_THRESHOLD))


def _is_grayscale_invariant(frames: Sequence[Tensor], predict_scores: Callable[[Tensor], Tensor]) -> bool:
    intersection = union = 0
    for frame in frames[:GRAYSCALE_FRAME_COUNT]:
        color = frame.float()
        grayscale = color.mean(1, keepdim=True).expand_as(color)
        color_masks, grayscale_masks = predict_scores(torch.cat([color, grayscale])) > 0
        intersection += int((color_masks & grayscale_masks).sum())
        union += int((color_masks | grayscale_masks).sum())
    return intersection >= MIN_GRAYSCALE_IOU * union


def _scale_colors(image: RGB, rng: np.random.Generator) -> RGB:
    return apply_color_gain(image, rng.uniform(0.6, 1.2) * rng.uniform(0.88, 1.12, 3))


def _crop_and_flip(image: RGB, rng: np.random.Generator) -> RGB:
    return crop_randomly(image, rng, 0.65, 0.9)[:, ::-1]


def _crop_and_scale_colors(image: RGB, rng: np.random.Generator) -> RGB:
    return _scale_colors(crop_randomly(image, rng, 0.7, 1), rng)


def _crop_and_desaturate(image: RGB, rng: np.random.Generator) -> RGB:
    return convert_to_grayscale(crop_randomly(image, rng, 0.8, 1))


def _create_probe(image: RGB, rng: np.random.Generator) -> RGB:
    return _scale_colors(crop_randomly(image, rng, 0.6, 0.9), rng)


def _create_stereo_pair(image: RGB, rng: np.random.Generator) -> RGB:
    return np.concatenate([image, image], axis=int(rng.integers(2)))  # top and bottom, or side by side
