"""Telling whether a model still has the weights that a posterior was fitted at."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from .parts import locked


def state_of(model: nn.Module) -> Iterator[object]:
    """What each module of a `locked` model saves: parameters, packed weights, buffers, extra state.

    It goes module by module, so that packed weights are unpacked one layer at a time, and a
    `state_dict` that leaves out a frozen backbone hides nothing. Buffers that are not persistent do
    not count: they are often caches, which depend on the inputs that the model has seen.
    """
    for module in model.modules():
        yield from own_state(module)


def own_state(module: nn.Module) -> Iterator[object]:
    """A module's own part of `state_of`, without its children's."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    yield from (value for value in state.values() if not nn.parameter.is_lazy(value))
    if isinstance(module, torch.jit.ScriptModule):
        yield from _quantised_attributes(module)


def _quantised_attributes(module: torch.jit.ScriptModule) -> Iterator[object]:
    """The packed weights and the output's scale, which a scripted layer does not save."""
    for name, value in torch._C._jit_debug_module_iterators(module._c)["named_attributes"]:  # type: ignore[attr-defined]
        if type(value) is torch.ScriptObject or name in ("scale", "zero_point"):
            yield value


def fingerprint(model: nn.Module) -> str:
    """A digest of the model's state."""
    with locked(model):
        return digest(state_of(model))


def check_fingerprint(model: nn.Module, saved: str) -> None:
    """Raise unless `saved` is the model's fingerprint."""
    if fingerprint(model) != saved:
        raise FastlinError(
            "The model's weights or buffers are not the ones that this posterior was fitted "
            "around, or this guard built at. Restore them, in the same dtype, or fit again. Even "
            "a forward pass changes a batch norm's buffers, unless the model is in eval mode."
        )
