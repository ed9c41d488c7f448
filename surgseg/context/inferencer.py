"""Context inference from each frame's masks, causally or with a look-ahead."""

import math
from collections import deque
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surgseg.context.clock import LOOK_AHEAD, TIME_STEPS_PER_SECOND, StepClock
from surgseg.context.estimator import Observation
from surgseg.context.explanations import describe_object
from surgseg.context.geometry import REFERENCE_HEIGHT, Shapes, masks_to_shapes, validate_masks
from surgseg.context.keypoints import Keypoints
from surgseg.context.model import ContextModel
from surgseg.context.rules import RuleEstimator
from surgseg.context.tasks import UNKNOWN, Context, Reading, Task, get_task, list_required_objects, select_graspers

_MAX_LOOK_AHEAD = 3.0
"""In seconds. The models are not trained for a longer one."""
_GRASPER_TIMEOUT = 2
"""After this many seconds without any grasper, the context is unknown."""
_OCCLUSION_TIMEOUT = 15
"""After this many seconds without an object, the states that require it are unknown.

No object is absent for longer in 17 JIGSAWS training trials, and the zoo's models bridge their occlusions.
"""
_MIN_WARM_UP_STEPS = 2
"""A look-ahead shortens an estimator's warm-up to this: the minimum duration of a predicted value."""


class _PendingFrame[Item](NamedTuple):
    item: Item
    step_count: int
    """The time steps since the previous frame."""
    steps_in_view: int
    """The time steps since a grasper came into view, or 0 if none is in view."""
    lost_objects: frozenset[str]
    """The objects that have been absent for longer than the occlusion timeout."""


class ContextQueue[Item]:
    """Delays each frame of one video until its look-ahead is available, and returns the frames in order.

    Args:
        task: The task that the masks belong to.
        model: A context model, or `None` for the rules. The rules and models of formats 1 and 2 have no look-ahead.
        look_ahead: The longest delay in seconds, from 0 to 3.
    """

    def __init__(self, task: Task, model: ContextModel | None, look_ahead: float = LOOK_AHEAD) -> None:
        validate_look_ahead(look_ahead)
        self.task = task
        self._accepts_keypoints = model is None
        self._estimator = model.start() if model else RuleEstimator(task)
        steps = math.floor(look_ahead * TIME_STEPS_PER_SECOND)
        self._look_ahead_steps = steps if self._estimator.supports_look_ahead else 0
        self._clock = StepClock()
        self._graspers = select_graspers(task.objects)
        self._last_grasper_step = -math.inf
        self._last_visible_steps: dict[str, int] = {}
        self._lost_objects: frozenset[str] = frozenset()
        self._steps_in_view = 0
        self._pending_frames: deque[_PendingFrame[Item]] = deque()
        self._pending_step_count = 0
        self._context = Context.unknown(task, "no frame yet")

    def push(
        self,
        item: Item,
        masks: Mapping[str, ArrayLike],
        time: float,
        image: NDArray[np.uint8] | None = None,
        keypoints: Keypoints | None = None,
    ) -> list[tuple[Item, Context]]:
        """Append the next frame. The queue keeps `item`, but neither `masks` nor `image`.

        Args:
            item: Any value that identifies the frame.
            masks: A mask (H, W) for each of the task's objects, empty where the object is not visible.
            time: The frame's timestamp in seconds.
            image: The RGB frame (H, W, 3), in which the rules detect Suturing's tissue marks.
            keypoints: Replace the rules' estimates of the jaw ends and the marks.

        Returns:
            The item and context of each frame whose context is now final. Without a look-ahead, that is this frame.

        Raises:
            ValueError: If a mask is missing or invalid, `time` decreases, or a fitted model is given `keypoints`.
        """
        if keypoints and not self._accepts_keypoints:
            raise ValueError("keypoints require method='rules'; a fitted model uses only the masks.")
        validate_masks(masks, self.task.objects)
        clock = copy(self._clock)  # invalid masks must not consume a time step
        step_count = clock.advance_to(time)
        if step_count:
            shapes = masks_to_shapes(masks, self.task.objects)
            height = np.shape(masks[self.task.objects[0]])[0]
            keypoints = (keypoints or Keypoints()).scaled(REFERENCE_HEIGHT / height)
            for _ in range(step_count):
                self._estimator.observe(Observation(shapes, time, image, keypoints))
            self._update_visibility(shapes, clock.step_index, step_count)
        self._clock = clock
        self._pending_step_count += step_count
        self._pending_frames.append(_PendingFrame(item, step_count, self._steps_in_view, self._lost_objects))
        return self._pop_frames(min_pending_steps=self._look_ahead_steps)

    def flush(self) -> list[tuple[Item, Context]]:
        """Finish the video.

        Returns:
            The item and context of every pending frame, with whatever look-ahead is available.
        """
        return self._pop_frames(min_pending_steps=0)

    def _update_visibility(self, shapes: Shapes, step_index: int, step_count: int) -> None:
        if not self._graspers or any(not shapes[name].is_empty for name in self._graspers):
            self._last_grasper_step = step_index
        is_in_view = step_index - self._last_grasper_step <= _GRASPER_TIMEOUT * TIME_STEPS_PER_SECOND
        self._steps_in_view = self._steps_in_view + step_count if is_in_view else 0

        for name, shape in shapes.items():
            # A video may start during an occlusion, so an object's absence counts from the first frame.
            if not shape.is_empty or name not in self._last_visible_steps:
                self._last_visible_steps[name] = step_index
        oldest_step = step_index - _OCCLUSION_TIMEOUT * TIME_STEPS_PER_SECOND
        self._lost_objects = frozenset(name for name, step in self._last_visible_steps.items() if step < oldest_step)

    def _pop_frames(self, min_pending_steps: int) -> list[tuple[Item, Context]]:
        frames, finished = self._pending_frames, []
        while frames and self._pending_step_count - frames[0].step_count >= min_pending_steps:
            frame = frames.popleft()
            for _ in range(frame.step_count):
                self._context = self._estimate_step(frame)
            finished.append((frame.item, self._context))
        return finished

    def _estimate_step(self, frame: _PendingFrame[Item]) -> Context:
        self._pending_step_count -= 1
        look_ahead_steps = min(self._look_ahead_steps, self._pending_step_count)
        context = self._estimator.estimate_next(look_ahead_steps)
        if not frame.steps_in_view:
            return Context.unknown(self.task, "no grasper is in view")
        if frame.lost_objects:
            context = _invalidate_states(context, frame.lost_objects)
        warm_up_steps = max(self._estimator.warm_up_steps - look_ahead_steps, _MIN_WARM_UP_STEPS)
        return replace(context, warming_up=frame.steps_in_view <= warm_up_steps)


