"""The data sets, samplers and frame cache that all DataModules share."""

import gc
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from factories import (
    CLASSES,
    compute_iou,
    make_scene,
    make_small_model,
    make_trainer,
    read_files,
    save_image,
    write_mask_dataset,
    write_video,
)

from surgseg.data import Augmentation, FolderDataModule
from surgseg.data.datasets import SampleRequest
from surgseg.data.frame_cache import load_cached_frames
from surgseg.media.arrays import ANY_CLASS
from surgseg.media.drawing import show_batch
from surgseg.media.images import read_mask
from surgseg.utils.lightning import pl


@pytest.fixture
def root(tmp_path):
    return write_mask_dataset(tmp_path / "frames")


@pytest.fixture
def albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    return albumentations


def test_samples_differ_between_epochs_but_not_between_worker_counts(root):
    def load_epochs(num_workers):
        torch.manual_seed(1)
        loader = FolderDataModule(root, CLASSES, val=0, num_workers=num_workers).train_dataloader()
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            yield torch.cat([batch["image"] for batch in loader])

    first, second = load_epochs(2)
    assert not any(torch.equal(a, b) for a in first for b in second)
    assert all(map(torch.equal, load_epochs(0), (first, second), strict=True))


class CollectingTransform:
    """An identity transform that runs the garbage collector."""

    def __call__(self, **data):
        gc.collect()
        return data

    def set_random_seed(self, seed):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_worker_does_not_finalize_garbage_of_parent(root, tmp_path):
    data = FolderDataModule(root, CLASSES, transform=CollectingTransform(), samples_per_epoch=1, num_workers=1)
    loader = data.train_dataloader()
    garbage = CollectingTransform()
    garbage.cycle = garbage
    weakref.finalize(garbage, lambda: (tmp_path / f"{os.getpid()}.pid").touch())
    del garbage
    next(iter(loader))
    gc.collect()
    assert [path.stem for path in tmp_path.glob("*.pid")] == [str(os.getpid())]


def test_dataset_is_picklable(root):
    dataset, request = FolderDataModule(root, CLASSES).train_dataset, SampleRequest(0, 1)
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[request]["image"], dataset[request]["image"])


def test_resumed_run_with_workers_continues_at_next_epoch(root, tmp_path):
    def collect_batches(checkpoint=None):
        batches = []
        collector = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *args: batches.append(args[2]["image"]))
        checkpointer = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        trainer = make_trainer(max_epochs=2, callbacks=[collector, checkpointer], enable_checkpointing=True)
        data = FolderDataModule(root, batch_size=7, val=0, num_workers=1)
        trainer.fit(make_small_model(clip_length=1), data, ckpt_path=checkpoint)
        return batches

    _, expected = collect_batches()
    (resumed,) = collect_batches(tmp_path / "epoch=0.ckpt")
    assert torch.equal(resumed, expected)


def test_use_sample_format_builds_loader_without_trainer(root):
    data = FolderDataModule(root, batch_size=3)
    with data.use_sample_format(make_small_model(short_side=32, clip_length=3).sample_format):
        loader = data.train_dataloader()
    assert next(iter(loader))["masks"].shape[:4] == (3, 3, len(CLASSES), 32)
    assert data.get_sample_format().clip_length == 1


def test_use_sample_format_overrides_attached_trainer(root):
    data, trainer = FolderDataModule(root), make_trainer()
    trainer.validate(make_small_model(clip_length=2), data, verbose=False)
    with data.use_sample_format(make_small_model(clip_length=3).sample_format):
        assert data.get_sample_format().clip_length == 3
    assert data.trainer is trainer
    assert data.get_sample_format().clip_length == 2


@pytest.mark.parametrize("augmentation", [None, Augmentation(copy_paste=1)], ids=["default", "copy_paste"])
def test_augmented_masks_stay_aligned_with_images(root, augmentation):
    torch.manual_seed(0)
    batch = next(iter(FolderDataModule(root, CLASSES, batch_size=6, augmentation=augmentation).train_dataloader()))
    red, green, _ = batch["image"][:, 0].int().unbind(1)
    assert compute_iou(red > green + 60, batch["masks"][:, 0, 0] == 1) > 0.85


def test_show_batch_tiles_training_samples(root):
    assert show_batch(FolderDataModule(root, CLASSES, batch_size=6), columns=3).size == (3 * 96, 2 * 64)


