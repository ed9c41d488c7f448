"""Print each change of context in a video.

Usage: python examples/segment_video.py VIDEO
"""

import sys

import surgseg

previous_codes = None
for result in surgseg.Pipeline("suturing").run(sys.argv[1]):
    if result.context.codes != previous_codes:
        previous_codes = result.context.codes
        print(f"{result.time:6.2f} s  {result.context}  needle: {result.masks['needle'].sum()} pixels")
