"""Builds `report.html` from a result's tables, and bundles the HTML pages.

A page opens from disk and loads nothing but the overlay video. `assets/` has the HTML, CSS and JavaScript. A position
on the timeline is an index into the frames of the run, never a rounded timestamp.
"""

import base64
import gzip
import json
import math
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surgseg.context import GESTURES, UNKNOWN, Task, read_gestures, score_context
from surgseg.context.labels import Codes, Labels, get_labelled_codes
from surgseg.inference.results.measures import (
    MAX_UNMEASURED_FRACTION,
    MEASURE_KINDS,
    compute_ood_fraction,
    compute_unknown_fraction,
    describe_warm_up,
    get_model_name,
    get_status,
    list_measures,
)
from surgseg.inference.results.objects import Trajectory, resample_visible_segments
from surgseg.inference.results.result import MODEL_CHANGE_PREFIX, FrameLog
from surgseg.inference.results.summary import GESTURES_FILE, OVERLAY_FILE, REPORT_FILE, Summary, compute_ood_flags
from surgseg.inference.results.tables import Table, iterate_rows, read_context, read_events
from surgseg.media.drawing import assign_state_colors, is_dark

CONFIDENCE_THRESHOLD = 0.7
"""The timeline marks lower confidences."""
_OBJECT_KINDS = ("in_view", "area", "centre_path")
"""Without a task the report shows these measures first. With a task it omits them."""

_Frames = NDArray[np.int64]
"""The run's frame numbers, in order."""
_Span = tuple[int, int, Any]
"""The start index, the exclusive end index, and the value."""


def write_page(path: Path, template: str, data: Mapping[str, object]) -> None:
    """Bundle a template, its styles, its scripts and its data into one HTML file.

    Args:
        path: The output file.
        template: The name of a file in `assets/`.
        data: JSON data. It is embedded as base64 of gzip, which shrinks an hour's reasons tenfold and keeps any text
            from being parsed as markup.
    """
    compressed = gzip.compress(json.dumps(data, allow_nan=False).encode(), compresslevel=6, mtime=0)
    page = _read_asset(template)
    page = re.sub(
        r'<link rel="stylesheet" href="(.+?)">', lambda link: f"<style>\n{_read_asset(link[1])}</style>", page
    )
    page = re.sub(r'<script src="(.+?)">', lambda script: f"<script>\n{_read_asset(script[1])}", page)
    path.write_text(page.replace("PAGE_DATA", base64.b64encode(compressed).decode()), encoding="utf-8")


def replace_nans(numbers: Iterable[float]) -> list[float | None]:
    """Prepare numbers for JSON, which has no NaN.

    Args:
        numbers: Any numbers.

    Returns:
        The numbers, with `None` for each NaN.
    """
    return [None if math.isnan(number) else number for number in numbers]


