"""Frame-by-frame reading and writing of recordings."""

import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from surgseg.media.arrays import RGB, infer_bit_depth, resize_array
from surgseg.media.containers import (
    get_declared_frame_count,
    get_frame_rate,
    get_pixel_aspect,
    needs_download,
    open_file,
    open_url,
    seek_key_frames,
    select_video_stream,
)
from surgseg.media.decoding import Decoder
from surgseg.media.frames import DEFAULT_FPS, Frame, FrameConverter, FrameFilter, get_16_bit_pixels, is_16_bit
from surgseg.media.images import check_not_dicom, list_frame_files, read_bit_depth, read_image
from surgseg.media.integrity import BrokenVideoError, Damage
from surgseg.utils.files import compute_checksum
from surgseg.utils.urls import describe_source, download_file, is_url

__all__ = ["DEFAULT_FPS", "BrokenVideoError", "Frame", "Video", "VideoWriter"]

_MIN_KEY_FRAMES = 3
_MAX_DECODED_FOR_SAMPLE = 300
"""A video with fewer than `_MIN_KEY_FRAMES` seekable key frames is sampled within this many frames of its start."""
_BIT_DEPTH_SAMPLE_COUNT = 32
_OUTPUT_TIME_BASE = Fraction(1, 90_000)
_BT601_MATRIX = 6
"""The matrix coefficients of SMPTE 170M, as numbered in ITU-T H.273."""


