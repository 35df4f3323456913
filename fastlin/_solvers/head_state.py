"""A last layer's state as rows along the feature axis, for descent to run on.

The mean over classes is left out of their gradient, so their velocity is multiplied by the number
of classes, and their rate divided by it. The first `targeted` rows see the targets, and `weights`
says how many times each row's squared residual counts.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian.features import Head
from .state import State, precise

#: Entries of the state that are copied at once, unless one sample has more.
_PIECE = 1 << 20


class Gathered:
    """A copy of the head's offsets and velocity, with a row for each sample and class."""

    def __init__(self, state: State, head: Head) -> None:
        self._state, self._head, self._classes = state, head, head.weight.shape[0]
        self.offsets = head.gather(state.offsets)
        if state.velocity is None:
            self.velocity = torch.zeros_like(self.offsets)
        else:
            self.velocity = head.gather(state.velocity).mul_(self._classes)
        self.targeted, self.weights = len(self.offsets), self.offsets.new_ones(len(self.offsets))

    def write_back(self) -> None:
        self._head.scatter(self._state.offsets, self.offsets)
        if self._state.momentum:
            self._head.scatter(self._state.ensure_velocity(), self.velocity)
            self._state.ensure_velocity().div_(self._classes)


class Spanning:
    """Fewer rows, which span every sample's. Descent is linear, so it can run on them alone.

    Their first rows are the classes' means over the samples, which alone see the targets. The rest
    are a triangular factor of the deviations, so their squared residuals add up to the deviations'.
    """

    def __init__(self, state: State, head: Head, *, once: bool) -> None:
        """Writing back reads the state as it is now, so that is copied unless it happens `once`."""
        self._state, self._head, self._classes = state, head, head.weight.shape[0]
        self._sources = (
            [state.offsets] if state.velocity is None else [state.offsets, state.velocity]
        )
        self._sources = self._sources if once else [part.clone() for part in self._sources]
        self._means = self._joined([part.mean(0, keepdim=True) for part in self._sources])
        self._triangle = self._factor().to(state.offsets.dtype)
        width = len(self._triangle) // len(self._sources)
        parts = zip(self._means.split(width, 1), self._triangle.split(width, 1), strict=True)
        self.offsets, *moving = map(torch.cat, parts)
        self.velocity = moving[0] if moving else torch.zeros_like(self.offsets)
        self.targeted, self.weights = self._classes, self.offsets.new_ones(len(self.offsets))
        self.weights[: self._classes] = len(state.offsets)

    def _joined(self, states: list[Tensor]) -> Tensor:
        offsets, *moving = map(self._head.gather, states)
        return torch.cat((offsets, moving[0].mul_(self._classes)), 1) if moving else offsets

    def _deviations(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, _PIECE // self._means.numel())
        for start in range(0, len(self._state.offsets), step):
            at = slice(start, start + step)
            rows = self._joined([part[at] for part in self._sources])
            yield at, rows.unflatten(0, (-1, self._classes)).sub_(self._means).flatten(0, 1)

    def _factor(self) -> Tensor:
        """The deviations' Cholesky factor, with a jitter that shows in the residuals alone."""
        gram = precise(self._means[:0]).new_zeros(2 * self._means.shape[1:])
        for _, rows in self._deviations():
            rows = precise(rows)
            gram.addmm_(rows.T, rows)
        diagonal, limits = gram.diagonal(), torch.finfo(gram.dtype)
        least = torch.finfo(self._means.dtype).tiny ** 0.75
        terms = len(gram) + len(self._state.offsets) * self._classes  # each may add a rounding
        diagonal.add_((4 * terms * limits.eps * diagonal).clamp_min(least))
        factor, failed = torch.linalg.cholesky_ex(gram, upper=True)
        return factor.masked_fill_(failed > 0, torch.nan)  # which every rank sees as divergence

    def write_back(self) -> None:
        state, classes = self._state, self._classes
        targets = [(state.offsets, self.offsets, 1)]
        targets += [(state.ensure_velocity(), self.velocity, classes)] if state.momentum else []
        for at, rows in self._deviations():
            mixing = torch.linalg.solve_triangular(self._triangle, rows, upper=True, left=False)
            for part, spanning, scale in targets:
                moved = kernels.matmul(mixing, spanning[classes:]).unflatten(0, (-1, classes))
                moved.add_(spanning[:classes]).div_(scale)
                self._head.scatter(part[at], moved.flatten(0, 1))
