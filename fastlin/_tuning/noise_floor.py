"""The part of a new label's error that does not shrink as its weight grows.

That is whatever the network misses and the posterior's variance does not cover; or all the noise,
if the weights say what matters and not what is precise. Held-out errors at several weights show it.
"""

import torch
from torch import Tensor

from .._solvers.evidence import Errors, OutputEstimates
from .uneven_noise import FREEDOM, VARIANCE

#: The ratios that are tried of that part's variance to the rest, at the mean weight.
_RATIOS = torch.cat(
    (torch.zeros(1, device="cpu"), torch.logspace(-6, 4, 41, device="cpu"))
).double()
#: The gain in log likelihood that shows there to be such a part, and what is given up to err wide.
_EVIDENT, _ALLOWED = 1.5, 1.35
_ROUNDS = 20
#: The kernel was trained on the labels that are left out, above all on the heavy ones.
_LEAK = 1.25


def _parts(errors: Tensor, doubts: Tensor, weights: Tensor, noise: float) -> tuple[float, float]:
    """The variance that falls as 1 / weight and the one that stays, as shares of the `noise`.

    The `errors` are times the roots of their `weights`, whose mean is one. With no sign of a part
    that stays, all that is claimed is that no label is more precise than the heaviest of these.
    """
    if not (len(errors) and noise > 0 and errors.any()):
        return 0.0, 1.0
    squares, doubts = errors.square() / noise, doubts / noise
    shapes = 1 + _RATIOS[:, None] * weights
    levels = (squares / shapes).mean(1, keepdim=True)
    for _ in range(_ROUNDS):  # each ratio's level, by Student's likelihood
        totals = (own := levels * shapes) + doubts / VARIANCE
        wanted, shares = (FREEDOM + 1) * squares / (FREEDOM * totals + squares), own / totals
        levels = levels * (wanted * shares).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
    costs = (totals.log() + (FREEDOM + 1) * (squares / totals / FREEDOM).log1p()).sum(1) / 2
    if not costs[0] > costs.min() + _EVIDENT:
        return 0.0, 1 / float(weights.max())
    best = int((costs <= costs.min() + _ALLOWED).nonzero().max())
    return VARIANCE * float(levels[best]), _LEAK * VARIANCE * float(levels[best] * _RATIOS[best])


def noise_floor(
    found: OutputEstimates, samples: list[Errors], *, doubted: bool
) -> list[list[float]]:
    """`OutputScales.floor`, flat. If `doubted`, the posterior's variance covers the `doubts`."""
    units = found.scatter[0] if found.scatter else [1.0] * len(found.noise)
    each = {}
    for one in samples:
        at, weights, unit = one.output, one.roots.square(), units[one.output]
        held_out = [(one.errors, one.doubts)]
        held_out += [] if one.unseen is None else [(one.unseen[0], one.unseen[1])]
        if doubted:
            tried = [(*pair, max(found.noise[at] / unit, one.left)) for pair in held_out]
        else:  # the mean stays near the network's output, whose residuals may show its errors
            error, none = found.error[at] / unit, 0 * one.doubts
            tried = [(errors, none, error) for errors, _ in held_out]
            tried.append((one.residuals, none, max(error, found.residual[at] / unit)))
        parts = (_parts(errors, doubts, weights, noise) for errors, doubts, noise in tried)
        each[at] = tuple(map(max, zip(*parts, strict=True)))
    worst = tuple(map(max, zip(*each.values(), strict=True)))
    falling, staying = zip(*(each.get(at, worst) for at in range(len(units))), strict=True)
    return [list(falling), [share / unit for share, unit in zip(staying, units, strict=True)]]
