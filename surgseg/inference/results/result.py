"""The pipeline's output for one frame, and the log that accumulates a run's frames for its summary."""

from array import array
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from surgseg.context import Context
from surgseg.context.labels import get_gesture_name
from surgseg.inference.results.summary import Summary
from surgseg.media.arrays import RGB, Mask
from surgseg.media.roi import ROI
from surgseg.ood import OODStatus

MODEL_CHANGE_PREFIX = "The model changed during the run"


class Result(NamedTuple):
    """The masks and the context of one frame, with every input from which that context was inferred."""

    frame: int
    """The frame number in the source, counted from 1."""
    time: float
    """Seconds since frame 1."""
    masks: Mapping[str, Mask]
    """A boolean mask (H, W) of the whole frame for each object."""
    context: Context | None
    """The surgical context, or `None` without a task."""
    image: RGB | None = None
    """The RGB frame (H, W, 3)."""
    model: str = ""
    """The name of the model that predicted the masks."""
    doubt: str = ""
    """The out-of-distribution (OOD) message: why the masks are unreliable, or an empty string."""
    picture: ROI | None = None
    """The region of interest (ROI) that was passed to the model. `None` stands for the whole frame."""
    pixel_aspect: float = 1.0
    """The frame's pixel aspect ratio: a pixel's width over its height."""

    @property
    def gesture(self) -> str | None:
        """The gesture label, such as `G3`, or `None` if it is unknown."""
        return get_gesture_name(self.context)

    @property
    def ood_status(self) -> OODStatus:
        """The category of `doubt`."""
        return OODStatus.from_message(self.doubt)


class FrameLog:
    """Accumulates the metadata of a run's frames.

    Attributes:
        numbers: The frame numbers.
        times: The timestamps in seconds, made non-decreasing.
    """

    def __init__(self) -> None:
        self.numbers, self.times = array("q"), array("d")
        self._model = ""
        self._model_spans: list[dict[str, Any]] = []
        self._ood_counts: Counter[tuple[str, str]] = Counter()
        self._ood_spans: list[list[float]] = []
        self._was_ood = False

    def __len__(self) -> int:
        return len(self.numbers)

    def add(self, result: Result) -> None:
        """Record the next frame.

        Args:
            result: The frame's result.
        """
        self.numbers.append(result.frame)
        self.times.append(max(result.time, self.times[-1]) if self.times else result.time)
        status = result.ood_status
        if result.model and status is not OODStatus.BLANK:  # a stream selects its model at the first non-blank frame
            if not self._model_spans or self._model_spans[-1]["model"] != result.model:
                self._model_spans.append({"model": result.model, "first": result.frame})
            self._model_spans[-1]["last"] = result.frame
        is_ood, time = status.should_warn, round(result.time, 3)
        if self._was_ood:
            self._ood_spans[-1][1] = time
        elif is_ood:
            self._ood_spans.append([time, time])
        if is_ood:
            self._ood_counts[result.model, result.doubt] += 1
        self._model, self._was_ood = result.model, is_ood

    def summarize(self) -> Summary:
        """Summarize the frames.

        Returns:
            The summary's `seconds` and, where they apply, `model` (the last), `models` (the frames of each, if there
            were several), `unfamiliar` and `warnings`.
        """
        entries: Summary = {"model": self._model} if self._model else {}
        warnings = [
            f"In {count} of {len(self)} frames {reason}, so the results of {model} may be wrong there. "
            + OODStatus.from_message(reason).remedy
            for (model, reason), count in self._ood_counts.most_common()
        ]
        if len(self._model_spans) > 1:
            entries["models"] = self._model_spans
            spans = ", ".join("{model} (frames {first} to {last})".format(**span) for span in self._model_spans)
            warnings.append(
                f"{MODEL_CHANGE_PREFIX}: {spans}. Each object is measured only in the frames of a model that has it. "
                "Pass `--model` to use one model throughout."
            )
        if warnings:
            entries["warnings"] = warnings
        if self._ood_counts:
            entries["unfamiliar"] = {"frames": self._ood_counts.total(), "spans": self._ood_spans}
        return entries | {"seconds": round(self.times[-1] - self.times[0], 3)}
