"""Video object segmentation with a memory network."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, override

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.inference.backends import Array, Backend, Engine, create_engine
from surgseg.inference.predictor import select_classes
from surgseg.inference.tracking.base import BaseTracker
from surgseg.inference.tracking.keyframes import EncodedFrame, KeyframeEncoder
from surgseg.inference.tracking.memory import MemoryBank, MemoryEntry
from surgseg.media.arrays import RGB, Mask, Size, convert_scores_to_masks, resize_array

if TYPE_CHECKING:
    from surgseg.models import SegmentationModel

MIN_INITIAL_MASK_PIXELS = 50
"""The area at which an image model's mask becomes an object's first prompt."""
PROMPT_EPSILON = 1e-7
"""A prompt's probabilities are clipped to this distance from 0 and 1, as in STCN."""
PRIOR_HYSTERESIS = np.float32(0.5)
"""Added to a prior's logit where the object was in the previous frame. It stabilizes masks as the memory would."""


class _Prediction(NamedTuple):
    names: list[str]
    logits: Array  # (1, objects, h, w)
    frame_size: Size


class Tracker(BaseTracker):
    """The state of one video: its objects, and a bounded memory bank in which the prompts are pinned.

    Args:
        model: A memory network. The tracker runs a copy, on the model's device.
        objects: The classes to segment without a prompt. By default all.
        start: The source of their initial masks: `"references"`, the encoded training frames that the model stores; an
            image model, at the first frame in which it detects each; or `"prompts"`, only the prompts passed to `step`.
        memory_every: Store every n-th frame. By default the model's setting.
        memory_frames: Keep this many stored frames; -1 keeps all. By default the model's setting, and then `stcn_lite`
            segments its own classes without the memory, and its light memory keeps only the prompts of other objects.
            Its deep memory is never used for unprompted classes.
        backend: `auto`, `openvino` or `torch`; see `surgseg.inference.backends`.

    Raises:
        TypeError: If `model` is not a memory network.
        ValueError: If `objects`, `start`, `memory_every` or `memory_frames` is invalid.
    """

    engine: Engine

    def __init__(
        self,
        model: SegmentationModel | Engine,
        objects: Sequence[str] | None = None,
        start: Literal["references", "prompts"] | SegmentationModel = "references",
        memory_every: int | None = None,
        memory_frames: int | None = None,
        backend: Backend = "auto",
    ) -> None:
        self.engine = create_engine(model, backend)
        spec = self.engine.spec
        if spec.memory is None:
            raise TypeError(f"model must be a memory network, such as stcn_lite.jigsaws; got {spec.architecture}.")
        if start not in ("references", "prompts") and not hasattr(start, "segment"):
            raise ValueError(f"start must be 'references', 'prompts' or an image model; got {start!r}.")
        self.memory_every = spec.memory.memory_every if memory_every is None else memory_every
        self.memory_frames = spec.memory.memory_frames if memory_frames is None else memory_frames
        if self.memory_every < 1:
            raise ValueError(f"memory_every must be 1 or more; got {self.memory_every}.")
        if self.memory_frames < -1:
            raise ValueError(f"memory_frames must be -1 or more; got {self.memory_frames}.")
        self._memory_spec = spec.memory
        self._start_model = None if isinstance(start, str) else start
        self._starts_from_prompts = start == "prompts"
        self._starts_from_references = start == "references" and bool(spec.references)
        prior_suffices = spec.memory.has_prior and memory_frames is None
        # A light memory drifts if it stores its own predictions of an object that has no prior.
        self._stores_only_classes = prior_suffices and not spec.memory.classes_need_prior
        self._uses_prior = self._starts_from_references and (spec.memory.classes_need_prior or prior_suffices)
        selected_classes = select_classes(self._start_model.classes if self._start_model else spec.classes, objects)
        self.unprompted_objects = selected_classes if self._start_model or self._starts_from_references else []
        super().__init__()

    @override
    def reset(self) -> None:
        super().reset()
        spec = self.engine.spec
        self.memory = MemoryBank(None if self.memory_frames < 0 else self.memory_frames)
        self._prior_objects = self.objects if self._uses_prior else []
        self._previous_prior_logits: dict[str, Array] = {}
        self._undetected_objects = self.objects if self._start_model else []
        self._encoder = KeyframeEncoder(self.engine, allows_interframes=self._can_reuse_features())
        self._last_prediction: _Prediction | None = None
        if self._starts_from_references and self.objects and not self._memory_spec.classes_need_prior:
            entry = MemoryEntry.from_stacked_values(spec.references["keys"], spec.classes, spec.references["values"])
            self.memory.pin_prompt(entry.select_objects(self.objects))

    def clear_memory(self) -> None:
        """Remove all stored frames except the prompts, as the paper does between windows."""
        self.memory.recent.clear()

    def probabilities(self) -> dict[str, NDArray[np.float32]]:
        """Compute the soft masks of the last frame.

        Returns:
            The probabilities (H, W) of each initialized object.
        """
        if self._last_prediction is None:
            return {}
        names, logits, frame_size = self._last_prediction
        resized_logits = np.stack(
            [resize_array(object_logits, frame_size) for object_logits in self.engine.to_numpy(logits)[0]]
        )
        (probabilities,) = self.engine.run("probabilities", resized_logits[None])
        return dict(zip(names, self.engine.to_numpy(probabilities)[0], strict=True))

    @override
    def encode(self, image: RGB) -> EncodedFrame:
        return self._encoder.encode(image)

    @override
    def _propagate(self, frame: EncodedFrame, prompts: dict[str, Mask]) -> dict[str, Mask]:
        if self._frame_index == 0 and not (prompts or self.objects or self._starts_from_prompts):
            raise ValueError(
                "There is nothing to track; pass masks={'name': mask} with the first frame, or start='prompts'."
            )
        prompts = self._detect_initial_masks(frame.image) | prompts
        self._stop_automatic_segmentation(prompts)
        memory_objects = [name for name in self.memory.objects if name not in self._prior_objects]
        needs_keyframe = bool(memory_objects or prompts)
        self._encoder.allows_interframes = self._can_reuse_features() and not needs_keyframe
        if needs_keyframe and not frame.is_keyframe:
            frame = self._encoder.encode_keyframe(frame.image, frame.resized_image)
        logits = self._compute_prior_logits(frame) | self._compute_memory_logits(frame, memory_objects)
        logits |= {name: self._convert_prompt_to_logits(mask, frame) for name, mask in prompts.items()}
        self._last_prediction = None
        if not logits:
            return {}
        prediction = _Prediction(list(logits), self.engine.concatenate(list(logits.values()), 1), frame.image.shape[:2])
        self._last_prediction = prediction
        self._update_memory(frame, prediction, list(prompts))
        return self._compute_masks(prediction) | prompts

    @override
    def _remove_object(self, name: str) -> None:
        self.memory.remove_object(name)
        self._stop_automatic_segmentation([name])

    def _stop_automatic_segmentation(self, names: Collection[str]) -> None:
        """Exclude `names` from the prior and from detection by the start model."""
        self._prior_objects = [name for name in self._prior_objects if name not in names]
        self._undetected_objects = [name for name in self._undetected_objects if name not in names]

    def _can_reuse_features(self) -> bool:
        return self.engine.reuses_keyframe_features and bool(self._prior_objects)

    def _detect_initial_masks(self, image: RGB) -> dict[str, Mask]:
        if not (self._undetected_objects and self._start_model):
            return {}
        masks = self._start_model.segment(image)
        return {name: masks[name] for name in self._undetected_objects if masks[name].sum() >= MIN_INITIAL_MASK_PIXELS}

    def _compute_prior_logits(self, frame: EncodedFrame) -> dict[str, Array]:
        """Return the single-frame logits (1, 1, h, w), with hysteresis, of the classes that bypass the memory."""
        logits = {}
        for name in self._prior_objects:
            channel = self.engine.spec.classes.index(name)
            logits[name] = frame.features[0][:, channel : channel + 1]
            previous = self._previous_prior_logits.get(name)
            if previous is not None and previous.shape == logits[name].shape:
                logits[name] = logits[name] + PRIOR_HYSTERESIS * (previous > 0)
        self._previous_prior_logits = logits
        return logits

    def _compute_memory_logits(self, frame: EncodedFrame, objects: list[str]) -> dict[str, Array]:
        """Return the logits (1, 1, h, w) of `objects` from a memory read."""
        logits: dict[str, Array] = {}
        for names, keys, values in self.memory.group_objects(objects, self.engine.concatenate):
            class_ids = self._get_class_ids(names)
            (group_logits,) = self.engine.run("segment", frame.key, keys, values, class_ids, *frame.features)
            logits |= {name: group_logits[:, index : index + 1] for index, name in enumerate(names)}
        return logits

    def _convert_prompt_to_logits(self, mask: Mask, frame: EncodedFrame) -> NDArray[np.float32]:
        """Return the logits (1, 1, h, w) of a perfect prediction of `mask`."""
        height, width = (side // self._memory_spec.mask_stride for side in frame.resized_image.shape[:2])
        coverage = cv2.resize(mask.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
        coverage = coverage.clip(PROMPT_EPSILON, 1 - PROMPT_EPSILON)
        return np.log(coverage / (1 - coverage))[None, None]

    def _update_memory(self, frame: EncodedFrame, prediction: _Prediction, prompted_objects: list[str]) -> None:
        stored_objects = [name for name in prediction.names if name not in self._prior_objects]
        if self._stores_only_classes:
            stored_objects = [name for name in stored_objects if name in self.engine.spec.classes]
        is_memory_frame = self._frame_index % self.memory_every == 0 and self.memory_frames != 0
        should_store = is_memory_frame and any(name not in prompted_objects for name in stored_objects)
        if not (should_store or prompted_objects):
            return
        (values,) = self.engine.run("memorize", prediction.logits, *frame.features)
        entry = MemoryEntry.from_stacked_values(frame.tokens, prediction.names, values)
        if should_store:
            self.memory.recent.append(entry.select_objects(stored_objects))
        if prompted_objects:
            self.memory.pin_prompt(entry.select_objects(prompted_objects))

    def _compute_masks(self, prediction: _Prediction) -> dict[str, Mask]:
        scores = prediction.logits
        if self.engine.spec.exclusive:
            (scores,) = self.engine.run("object_scores", scores)
        masks = convert_scores_to_masks(self.engine.to_numpy(scores)[0], prediction.frame_size)
        return dict(zip(prediction.names, masks, strict=True))

    def _get_class_ids(self, names: list[str]) -> NDArray[np.int64]:
        """Return the class indices (1, objects). An object that is not a class has the index `len(classes)`."""
        classes = self.engine.spec.classes
        return np.array([[classes.index(name) if name in classes else len(classes) for name in names]], np.int64)