class ContextInferencer:
    """Infers the context of one video from its masks, at six time steps per second.

    Args:
        task: `suturing`, `needle_passing`, `knot_tying`, or the task of a custom model.
        method: `"fitted"` for the zoo's model, `"rules"` for the paper's rules, or a custom model or its file.
        fps: The frame rate, which gives the timestamps when `step` is called without `time`.

    Raises:
        FileNotFoundError: If `method` is neither a known name nor a file.
        ValueError: If `fps` is not positive, or the model was fitted for another task.
    """

    def __init__(self, task: str | Task, method: str | Path | ContextModel = "fitted", fps: float = 30.0) -> None:
        if not 0 < fps < math.inf:
            raise ValueError(f"fps must be positive; got {fps}.")
        self.fps = fps
        self.model = _load_model(task, method)
        self.task = self.model.task if self.model else get_task(task)
        self.reset()

    def reset(self) -> None:
        """Clear the state of `step`, to start another video."""
        self._causal_queue: ContextQueue[None] = self.queue(look_ahead=0)
        self._frame_count = 0

    def queue(self, look_ahead: float = LOOK_AHEAD) -> ContextQueue[Any]:
        """Create a queue for inference with a look-ahead on a recording.

        Args:
            look_ahead: The longest delay of a frame in seconds, from 0 to 3.

        Returns:
            An empty queue, whose state is independent of `step`.
        """
        return ContextQueue(self.task, self.model, look_ahead)

    def step(
        self,
        masks: Mapping[str, ArrayLike],
        time: float | None = None,
        image: NDArray[np.uint8] | None = None,
        keypoints: Keypoints | None = None,
    ) -> Context:
        """Infer the context of the next frame, without a look-ahead.

        Args:
            masks: A mask (H, W) for each of the task's objects, empty where the object is not visible.
            time: The frame's timestamp in seconds. By default it is computed from `fps`.
            image: The RGB frame (H, W, 3), in which the rules detect Suturing's tissue marks.
            keypoints: Replace the rules' estimates of the jaw ends and the marks.

        Returns:
            The frame's context.
        """
        if time is None:
            time = self._frame_count / self.fps
        ((_, context),) = self._causal_queue.push(None, masks, time, image, keypoints)
        self._frame_count += 1
        return context


def validate_look_ahead(look_ahead: float) -> None:
    """Check that a look-ahead is in the supported range.

    Args:
        look_ahead: In seconds.

    Raises:
        ValueError: If it is not from 0 to 3.
    """
    if not 0 <= look_ahead <= _MAX_LOOK_AHEAD:
        raise ValueError(f"look_ahead must be from 0 to {_MAX_LOOK_AHEAD:g} seconds; got {look_ahead}.")


def _invalidate_states(context: Context, lost_objects: frozenset[str]) -> Context:
    unknown_readings = {}
    for state, reading in context.readings.items():
        if names := [name for name in list_required_objects(context.task, state, reading.code) if name in lost_objects]:
            reason = f"{describe_object(names[0])} has not been in view for {_OCCLUSION_TIMEOUT} s"
            unknown_readings[state] = Reading(UNKNOWN, reason)
    if not unknown_readings:
        return context
    return replace(context, readings={**context.readings, **unknown_readings}, gesture_reading=None)


def _load_model(task: str | Task, method: str | Path | ContextModel) -> ContextModel | None:
    if method == "rules":
        return None
    if method == "fitted":
        return ContextModel.pretrained(get_task(task))
    if isinstance(method, ContextModel):
        model = method
    elif Path(method).is_file():
        model = ContextModel.load(method)
    else:
        raise FileNotFoundError(f"'{method}' is not 'fitted', 'rules' or a context model's file.")
    # The name of a custom task is known only to its model, so `get_task` cannot resolve it.
    if task != model.task.name and get_task(task).name != model.task.name:
        raise ValueError(f"The context model is for the task {model.task.name!r}; name that task.")
    return model
