"""The memory network that trains and runs on a CPU."""

from typing import Any, Literal, override

import torch
from torch import Tensor

from surgseg.media.arrays import IGNORE_INDEX
from surgseg.metrics.losses import object_dice_loss
from surgseg.models.batch import ClipBatch
from surgseg.models.video import VideoModel
from surgseg.nets.deep_memory import DeepMemoryNet
from surgseg.nets.memory_net import Features
from surgseg.nets.stcn_lite import PriorNet, STCNLiteNet

_NETWORKS = {"light": STCNLiteNet, "deep": DeepMemoryNet}


class STCNLite(VideoModel):
    """STCN's method with one pass over the frame for all objects. See `SegmentationModel` for further arguments.

    Args:
        encoder: A timm name. With a tag, such as `.e2400_r224_in1k`, its ImageNet weights are downloaded.
        width: The feature pyramid's channels at stride 4.
        clip_length: The number of frames in a training clip. With 1, only the single-frame prior is trained, at half
            the cost.
        class_dropout: The probability that a prompted object is trained without its class, from the memory alone.
        reference_tokens: The number of tokens of training frames that the model carries.
        memory: The `light` one corrects the prior of the trained classes. The `deep` one leaves those to the prior,
            and tracks any prompted object.
    """

    architecture = "stcn_lite"
    net: PriorNet
    size_multiple = 32
    mask_stride = 2
    memory_frames = 1
    has_prior = True

    def __init__(
        self,
        encoder: str = "mobilenetv4_conv_small",
        width: int = 32,
        clip_length: int = 2,
        class_dropout: float = 0.3,
        reference_tokens: int = 400,
        memory: Literal["light", "deep"] = "light",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if memory not in _NETWORKS:
            raise ValueError(f"memory must be 'light' or 'deep'; got {memory!r}.")
        self.set_net(_NETWORKS[memory](len(self.classes), encoder, width), clip_length, reference_tokens)
        self.adopt_normalization(encoder)
        self.needs_prompt = self.classes_need_prior = memory == "deep"
        self.memory_every = 1 if memory == "deep" else 2
        if clip_length == 1:
            for name, parameter in self.net.named_parameters():
                parameter.requires_grad_(name.startswith(("encoder.", "head.")))
        self.apply_freezing()

    @override
    def get_class_tensor_keys(self) -> list[str]:
        return [*super().get_class_tensor_keys(), "net.head.weight", "net.head.bias"]

    @override
    def extract_features(self, normalized: Tensor) -> list[Tensor]:
        return self.net.encoder.backbone(normalized)

    @override
    def compute_frame_logits(self, key: Tensor, features: Features) -> Tensor:
        prior, *_ = features
        return prior

    @override
    def shared_step(self, clips: ClipBatch) -> tuple[Tensor, Tensor]:
        if self.classes_need_prior and not self.training and (clips.masks[:, 0] == IGNORE_INDEX).all():
            clips = clips.select_last_frames()
        return super().shared_step(clips)

    @override
    def default_loss(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return object_dice_loss(logits, targets, weights)

    @override
    def assign_class_ids(self, masks: Tensor, is_prompted: Tensor) -> Tensor:
        class_ids = super().assign_class_ids(masks, is_prompted)
        if not self.training:
            return class_ids
        is_dropped = torch.rand(class_ids.shape, device=class_ids.device) < self.hparams["class_dropout"]
        return class_ids.masked_fill(is_prompted[:, None] & is_dropped, len(self.classes))

    @override
    def compute_frame_loss(self, features: Features, logits: Tensor, masks: Tensor) -> Tensor:
        prior, *_ = features
        prior_loss = super().compute_frame_loss(features, prior, masks[:, : len(self.classes)])
        return super().compute_frame_loss(features, logits, masks) + prior_loss
