"""Validates prompts against their frames, and converts them to masks. Only boxes and points need torch, for SAM."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from surgseg.annotations.prompt_files import read_prompts
from surgseg.annotations.prompts import (
    Box,
    Point,
    Prompt,
    Prompts,
    get_prompt_parts,
    load_mask,
)
from surgseg.media.arrays import RGB, Mask, Size, as_mask
from surgseg.media.images import read_mask
from surgseg.media.roi import ROI, Region, track_roi
from surgseg.media.video import Video
from surgseg.utils.files import compute_checksum

__all__ = [
    "Box",
    "Point",
    "crop_prompts",
    "hash_prompts",
    "preload_sam",
    "read_prompts",
    "resolve_frame_prompts",
    "resolve_prompts",
]


def resolve_frame_prompts(prompts: Mapping[str, Prompt], image: RGB) -> dict[str, Mask]:
    """Convert the prompts of one image to masks.

    Args:
        prompts: The prompt of each object.
        image: The (H, W, 3) image.

    Returns:
        A boolean (H, W) array for each object: the union of its masks and of SAM's mask for its boxes and points.

    Raises:
        ValueError: If SAM finds nothing for an object.
    """
    size = image.shape[:2]
    masks: dict[str, Mask] = {}
    shapes: dict[str, list[Box | Point]] = {}
    for name, parts in crop_prompts(prompts, ROI(Region(0, size[0], 0, size[1])), size).items():
        masks[name] = np.zeros(size, bool)
        for part in parts:
            if _is_shape(part):
                shapes.setdefault(name, []).append(part)
            else:
                masks[name] |= part
    if shapes:
        from surgseg.inference.sam.network import segment_shapes

        for name, mask in segment_shapes(shapes, image).items():
            if not mask.any():
                raise ValueError(
                    f"SAM finds nothing at the {shapes[name][0]} of {name!r}; add a point, or pass a mask."
                )
            masks[name] |= mask
    return masks


def crop_prompts(prompts: Mapping[str, Prompt], roi: ROI, size: Size) -> dict[str, list[Any]]:
    """Validate the prompts of one frame, and transform them to the coordinates of its region of interest.

    Args:
        prompts: The prompt of each object, in the coordinates of the full frame.
        roi: The region of interest.
        size: The full frame's height and width.

    Returns:
        The decoded masks, boxes and points of each object.

    Raises:
        TypeError: If `prompts` is not a mapping.
        ValueError: If a prompt is malformed, has only negative points, or lies outside `roi`.
    """
    if not isinstance(prompts, Mapping):
        raise TypeError("masks must map each object's name to its prompt, as in masks={'gauze': mask}.")
    cropped = {}
    for name, prompt in prompts.items():
        parts = get_prompt_parts(prompt)
        shapes = [part for part in parts if _is_shape(part)]
        if shapes and all(isinstance(shape, Point) and shape.negative for shape in shapes):
            raise ValueError(f"{name!r} has only negative points; add a box or a positive point.")
        cropped[name] = [
            _crop_shape(part, name, roi, size) if _is_shape(part) else _crop_mask(part, name, roi, size)
            for part in parts
        ]
    return cropped


def resolve_prompts(prompts: Prompts, video: Video) -> dict[int, dict[str, Mask]]:
    """Convert the prompts of a video to masks.

    Args:
        prompts: The prompts by frame number.
        video: The video, which is decoded up to the last prompt.

    Returns:
        A boolean (H, W) array at the size of the full frame, by frame number and object name.

    Raises:
        ValueError: If the video lacks a prompted frame.
    """
    resolved: dict[int, dict[str, Mask]] = {}
    if not prompts:
        return resolved
    last_frame_number = max(prompts)
    with closing(iter(video)) as frames:  # type: ignore[type-var]  # The iterator is a generator.
        for frame, roi in track_roi(frames):
            if frame.number in prompts:
                size = frame.image.shape[:2]
                masks = resolve_frame_prompts(crop_prompts(prompts[frame.number], roi, size), roi.crop(frame.image))
                resolved[frame.number] = {name: roi.paste(mask, size) for name, mask in masks.items()}
            if frame.number >= last_frame_number:
                break
    if missing := set(prompts) - set(resolved):
        raise ValueError(f"{video.name} has no frame {min(missing)}, but prompts contains it.")
    return resolved


def preload_sam(prompts: Prompts) -> None:
    """Load SAM if any prompt needs it, so that a run does not fail or block when it reaches that frame.

    Args:
        prompts: The prompts by frame number.
    """
    if any(_is_shape(part) for _, _, part in _iterate_parts(prompts)):
        from surgseg.inference.sam.network import load_shape_models

        load_shape_models()


def hash_prompts(prompts: Prompts) -> str:
    """Hash the content of prompts, so that a stored result can be matched to them.

    Args:
        prompts: The prompts by frame number.

    Returns:
        A hexadecimal SHA-256 digest.
    """
    digest = hashlib.sha256()
    for frame_number, name, part in _iterate_parts(prompts):
        digest.update(repr((frame_number, name)).encode())
        if _is_shape(part):
            digest.update(repr(part).encode())
        elif isinstance(part, str | Path):
            digest.update(compute_checksum(Path(part)).encode())
        else:
            digest.update(np.packbits(load_mask(part, name)).tobytes())
    return digest.hexdigest()


def _iterate_parts(prompts: Prompts) -> Iterator[tuple[int, str, Any]]:
    for frame_number in sorted(prompts):
        for name, prompt in prompts[frame_number].items():
            yield from ((frame_number, name, part) for part in get_prompt_parts(prompt))


def _is_shape(part: object) -> bool:
    return isinstance(part, Box | Point)


def _crop_mask(part: Any, name: str, roi: ROI, size: Size) -> Mask:
    if isinstance(part, str | Path):
        mask = read_mask(Path(part))
        if mask.shape != size:
            actual = f"{mask.shape[1]}x{mask.shape[0]}"
            raise ValueError(f"{part} is {actual}, but the frame is {size[1]}x{size[0]}; save it at the frame's size.")
    elif np.shape(part) in ((2,), (4,)):
        raise ValueError(f"The prompt of {name!r} is {part}; wrap a box in surgseg.Box, and a point in surgseg.Point.")
    else:
        mask = as_mask(part, size, name)
    cropped = roi.crop(mask)
    if mask.any() and not cropped.any():
        raise _build_bounds_error("mask", name, roi, size)
    return cropped


def _crop_shape(shape: Box | Point, name: str, roi: ROI, size: Size) -> Box | Point:
    # Transform a shape to ROI coordinates. A box that extends past the ROI is clipped.
    top, bottom, left, right = roi.region
    if isinstance(shape, Point):
        if not Box(left, top, right, bottom).contains(shape):
            raise _build_bounds_error(str(shape), name, roi, size)
        x, y = roi.transform_points(np.array([shape.x, shape.y])).tolist()
        return replace(shape, x=x, y=y)
    corners = np.clip([[shape.left, shape.top], [shape.right, shape.bottom]], [left, top], [right, bottom])
    if (corners[0] == corners[1]).any():
        raise _build_bounds_error(str(shape), name, roi, size)
    if (corners[1] - corners[0]).max() <= 1:
        raise ValueError(f"The {shape} of {name!r} is no larger than a pixel; specify it in pixels, not in fractions.")
    return Box(*roi.transform_points(corners).ravel().tolist())


def _build_bounds_error(description: str, name: str, roi: ROI, size: Size) -> ValueError:
    top, bottom, left, right = roi.region
    if roi.region.size == size:
        bounds = f"the {size[1]}x{size[0]} frame"
    else:
        region_name = "the left eye" if roi.stereo else "the region between the black bars"
        bounds = f"{region_name}, which spans x {left} to {right} and y {top} to {bottom}"
    return ValueError(f"The {description} of {name!r} lies outside {bounds}; specify it in pixels of the full frame.")
