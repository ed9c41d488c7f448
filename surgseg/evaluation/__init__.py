"""Evaluates any tool's masks against ground truth, and reports the scores.

`sources` detects each side's layout, `matching` pairs their classes and frames, and `scores` computes the metrics.
"""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from surgseg.annotations.base import UnannotatedPolicy
from surgseg.annotations.legend import ClassCodes, Code
from surgseg.evaluation.matching import FramePair, match_classes, match_frames
from surgseg.evaluation.scores import Aggregator, PairReader, build_frame_table, rank_frames, score_frames
from surgseg.evaluation.sources import SHEET_FILE, open_source
from surgseg.inference.results.tables import Table, write_table
from surgseg.media.arrays import resize_array
from surgseg.media.drawing import assign_object_colors, draw_overlay
from surgseg.media.images import read_image
from surgseg.utils.files import check_writable, create_staging_directory, remove_stale_staging_directories

__all__ = ["MaskScores", "score_masks"]

WORST_FRAME_COUNT = 12
_OUTPUT_FILES = ("frames.csv", "classes.csv", "videos.csv", SHEET_FILE, "scores.json")
_STAGING_PREFIX = "scores."
_TILE_SIZE = (288, 216)
_LINE_HEIGHT = 24
_GAP = 6
_SHEET_COLUMN_COUNT = 2
_ERROR_NAMES = ("correct", "missed", "wrongly predicted")


@dataclass(frozen=True)
class MaskScores:
    """The result of `score_masks`. A table is a dictionary of columns, as `pandas.DataFrame` takes it.

    Attributes:
        summary: The content of `scores.json`: `means` and `intervals` by name, the classes, and the frame counts.
        frames: One row per frame and class. A score is NaN if the class is in neither mask.
        classes: One row per class, with intervals.
        videos: One row per video.
        unmatched_predictions: The names of the predicted frames that have no ground truth.
        worst_frames: A contact sheet of the frames with the lowest strict IoU.
    """

    summary: dict[str, Any]
    frames: Table = field(repr=False)
    classes: Table = field(repr=False)
    videos: Table = field(repr=False)
    unmatched_predictions: list[str] = field(repr=False)
    worst_frames: Image.Image = field(repr=False)

    def save(self, output_directory: str | Path) -> None:
        """Write the tables, the contact sheet and `scores.json`, all or nothing. No file is replaced.

        Args:
            output_directory: A new directory, or one that has none of those files.
        """
        directory = Path(output_directory).resolve()
        _check_output_directory(directory)
        parent = directory if directory.is_dir() else directory.parent
        remove_stale_staging_directories(parent, _STAGING_PREFIX)
        with create_staging_directory(parent, _STAGING_PREFIX) as staging_directory:
            *table_paths, sheet_path, summary_path = (staging_directory / name for name in _OUTPUT_FILES)
            for path, table in zip(table_paths, (self.frames, self.classes, self.videos), strict=True):
                write_table(path, table)
            self.worst_frames.save(sheet_path)
            text = json.dumps(self.summary, indent=2, ensure_ascii=False)
            summary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
            _check_output_directory(directory)
            if not directory.is_dir():
                staging_directory.rename(directory)
                return
            for name in _OUTPUT_FILES:
                (staging_directory / name).rename(directory / name)


