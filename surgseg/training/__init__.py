"""Training by a recipe (`surgseg fit`, `validate` and `test`), explicit calibration, and distillation."""

from surgseg.training.calibration import derive
from surgseg.training.distillation import Distillation
from surgseg.training.recipes import evaluate_recipe, run_recipe

__all__ = ["Distillation", "derive", "evaluate_recipe", "run_recipe"]
