"""The papers' full memory network, and the conversion of the original's checkpoints."""

import re
from pathlib import Path
from typing import Any, Self, override

import torch.nn.functional as F
from torch import Tensor

from surgseg.metrics.losses import bootstrapped_loss
from surgseg.models.callbacks import get_running_trainer
from surgseg.models.serialization import load_tensors
from surgseg.models.video import VideoModel
from surgseg.nets.stcn import STCNNet

_PAPER_SETTINGS = {
    "short_side": None,
    "optimizer": "adam",
    "learning_rate": 1e-5,
    "weight_decay": 1e-7,
    "freeze_norms": True,
}
_ORIGINAL_PREFIXES = {
    "key_encoder.res2": "encoder.layer1",
    "key_encoder": "encoder",
    "key_proj.key_proj": "key",
    "key_comp": "query_value",
    "value_encoder.fuser.block1.downsample": "value_fusion.shortcut",
    "value_encoder.fuser.block1": "value_fusion",
    "value_encoder.fuser.attention.ChannelGate.mlp.1": "value_attention.mlp.0",
    "value_encoder.fuser.attention.ChannelGate.mlp.3": "value_attention.mlp.2",
    "value_encoder.fuser.attention.SpatialGate.spatial.conv": "value_attention.spatial",
    "value_encoder.fuser.block2": "value_block",
    "decoder.compress.downsample": "compress.shortcut",
    "decoder.compress": "compress",
    "decoder.up_16_8.skip_conv": "skip8",
    "decoder.up_16_8.out_conv.downsample": "up8.shortcut",
    "decoder.up_16_8.out_conv": "up8",
    "decoder.up_8_4.skip_conv": "skip4",
    "decoder.up_8_4.out_conv": "up4",
    "decoder.pred": "predict",
}
"""The original's state-dict prefixes, and those of `STCNNet`. The first match applies."""
_OBJECT_CHANNELS = {"value_fusion": 256, "compress": 512}


class STCN(VideoModel):
    """The Space-Time Correspondence Network, 54 M parameters. See `SegmentationModel` for further arguments.

    Args:
        encoder: The key encoder's timm name. With a tag, such as `.a1_in1k`, its ImageNet weights are downloaded.
        value_encoder: The same for the value encoder, which gets the key encoder's normalization.
        clip_length: The number of frames in a training clip: a prompt, and those to predict from it.
        reference_tokens: The number of tokens of training frames that the model carries.
    """

    architecture = "stcn"

    def __init__(
        self,
        encoder: str = "resnet50",
        value_encoder: str = "resnet18",
        clip_length: int = 3,
        reference_tokens: int = 1200,
        **kwargs: Any,
    ) -> None:
        kwargs = _PAPER_SETTINGS | kwargs
        super().__init__(**kwargs)
        if clip_length < 2:
            raise ValueError(f"clip_length must be at least 2, a prompt and a frame to predict; got {clip_length}.")
        self.set_net(STCNNet(encoder, value_encoder), clip_length, reference_tokens)
        self.adopt_normalization(encoder)
        self.apply_freezing()

    @classmethod
    def from_original(cls, path: str | Path, **options: Any) -> Self:
        """Load a checkpoint of the original STCN or of the surgical paper.

        Args:
            path: The checkpoint.
            **options: Constructor arguments.

        Returns:
            The model, in eval mode. It has no references, so it needs prompts.

        Raises:
            ValueError: If the file holds other weights.
        """
        model, checkpoint = cls(**options), load_tensors(Path(path))
        try:
            model.net.load_state_dict(_convert_original_state(checkpoint.get("network", checkpoint)))
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"{path} is not a checkpoint of the original STCN; try create_model.") from error
        return model.eval()

    @override
    def default_loss(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        trainer = get_running_trainer(self) if self.training else None
        progress = trainer.global_step / trainer.estimated_stepping_batches if trainer else 0
        return bootstrapped_loss(logits, targets, weights, progress)


def _convert_original_state(original: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {_rename_original_key(key.removeprefix("module.")): tensor for key, tensor in original.items()}
    # timm's ResNet has no biases before its norms, so each moves into the norm's running mean.
    for key in [key for key in state if re.fullmatch(r"value_encoder\..*(conv\d|downsample\.0)\.bias", key)]:
        mean_key = key.replace("conv", "bn").replace("downsample.0", "downsample.1").replace("bias", "running_mean")
        state[mean_key] = state[mean_key] - state.pop(key)
    # Older checkpoints lack the input channel for the other objects' masks.
    stem = state["value_encoder.conv1.weight"]
    state["value_encoder.conv1.weight"] = F.pad(stem, (0, 0, 0, 0, 0, 5 - stem.shape[1]))
    for block, channels in _OBJECT_CHANNELS.items():
        for conv in (f"{block}.shortcut", f"{block}.conv1"):
            weight = state[f"{conv}.weight"]
            state[f"{conv}.weight"], state[f"{conv}_frame.weight"] = weight[:, :channels], weight[:, channels:]
    return state


def _rename_original_key(key: str) -> str:
    prefix = next((prefix for prefix in _ORIGINAL_PREFIXES if key.startswith(f"{prefix}.")), None)
    return key if prefix is None else _ORIGINAL_PREFIXES[prefix] + key.removeprefix(prefix)
