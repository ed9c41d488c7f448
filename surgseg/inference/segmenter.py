"""The predictor for image models, which segments each frame independently."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray

from surgseg.annotations.prompts import Prompt
from surgseg.inference.backends import Backend, Engine, create_engine
from surgseg.inference.predictor import PROMPTS_UNSUPPORTED_MESSAGE, Predictor, select_classes
from surgseg.media.arrays import RGB, Mask, as_rgb, convert_scores_to_masks

if TYPE_CHECKING:
    from surgseg.models import SegmentationModel


class ScoredFrame(NamedTuple):
    """A frame and its class scores.

    Attributes:
        image: The RGB frame (H, W, 3).
        scores: The scores (1, classes, h, w) at the model's working size.
    """

    image: RGB
    scores: NDArray[np.float32]


class Segmenter(Predictor[ScoredFrame]):
    """Semantic segmentation of independent frames. After its first frame, it is faster than `model.segment`.

    Args:
        model: The model. The segmenter runs a copy, on the model's device.
        objects: The classes to return. By default all.
        backend: `auto`, `openvino` or `torch`; see `surgseg.inference.backends`.
    """

    engine: Engine

    def __init__(
        self, model: SegmentationModel | Engine, objects: Sequence[str] | None = None, backend: Backend = "auto"
    ) -> None:
        self.engine = create_engine(model, backend)
        self.unprompted_objects = select_classes(self.engine.spec.classes, objects)

    @override
    def step(self, image: Any, bgr: bool = False) -> dict[str, Mask]:
        """Segment one frame.

        Args:
            image: A Pillow image, or an array or tensor of uint8 or of floats from 0 to 1.
            bgr: Whether the channels are in OpenCV's order.

        Returns:
            A boolean mask (H, W) for each object.
        """
        return self.finish(self.encode(as_rgb(image, bgr)))

    @override
    def encode(self, image: RGB) -> ScoredFrame:
        (scores,) = self.engine.run("scores", self.engine.spec.scale.apply(image)[None])
        return ScoredFrame(image, self.engine.to_numpy(scores))

    @override
    def finish(self, frame: ScoredFrame, masks: Mapping[str, Prompt] | None = None) -> dict[str, Mask]:
        if masks:
            raise ValueError(PROMPTS_UNSUPPORTED_MESSAGE)
        channels = [self.engine.spec.classes.index(name) for name in self.objects]
        return dict(
            zip(self.objects, convert_scores_to_masks(frame.scores[0, channels], frame.image.shape[:2]), strict=True)
        )

    @override
    def reset(self) -> None:
        """Do nothing: a segmenter has no per-video state."""

    @override
    def twin(self) -> Self:
        return self

    @override
    def for_video(self) -> AbstractContextManager[Self]:
        return nullcontext(self)
