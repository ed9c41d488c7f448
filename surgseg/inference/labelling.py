"""Writes a teacher model's pseudo-labels of a video, for training a faster model."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

from surgseg import DEFAULT_MODEL, PROMPT_MODEL, SCENE_MODELS
from surgseg.annotations.prompts import Prompts, get_object_names
from surgseg.data.model_labels import MANIFEST_FILE, LabelManifest, read_manifest, write_manifest
from surgseg.inference.backends import Engine
from surgseg.inference.model_selection import ModelSource, create_predictor, select_model_for_video
from surgseg.inference.predictor import PROMPTS_UNSUPPORTED_MESSAGE, Predictor
from surgseg.inference.prompts import hash_prompts, preload_sam
from surgseg.inference.results.directory import compute_checksums
from surgseg.inference.sam import SAM_INPUT_SIZES
from surgseg.inference.segmenter import Segmenter
from surgseg.inference.teachers import ImageTeacher, Teacher, TrackerTeacher, sample_frames
from surgseg.inference.tracker import Tracker
from surgseg.inference.tracking.base import BaseTracker
from surgseg.media.arrays import ClassMasks
from surgseg.media.coco import CocoWriter
from surgseg.media.mask_folder import COCO_DIRECTORY, MASK_DIRECTORY, get_mask_path, write_masks
from surgseg.media.roi import ROI
from surgseg.media.video import BrokenVideoError, Frame, Video
from surgseg.ood import OODResult, OODStatus
from surgseg.utils.files import check_writable, lock_path, write_atomically
from surgseg.utils.signals import DeferredSignals
from surgseg.utils.threads import prefetch
from surgseg.utils.urls import describe_source, is_url

logger = logging.getLogger(__name__)

RESERVED_BYTES = 1_000_000
"""Reserved at the start for the COCO file and for the manifest, so that both can be completed on a full disk."""


class _Job(NamedTuple):
    video: Video
    prompts: Prompts
    predictor: Segmenter | BaseTracker
    manifest: LabelManifest


class Labeller:
    """Pseudo-labels videos: with a model's classes in temporally consistent frames, or by tracking prompted objects.

    Args:
        teacher: A trained model, which runs on its own device; its name or path; or a `SamTracker`. With `None`, the
            model that `surgseg run` selects for each video.
        objects: The classes that the videos show. By default all of the teacher's or, given prompts, none.
        every: Label every n-th frame.
        coco: Also write `coco/`, with the frames and one COCO file, for correction in CVAT.
        check_scene: Skip frames that are blank or out of distribution for the teacher. It does not apply if all
            objects are prompted.

    Raises:
        ValueError: If `every` is less than 2.
    """

    def __init__(
        self,
        teacher: ModelSource | None,
        objects: Sequence[str] | None = None,
        every: int = 45,
        *,
        coco: bool = False,
        check_scene: bool = True,
    ) -> None:
        if every < 2:
            raise ValueError(f"every must be 2 or more; got {every}.")
        self.objects, self.every, self.coco, self.check_scene = objects, every, coco, check_scene
        self._teacher = None if teacher is None else create_predictor(teacher)
        self._always_tracks = isinstance(teacher, BaseTracker) or teacher in SAM_INPUT_SIZES
        self._load_zoo_model = cache(create_predictor)

    def label(self, video: str | Path, folder: str | Path, prompts: Prompts | None = None) -> int:
        """Write a video's labels into a new directory, for a DataModule's `model_labels`.

        After any error or interruption, the labels so far are kept and marked as incomplete, and it is raised again.

        Args:
            video: A video file, or a directory of frames.
            folder: The output directory.
            prompts: As in `Pipeline.run`.

        Returns:
            The number of labelled frames.

        Raises:
            FileExistsError: If `folder` exists, or another run is writing it.
            ValueError: If no frame was labelled because the video is out of distribution for the teacher.
        """
        directory = Path(folder)
        check_writable(directory)
        job = self._prepare_job(video, prompts or {})
        with lock_path(directory):
            return self._write_labels(job, directory, previous=None)

    def resume(self, video: str | Path, folder: str | Path, prompts: Prompts | None = None) -> int | None:
        """Like `label`, but skip a complete directory and label an incomplete one again.

        Args:
            video: A video file, or a directory of frames.
            folder: The output directory.
            prompts: As in `Pipeline.run`.

        Returns:
            The number of labelled frames, or `None` if `folder` was already complete.

        Raises:
            FileExistsError: If `folder` is from another video, teacher or settings, is incomplete and has been edited,
                or is being written by another run.
        """
        directory = Path(folder)
        check_writable(directory)
        job = self._prepare_job(video, prompts or {})
        with lock_path(directory):
            if not directory.exists():
                return self._write_labels(job, directory, previous=None)
            previous = read_manifest(directory) if (directory / MANIFEST_FILE).is_file() else None
            if previous is None or not job.manifest.is_same_job(previous):
                raise FileExistsError(
                    f"{directory} exists, but was not labelled from the current content of {video} with these weights "
                    "and settings; move it, or choose another output directory."
                )
            if not previous.complete:
                return self._write_labels(job, directory, previous)
            if not previous.video.exists():  # The video has moved.
                write_manifest(directory, previous.model_copy(update={"video": job.manifest.video}))
            return None

    def _prepare_job(self, path: str | Path, prompts: Prompts) -> _Job:
        if is_url(path):
            raise ValueError(
                f"video must be a local path, because training reads it again; got URL {describe_source(path)}."
            )
        video = Video(path)
        predictor = self._configure_predictor(self._teacher or self._select_teacher(video, prompts), prompts)
        classes = list(dict.fromkeys([*predictor.unprompted_objects, *get_object_names(prompts)]))
        if not classes:
            raise ValueError("This teacher labels only prompted objects; pass --prompts, --box or --point.")
        if missing := [name for name in self.objects or () if name not in classes]:
            raise ValueError(f"This teacher labels only prompted objects; add prompts for {missing}.")
        preload_sam(prompts)
        settings: dict[str, object] = {"weights": predictor.engine.fingerprint, "every": self.every, "coco": self.coco}
        if prompts:
            settings["prompts"] = hash_prompts(prompts)
        if not self.check_scene:
            settings["check_scene"] = False
        manifest = LabelManifest(
            video=video.path.resolve(), video_checksum=video.checksum(), classes=classes, settings=settings, frames=0
        )
        return _Job(video, prompts, predictor, manifest)

    def _select_teacher(self, video: Video, prompts: Prompts) -> Predictor:
        if self.objects or prompts:
            return self._load_zoo_model(DEFAULT_MODEL if self.objects else PROMPT_MODEL)
        return self._load_zoo_model(select_model_for_video(video, SCENE_MODELS, self._load_zoo_model))

    def _configure_predictor(self, teacher: Predictor, prompts: Prompts) -> Segmenter | BaseTracker:
        if self._always_tracks:
            return cast(BaseTracker, teacher)
        engine = cast(Engine, teacher.engine)
        if not prompts:
            return Segmenter(engine, self.objects)
        if engine.spec.memory is None:
            raise ValueError(PROMPTS_UNSUPPORTED_MESSAGE)
        return Tracker(engine, self.objects, start="references" if self.objects else "prompts")

    def _write_labels(self, job: _Job, directory: Path, previous: LabelManifest | None) -> int:
        # An incomplete run is kept only if it has more frames than the `previous` run that it replaces.
        _check_replaceable(directory, previous)
        manifest = job.manifest
        interruption: BaseException | None = None
        with DeferredSignals() as signals:
            with write_atomically(directory) as staging:
                staging.mkdir()
                reserve = _reserve_disk_space(staging / ".manifest")
                try:
                    self._write_frames(signals.iterate_interruptibly(self._label_frames(job)), manifest, staging)
                except BaseException as error:
                    if manifest.frames <= (previous.frames if previous else 0):
                        raise
                    interruption = error
                reserve.unlink()
                manifest.complete = interruption is None
                manifest.video_is_damaged = isinstance(interruption, BrokenVideoError)
                manifest.checksums = compute_checksums(staging)
                write_manifest(staging, manifest)
                _check_replaceable(directory, previous)  # The lock does not exclude other programs.
            if interruption:
                interruption.add_note(f"The {manifest.frames} model-labelled frames up to there are in {directory}.")
                raise interruption
        return manifest.frames

    def _label_frames(self, job: _Job) -> Iterator[tuple[Frame, ROI, ClassMasks]]:
        video, prompts, predictor, manifest = job
        teacher: Teacher
        if isinstance(predictor, Segmenter):
            teacher, stride, gap = ImageTeacher(predictor), self.every, 1
        else:
            teacher, stride, gap = TrackerTeacher(predictor), predictor.labelling_stride, 0
        detector = predictor.create_ood_detector() if self.check_scene and predictor.unprompted_objects else None
        warning = OODResult()
        samples = sample_frames(video, prompts, lambda position: position % self.every % stride == 0, gap)
        for frame, sample in prefetch(samples):
            masks = teacher.label_frame(sample)
            if not sample.prompts and sample.position % self.every:
                continue
            ood_result = detector.check(sample.image) if detector else OODResult()
            if ood_result.status.should_warn:
                manifest.ood_frames, warning = manifest.ood_frames + 1, ood_result
            # Before an object's first prompt, an empty mask would label it as absent.
            if ood_result.status is OODStatus.IN_DISTRIBUTION and len(masks) == len(manifest.classes):
                yield frame, sample.roi, masks
        if manifest.ood_frames:
            message = (
                f"{predictor.name} skipped {manifest.ood_frames} frames of {video.name}: "
                f"{warning.message}. {warning.status.remedy} To label them regardless, pass --no-scene-check."
            )
            if not manifest.frames:
                raise ValueError(message)
            logger.warning(message)

    def _write_frames(
        self, frames: Iterable[tuple[Frame, ROI, ClassMasks]], manifest: LabelManifest, directory: Path
    ) -> None:
        # A frame is either written completely and counted in `manifest`, or leaves no mask.
        with ExitStack() as stack:
            coco = stack.enter_context(CocoWriter(directory / COCO_DIRECTORY, manifest.classes)) if self.coco else None
            stack.callback(_reserve_disk_space(directory / ".coco").unlink)
            for frame, roi, roi_masks in frames:
                size = frame.image.shape[:2]
                masks = {name: roi.paste(mask == 1, size) for name, mask in roi_masks.items()}
                try:
                    write_masks(directory / MASK_DIRECTORY, frame.number, masks)
                    if coco:
                        coco.add(frame.number, masks, roi.erase_right_eye(frame.image))
                except OSError:
                    for name in masks:
                        get_mask_path(directory / MASK_DIRECTORY, name, frame.number).unlink(missing_ok=True)
                    raise
                if not roi.is_full_frame(size):
                    manifest.pictures[frame.number] = roi
                manifest.frames += 1


def _check_replaceable(directory: Path, previous: LabelManifest | None) -> None:
    if not directory.exists():
        return
    if previous is None:
        raise FileExistsError(f"{directory} exists; choose a new output directory.")
    entry_names = {path.name for path in directory.glob("[!.]*")}
    has_other_entries = entry_names - {MANIFEST_FILE, MASK_DIRECTORY, COCO_DIRECTORY}
    if has_other_entries or compute_checksums(directory) != previous.checksums:
        raise FileExistsError(
            f"{directory} is incomplete, but has been edited; move it, or choose another output directory."
        )


def _reserve_disk_space(path: Path) -> Path:
    path.write_bytes(os.urandom(RESERVED_BYTES))  # Zeros would take no space on a compressing file system.
    return path
