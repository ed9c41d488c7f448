"""The interface that image models, trackers and SAM share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

from surgseg.annotations.prompts import Prompt
from surgseg.inference.backends import LoadedModel
from surgseg.media.arrays import RGB, Mask, as_rgb
from surgseg.ood import OODDetector
from surgseg.utils.threads import prefetch

PROMPTS_UNSUPPORTED_MESSAGE = "An image model takes no prompts; use a memory network, such as stcn_lite.jigsaws."


class Predictor[Encoding = Any](ABC):
    """Predicts a mask for each object in the consecutive frames of one video.

    A frame passes through `encode` and then `finish`. `step`, `track` and `Pipeline` all call these two methods, so
    frame-by-frame, windowed and offline inference produce the same masks.

    Attributes:
        engine: The model, with its `spec`, `fingerprint` and `allows_threads`.
        unprompted_objects: The objects that are predicted in a new video without a prompt.
        accepts_prompts: Whether `finish` accepts prompts.
        labelling_stride: As a teacher for pseudo-labelling, the predictor processes every n-th frame.
    """

    engine: LoadedModel
    unprompted_objects: list[str]
    accepts_prompts: ClassVar[bool] = False
    labelling_stride = 1
    _name: str | None = None

    @property
    def name(self) -> str:
        """The name or path by which the model was loaded, or otherwise its architecture."""
        return self._name or self.engine.spec.architecture

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @property
    def objects(self) -> list[str]:
        """The objects that currently have a mask in each prediction."""
        return list(self.unprompted_objects)

    @abstractmethod
    def encode(self, image: RGB) -> Encoding:
        """Run the first half of `step`. It does not access a tracker's memory, so it may run ahead in another thread.

        Args:
            image: The next frame, uint8 RGB (H, W, 3).

        Returns:
            The argument for `finish`.
        """

    @abstractmethod
    def finish(self, frame: Encoding, masks: Mapping[str, Prompt] | None = None) -> dict[str, Mask]:
        """Run the second half of `step`.

        Args:
            frame: The result of `encode`.
            masks: The prompts for this frame, by object name.

        Returns:
            A boolean mask (H, W) for each object.

        Raises:
            ValueError: If a prompt is invalid, or the predictor accepts none.
        """

    @abstractmethod
    def step(self, image: Any, *, bgr: bool = False) -> dict[str, Mask]:
        """Segment the next frame.

        Args:
            image: A Pillow image, or an array or tensor of uint8 or of floats from 0 to 1.
            bgr: Whether the channels are in OpenCV's order.

        Returns:
            A boolean mask (H, W) for each object.
        """

    def track(
        self, images: Iterable[Any], masks: Mapping[str, Prompt] | None = None, bgr: bool = False
    ) -> list[dict[str, Mask]]:
        """Segment a window of frames, with the same result as one `step` for each.

        Args:
            images: The next frames, in any format that `step` accepts.
            masks: The prompts for the window's first frame, by object name.
            bgr: Whether the channels are in OpenCV's order.

        Returns:
            For each frame, a boolean mask (H, W) for each object.
        """
        encodings = (self.encode(as_rgb(image, bgr).copy()) for image in images)
        frames = prefetch(encodings) if self.engine.allows_threads else encodings
        return [self.finish(frame, None if index else masks) for index, frame in enumerate(frames)]

    @abstractmethod
    def reset(self) -> None:
        """Clear all per-video state, to begin another video."""

    @abstractmethod
    def twin(self) -> Self:
        """Clone the predictor for another video. The model is shared, so this is cheap.

        Returns:
            A predictor with the same settings and no per-video state.
        """

    @abstractmethod
    def for_video(self) -> AbstractContextManager[Self]:
        """Acquire the predictor for the duration of one video.

        Returns:
            A context manager that provides this predictor, reset, or a clone while another video holds it.
        """

    def create_ood_detector(self, task: str = "", threshold: float = 1.0) -> OODDetector:
        """Create an out-of-distribution detector for one video.

        Args:
            task: The task that the video is expected to show, or an empty string.
            threshold: The largest normalized distance at which a new scene is in distribution.

        Returns:
            The detector. If the model has no OOD statistics, it accepts every frame.
        """
        return OODDetector(self.engine.create_ood_scorer(), task, threshold)


def select_classes(classes: Sequence[str], objects: Sequence[str] | None) -> list[str]:
    """Validate a selection of a model's classes.

    Args:
        classes: The model's class names.
        objects: The selected names, or `None` for all.

    Returns:
        The selected names.

    Raises:
        ValueError: If a name in `objects` is not in `classes`.
    """
    if unknown := [name for name in objects or () if name not in classes]:
        raise ValueError(f"The model has no class {unknown[0]!r}, only {list(classes)}; choose another model.")
    return list(classes if objects is None else objects)
