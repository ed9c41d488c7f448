"""The statistics that a model measures on its training frames, and the samples from which it measures them.

They are the input ranges for int8 quantization (`calibration.*` in the state dict), the feature bank for
out-of-distribution detection (`scenes.*`) and a memory network's references (`references.*`). All three are valid only
for the weights that they were measured with, so a state dict also holds a checksum of those weights.
"""

import math
import random
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgseg.models.batch import ClipBatch
from surgseg.models.introspection import remove_compile_prefix
from surgseg.models.masks import resize_masks
from surgseg.ood import FEATURE_KEY_PREFIX, THUMBNAIL_SIZE, FeatureBank, FloatArray
from surgseg.ood.fit import OODSample, fit_feature_bank
from surgseg.utils.lightning import pl

StateDict = dict[str, Tensor]

RANGES_KEY = "calibration._extra_state"
CHECKSUM_KEY = "calibration.checksum"
REFERENCES_CHECKSUM_KEY = "references.checksum"
CHECKSUM_KEYS = (CHECKSUM_KEY, REFERENCES_CHECKSUM_KEY)
MAX_FRAME_COUNT = 16
MAX_THUMBNAIL_COUNT = 128
"""Thumbnails are divided among the sequences, each of which keeps at least one, up to `MAX_SEQUENCE_COUNT`."""
MAX_SEQUENCE_COUNT = 256

_STATISTICS_PREFIXES = ("calibration.", "references.", "scenes.")
_FEATURE_BANK_PREFIX = f"scenes.{FEATURE_KEY_PREFIX}"
UNCALIBRATED = -1
_MIN_QUANTIZED_WEIGHTS = 800


def get_quantizable_convolutions(net: nn.Module) -> list[nn.Conv2d]:
    """List the convolutions that gain from int8. Depthwise and very narrow ones lose accuracy for little speed.

    Args:
        net: The network.

    Returns:
        The convolutions, in the order of the rows of `Calibration.ranges`.
    """
    convolutions = (module for module in net.modules() if isinstance(module, nn.Conv2d))
    return [conv for conv in convolutions if conv.groups == 1 and conv.weight.numel() >= _MIN_QUANTIZED_WEIGHTS]


