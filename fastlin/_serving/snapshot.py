"""A module's own copies of the model and of its inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from .._data import mapped
from .._model import copied
from .._runtime.errors import FastlinError

_WRAPPED = "_orig_mod"


def own_copy(value: Any, dtype: torch.dtype) -> Any:
    """An input for the model, which may write to it. Floating-point ones take its dtype."""
    if isinstance(value, Tensor):
        casts = value.dtype != dtype and value.is_floating_point()
        if value.ndim == 2 and value.layout == torch.strided and torch.compiler.is_compiling():
            value = value.contiguous()  # a copy of a slice of columns would tie an export to them
        return value.to(dtype) if casts else value.clone()
    if type(value) in (tuple, list):  # Dynamo cannot trace the copies that `mapped` makes
        return type(value)([own_copy(part, dtype) for part in value])
    if type(value) is dict:
        return {key: own_copy(part, dtype) for key, part in value.items()}
    if value is None or isinstance(value, (int, float, str)):
        return value
    return mapped(lambda tensor: own_copy(tensor, dtype), value)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile`'s wrapper, which would hide its steps from a trace."""
    inner = model._modules[_WRAPPED] if _WRAPPED in model._modules else None
    return model if inner is None else inner


def uncompiled_name(name: str) -> str:
    """A parameter's name in a `frozen_copy`."""
    return name.replace(f"{_WRAPPED}.", "")


def frozen_copy(model: nn.Module) -> nn.Module:
    """A deep copy in eval mode, which takes no gradients, with every part `uncompiled`."""
    try:
        other = copied(uncompiled(model))
    except (RuntimeError, TypeError) as error:
        raise FastlinError(
            f"A module needs its own copy of the model, and copy.deepcopy failed ({error}). Remove "
            "what cannot be copied, or use predict."
        ) from error
    for module in list(other.modules()):
        for name, child in list(module._modules.items()):
            if child is not None and (inner := uncompiled(child)) is not child:
                module._modules[name] = inner
    other.eval()
    for parameter in other.parameters():
        parameter.requires_grad_(False)
    return other
