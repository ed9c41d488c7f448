"""Measures a tracker's identity switches between similar instruments, and its re-identification after an exit.

    python benchmarks/identity.py DATA [--split test] [--model MODEL]

Identity: both graspers of a JIGSAWS trial are prompted once, under names that are not classes, and tracked to its end.
Real exits: where the labels of such a trial lack a grasper, its IoU in the first labelled frame that has it again.
Simulated exits, because real ones are rare: a window of half the frame's width and height pans off an object in the
real video, stays away for three seconds, and pans back. The control is a window that stays on the object.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from labelled_video import MIN_PIXELS, Clip, compute_iou, load_grasper_clips, load_scene_clips

import surgseg
from surgseg.inference.tracker import Tracker
from surgseg.media.arrays import RGB

REIDENTIFICATION_IOU = 0.5
LOST_IOU = 0.1
"""A mask whose IoU with both graspers is below this is lost."""
EXIT_START, ABSENCE_START, ABSENCE_END, RETURN_END, EPISODE_END = 15, 45, 135, 165, 225
"""The phases of an episode, in frames since its prompt."""


def evaluate_identities(clip: Clip, tracker: Tracker) -> tuple[Counter[str], list[float], list[float]]:
    """Return how often a labelled grasper was kept, swapped and lost, all its IoUs, and those just after an exit."""
    first_number = next(number for number, masks in clip.targets.items() if all(mask.any() for mask in masks.values()))
    aliases = dict(zip("ab", clip.objects, strict=True))
    prompts = {alias: clip.targets[first_number][name] for alias, name in aliases.items()}
    outcomes: Counter[str] = Counter()
    ious, reentry_ious, absent_objects = [], [], set()
    tracker.reset()
    for frame in clip.video.select(lambda number: first_number <= number <= max(clip.targets)):
        masks = tracker.step(frame.image, prompts if frame.number == first_number else {})
        if frame.number == first_number or not (targets := clip.targets.get(frame.number)):
            continue
        for (alias, name), other_name in zip(aliases.items(), reversed(clip.objects), strict=True):
            if targets[name].sum() <= MIN_PIXELS:
                absent_objects.add(name)
                continue
            iou, other_iou = compute_iou(masks[alias], targets[name]), compute_iou(masks[alias], targets[other_name])
            outcomes["lost" if max(iou, other_iou) < LOST_IOU else "kept" if iou > other_iou else "swapped"] += 1
            ious.append(iou)
            if name in absent_objects:
                absent_objects.remove(name)
                reentry_ious.append(iou)
    return outcomes, ious, reentry_ious


class Episode:
    """One object's simulated exit and return, from the labelled frame `first_number` on."""

    def __init__(self, clip: Clip, name: str, first_number: int) -> None:
        self.first_number = first_number
        self._targets = {
            number - first_number: masks[name]
            for number, masks in clip.targets.items()
            if 0 <= number - first_number <= EPISODE_END
        }
        self._absent_steps = [step for step in self._targets if ABSENCE_START <= step <= ABSENCE_END]
        self._returned_steps = [step for step in self._targets if step >= RETURN_END]
        self._window_size = np.array(self._targets[0].shape) // 2

    def is_valid(self) -> bool:
        """Return whether the object is labelled throughout, and stays out of one quadrant while the window is away."""
        is_visible = all(mask.sum() > MIN_PIXELS for mask in self._targets.values())
        return bool(self._absent_steps and self._returned_steps and is_visible and self._find_empty_quadrants())

    def evaluate(self, images: list[RGB], tracker: Tracker, with_exit: bool) -> tuple[float, float]:
        """Return the fraction of empty masks during the absence, and the mean IoU after the return."""
        origins, masks = self._plan_window_path(with_exit), []
        tracker.reset()
        for step, image in enumerate(images):
            prompts = {"object": self._crop_window(self._targets[0], origins[0])} if step == 0 else {}
            masks.append(tracker.step(self._crop_window(image, origins[step]), prompts)["object"])
        is_empty = [masks[step].sum() <= MIN_PIXELS for step in self._absent_steps]
        ious = [
            compute_iou(masks[step], self._crop_window(self._targets[step], origins[step]))
            for step in self._returned_steps
        ]
        return float(np.mean(is_empty)), float(np.mean(ious))

    def _plan_window_path(self, with_exit: bool) -> np.ndarray:
        """Return the window's top left corner in each frame, (frames, 2)."""
        waypoints = {
            step: np.clip(np.argwhere(mask).mean(0) - self._window_size / 2, 0, self._window_size)
            for step, mask in self._targets.items()
        }
        if with_exit:
            waypoints = {step: origin for step, origin in waypoints.items() if not EXIT_START < step < RETURN_END}
            waypoints |= dict.fromkeys([ABSENCE_START, ABSENCE_END], self._find_empty_quadrants()[0])
        steps, origins = zip(*sorted(waypoints.items()), strict=True)
        path = [np.interp(range(EPISODE_END + 1), steps, axis) for axis in np.transpose(origins)]
        return np.transpose(path).astype(int)

    def _find_empty_quadrants(self) -> list[np.ndarray]:
        origins = [self._window_size * (row, column) for row in (1, 0) for column in (0, 1)]
        return [
            origin
            for origin in origins
            if not any(self._crop_window(self._targets[step], origin).any() for step in self._absent_steps)
        ]

    def _crop_window(self, array: np.ndarray, origin: np.ndarray) -> np.ndarray:
        (top, left), (height, width) = origin, self._window_size
        return array[top : top + height, left : left + width]


