"""The noise of named outputs, from one kernel of them all.

A few energies cannot predict each other, so on their own any error may be noise. Beside the forces
they can be predicted, and what the labels still cannot tell from noise is left to the posterior's
variance: an output's noise rises above the network's residual only as far as the evidence demands.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.log import eigh
from .validation import (
    Labelled,
    Validated,
    Variances,
    harmless,
    inflation,
    leaked,
    mean_square,
    supported_share,
)

#: The most rows in all.
MOST_ROWS = 1280
#: What raising a variance by a factor of e must gain, in twice the log likelihood.
_RAISING = 2.0
#: The noises that are tried, and the blocks that are held out.
_TRIED, _BLOCKS = 96, 24
#: The factors on the prior's variance that are tried.
_WIDER = 2 ** torch.arange(0, 3.1, 0.5, device="cpu")
#: No noise's variance is below this share of its output's prior variance.
_LEAST = 1e-10


class Output(NamedTuple):
    """One output's rows in the joint kernel, and what its own kernel has shown."""

    data: Labelled
    #: Each row's example, in the order of the sample.
    examples: Tensor
    alone: Validated
    #: The network's mean square residual, on all the output's labels in the sample.
    residual: float


def shared_out(counts: list[int], most: int) -> list[int]:
    """Cut the largest `counts` down to one size, until they come to `most` in all."""
    size = most
    for at, count in enumerate(sorted(counts)):
        if count > (size := most // (len(counts) - at)):
            break
        most -= count
    return [min(count, size) for count in counts]


def _chosen(
    precision: Tensor, weights: Tensor, now: float, bounds: tuple[float, float], wider: Tensor
) -> tuple[float, float]:
    """One output's noise within `bounds`, and which of the `wider` factors its prior needs.

    Its block of the `precision`, at its noise `now`, gives its labels' covariance given the others.
    Each result is the larger of the evidence's and leave-one-out's.
    """
    low, high = bounds
    if low >= high:
        return high, 1.0
    values, vectors = eigh(precision.clone())
    targets = (weights @ vectors) / values
    noises = low * (high / low) ** torch.linspace(0, 1, _TRIED, dtype=torch.float64, device="cpu")
    factors, noises = torch.cartesian_prod(wider.to(noises), noises).T
    inverses = 1 / (factors[:, None] * (1 / values - now).clamp_min(0) + noises[:, None])
    evident = (inverses * targets.square() - inverses.log()).sum(1)
    precisions = inverses @ vectors.square().T
    held_out = (((inverses * targets) @ vectors.T).square() / precisions - precisions.log()).sum(1)
    best = (torch.stack((evident, held_out)) + _RAISING * (noises * factors).log()).argmin(1)
    return float(noises[best].max()), float(factors[best].max())


def _blocks(examples: Tensor) -> Iterator[Tensor]:
    """Divide the rows into runs of whole examples."""
    distinct, numbers = examples.unique(return_inverse=True)
    runs = numbers * min(_BLOCKS, len(distinct)) // len(distinct)
    return iter(runs.argsort().split(runs.bincount().tolist()))


def _held_out(precision: Tensor, values: Tensor, examples: Tensor) -> tuple[Tensor, Tensor]:
    """The errors of `values` (M, V), and their variances, when examples are held out whole."""
    weights, errors = precision @ values, torch.empty_like(values)
    variances = values.new_empty(len(values))
    for at in _blocks(examples):
        covariance = torch.linalg.inv(precision[at[:, None], at])
        errors[at], variances[at] = covariance @ weights[at], covariance.diagonal()
    return errors, variances


def validated_jointly(
    kernel: Tensor, outputs: list[Output], prior: float, may_widen: bool
) -> tuple[list[Validated], float]:
    """Revise each output's own estimates and the `prior`, by the `kernel` of all their rows.

    An output whose labels share their noise, or are copies, is not judged again.
    """
    sizes = [len(one.examples) for one in outputs]
    rows = [slice(sum(sizes[:at]), sum(sizes[: at + 1])) for at in range(len(sizes))]
    residuals, targets, _, roots = (torch.cat([one.data[n] for one in outputs]) for n in range(4))
    covariance, least = prior * kernel * roots * roots[:, None], list[float]()
    for at in rows:  # each output's mean is all but free
        level = float(covariance[at, at].diagonal().mean())
        least.append(max(_LEAST * level, 1e-300))
        covariance[at, at] += (level + targets[at].mean() ** 2) * roots[at] * roots[at, None]

    def inverse(noises: list[float]) -> Tensor:
        each = torch.cat([roots.new_full((n,), v) for n, v in zip(sizes, noises, strict=True)])
        return torch.cholesky_inverse(torch.linalg.cholesky(covariance + each.diag()))

    noises = alone = [max(o.alone.variances.noise, v) for o, v in zip(outputs, least, strict=True)]
    bounds = [
        (max(one.residual, low) if one.alone.plain else high, high)
        for one, low, high in zip(outputs, least, alone, strict=True)
    ]
    # A prior that is too narrow for one output would pass for its noise, so that is settled first.
    for factors in _WIDER if may_widen else _WIDER[:1], _WIDER[:1]:
        weights = (precision := inverse(noises)) @ targets
        found = [
            _chosen(precision[at, at], weights[at], now, own, factors)
            for at, now, own in zip(rows, noises, bounds, strict=True)
        ]
        noises, factor = [noise for noise, _ in found], max(factor for _, factor in found)
        prior *= factor
        covariance.mul_(factor)
    precision, examples = inverse(noises), torch.cat([one.examples for one in outputs])
    errors, variances = _held_out(precision, torch.stack((targets, residuals), 1), examples)
    revised = []
    for one, at, noise in zip(outputs, rows, noises, strict=True):
        error = max(mean_square(errors[at, 0]), float(variances[at].median()))
        harm = harmless(max(error, one.residual), errors[at, 0], residuals[at])
        shift = supported_share(residuals[at], errors[at, 1], harm)
        own = one.alone._replace(shift=min(one.alone.shift, shift))
        if own.plain:
            typical = 1 / float(precision.diagonal()[at].mean())
            wider = inflation(len(one.examples)) * leaked(one.residual, error)
            joint = own.variances.prior, wider * noise, wider * error, wider * typical
            own = own._replace(variances=Variances(*map(min, own.variances, joint)))
        # The fit covers every error in full, and would otherwise raise the others' noise to do so.
        covering = max(own.variances.noise, float(own.left[1].square().mean()))
        revised.append(own._replace(variances=own.variances._replace(noise=covering)))
    return revised, prior
