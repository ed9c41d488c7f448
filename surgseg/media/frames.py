"""The frame type, and its conversion from FFmpeg's frames."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import av
import numpy as np
from av.video.format import VideoFormat
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from surgseg.media.arrays import RGB, convert_to_uint8

DEFAULT_FPS = 30.0
FrameFilter = Callable[[int], bool]
"""A predicate on frame numbers."""


class Frame(NamedTuple):
    """A video frame.

    Attributes:
        number: The 1-based frame number.
        time: Seconds since frame 1.
        image: The upright uint8 RGB image of shape (H, W, 3).
    """

    number: int
    time: float
    image: RGB

    @property
    def pixel_aspect(self) -> float:
        """The width of a pixel divided by its height."""
        return 1.0


class DecodedFrame(Frame):
    """A frame whose pixels may not be square. Like `Frame`, it unpacks into number, time and image."""

    pixel_aspect: float = 1.0


class _Orientation(NamedTuple):
    """A display matrix, decomposed into steps that are applied in field order."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def from_frame(cls, av_frame: av.VideoFrame) -> Self:
        matrix = av_frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        # A point (x, y) is displayed at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(a) >= abs(b):
            return cls(transpose=False, flip_rows=d < 0, flip_columns=a < 0)
        return cls(transpose=True, flip_rows=b < 0, flip_columns=c < 0)

    def apply(self, image: RGB) -> RGB:
        if self.transpose:
            image = image.swapaxes(0, 1)
        if self.flip_rows:
            image = image[::-1]
        if self.flip_columns:
            image = image[:, ::-1]
        return np.ascontiguousarray(image)


def is_16_bit(pixel_format: VideoFormat | None) -> bool:
    """Check whether a pixel format may hold sensor data with fewer significant bits than it declares.

    Args:
        pixel_format: The format of a stream or a frame.

    Returns:
        True for 16-bit grayscale and RGB formats.
    """
    return pixel_format is not None and pixel_format.name.startswith(("gray16", "rgb48", "rgba64", "gbrp16"))


def get_16_bit_pixels(av_frame: av.VideoFrame) -> NDArray[Any]:
    """Get the unscaled pixels of a frame for which `is_16_bit` holds.

    Args:
        av_frame: The decoded frame.

    Returns:
        A uint16 array of shape (H, W) or (H, W, 3).
    """
    return av_frame.to_ndarray(format="rgb48le" if av_frame.format.is_rgb else "gray16le")


class FrameConverter:
    """Converts the decoded frames of one video to upright RGB frames.

    Args:
        first_frame: A decoded frame, whose display matrix applies to all frames.
        pixel_aspect: The sample aspect ratio of the stream.
        min_bit_depth: A lower bound on the number of significant bits of 16-bit frames.
    """

    def __init__(self, first_frame: av.VideoFrame, pixel_aspect: float, min_bit_depth: int) -> None:
        self._orientation = _Orientation.from_frame(first_frame)
        self._pixel_aspect = 1 / pixel_aspect if self._orientation.transpose else pixel_aspect
        self._min_bit_depth = min_bit_depth
        self._reformatter = VideoReformatter()  # Reused, because its setup costs more than a conversion.

    def convert(self, av_frame: av.VideoFrame, number: int, time: float) -> Frame:
        """Convert one frame.

        Args:
            av_frame: The decoded frame.
            number: Its 1-based frame number.
            time: Seconds since frame 1.

        Returns:
            The frame, with its pixel aspect ratio.
        """
        if is_16_bit(av_frame.format):
            image = convert_to_uint8(get_16_bit_pixels(av_frame), self._min_bit_depth)
        else:
            image = np.asarray(self._reformatter.reformat(av_frame, format="rgb24", threads=1).to_ndarray(), np.uint8)
        frame = DecodedFrame(number, time, self._orientation.apply(image))
        frame.pixel_aspect = self._pixel_aspect
        return frame
