"""How much the deep process at one input says about it at another, given the scales."""

import numpy as np
from numpy.typing import ArrayLike

from .._runtime.errors import warn
from . import _arguments as check
from ._arguments import Array, BadValue, Seed
from ._distributions import stable
from ._kernel import input_layer, through_layers

#: Kernel entries, over all draws, that are computed together.
_BLOCK = 2**16
#: The least 1 - rho^2 that is more than rounding.
_RESOLVED = 1e-15
#: The share of draws that may fall below it before the mean is noticeably low.
_MOST_UNRESOLVED = 1e-3


def conditional_mutual_information(
    X: ArrayLike,
    Y: ArrayLike | None = None,
    *,
    alpha: float = 1.0,
    delta: int = 1,
    hidden_layers: int = 2,
    noise_variance: float = 0.0,
    input_scales: ArrayLike | None = None,
    draws: int = 10_000,
    random_state: Seed = None,
) -> Array:
    """Return the mutual information, in nats, between the outputs at the rows of `X` and of `Y`.

    The result is the prior mean of `-log(1 - rho**2) / 2`, where `rho` is two outputs' correlation
    under the random kernel. It measures dependence even though the process has no covariance.
    Without noise, it is infinite between equal inputs.

    Args:
        X: The first inputs, of shape (n, p).
        Y: The second inputs, of shape (m, p), by default `X`. The result has shape (n, m).
        alpha, delta, hidden_layers: As for `DeepStableRegressor`.
        noise_variance: A variance to add to both outputs' variances.
        input_scales: A fixed scale for each column, or one number for all the columns. By default
            these scales are drawn at random too.
        draws: The size of the Monte Carlo sample. With `alpha=2`, one draw gives the exact result.
    """
    x, other = check.two_sets(X, Y)
    alpha, delta, rng = check.stability(alpha), check.degree(delta), check.generator(random_state)
    layers, draws = check.count("hidden_layers", hidden_layers), check.count("draws", draws)
    noise = 0.0 if noise_variance == 0 else check.positive("noise_variance", noise_variance)
    p = x.shape[1]
    fixed = None if input_scales is None else check.scales("input_scales", input_scales, p)
    draws = 1 if alpha == 2 else draws

    total, unresolved = np.zeros((2, len(x), len(other)))
    step = max(1, _BLOCK // max(total.size, x.size, other.size))
    for start in range(0, draws, step):
        size = min(step, draws - start)
        inputs = stable(alpha, (size, p), rng) if fixed is None else fixed
        layer_scales = stable(alpha, (layers, size, 1, 1), rng)
        with np.errstate(all="ignore"):
            between, left, right = through_layers(
                input_layer(x, other, inputs), layer_scales, delta
            )
            gap = 1 - (between / (left + noise)) * (between / (right + noise))
        if not np.isfinite(gap).all():
            raise BadValue(
                "A draw of the kernel overflows float64. Raise alpha, use fewer layers, or scale "
                "the inputs down."
            )
        unresolved += (gap < _RESOLVED).sum(0)
        total -= np.log(gap.clip(_RESOLVED)).sum(0) / 2

    if noise == 0:
        equal = np.array([(row == other).all(1) for row in x])
        total[equal], unresolved[equal] = np.inf, 0
    if (share := unresolved.max() / draws) > _MOST_UNRESOLVED:
        warn(
            f"for some pairs, {share:.1%} of the draws have a correlation too close to 1 for "
            "float64, so their information is a lower bound. Raise alpha, or use fewer layers."
        )
    return total / draws
