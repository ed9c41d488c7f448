"""The rule for which video and which frame a prompt belongs to.

Among several videos, the first of these that identifies one decides:

1. The annotated images are the files of a frame directory.
2. A file-name prefix or a directory is named after the video.
3. An annotated image shows the video's frame.
4. The file-name prefix or the source's own name contains the video's name, as `case2_coco` does.
5. The listed frames are exactly those of one set of drafts.
6. Otherwise the prompts are for the default video.

In a frame directory, an image has the frame of the file with the same stem. Otherwise `surgseg.media.frame_names`
parses the number in its name. Whatever remains ambiguous is refused, as is an image that shows another frame.
"""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from surgseg.media.arrays import RGB, Size
from surgseg.media.coco.video import has_cvat_names
from surgseg.media.frame_names import get_source_stem, parse_frame_numbers, split_frame_name
from surgseg.media.images import get_original_stem, read_image
from surgseg.media.video import Video

THUMBNAIL_SIZE = (64, 64)
MAX_THUMBNAIL_MSE = 100
"""The mean squared error of the grey levels up to which an image may be a recompressed copy of a frame."""
MAX_IDENTICAL_MSE = 2
"""The error up to which an image is accepted as the frame that it names, without a search for a closer one."""
MAX_SEARCH_DISTANCE = 600
"""How many frames before and after the named one are searched for a closer one."""

_MASK_AFFIX = re.compile(r"^(mask|seg|label|gt)[_-]|[_-](mask|seg|label|gt)$", re.IGNORECASE)

DraftFrames = Iterable[Collection[int]]
"""The frame numbers of each set of drafts that was exported from one video for correction."""


class ObjectKey(NamedTuple):
    """A label, and the `group_id` or `track_id` that distinguishes its instances."""

    label: str
    instance_id: int | str | None = None


class PromptedImage(NamedTuple):
    """An image that an annotation source lists.

    Attributes:
        path: The image's name, below the source or the directory that it was in. The file need not exist.
        objects: The prompt parts of each object. Empty if the image has no annotations.
        size: The height and width that the annotations were made at, if known.
        find_content: Returns the image's file or its encoded bytes, or `None` if the source does not include it.
    """

    path: Path
    objects: dict[ObjectKey, list[Any]]
    size: Size | None = None
    find_content: Callable[[], Path | bytes | None] | None = None


@dataclass(frozen=True)
class PromptSource:
    """The content of one annotation file or directory.

    Attributes:
        path: The file or directory.
        images: All listed images, including those without annotations.
        is_coco: Whether the format is COCO, in which CVAT's names count from 0.
        has_frame_numbers: Whether surgseg named the files after frame numbers, regardless of the video's own names.
        has_video_directories: Whether each directory in `images` must be named after its video, as in DAVIS.
        may_count_from_zero: Whether bare numbers are ambiguous without a 0, as indexed masks usually count from 0.
        siblings: Further files of the same series, which show whether it counts from 0.
        frame_files: The frames that were extracted for annotation, including those that the source does not list.
    """

    path: Path
    images: list[PromptedImage]
    is_coco: bool = False
    has_frame_numbers: bool = False
    has_video_directories: bool = False
    may_count_from_zero: bool = False
    siblings: list[Path] = field(default_factory=list)
    frame_files: list[Path] = field(default_factory=list)

    @property
    def annotated_images(self) -> list[PromptedImage]:
        """The images that have prompts."""
        return [image for image in self.images if image.objects]


def match_videos(
    source: PromptSource, videos: Mapping[str, Video | None], default: str, draft_frames: Mapping[str, DraftFrames]
) -> list[tuple[str, PromptSource]]:
    """Split an annotation source by video.

    Args:
        source: The source.
        videos: The candidates, by name. `None` stands for a video that cannot be opened in advance.
        default: The video of a source that identifies none.
        draft_frames: The drafts of each video.

    Returns:
        Each video's name with its part of the source. Of several directories, those of other videos are omitted.

    Raises:
        ValueError: If the source covers several videos and does not name the candidates.
    """
    groups = _group_by_video(source, videos.values())
    if len(groups) == 1 and not (source.has_video_directories and any(videos.values())):
        return [(_identify_video(groups[0], videos, default, draft_frames), groups[0])]
    matches, unmatched = [], []
    for group in groups:
        path = group.annotated_images[0].path
        directories = [name for name in path.parent.parts[::-1] if name not in source.path.absolute().parts]
        name = _find_named_video([split_frame_name(path).prefix, path.parent.name, *directories], videos)
        if name is not None:
            matches.append((name, group))
        else:
            unmatched.append(path)
    matched_directories = {group.annotated_images[0].path.parent for _, group in matches}
    if not matches and source.has_video_directories:
        raise ValueError(
            f"{unmatched[0].parent} holds indexed masks, so it denotes a video, but no given video has its name; "
            "pass the directory of your video's masks itself, or save one binary mask for each object."
        )
    if not matches or any(path.parent in matched_directories for path in unmatched):
        examples = " and ".join(str(group.annotated_images[0].path) for group in groups[:2])
        raise ValueError(
            f"The names in {source.path}, such as {examples}, do not identify the frames of one given video; pass only "
            "that video's file or directory, with names like frame_0012."
        )
    return matches


def match_frames(source: PromptSource, video: Video | None, draft_frames: DraftFrames = ()) -> list[int]:
    """Find the frames of one video's images.

    Args:
        source: A part that `match_videos` returned.
        video: The video, if it can be opened in advance.
        draft_frames: The video's drafts.

    Returns:
        The frame number, counted from 1, of each of `source.annotated_images`.

    Raises:
        ValueError: If a name does not identify a frame unambiguously.
    """
    paths = [image.path for image in source.annotated_images]
    listed_paths = [image.path for image in source.images]
    if source.has_frame_numbers:
        return parse_frame_numbers(paths, zero_based=source.is_coco)
    is_zero_based = source.is_coco and has_cvat_names(listed_paths)
    if video and video.images:
        numbers = _match_stems(paths, video)
        if None not in numbers:
            stem_numbers = [number for number in numbers if number is not None]
            if source.is_coco and (is_zero_based or _may_be_exported_frames(listed_paths)):
                return _resolve_name_collision(source, video, stem_numbers, draft_frames)
            return stem_numbers
        if any(numbers) and not all(re.fullmatch(r"frame_\d{4,}", path.stem) for path in paths):
            raise ValueError(f"{paths[numbers.index(None)]} matches no image in {video.name}; rename or remove it.")
    video_names = get_video_names(video)
    stems = {get_source_stem(path) for path in listed_paths}
    if len(stems) == 1 and not _has_number(stems.pop(), video_names):
        return [min(video.images, default=1) if video else 1] * len(paths)
    series = [*listed_paths, *source.siblings, *source.frame_files]
    if video and video.images and not split_frame_name(paths[0]).is_labelled:
        # The number is that of a file in the frame directory, whatever the prefixes are.
        series += video.images.values()
        is_zero_based |= set(split_frame_name(video.images[min(video.images)]).digits) == {"0"}
    if source.may_count_from_zero and paths[0].stem.isdigit():
        _check_number_base(paths[0], series)
    return parse_frame_numbers(paths, series, video_names, is_zero_based)


def check_frame_content(source: PromptSource, video: Video, frame_numbers: Sequence[int]) -> None:
    """Check that the source's images show the frames that they name. FFmpeg renumbers the frames that it subsamples.

    Only the first annotated image and the earliest one after frame 1 are compared, which keeps the decoding short.

    Args:
        source: A part that `match_videos` returned.
        video: The video.
        frame_numbers: The result of `match_frames`.

    Raises:
        ValueError: If the image clearly shows another frame.
    """
    first_name = split_frame_name(source.annotated_images[0].path)
    if video.images or source.has_frame_numbers or not first_name.digits:
        return
    offset = frame_numbers[0] - int(first_name.digits)
    directory_name = source.annotated_images[0].path.parent.name
    is_single_directory = len({path.parent for path in source.frame_files}) == 1
    frame_files = [
        PromptedImage(path, {}, find_content=path.absolute)
        for path in source.frame_files
        if path.parent.name == directory_name or (is_single_directory and not source.has_video_directories)
    ]
    numbered_images = [
        (int(name.digits) + offset, image)
        for image in (*source.images, *frame_files)
        if (name := split_frame_name(image.path)).digits and name.series_key == first_name.series_key
    ]
    later_images = sorted((item for item in numbered_images if item[0] > 1), key=lambda item: item[0])
    for frame_number in dict.fromkeys([*(number for number, _ in later_images[:1]), min(frame_numbers)]):
        images = (image for number, image in numbered_images if number == frame_number)
        image = next((image for image in images if image.find_content and image.find_content()), None)
        if image and (shown_number := _find_closer_frame(image, video, frame_number)):
            raise ValueError(
                f"{image.path} is named as frame {frame_number} of {video.name}, but shows frame {shown_number}; the "
                "images may be subsampled. Name them like frame_0012, with the video's frames counted from 1, or pass "
                "their directory as the video."
            )


def get_video_names(video: Video | None) -> set[str]:
    """Get the names by which a prompt's path may denote a video.

    Args:
        video: The video, if it can be opened in advance.

    Returns:
        The name of a frame directory, or the name and the stem of a file.
    """
    if not video:
        return set()
    return {video.path.resolve().name} if video.images else {video.path.name, video.path.stem}


def _has_number(stem: str, video_names: Collection[str]) -> bool:
    # Ignore the digits of the video's own name, as in `case_03_mask`.
    suffixes = [stem[match.end() :] for name in video_names if (match := re.match(_build_word_pattern(name), stem))]
    return all(re.search(r"\d", text) for text in (stem, *suffixes))


def _build_word_pattern(name: str) -> str:
    return rf"(?i)(?<![a-z\d]){re.escape(name)}(?![a-z\d])"


def _check_number_base(path: Path, series: list[Path]) -> None:
    # Require a name that is 0, or a gapless series from 1.
    numbers = sorted({int(sibling.stem) for sibling in series if sibling.stem.isdigit()})
    if numbers[0] != 0 and (len(numbers) == 1 or numbers != list(range(1, len(numbers) + 1))):
        raise ValueError(
            f"{path} may count frames from 0, as DAVIS does, or from 1. Add an empty {'0' * len(path.stem)}.png if it "
            "counts from 0; otherwise name it like frame_0012.png."
        )


def _find_named_video(names: Sequence[str], videos: Mapping[str, Video | None]) -> str | None:
    """Return the video that the earliest of `names` denotes. A video's key takes precedence over its file name."""
    for name in filter(None, names):
        matches = [key for key in videos if key.casefold() == name.casefold()]
        matches = matches or [key for key, video in videos.items() if name in get_video_names(video)]
        if len(matches) == 1:
            return matches[0]
    return None


def _find_mentioned_video(text: str, videos: Mapping[str, Video | None]) -> str | None:
    """Return the only video whose name is a word of `text`. Of `case_1` and `case_1_left`, the longer name counts."""
    mentions = {
        name: key
        for key, video in videos.items()
        for name in {key, *get_video_names(video)}
        if not name.isdigit() and re.search(_build_word_pattern(name), text)
    }
    longest_name = max(mentions, key=len, default="")
    return mentions.get(longest_name) if all(name in longest_name for name in mentions) else None


def _group_by_video(source: PromptSource, videos: Collection[Video | None]) -> list[PromptSource]:
    # Group images by directory and name prefix. The images of a frame directory may have any names.
    frame_directories = [video for video in videos if video and video.images]
    directories: dict[Path, list[PromptedImage]] = defaultdict(list)
    for image in source.images:
        directories[image.path.parent].append(image)
    groups: dict[tuple[Path, str], list[PromptedImage]] = defaultdict(list)
    for directory, images in directories.items():
        paths = [image.path for image in images if image.objects]
        # With one candidate, a name that matches no frame is an error that `match_frames` reports.
        quantifier = any if len(videos) == 1 else all
        has_single_video = any(quantifier(_match_stems(paths, video)) for video in frame_directories)
        for image in images:
            name = split_frame_name(image.path)
            is_object_name = name.prefix in (key.label for key in image.objects)
            is_generic = has_single_video or is_object_name or not name.digits
            groups[directory, "" if is_generic else name.prefix].append(image)
    parts = (replace(source, images=images) for images in groups.values())
    return [part for part in parts if part.annotated_images]


def _identify_video(
    source: PromptSource, videos: Mapping[str, Video | None], default: str, draft_frames: Mapping[str, DraftFrames]
) -> str:
    if len(videos) == 1:
        return default
    image = source.annotated_images[0]
    directory = image.path.parent.resolve()
    for name, video in videos.items():
        if video and video.images and video.path.resolve() == directory:
            return name
    names = [split_frame_name(image.path).prefix, *_list_directory_names(directory, videos[default])]
    mentioned_video = _find_mentioned_video(" ".join(names[:2]), videos)
    if not image.path.stem.isdigit():
        names.append(image.path.stem)
    if named_video := _find_named_video(names, videos):
        return named_video

    frame_numbers: dict[str, list[int]] = {}
    for name, video in videos.items():
        with suppress(ValueError):  # The names do not fit this video.
            frame_numbers[name] = match_frames(source, video, draft_frames.get(name, ()))
    candidates = {name: (videos[name], numbers[0]) for name, numbers in frame_numbers.items()}
    if identified_video := _find_similar_frame(image, candidates) or mentioned_video:
        return identified_video

    drafted_videos = [name for name in frame_numbers if _lists_drafts(source, videos[name], draft_frames.get(name, ()))]
    frame_count = len({image.path.stem for image in source.images})
    if len(drafted_videos) == 1 and frame_count > 1:
        return drafted_videos[0]
    # A single frame may equal a draft by chance. That is likely for the first prompts, and unlikely for a CVAT export.
    if set(drafted_videos) - {default} and (frame_count > 1 or source.is_coco):
        raise ValueError(
            f"{source.path} may be for any of the videos {sorted({default, *drafted_videos})}; "
            "move it into a directory that is named after its video."
        )
    return default


def _list_directory_names(directory: Path, default_video: Video | None) -> list[str]:
    # List a directory's ancestors from the innermost, without layout names and those that hold the default video.
    video_parents = default_video.path.resolve().parents if default_video else ()
    paths = [path for path in (directory, *directory.parents) if path not in video_parents]
    names = [path.stem if path.suffix.lower() == ".json" else path.name for path in paths]
    for layout_names in (("instances_default",), ("annotations", "frames", "images", "masks"), ("coco",)):
        if names and names[0] in layout_names:
            del names[0]
    return names


def _lists_drafts(source: PromptSource, video: Video | None, draft_frames: DraftFrames) -> bool:
    all_images = [image._replace(objects={ObjectKey(""): []}) for image in source.images]
    with suppress(ValueError):
        numbers = set(match_frames(replace(source, images=all_images), video, draft_frames))
        return numbers in map(set, draft_frames)
    return False


def _match_stems(paths: Iterable[Path], video: Video) -> list[int | None]:
    number_by_stem = {path.stem: number for number, path in video.images.items()}
    return [
        number_by_stem.get(path.stem)
        or number_by_stem.get(get_original_stem(path))
        or number_by_stem.get(get_source_stem(path))
        or number_by_stem.get(_MASK_AFFIX.sub("", path.stem))
        for path in paths
    ]


def _may_be_exported_frames(paths: Iterable[Path]) -> bool:
    # Test for the names that `CocoWriter` gives, which an annotation tool keeps.
    return all(re.search(r"(^|-|__)frame_\d{6,}(\.jpg$|_jpg\.rf\.)", path.name) for path in paths)


