"""One video's pass through a pipeline: from any source to frames, and from frames to results."""

import logging
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from surgseg.annotations.prompts import Prompts
from surgseg.inference.context_stage import ContextStage
from surgseg.inference.model_selection import ModelSelection, ModelSelector
from surgseg.inference.prompts import crop_prompts
from surgseg.inference.results.result import Result
from surgseg.media.arrays import as_rgb
from surgseg.media.frames import DecodedFrame
from surgseg.media.live import LiveVideo
from surgseg.media.roi import ROI, ROITracker
from surgseg.media.video import Frame, Video
from surgseg.utils.threads import prefetch

logger = logging.getLogger(__name__)


class SkippedPromptError(ValueError):
    """A prompt belongs to a frame that the run does not process.

    Args:
        frame_number: The prompt's frame number.
    """

    def __init__(self, frame_number: int) -> None:
        super().__init__(frame_number)

    def __str__(self) -> str:
        return f"prompts contains frame {self.args[0]}, which is out of range or is skipped because of `every`."


def iterate_frames(source: Iterable[Any], every: int, fps: float, bgr: bool) -> Iterator[Frame]:
    """Read every n-th frame of a source.

    Args:
        source: A `Video`, a `LiveVideo`, one image, or an iterable of images or `Frame`s.
        every: The frame stride.
        fps: The frame rate of images that have no timestamps.
        bgr: Whether the channels of such images are in OpenCV's order.

    Returns:
        An iterator over frames that own their pixels.
    """
    if isinstance(source, Video):
        return source.every(every)
    if isinstance(source, LiveVideo):
        return islice(source, None, None, every)
    items = islice(enumerate([source] if _is_single_image(source) else source, 1), None, None, every)
    return (copy_to_frame(item, number, (number - 1) / fps, bgr) for number, item in items)


def is_frame_skipped(source: Iterable[Any], every: int, frame_number: int) -> bool:
    """Check, without reading `source`, whether `iterate_frames` omits a frame.

    Args:
        source: The source of the run.
        every: The frame stride.
        frame_number: The frame number, counted from 1.

    Returns:
        True if the frame is certainly omitted. False if it is not, or if only reading `source` can tell.
    """
    if not isinstance(source, Video):
        return False
    if source.images:
        return frame_number not in list(source.images)[::every]
    return not 1 <= frame_number <= (source.frame_count or frame_number) or (frame_number - 1) % every != 0


def copy_to_frame(item: Any, number: int, time: float, bgr: bool) -> Frame:
    """Convert a user's image to a frame. The pixels are copied, because a capture loop often reuses its buffer.

    Args:
        item: An image, or a `Frame`, which keeps its own number and time.
        number: The frame number.
        time: The timestamp, in seconds.
        bgr: Whether the channels are in OpenCV's order.

    Returns:
        The frame.
    """
    if isinstance(item, DecodedFrame):  # It already owns its pixels.
        return item
    frame = item if isinstance(item, Frame) else Frame(number, time, item)
    return frame._replace(image=as_rgb(frame.image, bgr).copy())


class _PendingFrame(NamedTuple):
    frame: Frame
    roi: ROI
    selection: ModelSelection
    encoding: Any


class VideoRun:
    """The state of one video in a pipeline. Offline, live and frame-by-frame inference all call `process`.

    Args:
        selector: Selects each frame's model.
        context_stage: Infers each frame's context, if there is a task.
        prompts: The prompts, by frame number.

    Attributes:
        pending_prompt_frames: The numbers of the prompted frames that have not been processed yet.
    """

    def __init__(self, selector: ModelSelector, context_stage: ContextStage | None, prompts: Prompts) -> None:
        self._selector, self._context_stage, self._prompts = selector, context_stage, prompts
        self.pending_prompt_frames = set(prompts)
        self._logged_messages: set[str] = set()
        self._roi_tracker = ROITracker()

    def process(self, frames: Iterable[Frame], use_thread: bool = False) -> Iterator[Result]:
        """Segment frames and infer their context.

        Args:
            frames: The next frames of the video.
            use_thread: Whether to read and encode the next frame in another thread while one is finished.

        Returns:
            An iterator over the frames' results.
        """
        pending_frames = map(self._encode_frame, frames)
        results = (self._finish_frame(frame) for frame in (prefetch(pending_frames) if use_thread else pending_frames))
        return self._context_stage.process(results) if self._context_stage else results

    def _encode_frame(self, frame: Frame) -> _PendingFrame:
        roi = self._roi_tracker.update(frame)
        image = roi.crop(frame.image)
        selection = self._selector.select_model(image, frame.time)
        return _PendingFrame(frame, roi, selection, selection.predictor.encode(image))

    def _finish_frame(self, pending: _PendingFrame) -> Result:
        frame, roi, selection, encoding = pending
        size = frame.image.shape[:2]
        if (first_number := min(self.pending_prompt_frames, default=frame.number)) < frame.number:
            raise SkippedPromptError(first_number)
        self.pending_prompt_frames.discard(frame.number)
        roi_masks = selection.predictor.finish(encoding, crop_prompts(self._prompts.get(frame.number, {}), roi, size))
        masks = {name: np.zeros(size, bool) for name in selection.candidate_objects}
        masks |= {name: roi.paste(mask, size) for name, mask in roi_masks.items()}
        self._log_ood_warning(selection, frame.number)
        return Result(
            frame=frame.number,
            time=frame.time,
            masks=masks,
            context=None,
            image=frame.image,
            model=selection.predictor.name,
            doubt=selection.ood_result.message,
            picture=roi,
            pixel_aspect=frame.pixel_aspect,
        )

    def _log_ood_warning(self, selection: ModelSelection, frame_number: int) -> None:
        status, message = selection.ood_result
        if status.should_warn and message not in self._logged_messages:
            self._logged_messages.add(message)
            name = selection.predictor.name
            logger.warning("%s may be wrong from frame %d: %s. %s", name, frame_number, message, status.remedy)


def _is_single_image(source: Any) -> bool:
    # Iterating over a single image would yield rows or channels.
    shape = tuple(getattr(source, "shape", ()))
    has_channel_axis = len(shape) == 3 and (shape[0] in (1, 3, 4) or shape[-1] in (1, 3, 4))
    return isinstance(source, Image.Image) or len(shape) == 2 or has_channel_axis
