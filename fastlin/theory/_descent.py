"""The precisions at which widening a random network lowers its free energy."""

import math
from typing import NamedTuple

from scipy.optimize import brentq
from scipy.special import lambertw

from .._runtime.arguments import integer, real
from ._activation import Activation
from ._mixture import KernelName, mixture


class Thresholds(NamedTuple):
    """The two prior precisions that `descent_thresholds` returns, as a named tuple.

    Descent means that a wider network has a lower free energy. Both thresholds are infinite if the
    noise is 1 or more.

    Attributes:
        strong: At this precision and above, no widths give a lower free energy than infinite
            widths. That may also hold somewhat below it. At exactly this precision, infinite widths
            reach the least possible free energy, `(1 + ln 2 pi) / 2`.
        weak: Infinite widths do better than vanishing widths if and only if the precision is above
            this threshold.
    """

    strong: float
    weak: float


def _weak(wide: float, narrow: float, noise: float) -> float:
    """The precision at which the kernels `wide` I and `narrow` I have the same free energy."""
    if not narrow and noise < 0.99:  # closer to 1, W's branch point costs half the digits
        w = lambertw(-math.exp(-1 / noise) / noise).real if noise > 1e-3 else -0.0
        return float(-wide * w / (1 + noise * w))

    def advantage(logarithm: float) -> float:
        precision = math.exp(logarithm)
        step = (wide - narrow) / (narrow + precision * noise)
        return precision / (wide + precision * noise) - math.log1p(step) / step

    low, high = narrow / (1 - noise) or wide, wide / (1 - noise)
    if not advantage(math.log(low)) < 0 < advantage(math.log(high)):  # equal but for rounding
        return (low + high) / 2
    return math.exp(brentq(advantage, math.log(low), math.log(high), xtol=1e-14))


def descent_thresholds(
    kernel: KernelName, *, activation: Activation, depth: int, noise: float
) -> Thresholds:
    """Return the prior precisions above which a wider network has a lower limiting free energy.

    The result is a `Thresholds`. The inputs are Gaussian, and the network is the one that
    `limiting_free_energy` describes.

    Args:
        kernel: "ck" for the last layer's kernel, or "ntk" for the whole network's.
        activation: The activation, as for `limiting_free_energy`.
        depth: The number of hidden layers.
        noise: The variance of the observation noise, which may be 0.
    """
    terms = mixture(kernel, activation, integer("depth", depth))
    noise = real("noise", noise, zero=True)
    if noise >= 1:
        return Thresholds(math.inf, math.inf)
    return Thresholds(terms.mean / (1 - noise), _weak(terms.mean, terms.ridge, noise))
