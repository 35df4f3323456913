"""The scales, and the conformal widths, that suit a regression's held-out labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from .. import metrics
from .._data import IGNORED, is_finite
from .._forms import Form
from .._likelihood import Conformal, OutputScales, TaskLikelihood, fits
from .._likelihood.conformal import FEWEST_EXAMPLES, has_own_row, largest_first
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Log
from .held_out import FEW_LABELS, Labels, level_of
from .search import Metric, least

#: What a move of the prior's variance by a factor of e must gain in log likelihood. Data near the
#: training data say little of the variance far from it, so lowering it also has a cost per label.
_RAISING, _LOWERING, _LOWERING_EACH = 0.25, 2.0, 0.002
#: The gain in log likelihood needed to move the noise's variance by a factor of e, either way.
_MOVING_NOISE = 4.0
_ROUNDS = 4
#: The logarithms of the factors that are tried, beside that of the greatest likelihood.
_STEPS = torch.linspace(-1, 1, 201, dtype=torch.float64, device="cpu")
#: A mean square error is clearly worse than the network's if it is two standard errors larger.
#: But always accept one that is 2% above the network's, and never one that is 40% above.
_CHANCE, _WORSE = 2.0, (0.02, 0.4)
#: A wild error's square is this many times the mean of the smaller ones, and this share of their
#: sum. Normal errors give one with this chance, and at most this share of the labels is wild.
_WILD, _WILD_SHARE, _WILD_CHANCE, _MOST_WILD = 36.0, 0.5, 1e-3, 0.05
#: Each label is scored at scales that were tuned without its fold. Past this many examples, its
#: own pull on them is too slight to matter.
_FOLDS, _MOST_FOLDED = 5, 2000


class _Choice(NamedTuple):
    """A candidate, the factor on its variances, and the share of its mean's move that is kept."""

    candidate: int
    factor: float
    shift: float
    #: Each output's factor on its deviations, if they differ.
    relative: Tensor | None

    def at(self, labels: Labels, noises: Tensor) -> tuple[Tensor, Tensor]:
        """The errors of `labels`, and their predictive variances, in the labels' own units."""
        errors, variances = (t[:, min(self.candidate, t.shape[1] - 1)] for t in labels[:2])
        variances = self.factor * (variances + noises[self.candidate] * labels.noises.square())
        gains = labels.gains * (1 if self.relative is None else self.relative[labels.outputs])
        return labels.residuals.lerp(errors, self.shift) * labels.gains, variances * gains.square()


def tuned(
    form: Form,
    likelihood: TaskLikelihood,
    labels: Labels,
    shape: tuple[int, ...] | None,
    metric: Metric,
    log: Log,
) -> tuple[Form, TaskLikelihood, float]:
    """Return the tuned form and likelihood, and their score. Each output in `shape` gets a gain."""
    weighted = likelihood.scales.plain_weight is not None
    weight = float(labels.noises.pow(-2).mean()) if weighted else 1.0
    level = level_of(labels.variances) * weight
    if likelihood.scales.names:  # which may be in any units
        level = level_of(labels.variances / labels.noises[:, None].square())
    noises = form.distribution.noises(level)
    ridges = (noises / form.distribution.fitted_scales.noise_std**2).log()
    if held_out := bool((~labels.repeats).sum() >= min(FEW_LABELS, len(labels.repeats))):
        if repeats := int(labels.repeats.sum()):
            labels = labels.at(~labels.repeats)
            log.add("Calibrated", f"{repeats:,} training labels were left out", repeats=repeats)
    else:
        remark = "these are training labels, so they may only raise the scales"
        log.add("Calibrated", remark, held_out=False)
    if shape is None:
        labels, shape = labels._replace(outputs=torch.zeros_like(labels.outputs)), ()
    outputs, fitted = math.prod(shape), likelihood.scales.fitted_shift
    shifts = {fitted, likelihood.scales.updated_shift if held_out else fitted}
    choose = partial(_chosen, noises, ridges, likelihood.scales, outputs, held_out, sorted(shifts))
    tame = _without_wild(labels, noises, ridges, outputs, fitted, log)
    if (choice := choose(tame)).shift < fitted:
        remark = f"the mean was worse than the network's, and keeps {choice.shift:.0%} of its move"
        log.add("Calibrated", remark, shift=choice.shift)
    scales, conformal = replace(likelihood.scales, shift=choice.shift), None

    error, variance = choice.at(tame, noises)
    score = metrics.gaussian_nll(torch.zeros_like(error), variance, error)
    if metric == "ece":

        def ece(power: float) -> float:
            return metrics.regression_ece(torch.zeros_like(error), variance * 10**power, error)

        power = least(ece, -2 if held_out else 0, 2)
        choice, score = choice._replace(factor=choice.factor * 10**power), ece(power)
    if held_out and (examples := len(labels.examples.unique())) >= FEWEST_EXAMPLES:
        scores = _scores(labels, tame, choice, choose, noises, outputs)
        conformal = Conformal.of(scores, labels.outputs, labels.examples, shape)
        log.add("Calibrated", f"intervals are conformal, by {examples:,} examples", conformal=True)
    if (relative := _sparing(choice, ridges, scales, tame)) is not None:
        before = scales.gain if scales.gain is not None and fits(scales.gain, (1, *shape)) else 1
        scales = replace(scales, gain=before * relative.view(shape))
    form = form.rescaled(choice.factor**0.5, float(choice.factor * noises[choice.candidate]) ** 0.5)
    return form, replace(likelihood, scales=scales, conformal=conformal), score


