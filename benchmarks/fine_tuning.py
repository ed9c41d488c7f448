"""Fine-tunes on the first 20 labelled frames of a scene, as the manual does, and evaluates on the later ones.

python benchmarks/fine_tuning.py DATA [MODEL] [--seed N] [--options JSON] [--only CASE ...]
"""

import json
import logging
import time
import warnings
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from starts import create_imagenet_baseline

import surgseg
from surgseg.data import FolderDataModule
from surgseg.media.arrays import RGB
from surgseg.media.images import read_image, read_mask
from surgseg.media.video import Video
from surgseg.metrics import IoU
from surgseg.models import SegmentationModel

TRAINING_FRAME_COUNT = 20
CASES = ("new-scene", "new-class", "imagenet", "known-scene")

Samples = list[tuple[RGB, np.ndarray]]
"""Pairs of an image and its target mask."""


def read_clip(directory: Path) -> Samples:
    masks = {int(path.stem[-4:]): read_mask(path) for path in directory.glob("masks/*/*.png")}
    return [(frame.image, masks[frame.number]) for frame in Video(directory / "video.mp4").select(masks.__contains__)]


def read_operation(root: Path, name: str) -> Samples:
    paths = sorted((root / "images" / name).iterdir())
    return [(read_image(path), np.array(Image.open(root / "masks" / name / f"{path.stem}.png"))) for path in paths]


def evaluate_model(model: SegmentationModel, samples: Samples) -> float:
    iou = IoU(model.classes)
    for image, target in samples:
        (mask,) = model.segment(image).values()
        iou.update(torch.from_numpy(mask)[None], torch.from_numpy(target.astype(np.uint8))[None])
    return float(iou.compute())


def fine_tune_model(model: SegmentationModel, samples: Samples) -> None:
    with TemporaryDirectory() as root:
        for subdirectory, arrays in zip(("images", "masks"), zip(*samples, strict=True), strict=True):
            Path(root, subdirectory).mkdir()
            for index, array in enumerate(arrays):
                Image.fromarray(array).save(Path(root, subdirectory, f"{index}.png"), compress_level=1)
        trainer = pl.Trainer(max_epochs=20, default_root_dir=root, enable_progress_bar=False, logger=False)
        trainer.fit(model, FolderDataModule(root))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", nargs="?", default="deeplabv3plus.instruments")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--options", type=json.loads, default={}, help="arguments for create_model")
    parser.add_argument("--only", nargs="+", default=CASES, choices=CASES)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    endoscopy = arguments.data / "endoscopy/train"
    new_scene = read_clip(arguments.data / "new_scenes/val/grey_rig_001")
    known_scene = read_operation(endoscopy, "endovis2015_op3")
    other_operations = read_operation(endoscopy, "endoscapes_004") + read_operation(endoscopy, "endoscapes_090")
    for case in arguments.only:
        pl.seed_everything(arguments.seed, verbose=False)
        classes = ["tool" if case == "new-class" else "instrument"]
        model = surgseg.create_model(arguments.model, classes=classes, **arguments.options)
        if case == "imagenet":
            model = create_imagenet_baseline(model)
        samples = known_scene if case == "known-scene" else new_scene
        training_samples, test_samples = samples[:TRAINING_FRAME_COUNT], samples[TRAINING_FRAME_COUNT:]
        initial_iou, initial_other_iou = evaluate_model(model, test_samples), evaluate_model(model, other_operations)
        start = time.perf_counter()
        fine_tune_model(model, training_samples)
        seconds = time.perf_counter() - start
        print(
            f"{case}: IoU {initial_iou:.3f}, then {evaluate_model(model, test_samples):.3f}, in {seconds:.0f} s;",
            f"on two other operations {initial_other_iou:.3f}, then {evaluate_model(model, other_operations):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
