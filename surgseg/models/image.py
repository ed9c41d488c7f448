"""The base of semantic segmentation models, which segment one frame at a time."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, override

from torch import Tensor, nn

from surgseg.metrics.losses import MISS_WEIGHT
from surgseg.models.base import SegmentationModel
from surgseg.models.batch import Batch, ClipBatch
from surgseg.models.class_groups import ClassGroupNames, ClassGroups, mask_regrouped_classes, select_complete_groups
from surgseg.models.optimization import limit_rate_factor
from surgseg.models.serialization import CHECKPOINT_KEY, SavedModel
from surgseg.nets.layers import crop_evenly, pad_evenly

_MAX_DECODER_RATE_FACTOR = 10.0
_MAX_DECODER_RATE = 3e-3


class ImageModel(SegmentationModel):
    """A subclass sets `self.net`, which has an `encoder` and maps normalized images to `num_outputs` logits.

    Each frame of a clip is treated as an independent image.

    Args:
        *args: Arguments of `SegmentationModel`.
        class_groups: Groups of mutually exclusive classes that partition another class, as in
            `{"instrument": [["shaft", "jaws"], ["grasper", "hook"]]}`. Each is consecutive in `classes`.
        **kwargs: Arguments of `SegmentationModel`.
    """

    head: ClassVar[str] = "head"
    """The name, within `net`, of the last convolution."""
    stride: ClassVar[int] = 32
    """Images are padded to a multiple of this."""

    def __init__(self, *args: Any, class_groups: ClassGroupNames | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if class_groups and self.exclusive:
            raise ValueError("class_groups requires exclusive=False, as the members of a group overlap their parent.")
        self.class_groups = ClassGroups(self.classes, class_groups or {})

    @property
    @override
    def config(self) -> dict[str, Any]:
        return {name: value for name, value in super().config.items() if name != "class_groups" or value}

    @classmethod
    @override
    def from_saved(cls, saved: SavedModel, **options: Any) -> Self:
        saved_groups, saved_classes = saved.config.get("class_groups") or {}, saved.config.get("classes")
        if not saved_classes or not (saved_groups or options.get("class_groups")):
            return super().from_saved(saved, **options)
        classes = options.setdefault("classes", saved_classes)
        kept_groups = {} if options.get("exclusive") else select_complete_groups(saved_groups, classes)
        groups = options.setdefault("class_groups", kept_groups) or {}
        trained_classes = mask_regrouped_classes(saved_classes, saved_groups, groups)
        return super().from_saved(saved._replace(config=saved.config | {"classes": trained_classes}), **options)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.class_groups:  # `load_from_checkpoint` overwrites the hyperparameters with its keyword arguments.
            checkpoint[CHECKPOINT_KEY]["class_groups"] = self.config.get("class_groups")

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if metadata := checkpoint.get(CHECKPOINT_KEY):
            saved_groups, groups = metadata.get("class_groups") or {}, self.config.get("class_groups") or {}
            metadata["classes"] = mask_regrouped_classes(metadata.get("classes", self.classes), saved_groups, groups)
        super().on_load_checkpoint(checkpoint)

    @property
    def num_outputs(self) -> int:
        """The number of logit channels, which includes the background if the model is exclusive."""
        return len(self.classes) + self.exclusive

    @override
    def get_encoders(self) -> list[nn.Module]:
        return [self.net.encoder]

    @override
    def get_class_tensor_keys(self) -> list[str]:
        return [f"net.{self.head}.weight", f"net.{self.head}.bias"]

    @classmethod
    @override
    def get_new_class_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        # A trained decoder passes on little but its own classes, so it must change nearly as fast as the head.
        factor = min(_MAX_DECODER_RATE_FACTOR, settings.get("head_rate_factor", 1.0))
        decoder_rate_factor = limit_rate_factor(factor, settings, _MAX_DECODER_RATE)
        return {"decoder_rate_factor": decoder_rate_factor, "miss_weight": MISS_WEIGHT}

    @override
    def logits(self, pixels: Tensor) -> Tensor:
        padded = pad_evenly(self.normalize(pixels), self.stride)
        return crop_evenly(self.net(padded), pixels.shape[-2:])

    @override
    def compute_scores(self, logits: Tensor) -> Tensor:
        return self.class_groups.compute_scores(logits) if self.class_groups else super().compute_scores(logits)

    @override
    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        groups = self.class_groups
        return groups.compute_probabilities(logits) if groups else super()._compute_probabilities(logits)

    @override
    def convert_batch(self, batch: Batch) -> ClipBatch:
        clips = super().convert_batch(batch)
        return clips._replace(masks=self.class_groups.fill_parents(clips.masks)) if self.class_groups else clips

    @override
    def compute_mask_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        if not (groups := self.class_groups):
            return super().compute_mask_loss(logits, masks)
        if self.loss is not None:  # It expects one independent logit per class.
            return super().compute_mask_loss(groups.compute_scores(logits), masks)
        loss = super().compute_mask_loss(groups.select_independent(logits), groups.select_independent(masks))
        return loss + groups.compute_loss(logits, masks)

    @override
    def shared_step(self, clips: ClipBatch) -> tuple[Tensor, Tensor]:
        logits = self.logits(clips.pixels.flatten(0, 1))
        loss = self.compute_mask_loss(logits, clips.masks.flatten(0, 1))
        return loss, logits.detach().unflatten(0, (-1, clips.length))