def _sparing(
    choice: _Choice, ridges: Tensor, scales: OutputScales, labels: Labels
) -> Tensor | None:
    """The `choice`'s relative factors, raised so that a name without `labels` keeps its noise."""
    if not scales.names or (relative := choice.relative) is None:
        return choice.relative
    counts = labels.outputs.bincount(minlength=len(relative))
    moved = choice.factor * ridges[choice.candidate].nan_to_num(posinf=0, neginf=0).exp()
    unseen = scales.pooled(relative, counts).isnan()
    return relative.where(~unseen, relative.maximum(moved.rsqrt()))


def _without_wild(
    labels: Labels, noises: Tensor, ridges: Tensor, outputs: int, shift: float, log: Log
) -> Labels:
    """`labels`, less the few that are far out both at the fit's noise and at the largest."""
    wild = torch.ones_like(labels.repeats)
    counts = labels.outputs.bincount(minlength=outputs)[:, None]
    marks = labels.outputs[labels.values == IGNORED].bincount(minlength=outputs)[:, None]
    # Few labels tell little of the others' spread, as Student's distribution allows.
    chance = torch.from_numpy(scipy.special.stdtrit(range(1, 64), _WILD_CHANCE / len(wild))) ** 2
    for candidate in int(ridges.abs().nan_to_num().argmin()), len(noises) - 1:
        errors, variances = _Choice(candidate, 1.0, shift, None).at(labels, noises)
        squares, ranks = largest_first(errors.square() / variances, labels.outputs, outputs)
        most = (_MOST_WILD * counts).ceil() + marks
        larger = torch.arange(1, min(int(most.max()) + 1, squares.shape[1]), device="cpu")
        sums, smaller = squares.flip(1).cumsum(1).flip(1)[:, larger], counts - larger
        ratio = chance[smaller.clamp(1, len(chance)) - 1].clamp_min(_WILD) / smaller
        far = squares[:, larger - 1] > sums * ratio.clamp_min(_WILD_SHARE)
        found = larger * (far & (larger <= most) & (sums > 0))
        wild &= ranks < torch.nn.functional.pad(found, (1, 0)).amax(1)[labels.outputs]
        if not wild.any():
            return labels
    count = int(wild.sum())
    worst = float(labels.values[wild][labels.residuals[wild].abs().argmax()])
    remark = f"{count:,} wild labels, such as {worst:.4g}, count toward intervals but not scales"
    log.add("Calibrated", remark, wild=count)
    if (labels.values[wild] == IGNORED).any():
        warn(
            f"some validation labels are {IGNORED}, far from the others, and widen the "
            "intervals. A regression reads that as a number: mark missing labels with NaN."
        )
    return labels.at(~wild)


def _scores(
    labels: Labels,
    tame: Labels,
    choice: _Choice,
    choose: Callable[[Labels], _Choice],
    noises: Tensor,
    outputs: int,
) -> Tensor:
    """Each label's error over its predictive deviation, as if `choice` had been made without it."""
    errors, variances = choice.at(labels, noises)
    scores, examples = errors.abs() / variances.sqrt(), labels.examples.unique()
    if len(examples) > _MOST_FOLDED:
        return scores
    own = has_own_row(labels.outputs, labels.examples, outputs)
    rows = labels.outputs.where(own[labels.outputs], outputs)
    folds, tame_folds = (torch.searchsorted(examples, t.examples) % _FOLDS for t in (labels, tame))
    for fold in range(_FOLDS):
        other = choose(tame.at(tame_folds != fold))
        errors, theirs = other.at(labels, noises)
        # A factor common to a row cancels in its widths, so the fold's own would only add noise.
        drift = (rows.bincount((variances / theirs).log()) / rows.bincount()).exp()[rows]
        scores = scores.where(folds != fold, errors.abs() / (theirs * drift).sqrt())
    return scores


