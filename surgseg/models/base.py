"""The base class of all models: inference, training, evaluation, calibration and serialization."""

import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, override

import numpy as np
import torch
from torch import Tensor, distributed, nn

from surgseg.media.arrays import ANY_CLASS, FrameScale, Mask, as_rgb, convert_scores_to_masks
from surgseg.metrics.losses import MISS_WEIGHT, any_class_loss, dice_loss
from surgseg.metrics.overlap import SegmentationMetrics
from surgseg.models import calibration, introspection, loading, serialization
from surgseg.models.batch import Batch, ClipBatch, SampleFormat, get_images, is_native_batch, to_clip_batch
from surgseg.models.calibration import Calibration, CalibrationSampleBuffer, OODStatistics
from surgseg.models.callbacks import (
    CalibrationCallback,
    LoopCallback,
    calibrate_state,
    find_callback,
    get_running_trainer,
)
from surgseg.models.introspection import class_only_method
from surgseg.models.masks import AmbiguousMaskCheck, Loss, apply_custom_loss, compute_coverage
from surgseg.models.optimization import WarmupAndDecay, build_optimizer
from surgseg.models.preprocessing import Normalization, resize_images, to_input_batch, to_pixels
from surgseg.models.serialization import CHECKPOINT_KEY, SavedModel
from surgseg.nets import layers
from surgseg.utils.lightning import describe_package_conflict, pl
from surgseg.zoo import FORMAT_VERSION, locate_model


