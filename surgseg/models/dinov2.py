"""A vision foundation model with a light decoder: the most accurate architecture."""

from collections.abc import Mapping, Sequence
from typing import Any, override

from torch import Tensor

from surgseg.models.image import ImageModel
from surgseg.models.optimization import limit_rate_factor
from surgseg.models.serialization import init_rare_rows
from surgseg.nets.dinov2 import TOKEN_STRIDE, DINOv2Net

_MAX_HEAD_RATE = 1.5e-2


class DINOv2(ImageModel):
    """DINOv2 (Oquab et al., 2023), or another vision transformer. See `SegmentationModel` for further arguments.

    Args:
        encoder: A timm name. With a tag, as the default has, its weights are downloaded.
        adapter_rank: Train low-rank adapters of this rank in place of the transformer's own weights. With 0 all of
            those are trained, and with `freeze_encoder` neither are.
        width: The decoder's channels at its coarsest level.
        symmetric_classes: Classes that a horizontal flip preserves, unlike a left grasper. If all are such, eval
            mode averages over each frame and its mirror image, which is more accurate and takes twice as long.
    """

    architecture = "dinov2"
    stride = TOKEN_STRIDE

    def __init__(
        self,
        encoder: str = "vit_small_patch14_reg4_dinov2.lvd142m",
        adapter_rank: int = 16,
        width: int = 128,
        symmetric_classes: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.net = DINOv2Net(self.num_outputs, encoder, adapter_rank, width)
        self.adopt_normalization(encoder)
        self.apply_freezing()
        self.averages_mirror = set(self.classes) <= set(symmetric_classes)

    @classmethod
    @override
    def get_new_class_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        # The decoder's last layers are narrow, so its norms must adapt, and its head needs larger weights.
        head_factor = limit_rate_factor(5 * settings.get("head_rate_factor", 1.0), settings, _MAX_HEAD_RATE)
        return super().get_new_class_settings(settings) | {"freeze_norms": False, "head_rate_factor": head_factor}

    @override
    def init_class_tensor(self, key: str) -> Tensor:
        # Such a narrow head learns small classes only if they start with a low prior.
        return init_rare_rows(super().init_class_tensor(key), has_background=self.exclusive)

    @override
    def logits(self, pixels: Tensor) -> Tensor:
        logits = super().logits(pixels)
        if self.training or not self.averages_mirror:
            return logits
        return (logits + super().logits(pixels.flip(-1)).flip(-1)) / 2
