"""A random network's kernel as a mixture of its layers' Gram matrices, and that mixture's limit.

The resolvent trace and log-determinant come from a fixed point u = T(u). This is the recursion of
Fan and Wang (arXiv:2005.11879), flattened so that one evaluation takes one step for each layer.
u_l is the weight that is left to layer l's Gram matrix once its sampling error is allowed for.
T is positive, increasing and concave, so it has one positive fixed point, and Newton's method comes
down to it from the solution for infinite widths.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._runtime.arguments import one_of
from .._runtime.errors import FastlinError
from ._activation import Activation, moments

KernelName = Literal["ck", "ntk"]
Array = NDArray[Any]

_TOLERANCE, _MOST_STEPS = 1e-12, 500
#: The relative size of the imaginary step that differentiates T.
_COMPLEX_STEP = 1e-30


class Mixture(NamedTuple):
    """In the limit, the kernel has the spectrum of `ridge` I + the sum of `weights[l]` X_l' X_l."""

    ridge: float
    weights: tuple[float, ...]
    #: The share of each layer's variance that is linear in the layer before.
    linear: float

    @property
    def mean(self) -> float:
        """The mean eigenvalue."""
        return self.ridge + sum(self.weights)


def mixture(kernel: KernelName, activation: Activation, depth: int) -> Mixture:
    one_of("kernel", kernel, ("ck", "ntk"))
    linear, gain = moments(activation)
    if depth * max(math.log10(gain), -math.log10(linear)) > 100:
        raise FastlinError(
            f"Over {depth} layers of this activation, the kernel's terms differ by more than 100 "
            "orders of magnitude. Use fewer layers."
        )
    if kernel == "ck":
        return Mixture(0.0, (*[0.0] * depth, 1.0), linear)
    ridge = sum(gain**j - linear**j for j in range(1, depth + 1))
    return Mixture(ridge, tuple(linear ** (depth - layer) for layer in range(depth + 1)), linear)


class _Sweep(NamedTuple):
    """The results of one evaluation. Each array's last axis runs over the given points u."""

    image: Array
    trace: Array
    #: For each layer, its ratio times its load. It is zero where the layer is infinitely wide.
    excess: Array
    #: The eigenvalues of the shifted kernel, with every random layer replaced by its weight.
    levels: Array


def _sweep(u: Array, mixture: Mixture, ratios: Array, shift: float, inputs: Array) -> _Sweep:
    linear = mixture.linear
    carried = np.array(mixture.weights)[:, None] + linear * np.concatenate([u[1:], 0 * u[:1]])
    levels = shift + mixture.ridge + (1 - linear) * u[1:].sum(0) + inputs[:, None] * u[0]
    trace, load = (1 / levels).mean(0), (inputs[:, None] / levels).mean(0)
    excess = np.empty_like(carried)
    for layer, ratio in enumerate(ratios):
        excess[layer] = ratio * carried[layer] * load
        load = (1 - linear) * trace + linear * load / (1 + excess[layer])
    return _Sweep(carried / (1 + excess), trace, excess, levels)


def transforms(mixture: Mixture, ratios: Array, shift: float, inputs: Array) -> tuple[float, float]:
    """The limits of tr (K + shift I)^-1 / n and ln det (K + shift I) / n.

    `inputs` are the eigenvalues of the inputs' covariance across examples, which `ratios[0]`
    samples. So Gaussian inputs have the one eigenvalue 1, and a given spectrum has a ratio of 0.
    """
    size = len(ratios)
    u = np.array(mixture.weights)
    for layer in reversed(range(size - 1)):
        u[layer] += mixture.linear * u[layer + 1]
    nudges = 1 + 1j * _COMPLEX_STEP * np.eye(size)
    for _ in range(_MOST_STEPS):
        sweep = _sweep(u[:, None] * nudges, mixture, ratios, shift, inputs)
        image = sweep.image[:, 0].real
        gap = 1 - image / u
        if np.abs(gap).max() < _TOLERANCE:
            excess = sweep.excess[:, 0].real
            costs = (np.log1p(excess) - excess / (1 + excess))[ratios > 0] / ratios[ratios > 0]
            return sweep.trace[0].real, np.log(sweep.levels[:, 0].real).mean() + costs.sum()
        slopes = sweep.image.imag / u[:, None] / _COMPLEX_STEP
        factors = 1 - np.linalg.lstsq(np.eye(size) - slopes, gap, rcond=0)[0]
        u = u * factors if factors.min() > 1e-8 else image
    raise FastlinError(
        f"The limit's equations did not converge at noise * precision = {shift:.3g}. Use a less "
        "extreme noise, precision or ratios."
    )
