"""Task definitions (objects and states), task files, and the context of one frame."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, override

import yaml

UNKNOWN = -1
"""The code of a state that could not be inferred or has no label."""
NOTHING = 0
"""The code of a hold or contact state when there is no hold or contact."""
HANDS = {"left": "leftgrasper", "right": "rightgrasper"}
"""The object name of each hand's grasper."""
_HAND_CODES = {0: "nothing", 1: "block", 2: "needle", 3: "thread", 4: "fabric", 5: "ring", 6: "other"}
_HAND_STATES = {f"{hand}_{kind}": _HAND_CODES for hand in HANDS for kind in ("hold", "contact")}
_NEEDLE_CODES = {0: "out", 1: "touching", 2: "in"}
_KNOT_CODES = {0: "none", 1: "wrapped", 2: "loose", 3: "tight"}
_TASK_FILE_KEYS = ("name", "objects", "states")


@dataclass(frozen=True)
class Task:
    """The objects of a scene and the states to infer from their masks.

    Args:
        name: The task's name.
        objects: The names of the required masks. An object whose name ends in `grasper` also has its jaws measured.
        states: For each state, in the column order of a label file, the name of each code.
    """

    name: str
    objects: tuple[str, ...]
    states: Mapping[str, Mapping[int, str]]

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Task:
        """Create a task from parsed JSON or YAML.

        Args:
            fields: A mapping with the keys `name`, `objects` and `states`.

        Returns:
            The task, with its codes converted to integers.
        """
        states = {
            state: {int(code): str(name) for code, name in names.items()} for state, names in fields["states"].items()
        }
        return cls(fields["name"], tuple(fields["objects"]), states)

    @property
    def hold_states(self) -> list[str]:
        """The states named `hold` or `*_hold`. Their code 0 means that nothing is held."""
        return [state for state in self.states if state == "hold" or state.endswith("_hold")]

    def code_name(self, state: str, code: int) -> str:
        """Look up the name of a code.

        Args:
            state: The name of one of the task's states.
            code: One of that state's codes, or -1.

        Returns:
            The code's name, or `"unknown"` for -1.
        """
        return "unknown" if code == UNKNOWN else self.states[state][code]


TASKS = {
    task.name: task
    for task in (
        Task("suturing", (*HANDS.values(), "needle", "thread"), {**_HAND_STATES, "needle": _NEEDLE_CODES}),
        Task(
            "needle_passing", (*HANDS.values(), "needle", "thread", "ring"), {**_HAND_STATES, "needle": _NEEDLE_CODES}
        ),
        Task("knot_tying", (*HANDS.values(), "thread"), {**_HAND_STATES, "knot": _KNOT_CODES}),
    )
}
"""The three JIGSAWS tasks, by name."""


class Reading(NamedTuple):
    """The inferred value of one state.

    Attributes:
        code: The value's code, or -1 if it is unknown.
        reason: The evidence for the value, as text.
        confidence: The calibrated probability that the value is correct. The rules give none.
    """

    code: int
    reason: str
    confidence: float | None = None


@dataclass(frozen=True)
class Context:
    """The states of one frame. Each state is also an attribute: `context.left_hold` is 2 for the needle.

    Attributes:
        task: The task that defines the states.
        readings: The value of each state.
        measurements: The geometric features of the frame, by name.
        warming_up: Whether the initial states are still being estimated. A change from them is not an event.
        gesture_reading: The gesture, with code 3 for `G3`. `None` if the method predicts no gestures, the
            context is unknown, or a state's object has long been out of view.
    """

    task: Task
    readings: Mapping[str, Reading]
    measurements: Mapping[str, float] = field(default_factory=dict, compare=False)
    warming_up: bool = field(default=False, compare=False)
    gesture_reading: Reading | None = None

    @classmethod
    def unknown(cls, task: Task, reason: str) -> Context:
        """Create a context in which every state is unknown.

        Args:
            task: The task that defines the states.
            reason: The reason to report for every state.

        Returns:
            A context whose codes are all -1.
        """
        return cls(task, dict.fromkeys(task.states, Reading(UNKNOWN, reason)))

    def __getattr__(self, state: str) -> int:
        if state not in self.__dict__.get("readings", ()):
            raise AttributeError(f"The context has no state {state!r}.")
        return self.readings[state].code

    @property
    def codes(self) -> tuple[int, ...]:
        """The code of each state in the task's order (S1 to S5), with -1 for unknown."""
        return tuple(self.readings[state].code for state in self.task.states)

    @property
    def names(self) -> dict[str, str]:
        """The name of each state's value."""
        return {state: self.task.code_name(state, self.readings[state].code) for state in self.task.states}

    def why(self, state: str) -> str:
        """Get the explanation of a state's value.

        Args:
            state: The name of one of the task's states.

        Returns:
            The evidence for the value, or the cause if the value is unknown.
        """
        return self.readings[state].reason

    def __repr__(self) -> str:
        return f"Context({', '.join(f'{state}={name}' for state, name in self.names.items())})"


