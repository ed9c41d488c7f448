"""Trains the student on prompts and a tracker's masks, then repeatedly on its own pseudo-labels, within a deadline."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, override

import numpy as np
import torch
from scipy.special import expit
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW, Optimizer

from surgseg.adaptation.budget import Stage, TimeBudget
from surgseg.adaptation.frame_sampling import CachedFrame
from surgseg.adaptation.mask_propagation import FlowTeacher, VerifiedTrackerTeacher, propagate_prompts
from surgseg.adaptation.pseudo_labels import (
    TemporalPrediction,
    make_initial_labels,
    make_prompt_labels,
    make_student_labels,
    predict_frames,
)
from surgseg.data import SegmentationDataModule
from surgseg.data.sequences import LabelledFrame, LabelledSequence, Splits, mix_sequences
from surgseg.inference.tracking.base import BaseTracker
from surgseg.media.arrays import ClassMasks, compute_intersection_and_union, resize_array
from surgseg.models import SegmentationModel
from surgseg.models.batch import Batch, SampleFormat
from surgseg.models.calibration import CalibrationSampleBuffer, get_quantizable_convolutions
from surgseg.models.optimization import MOMENTUM, WarmupAndDecay, select_precision
from surgseg.transforms.augmentation import Augmentation
from surgseg.transforms.geometric import resize_mask
from surgseg.utils.lightning import fabric, pl
from surgseg.utils.muon import Float32Muon
from surgseg.utils.signals import SIGTERM_EXIT_STATUS

STEP_FRACTIONS = (0.25, 0.2, 0.2, 0.35)
"""The share of the fit to the tracker's labels, then of each fit to the student's. Every fit includes the prompts."""
CALIBRATION_STEP_EQUIVALENT = 40
"""Calibrating and saving the student takes no longer than this many training steps."""
LEARNING_RATE = 8e-4
HEAD_RATE_FACTOR = 5
MAX_GRADIENT_NORM = 1.0
BATCH_SIZE = 4
CROP_SIZE = (160, 192)
PSEUDO_LABEL_FRACTION = 0.7
SINGLE_OBJECT_AUGMENTATION = Augmentation(zoom=0.7, rotation=60, copy_paste=0.8, extend_edges=1)
MULTI_OBJECT_AUGMENTATION = Augmentation(zoom=0.4, rotation=30, horizontal_flip=0, copy_paste=0.5, extend_edges=1)
"""Weaker, because an instrument's orientation or an organ's surroundings are often all that distinguishes it."""
LOGIT_THRESHOLDS = np.arange(0, 2.1, 0.25)
"""None is negative: self-training ignores an object's uncertain boundary, so its masks tend to be too wide."""


class TrainingSummary(NamedTuple):
    """The outcome of `run_self_training`.

    Attributes:
        step_count: The number of completed training steps.
        pseudo_labelled_count: The number of pseudo-labelled frames in the last fit.
        samples: Training frames of all fits, for `SegmentationModel.calibrate`.
    """

    step_count: int
    pseudo_labelled_count: int
    samples: CalibrationSampleBuffer


