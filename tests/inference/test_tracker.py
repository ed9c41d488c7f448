import numpy as np
import pytest
import torch
from factories import CLASSES, compute_iou, make_scene, make_small_model
from hypothesis import given, settings
from hypothesis import strategies as st

import surgseg
from surgseg import Segmenter, Tracker
from surgseg.data.synthetic import render_frame
from surgseg.media.mask_folder import MaskFolder
from surgseg.media.video import Video

FRAMES = [render_frame(1.5 + index / 30) for index in range(8)]
SCENES = [make_scene(index) for index in range(8)]
IMAGE, LABELS = SCENES[0]


def render_with_gauze(index):
    image, mask = FRAMES[index].image.copy(), np.zeros((480, 640), bool)
    mask[360:440, 150 + 3 * index : 260 + 3 * index] = True
    image[mask] = (40, 90, 200)
    return image, mask


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_zoo_model_tracks_without_prompt(zoo_model, backend, device):
    tracker = Tracker(zoo_model.copy_for_inference().to(device), backend=backend)
    masks = tracker.track(frame.image for frame in FRAMES[:3])[-1]
    assert min(compute_iou(masks[name], target) for name, target in FRAMES[2].masks.items()) > 0.5
    assert not masks["ring"].any()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_prompted_object_is_added_tracked_and_dropped(zoo_model, backend, device):
    tracker = Tracker(zoo_model.copy_for_inference().to(device), ["needle"], backend=backend)
    assert list(tracker.step(render_with_gauze(0)[0])) == ["needle"]
    image, mask = render_with_gauze(1)
    assert np.array_equal(tracker.step(image, {"gauze": mask})["gauze"], mask)
    masks = tracker.track(render_with_gauze(index)[0] for index in range(2, 8))[-1]
    assert compute_iou(masks["gauze"], render_with_gauze(7)[1]) > 0.6
    tracker.drop("gauze")
    assert list(tracker.step(image)) == ["needle"]


def test_correction_replaces_tracked_object(zoo_model):
    tracker, (image, mask) = Tracker(zoo_model, start="prompts", backend="torch"), render_with_gauze(0)
    tracker.track([image] * 2, {"object": FRAMES[0].masks["rightgrasper"]})
    assert compute_iou(tracker.track([image] * 4, {"object": mask})[-1]["object"], mask) > 0.6


def test_occluded_object_is_detected_again(zoo_model):
    tracker, occluded_image = Tracker(zoo_model, backend="torch"), FRAMES[0].image.copy()
    occluded_image[:, :290] = occluded_image[400, 280]
    *_, occluded_masks, final_masks = tracker.track([FRAMES[0].image, *[occluded_image] * 4, FRAMES[0].image])
    assert occluded_masks["leftgrasper"].sum() < 50
    assert compute_iou(final_masks["leftgrasper"], FRAMES[0].masks["leftgrasper"]) > 0.7


def test_start_model_provides_initial_masks(zoo_model):
    start_model = surgseg.create_model("deeplabv3plus.jigsaws")
    masks = Tracker(zoo_model, start=start_model, backend="torch").step(FRAMES[0].image)
    assert masks["thread"].any()
    assert np.array_equal(masks["thread"], start_model.segment(FRAMES[0].image)["thread"])


@settings(max_examples=5)
@given(st.integers(1, 7))
def test_track_equals_single_steps(split_index):
    windowed, stepped = (Tracker(make_small_model(), backend="torch", memory_frames=2) for _ in range(2))
    images, prompt = [image for image, _ in SCENES], {"bar": LABELS == 1}
    windowed.track(images[:split_index], prompt)
    windowed.track(images[split_index:])
    for index, image in enumerate(images):
        stepped.step(image, None if index else prompt)
    assert np.array_equal(windowed.probabilities()["bar"], stepped.probabilities()["bar"])


def test_segmenter_track_equals_single_steps(zoo_model):
    segmenter, images = Segmenter(zoo_model, backend="torch"), [frame.image for frame in FRAMES[::7]]
    np.testing.assert_equal(segmenter.track(images), [segmenter.step(image) for image in images])


def test_segmenter_rejects_prompts():
    with pytest.raises(ValueError, match="no prompts"):
        Segmenter(make_small_model("unet"), backend="torch").track([IMAGE], {"bar": LABELS == 1})


def test_memory_is_bounded_and_pins_first_prompt():
    tracker = Tracker(make_small_model(), memory_every=1, memory_frames=3, backend="torch")
    tracker.step(IMAGE, {"bar": LABELS == 1, "square": LABELS == 2})
    first_entry = tracker.memory.pinned[0]
    for image, labels in SCENES * 3:
        tracker.step(image, {"bar": labels == 1})
    assert (len(tracker.memory.pinned), len(tracker.memory.recent)) == (4, 3)
    assert tracker.memory.pinned[0] is first_entry


