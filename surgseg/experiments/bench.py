"""Measures a model's latency and memory use, and those of the paper's configuration in the same process."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from surgseg.context import ContextInferencer
from surgseg.data.synthetic import render_frame
from surgseg.inference.backends import Backend, get_default_device
from surgseg.inference.segmenter import Segmenter
from surgseg.inference.tracker import Tracker
from surgseg.media.arrays import RGB, Mask, Size, resize_array
from surgseg.media.video import DEFAULT_FPS, Video
from surgseg.models import SegmentationModel, VideoModel
from surgseg.registry import create_model

WARM_UP_FRAME_COUNT = 8
WINDOW_LENGTHS = (5, 10, 15, 20, 25)
PAPER_FRAME_COUNT = 10
"""The paper's memory then holds at most three frames. It is unbounded, so a longer video would only be slower."""
MAX_DISTINCT_FRAMES = 300


class Timing(NamedTuple):
    """The measurements of one benchmark run.

    Args:
        latencies: The seconds that each frame took.
        peak_megabytes: The process's peak resident memory.
        stage_latencies: The mean seconds per frame of each named stage.
    """

    latencies: list[float]
    peak_megabytes: float
    stage_latencies: dict[str, float]

    @property
    def mean_latency(self) -> float:
        """The mean seconds per frame."""
        return float(np.mean(self.latencies))


class _Profiler:
    """Times a per-frame function, and the named stages within it."""

    def __init__(self) -> None:
        self._stage_seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._stage_seconds[name] += perf_counter() - start

    def time_frames(
        self, step: Callable[[RGB], Any], images: Sequence[RGB], frame_count: int, warm_up_count: int
    ) -> Timing:
        latencies, peak_bytes, process = [], 0, psutil.Process()
        for index, image in enumerate(islice(cycle(images), warm_up_count + frame_count)):
            if index == warm_up_count:
                self._stage_seconds.clear()
            start = perf_counter()
            step(image)
            latencies.append(perf_counter() - start)
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        stage_latencies = {name: seconds / frame_count for name, seconds in self._stage_seconds.items()}
        return Timing(latencies[warm_up_count:], peak_bytes / 1e6, stage_latencies)


def run_benchmark(
    name: str,
    video: str | Path | None = None,
    size: Size = (480, 640),
    objects: int = 4,
    frames: int = 200,
    backend: Backend = "auto",
    paper: bool = True,
) -> Iterator[str]:
    """Time a model on one frame at a time, without the prefetching that a `Pipeline` adds.

    Args:
        name: Anything that `create_model` takes. A bare architecture has random weights, at the same latency.
        video: The source of the frames. By default the synthetic scene.
        size: The height and width to which the frames are resized.
        objects: The number of objects to track. An image model segments all its classes regardless.
        frames: The number of frames to time.
        backend: See `surgseg.inference.backends`.
        paper: Also time the paper's configuration: `stcn` in float32, a full pass per object, unbounded memory.

    Yields:
        The lines of a Markdown report.

    Raises:
        ValueError: If `size`, `objects` or `frames` is less than 1.
    """
    if min(objects, frames, *size) < 1:
        raise ValueError(f"size, objects and frames must each be 1 or more; got {size}, {objects} and {frames}.")
    image_count = min(frames + WARM_UP_FRAME_COUNT, MAX_DISTINCT_FRAMES)
    if video:
        source = (frame.image for frame in Video(video))
    else:
        source = (render_frame(index / DEFAULT_FPS).image for index in range(image_count))
    images = [resize_array(image, size) for image in islice(source, image_count)]
    device = _select_device(backend)
    segmenter = prepare_segmenter(create_model(name).to(device), images, objects, backend)
    timing = time_segmenter(segmenter, images, frames)

    yield f"{size[1]}x{size[0]}, {len(segmenter.objects)} objects, on {device}\n"
    yield "| Model | Frames a second | Median ms | 99th percentile ms | Peak MB |\n|---|---|---|---|---|"
    yield _format_row(name, timing)
    if paper:
        baseline = _time_paper_configuration(images, objects, device)
        yield _format_row("the paper's configuration", baseline)
        yield f"\n{baseline.mean_latency / timing.mean_latency:.1f} times as fast as the paper's configuration"
    yield "\n| Stage | ms a frame |\n|---|---|"
    yield from (f"| {stage} | {1000 * seconds:.2f} |" for stage, seconds in timing.stage_latencies.items())
    yield "\n| Window | Deadline ms | Mean ms | Slowest ms |\n|---|---|---|---|"
    for length in (length for length in WINDOW_LENGTHS if length <= frames):
        window_ms = 1000 * np.convolve(timing.latencies, np.ones(length), "valid")
        yield f"| {length} | {1000 * length / DEFAULT_FPS:.0f} | {window_ms.mean():.0f} | {window_ms.max():.0f} |"


