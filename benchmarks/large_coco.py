"""Measures the time and memory to set up a COCO data set, by its number of images.

python benchmarks/large_coco.py [COUNT ...]
"""

import json
import multiprocessing
import resource
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from surgseg.data import FolderDataModule

POLYGON = [4, 8, 27, 6, 50, 8, 52, 16, 50, 24, 27, 26, 4, 24, 2, 16]


def write_dataset(root: Path, image_count: int) -> None:
    """Write two polygons per image. Setup opens only the first image, so the others are empty files."""
    names = [f"frame_{index:06d}.png" for index in range(image_count)]
    (root / "images").mkdir()
    for name in names:
        (root / "images" / name).touch()
    Image.new("RGB", (96, 64)).save(root / "images" / names[0])
    content = {
        "images": [{"id": index, "file_name": name, "height": 64, "width": 96} for index, name in enumerate(names)],
        "categories": [{"id": 1, "name": "instrument"}],
        "annotations": [
            {"image_id": index // 2, "category_id": 1, "segmentation": [POLYGON]} for index in range(2 * image_count)
        ],
    }
    (root / "result.json").write_text(json.dumps(content))


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_setup(root: Path) -> None:
    initial_megabytes, cpu_start = get_peak_megabytes(), time.process_time()
    splits = FolderDataModule(root).splits
    cpu_seconds, megabytes = time.process_time() - cpu_start, get_peak_megabytes() - initial_megabytes
    image_count = sum(len(sequence.frames) for sequence in (*splits.train, *splits.val))
    print(f"{image_count} images: {cpu_seconds:.1f} s of CPU time, {megabytes:.0f} MB more at the peak")


def run_in_subprocess(function: Callable[..., None], *arguments: object) -> None:
    """Run a function in a new process, which has its own peak memory."""
    process = multiprocessing.Process(target=function, args=arguments)
    process.start()
    process.join()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[20_000, 200_000])
    for image_count in parser.parse_args().counts:
        with TemporaryDirectory() as root:
            run_in_subprocess(write_dataset, Path(root), image_count)
            run_in_subprocess(measure_setup, Path(root))


if __name__ == "__main__":
    main()
