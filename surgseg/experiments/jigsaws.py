"""The first paper's experiments: ablations of the mask source, the tracker's initialization and its memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np

from surgseg import DEFAULT_MODEL
from surgseg.annotations.prompts import Prompts
from surgseg.context import (
    LOOK_AHEAD,
    TASKS,
    Context,
    ContextInferencer,
    ContextModel,
    Task,
    Timeline,
    read_gestures,
    read_labels,
)
from surgseg.context.clock import TIME_STEPS_PER_SECOND
from surgseg.data.base import resolve_directory
from surgseg.data.jigsaws import FPS, JIGSAWSDirectory, read_true_masks
from surgseg.experiments.trial_scores import Masks, Prediction, TaskScores
from surgseg.inference.backends import Backend, get_default_device
from surgseg.inference.context_stage import add_context
from surgseg.inference.pipeline import Pipeline
from surgseg.inference.results import Result
from surgseg.inference.segmenter import Segmenter
from surgseg.inference.tracker import Tracker
from surgseg.media.arrays import Mask
from surgseg.media.mask_folder import MaskFolder
from surgseg.media.video import Frame, Video
from surgseg.models import SegmentationModel, VideoModel
from surgseg.registry import load_trained
from surgseg.trials import Trial

ScoresByTask = dict[str, dict[str, float]]
"""For each task, its scores by name."""
GROUND_TRUTH, FIRST_MASK = "truth", "first-mask"
FRAMES_PER_TIME_STEP = FPS // TIME_STEPS_PER_SECOND
LIVE_PREFIX = "live/"


@dataclass(frozen=True)
class Experiment:
    """A configuration for predicting masks and context.

    Args:
        model: A trained model, or `"truth"` for the ground-truth masks.
        context: As in `Pipeline`.
        start: `"references"`; `"first-mask"`, each object's first ground-truth mask; or an image model's name.
        memory_frames: As in `Tracker`. 0 leaves only the references or prompts.
        clear_every: Clear the memory after each window of this many frames, as the paper does.
        backend: See `surgseg.inference.backends`.
        single_frames: Use no memory: segment each frame independently, with the same weights.
        look_ahead: As in `Pipeline`. If positive, the context is also scored without it. `clear_every` disables it.
        every: As in `Pipeline`. Masks are scored only on the labelled frames that are processed.
    """

    model: str = DEFAULT_MODEL
    context: str = "fitted"
    start: str = "references"
    memory_frames: int | None = None
    clear_every: int | None = None
    backend: Backend = "auto"
    single_frames: bool = False
    look_ahead: float = LOOK_AHEAD
    every: int = 1

    def run(self, dataset: JIGSAWSDirectory, trials: Iterable[Trial]) -> ScoresByTask:
        """Predict and evaluate trials.

        Args:
            dataset: The JIGSAWS files.
            trials: The trials. If the configuration needs ground-truth masks, those without any are skipped.

        Returns:
            The scores of each task that has any.
        """
        if self.model == GROUND_TRUTH or self.start == FIRST_MASK:
            trials = [trial for trial in trials if dataset.list_label_files(trial)]
        return _evaluate_trials(dataset, trials, partial(self._predict_trial, dataset))

    def _predict_trial(self, dataset: JIGSAWSDirectory, trial: Trial, scores: TaskScores) -> dict[str, Prediction]:
        targets = _read_target_masks(dataset, trial)
        prompts = _select_first_masks(targets, scores.task) if self.start == FIRST_MASK else {}
        live_inferencer = ContextInferencer(scores.task, self.context) if self._effective_look_ahead else None
        contexts: dict[str, list[tuple[int, float, Context]]] = defaultdict(list)
        for result in self._iterate_results(Video(dataset.get_video_path(trial)), scores.task, targets, prompts):
            scores.update_flicker(result.frame, result.masks)
            if self.model != GROUND_TRUTH and result.frame in targets and result.frame not in prompts:
                scores.update_masks(result.masks, targets[result.frame])
            assert result.context is not None
            contexts[""].append((result.frame, result.time, result.context))
            if live_inferencer:
                context = live_inferencer.step(result.masks, result.time)
                contexts[LIVE_PREFIX].append((result.frame, result.time, result.context if result.doubt else context))
        return {prefix: _build_prediction(scores.task, rows) for prefix, rows in contexts.items()}

    @property
    def _effective_look_ahead(self) -> float:
        """Seconds. `clear_every` clears the memory as results arrive, so they must not be delayed."""
        return 0 if self.context == "rules" or self.clear_every else self.look_ahead

    @cached_property
    def _model(self) -> SegmentationModel:
        return load_trained(self.model).to(get_default_device(self.backend))

    def _iterate_results(
        self, video: Video, task: Task, targets: dict[int, Masks], prompts: Prompts
    ) -> Iterator[Result]:
        if self.model == GROUND_TRUTH:
            yield from self._infer_context_from_targets(video, task, targets)
            return
        segmenter = self._create_segmenter(task) or self._model
        pipeline = Pipeline(
            task, segmenter, self.context, self.every, backend=self.backend, look_ahead=self._effective_look_ahead
        )
        first_number = min(prompts, default=1)
        frames = video.select(lambda number: number >= first_number) if first_number > 1 else video
        for result in pipeline.run(frames, prompts=prompts):
            if self.clear_every and result.frame % self.clear_every == 0 and isinstance(pipeline.segmenter, Tracker):
                pipeline.segmenter.clear_memory()
            yield result

    def _infer_context_from_targets(self, video: Video, task: Task, targets: dict[int, Masks]) -> Iterator[Result]:
        def make_result(frame: Frame) -> Result:
            empty_masks = dict.fromkeys(task.objects, np.zeros(frame.image.shape[:2], bool))
            return Result(frame.number, frame.time, {**empty_masks, **targets[frame.number]}, None, frame.image)

        results = map(make_result, video.select(targets.__contains__))
        return add_context(results, ContextInferencer(task, self.context), self._effective_look_ahead)

    def _create_segmenter(self, task: Task) -> Segmenter | Tracker | None:
        # None selects the pipeline's default segmenter.
        if (self.start, self.memory_frames, self.clear_every) == ("references", None, None):
            return Segmenter(self._model, task.objects, self.backend) if self.single_frames else None
        if self.single_frames:
            raise ValueError("--single-frames cannot be combined with --start, --memory-frames or --clear-every.")
        if not isinstance(self._model, VideoModel):
            raise ValueError(
                f"--start, --memory-frames and --clear-every require a memory network; {self.model} is an image model."
            )
        # An explicit memory_frames makes every object use the memory.
        memory_frames = self._model.memory_frames if self.memory_frames is None else self.memory_frames
        start = self._resolve_tracker_start()
        return Tracker(self._model, task.objects, start, memory_frames=memory_frames, backend=self.backend)

    def _resolve_tracker_start(self) -> Literal["references", "prompts"] | SegmentationModel:
        if self.start == "references":
            return "references"
        return "prompts" if self.start == FIRST_MASK else load_trained(self.start)


def evaluate_results(results_directory: Path, dataset: JIGSAWSDirectory, trials: Iterable[Trial]) -> ScoresByTask:
    """Evaluate the output of `surgseg run`.

    Args:
        results_directory: Contains a directory per trial, under either of the trial's names or its video's name.
        dataset: The JIGSAWS files.
        trials: The trials to evaluate. Those without a directory are skipped.

    Returns:
        The scores of each task that has any.

    Raises:
        FileNotFoundError: If no trial has a directory.
    """
    directories = {}
    for trial in trials:
        candidates = (trial.find_path(results_directory, "_capture1"), trial.find_path(results_directory))
        if directory := next(filter(Path.is_dir, candidates), None):
            directories[trial] = directory
    if not directories:
        raise FileNotFoundError(f"{results_directory} has no directory named after one of the trials; check --split.")

    def read_predictions(trial: Trial, scores: TaskScores) -> dict[str, Prediction]:
        if (directories[trial] / "masks").is_dir():
            masks = MaskFolder(directories[trial], scores.task.objects)
            for number, targets in _read_target_masks(dataset, trial).items():
                scores.update_masks(masks[number] if number in masks.files else {}, targets)
        context_path, gestures_path = directories[trial] / "context.txt", directories[trial] / "gestures.txt"
        if not context_path.exists():
            return {}
        gestures = read_gestures(gestures_path) if gestures_path.exists() else []
        return {"": Prediction(read_labels(context_path), gestures)}

    return _evaluate_trials(dataset, directories, read_predictions)


def select_trials(
    root: str | Path, split: str = "test", labelled: bool = False
) -> tuple[JIGSAWSDirectory, list[Trial]]:
    """Open JIGSAWS and list a split's trials.

    Args:
        root: The JIGSAWS directory.
        split: `train`, `test`, or comma-separated trial names.
        labelled: Keep only the trials that have ground-truth masks.

    Returns:
        The JIGSAWS files and the trials.
    """
    dataset = JIGSAWSDirectory(resolve_directory(root))
    trials = (
        dataset.list_split_trials(split)
        if split in ("train", "test")
        else [Trial.parse(name) for name in split.split(",")]
    )
    return dataset, [trial for trial in trials if not labelled or dataset.list_label_files(trial)]


def evaluate_context_model(path: Path, root: Path) -> dict[str, float]:
    """Evaluate a context model on its task's test trials, with the default model's masks at each time step.

    The masks are computed in float32, because int8 results differ between CPU types.

    Args:
        path: The context model's file.
        root: The JIGSAWS directory.

    Returns:
        The scores, under the names that a card gives them.
    """
    (dataset, trials), task = select_trials(root), ContextModel.load(path).task.name
    experiment = Experiment(context=str(path), every=FRAMES_PER_TIME_STEP, backend="torch")
    scores = experiment.run(dataset, [trial for trial in trials if trial.task == task])[task]
    names = ("paper", "macro", "live/paper", "live/macro", "gestures/accuracy")
    return {f"test/{name}": scores[name] for name in names if name in scores}


def _build_prediction(task: Task, contexts: list[tuple[int, float, Context]]) -> Prediction:
    timeline = Timeline(task)
    for number, time, context in contexts:
        timeline.add(number, time, context)
    return Prediction(np.array([(number, *context.codes) for number, _, context in contexts]), timeline.gestures)


def _evaluate_trials(
    dataset: JIGSAWSDirectory, trials: Iterable[Trial], predict: Callable[[Trial, TaskScores], dict[str, Prediction]]
) -> ScoresByTask:
    # `predict` updates the mask scores, and returns the predictions by score name prefix.
    task_scores = {name: TaskScores(task) for name, task in TASKS.items()}
    for trial in trials:
        scores = task_scores[trial.task]
        for prefix, prediction in predict(trial, scores).items():
            if dataset.get_context_labels_path(trial).exists():
                scores.update_context(prediction.states, read_labels(dataset.get_context_labels_path(trial)), prefix)
            if dataset.get_gestures_path(trial).exists():
                scores.update_gestures(prediction, read_gestures(dataset.get_gestures_path(trial)), prefix)
    return {name: values for name, scores in task_scores.items() if (values := scores.compute())}


def _read_target_masks(dataset: JIGSAWSDirectory, trial: Trial) -> dict[int, Masks]:
    size = next(iter(Video(dataset.get_video_path(trial)))).image.shape[:2]
    return {number: read_true_masks(paths, size) for number, paths in dataset.list_label_files(trial).items()}


def _select_first_masks(targets: dict[int, Masks], task: Task) -> Prompts:
    # Each object is prompted with its first non-empty target. One that has none starts with an empty mask.
    prompts: dict[int, dict[str, Mask]] = defaultdict(dict)
    unlabelled_objects = []
    for name in task.objects:
        numbers = [number for number, masks in targets.items() if name in masks and masks[name].any()]
        if numbers:
            prompts[numbers[0]][name] = targets[numbers[0]][name]
        else:
            unlabelled_objects.append(name)
    if prompts:
        first_prompts = prompts[min(prompts)]
        first_prompts |= dict.fromkeys(unlabelled_objects, np.zeros_like(next(iter(first_prompts.values()))))
    return dict(prompts)
