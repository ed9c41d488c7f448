"""JIGSAWS: the directory layout, the splits and the DataModule."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, override

from surgseg.annotations.splits import Split, parse_split_word
from surgseg.annotations.superannotate import read_superannotate
from surgseg.data.base import SegmentationDataModule
from surgseg.data.frame_cache import load_cached_frames
from surgseg.data.sequences import LabelledSequence, Splits, ignore_empty_masks, mix_sequences
from surgseg.data.synthetic import make_synthetic_sequence
from surgseg.media.arrays import Mask, Size
from surgseg.media.images import parse_frame_number, read_mask
from surgseg.transforms.augmentation import Augmentation
from surgseg.trials import TASK_NAMES, Trial, parse_user_number
from surgseg.utils.files import list_directories, list_files
from surgseg.utils.tables import read_text_table

FPS = 30
CLASSES = ["leftgrasper", "rightgrasper", "needle", "thread", "ring"]
DEFAULT_TEST_TRIALS = [
    *(f"Suturing_{trial}" for trial in ("S02_T04", "S03_T03", "S03_T04", "S05_T05")),
    *(f"Needle_Passing_{trial}" for trial in ("S02_T03", "S03_T03", "S04_T03", "S09_T03")),
    *(f"Knot_Tying_{trial}" for trial in ("S02_T03", "S05_T03", "S06_T04", "S08_T04")),
]
"""The test split without a `splits.csv`. No zoo model was trained on these, unlike on some of the paper's."""
PAPER_TEST_TRIALS = [
    *(f"Suturing_{trial}" for trial in ("S02_T01", "S02_T04", "S03_T04", "S03_T05", "S05_T03")),
    *(f"Needle_Passing_{trial}" for trial in ("S04_T01", "S05_T03", "S05_T05")),
    *(f"Knot_Tying_{trial}" for trial in ("S03_T02", "S03_T05", "S05_T03", "S05_T05", "S09_T05")),
]
NEEDLE_PASSING_PARTIAL_CLASSES = ("thread", "ring")
"""Classes whose masks are missing from some needle passing frames that show them."""


@dataclass(frozen=True)
class JIGSAWSDirectory:
    """The paths in a directory that has the official layout, with the labels beside it.

    Args:
        root: The directory that contains `Suturing/video` and so on.
    """

    root: Path

    def list_trials(self) -> list[Trial]:
        """List the trials that have a video.

        Returns:
            The sorted trials.
        """
        videos = (video for task in TASK_NAMES for video in list_files(self.root / task.title() / "video", [".avi"]))
        return sorted(Trial.parse(video.stem) for video in videos if video.stem.endswith("_capture1"))

    def list_labelled_trials(self) -> list[Trial]:
        """List the trials that have masks.

        Returns:
            The sorted trials.
        """
        parents = [self.root / "annotations", *list_directories(self.root / "masks")]
        trials = {Trial.parse(directory.name) for parent in parents for directory in list_directories(parent)}
        return sorted(trial for trial in trials if self.list_label_files(trial))

    def list_split_trials(self, split: str, candidates: Sequence[Trial] | None = None) -> list[Trial]:
        """List the trials of a split.

        Args:
            split: `train`, `val` or `test`.
            candidates: The trials to split if there is no `splits.csv`. By default those that have a video.

        Returns:
            The trials that `splits.csv` assigns to `split`. Without that file, `candidates` are in `test`
            if they are among `DEFAULT_TEST_TRIALS`, and otherwise in `train`.
        """
        if (path := self.root / "splits.csv").exists():
            splits = read_split_table(path)
        else:
            trials = self.list_trials() if candidates is None else candidates
            splits = {trial: "test" if trial.name in DEFAULT_TEST_TRIALS else "train" for trial in trials}
        return [trial for trial, name in splits.items() if name == split]

    def get_video_path(self, trial: Trial) -> Path:
        """Return the path of a trial's video.

        Args:
            trial: The trial.

        Returns:
            The path of the left camera's video, which may not exist.
        """
        return self.root / trial.task.title() / "video" / f"{trial.official_name}_capture1.avi"

    def get_context_labels_path(self, trial: Trial) -> Path:
        """Return the path of a trial's context labels.

        Args:
            trial: The trial.

        Returns:
            The path of the consensus labels, which may not exist.
        """
        return trial.find_path(self.root / "context_labels" / "consensus", ".txt")

    def get_gestures_path(self, trial: Trial) -> Path:
        """Return the path of a trial's gesture labels.

        Args:
            trial: The trial.

        Returns:
            The path of the transcription, which may not exist.
        """
        return trial.find_path(self.root / trial.task.title() / "transcriptions", ".txt")

    def list_label_files(self, trial: Trial) -> dict[int, list[Path]]:
        """List a trial's mask files.

        Args:
            trial: The trial.

        Returns:
            For each 1-based frame number, in order: a SuperAnnotate file, a PNG per class, or both.

        Raises:
            ValueError: If a directory in `masks/` has masks of `trial` but is not named after a class.
        """
        paths = list_files(trial.find_path(self.root / "annotations"), [".json"])
        for directory in list_directories(self.root / "masks"):
            masks = list_files(trial.find_path(directory), [".png"])
            if masks and directory.name not in CLASSES:
                raise ValueError(f"{directory} is not named after a JIGSAWS class; use one of {', '.join(CLASSES)}.")
            paths += masks
        files: dict[int, list[Path]] = {}
        for path in paths:
            files.setdefault(parse_frame_number(path), []).append(path)
        return dict(sorted(files.items()))


