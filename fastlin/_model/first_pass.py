"""What is watched for while a model first runs: random draws, and layers hidden from autograd."""

import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._data import generator_states

_DRAWS = re.compile(r"rand\w*|(bernoulli|multinomial|normal|poisson|uniform|exponential)_?")


def _state(holder: object) -> object:
    if isinstance(holder, torch.Generator):
        return holder.get_state().numpy().tobytes()
    if isinstance(holder, np.random.Generator):
        return repr(holder.bit_generator.state)
    if isinstance(holder, np.random.RandomState):
        legacy: Any = holder.get_state()
        return legacy[1].tobytes(), *legacy[2:]
    return holder.getstate() if isinstance(holder, random.Random) else None


def model_generator_states(model: nn.Module, device: torch.device) -> list[object]:
    """The states of the global generators, and of any that a module holds as an attribute."""
    states: list[object] = [generator_states()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
    held = (_state(value) for module in model.modules() for value in vars(module).values())
    return states + [state for state in held if state is not None]


class DrawDetector(TorchFunctionMode):
    """Notes whether this thread asks torch for random numbers. Others move the generators too."""

    seen = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.seen |= bool(_DRAWS.fullmatch(getattr(function, "__name__", "")))
        return function(*args, **(kwargs or {}))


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
