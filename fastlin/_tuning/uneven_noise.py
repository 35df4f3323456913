"""Finding how a regression's noise varies with the input, where the evidence is clear.

The log noise is a sum of ramps and of their products, as in Friedman's MARS. A term is added only
if its score test beats what the best of so many candidates would reach by chance. The errors are
taken to be Student's, so that a few large ones do not look like a noisy region.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._likelihood import NoiseProfile
from .._solvers.evidence import MEASURED, Errors, OutputEstimates
from .._solvers.validation import mean_square

#: The quantiles of a column at which a ramp may start or end, and the most that it spans.
_KNOTS, _SPAN = (0.0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1.0), 4
#: The most terms for one output, the most columns tried, and the fewest labels.
_TERMS, _COLUMNS, _FEWEST = 6, 16, 60
#: What a chi-square must have beyond the best by chance: for the first term, and for later ones.
_FIRST, _LATER = 10.0, -3.0
#: Student's degrees of freedom, and the precision of each weight's prior.
FREEDOM, _PRECISION = 6.0, 0.1
#: The variance of normal errors, over the square of the scale that Student's distribution finds.
VARIANCE = 1.25
#: The least noise variance, as a share of the mean.
_QUIETEST = 1e-3


class _Ramp(NamedTuple):
    place: int
    start: float
    slope: float


#: A ramp that is 1 everywhere, since no output comes near its start.
_FLAT = _Ramp(0, -1e30, 1e-29)


class Terms(NamedTuple):
    """One output's products of ramps, with their weights and the bounds of their sum."""

    pairs: list[tuple[_Ramp, _Ramp]]
    weights: list[float]
    bounds: tuple[float, float]


#: The arguments of `profile_of`, which can go to other ranks as JSON.
Uneven = tuple[list[Terms | None], tuple[int, ...], int]


def _values(columns: Tensor, ramps: Sequence[_Ramp]) -> Tensor:
    places, starts, slopes = columns.new_tensor(ramps).T
    return ((columns[:, places.long()] - starts) * slopes).clamp_(0, 1)


def _candidates(columns: Tensor, scores: Tensor) -> list[_Ramp]:
    """Ramps along the columns whose size, or distance from the middle, best tracks the `scores`."""
    centred = columns - columns.median(0).values
    both = torch.stack((centred, centred.abs()))
    tracking = torch.nn.functional.normalize(both - both.mean(1, keepdim=True), dim=1).mT @ scores
    places = tracking.abs().amax(0).topk(min(_COLUMNS, columns.shape[1])).indices.sort().values
    knots = columns[:, places].quantile(columns.new_tensor(_KNOTS), 0, interpolation="nearest")
    found = []
    for place, own in zip(places.tolist(), map(Tensor.tolist, knots.T), strict=True):
        own = sorted(set(own))
        for at, start in enumerate(own):
            found += [_Ramp(place, start, 1 / (end - start)) for end in own[at + 1 :][:_SPAN]]
    return found


