"""Explanations of a state's value: facts about a frame, the evidence that each gives for a value, and their text.

Lengths are in pixels at the reference height of 480.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surgseg.context.tasks import HANDS, NOTHING, UNKNOWN, Task, select_graspers

OPEN_JAW_THRESHOLD = 18
"""Jaws whose ends are farther apart than this are open."""
NO_EVIDENCE_REASON = "nothing in this frame alone speaks for it; it follows from the movement around this moment"
_STATIC_THRESHOLD = 3
"""A grasper that moves no farther than this in half a second is static."""
_MAX_FACTS_PER_REASON = 3
_MIN_LIKELIHOOD_RATIO = 1.15
"""A fact supports a value if it is this many times as frequent with that value as with the others."""
_PRIOR_STEP_COUNT = 10
"""A fact's frequency is shrunk towards its overall frequency with the weight of this many time steps."""


class Fact(NamedTuple):
    """The proposition `low < feature <= high`.

    Attributes:
        feature: The feature's name.
        low: The exclusive lower bound.
        high: The inclusive upper bound.
        implies_contact: Whether the fact puts an object in contact with a grasper.
    """

    feature: str
    low: float = -inf
    high: float = inf
    implies_contact: bool = False


class FactTable(NamedTuple):
    """A model's facts as arrays (facts,). The field names are keys of the model file.

    Attributes:
        columns: The index of each fact's feature.
        lows: The exclusive lower bounds.
        highs: The inclusive upper bounds.
    """

    columns: NDArray[np.int64]
    lows: NDArray[np.float64]
    highs: NDArray[np.float64]

    @classmethod
    def from_facts(cls, facts: Sequence[Fact], feature_names: Sequence[str]) -> FactTable:
        """Convert facts to arrays.

        Args:
            facts: The facts.
            feature_names: The model's features, in column order.

        Returns:
            The table.
        """
        columns = [feature_names.index(fact.feature) for fact in facts]
        return cls(np.array(columns), np.array([fact.low for fact in facts]), np.array([fact.high for fact in facts]))

    def evaluate(self, values: NDArray[np.floating]) -> NDArray[np.bool_]:
        """Evaluate every fact.

        Args:
            values: Feature values (..., features).

        Returns:
            Whether each fact is true (..., facts). A fact about a missing feature is false.
        """
        return (self.lows < values[..., self.columns]) & (values[..., self.columns] <= self.highs)

    def explain(self, support: NDArray[np.float64], features: Mapping[str, float], feature_names: Sequence[str]) -> str:
        """Describe the facts with the most support.

        Args:
            support: Each fact's support for the value (facts,), which must be 0 for the false ones.
            features: The frame's features.
            feature_names: The model's features, in column order.

        Returns:
            Up to three clauses, or `NO_EVIDENCE_REASON`.
        """
        top_indices = np.argsort(-support)[:_MAX_FACTS_PER_REASON]
        names = [feature_names[column] for column in self.columns[top_indices[support[top_indices] > 0]]]
        return "; ".join(describe_feature(name, features[name]) for name in names) or NO_EVIDENCE_REASON


def list_facts(task: Task) -> list[Fact]:
    """List the candidate facts for a task.

    Args:
        task: The task.

    Returns:
        Every fact that an explanation may state about the task's objects.
    """
    graspers = select_graspers(task.objects)
    other_objects = [name for name in task.objects if name not in graspers]
    facts = [Fact(f"{name}.area", high=0) for name in task.objects]
    for grasper in graspers:
        opening, moved = f"{grasper}.opening", f"{grasper}.moved_in_half_a_second"
        facts += [Fact(opening, high=OPEN_JAW_THRESHOLD), Fact(opening, low=OPEN_JAW_THRESHOLD)]
        facts += [Fact(moved, high=_STATIC_THRESHOLD), Fact(moved, low=25)]
        for name in other_objects:
            distance, carried = f"{grasper}-{name}.tip_distance", f"{grasper}-{name}.carried_in_half_a_second"
            facts += [Fact(distance, high=15, implies_contact=True), Fact(distance, low=30)]
            facts += [Fact(carried, low=0.3, implies_contact=True), Fact(carried, high=-0.3)]
    if set(HANDS.values()) <= set(graspers):
        distance = "-".join(name for name in graspers if name in HANDS.values()) + ".tip_distance"
        facts += [Fact(distance, high=50), Fact(distance, low=50, high=120), Fact(distance, low=200)]
    if "needle" in other_objects:
        facts += [Fact("needle.span", high=45), Fact("needle.span", low=90), Fact("needle.parts", low=1)]
    if "thread" in other_objects:
        facts.append(Fact("thread.holes", low=0))
    if {"needle", "ring"} <= set(other_objects):
        distance = "-".join(name for name in other_objects if name in ("needle", "ring")) + ".distance"
        facts += [Fact(distance, high=4), Fact(distance, low=20)]
    return facts


