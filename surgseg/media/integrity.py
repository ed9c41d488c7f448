"""Detection of lost frames and truncation.

FFmpeg skips data that it cannot parse, and ends a truncated file without an error. Lost frames leave a gap in the
timestamps, but so does a variable frame rate. A gap is therefore a hole only where the demuxer also skipped bytes or
flagged a packet, or the decoder reported an error. Truncation is judged against the length that the header declares.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from uuid import UUID

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from surgseg.media.containers import get_declared_frame_count, is_format, select_video_stream
from surgseg.utils.urls import is_url

_MAX_LISTED_RANGES = 5
_MAX_CONSECUTIVE_ERRORS = 100
_MAX_EVIDENCE_AGE = 3
"""Parsers and frame reordering delay a timestamp gap by up to this many packets after the damage."""
_MAX_HOLE_SECONDS = 2
"""In a transport stream, a longer gap that ends at a key frame is the pause between two concatenated recordings."""
_MAX_PACKET_FRAMING_BYTES = 128
"""The overhead between two packets in Matroska and FLV, which store packets contiguously."""
_MAX_BLOCK_PADDING_BYTES = 1024
"""The padding of a block in other containers, until a file has shown more."""
_MAX_BLOCK_BYTES = 4096
_TRANSPORT_PACKET_SIZES = (188, 192, 204)
"""Plain, with a time code as on Blu-ray, and with error correction."""
_DURATION_TOLERANCE_SECONDS = 0.08
"""Muxers differ on whether the duration includes the audio encoder's delay."""
_MAX_TRAILER_BYTES = 8192
_ASF_HEADER_BYTES = 8192
_AVI_CHUNK_HEADER_BYTES = 8
_ASF_FILE_PROPERTIES_ID = UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_MATROSKA_TRAILER_IDS = tuple(map(bytes.fromhex, ("1c53bb6b", "1254c367", "114d9b74", "1043a770", "1941a469")))
"""Cues, Tags, SeekHead, Chapters and Attachments: the elements that may follow the last cluster."""


@dataclass
class Damage:
    """The damage found so far in one pass over a video. It is falsy if there is none.

    Attributes:
        frames: The first and last number of each range of frames that were lost or decoded with errors.
        truncation: Where and why the video ended prematurely.
    """

    frames: list[list[int]] = field(default_factory=list)
    truncation: str | None = None

    def __bool__(self) -> bool:
        return bool(self.frames or self.truncation)

    def record_frames(self, first: int, last: int) -> None:
        """Record a range of damaged frames, and merge it with the previous range if they touch.

        Args:
            first: The first frame number.
            last: The last frame number, inclusive.
        """
        if self.frames and first <= self.frames[-1][1] + 1:
            self.frames[-1][1] = max(last, self.frames[-1][1])
        else:
            self.frames.append([first, last])

    def record_truncation(self, last_frame: int, cause: str) -> None:
        """Record a premature end.

        Args:
            last_frame: The number of the last decoded frame.
            cause: The evidence, as a clause.
        """
        self.truncation = f"breaks after frame {last_frame} ({cause})"

    def describe(self) -> str:
        """Describe the damage.

        Returns:
            A predicate that follows the video's name in a message.
        """
        problems = []
        if self.frames:
            ranges = [str(first) if first == last else f"{first} to {last}" for first, last in self.frames]
            suffix = " and more" if len(ranges) > _MAX_LISTED_RANGES else ""
            problems.append(f"has lost or damaged frames ({', '.join(ranges[:_MAX_LISTED_RANGES])}{suffix})")
        if self.truncation:
            problems.append(self.truncation)
        return " and ".join(problems)


class BrokenVideoError(OSError):
    """Raised after the last readable frame of a damaged or truncated video.

    Args:
        message: The error message.
        damage: What was lost.
    """

    def __init__(self, message: str, damage: Damage | None = None) -> None:
        super().__init__(message)
        self.damage = damage or Damage()


