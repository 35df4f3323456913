"""Comparisons of scores, of which a higher one is stranger."""

import math
from typing import NamedTuple

import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

#: The shares at which a curve is drawn.
SHARES = torch.linspace(0, 1, 101, dtype=torch.float64, device="cpu")


class Lead(NamedTuple):
    """One score's AUROC less another's, and half of that difference's 95% interval."""

    gap: float
    margin: float


def leads(
    own: Tensor, others: dict[str, Tensor], positive: Tensor, examples: Tensor
) -> dict[str, Lead]:
    """Compare `own` with each of the `others` at finding the `positive` rows.

    This is DeLong's paired test, with each example's rows taken together, as Obuchowski does.
    """
    examples = examples.unique(return_inverse=True)[1]
    sides = positive, ~positive
    fewest = min(len(examples[side].unique()) for side in sides)
    mine, found = _wins(own, positive), {}
    for name, other in others.items():
        gaps = mine - _wins(other, positive)
        gap, margin = float(gaps[positive].mean()), math.inf
        if fewest > 1:
            influence = (gaps - gap) / torch.where(positive, positive.sum(), (~positive).sum())
            variance = float(examples.bincount(influence).square().sum()) * fewest / (fewest - 1)
            margin = float(scipy.special.stdtrit(fewest - 1, 0.975)) * math.sqrt(variance)
        found[name] = Lead(gap, margin)
    return found


def _wins(scores: Tensor, positive: Tensor) -> Tensor:
    """The share of each row's pairs with the other side in which the positive one is higher."""

    def above(side: Tensor) -> Tensor:
        ordered = scores[side].sort().values
        ranks = sum(torch.searchsorted(ordered, scores, right=right) for right in (False, True))
        return torch.as_tensor(ranks).double() / (2 * len(ordered))

    return torch.where(positive, above(~positive), 1 - above(positive))


def _found_among_lowest(scores: Tensor, found: Tensor) -> Tensor:
    """How many of the lowest one, two, three... scores are `found`. Ties are shared evenly."""
    _, group, sizes = scores.unique(return_inverse=True, return_counts=True)
    return (group.bincount(found.double()) / sizes).repeat_interleave(sizes).cumsum(0)


def error_curve(scores: Tensor, wrong: Tensor) -> tuple[Tensor, Tensor]:
    """The share of rows that is kept, lowest score first, and the share of mistakes in it."""
    counts = torch.arange(1, len(scores) + 1, dtype=torch.float64, device="cpu")
    return counts / len(scores), _found_among_lowest(scores, wrong) / counts


def roc_curve(positives: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of `negatives` and of `positives` that are above a falling threshold."""
    scores = -torch.cat((positives, negatives))
    positive = torch.arange(len(scores), device="cpu") < len(positives)
    alarms, hits = (
        pad(_found_among_lowest(scores, side) / side.sum(), (1, 0))
        for side in (~positive, positive)
    )
    return thinned(alarms + hits, alarms, hits)


def thinned(along: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The points of a curve that are enough to draw it, evenly spaced `along` what rises on it."""
    kept = torch.searchsorted(along, SHARES * along[-1]).unique()
    return x[kept], y[kept]
