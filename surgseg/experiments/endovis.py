"""Four-fold cross-validation on EndoVis 2017, and the challenge's test protocol."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from natsort import natsorted
from PIL import Image
from torch import Tensor

from surgseg.data.endovis import CLASSES, FOLDS, EndoVis2017DataModule, parse_sequence_number
from surgseg.data.sequences import LabelledFrame, LabelledSequence
from surgseg.metrics import Dice, IoU
from surgseg.models import SegmentationModel
from surgseg.registry import load_trained
from surgseg.training import run_recipe
from surgseg.training.checkpoints import check_recipe_unchanged
from surgseg.utils.files import write_atomically
from surgseg.utils.lightning import pl
from surgseg.zoo import CARD_FILE

_SETTINGS_FILE = "settings.yaml"
_ENVIRONMENT_SETTINGS = {
    *("out", "config", "ckpt_path", "weights_only", "data.init_args.num_workers", "data.init_args.test_root"),
    *(f"trainer.{name}" for name in ("accelerator", "devices", "num_nodes", "strategy", "enable_progress_bar")),
}
"""These may differ between the run that trained a fold and a later one."""
_BATCH_SIZE = 4


@dataclass
class TaskScores:
    """The results of one task.

    Attributes:
        folds: By fold, the challenge IoU, the Dice score and the strict (ISINet) IoU of its held-out sequences.
        test_sequences: By test sequence, the IoU from every fold that did not train on its video: one for sequences
            1 to 8, and four for 9 and 10.
    """

    folds: dict[int, tuple[float, ...]] = field(default_factory=dict)
    test_sequences: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))


def cross_validate(
    recipe: Path,
    out: Path,
    tasks: Sequence[str] = tuple(CLASSES),
    overrides: Sequence[str] = (),
    folds: Sequence[int] = range(len(FOLDS)),
) -> dict[str, TaskScores]:
    """Train and evaluate a recipe on each task and fold. A rerun of the same recipe resumes.

    A recipe with `task: multitask` trains one model per fold for all tasks. With a `test_root`, each model is also
    evaluated on the test sequences whose videos it has not seen.

    Args:
        recipe: A recipe with `EndoVis2017DataModule`.
        out: The output directory. It gets the models as `<task>/fold<n>`, and the held-out sequences' label maps as
            `predictions/<task>/<sequence>/<frame>.png`.
        tasks: Some of `binary`, `parts` and `type`.
        overrides: Further command-line arguments of `surgseg fit`.
        folds: The indices of the folds to run.

    Returns:
        The scores by task.
    """
    arguments = ["--config", str(recipe), *overrides]
    is_multitask = _resolve_settings([*arguments, "--out", str(out)])["data.init_args.task"] == "multitask"
    tasks_by_model = {"multitask": tasks} if is_multitask else {task: [task] for task in tasks}
    # On several devices every process runs this function. Each decides what is left to train before it joins the
    # first run, when no new model can have been saved, so all take the same steps.
    runs = [_FoldRun(arguments, out, task, fold) for task in tasks_by_model for fold in folds]
    for run in runs:
        if not run.is_trained:
            run.train()
    scores = {task: TaskScores() for task in tasks}
    for run in runs:
        run.evaluate({task: scores[task] for task in tasks_by_model[run.task]}, out / "predictions")
    return scores


def table(scores: Mapping[str, TaskScores]) -> str:
    """Format the results of `cross_validate` as Markdown.

    Args:
        scores: The scores by task.

    Returns:
        A table of the folds with their mean and standard deviation, then one of any test sequences.
    """
    rows = ["| Task | Fold | IoU | Dice | Strict IoU |", "|---|---|---|---|---|"]
    test_rows = []
    for task, task_scores in scores.items():
        for fold, values in task_scores.folds.items():
            rows.append(f"| {task} | {fold} | {' | '.join(f'{value:.3f}' for value in values)} |")
        columns = np.array(list(task_scores.folds.values())).T
        rows.append(f"| {task} | all | {' | '.join(f'{x.mean():.3f} ± {x.std():.3f}' for x in columns)} |")
        if ious := {number: np.mean(values) for number, values in sorted(task_scores.test_sequences.items())}:
            test_rows += [f"| {task} | {number} | {iou:.3f} |" for number, iou in ious.items()]
            test_rows.append(f"| {task} | mean | {np.mean(list(ious.values())):.3f} |")
    if test_rows:
        rows += ["", "| Task | Test sequence | IoU |", "|---|---|---|", *test_rows]
    return "\n".join(rows)


class _FoldRun:
    def __init__(self, arguments: Sequence[str], output_directory: Path, task: str, fold: int) -> None:
        self.task, self.fold, self.directory = task, fold, output_directory / task / f"fold{fold}"
        options = EndoVis2017DataModule.get_model_options({"task": task})
        self.arguments = [
            *(*arguments, "--out", str(self.directory), "--data.task", task, "--data.fold", str(fold)),
            *("--keep", "last"),  # choosing the epoch on the held-out sequences would inflate their score
            *(f"--model.options.{name}={json.dumps(value)}" for name, value in options.items()),
        ]
        self.settings = _resolve_settings(self.arguments)
        self.is_trained = (self.directory / CARD_FILE).exists()
        if self.is_trained:
            self._check_recorded_settings()

    def train(self) -> None:
        pl.utilities.rank_zero_only(self._record_settings)()
        run_recipe("fit", self.arguments)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # rank 0 saves the model

    def evaluate(self, scores: Mapping[str, TaskScores], prediction_directory: Path) -> None:
        arguments: dict[str, Any] = {
            name: self.settings[f"data.init_args.{name}"] for name in ("root", "task", "fold", "test_root", "val")
        }
        splits = EndoVis2017DataModule(**arguments).splits
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        model = load_trained(self.directory).to(None if self.settings["trainer.accelerator"] == "cpu" else accelerator)
        for task, values in _evaluate_sequences(model, splits.val, list(scores), prediction_directory).items():
            scores[task].folds[self.fold] = values
        for sequence in splits.test:
            for task, (iou, *_) in _evaluate_sequences(model, [sequence], list(scores)).items():
                scores[task].test_sequences[parse_sequence_number(sequence.name)].append(iou)

    def _record_settings(self) -> None:
        with write_atomically(self.directory / _SETTINGS_FILE) as path:
            path.write_text(yaml.safe_dump(self.settings), encoding="utf-8")

    def _check_recorded_settings(self) -> None:
        # Release 0.2.0 recorded the settings only in the logs.
        paths = [*natsorted(self.directory.glob("logs/version_*/config.yaml")), *self.directory.glob(_SETTINGS_FILE)]
        if not paths:
            raise ValueError(f"{self.directory} holds a model of an unknown recipe; choose another --out.")
        recorded = _flatten_settings(yaml.safe_load(paths[-1].read_bytes()))
        ignored = _ENVIRONMENT_SETTINGS | (recorded.keys() - self.settings.keys())
        remedy = "Change that back, or choose another --out."
        check_recipe_unchanged(recorded, self.settings, self.directory, remedy, ignored)


def _evaluate_sequences(
    model: SegmentationModel,
    sequences: Sequence[LabelledSequence],
    tasks: Sequence[str],
    prediction_directory: Path | None = None,
) -> dict[str, tuple[float, ...]]:
    protocols = ((IoU, "challenge"), (Dice, "challenge"), (IoU, "isinet"))
    metrics = {  # every rank evaluates all frames, so nothing is synchronized
        task: [metric(CLASSES[task], protocol, sync_on_compute=False) for metric, protocol in protocols]  # type: ignore[arg-type]
        for task in tasks
    }
    for sequence in sequences:
        for frame, label_maps in _predict_label_maps(model, sequence, tasks):
            masks = frame.masks()
            for task, label_map in label_maps.items():
                target = np.zeros(label_map.shape, np.uint8)
                for index, name in enumerate(CLASSES[task], 1):
                    target[masks.get(name, 0) == 1] = index
                if target.any():  # as in ISINet, the strict IoU also skips frames without an instrument
                    for metric in metrics[task]:
                        metric.update(label_map[None], torch.from_numpy(target)[None])
                if prediction_directory:
                    _write_label_map(
                        prediction_directory / task / sequence.name / f"{Path(frame.name).stem}.png", label_map
                    )
    return {task: tuple(float(metric.compute()) for metric in metrics[task]) for task in tasks}


def _predict_label_maps(
    model: SegmentationModel, sequence: LabelledSequence, tasks: Sequence[str]
) -> Iterator[tuple[LabelledFrame, dict[str, Tensor]]]:
    for frames in batched(sequence.frames, _BATCH_SIZE, strict=False):
        scores = model.predict(torch.from_numpy(np.stack([frame.image() for frame in frames])).to(model.device))
        label_maps = {}
        for task in tasks:
            best = scores[:, [model.classes.index(name) for name in CLASSES[task]]].max(1)
            label_maps[task] = ((best.indices + 1) * (best.values > 0)).byte().cpu()
        for index, frame in enumerate(frames):
            yield frame, {task: maps[index] for task, maps in label_maps.items()}


@pl.utilities.rank_zero_only
def _write_label_map(path: Path, label_map: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(label_map.numpy()).save(path)


def _resolve_settings(arguments: Sequence[str]) -> dict[str, object]:
    # Every setting of a `fit` with these arguments, defaults included, by its dotted name.
    with redirect_stdout(io.StringIO()) as output:
        try:
            run_recipe("fit", [*arguments, "--print_config"])
        except SystemExit as error:
            if error.code:
                raise
    return _flatten_settings(yaml.safe_load(output.getvalue()))


def _flatten_settings(config: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    # The arguments of the model, the data and the Trainer are compared whole, so they are not flattened further.
    settings: dict[str, object] = {}
    for key, value in config.items():
        name = prefix + key
        if isinstance(value, dict) and name in ("model", "data", "data.init_args", "trainer"):
            settings |= _flatten_settings(value, f"{name}.")
        else:
            settings[name] = value
    return settings
