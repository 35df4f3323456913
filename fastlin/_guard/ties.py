"""Room for rounding in the held-out scores that new inputs will tie with.

An input that recurs scores a little differently in another batch, or on another device. If a
threshold lay exactly at its held-out score, all of its copies could fall on the wrong side at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.precision import TF32_EPS

#: How many rounding units a model's features and logits may move by.
_UNITS = 2
#: A risk is common if more than this share of the rows have it.
_COMMON = 0.01

#: Intervals, each as its two ends, in the order of their lower ones.
Bands = list[list[float]]


class Ties(NamedTuple):
    #: The share of their size by which features and logits may move.
    rounding: float
    #: (M,): the held-out rows that are known to recur. Those whose scores tie do too.
    recurring: Tensor

    @classmethod
    def of(cls, eps: float, recurring: Tensor) -> "Ties":
        """For a model whose dtype has this `eps`. One in float32 may yet be served with TF32."""
        return cls(_UNITS * max(eps, TF32_EPS), recurring)

    def novelty(self, scores: Tensor) -> Tensor:
        """Raise the novelties that recur. The root of one moves no further than its unit row."""
        raised = (scores.sqrt() + self.rounding).square()
        return torch.where(self.recurring | _tied(scores), raised, scores)

    def misfit(self, scores: Tensor, largest: Tensor) -> Tensor:
        """Raise the misfits that tie, given each row's `largest` logit. One of 0 is exact."""
        raised = scores + self.rounding * (1 + largest.abs() + scores).float()
        return torch.where(_tied(scores) & (scores > 0), raised, scores)

    def risk(self, risks: Tensor, largest: Tensor, temperature: float) -> Bands:
        """The bands in which common risks may move with their logits."""
        values, own, counts = risks.unique(return_inverse=True, return_counts=True)
        moves = 2 * self.rounding * (1 + largest.abs().float()) / temperature
        room = torch.zeros_like(values).scatter_reduce(0, own, moves, "amax")
        common = counts > max(1, _COMMON * len(risks))
        return sorted(torch.stack((values - room, values + room), 1)[common].tolist())


def _tied(scores: Tensor) -> Tensor:
    _, own, counts = scores.unique(return_inverse=True, return_counts=True)
    return counts[own] > 1
