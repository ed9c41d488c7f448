"""Reads prompts from annotation files, and assigns them to videos, frames and object names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from surgseg.annotations.frame_matching import (
    DraftFrames,
    ObjectKey,
    PromptedImage,
    PromptSource,
    check_frame_content,
    get_video_names,
    match_frames,
    match_videos,
)
from surgseg.annotations.prompt_formats import read_object_directories, read_prompt_sources
from surgseg.annotations.prompts import MergedPrompts, Prompts, merge_prompts
from surgseg.media.arrays import Size
from surgseg.media.video import Video

_NO_DRAFTS: Mapping[str, DraftFrames] = MappingProxyType({})


class _Match(NamedTuple):
    """The part of a source that belongs to one video, and the frame number of each of its annotated images."""

    video_name: str
    source: PromptSource
    frame_numbers: list[int]

    def iterate_frames(self) -> Iterator[tuple[PromptedImage, int]]:
        return zip(self.source.annotated_images, self.frame_numbers, strict=True)


class FilePrompts(dict[int, dict[str, list[Any]]]):
    """The prompt parts by frame number and object name, with the files that they were read from.

    Args:
        prompts: The prompts.
        matches: Their origin, by which `assign_prompts` finds their video.
    """

    def __init__(self, prompts: MergedPrompts, matches: Sequence[_Match] = ()) -> None:
        super().__init__(prompts)
        self.matches = matches


def read_prompts(path: str | Path | Sequence[str | Path], video: Video | None = None) -> FilePrompts:
    """Read the prompts of one video. A rectangle becomes a `Box`, and a point a `Point`.

    The instances of a class that has several `group_id` or `track_id` values are named `<class>_<id>`, and index N of
    an indexed PNG file is `object_N`. A mask is a file or an array-like object that is decoded when it is used.

    Args:
        path: A directory with `<object>/frame_0001.png`, an indexed PNG or LabelMe file or a directory of them, or a
            COCO file or export. Or a list of these.
        video: The video, against whose size the prompts are checked. In a directory of frames, they are matched by
            name.

    Returns:
        A dictionary of the prompt parts, by frame number and object name.
    """
    paths = [path] if isinstance(path, str | Path) else path
    videos = {"": video}
    default_size = _read_frame_size(video) if video and paths else None
    video_names = get_video_names(video)
    sources = [source for item in paths for source in read_prompt_sources(Path(item), default_size, video_names)]
    matches = [match for source in sources for match in _match_source(source, videos, "", _NO_DRAFTS)]
    return FilePrompts(_build_prompts(matches, _name_objects(matches, ())), matches)


def read_mask_prompts(directory: Path, video: Video | None = None) -> MergedPrompts:
    """Read `<object>/<frame>.png` without format detection, so that an object may have any name.

    Args:
        directory: The directory that holds the object directories. It may be empty or missing.
        video: The video, as for `read_prompts`.

    Returns:
        The mask files, by frame number and object name.
    """
    source = read_object_directories(directory)
    matches = _match_source(source, {"": video}, "", _NO_DRAFTS) if source.images else []
    return _build_prompts(matches, _name_objects(matches, ()))


def assign_prompts(
    sources: Iterable[Prompts | str | Path],
    videos: Mapping[str, Video],
    default: str,
    draft_frames: Mapping[str, DraftFrames] = _NO_DRAFTS,
    known_objects: Collection[str] = (),
) -> dict[str, MergedPrompts]:
    """Assign prompts to the videos that they belong to, by the rule in `surgseg.annotations.frame_matching`.

    Args:
        sources: Paths that `read_prompts` accepts, its results, or plain mappings by frame number.
        videos: All candidates, by the name that a directory of their prompts may have.
        default: The video of plain mappings, and of files that identify no video.
        draft_frames: For each video, the frame numbers of each set of drafts that was exported for correction.
        known_objects: Existing object names. A class with a single instance ID continues a known `<class>_<id>`.

    Returns:
        The merged prompts of each video that has any.
    """
    draft_frames = {name: list(frames) for name, frames in draft_frames.items()}
    assigned: dict[str, list[Prompts]] = defaultdict(list)
    matches: list[_Match] = []
    video_names = set(videos).union(*map(get_video_names, videos.values()))
    for source in sources:
        if isinstance(source, str | Path):
            for prompt_source in read_prompt_sources(Path(source), _read_frame_size(videos[default]), video_names):
                matches += _match_source(prompt_source, videos, default, draft_frames)
        elif isinstance(source, FilePrompts):
            for name, prompts in _reassign_prompts(source, videos, default, draft_frames, known_objects):
                assigned[name].append(prompts)
        else:
            assigned[default].append(source)
    object_names = _name_objects(matches, known_objects)
    for match in matches:
        assigned[match.video_name].append(_build_prompts([match], object_names))
    return {name: prompts for name, parts in assigned.items() if (prompts := merge_prompts(*parts))}


def _read_frame_size(video: Video) -> Size:
    return next(iter(video)).image.shape[:2]


def _match_source(
    source: PromptSource, videos: Mapping[str, Video | None], default: str, draft_frames: Mapping[str, DraftFrames]
) -> list[_Match]:
    matches = []
    for name, part in match_videos(source, videos, default, draft_frames):
        if video := videos[name]:
            _check_sizes(part, _read_frame_size(video))
        frame_numbers = match_frames(part, video, draft_frames.get(name, ()))
        if video:
            check_frame_content(part, video, frame_numbers)
        matches.append(_Match(name, part, frame_numbers))
    _check_duplicates(matches)
    return matches


def _reassign_prompts(
    prompts: FilePrompts,
    videos: Mapping[str, Video],
    default: str,
    draft_frames: Mapping[str, DraftFrames],
    known_objects: Collection[str],
) -> Iterator[tuple[str, Prompts]]:
    # The caller may have edited `prompts`, so its entries are moved instead of being read again.
    targets: dict[int, tuple[str, int]] = {}
    for previous in prompts.matches:
        old_numbers = {image.path: frame_number for image, frame_number in previous.iterate_frames()}
        for match in _match_source(previous.source, videos, default, draft_frames):
            for image, frame_number in match.iterate_frames():
                old_number, target = old_numbers[image.path], (match.video_name, frame_number)
                if targets.setdefault(old_number, target) != target:
                    raise ValueError(f"The prompts of frame {old_number} are for several videos; read them separately.")
    old_names, new_names = _name_objects(prompts.matches, ()), _name_objects(prompts.matches, known_objects)
    renames = {old_names[key]: name for key, name in new_names.items()}
    main_video = next((name for name, _ in targets.values()), default)
    for old_number, objects in prompts.items():
        video_name, frame_number = targets.get(old_number, (main_video, old_number))
        yield video_name, {frame_number: {renames.get(name, name): parts for name, parts in objects.items()}}


def _check_sizes(source: PromptSource, video_size: Size) -> None:
    # A box that was drawn on a scaled screenshot would select another object.
    for image in source.annotated_images:
        if image.size and image.size != video_size:
            raise ValueError(
                f"{image.path} is for an image of {image.size[1]}x{image.size[0]}, but the video is "
                f"{video_size[1]}x{video_size[0]}; draw the prompts on a frame at the video's size."
            )


def _check_duplicates(matches: list[_Match]) -> None:
    # Two files for one object and frame come from two videos, or one is an outdated copy.
    paths: dict[tuple[str, int, ObjectKey], Path] = {}
    for match in matches:
        for image, frame_number in match.iterate_frames():
            for key in image.objects:
                if (entry := (match.video_name, frame_number, key)) in paths:
                    raise ValueError(f"{paths[entry]} and {image.path.name} have the same frame number; keep one.")
                paths[entry] = image.path


def _name_objects(matches: Sequence[_Match], known_objects: Collection[str]) -> dict[ObjectKey, str]:
    # Append the instance ID only where a class has several, so that a single `needle` keeps its class name.
    # A shape without an ID is another instance only beside one with an ID in the same image.
    objects_by_image = [image.objects for match in matches for image in match.source.images]
    keys = {key for objects in objects_by_image for key in objects}
    instance_ids: dict[str, set[int | str | None]] = {label: set() for label, _ in keys}
    for objects in objects_by_image:
        for label, instance_id in objects:
            if instance_id is not None:
                instance_ids[label] |= {instance_id, None} if ObjectKey(label) in objects else {instance_id}
    names = {}
    for key in keys:
        instance_name = f"{key.label}_{key.instance_id}"
        has_suffix = key.instance_id is not None and (
            len(instance_ids[key.label]) > 1 or instance_name in known_objects
        )
        if has_suffix and instance_name in instance_ids:
            raise ValueError(f"{instance_name!r} is both a label and an instance of {key.label!r}; rename the label.")
        names[key] = instance_name if has_suffix else key.label
    return names


def _build_prompts(matches: list[_Match], object_names: Mapping[ObjectKey, str]) -> MergedPrompts:
    return merge_prompts(
        *(
            {frame_number: {object_names[key]: parts for key, parts in image.objects.items()}}
            for match in matches
            for image, frame_number in match.iterate_frames()
        )
    )
