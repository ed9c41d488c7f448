"""The entry point of `surgseg adapt`: collects the prompts, trains the student, and writes a round."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from surgseg import PROMPT_MODEL
from surgseg.adaptation.budget import TimeBudget
from surgseg.adaptation.frame_sampling import CachedFrame, cache_videos
from surgseg.adaptation.pseudo_labels import predict_frames
from surgseg.adaptation.review import FramePrediction, draw_contact_sheet, select_uncertain_frames, write_drafts
from surgseg.adaptation.rounds import (
    CONTACT_SHEET_FILE,
    DEFAULT_START_MODEL,
    DRAFT_DIRECTORY,
    PROMPT_DIRECTORY,
    AdaptationDirectory,
    RoundRecord,
    hash_mask,
    override_prompts,
)
from surgseg.adaptation.self_training import calibrate_thresholds, run_self_training
from surgseg.adaptation.student import create_student, load_start_model
from surgseg.annotations.prompt_files import assign_prompts
from surgseg.annotations.prompts import Prompts, get_object_names
from surgseg.inference.backends import get_default_device
from surgseg.inference.sam import SAM_INPUT_SIZES
from surgseg.inference.tracker import Tracker
from surgseg.inference.tracking.base import BaseTracker
from surgseg.media.video import Video
from surgseg.registry import load_trained

DEFAULT_STEPS = 400
MIN_STEPS = 30
"""If the time budget allows fewer steps than this, nothing is saved."""
MAX_PROMPTED_FRAMES = 200
WRITING_SECONDS = 3
"""Reserved from the time budget for the drafts and the contact sheet."""
MIN_PROMPT_IOU = 0.5


@dataclass(frozen=True)
class Adaptation:
    """The result of `adapt`.

    Args:
        model: The model's directory, for `create_model` and `Pipeline`.
        contact_sheet: An image of the model's masks throughout the videos.
        to_correct: Contains a directory per video, with the most uncertain frames and drafts of their masks.
        doubtful: Those frames, as pairs of a video name and a frame number, the most uncertain first.
        prompt_iou: Each object's IoU on the prompted frames. These are training frames, so it measures only the fit.
        prompted_frames: The number of prompted frames, including those of earlier rounds.
        model_labelled_frames: The number of pseudo-labelled frames in the last fit.
        steps: The number of completed training steps.
        notes: Warnings, such as that the time budget cut the work short.
    """

    model: Path
    contact_sheet: Path
    to_correct: Path
    doubtful: list[tuple[str, int]]
    prompt_iou: dict[str, float]
    prompted_frames: int
    model_labelled_frames: int
    steps: int
    notes: list[str]


def adapt(
    videos: str | Path | Sequence[str | Path],
    prompts: Prompts | Sequence[Prompts] = (),
    *,
    out: str | Path,
    prompt_files: Sequence[str | Path] = (),
    minutes: float = 5.0,
    steps: int = DEFAULT_STEPS,
    model: str | Path | None = None,
    tracker: str | Path | None = "auto",
    progress: bool = True,
) -> Adaptation:
    """Self-train a model that segments the prompted objects in similar videos, in real time and without prompts.

    Args:
        videos: Video files, or directories of frames.
        prompts: Each object's mask, `Box` or `Point`s, by frame number of the first video. Or a list of such mappings,
            in the order of `videos`. A result of `read_prompts` goes to the video that its files show.
        out: The output directory. If it contains earlier rounds, their videos, prompts and corrected drafts are used
            too, and their models are kept.
        prompt_files: Paths that `read_prompts` accepts. Each goes to the video that it shows, or else to the first.
        minutes: The time budget. Each stage is shortened to meet it.
        steps: The number of training steps, if time allows.
        model: The start model. By default that of the last round in `out`, or else `deeplabv3plus.instruments`.
        tracker: A memory network or `sam2.1`, which provides the initial pseudo-labels, or `None`. By default
            `stcn_lite.endoscopy`, unless a non-default start model has a class for every object.
        progress: Show progress bars, if the output is a terminal.

    Returns:
        The paths and statistics of the new round.

    Raises:
        TimeoutError: If `minutes` allows fewer than 30 training steps. Nothing is saved.
        ValueError: If `minutes` or `steps` is not positive, or the prompts are invalid.
    """
    if not 0 < minutes < math.inf or steps < 1:
        raise ValueError(f"minutes and steps must be positive; got {minutes} and {steps}.")
    budget = TimeBudget(60 * minutes - WRITING_SECONDS, progress)
    directory = AdaptationDirectory(Path(out))
    sources = [videos] if isinstance(videos, str | Path) else list(videos)
    prompt_list = _validate_prompts(prompts, len(sources))
    video_records, source_names = directory.register_videos(sources)
    all_videos = {name: Video(record.path) for name, record in video_records.items()}
    all_prompts, new_prompts = _collect_prompts(directory, all_videos, source_names, prompt_list, prompt_files)
    objects = _list_objects(all_prompts)
    directory.check_object_names(objects)

    device = get_default_device()
    start_name, start_note = directory.resolve_start_model(model)
    start_model = load_start_model(start_name).to(device)
    if tracker == "auto":
        model_has_all_classes = start_name != DEFAULT_START_MODEL and set(objects) <= set(start_model.classes)
        tracker = None if model_has_all_classes else PROMPT_MODEL
    teacher, teacher_terms = _load_tracker(tracker, device) if tracker else (None, "")

    frames, notes = cache_videos(all_videos, all_prompts, budget)
    prompted_frames = [frame for frame in frames if frame.prompts]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        student = create_student(start_model, prompted_frames).to(device)
        student.inherit_terms(teacher_terms)
        training = run_self_training(student, frames, teacher, steps, budget)
    if training.step_count < min(steps, MIN_STEPS):
        raise TimeoutError(
            f"Timeout after {training.step_count} of {steps} steps; nothing was saved. Increase minutes."
        )
    prompt_iou = calibrate_thresholds(student, predict_frames(student, prompted_frames, budget, time_fraction=0.3))

    review_frames = [frame for frame in frames if not frame.prompts] or prompted_frames
    predictions = {
        frame: FramePrediction.from_temporal(prediction)
        for frame, prediction in predict_frames(student, review_frames, budget, time_fraction=1)
    }
    uncertain_frames = select_uncertain_frames(predictions) if review_frames is not prompted_frames else []
    student.calibrate(training.samples)

    record = RoundRecord(videos=video_records, start_model=start_name)
    with directory.add_round(record) as staging:
        student.save_pretrained(staging)
        _write_prompts(staging / PROMPT_DIRECTORY, prompted_frames, new_prompts)
        drafts = {frame: predictions[frame] for frame in uncertain_frames}
        _write_and_record_drafts(staging / DRAFT_DIRECTORY, drafts, student.classes, record)
        ordered_predictions = {frame: predictions[frame] for frame in frames if frame in predictions}
        contact_sheet = draw_contact_sheet(ordered_predictions, uncertain_frames, student.classes)
        contact_sheet.save(staging / CONTACT_SHEET_FILE, compress_level=1)
    return Adaptation(
        model=directory.path,
        contact_sheet=directory.next_round / CONTACT_SHEET_FILE,
        to_correct=directory.next_round / DRAFT_DIRECTORY,
        doubtful=[(frame.video_name, frame.number) for frame in uncertain_frames],
        prompt_iou=prompt_iou,
        prompted_frames=len(prompted_frames),
        model_labelled_frames=training.pseudo_labelled_count,
        steps=training.step_count,
        notes=list(filter(None, [start_note, *notes, *_describe_shortfalls(training.step_count, steps, prompt_iou)])),
    )


def _validate_prompts(prompts: Prompts | Sequence[Prompts], video_count: int) -> list[Prompts]:
    prompt_list: list[Any] = [prompts] if isinstance(prompts, Mapping | str | Path) else list(prompts)
    if len(prompt_list) > video_count or not all(map(_is_keyed_by_frame, prompt_list)):
        raise ValueError("prompts must be like {1: {'name': mask}}, by frame number, or a list of one for each video.")
    return prompt_list


def _is_keyed_by_frame(prompts: object) -> bool:
    return isinstance(prompts, Mapping) and all(
        isinstance(number, Integral) and isinstance(objects, Mapping) for number, objects in prompts.items()
    )


def _collect_prompts(
    directory: AdaptationDirectory,
    videos: Mapping[str, Video],
    source_names: Sequence[str],
    prompt_list: Sequence[Prompts],
    prompt_files: Sequence[str | Path],
) -> tuple[dict[str, Prompts], dict[str, Prompts]]:
    # Returns the prompts of all rounds and those that are new in this one, each by video name.
    all_prompts = {name: directory.read_prompts(name, video) for name, video in videos.items()}
    new_prompts: dict[str, Prompts] = {name: {} for name in videos}
    draft_frames = {name: directory.get_drafts(name) for name in videos}
    known_objects = _list_objects(all_prompts)
    source_groups: list[list[Prompts | str | Path]] = [[*prompt_files, *prompt_list[:1]]]
    source_groups += ([prompts] for prompts in prompt_list[1:])
    for default_name, sources in zip(source_names or videos, source_groups, strict=False):
        for name, prompts in assign_prompts(sources, videos, default_name, draft_frames, known_objects).items():
            additions = directory.select_new_prompts(name, prompts, all_prompts[name])
            new_prompts[name] = override_prompts(new_prompts[name], additions)
            all_prompts[name] = override_prompts(all_prompts[name], additions)
    frame_count = sum(map(len, all_prompts.values()))
    if not frame_count:
        raise ValueError("There is no prompt; pass a mask, a box or a point for each object.")
    if frame_count > MAX_PROMPTED_FRAMES:
        raise ValueError(
            f"adapt accepts at most {MAX_PROMPTED_FRAMES} prompted frames; got {frame_count}. Use fine-tuning instead."
        )
    return all_prompts, new_prompts


def _list_objects(prompts_by_video: Mapping[str, Prompts]) -> list[str]:
    return list(dict.fromkeys(name for prompts in prompts_by_video.values() for name in get_object_names(prompts)))


def _load_tracker(name: str | Path, device: str) -> tuple[BaseTracker, str]:
    """Return the tracker, and the terms of use that a model inherits by learning from it."""
    if name in SAM_INPUT_SIZES:
        from surgseg.inference.sam.tracker import SamTracker

        return SamTracker(str(name), device), ""
    model = load_trained(name).to(device)
    # For so few frames, compiling the network would take longer than it saves.
    return Tracker(model, start="prompts", memory_every=1, backend="torch"), model.terms


def _describe_shortfalls(step_count: int, max_steps: int, prompt_iou: Mapping[str, float]) -> list[str]:
    notes = []
    if step_count < max_steps:
        notes.append(f"The time budget allowed {step_count} of {max_steps} steps; increase minutes for a better model.")
    for name, iou in prompt_iou.items():
        if iou < MIN_PROMPT_IOU:
            notes.append(f"The IoU of {name!r} is only {iou:.2f} even on the prompted frames; check its prompts.")
    return notes


def _write_prompts(directory: Path, frames: Sequence[CachedFrame], new_prompts: Mapping[str, Prompts]) -> None:
    for frame in frames:
        masks = {name: frame.prompts[name] for name in new_prompts[frame.video_name].get(frame.number, {})}
        frame.write_masks(directory / frame.video_name, frame.paste_masks(masks))


def _write_and_record_drafts(
    directory: Path, predictions: Mapping[CachedFrame, FramePrediction], classes: list[str], record: RoundRecord
) -> None:
    for video_name, video_record in record.videos.items():
        drafts = {
            frame: frame.paste_masks(prediction.to_masks(classes, frame.roi.region.size))
            for frame, prediction in predictions.items()
            if frame.video_name == video_name
        }
        if drafts:
            write_drafts(directory / video_name, drafts, classes)
        for frame, masks in drafts.items():
            video_record.drafts[frame.number] = {name: hash_mask(mask) for name, mask in masks.items()}
