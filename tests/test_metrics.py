import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surgseg.metrics import Dice, IoU
from surgseg.metrics.losses import bootstrapped_loss, dice_loss, log_jaccard_loss, object_dice_loss

# Frame 1: a scores 1/2 and b 1. Frame 2: a scores 1/4, and b is a false positive. Frame 3 is empty. c never occurs.
TARGET = torch.tensor([[[1, 1, 2, 0, 0]], [[1, 1, 1, 1, 0]], [[0, 0, 0, 0, 0]]])
PREDICTION = torch.tensor([[[1, 0, 2, 0, 0]], [[1, 0, 0, 0, 2]], [[0, 0, 0, 0, 0]]])


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("jigsaws", (3 / 8 + 1) / 2),
        ("mciou", (3 / 8 + 1 / 2) / 2),
        ("challenge", (3 / 4 + 1 / 4) / 2),
        ("isinet", (3 / 4 + 1 / 8) / 2),
    ],
)
def test_iou_known_value(protocol, expected):
    assert IoU("abc", protocol)(PREDICTION, TARGET) == pytest.approx(expected)


def test_per_class_omits_absent_class():
    dice = Dice("abc")
    dice.update(PREDICTION, TARGET)
    assert dice.per_class() == pytest.approx({"a": (2 / 3 + 2 / 5) / 2, "b": 1})


def test_iou_of_empty_frames_is_nan():
    assert math.isnan(IoU("abc")(PREDICTION[2:], TARGET[2:]))


def test_iou_excludes_ignored_pixels():
    assert IoU("a")(torch.tensor([[[1, 1, 0]]]), torch.tensor([[[1, 255, 255]]])) == 1


@pytest.mark.parametrize("metric_class", [IoU, Dice])
@pytest.mark.parametrize("protocol", ["jigsaws", "isinet"])
@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 1, 1, 4)], ids=["label_map", "masks"])
@pytest.mark.parametrize("values", [[0, 255, 255, 0], [0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]])
def test_target_of_0_and_255_is_rejected_as_ambiguous(metric_class, protocol, shape, values):
    metric = metric_class("a", protocol)
    metric.update(torch.tensor(values).view(shape).byte(), torch.tensor([0, 255, 255, 0]).view(shape).byte())
    for compute in (metric.compute, metric.per_class, metric.false_positive_rate):
        with pytest.raises(ValueError, match=r"target > 0.*ignore_index=255"):
            compute()


def test_explicit_ignore_index_accepts_target_without_foreground():
    assert math.isnan(IoU("a", ignore_index=255)(torch.tensor([[[0, 1]]]), torch.tensor([[[0, 255]]])))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_default_ignore_index_is_independent_of_batch_order(order):
    iou, targets = IoU("a"), torch.tensor([[[[0, 255]]], [[[1, 255]]]])
    for index in order:
        iou.update(targets[index].clamp(max=1), targets[index])
    assert iou.compute() == 1


@pytest.mark.parametrize("value", [-1, 0.5])
def test_update_rejects_invalid_target_value(value):
    with pytest.raises(ValueError, match="Expected"):
        IoU("a").update(torch.ones(1, 1, 1, 2).bool(), torch.tensor([[[[1, value]]]]))


def test_false_positive_requires_over_50_pixels():
    iou = IoU("a")
    prediction = torch.arange(100).expand(2, 1, 1, -1) < torch.tensor([50, 51]).view(2, 1, 1, 1)
    iou.update(prediction, torch.zeros(2, 1, 1, 100).byte())
    assert iou.false_positive_rate() == {"a": 0.5}


@pytest.mark.parametrize("prediction", [PREDICTION.float(), PREDICTION + 7, PREDICTION[:1]])
def test_update_rejects_invalid_prediction(prediction):
    with pytest.raises(ValueError, match="Expected"):
        IoU("abc").update(prediction, TARGET)


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from(["jigsaws", "mciou", "challenge", "isinet"]))
def test_iou_is_bit_identical_for_any_batch_size(seed, batch_size, protocol):
    prediction, target = torch.rand(2, 9, 3, 2, 4, generator=torch.Generator().manual_seed(seed)) > 0.8
    metric = IoU("abc", protocol)
    for batch in zip(prediction.split(batch_size), target.split(batch_size), strict=True):
        metric.update(*batch)
    assert metric.compute() == IoU("abc", protocol)(prediction, target)


def test_log_jaccard_loss_known_value():
    ones = torch.ones(1, 1, 100, 100)
    assert log_jaccard_loss(0 * ones, ones, ones) == pytest.approx(2 * math.log(2), abs=1e-3)  # H = log 2, J = 1/2


@pytest.mark.parametrize(("progress", "expected"), [(0.1, 0.15 * math.log(2)), (0.5, math.log(2))])
def test_bootstrapped_loss_narrows_to_hardest_pixels(progress, expected):
    ones = torch.ones(1, 1, 1, 100)
    logits = 30.0 * (torch.arange(100) >= 15) * ones
    assert bootstrapped_loss(logits, ones, ones, progress) == pytest.approx(expected)


def test_dice_loss_has_no_gradient_at_ignored_pixels():
    logits = torch.zeros(1, 1, 1, 2, requires_grad=True)
    dice_loss(logits, torch.ones(1, 1, 1, 2), torch.tensor([1.0, 0]).view(1, 1, 1, 2)).backward()
    assert (logits.grad != 0).flatten().tolist() == [True, False]


def test_dice_loss_keeps_gradient_for_missed_small_class():
    targets = (torch.arange(100_000) < 200).float().view(1, 1, 1, -1)
    logits = torch.full_like(targets, -15, requires_grad=True)
    dice_loss(logits, targets, torch.ones_like(targets)).backward()
    assert logits.grad[..., :200].sum() < -0.15  # the mean cross-entropy alone gives -0.006


def test_object_dice_loss_counts_small_object_beside_large_one():
    targets = (torch.arange(100_000) < torch.tensor([[20_000], [200]])).float().view(2, 1, 1, -1)
    logits, ones = 30 * (2 * targets - 1), torch.ones_like(targets)
    logits[1, ..., :200] = -3  # the small object is missed
    assert dice_loss(logits, targets, ones, miss_weight=0) < 0.02
    assert object_dice_loss(logits, targets, ones) > 0.35
