import numpy as np
import pytest
import pytorch_lightning as pl
from factories import make_scene, save_image, write_endovis, write_json
from PIL import Image

import surgseg
from surgseg.cli import main
from surgseg.data import Augmentation, EndoVis2017DataModule, MultiTaskDataModule
from surgseg.data.multitask import DEFAULT_FRACTIONS
from surgseg.experiments.endovis import cross_validate
from surgseg.training import Distillation
from surgseg.transforms import photometric

NETWORK = {
    "encoder": "test_efficientnet",
    "decoder": {"encoder_depth": 2, "decoder_channels": [8, 8]},
    "short_side": 32,
}
FRACTIONS = DEFAULT_FRACTIONS | {"unlabelled_frames": 0.25}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_endovis(root / "endovis2017", "cropped")
    image, labels = make_scene(0, (64, 96))
    for split, sequence in [
        ("endoscopy/train", "parts"),
        ("endoscopy/train", "binary"),
        ("endoscopy/train", "endovis2017_small"),
        ("endoscopy/test", "op4"),
        ("colorectal/train", "prokto1"),
        ("colorectal/test", "prokto3"),
    ]:
        save_image(root / split / "images" / sequence / "0.jpg", image)
        save_image(root / split / "masks" / sequence / "0.png", (labels > 0).astype(np.uint8))
    save_image(root / "endoscopy/train/parts/parts/0.png", labels)
    save_image(root / "unlabelled_frames/prostatectomy/0.jpg", image)
    save_image(root / "tool_boxes/train/images/v01/0.jpg", image)
    boxes = {
        "images": [{"id": 1, "file_name": "v01/0.jpg"}],
        "categories": [{"id": 1, "name": "hook"}, {"id": 2, "name": "grasper"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [0, 0, 20, 20]},
            {"image_id": 1, "category_id": 2, "bbox": [60, 30, 20, 20]},
        ],
    }
    write_json(root / "tool_boxes/train/boxes.json", boxes)
    return root


@pytest.fixture
def recipe(root, tmp_path):
    content = {
        "model": {"name": "unet", "options": NETWORK},
        "data": {"class_path": "surgseg.data.EndoVis2017DataModule", "init_args": {"root": str(root / "endovis2017")}},
        "trainer": {"max_epochs": 1, "enable_progress_bar": False},
    }
    return write_json(tmp_path / "recipe.yaml", content)


def get_pixel_labels(root, sequence_name, row, column):
    (sequence,) = (item for item in MultiTaskDataModule(root, FRACTIONS).splits.train if item.name == sequence_name)
    return {name: int(mask[row, column]) for name, mask in sequence.frames[0].masks().items() if mask[row, column]}


def find_pixel(label):
    return np.argwhere(make_scene(0, (64, 96))[1] == label)[0]


def test_training_split_excludes_test_and_duplicate_sequences(root):
    names = {sequence.name for sequence in MultiTaskDataModule(root, val=["binary"]).splits.train}
    assert names == {*(f"instrument_dataset_{number}" for number in (2, 4, 6, 7, 8)), "parts", "prokto1", "v01"}


def test_sampling_weights_follow_fractions(root):
    train = MultiTaskDataModule(root, {"endovis2017": 0.6, "colorectal": 0.4}).splits.train
    assert [sequence.weight for sequence in train] == pytest.approx([0.12] * 5 + [0.4])