def write_report(
    directory: Path,
    summary: Summary,
    frame_log: FrameLog,
    trajectories: Mapping[str, Trajectory],
    *,
    object_colors: Mapping[str, str],
    aspect_ratio: float,
    task: Task | None,
    labels: Labels | None,
) -> None:
    """Write `report.html`.

    Args:
        directory: The result directory, whose tables must be closed.
        summary: The content of `summary.json`.
        frame_log: The number and timestamp of every frame.
        trajectories: Each object's trajectory.
        object_colors: Each object's color in the overlay.
        aspect_ratio: The frame's display width divided by its height.
        task: The task of the context, or `None` if there is no context.
        labels: Ground-truth context to compare with.
    """
    frames, times = np.array(frame_log.numbers), np.array(frame_log.times)
    targets = get_labelled_codes(labels, frames) if labels is not None and summary.get("agreement") else None
    has_video = (directory / OVERLAY_FILE).exists()
    if task:
        context = read_context(directory)
        rows = _build_state_rows(context, frames, task, targets)
        state_colors = assign_state_colors(
            [value for row in rows for *_, value in (*row["spans"], *row.get("labels", ()))]
        )
        if (directory / GESTURES_FILE).exists():
            rows.append(_build_gesture_row(directory / GESTURES_FILE, context, frames))
    else:
        rows, state_colors = [_build_object_row(name, samples, frames) for name, samples in trajectories.items()], {}

    data = {
        "title": PureWindowsPath(summary.get("source", "")).name,  # splits at both kinds of slash
        "task": task and task.name,
        "model": get_model_name(summary),
        "notices": [{"title": title, "text": text} for title, text in _list_notices(summary, has_video)],
        "video": OVERLAY_FILE if has_video else None,
        "aspectRatio": aspect_ratio,
        "frames": frames.tolist(),
        "times": times.round(5).tolist(),
        "rows": rows,
        "confidenceThreshold": CONFIDENCE_THRESHOLD,
        "oodSpans": _find_true_spans(compute_ood_flags(summary, times)),
        "objectColors": list(object_colors.items()),
        "stateColors": list(state_colors.items()),
        "darkValues": [value for value, color in state_colors.items() if is_dark(color)],
        "events": _list_events(directory, frames) if task and summary["measures"]["events"] is not None else None,
        "paths": [_build_path(name, samples, name in summary["motion"]) for name, samples in trajectories.items()],
        "isComplete": get_status(summary) == "complete",
        "measures": _build_measure_groups(summary, targets),
    }
    write_page(directory / REPORT_FILE, "trial.html", data)


def _read_asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _list_notices(summary: Summary, has_video: bool) -> list[tuple[str, str]]:
    """Return the title and text of each warning at the top of the report. Backticks mark commands."""
    notices = []
    if not summary["complete"]:
        text = (
            f"{summary['error'].rstrip('.')}. Only {summary['frames']} frames were processed, so the measures do not "
            "cover the whole trial. Remove the cause, and run it again with `--overwrite`."
        )
        notices.append(("Incomplete run", text))
    for warning in summary.get("warnings", ()):
        notices.append(("Model change" if warning.startswith(MODEL_CHANGE_PREFIX) else "Unfamiliar scene", warning))
    unknown_fraction = compute_unknown_fraction(summary) or 0
    # The previous notice already explains the states that are unknown in OOD frames.
    if unknown_fraction - (compute_ood_fraction(summary) or 0) > MAX_UNMEASURED_FRACTION:
        text = f"{'; '.join(summary['unknown'])}. Events there are not detected; review the hatched intervals."
        notices.append((f"States unknown for {unknown_fraction:.0%} of the time", text[0].upper() + text[1:]))
    if summary.get("dropped"):
        text = f"{summary['dropped']} frames were dropped to stay in real time. Run a recording to process all frames."
        notices.append(("Dropped frames", text))
    if "agreement" in summary and summary["agreement"] is None:
        text = "None of these frames has a label. Check that `--labels` names this video's file."
        notices.append(("Nothing to compare with", text))
    if not has_video:
        text = f"This run wrote no {OVERLAY_FILE}. To watch the masks, use `surgseg run` without `--no-overlay`."
        notices.append(("No video", text))
    return notices


def _build_state_rows(context: Table, frames: _Frames, task: Task, targets: Codes | None) -> list[dict[str, Any]]:
    """Return one timeline row per state. `starts` has the frame index of each row of `context`."""
    starts = _find_indices(context["frame"], frames)
    row_indices = np.searchsorted(starts, np.arange(len(frames)), side="right") - 1
    rows = []
    for state_index, state in enumerate(task.states):
        values = np.array(context[state], object)[row_indices]
        confidences = context[f"{state}_confidence"]
        row = {
            "kind": "state",
            "name": state,
            "spans": _encode_runs(values),
            "lowConfidence": _find_true_spans(np.array(confidences)[row_indices] < CONFIDENCE_THRESHOLD),
            "starts": starts,
            "confidences": replace_nans(confidences),
            "reasons": context[f"{state}_reason"],
        }
        if targets is not None:
            target_values = np.array([task.code_name(state, code) for code in targets[:, state_index].tolist()], object)
            row["labels"] = [span for span in _encode_runs(target_values) if span[2] != "unknown"]
            row["mismatches"] = _find_true_spans((target_values != "unknown") & (target_values != values))
        rows.append(row)
    return rows


