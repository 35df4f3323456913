"""Listing a model's modules and tensors, faster than torch's generators do, and locking them."""

import functools
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.errors import FastlinError
from .._runtime.threads import active_claims, claim

TABLES = nn.Embedding, nn.EmbeddingBag
_ATTENTION = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
_PARAMETERS, _BUFFERS = attrgetter("_parameters"), attrgetter("_buffers")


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
    return claim(parts, lendable=True)


def locked_modules(model: nn.Module) -> list[nn.Module] | None:
    """The modules that `locked(model)` found, if this thread is inside it. It spares a walk."""
    for held in active_claims():
        if isinstance(parts := held.resources, _Identities) and parts.modules[0] is model:
            return parts.modules
    return None


def modules_of(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, in the same order."""
    return list(_gather(model, {id(model): model}).values())


def _gather(module: nn.Module, found: dict[int, nn.Module]) -> dict[int, nn.Module]:
    for child in module._modules.values():
        if child is not None and id(child) not in found:
            found[id(child)] = child
            if child._modules:
                _gather(child, found)
    return found


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """The modules' own parameters. A tied parameter is listed once for each that holds it."""
    tables = filter(None, map(_PARAMETERS, modules))
    return [p for table in tables for p in table.values() if p is not None]


def buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    tables = filter(None, map(_BUFFERS, modules))
    return [t for table in tables for t in table.values() if t is not None]


class Kinds(NamedTuple):
    """Whether a model has modules of each kind that needs special care."""

    #: Those whose `train` or `eval` may do more than set the flag.
    own_modes: bool
    saving_more: bool
    scripted: bool
    tables: bool
    attention: bool


def kinds_of(modules: Iterable[nn.Module]) -> Kinds:
    # The cache must not keep a class alive: that of a parametrised layer refers to the layer.
    return _kinds(frozenset(map(weakref.ref, set(map(type, modules)))))


def _overrides(kind: Any, *names: str) -> bool:
    return any(getattr(kind, name) is not getattr(nn.Module, name) for name in names)


def saves_more(kind: Any) -> bool:
    """Whether a class's state may be more than its parameters and persistent buffers."""
    scripted = issubclass(kind, torch.jit.ScriptModule)
    return scripted or _overrides(kind, "_save_to_state_dict", "get_extra_state")


@functools.lru_cache(maxsize=64)
def _kinds(references: frozenset[Any]) -> Kinds:
    classes, bases = [held() for held in references], (torch.jit.ScriptModule, TABLES, _ATTENTION)
    return Kinds(
        any(_overrides(kind, "train", "eval") for kind in classes),
        any(map(saves_more, classes)),
        *(any(issubclass(kind, base) for kind in classes) for base in bases),
    )
