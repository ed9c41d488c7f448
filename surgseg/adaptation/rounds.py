"""The directory of an adapted model. Each run adds a round, and modifies none of the earlier ones.

```
card.yaml, weights.safetensors      a copy of the last round's model
round-1/
  card.yaml, weights.safetensors
  contact_sheet.png
  prompts/<video>/<object>/         the masks that were given in this round, or that SAM made from boxes and points
  to_correct/<video>/               the drafts: frames/, masks/ and coco/
  round.json
```
"""

import hashlib
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import BaseModel

from surgseg.annotations.prompt_files import read_mask_prompts
from surgseg.annotations.prompts import Box, Point, Prompt, Prompts, get_object_names, get_prompt_parts, load_mask
from surgseg.media.mask_folder import MASK_DIRECTORY, escape_class_name, write_masks
from surgseg.media.video import Video
from surgseg.utils.documents import read_document
from surgseg.utils.files import check_writable, compute_checksum, list_directories, lock_path, write_atomically
from surgseg.utils.signals import DeferredSignals
from surgseg.utils.urls import describe_source, is_url
from surgseg.zoo import CARD_FILE, HUB_PREFIX, WEIGHTS_FILE, Card, list_pretrained, locate_model

DEFAULT_START_MODEL = "deeplabv3plus.instruments"
RECORD_FILE = "round.json"
CONTACT_SHEET_FILE = "contact_sheet.png"
PROMPT_DIRECTORY = "prompts"
DRAFT_DIRECTORY = "to_correct"
MAX_RECORD_MEGABYTES = 16

MaskHashes = dict[int, dict[str, str | None]]
"""The result of `hash_mask`, by frame number and object name."""


class VideoRecord(BaseModel):
    """A video's entry in `round.json`.

    Attributes:
        path: Its absolute path.
        checksum: The hash of its content, which identifies it.
        drafts: The hashes of the predicted masks that were written for correction.
    """

    path: Path
    checksum: str | None
    drafts: MaskHashes = {}


class RoundRecord(BaseModel):
    """The content of `round.json`.

    Attributes:
        format_version: The version of this schema.
        videos: The videos of this and all earlier rounds, by directory name.
        start_model: A zoo name, a Hub name or an absolute path. Release 0.3.0 did not record it.
    """

    format_version: int = 1
    videos: dict[str, VideoRecord]
    start_model: str | None = None


