"""Measures context accuracy on JIGSAWS videos that are mirrored, cropped, grayscale or faster.

    python benchmarks/other_cameras.py DATA [--split test] [--context fitted] [--look-ahead 2]

The transformed videos pass through the whole pipeline, including OOD detection, at the six frames per second that
context inference uses. Accuracy is the fraction of correct states; an unknown state is incorrect.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surgseg.context import LOOK_AHEAD, TASKS, UNKNOWN, read_gestures, read_labels
from surgseg.context.clock import TIME_STEPS_PER_SECOND
from surgseg.context.labels import get_gesture_codes, get_labelled_codes
from surgseg.data.jigsaws import FPS, JIGSAWSDirectory
from surgseg.experiments.jigsaws import select_trials
from surgseg.inference.pipeline import Pipeline
from surgseg.media.arrays import RGB
from surgseg.media.video import Frame, Video
from surgseg.transforms.photometric import convert_to_grayscale
from surgseg.trials import Trial

SWAPPED_HAND_COLUMNS = [2, 3, 0, 1, 4]


def crop_to_16_by_9(image: RGB) -> RGB:
    height, width, _ = image.shape
    margin = (height - width * 9 // 16) // 2
    return image[margin : height - margin]


class Perturbation(NamedTuple):
    transform_image: Callable[[RGB], RGB] = np.asarray
    speed: float = 1
    swaps_hands: bool = False


PERTURBATIONS = {
    "Plain": Perturbation(),
    "Mirrored": Perturbation(np.fliplr, swaps_hands=True),
    "16:9": Perturbation(crop_to_16_by_9),
    "Grey": Perturbation(convert_to_grayscale),
    "1.7 times as fast": Perturbation(speed=1.7),
    "Upside down": Perturbation(np.flipud),  # No model is trained for this, so its confidence should fall.
}


def iterate_perturbed_frames(video: Video, perturbation: Perturbation) -> Iterator[Frame]:
    """Yield the first frame of each time step. Frames keep their numbers, so the labels still apply."""
    fps = FPS * perturbation.speed

    def get_time_step(number: int) -> int:
        return int((number - 1) * TIME_STEPS_PER_SECOND / fps)

    for frame in video.select(lambda number: number == 1 or get_time_step(number) > get_time_step(number - 1)):
        image = np.ascontiguousarray(perturbation.transform_image(frame.image))
        yield Frame(frame.number, (frame.number - 1) / fps, image)


def evaluate_trial(
    pipeline: Pipeline, dataset: JIGSAWSDirectory, trial: Trial, perturbation: Perturbation
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return whether each labelled state is correct, its confidence, and whether each labelled gesture is correct."""
    results = pipeline.run(iterate_perturbed_frames(Video(dataset.get_video_path(trial)), perturbation))
    contexts_by_frame = {result.frame: result.context for result in results if result.context}
    numbers, contexts = np.array(list(contexts_by_frame)), contexts_by_frame.values()
    target_codes = get_labelled_codes(read_labels(dataset.get_context_labels_path(trial)), numbers)
    if perturbation.swaps_hands:
        target_codes = target_codes[:, SWAPPED_HAND_COLUMNS]
    is_correct = np.array([context.codes for context in contexts]) == target_codes
    confidences = np.array(
        [[reading.confidence for reading in context.readings.values()] for context in contexts], float
    )
    gestures = np.array([context.gesture_reading.code if context.gesture_reading else UNKNOWN for context in contexts])
    target_gestures = get_gesture_codes(read_gestures(dataset.get_gestures_path(trial)), numbers)
    is_labelled = target_codes != UNKNOWN
    return is_correct[is_labelled], confidences[is_labelled], (gestures == target_gestures)[target_gestures != UNKNOWN]


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--context", default="fitted")
    parser.add_argument("--look-ahead", type=float, default=LOOK_AHEAD)
    arguments = parser.parse_args()

    dataset, trials = select_trials(arguments.data / "jigsaws", arguments.split)
    print("| Task | Video | Accuracy | Of the plain video's | Mean confidence | No confidence | Gestures |")
    print("|---" * 7 + "|")
    for task in (task for task in TASKS if any(trial.task == task for trial in trials)):
        pipeline = Pipeline(task, context=arguments.context, look_ahead=arguments.look_ahead)
        accuracies = {}
        for name, perturbation in PERTURBATIONS.items():
            results = [evaluate_trial(pipeline, dataset, trial, perturbation) for trial in trials if trial.task == task]
            is_correct, confidences, is_gesture_correct = map(np.concatenate, zip(*results, strict=True))
            accuracies[name] = is_correct.mean()
            scores = [
                accuracies[name],
                accuracies[name] / accuracies["Plain"],
                np.ma.masked_invalid(confidences).mean(),
                np.isnan(confidences).mean(),
                is_gesture_correct.mean(),
            ]
            cells = ["" if score is np.ma.masked else f"{score:.3f}" for score in scores]
            print(f"| {task} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
