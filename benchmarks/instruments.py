"""Evaluates instrument models on the endoscopy test split.

    python benchmarks/instruments.py DATA [MODEL ...]

Few test frames have no instrument, so false positives are also counted in each half of a frame that has none.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import defaultdict
from pathlib import Path

import numpy as np
from labelled_video import compute_iou

import surgseg
from surgseg.data import FolderDataModule
from surgseg.data.sequences import LabelledSequence
from surgseg.media.arrays import IGNORE_INDEX

ROBOTIC_SEQUENCE = "endovis2017"
MIN_FALSE_POSITIVE_FRACTION = 0.002
"""Of the image's area."""


def split_views(array: np.ndarray) -> list[tuple[str, np.ndarray]]:
    return [("frames", array), *(("halves", half) for half in np.array_split(array, 2, axis=1))]


def evaluate_model(name: str, sequences: list[LabelledSequence]) -> None:
    segmenter = surgseg.Segmenter(surgseg.create_model(name))
    ious: dict[str, list[float]] = defaultdict(list)
    false_positives: dict[str, list[bool]] = defaultdict(list)
    for sequence in sequences:
        for frame in sequence.frames:
            image, labels = frame.image(), frame.masks()["instrument"]
            if (target := labels == 1).any():
                mask = segmenter.step(image)["instrument"] & (labels != IGNORE_INDEX)
                for group in ("all", "robotic" if sequence.name == ROBOTIC_SEQUENCE else "laparoscopic"):
                    ious[group].append(compute_iou(mask, target))
            for (view, view_image), (_, view_labels) in zip(split_views(image), split_views(labels), strict=True):
                if not view_labels.any():
                    area_fraction = float(segmenter.step(view_image)["instrument"].mean())
                    false_positives[view].append(area_fraction > MIN_FALSE_POSITIVE_FRACTION)
    print(name, *(f"{group} {np.mean(values):.3f} ({len(values)});" for group, values in ious.items()), end=" ")
    print("false positives in", *(f"{sum(flags)} of {len(flags)} {view};" for view, flags in false_positives.items()))


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", help="by default the zoo's *.instruments")
    arguments = parser.parse_args()
    sequences = FolderDataModule(arguments.data / "endoscopy", classes=["instrument"]).splits.test
    for name in arguments.models or surgseg.list_pretrained("*.instruments"):
        evaluate_model(name, sequences)


if __name__ == "__main__":
    main()
