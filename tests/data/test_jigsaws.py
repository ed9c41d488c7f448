import shutil

import numpy as np
import pytest
from factories import read_files, save_image, write_json

from surgseg.annotations.superannotate import read_superannotate
from surgseg.data import JIGSAWSDataModule
from surgseg.data.jigsaws import read_split_table
from surgseg.data.synthetic import FRAME_SIZE, render_frame
from surgseg.media.arrays import IGNORE_INDEX
from surgseg.trials import Trial


@pytest.fixture
def jigsaws_copy(jigsaws, tmp_path):
    return shutil.copytree(jigsaws, tmp_path / "jigsaws")


def get_split_names(data):
    return [[trial.name[-7:] for trial in trials] for trials in data.trial_splits()]


def write_superannotate(path, *shapes):
    instances = [{"className": name, "type": kind, "points": points, "visible": False} for name, kind, points in shapes]
    return write_json(path, {"metadata": {"name": "frame_9999.png"}, "instances": instances})


def test_trial_parses_both_names():
    trial = Trial.parse("knot_tying_C002_capture1")
    assert trial == Trial.parse("Knot_Tying_S03_T02")
    assert trial.official_name == "Knot_Tying_C002"


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        (None, [["S02_T01", "S03_T01"], ["S03_T02"], ["S04_T01"]]),
        ("C", [["S02_T01", "S04_T01"], [], ["S03_T01", "S03_T02"]]),
        ("paper", [["S03_T01", "S03_T02"], ["S04_T01"], ["S02_T01"]]),
    ],
)
def test_trial_splits(jigsaws, test, expected):
    assert get_split_names(JIGSAWSDataModule(jigsaws, test=test)) == expected


def test_default_split_without_table_holds_out_zoo_test_trials(jigsaws_copy):
    (jigsaws_copy / "splits.csv").unlink()
    write_superannotate(jigsaws_copy / "annotations/Suturing_S03_T03/frame_0001.json")
    (jigsaws_copy / "Suturing/video/Suturing_C003_capture1.avi").touch()
    data = JIGSAWSDataModule(jigsaws_copy, val=[])
    assert get_split_names(data) == [["S02_T01", "S03_T01", "S03_T02", "S04_T01"], [], ["S03_T03"]]
    assert data.files.list_split_trials("test") == data.trial_splits()[2]
    assert data.files.list_split_trials("train") == data.trial_splits()[0]


@pytest.mark.parametrize("test", [None, "H"])
def test_pseudo_labels_exclude_test_trial_whose_video_is_elsewhere(jigsaws_copy, test):
    (jigsaws_copy / "splits.csv").unlink()
    data = JIGSAWSDataModule(jigsaws_copy, test=test)
    assert not data.is_training_video("Knot_Tying_H004_capture1")
    assert data.is_training_video("Knot_Tying_B001_capture1")


def test_real_default_split_is_same_without_table(real_data, tmp_path):
    for path in (real_data / "jigsaws").iterdir():
        if path.is_dir():
            (tmp_path / path.name).symlink_to(path)
    expected, actual = JIGSAWSDataModule(real_data / "jigsaws"), JIGSAWSDataModule(tmp_path)
    assert actual.trial_splits() == expected.trial_splits()
    assert set(actual.files.list_split_trials("test")) == set(expected.files.list_split_trials("test"))


def test_val_rejects_test_trial(jigsaws):
    with pytest.raises(ValueError, match="already a test trial"):
        JIGSAWSDataModule(jigsaws, val=["Suturing_D001"]).trial_splits()


def test_frame_numbers_start_at_one(jigsaws):
    frame = JIGSAWSDataModule(jigsaws).splits.train[0].frames[1]  # frame_0006.png
    rendered = {index: render_frame(1.6 + index / 30) for index in (4, 5, 6)}
    errors = {index: np.abs(frame.image().astype(int) - other.image).mean() for index, other in rendered.items()}
    assert min(errors, key=errors.get) == 5
    assert np.array_equal(frame.masks()["needle"], rendered[5].masks["needle"])


def test_read_does_not_modify_data_directory(jigsaws_copy):
    expected = read_files(jigsaws_copy)
    JIGSAWSDataModule(jigsaws_copy).read()
    assert read_files(jigsaws_copy) == expected


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "Suturing/video/Suturing_B001_capture1.avi").unlink(), "no video"),
        (
            lambda root: write_superannotate(root / "annotations/Suturing_B001/frame_0099.json"),
            "frame_0099.json labels a frame",
        ),
        (
            lambda root: save_image(root / "masks/needle/Suturing_B001/frame_0001.png", np.ones((9, 9), bool)),
            "video's size",
        ),
        (lambda root: (root / "masks/needle").rename(root / "masks/neddle"), "not named after a JIGSAWS class"),
        (
            lambda root: write_superannotate(
                root / "annotations/Suturing_B001/frame_0001.json", ("Gauze", "polygon", [])
            ),
            "Gauze",
        ),
    ],
)
def test_read_names_cause_of_invalid_data(jigsaws_copy, corrupt, message):
    corrupt(jigsaws_copy)
    with pytest.raises((OSError, ValueError), match=message):
        JIGSAWSDataModule(jigsaws_copy).read()


