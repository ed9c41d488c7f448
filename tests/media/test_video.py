from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from recordings import TEXTURE, encode_images, write_recording

from surgseg.media.video import BrokenVideoError, Video, VideoWriter

IMAGES = [TEXTURE[:64, 8 * index : 8 * index + 96].copy() for index in range(8)]


def assert_frames_match(frames, images):
    assert [frame.number for frame in frames] == list(range(1, len(images) + 1))
    for frame, image in zip(frames, images, strict=True):
        assert np.abs(frame.image.astype(int) - image).mean() < 16


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "rate"),
    [
        ("trial.avi", "mjpeg", "yuvj420p", 25),
        ("trial.avi", "libx264", "yuv420p", 30),
        ("Opération [2] 100%d.MP4", "libx264", "yuv420p", Fraction(30000, 1001)),
        ("trial.mov", "libx265", "yuv420p", 60),
        ("trial.mkv", "libx265", "yuv420p10le", 25),
    ],
)
def test_video_reads_common_formats(tmp_path, name, codec, pixel_format, rate):
    frames = list(Video(encode_images(tmp_path / name, IMAGES, codec, pixel_format, rate)))
    assert_frames_match(frames, IMAGES)
    assert [frame.time for frame in frames] == pytest.approx([float(index / rate) for index in range(8)], abs=1e-3)


