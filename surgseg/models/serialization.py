"""Reads and writes model directories and checkpoints, and transfers a saved head to other classes."""

import re
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from surgseg.nets.stcn_lite import INITIAL_LOGIT
from surgseg.utils.files import compute_checksum, write_atomically
from surgseg.zoo import CARD_FILE, WEIGHTS_FILE, Card, check_format_version

CHECKPOINT_KEY = "surgseg"
_RANK_ZERO_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.2


class SavedModel(NamedTuple):
    """All that rebuilds a model.

    Attributes:
        architecture: The class's name. `base/Name` is a subclass that was found to compute what `base` computes.
        config: The constructor arguments.
        state: The state dict.
        terms: The terms of use.
    """

    architecture: str
    config: dict[str, Any]
    state: dict[str, Tensor]
    terms: str = ""


def check_model_directory(directory: Path, overwrite: bool) -> None:
    """Check that a model may be saved in a directory.

    Args:
        directory: The destination, which need not exist.
        overwrite: Whether an existing model may be replaced.

    Raises:
        FileExistsError: If `directory` is a file, or holds a model and `overwrite` is false.
    """
    if directory.is_file():
        raise FileExistsError(f"{directory} is a file; a model is saved as a directory.")
    if not overwrite and any((directory / name).exists() for name in (CARD_FILE, WEIGHTS_FILE)):
        raise FileExistsError(f"{directory} already holds a model; choose another directory, or overwrite it.")


def write_model_directory(directory: Path, saved: SavedModel, half: bool, overwrite: bool) -> None:
    """Write a model's card and weights, each atomically.

    Args:
        directory: The destination.
        saved: The model.
        half: Whether to store matrices and kernels in float16. Vectors are small and may overflow, so they stay.
        overwrite: Whether an existing model may be replaced.
    """
    check_model_directory(directory, overwrite)
    state = {
        name: (tensor.half() if half and tensor.ndim > 1 else tensor).cpu().contiguous()
        for name, tensor in saved.state.items()
    }
    with write_atomically(directory / CARD_FILE) as card_path, write_atomically(directory / WEIGHTS_FILE) as weights:
        weights.write_bytes(save(state))
        sha256 = compute_checksum(weights)
        card = Card(architecture=saved.architecture, config=saved.config, sha256=sha256, terms=saved.terms)
        card.write(card_path.parent)


def wait_for_model_directory(directory: Path, parameters: Mapping[str, Tensor]) -> None:
    """Wait until rank 0 has saved a model, or warn after a timeout.

    It polls, because a barrier would deadlock a script that calls `save_pretrained` on rank 0 alone.

    Args:
        directory: The model directory.
        parameters: The model's parameters, which are equal on all ranks and tell it from one that is being replaced.
    """
    deadline, rejected_sha256 = time.monotonic() + _RANK_ZERO_TIMEOUT_SECONDS, ""
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):  # The directory is absent or incomplete.
            if (sha256 := Card.read(directory).sha256) != rejected_sha256:
                state = read_saved_model(directory).state
                names = parameters.keys() & state.keys()
                if names and all(torch.equal(state[name].half(), parameters[name].half().cpu()) for name in names):
                    return
                rejected_sha256 = sha256
        time.sleep(_POLL_INTERVAL_SECONDS)
    warnings.warn(
        f"Only rank 0 saves a model, and {directory} does not hold it after {_RANK_ZERO_TIMEOUT_SECONDS} s. "
        "Without a shared file system, call save_pretrained on rank 0 alone.",
        stacklevel=3,
    )


def read_saved_model(path: Path) -> SavedModel:
    """Read a model without running any code from it.

    Args:
        path: A model directory or a Lightning checkpoint.

    Returns:
        The model's parts.

    Raises:
        ValueError: If the weights are damaged.
    """
    if not path.is_dir():
        return extract_saved_model(load_tensors(path), path)
    card = Card.read(path)
    try:
        state = load_file(card.verify_weights(path))
    except SafetensorError as error:
        raise ValueError(f"{path / WEIGHTS_FILE} is not a safetensors file; save the model again.") from error
    if hub := card.hub_weights:
        state = {hub.prefix + name: tensor for name, tensor in load_file(hub.fetch()).items()} | state
    return SavedModel(card.architecture, card.config, state, card.terms)


