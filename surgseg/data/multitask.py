"""The mixture of public endoscopy data sets that the zoo trains on. Each contributes the labels that it has."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np

from surgseg.data import endovis
from surgseg.data.base import SegmentationDataModule, resolve_directory
from surgseg.data.label_images import Legend
from surgseg.data.sequences import LabelledFrame, LabelledSequence, Splits
from surgseg.media.arrays import IGNORE_INDEX, ClassMasks, Size
from surgseg.media.images import read_image, read_image_header
from surgseg.utils.files import list_directories, list_files

PARTS, ROBOTIC_TYPES = endovis.CLASSES["parts"], endovis.CLASSES["type"]
HEAD_PARTS = ["wrist", "claspers"]
LAPAROSCOPIC_TYPES = ["grasper", "bipolar", "hook", "scissors", "clipper", "irrigator"]
CLASSES = ["instrument", *PARTS, *ROBOTIC_TYPES, *LAPAROSCOPIC_TYPES]
ENDOVIS_TEST_SEQUENCES = (1, 3, 5)
DEFAULT_FRACTIONS = {"endovis2017": 0.3, "endoscopy": 0.25, "colorectal": 0.2, "tool_boxes": 0.25}

_ROBOTIC_PREFIXES = ("endovis2017", "endovis2018", "prostatectomy")
_DUPLICATE_SEQUENCE = "endovis2017_small"
"""A low-quality copy of EndoVis 2017's sequence 6."""
_BINARY_LEGEND = Legend({"instrument": 1}, ignore=IGNORE_INDEX)
_PARTS_LEGEND = Legend({"shaft": 1, "head": 2}, ignore=IGNORE_INDEX)


class _Box(NamedTuple):
    category: str
    x: float
    y: float
    width: float
    height: float

    def get_region(self, margin: float = 0) -> tuple[slice, slice]:
        """Return the box's rows and columns, without that fraction of its size on each side."""
        bounds = ((self.y, self.height), (self.x, self.width))
        rows, columns = (
            slice(max(0, round(start + margin * size)), round(start + (1 - margin) * size)) for start, size in bounds
        )
        return rows, columns