def test_datasets_accept_integer_indices(root):
    data = FolderDataModule(root, CLASSES)
    assert [len(list(dataset)) for dataset in (data.train_dataset, data.val_dataset)] == [6, 1]
    assert not torch.equal(data.train_dataset[0]["image"], data.train_dataset[0]["image"])
    assert np.array_equal(data.val_dataset[-1]["masks"][0, 1], make_scene(6)[1] == 2)


def test_transform_replaces_augmentation_in_training_only(root, albumentations):
    transform = albumentations.Compose([albumentations.VerticalFlip(p=1), albumentations.ToTensorV2()])
    data = FolderDataModule(root, CLASSES, transform=transform)
    sample, (image, labels) = data.train_dataset[2], make_scene(2)
    assert np.array_equal(sample["image"][0].permute(1, 2, 0), image[::-1])
    assert np.array_equal(sample["masks"][0, 0], labels[::-1] == 1)
    assert np.array_equal(data.val_dataset[0]["masks"][0, 0], make_scene(6)[1] == 1)


def test_transform_parameters_are_sampled_once_per_clip(root, albumentations):
    data = FolderDataModule(root, transform=albumentations.InvertImg(p=0.5), batch_size=24, samples_per_epoch=24)
    with data.use_sample_format(make_small_model().sample_format):
        is_inverted = next(iter(data.train_dataloader()))["image"].float().mean((2, 3, 4)) > 120
    assert torch.equal(is_inverted[:, 0], is_inverted[:, 1])
    assert 0 < is_inverted[:, 0].sum() < 24


def test_transform_with_normalize_is_rejected(root, albumentations):
    with pytest.raises(ValueError, match="must not include Normalize"):
        FolderDataModule(root, CLASSES, transform=albumentations.Normalize()).train_dataloader()


def test_predict_returns_original_image_size(root):
    (scores,) = make_trainer().predict(make_small_model(short_side=32), FolderDataModule(root))
    assert scores.shape == (1, 2, 64, 96)


def test_binary_masks_supervise_foreground_but_not_class(operations):
    data = FolderDataModule(operations, CLASSES, val=["op0"], masks="parts", binary_masks="masks")
    assert [sequence.name for sequence in data.training_sequences] == ["op1", "op2"]
    masks = torch.from_numpy(np.stack(list(data.training_sequences[1].frames[0].masks().values())))[None]
    foreground = masks[0, 0] == ANY_CLASS
    assert torch.equal(foreground, torch.from_numpy(make_scene(2)[1] > 0))
    model = make_small_model("unet", exclusive=True)

    def compute_loss(predicted_class):
        logits = 20 * torch.nn.functional.one_hot(predicted_class * foreground, 3).permute(2, 0, 1)[None].float()
        return model.compute_mask_loss(logits, masks)

    assert compute_loss(1) == compute_loss(2)
    assert compute_loss(1) < 0.01
    assert compute_loss(0) > 1


@pytest.fixture
def load_cached_mask(tmp_path, monkeypatch):
    """Return a function that loads the mask of a one-frame video through an initially empty cache."""
    monkeypatch.setenv("SURGSEG_CACHE", str(tmp_path / "cache"))
    image, labels = make_scene(0)
    video, label_file = write_video(tmp_path / "a.mp4", [image]), save_image(tmp_path / "1.png", labels == 1)

    def load_mask(on_cache_miss=lambda: None):
        def read_masks(paths, size):
            on_cache_miss()
            return {"bar": read_mask(paths[0])}

        return load_cached_frames(video, {1: [label_file]}, read_masks, ["bar"])[0].masks()["bar"]

    return load_mask


def test_frame_cache_is_invalidated_by_changed_label_file(load_cached_mask, tmp_path):
    assert load_cached_mask().any()
    save_image(tmp_path / "1.png", np.zeros((64, 96), bool))
    assert not load_cached_mask().any()


def test_frame_cache_writes_one_entry_for_concurrent_misses(load_cached_mask, tmp_path):
    barrier = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as pool:
        masks = list(pool.map(load_cached_mask, [barrier.wait] * 2))
    assert all(np.array_equal(mask, make_scene(0)[1] == 1) for mask in masks)
    assert len(read_files(tmp_path / "cache")) == 1
