"""A video's masks as one COCO file, in CVAT's layout.

CVAT matches frames by name and counts them from 0, so frame 1 is `frame_000000`. It renumbers IDs when it exports, so
they are never read as frame numbers.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self, TextIO

import numpy as np
from PIL import Image

from surgseg.media.arrays import RGB, Mask
from surgseg.media.coco.document import CocoImage, format_cvat_name, read_coco
from surgseg.media.coco.segmentation import encode_mask
from surgseg.media.frame_names import MIN_UNPADDED_SERIES_LENGTH, get_source_stem, parse_frame_numbers
from surgseg.media.mask_folder import LazyMasks
from surgseg.utils.files import list_files, write_atomically

ANNOTATION_FILE = Path("annotations/instances_default.json")
IMAGE_DIRECTORY = Path("images/default")
JPEG_QUALITY = 95


class CocoWriter:
    """A context manager that writes `annotations/instances_default.json`, and images into `images/default/`.

    Frames are spooled to a temporary file, so memory use is constant. The COCO file is written when the `with` block
    exits, also on an exception, and holds every frame that was added.

    Args:
        folder: The output directory.
        classes: The category names. `add` appends any others that it is given.
    """

    def __init__(self, folder: str | Path, classes: Sequence[str]) -> None:
        self.folder = Path(folder)
        self._category_ids = {name: category_id for category_id, name in enumerate(classes, 1)}
        self._annotation_count = 0

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._spool = tempfile.TemporaryFile("w+", encoding="utf-8", dir=self.folder)
        return self

    def add(self, frame_number: int, masks: Mapping[str, Mask], image: RGB | None = None) -> None:
        """Add one frame.

        Args:
            frame_number: The frame, counted from 1.
            masks: An (H, W) mask for each class. An empty mask gets no annotation.
            image: The (H, W, 3) frame, to save as a JPEG file.

        Raises:
            ValueError: If `frame_number` is below 1, or the arrays do not have exactly one size.
        """
        if frame_number < 1:
            raise ValueError(f"frame_number must count from 1; got {frame_number}.")
        sizes = {array.shape[:2] for array in (*masks.values(), image) if array is not None}
        if len(sizes) != 1:
            raise ValueError(f"Frame {frame_number} needs masks or an image, all of one size; got {sorted(sizes)}.")
        height, width = sizes.pop()
        file_name = format_cvat_name(frame_number)
        if image is not None:
            (self.folder / IMAGE_DIRECTORY).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(self.folder / IMAGE_DIRECTORY / file_name, quality=JPEG_QUALITY)

        entries = [{"id": frame_number, "file_name": file_name, "height": height, "width": width}]
        for name, mask in masks.items():
            category_id = self._category_ids.setdefault(name, len(self._category_ids) + 1)
            if mask.any():
                self._annotation_count += 1
                ids = {"id": self._annotation_count, "image_id": frame_number, "category_id": category_id}
                entries.append(ids | encode_mask(mask.astype(bool, copy=False)))
        # A single write, so that an interrupt cannot separate an image from its annotations.
        self._spool.write("\t".join(json.dumps(entry, separators=(",", ":")) for entry in entries) + "\n")

    def __exit__(self, *exception_info: object) -> None:
        categories = [
            {"id": category_id, "name": name, "supercategory": ""} for name, category_id in self._category_ids.items()
        ]
        with (
            self._spool,
            write_atomically(self.folder / ANNOTATION_FILE) as path,
            path.open("w", encoding="utf-8") as file,
        ):
            file.write(f'{{"info":{{}},"licenses":[],"categories":{json.dumps(categories)},\n"images":')
            _write_json_array(file, (image for image, *_ in self._read_spool()))
            file.write(',\n"annotations":')
            _write_json_array(file, (entry for _, *annotations in self._read_spool() for entry in annotations))
            file.write("}\n")

    def _read_spool(self) -> Iterator[list[str]]:
        # Iterate over the frames, each as the JSON of its image followed by that of its annotations.
        self._spool.seek(0)
        return (line.rstrip("\n").split("\t") for line in self._spool)


def _write_json_array(file: TextIO, entries: Iterator[str]) -> None:
    file.write("[")
    for index, entry in enumerate(entries):
        file.write(f",\n{entry}" if index else entry)
    file.write("]")


class CocoMasks:
    """An iterable of `(frame number, masks by class)` over one video's COCO file, also indexable by frame number.

    A class without an annotation in a frame gets an empty mask. A frame without any annotation is left out, unless the
    file comes from `CocoWriter` or Roboflow: CVAT and Label Studio also list the frames that nobody has annotated.

    Args:
        path: The COCO file, or the directory of an export with one.
        classes: The categories to read.

    Attributes:
        numbers: The frame numbers, in ascending order.

    Raises:
        ValueError: If a class is not a category, the image names are not those of one video, or no size is stated.
    """

    def __init__(self, path: str | Path, classes: Sequence[str]) -> None:
        self.path = find_annotation_file(Path(path))
        self.classes = classes
        coco = read_coco(self.path)
        if missing := [name for name in classes if name not in coco.categories]:
            raise ValueError(f"{self.path} has no category {missing[0]!r}, only {coco.categories}; rename or add one.")
        image_paths = [self.path / image.file_name.lstrip("/") for image in coco.images]
        frame_numbers = parse_frame_numbers(image_paths, zero_based=coco.is_from_writer or has_cvat_names(image_paths))
        self._images: dict[int, CocoImage] = {}
        for frame_number, image in zip(frame_numbers, coco.images, strict=True):
            first_image = self._images.setdefault(frame_number, image)
            if first_image is not image:
                raise ValueError(
                    f"In {self.path}, {first_image.file_name} and {image.file_name} have the same frame number; "
                    "export each video separately."
                )
        self.numbers = sorted(
            number for number, image in self._images.items() if image.annotations or coco.is_exhaustive
        )
        video_size = next((image.size for image in coco.images if image.size), None)
        if video_size is None:
            raise ValueError(f"{self.path} lists no image with a width and a height; export it again.")
        self._video_size = video_size

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[tuple[int, Mapping[str, Mask]]]:
        return ((frame_number, self[frame_number]) for frame_number in self.numbers)

    def __getitem__(self, frame_number: int) -> Mapping[str, Mask]:
        return LazyMasks(self.classes, partial(self._rasterize, self._images[frame_number]))

    def _rasterize(self, image: CocoImage) -> dict[str, Mask]:
        size = image.size or self._video_size
        masks = image.rasterize(size)
        return {name: masks[name] if name in masks else np.zeros(size, bool) for name in self.classes}


def find_annotation_file(path: Path) -> Path:
    """Find the COCO file of a single-file export.

    Args:
        path: The file itself, or a directory that holds it directly or in `annotations/`.

    Returns:
        The file's path.

    Raises:
        FileNotFoundError: If the directory does not hold exactly one JSON file.
    """
    if not path.is_dir():
        return path
    candidates = list_files(path / ANNOTATION_FILE.parent, [".json"]) or list_files(path, [".json"])
    if len(candidates) != 1:
        raise FileNotFoundError(f"{path} has {len(candidates)} JSON files; pass the COCO file itself.")
    return candidates[0]


def has_cvat_names(image_paths: Sequence[Path]) -> bool:
    """Test whether a COCO file's images are named as CVAT names video frames, which count from 0.

    FFmpeg's `frame_%06d` has the same form and counts from 1, which shows as a gapless series that starts at 1. A short
    series of JPEG files is not taken for FFmpeg's, as it may be a few frames from `CocoWriter` that CVAT re-exported.

    Args:
        image_paths: All images that the file lists.

    Returns:
        Whether the names count from 0.
    """
    matches = [re.fullmatch(r"frame_(\d{6,})", get_source_stem(path)) for path in image_paths]
    numbers = sorted(int(match[1]) for match in matches if match)
    if not numbers or len(numbers) < len(matches):
        return False
    min_series_length = MIN_UNPADDED_SERIES_LENGTH if image_paths[0].suffix == ".jpg" else 2
    return len(numbers) < min_series_length or numbers != list(range(1, len(numbers) + 1))
