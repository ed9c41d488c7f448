"""A synthetic dry-lab scene of one stitch, with exact masks and context states."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.data.sequences import LabelledFrame, LabelledSequence
from surgseg.media.arrays import RGB, ClassMasks, Mask
from surgseg.media.video import DEFAULT_FPS, VideoWriter

DURATION_SECONDS = 9.0
FRAME_SIZE = (480, 640)
_MARK_OFFSET, _NEEDLE_LENGTH = 28, 110

# Keyframes, as (seconds, value). Positions are x relative to the incision; the stitch goes from right to left.
_NEEDLE_TIP = ((1.5, 90), (2.5, _MARK_OFFSET), (3.2, _MARK_OFFSET - 2), (4.0, -55), (6.0, -55), (7.5, -200))
_RIGHT_DISTANCE = ((0, 70), (0.8, 0), (4.6, 0), (5.4, 110))  # from the grasper to its grasp point on the needle
_LEFT_DISTANCE = ((4.2, 110), (5.2, 0), (8.1, 0), (9.0, 50))
_RIGHT_OPENING = ((0.8, 1), (1.0, 0), (4.3, 0), (4.5, 1))
_LEFT_OPENING = ((5.3, 1), (5.5, 0), (7.9, 0), (8.1, 1))


class SyntheticFrame(NamedTuple):
    """An RGB image (H, W, 3), its boolean masks (H, W) by class name, and its five context states."""

    image: RGB
    masks: dict[str, Mask]
    states: tuple[int, int, int, int, int]


def render_frame(time: float, seed: int = 0) -> SyntheticFrame:
    """Render one frame of the scene.

    Args:
        time: Seconds from the start, up to `DURATION_SECONDS`.
        seed: Seed of the layout and the lighting.

    Returns:
        The frame, of size `FRAME_SIZE`.
    """
    background, incision_x, stitch_y = _render_background(seed)
    image = background.copy()
    masks = {name: np.zeros(FRAME_SIZE, np.uint8) for name in ("leftgrasper", "rightgrasper", "needle", "thread")}
    tip_x, left_distance, right_distance, left_opening, right_opening = (
        _interpolate(keyframes, time)
        for keyframes in (_NEEDLE_TIP, _LEFT_DISTANCE, _RIGHT_DISTANCE, _LEFT_OPENING, _RIGHT_OPENING)
    )

    t = np.linspace(0, 1, 24)
    needle = np.column_stack([incision_x + tip_x + _NEEDLE_LENGTH * t, stitch_y - 24 * t * (1 - t)])
    loop_start = np.array([max(needle[-1, 0], incision_x + _MARK_OFFSET) + 30, stitch_y])
    loop = loop_start + np.outer(t, (-20, FRAME_SIZE[0] - stitch_y)) + np.outer(np.sin(np.pi * t), (60, 0))
    for name, points, color, image_thickness, mask_thickness in (
        ("thread", np.vstack([needle[-1], loop]), (35, 35, 40), 2, 8),
        ("needle", needle, (125, 130, 135), 3, 3),
    ):
        cv2.polylines(image, [points.round().astype(np.int32)], False, color, image_thickness, cv2.LINE_AA)
        cv2.polylines(masks[name], [points.round().astype(np.int32)], False, (1,), mask_thickness)
    under_fabric = np.s_[:, incision_x - _MARK_OFFSET : incision_x + _MARK_OFFSET]
    image[under_fabric] = background[under_fabric]
    masks["needle"][under_fabric] = masks["thread"][under_fabric] = 0

    right_x = incision_x + _interpolate(_NEEDLE_TIP, min(time, 4.3)) + _NEEDLE_LENGTH - 14 + right_distance
    left_x = incision_x + _interpolate(_NEEDLE_TIP, max(time, 4.3)) + 10 - left_distance
    _draw_grasper(image, masks, "rightgrasper", (right_x, stitch_y - 2 - right_distance / 2), -35, right_opening)
    _draw_grasper(image, masks, "leftgrasper", (left_x, stitch_y - 2 - left_distance / 2), -150, left_opening)

    is_outside_fabric = tip_x > _MARK_OFFSET or tip_x + _NEEDLE_LENGTH < -_MARK_OFFSET
    states = (
        *_get_grasper_states(left_distance, left_opening),
        *_get_grasper_states(right_distance, right_opening),
        0 if is_outside_fabric else 1 if time < 3.2 else 2,
    )
    return SyntheticFrame(image, {name: mask > 0 for name, mask in masks.items()}, states)


def write_clip(path: Path, fps: float = DEFAULT_FPS, seconds: float = DURATION_SECONDS) -> NDArray[np.int64]:
    """Write the scene as a video.

    Args:
        path: The output file.
        fps: The frame rate.
        seconds: The duration.

    Returns:
        The true context, (frames, 6): each row is a 1-based frame number and its five states.
    """
    rows = []
    with VideoWriter(path, fps, quality=17) as video:
        for index in range(round(seconds * fps)):
            frame = render_frame(index / fps)
            video.write(frame.image, index / fps)
            rows.append((index + 1, *frame.states))
    return np.array(rows)


def make_synthetic_sequence(frame_count: int = 400) -> LabelledSequence:
    """Make training frames of the scene. They never use seed 0, which is the demo's.

    Args:
        frame_count: Number of frames. Each seed contributes 20.

    Returns:
        A sequence whose frames are rendered when they are loaded.
    """
    frames = []
    for index in range(frame_count):
        time, seed = DURATION_SECONDS * (index % 20 + index // 20 / 20) / 20, 1 + index // 20
        image, masks = partial(_render_image, time, seed), partial(_render_masks, time, seed)
        frames.append(LabelledFrame(f"scene {seed}", image, masks, lead_in=partial(_render_image, time - 0.07, seed)))
    return LabelledSequence("synthetic", frames, group="synthetic")


def _render_image(time: float, seed: int) -> RGB:
    return render_frame(time, seed).image


def _render_masks(time: float, seed: int) -> ClassMasks:
    return {name: mask.view(np.uint8) for name, mask in render_frame(time, seed).masks.items()}


def _interpolate(keyframes: tuple[tuple[float, float], ...], time: float) -> float:
    times, values = zip(*keyframes, strict=True)
    return float(np.interp(time, times, values))


def _get_grasper_states(distance: float, opening: float) -> tuple[int, int]:
    """Return the hold and contact states, in which 2 is the needle."""
    return (0, 0) if distance > 5 else (0, 2) if opening > 0.5 else (2, 0)


@lru_cache(maxsize=32)
def _render_background(seed: int) -> tuple[RGB, int, int]:
    """Return the image of the marked fabric, the x of the incision and the y of the stitch."""
    rng = np.random.default_rng(seed)
    incision_x, stitch_y = int(rng.integers(320, 360)), int(rng.integers(290, 330))
    image = np.full((*FRAME_SIZE, 3), (24, 26, 18), np.uint8)
    cv2.rectangle(image, (40, 120), (639, 479), (150, 155, 125), -1)
    cv2.ellipse(image, (incision_x, stitch_y - 10), (215, 175), 0, 0, 360, (205, 212, 175), -1, cv2.LINE_AA)
    cv2.line(image, (incision_x, stitch_y - 150), (incision_x, stitch_y + 20), (190, 70, 90), 3, cv2.LINE_AA)
    for y in range(stitch_y, stitch_y - 150, -45):
        for x in (incision_x - _MARK_OFFSET, incision_x + _MARK_OFFSET):
            cv2.circle(image, (x, y), 4, (180, 60, 80), -1, cv2.LINE_AA)
    ys, xs = np.ogrid[: FRAME_SIZE[0], : FRAME_SIZE[1]]
    illumination = rng.uniform(0.9, 1.1) * (1 - ((xs - incision_x) ** 2 + (ys - stitch_y) ** 2) / 400_000)
    noisy = image * illumination[..., None] + rng.normal(0, 1.5, image.shape)
    return noisy.clip(0, 255).astype(np.uint8), incision_x, stitch_y


def _draw_grasper(
    image: RGB, masks: dict[str, Any], name: str, tip: tuple[float, float], degrees: float, opening: float
) -> None:
    """Draw, in place, a grasper whose shaft extends from `tip` at an angle of `degrees`. It occludes other objects."""
    rotation = cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2]

    def transform_points(*points: tuple[float, float]) -> NDArray[np.int32]:
        return (np.array(points) @ rotation + tip).round().astype(np.int32)

    gap = 15 * opening
    shaft = transform_points((78, -22), (700, -45), (700, 45), (78, 22))
    wrist = transform_points((36, -11), (52, -18), (78, -20), (78, 20), (52, 18), (36, 11))
    jaws = [transform_points((0, side * gap), (0, side * (gap + 4)), (40, side * 11), (40, 0)) for side in (-1, 1)]
    for polygon, color in ((shaft, (34, 36, 40)), (wrist, (78, 78, 74)), *((jaw, (92, 92, 86)) for jaw in jaws)):
        cv2.fillPoly(image, [polygon], color, cv2.LINE_AA)
        for mask_name, mask in masks.items():
            cv2.fillPoly(mask, [polygon], (int(mask_name == name and polygon is not shaft),))
    cv2.circle(image, transform_points((58, 0))[0].tolist(), 5, (190, 190, 180), -1, cv2.LINE_AA)
