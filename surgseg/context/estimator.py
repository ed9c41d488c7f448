"""The interface that the rules and the learned models share: observations in, contexts out."""

from abc import ABC, abstractmethod
from collections import deque
from typing import NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from surgseg.context.geometry import Shapes
from surgseg.context.keypoints import Keypoints
from surgseg.context.tasks import Context


class Observation(NamedTuple):
    """The input at one time step.

    Attributes:
        shapes: The shape of each of the task's objects.
        time: The frame's timestamp in seconds.
        image: The RGB frame (H, W, 3), if it is available.
        keypoints: Labelled keypoints, at the scale of `shapes`.
    """

    shapes: Shapes
    time: float
    image: NDArray[np.uint8] | None
    keypoints: Keypoints


class StateEstimator(ABC):
    """Estimates the states of one video. Each time step is observed first, and estimated then or later.

    Attributes:
        supports_look_ahead: Whether later observations can improve an estimate.
        warm_up_steps: Without a look-ahead, a change from one of the first this many time steps is more likely to
            correct the initial estimate than to be an event.
    """

    supports_look_ahead = True
    warm_up_steps = 5

    @abstractmethod
    def observe(self, observation: Observation) -> None:
        """Append a time step.

        Args:
            observation: The input at the next time step.
        """

    @abstractmethod
    def estimate_next(self, look_ahead_steps: int) -> Context:
        """Estimate the oldest pending time step.

        Args:
            look_ahead_steps: The number of later time steps to use, all of which must have been observed.

        Returns:
            The context at that time step.
        """


class CausalEstimator(StateEstimator):
    """An estimator that uses only the current and earlier time steps."""

    supports_look_ahead = False

    def __init__(self) -> None:
        self._pending: deque[Context] = deque()

    @abstractmethod
    def step(self, observation: Observation) -> Context:
        """Estimate the next time step.

        Args:
            observation: The input at that time step.

        Returns:
            The context at that time step.
        """

    @override
    def observe(self, observation: Observation) -> None:
        self._pending.append(self.step(observation))

    @override
    def estimate_next(self, look_ahead_steps: int) -> Context:
        return self._pending.popleft()