def run_self_training(
    student: SegmentationModel,
    frames: Sequence[CachedFrame],
    tracker: BaseTracker | None,
    max_steps: int,
    budget: TimeBudget,
) -> TrainingSummary:
    """Train the student in place, on its device, alternating between pseudo-labelling and fitting.

    Args:
        student: The model to train.
        frames: The prompted and unprompted frames of all videos, in order.
        tracker: Provides the initial pseudo-labels. Without one, the first fit uses only the prompts.
        max_steps: The total number of training steps, if time allows.
        budget: The job's time budget. Time for calibration is reserved from it.

    Returns:
        The step and frame counts, and the calibration samples.
    """
    prompt_labels = {frame: make_prompt_labels(frame, student.classes) for frame in frames if frame.prompts}
    unprompted_frames = [frame for frame in frames if not frame.prompts]
    with budget.start_stage("Optical flow", 0.1) as stage:
        flow_masks = propagate_prompts(FlowTeacher, frames, stage)
    with budget.start_stage("Tracking", 0.4) as stage:
        tracker_masks = propagate_prompts(partial(VerifiedTrackerTeacher, tracker), frames, stage) if tracker else {}

    pseudo_labels = {
        frame: make_initial_labels(student.classes, flow_masks.get(frame, {}), masks)
        for frame, masks in tracker_masks.items()
        if masks
    }
    step_count, samples = 0, CalibrationSampleBuffer()
    for index, step_fraction in enumerate(STEP_FRACTIONS):
        if budget.remaining_seconds <= 0 or step_count == max_steps:
            break
        if index > 0:
            pseudo_labels = {
                frame: make_student_labels(
                    prediction, student.classes, flow_masks.get(frame, {}), tracker_masks.get(frame, {})
                )
                for frame, prediction in predict_frames(student, unprompted_frames, budget, time_fraction=0.1)
            }
        remaining_fraction = step_fraction / sum(STEP_FRACTIONS[index:])
        fit_steps = max(1, round(remaining_fraction * (max_steps - step_count)))
        seconds_before = budget.remaining_seconds
        with budget.start_stage(f"Fit {index + 1} of {len(STEP_FRACTIONS)}", 0.9 * remaining_fraction, "step") as stage:
            data = _CachedFrameDataModule(student, prompt_labels, pseudo_labels, fit_steps)
            step_count += _DeadlineTrainingModule(student, fit_steps, stage, samples).fit(data)
        if index == 0:
            budget.reserve_seconds(
                CALIBRATION_STEP_EQUIVALENT * (seconds_before - budget.remaining_seconds) / step_count
            )
    return TrainingSummary(step_count, len(pseudo_labels), samples)


def calibrate_thresholds(
    student: SegmentationModel, predictions: Iterable[tuple[CachedFrame, TemporalPrediction]]
) -> dict[str, float]:
    """Lower each class's bias, in place, by the logit threshold that best reproduces its prompts.

    Args:
        student: The trained model.
        predictions: Its predictions for prompted frames.

    Returns:
        The IoU with the prompts at the selected threshold, for each class that could be evaluated.
    """
    areas = np.zeros((2, len(student.classes), len(LOGIT_THRESHOLDS)))
    for frame, prediction in predictions:
        for name, prompt in frame.prompts.items():
            channel = student.classes.index(name)
            masks = resize_array(prediction.current[channel], prompt.shape[:2]) > expit(LOGIT_THRESHOLDS)[:, None, None]
            areas[:, channel] += compute_intersection_and_union(masks, prompt)
    intersection, union = areas
    ious = intersection / union.clip(min=1)
    (bias,) = (student.get_parameter(key).data for key in student.get_class_tensor_keys() if key.endswith("bias"))
    bias.view(len(student.classes), -1).sub_(torch.from_numpy(LOGIT_THRESHOLDS[ious.argmax(1), None]).to(bias))
    return {name: float(ious[channel].max()) for channel, name in enumerate(student.classes) if union[channel].any()}


class _CachedFrameDataModule(SegmentationDataModule):
    """One epoch of `step_count` batches of augmented crops."""

    def __init__(
        self,
        model: SegmentationModel,
        prompt_labels: Mapping[CachedFrame, ClassMasks],
        pseudo_labels: Mapping[CachedFrame, ClassMasks],
        step_count: int,
    ) -> None:
        sequences = _make_sequences(model, prompt_labels)
        if pseudo_labels:
            sequences = mix_sequences(sequences, _make_sequences(model, pseudo_labels), PSEUDO_LABEL_FRACTION)
        height, width = np.minimum(CROP_SIZE, sequences[0].frames[0].image().shape[:2]).tolist()
        augmentation = SINGLE_OBJECT_AUGMENTATION if len(model.classes) == 1 else MULTI_OBJECT_AUGMENTATION
        super().__init__(".", BATCH_SIZE, (height, width), augmentation, samples_per_epoch=step_count * BATCH_SIZE)
        self._sequences, self._sample_format = sequences, model.sample_format

    @override
    def read(self) -> Splits:
        return Splits(self._sample_format.classes, self._sequences)

    @override
    def get_sample_format(self) -> SampleFormat:
        return self._sample_format


