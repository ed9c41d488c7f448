"""Reading and writing of image and mask files, and frame numbers in their names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from surgseg.media.arrays import RGB, Mask, Size, as_rgb, check_size, convert_to_uint8, infer_bit_depth
from surgseg.utils.files import list_files

LabelCodes = NDArray[np.integer]
"""A label image of shape (H, W). Each value is a palette index, a gray level or a result of `encode_color`."""
COLOR_FLAG = 1 << 24
"""Set in the code of a color, so that no color equals a gray level."""
_MIN_FOREGROUND_LEVEL = 32
"""In a JPEG or a soft-edged mask, darker pixels are noise."""
_MAX_FRAME_NUMBER = 10**7
"""Over 90 hours at 30 frames per second. A larger number is a date or a timestamp."""
_DATE_AND_TIME = re.compile(r"(19|20)\d\d\D?\d\d\D?\d\d\D+\d\d\D?\d\d\D?\d\d$")
_DICOM_SIGNATURE = re.compile(rb".{128}DICM|[\x02\x08]\0.\0(?:[A-Z]{2}|.\0\0\0)", re.DOTALL)
"""The marker after the preamble or, in a file without one, a first data element of group 2 or 8."""


class ImageHeader(NamedTuple):
    """The geometry of an image file.

    Attributes:
        stored_size: The height and width before the orientation is applied.
        orientation: The EXIF code: 1 is upright, 2 to 4 flip or rotate by 180 degrees, and 5 to 8 also transpose.
    """

    stored_size: Size
    orientation: int

    @property
    def upright_size(self) -> Size:
        """The height and width after the orientation is applied."""
        height, width = self.stored_size
        return (width, height) if self.orientation >= 5 else (height, width)


@contextmanager
def _open_lazily(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path) as image:
            check_size(image.size[::-1], str(path))
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        if isinstance(error, Image.UnidentifiedImageError):
            check_not_dicom(path, str(path))
        raise OSError(f"Cannot read the image {path} ({error}); restore or remove it.") from error


def open_image(path: Path) -> Image.Image:
    """Decode an image file in its own mode, and apply its EXIF orientation.

    Args:
        path: The image file.

    Returns:
        The upright image.
    """
    with _open_lazily(path) as image:
        return ImageOps.exif_transpose(image)


def read_image_header(path: Path) -> ImageHeader:
    """Read the geometry of an image file.

    Args:
        path: The image file.

    Returns:
        Its size and orientation.
    """
    with _open_lazily(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return ImageHeader((image.height, image.width), orientation if orientation in range(1, 9) else 1)


def read_image(path: Path, min_bit_depth: int = 8) -> RGB:
    """Read an image file. A 16-bit image is scaled by the bit depth that `infer_bit_depth` finds.

    Args:
        path: The image file.
        min_bit_depth: A lower bound on that bit depth, such as that of other frames of the same video.

    Returns:
        The upright uint8 image of shape (H, W, 3).
    """
    with _open_lazily(path) as image:
        pixels = _read_16_bit_pixels(image, path)
        return as_rgb(ImageOps.exif_transpose(image)) if pixels is None else convert_to_uint8(pixels, min_bit_depth)


def read_bit_depth(path: Path) -> int:
    """Find the number of significant bits of an image file. Only a 16-bit image is decoded.

    Args:
        path: The image file.

    Returns:
        8, 10, 12, 14 or 16.
    """
    with _open_lazily(path) as image:
        pixels = _read_16_bit_pixels(image, path)
        return 8 if pixels is None else infer_bit_depth(pixels)


def _read_16_bit_pixels(image: ImageFile.ImageFile, path: Path) -> NDArray[np.integer] | None:
    """Return the upright, unscaled pixels of an image that is not yet loaded, or `None` if it has 8 bits.

    Raises:
        OSError: The file is damaged.
    """
    if image.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(image))
    if image.format not in ("PNG", "TIFF") or not any(";16" in str(tile.args) for tile in image.tile):
        return None
    # Pillow keeps only the high byte of 16-bit color channels.
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise OSError("its 16-bit data cannot be decoded")
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint16)


def check_not_dicom(path: Path, name: str) -> None:
    """Reject a DICOM file by its signature. FFmpeg would open its payload as a raw stream, and lose frames.

    Args:
        path: Any path, with any extension.
        name: Its name in the error message.

    Raises:
        ValueError: The path is a DICOM file.
    """
    if _DICOM_SIGNATURE.match(_read_signature(path)):
        raise ValueError(f"{name} is a DICOM file, which is not supported; export it as MP4 or as PNG frames.")


def count_tiff_pages(path: Path) -> int:
    """Count the pages of a TIFF file, of which FFmpeg decodes only the first.

    Args:
        path: Any path, with any extension.

    Returns:
        The page count, or 0 if the path is not a TIFF file.
    """
    if not _read_signature(path).startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return 0
    with _open_lazily(path) as image:
        return getattr(image, "n_frames", 1)


def _read_signature(path: Path) -> bytes:
    if not path.is_file():  # Reading from a named pipe would consume its data.
        return b""
    with path.open("rb") as file:
        return file.read(132)


def encode_color(red: int, green: int, blue: int) -> int:
    """Encode a color as one integer, as `get_label_codes` does.

    Args:
        red: From 0 to 255.
        green: From 0 to 255.
        blue: From 0 to 255.

    Returns:
        The gray level of a neutral color, otherwise `COLOR_FLAG | 0xRRGGBB`.
    """
    return red if red == green == blue else COLOR_FLAG | red << 16 | green << 8 | blue


def get_label_codes(image: Image.Image, by_color: bool = False) -> LabelCodes:
    """Convert a label image to one integer per pixel. Transparent pixels are 0.

    Args:
        image: An image of any mode.
        by_color: Encode the colors of a palette image instead of its indices.

    Returns:
        The codes, of shape (H, W).
    """
    if len(image.getbands()) == 1 and not (by_color and image.mode == "P"):
        return np.asarray(image).astype(np.uint8) if image.mode == "1" else np.asarray(image)
    rgba = _convert_mask_to_rgba(image)
    red, green, blue = (rgba[..., channel] * (rgba[..., 3] > 0) for channel in range(3))
    is_gray = (red == green) & (red == blue)
    if is_gray.all():
        return red
    return np.where(is_gray, red, COLOR_FLAG | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue)


def _convert_mask_to_rgba(image: Image.Image) -> NDArray[np.uint8]:
    """Return shape (H, W, 4). Black on a transparent layer becomes white, because black denotes the background."""
    rgba = np.array(image.convert("RGBA"))
    if not rgba[..., :3].any() and rgba[..., 3].min() == 0:
        rgba[..., :3] = 255
    return rgba


def find_unique_values(codes: LabelCodes) -> set[int]:
    """Find the values of a label image. Only the first pixel of each run is sorted, which is faster than `np.unique`.

    Args:
        codes: A non-empty array of shape (H, W).

    Returns:
        The values that occur.
    """
    pixels = codes.ravel()
    run_starts = pixels[1:][pixels[1:] != pixels[:-1]]
    return {*np.unique(run_starts).tolist(), int(pixels[0])}


def get_palette_colors(image: Image.Image) -> dict[int, int]:
    """Look up the colors that a palette image uses.

    Args:
        image: An image of mode "P".

    Returns:
        The result of `encode_color` for each index that occurs.
    """
    palette = [*(image.getpalette() or ()), *[0] * 768]
    return {index: encode_color(*palette[3 * index : 3 * index + 3]) for index in find_unique_values(np.asarray(image))}


def is_jpeg(path: Path) -> bool:
    """Check whether a file is a JPEG.

    Args:
        path: The file, which need not exist.

    Returns:
        True for the extensions `.jpg` and `.jpeg`, in any case.
    """
    return path.suffix.lower() in (".jpg", ".jpeg")


def read_mask(path: Path) -> Mask:
    """Read a binary mask with any foreground value. JPEG noise and soft edges are thresholded at half that value.

    Args:
        path: The image file.

    Returns:
        The upright mask of shape (H, W).

    Raises:
        ValueError: The image is a label map with several classes.
    """
    image = open_image(path)
    if is_jpeg(path):
        return _threshold_jpeg(image)
    codes = get_label_codes(image, by_color=_has_reordered_palette(image))
    is_binary = len(find_unique_values(codes) - {0}) <= 1
    has_alpha = "A" in image.getbands()
    if is_binary and not (has_alpha and has_soft_edges(image)):
        return codes != 0
    if not has_soft_edges(image):
        raise ValueError(f"{path} has several values besides 0; save one binary mask for each class.")
    brightness = _compute_brightness(image)
    return brightness > brightness.max() // 2


def has_soft_edges(image: Image.Image) -> bool:
    """Distinguish an antialiased binary mask from a label map.

    Args:
        image: A mask image of any mode.

    Returns:
        True if the values between 0 and the maximum form gradients. In a label map they form flat regions.
    """
    brightness = _compute_brightness(image)
    is_intermediate = (brightness > 0) & (brightness < brightness.max())
    if brightness.max() < _MIN_FOREGROUND_LEVEL or len(np.unique(brightness[is_intermediate])) < 3:
        return False
    is_flat = cv2.morphologyEx(brightness.astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    return bool(is_flat[is_intermediate].mean() < 0.25)


def _compute_brightness(image: Image.Image) -> LabelCodes:
    """Return the maximum over the color channels, premultiplied by alpha."""
    if len(image.getbands()) == 1 and image.mode != "P":
        return get_label_codes(image)
    rgba = _convert_mask_to_rgba(image).astype(np.uint16)
    return rgba[..., :3].max(axis=2) * rgba[..., 3] // 255


def _has_reordered_palette(image: Image.Image) -> bool:
    """Return whether the black background has an index other than 0, as in the output of PNG optimizers."""
    if image.mode != "P":
        return False
    colors = get_palette_colors(image)
    return colors.get(0, 0) != 0 and 0 in colors.values()


def _threshold_jpeg(image: Image.Image) -> Mask:
    # JPEG subsamples chroma but not luminance. Edges overshoot, so the foreground value is a median, not the maximum.
    luminance = np.asarray(image.convert("L"))
    core = luminance > luminance.max() // 2
    if not core.any() or np.median(_compute_brightness(image)[core]) < _MIN_FOREGROUND_LEVEL:
        return np.zeros(luminance.shape, bool)
    return luminance > np.median(luminance[core]) / 2


def write_mask(path: Path, mask: Mask) -> None:
    """Write a mask as a 1-bit PNG.

    Args:
        path: The destination file.
        mask: A boolean array of shape (H, W).
    """
    _, encoded = cv2.imencode(".png", mask.view(np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])
    path.write_bytes(encoded.tobytes())


def get_original_stem(path: Path) -> str:
    """Undo Roboflow's renaming of `frame1.png` to `frame1_png.rf.<hash>.jpg`.

    Args:
        path: Any file.

    Returns:
        The stem without Roboflow's suffix.
    """
    return re.sub(r"(_[A-Za-z]{3,4})?\.rf\.\w+$", "", path.stem)


def parse_frame_number(path: Path) -> int:
    """Parse the frame number in a file name.

    Args:
        path: A file such as `frame_0001.png`.

    Returns:
        The last integer in the stem.

    Raises:
        ValueError: The stem has no digits.
    """
    if not (numbers := re.findall(r"\d+", path.stem)):
        raise ValueError(f"{path} has no frame number in its name; name it like frame_0001{path.suffix}.")
    return int(numbers[-1])


def list_frame_files(directory: Path) -> dict[int, Path]:
    """Assign 1-based frame numbers to the images of a directory.

    If the names differ in one number only, it is the frame number, plus one if the names count from 0. Otherwise the
    images are enumerated in natural order.

    Args:
        directory: The directory of frames.

    Returns:
        The image files by frame number, in ascending order.
    """
    paths = list_files(directory)
    numbers = _parse_counter([path.stem for path in paths])
    if numbers is None:
        return dict(enumerate(paths, 1))
    offset = 1 if min(numbers) == 0 else 0
    return dict(sorted((number + offset, path) for number, path in zip(numbers, paths, strict=True)))


def _parse_counter(names: list[str]) -> list[int] | None:
    """Return the one number in which the names differ, or `None` if they differ in anything else."""
    templates = {tuple(re.split(r"\d+", name)) for name in names}
    if len(templates) != 1 or _DATE_AND_TIME.search(names[0]):
        return None
    numbers_by_name = [[int(digits) for digits in re.findall(r"\d+", name)] for name in names]
    columns = [list(column) for column in zip(*numbers_by_name, strict=True)]
    counters = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    if len(counters) != 1:
        return None
    (numbers,) = counters
    return numbers if len(set(numbers)) == len(names) and max(numbers) < _MAX_FRAME_NUMBER else None