def extract_saved_model(checkpoint: Mapping[str, Any], path: Path) -> SavedModel:
    """Extract the model from a loaded checkpoint.

    Args:
        checkpoint: A Lightning checkpoint.
        path: Its path, for error messages.

    Returns:
        The model's parts.

    Raises:
        ValueError: If the checkpoint is not of one of our models.
    """
    if CHECKPOINT_KEY not in checkpoint:
        raise ValueError(f"{path} is not a surgseg checkpoint; for the original STCN's, use STCN.from_original.")
    metadata, config = checkpoint[CHECKPOINT_KEY], dict(checkpoint["hyper_parameters"])
    check_format_version(metadata["format_version"], path)
    return SavedModel(metadata["architecture"], config, checkpoint["state_dict"], metadata.get("terms", ""))


def load_tensors(path: Path) -> dict[str, Any]:
    """Load a file that `torch.save` wrote, without running code.

    Args:
        path: The file.

    Returns:
        Its dictionary, on the CPU.

    Raises:
        ValueError: If it is damaged, or holds more than tensors and built-in values.
    """
    with path.open("rb") as file:
        try:
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # Unpickling a damaged file can raise nearly anything.
            raise ValueError(
                f"{path} is damaged, is not a checkpoint, or would run code; pass an intact one or a model directory."
            ) from error


def get_encoder_arguments(config: Mapping[str, Any]) -> dict[str, str]:
    """Select the constructor arguments that name a timm encoder.

    Args:
        config: Constructor arguments.

    Returns:
        The string arguments whose names end in `encoder`.
    """
    return {name: value for name, value in config.items() if name.endswith("encoder") and isinstance(value, str)}


def remove_encoder_tags(config: Mapping[str, Any]) -> dict[str, Any]:
    """Make sure that a saved configuration cannot cause a download.

    Args:
        config: Constructor arguments from a file.

    Returns:
        The arguments, with `resnet18.a1_in1k` reduced to `resnet18` and no source such as `hf-hub:`.
    """
    return {**config, **{name: re.split(r"[.:]", value)[0] for name, value in get_encoder_arguments(config).items()}}


def has_new_classes(classes: Iterable[str], trained_classes: Iterable[str]) -> bool:
    """Tell whether a head needs rows that were never trained.

    Args:
        classes: The requested classes.
        trained_classes: The classes of the saved model.

    Returns:
        True if one of `classes` is not in `trained_classes`.
    """
    return not set(classes) <= set(trained_classes)


def init_rare_rows(like: Tensor, has_background: bool = False) -> Tensor:
    """Initialize a head so that every class has a low prior. From random rows, a small object may never be learned.

    Args:
        like: The head's weight or bias.
        has_background: Whether the first row is the background's.

    Returns:
        A new tensor of that shape.
    """
    rows = torch.zeros_like(like)
    if rows.ndim == 1:
        rows[int(has_background) :] = INITIAL_LOGIT
    return rows


def transfer_class_rows(source: Tensor, source_classes: list[str], target: Tensor, target_classes: list[str]) -> Tensor:
    """Copy the rows of the classes that two heads share, and the background's row if both have one.

    Args:
        source: The trained head's weight or bias. Each class has the same number of rows, after any for the background.
        source_classes: The trained head's classes.
        target: The new head's tensor, which is changed in place.
        target_classes: The new head's classes.

    Returns:
        `target`.
    """
    row_count = min(len(source) // len(source_classes), len(target) // len(target_classes))
    source_offset = len(source) - row_count * len(source_classes)
    target_offset = len(target) - row_count * len(target_classes)
    if source_offset == target_offset:
        target[:target_offset] = source[:source_offset]
    for index, name in enumerate(target_classes):
        if name in source_classes:
            source_start = source_offset + row_count * source_classes.index(name)
            target_start = target_offset + row_count * index
            target[target_start : target_start + row_count] = source[source_start : source_start + row_count]
    return target
