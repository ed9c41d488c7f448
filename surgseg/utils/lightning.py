"""Selects the Lightning package; every other module imports `pl` and `fabric` from here.

`lightning.pytorch` and `pytorch_lightning` are two copies of one code base, and a Trainer of one rejects the classes
of the other. The selection is made once, when a model, DataModule or callback is first imported:

1. The package that the environment variable `SURGSEG_LIGHTNING` names.
2. `lightning`, if it is the only one that has been imported.
3. `pytorch_lightning`.
"""

import os
import sys
from typing import TYPE_CHECKING

PACKAGE_VARIABLE = "SURGSEG_LIGHTNING"
_PACKAGES = ("pytorch_lightning", "lightning")
_MODULES = dict(zip(_PACKAGES, ("pytorch_lightning", "lightning.pytorch"), strict=True))


def _list_imported_packages() -> list[str]:
    return [package for package, module in _MODULES.items() if module in sys.modules]


def _select_package() -> str:
    package = os.environ.get(PACKAGE_VARIABLE) or (_list_imported_packages() or _PACKAGES)[0]
    if package not in _PACKAGES:
        raise ValueError(f"{PACKAGE_VARIABLE} must be 'pytorch_lightning' or 'lightning'; got {package!r}.")
    return package


_SELECTED_PACKAGE = _select_package()

if TYPE_CHECKING or _SELECTED_PACKAGE == "pytorch_lightning":
    import lightning_fabric as fabric
    import pytorch_lightning as pl
else:
    import lightning.fabric as fabric
    import lightning.pytorch as pl

__all__ = ["PACKAGE_VARIABLE", "describe_package_conflict", "fabric", "pl"]


def describe_package_conflict() -> str:
    """Return a message with the remedy if the package that was not selected is imported, and else an empty string."""
    for package in _list_imported_packages():
        if package != _SELECTED_PACKAGE:
            return (
                f"surgseg's classes derive from `{_SELECTED_PACKAGE}`, but `{package}` is imported too, and the two "
                f"reject each other's classes. To use `{package}`, import only that package, before surgseg's models, "
                f"or set {PACKAGE_VARIABLE}={package}."
            )
    return ""