def test_video_reads_grayscale_at_odd_size(tmp_path):
    gray = [image[:63, :95, :1].repeat(3, 2) for image in IMAGES]
    assert_frames_match(list(Video(encode_images(tmp_path / "a.mkv", gray, "ffv1", "gray"))), gray)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_video_applies_display_matrix(tmp_path, degrees, is_mirrored):
    path = write_recording(
        tmp_path / "a.mp4", 2, configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    rotated = [np.rot90(frame.image, degrees // 90) for frame in Video(write_recording(tmp_path / "plain.mp4", 2))]
    assert_frames_match(list(Video(path)), [image[:, ::-1] if is_mirrored else image for image in rotated])


def test_video_keeps_variable_frame_times(tmp_path):
    milliseconds = [0, 40, 50, 300, 310, 500, 1400, 1440]
    video = Video(write_recording(tmp_path / "a.mkv", rate=1000, timestamps=milliseconds))
    assert [1000 * frame.time for frame in video] == pytest.approx(milliseconds)


def write_two_streams(path, frame_counts, default_index):
    """Write a 64-pixel-wide video stream and then a 96-pixel-wide one."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("mjpeg", 25, width=width, height=64, pix_fmt="yuvj420p") for width in (64, 96)]
        streams[default_index].disposition = av.stream.Disposition.default
        for stream, frame_count in zip(streams, frame_counts, strict=True):
            for image in IMAGES[:frame_count]:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "frame_counts", "default_index", "expected_width"),
    [("a.mkv", (8, 8), 0, 64), ("a.mkv", (8, 8), 1, 96), ("a.mov", (8, 8), 1, 96), ("a.mov", (1, 8), 0, 96)],
)
def test_video_selects_default_stream_unless_single_frame(tmp_path, name, frame_counts, default_index, expected_width):
    video = Video(write_two_streams(tmp_path / name, frame_counts, default_index))
    assert [frame.image.shape[1] for frame in video] == [expected_width] * 8
    assert {frame.image.shape[1] for frame in video.sample(4)} == {expected_width}


@pytest.mark.parametrize(("name", "content"), [("a.mp4", b""), ("a.avi", b"\1" * 999), ("a.txt", b"0 1 2\n" * 999)])
def test_video_rejects_other_files_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        Video(tmp_path / name)


@pytest.mark.parametrize("name", ["clip.dcm", "IM0001", "clip.avi", "clip.jpg"])
@pytest.mark.parametrize("header", [bytes(128) + b"DICM", b"\x08\0\x05\0CS\x0a\0ISO_IR 100"], ids=["preamble", "bare"])
def test_video_rejects_dicom_with_any_extension(tmp_path, name, header):
    (tmp_path / name).write_bytes(header + b"".join(cv2.imencode(".jpg", image)[1].tobytes() for image in IMAGES))
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(ValueError, match=f"{name} is a DICOM file"):
            list(Video(source))


def test_video_rejects_tiff_stack(tmp_path):
    first, *others = map(Image.fromarray, IMAGES)
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    with pytest.raises(ValueError, match="TIFF stack of 8 pages"):
        Video(tmp_path / "stack.tif")


def test_video_ignores_invalid_utf8_in_metadata(tmp_path):
    path = write_recording(
        tmp_path / "a.avi", 3, "mpeg4", configure_stream=lambda stream: stream.container.metadata.update(title="Muller")
    )
    assert b"Muller" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Muller", "Müller".encode("latin-1")))
    assert len(list(Video(path))) == 3


def test_jigsaws_video_has_constant_frame_rate(real_data):
    video = Video(real_data / "jigsaws/Knot_Tying/video/Knot_Tying_F004_capture1.avi")
    assert [frame[:2] for frame in video] == [(index + 1, index / video.fps) for index in range(1835)]


def test_directory_is_read_in_natural_order_without_other_files(tmp_path):
    for image, name in zip(IMAGES, ["f1.PNG", "f2.JPG", "f10 copy.png"], strict=False):
        Image.fromarray(image).save(tmp_path / name)
    for name in (".DS_Store", "._f1.PNG", "Thumbs.db"):
        (tmp_path / name).write_bytes(b"\0")
    assert_frames_match(list(Video(tmp_path)), IMAGES[:3])


@pytest.mark.parametrize(
    ("names", "expected_numbers"),
    [
        (["frame_0031", "frame_0061", "frame_0100"], [31, 61, 100]),
        (["0", "5", "10"], [1, 6, 11]),
        (["case7_0012_1920x1080", "case7_0015_1920x1080"], [12, 15]),
        (["a_5", "b_3"], [1, 2]),
        (["clip1_9", "clip2_4"], [1, 2]),
        (["1699999999123", "1699999999156"], [1, 2]),
        (["IMG_20240101_120059", "IMG_20240101_120100"], [1, 2]),
    ],
)
def test_directory_takes_frame_numbers_from_file_names(tmp_path, names, expected_numbers):
    for name, image in zip(names, IMAGES, strict=False):
        Image.fromarray(image).save(tmp_path / f"{name}.png")
    video = Video(tmp_path, fps=10)
    assert [frame[:2] for frame in video] == [(number, (number - 1) / 10) for number in expected_numbers]
    assert [frame.number for frame in video.every(2)] == expected_numbers[::2]


def test_directory_continues_after_unreadable_image(tmp_path):
    for number in (1, 3):
        Image.fromarray(IMAGES[number]).save(tmp_path / f"{number}.png")
    (tmp_path / "2.png").write_bytes(b"truncated")
    frames = []
    with pytest.raises(BrokenVideoError, match=r"frames \(2\)"):
        frames.extend(Video(tmp_path))
    assert [frame.number for frame in frames] == [1, 3]


@pytest.mark.parametrize("is_directory", [True, False])
def test_12_bit_fade_in_has_one_scale_for_all_frames(tmp_path, is_directory):
    images = [np.full((16, 16), value, np.uint16) for value in (160, 803, 4095)]
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    path = encode_images(tmp_path / "a.mkv", images, "ffv1", "gray16le", source_format="gray16le")
    assert [frame.image.max() for frame in Video(tmp_path if is_directory else path)] == [10, 50, 255]


def test_writer_keeps_times_at_odd_size(tmp_path):
    with VideoWriter(tmp_path / "a.mp4", 30) as writer:
        for seconds in (0, 0.1, 0.5):
            writer.write(IMAGES[0][:63, :95], seconds)
    assert [frame.time for frame in Video(tmp_path / "a.mp4")] == pytest.approx([0, 0.1, 0.5])


def test_writer_tags_color_space_that_it_encodes(tmp_path):
    color = (0, 158, 115)
    with VideoWriter(tmp_path / "a.mp4", 30) as writer:
        writer.write(np.full((720, 1280, 3), color, np.uint8), 0)
    with av.open(str(tmp_path / "a.mp4")) as container:
        frame = next(container.decode(video=0))
    # ITU-T H.273: BT.601 matrix, BT.709 primaries and sRGB transfer; FFmpeg's range 1 is limited.
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (6, 1, 13, 1)
    assert next(iter(Video(tmp_path / "a.mp4"))).image[0, 0].tolist() == pytest.approx(color, abs=3)
