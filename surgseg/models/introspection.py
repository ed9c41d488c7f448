"""Inspects and copies models: their constructor arguments, their class's name, and the operators that they run."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgseg.utils.lightning import pl

_COMPILED_MODULE_ATTRIBUTE = "_orig_mod"
"""The name under which `torch.compile` holds the module that it wraps, and which it adds to state-dict keys."""


class _ClassOnlyMethod(classmethod):
    """A classmethod that cannot be called on an instance, where it would look as if it changed that instance."""

    @override
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        def reject(*_: Any, **__: Any) -> None:
            raise TypeError(f"{self.__name__} returns a new model; call it on the class, not on an instance.")

        return super().__get__(None, owner) if instance is None else reject


if TYPE_CHECKING:
    class_only_method = classmethod
else:
    class_only_method = _ClassOnlyMethod


def get_argument_names(model_class: type, accepted_only: bool = False) -> set[str]:
    """List the constructor arguments of a class and its bases.

    Args:
        model_class: The class.
        accepted_only: Stop at the first constructor that has no `**kwargs` to pass on.

    Returns:
        The names.
    """
    names: set[str] = set()
    for base in model_class.__mro__:
        if "__init__" in vars(base):
            spec = inspect.getfullargspec(vars(base)["__init__"])
            names |= {*spec.args, *spec.kwonlyargs}
            if accepted_only and spec.varkw is None:
                break
    return names


class ConfigNamesMixin:
    """Notes which constructor arguments rebuild a model. Only `__new__` sees what a subclass was called with.

    It is a mixin because LightningCLI would take the signature of a model's own `__new__` for the constructor's.

    Attributes:
        config_names: All arguments for our own constructors. A user's constructor may fix some of its base's, so for
            that only its own arguments and the keywords that it was called with.
    """

    config_names: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:  # noqa: D102
        names = get_argument_names(cls)
        if "num_classes" in kwargs.keys() - names:
            raise TypeError("There is no num_classes; name the classes instead, as in classes=['shaft', 'jaws'].")
        if not cls.__init__.__module__.startswith("surgseg."):
            spec = inspect.getfullargspec(cls.__init__)
            names = {*spec.args, *spec.kwonlyargs, *kwargs}
        model = super().__new__(cls)
        model.config_names = names - {"loss"}
        return model


def select_serializable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arguments to numbers, strings, lists and dictionaries.

    Args:
        arguments: Constructor arguments.

    Returns:
        Those that can be converted. Any other, such as a loss, is code and is omitted.
    """
    serializable = {}
    for name, value in arguments.items():
        with suppress(TypeError):
            serializable[name] = _to_builtin(value)
    return serializable


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    if isinstance(value, Mapping):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise TypeError(f"{value!r} is not serializable.")


def get_architecture_name(model_class: type) -> str:
    """Name a model's class as a saved model does.

    Args:
        model_class: The class.

    Returns:
        Its own `architecture` if it sets one, and otherwise its `__name__`.
    """
    return vars(model_class).get("architecture", model_class.__name__)


def get_base_architecture(model_class: type) -> Any:
    """Find the registered class that a model's class derives from.

    Args:
        model_class: The class.

    Returns:
        The first class in its MRO that sets `architecture`, or the class itself if none does.
    """
    return next((base for base in model_class.__mro__ if "architecture" in vars(base)), model_class)


def unwrap_compiled[Module: nn.Module](module: Module) -> Module:
    """Remove the wrapper of `torch.compile`.

    Args:
        module: A module, compiled or not.

    Returns:
        The original module.
    """
    return getattr(module, _COMPILED_MODULE_ATTRIBUTE, module)


def remove_compile_prefix(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Remove what `torch.compile` adds to state-dict keys.

    Args:
        state: The state dict of a model whose submodules may be compiled.

    Returns:
        The state dict of the uncompiled model.
    """
    return {key.replace(f"{_COMPILED_MODULE_ATTRIBUTE}.", ""): tensor for key, tensor in state.items()}


class _DetachOnCopy(TorchFunctionMode):
    """torch refuses to copy a tensor that is part of a graph, such as a loss that a subclass has stored."""

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def clone_model[Model: pl.LightningModule](model: Model) -> Model:
    """Deep-copy a model, without its Trainer and without compilation.

    Args:
        model: The model, which may be compiled as a whole by a Trainer, or in parts.

    Returns:
        The copy.
    """
    clone = copy.copy(model)
    with suppress(ValueError):  # Raised unless a Trainer has compiled the model's methods in place.
        pl.utilities.compile.to_uncompiled(clone)
    with _DetachOnCopy():
        vars(clone).update(copy.deepcopy(vars(clone), {id(model): clone}))
    for module in list(clone.modules()):
        for name, child in module.named_children():
            setattr(module, name, unwrap_compiled(child))
    return clone


class _OperatorRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            scalars = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, int | float | str)]
            self.calls.append((getattr(func, "__name__", ""), scalars, result.shape))
        return result


def record_operators(function: Callable[[], object]) -> list[object]:
    """Record the torch operators that a function runs.

    Args:
        function: It is called once, and its result must support `==`.

    Returns:
        Each operator's name, scalar arguments and output shape, followed by the function's result.
    """
    with _OperatorRecorder() as recorder:
        result = function()
    return [*recorder.calls, result]
