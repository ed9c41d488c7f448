"""Opening of files and URLs with FFmpeg, and queries of their headers."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import cast

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition
from av.video.stream import VideoStream

from surgseg.media.arrays import check_size
from surgseg.media.images import check_not_dicom, count_tiff_pages
from surgseg.utils.urls import TIMEOUT_SECONDS, redact_url

_UNKNOWN_AVI_LENGTH = 2**30
"""The frame count in the header of an AVI file that was written to a pipe."""
_THUMBNAIL = Disposition.attached_pic | Disposition.timed_thumbnails


def open_file(path: Path, name: str) -> InputContainer:
    """Open a local video file.

    Args:
        path: The file.
        name: Its name in error messages.

    Returns:
        A container with a decodable video stream.

    Raises:
        ValueError: The file is not a video, or is in a format of which FFmpeg would read only a part.
    """
    check_not_dicom(path, name)
    if (page_count := count_tiff_pages(path)) > 1:
        raise ValueError(f"{name} is a TIFF stack of {page_count} pages; save them as a directory of frames.")
    # A playlist in a local file must not reach the network. The full FLV metadata includes the file size.
    options = {"protocol_whitelist": "file", "flv_full_metadata": "1"}
    try:
        container = av.open(str(path.absolute()), options=options)
    except av.FFmpegError as error:
        raise ValueError(f"{name} is not a readable video ({error.strerror}); use AVI, MP4 or MKV.") from error
    return _validate_container(container, name)


def open_url(url: str, live: bool) -> InputContainer:
    """Open a remote file or a network stream.

    Args:
        url: The source.
        live: Probe for half a second at most, to reduce the startup latency.

    Returns:
        A container with a decodable video stream.

    Raises:
        OSError: The URL cannot be opened. The message contains no credentials.
    """
    options = {"analyzeduration": "500000"} if live else {}
    try:
        container = av.open(url, options=options, timeout=TIMEOUT_SECONDS)
    except av.FFmpegError as error:
        # FFmpeg's error contains the full URL, so it must not appear in a traceback.
        raise OSError(f"{redact_url(url)} cannot be opened ({error.strerror}); check the source.") from None
    return _validate_container(container, redact_url(url))


def _validate_container(container: InputContainer, name: str) -> InputContainer:
    has_video = any(not stream.disposition & _THUMBNAIL for stream in container.streams.video)
    try:
        # FFmpeg renders a text file as a terminal animation, with the format "tty".
        if not has_video or is_format(container, "tty"):
            raise ValueError(f"{name} has no video stream; pass a video file or a directory of frames.")
        codec_context = select_video_stream(container).codec_context
        if codec_context is None:
            raise ValueError(f"{name} has a codec that FFmpeg cannot decode; convert it to H.264.")
        check_size((codec_context.height, codec_context.width), name)
    except ValueError:
        container.close()
        raise
    return container


def select_video_stream(container: InputContainer) -> VideoStream:
    """Select the video stream that FFmpeg would play.

    Args:
        container: A container with at least one video stream.

    Returns:
        FFmpeg's best stream, unless that is a thumbnail or a single frame and another stream is not.
    """
    best = container.streams.best("video")
    best_index = best.index if best else None
    return max(
        container.streams.video,
        key=lambda stream: (not stream.disposition & _THUMBNAIL, stream.frames != 1, stream.index == best_index),
    )


def is_format(container: InputContainer, *names: str) -> bool:
    """Check a container's format.

    Args:
        container: An open container.
        *names: FFmpeg's demuxer names, such as "matroska".

    Returns:
        True if the container has one of these formats.
    """
    return not set(names).isdisjoint(container.format.name.split(","))


def is_finite(container: InputContainer) -> bool:
    """Distinguish a recording from a live stream.

    Args:
        container: A container that was opened from a URL.

    Returns:
        True if it declares a size, a frame count or a final duration.
    """
    if is_format(container, "hls", "dash"):
        return bool(container.duration)
    if is_format(container, "mpjpeg"):
        return False
    # A live MP4 declares the duration of the fragments so far.
    has_duration = bool(container.duration) and not is_format(container, "mp4")
    return bool(container.size or get_declared_frame_count(select_video_stream(container)) or has_duration)


def needs_download(container: InputContainer) -> bool:
    """Check whether a remote file must be read from a local copy. This consumes a packet.

    Args:
        container: A container that was opened from a URL.

    Returns:
        True for a raw stream, which may be the payload of a DICOM file, and for an MP4 with its index at the end on a
        server that does not support range requests.
    """
    try:
        return not has_timestamps(container) or next(container.demux()).size == 0
    except av.FFmpegError:
        return True


def has_timestamps(container: InputContainer) -> bool:
    """Check whether a container stores timestamps.

    Args:
        container: An open container.

    Returns:
        False for a raw stream such as H.264, for which FFmpeg assumes 25 frames per second.
    """
    return not container.format.flags & cast(int, Flags.no_timestamps.value)


def get_frame_rate(container: InputContainer, default: float) -> float:
    """Get the average frame rate of the selected video stream.

    Args:
        container: An open container.
        default: The rate of a stream that declares none.

    Returns:
        Frames per second.
    """
    stream = select_video_stream(container)
    if has_timestamps(container):
        return float(stream.average_rate or stream.guessed_rate or default)
    return float(stream.codec_context.framerate or default)


def get_declared_frame_count(stream: VideoStream) -> int | None:
    """Get the frame count in the header.

    Args:
        stream: A video stream.

    Returns:
        The count, or `None` if the header has none.
    """
    return stream.frames if 0 < stream.frames < _UNKNOWN_AVI_LENGTH else None


def get_pixel_aspect(stream: VideoStream) -> float:
    """Get the sample aspect ratio.

    Args:
        stream: A video stream.

    Returns:
        The width of a stored pixel divided by its height.
    """
    return float(stream.sample_aspect_ratio or 1)


def seek_key_frames(container: InputContainer, count: int) -> Iterator[av.VideoFrame]:
    """Decode key frames at evenly spaced times.

    Args:
        container: An open container.
        count: The number of times.

    Yields:
        The last key frame before each time, possibly repeated. Nothing if the container is not seekable.
    """
    if not (duration := container.duration):
        return
    stream = select_video_stream(container)
    with suppress(av.FFmpegError):
        for index in range(count):
            container.seek((container.start_time or 0) + int(duration * (index + 0.5) / count))
            yield from islice(container.decode(stream), 1)
