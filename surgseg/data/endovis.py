"""EndoVis 2017: the DataModule, and readers of the raw training and test releases and of TernausNet's cropped copy."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, override

import numpy as np
from numpy.typing import NDArray

from surgseg.data.base import SegmentationDataModule, resolve_directory
from surgseg.data.label_images import Legend
from surgseg.data.sequences import LabelledFrame, LabelledSequence, Splits
from surgseg.media.arrays import RGB, ClassMasks
from surgseg.media.images import read_image
from surgseg.transforms.augmentation import Augmentation
from surgseg.utils.files import list_directories, list_files

SubChallenge = Literal["binary", "parts", "type"]
Task = Literal["binary", "parts", "type", "multitask"]

TYPE_KEYWORDS = {
    "bipolar_forceps": "bipolar",
    "prograsp_forceps": "prograsp",
    "large_needle_driver": "needle",
    "vessel_sealer": "sealer",
    "grasping_retractor": "retractor",
    "monopolar_curved_scissors": "scissors",
    "other": "other",
}
"""For each instrument type, the keyword in the names of its label directories."""
CLASSES = {"binary": ["instrument"], "parts": ["shaft", "wrist", "claspers"], "type": list(TYPE_KEYWORDS)}
MULTITASK_CLASSES = [name for names in CLASSES.values() for name in names]
MULTITASK_GROUPS = {"instrument": [CLASSES["parts"], CLASSES["type"][:-1]]}
"""The type `other` is in no group, because the challenge counts it as background in the binary and parts tasks."""
FOLDS = ((1, 3), (2, 5), (4, 8), (6, 7))
"""The sequences that each fold holds out."""
TEST_ONLY_SEQUENCES = (9, 10)
"""Test sequences 1 to 8 continue the training videos of the same number. These two are separate videos."""
RAW_FRAME_SIZE = (1080, 1920)
RAW_FRAME_ROI = np.s_[28 : 28 + 1024, 320 : 320 + 1280]


def _build_legend(task: str, step: int) -> Legend:
    return Legend({name: step * index for index, name in enumerate(CLASSES[task], 1)})


_TRAINING_RELEASE_LEGEND = Legend({"shaft": 10, "wrist": 20, "claspers": 30, "probe": 40})
_TEST_RELEASE_LAYOUT = {
    "binary": ("BinarySegmentation", _build_legend("binary", 255)),
    "parts": ("PartsSegmentation", Legend({"shaft": 30, "wrist": 100, "claspers": 255}, background=(0, 200))),
    "type": ("TypeSegmentation", _build_legend("type", 1)),
}
_CROPPED_COPY_LAYOUT = {
    "binary": ("binary_masks", _build_legend("binary", 255)),
    "parts": ("parts_masks", _build_legend("parts", 85)),
    "type": ("instruments_masks", _build_legend("type", 32)),
}


class SequenceDirectories(NamedTuple):
    """The location of one sequence."""

    frames: Path
    labels: list[Path]
    """Directories of the same name without frames: the test release keeps its labels in a separate tree."""


class EndoVis2017DataModule(SegmentationDataModule):
    """The MICCAI 2017 robotic instrument segmentation challenge, cropped to 1280x1024.

    Args:
        root: The raw training release, or TernausNet's `cropped_train`.
        task: `binary`, `parts`, `type`, or `multitask` for the classes of all three.
        fold: Index of the validation fold, from 0 to 3. `None` trains on all eight sequences.
        test_root: The test release. Its sequences 1 to 8 continue the training videos, so the test split has only
            those that `fold` holds out, and 9 and 10. Metrics are also reported per sequence.
        val: Numbers of training sequences to validate on instead of the fold's, which then stay unused. Use it to
            choose settings without seeing the fold.
        **kwargs: Arguments of `SegmentationDataModule`.
    """

    protocol = "challenge"
    # As in the nested U paper: pad if needed, crop randomly, flip along both axes.
    default_augmentation = Augmentation(zoom=0, rotation=0, vertical_flip=0.5, focus=0, photometric=False)

    def __init__(
        self,
        root: str | Path,
        task: Task = "binary",
        fold: int | None = 0,
        test_root: str | Path | None = None,
        val: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        if task not in get_args(Task):
            raise ValueError(f"Unknown task {task!r}; choose from {', '.join(get_args(Task))}.")
        if fold not in (None, *range(len(FOLDS))):
            raise ValueError(f"fold must be 0, 1, 2, 3 or None; got {fold!r}.")
        self.task = task
        self.fold, self.val = fold, list(val)
        self.test_root = resolve_directory(test_root) if test_root else None

    @classmethod
    @override
    def get_model_options(cls, init_args: Mapping[str, Any]) -> dict[str, Any]:
        if (task := init_args["task"]) == "multitask":
            return {"classes": MULTITASK_CLASSES, "exclusive": False, "class_groups": MULTITASK_GROUPS}
        return {"classes": CLASSES[task], "exclusive": task != "binary"}

    @override
    def read(self) -> Splits:
        training_release = find_sequences(self.root)
        held_out = () if self.fold is None else FOLDS[self.fold]
        if missing := [number for number in held_out if number not in training_release]:
            raise FileNotFoundError(
                f"fold={self.fold} requires instrument_dataset_{missing[0]}; extract it into {self.root}."
            )
        excluded = (*held_out, *TEST_ONLY_SEQUENCES)
        training_numbers = [number for number in training_release if number not in excluded]
        if not set(self.val) <= set(training_numbers):
            raise ValueError(f"val must be among the training sequences {training_numbers}; got {self.val}.")
        train = [self._load_sequence(training_release[number]) for number in training_numbers if number not in self.val]
        val = [self._load_sequence(training_release[number]) for number in self.val or held_out]
        test_release = find_sequences(self.test_root) if self.test_root else {}
        test = [self._load_sequence(paths) for number, paths in test_release.items() if number in excluded]
        return Splits(self.get_model_options({"task": self.task})["classes"], train, val, test)

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"fold": self.fold}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.validate_training_args(state_dict)
        super().load_state_dict(state_dict)

    @override
    def validate_training_args(self, init_args: Mapping[str, Any]) -> None:
        training_fold = init_args.get("fold", self.fold)
        if training_fold != self.fold:
            raise ValueError(
                f"The model was trained with fold={training_fold}, which includes the held-out videos of "
                f"fold={self.fold}; pass fold={training_fold}."
            )

    def _load_sequence(self, directories: SequenceDirectories) -> LabelledSequence:
        name = directories.frames.name
        return LabelledSequence(name, read_sequence(directories.frames, self.task, directories.labels), group=name)


def parse_sequence_number(name: str) -> int:
    """Parse the number of a sequence.

    Args:
        name: A name such as `instrument_dataset_3`.

    Returns:
        The number.
    """
    return int(name.removeprefix("instrument_dataset_"))


def read_sequence(directory: Path, task: Task, label_directories: Sequence[Path] = ()) -> list[LabelledFrame]:
    """Read one sequence of any of the three layouts.

    Args:
        directory: The `instrument_dataset_N` directory with the frames.
        task: The sub-challenge whose masks to load, or `multitask` for all.
        label_directories: Further directories to search for labels, after `directory`.

    Returns:
        The lazily loaded frames, in order.

    Raises:
        FileNotFoundError: If the sequence has no frames, or a frame has no labels.
    """
    if task == "multitask":
        by_task = [read_sequence(directory, name, label_directories) for name in get_args(SubChallenge)]
        return [replace(frames[0], masks=partial(_merge_task_masks, frames)) for frames in zip(*by_task, strict=True)]
    is_cropped = (directory / "images").is_dir()
    images = list_files(directory / ("images" if is_cropped else "left_frames"))
    if not images:
        raise FileNotFoundError(f"{directory} has no frames in left_frames/ or images/; extract it again.")
    name, legend = (_CROPPED_COPY_LAYOUT if is_cropped else _TEST_RELEASE_LAYOUT)[task]
    candidates = [root / child / name for root in (directory, *label_directories) for child in ("", "ground_truth")]
    label_map_directory = next((path for path in candidates if path.is_dir()), None)
    instrument_directories = list_directories(directory / "ground_truth")
    if not label_map_directory and not instrument_directories:
        raise FileNotFoundError(f"{directory} has no labels in ground_truth/ or {name}/; extract them there.")

    def make_mask_loader(image: Path) -> Callable[[], ClassMasks]:
        if label_map_directory:
            return partial(_read_label_map, _find_mask(image, label_map_directory), legend)
        files = [(parse_instrument_type(path), _find_mask(image, path)) for path in instrument_directories]
        return partial(_merge_instrument_masks, files, task)

    return [LabelledFrame(str(image), partial(_read_frame, image), make_mask_loader(image)) for image in images]


def parse_instrument_type(directory: Path) -> str:
    """Parse the instrument type from the name of a label directory in the training release.

    Args:
        directory: A path such as `ground_truth/Left_Prograsp_Forceps_labels`.

    Returns:
        A key of `TYPE_KEYWORDS`.

    Raises:
        ValueError: If the name contains no known type.
    """
    for instrument_type, keyword in TYPE_KEYWORDS.items():
        if keyword in directory.name.lower():
            return instrument_type
    raise ValueError(f"The name of {directory} contains no EndoVis 2017 instrument type; rename or remove it.")


def find_sequences(root: Path) -> dict[int, SequenceDirectories]:
    """Find the `instrument_dataset_N` directories of a release.

    Args:
        root: The directory that contains them, or the extracted archives that do.

    Returns:
        The directories by sequence number.

    Raises:
        FileNotFoundError: If there are no frames, or a sequence has only labels.
        ValueError: If a sequence occurs twice.
    """
    if (root / "cropped_train").is_dir():
        root = root / "cropped_train"
    levels = [_list_sequence_directories(root, depth) for depth in range(3)]
    # Only the top level with frames counts, so the test release may be inside the training release.
    top_level = next((level for level in levels if any(map(_has_frames, level))), None)
    if top_level is None:
        raise FileNotFoundError(
            f"{root} has no instrument_dataset_N directories with frames; extract the EndoVis 2017 release there."
        )
    label_directories = [directory for level in levels for directory in level if not _has_frames(directory)]
    sequences: dict[int, SequenceDirectories] = {}
    for directory in filter(_has_frames, top_level):
        number = parse_sequence_number(directory.name)
        if number in sequences:
            raise ValueError(f"{root} contains {directory.name} twice; pass the test release separately, as test_root.")
        labels = [path for path in label_directories if path.name == directory.name]
        sequences[number] = SequenceDirectories(directory, labels)
    for directory in top_level:
        if parse_sequence_number(directory.name) not in sequences:
            raise FileNotFoundError(f"{directory} has labels but no frames; extract those into {root} too.")
    return dict(sorted(sequences.items()))


def _list_sequence_directories(root: Path, depth: int) -> list[Path]:
    directories = list_directories(root)
    for _ in range(depth):
        directories = [child for parent in directories for child in list_directories(parent)]
    return [directory for directory in directories if re.fullmatch(r"instrument_dataset_\d+", directory.name)]


def _has_frames(directory: Path) -> bool:
    return (directory / "left_frames").is_dir() or (directory / "images").is_dir()


def _find_mask(image: Path, directory: Path) -> Path:
    if not (path := directory / f"{image.stem}.png").is_file():
        raise FileNotFoundError(f"{image} has no mask {path}; extract the labels again.")
    return path


def _crop_raw_frame(array: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array[RAW_FRAME_ROI]) if array.shape[:2] == RAW_FRAME_SIZE else array


def _read_frame(path: Path) -> RGB:
    return _crop_raw_frame(read_image(path))


def _read_label_map(path: Path, legend: Legend) -> ClassMasks:
    return {name: _crop_raw_frame(mask) for name, mask in legend.read(path).items()}


def _merge_task_masks(frames: Sequence[LabelledFrame]) -> ClassMasks:
    masks = {name: mask for frame in frames for name, mask in frame.masks().items()}
    empty = {
        name: np.zeros_like(mask)
        for mask in list(masks.values())[:1]
        for name in MULTITASK_CLASSES
        if name not in masks
    }
    return masks | empty


def _merge_instrument_masks(files: list[tuple[str, Path]], task: SubChallenge) -> ClassMasks:
    """Return the union of the training release's per-instrument label maps, given as (instrument type, path)."""
    masks: ClassMasks = {}
    for instrument_type, path in files:
        if instrument_type == "other" and task != "type":
            continue
        for part, mask in _read_label_map(path, _TRAINING_RELEASE_LEGEND).items():
            if part == "probe" and task != "type":
                continue
            name = {"binary": "instrument", "parts": part, "type": instrument_type}[task]
            masks[name] = masks.get(name, mask) | mask
    return masks
