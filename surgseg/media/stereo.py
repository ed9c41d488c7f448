"""Detection of side-by-side stereo from the correlation between the halves of an image."""

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.media.arrays import RGB

_EYE_HEIGHT, _EYE_WIDTH = 48, 64
"""The size at which the halves are compared."""
_MAX_DISPARITY = 8
_MAX_VERTICAL_SHIFT = 2
_BAND_COUNT = 4
"""Disparity varies with depth, so each horizontal band is matched separately."""
_MIN_BAND_STD = 0.5
"""In gray levels. A flatter band would match by its noise."""
_ENTER_THRESHOLD = 0.5
"""The correlation of monocular JIGSAWS and endoscopy frames stays below 0.4."""
_EXIT_THRESHOLD = 0.35


def is_side_by_side(image: RGB, was_stereo: bool = False) -> bool:
    """Check whether the halves of an image are two views of one scene.

    Args:
        image: An image of shape (H, W, 3).
        was_stereo: The previous frames were stereo, which lowers the threshold (hysteresis).

    Returns:
        True for side-by-side stereo, at full or half width.
    """
    threshold = _EXIT_THRESHOLD if was_stereo else _ENTER_THRESHOLD
    if image.shape[1] < 2 * _EYE_WIDTH or _correlate_halves(image) < threshold:
        return False
    # A periodic pattern, such as a calibration grid, also matches itself at other offsets.
    return _correlate_halves(image[:, : image.shape[1] * 3 // 4]) < _ENTER_THRESHOLD


def _correlate_halves(image: RGB) -> float:
    """Return the mean over the bands of the peak normalized cross-correlation, at most 1."""
    left, right = _high_pass_halves(image)
    band_height = (_EYE_HEIGHT - 2 * _MAX_VERTICAL_SHIFT) // _BAND_COUNT
    scores = []
    for band_index in range(_BAND_COUNT):
        top = _MAX_VERTICAL_SHIFT + band_index * band_height
        template = left[top : top + band_height, _MAX_DISPARITY:-_MAX_DISPARITY]
        if template.std() >= _MIN_BAND_STD:
            window = right[top - _MAX_VERTICAL_SHIFT : top + band_height + _MAX_VERTICAL_SHIFT]
            scores.append(cv2.matchTemplate(window, template, cv2.TM_CCOEFF_NORMED).max())
    return float(np.mean(scores)) if len(scores) >= _BAND_COUNT // 2 else 0.0


def _high_pass_halves(image: RGB) -> list[NDArray[np.float32]]:
    """Return each half minus its horizontal blur, which removes illumination and structures that span the frame."""
    resized = cv2.resize(image, (4 * _EYE_WIDTH, 2 * _EYE_HEIGHT), interpolation=cv2.INTER_LINEAR)
    gray = cv2.pyrDown(cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY)).astype(np.float32)
    return [np.asarray(half - cv2.blur(half, (9, 1)), np.float32) for half in np.hsplit(gray, 2)]
