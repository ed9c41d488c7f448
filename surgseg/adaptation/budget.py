"""Divides a time budget among the stages of a job, and shows their progress."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from tqdm import tqdm


@dataclass
class Stage:
    """A part of the job.

    Attributes:
        deadline: When it should end, on the monotonic clock.
        progress_bar: Its progress bar.
    """

    deadline: float
    progress_bar: tqdm

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, which is negative after it."""
        return self.deadline - monotonic()

    def create_substage(self, time_fraction: float) -> Stage:
        """Create a stage with an earlier deadline.

        Args:
            time_fraction: Its share of the remaining time.

        Returns:
            The new stage, with the same progress bar.
        """
        return Stage(monotonic() + time_fraction * self.remaining_seconds, self.progress_bar)

    def iterate_until_deadline[Item](self, items: Sequence[Item]) -> Iterator[Item]:
        """Iterate over as many items as the caller can process in time.

        Args:
            items: The items.

        Yields:
            The first item, and each further one that is expected to finish by the deadline at the mean rate so far.
        """
        self.progress_bar.reset(len(items))
        start_time = monotonic()
        for item_count, item in enumerate(items, 1):
            yield item
            self.progress_bar.update()
            if (monotonic() - start_time) / item_count > self.remaining_seconds:
                return


class TimeBudget:
    """The time for a whole job. What a stage does not use is available to the later stages.

    Args:
        seconds: The duration from now.
        show_progress: Show a progress bar for each stage, if the output is a terminal.
    """

    def __init__(self, seconds: float, show_progress: bool) -> None:
        self._deadline = monotonic() + seconds
        self._show_progress = show_progress

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, which is negative after it."""
        return self._deadline - monotonic()

    def reserve_seconds(self, seconds: float) -> None:
        """Move the deadline forward, for work after the last stage.

        Args:
            seconds: The duration of that work.
        """
        self._deadline -= seconds

    @contextmanager
    def start_stage(self, name: str, time_fraction: float, unit: str = "frame") -> Iterator[Stage]:
        """Start a stage.

        Args:
            name: The label of its progress bar.
            time_fraction: Its share of the remaining time.
            unit: What the progress bar counts.

        Yields:
            The stage.
        """
        with tqdm(desc=name, unit=unit, leave=False, disable=None if self._show_progress else True) as progress_bar:
            yield Stage(self._deadline, progress_bar).create_substage(time_fraction)


def sort_coarse_to_fine[Item](items: Iterable[Item]) -> list[Item]:
    """Sort items so that every prefix is an evenly spaced sample.

    Args:
        items: The items.

    Returns:
        The bit-reversal permutation, such as 0, 4, 2, 6, 1, 5, 3, 7.
    """
    return [item for _, item in sorted(enumerate(items), key=lambda pair: f"{pair[0]:032b}"[::-1])]
