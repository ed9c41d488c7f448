"""Detection, redaction and download of URLs."""

import re
import shutil
from base64 import b64encode
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urlsplit, urlunsplit
from urllib.request import Request, urlopen

TIMEOUT_SECONDS = 15


def is_url(source: object) -> bool:
    """Check whether a source is a URL.

    Args:
        source: Any object.

    Returns:
        True for a string that starts with `scheme://`.
    """
    return isinstance(source, str) and re.match(r"[A-Za-z][\w+.-]+://", source) is not None


def redact_url(url: str) -> str:
    """Remove the parts of a URL that may contain credentials.

    Args:
        url: The URL, which may be malformed.

    Returns:
        The URL without its user, password, query, fragment, path parameters and RTMP stream key.
    """
    scheme_only = url.partition("://")[0] + "://..."
    try:
        parts = urlsplit(url)
    except ValueError:
        return scheme_only
    if "@" in parts.path + parts.query + parts.fragment:
        return scheme_only  # A password with an unescaped /, ? or # can extend into any component.
    host = parts.netloc.rpartition("@")[2]
    segments = [segment for segment in parts.path.split("/") if "=" not in segment]
    if parts.scheme.startswith("rtmp"):
        segments = segments[:2]
    return urlunsplit((parts.scheme, host, "/".join(segments), "", ""))


def describe_source(source: object) -> str:
    """Format a source for messages and results.

    Args:
        source: A path, a camera index or a URL.

    Returns:
        The source as a string, redacted if it is a URL.
    """
    return redact_url(str(source)) if is_url(source) else str(source)


def download_file(url: str, path: Path) -> None:
    """Download a URL.

    Args:
        url: The source. Its user and password are sent as basic authentication, but not to redirect targets.
        path: The destination file.

    Raises:
        OSError: The download failed. The message contains no credentials.
    """
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if credentials:
        request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote(credentials).encode()).decode()}")
    try:
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (HTTPException, OSError) as error:
        # The original message may contain the URL's query.
        raise OSError(f"{redact_url(url)} cannot be downloaded ({type(error).__name__}); use a local copy.") from None
