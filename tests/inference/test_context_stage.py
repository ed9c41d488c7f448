import tracemalloc
import weakref
from collections import UserDict

import numpy as np
import pytest
from factories import write_video

from surgseg.context import UNKNOWN, ContextInferencer
from surgseg.data.synthetic import render_frame
from surgseg.inference.context_stage import MAX_BUFFERED_IMAGE_BYTES, ContextStage, add_context
from surgseg.inference.results import Result
from surgseg.media.roi import ROI, Region
from surgseg.media.video import Video
from surgseg.ood import OODStatus

MASKS = render_frame(2).masks


@pytest.fixture(scope="module")
def inferencer():
    return ContextInferencer("suturing")


@pytest.fixture
def video(tmp_path):
    write_video(tmp_path / "video.mp4", [np.full((16, 16, 3), 20 * index, np.uint8) for index in range(8)])
    return Video(tmp_path / "video.mp4")


def make_results(count, masks=MASKS, fps=30, **fields):
    return (Result(index + 1, index / fps, masks, None, **fields) for index in range(count))


def make_large_image():
    """Return an image whose `nbytes` is over a third of the buffer, without allocating it."""
    return np.broadcast_to(np.uint8(0), (MAX_BUFFERED_IMAGE_BYTES // 8000, 1000, 3))


def test_roi_determines_context(inferencer):
    padded_masks = {name: np.pad(mask, ((200, 200), (0, 640))) for name, mask in MASKS.items()}
    cropped = add_context(make_results(6, padded_masks, picture=ROI(Region(200, 680, 0, 640))), inferencer, 2)
    expected = add_context(make_results(6), inferencer, 2)
    assert [result.context for result in cropped] == [result.context for result in expected]


def test_ood_message_makes_context_unknown(inferencer):
    (result,) = add_context(make_results(1, doubt=OODStatus.STEREO.value), inferencer, 2)
    assert result.context.codes == (UNKNOWN,) * 5
    assert OODStatus.STEREO.value in result.context.why("needle")


@pytest.mark.parametrize("density", [0, 1e-4, 0.5, 1])
def test_waiting_masks_are_restored_exactly(inferencer, density):
    masks = {name: mask[:101, :133] for name, mask in MASKS.items()}
    masks["other"] = density > np.random.default_rng(0).random((133, 101)).T
    (result,) = add_context(make_results(1, masks), inferencer, 2)
    np.testing.assert_equal(result.masks, masks)


def test_lazy_masks_are_read_only_at_time_steps(inferencer):
    class LazyMasks(UserDict):
        was_read = False

        def __getitem__(self, name):
            self.was_read = True
            return super().__getitem__(name)

    results = [
        result._replace(masks=LazyMasks(MASKS)) for result in make_results(10, picture=ROI(Region(0, 480, 0, 640)))
    ]
    assert sum(result.masks.was_read for result in add_context(results, inferencer, 2)) == 2


def test_images_beyond_buffer_are_freed_and_decoded_again(inferencer, video):
    references = []

    def generate_results():
        for frame in video.every(2):
            references.append(weakref.ref(image := make_large_image()))
            yield Result(frame.number, frame.time, MASKS, None, image)

    results = ContextStage(inferencer, 2, video=video).process(generate_results())
    first = next(results)
    assert [reference() is not None for reference in references[:3]] == [True, True, False]
    assert first.image is references[0]()
    _, *reread_results = results
    np.testing.assert_equal([result.image for result in reread_results], [frame.image for frame in video][4::2])


def test_video_that_shrinks_during_run_raises(inferencer, video):
    results = ContextStage(inferencer, 2, video=video).process(make_results(9, image=make_large_image()))
    with pytest.raises(OSError, match="frame 9 cannot be read again"):
        list(results)


def test_end_of_video_unpacks_one_result_at_a_time(inferencer):
    masks = MASKS | {"large": np.zeros((2000, 2000), bool)}
    results = add_context(make_results(100, masks, fps=600), inferencer, 2)
    tracemalloc.start()
    try:
        result_count = sum(1 for _ in results)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result_count == 100
    assert peak_bytes < 10 * masks["large"].nbytes