class PacketReader:
    """An iterable of the non-empty packets of the selected video stream, which checks their integrity.

    Args:
        container: An open container.
        fps: Its frame rate.
        on_loss: Called where data is missing or damaged, before the frames after the hole are decoded.
    """

    def __init__(self, container: InputContainer, fps: float, on_loss: Callable[[], None]) -> None:
        self._container = container
        self._stream = select_video_stream(container)
        self._fps = fps
        self._on_loss = on_loss
        self._is_transport_stream = is_format(container, "mpegts", "hls")
        self._is_local_transport_stream = is_format(container, "mpegts") and not is_url(container.name)
        # MP4 and AVI have an index, and transport streams may contain any amount of stuffing.
        self._detects_skips = not self._is_transport_stream and not is_format(container, "mp4", "avi")
        self._skips = _SkipDetector(is_contiguous=is_format(container, "matroska", "flv"))
        entries = self._stream.index_entries if is_format(container, "avi") else ()
        self._avi_index = {entry.pos + _AVI_CHUNK_HEADER_BYTES: entry.timestamp for entry in entries}
        self._avi_lost_count = 0
        self._evidence_age: int | None = None
        self._last_dts: int | None = None
        self._last_position: int | None = None
        self._packet_count = 0
        self._end_time = 0.0
        self._read_error: str | None = None

    def __iter__(self) -> Iterator[av.Packet[VideoStream]]:
        # The first ASF block after a hole is reported at the position of the hole, so the skip appears only at the
        # next block. The packets from a gap to that block are buffered until then.
        is_asf = is_format(self._container, "asf")
        buffered: list[av.Packet[VideoStream]] = []
        for packet in self._read_video_packets():
            has_gap = self._check_video_packet(packet)
            if buffered and packet.pos != buffered[0].pos:
                if self._evidence_age is not None:
                    self._evidence_age = None
                    self._on_loss()
                yield from buffered
                buffered = []
            if buffered or (has_gap and is_asf and packet.pos is not None):
                buffered.append(packet)
            else:
                yield packet
        yield from buffered

    def _read_video_packets(self) -> Iterator[av.Packet[VideoStream]]:
        for packet in self._demux():
            if not packet.size:
                continue  # An empty packet would flush the decoder.
            if packet.pts is not None:
                self._end_time = max(self._end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            is_video = packet.stream_index == self._stream.index
            if self._detects_skips and self._skips.add_packet(packet, is_video):
                self._evidence_age = 0
            if is_video:
                yield packet

    def _demux(self) -> Iterator[av.Packet]:
        error_count = 0
        while True:
            try:
                for packet in self._container.demux():
                    error_count = 0
                    yield packet
                return
            except IndexError:
                return  # PyAV raises this at the end of a file in which a stream appeared after the header.
            except av.FFmpegError as error:
                error_count += 1
                if not isinstance(error, av.InvalidDataError) or error_count > _MAX_CONSECUTIVE_ERRORS:
                    self._read_error = error.strerror
                    return
                self._on_loss()

    def _check_video_packet(self, packet: av.Packet) -> bool:
        """Return whether a gap precedes the packet, and report any loss."""
        self._packet_count += 1
        if self._avi_index:
            self._correct_avi_timestamp(packet)
        has_gap = self._advance_timestamp(packet)
        if self._is_local_transport_stream:
            self._check_transport_packets(packet, may_restart=packet.is_keyframe and not has_gap)
        elif packet.is_corrupt and self._is_transport_stream:
            self._evidence_age = 0  # The flag is also set where recordings or segments were concatenated.
        elif packet.is_corrupt:
            self._on_loss()
        self._last_position = self._last_position if packet.pos is None else packet.pos

        age, self._evidence_age = self._evidence_age, None
        if has_gap and (age is not None or is_format(self._container, "mxf")):  # MXF has a constant frame rate.
            self._on_loss()
        elif age == _MAX_EVIDENCE_AGE:
            self._skips.accept_skip()
        elif age is not None:
            self._evidence_age = age + 1
        return has_gap

    def _advance_timestamp(self, packet: av.Packet) -> bool:
        """Return whether a gap precedes the packet."""
        if packet.dts is None:
            return False
        step_seconds = 0 if self._last_dts is None else float((packet.dts - self._last_dts) * packet.time_base)
        self._last_dts = packet.dts
        is_pause = step_seconds > _MAX_HOLE_SECONDS and packet.is_keyframe and is_format(self._container, "mpegts")
        return step_seconds > 1.5 / self._fps and not is_pause

    def _check_transport_packets(self, packet: av.Packet, may_restart: bool) -> None:
        start, end = self._last_position, packet.pos
        if start is not None and end is not None and 0 <= start < end:
            content = _read_bytes(self._container, start, end - start + max(_TRANSPORT_PACKET_SIZES))
            if _has_lost_transport_packets(content, end - start, self._stream.id, may_restart):
                self._on_loss()

    def _correct_avi_timestamp(self, packet: av.Packet) -> None:
        """Apply the timestamp in the index. FFmpeg derives AVI timestamps by counting packets, which hides holes."""
        if packet.dts is None:
            return
        lost_count = self._avi_index.get(packet.pos or 0, packet.dts) - packet.dts
        if lost_count > self._avi_lost_count:
            self._avi_lost_count = lost_count
            self._on_loss()
        packet.dts += self._avi_lost_count

    def detect_truncation(self) -> str | None:
        """Check, after the last packet, whether the input ended prematurely.

        Returns:
            The evidence as a clause, or `None` if there is none.
        """
        if self._read_error:
            return self._read_error
        if is_format(self._container, "mp4"):
            expected_count = len(self._stream.index_entries)
            is_short = self._packet_count < expected_count
            return f"it has {self._packet_count} of the {expected_count} frames in its index" if is_short else None
        if is_format(self._container, "avi"):
            return self._check_avi_frame_count()
        if self._has_partial_packet():
            return "it ends in the middle of a packet"
        if declared_size := _read_declared_size(self._container):
            size = self._container.size or 0
            if size < declared_size:
                return f"it has {size} of the {declared_size} bytes that its header declares"
            # The last frame may be held until the declared duration. An interrupted copy may also have the full size,
            # but ends in bytes that are not packets.
            if size - self._skips.end_position <= _MAX_TRAILER_BYTES:
                return None
        return self._check_duration()

    def _check_avi_frame_count(self) -> str | None:
        declared_count = get_declared_frame_count(self._stream) or 0
        count = 0 if self._last_dts is None else self._last_dts + 1
        # FFmpeg shortens the duration of a file that is smaller than its header declares.
        has_declared_size = self._stream.duration == declared_count
        ends_in_dropped_frames = has_declared_size and max(self._avi_index.values(), default=-1) + 1 == count
        if count >= declared_count or ends_in_dropped_frames:
            return None
        return f"it has {count} of the {declared_count} frames that its header declares"

    def _check_duration(self) -> str | None:
        if self._container.duration_estimation_method != "stream" or is_format(self._container, "hls", "dash"):
            return None  # The duration is an estimate.
        duration = (self._container.duration or 0) / av.time_base
        if duration - self._end_time <= _DURATION_TOLERANCE_SECONDS + 1 / self._fps:
            return None
        return f"it ends at {self._end_time:.1f} s of the {duration:.1f} s that its header declares"

    def _has_partial_packet(self) -> bool:
        """Return whether a local file that declares no length has an incomplete packet after the last complete one."""
        if self._last_position is None or is_url(self._container.name):
            return False
        if self._is_local_transport_stream:
            remaining = (self._container.size or 0) - self._last_position
            # FFmpeg's positions count the 16 parity bytes of a 204-byte packet as leading the next one.
            return remaining % 204 != 16 and all(remaining % packet_size for packet_size in _TRANSPORT_PACKET_SIZES)
        if is_format(self._container, "matroska") and not self._container.duration:
            rest = _read_bytes(self._container, self._skips.end_position, _MAX_PACKET_FRAMING_BYTES + 1)
            return len(rest) > _MAX_PACKET_FRAMING_BYTES and not any(tag in rest for tag in _MATROSKA_TRAILER_IDS)
        return False


class _SkipDetector:
    """Finds the bytes that a demuxer skipped, from the positions and sizes of the packets of all streams.

    Args:
        is_contiguous: Each packet has its own position. Otherwise a position is that of the block in which the packet
            starts, and the streams may be demuxed out of order.
    """

    def __init__(self, is_contiguous: bool) -> None:
        self.end_position = 0
        """A lower bound on the position after the last packet."""
        self._is_contiguous = is_contiguous
        self._tolerance = _MAX_PACKET_FRAMING_BYTES if is_contiguous else _MAX_BLOCK_PADDING_BYTES
        self._block_position: int | None = None
        self._block_size = 0
        self._is_synchronized = False
        self._max_framing = 0
        self._last_skip = 0

    def add_packet(self, packet: av.Packet, is_video: bool) -> bool:
        """Return whether more bytes than the container's overhead precede the packet."""
        has_skip = False
        if packet.pos is not None:
            if packet.pos != self._block_position:
                self._block_position, self._block_size = packet.pos, 0
            if is_video or self._is_contiguous:
                has_skip = self._synchronize(packet.pos + self._block_size)
        size = packet.size + sum(side_data.data_size for side_data in packet.iter_sidedata())
        self.end_position += size
        self._block_size += size
        if not self._is_contiguous:
            self._max_framing += 20 + size // 64  # A header per packet, and one per block that it spans.
        return has_skip

    def _synchronize(self, position: int) -> bool:
        skip = position - self.end_position
        if skip <= 0 and not self._is_contiguous:
            return False
        has_skip = self._is_synchronized and abs(skip) > self._tolerance + self._max_framing
        if has_skip:
            self._last_skip = skip
        self.end_position, self._is_synchronized = position, True
        # The framing that the skip does not account for may be inside the current block.
        self._max_framing = min(max(0, self._max_framing - abs(skip)), _MAX_BLOCK_BYTES)
        return has_skip

    def accept_skip(self) -> None:
        """Treat skips like the last one, which lost no frames, as padding."""
        if not self._is_contiguous:
            self._tolerance = max(self._tolerance, 2 * self._last_skip)


def _has_lost_transport_packets(content: bytes, length: int, stream_id: int, may_restart: bool) -> bool:
    """Return whether a sync byte is wrong or the continuity counter jumps, in `length` bytes and the next header.

    FFmpeg checks both, but its parsers often drop the flag that it sets.
    """
    for packet_size in _TRANSPORT_PACKET_SIZES:
        # FFmpeg's positions count the bytes beyond 188 as leading the packet.
        headers = [content[start : start + 4] for start in range(packet_size - 188, length + packet_size, packet_size)]
        if length % packet_size == 0 and all(header.startswith(b"G") for header in headers):
            counters = [header[3] for header in headers if int.from_bytes(header[1:3]) & 0x1FFF == stream_id]
            return not may_restart and any((second - first) % 16 > 1 for first, second in pairwise(counters))
    return True


def _read_declared_size(container: InputContainer) -> int | None:
    """Return the file size in the header of a local FLV or WMV file. One that was streamed declares none."""
    if is_format(container, "flv"):
        size = container.metadata.get("filesize", "")
        return int(size) if size.isdecimal() else None
    if is_format(container, "asf"):  # FFmpeg does not expose the field.
        _, _, properties = _read_bytes(container, 0, _ASF_HEADER_BYTES).partition(_ASF_FILE_PROPERTIES_ID)
        return int(struct.unpack_from("<24xQ", properties)[0]) if len(properties) >= 32 else None
    return None


def _read_bytes(container: InputContainer, position: int, count: int) -> bytes:
    if is_url(container.name):
        return b""
    with Path(container.name).open("rb") as file:
        file.seek(position)
        return file.read(count)
