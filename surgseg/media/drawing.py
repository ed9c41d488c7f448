"""Rendering of masks, timelines and batches. The `show_` functions return Pillow images, which notebooks display.

Objects have the bright colors of the Okabe-Ito palette, which is safe for color-blind readers. State values have darker
or paler colors, so that no color denotes both.
"""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from surgseg.media.arrays import RGB, Mask, as_mask, as_rgb, resize_array

Spans = Mapping[str, Sequence[tuple[float, float, str]]]
"""For each state, the start time, end time and name of each of its values."""

_OPACITY = 0.55
_WARNING_COLOR = "#ffc83c"
_LABEL_WIDTH = 110
_ROW_HEIGHT = 28

_SKY = "#56b4e9"
_ORANGE = "#e69f00"
_PURPLE = "#cc79a7"
_YELLOW = "#f0e442"
_RED = "#d55e00"
_GREEN = "#009e73"
_BLUE = "#0072b2"
_OBJECT_PALETTE = (_GREEN, _BLUE, _YELLOW, _SKY, _ORANGE, _PURPLE, _RED)
_OBJECT_COLORS = {
    "leftgrasper": _SKY,
    "rightgrasper": _ORANGE,
    "needle": _PURPLE,
    "thread": _YELLOW,
    "ring": _RED,
    "fabric": _GREEN,
}

_INDIGO = "#332c80"
_OLIVE = "#75803a"
_WINE = "#7a1f3d"
_PINE = "#14504a"
_SAND = "#d8c5a0"
_LAVENDER = "#bdb6e3"
_BROWN = "#6b4a2b"
_LIGHT_GRAY = "#e6e8ec"
_GRAY = "#777777"
_STATE_PALETTE = (_INDIGO, _OLIVE, _WINE, _LAVENDER, _PINE, _SAND, _BROWN)
_STATE_COLORS = {
    "needle": _INDIGO,
    "thread": _OLIVE,
    "ring": _WINE,
    "fabric": _SAND,
    "touching": _LAVENDER,
    "in": _PINE,
    "wrapped": _LAVENDER,
    "loose": _WINE,
    "tight": _PINE,
    "nothing": _LIGHT_GRAY,
    "out": _LIGHT_GRAY,
    "none": _LIGHT_GRAY,
    "unknown": _GRAY,
}


def assign_object_colors(objects: Iterable[str]) -> dict[str, str]:
    """Assign a color to each object. The JIGSAWS objects have fixed colors, and others get the unused ones in order.

    Args:
        objects: The object names.

    Returns:
        Hex colors by name.
    """
    return _assign_colors(objects, _OBJECT_COLORS, _OBJECT_PALETTE)


def assign_state_colors(values: Iterable[str]) -> dict[str, str]:
    """Assign a color to each state value. Built-in values have fixed colors, and others get the unused ones in order.

    Args:
        values: The value names.

    Returns:
        Hex colors by name.
    """
    return _assign_colors(values, _STATE_COLORS, _STATE_PALETTE)


def _assign_colors(names: Iterable[str], fixed_colors: Mapping[str, str], palette: Sequence[str]) -> dict[str, str]:
    colors = {name: fixed_colors.get(name) for name in names}
    unused_first = cycle(sorted(palette, key=lambda color: color in colors.values()))
    return {name: color or next(unused_first) for name, color in colors.items()}


def is_dark(color: str) -> bool:
    """Check whether text on a background color should be white.

    Args:
        color: A color such as "#332c80".

    Returns:
        True if its luma is low.
    """
    red, green, blue = bytes.fromhex(color[1:])
    return 0.3 * red + 0.59 * green + 0.11 * blue < 140


