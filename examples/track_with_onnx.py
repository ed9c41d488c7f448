"""Track with ONNX Runtime alone.

surgseg export --out onnx
python examples/track_with_onnx.py onnx VIDEO
"""

import json
import sys
from collections import deque
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

directory, video = Path(sys.argv[1]), cv2.VideoCapture(sys.argv[2])
metadata, references = json.loads((directory / "model.json").read_text()), dict(np.load(directory / "references.npz"))
stages = {name: onnxruntime.InferenceSession(directory / f"{name}.onnx") for name in ("encode", "segment", "memorize")}
tensors = {"class_ids": np.arange(len(metadata["classes"]))[None]}
recent_frames = deque(maxlen=metadata["memory_frames"])


def run_stage(name):
    """Run a stage on its inputs in `tensors`, and store its outputs there."""
    outputs = stages[name].run(None, {port.name: tensors[port.name] for port in stages[name].get_inputs()})
    tensors.update(zip((port.name for port in stages[name].get_outputs()), outputs, strict=True))


index = 0
while (bgr := video.read()[1]) is not None:
    tensors["frame"] = cv2.resize(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), (metadata["width"], metadata["height"]))[None]
    tensors |= {
        name: np.concatenate([pinned, *(entry[name] for entry in recent_frames)], 1)
        for name, pinned in references.items()
    }
    run_stage("encode")
    run_stage("segment")
    if index % metadata["memory_every"] == 0:
        run_stage("memorize")
        recent_frames.append({"memory_keys": tensors["tokens"], "memory_values": tensors["values"]})
    masks = [cv2.resize(logits, bgr.shape[1::-1]) > 0 for logits in tensors["logits"][0]]
    print(json.dumps({name: int(mask.sum()) for name, mask in zip(metadata["classes"], masks, strict=True)}))
    index += 1
