"""A tracker's bounded memory bank."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from surgseg.inference.backends import Array

MAX_RECENT_PROMPTS = 3
"""Each object's first prompt stays pinned, and so do this many of its most recent prompts."""


@dataclass(eq=False)
class MemoryEntry:
    """One frame in the memory bank.

    Attributes:
        keys: The frame's keys (1, tokens, C).
        values: The values (1, tokens, 1, C) of each object that is stored for this frame.
    """

    keys: Array
    values: dict[str, Array]

    @classmethod
    def from_stacked_values(cls, keys: Array, names: Iterable[str], values: Array) -> Self:
        """Create an entry by splitting `values` along the object axis.

        Args:
            keys: The frame's keys (1, tokens, C).
            names: The objects' names, in the order of `values`.
            values: The values (1, tokens, objects, C).

        Returns:
            The entry.
        """
        return cls(keys, {name: values[:, :, index : index + 1] for index, name in enumerate(names)})

    def select_objects(self, names: Iterable[str]) -> MemoryEntry:
        """Restrict the entry to some of its objects.

        Args:
            names: The objects to keep.

        Returns:
            A new entry that shares this one's arrays.
        """
        return MemoryEntry(self.keys, {name: self.values[name] for name in names})


class ObjectGroup(NamedTuple):
    """Objects that are stored in the same entries, and therefore share one affinity matrix.

    Attributes:
        names: The objects' names.
        keys: The entries' keys (1, tokens, C).
        values: The entries' values (1, tokens, objects, C).
    """

    names: list[str]
    keys: Array
    values: Array


class MemoryBank:
    """The pinned prompts of each object, and a queue of the most recent other frames.

    Args:
        capacity: The maximum length of `recent`, or `None` for no limit.
    """

    def __init__(self, capacity: int | None) -> None:
        self.pinned: list[MemoryEntry] = []
        self.recent: deque[MemoryEntry] = deque(maxlen=capacity)

    @property
    def objects(self) -> list[str]:
        """The objects that have a pinned entry."""
        return list(dict.fromkeys(name for entry in self.pinned for name in entry.values))

    def pin_prompt(self, prompt: MemoryEntry) -> None:
        """Pin a prompt, and remove its objects from `recent`: the predictions that it corrects may be wrong.

        Args:
            prompt: The entry of the prompted objects.
        """
        self.pinned.append(prompt)
        for name in list(prompt.values):
            _, *later_prompts = (entry for entry in self.pinned if name in entry.values)
            self._remove_values(name, [*self.recent, *later_prompts[:-MAX_RECENT_PROMPTS]])

    def remove_object(self, name: str) -> None:
        """Remove an object from all entries.

        Args:
            name: The object's name.
        """
        self._remove_values(name, [*self.pinned, *self.recent])

    def group_objects(
        self, objects: Iterable[str], concatenate: Callable[[Sequence[Array], int], Array]
    ) -> list[ObjectGroup]:
        """Assemble the memory to read for some objects. Pinned entries come first, and the latest frame last.

        Args:
            objects: The objects' names.
            concatenate: The engine's `concatenate`.

        Returns:
            One group for each distinct set of entries.
        """
        names_by_entries: dict[tuple[MemoryEntry, ...], list[str]] = {}
        for name in objects:
            entries = tuple(entry for entry in (*self.pinned, *self.recent) if name in entry.values)
            names_by_entries.setdefault(entries, []).append(name)
        groups = []
        for entries, names in names_by_entries.items():
            keys = concatenate([entry.keys for entry in entries], 1)
            values = concatenate([concatenate([entry.values[name] for name in names], 2) for entry in entries], 1)
            groups.append(ObjectGroup(names, keys, values))
        return groups

    def _remove_values(self, name: str, entries: list[MemoryEntry]) -> None:
        for entry in entries:
            entry.values.pop(name, None)
        self.pinned = [entry for entry in self.pinned if entry.values]
