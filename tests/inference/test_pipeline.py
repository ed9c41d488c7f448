from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from factories import compute_iou, make_scene

import surgseg
from surgseg.context import UNKNOWN
from surgseg.data.synthetic import render_frame
from surgseg.experiments.jigsaws import Experiment, select_trials
from surgseg.media.video import Frame, Video

FRAME = render_frame(2)


@pytest.fixture(scope="module")
def pipeline():
    return surgseg.Pipeline("suturing", context="rules")


@pytest.fixture(scope="module")
def two_clips():
    return [[render_frame(start + index / 30, seed).image for index in range(7)] for start, seed in ((0, 0), (5, 3))]


def process_image(pipeline, image):
    return next(pipeline.run([Frame(1, 0.0, image)]))


def add_pillarbox(array):
    return np.pad(array, ((0, 0), (107, 107), (0, 0))[: array.ndim])


def summarize_results(results):
    """Return a value that is equal for equal frame numbers, times, contexts and masks."""
    return [
        (result.frame, result.time, result.context, {name: hash(mask.tobytes()) for name, mask in result.masks.items()})
        for result in results
    ]


def test_run_yields_one_repeatable_result_per_frame(pipeline, clip):
    results = list(pipeline.run(clip))
    assert [result.frame for result in results] == list(range(1, 31))
    assert results[-1].time == pytest.approx(29 / 30)
    assert compute_iou(results[-1].masks["thread"], render_frame(29 / 30).masks["thread"]) > 0.6
    assert summarize_results(pipeline.run(clip)) == summarize_results(results)


@pytest.mark.parametrize("size", [(320, 240), (641, 481), (2880, 2160)])
def test_masks_have_source_size(pipeline, size):
    result = process_image(pipeline, cv2.resize(FRAME.image, size, interpolation=cv2.INTER_AREA))
    target = cv2.resize(FRAME.masks["rightgrasper"].view(np.uint8), size) > 0
    assert compute_iou(result.masks["rightgrasper"], target) > 0.7
    assert result.context.right_hold == 2


def test_pillarbox_does_not_change_masks_or_context(pipeline):
    expected, actual = process_image(pipeline, FRAME.image), process_image(pipeline, add_pillarbox(FRAME.image))
    assert np.array_equal(actual.masks["needle"], add_pillarbox(expected.masks["needle"]))
    assert actual.context == expected.context


def test_ood_frame_has_unknown_context(pipeline):
    context = process_image(pipeline, make_scene(0)[0]).context
    assert context.codes == (UNKNOWN,) * 5
    assert "unlike" in context.why("needle")


def test_task_mismatch_has_unknown_context(real_data):
    images = {}
    for task in ("suturing", "needle_passing", "knot_tying"):
        path = real_data / f"jigsaws/{task.title()}/video/{task.title()}_B002_capture1.avi"
        images[task] = next(iter(Video(path))).image
    for task in images:
        pipeline = surgseg.Pipeline(task, backend="torch")
        contexts = {image_task: process_image(pipeline, image).context for image_task, image in images.items()}
        assert [image_task for image_task, context in contexts.items() if UNKNOWN not in context.codes] == [task]


def test_image_model_runs_without_task(clip):
    results = surgseg.Pipeline(model="deeplabv3plus.instruments", every=10, backend="torch").run(clip)
    actual = [(result.frame, list(result.masks), result.context) for result in results]
    assert actual == [(number, ["instrument"], None) for number in (1, 11, 21)]


def test_model_without_task_classes_raises():
    with pytest.raises(ValueError, match="no class 'leftgrasper'"):
        surgseg.Pipeline("suturing", "deeplabv3plus.instruments")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"start": "first-mask"},
        {"start": "deeplabv3plus.jigsaws"},
        {"clear_every": 5},
        {"memory_frames": 0},
        {"single_frames": True},
    ],
    ids=str,
)
def test_experiment_evaluates_masks_and_context(jigsaws, options):
    scores = Experiment(context="rules", backend="torch", **options).run(*select_trials(jigsaws))["suturing"]
    assert scores["iou/thread/low"] <= scores["iou/thread"] <= scores["iou/thread/high"]
    assert scores["iou/thread"] > 0.6
    assert scores["paper"] > 0.6


def test_experiment_with_ground_truth_masks_recovers_context(jigsaws):
    assert Experiment("truth", "rules").run(*select_trials(jigsaws))["suturing"]["paper"] > 0.95


def test_prompts_add_objects_at_their_frames(zoo_model):
    tracker = surgseg.Tracker(zoo_model, start="prompts", backend="torch")
    masks = {name: add_pillarbox(mask) for name, mask in FRAME.masks.items()}
    frames = [Frame(number, number / 30, add_pillarbox(FRAME.image)) for number in (1, 2, 3)]
    prompts = {1: {"thread": masks["thread"]}, 2: {name: mask for name, mask in masks.items() if name != "thread"}}
    with pytest.raises(ValueError, match="needs masks of"):
        surgseg.Pipeline("suturing", tracker, "rules").run(frames, prompts={1: prompts[1]})
    results = list(surgseg.Pipeline("suturing", tracker, "rules").run(frames, prompts=prompts))
    assert not results[0].masks["needle"].any()
    assert np.array_equal(results[1].masks["needle"], masks["needle"])
    assert compute_iou(results[2].masks["thread"], masks["thread"]) > 0.6