def test_step_without_prompt_or_references_raises():
    with pytest.raises(ValueError, match="nothing to track"):
        Tracker(make_small_model(), backend="torch").step(IMAGE)


@pytest.mark.parametrize(("memory_frames", "expected"), [(None, CLASSES[:1]), (1, [CLASSES[0], "object"])])
def test_light_memory_stores_new_object_only_with_explicit_memory_frames(memory_frames, expected):
    tracker = Tracker(make_small_model(), memory_frames=memory_frames, backend="torch")
    tracker.track([IMAGE] * 3, {CLASSES[0]: LABELS == 1, "object": LABELS == 2})
    assert [list(entry.values) for entry in tracker.memory.recent] == [expected]


def test_first_prompt_after_first_frame():
    tracker = Tracker(make_small_model(), start="prompts", backend="torch")
    assert tracker.track([IMAGE] * 2) == [{}, {}]
    assert np.array_equal(tracker.step(IMAGE, {"bar": LABELS == 1})["bar"], LABELS == 1)


def test_expect_only_replaces_objects_with_empty_masks(zoo_model):
    tracker = Tracker(zoo_model, backend="torch")
    tracker.expect(["needle", "gauze"], only=True)
    masks = tracker.step(FRAMES[0].image)
    assert list(masks) == ["needle", "gauze"]
    assert not np.any(list(masks.values()))
    assert tracker.twin().objects == zoo_model.classes


@pytest.mark.parametrize(
    ("masks", "message"),
    [({"cropped": LABELS[:9] > 0}, "shape"), (dict.fromkeys(map(str, range(64)), LABELS > 0), "at most 64")],
    ids=["wrong_shape", "too_many_objects"],
)
def test_invalid_prompt_leaves_state_unchanged(masks, message):
    tracker = Tracker(make_small_model(), backend="torch")
    tracker.step(IMAGE, {"bar": LABELS == 1})
    with pytest.raises(ValueError, match=message):
        tracker.step(IMAGE, masks)
    assert list(tracker.step(IMAGE)) == ["bar"]


def test_stcn_in_openvino_matches_torch():
    model = make_small_model("stcn")
    trackers = [Tracker(model, memory_every=1, backend=backend) for backend in ("openvino", "torch")]
    for tracker in trackers:
        tracker.track([IMAGE] * 3, {"bar": LABELS == 1, "square": LABELS == 2})
    assert np.abs(trackers[0].probabilities()["bar"] - trackers[1].probabilities()["bar"]).mean() < 0.02


def test_deep_memory_holds_only_prompted_objects_in_frame_order():
    model = make_small_model(memory="deep")
    model.net.head.bias.data.zero_()  # Otherwise the prior's masks are empty.
    model.references.fill(torch.ones(9, model.net.key_channels), torch.ones(9, 2, 32), torch.arange(9.0))
    tracker = Tracker(model, memory_frames=2, backend="torch")
    masks, expected = tracker.step(IMAGE), model.segment(IMAGE)
    assert not tracker.memory.objects
    assert min(compute_iou(masks[name], expected[name]) for name in model.classes) > 0.9
    images = [image for image, _ in SCENES[1:4]]
    tracker.track(images, {"bar": SCENES[1][1] == 1})
    (group,) = tracker.memory.group_objects(tracker.memory.objects, tracker.engine.concatenate)
    assert group.names == ["bar"]
    assert group.keys.equal(torch.cat([tracker.encode(image).tokens for image in images], 1))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_prompt_model_tracks_real_instrument_after_occlusion(real_data, backend):
    directory = real_data / "new_scenes/val/robot_2"
    targets = MaskFolder(directory, ["instrument"])
    first_frame, *later_frames = Video(directory / "video.mp4").select(targets.numbers[:24:4].__contains__)
    tracker = Tracker(surgseg.create_model(surgseg.PROMPT_MODEL), start="prompts", backend=backend)
    tracker.step(first_frame.image, {"tool": targets[1]["instrument"]})
    tissue_image = np.ascontiguousarray(first_frame.image[:, :360].repeat(2, 1))
    assert tracker.step(tissue_image)["tool"].mean() < 0.01
    ious = [
        compute_iou(tracker.step(frame.image)["tool"], targets[frame.number]["instrument"]) for frame in later_frames
    ]
    assert np.mean(ious) > 0.8
