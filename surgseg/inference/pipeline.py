"""The pipeline from video to masks and context."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surgseg import DEFAULT_MODEL, PROMPT_MODEL, SCENE_MODELS
from surgseg.annotations.prompts import Prompts, get_object_names
from surgseg.context import LOOK_AHEAD, ContextInferencer, ContextModel, KeypointTrack, Task
from surgseg.context.inferencer import validate_look_ahead
from surgseg.inference.backends import Backend
from surgseg.inference.context_stage import ContextStage
from surgseg.inference.model_selection import (
    ModelSelector,
    ModelSource,
    PredictorLoader,
    create_predictor,
    select_model_for_video,
)
from surgseg.inference.predictor import PROMPTS_UNSUPPORTED_MESSAGE, Predictor
from surgseg.inference.prompts import preload_sam
from surgseg.inference.results.result import Result
from surgseg.inference.tracking.base import BaseTracker
from surgseg.inference.video_run import SkippedPromptError, VideoRun, copy_to_frame, is_frame_skipped, iterate_frames
from surgseg.media.live import LiveVideo, open_video
from surgseg.media.video import DEFAULT_FPS, Frame, Video

if TYPE_CHECKING:
    import torch


class Pipeline:
    """Segments every frame and infers its context, without prompts or labels. Each run has its own state.

    Args:
        task: `suturing`, `needle_passing` or `knot_tying`. Without one there are masks of all classes, and no context.
        model: A trained model, anything that `create_model` loads as one, `sam2.1`, or your own `Tracker` or
            `Segmenter`. By default the zoo's model for the task, for prompts, or otherwise for each video's scene.
        context: `"fitted"`, `"rules"`, or your own context model or its path.
        every: `run` processes only every n-th frame.
        check_scene: Whether to run out-of-distribution (OOD) detection. A frame that is unlike the model's training
            data has a message in `Result.doubt`, and unknown context.
        backend: `auto`, `openvino` or `torch`; see `surgseg.inference.backends`.
        device: The device for a model that is given by name. By default a GPU if one is available.
        look_ahead: The seconds of later video that a frame's context may wait for. By default 2 for a file or a
            directory, and 0 for an iterable. Live video and `step` never wait.

    Attributes:
        segmenter: The model's predictor or, if the pipeline selects the model, that of the first candidate.

    Raises:
        ValueError: If `every` or `look_ahead` is out of range, or the model lacks a class that the task requires.
    """

    def __init__(
        self,
        task: str | Task | None = None,
        model: ModelSource | None = None,
        context: str | Path | ContextModel = "fitted",
        every: int = 1,
        check_scene: bool = True,
        backend: Backend = "auto",
        device: str | torch.device | None = None,
        look_ahead: float | None = None,
    ) -> None:
        if every < 1:
            raise ValueError(f"every must be 1 or more; got {every}.")
        validate_look_ahead(look_ahead or 0)
        self._inferencer = ContextInferencer(task, context) if task else None
        self.task = self._inferencer.task if self._inferencer else None
        self.every, self.check_scene, self.backend, self.look_ahead = every, check_scene, backend, look_ahead
        self._context_name = "own" if isinstance(context, ContextModel) else str(context)
        if model is None and self.task:
            model = DEFAULT_MODEL
        objects = self.task.objects if self.task else None
        self._create_predictor = partial(create_predictor, objects=objects, every=every, backend=backend, device=device)
        self._selects_model, self._has_custom_predictor = model is None, isinstance(model, Predictor)
        self.segmenter = self._create_predictor(SCENE_MODELS[0] if model is None else model)
        self._predictors = {self.segmenter.name: self.segmenter}
        self._candidates = SCENE_MODELS if model is None else (self.segmenter.name,)
        self._step_run: VideoRun | None = None
        self._step_count = 0

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All settings that determine the results. `weights` is a hash, which changes when a model is retrained."""
        fingerprints = [self._get_predictor(name).engine.fingerprint for name in self._candidates]
        if self._inferencer and self._inferencer.model:
            fingerprints.append(self._inferencer.model.fingerprint())
        return {
            "task": self.task.name if self.task else None,
            "model": None if self._selects_model else self._candidates[0],
            "context": self._context_name,
            "weights": "".join(fingerprints),
            "every": self.every,
            "check_scene": self.check_scene,
            "backend": self.backend,
            "look_ahead": self.look_ahead,
        }

    def run(
        self,
        source: str | Path | int | Iterable[Any],
        keypoints: KeypointTrack | None = None,
        prompts: Prompts | None = None,
        fps: float = DEFAULT_FPS,
        bgr: bool = False,
    ) -> Iterator[Result]:
        """Process a video.

        Args:
            source: A video file, a directory of frames, a camera index, a stream URL, or any iterable of `Frame`s or
                of images in a format that `Tracker.step` accepts.
            keypoints: Labelled jaw ends and tissue marks, for the rules.
            prompts: The masks, boxes and points for a memory network, by frame number and then as in `Tracker.step`.
                Without a task, only the prompted objects are returned, unless the `Tracker` is your own.
            fps: The frame rate of images that have no timestamps.
            bgr: Whether the channels of your own images are in OpenCV's order.

        Returns:
            An iterator that yields each frame's result as soon as it is ready.

        Raises:
            ValueError: If `fps` is not positive, or `prompts` does not suit the model or the task.
            SkippedPromptError: If a prompted frame is not processed. This is a `ValueError`.
        """
        if not 0 < fps < math.inf:
            raise ValueError(f"fps must be positive; got {fps}.")
        prompts = prompts or {}
        candidates = (PROMPT_MODEL,) if prompts and self._selects_model else self._candidates
        self._validate_prompts(self._get_predictor(candidates[0]), prompts)
        video = open_video(source, fps) if isinstance(source, str | Path | int) else source
        if skipped_numbers := [number for number in prompts if is_frame_skipped(video, self.every, number)]:
            raise SkippedPromptError(skipped_numbers[0])
        preload_sam(prompts)
        if len(candidates) > 1 and isinstance(video, Video):
            candidates = (select_model_for_video(video, candidates, self._get_predictor),)
        frames = iterate_frames(video, self.every, fps, bgr)
        return self._generate_results(video, frames, candidates, keypoints, prompts)

    def step(self, image: Any, time: float | None = None, bgr: bool = False) -> Result:
        """Process the next frame of a video that is passed one image at a time. Call `reset` before another video.

        Args:
            image: A Pillow image, or an array or tensor of uint8 or of floats from 0 to 1.
            time: The frame's timestamp, in seconds. By default frames are 1/30 s apart.
            bgr: Whether the channels are in OpenCV's order.

        Returns:
            The frame's result.
        """
        time = self._step_count / DEFAULT_FPS if time is None else time
        frame = copy_to_frame(image, self._step_count + 1, time, bgr)
        if self._step_run is None:
            self._validate_prompts(self.segmenter, {})
            selector = self._create_selector(self._candidates, lambda name: self._get_predictor(name).twin())
            context_stage = ContextStage(self._inferencer, look_ahead=0) if self._inferencer else None
            self._step_run = VideoRun(selector, context_stage, prompts={})
        self._step_count += 1
        (result,) = self._step_run.process([frame])
        return result

    def reset(self) -> None:
        """Clear the state of the video that was passed to `step`."""
        self._step_run, self._step_count = None, 0

    def get_look_ahead(self, video: Iterable[Any]) -> float:
        """Resolve the look-ahead that `run` uses for a source.

        Args:
            video: A `Video`, a `LiveVideo` or another iterable of frames.

        Returns:
            The look-ahead, in seconds.
        """
        if isinstance(video, LiveVideo):
            return 0
        if self.look_ahead is None:
            return LOOK_AHEAD if isinstance(video, Video) else 0  # Any other iterable may be a camera.
        return self.look_ahead

    def _get_predictor(self, name: str) -> Predictor:
        if name not in self._predictors:
            self._predictors[name] = self._create_predictor(name)
        return self._predictors[name]

    def _validate_prompts(self, predictor: Predictor, prompts: Prompts) -> None:
        if prompts and not predictor.accepts_prompts:
            raise ValueError(PROMPTS_UNSUPPORTED_MESSAGE)
        objects = {*predictor.unprompted_objects, *get_object_names(prompts)}
        if self.task and (missing := [name for name in self.task.objects if name not in objects]):
            raise ValueError(f"{self.task.name} needs masks of {missing}; add them to the objects, or prompt them.")
        if not objects:
            raise ValueError(f"{predictor.name} tracks only prompted objects; pass --prompts, --box or --point.")

    def _create_selector(self, candidates: Sequence[str], load_predictor: PredictorLoader) -> ModelSelector:
        return ModelSelector(candidates, load_predictor, self.task.name if self.task else "", self.check_scene)

    def _generate_results(
        self,
        video: Iterable[Any],
        frames: Iterator[Frame],
        candidates: Sequence[str],
        keypoints: KeypointTrack | None,
        prompts: Prompts,
    ) -> Iterator[Result]:
        is_live = isinstance(video, LiveVideo)
        # Prefetching would add one frame of latency to live video.
        use_thread = self._get_predictor(candidates[0]).engine.allows_threads and not is_live
        context_stage = None
        if self._inferencer:
            recording = video if isinstance(video, Video) else None
            context_stage = ContextStage(self._inferencer, self.get_look_ahead(video), keypoints, recording)
        with ExitStack() as stack:

            def acquire_predictor(name: str) -> Predictor:
                predictor = stack.enter_context(self._get_predictor(name).for_video())
                if prompts and isinstance(predictor, BaseTracker):
                    predictor.expect(get_object_names(prompts), only=not (self.task or self._has_custom_predictor))
                return predictor

            run = VideoRun(self._create_selector(candidates, acquire_predictor), context_stage, prompts)
            yield from run.process(frames, use_thread)
        if run.pending_prompt_frames and not is_live:
            raise SkippedPromptError(min(run.pending_prompt_frames))
