import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import surgseg
from surgseg.models.class_groups import ClassGroups

CLASSES = ["tool", "shaft", "jaws", "grasper", "hook", "scissors", "gauze"]
GROUP_NAMES = {"tool": [["shaft", "jaws"], ["grasper", "hook", "scissors"]]}
GROUPS = ClassGroups(CLASSES, GROUP_NAMES)
NETWORK = {"encoder": "test_efficientnet", "decoder": {"encoder_depth": 2, "decoder_channels": [8, 8]}}


def make_pixel(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[None, :, None, None]


def sample_logits():
    return 3 * torch.randn(2, len(CLASSES), 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    model = surgseg.create_model("unet", classes=CLASSES, class_groups=GROUP_NAMES, short_side=32, **NETWORK)
    model.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("members", [slice(1, 3), slice(3, 6)])
def test_group_scores_partition_parent(members):
    masks = GROUPS.compute_scores(sample_logits()) > 0
    assert torch.equal(masks[:, members].sum(1), masks[:, 0].long())


def test_group_probabilities_sum_to_parent():
    probabilities = GROUPS.compute_probabilities(sample_logits())
    assert torch.allclose(probabilities[:, 3:6].sum(1), probabilities[:, 0])


def test_partial_label_lowers_only_excluded_member():
    logits = make_pixel(0, 0, 0, 0, 0, 0, 0).requires_grad_()
    GROUPS.compute_loss(logits, make_pixel(1, 255, 255, 255, 255, 0, 0, dtype=torch.uint8)).backward()
    assert logits.grad.sign().flatten().tolist() == [0, 0, 0, -1, -1, 1, 0]


@pytest.mark.parametrize(("parent_logit", "has_loss"), [(2, True), (-2, False)])
def test_unlabelled_parent_uses_its_prediction(parent_logit, has_loss):
    masks = make_pixel(255, 255, 255, 0, 255, 0, 0, dtype=torch.uint8)
    assert bool(GROUPS.compute_loss(make_pixel(parent_logit, 0, 0, 0, 0, 0, 0), masks) > 0) == has_loss


def test_complete_masks_selects_best_candidate():
    masks = make_pixel(255, 1, 0, 0, 255, 255, 255, dtype=torch.uint8)
    completed = GROUPS.complete_masks(masks, make_pixel(5, -2, 2, 4, -3, -1, -6))
    assert completed.flatten().tolist() == [1, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    "names",
    [
        {"tool": [["shaft", "grasper"]]},
        {"tool": [["shaft"]]},
        {"arm": [["shaft", "jaws"]]},
        {"tool": [["shaft", "jaws"], ["jaws", "grasper"]]},
        {"tool": [["tool", "shaft"]]},
    ],
)
def test_invalid_groups_raise(names):
    with pytest.raises(ValueError, match="group"):
        ClassGroups(CLASSES, names)


def test_fit_learns_parts_inside_parent():
    pl.seed_everything(0)
    images, masks = torch.zeros(4, 3, 32, 32), torch.zeros(4, 3, 32, 32, dtype=torch.uint8)
    images[:, 0, 8:24, :16] = images[:, 1, 8:24, 16:] = 1
    masks[:, 0, 8:24] = masks[:, 1, 8:24, :16] = masks[:, 2, 8:24, 16:] = 1
    options = {"classes": CLASSES[:3], "class_groups": {"tool": [["shaft", "jaws"]]}, "learning_rate": 0.03}
    model = surgseg.create_model("unet", short_side=32, **options, **NETWORK)
    trainer = pl.Trainer(max_epochs=60, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, DataLoader(TensorDataset(images, masks), batch_size=4))
    assert ((model.predict(images) > 0) == masks).float().mean() > 0.97


def test_member_in_label_map_implies_parent(saved_model):
    labels = torch.zeros(1, 32, 32, dtype=torch.long)
    labels[:, :8], labels[:, 8:16] = CLASSES.index("shaft") + 1, CLASSES.index("gauze") + 1
    masks = surgseg.create_model(saved_model).read_batch((torch.rand(1, 3, 32, 32), labels)).masks
    assert torch.equal(masks[0, 0, 0] == 1, labels[0] == CLASSES.index("shaft") + 1)


@pytest.fixture(scope="module")
def checkpoint_path(saved_model):
    trainer = pl.Trainer(logger=False)
    trainer.strategy.connect(surgseg.create_model(saved_model))
    trainer.save_checkpoint(path := saved_model / "model.ckpt")
    return path


def test_checkpoint_keeps_groups(saved_model, checkpoint_path):
    images, model = torch.rand(1, 3, 32, 32), surgseg.models.UNet.load_from_checkpoint(checkpoint_path)
    assert torch.allclose(model.predict(images), surgseg.create_model(saved_model).predict(images), atol=1e-5)


def test_checkpoint_member_without_its_group_is_new_class(checkpoint_path):
    assert not surgseg.models.UNet.load_from_checkpoint(checkpoint_path, class_groups=None).has_trained_head


def test_class_subset_keeps_complete_group(saved_model):
    images = torch.rand(1, 3, 32, 32)
    expected = surgseg.create_model(saved_model).predict(images)[:, :3]
    assert torch.allclose(surgseg.create_model(saved_model, classes=CLASSES[:3]).predict(images), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("classes", "is_trained"), [(["tool"], True), (["tool", "shaft"], False), (["shaft", "jaws"], False)]
)
def test_member_without_its_group_is_new_class(saved_model, classes, is_trained):
    assert surgseg.create_model(saved_model, classes=classes).has_trained_head == is_trained


def test_grouped_model_matches_on_fast_path(saved_model):
    model, image = surgseg.create_model(saved_model), torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy()
    expected, actual = model.segment(image), surgseg.Segmenter(model).step(image)
    assert all((expected[name] == actual[name]).mean() > 0.98 for name in CLASSES)
