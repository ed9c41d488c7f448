"""Gives predictions and targets one class list, and pairs their frames. Whatever is ambiguous is refused."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote

from surgseg.annotations.legend import ClassCodes, Code, Legend, encode_pixel_values
from surgseg.annotations.splits import parse_split_name
from surgseg.evaluation.sources import Frame, FrameKey, MaskFiles, MaskSource
from surgseg.media.arrays import IGNORE_INDEX
from surgseg.media.images import COLOR_FLAG

FOREGROUND_CLASS = "foreground"
"""The class of binary masks that neither side names."""

_MAX_CLASS_INDEX = 31
"""A larger pixel value is a gray level or a color, which does not imply that the smaller values are classes."""
_EXAMPLE_COUNT = 5
_VIDEO_NAME = re.compile(
    r"(?!(class|label)[\W_]?\d+$).*\d.*|(video|sequence|operation|patient|case|trial).*|((vid|seq|op)[\W_]?)?.",
    re.IGNORECASE,
)
_RESULT_FRAME_NAME = re.compile(r"frame_\d{4,5}")

_Side = MaskSource | MaskFiles


class FramePair(NamedTuple):
    """A target frame and its prediction, with the names of the frame and of its video."""

    video: str
    name: str
    prediction: Frame
    target: Frame


def format_examples(items: Collection[object]) -> str:
    """List the first few items for an error message.

    Args:
        items: All items.

    Returns:
        The first five, and the number of the others.
    """
    remainder = f" and {len(items) - _EXAMPLE_COUNT} more" if len(items) > _EXAMPLE_COUNT else ""
    return ", ".join(map(str, islice(items, _EXAMPLE_COUNT))) + remainder


def match_classes(
    predictions: _Side,
    targets: _Side,
    classes: ClassCodes | None,
    prediction_classes: ClassCodes | None,
    ignore: Code | None,
) -> tuple[MaskSource, MaskSource, list[str]]:
    """Name the classes of both sides, and check that they agree.

    Args:
        predictions: The result of `open_source`.
        targets: Likewise.
        classes: The classes to evaluate, and the meaning of the values in label images.
        prediction_classes: The meaning of the values in predicted label images, where it differs.
        ignore: The value of unlabelled pixels in label images.

    Returns:
        The predictions, the targets, and the classes to evaluate.

    Raises:
        ValueError: If the class lists differ, or the meaning of a value or of a directory is ambiguous.
    """
    selection = list(classes or prediction_classes or ())
    predictions, targets = _resolve_class_directories([predictions, targets], selection)
    has_same_values = _get_values(predictions) == _get_values(targets)
    codes = classes or _get_codes(targets, predictions, prediction_classes, ignore)
    if isinstance(targets, MaskFiles):
        if not classes and not has_same_values:
            _check_not_binary(targets, codes, is_confirmed=bool(selection))
        target_codes = classes or _adapt_codes(targets, codes, ignore)
        targets = _read_label_images(targets, target_codes, ignore, is_confirmed=bool(selection))
    if isinstance(predictions, MaskFiles):
        if not prediction_classes and not has_same_values:
            _check_not_binary(predictions, codes, is_confirmed=bool(selection))
        predicted_codes = prediction_classes or _adapt_codes(predictions, codes, ignore)
        # In binary predictions, 255 is the foreground even if it is unlabelled in the targets.
        predicted_ignore = None if _get_values(predictions) == {IGNORE_INDEX} else ignore
        predictions = _read_label_images(predictions, predicted_codes, predicted_ignore, is_confirmed=bool(selection))

    used_classes = [*targets.classes, *predictions.classes]
    ordered_classes = dict.fromkeys([*(targets.declared_classes or ()), *used_classes])
    evaluated_classes = selection or [name for name in ordered_classes if name in used_classes or not used_classes]
    for source in (predictions, targets):
        # LabelMe declares no classes, so only `classes` can confirm that one without shapes is absent.
        known_classes = source.declared_classes or selection or source.classes
        if missing_classes := [name for name in evaluated_classes if name not in known_classes]:
            raise ValueError(
                f"{source.root} lacks {len(missing_classes)} of {len(evaluated_classes)} classes: "
                f"{format_examples(missing_classes)}. It has {list(known_classes)}; give both sides the same class "
                "names, or list those to evaluate in classes=."
            )
    return predictions, targets, evaluated_classes


def match_frames(predictions: MaskSource, targets: MaskSource) -> tuple[list[FramePair], list[str]]:
    """Pair each target with the prediction of the same key, or else the only one where one key ends with the other.

    Args:
        predictions: The predicted masks.
        targets: The ground truth.

    Returns:
        The pairs in the targets' order, and the names of the predictions that have no target.

    Raises:
        FileNotFoundError: If there is no target, or a target has no prediction.
        ValueError: If a target matches several predictions, or a prediction several targets.
    """
    if not targets.frames:
        raise FileNotFoundError(f"{targets.root} has no labelled frames.")
    predicted_frames, target_frames = _renumber_frames(predictions, targets), _renumber_frames(targets, predictions)
    keys_by_tail = defaultdict(list)
    for key in predicted_frames.keys() - target_frames.keys():
        for start in range(1, len(key)):
            keys_by_tail[key[start:]].append(key)

    pairs: dict[FrameKey, FramePair] = {}
    missing_names = []
    for key, target in target_frames.items():
        tails = (key[start:] for start in range(1, len(key)))
        candidates = [*keys_by_tail.get(key, ()), *(tail for tail in tails if tail in predicted_frames)]
        candidates = [key] if key in predicted_frames else sorted(candidates)
        if not candidates:
            missing_names.append("/".join(key))
            continue
        if len(candidates) > 1:
            paths = [predicted_frames[candidate].path for candidate in candidates]
            raise ValueError(
                f"{target.path} matches {len(paths)} predictions: {format_examples(paths)}; "
                "give both sides the same directories, or pass one video's directory."
            )
        (predicted_key,) = candidates
        if predicted_key in pairs:
            raise ValueError(
                f"{predicted_frames[predicted_key].path} matches both {pairs[predicted_key].target.path} and "
                f"{target.path}; give both sides the same directories, or pass one video's directory."
            )
        video = _get_video_name(key) or _get_video_name(predicted_key) or targets.root.resolve().name
        pairs[predicted_key] = FramePair(video, "/".join(key), predicted_frames[predicted_key], target)

    unmatched_names = ["/".join(key) for key in predicted_frames if key not in pairs]
    if missing_names:
        hint = f" Predictions without a target: {format_examples(unmatched_names)}." if unmatched_names else ""
        raise FileNotFoundError(
            f"{predictions.root} has no prediction for {len(missing_names)} of {len(target_frames)} frames: "
            f"{format_examples(missing_names)}; add each, even if it is empty.{hint}"
        )
    return list(pairs.values()), unmatched_names


def _get_video_name(key: FrameKey) -> str:
    """Return the frame's directory, unless that is a split, whose frames come from any videos."""
    return "" if len(key) == 1 or parse_split_name(key[-2]) else "/".join(key[:-1])


