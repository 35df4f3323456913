"""Log probabilities that keep their digits in the far tails of the posterior.

Torch subtracts two log gammas, and at a count of 1e15 only their rounding is left. Such a label
could seem likelier than certain, and one of them would decide a calibration.
"""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch import distributions as D

from .calling import entry_for, support_of

#: Past this, a difference of log gammas is taken from Stirling's series.
_LARGE = 1e4
#: A whole number's log probability is rounding alone, if it is this far above zero.
_IMPOSSIBLE = 1e-3


def log_prob(distribution: D.Distribution, labels: Tensor) -> Tensor:
    """The distribution's `log_prob`, or minus infinity where that cannot be right."""
    if own := entry_for(_OWN, distribution):
        return own(distribution, labels)
    logs = distribution.log_prob(labels)
    if support_of(distribution).is_discrete:
        return logs.masked_fill(logs > _IMPOSSIBLE, -math.inf)
    return logs


def _log_rising(start: Tensor, steps: Tensor | float) -> Tensor:
    """lgamma(`start` + `steps`) - lgamma(`start`)."""
    end = start + steps
    series = (end - 0.5) * (steps / start).log1p() + steps * (start.log() - 1)
    return (end.lgamma() - start.lgamma()).where(start < _LARGE, series - steps / start / end / 12)


def _negative_binomial(d: Any, y: Tensor) -> Tensor:
    count, logits = d.total_count.to(y), d.logits.to(y)
    ways = (_log_rising(count, y) - (y + 1).lgamma() + y * F.logsigmoid(logits)).where(y > 0, 0)
    return ways + count * F.logsigmoid(-logits)


def _student(d: Any, y: Tensor) -> Tensor:
    df, z = d.df.to(y), (y - d.loc) / d.scale
    peak = _log_rising(df / 2, 0.5) - (df * math.pi).log() / 2 - d.scale.log()
    return peak - (df + 1) / 2 * (z.square() / df).log1p()


def _mixture(d: Any, y: Tensor) -> Tensor:
    each = log_prob(d.component_distribution, y.unsqueeze(len(d.batch_shape)))
    return (each + d.mixture_distribution.logits).logsumexp(-1)


_OWN: dict[type, Callable[[Any, Tensor], Tensor]] = {
    D.MixtureSameFamily: _mixture,
    D.NegativeBinomial: _negative_binomial,
    D.StudentT: _student,
}
