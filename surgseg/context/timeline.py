"""Aggregation of a trial's contexts into state spans, events and summary measures."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple, NotRequired, TypedDict

from surgseg.context.geometry import REFERENCE_HEIGHT
from surgseg.context.labels import GestureSpan, get_gesture_name
from surgseg.context.tasks import HANDS, NOTHING, UNKNOWN, Context, Task, select_graspers

_OTHER_HAND = {"left": "right", "right": "left"}


class Event(NamedTuple):
    """A change of state. The field names are the columns of `events.csv`.

    Attributes:
        frame: The first frame that has the new value.
        time: That frame's timestamp in seconds.
        kind: `grasp`, `release`, `hand-over`, `needle in`, `needle out`, or another state's name and its new value.
        hand: `left` or `right` for a hand's event. For a hand-over, the receiving hand.
        thing: The object of a hand's event.
    """

    frame: int
    time: float
    kind: str
    hand: str = ""
    thing: str = ""

    @property
    def direction(self) -> str:
        """`left to right` or `right to left` for a hand-over, and otherwise empty."""
        return f"{_OTHER_HAND[self.hand]} to {self.hand}" if self.kind == "hand-over" and self.hand else ""


class Measures(TypedDict):
    """The summary measures of a trial. The keys are stored in `summary.json`.

    Attributes:
        seconds: The time from the first frame to the last.
        seconds_in_state: For each state, the time spent in each value.
        events: The count of each kind of event, or `None` if no state was known for long enough to detect one.
        path_length: Each grasper's path in frame heights, or `None` if it was never visible at consecutive time steps.
        warm_up_changes: The number of state changes during a warm-up, if there were any. They are not in `events`, as
            they may be either events or corrections of the initial states.
    """

    seconds: float
    seconds_in_state: dict[str, dict[str, float]]
    events: dict[str, int] | None
    path_length: dict[str, float | None]
    warm_up_changes: NotRequired[int]


class Timeline:
    """Accumulates a trial's contexts. It stores only the changes, so its memory use stays small.

    A change from or to unknown is not an event, nor is a change from a context that is `warming_up`.

    Args:
        task: The task of the contexts.

    Attributes:
        changes: For each state, the time and new code of each change.
        events: The events, in order.
        gestures: The frame span of each gesture, in order. Frames with an unknown gesture are in no span.
        gesture_times: The start time, end time and name of each gesture.
        start: The timestamp of the first frame.
        end: The timestamp of the latest frame.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.changes: dict[str, list[tuple[float, int]]] = {state: [] for state in task.states}
        self.events: list[Event] = []
        self.gestures: list[GestureSpan] = []
        self.gesture_times: list[tuple[float, float, str]] = []
        self.start = self.end = 0.0
        self._previous_context: Context | None = None
        self._has_detectable_events = False
        self._warm_up_change_count = 0
        # For each state, the last time at which a change would not have been an event.
        self._last_suppression_times = dict.fromkeys(task.states, -math.inf)
        self._path_lengths: dict[str, float] = {}

    def add(self, frame: int, time: float, context: Context) -> None:
        """Append the next frame.

        Args:
            frame: The frame number.
            time: The frame's timestamp in seconds.
            context: The frame's context.
        """
        previous, self._previous_context = self._previous_context, context
        self.end = time
        if previous is None:
            self.start = time
        for state, changes in self.changes.items():
            code = context.readings[state].code
            if not changes or changes[-1][1] != code:
                changes.append((time, code))
        self._update_gestures(frame, time, previous, context)
        if previous is not None:
            self._detect_events(frame, time, previous, context)
            if context is not previous:
                self._update_path_lengths(previous.measurements, context.measurements)

    def spans(self) -> dict[str, list[tuple[float, float, str]]]:
        """List the intervals in which each state is constant.

        Returns:
            For each state, the start time, end time and value name of each interval.
        """
        spans = {}
        for state, changes in self.changes.items():
            times = [time for time, _ in changes] + [self.end]
            names = [self.task.code_name(state, code) for _, code in changes]
            spans[state] = [(start, end, name) for (start, end), name in zip(pairwise(times), names, strict=True)]
        return spans

    def measures(self) -> Measures:
        """Compute the trial's summary measures.

        Returns:
            The duration, the seconds in each state, the count of each kind of event, and each grasper's path length in
            frame heights. The events, or a path, are `None` if they could not be measured.
        """
        durations: dict[str, dict[str, float]] = {state: {} for state in self.changes}
        for state, spans in self.spans().items():
            for start, end, name in spans:
                durations[state][name] = round(durations[state].get(name, 0) + end - start, 3)
        path_lengths: dict[str, float | None] = dict.fromkeys(select_graspers(self.task.objects))
        for name, length in self._path_lengths.items():
            path_lengths[name] = round(length / REFERENCE_HEIGHT, 2)
        measures = Measures(
            seconds=round(self.end - self.start, 3),
            seconds_in_state=durations,
            events=dict(Counter(event.kind for event in self.events)) if self._has_detectable_events else None,
            path_length=path_lengths,
        )
        if self._warm_up_change_count:
            measures["warm_up_changes"] = self._warm_up_change_count
        return measures

    def _update_gestures(self, frame: int, time: float, previous: Context | None, context: Context) -> None:
        # A gesture lasts until the frame that has another, so it includes the frames that a run skips.
        old_name, new_name = get_gesture_name(previous), get_gesture_name(context)
        if old_name:
            self.gestures[-1] = self.gestures[-1]._replace(last=frame if new_name == old_name else frame - 1)
            self.gesture_times[-1] = (self.gesture_times[-1][0], time, old_name)
        if new_name and new_name != old_name:
            self.gestures.append(GestureSpan(frame, frame, new_name))
            self.gesture_times.append((time, time, new_name))

    def _detect_events(self, frame: int, time: float, previous: Context, context: Context) -> None:
        for state in self.task.states:
            old_code, new_code = previous.readings[state].code, context.readings[state].code
            is_known = UNKNOWN not in (old_code, new_code)
            if is_known and not previous.warming_up:
                self._has_detectable_events = True
            else:
                self._last_suppression_times[state] = time
            hand, _, kind = state.partition("_")
            if not is_known or old_code == new_code or (hand in HANDS and kind == "contact"):
                continue
            if previous.warming_up:
                self._warm_up_change_count += 1
            elif hand in HANDS and kind == "hold":
                self._add_hold_events(frame, time, hand, old_code, context)
            elif event_kind := self._get_event_kind(state, old_code, new_code):
                self.events.append(Event(frame, time, event_kind))

    def _add_hold_events(self, frame: int, time: float, hand: str, old_code: int, context: Context) -> None:
        state = f"{hand}_hold"
        if old_code != NOTHING:
            released_object = self.task.code_name(state, old_code)
            self.events.append(Event(frame, time, "release", hand, released_object))
            receiver = _OTHER_HAND[hand]
            is_held_by_receiver = context.names.get(f"{receiver}_hold") == released_object
            if is_held_by_receiver and self._is_later_grasp(f"{receiver}_hold", released_state=state):
                self.events.append(Event(frame, time, "hand-over", receiver, released_object))
        if context.readings[state].code != NOTHING:
            self.events.append(Event(frame, time, "grasp", hand, context.names[state]))

    def _is_later_grasp(self, state: str, released_state: str) -> bool:
        # Whether the current hold of `state` began as an event, after the hold of `released_state` that just ended.
        grasp_time, _ = self.changes[state][-1]
        released_grasp_time, _ = self.changes[released_state][-2]
        return grasp_time > self._last_suppression_times[state] and grasp_time > released_grasp_time

    def _get_event_kind(self, state: str, old_code: int, new_code: int) -> str | None:
        # Of the needle's changes, only those into and out of the fabric or ring are events.
        names = self.task.states[state]
        if state != "needle" or "in" not in names.values():
            return f"{state} {names[new_code]}"
        if names[new_code] == "in":
            return "needle in"
        return "needle out" if names[old_code] == "in" else None

    def _update_path_lengths(self, previous: Mapping[str, float], current: Mapping[str, float]) -> None:
        for name in select_graspers(self.task.objects):
            dx = current.get(f"{name}.x", math.nan) - previous.get(f"{name}.x", math.nan)
            dy = current.get(f"{name}.y", math.nan) - previous.get(f"{name}.y", math.nan)
            if not math.isnan(dx):
                self._path_lengths[name] = self._path_lengths.get(name, 0) + math.hypot(dx, dy)
