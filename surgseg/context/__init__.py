"""Surgical context from masks: what each grasper holds or touches, and the state of the needle or knot.

It works with any segmenter's masks. Only `fit_context` imports torch.
"""

from surgseg.context.clock import LOOK_AHEAD
from surgseg.context.fitting import fit_context, measure_trial
from surgseg.context.inferencer import ContextInferencer, ContextQueue
from surgseg.context.keypoints import Keypoints, KeypointTrack
from surgseg.context.label_tables import read_gestures, read_labels
from surgseg.context.labels import GESTURES, write_gestures, write_labels
from surgseg.context.metrics import score_context, score_gestures, score_holds
from surgseg.context.model import ContextModel
from surgseg.context.tasks import TASKS, UNKNOWN, Context, Task
from surgseg.context.timeline import Event, Timeline

__all__ = [
    "GESTURES",
    "LOOK_AHEAD",
    "TASKS",
    "UNKNOWN",
    "Context",
    "ContextInferencer",
    "ContextModel",
    "ContextQueue",
    "Event",
    "KeypointTrack",
    "Keypoints",
    "Task",
    "Timeline",
    "fit_context",
    "measure_trial",
    "read_gestures",
    "read_labels",
    "score_context",
    "score_gestures",
    "score_holds",
    "write_gestures",
    "write_labels",
]
