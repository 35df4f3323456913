"""A random network's kernel as a mixture of its layers' Gram matrices, and that mixture's limit.

The resolvent trace and log-determinant come from a fixed point u = T(u). This is the recursion of
Fan and Wang (arXiv:2005.11879), flattened so that one evaluation takes one step for each layer.
u_l is the weight that is left to layer l's Gram matrix once its sampling error is allowed for.
T is positive, increasing and concave, so it has one positive fixed point, and Newton's method comes
down to it from the solution for infinite widths.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from .._runtime.arguments import one_of
from .._runtime.errors import FastlinError
from ._activation import Activation, moments
from ._energy import Array

KernelName = Literal["ck", "ntk"]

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
    """The results of one evaluation at each of S shifts."""

    #: T(u), as (layers, S, nudges).
    image: Array
    trace: Array
    #: For each layer, its ratio times its load. It is zero where the layer is infinitely wide.
    excess: Array
    #: The eigenvalues of the shifted kernel, with every random layer replaced by its weight.
    levels: Array


def _sweep(u: Array, mixture: Mixture, ratios: Array, shifts: Array, inputs: Array) -> _Sweep:
    """`u` is (layers, S, nudges), and its nudges differ only in their tiny imaginary parts."""
    linear = mixture.linear
    carried = np.array(mixture.weights, complex)[:, None, None] + np.zeros(u.shape)
    carried[:-1] += linear * u[1:]
    base = shifts[:, None] + mixture.ridge + (1 - linear) * u[1:].sum(0)
    # There may be very many inputs, so their sums are real, and are nudged by their derivatives.
    scaled = inputs * u[0, :, :1].real
    levels = base[:, :1].real + scaled
    shares = np.array([np.ones_like(levels), base[:, :1].real / levels, scaled / levels]) / levels
    sums = shares @ (np.array([np.ones_like(inputs), inputs]).T / len(inputs))
    plain, by_base, by_first = sums.transpose(0, 2, 1)[..., None]
    nudge = by_base * (base.imag / base.real) + by_first * (u[0].imag / u[0].real)
    trace, load = plain - 1j * nudge
    excess, fresh = ratios[:, None, None] * carried, (1 - linear) * trace
    for own in excess:
        own *= load
        load = fresh + linear * load / (1 + own)
    return _Sweep(carried / (1 + excess), plain[0, :, 0], excess[..., 0].real, levels)


def _solve(matrices: Array, vectors: Array) -> Array:
    try:
        return np.linalg.solve(matrices, vectors[..., None])[..., 0]
    except np.linalg.LinAlgError:  # Extreme ratios can round a slope to exactly 1.
        return (np.linalg.pinv(matrices) @ vectors[..., None])[..., 0]


def transforms(
    mixture: Mixture, ratios: Array, shifts: Array, inputs: Array
) -> tuple[Array, Array]:
    """The limits of tr (K + shift I)^-1 / n and ln det (K + shift I) / n, for each of `shifts`.

    `inputs` are the eigenvalues of the inputs' covariance across examples, which `ratios[0]`
    samples. So Gaussian inputs have the one eigenvalue 1, and a given spectrum has a ratio of 0.
    """
    identity, finite = np.eye(len(ratios)), ratios > 0
    u = np.outer(mixture.weights, np.ones_like(shifts))
    for layer in reversed(range(len(u) - 1)):
        u[layer] += mixture.linear * u[layer + 1]
    nudges = 1 + 1j * _COMPLEX_STEP * identity[:, None]
    for _ in range(_MOST_STEPS):
        sweep = _sweep(u[..., None] * nudges, mixture, ratios, shifts, inputs)
        image = sweep.image[..., 0].real
        gap = 1 - image / u
        if (settled := np.abs(gap).max(0) < _TOLERANCE).all():
            costs = np.log1p(sweep.excess) - sweep.excess / (1 + sweep.excess)
            costs = (costs[finite] / ratios[finite, None]).sum(0)
            return sweep.trace, np.log(sweep.levels).mean(1) + costs
        slopes = sweep.image.imag / u[..., None] / _COMPLEX_STEP
        factors = 1 - _solve(identity - slopes.swapaxes(0, 1), gap.T).T
        u = np.where(settled, u, np.where(factors.min(0) > 1e-8, u * factors, image))
    raise FastlinError(
        f"The limit's equations did not converge at noise * precision = {shifts[~settled][0]:.3g}. "
        "Use a less extreme noise, precision or ratios."
    )