@pytest.mark.parametrize(
    ("options", "message"), [({"every": 2}, "contains frame 2"), ({"model": "deeplabv3plus.jigsaws"}, "no prompts")]
)
def test_unusable_prompt_raises_before_run(clip, options, message):
    with pytest.raises(ValueError, match=message):
        surgseg.Pipeline(**options).run(clip, prompts={2: FRAME.masks})


def test_concurrent_runs_have_independent_state(pipeline, two_clips):
    expected = [summarize_results(pipeline.run(images)) for images in two_clips]
    assert expected[0] != expected[1]
    interleaved = zip(*zip(*map(pipeline.run, two_clips), strict=True), strict=True)
    assert list(map(summarize_results, interleaved)) == expected
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(summarize_results, map(pipeline.run, two_clips))) == expected


@pytest.mark.parametrize("context", ["rules", "fitted"])
def test_step_equals_run(two_clips, context):
    pipeline = surgseg.Pipeline("suturing", context=context)
    for images in two_clips:
        pipeline.reset()
        results = [pipeline.step(image[..., ::-1], bgr=True) for image in images]
        assert summarize_results(results) == summarize_results(pipeline.run(images))


def test_reused_capture_buffer_does_not_modify_results(pipeline, two_clips):
    def capture_frames():
        buffer = np.empty_like(FRAME.image)
        for image in two_clips[0]:
            buffer[:] = image
            yield buffer

    results = list(pipeline.run(capture_frames()))
    np.testing.assert_equal([result.image for result in results], two_clips[0])
    assert summarize_results(results) == summarize_results(pipeline.run(two_clips[0]))


def test_array_source_is_one_frame_or_stack_of_frames(pipeline):
    assert len(list(pipeline.run(FRAME.image))) == 1
    assert [result.time for result in pipeline.run(np.stack([FRAME.image / 255] * 2), fps=10)] == [0, 0.1]


def test_blank_first_frame_does_not_affect_next_frame(pipeline):
    blank_result, next_result = pipeline.run([0 * FRAME.image, FRAME.image], fps=6)
    assert blank_result.context.codes == (UNKNOWN,) * 5
    assert next_result.context.right_hold != UNKNOWN


def test_prompts_from_earlier_video_do_not_satisfy_task(zoo_model):
    tracker = surgseg.Tracker(zoo_model, start="prompts", backend="torch")
    tracker.step(FRAME.image, FRAME.masks)
    with pytest.raises(ValueError, match="needs masks of"):
        surgseg.Pipeline("suturing", tracker, "rules").run([FRAME.image])


def test_prompts_match_custom_frame_numbers(zoo_model):
    pipeline = surgseg.Pipeline(model=zoo_model, every=2, backend="torch")
    frames = [Frame(number, number / 30, FRAME.image) for number in range(100, 103)]
    prompt = {"gauze": FRAME.masks["needle"]}
    assert [result.masks["gauze"].any() for result in pipeline.run(frames, prompts={102: prompt})] == [False, True]
    with pytest.raises(ValueError, match="contains frame 101"):
        list(pipeline.run(frames, prompts={101: prompt}))


def test_prompt_after_last_frame_raises(zoo_model, clip):
    pipeline = surgseg.Pipeline(model=zoo_model, backend="torch")
    with pytest.raises(ValueError, match="contains frame 31"):
        pipeline.run(clip, prompts={31: FRAME.masks})
    with pytest.raises(ValueError, match="contains frame 2"):
        list(pipeline.run([FRAME.image], prompts={2: FRAME.masks}))


def test_model_without_references_requires_prompts():
    pipeline = surgseg.Pipeline(model=surgseg.create_model("stcn_lite", short_side=64), backend="torch")
    with pytest.raises(ValueError, match="only prompted objects"):
        pipeline.run([FRAME.image])
    (result,) = pipeline.run([FRAME.image], prompts={1: {"gauze": FRAME.masks["needle"]}})
    assert list(result.masks) == ["gauze"]


@pytest.mark.parametrize(("look_ahead", "expected_early_count"), [(None, 4), (1, 0)])
def test_waiting_results_are_yielded_before_source_error(zoo_model, look_ahead, expected_early_count):
    results, early_results = [], []

    def capture_frames():
        yield from [FRAME.image] * 4
        early_results.extend(results)
        raise OSError("disconnected")

    pipeline = surgseg.Pipeline("suturing", zoo_model, backend="torch", look_ahead=look_ahead)
    pipeline.segmenter.engine.allows_threads = False  # Prefetching would make the count depend on thread timing.
    with pytest.raises(OSError, match="disconnected"):
        results.extend(pipeline.run(capture_frames(), fps=6))
    assert [result.frame for result in results] == [1, 2, 3, 4]
    assert len(early_results) == expected_early_count
    assert compute_iou(results[0].masks["thread"], FRAME.masks["thread"]) > 0.6
    assert UNKNOWN not in results[0].context.codes
