"""The callbacks that every model adds to its Trainer, and the optional `LogOverlays`.

A model's own Lightning hooks stay empty, so a subclass may override them without calling `super()`. The model imports
this module, so models are typed as `Any` here.
"""

import pickle
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from surgseg.media.drawing import show_overlay
from surgseg.models.batch import Batch, ClipBatch, get_images
from surgseg.models.calibration import (
    Calibration,
    CalibrationSampleBuffer,
    StateDict,
    compute_checksum,
    drop_stale_statistics,
    is_calibrated,
    replace_statistics,
    select_entries,
)
from surgseg.models.introspection import clone_model, remove_compile_prefix
from surgseg.models.masks import AmbiguousMaskCheck
from surgseg.models.preprocessing import resize_images
from surgseg.nets.layers import is_batch_norm
from surgseg.utils.lightning import pl


def get_running_trainer(model: pl.LightningModule) -> pl.Trainer | None:
    """Find the Trainer that is running a model.

    Args:
        model: The model.

    Returns:
        The Trainer, or `None` outside a run and for a model within a user's own LightningModule.
    """
    try:
        trainer = model.trainer
    except RuntimeError:
        return None
    is_running = isinstance(trainer, pl.Trainer) and trainer.state.status == "running"
    return trainer if is_running and trainer.lightning_module is model else None


def find_callback[Callback: pl.Callback](trainer: Any, callback_type: type[Callback]) -> Callback | None:
    """Find a Trainer's callback by its type.

    Args:
        trainer: A Trainer, or `None`.
        callback_type: The callback's class.

    Returns:
        The first such callback, if any.
    """
    callbacks = trainer.callbacks if trainer else ()
    return next((callback for callback in callbacks if isinstance(callback, callback_type)), None)


def calibrate_state(model: Any, state: StateDict, samples: CalibrationSampleBuffer | None = None) -> StateDict:
    """Bring a state dict's statistics in line with its own weights, which may be a callback's average.

    Args:
        model: A model of that architecture. It is not changed; its statistics are reused if its weights are the same.
        state: The state dict.
        samples: Training frames. Without any, stale statistics are dropped.

    Returns:
        A new state dict in the stored form; see `drop_stale_statistics`.
    """
    if not is_calibrated(state):
        if int(model.calibration.checksum) == compute_checksum(state):
            state = replace_statistics(state, model.state_dict())
        elif samples and samples.sample_count:
            clone = _clone_with_state(model, state)
            clone.calibrate(samples)
            state = replace_statistics(state, clone.state_dict())
    return drop_stale_statistics(state)


def _clone_with_state(model: Any, state: StateDict) -> Any:
    clone = clone_model(model)
    clone.load_state_dict(remove_compile_prefix(state))
    return clone


