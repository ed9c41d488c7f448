"""Track a new object from its mask in the first frame.

Usage: python examples/prompt_object.py VIDEO MASK.png

With surgseg[sam], a surgseg.Box or a surgseg.Point can take the mask's place.
"""

import sys

import surgseg
from surgseg.media.drawing import show_overlay

for result in surgseg.Pipeline().run(sys.argv[1], prompts={1: {"gauze": sys.argv[2]}}):
    print(f"gauze in frame {result.frame}:", result.masks["gauze"].sum(), "pixels")
show_overlay(result.image, result.masks).save("last_frame.png")