class Video:
    """A video file or a directory of frames, as a repeatable iterable of upright RGB frames.

    A damaged video yields every readable frame, and then raises `BrokenVideoError`.

    Args:
        path: The file or directory, or the URL of a file.
        fps: The frame rate of a directory, and of a raw stream that declares none. Other files have their own times.

    Attributes:
        name: The path, or the URL without credentials.
        path: `name` as a path.
        fps: The average frame rate.
        frame_count: The number of images or the count in the file's header, or `None` if it has none.
        images: The image files of a directory by frame number. Empty for a video file.

    Raises:
        FileNotFoundError: The path does not exist, or is a directory without images.
        ValueError: The file is not a supported video.
    """

    def __init__(self, path: str | Path, fps: float = DEFAULT_FPS) -> None:
        self.name = describe_source(path)
        self.path = Path(self.name)
        self.fps = fps
        self.frame_count: int | None
        self.images: dict[int, Path] = {}
        self._url = str(path) if is_url(path) else None
        self._download_directory: TemporaryDirectory[str] | None = None
        self._is_anamorphic = False
        self._is_16_bit = False
        if not self._url and not self.path.exists():
            raise FileNotFoundError(f"{self.path} does not exist; pass a video file or a directory of frames.")
        if not self._url and self.path.is_dir():
            self._list_images()
        else:
            self._read_header()

    def _list_images(self) -> None:
        self.images = list_frame_files(self.path)
        self.frame_count = len(self.images)
        if not self.images:
            for path in self.path.iterdir():
                check_not_dicom(path, str(path))
            raise FileNotFoundError(f"{self.path} contains no images; pass a video file or a directory of frames.")

    def _read_header(self) -> None:
        with self._open() as container:
            stream = select_video_stream(container)
            self.fps = get_frame_rate(container, default=self.fps)
            self.frame_count = get_declared_frame_count(stream)
            self._is_anamorphic = get_pixel_aspect(stream) != 1
            self._is_16_bit = is_16_bit(stream.codec_context.format)
            if self._url and needs_download(container):
                self._download_directory = TemporaryDirectory()
                download_file(self._url, Path(self._download_directory.name, "video"))
                self._open().close()  # Validates the local copy.

    def _open(self) -> InputContainer:
        if self._download_directory:
            return open_file(Path(self._download_directory.name, "video"), self.name)
        return open_url(self._url, live=False) if self._url else open_file(self.path, self.name)

    def __iter__(self) -> Iterator[Frame]:
        return self.select(lambda number: True)

    def select(self, wanted: FrameFilter) -> Iterator[Frame]:
        """Read a subset of the frames. The others are not converted to RGB, which saves time.

        Args:
            wanted: A predicate on 1-based frame numbers.

        Yields:
            The selected frames in order.

        Raises:
            BrokenVideoError: After the last frame, if the video is damaged or truncated.
        """
        damage = Damage()
        yield from self._read_images(wanted, damage) if self.images else self._decode(wanted, damage)
        if damage:
            raise BrokenVideoError(f"{self.name} {damage.describe()}; copy it again.", damage)

    def every(self, step: int) -> Iterator[Frame]:
        """Read frames at a fixed stride.

        Args:
            step: The stride.

        Returns:
            Frames 1, 1 + step and so on. For a directory, whose numbers may have gaps, every `step`-th image.
        """
        if self.images:
            return self.select(set(list(self.images)[::step]).__contains__)
        return self.select(lambda number: (number - 1) % step == 0)

    def sample(self, count: int) -> list[Frame]:
        """Read frames from across the video quickly, by seeking to key frames where possible.

        Args:
            count: The maximum number of frames.

        Returns:
            The frames. Their numbers and times may be approximate.
        """
        frames = [] if self.images else self._sample_key_frames(count)
        if len(frames) >= _MIN_KEY_FRAMES:
            return frames
        span = len(self.images) or min(self.frame_count or _MAX_DECODED_FOR_SAMPLE, _MAX_DECODED_FOR_SAMPLE)
        frames = []
        with suppress(BrokenVideoError):  # A full pass reports the damage.
            for frame in islice(self.every(math.ceil(span / count)), count):
                frames.append(frame)
        return frames

    def pixel_aspect(self) -> float:
        """Get the pixel aspect ratio.

        Returns:
            The width of a pixel divided by its height, in the upright frames.
        """
        return next(iter(self)).pixel_aspect if self._is_anamorphic else 1.0

    def checksum(self) -> str | None:
        """Compute a checksum that distinguishes videos of the same name.

        Returns:
            The SHA-256 of the content, or `None` for a URL.
        """
        return None if self._url else compute_checksum(list(self.images.values()) or self.path)

    @cached_property
    def _bit_depth(self) -> int:
        """The significant bits of 16-bit frames. One value for the video keeps its dark frames from being amplified."""
        depths = [8]
        paths = list(self.images.values())
        for path in paths[:: max(1, len(paths) // _BIT_DEPTH_SAMPLE_COUNT)]:
            with suppress(OSError):  # Reading the frame reports the damage.
                depths.append(read_bit_depth(path))
        if self._is_16_bit:
            with self._open() as container, suppress(av.FFmpegError):
                # The frames after the last seek matter in a clip with few key frames.
                following = islice(container.decode(select_video_stream(container)), _BIT_DEPTH_SAMPLE_COUNT)
                for av_frame in chain(seek_key_frames(container, _BIT_DEPTH_SAMPLE_COUNT), following):
                    depths.append(infer_bit_depth(get_16_bit_pixels(av_frame)))
        return max(depths)

    def _sample_key_frames(self, count: int) -> list[Frame]:
        frames_by_time: dict[float, Frame] = {}
        with self._open() as container:
            pixel_aspect = get_pixel_aspect(select_video_stream(container))
            for av_frame in seek_key_frames(container, count):
                time = max(0.0, (av_frame.time or 0) - (container.start_time or 0) / av.time_base)
                converter = FrameConverter(av_frame, pixel_aspect, self._bit_depth)
                frames_by_time[time] = converter.convert(av_frame, round(time * self.fps) + 1, time)
        return list(frames_by_time.values())

    def _decode(self, is_selected: FrameFilter, damage: Damage) -> Iterator[Frame]:
        with self._open() as container:
            decoder = Decoder(container, self.fps, damage)
            yield from decoder.decode_frames(is_selected, self._bit_depth)
        if decoder.frame_number == 0 and not damage:
            raise ValueError(f"{self.name} contains no frames; copy it again.")

    def _read_images(self, is_selected: FrameFilter, damage: Damage) -> Iterator[Frame]:
        for number, path in self.images.items():
            if not is_selected(number):
                continue
            try:
                image = read_image(path, self._bit_depth)
            except OSError:
                damage.record_frames(number, number)
            else:
                yield Frame(number, (number - 1) / self.fps, image)


class VideoWriter:
    """A context manager that writes timestamped RGB frames as H.264 that browsers can play.

    Args:
        path: The destination file.
        fps: The nominal frame rate.
        quality: The quantization parameter of x264. Lower is better.
        pixel_aspect: The width of a pixel divided by its height.
    """

    def __init__(self, path: Path, fps: float, quality: int = 26, pixel_aspect: float = 1.0) -> None:
        self._container = av.open(str(path.absolute()), "w", options={"movflags": "+faststart"})
        # A constant quantizer avoids the analysis that a constant rate factor needs.
        options = {"preset": "ultrafast", "qp": str(quality)}
        self._stream = self._container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        self._encoder = self._stream.codec_context
        self._encoder.time_base = _OUTPUT_TIME_BASE
        self._encoder.thread_count = 1
        # OpenCV converts to limited-range BT.601. Without these tags, players assume BT.709 for HD sizes.
        self._encoder.colorspace = _BT601_MATRIX
        self._encoder.color_range = ColorRange.MPEG
        self._encoder.color_primaries = ColorPrimaries.BT709
        self._encoder.color_trc = ColorTrc.IEC61966_2_1
        if pixel_aspect != 1:
            self._encoder.sample_aspect_ratio = Fraction(pixel_aspect).limit_denominator(1000)
        self._last_pts = -1

    def write(self, image: RGB, time: float) -> None:
        """Encode one frame.

        Args:
            image: A uint8 image of shape (H, W, 3). It is resized to the size of the first frame.
            time: The presentation time in seconds.
        """
        if self._last_pts < 0:
            # 4:2:0 chroma subsampling requires even sides.
            self._encoder.height, self._encoder.width = (side + side % 2 for side in image.shape[:2])
        image = resize_array(image, (self._encoder.height, self._encoder.width))
        yuv = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420), np.uint8)  # Several times as fast as FFmpeg.
        av_frame = av.VideoFrame.from_numpy_buffer(yuv, format="yuv420p")
        self._last_pts = max(round(time / _OUTPUT_TIME_BASE), self._last_pts + 1)
        av_frame.pts = self._last_pts
        av_frame.time_base = _OUTPUT_TIME_BASE
        self._container.mux(self._stream.encode(av_frame))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._container:
            if self._last_pts >= 0:
                self._container.mux(self._stream.encode())
