from contextlib import suppress

import av
import numpy as np
import pytest
from recordings import remux_video, write_recording, zero_byte_range

from surgseg.media.video import BrokenVideoError, Video

COMMON_FORMATS = [
    ("a.mkv", "mjpeg"),
    ("a.avi", "mjpeg"),
    ("a.mov", "mjpeg"),
    ("a.mp4", "libx264"),
    ("a.ts", "libx264"),
]
OTHER_FORMATS = [("a.wmv", "wmv2"), ("a.mpg", "mpeg2video"), ("a.nut", "mpeg4"), ("a.ogv", "libvpx"), ("a.flv", "flv")]


def read_timestamps(path, rate=25):
    """Read an intact video, and return its frame times in units of frames."""
    frames = list(Video(path))
    assert [frame.number for frame in frames] == list(range(1, len(frames) + 1))
    return [round(frame.time * rate, 2) for frame in frames]


def read_damaged_video(path, message="lost or damaged frames"):
    frames = []
    with pytest.raises(BrokenVideoError, match=message) as caught:
        frames.extend(Video(path))
    return frames, caught.value.damage


def use_intra_frames(stream):
    """Make each frame a key frame, so that the decoder cannot detect a missing one."""
    stream.codec_context.options = {"g": "1"}


def extend_last_packet(packets):
    packets[-1].duration = int(2 / packets[-1].time_base)
    return packets


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "a.flv", "a.avi"])
def test_late_start_time_is_intact(tmp_path, name):
    assert read_timestamps(write_recording(tmp_path / name, timestamps=range(300, 340))) == list(range(40))


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts", "a.flv", "a.avi"])
def test_longer_audio_stream_is_intact(tmp_path, name):
    assert len(read_timestamps(write_recording(tmp_path / name, audio_seconds=3))) == 40


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mjpeg"), ("a.avi", "mpeg4"), ("a.avi", "libx264"), ("a.mkv", "libx264")]
)
def test_frames_dropped_by_recorder_leave_time_gap(tmp_path, name, codec):
    timestamps = [*range(20), *range(45, 65)]
    assert read_timestamps(write_recording(tmp_path / name, codec=codec, timestamps=timestamps)) == timestamps


@pytest.mark.parametrize("configure_stream", [None, use_intra_frames])
@pytest.mark.parametrize(("name", "codec"), [*COMMON_FORMATS, *OTHER_FORMATS])
def test_variable_frame_rate_is_intact(tmp_path, name, codec, configure_stream):
    timestamps = np.random.default_rng(0).choice([1, 1, 1, 2, 3, 20], 40).cumsum().tolist()
    path = write_recording(tmp_path / name, codec=codec, timestamps=timestamps, configure_stream=configure_stream)
    assert len(read_timestamps(path)) == 40


def test_concatenated_recordings_have_continuous_times(tmp_path):
    (tmp_path / "joined.ts").write_bytes(write_recording(tmp_path / "a.ts", 7).read_bytes() * 3)
    assert read_timestamps(tmp_path / "joined.ts") == list(range(21))


@pytest.mark.parametrize("name", ["b.ts", "b.mkv", "b.mp4", "b.h264"])
def test_start_between_key_frames_is_intact(tmp_path, name):
    path = remux_video(write_recording(tmp_path / "a.ts"), tmp_path / name, lambda packets: packets[4:])
    assert read_timestamps(path) == list(range(30))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.flv", "flv"), ("a.wmv", "wmv2")]
)
def test_long_last_frame_is_intact(tmp_path, name, codec):
    source = write_recording(tmp_path / ("source.mp4" if codec == "libx264" else f"source_{name}"), codec=codec)
    assert read_timestamps(remux_video(source, tmp_path / name, extend_last_packet)) == list(range(40))


def test_raw_h264_has_declared_frame_rate(tmp_path):
    assert read_timestamps(write_recording(tmp_path / "a.h264", rate=60), rate=60) == list(range(40))