def read_split_table(path: Path) -> dict[Trial, Split]:
    """Read a `splits.csv`. The columns `trial` and `split` are found by name, and rows above the header are skipped.

    Args:
        path: The file.

    Returns:
        The split of each listed trial.

    Raises:
        ValueError: If the header is missing, a row is invalid, or a trial is in two splits.
    """
    rows = ((row.line, [cell.lower() for cell in row.cells]) for row in read_text_table(path, errors="replace").rows)
    header = next((cells for _, cells in rows if {"trial", "split"} <= set(cells)), None)
    if header is None:
        raise ValueError(f"{path} must be UTF-8 text with the header trial,split and rows like Suturing_B001,train.")
    splits: dict[Trial, Split] = {}
    for line, cells in rows:
        record = dict(zip(header, cells, strict=False))
        try:
            trial = Trial.parse(record.get("trial", ""))
        except ValueError as error:
            raise ValueError(f"Line {line} of {path}: {error}") from error
        split = parse_split_word(record.get("split", ""))
        if split is None:
            raise ValueError(f"Line {line} of {path} has the split {record.get('split')!r}; write train, val or test.")
        if splits.setdefault(trial, split) != split:
            raise ValueError(f"Line {line} of {path} puts {trial.name} in a second split; keep one row for it.")
    return splits


def read_true_masks(paths: list[Path], size: Size) -> dict[str, Mask]:
    """Read one frame's ground truth.

    Args:
        paths: The frame's files, from `JIGSAWSDirectory.list_label_files`.
        size: Height and width of the video.

    Returns:
        A boolean mask (H, W) for each class that has one.

    Raises:
        ValueError: If a PNG does not have the video's size.
    """
    masks: dict[str, Mask] = {}
    for path in paths:
        if path.suffix.lower() == ".json":
            masks |= read_superannotate(path, size)
            continue
        mask = read_mask(path)
        if mask.shape != size:
            raise ValueError(f"{path} is {mask.shape}, but its video is {size}; export it at the video's size.")
        class_name = path.parent.parent.name
        masks[class_name] = mask
    return masks