def fit_support(
    task: Task, state: str, facts: Sequence[Fact], is_true: NDArray[np.bool_], codes: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Estimate how strongly each fact supports each value of a state.

    Args:
        task: The task that defines the state.
        state: The state's name.
        facts: The candidate facts.
        is_true: Whether each fact is true at each time step (steps, facts).
        codes: The state's labels (steps,), with -1 for unlabelled.

    Returns:
        The log likelihood ratios (codes in ascending order, facts), with 0 for weak or irrelevant facts.
    """
    is_true, codes = is_true[codes != UNKNOWN], codes[codes != UNKNOWN]
    prior = is_true.mean(axis=0)

    def estimate_frequency(rows: NDArray[np.bool_]) -> NDArray[np.float64]:
        true_counts = is_true[rows].sum(axis=0) + _PRIOR_STEP_COUNT * prior + 1e-3
        return np.asarray(true_counts / (rows.sum() + _PRIOR_STEP_COUNT))

    support = []
    for code in np.unique(codes).tolist():
        ratios = estimate_frequency(codes == code) / estimate_frequency(codes != code)
        is_relevant = np.array([_is_relevant(fact, task, state, code) for fact in facts])
        support.append(np.where(is_relevant & (prior > 0) & (ratios >= _MIN_LIKELIHOOD_RATIO), np.log(ratios), 0))
    return np.array(support)


def describe_object(name: str) -> str:
    """Convert an object name to a noun phrase.

    Args:
        name: An object name such as `leftgrasper`.

    Returns:
        A phrase such as `the left grasper`.
    """
    if name == "marks":
        return "the nearest tissue mark"
    return "the " + " ".join(name.replace("grasper", " grasper").replace("_", " ").split())


def describe_feature(feature: str, value: float) -> str:
    """Convert a feature's value to a clause.

    Args:
        feature: The name of a feature that a fact or a rule uses.
        value: Its value.

    Returns:
        A clause such as `the needle is 3 px from the right grasper's tip`.
    """
    subjects, _, quantity = feature.rpartition(".")
    first, _, second = subjects.partition("-")
    if second:
        return _describe_pair_feature(first, second, quantity, value)
    return _describe_object_feature(describe_object(first), quantity, value)


def _is_relevant(fact: Fact, task: Task, state: str, code: int) -> bool:
    # For a hand's state, a fact must concern that hand's grasper and the object that it holds or touches.
    hand, _, kind = state.partition("_")
    if hand not in HANDS or HANDS[hand] not in task.objects or kind not in ("hold", "contact"):
        return True
    grasper, subjects = HANDS[hand], set(fact.feature.rpartition(".")[0].split("-"))
    if grasper not in subjects:
        return False
    if code == NOTHING:
        other_graspers = set(select_graspers(task.objects)) - {grasper}
        return not subjects & other_graspers and not (fact.implies_contact and kind == "hold")
    implies_separation = not fact.implies_contact and len(subjects) > 1
    is_hold_with_open_jaws = kind == "hold" and fact.feature.endswith(".opening") and fact.low > 0
    return subjects <= {grasper, task.code_name(state, code)} and not implies_separation and not is_hold_with_open_jaws


def _describe_object_feature(subject: str, quantity: str, value: float) -> str:
    match quantity:
        case "opening":
            return f"{subject}'s jaws are " + (
                f"{_format_length(value)} open" if value > OPEN_JAW_THRESHOLD else "closed"
            )
        case "moved_in_half_a_second":
            speed = _format_length(2 * value)
            return f"{subject} moves at {speed} a second" if value > _STATIC_THRESHOLD else f"{subject} is still"
        case "area" if value == 0:
            return f"{subject} is not in view"
        case "span":
            return f"what shows of {subject} is {_format_length(value)} long"
        case "parts":
            return f"{subject} shows in {value:.0f} parts"
        case "holes" if value > 0:
            return f"{subject} forms a loop"
        case "left_hold" if value == 0:
            return "the left grasper holds nothing"
    raise ValueError(f"No description is defined for {quantity} = {value}.")


def _describe_pair_feature(first: str, second: str, quantity: str, value: float) -> str:
    subject, reference, length = describe_object(first), describe_object(second), _format_length(value)
    if first.endswith("grasper") and not second.endswith("grasper"):
        subject, reference = reference, subject
    match quantity:
        case "distance":
            return f"{subject} touches {reference}" if value < 1 else f"{subject} is {length} from {reference}"
        case "overlap":
            return f"{subject} overlaps {reference} by {value:.0f} square px"
        case "tip_distance" if second.endswith("grasper"):
            return f"the graspers' tips are {length} apart"
        case "tip_distance":
            return f"{subject} is {'at' if value < 1 else f'{length} from'} {reference}'s tip"
        case "tip_dx":
            return f"the graspers' tips {'have crossed by' if value < 0 else 'are side by side at'} {length}"
        case "tip_dy":
            return f"{reference}'s tip is {length} {'above' if value < 0 else 'below'} {subject}'s"
        case "carried_in_half_a_second":
            return f"{subject} moves with {reference}" if value > 0 else f"{subject} stays behind as {reference} moves"
        case "side":
            return f"{subject} is {length} {'left' if value < 0 else 'right'} of the line between the marks"
    raise ValueError(f"No description is defined for {quantity} = {value}.")


def _format_length(length: float) -> str:
    return f"{abs(length):.0f} px"
