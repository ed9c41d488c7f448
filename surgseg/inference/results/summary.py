"""The file names of a result directory, and `summary.json`, which describes the run that wrote it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1
SUMMARY_FILE = "summary.json"
OVERLAY_FILE = "overlay.mp4"
CODES_FILE = "context.txt"
CONTEXT_FILE = "context.csv"
EVENTS_FILE = "events.csv"
GESTURES_FILE = "gestures.txt"
OBJECTS_FILE = "objects.csv"
METADATA_FILE = "frames.json"
REPORT_FILE = "report.html"

Summary = dict[str, Any]


def read_summary(directory: str | Path) -> Summary | None:
    """Read the summary of a result directory.

    Args:
        directory: The directory that holds `summary.json`.

    Returns:
        The summary, or `None` if `directory` holds no result.

    Raises:
        ValueError: If the summary has a format version that this release cannot read.
    """
    path = Path(directory) / SUMMARY_FILE
    try:
        summary = json.loads(path.read_bytes())
        version = summary["surgseg_format_version"]
    except FileNotFoundError, KeyError, NotADirectoryError, TypeError, ValueError:
        return None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}; this release reads {FORMAT_VERSION}, so upgrade surgseg."
        )
    return dict(summary)


def write_summary(directory: Path, summary: Summary) -> None:
    """Write `summary.json`.

    Args:
        directory: An existing directory.
        summary: The content.
    """
    text = json.dumps(summary, indent=2, ensure_ascii=False)
    # backslashreplace turns the surrogates of a non-UTF-8 file name into JSON escapes.
    (directory / SUMMARY_FILE).write_text(text, encoding="utf-8", errors="backslashreplace")


def compute_summary_checksum(summary: Summary) -> str:
    """Hash a summary.

    Args:
        summary: The content of `summary.json`.

    Returns:
        The SHA-256 of all entries except `checksums`, where it is stored.
    """
    entries = {key: value for key, value in summary.items() if key != "checksums"}
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


def compute_ood_flags(summary: Summary, times: NDArray[np.float64], tolerance: float = 0) -> NDArray[np.bool_]:
    """Look up which frames of a run were out of distribution.

    Args:
        summary: The run's summary.
        times: Timestamps in seconds, (N,).
        tolerance: The maximum error of `times`.

    Returns:
        Whether each timestamp lies in one of the summary's `unfamiliar` spans, (N,).
    """
    times, flags = times.round(3), np.zeros(len(times), bool)
    for start, end in summary.get("unfamiliar", {}).get("spans", ()):
        # `end` is exclusive, unless it is the time of the last frame.
        includes_last_frame = end >= times.max(initial=0) - tolerance
        flags |= (start - tolerance <= times) & ((times < end - tolerance) | includes_last_frame)
    return flags
