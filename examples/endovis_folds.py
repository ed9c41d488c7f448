"""Four-fold cross-validation.

Usage: python examples/endovis_folds.py RECIPE ENDOVIS_ROOT [--trainer.max_epochs=1 ...]
"""

import sys
from pathlib import Path

from surgseg.experiments.endovis import cross_validate, table

recipe, root, *overrides = sys.argv[1:]
print(table(cross_validate(Path(recipe), Path("folds"), ["binary"], [f"--data.root={root}", *overrides])))
