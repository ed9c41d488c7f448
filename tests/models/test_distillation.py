"""A teacher that completes the labels."""

import pytest
import torch
from factories import CLASSES, make_scene, make_small_model, make_trainer
from torch.utils.data import DataLoader

from surgseg.data import Augmentation, FolderDataModule
from surgseg.media.arrays import ANY_CLASS, IGNORE_INDEX
from surgseg.training import Distillation
from surgseg.training.distillation import complete_masks


@pytest.fixture
def teacher(tmp_path_factory):
    """Save a teacher that predicts jaws everywhere."""
    model = make_small_model("unet", exclusive=True)
    weight, bias = (model.get_parameter(name).data for name in model.get_class_tensor_keys())
    weight.zero_()
    bias.copy_(torch.tensor([0, -1, 1]))
    model.terms = "Research only."
    model.save_pretrained(directory := tmp_path_factory.mktemp("teacher"))
    return directory


def test_complete_masks_keeps_ground_truth():
    masks = torch.tensor(
        [[[1, 0, ANY_CLASS, IGNORE_INDEX, IGNORE_INDEX]], [[0, 0, ANY_CLASS, IGNORE_INDEX, IGNORE_INDEX]]],
        dtype=torch.uint8,
    )
    scores = torch.tensor([[[-1.0, 1, -2, 1, -1]], [[1, 1, -1, -1, -1]]])
    assert complete_masks(masks, scores).tolist() == [[[1, 0, 0, 1, 0]], [[0, 0, 1, 0, 0]]]


def test_student_gets_teacher_class_for_binary_masks(operations, teacher, device):
    augmentation = Augmentation(zoom=0, rotation=0, photometric=False)
    data = FolderDataModule(
        operations, CLASSES, val=["op0"], masks="parts", binary_masks="masks", augmentation=augmentation
    )
    student, has_shaft = make_small_model("unet", exclusive=True), {}

    def record_targets(clips, shared_step=student.shared_step):
        if student.training:
            assert clips.masks.max() == 1
            assert clips.masks[:, 0, 1].flatten(1).any(1).all()
            has_shaft.update(zip(clips.sequences, clips.masks[:, 0, 0].flatten(1).any(1).tolist(), strict=True))
        return shared_step(clips)

    student.shared_step = record_targets
    make_trainer(accelerator=device, devices=1, callbacks=[Distillation(teacher)]).fit(student, data)
    assert has_shaft == {"op1": True, "op2": False}
    assert student.terms == "Research only."


def test_missing_teacher_class_and_non_native_loader_raise(mask_dataset_root, teacher):
    with pytest.raises(ValueError, match="teacher's classes"):
        model = make_small_model("unet", classes=["jaws", "hook"])
        make_trainer(callbacks=[Distillation(teacher)]).fit(model, FolderDataModule(mask_dataset_root))
    with pytest.raises(ValueError, match="DataModule"):
        make_trainer(callbacks=[Distillation(teacher)]).fit(make_small_model("unet"), DataLoader([make_scene(0)]))


def test_validation_does_not_load_teacher(mask_dataset_root):
    trainer = make_trainer(callbacks=[Distillation("runs/gone")])
    (scores,) = trainer.validate(make_small_model("unet"), FolderDataModule(mask_dataset_root), verbose=False)
    assert "val/iou" in scores
