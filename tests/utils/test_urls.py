import pytest

from surgseg.utils.urls import redact_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://me:secret@127.0.0.1/room?token=secret#secret", "rtsp://127.0.0.1/room"),
        ("rtsp://me:se@cret@[::1]:554/room", "rtsp://[::1]:554/room"),
        ("rtsp://127.0.0.1/user=me&password=secret/main", "rtsp://127.0.0.1/main"),
        ("rtmp://127.0.0.1/live/secret", "rtmp://127.0.0.1/live"),
        ("rtsp://me:se/cret@127.0.0.1/room", "rtsp://..."),
        ("rtsp://me:[secret]@127.0.0.1/room", "rtsp://..."),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert redact_url(url) == expected