def _renumber_frames(source: MaskSource, other: MaskSource) -> dict[FrameKey, Frame]:
    # Rename CVAT's `frame_000000` to `frame_0001` if the other side is named like a result's masks.
    if not source.has_cvat_names or not any(_RESULT_FRAME_NAME.fullmatch(key[-1]) for key in other.frames):
        return source.frames
    return {
        (*key[:-1], re.sub(r"(?<=frame_)\d+", lambda match: f"{int(match[0]) + 1:04d}", key[-1])): frame
        for key, frame in source.frames.items()
    }


def _resolve_class_directories(sides: list[_Side], selection: Sequence[str]) -> list[_Side]:
    # Read a directory tree as one directory per class if one of its levels has class names.
    trees = [side for side in sides if isinstance(side, MaskFiles) and not side.layouts]
    class_names = {*selection, *(name for side in sides if isinstance(side, MaskSource) for name in side.classes)}
    if not selection:
        # A layout with images or annotation files shows which directories are videos.
        known_keys = [_list_keys(side) for side in sides if not any(side is tree for tree in trees)]
        video_names = {name for keys in known_keys for key in keys for name in key[:-1]}
        class_names |= _infer_class_names(trees, class_names, video_names)
    resolved_sides = []
    for side in sides:
        if isinstance(side, MaskFiles) and not side.layouts:
            levels = [level for level, names in _group_by_level(side).items() if names.keys() & class_names]
            if len(levels) > 1:
                raise ValueError(
                    f"Several directory levels of {side.root} may be classes; pass the class names in classes=."
                )
            side = side.read_as_class_directories(levels[0]) if levels else side
        resolved_sides.append(side)
    return resolved_sides


def _list_keys(side: _Side) -> Iterable[FrameKey]:
    return side.frames if isinstance(side, MaskSource) else side.keys.values()


def _group_by_level(tree: MaskFiles) -> dict[int, dict[str, set[FrameKey]]]:
    # Return, for each level that all keys have, the keys without that level by their directory name in it.
    depths = {len(key) - 1 for key in tree.keys.values()}
    levels = [*range(min(depths)), *([-2] if len(depths) > 1 and min(depths) else [])]
    groups: dict[int, dict[str, set[FrameKey]]] = {level: defaultdict(set) for level in levels}
    for level in levels:
        for key in tree.keys.values():
            groups[level][unquote(key[level])].add(key[:level] + key[level + 1 :])
    return groups


