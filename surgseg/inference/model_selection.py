"""Creation of a predictor from any description of a model, and selection among candidate models by OOD detection.

Candidates are listed in order of preference. The last is the most general, and is the fallback if the video is out of
distribution for all. A recording's model is selected before the run, and a stream's as its frames arrive.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from surgseg.inference.backends import Backend, create_engine, load_engine
from surgseg.inference.predictor import Predictor
from surgseg.inference.sam import SAM_INPUT_SIZES
from surgseg.inference.segmenter import Segmenter
from surgseg.inference.tracker import Tracker
from surgseg.media.arrays import RGB
from surgseg.media.roi import detect_roi
from surgseg.media.video import Video
from surgseg.ood import OODDetector, OODResult, OODStatus, is_blank

if TYPE_CHECKING:
    import torch

    from surgseg.models import SegmentationModel

SAMPLED_FRAME_COUNT = 9
MIN_IN_DISTRIBUTION_FRACTION = 0.2
"""A candidate must accept more than this fraction of a recording's sampled frames. Fewer may be false positives."""
PREFERENCE_THRESHOLD = 0.9
"""The OOD distance up to which a candidate is preferred to the more general ones after it."""
LOCK_SECONDS = 2.0
"""A model for which a stream has been in distribution for this long is kept for the rest of the stream."""

type ModelSource = str | Path | SegmentationModel | Predictor
type PredictorLoader = Callable[[str], Predictor]
"""Returns a candidate by name. It is called only for the candidates that have to be evaluated."""


def create_predictor(
    model: ModelSource,
    objects: Sequence[str] | None = None,
    every: int = 1,
    backend: Backend = "auto",
    device: str | torch.device | None = None,
) -> Predictor:
    """Create the predictor that suits a model.

    Args:
        model: A trained model, a name or path that `create_model` loads as one, or the name of SAM. A predictor is
            returned unchanged.
        objects: The classes to segment without a prompt. By default all.
        every: The frame stride of the run, by which a tracker's `memory_every` is divided.
        backend: `auto`, `openvino` or `torch`.
        device: The device for a model that is given by name. By default a GPU if one is available.

    Returns:
        A `Segmenter` for an image model, a `Tracker` for a memory network, or a `SamTracker`.
    """
    if isinstance(model, Predictor):
        return model
    if isinstance(model, str) and model in SAM_INPUT_SIZES:
        from surgseg.inference.sam.tracker import SamTracker

        return SamTracker(model, device)
    engine = load_engine(model, backend, device) if isinstance(model, str | Path) else create_engine(model, backend)
    predictor: Predictor
    if engine.spec.memory is None:
        predictor = Segmenter(engine, objects)
    else:
        memory_every = math.ceil(engine.spec.memory.memory_every / every)
        if engine.spec.references:
            predictor = Tracker(engine, objects, memory_every=memory_every)
        else:
            predictor = Tracker(engine, start="prompts", memory_every=memory_every)
    if isinstance(model, str | Path):
        predictor.name = str(model)
    return predictor


def select_model_for_video(video: Video, candidates: Sequence[str], load_predictor: PredictorLoader) -> str:
    """Select a recording's model from frames sampled across it.

    Args:
        video: The recording.
        candidates: The model names, in order of preference.
        load_predictor: Returns a candidate by name.

    Returns:
        The candidate that accepts the most frames. A frame counts only for the first candidate that accepts it.
    """
    samples = ((detect_roi(frame), frame.image) for frame in video.sample(SAMPLED_FRAME_COUNT))
    images = [roi.crop(image) for roi, image in samples if roi and not is_blank(image)]
    best_name, best_count = candidates[-1], MIN_IN_DISTRIBUTION_FRACTION * len(images)
    for name in candidates:
        if len(images) <= best_count:
            break
        detector = _create_candidate_detector(name, candidates, load_predictor)
        rejected_images = [image for image in images if detector.check(image).status is not OODStatus.IN_DISTRIBUTION]
        if (accepted_count := len(images) - len(rejected_images)) > best_count:
            best_name, best_count = name, accepted_count
        images = rejected_images
    return best_name


class ModelSelection(NamedTuple):
    """The model for one frame.

    Attributes:
        predictor: The selected model.
        ood_result: Whether the frame is in distribution for it.
        candidate_objects: Before the first non-blank frame, the objects of all models that may still be selected.
    """

    predictor: Predictor
    ood_result: OODResult
    candidate_objects: Sequence[str] = ()


class ModelSelector:
    """Selects the model for each frame of one video. With a single candidate, it only runs OOD detection.

    Args:
        candidates: The model names, in order of preference.
        load_predictor: Returns a predictor for the exclusive use of this video.
        task: The task that the video is expected to show, or an empty string.
        report_ood: Whether to report OOD results. If false, every frame is reported as in distribution.
    """

    def __init__(self, candidates: Sequence[str], load_predictor: PredictorLoader, task: str, report_ood: bool) -> None:
        self._candidates, self._report_ood = list(candidates), report_ood
        self._get_predictor = cache(load_predictor)
        self._get_detector = cache(lambda name: _create_candidate_detector(name, candidates, self._get_predictor, task))
        self._current_name: str | None = None
        self._in_distribution_since = 0.0

    def select_model(self, image: RGB, time: float) -> ModelSelection:
        """Select the model for the next frame.

        Args:
            image: The frame's ROI (H, W, 3).
            time: The frame's timestamp, in seconds.

        Returns:
            The selection.
        """
        if len(self._candidates) > 1:
            selection = self._compare_candidates(image, time)
            return selection if self._report_ood else selection._replace(ood_result=OODResult())
        (name,) = self._candidates
        ood_result = self._get_detector(name).update(image, time) if self._report_ood else OODResult()
        return ModelSelection(self._get_predictor(name), ood_result)

    def _compare_candidates(self, image: RGB, time: float) -> ModelSelection:
        if is_blank(image):
            self._in_distribution_since = time
            undecided_names = [] if self._current_name else self._candidates
            objects = [item for name in undecided_names for item in self._get_predictor(name).unprompted_objects]
            predictor = self._get_predictor(self._current_name or self._candidates[-1])
            return ModelSelection(predictor, OODResult.from_status(OODStatus.BLANK), objects)
        for name in self._candidates:
            ood_result = self._get_detector(name).update(image, time)
            if is_accepted := ood_result.status is OODStatus.IN_DISTRIBUTION:
                break
        if not is_accepted or name != self._current_name:
            self._current_name, self._in_distribution_since = name, time
        elif time - self._in_distribution_since >= LOCK_SECONDS:
            self._candidates = [name]
        return ModelSelection(self._get_predictor(name), ood_result)


def _create_candidate_detector(
    name: str, candidates: Sequence[str], load_predictor: PredictorLoader, task: str = ""
) -> OODDetector:
    return load_predictor(name).create_ood_detector(task, 1.0 if name == candidates[-1] else PREFERENCE_THRESHOLD)
