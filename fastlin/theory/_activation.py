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

from .._errors import FastlinError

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
    """For s, the activation shifted and scaled to mean 0 and variance 1 under a standard normal."""

    #: (E s')^2, the share of its variance that is linear. At most 1.
    linear: float
    #: E s'^2. At least 1.
    gain: float


def _by_autograd(function: Callable[[Any], Any], at: float) -> tuple[float, float]:
    with torch.inference_mode(False), torch.enable_grad():
        point = torch.tensor([at], dtype=torch.float64, device="cpu", requires_grad=True)
        value = function(point.clone())
        return value.item(), torch.autograd.grad(value, point)[0].item()


def _by_differences(function: Callable[[Any], Any], at: float) -> tuple[float, float]:
    below, value, above = (float(function(np.float64(at + h))) for h in (-_STEP, 0, _STEP))
    return value, (above - below) / (2 * _STEP)


def _with_slope(function: Callable[[Any], Any]) -> Callable[[float], tuple[float, float]]:
    """The function's value and derivative, whether it is written for torch or for numbers."""
    if isinstance(function, nn.Module):
        with torch.inference_mode(False):
            function = copy.deepcopy(function).to("cpu", torch.float64).eval()
    faults = []
    for method in (_by_autograd, _by_differences):
        try:
            # A function may mix the two, and so lose its graph or its slope on one side only.
            for at in (-0.7, 0.7):
                method(function, at)
        except _REFUSALS as error:
            faults.append(str(error))
        else:
            return functools.partial(method, function)
    raise FastlinError(
        f"The activation failed on a tensor ({faults[0]}) and on a number ({faults[1]}). Pass a "
        "function that acts on each entry, such as torch.tanh, nn.GELU() or numpy.tanh."
    )


def _integrated(function: Callable[[Any], Any]) -> Moments:
    evaluate = _with_slope(function)
    origin = evaluate(0.0)[0]

    def integrand(at: float) -> NDArray[np.float64]:
        value, slope = evaluate(at)
        value -= origin  # lest a large mean swamp the variance
        terms = np.array([value, value * value, at * value, slope, slope * slope])
        if not np.isfinite(terms).all():
            raise FastlinError(
                f"The activation or its slope is not finite at {at:.3g}. Pass a function that is "
                "defined on the whole line."
            )
        return terms * math.exp(-at * at / 2) / math.sqrt(2 * math.pi)

    totals, _ = quad_vec(integrand, -_REACH, _REACH, epsrel=1e-9, limit=300, points=[0.0])
    mean, square, by_parts, slope, slope_square = map(float, totals)
    variance = square - mean**2
    if not by_parts**2 > 1e-12 * variance > 0:
        raise FastlinError(
            "The activation's mean slope under a normal input is zero, as for a constant or an "
            "even function. The limit needs one with a linear part."
        )
    if abs(slope - by_parts) > 1e-5 * math.sqrt(variance):  # E s' = E x s, unless s jumps
        raise FastlinError(
            "The activation's slope does not account for its values: it jumps, or its gradient is "
            "cut. The limit needs a continuous function."
        )
    linear, gain = by_parts**2 / variance, slope_square / variance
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
