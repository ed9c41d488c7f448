"""The messages that the commands print."""

import io
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surgseg.utils.signals import EXPECTED_ERRORS, describe_error

TRACEBACK_OPTION = "--traceback"


def configure_streams() -> None:
    """Make stdout and stderr escape the characters that their encoding lacks, instead of raising."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def print_line(line: str) -> None:
    """Print to stdout without buffering.

    Args:
        line: The text.
    """
    print(line, flush=True)


def print_error(error: BaseException, show_traceback: bool) -> None:
    """Print an error to stderr in one line.

    Args:
        error: The exception.
        show_traceback: Whether to print its traceback first.
    """
    line = describe_error(error)
    if show_traceback:
        traceback.print_exception(error)
    elif isinstance(error, Exception) and not isinstance(error, EXPECTED_ERRORS):
        line += f" ({TRACEBACK_OPTION} shows where.)"
    print("surgseg:", line, file=sys.stderr)


def print_summary(summary: Mapping[str, Any], directory: Path) -> None:
    """Print one line about a saved result.

    Args:
        summary: The content of `summary.json`.
        directory: The result directory.
    """
    notes = [f"{summary['frames']} frames at {summary['frames_per_second']:g} a second", *summary["files"]]
    if "models" in summary:
        notes[0] += f" with {', then '.join(span['model'] for span in summary['models'])}"
    elif summary.get("model"):
        notes[0] += f" with {summary['model']}"
    if summary.get("unfamiliar") and "unknown" not in summary:
        notes.append(f"{summary['unfamiliar']['frames']} frames show a scene that the model does not know")
    if summary.get("dropped"):
        notes.append(f"{summary['dropped']} frames were dropped to stay in real time")
    for reason, frame_count in summary.get("unknown", {}).items():
        notes.append(f"{frame_count} frames have unknown states: {reason}")
    print_line(f"{directory}: {', '.join(notes)}")


def print_scores(path: Path, scores: Mapping[str, float]) -> None:
    """Print a context model's scores, one per line.

    Args:
        path: Where the model was saved.
        scores: The scores by name.
    """
    print_line("\n  ".join([f"{path}:", *(f"{name} {score:.3f}" for name, score in scores.items())]))
