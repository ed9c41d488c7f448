"""A trial's measures and status, and the table of trials that `trials.csv`, the index and `read_results` share."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from surgseg.inference.results.objects import IDLE_SPEED
from surgseg.inference.results.summary import Summary
from surgseg.inference.results.tables import Table, build_table, read_columns

MAX_UNMEASURED_FRACTION = 0.05
"""A trial with a larger unknown or out-of-distribution fraction is not compared with complete ones."""
HOLD_EVENTS = ("grasp", "release", "hand-over")
TEXT_COLUMNS = ("trial", "source", "task", "model", "status", "problem")
TRIAL_COLUMNS = (*TEXT_COLUMNS, "frames", "unknown", "unfamiliar")
"""The leading columns of `trials.csv`. The measures follow."""


class MeasureKind(NamedTuple):
    """How the HTML pages present a group of measures."""

    title: str
    unit: str
    """With `%`, the values are fractions."""
    description: str


MEASURE_KINDS = {
    "seconds": MeasureKind("Time", "s", "From the first frame to the last."),
    "tip_path": MeasureKind(
        "Path of the tip", "frame heights", "How far the tip travelled in the image, without depth."
    ),
    "idle_seconds": MeasureKind(
        "Idle time", "s", f"While the tip moved less than {IDLE_SPEED:g} frame heights a second."
    ),
    "smoothness": MeasureKind(
        "Smoothness", "", "The tip's log dimensionless jerk. Higher is smoother; a longer trial tends to score lower."
    ),
    "count": MeasureKind("Events", "", "How often each was detected."),
    "state_seconds": MeasureKind("Time in each state", "s", "For how long each state had each value."),
    "in_view": MeasureKind("In view", "%", "The fraction of the time in which the model detected the object."),
    "area": MeasureKind("Area", "%", "The median fraction of the frame that the object covered while in view."),
    "centre_path": MeasureKind("Path of the centre", "frame heights", "How far the centroid of its mask moved."),
    "agreement": MeasureKind(
        "Agreement with the labels",
        "",
        "From 0 to 1, where 1 is perfect. The paper's score weights every frame equally; macro IoU weights every "
        "value equally, however rare.",
    ),
}


class Measure(NamedTuple):
    """One measure of one trial."""

    column: str
    """Its column in `trials.csv`."""
    kind: str
    """A key of `MEASURE_KINDS`."""
    subject: str
    """What is measured, such as an object or an event type."""
    value: float | None
    """`None` if it was not measured."""
    counter: str = ""
    """The sparse counter that it belongs to, if any. In another trial with that counter, a missing entry is 0."""


def list_measures(summary: Summary) -> list[Measure]:
    """List a trial's measures.

    Args:
        summary: The trial's summary.

    Returns:
        All that it holds. Releases up to 0.2.0 stored no motion or object measures.
    """
    seconds = summary.get("seconds", summary.get("measures", {}).get("seconds"))
    measures = [Measure("seconds", "seconds", "recording", seconds)]
    motion, objects = summary.get("motion", {}), summary.get("objects", {})
    for kind, key in (("tip_path", "path"), ("idle_seconds", "idle_seconds"), ("smoothness", "smoothness")):
        measures += [Measure(f"{name}_{kind}", kind, name, values[key]) for name, values in motion.items()]
    if "measures" in summary:
        measures += _iterate_context_measures(summary)
    for kind, key in (("in_view", "in_view"), ("area", "area"), ("centre_path", "path")):
        measures += [Measure(f"{name}_{kind}", kind, name, values[key]) for name, values in objects.items()]
    if "agreement" in summary:
        for key, subject in (("paper", "paper's score"), ("macro", "macro IoU")):
            measures.append(Measure(f"agreement_{key}", "agreement", subject, (summary["agreement"] or {}).get(key)))
    return measures


def compute_unknown_fraction(summary: Summary) -> float | None:
    """Compute for how much of a trial its context was unknown.

    Args:
        summary: The trial's summary.

    Returns:
        The largest fraction of the time over the states, or `None` without a task.
    """
    if "measures" not in summary:
        return None
    fractions = []
    for durations in summary["measures"]["seconds_in_state"].values():
        total = sum(durations.values())
        fractions.append(durations.get("unknown", 0) / total if total else float("unknown" in durations))
    return round(max(fractions, default=0.0), 3)


def compute_ood_fraction(summary: Summary) -> float | None:
    """Compute how much of a trial was out of distribution.

    Args:
        summary: The trial's summary.

    Returns:
        The fraction of the frames, or `None` if OOD detection was off.
    """
    if "unfamiliar" not in summary:
        was_checked = "model" in summary and summary.get("settings", {}).get("check_scene")
        return 0.0 if was_checked else None
    return round(float(summary["unfamiliar"]["frames"] / max(1, summary["frames"])), 3)


def get_status(summary: Summary) -> str:
    """Classify a trial by whether its measures cover all of it.

    Args:
        summary: The trial's summary.

    Returns:
        `complete`, or the reason why they do not.
    """
    if not summary["complete"]:
        return "incomplete"
    if (compute_ood_fraction(summary) or 0) > MAX_UNMEASURED_FRACTION:
        return "unfamiliar scene"
    if (compute_unknown_fraction(summary) or 0) > MAX_UNMEASURED_FRACTION:
        return "partly unknown"
    if "models" in summary:
        return "mixed models"
    return "complete"


def describe_warm_up(summary: Summary) -> str:
    """Describe the state changes that came too early in a trial to be counted as events.

    Args:
        summary: The trial's summary.

    Returns:
        A sentence, or "" if there were none.
    """
    count = summary.get("measures", {}).get("warm_up_changes")
    return f"State changes during the warm-up, which are not counted as events: {count}." if count else ""


def get_model_name(summary: Summary) -> str:
    """Name the model that made a trial's masks.

    Args:
        summary: The trial's summary.

    Returns:
        The name, several joined by commas if the model changed, or "" if it is not known.
    """
    if "models" in summary:
        return ", ".join(dict.fromkeys(span["model"] for span in summary["models"]))
    return summary.get("model") or summary.get("settings", {}).get("model") or ""


def build_trial_table(summaries: Mapping[str, Summary], failures: Mapping[str, str]) -> Table:
    """Build the content of `trials.csv`.

    Args:
        summaries: The summary of each trial that has a result.
        failures: The error message of each trial whose last run failed. A result of such a trial is outdated.

    Returns:
        One row per trial, all with the same columns.
    """
    trial_measures = {name: list_measures(summary) for name, summary in summaries.items()}
    all_measures = [measure for measures in trial_measures.values() for measure in measures]
    kinds = {measure.column: measure.kind for measure in all_measures}
    columns = sorted(kinds, key=lambda column: list(MEASURE_KINDS).index(kinds[column]))
    counter_columns = {(measure.column, measure.counter) for measure in all_measures if measure.counter}

    rows = []
    for name, measures in trial_measures.items():
        counters = {measure.counter for measure in measures if measure.value is not None}
        zeros = {column: 0 for column, counter in counter_columns if counter in counters}
        values = {measure.column: measure.value for measure in measures}
        failure = {"status": "outdated", "problem": failures[name]} if name in failures else {}
        rows.append(_describe_trial(name, summaries[name]) | failure | zeros | values)
    for name, message in failures.items():
        if name not in summaries:
            rows.append(dict.fromkeys(TEXT_COLUMNS, "") | {"trial": name, "status": "failed", "problem": message})
    return build_table(rows, [*TRIAL_COLUMNS, *columns])


def read_trial_table(path: Path) -> Table:
    """Read `trials.csv`.

    Args:
        path: The file.

    Returns:
        The table, as from `build_trial_table`.
    """
    return read_columns(path, TRIAL_COLUMNS, _is_numeric_column)


def _is_numeric_column(name: str) -> bool:
    # A column that the user has added is text.
    if name in TRIAL_COLUMNS:
        return name not in TEXT_COLUMNS
    return name.startswith("agreement_") or f"_{name}".endswith(tuple(f"_{kind}" for kind in MEASURE_KINDS))


def _describe_trial(name: str, summary: Summary) -> dict[str, Any]:
    problems = [summary.get("error", ""), *summary.get("warnings", ()), describe_warm_up(summary)]
    return {
        "trial": name,
        "source": summary.get("source", ""),
        "task": summary.get("task", ""),
        "model": get_model_name(summary),
        "status": get_status(summary),
        "problem": " ".join(filter(None, problems)),
        "frames": summary["frames"],
        "unknown": compute_unknown_fraction(summary),
        "unfamiliar": compute_ood_fraction(summary),
    }


def _iterate_context_measures(summary: Summary) -> Iterator[Measure]:
    event_counts = summary["measures"]["events"]
    known_durations = {
        state: {value: seconds for value, seconds in durations.items() if value != "unknown"}
        for state, durations in summary["measures"]["seconds_in_state"].items()
    }
    if not any(known_durations.values()):
        event_counts = None  # releases up to 0.2.0 stored an empty counter here
    has_holds = any(state.endswith("_hold") for state in known_durations)
    for kind in dict.fromkeys([*(HOLD_EVENTS if has_holds else ()), *(event_counts or ())]):
        count = None if event_counts is None else event_counts.get(kind, 0)
        yield Measure(f"{_to_snake_case(kind)}_count", "count", kind, count, counter=f"{summary['task']} events")
    for state, durations in known_durations.items():
        for value, seconds in durations.items():
            column, subject = f"{state}_{_to_snake_case(value)}_seconds", f"{state.replace('_', ' ')}: {value}"
            yield Measure(column, "state_seconds", subject, seconds, counter=f"{summary['task']} {state}")


def _to_snake_case(name: str) -> str:
    return name.replace(" ", "_").replace("-", "_")