@pytest.mark.parametrize("audio_seconds", [0, 1.6])
@pytest.mark.parametrize(("name", "codec"), COMMON_FORMATS)
def test_hole_is_reported_and_later_frames_keep_numbers(tmp_path, name, codec, audio_seconds):
    path = write_recording(tmp_path / name, codec=codec, audio_seconds=audio_seconds)
    expected_last = list(Video(path))[-1]
    frames, damage = read_damaged_video(zero_byte_range(path))
    assert frames[-1][:2] == expected_last[:2]
    assert np.array_equal(frames[-1].image, expected_last.image)
    reported = {number for first, last in damage.frames for number in range(first, last + 1)}
    assert reported | {frame.number for frame in frames} == set(range(1, 41))
    assert 0 < len(reported) < 25


@pytest.mark.parametrize(("name", "codec"), OTHER_FORMATS)
def test_hole_between_key_frames_is_detected_by_timestamps(tmp_path, name, codec):
    path = write_recording(tmp_path / name, 80, codec, configure_stream=use_intra_frames)
    frames, _ = read_damaged_video(zero_byte_range(path))
    assert frames[-1].number == 80


@pytest.mark.parametrize(("name", "codec"), [("a.flv", "flv"), ("a.mxf", "mpeg2video")])
def test_packets_skipped_without_error_are_reported(tmp_path, name, codec):
    path = write_recording(tmp_path / name, codec=codec)
    assert len(read_timestamps(path)) == 40
    with av.open(str(path)) as container:
        positions = [packet.pos for packet in container.demux(video=0)]
    content = bytearray(path.read_bytes())
    content[positions[15] : positions[20]] = bytes(positions[20] - positions[15])
    path.write_bytes(content)
    read_damaged_video(path, r"lost or damaged frames \(1[56]")


@pytest.mark.parametrize("lost_count", [3, 9, 14])
def test_lost_transport_packets_never_shorten_video_silently(tmp_path, lost_count):
    path = write_recording(tmp_path / "a.ts")
    content = path.read_bytes()
    for first in range(40, 100, 7):
        path.write_bytes(content[: first * 188] + content[(first + lost_count) * 188 :])
        with suppress(BrokenVideoError):
            assert len(list(Video(path))) == 40


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_truncation_reports_last_frame(tmp_path, name):
    path = write_recording(tmp_path / name, 160, "mjpeg", configure_stream=use_intra_frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, damage = read_damaged_video(path, "breaks after frame")
    assert 70 < len(frames) < 90
    assert f"after frame {len(frames)} " in damage.truncation


@pytest.mark.parametrize(("name", "codec"), [*COMMON_FORMATS, ("a.flv", "libx264")])
def test_truncation_is_detected_with_audio(tmp_path, name, codec):
    path = write_recording(tmp_path / name, codec=codec, audio_seconds=1.6)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5 | 1])
    read_damaged_video(path, "breaks after frame")


@pytest.mark.parametrize(("name", "codec"), [("a.flv", "flv"), ("a.wmv", "wmv2")])
def test_truncation_is_detected_by_declared_size(tmp_path, name, codec):
    path = write_recording(tmp_path / name, codec=codec)
    path.write_bytes(path.read_bytes()[:-300])
    read_damaged_video(path, "bytes that its header declares")


@pytest.mark.parametrize(("name", "codec"), [("a.flv", "flv"), ("a.wmv", "wmv2"), ("a.mkv", "mjpeg")])
def test_truncation_is_detected_in_zero_filled_file(tmp_path, name, codec):
    path = write_recording(tmp_path / name, codec=codec, configure_stream=use_intra_frames)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    read_damaged_video(path, "breaks after frame")


def test_truncation_is_detected_in_unfinalized_matroska(tmp_path):
    path = write_recording(tmp_path / "a.mkv", codec="mjpeg", live="1")
    assert len(read_timestamps(path)) == 40
    path.write_bytes(path.read_bytes()[:-500])
    read_damaged_video(path, "breaks after frame 39")
