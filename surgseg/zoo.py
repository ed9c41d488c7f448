"""Model cards, and the resolution and verification of trained models by name. Imports no torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml

from surgseg import ZOO
from surgseg.utils.files import compute_checksum

FORMAT_VERSION = 1
CARD_FILE = "card.yaml"
WEIGHTS_FILE = "weights.safetensors"
CONTEXT_FILE = "model.npz"
RECIPE_FILE = "recipe.yaml"
HUB_PREFIX = "hf-hub:"
SCORE_TOLERANCE = 0.002
"""The largest difference between a score on a card and its reproduction."""

_HEADLINE_SCORES = ("test/iou", "held_out/paper", "held_out/macro")
_DESCRIPTIVE_FIELDS = ("description", "intended_use", "data", "training", "scores", "terms")


@dataclass(kw_only=True)
class HubWeights:
    """A safetensors file on the Hugging Face Hub that holds a model's frozen, third-party tensors.

    Args:
        repository: The Hub repository, as `owner/name`.
        revision: The commit hash.
        file: The file's path in the repository.
        sha256: The file's checksum.
        prefix: The prefix of the file's tensor names in the model's state dict.
    """

    repository: str
    revision: str
    file: str
    sha256: str
    prefix: str

    def fetch(self) -> Path:
        """Download the file unless it is cached, and verify its checksum.

        Returns:
            The path in the Hub cache.
        """
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, self.repository, self.file, revision=self.revision)
        return _verify_checksum(_download_or_use_cache(download, f"The encoder {self.repository}"), self.sha256)


@dataclass(kw_only=True)
class Card:
    """The `card.yaml` beside a model's weights. The descriptive fields are optional outside the zoo.

    Args:
        format_version: The version of the stored format.
        architecture: The name under which the model's class is registered.
        config: The model's constructor arguments, including its classes and preprocessing.
        sha256: The checksum of the weights file.
        hub_weights: Tensors that are downloaded instead of stored.
        description: One line on what the model segments.
        intended_use: Where the model applies.
        data: The training data and their authors.
        training: The training procedure and its cost.
        scores: What `surgseg test` prints for the recipe.
        terms: The terms of use.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    format_version: int = FORMAT_VERSION
    architecture: str
    config: dict[str, Any]
    sha256: str
    hub_weights: HubWeights | None = None
    description: str = ""
    intended_use: str = ""
    data: str = ""
    training: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    terms: str = ""

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read and validate a card.

        Args:
            directory: The model directory.

        Returns:
            The card.

        Raises:
            ValueError: If a field is missing, unknown or of the wrong type.
        """
        from pydantic import TypeAdapter, ValidationError  # slow to import, and context models do not need it

        try:
            return TypeAdapter(cls).validate_python(_read_card_fields(directory))
        except ValidationError as error:
            raise ValueError(_describe_invalid_card(directory, error)) from error

    def to_yaml(self) -> str:
        """Return the non-empty fields as YAML."""
        fields = {name: value for name, value in asdict(self).items() if value or name == "config"}
        return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=116)

    def write(self, directory: Path) -> None:
        """Write the card.

        Args:
            directory: The model directory, which must exist.
        """
        (directory / CARD_FILE).write_text(self.to_yaml(), encoding="utf-8")

    def verify_weights(self, directory: Path) -> Path:
        """Check the weights file against the card's checksum.

        Args:
            directory: The model directory.

        Returns:
            The path of the weights file.
        """
        filename = CONTEXT_FILE if self.architecture == "context" else WEIGHTS_FILE
        return _verify_checksum(directory / filename, self.sha256)


def verify_context_model(directory: Path) -> Path:
    """Check a context model against its card's checksum, without the start-up cost of validating the card.

    Args:
        directory: The model directory.

    Returns:
        The path of the model file.
    """
    return _verify_checksum(directory / CONTEXT_FILE, _read_card_fields(directory).get("sha256", ""))


def check_format_version(version: object, path: Path) -> None:
    """Check that this release reads a stored model's format.

    Args:
        version: The stored format version.
        path: The file that it was read from, for the error message.

    Raises:
        ValueError: If `version` is not `FORMAT_VERSION`.
    """
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade surgseg."
        )


def list_pretrained(pattern: str = "*") -> list[str]:
    """List the zoo's segmentation models.

    Args:
        pattern: A wildcard that the names must match.

    Returns:
        Sorted `architecture.tag` names.
    """
    return sorted(card.parent.name for card in ZOO.glob(f"*/{CARD_FILE}") if fnmatch(card.parent.name, pattern))


def locate_model(name: str | Path) -> Path:
    """Resolve a trained model's name, downloading the model if it is on the Hub.

    Args:
        name: A zoo name, a path, or `hf-hub:owner/repository[@revision]`.

    Returns:
        The model directory or the checkpoint file.

    Raises:
        FileNotFoundError: If `name` is none of these.
    """
    if isinstance(name, str) and name in list_pretrained():
        return ZOO / name
    if isinstance(name, str) and name.startswith(HUB_PREFIX):
        from huggingface_hub import snapshot_download

        repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        filenames = [CARD_FILE, WEIGHTS_FILE]
        download = partial(snapshot_download, repository, revision=revision or None, allow_patterns=filenames)
        return _download_or_use_cache(download, f"The model {name}")
    if not Path(name).exists():
        raise FileNotFoundError(
            f"'{name}' has no trained weights: it is no file, no directory, and none of {', '.join(list_pretrained())}."
        )
    return Path(name)


def read_cards(pattern: str = "*") -> dict[str, Card]:
    """Read the cards of the zoo's segmentation and context models.

    Args:
        pattern: A wildcard that the names must match.

    Returns:
        The cards by name, sorted.

    Raises:
        ValueError: If no name matches `pattern`.
    """
    names = sorted(path.parent.relative_to(ZOO).as_posix() for path in ZOO.rglob(CARD_FILE))
    cards = {name: Card.read(ZOO / name) for name in names if fnmatch(name, pattern)}
    if not cards:
        raise ValueError(f"The zoo has no entry {pattern!r}; choose from {', '.join(names)}.")
    return cards


def format_table() -> str:
    """Return the zoo's entries as a Markdown table."""
    rows = ["| Name | Description | MB | Scores |", "|---|---|---|---|"]
    for name, card in read_cards().items():
        megabytes = card.verify_weights(ZOO / name).stat().st_size / 1e6
        scores = ", ".join(f"{key} {score:.3f}" for key, score in card.scores.items() if key in _HEADLINE_SCORES)
        rows.append(f"| `{name}` | {card.description} | {megabytes:.1f} | {scores} |")
    return "\n".join(rows)


