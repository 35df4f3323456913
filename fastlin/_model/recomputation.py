"""Steps that save memory by running without a graph, and running again in their backward pass.

A tape cannot see inside them, so each row would take a backward pass over the whole batch.
While fastlin runs a model, they compute the same values with an ordinary graph.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch.utils.checkpoint  # noqa: F401

from .._runtime.threads import reference_counted
from .._runtime.undo import Undo

#: Whether this thread is running a model for fastlin. Others keep their savings.
_with_graph = ContextVar("with_graph", default=False)


def _checkpoint(function: Callable[..., Any], _preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


def _adjoint(*args: Any) -> Any:
    module = sys.modules["torchdiffeq._impl.adjoint"]
    given = inspect.signature(module.OdeintAdjointMethod.forward).bind(None, *args).arguments
    names = "func", "y0", "t", "rtol", "atol", "method", "options", "event_fn"
    return module.odeint(**{name: given[name] for name in names})


def _replace(module: str, name: str, plain: Callable[..., Any], undo: Undo) -> None:
    """Make the `autograd.Function` of that name run `plain` instead, in fastlin's threads."""
    function = getattr(sys.modules[module], name)
    usual = function.apply
    function.apply = lambda *args: (plain if _with_graph.get() else usual)(*args)
    undo.append(partial(delattr, function, "apply"))  # which leaves the inherited one


_REPLACEMENTS = {
    module: reference_counted(partial(_replace, module, name, plain))
    for module, name, plain in (
        ("torch.utils.checkpoint", "CheckpointFunction", _checkpoint),
        ("torchdiffeq._impl.adjoint", "OdeintAdjointMethod", _adjoint),
    )
}


def keep_graphs(undo: Undo) -> None:
    """Until `undo` ends, give reentrant checkpoints and ODEs' adjoints an ordinary graph.

    Every model needs this. Any pass may be the first to take a checkpoint, and one whose inputs
    need no gradient leaves no trace in the graph.
    """
    undo.append(partial(_with_graph.reset, _with_graph.set(True)))
    for module, replace in _REPLACEMENTS.items():
        if module in sys.modules:
            replace(undo)
