"""Descent on a last layer's cached features. It acts on the feature axis, alike for each class.

So it runs on rows along that axis. The mean over classes is left out of their gradient: their
velocity is multiplied by the number of classes, and their rate divided by it. The first `targeted`
rows see the targets, and `weights` says how many times each row's squared residual counts.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian.features import Head
from .._operators import Cache, Chunk
from .._planner import Workload
from .._runtime.scratch import at_once
from .blocked import full_batch
from .driver import Epochs, Steps
from .state import AnyJacobian, State, precise

#: Entries of the state that are copied at once, unless one sample has more.
_PIECE = 1 << 20
#: Features converted to float64 at once, in entries.
_WIDENED = 1 << 22
#: Bounds the closed form's table of epochs by eigenvalues.
_EPOCHS_AT_ONCE = 4096
#: Bytes that are not worth holding against the budget.
_NEGLIGIBLE = 1 << 22


class Gathered:
    """A copy of the head's offsets and velocity, with a row for each sample and class."""

    def __init__(self, state: State, head: Head) -> None:
        self._state, self._head, self._classes = state, head, head.classes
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
        self._state, self._head, self._classes = state, head, head.classes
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
        step = max(1, at_once(_PIECE, 32) // self._means.numel())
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


@dataclass
class FeatureDescent:
    """SGD on `rows` in place of the state, to which `rows.write_back` returns them."""

    state: State
    cache: Cache
    classes: int
    rows: Gathered | Spanning
    closed_form: bool = False

    @classmethod
    def fitting(
        cls, state: State, J: AnyJacobian, workload: Workload, epochs: int, synced_midway: bool
    ) -> "FeatureDescent | None":
        """The quickest kind for `epochs` epochs, or None if there is no memory for any."""
        cache = J.cache
        assert cache is not None and cache.head is not None
        head, first, seconds = cache.head, next(cache.chunks()), workload.machine.seconds
        classes, width = head.classes, first.features.shape[1]
        rows, examples = workload.vectors * classes, len(cache) * first.bounds[1]
        del first
        budget = max(_NEGLIGIBLE, workload.budget - cache.store.resident)
        side, row_bytes = min(examples, width), width * J.dtype.itemsize
        stepping = seconds(2 * rows * examples * width, calls=8 * len(cache))
        decomposing = seconds(2 * side * (examples * width + 6 * side**2 + 6 * rows * width))
        fits = 8 * (12 * rows * width + 4 * side**2) <= budget
        if len(cache) == 1 and not state.batch and decomposing < epochs * stepping and fits:
            J.log.add("Solver", "full-batch descent in closed form", shortcut="closed form")
            return cls(state, cache, classes, Gathered(state, head), closed_form=True)

        states = 1 if state.velocity is None else 2
        spanning = classes + width * states
        held = 2 * spanning + 4 * classes + synced_midway * states * rows
        fits = held * row_bytes + 16 * (width * states) ** 2 <= budget
        pays = 2 * spanning < rows and 4 * rows * spanning < (rows - spanning) * epochs * examples
        if pays and fits:
            J.log.add("Solver", f"iterating {spanning} rows that span all {rows}", shortcut="span")
            return cls(state, cache, classes, Spanning(state, head, once=not synced_midway))
        if 2 * rows * row_bytes <= budget:
            return cls(state, cache, classes, Gathered(state, head))
        J.log.add("Solver", "slower steps, as `memory` has no room for a copy", in_place=True)
        return None

    def steps(self, epochs: int) -> Iterator[Steps | Epochs]:
        rows, rates = self.rows, (self.state.lr / self.classes, self.state.momentum)
        for chunk in self.cache.chunks(self.state.batch):
            features, targets, bounds = chunk
            if self.closed_form:
                squares = _closed_form(rows, chunk, *rates, min(epochs, _EPOCHS_AT_ONCE))
                yield Epochs((squares / (len(rows.offsets) * len(features))).tolist(), 1)
            else:
                squares = kernels.feature_steps(
                    rows.offsets, rows.velocity, features, targets, rows.targeted, bounds, *rates
                )
                yield Steps(squares @ rows.weights, [self.classes * bound for bound in bounds])


def _closed_form(
    state: Gathered | Spanning, chunk: Chunk, lr: float, momentum: float, epochs: int
) -> Tensor:
    """Advance `state` through the smaller Gram matrix. Returns each epoch's summed squares."""
    offsets, velocity = precise(state.offsets), precise(state.velocity)
    (examples, width), rows = chunk.features.shape, len(offsets)
    targets = chunk.features.new_zeros(examples, 1) if chunk.targets is None else chunk.targets
    repeats = rows // targets.shape[1]
    if examples <= width:
        features = precise(chunk.features)
        residual = offsets @ features.T - precise(targets).T.repeat(repeats, 1)
        terms = features @ features.T, residual, velocity @ features.T
        solved = full_batch(
            terms[0] / examples, terms[1] / examples, terms[2] / examples, lr, momentum, epochs
        )
        to_offsets, to_velocity = solved.to_offsets @ features, solved.to_velocity @ features
        squares = examples**2 * solved.energies.sum(1)
    else:
        gram, rhs = offsets.new_zeros(width, width), offsets.new_zeros(targets.shape[1], width)
        step = max(1, at_once(_WIDENED, 8) // width)
        for features, values in zip(chunk.features.split(step), targets.split(step), strict=True):
            features = precise(features)
            gram.addmm_(features.T, features, alpha=1 / examples)
            rhs.addmm_(precise(values).T, features, alpha=1 / examples)
        rhs = rhs.repeat(repeats, 1)
        gradient = offsets @ gram - rhs
        solved = full_batch(gram, gradient, velocity @ gram, lr, momentum, epochs)
        to_offsets, to_velocity = solved.to_offsets, solved.to_velocity
        # A mean square residual is its least value, plus squared gradient over curvature.
        spectrum = solved.eigenvalues
        excess = solved.energies @ torch.where(spectrum > 1e-13 * spectrum[-1], 1 / spectrum, 0)
        least: Tensor | float = 0.0
        if chunk.targets is not None:
            first = (offsets * (gradient - rhs)).sum()
            first += repeats * precise(targets).square().sum() / examples
            least = (first - excess[0]).clamp_min(0)
        squares = examples * (least + excess)
    state.offsets.copy_(offsets + solved.a * velocity + to_offsets)
    state.velocity.copy_(solved.b * velocity + to_velocity)
    return squares
