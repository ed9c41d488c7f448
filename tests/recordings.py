"""Factories of small video files, with the irregularities and damage of real recordings."""

from fractions import Fraction

import av
import cv2
import numpy as np

TEXTURE = cv2.resize(np.random.default_rng(0).integers(60, 200, (24, 80, 3), np.uint8), None, fx=4, fy=4)
CODEC_OPTIONS = {
    "libx264": {"g": "10", "bf": "2", "x264-params": "b-adapt=0:scenecut=0"},
    "mpeg4": {"g": "10", "bf": "2"},
}
SAMPLE_RATE = 16000


def write_recording(
    path, count=40, codec="libx264", rate=25, timestamps=None, audio_seconds=0, configure_stream=None, **options
):
    """Write a 128x96 pan over a texture. `timestamps` are in frames, and `options` go to the muxer."""
    options |= {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream(codec, rate, dict(CODEC_OPTIONS.get(codec, {})), width=128, height=96)
        video.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = container.add_stream("aac", SAMPLE_RATE, layout="mono") if audio_seconds else None
        if configure_stream:
            configure_stream(video)
        for index, timestamp in enumerate(timestamps or range(count)):
            frame = av.VideoFrame.from_ndarray(TEXTURE[:, index : index + 128].copy(), format="rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, rate)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        for start in range(0, int(audio_seconds * SAMPLE_RATE), 1024):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), format="fltp", layout="mono")
            silence.sample_rate, silence.pts = SAMPLE_RATE, start
            container.mux(audio.encode(silence))
        if audio:
            container.mux(audio.encode())
    return path


def encode_images(path, images, codec="libx264", pixel_format="yuv420p", rate=25, source_format="rgb24"):
    """Write `images` as a video at a constant frame rate."""
    height, width = images[0].shape[:2]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, width=width, height=height, pix_fmt=pixel_format)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format=source_format)))
        container.mux(stream.encode())
    return path


def remux_video(source, destination, edit_packets):
    """Copy the video packets that `edit_packets` returns for the list of all packets."""
    with av.open(str(source)) as original, av.open(str(destination), "w") as copy:
        stream = copy.add_stream_from_template(original.streams.video[0])
        for packet in edit_packets([packet for packet in original.demux(video=0) if packet.size]):
            packet.stream = stream
            copy.mux(packet)
    return destination


def zero_byte_range(path):
    """Overwrite the bytes from 40% to 50% of the file with zeros."""
    content = bytearray(path.read_bytes())
    length = len(content) // 10
    content[4 * length : 5 * length] = bytes(length)
    path.write_bytes(content)
    return path
