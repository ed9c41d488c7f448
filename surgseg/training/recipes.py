"""Runs a recipe: LightningCLI over `create_model` and the DataModules."""

import signal
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from string import Template
from typing import TYPE_CHECKING, Any, Literal, override

import torch
import yaml
from torch import nn

from surgseg.data import SegmentationDataModule
from surgseg.models import SegmentationModel
from surgseg.models.calibration import is_calibrated
from surgseg.models.optimization import has_bfloat16
from surgseg.models.serialization import check_model_directory
from surgseg.registry import create_model, list_pretrained
from surgseg.training.calibration import derive
from surgseg.training.checkpoints import MONITORED_METRIC, AtomicCheckpointIO, BestWeights, RecipeGuard
from surgseg.utils.files import check_writable
from surgseg.utils.lightning import describe_package_conflict, pl

if TYPE_CHECKING:
    from pytorch_lightning import cli as lightning_cli
else:
    lightning_cli = import_module(f"{pl.__name__}.cli")  # Lightning does not import it by itself.

LAST_CHECKPOINT = "last.ckpt"
_FIXED_SETTING_PREFIXES = ("model.name", "model.loss", "data.", "seed_everything", "keep")
"""A resumed run must have these unchanged, besides the model's own. The Trainer's may change."""
_FREE_SETTINGS = ("data.init_args.num_workers",)


def create_recipe_model(
    name: str, options: dict[str, Any] | None = None, loss: nn.Module | None = None
) -> SegmentationModel:
    """Create the model of a recipe.

    Args:
        name: What to start from: an architecture, a zoo name, a model directory or a checkpoint.
        options: Arguments of the model's class.
        loss: A loss in place of the architecture's own.

    Returns:
        The model.
    """
    model = create_model(name, **(options or {}))
    if loss is not None:
        model.loss = loss
    return model


