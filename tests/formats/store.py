"""Stores a release's files for test_formats.py. Run it once, in a checkout of that release.

Usage: PYTHONPATH=. python tests/formats/store.py tests/formats/VERSION.zip
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image

import surgseg
from surgseg.cli import main
from surgseg.context import TASKS, ContextInferencer, write_labels
from surgseg.data.synthetic import render_frame
from surgseg.media.video import VideoWriter

COMMANDS = (
    "run clip.mp4 frames --task suturing --context rules --every 5 --masks --no-overlay --out batch",
    "run clip.mp4 --task suturing --every 5 --labels labels.txt --out result",
    "run frames --every 5 --masks --coco --out without_task",
    "context batch/clip/masks --task suturing --context rules --fps 10 --out from_masks",
    "label clip.mp4 frames --task suturing --every 5 --out model_labels",
)
GRASPERS = ["leftgrasper", "rightgrasper"]


class TrainingOnlySubclass(surgseg.models.UNet):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def render_image(time):
    return cv2.resize(render_frame(time).image, (320, 240), interpolation=cv2.INTER_AREA)


def render_grasper_masks(time):
    return {name: render_frame(time).masks[name][::2, ::2] for name in GRASPERS}


def write_inputs():
    """Write a 10 fps clip with its labels, and a directory of frames whose numbers do not start at 1."""
    with VideoWriter(Path("clip.mp4"), 10) as video:
        for index in range(90):
            video.write(render_image(index / 10), index / 10)
    write_labels("labels.txt", [(index + 1, *render_frame(index / 10).states) for index in range(90)])
    Path("frames").mkdir()
    for index in range(10):
        Image.fromarray(render_image(index / 30)).save(f"frames/shot_{100 + 2 * index}.jpg")


def write_zoo_outputs():
    """Write the outputs of the zoo's models that need no download, on the synthetic scene."""
    masks = [render_frame(step / 6).masks | {"ring": np.zeros((480, 640), bool)} for step in range(30)]
    codes = {}
    for task in TASKS:
        inferencer = ContextInferencer(task, fps=6)
        codes[task] = [inferencer.step(frame).codes for frame in masks]
    Path("zoo_codes.json").write_text(json.dumps(codes))
    names = [name for name in surgseg.list_pretrained() if not name.startswith("dinov2")]
    outputs = {
        name: np.stack(list(surgseg.create_model(name).segment(render_frame(2.0).image).values())) for name in names
    }
    np.savez_compressed("zoo_masks.npz", **outputs)


def write_models():
    """Write a checkpoint, a saved model and an adapted model, with their scores for one frame."""
    images = torch.stack([torch.from_numpy(render_image(time)).permute(2, 0, 1) for time in range(4)])
    masks = torch.from_numpy(np.array([list(render_grasper_masks(time).values()) for time in range(4)]))
    # This encoder's pretrained mean and std are not ImageNet's.
    decoder = {"encoder_depth": 2, "decoder_channels": [8, 8]}
    model = TrainingOnlySubclass(encoder="test_efficientnet", decoder=decoder, classes=GRASPERS, short_side=64)
    trainer = pl.Trainer(max_epochs=30, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, masks), batch_size=4))
    trainer.save_checkpoint("model.ckpt", weights_only=True)
    model.save_pretrained("model")
    start_model = Path(surgseg.__file__).parent.parent / "tests/formats/1/model"
    surgseg.adapt("clip.mp4", {1: render_grasper_masks(0)}, out="adapted", steps=20, model=start_model, tracker=None)
    scores = {name: surgseg.create_model(name).predict(images[:1]) for name in ("model.ckpt", "model", "adapted")}
    np.savez_compressed("model_scores.npz", **{name: maps[..., ::8, ::8].numpy() for name, maps in scores.items()})
    np.savez_compressed("model_input.npz", images=images[:1].numpy())


archive = Path(sys.argv[1]).absolute()
with TemporaryDirectory() as directory:
    os.chdir(directory)
    write_inputs()
    write_models()
    for command in COMMANDS:
        assert main([*command.split(), *(["--backend", "torch"] if command.startswith("run") else [])]) == 0
    write_zoo_outputs()
    shutil.make_archive(str(archive).removesuffix(".zip"), "zip")
