"""The temperature and the variance at which a classifier scores best on held-out labels."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import softplus

from .._likelihood import Link
from .._likelihood.link import NEGLIGIBLE, below_likeliest, narrowed
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Log
from ..metrics import _binned, _calibration_error
from .held_out import Logits, level_of
from .search import Metric, least, least_of_unimodal

#: The range, in powers of ten, of the logits' mean variance. The floor prevents a collapse.
_FLOOR, _CEILING = -2.0, 4.0
#: The most by which the score may be worse than a temperature's alone. To keep to that, the floor
#: gives way as far as `_LOWEST`.
_SLACK, _LOWEST = 5e-5, -10.0
#: What a move of the temperature by a factor of e must gain in log likelihood. The variance is
#: preferred, since it also softens the probabilities far from the data, where there are no labels.
_MOVING = 2.0
#: Each label lets the temperature move by this much more, up to a factor of `_FARTHEST`.
_REACH, _FARTHEST = 0.25, 1000.0
#: Labels cannot show that fewer mistakes than this are to be expected among them.
_FEWEST_MISTAKES = 0.5
#: A logit this far below the largest is that of a masked class.
_MASKED = 5e3
#: Logits that are worked on at once, few enough to stay in a CPU's cache.
_AT_ONCE = 1 << 17
#: Up to this many classes, a CPU's vectors are better filled with labels than with classes.
_FEW_CLASSES = 32
#: The bins of confidence, as in `metrics.classification_ece`.
_BINS = 15
#: Gives some labels' losses, (1, labels), from a temperature and a factor on the variance.
_Losses = Callable[[float, float], Tensor]


def tuned(seen: Logits, metric: Metric, log: Log) -> tuple[float, float, float]:
    """Return the factor on the logits' variance, the temperature, and their score."""
    seen = _arranged(_possible(seen))
    level, count = (
        level_of(seen.variance.amax(1) * (seen.weights / seen.weights.mean())),
        _count(seen),
    )
    coldest, reach = _heats(seen)
    ceiling = min(_CEILING, math.log10(8 / math.pi * math.exp(2 * reach)))

    scored = partial(_ece, seen) if metric == "ece" else _nll_of(seen)

    @cache
    def score(heat: float, power: float) -> float:
        """`heat` is the temperature's logarithm, and 10^`power` the mean variance."""
        return scored(math.exp(heat), 10**power / level)

    search = least if metric == "ece" else least_of_unimodal
    alone = search(lambda heat: score(heat, -math.inf), coldest, reach)
    allowed = score(alone, -math.inf) + _SLACK

    def cost(point: np.ndarray) -> float:
        found = score(*point.tolist())
        return found + _MOVING * abs(point[0]) / count + (found > allowed) * (1 + _MOVING * reach)

    powers = np.linspace(_FLOOR, ceiling, 13)
    start = min((np.array([heat, power]) for heat in (alone, 0.0) for power in powers), key=cost)
    inward = np.where(start < [reach / 2, ceiling - 0.5], [0.2, 0.5], [-0.2, -0.5])
    options = {"xatol": 0.004, "fatol": 0.01 / count, "maxfev": 100}
    options["initial_simplex"] = np.vstack((start, start + np.diag(inward)))  # type: ignore[assignment]
    bounds = (coldest, reach), (_FLOOR, ceiling)
    heat, power = scipy.optimize.minimize(
        cost, start, method="Nelder-Mead", bounds=bounds, options=options
    ).x
    if score(heat, power) > allowed:
        heat, power = alone, _FLOOR
        while score(heat, power) > allowed and power > _LOWEST:
            power -= 0.5
    if power < _FLOOR + 0.05:
        remark = "the variance is at its floor, as more of it would not improve the probabilities"
        log.add("Calibrated", remark, floored=True)
    return float(10**power / level), math.exp(heat), score(heat, power)


