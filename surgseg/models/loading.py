"""Rebuilds a model from its saved parts, and determines whether a subclass can be loaded as its base class.

The base model imports this module, so models are typed as `Any` here.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from surgseg.models import calibration, introspection, serialization
from surgseg.models.batch import ClipBatch
from surgseg.models.calibration import StateDict
from surgseg.models.preprocessing import IMAGENET_MEAN_STD, to_input_batch
from surgseg.models.serialization import SavedModel

_PROBE_SHAPE = (64, 96, 3)
_INHERITED_PREFIXES = ("net.", "calibration.", "normalization.", calibration.REFERENCES_CHECKSUM_KEY)


def build_from_saved(model_class: Any, saved: SavedModel, options: Mapping[str, Any]) -> Any:
    """Construct a model and load its saved weights.

    Args:
        model_class: The saved model's class, or a subclass or base class of it.
        saved: The model's parts.
        options: Constructor arguments, which replace the saved ones.

    Returns:
        The model, in eval mode.

    Raises:
        ValueError: If the saved settings or weights do not fit `model_class` with `options`.
    """
    class_name = model_class.__name__
    if unknown := saved.config.keys() - introspection.get_argument_names(model_class):
        raise ValueError(f"The saved model has settings that {class_name} lacks: {', '.join(unknown)}.")
    settings, classes = serialization.remove_encoder_tags(saved.config), options.get("classes")
    if isinstance(classes, Iterable) and serialization.has_new_classes(classes, settings.get("classes", ())):
        settings |= model_class.get_new_class_settings({**settings, **options})
    accepted = introspection.get_argument_names(model_class, accepted_only=True)
    model = model_class(**({name: value for name, value in settings.items() if name in accepted} | dict(options)))
    if saved.architecture.rpartition("/")[2] == introspection.get_architecture_name(model_class):
        model.configure_model()
        state = saved.state
    else:  # A subclass starts from its base's weights.
        state = {k: v for k, v in model.state_dict().items() if not k.startswith(_INHERITED_PREFIXES)} | saved.state
    try:
        model.load_state_dict(adapt_state(model, state, saved.config.get("classes", model.classes)))
    except RuntimeError as error:
        raise ValueError(f"The saved weights don't fit {class_name} with {options}: {error}"[:400]) from error
    model.inherit_terms(saved.terms)
    model.apply_freezing()
    return model.eval()


def adapt_state(model: Any, state: StateDict, saved_classes: list[str]) -> StateDict:
    """Fit a saved state dict to a new model, which keeps its own loss and may have other classes.

    Args:
        model: The new model. Its `has_trained_head` is set.
        state: The saved state dict.
        saved_classes: The classes of the saved model.

    Returns:
        A new state dict.
    """
    state = introspection.remove_compile_prefix(state)
    if calibration.CHECKSUM_KEY in state:
        state = calibration.drop_stale_statistics(state)
    state = {key: tensor for key, tensor in state.items() if not key.startswith("loss.")}
    for key in state.keys() & model.get_class_tensor_keys():
        rows = model.init_class_tensor(key)
        state[key] = serialization.transfer_class_rows(state[key], saved_classes, rows, model.classes)
    model.has_trained_head = not serialization.has_new_classes(model.classes, saved_classes)
    if not model.has_trained_head:
        state[calibration.RANGES_KEY] = torch.zeros(0)
    return state


def complete_loaded_state(model: Any, state: StateDict, prefix: str, *_: Any) -> None:
    """Add the entries that stored state dicts omit, as a pre-hook of `load_state_dict`.

    Args:
        model: The model that is being loaded.
        state: The state dict, which is changed in place.
        prefix: The prefix of the model's keys.
    """
    # Weights load whichever loss they were trained with, though a loss may have tensors such as class weights.
    loss_state = model.loss.state_dict(prefix=f"{prefix}loss.") if isinstance(model.loss, nn.Module) else {}
    for key in [key for key in state if key.startswith(f"{prefix}loss.") and key not in loss_state]:
        del state[key]
    state.update(loss_state | state)
    if prefix + calibration.RANGES_KEY in state:  # It is a whole model's state dict.
        calibration.add_checksums(state, prefix, model.has_references and model.references.checksum is not None)
        state.setdefault(f"{prefix}normalization.mean_std", IMAGENET_MEAN_STD)


def get_saved_architecture(model: Any) -> str:
    """Name a model's class for its card or checkpoint.

    Args:
        model: The model.

    Returns:
        `base/Name` for a subclass whose base, with the same weights, is observed to compute the same, so that a
        process which has not imported the subclass can load the base instead. Otherwise the class's own name.
    """
    name, base = introspection.get_architecture_name(type(model)), introspection.get_base_architecture(type(model))
    if base is type(model) or type(model).__init__ is not base.__init__:
        return name
    clone = introspection.clone_model(model).cpu().float()
    try:
        with torch.random.fork_rng(devices=[]):
            candidate = base.from_saved(SavedModel(base.architecture, model.config, clone.state_dict()))
            is_equivalent = _record_inference(candidate) == _record_inference(clone)
    except Exception:  # The base cannot take the weights, or the user's code cannot take the probe.
        return name
    return f"{base.architecture}/{name}" if is_equivalent else name


def _record_inference(model: Any) -> tuple[object, ...]:
    # Changes the model, so it is for copies only.
    settings, model.short_side = model.get_inference_settings(), None
    model.to(memory_format=torch.channels_last).apply_freezing()
    image = np.random.default_rng(0).integers(256, size=_PROBE_SHAPE, dtype=np.uint8)
    pixels = to_input_batch(image, model.frame_scale, model.device)

    def run_inference() -> list[bytes]:
        frame = ClipBatch.from_unlabelled(pixels, len(model.classes))
        outputs = [model.probabilities(pixels), *model.features(pixels), model.run_all_layers(frame), model(pixels)]
        return [np.asarray(output).tobytes() for output in (*outputs, *model.segment(image).values())]

    with model.eval_mode():
        return settings, introspection.record_operators(run_inference)
