"""The synthetic suturing scene at the time steps of context inference."""

from functools import cache

import numpy as np

from surgseg.context import ContextInferencer
from surgseg.data.synthetic import DURATION_SECONDS, render_frame

STEPS = range(int(DURATION_SECONDS * 6))


@cache
def render_step(step):
    return render_frame(step / 6)


def hide_objects(masks, *names):
    return masks | {name: np.zeros_like(masks[name]) for name in names}


def infer_contexts(mask_sequence, method="fitted", look_ahead=2, task="suturing"):
    """Return the context of each item of `mask_sequence`, which has one item per time step."""
    queue = ContextInferencer(task, method).queue(look_ahead)
    finished = [pair for step, masks in enumerate(mask_sequence) for pair in queue.push(step, masks, step / 6)]
    return [context for _, context in finished + queue.flush()]