class SegmentationModel(introspection.ConfigNamesMixin, pl.LightningModule, ABC):
    """The base of all models. It trains on batches of `(image, mask)`, as a tuple or a dictionary.

    Args:
        classes: The class names, without the background.
        exclusive: Whether a pixel belongs to at most one class. If not, masks may overlap.
        short_side: Frames are resized so that their shorter side is near this. `None` keeps their size.
        freeze_encoder: Whether to fix the encoder's weights and its norms' statistics.
        optimizer: A timm optimizer name, such as `adamw`, `adam` or `muon`.
        learning_rate: The peak learning rate.
        weight_decay: The weight decay of all parameters but biases and norms.
        schedule: `decay` warms up, holds, then falls linearly to zero at the end of the run.
        freeze_norms: Whether to fix the statistics of all batch norms.
        head_rate_factor: The last layer's learning rate, as a multiple of the encoder's.
        loss: Called as `loss(logits, target)`, in place of the architecture's own. It is not saved.
        normalized: Whether float images are normalized with ImageNet's mean and std, instead of from 0 to 1.
        ignore_index: The value of unlabelled pixels in your masks. By default 255.
        decoder_rate_factor: The learning rate between the encoder and the last layer, as a multiple of the encoder's.
        miss_weight: The loss weight of a missed class, however small, for `dinov2`, DeepLabV3+ and the baselines.

    Attributes:
        terms: The terms of use, which a model inherits from the models that it was made from.
        has_trained_head: Whether it was loaded with trained weights for every class.
    """

    architecture: ClassVar[str]
    size_multiple: ClassVar[int] = 1
    """The network's input sides must be multiples of this."""
    has_references: ClassVar[bool] = False
    """Whether it is a memory network, which carries encoded training frames."""
    averages_mirror = False
    """Whether, in eval mode, it averages over each frame and its mirror image."""
    net: Any

    def __init__(
        self,
        classes: Sequence[str] = ("instrument",),
        exclusive: bool = False,
        short_side: int | None = 480,
        freeze_encoder: bool = False,
        optimizer: str = "adamw",
        learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        schedule: Literal["decay", "constant"] = "decay",
        freeze_norms: bool = False,
        head_rate_factor: float = 1.0,
        loss: Loss | None = None,
        normalized: bool = False,
        ignore_index: int | None = None,
        decoder_rate_factor: float = 1.0,
        miss_weight: float = MISS_WEIGHT,
    ) -> None:
        super().__init__()
        names = [] if isinstance(classes, str | int) else [str(name) for name in classes]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"classes must be a list of distinct names, such as ['shaft', 'jaws']; got {classes!r}.")
        if conflict := describe_package_conflict():
            warnings.warn(conflict, stacklevel=1)
        with warnings.catch_warnings(action="ignore"):  # About modules among the arguments, which are not saved.
            self.save_hyperparameters(ignore="loss")
        # Lightning also collects the arguments of a LightningModule whose constructor is creating this one.
        for name in self.hparams.keys() - introspection.get_argument_names(type(self)):
            del self.hparams[name]
        self.classes, self.exclusive, self.short_side = names, exclusive, short_side
        self.hparams.update(self.config)
        self.terms, self.has_trained_head = "", False
        if loss is not None or not hasattr(self, "loss"):  # A subclass may define it as a method.
            self.loss = loss
        self.calibration, self.scenes, self.normalization = Calibration(), OODStatistics(), Normalization()
        self.evaluation_metrics: dict[int, SegmentationMetrics] = {}  # By loader index, during an evaluation loop.
        self.register_load_state_dict_pre_hook(loading.complete_loaded_state)

    # What an architecture defines

    @abstractmethod
    def get_encoders(self) -> list[nn.Module]:
        """Return the modules that `freeze_encoder` freezes. The first one takes the image."""

    @abstractmethod
    def get_class_tensor_keys(self) -> list[str]:
        """Return the state-dict keys of the tensors that have rows for each class, after any for the background."""

    @abstractmethod
    def logits(self, pixels: Tensor) -> Tensor:
        """Compute single-frame logits.

        Args:
            pixels: RGB images (B, 3, H, W) from 0 to 255, at the input size.

        Returns:
            Logits (B, C, h, w), one channel per class. An exclusive model has the background's channel first.
        """

    @abstractmethod
    def shared_step(self, clips: ClipBatch) -> tuple[Tensor, Tensor]:
        """Run a training, validation or test batch.

        Args:
            clips: The batch, as from `read_batch`.

        Returns:
            The loss, and the detached logits (B, T, C, h, w) of the last T frames, which are those to evaluate.
        """

    def default_loss(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Compute the architecture's own loss, which applies unless `loss` is set.

        Args:
            logits: Logits (B, C, h, w).
            targets: The covered fraction (B, classes, h, w) of each cell.
            weights: The labelled fraction of each cell, in the same shape.

        Returns:
            A scalar.
        """
        return dice_loss(logits, targets, weights, self.hparams["miss_weight"])

    @classmethod
    def get_new_class_settings(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Get the settings for fine-tuning a trained model on a class that it lacks.

        Args:
            settings: The trained model's hyperparameters.

        Returns:
            Those that change.
        """
        return {}

    def init_class_tensor(self, key: str) -> Tensor:
        """Initialize the rows from which a trained model's new classes start.

        Args:
            key: One of `get_class_tensor_keys`.

        Returns:
            A new tensor for that key.
        """
        return self.state_dict()[key].clone()

    def extract_features(self, normalized: Tensor) -> list[Tensor]:
        """Run the encoder.

        Args:
            normalized: Images (B, 3, H, W), as from `normalize`.

        Returns:
            Feature maps (B, C, h, w), from fine to coarse.
        """
        feature_maps = self.get_encoders()[0](normalized)
        return [feature_maps] if isinstance(feature_maps, Tensor) else list(feature_maps)

    def run_all_layers(self, frame: ClipBatch) -> Tensor:
        """Pass a frame through every layer that inference uses.

        Args:
            frame: A batch of one clip of one frame.

        Returns:
            The last layer's output.
        """
        return self.logits(frame.pixels[:, 0])

    def update_references(self, frames: Sequence[ClipBatch]) -> None:
        """Encode training frames as a memory network's references. Other models have none.

        Args:
            frames: Batches of one clip of one frame.
        """

    def get_inference_settings(self) -> dict[str, Any]:
        """Return the attributes that inference reads besides the network."""
        return {name: getattr(self, name) for name in ("classes", "exclusive", "frame_scale", "averages_mirror")}

    # Inference

    @property
    def encoder(self) -> nn.Module:
        """The backbone: a timm feature extractor with `feature_info`, if the architecture has one."""
        if (assigned := dict(self.named_children()).get("encoder")) is not None:  # A subclass's `self.encoder`.
            return assigned
        encoder = self.get_encoders()[0]
        return next((module for module in encoder.modules() if hasattr(module, "feature_info")), encoder)

    @property
    def frame_scale(self) -> FrameScale:
        """The rule that maps a frame's size to the input size."""
        return FrameScale(self.short_side, self.size_multiple)

    def forward(self, images: Tensor) -> Tensor:
        """Segment each frame on its own.

        Args:
            images: RGB frames (B, 3, H, W) or clips (B, T, 3, H, W) of any size: uint8, or floats from 0 to 1.

        Returns:
            Scores (B, classes, H, W) or (B, T, classes, H, W), which are positive where a class is.
        """
        logits, shape = self._compute_logits_and_shape(images)
        return resize_images(self.compute_scores(logits), shape[-2:]).reshape(shape)

    def predict(self, images: Tensor) -> Tensor:
        """Run `forward` in eval mode and without gradients.

        Args:
            images: Frames or clips, as for `forward`.

        Returns:
            The scores of `forward`.
        """
        with self.eval_mode():
            return self(images)

    def probabilities(self, images: Tensor) -> Tensor:
        """Compute each class's probability.

        Args:
            images: Frames or clips, as for `forward`.

        Returns:
            Values from 0 to 1, in the shape of the scores of `forward`.
        """
        logits, shape = self._compute_logits_and_shape(images)
        return self._compute_probabilities(resize_images(logits, shape[-2:])).reshape(shape)

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)[:, 1:] if self.exclusive else logits.sigmoid()

    def features(self, images: Tensor) -> list[Tensor]:
        """Compute the encoder's feature maps.

        Args:
            images: Frames or clips, as for `forward`.

        Returns:
            Feature maps (B, C, h, w), from fine to coarse.
        """
        return self.extract_features(self.normalize(self.preprocess(images)))

    def segment(self, image: Any, bgr: bool = False) -> dict[str, Mask]:
        """Segment one image. For video, `Tracker` is faster.

        Args:
            image: A Pillow image, or an array or tensor of uint8 or of floats from 0 to 1.
            bgr: Whether the channels are in OpenCV's order.

        Returns:
            A boolean mask (H, W) for each class name.
        """
        rgb = as_rgb(image, bgr)
        scores = self.predict(to_input_batch(rgb, self.frame_scale, self.device))[0].float().cpu().numpy()
        return dict(zip(self.classes, convert_scores_to_masks(scores, rgb.shape[:2]), strict=True))

    def preprocess(self, images: Tensor) -> Tensor:
        """Validate and resize images.

        Args:
            images: Frames or clips, as for `forward`.

        Returns:
            All frames as pixels (N, 3, H, W) from 0 to 255, at the input size.
        """
        return self._resize_to_input(to_pixels(images, self.hparams["normalized"]))

    def normalize(self, pixels: Tensor) -> Tensor:
        """Apply the encoder's mean and standard deviation.

        Args:
            pixels: RGB images (B, 3, H, W) from 0 to 255.

        Returns:
            The network's input, in the channels-last memory format.
        """
        return self.normalization(pixels)

    def adopt_normalization(self, encoder_name: str) -> None:
        """Take the mean and standard deviation of `encoder`, if it has pretrained weights.

        Args:
            encoder_name: The timm name that `encoder` was created with.
        """
        if layers.is_pretrained(encoder_name):
            config: Any = next(m.pretrained_cfg for m in self.encoder.modules() if hasattr(m, "pretrained_cfg"))
            self.normalization.set_statistics(*(np.broadcast_to(config[key], 3).tolist() for key in ("mean", "std")))

    def compute_scores(self, logits: Tensor) -> Tensor:
        """Convert logits to scores.

        Args:
            logits: Logits (B, C, h, w).

        Returns:
            Scores (B, classes, h, w), which are positive where a class is.
        """
        return layers.compute_margins(logits) if self.exclusive else logits

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Enter eval mode without gradients, and afterwards restore each submodule's mode."""
        modes = {module: module.training for module in self.modules()}
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def _compute_logits_and_shape(self, images: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        pixels = to_pixels(images, self.hparams["normalized"])
        return self.logits(self._resize_to_input(pixels)), (*pixels.shape[:-3], len(self.classes), *pixels.shape[-2:])

    def _resize_to_input(self, pixels: Tensor) -> Tensor:
        height, width = map(int, pixels.shape[-2:])
        return resize_images(pixels.flatten(0, -4), self.frame_scale.compute_input_size((height, width)))

    # Training and evaluation

    @property
    def sample_format(self) -> SampleFormat:
        """What the model requires of a DataModule's samples."""
        return SampleFormat(self.classes, self.frame_scale)

    def convert_batch(self, batch: Batch) -> ClipBatch:
        """Convert a batch, taking 255 in its masks for unlabelled pixels unless `ignore_index` says otherwise.

        Args:
            batch: Any loader's batch.

        Returns:
            The batch as `shared_step` takes it.
        """
        settings = self.hparams
        return to_clip_batch(batch, self.classes, self.frame_scale, settings["normalized"], settings["ignore_index"])

    @torch.compiler.disable
    def read_batch(self, batch: Batch, mask_check: AmbiguousMaskCheck | None = None) -> ClipBatch:
        """Convert a batch, and reject masks that hold 255 and no class, unless `ignore_index` is set.

        Args:
            batch: Any loader's batch.
            mask_check: Collects the masks for a verdict on the whole data set. By default the running Trainer's,
                which judges each epoch. Without a Trainer, the batch is judged alone.

        Returns:
            The batch as `shared_step` takes it.
        """
        clips = self.convert_batch(batch)
        if self.hparams["ignore_index"] is None and not is_native_batch(batch):
            callback = find_callback(get_running_trainer(self), LoopCallback)
            data_set_check = mask_check or (callback.mask_check if callback else None)
            check = data_set_check or AmbiguousMaskCheck()
            check.update(clips.masks)
            if data_set_check is None:
                check.raise_if_ambiguous()
        return clips

    def compute_mask_loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Compute `loss` if it is set, and otherwise `default_loss`.

        Args:
            logits: Logits (B, C, h, w).
            masks: Masks (B, N, H, W) of 0, 1, `ANY_CLASS` and `IGNORE_INDEX`.

        Returns:
            A scalar.
        """
        if self.loss is not None:
            return apply_custom_loss(self.loss, logits, masks, self.exclusive)
        size = logits.shape[-2:]
        weights = compute_coverage(masks <= 1, size)
        targets = compute_coverage(masks == 1, size) / weights.clamp(min=1e-6)
        loss = self.default_loss(logits.float(), targets, weights)
        if self.exclusive:
            loss = loss + any_class_loss(logits.float(), compute_coverage(masks[:, :1] == ANY_CLASS, size))
        return loss

    def apply_freezing(self) -> None:
        """Apply `freeze_encoder` and `freeze_norms`.

        Our architectures call this when they are built. For a user's layers, loading, `train()` and `fit` call it.
        """
        if self.hparams["freeze_encoder"]:
            for encoder in self.get_encoders():
                layers.freeze_batch_norms(encoder.requires_grad_(False))
        if self.hparams["freeze_norms"]:
            layers.freeze_batch_norms(self)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if mode:
            self.apply_freezing()
        return self

    @override
    def add_module(self, name: str, module: nn.Module | None) -> None:
        # The conversions to and from SyncBatchNorm end by adding each converted child to its parent again.
        if module is not None:
            layers.restore_fused_activations(module)
        super().add_module(name, module)

    @override
    def configure_callbacks(self) -> list[pl.Callback]:
        callback_types = (LoopCallback, CalibrationCallback)
        return [kind() for kind in callback_types if find_callback(self.trainer, kind) is None]

    @override
    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self, self.hparams, self.get_class_tensor_keys(), self.get_encoders())
        total_steps = self.trainer.estimated_stepping_batches
        if self.hparams["schedule"] == "constant" or not 0 < total_steps < float("inf"):
            return optimizer
        scheduler = WarmupAndDecay(optimizer, total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @override
    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        clips = self.read_batch(batch)
        loss, _ = self.shared_step(clips)
        if get_running_trainer(self):
            self.log("train/loss", loss, prog_bar=True, batch_size=len(clips.pixels))
        return loss

    @override
    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Update the metrics.

        Args:
            batch: Any loader's batch.
            batch_idx: The batch's index.
            dataloader_idx: The loader's index. Each loader has its own metrics.

        Returns:
            The predicted masks (B, classes, H, W) of each clip's last frame.
        """
        clips = self.read_batch(batch)
        loss, logits = self.shared_step(clips)
        frame_count = logits.shape[1]
        targets = clips.masks[:, -frame_count:].flatten(0, 1)
        masks = resize_images(self.compute_scores(logits.flatten(0, 1)), targets.shape[-2:]) > 0
        if dataloader_idx not in self.evaluation_metrics:
            self.evaluation_metrics[dataloader_idx] = SegmentationMetrics(self.classes, clips.protocol, self.device)
        groups = [group for group in clips.groups for _ in range(frame_count)]
        self.evaluation_metrics[dataloader_idx].update(masks, targets, loss, groups)
        return masks[frame_count - 1 :: frame_count]

    @override
    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    @override
    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(get_images(batch))

    # Calibration

    def calibrate(self, samples: CalibrationSampleBuffer) -> None:
        """Measure the references, the int8 ranges and the out-of-distribution statistics for the current weights.

        Args:
            samples: Training frames. Without any, stale ranges and statistics are dropped.
        """
        calibration.measure_statistics(self, samples.get_frames(self.device), samples.get_ood_samples())

    def calibrate_on(self, images: Iterable[Any]) -> None:
        """Measure the activation ranges for int8 quantization, which CPUs run faster.

        A Trainer does this by itself. It is for weights that come from elsewhere.

        Args:
            images: A few typical frames, as `segment` takes them.
        """
        calibration.clear_stale_statistics(self)
        batches = (to_input_batch(image, self.frame_scale, self.device) for image in images)
        calibration.measure_ranges(self, (ClipBatch.from_unlabelled(pixels, len(self.classes)) for pixels in batches))

    def copy_for_inference(self) -> Self:
        """Return an independent, uncompiled copy in eval mode, without stale ranges or OOD statistics.

        During `Trainer.fit`, the copy is calibrated on the run's samples.
        """
        clone = introspection.clone_model(self).eval().to(memory_format=torch.channels_last)
        if not calibration.is_calibrated(clone.state_dict()):
            callback = find_callback(get_running_trainer(self), CalibrationCallback)
            clone.calibrate(callback.get_samples(self) if callback else CalibrationSampleBuffer())
        return clone

    # Serialization

    @property
    def config(self) -> dict[str, Any]:
        """The constructor arguments that rebuild the model, without downloading anything."""
        current = {**self.hparams, "classes": self.classes, "short_side": self.short_side}
        config = introspection.select_serializable({k: v for k, v in current.items() if k in self.config_names})
        encoders = serialization.get_encoder_arguments(config)
        return config | {argument: layers.get_timm_architecture(name) for argument, name in encoders.items()}

    def inherit_terms(self, terms: str) -> None:
        """Add the terms of use of a model that this one was made from.

        Args:
            terms: That model's `terms`. Paragraphs that this model already has are not repeated.
        """
        paragraphs = dict.fromkeys(f"{self.terms}\n\n{terms}".split("\n\n"))
        self.terms = "\n\n".join(filter(None, paragraphs))

    def compute_fingerprint(self) -> str:
        """Return a hash of the settings and the weights, which tells a retrained model from one of the same name."""
        name = introspection.get_architecture_name(type(self))
        digest = hashlib.sha256(repr((name, sorted(self.config.items()))).encode())
        for key, tensor in self.state_dict().items():
            if key not in calibration.CHECKSUM_KEYS:
                digest.update(tensor.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def to_saved(self) -> SavedModel:
        """Return a copy of all that `from_saved` needs, without stale statistics."""
        state = calibration.drop_stale_statistics(self.copy_for_inference().state_dict())
        return SavedModel(loading.get_saved_architecture(self), self.config, state, self.terms)

    def save_pretrained(self, folder: str | Path, half: bool = False, overwrite: bool = False) -> None:
        """Write a directory that `create_model` loads: a card, and the weights as safetensors.

        In a distributed run only rank 0 writes. Any other rank that calls this returns once the model can be loaded.

        Args:
            folder: The output directory.
            half: Whether to store the weights in float16, at half the size.
            overwrite: Whether to replace a model that is already there.
        """
        if distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0:
            parameters = introspection.remove_compile_prefix(dict(self.named_parameters()))
            serialization.wait_for_model_directory(Path(folder), parameters)
        else:
            serialization.write_model_directory(Path(folder), self.to_saved(), half, overwrite)

    @classmethod
    def from_pretrained(cls, name: str | Path, **options: Any) -> Self:
        """Load a trained model as this class, which gives a subclass its base's weights.

        Args:
            name: A trained model, as for `create_model`.
            **options: Constructor arguments, which replace the saved ones.

        Returns:
            The model, in eval mode.
        """
        return cls.from_saved(serialization.read_saved_model(locate_model(name)), **options)

    @classmethod
    def from_saved(cls, saved: SavedModel, **options: Any) -> Self:
        """Rebuild a model. Only the rows of new classes, and what a subclass adds beside `net`, may be missing.

        Args:
            saved: The model's parts.
            **options: Constructor arguments, which replace the saved ones.

        Returns:
            The model, in eval mode.

        Raises:
            ValueError: If the saved settings or weights do not fit this class with `options`.
        """
        return loading.build_from_saved(cls, saved, options)

    @class_only_method
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Load a checkpoint. New `classes` reinitialize their rows and change the settings, as in `create_model`.

        Args:
            *args: Lightning's positional arguments, beginning with the checkpoint's path.
            **kwargs: Lightning's keyword arguments, and constructor arguments that replace the saved ones.

        Returns:
            The model, in eval mode.
        """
        model = super().load_from_checkpoint(*args, **kwargs)
        if not model.has_trained_head:
            settings = {k: v for k, v in model.get_new_class_settings(model.hparams).items() if k not in kwargs}
            if model.hparams["freeze_norms"] and not settings.get("freeze_norms", True):
                model = super().load_from_checkpoint(*args, **kwargs, freeze_norms=False)  # It changes the layers.
            model.hparams.update(settings)
        model.apply_freezing()
        return model.eval()

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self.config
        checkpoint[CHECKPOINT_KEY] = {
            "format_version": FORMAT_VERSION,
            "architecture": loading.get_saved_architecture(self),
            "classes": self.classes,
            "terms": self.terms,
        }
        if callback := find_callback(get_running_trainer(self), CalibrationCallback):
            checkpoint["state_dict"] = callback.update_checkpoint(self.trainer, self, checkpoint["state_dict"])
        else:
            checkpoint["state_dict"] = calibrate_state(self, checkpoint["state_dict"])

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        metadata = checkpoint.get(CHECKPOINT_KEY, {})
        self.inherit_terms(metadata.get("terms", ""))
        if get_running_trainer(self) is None:  # `load_from_checkpoint`, and not a Trainer that resumes.
            checkpoint["state_dict"] = loading.adapt_state(
                self, checkpoint["state_dict"], metadata.get("classes", self.classes)
            )
