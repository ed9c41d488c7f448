import socket
import threading
import time
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import cv2
import numpy as np
import pytest
from recordings import TEXTURE, encode_images, write_recording, zero_byte_range

from surgseg.media.live import LiveVideo, open_video
from surgseg.media.video import BrokenVideoError, Video


class RequestHandler(SimpleHTTPRequestHandler):
    """Does not support range requests, and sends `endless.ts` without a length, as a camera does."""

    def send_header(self, keyword, value):
        if keyword != "Content-Length" or "endless" not in self.path:
            super().send_header(keyword, value)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server_url(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RequestHandler, directory=tmp_path)) as server:
        server.handle_error = lambda *arguments: None  # A client disconnects after reading the header.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:secret@127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
def test_remote_file_is_read_like_local_file(tmp_path, server_url, name):
    encode_images(tmp_path / name, np.random.default_rng(0).integers(0, 255, (30, 192, 256, 3), np.uint8))
    video = open_video(f"{server_url}/{name}?token=secret")
    assert isinstance(video, Video)
    assert "secret" not in video.name
    assert [frame[:2] for frame in video] == [frame[:2] for frame in Video(tmp_path / name)]


def test_remote_dicom_is_rejected(tmp_path, server_url):
    (tmp_path / "a.dcm").write_bytes(bytes(128) + b"DICM" + cv2.imencode(".jpg", TEXTURE)[1].tobytes() * 30)
    with pytest.raises(ValueError, match=r"a\.dcm is a DICOM file"):
        open_video(f"{server_url}/a.dcm")


def test_finished_playlist_is_not_live(tmp_path, server_url):
    write_recording(tmp_path / "a.m3u8")
    video = open_video(f"{server_url}/a.m3u8")
    assert isinstance(video, Video)
    assert len(list(video)) == 40


def test_live_stream_continues_after_damage_and_reports_it(tmp_path, server_url):
    zero_byte_range(write_recording(tmp_path / "endless.ts"))
    video, frames = open_video(f"{server_url}/endless.ts"), []
    assert isinstance(video, LiveVideo)
    with pytest.raises(BrokenVideoError, match="lost or damaged frames"):
        frames.extend(video)
    assert frames[-1].number == 40


def test_connection_error_contains_no_credentials(server_url):
    with pytest.raises(OSError, match=r"missing\.mp4 cannot be opened") as caught:
        open_video(server_url + "/missing.mp4")
    assert ":secret" not in "".join(traceback.format_exception(caught.value))


def test_slow_consumer_receives_newest_frames():
    listener = socket.create_server(("127.0.0.1", 0))

    def serve_frames():
        with (
            listener,
            listener.accept()[0] as client,
            client.makefile("wb", 0) as pipe,
            av.open(pipe, "w", "nut") as container,
        ):
            stream = container.add_stream("rawvideo", 100, width=96, height=64, pix_fmt="rgb24")
            for _ in range(120):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(TEXTURE[:64, :96].copy(), format="rgb24")))
                time.sleep(0.01)

    video, numbers = open_video(f"tcp://127.0.0.1:{listener.getsockname()[1]}"), []
    threading.Thread(target=serve_frames, daemon=True).start()
    for frame in video:
        numbers.append(frame.number)
        time.sleep(0.2)
    assert numbers[-1] == 120
    assert len(numbers) + video.dropped == 120
    assert len(numbers) < 60