def verify_entries(
    pattern: str = "*", measure_scores: Callable[[str, Card], Mapping[str, float]] | None = None
) -> Iterator[str]:
    """Check the zoo's checksums and cards and, optionally, reproduce the cards' scores.

    Args:
        pattern: A wildcard that the names must match.
        measure_scores: Evaluates an entry, given its name and card.

    Yields:
        One line of text for each verified entry.

    Raises:
        ValueError: If a card lacks a descriptive field, or a score differs by more than `SCORE_TOLERANCE`.
    """
    for name, card in read_cards(pattern).items():
        card.verify_weights(ZOO / name)
        if missing := [field for field in _DESCRIPTIVE_FIELDS if not getattr(card, field)]:
            raise ValueError(f"The card of {name} has no {missing[0]}; fill it in.")
        if measure_scores is None:
            yield f"{name}: hash and card are in order"
            continue
        measured = measure_scores(name, card)
        expected = {key: score for key, score in card.scores.items() if key in measured}
        if not expected:
            raise ValueError(f"None of the scores on the card of {name} can be measured on the given data.")
        for key, score in expected.items():
            if abs(measured[key] - score) > SCORE_TOLERANCE:
                raise ValueError(f"{name} scores {measured[key]:.3f} in {key}, but its card says {score:.3f}.")
        yield f"{name}: hash, card and {len(expected)} scores are in order"


def _download_or_use_cache(download: Callable[..., Any], subject: str) -> Path:
    # The Hub client falls back to its cache when it is offline, but not when a proxy refuses the connection.
    from httpx2 import HTTPError

    try:
        return Path(download())
    except (OSError, HTTPError) as error:
        try:
            return Path(download(local_files_only=True))
        except OSError:
            raise ConnectionError(
                f"{subject} is not cached, and could not be downloaded from the Hugging Face Hub; go online once, "
                f"or choose a model that needs no download. {type(error).__name__}: {error}"
            ) from error


def _read_card_fields(directory: Path) -> dict[str, Any]:
    path = directory / CARD_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{directory} has no {CARD_FILE}; give a directory that save_pretrained wrote.")
    try:
        fields = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(_describe_invalid_card(directory, error)) from error
    if not isinstance(fields, dict):
        raise ValueError(_describe_invalid_card(directory, "It has no fields."))
    check_format_version(fields.get("format_version", FORMAT_VERSION), path)
    return fields


def _describe_invalid_card(directory: Path, cause: Exception | str) -> str:
    return f"{directory / CARD_FILE} is not a valid model card; restore it. {cause}"


def _verify_checksum(path: Path, sha256: str) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; copy the whole model directory again.")
    if compute_checksum(path) != sha256:
        raise ValueError(f"{path} does not match the SHA-256 on its card; it is damaged, so fetch it again.")
    return path
