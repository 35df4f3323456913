"""What the examples' weights mean for a regression's outliers and for the default scales.

A scale that is left to fastlin is chosen for an example of the mean weight, so that multiplying
every weight by one number changes only the meaning of `noise_std`.
"""

import math
from collections import ChainMap
from contextlib import suppress

import torch
from torch import Tensor

from .._data import Batch
from .._data.weights import broadcast
from .._runtime.errors import FastlinError
from .._runtime.ranks import Ranks

#: The shares of the residuals' variance that may be taken not to depend on the weights.
_FIXED_SHARES = 1.0, 1 - 1e-6, 1 - 1e-4, 0.99, 0.9, 0.6, 0.3, 0.1, 0.03, 0.01
#: Student's degrees of freedom, the median size of his variable, and a gain in log likelihood that
#: may be chance.
_FREEDOM, _MEDIAN, _CHANCE = 3.0, 0.765, 3.0


def evening(relative: Tensor, fixed: Tensor | float) -> Tensor:
    """The factors that give residuals one size, at weights `relative` to the mean weight.

    A `fixed` share of a typical residual's variance does not fall as the weight rises. That is the
    network's own error; or all of it, if the weights say what matters and not what is noisy.
    """
    return (relative / (fixed * relative + (1 - fixed))).nan_to_num(0.0).sqrt()


def fixed_share(residuals: Tensor, relative: Tensor) -> Tensor:
    """The largest share for `evening` that each column of residuals supports. NaN is missing."""

    def cost(share: float) -> Tensor:
        sizes = residuals.abs() * (factors := evening(relative, share))
        unit = (sizes.nanmedian(0).values / _MEDIAN).clamp_min(1e-100)
        tails = (_FREEDOM + 1) / 2 * ((sizes / unit).square() / _FREEDOM).log1p()
        return (tails + (unit / factors).log()).nansum(0)

    costs = torch.stack([cost(share) for share in _FIXED_SHARES])
    return residuals.new_tensor(_FIXED_SHARES)[(costs <= costs.amin(0) + _CHANCE).byte().argmax(0)]


def weighted_variance(values: Tensor, weights: Tensor) -> Tensor:
    """Each column's unbiased variance, where its values have `weights`. NaN is missing."""
    shares = weights.where(values.isfinite(), 0)
    shares, values = shares / shares.sum(0), values - values.nanmedian(0).values
    squares = (shares * (values - (shares * values).nansum(0)).square()).nansum(0)
    return squares / (shares * (1 - shares)).sum(0).clamp_min(1e-300)


class WeightSums:
    """For each batch that has been read: its labels, and their sums of weights and of inverses."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}

    def add(self, batch: Batch) -> None:
        if (weights := batch.weights) is None or batch.number in self._sums:
            return
        if (like := batch.labels if batch.masked is None else batch.masked) is not None:
            with suppress(FastlinError):  # a classifier's labels may have any shape
                weights = broadcast(batch, like.shape, of_labels=True).to(like.device)
                weights = weights if batch.masked is None else weights * ~batch.masked
        inverses = weights.reciprocal().where(weights > 0, 0)
        self._sums[batch.number] = (
            torch.stack((weights.sign(), weights, inverses)).flatten(1).sum(1)
        )

    def means(self, ranks: Ranks) -> tuple[float, float]:
        """The mean of the weights that are not zero, and of their inverses. Both are 1 if none."""
        own = {number: sums.tolist() for number, sums in self._sums.items()}
        every = dict(ChainMap(*ranks.all_gather_object(own))).values()  # some are on several ranks
        count, total, inverses = map(math.fsum, zip((0, 0, 0), *every, strict=True))
        return (total / count, inverses / count) if count else (1.0, 1.0)
