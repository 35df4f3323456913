"""One output's scales, and how far its mean may move, from its kernel on a sample of the labels.

A network that fits its training data leaves no residual to tell its noise by. But its linearisation
about zero weights has the targets t = y - f + J theta, and how well those can be predicted from one
another does not depend on how far the training went. Their mean has a flat prior.

Copies are dropped. The evidence of t, and its errors on single rows that are held out, then give
the scales. But where the noise is shared within blocks of rows, single rows look easy to predict,
so held-out blocks choose the scales. Blocks also decide how much of its move the mean keeps.

Where the rows have weights, whose mean is one, every residual and error is times the root of its
weight. The variances are then those of a row of weight one.
"""

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from .._likelihood.example_weights import weighted_variance
from .left_out import LeftOut, Processes, originals, serial_order, submatrix

#: The fewest labels of which some can be held out.
_TOO_FEW = 4
#: With fewer, the prior's variance over the error, since a label removes most of it everywhere.
_FEW_PRIOR = 4.0
#: The share of the error with one row of each group that remains with all their rows.
_ONE_OF_EACH = 0.8
#: The mean number of a row's copies, itself included, at which they matter to the fit.
_MANY_COPIES = 1.3
#: The noise's variance is at least the residual's, or this share of the leave-one-out error.
_LEAST_SHARE = 0.1
#: Leave-one-out may raise the prior's variance by this factor. More lets the mean swing too far.
_MOST_RAISED = 2.0
#: The prior explains at least this share of the labels' variance, even if they look like noise.
_LEAST_SIGNAL = 0.25
#: The error's excess over the training residual falls as this power of the labels. The sample's
#: own learning curve is steeper, and far too steep for a network that has learnt its noise.
_LEARNING = 0.3
#: The most that is added to that power where the labels are all but noiseless: their error is below
#: this share of their variance, and leave-one-out finds it smaller still.
_QUICKER, _NOISELESS = 0.7, 0.06
#: The kernel was trained on the labels that are left out. So the error of a network that has
#: learnt its noise is larger than theirs, by up to this share. But jittered copies smooth it,
#: and its error is smaller than that of the one row of each that is kept.
_LEAK, _LEAK_OF_JITTER = 0.25, -0.15
#: The number of blocks that test the ridge, and that test the mean's move.
_COARSE, _FINE = 16, 48
#: The gain in twice the log likelihood of a label at which the blocks' ridge is taken.
_DEPENDENT = 0.1
#: The share by which the move may raise the network's squared error on held-out blocks; and
#: that where they share their noise, which leaves few of them to judge by.
_HARM, _DEPENDENT_HARM = 0.1, 0.01


class Labelled(NamedTuple):
    """For each of M rows: the network's residual, the target t, the label and the input."""

    #: These two are times the `roots` of the rows' weights.
    residuals: Tensor
    targets: Tensor
    labels: Tensor
    roots: Tensor
    columns: Tensor

    def at(self, rows: Tensor) -> "Labelled":
        return Labelled(*(values[rows] for values in self))

    def variance(self) -> Tensor:
        """The labels' variance, by their weights."""
        return weighted_variance(self.labels, self.roots.square())

    def level(self, kernel: Tensor) -> Tensor:
        """The mean of the rows' squared norms, by their weights."""
        return kernel.diagonal() @ self.roots.square() / self.roots.square().sum()


class Given(NamedTuple):
    """The variances that the user has fixed."""

    prior: float | None = None
    noise: float | None = None
    #: Each named output's factor on the noise's standard deviation.
    factors: Tensor | float = 1.0


class Variances(NamedTuple):
    prior: float
    noise: float
    #: The mean square error on new data, which the noise is a part of.
    error: float
    #: The least variance that the posterior may give a typical label that is left out.
    typical: float


class Validated(NamedTuple):
    variances: Variances
    #: The share of the mean's move that the held-out blocks support.
    shift: float
    #: Whether rows in a block share their noise.
    dependent: bool
    #: The rows that were used; and for each, an error like a new label's, and the part of that
    #: error's variance that is not noise.
    rows: Tensor
    errors: Tensor
    doubts: Tensor
    #: What the network leaves of the fitted labels, and what the whole of the move would: (2, M).
    left: Tensor
    #: Whether single rows can judge the noise, as there are no copies, subjects or shared noise.
    plain: bool = True
    #: Each row's error and doubt when it is left out, (2, M), however little the network overfits.
    unseen: Tensor | None = None

    def at_shift(self, shift: float) -> Variances:
        """The variances, with a noise that covers what this share of the mean's move leaves."""
        prior, noise, error, typical = self.variances
        noise = max(noise, mean_square(self.left[0].lerp(self.left[1], shift)))
        return Variances(prior, noise, max(error, noise), typical)


