"""Streaming writers for the files of a result directory."""

import csv
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

from surgseg.context import UNKNOWN, Context, Event, Task, Timeline, read_labels, score_context, write_gestures
from surgseg.context.labels import Labels, format_label_row, get_gesture_name, get_labelled_codes, validate_labels
from surgseg.inference.results.metadata import MetadataWriter
from surgseg.inference.results.objects import ObjectWriter, read_trajectories, summarize_trajectories
from surgseg.inference.results.report import write_report
from surgseg.inference.results.result import FrameLog, Result
from surgseg.inference.results.summary import (
    CODES_FILE,
    CONTEXT_FILE,
    EVENTS_FILE,
    GESTURES_FILE,
    OVERLAY_FILE,
    Summary,
)
from surgseg.inference.results.tables import CONTEXT_COLUMNS, escape_formula
from surgseg.media.arrays import RGB
from surgseg.media.coco import CocoWriter
from surgseg.media.drawing import draw_overlay
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY, escape_class_name, write_masks
from surgseg.media.video import VideoWriter

MAX_OVERLAY_HEIGHT = 720


@dataclass(frozen=True)
class OutputOptions:
    """The arguments of `save_results` that select the outputs, and the video's pixel aspect ratio."""

    masks: bool
    coco: bool
    overlay: bool
    fps: float
    pixel_aspect: float
    labels: Labels | None


class ResultWriter:
    """Writes every artifact of a result. Each file is opened by the first frame that has data for it.

    Args:
        directory: An existing output directory.
        options: What to write.
    """

    def __init__(self, directory: Path, options: OutputOptions) -> None:
        self.directory = directory
        self._options = options
        self._exit_stack = ExitStack()
        self._frame_log = FrameLog()
        self._metadata_writer = MetadataWriter() if options.masks or options.coco else None
        self._coco_writer: CocoWriter | None = None
        self._overlay_writer: VideoWriter | None = None
        self._context_writer: _ContextWriter | None = None
        self._object_writer: ObjectWriter | None = None
        self._first_write_time = self._last_write_time = 0.0
        self.frame_count = 0

    @property
    def frames_per_second(self) -> float:
        """The throughput, excluding the first frame, which includes the startup time."""
        seconds = self._last_write_time - self._first_write_time
        return float(f"{(self.frame_count - 1) / seconds:.3g}") if seconds else 0.0

    def list_directories(self, result: Result) -> list[str]:
        """List the subdirectories that `add` would write to.

        Args:
            result: A frame's result.

        Returns:
            Relative POSIX paths.
        """
        directories = (
            [f"{MASK_DIRECTORY}/{escape_class_name(name)}" for name in result.masks] if self._options.masks else []
        )
        return [*directories, COCO_DIRECTORY] if self._options.coco else directories

    def add(self, result: Result) -> None:
        """Write the next frame.

        Args:
            result: The frame's result.
        """
        if self._options.pixel_aspect != 1:
            result = result._replace(pixel_aspect=self._options.pixel_aspect)
        if self._options.masks:
            write_masks(self.directory / MASK_DIRECTORY, result.frame, result.masks)
        if self._options.coco:
            self._write_coco_frame(result)
        if self._options.overlay and result.image is not None:
            self._write_overlay_frame(result, result.image)
        if result.context:
            if self._context_writer is None:
                task, labels = result.context.task, self._options.labels
                self._context_writer = _ContextWriter(self.directory, task, labels, self._exit_stack)
            self._context_writer.add(result.frame, result.time, result.context)
        if self._object_writer is None:
            self._object_writer = ObjectWriter(self.directory, self._exit_stack)
        self._frame_log.add(result)
        self._object_writer.add(result, self._frame_log.times[-1])
        if self._metadata_writer:
            self._metadata_writer.add(result, self._frame_log.times[-1])
        self.frame_count += 1
        self._last_write_time = perf_counter()
        if self.frame_count == 1:
            self._first_write_time = self._last_write_time

    def close(self) -> None:
        """Close the streamed files."""
        self._exit_stack.close()

    def finalize(self, summary: Summary) -> Summary:
        """Write the files that depend on all frames, such as the report. Call `close` first.

        Args:
            summary: The summary entries that are known so far.

        Returns:
            Further summary entries.
        """
        if self._object_writer is None:
            return {}
        if self._metadata_writer:
            self._metadata_writer.write(self.directory)
        entries = self._frame_log.summarize()
        trajectories = read_trajectories(self.directory, summary | entries)
        entries |= summarize_trajectories(trajectories)
        if self._context_writer:
            entries |= self._context_writer.finalize()
        write_report(
            self.directory,
            summary | entries,
            self._frame_log,
            trajectories,
            object_colors=self._object_writer.colors,
            aspect_ratio=self._object_writer.aspect_ratio,
            task=self._context_writer.task if self._context_writer else None,
            labels=self._options.labels,
        )
        return entries

    def _write_coco_frame(self, result: Result) -> None:
        if self._coco_writer is None:
            writer = CocoWriter(self.directory / COCO_DIRECTORY, list(result.masks))
            self._coco_writer = self._exit_stack.enter_context(writer)
        image = result.image
        if result.picture and image is not None:
            image = result.picture.erase_right_eye(image)
        self._coco_writer.add(result.frame, result.masks, image)

    def _write_overlay_frame(self, result: Result, image: RGB) -> None:
        if self._overlay_writer is None:
            writer = VideoWriter(self.directory / OVERLAY_FILE, self._options.fps, pixel_aspect=result.pixel_aspect)
            self._overlay_writer = self._exit_stack.enter_context(writer)
        captions = result.context.names if result.context else None
        status = result.ood_status
        warning = f"{result.doubt.capitalize()}. {status.remedy}".replace("`", "") if status.should_warn else ""
        overlay = draw_overlay(image, result.masks, captions, MAX_OVERLAY_HEIGHT, warning)
        self._overlay_writer.write(overlay, result.time)