def test_read_superannotate_rasterizes_shapes(tmp_path):
    path = write_superannotate(
        tmp_path / "frame_0001.json",
        ("Left Grasper", "polygon", [10, 10, 19, 10, 19, 19, 10, 19]),
        ("Ring_4", "polygon", [0, 0, 40, 40, 40, 0, 0, 40]),  # self-intersecting
        ("Top Left Thread", "polyline", [100, 100, 199, 100]),
        ("Thread Polyline", "polyline", [5, 5]),
        ("Needle Tip", "point", []),
    )
    areas = {name: int(mask.sum()) for name, mask in read_superannotate(path, FRAME_SIZE).items()}
    assert areas == {"leftgrasper": 100, "ring": 881, "thread": 900}


def test_real_splits_have_documented_frame_counts(real_data):
    data = JIGSAWSDataModule(real_data / "jigsaws", val=[])
    counts = [sum(len(data.files.list_label_files(trial)) for trial in trials) for trials in data.trial_splits()]
    assert counts == [1154, 0, 333]


def test_missing_needle_passing_thread_is_ignored_only_in_training(jigsaws, tmp_path):
    (tmp_path / "Needle_Passing/video").mkdir(parents=True)
    for trial in ("Needle_Passing_B001", "Needle_Passing_C001"):
        video = tmp_path / f"Needle_Passing/video/{trial}_capture1.avi"
        shutil.copy(jigsaws / "Suturing/video/Suturing_B001_capture1.avi", video)
        ring = ("Ring_4", "polygon", [0, 0, 9, 0, 9, 9])
        write_superannotate(tmp_path / f"annotations/{trial}/frame_0001.json", ring)
    splits = JIGSAWSDataModule(tmp_path, test="C").splits
    train_masks, test_masks = (sequences[0].frames[0].masks() for sequences in (splits.train, splits.test))
    assert (train_masks["thread"] == IGNORE_INDEX).all()
    assert train_masks["ring"].max() == 1
    assert not train_masks["needle"].any()
    assert not test_masks["thread"].any()


@pytest.mark.parametrize(
    "text",
    [
        "\ufefftrial,split\r\nSuturing_B001,test\r\n,\r\nSuturing_C001,val\r\n",
        'Our splits;;\nSplit;Note;Trial\nTesting;"a;b";Suturing_S02_T01\nValidation ;;suturing_c001\n',
        "trial\tsplit\nSuturing_B001\ttest\nSuturing_C001\tvalid",
        "Splits, second version\ntrial|split\nSuturing_B001|test\nSuturing_C001|val\n",
        "trial,split,note,,\nSuturing_B001,test,checked; twice,,\nSuturing_C001,val,,,\n",
    ],
)
def test_split_table_accepts_spreadsheet_exports(jigsaws_copy, text):
    (jigsaws_copy / "splits.csv").write_text(text, encoding="utf-8", newline="")
    assert get_split_names(JIGSAWSDataModule(jigsaws_copy)) == [["S03_T02", "S04_T01"], ["S03_T01"], ["S02_T01"]]


@pytest.mark.parametrize("row", ["Suturing_C001,tset", "Suturing_C001", "Sutring_C001,test", "Suturing_S02_T01,train"])
def test_split_table_error_names_line(tmp_path, row):
    (tmp_path / "splits.csv").write_text(f"trial,split\nSuturing_B001,test\n{row}\n")
    with pytest.raises(ValueError, match=r"Line 3 of .*splits\.csv"):
        read_split_table(tmp_path / "splits.csv")


def test_split_table_requires_header(tmp_path):
    (tmp_path / "splits.csv").write_text("Suturing_B001,test\n")
    with pytest.raises(ValueError, match="header trial,split"):
        read_split_table(tmp_path / "splits.csv")


@pytest.mark.parametrize("is_truncated", [False, True])
def test_damaged_frame_cache_raises(jigsaws, tmp_path, monkeypatch, is_truncated):
    monkeypatch.setenv("SURGSEG_CACHE", str(tmp_path))
    frame = JIGSAWSDataModule(jigsaws).splits.train[0].frames[0]
    for entry in tmp_path.rglob("*.npy"):
        content = entry.read_bytes()
        entry.write_bytes(content[:1000] + (b"" if is_truncated else b"\xab" * 100 + content[1100:]))
    with pytest.raises(OSError, match="frame cache"):
        frame.image()
