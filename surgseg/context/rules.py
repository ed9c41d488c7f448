"""The paper's rule-based method: a rule table per task, and the estimator that applies it.

The thresholds were tuned on training trials. Lengths are in pixels at the reference height of 480.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, override

from surgseg.context.clock import TIME_STEPS_PER_SECOND
from surgseg.context.estimator import CausalEstimator, Observation
from surgseg.context.explanations import OPEN_JAW_THRESHOLD, describe_feature, describe_object
from surgseg.context.features.frame import Features, measure_frame
from surgseg.context.features.needle import measure_marks
from surgseg.context.keypoints import TissueMarkDetector
from surgseg.context.tasks import HANDS, NOTHING, TASKS, UNKNOWN, Context, Reading, Task

_STEPS_PER_TRANSITION = TIME_STEPS_PER_SECOND // 2
"""The needle or knot state changes at most once in this many time steps, as at the authors' 2 Hz."""
_DEBOUNCE_STEPS = 3
"""A hand's state changes after it has differed for this many consecutive time steps."""
_OBJECT_CODES = {name: code for code, name in TASKS["suturing"].states["left_hold"].items()}


class Condition(NamedTuple):
    """A comparison of a feature with a threshold. A feature that is NaN meets no condition."""

    feature: str
    operator: Literal["<=", ">"]
    threshold: float


class Transition(NamedTuple):
    """A change of the needle or knot state from any of `sources` to `target`, when all `conditions` are met."""

    sources: list[int]
    target: int
    conditions: list[Condition]


class RuleTable(NamedTuple):
    """The rules of one task.

    Attributes:
        touch_thresholds: For each object that a grasper can touch, in order of precedence, the name of the distance
            feature and its threshold.
        transitions: The state machine of the needle or knot. The first applicable transition is taken.
        requires_marks: Whether the transitions use the tissue marks.
    """

    touch_thresholds: Mapping[str, tuple[str, float]]
    transitions: list[Transition]
    requires_marks: bool = False


_OUT, _TOUCHING, _IN = range(3)
_NO_KNOT, _WRAPPED, _LOOSE, _TIGHT = range(4)
_MARK_DISTANCE, _MARK_SIDE = "needle-marks.distance", "needle-marks.side"
_RING_DISTANCE, _RING_OVERLAP = "needle-ring.distance", "needle-ring.overlap"
_TIP_DX, _TIP_DY = "leftgrasper-rightgrasper.tip_dx", "leftgrasper-rightgrasper.tip_dy"
_LEFT_OPEN = Condition("leftgrasper.opening", ">", OPEN_JAW_THRESHOLD)
_RIGHT_OPEN = Condition("rightgrasper.opening", ">", OPEN_JAW_THRESHOLD)

RULE_TABLES = {
    "suturing": RuleTable(
        touch_thresholds={"needle": ("distance", 6), "thread": ("tip_distance", 0)},
        transitions=[
            Transition([_OUT], _TOUCHING, [Condition(_MARK_SIDE, ">", 19), Condition(_MARK_DISTANCE, "<=", 4)]),
            Transition([_TOUCHING], _IN, [Condition(_MARK_SIDE, "<=", 45)]),
            Transition([_TOUCHING], _OUT, [Condition(_MARK_DISTANCE, ">", 18)]),
            Transition([_IN], _OUT, [Condition(_MARK_DISTANCE, ">", 48)]),
        ],
        requires_marks=True,
    ),
    "needle_passing": RuleTable(
        touch_thresholds={"needle": ("distance", 14), "thread": ("tip_distance", 0)},
        transitions=[
            Transition([_OUT, _TOUCHING], _IN, [Condition(_RING_OVERLAP, ">", 20)]),
            Transition([_OUT], _TOUCHING, [Condition(_RING_DISTANCE, "<=", 4)]),
            Transition([_TOUCHING], _IN, [Condition(_RING_DISTANCE, "<=", 10)]),
            Transition([_TOUCHING, _IN], _OUT, [Condition(_RING_DISTANCE, ">", 10)]),
            Transition([_IN], _OUT, [_LEFT_OPEN]),
            Transition([_IN], _OUT, [_RIGHT_OPEN]),
        ],
    ),
    "knot_tying": RuleTable(
        touch_thresholds={"thread": ("distance", 2)},
        transitions=[
            Transition(
                [_NO_KNOT],
                _WRAPPED,
                [Condition(_TIP_DX, "<=", -18), Condition(_TIP_DY, ">", -30), Condition(_TIP_DY, "<=", 68)],
            ),
            Transition([_WRAPPED], _LOOSE, [Condition(_TIP_DX, ">", 175)]),
            Transition([_LOOSE], _TIGHT, [Condition(_TIP_DX, ">", 120)]),
            Transition([_TIGHT], _NO_KNOT, [_LEFT_OPEN]),
            Transition([_TIGHT], _NO_KNOT, [_RIGHT_OPEN]),
            Transition([_TIGHT], _NO_KNOT, [Condition("left_hold", "<=", 0)]),
        ],
    ),
}


