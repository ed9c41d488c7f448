"""A recipe's checkpoints: they are written atomically, hold the best weights, and resume only under that recipe."""

import io
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, override

import torch

from surgseg.models import SegmentationModel
from surgseg.models.calibration import StateDict
from surgseg.models.callbacks import CalibrationCallback, calibrate_state, find_callback
from surgseg.models.introspection import get_architecture_name
from surgseg.models.serialization import extract_saved_model, load_tensors
from surgseg.utils.files import write_atomically
from surgseg.utils.lightning import pl

MONITORED_METRIC = "val/iou"
_RECIPE_KEY = "surgseg_recipe"


def check_recipe_unchanged(
    recorded: Mapping[str, object],
    current: Mapping[str, object],
    path: Path,
    remedy: str,
    ignored: Collection[str] = (),
) -> None:
    """Compare a recipe with the settings that an existing checkpoint or model was trained with.

    Args:
        recorded: The earlier settings, by dotted name. Settings that it lacks, as from an older release, are free.
        current: The recipe's settings. One that it lacks counts as `None`.
        path: The checkpoint or model directory, for the error message.
        remedy: The error message's last sentence.
        ignored: The names of the settings that may change.

    Raises:
        ValueError: If a setting differs.
    """
    for name, value in recorded.items():
        if name not in ignored and current.get(name) != value:
            raise ValueError(
                f"{path} was trained with {name} {value}, but the recipe has {current.get(name)}. {remedy}"
            )


class AtomicCheckpointIO(pl.plugins.TorchCheckpointIO):
    """Stages a checkpoint beside its path. Lightning moves it from the temporary directory, which may not be atomic."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        torch.save(checkpoint, serialized := io.BytesIO())  # When it writes a file, torch hides an OSError's cause.
        with write_atomically(Path(path)) as staged_path:
            staged_path.write_bytes(serialized.getbuffer())


class RecipeGuard(pl.Callback):
    """Stores a recipe's settings in each checkpoint, to be compared before one is resumed.

    Args:
        settings: The settings that a resumed run must have unchanged, besides the model's own.
    """

    def __init__(self, settings: Mapping[str, str]) -> None:
        self.settings = dict(settings)

    @override
    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_RECIPE_KEY] = self.settings

    def check_checkpoint(self, path: Path, model: SegmentationModel) -> None:
        """Raise a `ValueError` unless a checkpoint is of this model and this recipe.

        Args:
            path: The checkpoint.
            model: The recipe's model.
        """
        checkpoint = load_tensors(path)
        saved = extract_saved_model(checkpoint, path)
        class_name = saved.architecture.rpartition("/")[2]
        recorded = {"architecture": class_name, **saved.config, **checkpoint.get(_RECIPE_KEY, {})}
        current = {"architecture": get_architecture_name(type(model)), **model.config, **self.settings}
        remedy = "Revert that to resume; or choose another --out, and pass the checkpoint as --model.name."
        check_recipe_unchanged(recorded, current, path, remedy)


class BestWeights(pl.Callback):
    """Keeps the weights with the best validation IoU. Checkpoints hold them too, for a resumed run.

    Attributes:
        score: The best IoU, or `None` before the first validation of trained weights.
        step: The step that it was reached at.
        last_validated_step: The step of the latest validation.
    """

    def __init__(self) -> None:
        self.score: float | None = None
        self.step = self.last_validated_step = 0
        self._weights: StateDict = {}

    def restore(self, model: SegmentationModel) -> None:
        """Load the best weights, with their calibration.

        Args:
            model: The trained model.
        """
        model.load_state_dict(calibrate_state(model, self._weights))

    @override
    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.sanity_checking or MONITORED_METRIC not in trainer.callback_metrics:
            return
        self.last_validated_step = trainer.global_step
        is_trained = trainer.global_step > 0 or pl_module.has_trained_head
        score = float(trainer.callback_metrics[MONITORED_METRIC])
        if is_trained and (self.score is None or score >= self.score):
            self.score, self.step = score, trainer.global_step
            self._weights = {name: tensor.to("cpu", copy=True) for name, tensor in pl_module.state_dict().items()}

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # The last step's weights are calibrated in the model itself.
        callback = find_callback(trainer, CalibrationCallback)
        if callback and self._weights and self.step != trainer.global_step:
            self._weights = calibrate_state(pl_module, self._weights, callback.get_samples(pl_module))

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "step": self.step, "weights": self._weights}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.score, self.step, self._weights = state_dict["score"], state_dict["step"], state_dict["weights"]
