"""A study is a directory with one result per subdirectory. `trials.csv` and `index.html` compare its trials."""

import json
import os
from collections.abc import Callable, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel

from surgseg.inference.results.directory import has_unreadable_summary
from surgseg.inference.results.measures import MEASURE_KINDS, TEXT_COLUMNS, build_trial_table, list_measures
from surgseg.inference.results.report import replace_nans, write_page
from surgseg.inference.results.summary import REPORT_FILE, SUMMARY_FILE, Summary, compute_summary_checksum, read_summary
from surgseg.inference.results.tables import Table, iterate_rows, read_columns, write_table
from surgseg.utils.documents import read_document
from surgseg.utils.files import compute_checksum, list_directories, list_files, write_atomically

TRIALS_FILE = "trials.csv"
INDEX_FILE = "index.html"
CHECKSUMS_FILE = ".study-checksums"
"""Has one line for each table and page that was written to the directory."""
FAILURE_SUFFIX = ".failed.json"
"""`<trial>.failed.json` records why the last run of a trial failed. One file per trial lets processes share a batch."""
_CHECKSUMS_VERSION_TAG = "version=2"
"""Absent from the checksums of release 0.3.0, which recorded failures only in `trials.csv`."""
_INDEX_KINDS_WITH_TASK = ("seconds", "tip_path", "idle_seconds", "smoothness", "count", "agreement")
_INDEX_KINDS_WITHOUT_TASK = ("seconds", "in_view", "area", "centre_path")


def write_study(folder: str | Path, failures: Mapping[str, str] | None = None) -> tuple[Path, Path]:
    """Write `trials.csv` and `index.html` for the results in a directory's subdirectories.

    An edited `trials.csv` or `index.html` is kept, and the new file is named like `trials-2.csv`.

    Args:
        folder: The study directory, as passed to a batch's `--out`.
        failures: Error messages by subdirectory name, besides those that a batch has recorded.
            The trials without a result are recorded, and get a row.

    Returns:
        The paths of the table and of the page.

    Raises:
        FileNotFoundError: If there is no trial.
    """
    directory = Path(folder)
    summaries = read_summaries(directory)
    for name, message in {**_read_legacy_failures(directory), **(failures or {})}.items():
        if name not in summaries:
            record_failure(directory / name, message)
    failures = read_failures(directory, summaries)
    check_has_trials({**summaries, **failures}, directory)
    table = build_trial_table(summaries, failures)
    table_path = _write_unless_edited(directory / TRIALS_FILE, lambda path: write_table(path, table))
    index_data = _build_index_data(directory, summaries, table, table_path.name)
    index_path = _write_unless_edited(directory / INDEX_FILE, lambda path: write_page(path, "index.html", index_data))
    return table_path, index_path


def read_summaries(directory: Path) -> dict[str, Summary]:
    """Read the summaries of a study.

    Args:
        directory: The study directory.

    Returns:
        The summary of each subdirectory that holds a result, by its name.
    """
    return {path.name: summary for path in list_directories(directory) if (summary := read_summary(path))}


class _FailureRecord(BaseModel):
    error: str
    summary_checksum: str | None = None
    """That of the trial's result when it failed. The record is obsolete once the trial has another result."""


def record_failure(result_directory: Path, message: str) -> None:
    """Record that a trial's run failed, beside its result directory.

    Args:
        result_directory: The trial's subdirectory of the study. It need not exist.
        message: The error message.
    """
    summary = read_summary(result_directory)
    record = {"error": message, "summary_checksum": summary and compute_summary_checksum(summary)}
    with write_atomically(_get_failure_path(result_directory)) as path:
        path.write_text(json.dumps(record, indent=2), encoding="utf-8")


def clear_failure(result_directory: Path) -> None:
    """Delete a trial's failure record, if any.

    Args:
        result_directory: The trial's subdirectory of the study.
    """
    _get_failure_path(result_directory).unlink(missing_ok=True)


