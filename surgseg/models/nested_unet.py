"""The nested U-structure, at full size and small enough for a CPU."""

from collections.abc import Sequence
from typing import Any, Literal, override

from torch import Tensor, nn

from surgseg.metrics.losses import log_jaccard_loss
from surgseg.models.image import ImageModel
from surgseg.nets.nested_unet import InstanceNorm, NestedUNetNet, Norm

_NORMS: dict[str, Norm] = {"instance": InstanceNorm, "batch": nn.BatchNorm2d}


class NestedUNet(ImageModel):
    """The paper's network with its `H - log J` loss. See `SegmentationModel` for further arguments.

    Args:
        encoder: The timm ResNet of the first level. With a tag, such as `.a1_in1k`, its weights are downloaded.
        inner_encoder: The same for the four levels below.
        widths: The channels of the five levels.
        depths: The number of ResNet stages that each level uses.
        norm: The paper's is `instance`. With `batch`, the network keeps ImageNet's statistics, and runs faster.
    """

    architecture = "nested_unet"
    stride = 64

    def __init__(
        self,
        encoder: str = "resnet18",
        inner_encoder: str = "resnet34",
        widths: Sequence[int] = (32, 64, 128, 256, 512),
        depths: Sequence[int] = (5, 4, 3, 2, 1),
        norm: Literal["instance", "batch"] = "instance",
        **kwargs: Any,
    ) -> None:
        widths, depths = list(widths), list(depths)
        super().__init__(**kwargs)
        if norm not in _NORMS:
            raise ValueError(f"norm must be 'instance' or 'batch'; got {norm!r}.")
        self.net = NestedUNetNet(self.num_outputs, encoder, inner_encoder, widths, depths, _NORMS[norm])
        self.adopt_normalization(encoder)
        self.apply_freezing()

    @override
    def get_encoders(self) -> list[nn.Module]:
        return [level.encoder for level in self.net.levels]

    @override
    def default_loss(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return log_jaccard_loss(logits, targets, weights)


class NestedUNetLite(NestedUNet):
    """The same structure, narrower and shallower. See `NestedUNet` for the arguments."""

    architecture = "nested_unet_lite"

    def __init__(
        self,
        inner_encoder: str = "resnet10t",
        widths: Sequence[int] = (16, 16, 32, 48, 64),
        depths: Sequence[int] = (4, 2, 2, 2, 1),
        **kwargs: Any,
    ) -> None:
        widths, depths = list(widths), list(depths)
        super().__init__(inner_encoder=inner_encoder, widths=widths, depths=depths, **kwargs)
