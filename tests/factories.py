"""Factories of small models, trainers, samples and data set directories."""

import json
from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import surgseg
from surgseg.context import write_labels
from surgseg.data.synthetic import render_frame
from surgseg.media.images import write_mask
from surgseg.media.video import VideoWriter
from surgseg.utils.lightning import pl

SMALL_MODEL_OPTIONS = {
    "deeplabv3plus": {"encoder": "resnet10t", "decoder": {"decoder_channels": 16}},
    "dinov2": {"encoder": "test_vit", "adapter_rank": 2, "width": 64},
    "linknet": {"encoder": "resnet10t"},
    "nested_unet": {"encoder": "resnet10t", "inner_encoder": "resnet10t", "widths": [8] * 5, "depths": [3, 2, 2, 1, 1]},
    "nested_unet_lite": {"encoder": "resnet10t"},
    "stcn": {"encoder": "resnet10t", "value_encoder": "resnet10t", "reference_tokens": 24, "learning_rate": 1e-4},
    "stcn_lite": {"width": 8, "reference_tokens": 24},
    "ternausnet": {"encoder": "vgg11", "learning_rate": 1e-4},
    "unet": {"encoder": "resnet10t"},
}
CLASSES = ["shaft", "jaws"]
JIGSAWS_TRIALS = {"Suturing_B001": "train", "Suturing_C001": "train", "Suturing_C002": "train", "Suturing_D001": "test"}
DEVICES = ["cpu", *(name for name in ("cuda", "mps") if getattr(torch, name).is_available())]


def make_small_model(name="stcn_lite", **options):
    pl.seed_everything(0, verbose=False)
    return surgseg.create_model(
        name, **{"classes": CLASSES, "short_side": 64, **SMALL_MODEL_OPTIONS.get(name, {}), **options}
    )


def make_trainer(**options):
    quiet_options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0, **quiet_options, **options})


def make_scene(index, size=(64, 96)):
    """Return an image and its label map: a red bar is class 1 and a green square class 2."""
    labels = np.zeros(size, np.uint8)
    labels[8 + index : 24 + index, 4:50] = 1
    labels[36:56, 56 + index : 76 + index] = 2
    noise = np.random.default_rng(index).integers(0, 20, (*size, 3))
    return (np.array([(40, 40, 60), (220, 40, 40), (40, 220, 40)])[labels] + noise).astype(np.uint8), labels


def make_loader(samples, batch_size=2):
    return DataLoader(samples, batch_size)


def make_samples(count=2, size=(64, 96)):
    """Return pairs of a uint8 image (3, H, W) and its label map, as a user's data set would give them."""
    scenes = (make_scene(index % 8, size) for index in range(count))
    return [(torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(labels).long()) for image, labels in scenes]


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path)
    return path


def write_mask_dataset(root, count=7, encode=lambda labels: labels, sequences=("",)):
    for sequence in sequences:
        for index in range(count):
            image, labels = make_scene(index)
            save_image(root / "images" / sequence / f"frame{index}.png", image)
            save_image(root / "masks" / sequence / f"frame{index}.png", encode(labels))
    return root


def write_video(path, images, codec="libx264", pixel_format="yuv420p", rate=30, times=None, rotation=0):
    with av.open(str(path), "w") as container:
        options = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, Fraction(rate), options)
        (stream.cctx.height, stream.cctx.width), stream.cctx.pix_fmt = images[0].shape[:2], pixel_format
        if times:
            stream.cctx.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            if times:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_jigsaws(root):
    """Write twelve synthetic frames per trial, of which 1, 6 and 11 have masks."""
    frames = [render_frame(1.6 + index / 30) for index in range(12)]
    for directory in ("Suturing/video", "context_labels/consensus"):
        (root / directory).mkdir(parents=True)
    for trial in JIGSAWS_TRIALS:
        with VideoWriter(root / f"Suturing/video/{trial}_capture1.avi", 30, quality=15) as video:
            for index, frame in enumerate(frames):
                video.write(frame.image, index / 30)
        write_labels(root / f"context_labels/consensus/{trial}.txt", [(n, *frames[n].states) for n in (0, 10)])
        for number in (1, 6, 11):
            for name, mask in frames[number - 1].masks.items():
                (directory := root / "masks" / name / trial).mkdir(parents=True, exist_ok=True)
                write_mask(directory / f"frame_{number:04d}.png", mask)
    (root / "splits.csv").write_text(
        "trial,split\n" + "".join(f"{name},{split}\n" for name, split in JIGSAWS_TRIALS.items())
    )
    return root


def write_endovis(root, layout, numbers=range(1, 9), size=(64, 96)):
    """Write `make_scene` as a needle driver's shaft and claspers, and a corner that is a probe."""
    for number in numbers:
        directory = root / f"instrument_dataset_{number}"
        image, labels = make_scene(number, size)
        labels[-4:, :4] = 3
        mask_values = {
            "training": {
                "ground_truth/Large_Needle_Driver_Left_labels": (0, 10, 30, 0),
                "ground_truth/Other_labels": (0, 0, 0, 40),
            },
            "test": {
                "BinarySegmentation": (0, 255, 255, 0),
                "ground_truth/PartsSegmentation": (0, 30, 255, 200),
                "TypeSegmentation": (0, 3, 3, 7),
            },
            "cropped": {
                "binary_masks": (0, 255, 255, 0),
                "parts_masks": (0, 85, 255, 0),
                "instruments_masks": (0, 96, 96, 224),
            },
        }[layout]
        save_image(directory / ("images/frame000.jpg" if layout == "cropped" else "left_frames/frame000.png"), image)
        for name, values in mask_values.items():
            mask = np.array(values, np.uint8)[labels]
            save_image(directory / name / "frame000.png", np.dstack([mask] * 3) if number % 2 else mask)
    return root


def write_json(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding=encoding)
    return path


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }
