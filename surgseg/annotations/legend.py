"""Maps the pixel values of label images to classes, and infers that mapping from a set of files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import ImageColor

from surgseg.media.arrays import IGNORE_INDEX, ClassMasks
from surgseg.media.images import (
    COLOR_FLAG,
    encode_color,
    find_unique_values,
    get_label_codes,
    get_palette_colors,
    has_soft_edges,
    is_jpeg,
    open_image,
)

PixelValue = int | str | tuple[int, int, int] | list[int]
"""A grey level or palette index, or a colour as `"#00ff00"` or `(0, 255, 0)`."""
Code = PixelValue | dict[str, list[PixelValue]]
"""One pixel value, or several as `{"any_of": [1, 2]}`."""
ClassCodes = list[str] | Mapping[str, Code]
"""The class names for the values 1, 2, ..., or the code of each class name."""


@dataclass(frozen=True)
class Legend:
    """The meaning of the pixel values in a label image. Any other value is refused.

    Args:
        codes: The value of each class: a grey level, a palette index, a colour, or several as `{"any_of": [1, 2]}`.
        ignore: The value of unlabelled pixels.
        background: The values of the background.
    """

    codes: Mapping[str, Code]
    ignore: Code | None = None
    background: tuple[int, ...] = (0,)

    @property
    def uses_colors(self) -> bool:
        """Whether a palette image is read by its colours instead of its indices."""
        return any(not isinstance(value, int) for code in self.codes.values() for value in _expand_code(code))

    @property
    def class_values(self) -> set[int]:
        """The encoded pixel values of all classes."""
        return {value for code in self.codes.values() for value in encode_pixel_values(code)}

    def read(self, path: Path) -> ClassMasks:
        """Read a label image.

        Args:
            path: The image file.

        Returns:
            An (H, W) mask of 0, 1 and `IGNORE` for each class.
        """
        pixels = get_label_codes(open_image(path), self.uses_colors)
        self.check_values(find_unique_values(pixels), path)
        is_unlabelled = np.isin(pixels, encode_pixel_values(self.ignore), kind="sort")
        masks = {}
        for name, code in self.codes.items():
            masks[name] = np.isin(pixels, encode_pixel_values(code), kind="sort").view(np.uint8)
            masks[name][is_unlabelled] = IGNORE_INDEX
        return masks

    def check_values(self, values: set[int], path: Path) -> None:
        """Check that the legend defines all values of a label image.

        Args:
            values: The encoded pixel values.
            path: The image file, for the error message.

        Raises:
            ValueError: If a value is undefined.
        """
        if unknown := values - {*self.class_values, *self.background, *encode_pixel_values(self.ignore)}:
            raise ValueError(
                f"{path} has the value {_format_pixel_value(min(unknown))}, which is none of {dict(self.codes)}; "
                "correct the file, or list the value in classes= or ignore=. "
                "Write several values of one class as {'any_of': [1, 2]}."
            )


@dataclass
class _ValueStatistics:
    """The non-zero values of each file, and for each palette index its colours, with one file that has each."""

    values: dict[Path, set[int]] = field(default_factory=dict)
    palette_colors: dict[int, dict[int, Path]] = field(default_factory=dict)

    def add_file(self, path: Path, uses_colors: bool) -> None:
        image = open_image(path)
        self.values[path] = find_unique_values(get_label_codes(image, uses_colors)) - {0}
        if image.mode == "P" and not uses_colors:
            for index, color in get_palette_colors(image).items():
                self.palette_colors.setdefault(index, {}).setdefault(color, path)

    def check_palettes(self) -> None:
        for index, path_by_color in self.palette_colors.items():
            if len(path_by_color) > 1:
                (color, path), (other_color, other_path), *_ = path_by_color.items()
                raise ValueError(
                    f"Index {index} is {_format_pixel_value(color)} in {path} but {_format_pixel_value(other_color)} "
                    f"in {other_path}; pass each class's colour, as in classes={{'shaft': '#ff0000'}}."
                )

    def has_soft_edges(self) -> bool:
        # Test the file with the most values. `read_mask` checks each file again.
        return has_soft_edges(open_image(max(self.values, key=lambda path: len(self.values[path]))))


def infer_legend(paths: list[Path], classes: ClassCodes, ignore: Code | None) -> Legend | None:
    """Infer the legend of a set of label images, and check each file against it.

    Args:
        paths: The label images.
        classes: The classes. A single name without a code takes whichever value occurs.
        ignore: The value of unlabelled pixels. Beside classes that are numbered from 1, the default is 255.

    Returns:
        The legend, or `None` if the files are binary masks of one class, for `read_mask`.

    Raises:
        ValueError: If a JPEG file has several classes, the palettes differ, or a value is undefined.
    """
    if jpeg_path := next(filter(is_jpeg, paths), None):
        if len(classes) > 1:
            raise ValueError(f"{jpeg_path} is a JPEG, which blurs the values of several classes; save masks as PNG.")
        return None
    codes = classes if isinstance(classes, Mapping) else {name: index for index, name in enumerate(classes, 1)}
    legend = Legend(codes, ignore)
    statistics = _ValueStatistics()
    for path in paths:
        statistics.add_file(path, legend.uses_colors)
    used_values = set().union(*statistics.values.values()) - set(encode_pixel_values(ignore))

    is_binary = len(classes) == 1 and len(used_values) <= 1 and not isinstance(classes, Mapping)
    if len(classes) == 1 and ignore is None and (is_binary or statistics.has_soft_edges()):
        return None
    if is_binary and used_values:
        legend = Legend(dict.fromkeys(classes, used_values.pop()), ignore)
    elif ignore is None and _is_255_unlabelled(legend, statistics):
        legend = replace(legend, ignore=IGNORE_INDEX)

    statistics.check_palettes()
    for path, values in statistics.values.items():
        legend.check_values(values, path)
    return legend


def find_label_values(paths: list[Path], uses_colors: bool = False) -> dict[Path, set[int]]:
    """Find the non-zero values of label images whose classes are unknown.

    Args:
        paths: The label images, at least one.
        uses_colors: Whether to read a palette image by its colours instead of its indices.

    Returns:
        The encoded values of each file. The foreground of JPEG and soft-edged masks counts as 255.
    """
    if any(map(is_jpeg, paths)):
        return {path: {255} for path in paths}
    statistics = _ValueStatistics()
    for path in paths:
        statistics.add_file(path, uses_colors)
    if statistics.has_soft_edges():
        return {path: {255} if values else set() for path, values in statistics.values.items()}
    return statistics.values


def encode_pixel_values(code: Code | None) -> list[int]:
    """Convert a code to the integers that represent its values in a decoded label image.

    Args:
        code: One value, several, or `None`.

    Returns:
        One integer per value.
    """
    return [] if code is None else [_encode_pixel_value(value) for value in _expand_code(code)]


def _is_255_unlabelled(legend: Legend, statistics: _ValueStatistics) -> bool:
    # 255 is unlabelled beside classes that are numbered from 1, unless the files may mix 0/1 with 0/255 masks.
    class_values = legend.class_values
    if legend.uses_colors or IGNORE_INDEX in class_values or class_values != set(range(1, len(class_values) + 1)):
        return False
    if len(class_values) == 1:
        return {1, IGNORE_INDEX} in statistics.values.values()
    return any(values & class_values for values in statistics.values.values())


def _expand_code(code: Code) -> list[PixelValue]:
    return code["any_of"] if isinstance(code, dict) and list(code) == ["any_of"] else [code]  # type: ignore[list-item]


def _encode_pixel_value(value: PixelValue) -> int:
    if isinstance(value, int):
        return value
    color = ImageColor.getrgb(value) if isinstance(value, str) else value
    if not isinstance(color, tuple | list) or len(color) not in (3, 4):
        raise ValueError(f"{value!r} is neither a number nor a colour; write several values as {{'any_of': [1, 2]}}.")
    return encode_color(*color[:3])


def _format_pixel_value(value: int) -> str:
    return f"'#{value - COLOR_FLAG:06x}'" if value >= COLOR_FLAG else str(value)
