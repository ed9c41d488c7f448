"""Measures the correlation of the motion measures with JIGSAWS' skill ratings.

    python benchmarks/skill.py JIGSAWS TRIALS.csv...

Each table is from a batch of one task's videos. `--baselines FILE` also writes the reports' reference quartiles.
"""

import json
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import rankdata, spearmanr

from surgseg.context import TASKS, Context, Timeline, read_labels
from surgseg.context.tasks import Reading
from surgseg.data.jigsaws import FPS
from surgseg.inference.results.measures import build_trial_table, read_trial_table
from surgseg.inference.results.tables import iterate_rows
from surgseg.trials import Trial

BOOTSTRAP_SAMPLE_COUNT = 2000
GRASPERS = ("leftgrasper", "rightgrasper")
MEASURES = ["seconds", *(f"{name}_{kind}" for kind in ("tip_path", "idle_seconds", "smoothness") for name in GRASPERS)]


def read_ratings(root: Path, task: str) -> dict[Trial, int]:
    """Read each trial's global rating score, from 6 to 30, which is the third field of its line."""
    lines = (root / task.title() / f"meta_file_{task.title()}.txt").read_text().splitlines()
    return {Trial.parse(fields[0]): int(fields[2]) for fields in map(str.split, lines) if fields}


def bootstrap_correlation(values: np.ndarray, ratings: np.ndarray, surgeons: np.ndarray) -> np.ndarray:
    """Return the 95% interval of Spearman's rho. Surgeons are resampled, because their trials are correlated."""
    rng = np.random.default_rng(0)
    clusters = [np.flatnonzero(surgeons == surgeon) for surgeon in np.unique(surgeons)]
    correlations = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        rows = np.concatenate([clusters[index] for index in rng.integers(len(clusters), size=len(clusters))])
        correlations.append(np.corrcoef(rankdata(values[rows]), rankdata(ratings[rows]))[0, 1])
    return np.nanquantile(correlations, [0.025, 0.975])


def compute_partial_correlation(values: np.ndarray, ratings: np.ndarray, durations: np.ndarray) -> float:
    """Return the rank correlation of `values` and `ratings`, controlling for `durations`."""
    rho = spearmanr(np.column_stack([values, ratings, durations])).statistic
    return (rho[0, 1] - rho[0, 2] * rho[1, 2]) / np.sqrt((1 - rho[0, 2] ** 2) * (1 - rho[1, 2] ** 2))


def summarize_labels(root: Path, trial: Trial) -> Any:
    """Return the part of a run's summary that would result from the ground-truth context."""
    task = TASKS[trial.task]
    timeline = Timeline(task)
    labels = read_labels(trial.find_path(root / "context_labels/consensus", ".txt"), task)
    for number, *codes in labels.tolist():
        readings = {state: Reading(code, "") for state, code in zip(task.states, codes, strict=True)}
        timeline.add(number, number / FPS, Context(task, readings))
    return {"task": task.name, "frames": len(labels), "complete": True, "measures": timeline.measures()}


def compute_baseline(values: Sequence[float] | np.ndarray) -> dict[str, Any]:
    return {"trials": len(values), "quartiles": np.quantile(values, [0.25, 0.5, 0.75]).round(2).tolist()}


def analyze_task(root: Path, task: str, rows: dict[Trial, dict[str, Any]]) -> dict[str, Any]:
    """Print one task's correlations, and return its baselines."""
    trial_ratings = read_ratings(root, task)
    trials = [
        trial
        for trial, row in rows.items()
        if trial in trial_ratings and not np.isnan([row[key] for key in MEASURES]).any()
    ]
    ratings = np.array([trial_ratings[trial] for trial in trials])
    surgeons = np.array([trial.user for trial in trials])
    columns = {measure: np.array([rows[trial][measure] for trial in trials]) for measure in MEASURES}
    print(f"\n{task}: {len(trials)} of {len(rows)} trials, by {len(set(surgeons))} surgeons\n")
    print("| Measure | Rho | 95% interval | Given the time |\n|---|---|---|---|")
    baselines = {}
    for measure, values in columns.items():
        rho = spearmanr(values, ratings).statistic
        low, high = bootstrap_correlation(values, ratings, surgeons)
        partial_rho = ""
        if measure != "seconds":
            partial_rho = f"{compute_partial_correlation(values, ratings, columns['seconds']):.2f}"
        print(f"| {measure} | {rho:.2f} | {low:.2f} to {high:.2f} | {partial_rho} |")
        baselines[measure] = compute_baseline(values) | {"rho": round(rho, 2)}

    label_table = build_trial_table({trial.name: summarize_labels(root, trial) for trial in trials}, failures={})
    context_columns = [column for column in label_table if column.endswith(("_count", "_seconds"))]
    return baselines | {column: compute_baseline(label_table[column]) for column in context_columns}


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("jigsaws", type=Path, help="the data set's directory")
    parser.add_argument("tables", type=Path, nargs="+", help="the trials.csv of each batch")
    parser.add_argument("--baselines", type=Path, help="surgseg/inference/results/assets/jigsaws.json")
    arguments = parser.parse_args()

    rows_by_task: dict[str, dict[Trial, dict[str, Any]]] = defaultdict(dict)
    for path in arguments.tables:
        for row in iterate_rows(read_trial_table(path)):
            if row["status"] not in ("failed", "incomplete", "outdated"):
                trial = Trial.parse(row["trial"])
                rows_by_task[trial.task][trial] = row
    baselines = {task: analyze_task(arguments.jigsaws, task, rows) for task, rows in rows_by_task.items()}
    if arguments.baselines:
        arguments.baselines.write_text(json.dumps(baselines) + "\n")


if __name__ == "__main__":
    main()
