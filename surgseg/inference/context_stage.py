"""The step from masks to context, shared by `Pipeline` and by inference from stored masks. It does not import torch.

Its only input is a sequence of `Result`s, so the stored results of a run reproduce that run's context.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import override

import cv2
import numpy as np

from surgseg.context import Context, ContextInferencer, KeypointTrack
from surgseg.inference.results.result import Result
from surgseg.media.arrays import RGB, Mask
from surgseg.media.roi import ROI
from surgseg.media.video import Video

MAX_BUFFERED_IMAGE_BYTES = 512 * 2**20
"""The memory for images that wait for their context. It holds the default look-ahead of 1080p video at 30 fps."""


def add_context(
    results: Iterable[Result], inferencer: ContextInferencer, look_ahead: float, keypoints: KeypointTrack | None = None
) -> Iterator[Result]:
    """Infer the context of one video's results.

    Args:
        results: The results of consecutive processed frames, with masks of the whole frame.
        inferencer: The task and the context model.
        look_ahead: The seconds of later video that a frame's context may depend on.
        keypoints: Labelled jaw ends and tissue marks, in frame coordinates, for the rules.

    Returns:
        An iterator over the same results, each with its context.
    """
    return ContextStage(inferencer, look_ahead, keypoints).process(results)


def crop_masks(result: Result) -> Mapping[str, Mask]:
    """Crop a result's masks to its ROI, as context inference does.

    Args:
        result: A result with masks of the whole frame.

    Returns:
        A view that crops each mask on access.
    """
    return result.masks if result.picture is None else _CroppedMasks(result.masks, result.picture)


class ContextStage:
    """The context state of one video, including the results that wait for later frames.

    Args:
        inferencer: The task and the context model.
        look_ahead: The seconds of later video that a frame's context may depend on.
        keypoints: Labelled jaw ends and tissue marks, in frame coordinates, for the rules.
        video: The results' source, from which images beyond `MAX_BUFFERED_IMAGE_BYTES` are decoded a second time.
            Without it, all waiting images stay in memory.
    """

    def __init__(
        self,
        inferencer: ContextInferencer,
        look_ahead: float,
        keypoints: KeypointTrack | None = None,
        video: Video | None = None,
    ) -> None:
        self._queue = inferencer.queue(look_ahead)
        self._uses_images = inferencer.model is None  # Only the rules read pixels.
        self._keypoints = keypoints
        self._images = _ImageBuffer(video)

    def process(self, results: Iterable[Result]) -> Iterator[Result]:
        """Infer the context of results. With a look-ahead of 0, this may be called again for the same video.

        If `results` raises an exception, the waiting results are yielded before it propagates.

        Args:
            results: The results of consecutive processed frames, with masks of the whole frame.

        Yields:
            Each result with its context, which is unknown if the result has an OOD message.
        """
        try:
            for result in results:
                yield from self._release_results(self._push_result(result))
        except Exception:
            yield from self._release_results(self._queue.flush())
            raise
        yield from self._release_results(self._queue.flush())

    def _push_result(self, result: Result) -> list[tuple[_QueueItem, Context]]:
        image = result.image if self._uses_images else None
        keypoints = self._keypoints.get_keypoints(result.frame) if self._keypoints else None
        if (roi := result.picture) is not None:
            image = None if image is None else roi.crop(image)
            keypoints = None if keypoints is None else keypoints.transformed(roi.transform_points)
        item = _QueueItem(result)
        settled = self._queue.push(item, crop_masks(result), result.time, image, keypoints)
        if not settled or settled[-1][0] is not item:
            item.compact(self._images)
        return settled

    def _release_results(self, settled: Iterable[tuple[_QueueItem, Context]]) -> Iterator[Result]:
        # One at a time: the end of a video settles the whole look-ahead at once.
        for item, context in settled:
            result = item.restore(self._images)
            yield result._replace(context=Context.unknown(context.task, result.doubt) if result.doubt else context)


class _CroppedMasks(Mapping[str, Mask]):
    """A view that crops masks on access. Context inference skips most frames, so lazy masks stay undecoded."""

    def __init__(self, masks: Mapping[str, Mask], roi: ROI) -> None:
        self._masks, self._roi = masks, roi

    @override
    def __getitem__(self, name: str) -> Mask:
        return self._roi.crop(self._masks[name])

    @override
    def __contains__(self, name: object) -> bool:
        return name in self._masks

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._masks)

    @override
    def __len__(self) -> int:
        return len(self._masks)


class _PackedMask:
    """A mask, stored as one bit per pixel of its bounding box."""

    def __init__(self, mask: Mask) -> None:
        bits = np.packbits(np.asarray(mask, bool), axis=1)
        left, top, width, height = cv2.boundingRect(bits)
        self._packed_shape, self._width = bits.shape, mask.shape[1]
        self._window = np.s_[top : top + height, left : left + width]
        self._bits = bits[self._window].copy()

    def unpack(self) -> Mask:
        bits = np.zeros(self._packed_shape, np.uint8)
        bits[self._window] = self._bits
        return np.unpackbits(bits, axis=1, count=self._width).view(bool)


class _ImageBuffer:
    """Decides which waiting images stay in memory, and decodes the others again in a second, trailing pass."""

    def __init__(self, video: Video | None) -> None:
        self._video = video
        self._byte_count = 0
        self._evicted_numbers: set[int] = set()
        self._reread_frames = video.select(self._evicted_numbers.__contains__) if video else iter(())

    def store(self, number: int, image: RGB | None) -> RGB | None:
        """Return `image` if it may stay in memory, otherwise `None`."""
        if image is None:
            return None
        if self._video and self._byte_count + image.nbytes > MAX_BUFFERED_IMAGE_BYTES:
            self._evicted_numbers.add(number)
            return None
        self._byte_count += image.nbytes
        return image

    def retrieve(self, number: int, stored_image: RGB | None) -> RGB | None:
        # `stored_image` is the result of `store`. Calls must be in the same order as the calls of `store`.
        if self._video is None or number not in self._evicted_numbers:
            self._byte_count -= 0 if stored_image is None else stored_image.nbytes
            return stored_image
        frame = next(self._reread_frames, None)
        self._evicted_numbers.remove(number)
        if frame is None or frame.number != number:
            raise OSError(f"{self._video.name} changed during the run: frame {number} cannot be read again.")
        return frame.image


@dataclass(eq=False)
class _QueueItem:
    """A result in the context queue. It is compacted if it has to wait."""

    result: Result
    is_compact: bool = False
    packed_masks: dict[str, _PackedMask] | None = None

    def compact(self, images: _ImageBuffer) -> None:
        self.is_compact = True
        self.result = self.result._replace(image=images.store(self.result.frame, self.result.image))
        if isinstance(self.result.masks, dict):  # Other mappings are lazy, and packing would decode them.
            self.packed_masks = {name: _PackedMask(mask) for name, mask in self.result.masks.items()}
            self.result = self.result._replace(masks={})

    def restore(self, images: _ImageBuffer) -> Result:
        if not self.is_compact:
            return self.result
        result = self.result._replace(image=images.retrieve(self.result.frame, self.result.image))
        if self.packed_masks is None:
            return result
        return result._replace(masks={name: mask.unpack() for name, mask in self.packed_masks.items()})