class Calibration(nn.Module):
    """The input ranges for int8 quantization.

    Attributes:
        ranges: The minimum and maximum input (N, 2) of each quantizable convolution, or no rows if unmeasured.
        checksum: `compute_checksum` of the weights that the ranges and the feature bank were measured with.
    """

    checksum: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.ranges = torch.zeros(0, 2)
        self.register_buffer("checksum", torch.tensor(UNCALIBRATED))

    @property
    def is_measured(self) -> bool:
        """Whether there are ranges."""
        return len(self.ranges) > 0

    @contextmanager
    def measure_ranges(self, net: nn.Module) -> Iterator[None]:
        """Replace the ranges by those of the forward passes within the context.

        Args:
            net: The network to observe.
        """
        convolutions = get_quantizable_convolutions(net)
        ranges = [[0.0, 0.0] for _ in convolutions]

        def widen_range(bounds: list[float], _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            bounds[:] = min(bounds[0], inputs[0].amin().item()), max(bounds[1], inputs[0].amax().item())

        with ExitStack() as hooks:
            for conv, bounds in zip(convolutions, ranges, strict=True):
                hooks.enter_context(conv.register_forward_pre_hook(partial(widen_range, bounds)))
            yield
        self.ranges = torch.tensor(ranges, dtype=torch.float32).reshape(-1, 2)
        self.checksum.fill_(compute_checksum(net.state_dict(prefix="net.")))

    @override
    def get_extra_state(self) -> Tensor:
        return self.ranges.flatten()

    @override
    def set_extra_state(self, state: Tensor) -> None:
        self.ranges = state.reshape(-1, 2).to("cpu", copy=True)  # A view would keep the weights file mapped.


class OODStatistics(nn.Module):
    """The arrays of a `FeatureBank` or, in a model of 0.1.0 or 0.2.0, each task's color histograms.

    They are in the state dict but are no buffers, as DDP and weight averaging need buffers to keep their shapes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors: StateDict = {}
        self.register_state_dict_post_hook(_save_ood_statistics)
        self.register_load_state_dict_pre_hook(_load_ood_statistics)

    def set_feature_bank(self, feature_bank: FeatureBank | None) -> None:
        """Replace the arrays.

        Args:
            feature_bank: The new bank, or `None` to disable out-of-distribution detection.
        """
        arrays = feature_bank.to_arrays() if feature_bank else {}
        self.tensors = {name: torch.from_numpy(array) for name, array in sorted(arrays.items())}

    def get_arrays(self) -> dict[str, FloatArray]:
        """Return the arrays by name, in float32."""
        return {name: tensor.float().cpu().numpy() for name, tensor in self.tensors.items()}


def _save_ood_statistics(module: OODStatistics, state: StateDict, prefix: str, _: object) -> None:
    state.update({prefix + name: tensor for name, tensor in module.tensors.items()})


def _load_ood_statistics(module: OODStatistics, state: StateDict, prefix: str, *_: Any) -> None:
    keys = sorted(key for key in state if key.startswith(prefix))  # A model's fingerprint depends on the order.
    module.tensors = {key.removeprefix(prefix): state.pop(key).clone() for key in keys}


def compute_checksum(state: Mapping[str, Tensor]) -> int:
    """Hash a network's weights, independently of their device and memory format and of rounding to float16.

    Args:
        state: A model's state dict. Only the entries of `net` count.

    Returns:
        A CRC-32.
    """
    checksum, state = 0, remove_compile_prefix(state)
    for key in sorted(key for key in state if key.startswith("net.")):
        checksum = zlib.crc32(state[key].detach().half().cpu().contiguous().numpy().data, checksum)
    return checksum


def is_calibrated(state: Mapping[str, Tensor]) -> bool:
    """Tell whether a state dict has statistics that were measured with its own weights.

    Args:
        state: A model's state dict. Stored ones have no checksum, as their statistics are never stale.

    Returns:
        False if the statistics are stale or absent.
    """
    if CHECKSUM_KEY in state:
        return int(state[CHECKSUM_KEY]) == compute_checksum(state)
    return len(state[RANGES_KEY]) > 0 or any(key.startswith(_FEATURE_BANK_PREFIX) for key in state)


def add_checksums(state: StateDict, prefix: str, has_references_checksum: bool) -> None:
    """Give a stored state dict the checksums that it lacks, in place.

    Args:
        state: The state dict that is being loaded.
        prefix: The prefix of the model's keys.
        has_references_checksum: Whether the model has `REFERENCES_CHECKSUM_KEY`.
    """
    if has_references_checksum and prefix + REFERENCES_CHECKSUM_KEY not in state:
        state[prefix + REFERENCES_CHECKSUM_KEY] = torch.tensor(compute_checksum(select_entries(state, prefix)))
    if prefix + CHECKSUM_KEY not in state:
        own_state = select_entries(state, prefix)
        checksum = compute_checksum(own_state) if is_calibrated(own_state) else UNCALIBRATED
        state[prefix + CHECKSUM_KEY] = torch.tensor(checksum)


def select_entries(state: Mapping[str, Tensor], prefix: str) -> StateDict:
    """Extract a submodule's state dict.

    Args:
        state: The parent's state dict.
        prefix: The submodule's name and a dot, or an empty string for the parent itself.

    Returns:
        The entries that have the prefix, without it.
    """
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def drop_stale_statistics(state: Mapping[str, Tensor]) -> StateDict:
    """Convert a state dict to the stored form, which has no stale statistics, and so no checksums.

    Color histograms stay, as they do not depend on the weights. So do references that have no checksum.

    Args:
        state: A model's state dict.

    Returns:
        A shallow copy.
    """
    stored = {key: tensor for key, tensor in state.items() if key not in CHECKSUM_KEYS}
    if _has_stale_references(state):
        stored |= {key: torch.zeros_like(tensor) for key, tensor in stored.items() if key.startswith("references.")}
    if is_calibrated(state):
        return stored
    stored[RANGES_KEY] = torch.zeros(0)
    return {key: tensor for key, tensor in stored.items() if not key.startswith(_FEATURE_BANK_PREFIX)}


def _has_stale_references(state: Mapping[str, Tensor]) -> bool:
    if REFERENCES_CHECKSUM_KEY not in state or not state["references.filled"]:
        return False
    return int(state[REFERENCES_CHECKSUM_KEY]) not in (UNCALIBRATED, compute_checksum(state))


def replace_statistics(state: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> StateDict:
    """Combine the weights of one state dict with the statistics of another.

    Args:
        state: The state dict with the weights.
        source: The state dict with the statistics.

    Returns:
        A new state dict.
    """
    statistics = {key: tensor.clone() for key, tensor in source.items() if key.startswith(_STATISTICS_PREFIXES)}
    return {key: tensor for key, tensor in state.items() if not key.startswith(_STATISTICS_PREFIXES)} | statistics


def measure_statistics(model: Any, frames: Sequence[ClipBatch], ood_samples: list[OODSample]) -> None:
    """Measure a model's references, feature bank and ranges, in place.

    Args:
        model: The model.
        frames: Batches of one clip of one frame. Without any, stale statistics are cleared.
        ood_samples: The thumbnails for the feature bank.
    """
    if not frames:
        clear_stale_statistics(model)
        return
    model.update_references(frames)
    with model.eval_mode():
        feature_bank = fit_feature_bank(
            ood_samples,
            [frame.pixels[:, 0] for frame in frames],
            lambda pixels: model.extract_features(model.normalize(pixels)),
            lambda pixels: model.compute_scores(model.logits(pixels)),
            model.device,
        )
    model.scenes.set_feature_bank(feature_bank)
    measure_ranges(model, frames)


def measure_ranges(model: Any, frames: Iterable[ClipBatch]) -> None:
    """Measure a model's int8 ranges, in place.

    Args:
        model: The model.
        frames: Batches of one clip of one frame.
    """
    with model.eval_mode(), model.calibration.measure_ranges(model.net):
        for frame in frames:
            model.run_all_layers(frame)


def clear_stale_statistics(model: Any) -> None:
    """Apply `drop_stale_statistics` to a model, in place.

    Args:
        model: The model.
    """
    state = model.state_dict()
    stored = drop_stale_statistics(state)
    model.calibration.set_extra_state(stored[RANGES_KEY])
    model.scenes.load_state_dict(select_entries(stored, "scenes."))
    if _has_stale_references(state):
        model.references.load_state_dict(select_entries(stored, "references."), strict=False)
        warnings.warn(
            "The weights changed after the references were encoded, so the references are dropped and the model "
            "needs prompts. Call surgseg.training.derive(model, data) after training.",
            stacklevel=2,
        )


class _Reservoir[Item]:
    """Reservoir sampling: keeps at most `capacity` of the offered items, each with the same probability."""

    def __init__(self, capacity: int) -> None:
        self.items: list[Item] = []
        self._capacity, self._offer_count, self._random = capacity, 0, random.Random(0)

    def offer(self, create_item: Callable[[], Item]) -> None:
        self._offer_count += 1
        if len(self.items) < self._capacity:
            self.items.append(create_item())
        elif (index := self._random.randrange(self._offer_count)) < self._capacity:
            self.items[index] = create_item()

    def shrink(self, capacity: int) -> None:
        self._capacity = capacity
        if len(self.items) > capacity:
            self.items = self._random.sample(self.items, capacity)


class CalibrationSampleBuffer:
    """A bounded, uniform sample of training frames: a few at the input size, and more as thumbnails.

    Samples stay on the device of their batches, so that adding them never waits for a GPU.

    Attributes:
        sample_count: The number of samples that were offered.
    """

    def __init__(self) -> None:
        self.sample_count = 0
        self._frames: _Reservoir[ClipBatch] = _Reservoir(MAX_FRAME_COUNT)
        self._thumbnails: dict[tuple[str, str], _Reservoir[OODSample]] = {}

    def add(self, clips: ClipBatch) -> None:
        """Offer the last frame of each clip.

        Args:
            clips: A training batch.
        """
        self.sample_count += len(clips.pixels)
        for index in range(len(clips.pixels)):
            self._frames.offer(partial(_copy_last_frame, clips, index))
            self._offer_thumbnail(clips, index)

    def get_frames(self, device: torch.device) -> list[ClipBatch]:
        """Get the frames at the input size.

        Args:
            device: The device to move them to.

        Returns:
            Batches of one clip of one frame.
        """
        return pl.utilities.move_data_to_device(self._frames.items, device)

    def get_ood_samples(self) -> list[OODSample]:
        """Return the thumbnails, with their tasks and sequences."""
        return [sample for reservoir in self._thumbnails.values() for sample in reservoir.items]

    def _offer_thumbnail(self, clips: ClipBatch, index: int) -> None:
        task = clips.tasks[index] if clips.tasks else ""
        sequence = clips.sequences[index] if clips.sequences else ""
        if (task, sequence) not in self._thumbnails:
            if len(self._thumbnails) >= MAX_SEQUENCE_COUNT:
                return
            self._thumbnails[task, sequence] = _Reservoir(MAX_THUMBNAIL_COUNT)
            for reservoir in self._thumbnails.values():
                reservoir.shrink(math.ceil(MAX_THUMBNAIL_COUNT / len(self._thumbnails)))
        is_full_frame = clips.thumbnails is not None
        reservoir = self._thumbnails[task, sequence]
        reservoir.offer(lambda: OODSample(task, sequence, _create_thumbnail(clips, index), is_full_frame))


def _copy_last_frame(clips: ClipBatch, index: int) -> ClipBatch:
    last_frame = (slice(index, index + 1), slice(-1, None))
    pixels = clips.pixels[last_frame].detach().clamp(0, 255).to(torch.uint8, copy=True)
    masks = resize_masks(clips.masks[last_frame], pixels.shape[-2:]).clone()
    return ClipBatch(pixels, masks, clips.window[last_frame].clone())


def _create_thumbnail(clips: ClipBatch, index: int) -> Tensor:
    if clips.thumbnails is not None:
        return clips.thumbnails[index].clone()
    frame = clips.pixels[index, -1:].detach().float()
    thumbnail = F.interpolate(frame, THUMBNAIL_SIZE, mode="bilinear", antialias=True)[0]
    return thumbnail.clamp(0, 255).byte().permute(1, 2, 0)