def _chosen(
    noises: Tensor,
    ridges: Tensor,
    scales: OutputScales,
    outputs: int,
    held_out: bool,
    shifts: list[float],
    labels: Labels,
) -> _Choice:
    """The scales that suit `labels` best. Unless those are `held_out`, no scale falls.

    The mean keeps one of the `shifts` of its move, or less if all are worse than the network.
    """
    residuals, weights = labels.residuals, labels.noises.pow(-2)

    def squares_at(shift: float) -> Tensor:
        if shift == 1:
            return labels.errors.square()
        return residuals[:, None].lerp(labels.errors, shift).square_()

    each = {shift: squares_at(shift) for shift in shifts}
    shift = min(each, key=lambda at: float((weights @ each[at]).min())) if shifts[1:] else shifts[0]
    squares = each[shift]
    if not (allowed := _unharmed(squares, residuals.square(), weights)).any():
        misfits = weights @ squares
        allowed = misfits == misfits.min()
        moved = shift * (residuals - labels.errors[:, allowed][:, 0]) / labels.noises
        shift *= float(((residuals / labels.noises) @ moved / moved.square().sum()).clamp(0, 1))
        squares = squares_at(shift)
    variances = labels.variances.addcmul(labels.noises.square()[:, None], noises)
    ratios, relative = squares / variances, None
    best = partial(_best, len(ratios), variances.log_().mean(0), ridges)
    if not held_out:
        candidate, factor = best(ratios.mean(0), ridges >= ridges.max().clamp_max(0))
        return _Choice(candidate, max(factor, 1.0), shift, None)
    candidate, factor = best(ratios.mean(0), allowed)
    if outputs == 1 and not scales.names:
        return _Choice(candidate, factor, shift, None)
    counts = labels.outputs.bincount(minlength=outputs)
    for _ in range(_ROUNDS):  # the best noise and the outputs' scales affect each other
        sums = labels.outputs.bincount(ratios[:, candidate], outputs)
        if (found := scales.relative(sums / counts.clamp_min(1), counts)) is None:
            break
        relative, before = found, candidate
        shares = relative.double().pow(-2)[labels.outputs] / len(ratios)
        candidate, factor = best(shares @ ratios, allowed)
        if candidate == before:
            break
    return _Choice(candidate, factor, shift, relative)


def _unharmed(squares: Tensor, own: Tensor, weights: Tensor) -> Tensor:
    """Which candidates' squared errors (M, G) are not clearly worse than the network's `own`."""
    excess, level = (squares - own[:, None]).mul_(weights[:, None]), float(own @ weights) / len(own)
    mean = excess.mean(0)
    chance = _CHANCE / len(own) * excess.sub_(mean).square_().sum(0).sqrt_()
    return mean <= chance.clamp_(*(level * share for share in _WORSE))


def _best(
    count: int, logs: Tensor, ridges: Tensor, ratios: Tensor, allowed: Tensor
) -> tuple[int, float]:
    """The best `allowed` candidate, and the factor on its variances. The tensors are (G,).

    The likelihood picks it, since coverage alone is blind to accuracy. Over `count` labels, `logs`
    is the mean log variance, and `ratios` the mean of the squared errors over the variances.
    `ridges` are the logarithms of each one's over the fit's.
    """
    if not is_finite(best := ratios.log()):
        raise FastlinError(
            "The validation labels are predicted exactly, so no scale suits them. Pass held-out "
            "data with its true labels."
        )
    priors = best[:, None] + _STEPS
    costs = (priors + _STEPS.neg().exp_()).add_(logs[:, None]).mul_(count / 2)
    costs += torch.maximum(priors * _RAISING, priors * (-_LOWERING - _LOWERING_EACH * count))
    costs.add_((priors + ridges[:, None]).abs_().nan_to_num_(posinf=0), alpha=_MOVING_NOISE)
    costs.masked_fill_(~allowed[:, None], torch.inf)
    choice, place = divmod(int(costs.argmin()), len(_STEPS))
    return choice, math.exp(priors[choice, place])