def _resolve_name_collision(
    source: PromptSource, video: Video, stem_numbers: list[int], draft_frames: DraftFrames
) -> list[int]:
    # Decide whether `frame_000004.jpg` is the file with that stem in the frame directory, or CVAT's name for frame 5.
    images, listed_paths = source.annotated_images, [image.path for image in source.images]
    cvat_numbers = parse_frame_numbers([image.path for image in images], zero_based=True)
    listed_numbers = set(_match_stems(listed_paths, video))
    listed_cvat_numbers = set(parse_frame_numbers(listed_paths, zero_based=True))
    if cvat_numbers == stem_numbers or not listed_cvat_numbers <= video.images.keys():
        return stem_numbers
    if None in listed_numbers:
        return cvat_numbers
    options = {"stem": stem_numbers, "cvat": cvat_numbers}
    for index, image in enumerate(images):
        if option := _find_similar_frame(image, {key: (video, numbers[index]) for key, numbers in options.items()}):
            return options[option]
    draft_sets = [set(numbers) for numbers in draft_frames]
    if listed_numbers in draft_sets and listed_cvat_numbers not in draft_sets:
        return stem_numbers
    is_cvat_draft = listed_cvat_numbers in draft_sets and listed_numbers not in draft_sets
    suffix = video.images[stem_numbers[0]].suffix
    is_exported = _may_be_exported_frames(listed_paths)
    if is_cvat_draft or (is_exported and suffix != ".jpg"):
        return cvat_numbers
    # CVAT keeps the whole name of an uploaded image, as Roboflow does inside its own.
    if not is_exported and (suffix == images[0].path.suffix or ".rf." in images[0].path.name):
        return stem_numbers
    raise ValueError(
        f"{images[0].path} may be the image of that name in {video.name}, which is frame {stem_numbers[0]}, or "
        f"CVAT's name for frame {cvat_numbers[0]}; export the annotations with their images."
    )


def _find_similar_frame(image: PromptedImage, candidates: Mapping[str, tuple[Video | None, int]]) -> str | None:
    """Return the key of the `(video, frame number)` that the image clearly shows."""
    if (thumbnail := _read_thumbnail(image)) is None:
        return None
    errors = {}
    for key, (video, frame_number) in candidates.items():
        if video and (frame := next(video.select(frame_number.__eq__), None)):
            errors[key] = _compute_error(frame.image, thumbnail)
    best_error, second_error, *_ = [*sorted(errors.values()), np.inf, np.inf]
    is_clear = best_error <= MAX_THUMBNAIL_MSE and 2 * best_error < second_error
    return min(errors, key=errors.__getitem__) if is_clear else None


def _find_closer_frame(image: PromptedImage, video: Video, frame_number: int) -> int | None:
    """Return a frame that clearly matches the image better than `frame_number` does."""
    thumbnail, frame = _read_thumbnail(image), next(video.select(frame_number.__eq__), None)
    if thumbnail is None or not frame or (named_error := _compute_error(frame.image, thumbnail)) <= MAX_IDENTICAL_MSE:
        return None
    errors = {}
    for frame in video.select(lambda number: number >= frame_number - MAX_SEARCH_DISTANCE):
        errors[frame.number] = _compute_error(frame.image, thumbnail)
        if frame.number >= frame_number + MAX_SEARCH_DISTANCE:
            break
    best_number = min(errors, key=errors.__getitem__)
    return best_number if errors[best_number] <= min(MAX_THUMBNAIL_MSE, named_error / 4) else None


def _compute_error(image: RGB, thumbnail: NDArray[np.float32]) -> float:
    return float(np.square(_make_thumbnail(image) - thumbnail).mean())


def _read_thumbnail(image: PromptedImage) -> NDArray[np.float32] | None:
    if not (content := image.find_content and image.find_content()):
        return None
    if isinstance(content, Path):
        return _make_thumbnail(read_image(content))
    return _make_thumbnail(np.asarray(Image.open(io.BytesIO(content)).convert("RGB")))


def _make_thumbnail(image: RGB) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(image).convert("F").resize(THUMBNAIL_SIZE, Image.Resampling.BOX))