class JIGSAWSDataModule(SegmentationDataModule):
    """JIGSAWS videos with SuperAnnotate or PNG labels, split by trial.

    Args:
        root: The directory that contains `Suturing/video` and so on, with `annotations/` or `masks/`.
        tasks: Which of `suturing`, `needle_passing` and `knot_tying` to use.
        test: The test trials: a list of names, `"paper"`, or one user such as `"S03"` or `"C"` for
            leave-one-user-out. By default those in `splits.csv`, or without that file the zoo's test trials.
        val: Training trials to validate on. By default those that `splits.csv` marks as `val`, or else the last trial
            of each task that has three or more.
        synthetic: Fraction of the samples that show the synthetic scene. Requires `samples_per_epoch`.
        **kwargs: Arguments of `SegmentationDataModule`.
    """

    groups_are_tasks = True
    default_augmentation = Augmentation(zoom=0.15, horizontal_flip=0.25, focus=0.85)

    def __init__(
        self,
        root: str | Path,
        tasks: Sequence[str] = TASK_NAMES,
        test: list[str] | str | None = None,
        val: list[str] | None = None,
        synthetic: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        self.tasks = [task.lower() for task in ([tasks] if isinstance(tasks, str) else tasks)]
        if unknown := set(self.tasks) - set(TASK_NAMES):
            raise ValueError(f"Unknown task {unknown.pop()!r}; choose from {', '.join(TASK_NAMES)}.")
        if synthetic and not self.samples_per_epoch:
            raise ValueError(f"synthetic={synthetic} requires samples_per_epoch; set that too.")
        self.files = JIGSAWSDirectory(self.root)
        self.test = test
        self.val = val
        self.synthetic = synthetic

    def trial_splits(self) -> tuple[list[Trial], list[Trial], list[Trial]]:
        """Split the labelled trials.

        Returns:
            The training, validation and test trials.

        Raises:
            FileNotFoundError: If no trial of `tasks` has labels.
        """
        trials = [trial for trial in self.files.list_labelled_trials() if trial.task in self.tasks]
        if not trials:
            raise FileNotFoundError(f"{self.root} has no labels in annotations/<trial>/ or masks/<class>/<trial>/.")
        test = [trial for trial in self._select_test_trials(trials) if trial in trials]
        remaining = [trial for trial in trials if trial not in test]
        val = self._select_val_trials(remaining)
        return [trial for trial in remaining if trial not in val], val, test

    @override
    def read(self) -> Splits:
        train, val, test = ([self._load_sequence(trial) for trial in trials] for trials in self.trial_splits())
        for index, sequence in enumerate(train):
            if sequence.group == "needle_passing":
                train[index] = ignore_empty_masks(sequence, NEEDLE_PASSING_PARTIAL_CLASSES)
        # The square root is midway between sampling every frame and sampling every task equally often.
        frame_counts = Counter(sequence.group for sequence in train for _ in sequence.frames)
        train = [replace(sequence, weight=frame_counts[sequence.group] ** -0.5) for sequence in train]
        if self.synthetic:
            train = mix_sequences(train, [make_synthetic_sequence()], self.synthetic)
        return Splits(CLASSES, train, val, test)

    @override
    def is_training_video(self, name: str) -> bool:
        trial = Trial.parse(name)
        _, val, _ = self.trial_splits()
        held_out = [*val, *self._select_test_trials([trial, *self.files.list_trials()])]
        return trial.task in self.tasks and trial not in held_out

    def _select_val_trials(self, trials: list[Trial]) -> list[Trial]:
        if self.val is not None:
            return self._parse_trials(self.val, available=trials)
        if self.test is None and (listed := self.files.list_split_trials("val")):
            return [trial for trial in trials if trial in listed]
        per_task = ([trial for trial in trials if trial.task == task] for task in self.tasks)
        return [task_trials[-1] for task_trials in per_task if len(task_trials) >= 3]

    def _select_test_trials(self, trials: list[Trial]) -> list[Trial]:
        if self.test is None:
            return self.files.list_split_trials("test", trials)
        if self.test == "paper":
            return [Trial.parse(name) for name in PAPER_TEST_TRIALS]
        if isinstance(self.test, str):
            return [trial for trial in trials if trial.user == parse_user_number(self.test)]
        return self._parse_trials(self.test, available=trials)

    def _parse_trials(self, names: list[str], available: list[Trial]) -> list[Trial]:
        trials = [trial for trial in map(Trial.parse, names) if trial.task in self.tasks]
        if missing := [trial.name for trial in trials if trial not in available]:
            raise ValueError(f"{missing[0]} has no labels in {self.root}, or is already a test trial; name another.")
        return trials

    def _load_sequence(self, trial: Trial) -> LabelledSequence:
        if not (video := self.files.get_video_path(trial)).is_file():
            raise FileNotFoundError(f"{trial.name} has labels but no video; put it at {video}.")
        frames = load_cached_frames(video, self.files.list_label_files(trial), read_true_masks, CLASSES)
        return LabelledSequence(trial.name, frames, group=trial.task)
