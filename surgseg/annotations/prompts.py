"""Prompt types: masks, boxes and points that identify an object in a frame."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from surgseg.media.arrays import Mask, Size, as_mask
from surgseg.media.images import read_mask

Prompt = Any
"""One object in one frame: an (H, W) mask, a mask file, a `Box`, a `Point`, or a list of such parts."""
Prompts = Mapping[int, Mapping[str, Prompt]]
"""The prompt of each prompted object, by frame number, counted from 1."""
MergedPrompts = dict[int, dict[str, list[Any]]]
"""`Prompts` in which every prompt is a list of parts."""


@dataclass(frozen=True)
class Box:
    """A tight bounding box around an object, in pixels from the frame's top left corner.

    Args:
        left: The minimum x.
        top: The minimum y.
        right: The maximum x.
        bottom: The maximum y.

    Raises:
        ValueError: If the box is empty or not finite.
    """

    left: float
    top: float
    right: float
    bottom: float

    def __post_init__(self) -> None:
        if not (-math.inf < self.left < self.right < math.inf and -math.inf < self.top < self.bottom < math.inf):
            raise ValueError(f"The {self} is empty; expected its left, top, right and bottom edges, in pixels.")

    def __str__(self) -> str:
        return f"box {self.left:g},{self.top:g},{self.right:g},{self.bottom:g}"

    def contains(self, point: Point) -> bool:
        """Test whether a point is in the box.

        Args:
            point: The point.

        Returns:
            Whether it is inside or on the edge.
        """
        return self.left <= point.x <= self.right and self.top <= point.y <= self.bottom


@dataclass(frozen=True)
class Point:
    """A point on an object, in pixels from the frame's top left corner.

    Args:
        x: The column.
        y: The row.
        negative: Whether the point is outside the object instead.
    """

    x: float
    y: float
    negative: bool = False

    def __str__(self) -> str:
        return f"point {self.x:g},{self.y:g}"


@dataclass(frozen=True, eq=False)
class LazyMask:
    """A mask that `np.asarray` decodes on each call, so that prompts for every frame of a video fit in memory.

    Args:
        shape: The mask's height and width.
        decode: Returns the boolean (H, W) array.
    """

    shape: Size
    decode: Callable[[], Mask]
    ndim: ClassVar[int] = 2

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.decode(), dtype)


def get_prompt_parts(prompt: Prompt) -> list[Any]:
    """Split a prompt into its masks, boxes and points.

    Args:
        prompt: The prompt. A list of rows of numbers is one mask.

    Returns:
        The parts.
    """
    is_list = isinstance(prompt, list | tuple)
    if is_list and any(isinstance(part, Box | Point | str | Path) or getattr(part, "ndim", 0) == 2 for part in prompt):
        return list(prompt)
    return [prompt]


def load_mask(part: Any, name: str = "a prompt") -> Mask:
    """Decode a part of a prompt that is neither a `Box` nor a `Point`.

    Args:
        part: A mask file, a `LazyMask`, an array or a tensor.
        name: The object's name, for error messages.

    Returns:
        A boolean (H, W) array.
    """
    return read_mask(Path(part)) if isinstance(part, str | Path) else as_mask(part, np.shape(part)[:2], name)


def get_object_names(prompts: Prompts) -> list[str]:
    """List the prompted objects.

    Args:
        prompts: The prompts of one video.

    Returns:
        The names, in the order of their first prompts.
    """
    return list(dict.fromkeys(name for frame_number in sorted(prompts) for name in prompts[frame_number]))


def merge_prompts(*sources: Prompts) -> MergedPrompts:
    """Merge the prompts of one video. The parts for one object in one frame are concatenated.

    Args:
        *sources: The prompts to merge.

    Returns:
        All prompts, in frame order.
    """
    merged: MergedPrompts = {}
    for prompts in sources:
        for frame_number, objects in prompts.items():
            for name, prompt in objects.items():
                merged.setdefault(frame_number, {}).setdefault(name, []).extend(get_prompt_parts(prompt))
    return dict(sorted(merged.items()))