def _make_sequences(model: SegmentationModel, labels: Mapping[CachedFrame, ClassMasks]) -> list[LabelledSequence]:
    # Each frame is its own sequence, so that it enters the OOD feature bank. It is resized once, not for every sample.
    sequences = []
    for frame, masks in labels.items():
        name, image = f"{frame.video_name} frame {frame.number}", model.frame_scale.apply(frame.image)
        resized_masks = {class_name: resize_mask(mask, image.shape) for class_name, mask in masks.items()}
        sequences.append(LabelledSequence(name, [LabelledFrame(name, partial(np.asarray, image), resized_masks.copy)]))
    return sequences


class _DeadlineTrainingModule(pl.LightningModule):
    """Runs a model's training step until a deadline, and shortens the schedule so that the rate still decays to zero.

    Muon learns a new object in far fewer steps than AdamW, and at rates at which AdamW forgets the initial weights.
    """

    def __init__(
        self, model: SegmentationModel, max_steps: int, stage: Stage, samples: CalibrationSampleBuffer
    ) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last).train()
        self.automatic_optimization = False
        self._max_steps, self._stage, self._samples = max_steps, stage, samples
        self._step_count = 0

    def fit(self, data: SegmentationDataModule) -> int:
        # Returns the number of completed steps, and leaves the model in eval mode on its device.
        device = self.model.device
        with _silence_lightning():
            trainer = pl.Trainer(
                accelerator=device.type,
                devices=1,
                precision=select_precision(device),
                max_epochs=1,
                plugins=[fabric.plugins.environments.LightningEnvironment()],  # One process, even in a cluster job.
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            try:
                trainer.fit(self, data)
            except pl.utilities.exceptions.SIGTERMException:
                raise SystemExit(SIGTERM_EXIT_STATUS) from None
            except SystemExit:  # Lightning converts KeyboardInterrupt to this.
                raise KeyboardInterrupt from None
        self.model.to(device).eval()
        return self._step_count

    @override
    def configure_optimizers(self) -> list[Optimizer]:
        trainable = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        head = {trainable[key] for key in self.model.get_class_tensor_keys() if key in trainable}
        matrices = {convolution.weight for convolution in get_quantizable_convolutions(self.model.net)} - head
        muon_parameters = [parameter for parameter in trainable.values() if parameter in matrices]
        adamw_groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in trainable.values() if parameter not in matrices | head]},
            {"params": list(head), "lr": HEAD_RATE_FACTOR * LEARNING_RATE},
        ]
        optimizers = [
            Float32Muon(muon_parameters, LEARNING_RATE, momentum=MOMENTUM),
            AdamW(adamw_groups, LEARNING_RATE, fused=True),
        ]
        self._schedules = [WarmupAndDecay(optimizer, self._max_steps) for optimizer in optimizers]
        return optimizers

    @override
    def on_train_start(self) -> None:
        self._stage.progress_bar.reset(self._max_steps)
        self._start_time = monotonic()

    @override
    def training_step(self, batch: Batch, batch_idx: int) -> None:
        self._samples.add(self.model.read_batch(batch))
        self.zero_grad()
        self.manual_backward(self.model.training_step(batch, batch_idx))
        clip_grad_norm_(self.parameters(), MAX_GRADIENT_NORM)
        for optimizer in self.trainer.optimizers:
            optimizer.step()

    @override
    def on_train_batch_end(self, *_: Any) -> None:
        self._step_count += 1
        self._stage.progress_bar.update()
        seconds_per_step = max(monotonic() - self._start_time, 1e-6) / self._step_count
        reachable_steps = self._step_count + max(0, self._stage.remaining_seconds) / seconds_per_step
        for schedule in self._schedules:
            schedule.total_steps = min(self._max_steps, reachable_steps)
            schedule.step()
        self.trainer.should_stop = reachable_steps < self._step_count + 1


@contextmanager
def _silence_lightning() -> Iterator[None]:
    # Its messages and warnings concern a Trainer that the user did not configure.
    logger = logging.getLogger(pl.__name__)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=pl.__name__)
            yield
    finally:
        logger.setLevel(previous_level)