class CalibrationCallback(pl.Callback):
    """Samples the training batches, and from them measures a model's int8 ranges, OOD statistics and references.

    Every model adds this callback by itself. Add it to the Trainer for models within a LightningModule of your own.

    The model is calibrated when training ends. A checkpoint is calibrated when it is written, unless the last
    calibration is too recent to be worth its cost again. Then it is written without ranges and OOD statistics, and is
    completed when training ends or is interrupted, if its `ModelCheckpoint` has kept it.

    Args:
        min_sample_interval: The number of training samples between two calibrations for checkpoints.
    """

    def __init__(self, min_sample_interval: int = 512) -> None:
        self.min_sample_interval = min_sample_interval
        self._reset()

    def _reset(self) -> None:
        self._samples: dict[Any, CalibrationSampleBuffer] = defaultdict(CalibrationSampleBuffer)
        self._calibrated_sample_counts: dict[Any, int] = defaultdict(int)
        self._checkpoint_paths: set[str] = set()
        self._is_training = False

    def get_samples(self, model: Any) -> CalibrationSampleBuffer:
        """Get the samples of the current run.

        Args:
            model: The model that is being trained.

        Returns:
            Its samples, which are released when the run ends.
        """
        return self._samples[model]

    def update_checkpoint(self, trainer: pl.Trainer, model: Any, state: StateDict) -> StateDict:
        """Calibrate a state dict for a checkpoint, or drop its statistics until training ends.

        Args:
            trainer: The running Trainer.
            model: The model that is being trained.
            state: Its part of the checkpoint.

        Returns:
            The state dict to store.
        """
        self._collect_checkpoint_paths(trainer)
        samples = self._samples[model]
        is_due = samples.sample_count - self._calibrated_sample_counts[model] >= self.min_sample_interval
        # Only files that a ModelCheckpoint names, and that are written synchronously, can be completed later.
        is_rewritable = isinstance(trainer.strategy.checkpoint_io, pl.plugins.TorchCheckpointIO)
        if is_due or not (self._is_training and is_rewritable and self._checkpoint_paths):
            self._calibrated_sample_counts[model] = samples.sample_count
            return calibrate_state(model, state, samples)
        if model.has_references and samples.sample_count and not is_calibrated(state):
            clone = _clone_with_state(model, state)
            clone.update_references(samples.get_frames(clone.device))
            state = replace_statistics(state, clone.state_dict())
        return drop_stale_statistics(state)

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._reset()
        self._is_training = True
        self._samples.update({model: CalibrationSampleBuffer() for model in _find_models(pl_module).values()})

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        for model, samples in self._samples.items():
            if (clips := _read_samples(model, batch)) is None:
                continue
            is_first_batch = not samples.sample_count
            samples.add(clips)
            if is_first_batch and model.has_references and not model.references.filled:
                model.update_references(samples.get_frames(model.device))

    @override
    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._update_references()

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._update_references()

    @override
    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Lightning skips this hook for weights-only checkpoints, so a top-level model calls `update_checkpoint` itself.
        for prefix, model in _find_models(pl_module).items():
            if prefix:
                state = self.update_checkpoint(trainer, model, select_entries(checkpoint["state_dict"], prefix))
                _replace_entries(checkpoint, prefix, state)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish(trainer, pl_module)
        trainer.strategy.barrier()  # Another rank may load a checkpoint next.

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        try:
            if self._is_training:
                self._finish(trainer, pl_module)
        except Exception as error:  # It must not hide `exception`, whose cause it may share.
            warnings.warn(f"The interrupted run was not calibrated: {error!r}", stacklevel=2)
        self._reset()

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._reset()

    def _update_references(self) -> None:
        # Memory tokens are meaningful only to the weights that encoded them, so training needs current ones.
        for model, samples in self._samples.items():
            if model.has_references and samples.sample_count and not is_calibrated(model.state_dict()):
                model.update_references(samples.get_frames(model.device))

    def _collect_checkpoint_paths(self, trainer: pl.Trainer) -> None:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, pl.callbacks.ModelCheckpoint):
                paths = {callback.best_model_path, callback.last_model_path, *callback.best_k_models}
                self._checkpoint_paths |= paths - {""}

    def _finish(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._is_training = False
        for model, samples in self._samples.items():
            if not is_calibrated(model.state_dict()):
                model.calibrate(samples)
        self._collect_checkpoint_paths(trainer)
        if trainer.is_global_zero and isinstance(trainer.strategy.checkpoint_io, pl.plugins.TorchCheckpointIO):
            for path in sorted(self._checkpoint_paths):
                if not Path(path).is_symlink():  # `save_last="link"` points to another of these files.
                    self._complete_checkpoint(trainer, pl_module, path)

    def _complete_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, path: str) -> None:
        try:
            checkpoint = trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=True)
        except FileNotFoundError:  # Its ModelCheckpoint has deleted it.
            return
        except pickle.UnpicklingError:
            warnings.warn(f"{path} holds Python objects, so it is not reopened for calibration.", stacklevel=2)
            return
        is_changed = False
        for prefix, model in _find_models(pl_module).items():
            state, samples = select_entries(checkpoint["state_dict"], prefix), self._samples[model]
            if samples.sample_count and not is_calibrated(state):
                _replace_entries(checkpoint, prefix, calibrate_state(model, state, samples))
                is_changed = True
        if is_changed:
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path)


