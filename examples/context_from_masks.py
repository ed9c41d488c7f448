"""Context from another tool's label images, without torch.

Usage: python examples/context_from_masks.py DIRECTORY

Here a pixel's value is 1 to 4 for the objects below, and there are 30 images a second.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from surgseg.context import ContextInferencer

CODES = {"leftgrasper": 1, "rightgrasper": 2, "needle": 3, "thread": 4}

inferencer = ContextInferencer("suturing", fps=30)
for path in sorted(Path(sys.argv[1]).glob("*.png")):
    labels = np.asarray(Image.open(path))
    context = inferencer.step({name: labels == code for name, code in CODES.items()})
    print(path.name, "right hand holds", context.names["right_hold"], "because", context.why("right_hold"))
