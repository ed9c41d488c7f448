"""JIGSAWS trial identifiers. Each trial has two names, and both are in common use."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

TASK_NAMES = ("suturing", "needle_passing", "knot_tying")


def parse_user_number(user: str) -> int:
    """Parse the number of a JIGSAWS user (subject).

    Args:
        user: Either form of the identifier, such as `S03` or `C`.

    Returns:
        The number: 3 for both of those.

    Raises:
        ValueError: If `user` has neither form.
    """
    if not re.fullmatch(r"S\d\d|[A-Z]", user, re.IGNORECASE):
        raise ValueError(f"{user!r} is not a JIGSAWS user; expected an identifier like S03 or C.")
    is_letter = len(user) == 1
    return ord(user.upper()) - ord("A") + 1 if is_letter else int(user[1:])


@dataclass(frozen=True, order=True)
class Trial:
    """One recording: a task from `TASK_NAMES`, the user's number and the repetition's number."""

    task: str
    user: int
    repetition: int

    @classmethod
    def parse(cls, name: str) -> Self:
        """Parse a trial's name, in any letter case.

        Args:
            name: A name such as `Knot_Tying_S03_T02` or `Knot_Tying_C002`, optionally followed by `_capture1`.

        Returns:
            The trial.

        Raises:
            ValueError: If `name` has neither form.
        """
        pattern = rf"({'|'.join(TASK_NAMES)})_(?:(S\d\d)_T|([A-Z])0)(\d\d)(?:_capture1)?"
        if not (match := re.fullmatch(pattern, name.strip(), re.IGNORECASE)):
            raise ValueError(
                f"{name!r} is not a JIGSAWS trial; expected a name like Knot_Tying_S03_T02 or Knot_Tying_C002."
            )
        task, numbered_user, lettered_user, repetition = match.groups()
        return cls(task.lower(), parse_user_number(numbered_user or lettered_user), int(repetition))

    @property
    def name(self) -> str:
        """The name that the mask and context labels use, such as `Knot_Tying_S03_T02`."""
        return f"{self.task.title()}_S{self.user:02d}_T{self.repetition:02d}"

    @property
    def official_name(self) -> str:
        """The name in the JIGSAWS release, such as `Knot_Tying_C002`."""
        return f"{self.task.title()}_{chr(ord('A') + self.user - 1)}{self.repetition:03d}"

    def find_path(self, directory: Path, suffix: str = "") -> Path:
        """Find the trial's file or subdirectory under either of its names.

        Args:
            directory: The parent directory.
            suffix: Text that follows the name, such as `.txt`.

        Returns:
            The path with `official_name` if that exists, otherwise the path with `name`.
        """
        official_path = directory / f"{self.official_name}{suffix}"
        return official_path if official_path.exists() else directory / f"{self.name}{suffix}"
