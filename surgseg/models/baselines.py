"""DeepLabV3+ and the papers' baselines, from segmentation-models-pytorch, with any timm encoder."""

from typing import Any, ClassVar, override

import segmentation_models_pytorch as smp
from torch import Tensor, nn

from surgseg.models.image import ImageModel
from surgseg.nets.layers import is_pretrained

_DECODER_SETTING_PREFIXES = ("decoder_", "encoder_output_stride", "encoder_depth")


class Baseline(ImageModel):
    """A segmentation-models-pytorch network. See `SegmentationModel` for further arguments.

    Args:
        encoder: A timm name. With a tag, as in `resnet18.a1_in1k`, or a source, as in `hf-hub:owner/name`, it gets
            its pretrained weights and their normalization.
        decoder: Arguments of the segmentation-models-pytorch class, such as `{"decoder_channels": 128}`.
    """

    head = "segmentation_head.0"
    network: ClassVar[Any]
    default_encoder: ClassVar[str] = "resnet34"
    default_decoder: ClassVar[dict[str, Any]] = {}

    def __init__(self, encoder: str | None = None, decoder: dict[str, Any] | None = None, **kwargs: Any) -> None:
        encoder, decoder = encoder or self.default_encoder, self.default_decoder | (decoder or {})
        if unknown := [name for name in decoder if not name.startswith(_DECODER_SETTING_PREFIXES)]:
            raise ValueError(f"{unknown} are not decoder settings, whose names begin with decoder_.")
        super().__init__(**kwargs)
        weights = is_pretrained(encoder) or None
        self.net = self.network(f"tu-{encoder}", encoder_weights=weights, classes=self.num_outputs, **decoder)
        self.adopt_normalization(encoder)
        self.apply_freezing()

    @override
    def extract_features(self, normalized: Tensor) -> list[Tensor]:
        _, *feature_maps = self.net.encoder(normalized)  # The first is the image itself.
        return [feature_map for feature_map in feature_maps if feature_map.shape[1]]


class DeepLabV3Plus(Baseline):
    """DeepLabV3+ (Chen et al., 2018). See `Baseline` for the arguments."""

    architecture = "deeplabv3plus"
    network = smp.DeepLabV3Plus
    default_encoder = "resnet50"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # The image-level branch is 1x1, so its batch norm could not train on a batch of one.
        pooling = self.net.decoder.aspp[0].convs[-1]
        pooling[2] = nn.GroupNorm(1, pooling[2].num_features)


class UNet(Baseline):
    """U-Net (Ronneberger et al., 2015). See `Baseline` for the arguments."""

    architecture = "unet"
    network = smp.Unet


class LinkNet(Baseline):
    """LinkNet (Chaurasia and Culurciello, 2017). See `Baseline` for the arguments."""

    architecture = "linknet"
    network = smp.Linknet


class TernausNet(Baseline):
    """A U-Net without norms on a VGG encoder (Iglovikov and Shvets, 2018). See `Baseline` for the arguments."""

    architecture = "ternausnet"
    network = smp.Unet
    default_encoder = "vgg16"
    default_decoder: ClassVar[dict[str, Any]] = {"decoder_use_norm": False}
