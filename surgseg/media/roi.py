"""Detection and tracking of the region of interest (ROI): one eye, without letterbox bars, with square pixels."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.media.arrays import RGB, Mask
from surgseg.media.frames import Frame
from surgseg.media.stereo import is_side_by_side

_BLACK_LEVEL = 6
"""The rows or columns of a bar have a lower mean. The darkest real scenes are brighter."""
_MIN_BAR_FRACTION = 0.02
"""The fraction of a side that a pair of bars must cover. A camera's own thin border belongs to the ROI."""
_SAMPLES_PER_LINE = 64
_EDGE_TOLERANCE = 4
"""Compression blurs the edge of a bar by up to this many pixels."""
_DETECTION_INTERVAL_SECONDS = 0.25
_DEBOUNCE_SECONDS = 0.5
"""How long a smaller ROI must persist before it is accepted."""
_MAX_DEBOUNCE_SECONDS = 4
"""The delay doubles up to this whenever the ROI grows, so that an icon that blinks in a bar causes no oscillation."""
_MIN_STRETCH = 0.02
"""A pixel aspect ratio that is closer to 1 than this is not corrected."""


class Region(NamedTuple):
    """A rectangle in pixels. `bottom` and `right` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width."""
        return self.bottom - self.top, self.right - self.left


