"""What is watched for while a model first runs: random draws, and layers hidden from autograd."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._data import generator_states
from .._runtime import nodes
from .parts import modules_of

_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


def _state(holder: Any) -> object:
    if isinstance(holder, torch.Generator):
        return holder.get_state().numpy().tobytes()
    if isinstance(holder, np.random.Generator):
        return repr(holder.bit_generator.state)
    if isinstance(holder, np.random.RandomState):
        legacy: Any = holder.get_state()
        return legacy[1].tobytes(), *legacy[2:]
    return holder.getstate()


def model_generator_states(model: nn.Module, device: torch.device) -> list[Any]:
    """The states of the global generators, and then of any that a module holds as an attribute."""
    states: list[object] = [generator_states()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
    values = list(chain.from_iterable(vars(module).values() for module in modules_of(model)))
    holders = {kind for kind in set(map(type, values)) if issubclass(kind, _GENERATORS)}
    return states + [_state(value) for value in values if type(value) in holders]


def others_draw(seconds: float) -> bool:
    """Whether the global generators move while this thread stands still for about `seconds`."""
    before = generator_states()
    time.sleep(min(seconds + 0.01, 1) if threading.active_count() > 1 else 0)
    return generator_states() != before


@contextmanager
def hidden_parameters(model: nn.Module) -> Iterator[list[str]]:
    """Collects the parameters that require grad, but whose modules only ever run without it."""
    followed: dict[str, bool] = {}
    hidden: list[str] = []
    with ExitStack() as hooks:
        for prefix, module in model.named_modules():
            own = (
                name for name, p in module._parameters.items() if p is not None and p.requires_grad
            )
            names = [f"{prefix}.{name}" if prefix else name for name in own]

            def note(*_: object, names: list[str] = names) -> None:
                for name in names:
                    followed[name] = followed.get(name) or torch.is_grad_enabled()

            if names and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(note))
        yield hidden
    hidden += [name for name, seen in followed.items() if not seen]


def outside_graph(model: nn.Module, names: list[str], output: Tensor) -> list[str]:
    """Those of the named parameters that `output`'s graph lacks.

    A custom `autograd.Function` runs its layers without grad, and may still differentiate them.
    """
    graph = nodes.ancestry(output.grad_fn) if names and output.grad_fn else ()
    reached = {id(node.variable) for node in graph if nodes.is_leaf(node)}
    return [name for name in names if id(model.get_parameter(name)) not in reached]
