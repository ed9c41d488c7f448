"""The DataModule for a directory of the user's own annotated images or clips."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, get_args, override

from surgseg.annotations.base import AnnotatedDataset, AnnotatedImage, UnannotatedPolicy
from surgseg.annotations.dataset import get_relative_parts, read_dataset
from surgseg.annotations.legend import ClassCodes, Code
from surgseg.annotations.mask_images import VOC_IMAGE_DIRECTORY
from surgseg.annotations.splits import Split, parse_split_name
from surgseg.data.base import SegmentationDataModule
from surgseg.data.sequences import LabelledFrame, LabelledSequence, Splits, mix_sequences, relabel_as_any_class
from surgseg.media.images import get_original_stem, read_image
from surgseg.utils.files import get_natural_sort_key

_TrainValSplit = tuple[list[LabelledSequence], list[LabelledSequence]]


class FolderDataModule(SegmentationDataModule):
    """A directory of images with mask images, or with annotations in the COCO, LabelMe or YOLO format.

    Each directory of images is a sequence. `masks/` mirrors `images/`, with one label image per image or one
    subdirectory of binary masks per class. The layouts of DAVIS, Pascal VOC and Roboflow are detected too. Splits that
    directories or annotation files are named after are kept.

    Args:
        root: The data set's directory.
        classes: The meaning of the values in label images: names for 1, 2, ..., or for each name a value, a colour or
            `{"any_of": [1, 2]}`. By default the model's classes, numbered from 1; a single class takes whichever
            value occurs.
        ignore: The value of unlabelled pixels. Beside classes that are numbered from 1, the default is 255.
        val: Without a validation split: the names of the validation sequences, or their fraction of the frames. Of a
            single sequence, the end is held out.
        masks: The name or path of the mask directory, if it is not a usual one. Sequences without masks are skipped.
        binary_masks: The name of a directory of masks that merge all classes. Training sequences that have only these
            supervise the foreground of an `exclusive` model, but not its individual classes.
        binary_mask_share: The fraction of samples that are drawn from those sequences, with `samples_per_epoch`.
        images: The name or path of the image directory, if it is not a usual one.
        unannotated: Whether an image that an export lists without annotations is `"background"`, or one to `"skip"`. By
            default it is background only where the format says so: YOLO, Roboflow, surgseg's own COCO files, and
            empty mask images that are not CVAT's.
        **kwargs: Arguments of `SegmentationDataModule`.

    Raises:
        ValueError: If `val`, `binary_mask_share` or `unannotated` is out of range.
    """

    def __init__(
        self,
        root: str | Path,
        classes: list[str] | dict[str, Code] | None = None,
        ignore: Code | None = None,
        val: list[str] | float = 0.2,
        masks: str | None = None,
        binary_masks: str | None = None,
        binary_mask_share: float = 0.25,
        images: str | None = None,
        unannotated: UnannotatedPolicy | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        is_fraction = isinstance(val, int | float) and 0 <= val < 1
        if not is_fraction and not isinstance(val, list):
            raise ValueError(f"val must be a list of sequences, or a fraction from 0 to below 1; got {val!r}.")
        if not 0 < binary_mask_share < 1:
            raise ValueError(f"binary_mask_share must be between 0 and 1; got {binary_mask_share!r}.")
        if unannotated not in (None, *get_args(UnannotatedPolicy)):
            raise ValueError(f"unannotated must be 'skip' or 'background'; got {unannotated!r}.")
        self.class_codes = classes
        self.ignore = ignore
        self.val = val
        self.masks = masks
        self.binary_masks = binary_masks
        self.binary_mask_share = binary_mask_share
        self.images = images
        self.unannotated = unannotated

    @override
    def read(self) -> Splits:
        required_classes = self.model_classes or ["instrument"]
        splits = self.read_mask_directory(self.masks, self.class_codes or required_classes)
        train, val = (splits.train, splits.val) if splits.val else self._split_validation(splits.train)
        test = [replace(sequence, group=sequence.name) for sequence in splits.test]
        self._check_classes_occur(train, [name for name in splits.classes if name in required_classes])
        if self.binary_masks and (binary_sequences := self._read_binary_sequences(splits)):
            train = mix_sequences(train, binary_sequences, self.binary_mask_share)
        return Splits(splits.classes, train, val, test)

    def read_mask_directory(self, masks: str | None, classes: ClassCodes) -> Splits:
        """Read the data set with one of its mask directories.

        Args:
            masks: The name of the mask directory, or `None` to detect the annotations.
            classes: The meaning of the values in label images.

        Returns:
            The splits that the data set itself defines.
        """
        dataset = read_dataset(self.root, classes, self.ignore, masks, self.images, self.unannotated)
        return _group_into_sequences(dataset, self.root, self.images)

    def _read_binary_sequences(self, splits: Splits) -> list[LabelledSequence]:
        # Read the training sequences that have binary masks only.
        labelled_names = {sequence.name for sequence in (*splits.train, *splits.val, *splits.test)}
        sequences = self.read_mask_directory(self.binary_masks, ["object"]).train
        return [
            relabel_as_any_class(sequence, splits.classes)
            for sequence in sequences
            if sequence.name not in labelled_names
        ]

    def _split_validation(self, sequences: list[LabelledSequence]) -> _TrainValSplit:
        # Hold out contiguous frames. Neighbouring frames are correlated, so a random split would leak.
        if isinstance(self.val, list):
            return self._split_by_name(sequences, self.val)
        if not self.val or not sequences:
            return sequences, []
        if len(sequences) == 1:
            return _split_sequence(sequences[0], self.val)
        split_index = _find_split_index([len(sequence.frames) for sequence in sequences], self.val)
        return sequences[:split_index], sequences[split_index:]

    def _split_by_name(self, sequences: list[LabelledSequence], val_names: list[str]) -> _TrainValSplit:
        names = [sequence.name for sequence in sequences]
        if unknown := [name for name in val_names if name not in names]:
            raise ValueError(f"{self.root} has no sequence {unknown[0]!r}; choose from {', '.join(names)}.")
        train = [sequence for sequence in sequences if sequence.name not in val_names]
        val = [sequence for sequence in sequences if sequence.name in val_names]
        return train, val

    def _check_classes_occur(self, sequences: list[LabelledSequence], classes: list[str]) -> None:
        missing = set(classes)
        for frame in (frame for sequence in sequences for frame in sequence.frames):
            missing -= {name for name, mask in frame.masks().items() if (mask == 1).any()}
            if not missing:
                return
        if sequences:
            raise ValueError(f"No training mask in {self.root} shows {sorted(missing)}; check the masks and classes=.")


def _group_into_sequences(dataset: AnnotatedDataset, root: Path, images: str | None) -> Splits:
    """Return the data set's splits, with one sequence for each image directory."""
    groups: dict[tuple[Split | None, Path], list[AnnotatedImage]] = defaultdict(list)
    for image in dataset.images:
        groups[image.split, image.path.parent].append(image)
    sequences: dict[Split | None, list[LabelledSequence]] = defaultdict(list)
    for split, directory in sorted(groups, key=lambda key: get_natural_sort_key(key[1])):
        frames = [
            LabelledFrame(str(image.path), partial(read_image, image.path), image.read_masks)
            for image in sorted(groups[split, directory], key=lambda image: get_natural_sort_key(image.path.name))
        ]
        sequences[split].append(LabelledSequence(_get_sequence_name(directory, root, images), frames))
    return Splits(dataset.classes, sequences["train"], sequences["val"], sequences["test"])