def evaluate_exits(clip: Clip, tracker: Tracker, max_episodes: int) -> Iterator[tuple[float, float, float]]:
    """Yield, for episodes spread over the clip, the result of `Episode.evaluate` and the control's IoU."""
    candidates = (Episode(clip, name, number) for number in clip.targets for name in clip.objects)
    episodes: list[Episode] = []
    for episode in filter(Episode.is_valid, candidates):
        if not episodes or episode.first_number >= episodes[-1].first_number + RETURN_END:
            episodes.append(episode)
    for episode in episodes[:: max(1, len(episodes) // max_episodes)][:max_episodes]:
        numbers = range(episode.first_number, episode.first_number + EPISODE_END + 1)
        images = [frame.image for frame in clip.video.select(numbers.__contains__)]
        empty_fraction, iou = episode.evaluate(images, tracker, with_exit=True)
        _, control_iou = episode.evaluate(images, tracker, with_exit=False)
        yield empty_fraction, iou, control_iou


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test", help="test, or val, which has no JIGSAWS trials")
    parser.add_argument("--model", default=surgseg.PROMPT_MODEL)
    parser.add_argument("--episodes", type=int, default=6, help="the maximum number of simulated exits per video")
    arguments = parser.parse_args()
    tracker = Tracker(surgseg.create_model(arguments.model), start="prompts")
    trials = load_grasper_clips(arguments.data, arguments.split)

    print("| Trial | Frames | Kept | Swapped | Lost | IoU | IoU after each real exit |")
    print("|---" * 7 + "|")
    for clip in trials:
        outcomes, ious, reentry_ious = evaluate_identities(clip, tracker)
        counts = " | ".join(str(outcomes[outcome]) for outcome in ("kept", "swapped", "lost"))
        reentries = ", ".join(f"{iou:.2f}" for iou in reentry_ious)
        print(f"| {clip.name} | {max(clip.targets)} | {counts} | {np.mean(ious):.3f} | {reentries} |", flush=True)

    print("\n| Video | Simulated exits | Re-identified | Empty while away | IoU after | IoU without the exit |")
    print("|---" * 6 + "|")
    for clip in [*trials, *load_scene_clips(arguments.data, arguments.split)]:
        if results := list(evaluate_exits(clip, tracker, arguments.episodes)):
            reidentified_count = sum(iou >= REIDENTIFICATION_IOU for _, iou, _ in results)
            means = " | ".join(f"{mean:.2f}" for mean in np.mean(results, axis=0))
            print(f"| {clip.name} | {len(results)} | {reidentified_count} | {means} |", flush=True)


if __name__ == "__main__":
    main()