def _find_models(pl_module: pl.LightningModule) -> dict[str, Any]:
    # By the prefix of their state-dict keys.
    return {
        f"{name}." if name else "": module
        for name, module in pl_module.named_modules()
        if isinstance(module, pl.LightningModule) and isinstance(getattr(module, "calibration", None), Calibration)
    }


def _replace_entries(checkpoint: dict[str, Any], prefix: str, state: StateDict) -> None:
    others = {key: tensor for key, tensor in checkpoint["state_dict"].items() if not key.startswith(prefix)}
    checkpoint["state_dict"] = others | {prefix + key: tensor for key, tensor in state.items()}


def _read_samples(model: Any, batch: Batch) -> ClipBatch | None:
    # A user's own training step may take other targets or images. Otherwise the step raises the same error.
    with suppress(ValueError):
        return model.convert_batch(batch)
    with suppress(ValueError):
        return ClipBatch.from_unlabelled(model.preprocess(get_images(batch)), len(model.classes))
    return None


class LoopCallback(pl.Callback):
    """Prepares a model for `fit`, checks its masks over whole epochs, and logs its validation and test metrics.

    Attributes:
        mask_check: The masks that the model has read in the current run.
    """

    def __init__(self) -> None:
        self.mask_check = AmbiguousMaskCheck()

    @override
    def setup(self, trainer: pl.Trainer, pl_module: Any, stage: str) -> None:
        self.mask_check = AmbiguousMaskCheck()
        if stage != "fit":
            return
        pl_module.to(memory_format=torch.channels_last).apply_freezing()
        if not pl_module.training:  # As after loading. Lightning itself leaves the mode as it is.
            norms = [module for module in pl_module.modules() if is_batch_norm(module) and module.affine]
            frozen_norms = [norm for norm in norms if not (norm.training or norm.weight.requires_grad)]
            pl_module.train()
            for norm in frozen_norms:
                norm.eval()

    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.apply_freezing()  # For the layers that `setup` or `configure_model` added.

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check_masks(trainer)

    @override
    def on_validation_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.evaluation_metrics.clear()

    @override
    def on_test_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.evaluation_metrics.clear()

    @override
    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._check_masks(trainer)
        _log_metrics(pl_module, "val")

    @override
    def on_test_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check_masks(trainer)
        _log_metrics(pl_module, "test")

    def _check_masks(self, trainer: pl.Trainer) -> None:
        self.mask_check.has_class = trainer.strategy.reduce_boolean_decision(self.mask_check.has_class, all=False)
        self.mask_check.raise_if_ambiguous()


def _log_metrics(model: Any, stage: str) -> None:
    for index, metrics in model.evaluation_metrics.items():
        suffix = f"/dataloader_idx_{index}" if len(model.evaluation_metrics) > 1 else ""
        for name, value in metrics.compute().items():
            model.log(
                f"{stage}/{name}{suffix}",
                value,
                prog_bar=name == "iou",
                sync_dist=True,
                reduce_fx="max",  # The values are already reduced over all devices, so this leaves them exact.
                add_dataloader_idx=False,
            )
    model.evaluation_metrics.clear()


class LogOverlays(pl.Callback):
    """Logs validation frames with their predicted masks to the Trainer's `WandbLogger`.

    The images show patient video, so no model adds this callback by itself.

    Args:
        count: The number of validation batches whose first frame is logged.
    """

    def __init__(self, count: int = 4) -> None:
        self.count = count

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not any(isinstance(logger, pl.loggers.WandbLogger) for logger in trainer.loggers):
            raise ValueError("LogOverlays needs a WandbLogger; pass one to the Trainer.")

    @override
    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx >= self.count or trainer.sanity_checking:
            return
        if not ("" in _find_models(pl_module) and isinstance(outputs, Tensor)):
            raise TypeError("LogOverlays needs a surgseg model whose validation_step returns the masks.")
        frame = resize_images(pl_module.convert_batch(batch).pixels[:1, -1], outputs.shape[-2:])[0]
        overlay = show_overlay(frame.clamp(0, 255).byte(), dict(zip(pl_module.classes, outputs[0], strict=True)))
        for logger in trainer.loggers:
            if isinstance(logger, pl.loggers.WandbLogger):
                logger.log_image(f"val/overlay {batch_idx}", [overlay])
