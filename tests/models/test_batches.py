"""How a user's images, masks and losses are read."""

import pytest
import segmentation_models_pytorch as smp
import torch
from factories import make_loader, make_samples, make_small_model, make_trainer
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from surgseg.media.arrays import IGNORE_INDEX, FrameScale

IMAGES, LABELS = next(iter(make_loader(make_samples(2))))
BINARY_MASKS = torch.stack([LABELS == 1, LABELS == 2], 1)
MEAN, STD = (torch.tensor(values)[:, None, None] for values in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
NORMALIZED = (IMAGES / 255 - MEAN) / STD


@pytest.fixture
def model():
    return make_small_model()


@pytest.mark.parametrize(
    "batch",
    [
        (IMAGES, LABELS),
        [IMAGES / 255, LABELS[:, None].float(), ["a", "b"]],
        {"image": IMAGES.permute(0, 2, 3, 1), "mask": BINARY_MASKS.permute(0, 2, 3, 1)},
        {"pixel_values": IMAGES[:, None], "labels": BINARY_MASKS[:, None].to(torch.uint16)},
    ],
)
def test_batch_forms_give_same_clips(model, batch):
    clips = model.read_batch(batch)
    assert torch.allclose(clips.pixels[:, 0].float(), IMAGES.float(), atol=1e-3)
    assert torch.equal(clips.masks[:, 0], BINARY_MASKS.byte())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((IMAGES.float(), LABELS), "Divide them by 255"),
        ((NORMALIZED, LABELS), "normalized=True"),
        ((IMAGES.long(), LABELS), "Convert them to uint8"),
        ((IMAGES / 230, LABELS), "Clamp them"),
        ((IMAGES, LABELS.mT), "masks are 96x64"),
        ((IMAGES, LABELS * 3), "the value 3"),
        ((IMAGES, (LABELS > 0) * 255), "the value 255.*mask > 0"),
        ((IMAGES, BINARY_MASKS * 255), "the value 255"),
        ((IMAGES, LABELS / 255), "ToTensor"),
        ((IMAGES, LABELS - 1), "ignore_index=-1"),
        ((IMAGES, nn.functional.one_hot(LABELS).movedim(-1, 1)), "none for the background"),
        ({"frame": IMAGES, "mask": LABELS}, r"the keys \['frame', 'mask'\]"),
        (IMAGES, "no tensor for the mask"),
    ],
)
def test_invalid_batch_is_refused_with_remedy(model, batch, message):
    with pytest.raises(ValueError, match=message):
        model.read_batch(batch)


@pytest.mark.parametrize(("value", "options"), [(255, {}), (-100, {"ignore_index": -100})])
def test_unlabelled_pixels_are_ignored(value, options):
    model, labels = make_small_model(**options), LABELS.masked_fill(LABELS == 2, value)
    assert torch.equal(model.read_batch((IMAGES, labels)).masks[:, 0, 0] == IGNORE_INDEX, LABELS == 2)


@pytest.mark.parametrize("value", [255, -100])
def test_explicit_ignore_index_accepts_batch_without_class(value):
    clips = make_small_model(ignore_index=value).read_batch((IMAGES, torch.full_like(LABELS, value)))
    assert (clips.masks == IGNORE_INDEX).all()


def test_normalized_option_accepts_imagenet_batches(model):
    normalized_model = make_small_model(normalized=True)
    assert torch.allclose(normalized_model.predict(NORMALIZED), model.predict(IMAGES), atol=1e-3)
    assert torch.equal(normalized_model.predict(IMAGES), model.predict(IMAGES))
    with pytest.raises(ValueError, match="normalized=False"):
        normalized_model(IMAGES / 255)


@pytest.mark.parametrize(
    ("loss", "exclusive"),
    [(nn.BCEWithLogitsLoss(), False), (smp.losses.DiceLoss("multilabel"), False), (nn.CrossEntropyLoss(), True)],
)
def test_custom_loss_has_no_gradient_at_unlabelled_pixels(model, loss, exclusive):
    model.loss, model.exclusive = loss, exclusive
    logits = torch.zeros(2, 2 + exclusive, 64, 96, requires_grad=True)
    masks = BINARY_MASKS.byte()
    masks[..., :10] = IGNORE_INDEX
    model.compute_mask_loss(logits, masks).backward()
    assert not logits.grad[..., :10].any()
    assert logits.grad[..., 10:].all()


def test_batch_verdict_does_not_depend_on_earlier_batches(model):
    model.read_batch((IMAGES, LABELS))
    with pytest.raises(ValueError, match="the value 255"):
        model.read_batch((IMAGES, (LABELS > 0) * 255))


def test_loss_of_wrong_mode_names_option():
    with pytest.raises(ValueError, match="exclusive=True"):
        make_trainer().fit(make_small_model(loss=smp.losses.DiceLoss("multiclass")), make_loader(make_samples()))


def test_validation_loaders_have_separate_metrics(model):
    empty = [(image, 0 * labels) for image, labels in make_samples()]
    first, _ = make_trainer().validate(model, [make_loader(make_samples()), make_loader(empty)], verbose=False)
    assert "val/iou/dataloader_idx_0" in first
    assert "val/iou/dataloader_idx_1" not in first


@pytest.mark.parametrize("short_side", [64, 240, 480])
@pytest.mark.parametrize("size", [(16, 8192), (8192, 16), (1080, 1920), (37, 53)])
def test_input_size_is_bounded_and_idempotent(short_side, size):
    compute_size = FrameScale(short_side).compute_input_size
    assert max(compute_size(size)) <= 4 * short_side
    assert compute_size(compute_size(size)) == compute_size(size)


def test_compiled_memory_network_does_not_trace_clip_synthesis():
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    model = make_small_model().train()
    clips = model.read_batch((torch.rand(2, 3, 64, 64), torch.ones(2, 64, 64, dtype=torch.long)))
    torch.compiler.reset()
    torch.compile(model.shared_step, backend=record_graph)(clips)
    assert len(graphs) <= 2
