"""SAM 2.1 tiny, from `transformers`. It converts boxes and points to masks, and is a slow, class-agnostic tracker."""

SAM_INPUT_SIZES = {"sam2.1": 512, "sam2.1-1024": 1024}
"""The model names of SAM as a tracker, and the side of each one's square input. SAM was released at 1024."""