def read_failures(directory: Path, summaries: Mapping[str, Summary]) -> dict[str, str]:
    """Read the failure records of a study, and detect killed runs and unreadable results.

    Args:
        directory: The study directory.
        summaries: As returned by `read_summaries`.

    Returns:
        The error message of each trial whose last run failed, by its name.
    """
    failures = {name: message for name, message in _read_legacy_failures(directory).items() if name not in summaries}
    checksums = {name: compute_summary_checksum(summary) for name, summary in summaries.items()}
    for path in list_files(directory, [".json"]):
        if path.name.endswith(FAILURE_SUFFIX):
            name = path.name.removesuffix(FAILURE_SUFFIX)
            record = read_document(path, _FailureRecord, "a failure record")
            if name not in summaries:  # its result may have been renamed
                name = next((other for other in checksums if checksums[other] == record.summary_checksum), name)
            if name not in summaries or record.summary_checksum == checksums[name]:
                failures[name] = record.error
    # These failures leave no record.
    for path in list_directories(directory):
        if has_unreadable_summary(path):
            failures[path.name] = f"{SUMMARY_FILE} is missing or damaged; restore it, or run the video again."
        elif path.name not in summaries and any(path.glob(".*.partial")):
            failures.setdefault(path.name, "The run was killed, or has not finished.")
    return failures


def check_has_trials(trials: Mapping[str, object], directory: Path) -> None:
    """Check that a study is not empty.

    Args:
        trials: The trials that were found, by name.
        directory: The study directory.

    Raises:
        FileNotFoundError: If `trials` is empty.
    """
    if not trials:
        raise FileNotFoundError(
            f"Neither {directory} nor a subdirectory has a surgseg {SUMMARY_FILE}; pass the directory given as --out."
        )


def _get_failure_path(result_directory: Path) -> Path:
    return result_directory.with_name(result_directory.name + FAILURE_SUFFIX)


def _read_checksums(directory: Path) -> list[str]:
    path = directory / CHECKSUMS_FILE
    return path.read_text(encoding="utf-8").split() if path.is_file() else []


def _read_legacy_failures(directory: Path) -> dict[str, str]:
    checksums = _read_checksums(directory)
    if not checksums or _CHECKSUMS_VERSION_TAG in checksums:
        return {}
    try:
        table = read_columns(directory / TRIALS_FILE, ("trial", "status", "problem"), is_numeric=lambda name: False)
    except FileNotFoundError, ValueError:  # deleted, or replaced by an unrelated table
        return {}
    failed_rows = (row for row in iterate_rows(table) if row["status"] == "failed")
    return {Path(row["trial"]).name: row["problem"] for row in failed_rows if row["trial"]}


def _build_index_data(
    directory: Path, summaries: Mapping[str, Summary], table: Table, table_file: str
) -> dict[str, Any]:
    shown_measures = {
        measure.column: measure
        for summary in summaries.values()
        for measure in list_measures(summary)
        if measure.kind in (_INDEX_KINDS_WITH_TASK if "task" in summary else _INDEX_KINDS_WITHOUT_TASK)
    }
    groups: dict[str, dict[str, Any]] = {}
    for column, values in table.items():
        if measure := shown_measures.get(column):
            group = groups.setdefault(measure.kind, {**MEASURE_KINDS[measure.kind]._asdict(), "columns": []})
            group["columns"].append({"column": column, "subject": measure.subject, "values": replace_nans(values)})

    trials = list(iterate_rows({column: table[column] for column in TEXT_COLUMNS}))
    for trial in trials:
        if (directory / trial["trial"] / REPORT_FILE).is_file():
            trial["link"] = f"{quote(os.fsencode(trial['trial']))}/{REPORT_FILE}"
    return {"title": directory.resolve().name, "table": table_file, "trials": trials, "groups": list(groups.values())}


def _write_unless_edited(path: Path, write: Callable[[Path], None]) -> Path:
    # Writes to the first of `name`, `name-2` and so on that is absent, or unmodified and not in use.
    known_checksums = _read_checksums(path.parent)
    targets = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    while True:
        target = next(targets)
        exists = os.path.lexists(target)
        try:
            if not exists or (target.is_file() and compute_checksum(target) in known_checksums):
                with write_atomically(target) as staging_path:
                    write(staging_path)
                    with path.with_name(CHECKSUMS_FILE).open("a", encoding="utf-8") as file:
                        file.write(f"{_CHECKSUMS_VERSION_TAG} {compute_checksum(staging_path)}\n")
                return target
        except PermissionError:  # on Windows, a spreadsheet locks the file that it has open
            if not exists:
                raise
