from argparse import ArgumentError, ArgumentParser

import numpy as np
import pytest
from factories import make_scene, save_image, write_video

from surgseg.annotations.prompts import LazyMask
from surgseg.cli.options import add_prompt_options, load_prompts
from surgseg.inference.prompts import Box, Point, crop_prompts, hash_prompts, resolve_frame_prompts, resolve_prompts
from surgseg.media.roi import ROI, Region
from surgseg.media.video import Video

IMAGE, LABELS = make_scene(0)
BAR, SQUARE = LABELS == 1, LABELS == 2
LAZY_BAR = LazyMask(BAR.shape, BAR.copy)
LEFT_EYE = ROI(Region(top=4, bottom=60, left=2, right=48), stretch=2, stereo=True)


def parse_prompt_options(*arguments):
    parser = ArgumentParser(exit_on_error=False)
    add_prompt_options(parser)
    return load_prompts(parser.parse_args(arguments))


def test_resolve_prompts_unites_files_and_lazy_masks(tmp_path):
    video = Video(write_video(tmp_path / "video.mp4", [IMAGE] * 3))
    resolved = resolve_prompts({2: {"tools": [LAZY_BAR, save_image(tmp_path / "square.png", SQUARE)]}}, video)
    assert np.array_equal(resolved[2]["tools"], BAR | SQUARE)


def test_resolve_prompts_refuses_missing_frame(tmp_path):
    with pytest.raises(ValueError, match="has no frame 4"):
        resolve_prompts({4: {"bar": BAR}}, Video(write_video(tmp_path / "video.mp4", [IMAGE] * 3)))


def test_resolve_prompts_keeps_box_position_in_letterboxed_video(tiny_sam, tmp_path):
    save_image(tmp_path / "1.png", np.pad(IMAGE, ((0, 0), (30, 30), (0, 0))))
    mask = resolve_prompts({1: {"bar": Box(34, 8, 80, 24)}}, Video(tmp_path))[1]["bar"]
    assert np.array_equal(mask, np.pad(BAR, ((0, 0), (30, 30))))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (Point(100, 5), "outside the 96x64 frame"),
        (Point(float("nan"), 5), "outside"),
        (Box(100, 5, 120, 9), "outside"),
        (Box(0.1, 0.2, 0.5, 0.9), "not in fractions"),
        ([Point(5, 5, negative=True)], "only negative"),
        ((4, 8, 50, 24), "wrap a box"),
    ],
)
def test_invalid_prompt_is_refused(prompt, message):
    with pytest.raises(ValueError, match=message):
        resolve_frame_prompts({"bar": prompt}, IMAGE)


def test_crop_prompts_transforms_to_roi():
    cropped = crop_prompts({"bar": [Box(4, 0, 50, 24), Point(10, 10, negative=True)]}, LEFT_EYE, LABELS.shape)
    assert cropped == {"bar": [Box(4, 0, 92, 20), Point(16, 6, negative=True)]}


@pytest.mark.parametrize("prompt", [SQUARE, Point(60, 40)])
def test_crop_prompts_refuses_right_eye(prompt):
    with pytest.raises(ValueError, match="outside the left eye"):
        crop_prompts({"square": prompt}, LEFT_EYE, LABELS.shape)


def test_hash_prompts_distinguishes_content_and_frame(tmp_path):
    prompts = [BAR, SQUARE, Point(1, 2), Point(1, 2, negative=True), save_image(tmp_path / "a.png", LABELS)]
    assert len({hash_prompts({number: {"a": prompt}}) for prompt in prompts for number in (1, 2)}) == 10


@pytest.mark.parametrize("prompt", [[255 * BAR], LAZY_BAR])
def test_hash_prompts_ignores_mask_representation(prompt):
    assert hash_prompts({1: {"a": prompt}}) == hash_prompts({1: {"a": BAR}})


def test_prompt_options_accept_any_frame():
    prompts = parse_prompt_options(
        "--point", "tip=5,6@30", "--box", "left tool=1, 2, 30.5, 40", "--negative-point", "left tool=(3,4)@1"
    )
    assert prompts == {1: {"left tool": [Box(1, 2, 30.5, 40), Point(3, 4, negative=True)]}, 30: {"tip": [Point(5, 6)]}}


@pytest.mark.parametrize("text", ["1,2,3,4", "a=1,2,3", "a=1,2,3,4@0", "a=1,2,3,4@", "a=9,2,3,4", "a=1,2,inf,4"])
def test_malformed_box_option_is_refused(text):
    with pytest.raises(ArgumentError, match=r"NAME=X0,Y0,X1,Y1|is empty"):
        parse_prompt_options("--box", text)
