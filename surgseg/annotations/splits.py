"""Recognizes the usual names of the training, validation and test splits."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

_SPLIT_PATTERNS: dict[Split, str] = {
    "train": "train|training|trainval",
    "val": "val|valid|validate|validation|dev",
    "test": "test|testing|holdout|heldout|eval|evaluation",
}
_STOP_WORD_PATTERN = (
    r"set|data|dataset|split|images?|imgs?|frames|videos|instances|annotations?|labels|coco|(19|20)\d\d"
)
"""Words that do not describe the content of a split."""
_WEAK_SPLIT_WORDS = {"dev", "eval", "evaluation"}
"""These do not make a longer name ambiguous, such as `dev_rig` or `skill_evaluation`."""


def parse_split_word(word: str) -> Split | None:
    """Parse a single word, such as `Valid` or `testset`.

    Args:
        word: The word, in any letter case.

    Returns:
        The split that it denotes, or `None`.
    """
    for split, pattern in _SPLIT_PATTERNS.items():
        if re.fullmatch(f"({pattern})(set|data)?", word, re.IGNORECASE):
            return split
    return None


def parse_split_name(name: str) -> Split | None:
    """Parse a name that denotes a split and nothing else, such as `train2017` or `instances_test`.

    Args:
        name: A directory name or a file stem.

    Returns:
        The split that it denotes, or `None`.
    """
    words = [word for word in _tokenize_name(name) if not re.fullmatch(_STOP_WORD_PATTERN, word, re.IGNORECASE)]
    return parse_split_word(words[0]) if len(words) == 1 else None


def search_split_word(name: str) -> Split | None:
    """Search a name for a split word, which matches `cholec_test` but also `stress_test_3`.

    Args:
        name: A directory name or a file stem.

    Returns:
        The strictest split that occurs. `None` if none does, or for the parent of splits, as in `train_test_split`.
    """
    splits = {parse_split_word(word) for word in _tokenize_name(name)} - {None}
    if "train" in splits and len(splits) > 1:
        return None
    return select_strictest_split(splits)


def infer_sibling_splits(names: Collection[str], root: Path) -> dict[str, Split | None]:
    """Infer the splits of the directories, or of the annotation files, at one level of a data set.

    A name that only contains a split word counts if all names follow a scheme, as `cholec_train` and `cholec_test` do.

    Args:
        names: The directory names or file stems.
        root: The data set's directory, for error messages.

    Returns:
        The split of each name, or `None` for a name that is not a split.

    Raises:
        ValueError: If such a name is beside ordinary ones. Treating it as a split could lose training data, and
            training on it could leak evaluation data.
    """
    contained_splits = {name: search_split_word(name) for name in names}
    distinct_splits = set(contained_splits.values())
    if None not in distinct_splits and "train" in distinct_splits and len(distinct_splits) > 1:
        return contained_splits
    exact_splits = {name: parse_split_name(name) for name in names}
    for name, split in contained_splits.items():
        strong_words = (word for word in _tokenize_name(name) if word.lower() not in _WEAK_SPLIT_WORDS)
        is_held_out = split in ("val", "test") and split in map(parse_split_word, strong_words)
        # A word that all names share distinguishes none of them.
        if is_held_out and len(distinct_splits) > 1 and not exact_splits[name]:
            raise ValueError(
                f"In {root}, {name} may be a {split} split or ordinary training data. If it is a split, name it "
                f"{split} or move it into a directory {split}/; otherwise remove that word from its name."
            )
    return exact_splits


def select_strictest_split(splits: Iterable[Split | None]) -> Split | None:
    """Resolve conflicting assignments of one image: test overrides validation, which overrides training.

    Args:
        splits: The assigned splits.

    Returns:
        The strictest one, or `None` if there is none.
    """
    assigned_splits = set(splits)
    return next((split for split in reversed(SPLITS) if split in assigned_splits), None)


def _tokenize_name(name: str) -> list[str]:
    name = re.sub(r"h[oe]ld[\W_]?out", "Holdout", name, flags=re.IGNORECASE)
    return re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
