"""Factories for results whose every value is known, and a reader for the data of their HTML pages."""

import base64
import gzip
import json
import re

import numpy as np

from surgseg.context import TASKS, UNKNOWN, Context
from surgseg.context.tasks import Reading
from surgseg.inference.results import Result

TASK = TASKS["suturing"]
SIZE = (120, 160)
BIT_COUNT = 10


def read_page_data(path):
    encoded = re.search(r'<script id="data" type="text/plain">(.*?)</script>', path.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(encoded)))


def make_numbered_image(number):
    """Encode `number` in binary along the bottom edge, with the least significant bit on the left."""
    image = np.full((*SIZE, 3), 90, np.uint8)
    image[-16:] = 255 * np.repeat(number >> np.arange(BIT_COUNT) & 1, SIZE[1] // BIT_COUNT)[:, None]
    return image


def make_box_mask(left, top, width=20, height=10, size=SIZE):
    mask = np.zeros(size, bool)
    mask[top : top + height, left : left + width] = True
    return mask


def get_codes(time_step):
    """Return the states of a 4 s cycle: the right hand grasps the needle and passes it to the left, which drops it."""
    phase = time_step % 24
    return (2 * (9 <= phase < 20), 0, 2 * (3 <= phase < 13), 0, 2 * (5 <= phase < 11))


def make_context(time_step, reason):
    """Vary the confidences and reasons at every time step. Confidence is low at steps 7 and 8 of each cycle."""
    readings = {}
    for index, (state, code) in enumerate(zip(TASK.states, get_codes(time_step), strict=True)):
        confidence = 0.6 if time_step % 24 in (7, 8) and index == 0 else 0.71 + (7 * time_step + index) % 29 / 100
        readings[state] = Reading(code, f"{reason} at {time_step} px", confidence)
    return Context(TASK, readings, gesture_reading=Reading(1 + time_step // 12 % 3, "", 0.8))


def generate_trial(frames, fps=30, unknown_frames=(), image_frames=None, error=None, reason="the jaws are closed"):
    """Yield a result per frame, with a new context every fifth, and then raise `error` if given.

    Only `image_frames`, by default all, have an image and masks.
    """
    previous_step = None
    for number in frames:
        time_step = (number - 1) // 5
        if time_step != previous_step:
            previous_step, context = time_step, make_context(time_step, reason)
            if number in unknown_frames:
                context = Context.unknown(TASK, "no grasper is in view")
        result = Result(number, (number - 1) / fps, {}, context)
        if image_frames is None or number in image_frames:
            masks = {"leftgrasper": make_box_mask(10 + time_step % 40, 70), "rightgrasper": make_box_mask(120, 60)}
            result = result._replace(masks=masks, image=make_numbered_image(number))
        yield result
    if error:
        raise error


def make_delayed_labels(frames):
    """Return the codes of `generate_trial`, with the needle's delayed by two frames and `left_hold` unlabelled."""
    return np.array([(n, UNKNOWN, *get_codes((n - 1) // 5)[1:4], get_codes((n - 3) // 5)[4]) for n in frames])