class ROI(NamedTuple):
    """The part of a frame that is passed to a model.

    Attributes:
        region: The rectangle in the frame.
        stretch: The horizontal scale factor that makes its pixels square.
        stereo: The region is the left eye of a side-by-side pair.
    """

    region: Region
    stretch: float = 1.0
    stereo: bool = False

    @property
    def corner(self) -> tuple[int, int]:
        """The x and y of the top left corner in the frame."""
        return self.region.left, self.region.top

    def is_full_frame(self, size: tuple[int, ...]) -> bool:
        """Check whether `crop` is the identity.

        Args:
            size: The frame's height and width.

        Returns:
            True if the region covers the frame and is not stretched.
        """
        return self.region.size == size and self.stretch == 1

    def crop[Pixel: (np.uint8, np.bool_)](self, array: NDArray[Pixel]) -> NDArray[Pixel]:
        """Crop and stretch an image or a mask.

        Args:
            array: An array of shape (H, W) or (H, W, C) in frame coordinates.

        Returns:
            A contiguous array in ROI coordinates.
        """
        height, width = self.region.size
        return _resize(array[self.region.slices], height, max(1, round(width * self.stretch)))

    def paste(self, mask: Mask, size: tuple[int, ...]) -> Mask:
        """Invert `crop` for a mask.

        Args:
            mask: A mask of the ROI, at any resolution.
            size: The frame's height and width.

        Returns:
            A mask of shape `size` that is empty outside the region.
        """
        mask = _resize(mask, *self.region.size)
        if mask.shape == size:
            return mask
        frame_mask = np.zeros(size, bool)
        frame_mask[self.region.slices] = mask
        return frame_mask

    def erase_right_eye(self, image: RGB) -> RGB:
        """Fill the right eye with black. In an exported data set it would show objects without annotations.

        Args:
            image: The frame, of shape (H, W, 3).

        Returns:
            A modified copy, or `image` itself if the frame is not stereo.
        """
        if not self.stereo:
            return image
        erased = image.copy()
        erased[:, self.region.right :] = 0
        return erased

    def transform_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map points from frame coordinates to ROI coordinates.

        Args:
            points: The x and y, of shape (..., 2).

        Returns:
            The points in the pixels of the output of `crop`.
        """
        return (points - np.array(self.corner)) * np.array([self.stretch, 1])


def _resize[Pixel: (np.uint8, np.bool_)](array: NDArray[Pixel], height: int, width: int) -> NDArray[Pixel]:
    array = np.ascontiguousarray(array)
    if array.shape[:2] == (height, width):
        return array
    interpolation = cv2.INTER_NEAREST_EXACT if array.dtype == bool else cv2.INTER_LINEAR
    return cv2.resize(array.view(np.uint8), (width, height), interpolation=interpolation).view(array.dtype)


def detect_roi(frame: Frame, was_stereo: bool = False) -> ROI | None:
    """Detect the ROI of a single frame.

    Args:
        frame: The frame.
        was_stereo: The previous frames were stereo, which lowers the threshold for stereo.

    Returns:
        The ROI, or `None` if the frame is too dark, as at the start of a fade-in.
    """
    content = _detect_content_region(frame.image)
    if content is None:
        return None
    full_width = content._replace(left=0, right=frame.image.shape[1])
    # Each eye may have its own bars, or one pair of bars may enclose both eyes.
    for pair in dict.fromkeys([full_width, content]):
        if is_side_by_side(frame.image[pair.slices], was_stereo):
            return _locate_left_eye(frame, pair)
    return ROI(content, _compute_stretch(frame.pixel_aspect))


def _detect_content_region(image: RGB) -> Region | None:
    """Return the region between the letterbox bars, or `None` if the image is too dark."""
    height = len(image)
    row_samples = cv2.resize(image, (_SAMPLES_PER_LINE, height), interpolation=cv2.INTER_NEAREST)
    column_samples = image[:: max(1, height // _SAMPLES_PER_LINE)]
    row_means = row_samples.sum((1, 2), np.uint32) / row_samples[0].size
    column_means = column_samples.sum(0, np.uint32).mean(1) / len(column_samples)
    if min(row_means.max(), column_means.max()) < 6 * _BLACK_LEVEL:
        return None
    return Region(*_find_content_range(row_means), *_find_content_range(column_means))


def _find_content_range(brightness: NDArray[np.float64]) -> tuple[int, int]:
    """Return the start and stop between two bars of equal width. A scene that is dark on one side has no bars."""
    is_content = brightness >= _BLACK_LEVEL
    leading, trailing = int(is_content.argmax()), int(is_content[::-1].argmax())
    tolerance = _MIN_BAR_FRACTION * len(brightness)
    if leading + trailing < tolerance or abs(leading - trailing) > tolerance:
        return 0, len(brightness)
    return leading, len(brightness) - trailing


def _locate_left_eye(frame: Frame, pair: Region) -> ROI:
    half = pair._replace(right=(pair.left + pair.right) // 2)
    height, width = half.size
    # No endoscope has a portrait format, so a portrait eye is stored at half width.
    is_half_width = width * frame.pixel_aspect < height
    content = _detect_content_region(frame.image[half.slices])
    eye = half._replace(left=half.left + content.left, right=half.left + content.right) if content else half
    return ROI(eye, _compute_stretch(frame.pixel_aspect * (2 if is_half_width else 1)), stereo=True)


def _compute_stretch(pixel_aspect: float) -> float:
    return 1.0 if abs(pixel_aspect - 1) < _MIN_STRETCH else pixel_aspect


def track_roi(frames: Iterable[Frame]) -> Iterator[tuple[Frame, ROI]]:
    """Run an `ROITracker` over a video.

    Args:
        frames: The frames in order.

    Yields:
        Each frame with its ROI.
    """
    tracker = ROITracker()
    for frame in frames:
        yield frame, tracker.update(frame)


class ROITracker:
    """Tracks the ROI of one video. The ROI grows immediately; any other change must persist to be accepted."""

    def __init__(self) -> None:
        self._reset(frame_shape=())

    def _reset(self, frame_shape: tuple[int, ...]) -> None:
        self._frame_shape = frame_shape
        self._roi: ROI | None = None
        self._content: Region | None = None
        self._next_detection_time = -np.inf
        self._candidate: ROI | None = None
        self._candidate_start_time = 0.0
        self._debounce_seconds = _DEBOUNCE_SECONDS

    def update(self, frame: Frame) -> ROI:
        """Process the next frame.

        Args:
            frame: The frame. A change of frame size resets the tracker.

        Returns:
            The frame's ROI.
        """
        if frame.image.shape != self._frame_shape:
            self._reset(frame.image.shape)
        full_frame = Region(0, frame.image.shape[0], 0, frame.image.shape[1])
        if self._roi is None:
            self._accept(detect_roi(frame), frame)
        elif self._content != full_frame and self._has_letterbox_shrunk(frame.image):
            self._accept(detect_roi(frame, self._roi.stereo), frame)
            self._debounce_seconds = min(2 * self._debounce_seconds, _MAX_DEBOUNCE_SECONDS)
        elif frame.time >= self._next_detection_time:
            self._update_candidate(frame, self._roi)
        return self._roi or ROI(full_frame, _compute_stretch(frame.pixel_aspect))

    def _has_letterbox_shrunk(self, image: RGB) -> bool:
        old, new = self._content, _detect_content_region(image)
        if old is None or new is None:
            return False
        growth = old.top - new.top, new.bottom - old.bottom, old.left - new.left, new.right - old.right
        return max(growth) > _EDGE_TOLERANCE

    def _update_candidate(self, frame: Frame, current: ROI) -> None:
        self._next_detection_time = frame.time + _DETECTION_INTERVAL_SECONDS
        detected = detect_roi(frame, current.stereo)
        if detected is None or _is_close(detected, current):
            self._candidate = None
        elif self._candidate is None or not _is_close(detected, self._candidate):
            self._candidate = detected
            self._candidate_start_time = frame.time
        elif frame.time - self._candidate_start_time >= self._debounce_seconds:
            self._accept(detected, frame)

    def _accept(self, roi: ROI | None, frame: Frame) -> None:
        self._roi = roi
        self._content = _detect_content_region(frame.image)
        self._candidate = None


def _is_close(first: ROI, second: ROI) -> bool:
    return first.stretch == second.stretch and np.abs(np.subtract(first.region, second.region)).max() <= _EDGE_TOLERANCE
