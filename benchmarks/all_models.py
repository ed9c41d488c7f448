"""Measures models' latency through Python and the CLI at three frame sizes, and their training throughput.

python benchmarks/all_models.py VIDEO [MODEL ...]
"""

import io
import time
from argparse import ArgumentParser
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import surgseg
from surgseg import cli
from surgseg.experiments.bench import prepare_segmenter, time_segmenter
from surgseg.inference.results import read_summary
from surgseg.media.arrays import RGB, resize_array
from surgseg.media.video import Video, VideoWriter
from surgseg.models import STCN, SegmentationModel, VideoModel

FRAME_SIZES = ((240, 320), (480, 640), (1080, 1920))
FRAME_NUMBERS = range(301, 401)
FPS = 30
BATCH_SIZE, CROP_SIZE = 2, 256


def measure_training_throughput(name: str) -> float:
    """Return the samples per second of the second training step."""
    model = surgseg.create_model(name).to(memory_format=torch.channels_last).train()
    clip_length, optimizer = getattr(model, "clip_length", 1), torch.optim.AdamW(model.parameters())
    images = torch.randint(255, (BATCH_SIZE, clip_length, 3, CROP_SIZE, CROP_SIZE), dtype=torch.uint8)
    masks = (images[:, :, :1] > 127).byte().expand(-1, -1, len(model.classes), -1, -1)
    batch = {"image": images, "masks": masks, "window": torch.zeros(BATCH_SIZE, clip_length, 4)}
    for _ in range(2):
        start = time.perf_counter()
        model.training_step(batch, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    return BATCH_SIZE / (time.perf_counter() - start)


def measure_cli_latency(model: SegmentationModel, images: list[RGB], frame_count: int) -> float:
    """Return the milliseconds per frame of `surgseg run`."""
    with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        model_directory, video, output = (Path(scratch, name) for name in ("model", "clip.mp4", "out"))
        model.save_pretrained(model_directory)
        with VideoWriter(video, FPS) as writer:
            for index in range(frame_count):
                writer.write(images[index % len(images)], index / FPS)
        cli.main(["run", str(video), f"--model={model_directory}", f"--out={output}", "--no-overlay"])
        summary = read_summary(output)
    assert summary is not None
    return 1000 / summary["frames_per_second"]


def print_model_rows(name: str, source_images: list[RGB]) -> None:
    model, is_trained = surgseg.create_model(name), "." in name
    frame_count = 100 if is_trained else 5
    if not is_trained:
        model.calibrate_on([resize_array(source_images[0], FRAME_SIZES[0])])
        if isinstance(model, STCN):
            model.references.filled.fill_(1)
    latencies: dict[str, list[float]] = defaultdict(list)
    for size in FRAME_SIZES:
        images = [resize_array(image, size) for image in source_images]
        for object_count in (1, 5, 10) if isinstance(model, VideoModel) else (0,):
            timing = time_segmenter(prepare_segmenter(model, images, object_count, "auto"), images, frame_count)
            interface = f"Python, {object_count} objects" if object_count else "Python"
            latencies[interface].append(1000 * timing.mean_latency)
        latencies[f"CLI, {len(model.classes)} classes"].append(measure_cli_latency(model, images, 2 * frame_count))
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    model_cells, training_cell = f"`{name}` | {parameter_count / 1e6:.1f}", f"{measure_training_throughput(name):.1f}"
    for interface, milliseconds in latencies.items():
        latency_cells = " | ".join(f"{value:.{int(value < 100)}f}" for value in milliseconds)
        print(f"| {model_cells} | {interface} | {latency_cells} | {training_cell} |", flush=True)
        model_cells, training_cell = " | ", ""


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("models", nargs="*", help="by default the zoo; a bare architecture has random weights")
    arguments = parser.parse_args()
    images = [frame.image for frame in Video(arguments.video).select(FRAME_NUMBERS.__contains__)]
    size_cells = " | ".join(f"{width}x{height}" for height, width in FRAME_SIZES)
    print(f"| Model | M parameters | Interface | {size_cells} | Training samples a second |")
    print("|---" * 7 + "|")
    for name in arguments.models or surgseg.list_pretrained():
        print_model_rows(name, images)


if __name__ == "__main__":
    main()