def _infer_class_names(trees: list[MaskFiles], class_names: set[str], video_names: set[str]) -> set[str]:
    # Find sibling directories of binary masks that have the same file names, and are not named like videos.
    inferred_names: set[str] = set()
    ambiguous_levels = []
    for tree in trees:
        levels = list(_group_by_level(tree).values())
        if any(groups.keys() & class_names for groups in levels):
            continue
        candidates = [
            groups
            for groups in levels
            if not any(name in video_names or _VIDEO_NAME.fullmatch(name) or parse_split_name(name) for name in groups)
        ]
        if not candidates or len(_get_values(tree) - {IGNORE_INDEX}) > 1:
            continue
        for groups in candidates:
            sizes, frame_count = [len(keys) for keys in groups.values()], len(set().union(*groups.values()))
            # A single directory above several classes is only their parent.
            if min(sizes) == frame_count and (len(groups) > 1 or len(candidates) == 1):
                inferred_names |= groups.keys()
            elif sum(sizes) > frame_count:
                ambiguous_levels.append((tree, groups.keys()))
    for tree, names in ambiguous_levels:
        if not any(groups.keys() & inferred_names for groups in _group_by_level(tree).values()):
            raise ValueError(
                f"In {tree.root}, {format_examples(names)} may be classes or videos; pass the class names in "
                "classes=, which is a single name of your choice if they are videos."
            )
    return inferred_names


def _get_codes(
    targets: _Side, predictions: _Side, prediction_classes: ClassCodes | None, ignore: Code | None
) -> ClassCodes:
    # Return the meaning of the values in label images, from the side that names its classes if there is one.
    if prediction_classes:
        return prediction_classes
    sources = [side for side in (targets, predictions) if isinstance(side, MaskSource)]
    if not sources:
        return _infer_codes(_get_values(targets) - set(encode_pixel_values(ignore)))
    names = list(sources[0].codes or sources[0].classes)
    if len(sources) == 2 or len(names) == 1:
        return names
    if not sources[0].codes:
        raise ValueError(
            f"{sources[0].root} has the classes {names} in no order, and the other side has label images; "
            "pass classes= in the order of their values 1, 2, ..., or with each value."
        )
    return sources[0].codes


def _infer_codes(values: set[int]) -> ClassCodes:
    # Name each class by its pixel value. The indices below the largest one are classes too.
    indices = values - {IGNORE_INDEX}
    if indices <= {1} or (len(values) == 1 and max(values) > _MAX_CLASS_INDEX):
        return [FOREGROUND_CLASS]
    if max(indices) <= _MAX_CLASS_INDEX:
        return [str(index) for index in range(1, max(indices) + 1)]
    return {str(code): code for code in map(_decode_pixel_value, sorted(values))}


def _decode_pixel_value(value: int) -> int | str:
    return f"#{value - COLOR_FLAG:06x}" if value >= COLOR_FLAG else value


def _get_values(side: _Side, uses_colors: bool = False) -> set[int]:
    return set().union(*side.find_values(uses_colors).values()) if isinstance(side, MaskFiles) else set()


def _adapt_codes(files: MaskFiles, codes: ClassCodes, ignore: Code | None) -> ClassCodes:
    # Fall back to numbering the classes from 1 if the files have none of the values in `codes`.
    if not isinstance(codes, Mapping):
        return codes
    legend = Legend(codes)
    values = _get_values(files, legend.uses_colors) - set(encode_pixel_values(ignore))
    return codes if values & legend.class_values else list(codes)


def _check_not_binary(files: MaskFiles, codes: ClassCodes, is_confirmed: bool) -> None:
    # Refuse binary masks beside several classes. Masks of 0 and 1 may also be label images of the first class.
    values = _get_values(files)
    if len(codes) > 1 and (values == {IGNORE_INDEX} or (values == {1} and not is_confirmed)):
        paths = [path for path, file_values in files.find_values().items() if file_values]
        raise ValueError(
            f"The class list is {list(codes)}, but the {len(paths)} non-empty masks in {files.root} are binary, with "
            f"the value {min(values)}: {format_examples(paths)}. To merge the classes, pass classes="
            "{'instrument': {'any_of': [1, 2]}} with their values. If that value is one of the classes, list them in "
            "classes= or, for a value other than 1 in predictions, in prediction_classes=."
        )


def _read_label_images(files: MaskFiles, codes: ClassCodes, ignore: Code | None, is_confirmed: bool) -> MaskSource:
    # Name all files with a value that is no class. `infer_legend` decides about 255.
    legend = Legend(codes if isinstance(codes, Mapping) else {name: index for index, name in enumerate(codes, 1)})
    values = _get_values(files, legend.uses_colors)
    class_values = values - {IGNORE_INDEX, *encode_pixel_values(ignore)}
    is_binary = len(codes) == len(class_values) == 1 and (is_confirmed or max(class_values) > _MAX_CLASS_INDEX)
    unknown_values = set() if is_binary and not isinstance(codes, Mapping) else class_values - legend.class_values
    if unknown_values:
        values_by_path = files.find_values(legend.uses_colors)
        paths = [path for path, file_values in values_by_path.items() if file_values & unknown_values]
        examples = format_examples([*map(_decode_pixel_value, sorted(unknown_values))])
        raise ValueError(
            f"{len(paths)} of {len(files.keys)} masks have values that are not in the class list {dict(legend.codes)}: "
            f"{format_examples(paths)}. Those are {examples}; "
            "correct the files, or list the values in classes=, prediction_classes= or ignore=."
        )
    used_classes = [name for name, code in legend.codes.items() if values & set(encode_pixel_values(code))]
    return replace(files.read_as_label_images(codes, ignore), classes=used_classes if len(codes) > 1 else list(codes))