def draw_overlay(
    image: RGB,
    masks: Mapping[str, Mask],
    captions: Mapping[str, str] | None = None,
    max_height: int | None = None,
    warning: str = "",
) -> RGB:
    """Draw masks and text on a copy of an image.

    Args:
        image: A uint8 image of shape (H, W, 3).
        masks: Boolean masks of shape (H, W) by object name.
        captions: Values by state name, listed in the top left corner.
        max_height: A taller image is resized to this height.
        warning: Text for a banner at the bottom.

    Returns:
        The uint8 RGB overlay.
    """
    height = min(image.shape[0], max_height or image.shape[0])
    width = max(1, round(image.shape[1] * height / image.shape[0]))
    font_size = max(9, height // 34)
    resized = resize_array(image, (height, width))
    canvas = resized.copy() if resized is image else resized
    for name, color in assign_object_colors(masks).items():
        _blend_mask(canvas, resize_array(masks[name].view(np.uint8), (height, width)), color)
    if captions:
        panel = _render_captions(tuple(captions.items()), font_size)[:height, :width]
        canvas[: panel.shape[0], : panel.shape[1]] = panel
    if warning:
        banner = _render_banner(warning, width, font_size)[:height]
        canvas[-len(banner) :] = banner
    return canvas


def _blend_mask(canvas: RGB, mask: NDArray[np.uint8], color: str) -> None:
    left, top, width, height = cv2.boundingRect(mask)
    if width:
        box = np.s_[top : top + height, left : left + width]
        cv2.copyTo(cv2.transform(canvas[box], _make_blend_matrix(color)), mask[box], canvas[box])


@lru_cache
def _make_blend_matrix(color: str) -> NDArray[np.float64]:
    """Return the affine map, of shape (3, 4), that blends an RGB pixel with `color`."""
    return np.column_stack([(1 - _OPACITY) * np.eye(3), _OPACITY * np.array(ImageColor.getrgb(color))])


@lru_cache(maxsize=256)
def _render_captions(captions: tuple[tuple[str, str], ...], font_size: int) -> RGB:
    lines = [f"{state.replace('_', ' ')}: {value}" for state, value in captions]
    return _render_lines(lines, font_size * 12, font_size, color="white", background="black")


@lru_cache(maxsize=8)
def _render_banner(text: str, width: int, font_size: int) -> RGB:
    lines = textwrap.wrap(text, max(1, int(width / (0.55 * font_size))))
    return _render_lines(lines, width, font_size, color="black", background=_WARNING_COLOR)


def _render_lines(lines: Sequence[str], width: int, font_size: int, color: str, background: str) -> RGB:
    font = ImageFont.load_default(font_size)
    line_height = font_size * 5 // 4
    image = Image.new("RGB", (width, line_height * len(lines) + 8), background)
    draw = ImageDraw.Draw(image)
    for index, line in enumerate(lines):
        draw.text((6, 4 + index * line_height), line, fill=color, font=font)
    return np.asarray(image)


def show_overlay(image: ArrayLike | Image.Image, masks: Mapping[str, ArrayLike], bgr: bool = False) -> Image.Image:
    """Render an image with its masks.

    Args:
        image: A Pillow image, array or tensor, with channels first or last.
        masks: Binary masks of shape (H, W) by object name.
        bgr: The channels are in OpenCV's order.

    Returns:
        The overlay.
    """
    rgb = as_rgb(image, bgr)
    boolean_masks = {name: as_mask(mask, rgb.shape[:2], name) for name, mask in masks.items()}
    return Image.fromarray(draw_overlay(rgb, boolean_masks))


def show_timeline(spans: Spans, width: int = 960) -> Image.Image:
    """Render one row of colored spans per state.

    Args:
        spans: The result of `Timeline.spans()`.
        width: The image width in pixels.

    Returns:
        The chart, with a time axis in seconds.
    """
    duration = max((end for row in spans.values() for _, end, _ in row), default=0) or 1
    pixels_per_second = (width - _LABEL_WIDTH - 8) / duration
    colors = assign_state_colors(name for row in spans.values() for _, _, name in row)
    image = Image.new("RGB", (width, _ROW_HEIGHT * (len(spans) + 1)), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(13)
    for index, (state, row) in enumerate(spans.items()):
        top = index * _ROW_HEIGHT + 3
        draw.text((4, top + 4), state.replace("_", " "), fill="black", font=font)
        for start, end, name in row:
            left = _LABEL_WIDTH + start * pixels_per_second
            right = _LABEL_WIDTH + end * pixels_per_second
            draw.rectangle((left, top, right, top + _ROW_HEIGHT - 5), fill=colors[name])
            if draw.textlength(name, font) + 6 < right - left:
                draw.text((left + 3, top + 4), name, fill="white" if is_dark(colors[name]) else "black", font=font)
    axis_top = len(spans) * _ROW_HEIGHT + 6
    for time, anchor in ((0, "la"), (duration / 2, "ma"), (duration, "ra")):
        position = _LABEL_WIDTH + time * pixels_per_second, axis_top
        draw.text(position, f"{time:.1f} s", fill="black", font=font, anchor=anchor)
    return image


class _HasClasses(Protocol):
    @property
    def classes(self) -> Sequence[str]: ...


class TrainingData(Protocol):
    """The part of a DataModule's interface that `show_batch` uses."""

    def train_dataloader(self) -> Iterable[Mapping[str, ArrayLike]]:
        """Return batches with an `image` of shape (B, T, 3, H, W) and `masks` of shape (B, T, C, H, W)."""

    def get_sample_format(self) -> _HasClasses:
        """Return an object whose `classes` name the mask channels."""


def show_batch(data: TrainingData, columns: int = 4) -> Image.Image:
    """Render one augmented training batch with its masks.

    Args:
        data: A DataModule.
        columns: The number of images per row.

    Returns:
        A grid of overlays.
    """
    batch = next(iter(data.train_dataloader()))
    classes = data.get_sample_format().classes
    tiles = []
    for clip, clip_masks in zip(np.asarray(batch["image"]), np.asarray(batch["masks"]), strict=True):
        for image, masks in zip(clip, clip_masks, strict=True):
            tiles.append(show_overlay(image, dict(zip(classes, masks == 1, strict=False))))
    width, height = tiles[0].size
    grid = Image.new("RGB", (width * min(columns, len(tiles)), height * math.ceil(len(tiles) / columns)))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        grid.paste(tile, (column * width, row * height))
    return grid
