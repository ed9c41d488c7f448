"""Frame encoding with keyframe feature reuse.

A keyframe runs through the whole encoder. The next few frames reuse its deep features, warped by optical flow, and
compute only their own shallow features, which determine the mask boundaries.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from surgseg.inference.backends import Array, Engine
from surgseg.media.arrays import RGB, resize_array
from surgseg.utils.optical_flow import compute_backward_flow, warp_array

FLOW_STRIDE = 8
"""The factor by which a frame at the working size is downscaled for optical flow."""
MIN_FLOW_SIDE = 16
MAX_INTERFRAMES = 3
"""The maximum number of frames between two keyframes."""
RESIDUAL_THRESHOLD = 16
"""A pixel has changed if it differs from the warped keyframe by more than this many gray levels."""
MAX_CHANGED_FRACTION = 0.005
"""A frame with a larger fraction of changed pixels is a keyframe."""


class EncodedFrame(NamedTuple):
    """A frame and its encoding.

    Attributes:
        image: The RGB frame (H, W, 3).
        resized_image: The frame at the model's working size.
        features: The features that all objects share. An interframe has only the first, which is the prior.
        key: The memory key (1, C, h, w) of a keyframe.
        tokens: The same key as tokens (1, h * w, C).
    """

    image: RGB
    resized_image: RGB
    features: Sequence[Array]
    key: Array | None = None
    tokens: Array | None = None

    @property
    def is_keyframe(self) -> bool:
        """Whether the whole encoder has run on this frame."""
        return self.key is not None


class KeyframeEncoder:
    """The encoder state of one video.

    Args:
        engine: A memory network.
        allows_interframes: Whether the prior alone suffices. While this attribute is false, every frame is a keyframe.
    """

    def __init__(self, engine: Engine, allows_interframes: bool) -> None:
        self.allows_interframes = allows_interframes
        self._engine = engine
        self._deep_features: Array | None = None
        self._keyframe_gray = np.zeros((0, 0), np.uint8)
        self._interframe_count = 0
        self._flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow_estimator.setFinestScale(0)
        self._flow_estimator.setGradientDescentIterations(6)

    def encode(self, image: RGB) -> EncodedFrame:
        """Encode the next frame, as an interframe if possible.

        Args:
            image: The RGB frame (H, W, 3).

        Returns:
            The encoded frame.
        """
        resized_image = self._engine.spec.scale.apply(image)
        height, width = (side // FLOW_STRIDE for side in resized_image.shape[:2])
        if not self.allows_interframes or min(height, width) < MIN_FLOW_SIDE:
            return self.encode_keyframe(image, resized_image)
        gray = resize_array(cv2.cvtColor(resized_image, cv2.COLOR_RGB2GRAY), (height, width))
        if (grid := self._compute_sampling_grid(gray)) is not None:
            self._interframe_count += 1
            features = self._engine.run("interframe_prior", resized_image[None], self._deep_features, grid)
            return EncodedFrame(image, resized_image, features)
        frame = self.encode_keyframe(image, resized_image)
        self._deep_features, self._keyframe_gray, self._interframe_count = frame.features[-1], gray, 0
        return frame

    def encode_keyframe(self, image: RGB, resized_image: RGB) -> EncodedFrame:
        """Run the whole encoder. The encoder's state is unchanged.

        Args:
            image: The RGB frame (H, W, 3).
            resized_image: The frame at the model's working size.

        Returns:
            The encoded frame, with its key.
        """
        key, tokens, *features = self._engine.run("encode", resized_image[None])
        return EncodedFrame(image, resized_image, features, key, tokens)

    def _compute_sampling_grid(self, gray: NDArray[np.uint8]) -> NDArray[np.floating] | None:
        """Return each cell's x and y in the keyframe, from -1 to 1, (1, h, w, 2); `None` if a keyframe is due."""
        if self._interframe_count >= MAX_INTERFRAMES or gray.shape != self._keyframe_gray.shape:
            return None
        coordinates = compute_backward_flow(self._keyframe_gray, gray, self._flow_estimator)
        residual = cv2.absdiff(gray, warp_array(self._keyframe_gray, coordinates))
        if np.mean(residual > RESIDUAL_THRESHOLD) > MAX_CHANGED_FRACTION:
            return None
        return (2 * (coordinates + 0.5) / np.array(gray.shape[::-1], np.float32) - 1)[None]