def _build_gesture_row(path: Path, context: Table, frames: _Frames) -> dict[str, Any]:
    return {
        "kind": "gesture",
        "name": "gesture",
        "spans": [(*_find_indices([first, last + 1], frames), gesture) for first, last, gesture in read_gestures(path)],
        "starts": _find_indices(context["frame"], frames),
        "confidences": replace_nans(context["gesture_confidence"]),
        "descriptions": GESTURES,
    }


def _build_object_row(name: str, trajectory: Trajectory, frames: _Frames) -> dict[str, Any]:
    starts = _find_indices(trajectory.frames, frames)
    return {"kind": "object", "name": name, "starts": starts, "areas": replace_nans(trajectory.areas.tolist())}


def _find_indices(numbers: ArrayLike, frames: _Frames) -> list[int]:
    return list(np.searchsorted(frames, numbers).tolist())


def _encode_runs(values: NDArray[Any]) -> list[_Span]:
    starts = [0, *(1 + np.flatnonzero(values[1:] != values[:-1])).tolist()]
    return list(zip(starts, [*starts[1:], len(values)], values[starts].tolist(), strict=True))


def _find_true_spans(flags: NDArray[np.bool_]) -> list[_Span]:
    return [span for span in _encode_runs(flags) if span[2]]


def _list_events(directory: Path, frames: _Frames) -> list[dict[str, Any]]:
    events = read_events(directory)
    return list(iterate_rows(events | {"index": _find_indices(events["frame"], frames)}))


def _build_path(name: str, trajectory: Trajectory, is_tip: bool) -> dict[str, Any]:
    segments = resample_visible_segments(trajectory.times, trajectory.tips if is_tip else trajectory.centers)
    return {"name": name, "isTip": is_tip, "segments": [points.round(3).tolist() for points in segments]}


def _build_measure_groups(summary: Summary, targets: Codes | None) -> list[dict[str, Any]]:
    # Group the measures by kind, each with its baselines.
    # `jigsaws.json`, which `benchmarks/skill.py` writes, has for each task and column the `quartiles` of JIGSAWS'
    # `trials` and, optionally, the rank correlation `rho` with their skill ratings.
    jigsaws_baselines = json.loads(_read_asset("jigsaws.json")).get(summary.get("task"), {})
    majority_scores = {} if targets is None else _score_majority_baseline(targets)
    groups: dict[str, dict[str, Any]] = {}
    for column, kind, subject, value, _ in list_measures(summary):
        if "task" in summary and kind in _OBJECT_KINDS:
            continue
        group = groups.setdefault(kind, {**MEASURE_KINDS[kind]._asdict(), "values": []})
        baselines = {"jigsaws": jigsaws_baselines.get(column), "majority": majority_scores.get(column)}
        group["values"].append({"column": column, "subject": subject, "value": value, **baselines})
    if "count" in groups:
        groups["count"]["description"] += f" {describe_warm_up(summary)}".rstrip()
    return [groups[kind] for kind in sorted(groups, key=lambda kind: kind not in _OBJECT_KINDS)]


def _score_majority_baseline(targets: Codes) -> dict[str, float]:
    # Score the predictor that always returns each state's most frequent label.
    majority_codes = [np.bincount(codes[codes != UNKNOWN], minlength=1).argmax() for codes in targets.T]
    indices = np.arange(len(targets))
    predictions = np.column_stack([indices, np.broadcast_to(majority_codes, targets.shape)])
    scores = score_context([(predictions, np.column_stack([indices, targets]))])
    return {"agreement_paper": round(scores.paper, 3), "agreement_macro": round(scores.macro, 3)}