def prepare_segmenter(
    model: SegmentationModel, images: Sequence[RGB], object_count: int, backend: Backend
) -> Tracker | Segmenter:
    """Create a segmenter that already has its objects: the model's classes first, then prompted ones.

    Args:
        model: The model to run. If the backend needs int8 ranges and it has none, it is calibrated in place.
        images: RGB frames (H, W, 3). The first is the prompted frame.
        object_count: The number of objects that a memory network tracks.
        backend: See `surgseg.inference.backends`.

    Returns:
        A tracker for a memory network, and otherwise a segmenter.
    """
    if backend == "auto" and not model.calibration.is_measured:
        model.calibrate_on(images[:2])
    if not isinstance(model, VideoModel):
        return Segmenter(model, backend=backend)
    classes = model.classes[:object_count] if model.references.filled else []
    tracker = Tracker(model, classes, backend=backend)
    tracker.step(images[0], _make_stripe_prompts(images[0], object_count - len(classes)))
    return tracker


def time_segmenter(segmenter: Tracker | Segmenter, images: Sequence[RGB], frame_count: int) -> Timing:
    """Time a segmenter, together with context inference if it has all the objects of Suturing.

    Args:
        segmenter: The result of `prepare_segmenter`.
        images: RGB frames (H, W, 3), which are repeated as needed.
        frame_count: The number of frames to time after the warm-up.

    Returns:
        The latencies and the peak memory.
    """
    profiler, inferencer = _Profiler(), ContextInferencer("suturing")
    infers_context = set(inferencer.task.objects) <= set(segmenter.objects)

    def process_frame(image: RGB) -> None:
        with profiler.time_stage("encode the frame"):
            encoded: Any = segmenter.encode(image)
        with profiler.time_stage("memory and masks"):
            masks = segmenter.finish(encoded)
        if infers_context:
            with profiler.time_stage("context"):
                inferencer.step(masks)

    return profiler.time_frames(process_frame, images, frame_count, WARM_UP_FRAME_COUNT)


def _time_paper_configuration(images: Sequence[RGB], object_count: int, device: str) -> Timing:
    model = create_model("stcn").to(device)
    trackers = [Tracker(model, start="prompts", memory_frames=-1, backend="torch") for _ in range(object_count)]
    for tracker, (name, mask) in zip(trackers, _make_stripe_prompts(images[0], object_count).items(), strict=True):
        tracker.step(images[0], {name: mask})
    return _Profiler().time_frames(
        lambda image: [tracker.step(image) for tracker in trackers], images, PAPER_FRAME_COUNT, warm_up_count=0
    )


def _format_row(name: str, timing: Timing) -> str:
    median_ms, p99_ms = 1000 * np.percentile(timing.latencies, (50, 99))
    return f"| {name} | {1 / timing.mean_latency:.2f} | {median_ms:.1f} | {p99_ms:.1f} | {timing.peak_megabytes:.0f} |"


def _select_device(backend: Backend) -> str:
    """Return a pipeline's device, except that the torch backend takes any accelerator, including MPS."""
    if backend == "torch" and (accelerator := torch.accelerator.current_accelerator(check_available=True)):
        return accelerator.type
    return get_default_device(backend)


def _make_stripe_prompts(image: RGB, count: int) -> dict[str, Mask]:
    stripes = np.broadcast_to(np.linspace(0, 2 * count, image.shape[1]).astype(int), image.shape[:2])
    return {f"object {index}": stripes == 2 * index for index in range(count)}
