"""Measures the fraction of each category of video that OOD detection accepts.

    python benchmarks/scene_check.py DATA [--models NAME ...] [--split val|test] [--photos DIRECTORY]

`val` uses JIGSAWS' training trials that have no masks, and so are in no model's feature bank. Its operations are those
of `endoscopy/train`, on which an in-vivo model may have been trained: `--operations` names the held-out ones.
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from surgseg import SCENE_MODELS
from surgseg.data.jigsaws import JIGSAWSDirectory
from surgseg.inference.backends import load_engine
from surgseg.media.arrays import RGB
from surgseg.media.frames import Frame
from surgseg.media.images import read_image
from surgseg.media.roi import detect_roi
from surgseg.media.video import Video
from surgseg.ood import OODDetector, OODStatus
from surgseg.ood.detector import CHECK_INTERVAL_SECONDS
from surgseg.transforms.photometric import convert_to_grayscale
from surgseg.trials import TASK_NAMES
from surgseg.utils.files import list_directories, list_files

FRAMES_PER_CLIP = 6
TRANSFORMS: dict[str, Callable[[RGB], RGB]] = {
    "": np.asarray,
    ", grey": convert_to_grayscale,
    ", mirrored": np.fliplr,
    ", cropped to 16:9": lambda image: image[len(image) // 8 : -len(image) // 8],
    ", cropped to 3/4": lambda image: image[len(image) // 4 :, : image.shape[1] * 3 // 4],
    ", dim and warm": lambda image: (image * (0.7, 0.65, 0.55)).astype(np.uint8),
    ", stereo side by side": lambda image: np.hstack([image, np.roll(image, 12, 1)]),
    ", stereo top and bottom": lambda image: np.vstack([image, np.roll(image, 12, 1)]),
}
"""By the suffix of the category's name."""

Clip = tuple[str, str, Iterable[RGB]]
"""The category, the expected task and the images."""


def crop_to_roi(frames: Iterable[Frame]) -> list[RGB]:
    return [roi.crop(frame.image) for frame in frames if (roi := detect_roi(frame))]


def sample_video(path: Path) -> list[RGB]:
    return crop_to_roi(Video(path).sample(FRAMES_PER_CLIP))


def read_images(paths: Iterable[Path]) -> list[RGB]:
    return crop_to_roi(Frame(1, 0, read_image(path)) for path in paths)


def generate_noise(cell_count: int, rng: np.random.Generator) -> RGB:
    return np.asarray(cv2.resize(rng.integers(0, 256, (3 * cell_count, 4 * cell_count, 3), np.uint8), (640, 480)))


def generate_cartoon(rng: np.random.Generator) -> RGB:
    image = np.full((480, 640, 3), rng.integers(0, 256, 3), np.uint8)
    for _ in range(rng.integers(3, 12)):
        ellipse = rng.integers(0, (640, 480)).tolist(), rng.integers(20, 180, 2).tolist(), rng.uniform(0, 180), 0, 360
        cv2.ellipse(image, *ellipse, rng.integers(0, 256, 3).tolist(), -1)
        cv2.ellipse(image, *ellipse, (0, 0, 0), 4)
    return image


def iterate_jigsaws_clips(root: Path, split: str) -> Iterator[Clip]:
    dataset = JIGSAWSDirectory(root)
    unlabelled_trials = sorted(set(dataset.list_split_trials("train")) - set(dataset.list_labelled_trials()))
    for trial in dataset.list_split_trials("test") if split == "test" else unlabelled_trials[::2]:
        images = sample_video(dataset.get_video_path(trial))
        for suffix, transform in TRANSFORMS.items():
            yield "JIGSAWS" + suffix, trial.task, map(transform, images)
        for other_task in sorted(set(TASK_NAMES) - {trial.task}):
            yield "JIGSAWS, named as another task", other_task, images


def iterate_clips(arguments: Namespace) -> Iterator[Clip]:
    yield from iterate_jigsaws_clips(arguments.data / "jigsaws", arguments.split)
    for directory in list_directories(
        arguments.data / "endoscopy" / arguments.split.replace("val", "train") / "images"
    ):
        if not arguments.operations or directory.name in arguments.operations:
            images = read_images(list_files(directory)[: 2 * FRAMES_PER_CLIP])
            for suffix in ("", ", mirrored", ", cropped to 3/4", ", stereo side by side"):
                yield "Operations" + suffix, "", map(TRANSFORMS[suffix], images)
    for path in list_files(arguments.data / "endoscopy/unlabelled", [".mp4"]):
        yield "Hysterectomy", "", sample_video(path)
    for directory in list_directories(arguments.data / "new_scenes" / arguments.split):
        yield f"New scene: {directory.name.rstrip('_0123456789')}", "", sample_video(directory / "video.mp4")
    rng = np.random.default_rng(0)
    for cell_count in (2, 4, 8, 16, 40, 160):
        yield "Noise", "", [generate_noise(cell_count, rng) for _ in range(FRAMES_PER_CLIP)]
    for _ in range(30):
        yield "Cartoons", "", [generate_cartoon(rng)]
    for image in read_images(list_files(arguments.photos)) if arguments.photos else ():
        yield "Photos", "", [image]


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=SCENE_MODELS)
    parser.add_argument("--split", default="val", choices=("val", "test"))
    parser.add_argument("--operations", nargs="+")
    parser.add_argument("--photos", type=Path, help="a directory of images that are unrelated to surgery")
    arguments = parser.parse_args()

    scorers = [load_engine(name, "auto").create_ood_scorer() for name in arguments.models]
    is_accepted = defaultdict(list)
    for category, task, images in iterate_clips(arguments):
        detectors = [OODDetector(scorer, task) for scorer in scorers]
        for index, image in enumerate(images):
            results = [
                detector.update(np.ascontiguousarray(image), index * CHECK_INTERVAL_SECONDS) for detector in detectors
            ]
            is_accepted[category].append([result.status is OODStatus.IN_DISTRIBUTION for result in results])

    print("| Video | Frames |", " | ".join(f"`{Path(name).name}`" for name in arguments.models), "|")
    print("|---" * (2 + len(scorers)) + "|")
    for category, rows in is_accepted.items():
        print(f"| {category} | {len(rows)} |", " | ".join(f"{fraction:.0%}" for fraction in np.mean(rows, axis=0)), "|")


if __name__ == "__main__":
    main()