def score_masks(
    predictions: str | Path,
    targets: str | Path,
    output_directory: str | Path | None = None,
    *,
    classes: ClassCodes | None = None,
    ignore: Code | None = None,
    prediction_classes: ClassCodes | None = None,
    masks: str | None = None,
    images: str | None = None,
    unannotated: UnannotatedPolicy | None = None,
    nsd_tolerance: float | None = None,
    seed: int = 0,
) -> MaskScores:
    """Compare predicted masks with ground truth. Frames are matched by their relative paths, without the extension.

    Args:
        predictions: A data set, a result, a COCO file, or a directory tree of label images or of class directories.
        targets: The ground truth, in any of the same layouts.
        output_directory: Where to save the scores, as `MaskScores.save` does.
        classes: The classes to evaluate: the names of the values 1, 2, ... of label images, or each name's value as
            in `FolderDataModule`. By default those of the side that names them, or else the pixel values.
        ignore: The value of unlabelled pixels in label images. Beside classes numbered from 1, the default is 255.
        prediction_classes: Like `classes`, for predicted label images that encode the classes differently.
        masks: The name of the targets' mask directory, if it is not a usual one.
        images: The name of the targets' image directory, likewise.
        unannotated: Whether a listed target without annotations is `"background"` or to `"skip"`. By default the
            format decides.
        nsd_tolerance: The tolerance of NSD in pixels. By default 13 at 960x540, scaled with the diagonal.
        seed: The seed for resampling videos.

    Returns:
        The scores.

    Raises:
        FileNotFoundError: If a side has no masks, or a prediction is missing.
        FileExistsError: If saving would replace a file.
        ValueError: If a prediction has another size or class list, or the matching is ambiguous.
    """
    for name, codes in {"classes": classes, "prediction_classes": prediction_classes}.items():
        if codes is not None and (isinstance(codes, str) or not codes or len(set(codes)) < len(codes)):
            raise ValueError(f"{name} must be a list of distinct names, or map names to values; got {codes!r}.")
    if nsd_tolerance is not None and not nsd_tolerance >= 0:
        raise ValueError(f"nsd_tolerance must be a non-negative number of pixels; got {nsd_tolerance}.")
    if unannotated not in (None, "skip", "background"):
        raise ValueError(f"unannotated must be 'skip' or 'background'; got {unannotated!r}.")
    if output_directory is not None:
        _check_output_directory(Path(output_directory))

    predicted_source, target_source, class_names = match_classes(
        open_source(Path(predictions), prediction_classes, ignore, unannotated="background"),
        open_source(Path(targets), classes, ignore, masks, images, unannotated),
        classes,
        prediction_classes,
        ignore,
    )
    pairs, unmatched_names = match_frames(predicted_source, target_source)
    reader = PairReader(class_names, predicted_source.has_class_files, target_source.has_class_files)
    records = score_frames(pairs, reader, nsd_tolerance)
    aggregator = Aggregator(records, [pair.video for pair in pairs], class_names, seed)
    videos = aggregator.build_video_table()
    summary = {
        "predictions": str(predictions),
        "targets": str(targets),
        "classes": class_names,
        "frame_count": len(pairs),
        "video_count": len(videos["video"]),
        "unmatched_prediction_count": len(unmatched_names),
        "nsd_tolerance": nsd_tolerance,
        "seed": seed,
        **aggregator.summarize(),
    }
    sheet = _draw_sheet([(pairs[index], iou) for index, iou in rank_frames(records, WORST_FRAME_COUNT)], reader)
    frames = build_frame_table(records, pairs, class_names)
    scores = MaskScores(summary, frames, aggregator.build_class_table(), videos, unmatched_names, sheet)
    if output_directory is not None:
        scores.save(output_directory)
    return scores


def _check_output_directory(directory: Path) -> None:
    check_writable(directory)
    for name in _OUTPUT_FILES:
        if os.path.lexists(directory / name):
            raise FileExistsError(f"{directory / name} exists; move it, or choose another output directory.")


def _draw_sheet(frames: list[tuple[FramePair, float]], reader: PairReader) -> Image.Image:
    # Draw a legend, and below it the target, the prediction and the errors of each frame.
    cell_width, cell_height = 3 * (_TILE_SIZE[0] + _GAP) + _GAP, _TILE_SIZE[1] + _LINE_HEIGHT + _GAP
    row_count = math.ceil(len(frames) / _SHEET_COLUMN_COUNT)
    sheet = Image.new("RGB", (_SHEET_COLUMN_COUNT * cell_width, 2 * _LINE_HEIGHT + row_count * cell_height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    legends = {"Target (left) and prediction (middle):": reader.classes, "Errors (right):": _ERROR_NAMES}
    for line, (title, names) in enumerate(legends.items()):
        left, top = float(_GAP), line * _LINE_HEIGHT + _GAP
        for name, color in [(title, None), *assign_object_colors(names).items()]:
            if color:
                draw.rectangle((left, top + 2, left + 12, top + 14), color)
                left += 16
            label = " ".join(name.split())
            draw.text((left, top), label, "black", font)
            left += draw.textlength(label, font) + 16
    for index, (pair, iou) in enumerate(frames):
        row, column = divmod(index, _SHEET_COLUMN_COUNT)
        left, top = column * cell_width + _GAP, 2 * _LINE_HEIGHT + row * cell_height
        draw.text((left, top + _GAP), f"Strict IoU {iou:.3f}: {pair.name[-90:]}", "black", font)
        for position, tile in enumerate(_draw_tiles(pair, reader)):
            sheet.paste(tile, (left + position * (_TILE_SIZE[0] + _GAP), top + _LINE_HEIGHT))
    return sheet


def _draw_tiles(pair: FramePair, reader: PairReader) -> list[Image.Image]:
    predictions, targets, _ = reader.read_masks(pair)
    predicted, target = np.stack(list(predictions.values())), np.stack(list(targets.values()))
    is_missed, is_wrong = (target & ~predicted).any(axis=0), (predicted & ~target).any(axis=0)
    is_correct = target.any(axis=0) & ~is_missed & ~is_wrong
    errors = dict(zip(_ERROR_NAMES, (is_correct, is_missed & ~is_wrong, is_wrong), strict=True))
    height, width = is_correct.shape
    scale = min(_TILE_SIZE[0] / width, _TILE_SIZE[1] / height)
    size = max(1, round(height * scale)), max(1, round(width * scale))
    image_path = pair.target.image_path or pair.prediction.image_path
    image = resize_array(read_image(image_path), size) if image_path else np.zeros((*size, 3), np.uint8)
    return [Image.fromarray(draw_overlay(image, masks)) for masks in (targets, predictions, errors)]
