"""Runs videos into result directories: one video, or a resumable batch that may be sharded over devices."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

from surgseg.annotations.prompts import Prompts
from surgseg.context import KeypointTrack
from surgseg.context.labels import Labels
from surgseg.inference.backends import Backend, get_default_device
from surgseg.inference.pipeline import Pipeline
from surgseg.inference.prompts import hash_prompts
from surgseg.inference.results import Result, read_summary, save_results
from surgseg.inference.results.study import clear_failure, record_failure
from surgseg.inference.results.summary import Summary
from surgseg.media.live import LiveVideo, open_video
from surgseg.media.video import DEFAULT_FPS, Video
from surgseg.utils.files import remove_stale_staging_directories
from surgseg.utils.signals import describe_error
from surgseg.utils.urls import describe_source

if TYPE_CHECKING:
    import torch

BARRIER_TIMEOUT = timedelta(days=7)
"""A finished process waits for the slowest, which can take far longer than DDP's default of 30 minutes."""
TERMINATION_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class VideoRunner:
    """Runs a pipeline on videos and saves the results, as `surgseg run` does.

    Args:
        pipeline: Produces the results.
        masks: As in `save_results`.
        coco: As in `save_results`.
        overlay: As in `save_results`.
        overwrite: As in `save_results`.
        fps: The frame rate of a directory of images.
        progress: Wraps the results, given their expected count or `None`.
    """

    pipeline: Pipeline
    masks: bool = False
    coco: bool = False
    overlay: bool = True
    overwrite: bool = False
    fps: float = DEFAULT_FPS
    progress: Callable[[Iterable[Result], int | None], Iterable[Result]] = lambda results, total: results

    def run(
        self,
        source: str | Path | int,
        output_directory: str | Path,
        keypoints: KeypointTrack | None = None,
        labels: Labels | None = None,
        inputs: Sequence[str | Path] = (),
        prompts: Prompts | None = None,
    ) -> Summary:
        """Process one video.

        Args:
            source: A video file, a directory of frames, a URL or a camera index.
            output_directory: The result directory.
            keypoints: As in `Pipeline.run`.
            labels: As in `save_results`.
            inputs: Files that must not be replaced.
            prompts: As in `Pipeline.run`.

        Returns:
            The result's summary.
        """
        video = open_video(source, self.fps)
        provenance = self._describe_run(video)
        if prompts:
            provenance["settings"]["prompts"] = hash_prompts(prompts)
        return self._save(video, output_directory, provenance, self.overwrite, inputs, keypoints, labels, prompts)

    def run_batch(
        self, output_directories: Mapping[str, Path], inputs: Sequence[str | Path] = ()
    ) -> Iterator[tuple[Path, Summary | Exception]]:
        """Process several videos, skipping those that are finished and continuing after errors.

        Each failure is recorded beside its result directory, for `write_study` and `read_results`.

        Args:
            output_directories: The result directory of each source.
            inputs: Files that must not be replaced.

        Yields:
            Each result directory, with its summary or the exception that the video raised.
        """
        for source, directory in output_directories.items():
            outcome: Summary | Exception
            try:
                outcome = self._resume(source, directory, inputs)
            except Exception as error:
                if not isinstance(error, OSError) and describe_source(source) not in str(error):
                    error.add_note(f"The video is {describe_source(source)}.")
                outcome = error
            _record_outcome(directory, outcome)
            yield directory, outcome

    def _resume(self, source: str, directory: Path, inputs: Sequence[str | Path]) -> Summary:
        video = open_video(source, self.fps)
        if isinstance(video, LiveVideo):
            raise ValueError(f"{video.name} is a live source, so the batch would never end; run it on its own.")
        provenance = self._describe_run(video)
        previous = read_summary(directory)
        if previous is None or self.overwrite:
            return self._save(video, directory, provenance, self.overwrite, inputs)
        checksum = provenance["source_checksum"]
        is_same_video = checksum and previous.get("source_checksum") == checksum
        if not is_same_video or previous.get("settings") != provenance["settings"]:
            raise FileExistsError(
                f"{directory} already holds a result, but not of the current content of {video.name} with these "
                "weights and settings; choose another directory, or pass --overwrite."
            )
        if previous["complete"] and all((directory / artifact).exists() for artifact in previous["checksums"]):
            remove_stale_staging_directories(directory)
            return previous
        return self._save(video, directory, provenance, overwrite=True, inputs=inputs)

    def _describe_run(self, video: Video | LiveVideo) -> Summary:
        output_settings = {"masks": self.masks, "coco": self.coco, "overlay": self.overlay, "fps": self.fps}
        if isinstance(video, LiveVideo):
            output_settings["look_ahead"] = self.pipeline.get_look_ahead(video)
        return {
            "source": video.name,
            "source_checksum": video.checksum() if isinstance(video, Video) else None,
            "settings": {**self.pipeline.settings, **output_settings},
        }

    def _save(
        self,
        video: Video | LiveVideo,
        directory: str | Path,
        provenance: Summary,
        overwrite: bool,
        inputs: Sequence[str | Path],
        keypoints: KeypointTrack | None = None,
        labels: Labels | None = None,
        prompts: Prompts | None = None,
    ) -> Summary:
        stride = self.pipeline.every
        expected_count = math.ceil(video.frame_count / stride) if video.frame_count else None
        return save_results(
            self.progress(self.pipeline.run(video, keypoints=keypoints, prompts=prompts), expected_count),
            directory,
            masks=self.masks,
            coco=self.coco,
            overlay=self.overlay,
            overwrite=overwrite,
            fps=video.fps / stride,
            labels=labels,
            about=provenance,
            live=isinstance(video, LiveVideo),
            video=video,
            inputs=inputs,
        )


