import shutil
import subprocess
import sys

import numpy as np
import pytest
from factories import make_scene, make_small_model, make_trainer, write_endovis, write_json
from PIL import Image

from surgseg.data import EndoVis2017DataModule
from surgseg.data.endovis import parse_instrument_type, read_sequence
from surgseg.experiments.endovis import cross_validate

LABELS = make_scene(1)[1]
EXPECTED_AREAS = {
    "binary": {"instrument": (LABELS > 0).sum()},
    "parts": {"shaft": (LABELS == 1).sum(), "claspers": (LABELS == 2).sum()},
    "type": {"large_needle_driver": (LABELS > 0).sum(), "other": 16},
}


def write_test_release(root):
    """Write the test release as it is distributed, with frames and labels in separate trees."""
    write_endovis(root / "instrument_2017_test", "test", range(1, 11))
    for archive, numbers in {"1_4": range(1, 5), "5_8": range(5, 9), "9_10": (9, 10)}.items():
        for name in (f"instrument_dataset_{number}" for number in numbers):
            frames = root / f"instrument_{archive}_testing" / name / "left_frames"
            shutil.move(root / "instrument_2017_test" / name / "left_frames", frames)
    return root


@pytest.mark.parametrize("layout", ["training", "test", "cropped"])
@pytest.mark.parametrize("task", EXPECTED_AREAS)
def test_read_sequence_gives_same_masks_for_all_layouts(tmp_path, layout, task):
    (frame,) = read_sequence(write_endovis(tmp_path, layout, [1]) / "instrument_dataset_1", task)
    assert {name: mask.sum() for name, mask in frame.masks().items() if mask.any()} == EXPECTED_AREAS[task]


def test_read_sequence_crops_real_raw_frame(real_data, tmp_path):
    source = real_data / "endovis2017_raw_frame"
    for name, directory in (("frame000.png", "left_frames"), ("parts000.png", "ground_truth/Prograsp_Forceps")):
        (tmp_path / directory).mkdir(parents=True)
        shutil.copy(source / name, tmp_path / directory / "frame000.png")
    (frame,) = read_sequence(tmp_path, "parts")
    expected = np.asarray(Image.open(source / "frame000.png").convert("RGB"))[28:1052, 320:1600]
    assert np.array_equal(frame.image(), expected)
    for mask in frame.masks().values():
        assert mask.shape == (1024, 1280)
        assert mask.any()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Left_Prograsp_Forceps_labels", "prograsp_forceps"),
        ("Maryland_Bipolar_Forceps_labels", "bipolar_forceps"),
        ("Right_Vessel_Sealer", "vessel_sealer"),
    ],
)
def test_parse_instrument_type(tmp_path, name, expected):
    assert parse_instrument_type(tmp_path / name) == expected


def test_parse_instrument_type_rejects_unknown_name(tmp_path):
    with pytest.raises(ValueError, match="Scalpel"):
        parse_instrument_type(tmp_path / "Scalpel")


def test_folds_hold_out_published_pairs(tmp_path):
    write_endovis(tmp_path / "cropped_train", "cropped")
    splits = [EndoVis2017DataModule(tmp_path, fold=fold).splits for fold in range(4)]
    held_out = [[int(sequence.name[-1]) for sequence in split.val] for split in splits]
    assert held_out == [[1, 3], [2, 5], [4, 8], [6, 7]]


@pytest.mark.parametrize(("fold", "numbers"), [(0, [1, 3, 9, 10]), (2, [4, 8, 9, 10]), (None, [9, 10])])
def test_test_split_excludes_training_videos(tmp_path, fold, numbers):
    root, test_root = write_endovis(tmp_path / "train", "training"), write_test_release(tmp_path / "test")
    test = EndoVis2017DataModule(root, fold=fold, test_root=test_root).splits.test
    assert [sequence.name for sequence in test] == [f"instrument_dataset_{number}" for number in numbers]
    assert np.array_equal(test[-1].frames[0].masks()["instrument"], make_scene(10)[1] > 0)


def test_metrics_are_reported_per_test_sequence(tmp_path):
    root, test_root = write_endovis(tmp_path / "train", "training"), write_endovis(tmp_path / "test", "test", [9, 10])
    data = EndoVis2017DataModule(root, fold=None, test_root=test_root)
    (metrics,) = make_trainer().test(make_small_model("unet", classes=["instrument"]), data, verbose=False)
    per_sequence = [metrics[f"test/instrument_dataset_{number}/iou"] for number in (9, 10)]
    assert metrics["test/iou"] == pytest.approx(np.mean(per_sequence))


def test_load_state_dict_rejects_other_fold(tmp_path):
    with pytest.raises(ValueError, match="trained with fold=1"):
        EndoVis2017DataModule(tmp_path, fold=0).load_state_dict(EndoVis2017DataModule(tmp_path, fold=1).state_dict())


def test_cross_validate_under_ddp_follows_protocol_and_rejects_changed_recipe(tmp_path):
    recipe = {
        "model": {"name": "stcn_lite", "options": {"width": 8, "reference_tokens": 24, "short_side": 64}},
        "data": {
            "class_path": "surgseg.data.EndoVis2017DataModule",
            "init_args": {"root": str(write_endovis(tmp_path / "train", "training"))},
        },
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "devices": 2, "strategy": "ddp_find_unused_parameters_true"},
    }
    config, output_directory = write_json(tmp_path / "recipe.yaml", recipe), tmp_path / "folds"
    command = [sys.executable, "-m", "surgseg", "cross-validate", f"--config={config}", f"--out={output_directory}"]
    command += ["--tasks=binary", f"--set=data.test_root={write_test_release(tmp_path / 'test')}"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Saved the last weights") == 4
    rows = [line.split(" | ")[1] for line in process.stdout.splitlines() if line.startswith("| binary")]
    assert rows == ["0", "1", "2", "3", "all", *map(str, range(1, 11)), "mean"]
    with pytest.raises(ValueError, match=r"fold0 was trained with trainer\.max_epochs 1, but the recipe has 2"):
        cross_validate(config, output_directory, ["binary"], ["--trainer.max_epochs=2"])