class MultiTaskDataModule(SegmentationDataModule):
    """Instruments, their parts and their types, from several data sets with partial labels.

    The classes are `CLASSES`, and `head` for wrist and claspers together. Metrics are also reported per data set.

    Args:
        root: The directory that contains the data sets, each under its name in `fractions`.
        fractions: The fraction of the training samples to draw from each of `endovis2017`, `endoscopy`, `colorectal`,
            `tool_boxes` and `unlabelled_frames`. It applies with `samples_per_epoch`. The last is for `Distillation`.
        val: Names of the training sequences to validate on instead.
        **kwargs: Arguments of `SegmentationDataModule`.
    """

    def __init__(
        self, root: str | Path, fractions: dict[str, float] | None = None, val: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(root, **kwargs)
        self.fractions, self.val = fractions or DEFAULT_FRACTIONS, list(val)
        if self.fractions.keys() - _READERS.keys() or min(self.fractions.values()) <= 0:
            raise ValueError(f"fractions must map some of {list(_READERS)} to positive numbers; got {fractions}.")

    @classmethod
    @override
    def get_model_options(cls, init_args: Mapping[str, Any]) -> dict[str, Any]:
        return {"classes": CLASSES, "class_groups": {"instrument": [PARTS, [*ROBOTIC_TYPES, *LAPAROSCOPIC_TYPES]]}}

    @override
    def read(self) -> Splits:
        splits = Splits([*CLASSES, "head"], [])
        for name, fraction in self.fractions.items():
            train, test = _READERS[name](resolve_directory(self.root / name))
            splits.val.extend(replace(sequence, group=name) for sequence in train if sequence.name in self.val)
            splits.test.extend(replace(sequence, group=name) for sequence in test)
            train = [sequence for sequence in train if sequence.name not in self.val]
            frame_count = sum(len(sequence.frames) for sequence in train)
            splits.train.extend(replace(sequence, weight=fraction / frame_count) for sequence in train)
        if unknown := set(self.val) - {sequence.name for sequence in splits.val}:
            raise ValueError(f"val must name training sequences of {list(self.fractions)}; got {sorted(unknown)}.")
        return splits


_TrainAndTest = tuple[list[LabelledSequence], list[LabelledSequence]]


def _read_endovis(root: Path) -> _TrainAndTest:
    train: list[LabelledSequence] = []
    test: list[LabelledSequence] = []
    for number, directories in endovis.find_sequences(root).items():
        frames = endovis.read_sequence(directories.frames, "multitask", directories.labels)
        frames = [replace(frame, masks=partial(_load_endovis_masks, frame.masks)) for frame in frames]
        (test if number in ENDOVIS_TEST_SEQUENCES else train).append(LabelledSequence(directories.frames.name, frames))
    return train, test


def _load_endovis_masks(load_masks: Callable[[], ClassMasks]) -> ClassMasks:
    # The challenge leaves the type "other" out of its binary and parts masks, but the other data sets label it.
    if not (masks := load_masks()):
        return masks
    masks["head"] = masks["wrist"] | masks["claspers"]
    unlabelled = masks["other"] * np.uint8(IGNORE_INDEX)
    parts = {name: masks[name] | unlabelled for name in (*PARTS, "head")}
    return masks | parts | {"instrument": masks["instrument"] | masks["other"]}


def _read_mask_images(root: Path) -> _TrainAndTest:
    def read_split(split: Path) -> list[LabelledSequence]:
        directories = [path for path in list_directories(split / "images") if path.name != _DUPLICATE_SEQUENCE]
        return [_read_sequence(directory, partial(_load_mask_images, split)) for directory in directories]

    return read_split(root / "train"), read_split(root / "test")


def _load_mask_images(split: Path, image: Path) -> ClassMasks:
    relative_path = Path(image.parent.name, f"{image.stem}.png")
    masks = _BINARY_LEGEND.read(split / "masks" / relative_path)
    unlabelled = (masks["instrument"] != 0) * np.uint8(IGNORE_INDEX)
    masks |= dict.fromkeys([*PARTS, "head", *_get_candidate_types(image)], unlabelled)
    if (parts_path := split / "parts" / relative_path).is_file():
        masks |= _PARTS_LEGEND.read(parts_path)
        masks |= dict.fromkeys(HEAD_PARTS, (masks["head"] != 0) * np.uint8(IGNORE_INDEX))
    return masks


def _read_tool_boxes(root: Path) -> _TrainAndTest:
    # The test split has no masks to evaluate on.
    coco = json.loads((root / "train/boxes.json").read_bytes())
    categories = {category["id"]: category["name"] for category in coco["categories"]}
    paths = {image["id"]: root / "train/images" / image["file_name"] for image in coco["images"]}
    boxes = defaultdict(list)
    for annotation in coco["annotations"]:
        boxes[paths[annotation["image_id"]]].append(_Box(categories[annotation["category_id"]], *annotation["bbox"]))
    load_masks = partial(_load_box_masks, boxes)
    return [_read_sequence(directory, load_masks) for directory in list_directories(root / "train/images")], []


def _load_box_masks(boxes: Mapping[Path, Sequence[_Box]], image: Path) -> ClassMasks:
    # A box encloses a tool's head. It leaves the outline unlabelled, and only excludes types and parts: inside a box
    # all other types, outside the boxes the head and the types that the frame lacks, and at a box's centre the shaft.
    size = _read_size(image)
    tools = [box for box in boxes[image] if box.category in LAPAROSCOPIC_TYPES]
    in_box = np.zeros(size, np.uint8)
    for box in boxes[image]:
        in_box[box.get_region()] = IGNORE_INDEX
    masks = {name: np.full(size, IGNORE_INDEX, np.uint8) for name in ("instrument", "shaft", "head")}
    masks |= dict.fromkeys(HEAD_PARTS, in_box) | {box.category: ~in_box for box in tools}
    for box in tools:
        masks[box.category][box.get_region()] = IGNORE_INDEX
        masks["shaft"][box.get_region(margin=0.25)] = 0
    return masks


def _read_unlabelled_frames(root: Path) -> _TrainAndTest:
    return [_read_sequence(directory, _load_unlabelled_masks) for directory in list_directories(root)], []


def _load_unlabelled_masks(image: Path) -> ClassMasks:
    unlabelled = np.full(_read_size(image), IGNORE_INDEX, np.uint8)
    return dict.fromkeys(["instrument", *PARTS, "head", *_get_candidate_types(image)], unlabelled)


def _read_sequence(directory: Path, load_masks: Callable[[Path], ClassMasks]) -> LabelledSequence:
    paths = list_files(directory)
    frames = [LabelledFrame(str(path), partial(read_image, path), partial(load_masks, path)) for path in paths]
    return LabelledSequence(directory.name, frames)


def _read_size(image: Path) -> Size:
    return read_image_header(image).upright_size


def _get_candidate_types(image: Path) -> list[str]:
    return ROBOTIC_TYPES if image.parent.name.startswith(_ROBOTIC_PREFIXES) else LAPAROSCOPIC_TYPES


_READERS: dict[str, Callable[[Path], _TrainAndTest]] = {
    "endovis2017": _read_endovis,
    "endoscopy": _read_mask_images,
    "colorectal": _read_mask_images,
    "tool_boxes": _read_tool_boxes,
    "unlabelled_frames": _read_unlabelled_frames,
}