def run_recipe(command: str, arguments: Sequence[str]) -> dict[str, float]:
    """Run a LightningCLI subcommand.

    Args:
        command: `fit`, `validate` or `test`.
        arguments: Its command-line arguments.

    Returns:
        The metrics that were logged last.

    Raises:
        SystemExit: With the status 143 on SIGTERM, for which Lightning's own is 0.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")  # DDP needs sys.argv unchanged.
            cli = RecipeCLI([command, *arguments])
    except pl.utilities.exceptions.SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    return {name: float(value) for name, value in cli.trainer.callback_metrics.items()}


def evaluate_recipe(recipe: Path, model: str, data_directory: Path) -> dict[str, float]:
    """Test a model on a recipe's data.

    Args:
        recipe: The recipe's YAML file.
        model: A trained model, as `create_model` takes it.
        data_directory: The value of `$SURGSEG_DATA` in the recipe's `root`.

    Returns:
        The test metrics.
    """
    recipe_root = yaml.safe_load(recipe.read_bytes())["data"]["init_args"]["root"]
    root = Template(recipe_root).safe_substitute(SURGSEG_DATA=data_directory)
    quiet_options = ["--verbose=false", "--trainer.enable_progress_bar=false"]
    return run_recipe("test", [f"--config={recipe}", f"--ckpt_path={model}", f"--data.root={root}", *quiet_options])


class RecipeCLI(lightning_cli.LightningCLI):
    """Adds `--out`, a directory that gets the logs, a checkpoint to resume from, and at the end the model.

    Args:
        args: The subcommand and its arguments.
    """

    def __init__(self, args: list[str]) -> None:
        super().__init__(
            create_recipe_model,
            SegmentationDataModule,
            subclass_mode_data=True,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "surgseg"},
            args=args,
        )

    @property
    def settings(self) -> Any:
        """The subcommand's configuration."""
        return self.config[self.config.subcommand]

    @override
    def add_arguments_to_parser(self, parser: lightning_cli.LightningArgumentParser) -> None:
        parser.add_argument("--out", type=Path, required=True, help="The directory for logs, checkpoint and model.")
        parser.add_argument("--keep", type=Literal["best", "last"], default="best", help="Which weights to save.")

    @override
    def parse_arguments(self, parser: lightning_cli.LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except SystemExit as error:
            if error.code and (conflict := describe_package_conflict()):  # A `class_path` may name the other package.
                warnings.warn(conflict, stacklevel=1)
            raise
        # Withheld until `before_instantiate_classes`, or LightningCLI would configure the model from the checkpoint.
        self._checkpoint_path, self.settings.ckpt_path = self.settings.ckpt_path, None

    @override
    def before_instantiate_classes(self) -> None:
        if self.subcommand == "fit":
            self._configure_fit()
        else:
            self._configure_evaluation()

    def _configure_fit(self) -> None:
        output_directory = self.settings.out
        check_model_directory(output_directory, overwrite=False)
        check_writable(output_directory)
        self._avoid_emulated_bfloat16()
        self._apply_data_options()
        self.settings.weights_only = True  # A checkpoint must run no code.
        last_checkpoint = output_directory / LAST_CHECKPOINT
        self.settings.ckpt_path = self._checkpoint_path or (str(last_checkpoint) if last_checkpoint.exists() else None)

    def _apply_data_options(self) -> None:
        data, options = self.settings.data, self.settings.model.options or {}
        defaults = resolve_name(data.class_path).get_model_options(data.get("init_args", {}))
        if "classes" in options and options["classes"] != defaults.get("classes"):
            defaults.pop("class_groups", None)
        if defaults:
            self.settings.model.options = defaults | options

    def _avoid_emulated_bfloat16(self) -> None:
        trainer = self.settings.trainer
        cpu_names = ["cpu"] if torch.accelerator.is_available() else ["cpu", "auto"]
        is_on_cpu = trainer.accelerator in cpu_names
        if is_on_cpu and trainer.precision == "bf16-mixed" and not has_bfloat16(torch.device("cpu")):
            pl.utilities.rank_zero_info("Training in float32: this CPU only emulates bfloat16, which is much slower.")
            trainer.precision = "32-true"

    def _configure_evaluation(self) -> None:
        # The model to evaluate is the recipe's result, not the one that it starts from.
        output_directory = self.settings.out
        is_zoo_entry = not output_directory.exists() and output_directory.name in list_pretrained()
        result = output_directory.name if is_zoo_entry else output_directory
        self.settings.model.name, self.settings.model.options = str(self._checkpoint_path or result), None
        self.settings.trainer.precision = "32-true"
        pl.utilities.rank_zero_info(f"Evaluating {self.settings.model.name}")

    @override
    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        trainer = self.config_init[str(self.subcommand)].trainer
        if trainer.logger is None and self.subcommand == "fit":
            kwargs["logger"] = pl.loggers.CSVLogger(self.settings.out, name="logs")
        else:
            kwargs["logger"] = trainer.logger or False
            self.save_config_callback = None  # It would write config.yaml into the working directory.
        if self.subcommand == "fit":
            self.trainer_defaults["callbacks"] = self._create_fit_callbacks(trainer.enable_checkpointing is not False)
            kwargs["plugins"] = trainer.plugins or AtomicCheckpointIO()
        return super().instantiate_trainer(**kwargs)

    def _create_fit_callbacks(self, enable_checkpointing: bool) -> list[pl.Callback]:
        fixed_settings = {
            name: str(value)
            for name, value in self.settings.items()
            if name.startswith(_FIXED_SETTING_PREFIXES) and name not in _FREE_SETTINGS
        }
        self._guard = RecipeGuard(fixed_settings)
        self._best = BestWeights() if self.settings.keep == "best" else None
        callbacks: list[pl.Callback] = [self._guard, self._best] if self._best else [self._guard]
        if enable_checkpointing:
            callbacks.append(
                pl.callbacks.ModelCheckpoint(
                    self.settings.out,
                    Path(LAST_CHECKPOINT).stem,
                    enable_version_counter=False,
                    save_on_train_epoch_end=True,
                )
            )
        return callbacks

    def before_validate(self) -> None:
        """Check that the model was not trained on the frames to evaluate, by the settings beside its logs."""
        for path in Path(self.settings.model.name).glob("logs/*/config.yaml"):
            self.datamodule.validate_training_args(yaml.safe_load(path.read_bytes())["data"].get("init_args", {}))

    def before_test(self) -> None:
        """Make the same check as `before_validate`."""
        self.before_validate()

    def before_fit(self) -> None:
        """Check the checkpoint to resume from, and validate the initial weights."""
        if self.settings.ckpt_path:
            self._guard.check_checkpoint(Path(self.settings.ckpt_path), self.model)
        self._initial_score = self._validate()

    def after_fit(self) -> None:
        """Save the best or the last weights, and print the validation IoU before and after."""
        score, description, best = None, "the last weights", self._best
        if best is None or best.last_validated_step != self.trainer.global_step:
            score = self._validate()
        if best and best.score is not None:
            best.restore(self.model)
            score, description = best.score, f"the best weights, of step {best.step} of {self.trainer.global_step}"
        if self.trainer.is_global_zero:
            if self.trainer.global_step and not is_calibrated(self.model.state_dict()):
                derive(self.model, self.datamodule)  # A run that resumes after its last step collects no samples.
            self.model.save_pretrained(self.settings.out)
            if self._initial_score is not None and score is not None:
                print(f"{MONITORED_METRIC}: {self._initial_score:.3f} before, {score:.3f} after")
            print(f"Saved {description} in {self.settings.out}")

    def _validate(self) -> float | None:
        # The monitored metric, if there are validation frames.
        results = self.trainer.validate(self.model, self.datamodule, verbose=False)
        if self.trainer.received_sigterm:
            raise pl.utilities.exceptions.SIGTERMException
        return results[0].get(MONITORED_METRIC) if results else None
