"""Measures the self-consistency of JIGSAWS' ground-truth masks.

    python benchmarks/label_agreement.py DATA

Where an object is static between two labelled frames of a training trial, its two masks should be equal.
Identical masks were copied, not drawn twice, and are excluded.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from labelled_video import compute_iou

from surgseg.context import TASKS
from surgseg.data import JIGSAWSDataModule
from surgseg.media.arrays import RGB
from surgseg.utils.optical_flow import compute_backward_flow, make_pixel_grid

MAX_DISPLACEMENT = 1.0
"""In pixels, for 90% of a static object."""


def compute_displacement(first: RGB, second: RGB) -> np.ndarray:
    """Return how far each pixel of `first` has moved in `second`, (H, W)."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return np.linalg.norm(compute_backward_flow(second, first, estimator) - make_pixel_grid(first.shape), axis=2)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    ious = defaultdict(list)
    for sequence in JIGSAWSDataModule(arguments.data / "jigsaws", val=[]).read().train:
        for first, second in pairwise(sequence.frames):
            displacement = compute_displacement(first.image(), second.image())
            first_masks, second_masks = first.masks(), second.masks()
            for name in TASKS[sequence.group].objects:
                mask, next_mask = first_masks[name] == 1, second_masks[name] == 1
                is_drawn_twice = mask.any() and next_mask.any() and (mask != next_mask).any()
                if is_drawn_twice and np.quantile(displacement[mask | next_mask], 0.9) < MAX_DISPLACEMENT:
                    ious[sequence.group, name].append(compute_iou(mask, next_mask))
    for (task, name), values in sorted(ious.items()):
        print(f"{task} {name}: IoU {np.mean(values):.3f} in {len(values)} pairs")


if __name__ == "__main__":
    main()