class RuleEstimator(CausalEstimator):
    """Applies a task's rule table to one video.

    Args:
        task: One of the built-in tasks.

    Raises:
        ValueError: If the task has no rule table.
    """

    warm_up_steps = _DEBOUNCE_STEPS

    def __init__(self, task: Task) -> None:
        if task.name not in RULE_TABLES:
            raise ValueError(f"There are no rules for the task {task.name!r}; fit a model with fit_context.")
        super().__init__()
        self._task = task
        self._table = RULE_TABLES[task.name]
        self._machine_state = list(task.states)[-1]
        self._readings = {self._machine_state: Reading(0, "it starts so, and no rule has changed it")}
        self._mark_detector = TissueMarkDetector()
        self._mismatch_counts: dict[str, int] = {}
        self._cooldown_steps = 0

    @override
    def step(self, observation: Observation) -> Context:
        features = measure_frame(observation.shapes, observation.keypoints.jaws)
        for hand, grasper in HANDS.items():
            hold, contact = self._classify_hand(grasper, features)
            self._debounce(f"{hand}_hold", hold)
            self._debounce(f"{hand}_contact", contact)

        if self._table.requires_marks:
            self._update_marks(observation)
            if self._mark_detector.marks is None:
                unknown = Reading(UNKNOWN, "no tissue marks: pass the image or keypoints")
                return Context(self._task, self._readings | {self._machine_state: unknown}, features)
            features |= measure_marks(observation.shapes["needle"], self._mark_detector.marks)
        codes = {state: reading.code for state, reading in self._readings.items()}
        self._advance_state_machine(features | codes)
        return Context(self._task, dict(self._readings), features)

    def _update_marks(self, observation: Observation) -> None:
        if observation.keypoints.marks is not None:
            self._mark_detector.marks = observation.keypoints.marks
        elif observation.image is not None:
            self._mark_detector.update(observation.image, observation.time)

    def _classify_hand(self, grasper: str, features: Features) -> tuple[Reading, Reading]:
        # Returns the hold and the contact. A touch is a hold if the jaws are closed, and a contact if they are open.
        jaws_open = Condition(f"{grasper}.opening", ">", OPEN_JAW_THRESHOLD)
        for name, (distance, threshold) in self._table.touch_thresholds.items():
            touching = Condition(f"{grasper}-{name}.{distance}", "<=", threshold)
            if _is_met(touching, features):
                reason = _describe_conditions([touching, jaws_open], features)
                touched, nothing = Reading(_OBJECT_CODES[name], reason), Reading(NOTHING, reason)
                return (nothing, touched) if _is_met(jaws_open, features) else (touched, nothing)
        nothing = Reading(NOTHING, f"{describe_object(grasper)} is near no {' or '.join(self._table.touch_thresholds)}")
        return nothing, nothing

    def _debounce(self, state: str, reading: Reading) -> None:
        if state in self._readings and self._readings[state].code != reading.code:
            self._mismatch_counts[state] += 1
            if self._mismatch_counts[state] < _DEBOUNCE_STEPS:
                return
        self._readings[state] = reading
        self._mismatch_counts[state] = 0

    def _advance_state_machine(self, features: Features) -> None:
        self._cooldown_steps -= 1
        if self._cooldown_steps > 0:
            return
        code = self._readings[self._machine_state].code
        for sources, target, conditions in self._table.transitions:
            if code in sources and all(_is_met(condition, features) for condition in conditions):
                reason = f"when it began, {_describe_conditions(conditions, features)}"
                self._readings[self._machine_state] = Reading(target, reason)
                self._cooldown_steps = _STEPS_PER_TRANSITION
                return


def _is_met(condition: Condition, features: Features) -> bool:
    value = features[condition.feature]
    return value <= condition.threshold if condition.operator == "<=" else value > condition.threshold


def _describe_conditions(conditions: list[Condition], features: Features) -> str:
    names = dict.fromkeys(condition.feature for condition in conditions)
    return "; ".join(describe_feature(name, features[name]) for name in names)
