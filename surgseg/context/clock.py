"""The fixed time steps at which context is inferred, which make it independent of the frame rate."""

import math

TIME_STEPS_PER_SECOND = 6
LOOK_AHEAD = 2.0
"""The default look-ahead for recordings, in seconds."""
_MAX_STEPS_PER_FRAME = 60
"""A longer gap between two frames counts as this many time steps."""
_ROUNDING_TOLERANCE = 0.02
"""In time steps. The timestamp of a frame that falls on a time step may be rounded to just before it."""


class StepClock:
    """Converts the timestamps of one video to time steps.

    Attributes:
        step_index: The time step of the latest frame, counted from time 0.
    """

    def __init__(self) -> None:
        self._time = -math.inf
        self.step_index = 0

    def advance_to(self, time: float) -> int:
        """Advance the clock to the next frame.

        Args:
            time: The frame's timestamp in seconds.

        Returns:
            The number of time steps since the previous call. The first call returns 1.

        Raises:
            ValueError: If `time` is not finite or precedes the previous timestamp.
        """
        if not self._time <= time < math.inf:
            raise ValueError(
                f"time must be finite and non-decreasing; got {time} s after {self._time} s. "
                "Call reset() for a new video."
            )
        step_index = math.floor(time * TIME_STEPS_PER_SECOND + _ROUNDING_TOLERANCE)
        step_count = 1 if self._time == -math.inf else min(step_index - self.step_index, _MAX_STEPS_PER_FRAME)
        self._time, self.step_index = time, step_index
        return step_count
