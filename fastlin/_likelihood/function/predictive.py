"""The predictive distribution: the likelihood, averaged over the posterior of the outputs.

The average is by a fixed rule. An example takes a finer one only if the rule before it shows that
the posterior is wide beside the noise, so no result depends on the other examples.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributions as D

from ..._runtime.errors import FastlinError
from ..._runtime.scratch import at_once, piece_on
from .calling import Function, called, evaluating, stated, valid, widest
from .cumulative import Range, cdf
from .densities import log_prob
from .quadrature import moments, sobol_scores
from .quantiles import quantiles

#: For one output: each grid's step and half its points. For more: each rule's points.
_GRIDS, _POINTS = ((1.0, 5), (0.25, 24), (1 / 12, 114)), (32, 256, 1024)
#: The share of a statistic's variance that may be the posterior's, under all but the last rule.
_RESOLVED = (0.1, 0.45), (0.03, 0.3)
#: Entries of the outputs that are drawn at once.
_PIECE = 1 << 19
#: Past this many outputs, as in a segmentation, probabilities take the coarsest rule.
_MANY = 1 << 12
#: A moment that is undefined at points of less weight than this is left out there.
_NEGLIGIBLE = 1e-4


class Rule(NamedTuple):
    """Points (Q, d) and weights (Q,) that stand for a standard normal."""

    scores: Tensor
    weights: Tensor


@functools.lru_cache(16)
def _rule(size: int, fineness: int) -> Rule:
    if size == 1:
        step, half = _GRIDS[fineness]
        scores = step * torch.arange(-half, half + 1, dtype=torch.float64, device="cpu")
        return Rule(scores[:, None], (-scores.square() / 2).softmax(0))
    wider = 1 + (3 + 2 * fineness) / size**2  # a few outputs can afford points in their tails
    scores = sobol_scores(max(_POINTS[fineness], 4 * size), size) * wider**0.5
    weights = (scores.square().sum(1) * (1 / wider - 1) / 2).softmax(0)
    values, basis = torch.linalg.eigh(scores.T * weights @ scores)
    return Rule(scores @ (basis * values.rsqrt() @ basis.T), weights)


#: From some examples' numbers and a rule: results (n, ...), and each example's unresolved share.
Statistic = Callable[[Tensor, Rule], tuple[Tensor, Tensor]]


class Predictive:
    """The labels' distribution where the outputs are `output` + `roots` z, for a normal z.

    `roots` is (*output.shape, d). Only outputs that share a label need have their true covariance.
    """

    def __init__(self, function: Function, output: Tensor, roots: Tensor) -> None:
        self._function, self._like = function, output.new_empty(0)
        self._output = widest(output).reshape(len(output), -1)
        self._roots = widest(roots).reshape(*self._output.shape, -1)
        self._shape, self._follows = output.shape, torch.is_grad_enabled() and roots.requires_grad
        with evaluating(output.device, grad=False):
            self.typical = called(function, widest(output[[0, 0]]), output.dtype)
            # Another family may take a hundred labels or more for each moment.
            plain = stated(self.typical, "variance") is not None
        self._most = at_once(piece_on(output.device, _PIECE), 256) // (1 if plain else 16)

    def _points(self, at: Tensor, scores: Tensor) -> Tensor:
        """The outputs (q, n, M) at q `scores`."""
        return self._output[at] + (self._roots[at] @ scores.to(self._output).T).movedim(-1, 0)

    def _drawn(
        self, at: Tensor, rule: Rule, points: Tensor | None = None
    ) -> Iterator[tuple[D.Distribution, Tensor]]:
        """Distributions at q points at a time, and weights (q, n, B) for their B batch entries.

        A point at which the parameters are out of range has no weight. The rule's `points` may be
        given, if they are one piece.
        """
        step = max(1, int(self._most) // (len(at) * self._output.shape[1]))
        output = self._output
        for scores, weights in zip(*(part.to(output).split(step) for part in rule), strict=True):
            drawn = self._points(at, scores) if points is None else points
            found = called(self._function, drawn.reshape(-1, *self._shape[1:]), self._like.dtype)
            good = valid(found).to(output.device).reshape(len(scores), len(at), -1)
            yield found, weights[:, None, None] * good

    def _averages(
        self,
        at: Tensor,
        rule: Rule,
        values: Callable[[D.Distribution, int], list[Tensor]],
        points: Tensor | None = None,
    ) -> Tensor:
        """The averages (R, n, S) of R `values`, which take a distribution and its q points."""
        sums = mass = lost = self._output.new_zeros(())
        for distribution, weights in self._drawn(at, rule, points):
            found = torch.stack(values(distribution, len(weights)))
            found, weights = found.reshape(len(found), *weights.shape, -1), weights[..., None]
            usable = found.isfinite()
            sums = sums + (found.where(usable, 0) * weights).sum(1)
            mass, lost = mass + weights.sum(0), lost + (weights * ~usable).sum(1)
        averages = sums / (mass - lost)
        return averages.where(lost <= _NEGLIGIBLE * mass, math.inf).flatten(2)

    def _refined(self, statistic: Statistic, rules: range = range(3)) -> Tensor:
        """Each example's `statistic`, by the coarsest of the `rules` that resolves it."""
        size, device = self._roots.shape[-1], self._output.device
        at, found = torch.arange(len(self._output), device=device), None
        for fineness in rules:
            rule = _rule(size, fineness)
            step = max(1, int(self._most) // (len(rule.weights) * self._output.shape[1]))
            parts = [statistic(some, rule) for some in at.split(step)]
            values, shares = (torch.cat(each) for each in zip(*parts, strict=True))
            found = values if found is None else found.index_copy(0, at, values)
            finest = 2 * len(rule.weights) > len(_rule(size, rules[-1]).weights)
            if finest or not len(at := at[shares > _RESOLVED[size > 1][fineness]]):
                break
        assert found is not None
        return found

    def _as_labels(self, values: Tensor, *more: int) -> Tensor:
        first, *rest = self.typical.batch_shape + self.typical.event_shape
        return values.reshape(first // 2 * len(values), *rest, *more).to(self._like)

    def probs(self) -> Tensor:
        """A Categorical's or a Bernoulli's mean probabilities."""

        def statistic(at: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
            if several:
                mean = self._averages(at, rule, lambda d, _: [d.probs])[0]  # type: ignore[attr-defined]
                return mean, mean[:, 0]
            mean, square = self._averages(at, rule, lambda d, _: [d.probs, d.probs**2])  # type: ignore[attr-defined]
            return mean, _largest((square - mean**2) / mean.minimum(1 - mean) ** 2 / 4)

        several, typical = self._roots.shape[-1] > 1, self.typical
        with evaluating(self._like.device, grad=self._follows):
            fineness = int(self._output.shape[1] <= _MANY)
            found = self._refined(statistic, range(fineness, fineness + 1) if several else range(3))
        classes = typical.param_shape[-1:] if isinstance(typical, D.Categorical) else ()
        return self._as_labels(found, *classes)

    def moments(self) -> tuple[Tensor, Tensor]:
        """A new label's mean and variance. They are infinite if the distribution has none."""
        if isinstance(self.typical, D.Categorical):
            raise FastlinError("A Categorical's classes have no mean or variance. Use probs.")
        like = self._output.new_empty(0)

        def statistic(at: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
            origin = Rule(0 * rule.scores[:1], torch.ones_like(rule.weights[:1]))
            centre = self._averages(at, origin, lambda d, _: [moments(d, like)[0]])[0].detach()
            centre = centre.nan_to_num(0, 0, 0)

            def values(d: D.Distribution, points: int) -> list[Tensor]:
                move, noise = (t.reshape(points, *centre.shape) for t in moments(d, like))
                return [move - centre, (move - centre).square(), noise.to(centre), noise.square()]

            move, square, noise, fourth = self._averages(at, rule, values)
            total = (square - move.square()).clamp_min(0).nan_to_num(math.inf, math.inf) + noise
            shares = (1 - noise / total).maximum(fourth / noise.square() - 1)
            return torch.stack((centre + move, total), 1), _largest(shares)

        with evaluating(self._like.device, grad=self._follows):
            mean, variance = self._refined(statistic).unbind(1)
        return self._as_labels(mean.where(mean.isfinite(), math.nan)), self._as_labels(variance)

    def quantile(self, level: float) -> Tensor:
        """The least value that each entry of a new label stays within, with probability `level`."""
        span, typical = Range.of(self.typical), self.typical
        score = float(torch.special.ndtri(torch.tensor(level, dtype=torch.float64)))
        entries = (typical.batch_shape + typical.event_shape).numel() // 2

        def statistic(at: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
            shares = self._output.new_zeros(len(at), entries)
            one_piece = len(rule.weights) * len(at) * self._output.shape[1] <= self._most
            kept = self._points(at, rule.scores) if one_piece else None

            def averaged(some: Tensor, labels: Tensor) -> Tensor:
                def values(d: D.Distribution, points: int) -> list[Tensor]:
                    each = labels.expand(points, -1, -1).reshape(d.batch_shape + d.event_shape)
                    return [(below := cdf(d, each).to(each)), below.square()]

                own = None if kept is None else kept[:, some]
                mean, square = self._averages(at[some], rule, values, own)
                share = (square - mean.square()) / (mean * (1 - mean)).clamp_min(1e-12)
                shares[some] = share
                return mean.where(mean.isfinite(), math.nan)

            centre, scale = self._guess(at, span)
            start = span.free(known[at])
            start = start.where(start.isfinite(), centre + score * scale)
            known[at] = quantiles(averaged, level, span, start, scale)
            return known[at], _largest(shares)

        with evaluating(self._like.device, grad=False):
            known = self._output.new_full((len(self._output), entries), math.nan)
            found = self._as_labels(self._refined(statistic))
        # Rounding to the output's dtype must not reach an open end of the support.
        positive = span.low == 0 and not span.whole
        return found.clamp_min(torch.finfo(found.dtype).tiny) if positive else found + 0.0

    def _guess(self, at: Tensor, span: Range) -> tuple[Tensor, Tensor]:
        """Roughly where the labels lie and how widely, in the coordinate of `span.free`."""

        def values(d: D.Distribution, _: int) -> list[Tensor]:
            shape, found = d.batch_shape + d.event_shape, []
            for moment, parameter, otherwise in ("mean", "loc", 0.5), ("stddev", "scale", 1.0):
                rough = getattr(d, parameter, None) if span.low == -math.inf else None
                rough = self._output.new_tensor(otherwise) if rough is None else rough
                own = stated(d, moment)
                found.append(
                    (rough if own is None else own.where(own.isfinite(), rough)).expand(shape)
                )
            mean, std = (part.to(self._output) for part in found)
            centre = span.free(mean)
            slope = (span.free(mean + 1e-3 * std) - centre) * 1e3
            return [
                centre,
                centre.square(),
                slope.square().clamp_max(4 if span.low > -math.inf else math.inf),
            ]

        centre, square, noise = self._averages(at, _rule(self._roots.shape[-1], 0), values)
        scale = ((square - centre.square()).clamp_min(0) + noise).sqrt()
        return centre.nan_to_num(0, 0, 0), scale.nan_to_num(1, 1, 1).clamp_min(1e-12)

    def log_probabilities(self, labels: Tensor) -> Tensor:
        """Those of the `labels` (N, ...), for each of an example's B batch entries: (N, B)."""
        labels = labels.reshape(len(self._output), -1).to(self._output)

        def statistic(at: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
            sums, mass = [], self._output.new_zeros(())
            for d, weights in self._drawn(at, rule):
                each = (
                    labels[at].expand(len(weights), -1, -1).reshape(d.batch_shape + d.event_shape)
                )
                logs = log_prob(d, each).reshape(weights.shape).nan_to_num(-1e300, -1e300, -1e300)
                sums.append(torch.stack([(n * logs + weights.log()).logsumexp(0) for n in (1, 2)]))
                mass = mass + weights.sum(0)
            mean, square = torch.stack(sums).logsumexp(0) - mass.log()
            return mean, _largest(-(2 * mean - square).expm1() / 2)

        with evaluating(self._like.device, grad=False):
            return self._refined(statistic, range(2 if self._roots.shape[-1] > 3 else 3))


def _largest(shares: Tensor) -> Tensor:
    return shares.detach().nan_to_num(0, 1, 0).amax(1)
