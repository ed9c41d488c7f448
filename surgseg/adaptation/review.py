"""Active learning: selects uncertain frames for correction, and writes their drafts and a contact sheet."""

import math
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from surgseg.adaptation.frame_sampling import CachedFrame
from surgseg.adaptation.pseudo_labels import TemporalPrediction
from surgseg.media.arrays import Mask, Size, convert_scores_to_masks, resize_array
from surgseg.media.coco import CocoWriter
from surgseg.media.drawing import assign_object_colors, draw_overlay
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY

DRAFT_COUNT = 6
FRAME_DIRECTORY = "frames"
THUMBNAIL_SIZE = (24, 32)
TILE_COUNT, COLUMN_COUNT = 24, 6
TILE_WIDTH, TILE_HEIGHT, LINE_HEIGHT = 320, 240, 20


class FramePrediction(NamedTuple):
    """The part of a `TemporalPrediction` that the review needs, in an eighth of the memory.

    Attributes:
        uncertainty: From 0 to 1.
        probabilities: (classes, h, w), quantized to 0 to 255.
    """

    uncertainty: float
    probabilities: NDArray[np.uint8]

    @classmethod
    def from_temporal(cls, prediction: TemporalPrediction) -> Self:
        """Quantize a prediction.

        Args:
            prediction: The student's prediction.

        Returns:
            The compact form.
        """
        return cls(prediction.compute_uncertainty(), (255 * prediction.current).round().astype(np.uint8))

    def to_masks(self, classes: Sequence[str], size: Size) -> dict[str, Mask]:
        """Threshold the probabilities at 0.5.

        Args:
            classes: The class names, in channel order.
            size: The masks' height and width.

        Returns:
            A boolean mask per class.
        """
        return dict(zip(classes, convert_scores_to_masks(self.probabilities - np.float32(127.5), size), strict=True))


def select_uncertain_frames(predictions: Mapping[CachedFrame, FramePrediction]) -> list[CachedFrame]:
    """Greedily select frames that are uncertain and dissimilar to those already selected.

    Args:
        predictions: The candidates.

    Returns:
        Up to `DRAFT_COUNT` frames, the most uncertain first.
    """
    frames = list(predictions)
    uncertainties = np.array([predictions[frame].uncertainty for frame in frames])
    thumbnails = np.array([resize_array(frame.image, THUMBNAIL_SIZE).ravel() for frame in frames], np.float32)
    distances = np.full(len(frames), 255.0)
    selected_indices: list[int] = []
    for _ in range(min(DRAFT_COUNT, len(frames))):
        gains = uncertainties * np.sqrt(distances)
        gains[selected_indices] = -1
        selected_indices.append(int(gains.argmax()))
        distances = np.minimum(distances, np.abs(thumbnails - thumbnails[selected_indices[-1]]).mean(1))
    return [frames[index] for index in selected_indices]


def write_drafts(directory: Path, drafts: Mapping[CachedFrame, Mapping[str, Mask]], classes: Sequence[str]) -> None:
    """Write one video's frames and predicted masks: as images for an image editor or LabelMe, and as COCO for CVAT.

    Args:
        directory: The video's draft directory.
        drafts: For each frame, a mask of the full frame per class.
        classes: The class names.
    """
    (directory / FRAME_DIRECTORY).mkdir(parents=True)
    with CocoWriter(directory / COCO_DIRECTORY, classes) as coco:
        for frame in sorted(drafts, key=lambda frame: frame.number):
            (directory / FRAME_DIRECTORY / f"{frame.file_stem}.jpg").write_bytes(frame.jpeg)
            frame.write_masks(directory / MASK_DIRECTORY, drafts[frame])
            coco.add(frame.number, drafts[frame], np.asarray(Image.open(BytesIO(frame.jpeg))))


def draw_contact_sheet(
    predictions: Mapping[CachedFrame, FramePrediction], uncertain_frames: Sequence[CachedFrame], classes: list[str]
) -> Image.Image:
    """Draw overlays of the uncertain frames and of an evenly spaced sample of the others, under a legend.

    Args:
        predictions: The predictions, in frame order.
        uncertain_frames: The frames to mark for correction.
        classes: The class names, in channel order.

    Returns:
        The contact sheet.
    """
    other_frames = [frame for frame in predictions if frame not in uncertain_frames]
    sample_count = min(TILE_COUNT - len(uncertain_frames), len(other_frames))
    sample = [other_frames[index] for index in np.linspace(0, len(other_frames) - 1, sample_count).round().astype(int)]
    frames = sorted([*uncertain_frames, *sample], key=lambda frame: (frame.video_name, frame.number))

    row_height = TILE_HEIGHT + LINE_HEIGHT
    sheet_height = LINE_HEIGHT + row_height * math.ceil(len(frames) / COLUMN_COUNT)
    sheet = Image.new("RGB", (TILE_WIDTH * COLUMN_COUNT, sheet_height))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    legend_left = 4.0
    for name, color in assign_object_colors(classes).items():
        draw.text((legend_left, 2), name, color, font)
        legend_left += font.getlength(name) + 20
    for index, frame in enumerate(frames):
        row, column = divmod(index, COLUMN_COUNT)
        left, top = column * TILE_WIDTH, LINE_HEIGHT + row * row_height
        tile = Image.fromarray(draw_overlay(frame.image, predictions[frame].to_masks(classes, frame.image.shape[:2])))
        tile.thumbnail((TILE_WIDTH - 2, TILE_HEIGHT))
        sheet.paste(tile, (left, top + LINE_HEIGHT))
        is_uncertain = frame in uncertain_frames
        suffix = ": to correct" if is_uncertain else ": prompted" if frame.prompts else ""
        caption = f"{frame.video_name[:24]}, frame {frame.number}{suffix}"
        draw.text((left + 4, top + 3), caption, "orange" if is_uncertain else "white", font)
    return sheet
