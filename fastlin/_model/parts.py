"""Listing a model's modules and tensors, faster than torch's generators do, and locking them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch import Tensor, nn

from .._runtime.errors import FastlinError
from .._runtime.threads import claim, claimed


class _Identities(set[int]):
    """The `id` of each of `modules`, and of each of their tensors."""

    modules: list[nn.Module]


def locked(model: nn.Module) -> AbstractContextManager[None]:
    """Keep fastlin's other threads from `model`, and from any model that shares a part of it.

    Even reading its flags, weights or buffers needs this, since `eval_context` changes them.
    """
    if not isinstance(model, nn.Module):
        raise FastlinError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    modules = modules_of(model)
    parts = _Identities(map(id, modules + parameters_of(modules) + buffers_of(modules)))
    parts.modules = modules
    return claim(parts)


def locked_modules(model: nn.Module) -> list[nn.Module] | None:
    """The modules that `locked(model)` found, if this thread is inside it. It spares a walk."""
    for parts in claimed():
        if isinstance(parts, _Identities) and parts.modules[0] is model:
            return parts.modules
    return None


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, in the same order."""
    found: dict[int, nn.Module] = {}
    _gather(model, found)
    return list(found.values())


def _gather(module: nn.Module, found: dict[int, nn.Module]) -> None:
    found[id(module)] = module
    for child in module._modules.values():
        if child is not None and id(child) not in found:
            _gather(child, found)


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The modules' own parameters. A tied parameter is listed once for each that holds it."""
    return [p for module in modules for p in module._parameters.values() if p is not None]


def buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [t for module in modules for t in module._buffers.values() if t is not None]