def best_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature at which `logits` (M, C) give `labels` (M,) the greatest likelihood."""
    none, ones = logits.new_zeros(len(logits), 1), logits.new_ones(len(logits))
    seen = _arranged(_possible(Logits(logits, none, labels, ones)))
    nll = _nll_of(seen)
    return math.exp(least_of_unimodal(lambda heat: nll(math.exp(heat), 0), *_heats(seen)))


def _heats(seen: Logits) -> tuple[float, float]:
    """The least and the greatest logarithm of a temperature that these labels can support."""
    reach = math.log(min(1 + _REACH * _count(seen), _FARTHEST))
    if _mistakes(seen, -reach) >= _FEWEST_MISTAKES:
        return -reach, reach
    if _mistakes(seen, 0.0) <= _FEWEST_MISTAKES:
        return 0.0, reach
    return scipy.optimize.brentq(
        lambda at: _mistakes(seen, at) - _FEWEST_MISTAKES, -reach, 0, xtol=1e-3
    ), reach


def _possible(seen: Logits) -> Logits:
    """`seen`, without labels of masked classes, to which no temperature gives a probability."""
    if seen.output.shape[1] == 1:
        return seen
    masked = seen.output.amax(1) - seen.output.gather(1, seen.labels[:, None])[:, 0] > _MASKED
    if not (count := int(masked.sum())):
        return seen
    fault = f"{count:,} validation labels are of classes that the model masks"
    if masked.all():
        raise FastlinError(f"All {fault}. Check the labels.")
    warn(f"{fault}, and were left out. Check them.")
    return Logits(*(values[~masked] for values in seen))


def _arranged(seen: Logits) -> Logits:
    """`seen`, with a softmax's logits at most 0; and if they are few, with labels side by side.

    The weights sum to the number of equal ones that would tell as much.
    """
    output, variance, labels, weights = seen
    weights = weights / weights.max()
    weights = weights * (weights.sum() / weights.square().sum())
    if output.shape[1] > 1:
        output = output - output.amax(1, keepdim=True)
    if output.shape[1] <= _FEW_CLASSES:
        output, variance = output.T.contiguous().T, variance.T.contiguous().T
    return Logits(output, variance, labels, weights)


def _count(seen: Logits) -> float:
    """How many labels those that have been `_arranged` are worth."""
    return float(seen.weights.sum())


def _logits(seen: Logits, temperature: float, factor: float) -> Iterator[tuple[Tensor, ...]]:
    """The logits of `probs` at `factor` times the variance, the labels and their weights.

    They come a few at a time. The logits are (classes, labels), and each label's largest is 0.
    """
    link = Link(None if seen.output.shape[1] == 1 else 0, temperature)
    step = max(1, _AT_ONCE // seen.output.shape[1])
    for output, variance, *rest in zip(*(values.split(step) for values in seen), strict=True):
        logits = link.averaged(output.T, factor * variance.T) if factor else link.tempered(output.T)
        if link.axis is None:
            logits = torch.cat((-logits, logits)).clamp_max_(0)
        yield logits, *rest


def _ece(seen: Logits, temperature: float, factor: float) -> float:
    probs = torch.cat([logits.softmax(0).T for logits, *_ in _logits(seen, temperature, factor)])
    return _calibration_error(*_binned(probs, seen.labels, _BINS, seen.weights))


def _nll_of(seen: Logits) -> Callable[[float, float], float]:
    """The negative log likelihood of `probs`, given a temperature and a factor on the variance."""
    shares = seen.weights.double() / _count(seen)
    step = max(1, _AT_ONCE // seen.output.shape[1])
    pieces = zip(*(values.split(step) for values in (*seen[:3], shares)), strict=True)
    losses = _sigmoid_losses if seen.output.shape[1] == 1 else _softmax_losses
    parts = [(losses(output.T, var.T, labels[None]), own) for output, var, labels, own in pieces]
    return lambda *scales: sum(float(loss(*scales).double().mv(own)) for loss, own in parts)


def _sigmoid_losses(output: Tensor, variance: Tensor, labels: Tensor) -> _Losses:
    against = output * (1 - 2 * labels)
    return lambda temperature, factor: softplus(
        Link(None, temperature).averaged(against, factor * variance)
    )


def _log_total_(gaps: Tensor) -> Tensor:
    """The `logsumexp` of a zero and each column of `gaps`, which are overwritten."""
    odds = gaps.clamp_min_(NEGLIGIBLE).exp_()
    return (odds.sum(0, True) if odds.shape[0] > 1 else odds).add_(1).log_()


def _softmax_losses(output: Tensor, variance: Tensor, labels: Tensor) -> _Losses:
    """Whatever no scale changes is found once: the likeliest class, and the gaps below it."""
    gaps, place = below_likeliest(output, 0)
    wrong = (labels != place).to(output.dtype)
    shared = bool((variance == variance[:1]).all())  # as a last layer's classes have it
    own = variance[:1].clone() if shared else variance.gather(0, place)
    at_label = gaps.gather(0, labels) * wrong

    def losses(temperature: float, factor: float) -> Tensor:
        tempered, factor = gaps / temperature, factor / temperature**2
        if not factor:
            return _log_total_(tempered).sub_(at_label, alpha=1 / temperature)
        scaled = own * factor
        others, lead, together = narrowed(
            tempered, scaled if shared else variance * factor, scaled, 0
        )
        return _log_total_(together.sub_(lead)).addcmul_(lead.sub_(others.gather(0, labels)), wrong)

    return losses


def _mistakes(seen: Logits, heat: float) -> float:
    """The number of mistakes that the network itself expects, at the temperature exp(`heat`)."""
    parts = _logits(seen, math.exp(heat), 0)
    return sum(float(((1 - 1 / logits.exp().sum(0)) * w).sum()) for logits, _, w in parts)