class _ContextWriter:
    """Writes `context.txt`, `context.csv`, `events.csv` and `gestures.txt`, and scores the context against `labels`."""

    def __init__(self, directory: Path, task: Task, labels: Labels | None, exit_stack: ExitStack) -> None:
        if labels is not None:
            validate_labels(labels, task)
        self.task = task
        self._directory, self._labels = directory, labels
        self._timeline = Timeline(task)
        self._has_gesture_columns = "gesture" not in task.states  # a custom task may have a state of that name
        self._unknown_counts: Counter[str] = Counter()
        self._previous_context: Context | None = None

        self._codes_file = exit_stack.enter_context((directory / CODES_FILE).open("w", encoding="utf-8"))
        table_file = exit_stack.enter_context((directory / CONTEXT_FILE).open("w", encoding="utf-8", newline=""))
        self._csv_writer = csv.writer(table_file)
        columns = [state + suffix for state in task.states for suffix in ("", "_confidence", "_reason")]
        if self._has_gesture_columns:
            columns += ["gesture", "gesture_confidence"]
        self._csv_writer.writerow([escape_formula(column) for column in [*CONTEXT_COLUMNS, *columns]])

    def add(self, frame: int, time: float, context: Context) -> None:
        self._codes_file.write(format_label_row(frame, context.codes))
        self._timeline.add(frame, time, context)
        self._unknown_counts.update(
            {reading.reason for reading in context.readings.values() if reading.code == UNKNOWN}
        )
        if context != self._previous_context:
            self._previous_context = context
            self._write_row(frame, time, context)

    def finalize(self) -> Summary:
        # Write the events and gestures once the streamed files are closed, and return summary entries.
        self._write_events()
        if self._timeline.gestures and self._has_gesture_columns:
            write_gestures(self._directory / GESTURES_FILE, self._timeline.gestures)
        entries = {"task": self.task.name, "measures": self._timeline.measures(), "unknown": dict(self._unknown_counts)}
        return entries if self._labels is None else entries | {"agreement": self._score_agreement(self._labels)}

    def _write_row(self, frame: int, time: float, context: Context) -> None:
        row: list[object] = [frame, f"{time:.3f}"]
        for state, name in context.names.items():
            reading = context.readings[state]
            row += [escape_formula(name), _round_confidence(reading.confidence), escape_formula(reading.reason)]
        if self._has_gesture_columns:
            gesture_reading = context.gesture_reading
            row += [get_gesture_name(context), gesture_reading and _round_confidence(gesture_reading.confidence)]
        self._csv_writer.writerow(row)

    def _write_events(self) -> None:
        with (self._directory / EVENTS_FILE).open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*Event._fields, "direction"])
            for event in self._timeline.events:
                frame, time, kind, hand, name = event
                writer.writerow(
                    [frame, f"{time:.3f}", escape_formula(kind), hand, escape_formula(name), event.direction]
                )

    def _score_agreement(self, labels: Labels) -> dict[str, float] | None:
        # Score the processed frames. Return `None` if none of them has a label.
        predictions = read_labels(self._directory / CODES_FILE, self.task)
        # Consecutive indices keep a prediction from being extended over frames that the run skipped.
        indices = np.arange(len(predictions))
        targets = np.column_stack([indices, get_labelled_codes(labels, predictions[:, 0])])
        scores = score_context([(np.column_stack([indices, predictions[:, 1:]]), targets)])
        if math.isnan(scores.paper):
            return None
        return {"paper": round(scores.paper, 3), "macro": round(scores.macro, 3)}


def _round_confidence(confidence: float | None) -> float | None:
    return None if confidence is None else round(confidence, 3)
