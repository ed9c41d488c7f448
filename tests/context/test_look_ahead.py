import numpy as np
import pytest
from synthetic_steps import infer_contexts, render_step

from surgseg.context import ContextInferencer
from surgseg.inference.context_stage import add_context
from surgseg.inference.jobs.masks import StoredRun
from surgseg.inference.results import Result
from surgseg.media.coco.video import CocoWriter


def infer_steps(steps, look_ahead):
    return infer_contexts((render_step(step).masks for step in steps), look_ahead=look_ahead)


@pytest.mark.parametrize(("method", "max_delay"), [("fitted", 30), ("rules", 0)])
def test_queue_returns_every_frame_in_order_within_look_ahead(method, max_delay):
    queue, returned = ContextInferencer("suturing", method).queue(look_ahead=1), []
    for index in range(62):
        returned += [item for item, _ in queue.push(index, render_step(index // 5).masks, index / 30)]
        assert index - max_delay < len(returned) <= max(0, index - max_delay + 5)
    assert returned + [item for item, _ in queue.flush()] == list(range(62))


def test_context_depends_only_on_frames_within_look_ahead():
    original, edited = infer_steps(range(20), look_ahead=1), infer_steps([*range(14), *range(40, 46)], look_ahead=1)
    assert original[:8] == edited[:8]
    assert original[8] != edited[8]


def test_zero_look_ahead_equals_step():
    inferencer = ContextInferencer("suturing", fps=6)
    assert infer_steps(range(12), look_ahead=0) == [inferencer.step(render_step(step).masks) for step in range(12)]


def test_pending_frames_are_yielded_before_source_error():
    def generate_results():
        yield from (Result(step + 1, step / 6, render_step(step).masks, None) for step in range(3))
        raise OSError("unreadable")

    results = add_context(generate_results(), ContextInferencer("suturing"), look_ahead=2)
    assert [next(results).frame for _ in range(3)] == [1, 2, 3]
    with pytest.raises(OSError, match="unreadable"):
        next(results)


@pytest.mark.parametrize("look_ahead", [-1, 10, np.nan])
def test_look_ahead_out_of_range_is_rejected(look_ahead):
    with pytest.raises(ValueError, match="from 0 to 3 seconds"):
        ContextInferencer("suturing", "rules").queue(look_ahead)


def test_context_is_inferred_from_coco_file(tmp_path):
    inferencer = ContextInferencer("suturing", "rules")
    with CocoWriter(tmp_path, inferencer.task.objects) as writer:
        writer.add(61, render_step(12).masks)
    (result,) = StoredRun(tmp_path / "annotations/instances_default.json", inferencer.task).infer_context(inferencer)
    assert (result.frame, result.time, result.context.names["right_hold"]) == (61, 2, "needle")
