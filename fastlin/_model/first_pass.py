"""What is watched for while a model first runs: random draws, and layers hidden from autograd."""

import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._data import generator_states


def _state(holder: object) -> object:
    if isinstance(holder, torch.Generator):
        return holder.get_state().numpy().tobytes()
    if isinstance(holder, np.random.Generator):
        return repr(holder.bit_generator.state)
    if isinstance(holder, np.random.RandomState):
        legacy: Any = holder.get_state()
        return legacy[1].tobytes(), *legacy[2:]
    return holder.getstate() if isinstance(holder, random.Random) else None


def model_generator_states(model: nn.Module, device: torch.device) -> list[Any]:
    """The states of the global generators, and then of any that a module holds as an attribute."""
    states: list[object] = [generator_states()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
    held = (_state(value) for module in model.modules() for value in vars(module).values())
    return states + [state for state in held if state is not None]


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
            own = module.named_parameters(prefix, recurse=False)
            names = [name for name, parameter in own if parameter.requires_grad]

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
    seen, waiting = set[Any](), [output.grad_fn] if names and output.grad_fn else []
    while waiting:
        parents = {parent for parent, _ in waiting.pop().next_functions if parent} - seen
        seen |= parents
        waiting += parents
    reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
    return [name for name in names if id(model.get_parameter(name)) not in reached]
