"""The decoding loop for files and streams, which assigns frame numbers and times."""

from collections.abc import Iterator
from itertools import chain
from time import monotonic_ns

import av
from av.container import InputContainer

from surgseg.media.containers import get_frame_rate, get_pixel_aspect, has_timestamps, is_format, select_video_stream
from surgseg.media.frames import Frame, FrameConverter, FrameFilter
from surgseg.media.integrity import Damage, PacketReader

_MAX_REORDERED_FRAMES = 16
"""A lost packet appears as a gap in the frame times at most this many frames later."""
_MAX_JITTER_SECONDS = 1
"""A larger backward step of the timestamps is a clock restart."""


class Decoder:
    """One pass over an open container. It continues after damage, and the later frames keep their numbers.

    Args:
        container: A container with a video stream.
        default_fps: The frame rate of a stream that declares none.
        damage: Receives the lost frames and any truncation.
        live: The frames arrive in real time.

    Attributes:
        frame_number: The number of the last decoded frame, or 0.
    """

    def __init__(self, container: InputContainer, default_fps: float, damage: Damage, live: bool = False) -> None:
        self.frame_number = 0
        self._stream = select_video_stream(container)
        self._fps = get_frame_rate(container, default_fps)
        self._clock = _FrameClock(container, self._fps, live)
        self._packets = PacketReader(container, self._fps, on_loss=self._mark_loss)
        self._damage = damage
        self._frames_since_loss = _MAX_REORDERED_FRAMES
        self._is_loss_recorded = True
        self._time = 0.0

    def decode_frames(self, is_selected: FrameFilter, min_bit_depth: int = 8) -> Iterator[Frame]:
        """Decode the whole stream.

        Args:
            is_selected: Selects the frames to convert to RGB and yield.
            min_bit_depth: A lower bound on the number of significant bits of 16-bit frames.

        Yields:
            The selected frames in display order.
        """
        converter = None
        has_key_frame = False
        for av_frame in self._decode_packets():
            converter = converter or FrameConverter(av_frame, get_pixel_aspect(self._stream), min_bit_depth)
            time = self._clock.advance(av_frame)
            if self._is_near_loss() and self.frame_number and time == self._time:
                continue  # The decoder delayed it until after the hole, so it is already counted as lost.
            has_key_frame |= av_frame.key_frame
            is_corrupt = av_frame.is_corrupt and has_key_frame
            if is_corrupt:
                self._mark_loss()
            self._advance(time)
            if is_corrupt:
                self._record_loss(self.frame_number, self.frame_number)
            if is_selected(self.frame_number):
                yield converter.convert(av_frame, self.frame_number, time)
        if cause := self._packets.detect_truncation():
            self._damage.record_truncation(self.frame_number, cause)
        elif not self._is_loss_recorded:
            self._record_loss(self.frame_number - self._frames_since_loss + 1, self.frame_number)

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        # A recording may start between key frames. Packets before the first one are undecodable, but not damage.
        has_key_packet = False
        for packet in chain(self._packets, [None]):  # None flushes the decoder.
            has_key_packet |= packet is not None and packet.is_keyframe
            try:
                yield from self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                if has_key_packet:
                    self._mark_loss()

    def _is_near_loss(self) -> bool:
        return self._frames_since_loss < _MAX_REORDERED_FRAMES

    def _advance(self, time: float) -> None:
        """Step to the next frame. Near a loss, the frames that fit in a time gap are counted as lost."""
        missing_count = round((time - self._time) * self._fps) - 1
        if self._is_near_loss() and missing_count > 0:
            self._record_loss(self.frame_number + 1, self.frame_number + missing_count)
            self.frame_number += missing_count
        elif not self._is_near_loss() and not self._is_loss_recorded:
            # Neither a gap nor a flag identified the affected frames.
            self._record_loss(self.frame_number - _MAX_REORDERED_FRAMES + 1, self.frame_number)
        self._frames_since_loss += 1
        self._time = time
        self.frame_number += 1

    def _mark_loss(self) -> None:
        if not self._is_near_loss():
            self._is_loss_recorded = False
        self._frames_since_loss = 0

    def _record_loss(self, first: int, last: int) -> None:
        last = max(1, last)
        self._damage.record_frames(min(max(1, first), last), last)
        self._is_loss_recorded = True


class _FrameClock:
    """Converts the container's timestamps to monotonic seconds since the first frame."""

    def __init__(self, container: InputContainer, fps: float, live: bool) -> None:
        time_base = select_video_stream(container).time_base
        self._has_timestamps = has_timestamps(container)
        self._is_avi = is_format(container, "avi")
        # Network cameras send JPEGs without timestamps, at a variable rate.
        self._uses_arrival_time = live and (not self._has_timestamps or is_format(container, "mpjpeg"))
        if self._uses_arrival_time:
            self._ticks_per_second = 1e9
        elif self._has_timestamps and time_base:
            self._ticks_per_second = float(1 / time_base)
        else:
            self._ticks_per_second = fps
        self._ticks_per_frame = max(1, round(self._ticks_per_second / fps))
        self._origin: int | None = None
        self._ticks: int | None = None

    def advance(self, av_frame: av.VideoFrame) -> float:
        """Return the time of the next frame."""
        expected_ticks = 0 if self._ticks is None else self._ticks + self._ticks_per_frame
        timestamp = self._get_timestamp(av_frame)
        if timestamp is None:
            self._ticks = expected_ticks
        else:
            if self._origin is None or self._is_restart(timestamp - self._origin, av_frame):
                self._origin = timestamp - expected_ticks
            self._ticks = max(timestamp - self._origin, self._ticks or 0)
        return self._ticks / self._ticks_per_second

    def _get_timestamp(self, av_frame: av.VideoFrame) -> int | None:
        if self._uses_arrival_time:
            return monotonic_ns()
        if not self._has_timestamps:
            return None
        # AVI stores only the decoding order, and the display times that FFmpeg derives are wrong around B-frames.
        return av_frame.dts if self._is_avi else av_frame.best_effort_timestamp

    def _is_restart(self, ticks: int, av_frame: av.VideoFrame) -> bool:
        """Return whether another recording starts at this frame, as in concatenated files."""
        backward_seconds = ((self._ticks or 0) - ticks) / self._ticks_per_second
        return backward_seconds > (0 if av_frame.key_frame else _MAX_JITTER_SECONDS)
