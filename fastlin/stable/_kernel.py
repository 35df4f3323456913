"""The arc-cosine recursion, on any set of pairs of inputs."""

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from ._arguments import Array, BadValue, degree, scales, two_sets

#: NumPy's arccosine is vectorised only on Linux with AVX-512, where it is quicker than torch's.
_BY_NUMPY = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"
#: From this many entries torch's vectorised arccosine repays the cost of calling it.
_VECTORISED = math.inf if _BY_NUMPY else 512
#: With delta = 0 each layer takes the square root of any rounding in a cosine of 1.
_ALIGNED = 1 - 64 * np.finfo(np.float64).eps
#: NumPy converts a Python number at every call, which takes as long as a small array's arithmetic.
_ONE, _LESS_ONE, _OVER_PI = map(np.array, (1.0, -1.0, 1 / np.pi))


class Pairs(NamedTuple):
    """A kernel on pairs (x, x'). The two variances broadcast against `between`."""

    between: Array
    left: Array
    right: Array


def variances(below: Array, scale: float | Array, delta: int) -> tuple[Array, Array]:
    """One layer's diagonal: the deviations of its preactivations, and the kernel after them."""
    g = _ONE + scale * below
    return np.sqrt(g), np.ones_like(g) if delta == 0 else g if delta == 1 else 3 * g * g


def covariances(below: Array, scale: float | Array, norms: Array, delta: int) -> Array:
    """One layer off the diagonal. `norms` holds the products of deviations, and is used up."""
    # With m = -cos(theta), pi - theta is arccos(m). The chain spends its time here: work in place.
    m = below * -scale
    m -= _ONE
    m /= norms
    np.minimum(np.maximum(m, _LESS_ONE, out=m), _ONE, out=m)
    if delta == 0:
        m[m < -_ALIGNED] = -1
    out = torch.from_numpy(m).acos().numpy() if m.size >= _VECTORISED else np.arccos(m)
    if delta == 0:
        out /= np.pi
        return out
    if delta == 1:
        out *= m
        m *= m
        sine = np.sqrt(np.subtract(_ONE, m, out=m), out=m)
        np.subtract(sine, out, out=out)
    else:
        square = m * m
        out *= 1 + 2 * square
        out -= 3 * m * np.sqrt(1 - square)
        norms *= norms
    out *= norms
    out *= _OVER_PI
    return out


def through_layers(pairs: Pairs, layer_scales: Iterable[float | Array], delta: int) -> Pairs:
    between, left, right = pairs
    for scale in layer_scales:
        left_deviation, left = variances(left, scale, delta)
        right_deviation, right = variances(right, scale, delta)
        between = covariances(between, scale, left_deviation * right_deviation, delta)
    return Pairs(between, left, right)


def input_layer(x: Array, other: Array, input_scales: Array) -> Pairs:
    """K_0 between every row of `x` and every row of `other`. The scales may have batch axes."""
    weights = input_scales[..., None, :] / x.shape[1]
    scaled = x * weights
    left, right = (scaled * x).sum(-1), (other * other * weights).sum(-1)
    return Pairs(scaled @ other.T, left[..., :, None], right[..., None, :])


def kernel(x: Array, other: Array, input_scales: Array, layer_scales: Array, delta: int) -> Pairs:
    pairs = through_layers(input_layer(x, other, input_scales), layer_scales, delta)
    if other is x:
        np.fill_diagonal(pairs.between, pairs.left)
    return pairs


def arccosine_kernel(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    *,
    delta: int = 1,
    input_scales: ArrayLike = 1.0,
    layer_scales: ArrayLike = (1.0, 1.0),
) -> Array:
    """Return the deep arc-cosine kernel between the rows of `X` and the rows of `Y`.

    Scales of 1 give the NNGP kernel. Scales from `positive_stable` give a draw of the deep model's
    random kernel.

    Args:
        X: The first inputs, of shape (n, p).
        Y: The second inputs, of shape (m, p), by default `X`. The result has shape (n, m).
        delta: The exponent in the activation `max(z, 0) ** delta`: 0, 1 or 2.
        input_scales: A scale for each column, or one number for all the columns.
        layer_scales: A scale for each hidden layer.
    """
    x, other = two_sets(X, Y)
    inputs = scales("input_scales", input_scales, x.shape[1])
    with np.errstate(all="ignore"):
        pairs = kernel(x, other, inputs, scales("layer_scales", layer_scales), degree(delta))
    if not np.isfinite(pairs.between).all():
        raise BadValue("The kernel overflows float64. Scale the inputs down, or use fewer layers.")
    return pairs.between