def _scored(logs: Tensor, squares: Tensor, doubts: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's score for its log variance, and the share of that variance that is noise."""
    total = (noise := logs.exp()) + doubts
    return (FREEDOM + 1) * squares / (FREEDOM * total + squares) - 1, noise / total


def _refitted(basis: Tensor, weights: Tensor, squares: Tensor, doubts: Tensor) -> Tensor:
    """Fisher scoring for the weights of the log noise variance."""
    prior = _PRECISION * torch.eye(len(weights), dtype=basis.dtype, device="cpu")
    for _ in range(30):
        scores, shares = _scored(basis @ weights, squares, doubts)
        slopes = basis * shares[:, None]
        information = slopes.T @ slopes * (FREEDOM / (FREEDOM + 3)) + prior
        step = torch.linalg.solve(information, scores @ slopes - prior @ weights)
        weights = weights + step / step.abs().max().clamp_min(1)
        if step.abs().max() < 1e-2:
            break
    return weights


def _terms_of(sample: Errors, *, doubted: bool) -> Terms | None:
    """Fit one output's noise. If `doubted`, the posterior's variance covers the `doubts`."""
    columns, level = sample.columns, sample.errors.square().mean()
    if len(columns) < _FEWEST or not mean_square(sample.errors) > 0:
        return None
    squares, doubts = sample.errors.square() / level, sample.doubts / level * doubted
    pairs, basis = [(_FLAT, _FLAT)], torch.ones_like(squares)[:, None]
    weights = _refitted(basis, squares.new_zeros(1), squares, doubts)
    scores, shares = _scored(basis @ weights, squares, doubts)
    if not (ramps := _candidates(columns, scores)):
        return None
    values = _values(columns, ramps)
    for _ in range(_TERMS):
        # A ramp comes alone, or multiplies one that came alone, or that ramp's mirror image.
        alone = [ramp for ramp, other in pairs[1:] if other == _FLAT]
        parents = [_FLAT, *alone, *(_Ramp(p, at + 1 / slope, -slope) for p, at, slope in alone)]
        known = torch.linalg.qr(basis * shares[:, None]).Q
        left, factors = scores - known @ (scores @ known), _values(columns, parents).T * shares
        sizes = factors.square() @ values.square()
        novel = sizes - ((known.T * factors[:, None]) @ values).square().sum(1)
        tests = ((factors * left) @ values).square() / novel / left.square().mean()
        tests = tests.where(novel > 1e-3 * sizes + 1, 0) / sample.shared
        chance = 2 * math.log(tests.numel() * max(1, columns.shape[1] / _COLUMNS))
        if not tests.max() > chance + (_LATER if pairs[1:] else _FIRST):
            break
        parent, ramp = divmod(int(tests.argmax()), len(ramps))
        pairs.append((ramps[ramp], parents[parent]))
        basis = torch.cat((basis, _values(columns, pairs[-1]).prod(1, keepdim=True)), 1)
        weights = _refitted(basis, torch.cat((weights, weights.new_zeros(1))), squares, doubts)
        scores, shares = _scored(basis @ weights, squares, doubts)
    if not pairs[1:]:
        return None
    # The factors multiply the noise that the fit will find. That is at least the residual.
    residual = float(sample.residuals.square().mean() / level)
    even = max(mean_square(sample.errors) / float(level), min(1, residual))
    weights[0] += math.log(VARIANCE / max(even - float(doubts.median()), even / 3))
    # It also stands for errors that the sample cannot show, so on average it must not fall.
    weights[0] -= (basis @ weights).exp().mean().log().clamp_max(0)
    low, high = (basis @ weights).aminmax()
    quietest = _QUIETEST if doubted else (sample.doubts.median() / level).clamp(_QUIETEST, 1)
    # The posterior's doubt is that of even noise, so it may hide all the noise in a quiet region.
    quiet = (logs := basis @ weights) <= logs.quantile(0.3)
    quietest = max(quietest, float(squares[quiet].median() / even / 2))
    high = high.minimum((squares.topk(3).values.mean() / even).log())
    bounds = max(float(low), math.log(quietest)) / 2, max(float(high), 0) / 2
    return Terms(pairs, (weights / 2).tolist(), bounds)


def uneven_noise(found: OutputEstimates, samples: list[Errors], *, doubted: bool) -> Uneven | None:
    """Each output's uneven noise; or if they are too many to measure, what they have in common."""
    if not doubted:  # the mean stays near the network's output, whose residuals may show its errors
        samples = [
            one if one.misfit < 1 / 2 else one._replace(errors=one.residuals, doubts=0 * one.doubts)
            for one in samples
            if one.misfit < 2
        ]
    if len({sample.columns.shape[1] for sample in samples}) != 1:
        return None
    width, shape = samples[0].columns.shape[1], found.shape
    each: list[Terms | None] = [None] * math.prod(shape)
    if len(each) > MEASURED:
        scaled = []
        for sample in samples:
            unit = sample.errors.square().mean().clamp_min(1e-300)
            scaled.append((sample.errors / unit**0.5, sample.doubts / unit, sample.columns))
        errors, doubts, columns = map(torch.cat, zip(*scaled, strict=True))
        shared = len(samples) * max(sample.shared for sample in samples)
        pooled = Errors(0, errors, doubts, columns, shared, errors, 1.0, errors**0, 0.0)
        each, shape, samples = [None], (), [pooled]
    for sample in samples:
        each[sample.output] = _terms_of(sample, doubted=doubted)
    return (each, shape, width) if any(each) else None


def profile_of(each: Sequence[Terms | None], shape: Sequence[int], columns: int) -> NoiseProfile:
    """Join the `Terms` of each output in `shape`, which may have come through JSON."""
    found = {at: Terms(*terms) for at, terms in enumerate(each) if terms}
    pairs = [pair for terms in found.values() for pair in terms.pairs]
    ramps = torch.tensor(pairs, dtype=torch.float64, device="cpu").permute(2, 1, 0).flatten(1)
    weights, done = ramps.new_zeros(len(each), len(pairs) + 2), 0
    for at, terms in found.items():
        weights[at, done : (done := done + len(terms.pairs))] = ramps.new_tensor(terms.weights)
        weights[at, -2:] = ramps.new_tensor(terms.bounds)
    layout = ramps.new_zeros(columns)
    return NoiseProfile(ramps[0].long(), ramps[1:].clone(), weights.view(*shape, -1), layout)
