"""The base class of predictors for video object segmentation."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from threading import Lock
from typing import Any, Self, override

import numpy as np

from surgseg.annotations.prompts import Prompt
from surgseg.inference.predictor import Predictor
from surgseg.inference.prompts import resolve_frame_prompts
from surgseg.inference.tracking.keyframes import EncodedFrame
from surgseg.media.arrays import RGB, Mask, as_rgb

MAX_OBJECTS = 64


class BaseTracker(Predictor[EncodedFrame]):
    """A predictor that propagates prompted objects through one video.

    A subclass sets `engine` and `unprompted_objects` before it calls this constructor, and implements `encode`,
    `_propagate` and `_remove_object`.
    """

    accepts_prompts = True

    def __init__(self) -> None:
        self._video_lock = Lock()
        self.reset()

    @override
    def reset(self) -> None:
        self._objects = list(self.unprompted_objects)
        self._frame_index = 0

    @property
    @override
    def objects(self) -> list[str]:
        return list(self._objects)

    @override
    def step(self, image: Any, masks: Mapping[str, Prompt] | None = None, bgr: bool = False) -> dict[str, Mask]:
        """Segment the next frame.

        Args:
            image: A Pillow image, or an array or tensor of uint8 or of floats from 0 to 1.
            masks: The prompts for this frame, by object name: each a mask, a mask's path, a `Box`, a `Point` or a list
                of these. A new name adds an object, and an existing name corrects it.
            bgr: Whether the channels are in OpenCV's order.

        Returns:
            A boolean mask (H, W) for each object.
        """
        return self.finish(self.encode(as_rgb(image, bgr)), masks)

    @override
    def finish(self, frame: EncodedFrame, masks: Mapping[str, Prompt] | None = None) -> dict[str, Mask]:
        prompts = resolve_frame_prompts({} if masks is None else masks, frame.image)
        objects = self._merge_objects(prompts)
        predicted = self._propagate(frame, prompts)
        self._objects = objects
        self._frame_index += 1
        size = frame.image.shape[:2]
        return {name: predicted[name] if name in predicted else np.zeros(size, bool) for name in objects}

    def expect(self, names: Iterable[str], only: bool = False) -> None:
        """Register objects whose masks are empty until they are prompted.

        Args:
            names: The objects' names.
            only: Whether to reset the tracker first, and to drop all other objects.
        """
        if only:
            self.reset()
            for name in self.objects:
                self.drop(name)
        self._objects = self._merge_objects(names)

    def drop(self, name: str) -> None:
        """Stop tracking an object.

        Args:
            name: The object's name.

        Raises:
            ValueError: If `name` is not in `objects`.
        """
        if name not in self._objects:
            raise ValueError(f"{name!r} is not being tracked; the objects are {self._objects}.")
        self._objects.remove(name)
        self._remove_object(name)

    @override
    def twin(self) -> Self:
        clone = copy.copy(self)
        clone._video_lock = Lock()
        clone.reset()
        return clone

    @override
    @contextmanager
    def for_video(self) -> Iterator[Self]:
        if self._video_lock.acquire(blocking=False):
            try:
                self.reset()
                yield self
            finally:
                self._video_lock.release()
        else:
            yield self.twin()

    @abstractmethod
    @override
    def encode(self, image: RGB) -> EncodedFrame: ...

    @abstractmethod
    def _propagate(self, frame: EncodedFrame, prompts: dict[str, Mask]) -> dict[str, Mask]:
        """Return the masks of all initialized objects. The mask of an object in `prompts` is its prompt."""

    @abstractmethod
    def _remove_object(self, name: str) -> None:
        """Delete the state of one object."""

    def _merge_objects(self, names: Iterable[str]) -> list[str]:
        objects = list(dict.fromkeys([*self._objects, *names]))
        if len(objects) > MAX_OBJECTS:
            raise ValueError(f"A tracker supports at most {MAX_OBJECTS} objects; got {len(objects)}. Drop some first.")
        return objects
