"""Calling the user's function, and reading the distribution that it returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributions as D
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from ..._model import detached
from ..._runtime.errors import FastlinError

Function = Callable[[Any], D.Distribution]
T = TypeVar("T")
_FAILURES = RuntimeError, TypeError, ValueError, LookupError, AttributeError
_ALL_TRUE = torch._is_all_true


class _Unvalidated(TorchFunctionMode):
    """Turns off torch's checks of a distribution's arguments, for this thread alone.

    They stop at one bad entry, which may be padding or a far tail of the posterior. `valid` tells
    the entries apart instead.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return True if func is _ALL_TRUE else func(*args, **(kwargs or {}))


@contextmanager
def evaluating(device: torch.device, *, grad: bool) -> Iterator[None]:
    """The modes in which the function runs and its distribution is used."""
    with detached(device), torch.set_grad_enabled(grad), _Unvalidated():
        yield


def widest(values: Tensor) -> Tensor:
    """`values` in float64, where the device has it, so that no link saturates early."""
    return values.float() if values.is_mps else values.double()


def called(function: Function, output: Tensor, own: torch.dtype) -> D.Distribution:
    """The distribution of `output`'s labels, with no `Independent` around it.

    If the function refuses float64, it gets the model's `own` dtype.
    """
    try:
        try:
            found = function(output.clone())
        except RuntimeError:
            if output.dtype == own:
                raise
            found = function(output.to(own))
    except _FAILURES as error:
        raise FastlinError(
            f"`task` failed on an output of shape {tuple(output.shape)} ({type(error).__name__}: "
            f"{error}). It is given one tensor, with any number of examples along its first axis. "
            "Whatever differs between examples, such as an exposure, must come from the model."
        ) from error
    if not isinstance(found, D.Distribution):
        raise FastlinError(
            f"`task` returned a {type(found).__name__}. It must return a "
            "torch.distributions.Distribution, as in `lambda out: Poisson(out.exp())`."
        )
    while type(found) is D.Independent:
        found = found.base_dist
    shape = found.batch_shape
    if len(output) > 1 and (not shape or shape[0] % len(output)):
        raise FastlinError(
            f"`task` gave a distribution of batch shape {tuple(shape)}, for an output of shape "
            f"{tuple(output.shape)}. Each example needs its own, along the first axis."
        )
    return found


def name_of(distribution: D.Distribution) -> str:
    return type(distribution).__name__


def entry_for(table: Mapping[type, T], distribution: D.Distribution) -> T | None:
    """The `table`'s entry for a family. A subclass with its own `log_prob` inherits none."""
    for kind in type(distribution).__mro__:
        if kind in table or "log_prob" in vars(kind):
            return table.get(kind)
    return None


def stated(distribution: D.Distribution, name: str) -> Any:
    """An attribute that a family need not implement, or None."""
    try:
        return getattr(distribution, name)
    except NotImplementedError:
        return None


def support_of(distribution: D.Distribution) -> Any:
    """The values that a label may take. A mixture's are its components'."""
    if isinstance(distribution, D.MixtureSameFamily):
        return support_of(distribution.component_distribution)
    return stated(distribution, "support") or constraints.real


def parameters(distribution: D.Distribution) -> dict[str, Tensor]:
    """The arguments that a distribution was made with, and no others that follow from them."""
    names, own = stated(distribution, "arg_constraints") or {}, vars(distribution)
    if (given := own.get("_param")) is not None:  # probs or logits
        names = [
            name for name in names if name not in ("probs", "logits") or own.get(name) is given
        ]
    lazy = torch.distributions.utils.lazy_property
    kept = (n for n in names if n in own or not isinstance(getattr(type(distribution), n, 0), lazy))
    return {n: value for n in kept if isinstance(value := getattr(distribution, n, None), Tensor)}


def parts(distribution: D.Distribution) -> list[D.Distribution]:
    """The distributions that this one is built from."""
    return [part for part in vars(distribution).values() if isinstance(part, D.Distribution)]


def valid(distribution: D.Distribution) -> Tensor:
    """Where the distribution's parameters are in their ranges. It has the batch shape."""
    shape, found = distribution.batch_shape, torch.tensor(True, device="cpu")
    for name, values in parameters(distribution).items():
        rule = distribution.arg_constraints[name]
        if not constraints.is_dependent(rule):
            found = found & _by_entry(rule.check(values), shape)
        if name != "logits" and values.shape[: len(shape)] == shape:
            found = found & _by_entry(~values.isnan(), shape)
    for part in parts(distribution):
        found = found & _by_entry(valid(part), shape)
    return found.expand(shape)


def _by_entry(holds: Tensor, shape: torch.Size) -> Tensor:
    if holds.ndim > len(shape):
        holds = holds.flatten(len(shape)).all(-1)
    return holds


def depends(values: Any, output: Tensor) -> bool:
    """Whether `values` are computed from `output`, and not only from constants or weights."""
    if not (isinstance(values, Tensor) and values.requires_grad):
        return False
    (slope,) = torch.autograd.grad(values.sum(), output, retain_graph=True, allow_unused=True)
    return slope is not None
