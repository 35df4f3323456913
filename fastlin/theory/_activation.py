"""The two Gaussian moments through which an activation enters the limit."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.integrate import quad_vec
from torch import nn

from .._runtime.errors import FastlinError

Activation = str | Callable[[Any], Any]

_NAMED: dict[str, Callable[[Any], Any]] = {
    "elu": F.elu,
    "erf": torch.erf,
    "gelu": F.gelu,
    "identity": torch.clone,
    "leaky_relu": F.leaky_relu,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "tanh": torch.tanh,
}
#: The normal density is 1e-32 this far out.
_REACH = 12.0
_STEP = 1e-6
#: What a function raises for a kind of argument that it does not take.
_REFUSALS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError, ArithmeticError)


class Moments(NamedTuple):
    """Moments of s: the activation at mean 0 and variance 1 under a standard normal input."""

    #: (E s')^2, the share of its variance that is linear. At most 1.
    linear: float
    #: E s'^2. At least 1.
    gain: float


def _on_tensor(function: Callable[[Any], Any], points: list[float]) -> list[float]:
    with torch.no_grad():
        values = function(torch.tensor(points, dtype=torch.float64, device="cpu"))
    return [float(value) for value in values.view(len(points)).tolist()]


def _on_numbers(function: Callable[[Any], Any], points: list[float]) -> list[float]:
    return [float(function(np.float64(point))) for point in points]


def _evaluator(function: Callable[[Any], Any]) -> Callable[[list[float]], list[float]]:
    """The function on a list of points, whether it is written for numbers or for torch."""
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).to("cpu", torch.float64).eval()
    faults = []
    for method in (_on_numbers, _on_tensor):
        try:
            method(function, [-0.7, 0.7])
        except _REFUSALS as error:
            faults.append(str(error).partition("\n")[0])
        else:
            return functools.partial(method, function)
    raise FastlinError(
        f"The activation failed on a number ({faults[0]}) and on a tensor ({faults[1]}). Pass a "
        "function that acts on each entry, such as torch.tanh, nn.GELU() or numpy.tanh."
    )


def _integrated(function: Callable[[Any], Any]) -> Moments:
    evaluate = _evaluator(function)
    (origin,) = evaluate([0.0])

    def integrand(at: float) -> NDArray[np.float64]:
        # Not by autograd, which misses whatever part of a function goes through `math`.
        below, value, above = evaluate([at - _STEP, at, at + _STEP])
        slope = (above - below) / (2 * _STEP)
        value -= origin  # lest a large mean swamp the variance
        terms = np.array([value, value * value, at * value, slope, slope * slope])
        if not np.isfinite(terms).all():
            raise FastlinError(
                f"The activation or its slope is not finite at {at:.3g}. Pass a function that is "
                "defined on the whole line."
            )
        return terms * math.exp(-at * at / 2) / math.sqrt(2 * math.pi)

    totals, _ = quad_vec(integrand, -_REACH, _REACH, epsrel=1e-8, limit=100, points=[0.0])
    mean, square, by_parts, slope, slope_square = map(float, totals)
    variance = square - mean**2
    if not by_parts**2 > 1e-12 * variance > 0:
        raise FastlinError(
            "The activation's mean slope under a normal input is zero, as for a constant or an "
            "even function. The limit needs one with a linear part."
        )
    linear, gain = by_parts**2 / variance, slope_square / variance
    # A jump is either missed, which breaks E s' = E x s, or is seen as a slope of 1 / _STEP.
    if abs(slope - by_parts) > 1e-5 * math.sqrt(variance) or gain > 1e-2 / _STEP:
        raise FastlinError(
            "The activation jumps, or rounds its values. The limit needs a continuous function, "
            "computed in float64."
        )
    return Moments(1.0, 1.0) if gain - linear < 1e-9 else Moments(min(linear, 1.0), max(gain, 1.0))


@functools.cache
def _of_name(name: str) -> Moments:
    return _integrated(_NAMED[name])


def moments(activation: Activation) -> Moments:
    if callable(activation):
        return _integrated(activation)
    if not isinstance(activation, str) or activation.lower() not in _NAMED:
        raise FastlinError(
            f"activation must be a function or one of {', '.join(_NAMED)}, not {activation!r}."
        )
    return _of_name(activation.lower())