def _get_sequence_name(directory: Path, root: Path, images: str | None) -> str:
    """Return `op1` for `train/images/op1`, `images/train/op1` and DAVIS' `JPEGImages/480p/op1`."""
    layout_names = {name.casefold() for name in ("images", VOC_IMAGE_DIRECTORY, "480p", *Path(images or "").parts)}
    names = [name for name in get_relative_parts(directory, root) if name.casefold() not in layout_names]
    if names and parse_split_name(names[0]):
        names = names[1:]
    return "/".join(names) or directory.name


def _split_sequence(sequence: LabelledSequence, val_fraction: float) -> _TrainValSplit:
    # Hold out the end of a sequence, keeping the augmented copies of each frame in one split.
    groups = groupby(sequence.frames, key=lambda frame: get_original_stem(Path(frame.name)))
    copy_counts = [len(list(copies)) for _, copies in groups]
    if len(copy_counts) == 1:
        return [sequence], []
    train_count = sum(copy_counts[: _find_split_index(copy_counts, val_fraction)])
    train_frames, val_frames = sequence.frames[:train_count], sequence.frames[train_count:]
    return [replace(sequence, frames=train_frames)], [replace(sequence, frames=val_frames)]


def _find_split_index(frame_counts: list[int], val_fraction: float) -> int:
    """Return how many of two or more groups to train on, so that about `val_fraction` of the frames remain."""
    target_count = sum(frame_counts) - round(val_fraction * sum(frame_counts))
    errors = [abs(count - target_count) for count in accumulate(frame_counts[:-1])]
    return errors.index(min(errors)) + 1