def _costs(errors: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Twice a held-out label's negative log likelihood at each ridge, and the prior that suits."""
    priors = (errors.square() / variances).mean(1).clamp_min(1e-300)
    return priors.log() + variances.log().mean(1), priors


def mean_square(errors: Tensor) -> float:
    """The mean square, less what a few huge errors add, since no interval is meant to hold them."""
    most = errors.abs().quantile(0.9, interpolation="higher") / float(scipy.special.ndtri(0.95))
    return float(errors.square().mean().minimum(1.3 * most**2))


def _by_rows(process: LeftOut, targets: Tensor) -> tuple[Variances, Tensor, Tensor]:
    """The larger of the evidence's variances and leave-one-out's; and the rows' errors and doubts.

    Either alone is far too small on some data that the other gets right.
    """
    (evident, prior), (errors, variances) = process.evidence(targets), process.rows(targets)
    costs, priors = _costs(errors, variances)
    best, ridges = costs.argmin(), process.ridges
    noise = max(prior * ridges[evident], (priors * ridges)[best])
    errors, variances = errors[evident], prior * variances[evident]
    found = Variances(
        prior=float(priors[best].clamp(prior, _MOST_RAISED * prior)),
        noise=float(noise),
        error=max(mean_square(errors), float(variances.median())),
        typical=float(1 / variances.reciprocal().mean()),
    )
    return found, errors, (variances - prior * ridges[evident]).clamp_min(0)


def _by_blocks(
    process: LeftOut, data: Labelled, by_rows: Variances, groups: int | None
) -> Variances | None:
    """The variances that suit held-out blocks, if those show that the rows share their noise.

    Then a row that is left out is predicted about as well as the network was trained to, yet the
    blocks need a far larger ridge. A network that has missed real structure differs, in that small
    blocks of its residual can be predicted.
    """
    residual, ridge = mean_square(data.residuals), by_rows.noise / by_rows.prior
    if residual < 0.6 * by_rows.error or len(data.targets) <= _FINE:
        return None
    ridges = process.ridges.new_tensor([1, 10, 1000]) * ridge

    def left(count: int) -> float:
        errors, _ = process.blocks(data.residuals, ridges[:1], count)
        return float(errors.square().mean()) / residual

    costs, _ = _costs(*process.blocks(data.targets, ridges, _COARSE))
    # Or the residual has a structure, or a serial one, that does not carry from block to block.
    local = residual > 1.5 * by_rows.error and left(_COARSE) > 2
    local |= process.order is not None and left(_COARSE) > 0.85
    if (costs[0] - costs.min() < _DEPENDENT / 2 and not local) or left(_FINE) < 1 / 4:
        return None
    ridges = process.ridges[process.ridges > 4 * ridge].flip(0)[::12]
    if not len(ridges):
        return None
    larger, priors = _costs(*process.blocks(data.targets, ridges, _COARSE))
    if costs[0] - larger[best := larger.argmin()] < _DEPENDENT and not local:
        return None
    errors = [process.blocks(data.targets, ridges[best, None], n)[0] for n in (_COARSE, _FINE)]
    error = max(residual, mean_square(torch.cat(errors)))
    # Without groups, a block's error beyond that is the doubt that the posterior has there anyway.
    error = (1 + _LEAK) * (error if groups else min(error, 3 * residual))
    # That ridge counts rows that share their noise as one, so its prior is too small by as much.
    sums = torch.stack([data.residuals[at].sum() for at in process.members(_FINE)])
    prior = priors[best] * (sums.square().sum() / data.residuals.square().sum()).clamp_min(1)
    found = Variances(min(float(prior), by_rows.prior), error, error, 0.0)
    return _shared_out(process, found._replace(noise=residual), groups) if groups else found


def _for_groups(
    process: LeftOut, targets: Tensor, found: Variances, count: int
) -> tuple[float, float]:
    """The prior that covers a new group, and its error, where the network has learnt each by heart.

    Its kernel predicts the groups that it was trained on too well, but not from one row of each.
    """
    firsts = torch.stack([rows[0] for rows in process.members(count)])
    apart = LeftOut(process.kernel[firsts[:, None], firsts], process.roots[firsts])
    error = _by_rows(apart, targets[firsts])[0].error
    if error < 4 * found.error:
        return found.prior, 0.0
    doubt = float(process.doubts(targets.new_tensor([found.noise / found.prior]), count))
    return max(found.prior, _ONE_OF_EACH * error / doubt), _ONE_OF_EACH * error


def inflation(labels: int) -> float:
    """The factor that makes a normal 90% interval as wide as Student's, for this many labels."""
    return float(scipy.special.stdtrit(max(2, labels - 2), 0.95) / scipy.special.ndtri(0.95)) ** 2


def _supported(process: LeftOut, residuals: Tensor, ridge: float, harm: float, count: int) -> float:
    """The largest share of the move that adds at most `harm` to the error on held-out blocks."""
    errors = process.blocks(residuals, residuals.new_tensor([ridge]), count)[0][0]
    return supported_share(residuals, errors, harm)


def supported_share(residuals: Tensor, errors: Tensor, harm: float) -> float:
    """`_supported`, given the `errors` that the whole move leaves of held-out `residuals`."""
    moves = residuals - errors
    gains, size = moves * residuals, float(moves.square().mean())
    gain = float(
        gains.mean() - gains.std(correction=int(len(gains) > 1)) / len(gains) ** 0.5
    )  # less what may be chance
    return min(1.0, (gain + (gain**2 + harm * size) ** 0.5) / size) if size else 1.0


def _shared_out(process: LeftOut, found: Variances, count: int, unseen: float = 1) -> Variances:
    """Raise the noise until it and a held-out block's variance make up the error.

    The fit will have `unseen` times as many rows in each of the `count` blocks.
    """
    low = min(max(found.noise, found.error / 100), found.error)
    noises = low * (found.error / low) ** torch.linspace(0, 1, 8, dtype=torch.float64, device="cpu")
    totals = noises + found.prior * process.doubts(noises / found.prior / unseen, count)
    return found._replace(noise=max(found.noise, float(np.interp(found.error, totals, noises))))


def _from_spread(kernel: Tensor, data: Labelled) -> Validated | None:
    """With too few labels to hold any out, a new one may be as far off as they are apart."""
    labels, count = data.labels, len(data.labels)
    spread = float(data.variance() if count > 1 else labels.square().sum())
    if not (count and (error := max(spread, float(data.residuals.square().mean())))):
        return None
    error *= inflation(count) * (1 + 1 / count)
    prior = max(_FEW_PRIOR * error, float(data.targets.square().mean())) / data.level(kernel)
    found, none = Variances(float(prior), error / 4, error, 0.0), labels[:0]
    return Validated(found, 1.0, False, none.long(), none, none, data.residuals.expand(2, -1))


def _learning(error: float, errors: Tensor, data: Labelled) -> float:
    """The power at which the `error` falls with more labels, given their left-out `errors`."""
    noiseless = float((2 - error / (_NOISELESS * data.variance())).clamp(0, 1))
    return _LEARNING + _QUICKER * noiseless * max(0, 1 - mean_square(errors) / error)


def leaked(residual: float, error: float, leak: float = _LEAK) -> float:
    """The factor on a held-out `error`, for the network's having been trained on those labels."""
    return 1 + leak * max(0, 1 - 2 * residual / error)


def harmless(error: float, errors: Tensor, residuals: Tensor, share: float = _HARM) -> float:
    """What the mean's move may add to a mean square `error`: a `share` of it.

    Mistaken labels that are too small to be outliers must not add to that.
    """
    usual = float(
        torch.stack((errors, residuals)).abs().median(1).values.max() / scipy.special.ndtri(0.75)
    )
    return share * min(error, 2 * usual**2)


def _for_all(found: Variances, residual: float, labels: int, left: float, leak: float) -> Variances:
    """Go from a sample of `labels` to all, whose error has `left` of its excess over `residual`."""
    prior, noise, error, typical = (inflation(labels) * value for value in found)
    noise, least = max(noise, min(residual, _LEAST_SHARE * error)), min(residual, error)
    least *= min(1, error / max(residual, 1e-300))  # a network that underfits shows no floor
    change = (least + (error - least) * left) / error
    change *= leaked(residual, error, leak)
    return Variances(prior, min(noise, change * error), change * error, change * typical)


def validate(
    kernel: Tensor, data: Labelled, growth: float, given: Given, processes: Processes
) -> Validated | None:
    """Choose the scales for `growth` times as many labels as these. None if these say nothing."""
    rows = originals(kernel, data.labels).nonzero()[:, 0]
    own, distinct = submatrix(kernel, rows), data.at(rows)
    if len(rows) < _TOO_FEW:
        return _from_spread(own, distinct) if len(rows) > 1 or len(kernel) == 1 else None
    if (own[0] == own[0, 0]).all() or not (distinct.targets / distinct.roots).var() > 0:
        return None
    # The sample holds only one in `growth` of each row's copies.
    copies = int(kernel.diagonal().count_nonzero()) / len(rows)
    unseen = (1 + (copies - 1) * growth) / copies
    process, residual = processes.of(own, distinct.roots), mean_square(distinct.residuals)
    found, errors, doubts = _by_rows(process, distinct.targets)
    count, by_rows, apart = process.groups, found, torch.stack((errors, doubts))
    subjects = count is not None and process.are_subjects(count, distinct.columns)
    order, blocked = serial_order(distinct.residuals, distinct.columns), process
    if order is not None and not subjects:
        blocked = process.along(order)
    if blocked is process or not (dependent := _by_blocks(blocked, distinct, found, None)):
        blocked, dependent = process, _by_blocks(process, distinct, found, count)
    if dependent:
        found, errors, doubts, unseen = dependent, distinct.residuals, 0 * doubts, growth
    else:
        inputs = len(kernel.diagonal().log().round(decimals=5).unique())
        leak = _LEAK if copies < _MANY_COPIES else _LEAK_OF_JITTER * (inputs > 1.1 * len(rows))
        left = (growth / unseen) ** -_learning(found.error, errors, distinct)
        found = _for_all(found, residual, len(rows), left, leak)
    if count and (subjects or residual < 0.7 * by_rows.error):
        prior, error = _for_groups(process, distinct.targets, by_rows, count)
        found = found if dependent else found._replace(prior=max(found.prior, prior))
        if subjects and error > found.error:
            found = _shared_out(process, found._replace(error=error), count)
    least = _LEAST_SIGNAL * float(distinct.variance() / distinct.level(own))
    typical = found.typical * (copies * unseen < _MANY_COPIES)
    found, residuals = found._replace(prior=max(found.prior, least)), distinct.residuals
    if copies >= _MANY_COPIES:  # the fit takes them for new evidence, which the noise makes up for
        blocked, residuals = processes.of(kernel, data.roots), data.residuals
        found = _shared_out(blocked, found, len(rows), unseen)

    prior, noise, error, _ = found
    ridge = (noise if given.noise is None else given.noise) / (given.prior or prior) / unseen
    ridge = max(ridge, float(process.ridges[0]))
    allowed = _DEPENDENT_HARM if dependent else _HARM
    harm = harmless(max(error, residual), errors, distinct.residuals, allowed)
    counts = (_FINE, _COARSE, _TOO_FEW) if dependent else (_FINE,)
    shift = min(_supported(blocked, residuals, ridge, harm, min(n, len(rows))) for n in counts)
    if given.noise is not None:  # which cannot rise to cover what the mean leaves
        shift = max(shift, 1 - (given.noise / max(residual, 1e-300)) ** 0.5)
    if distinct.residuals.square().mean() > error / 2:  # the network has not learnt its noise
        share = shift * (residual > by_rows.error)
        errors, doubts = distinct.residuals.lerp(errors, share), doubts / growth
    found = found._replace(typical=min(error, typical))
    ends = torch.stack((residuals, blocked.misfits(residuals, ridge)))
    # Graphs have no columns, and their groups are mostly their sizes, which new ones will share.
    plain = not (dependent or (subjects and distinct.columns.numel())) and copies < _MANY_COPIES
    return Validated(found, shift, bool(dependent), rows, errors, doubts, ends, plain, apart)
