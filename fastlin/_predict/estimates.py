"""Variances that come from draws, where a row for each output would cost too much."""

import math

import scipy
from torch import Tensor

from .._forms import Form
from .._forms.form import MOST_LOGITS
from .._jacobian import Jacobian

#: With this many draws, 95% of variances are within a factor of 1.5, even if classes move together.
_FEWEST_DRAWS = 56
#: The fewest where nearly all the classes have their own rows.
_FEWEST_FOR_REST = 10
#: A small model takes up to `_MOST_DRAWS`, within `_DRAWN` entries in all. Each parameter counts as
#: one entry, and each output of an example as `_PER_OUTPUT`.
_MOST_DRAWS, _DRAWN, _PER_OUTPUT = 256, 1 << 23, 32
#: The least weight of a class's own estimate beside its position's mean.
_OWN = 0.3


def class_axis(form: Form, jacobian: Jacobian) -> int | None:
    """Return the axis of a classifier's classes, if it is known."""
    if form.distribution.has_targets:
        return None
    return 1 if jacobian.output.ndim == 2 else jacobian.info.class_axis


def draws_for(form: Form, output: Tensor, exact: int = 0) -> int:
    """Return how many draws to estimate from. The size of the batch does not affect it.

    If `exact` classes have their own rows and only a few are left, those take few draws, so that
    the cost does not jump.
    """
    rest = max(_FEWEST_FOR_REST, output.shape[1] - exact) if exact else _FEWEST_DRAWS
    fewest = min(rest, _FEWEST_DRAWS)
    cheap = _DRAWN // (form.subspace.n_params + _PER_OUTPUT * output[0].numel())
    return max(form.shard.samples, fewest, min(_MOST_DRAWS, cheap // 8 * 8))


def pooled(variance: Tensor, draws: int, axis: int | None = None) -> Tensor:
    """Estimate variances from `variance`, the mean squares of this many `draws`.

    They are raised until their inverses are unbiased, so that they err wide. Many classes then move
    toward their geometric mean, as far as their scatter could be chance. Autograd follows it.
    """
    variance = variance * (draws / (draws - 2))
    if axis is None or variance.shape[axis] <= MOST_LOGITS:
        return variance
    varies = variance > 0
    logs, count = variance.where(varies, 1).log(), varies.sum(axis, True).clamp_min(1)
    centre = logs.sum(axis, True) / count
    logs = (logs - centre) * varies
    chance, scatter = (
        float(scipy.special.polygamma(1, draws / 2)),
        logs.square().sum(axis, True) / count,
    )
    own = (1 - chance / scatter.clamp_min(chance)).clamp_min(_OWN)
    low = math.log(draws / 2) - float(scipy.special.digamma(draws / 2))  # a logarithm's bias
    return (centre + low + own * logs).exp() * varies


def contrasts(probabilities: Tensor, deviations: Tensor, axis: int) -> Tensor:
    """Sum over `deviations` (T, N, ...) their variance among the classes, by `probabilities`.

    While it is small, the mutual information is in proportion to it.
    """
    total = probabilities.new_zeros(())
    for one in deviations:
        centred = one - (probabilities * one).sum(axis, True)
        total = total + (probabilities * centred.square()).sum(axis, True)
    return total