class AdaptationDirectory:
    """The output directory of `adapt`, with the rounds that it contained when it was opened.

    Args:
        path: The directory, which need not exist.

    Raises:
        FileExistsError: If it contains a model that belongs to no round, which a new round would overwrite.
    """

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self.path = path
        self._rounds = {
            directory: read_document(directory / RECORD_FILE, RoundRecord, "a round's record", MAX_RECORD_MEGABYTES)
            for directory in list_directories(path)
            if re.fullmatch(r"round-\d+", directory.name)
        }
        last_number = max((int(directory.name.removeprefix("round-")) for directory in self._rounds), default=0)
        self.next_round = path / f"round-{last_number + 1}"
        for name in (CARD_FILE, WEIGHTS_FILE):
            round_files = filter(Path.is_file, (directory / name for directory in self._rounds))
            if (path / name).exists() and compute_checksum(path / name) not in map(compute_checksum, round_files):
                raise FileExistsError(f"{path} contains a {name} that adapt did not write; choose another directory.")

    def resolve_start_model(self, model: str | Path | None) -> tuple[str, str]:
        """Determine the next round's start model.

        Args:
            model: The caller's choice, or `None` for the last round's start model or else the default.

        Returns:
            A name or absolute path that stays valid for later rounds, and a note for the user or an empty string.

        Raises:
            FileNotFoundError: If `model` is `None` and the last round's start model no longer exists.
        """
        last_round = next(reversed(self._rounds), None)
        if model is not None:
            if _is_model_name(model):
                return str(model), ""
            path = locate_model(model).resolve()
            # The copy at the top of this directory is replaced by every round.
            return str(last_round.resolve() if last_round and path == self.path.resolve() else path), ""
        if last_round is None:
            return DEFAULT_START_MODEL, ""
        if recorded := self._rounds[last_round].start_model:
            if not (_is_model_name(recorded) or Path(recorded).exists()):
                raise FileNotFoundError(
                    f"{last_round} started from {recorded}, which does not exist; pass its new path as model."
                )
            return recorded, ""
        default_architecture = Card.read(locate_model(DEFAULT_START_MODEL)).architecture
        has_default_architecture = Card.read(last_round).architecture == default_architecture
        fallback = DEFAULT_START_MODEL if has_default_architecture else str(last_round.resolve())
        return fallback, f"{last_round} records no start model, so {fallback} was used; pass model to choose another."

    def register_videos(self, sources: Sequence[str | Path]) -> tuple[dict[str, VideoRecord], list[str]]:
        """Combine new videos with those of earlier rounds. A video is identified by its content.

        Args:
            sources: The paths of this round's videos.

        Returns:
            All videos by name, and the name of each of `sources`.

        Raises:
            FileNotFoundError: If an earlier video has moved or changed and is not among `sources`.
            ValueError: If a source is a URL.
        """
        records = {
            name: VideoRecord(path=video.path, checksum=video.checksum)
            for record in self._rounds.values()
            for name, video in record.videos.items()
        }
        names = []
        for source in sources:
            if is_url(source):
                raise ValueError(
                    f"videos must be local paths, which later rounds can read; got URL {describe_source(source)}."
                )
            new_record = VideoRecord(path=Path(source).resolve(), checksum=Video(source).checksum())
            matches = [name for name, record in records.items() if record.checksum == new_record.checksum]
            names.append(matches[0] if matches else _find_unused_name(new_record.path, records))
            records[names[-1]] = new_record
        for name in records.keys() - set(names):
            path = records[name].path
            if not path.exists() or Video(path).checksum() != records[name].checksum:
                raise FileNotFoundError(
                    f"{self.path} was adapted to {path}, which has moved or changed; "
                    "add the original video to videos, or choose another directory."
                )
        return records, names

    def get_drafts(self, video_name: str) -> list[MaskHashes]:
        """Get the drafts that earlier rounds wrote for a video.

        Args:
            video_name: The video's name.

        Returns:
            The hashes of each round's drafts.
        """
        return [record.videos[video_name].drafts for record in self._rounds.values() if video_name in record.videos]

    def read_prompts(self, video_name: str, video: Video) -> Prompts:
        """Read a video's prompts from all rounds, including the drafts that have been edited in place.

        Args:
            video_name: The video's name.
            video: The video.

        Returns:
            The latest prompt for each frame and object.
        """
        prompts: Prompts = {}
        for directory in self._rounds:
            stored = read_mask_prompts(directory / PROMPT_DIRECTORY / video_name, video)
            drafts = read_mask_prompts(directory / DRAFT_DIRECTORY / video_name / MASK_DIRECTORY, video)
            prompts = override_prompts(prompts, stored, _remove_known_masks(drafts, self.get_drafts(video_name)))
        return prompts

    def select_new_prompts(self, video_name: str, prompts: Prompts, earlier_prompts: Prompts) -> Prompts:
        """Remove repeated prompts, and unedited drafts, which are predictions and must not become ground truth.

        Args:
            video_name: The video's name.
            prompts: The prompts that were passed for this round.
            earlier_prompts: The result of `read_prompts`.

        Returns:
            The remaining `prompts`.
        """
        earlier_hashes = {
            number: {name: hash_mask(prompt) for name, prompt in objects.items()}
            for number, objects in earlier_prompts.items()
        }
        return _remove_known_masks(prompts, [*self.get_drafts(video_name), earlier_hashes])

    def check_object_names(self, names: Collection[str]) -> None:
        """Check that masks with these names can be written to this directory's file system and read back.

        Args:
            names: The object names.

        Raises:
            ValueError: If a name is not a valid directory name there, or is equivalent to another name.
        """
        parent = next(filter(Path.exists, (self.path, *self.path.absolute().parents)))
        with TemporaryDirectory(prefix=".", dir=parent) as probe:
            for name in names:
                with suppress(OSError, TypeError, ValueError):  # The name is then missing from the result.
                    write_masks(Path(probe), 1, {name: np.ones((1, 1), bool)})
            stored_names = get_object_names(read_mask_prompts(Path(probe)))
        if invalid_names := [name for name in names if name not in stored_names]:
            raise ValueError(
                f"The object name {invalid_names[0]!r} cannot be stored as a directory in {parent}; "
                "use a non-empty string of at most 255 bytes that differs from the other names in more than case."
            )

    @contextmanager
    def add_round(self, record: RoundRecord) -> Iterator[Path]:
        """Write the next round atomically, and copy its model to the top of the directory.

        Args:
            record: Saved after the block, which may complete it.

        Yields:
            The staging directory to fill.

        Raises:
            FileExistsError: If another run has written the same round.
        """
        with DeferredSignals(), lock_path(self.path / "round"):
            if self.next_round.exists():
                raise FileExistsError(f"Another run has just written {self.next_round}; run this one again.")
            with write_atomically(self.next_round) as staging:
                staging.mkdir()
                yield staging
                (staging / RECORD_FILE).write_text(record.model_dump_json(indent=2), encoding="utf-8")
            with write_atomically(self.path / CARD_FILE) as card, write_atomically(self.path / WEIGHTS_FILE) as weights:
                shutil.copyfile(self.next_round / CARD_FILE, card)
                shutil.copyfile(self.next_round / WEIGHTS_FILE, weights)


def override_prompts(*sources: Prompts) -> Prompts:
    """Combine the prompts of one video.

    Args:
        *sources: The prompts, from earlier to later.

    Returns:
        The last prompt for each frame and object, in frame order.
    """
    return {
        number: {name: prompt for prompts in sources for name, prompt in prompts.get(number, {}).items()}
        for number in sorted(set(chain(*sources)))
    }


def hash_mask(prompt: Prompt) -> str | None:
    """Hash a prompt's pixels, independently of how they are stored.

    Args:
        prompt: The prompt.

    Returns:
        The hash, or `None` unless the prompt is a single mask.
    """
    part, *other_parts = get_prompt_parts(prompt)
    if other_parts or isinstance(part, Box | Point):
        return None
    return hashlib.sha256(np.packbits(load_mask(part)).tobytes()).hexdigest()[:16]


def _remove_known_masks(prompts: Prompts, known_hashes: Sequence[Mapping[int, Mapping[str, str | None]]]) -> Prompts:
    remaining: dict[int, dict[str, Prompt]] = {}
    for number, objects in prompts.items():
        for name, prompt in objects.items():
            candidates = {hashes.get(number, {}).get(name) for hashes in known_hashes} - {None}
            if not candidates or hash_mask(prompt) not in candidates:
                remaining.setdefault(number, {})[name] = prompt
    return remaining


def _is_model_name(model: str | Path) -> bool:
    return isinstance(model, str) and (model in list_pretrained() or model.startswith(HUB_PREFIX))


def _find_unused_name(video_path: Path, used_names: Collection[str]) -> str:
    stem = escape_class_name(video_path.name if video_path.is_dir() else video_path.stem)
    candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(name for name in candidates if name.casefold() not in map(str.casefold, used_names))