def get_task(task: str | Task) -> Task:
    """Resolve a task name. `Knot_Tying`, `knot tying` and `knot-tying` all name `knot_tying`.

    Args:
        task: The name of a built-in task, or a `Task`, which is returned unchanged.

    Returns:
        The task.

    Raises:
        ValueError: If no built-in task has that name.
    """
    if isinstance(task, Task):
        return task
    name = _normalize_name(task)
    if name not in TASKS:
        raise ValueError(f"Unknown task {task!r}; choose from {', '.join(TASKS)}.")
    return TASKS[name]


def select_graspers(objects: Iterable[str]) -> list[str]:
    """Select the graspers from a collection of object names.

    Args:
        objects: Object names.

    Returns:
        The names that end in `grasper`, in their original order.
    """
    return [name for name in objects if name.endswith("grasper")]


def list_required_objects(task: Task, state: str, code: int) -> list[str]:
    """List the objects without which a state's value cannot be inferred.

    They are the state's subject (a hand's grasper, the needle, or the thread of a knot) and the object that the value
    names. A custom task's states have a subject only if they are named like the built-in ones.

    Args:
        task: The task that defines the state.
        state: The state's name.
        code: One of the state's codes, or -1.

    Returns:
        Names from `task.objects`, in that order.
    """
    hand, _, kind = state.partition("_")
    value = task.code_name(state, code)
    required = {_normalize_name(value)}
    if hand in HANDS and kind in ("hold", "contact"):
        required.add(HANDS[hand])
    elif state == "needle" and "in" in task.states[state].values():
        required |= {"needle", "ring"} if value in ("touching", "in") else {"needle"}
    elif state == "knot":
        required.add("thread")
    return [name for name in task.objects if _normalize_name(name) in required]


def read_task_file(path: Path) -> Task:
    """Read a custom task from a YAML or JSON file.

    Args:
        path: A file with the keys `name`, `objects` and `states`, as in `Task`.

    Returns:
        The task.

    Raises:
        ValueError: If the file cannot be parsed, or a key is missing, repeated or malformed.
    """
    content = path.read_bytes()
    try:
        fields = json.loads(content) if path.suffix.lower() == ".json" else yaml.load(content, _StringLoader)
        return _parse_task(fields)
    except (TypeError, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is not a valid task file: {cause}") from error


class _StringLoader(yaml.SafeLoader):
    """Loads every scalar as a string. YAML would otherwise convert `no` and `on` to booleans, and `010` to 8."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012  (merge keys only)

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _reject_duplicates(key.value for key, _ in node.value)
        return super().construct_mapping(node, deep)


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def _parse_task(fields: object) -> Task:
    if not isinstance(fields, dict):
        raise ValueError("expected the keys `name`, `objects` and `states`, as in `name: peg_transfer`.")
    fields = {str(key).strip().lower(): value for key, value in fields.items()}
    if missing_keys := [key for key in _TASK_FILE_KEYS if not fields.get(key)]:
        raise ValueError(f"`{missing_keys[0]}` is missing or empty.")
    if not isinstance(fields["states"], dict):
        raise ValueError("`states` has no codes; give each state a line such as `left_hold: {0: nothing, 1: block}`.")
    objects = _parse_names(fields["objects"])
    _reject_duplicates(objects)
    states = {_parse_name(state): _parse_codes(state, names) for state, names in fields["states"].items()}
    return Task(_parse_name(fields["name"]), tuple(objects), states)


def _parse_codes(state: str, names: object) -> dict[int, str]:
    # `names` is a mapping from codes to names, or a list of names whose codes count from 0.
    if not names:
        raise ValueError(f"{state} has no codes; expected a mapping such as {{0: nothing, 1: block}}.")
    if not isinstance(names, dict):
        return dict(enumerate(_parse_names(names)))
    try:
        codes = [int(code) for code in names]
    except ValueError:
        raise ValueError(f"{state} has the codes {list(names)}; expected integers, as in {{0: nothing}}.") from None
    _reject_duplicates(codes)
    return {code: _parse_name(name) for code, name in zip(codes, names.values(), strict=True)}


def _parse_names(names: object) -> list[str]:
    if isinstance(names, str):
        names = names.split(",")
    if not isinstance(names, list):
        raise ValueError(f"{names!r} is not a list of names such as [leftgrasper, block].")
    return [_parse_name(name) for name in names]


def _parse_name(name: object) -> str:
    if not isinstance(name, str | int) or not str(name).strip():
        raise ValueError(f"{name!r} is not a name; expected a non-empty string.")
    return str(name).strip()


def _reject_duplicates(items: Iterable[Hashable]) -> None:
    for item, count in Counter(items).items():
        if count > 1:
            raise ValueError(f"{item} is given {count} times; keep one.")
