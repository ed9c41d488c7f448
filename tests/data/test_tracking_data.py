import numpy as np
import pytest
import torch
from factories import CLASSES, compute_iou, make_small_model, make_trainer

from surgseg.data import Augmentation, TrackingDataModule, tracking
from surgseg.data.datasets import SampleRequest
from surgseg.media.arrays import IGNORE_INDEX


@pytest.fixture
def data(operations):
    augmentation = Augmentation(photometric=False)
    return TrackingDataModule(
        operations, {"parts": CLASSES}, val=["op0"], augmentation=augmentation, samples_per_epoch=4
    )


@pytest.fixture
def model():
    return make_small_model(memory="deep", clip_length=3, classes=["instrument"])


@pytest.fixture
def dataset(data, model):
    with data.use_sample_format(model.sample_format):
        return data.train_dataset


def load_samples(dataset):
    return [dataset[SampleRequest(seed % 3, seed)] for seed in range(60)]


def test_clip_masks_stay_aligned_with_images(dataset, monkeypatch):
    monkeypatch.setattr(tracking, "SHADOW_PROBABILITY", 0)  # a shadow would defeat the brightness threshold
    ious = []
    for sample in load_samples(dataset):
        instrument_masks, is_bright = sample["masks"][:, 0], sample["image"].amax(1) > 120
        ious.append(compute_iou(is_bright & (instrument_masks != IGNORE_INDEX), instrument_masks == 1))
    assert np.mean(ious) > 0.9


def test_clip_objects_are_prompted_and_can_reappear(dataset):
    is_visible = torch.stack([sample["masks"][:, 1:].flatten(2).any(2) for sample in load_samples(dataset)], 1).bool()
    assert torch.equal(is_visible[0], is_visible.any(0))
    assert (is_visible[0] & ~is_visible[1] & is_visible[2]).any()


def test_clip_is_determined_by_seed(dataset):
    assert torch.equal(dataset[SampleRequest(0, 5)]["image"], dataset[SampleRequest(0, 5)]["image"])


def test_other_masks_exclude_validation_sequences(data):
    assert [sequence.name for sequence in data.training_sequences] == ["op1", "op2", "op1"]


def test_other_masks_add_objects_without_class_labels(data):
    masks = data.training_sequences[-1].frames[0].masks()
    assert (masks["instrument"] == IGNORE_INDEX).all()
    assert masks["jaws"].sum() == 400


def test_fit_updates_memory_decoder(data, model):
    initial_weight = model.net.mask.weight.clone()
    make_trainer().fit(model, data)
    assert not torch.equal(model.net.mask.weight, initial_weight)