@pytest.mark.parametrize("options", [{"val": ["prokto3"]}, {"fractions": {"jigsaws": 1}}])
def test_unknown_name_raises(root, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MultiTaskDataModule(root, **options).read()


def test_endovis_other_type_is_instrument_with_unlabelled_parts(root):
    expected = {"instrument": 1, "other": 1} | dict.fromkeys(["shaft", "wrist", "claspers", "head"], 255)
    assert get_pixel_labels(root, "instrument_dataset_2", -1, 0) == expected


def test_head_label_leaves_wrist_and_claspers_as_candidates(root):
    labels = get_pixel_labels(root, "parts", *find_pixel(2))
    assert [labels.get(name, 0) for name in ("shaft", "wrist", "claspers", "head")] == [0, 255, 255, 1]


def test_laparoscopic_mask_excludes_robotic_types(root):
    labels = get_pixel_labels(root, "binary", *find_pixel(1))
    assert (labels["hook"], labels.get("vessel_sealer", 0)) == (255, 0)


@pytest.mark.parametrize(
    ("pixel", "candidates"),
    [((10, 10), {"wrist", "claspers", "hook"}), ((50, 10), {"shaft", "hook", "grasper"})],
    ids=["box_centre", "outside_boxes"],
)
def test_boxes_restrict_candidates(root, pixel, candidates):
    assert get_pixel_labels(root, "v01", *pixel) == dict.fromkeys({"instrument", "head", *candidates}, 255)


@pytest.mark.parametrize("is_grouped", [True, False])
def test_distillation_completes_all_labels(root, tmp_path, is_grouped):
    teacher_options = MultiTaskDataModule.get_model_options({})
    surgseg.create_model("unet", **teacher_options, **NETWORK).save_pretrained(tmp_path)
    options, values = teacher_options if is_grouped else {"classes": ["shaft", "head"], "exclusive": True}, set()
    recorder = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda *arguments: values.update(arguments[3]["masks"].unique().tolist())
    )
    callbacks = [Distillation(tmp_path, {"head": ["wrist", "claspers"]}), recorder]
    trainer = pl.Trainer(max_epochs=1, callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(surgseg.create_model("unet", **options, **NETWORK), MultiTaskDataModule(root, FRACTIONS))
    assert values == {0, 1}


def test_endovis_val_leaves_fold_unused(root):
    splits = EndoVis2017DataModule(root / "endovis2017", fold=0, val=[6]).splits
    assert [[int(item.name[-1]) for item in split] for split in (splits.train, splits.val)] == [[2, 4, 5, 7, 8], [6]]


def test_fit_takes_classes_and_exclusivity_from_data(recipe, tmp_path):
    assert main(["fit", f"--config={recipe}", f"--out={tmp_path / 'model'}", "--data.task=parts"]) == 0
    model = surgseg.create_model(tmp_path / "model")
    assert (model.classes, model.exclusive) == (["shaft", "wrist", "claspers"], True)


def test_multitask_cross_validation_scores_its_predictions(root, recipe, tmp_path):
    overrides = ["--data.task=multitask", "--model.options.learning_rate=0.03", "--trainer.max_epochs=8"]
    scores = cross_validate(recipe, tmp_path / "folds", overrides=overrides, folds=[1])
    assert sorted(path.name for path in (tmp_path / "folds").iterdir()) == ["multitask", "predictions"]
    ious = []
    for name in ("instrument_dataset_2", "instrument_dataset_5"):
        prediction = np.array(Image.open(tmp_path / "folds/predictions/binary" / name / "frame000.png")) > 0
        target = np.array(Image.open(root / "endovis2017" / name / "binary_masks/frame000.png").convert("L")) > 0
        ious.append((prediction & target).sum() / (prediction | target).sum())
    assert 0 < scores["binary"].folds[1][0] == pytest.approx(np.mean(ious))


def test_console_panels_clear_only_pixels_that_they_change(monkeypatch):
    monkeypatch.setattr(photometric, "_ENDOSCOPE_EFFECTS", ())
    for name, probability in {"BORDER": 0, "DARK_OBJECT": 0, "PANEL": 1}.items():
        monkeypatch.setattr(photometric, f"{name}_PROBABILITY", probability)
    image, masks = np.full((128, 160, 3), (255, 0, 0), np.uint8), np.ones((1, 128, 160), np.uint8)
    augmentation = Augmentation(photometric=False, endoscope=1)
    (augmented,) = photometric.augment_appearance([image], [masks], augmentation, np.random.default_rng(0))
    assert not masks.all()
    assert np.array_equal(masks[0] == 0, (augmented != image).any(2))