def _record_outcome(directory: Path, outcome: Summary | Exception) -> None:
    try:
        summary = read_summary(directory)
        # An incomplete result records its own error.
        if isinstance(outcome, Exception) and (summary is None or summary["complete"]):
            record_failure(directory, describe_error(outcome))
        else:
            clear_failure(directory)
    except (OSError, ValueError) as error:
        if not isinstance(outcome, Exception):
            raise
        outcome.add_note(f"The failure could not be recorded: {error}")


def assign_output_directories(sources: Sequence[str], root: Path) -> dict[str, Path]:
    """Assign each video a subdirectory that is named after it.

    Args:
        sources: Video files, directories of frames or URLs.
        root: The parent directory.

    Returns:
        The subdirectory of each distinct source.

    Raises:
        ValueError: If two sources have the same name.
    """
    sources_by_name: dict[str, str] = {}
    for source in sources:
        path = Path(os.path.abspath(describe_source(source)))  # noqa: PTH100 (resolve would use a symlink's target name)
        name = path.name if path.is_dir() else path.stem
        first_source = sources_by_name.setdefault(name, source)
        if first_source != source:
            raise ValueError(
                f"{describe_source(first_source)} and {describe_source(source)} would share the directory "
                f"{root / name}; rename one, or run them separately."
            )
    return {source: root / name for name, source in sources_by_name.items()}


class ProcessGroup:
    """The processes that share a batch. Lightning's DDP launcher starts this program again for each further device.

    Use it as a context manager: after an exception it terminates those processes, which keep their partial results.

    Args:
        devices: The number of devices per node.
        nodes: The number of nodes.
        backend: The inference backend, which determines the device type.

    Attributes:
        device: This process's device, or `None` if there is a single process.
    """

    def __init__(self, devices: int = 1, nodes: int = 1, backend: Backend = "auto") -> None:
        self.device: torch.device | None = None
        self._fabric = None
        self._children: set[psutil.Process] = set()
        if (devices, nodes) == (1, 1):
            return
        from surgseg.utils.lightning import fabric  # a single process may never need torch

        strategy = fabric.strategies.DDPStrategy(timeout=BARRIER_TIMEOUT)
        accelerator = get_default_device(backend)  # never MPS, which does not support DDP
        self._fabric = fabric.Fabric(accelerator=accelerator, devices=devices, num_nodes=nodes, strategy=strategy)
        existing_children = set(psutil.Process().children())
        self._fabric.launch()
        self._children = set(psutil.Process().children()) - existing_children
        self.device = self._fabric.device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        if exception_type is None:
            return
        running = [process for process in self._children if process.is_running()]
        for process in running:
            process.terminate()
        psutil.wait_procs(running, timeout=TERMINATION_TIMEOUT_SECONDS)

    @property
    def is_local_rank_zero(self) -> bool:
        """Whether this is the first process on its node."""
        return self._fabric is None or self._fabric.local_rank == 0

    def get_shard[Item](self, items: list[Item]) -> list[Item]:
        """Select this process's share of the work.

        Args:
            items: The same list in every process.

        Returns:
            The items for this process.
        """
        return items[self._fabric.global_rank :: self._fabric.world_size] if self._fabric else items

    def reduce_sum(self, count: int) -> int:
        """Wait for all processes, and sum a value over them.

        Args:
            count: This process's value.

        Returns:
            The sum.
        """
        if self._fabric is None:
            return count
        import torch

        return int(torch.as_tensor(self._fabric.all_reduce(torch.tensor(count), reduce_op="sum")))
