"""Reading of cameras and network streams, with frame dropping to bound the latency."""

import re
import time
from collections.abc import Iterator
from copy import deepcopy
from itertools import count
from pathlib import Path
from threading import Condition, Thread
from urllib.parse import urlsplit
from urllib.request import url2pathname

import cv2
import numpy as np
from av.container import InputContainer

from surgseg.media.containers import is_finite, open_url
from surgseg.media.decoding import Decoder
from surgseg.media.frames import DEFAULT_FPS, Frame
from surgseg.media.integrity import BrokenVideoError, Damage
from surgseg.media.video import Video
from surgseg.utils.urls import describe_source, is_url

_FILE_SERVER_SCHEMES = ("http://", "https://", "ftp://")


def is_camera(source: object) -> bool:
    """Check whether a source is a camera index.

    Args:
        source: Any object.

    Returns:
        True for an integer, and for a string of one or two digits that is not an existing path.
    """
    if isinstance(source, str):
        return re.fullmatch(r"\d\d?", source) is not None and not Path(source).exists()
    return isinstance(source, int)


def open_video(source: str | Path | int, fps: float = DEFAULT_FPS) -> Video | LiveVideo:
    """Open any source of frames.

    Args:
        source: A file, a directory of frames, a URL or a camera index.
        fps: The frame rate of a directory, and of a raw stream that declares none.

    Returns:
        A `LiveVideo` for a camera or a live stream, otherwise a `Video`.
    """
    location = str(source)
    if is_camera(source):
        return LiveVideo(location)
    if not is_url(source):
        return Video(location, fps)
    if location.lower().startswith("file://"):
        return Video(url2pathname(urlsplit(location).path), fps)
    if not location.lower().startswith(_FILE_SERVER_SCHEMES):
        return LiveVideo(location)
    connection = open_url(location, live=True)
    if not is_finite(connection):
        return LiveVideo(location, connection)
    connection.close()
    return Video(location, fps)


class LiveVideo:
    """An iterable of the newest frames of a live source. Frames that arrive while the consumer is busy are dropped.

    Frames keep their numbers, so dropped frames leave a gap.

    Args:
        source: A camera index or the URL of a stream.
        connection: The stream, if it is already open.

    Attributes:
        name: The source without credentials.
        dropped: The number of frames dropped in the current pass.
        damage: What the source has lost in the current pass.
    """

    fps = DEFAULT_FPS
    frame_count = None

    def __init__(self, source: int | str, connection: InputContainer | None = None) -> None:
        self.name = describe_source(source)
        self.dropped = 0
        self.damage = Damage()
        self._source = str(source)
        self._connection = connection

    def __iter__(self) -> Iterator[Frame]:
        self.dropped = 0
        self.damage = Damage()
        buffer = _LatestFrameBuffer()
        Thread(target=self._receive_frames, args=(buffer,), daemon=True, name="surgseg-live").start()
        frame = None
        try:
            while item := buffer.get():
                frame, self.dropped = item
                yield frame
        finally:
            buffer.close()
        if buffer.error:
            raise buffer.error
        if frame is None and not self.damage:
            self.damage.record_truncation(0, "it sent no frames")
        if error := self.get_damage_error():
            raise error

    def get_damage_error(self) -> BrokenVideoError | None:
        """Report what the source has lost so far.

        Returns:
            The error that describes the damage, or `None` if there is none.
        """
        if not self.damage:
            return None
        damage = deepcopy(self.damage)  # The receiver thread may still modify the original.
        return BrokenVideoError(f"{self.name} {damage.describe()}; check the source.", damage)

    def _receive_frames(self, buffer: _LatestFrameBuffer) -> None:
        try:
            for frame in self._read_stream() if is_url(self._source) else self._read_camera():
                if not buffer.put(frame):
                    break
        except Exception as error:  # Re-raised in the consumer's thread.
            buffer.error = error
        buffer.close()

    def _read_camera(self) -> Iterator[Frame]:
        camera = cv2.VideoCapture(int(self._source))
        start_time = None
        try:
            for number in count(1):
                has_frame, bgr = camera.read()
                if not has_frame:
                    self.damage.record_truncation(number - 1, "the camera returned no frame")
                    return
                now = time.monotonic()
                start_time = start_time or now
                yield Frame(number, now - start_time, np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)))
        finally:
            camera.release()

    def _read_stream(self) -> Iterator[Frame]:
        connection = self._connection or open_url(self._source, live=True)
        self._connection = None
        with connection:
            yield from Decoder(connection, self.fps, self.damage, live=True).decode_frames(lambda number: True)


class _LatestFrameBuffer:
    """A thread-safe buffer of one frame, which a newer frame overwrites."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._frame: Frame | None = None
        self._dropped_count = 0
        self._is_closed = False
        self._condition = Condition()

    def put(self, frame: Frame) -> bool:
        """Return False if the consumer has closed the buffer."""
        with self._condition:
            if self._frame is not None:
                self._dropped_count += 1
            self._frame = frame
            self._condition.notify()
            return not self._is_closed

    def get(self) -> tuple[Frame, int] | None:
        """Return the next frame and the number of frames dropped so far, or `None` once closed. Blocks until then."""
        with self._condition:
            self._condition.wait_for(lambda: self._frame or self._is_closed)
            frame, self._frame = self._frame, None
            return (frame, self._dropped_count) if frame else None

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
