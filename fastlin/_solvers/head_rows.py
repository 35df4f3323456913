"""A last layer's rows, kept in little room until each output's turn comes to be decomposed."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from .._forms import Decomposition
from .._forms.per_output import Totals
from .._jacobian.features import Head
from .._jacobian.resampled import Resampled
from .._operators import Block, Step
from .._operators.cache import Store
from .._planner import Workload
from .._runtime.log import with_progress
from .._runtime.ranks import Ranks
from .._runtime.scratch import at_once
from .state import TaskJacobian

#: Entries of features that are joined into one piece, or gathered from one at a time.
_ENTRIES = 1 << 22
#: The most classes whose targets are shortened together with the rows that they share.
_TOGETHER = 16


class NotPlainFeatures(Exception):
    """The rows cannot be taken as a last layer's features, as the first batch suggested."""


class Plain(NamedTuple):
    """Rows that are `features` (M, W) times each class's `slopes` (M, K or 1); `targets` (M, K)."""

    features: Tensor
    slopes: Tensor
    targets: Tensor | None

    def add_to(self, sums: Decomposition, number: int | None) -> None:
        """Add the rows of the class of that `number`; or if it is None, those that all share."""
        slopes, targets = self.slopes[:, (number or 0) % self.slopes.shape[1]], self.targets
        kept = slopes.nonzero()[:, 0]
        if targets is not None:
            targets = targets[kept] if number is None else targets[kept, number, None]
        sums.add(self.features[kept].mul_(slopes[kept, None]), targets)


class Tiled(NamedTuple):
    """One example's resampled rows, as fewer rows that have the same J'J and J'r.

    A tile's rows are its `factors` (K or 1, T, r, m) times its `sources` (T, m) among the
    `features` (S, W). The `targets` are (T, r, K).
    """

    features: Tensor
    sources: Tensor
    factors: Tensor
    targets: Tensor | None

    def pieces(self, number: int | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield rows and targets: of the class of that `number`, or if it is None, of all."""
        factors = self.factors[(number or 0) % len(self.factors)]
        each = self.sources.shape[1] * self.features.shape[1]
        step = max(1, at_once(_ENTRIES, 4 * self.features.element_size()) // each)
        for at in (slice(start, start + step) for start in range(0, len(factors), step)):
            kept, targets = factors[at].any(2), None
            if self.targets is not None:
                targets = self.targets[at][kept]
                targets = targets if number is None else targets[:, number, None]
            yield (factors[at] @ self.features[self.sources[at]])[kept], targets

    def add_to(self, sums: Decomposition, number: int | None) -> None:
        for rows, targets in self.pieces(number):
            sums.add(rows, targets)


def _tiled(term: Resampled, target: Tensor | None) -> Iterator[Tiled]:
    """Yield each example's rows, shortened by a QR decomposition of each tile's weights."""
    resampling, count = term.resampling, term.examples
    targets = [None] * count if target is None else term.by_feature(target[None])[0].chunk(count)
    slopes = [None] * count if term.slopes is None else term.slopes.chunk(count)
    weights, found = resampling.weights.to(term.features), None
    for features, slope, own in zip(term.features.chunk(count), slopes, targets, strict=True):
        own = None if own is None else resampling.tiled(own)
        if slope is not None:
            parts = [
                _shortened(weights * one, own if term.is_alike or own is None else own[..., [at]])
                for at, one in enumerate(resampling.tiled(slope).split(1, 2))
            ]
            shortened = [part[1] for part in parts if part[1] is not None]
            own = torch.cat(shortened, 2) if shortened else None
            found = torch.stack([part[0] for part in parts])
        elif own is not None or found is None:
            found, own = _shortened(weights, own)
            found = found[None]
        yield Tiled(features, resampling.sources, found, own)


def _shortened(weights: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Given tiles' `weights` Q R, (T, t, m), and `targets` y, return R and Q'y if shorter."""
    if weights.shape[1] <= (width := weights.shape[2]):
        return weights, targets
    found = []
    for some in [weights[..., :0]] if targets is None else targets.split(_TOGETHER, 2):
        both = torch.cat((weights, some), 2)
        found.append(
            torch.linalg.qr(both.cpu() if both.is_mps else both, "r").R[:, :width].to(both)
        )
    shortened = torch.cat([one[..., width:] for one in found], 2)
    return found[0][..., :width].contiguous(), None if targets is None else shortened


def _totals_of(block: Block) -> tuple[int, float]:
    """Return how many of a block's outputs have labels, and the sum of their squared targets."""
    labels = block.jacobian.n_rows if block.observed is None else int(block.observed.sum())
    return labels, 0.0 if block.target is None else float(block.target.norm().square())


class KeptRows:
    """The rows of a `head`, in memory up to a `budget` and then on disk. Close it afterwards."""

    def __init__(self, head: Head, budget: int, device: torch.device, ranks: Ranks) -> None:
        self.head, self._store = head, Store(budget, device)
        self._pieces: list[Callable[[], Plain | Tiled]] = []
        #: The ranks that each hold some of the rows.
        self.ranks = ranks
        #: Over all of those: the totals, but for the trace; and whether the classes' rows are
        #: alike, and all `Plain`.
        self.totals, self.is_alike, self.is_plain = Totals(), True, True

    def close(self) -> None:
        self._store.close()

    def keep(self, piece: Plain | Tiled) -> None:
        """Hold one more `piece`. It does not count in the `totals`."""
        load = self._store.keep(piece)
        assert load is not None
        self._pieces.append(load)

    def change(self, changed: Callable[[Plain], Plain]) -> None:
        """Put what is `changed` of each piece in its place, if all are `Plain`."""
        with closing(old := self._store):
            waiting, self._pieces = self._pieces[::-1], []
            self._store = Store(old.budget, old.device)
            while waiting:
                piece = waiting.pop()()
                assert isinstance(piece, Plain)
                self.keep(changed(piece))

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Add up each rank's `values`, which are on the CPU."""
        alone = self.ranks.size == 1
        return values if alone else self.ranks.all_reduce(values.to(self._store.device)).cpu()

    def __iter__(self) -> Iterator[Plain | Tiled]:
        return (load() for load in self._pieces)

    def as_kept(self) -> Iterator[Plain]:
        """Yield the pieces, if all are `Plain`."""
        for piece in self:
            assert isinstance(piece, Plain)
            yield piece

    def plain(self) -> Iterator[Plain]:
        """Yield the pieces in float64, with a slope for every class, if all are `Plain`."""
        for piece in self.as_kept():
            device = "cpu" if piece.features.is_mps else piece.features.device
            features, slopes, targets = (
                t if t is None else t.to(device, torch.float64) for t in piece
            )
            assert features is not None and slopes is not None
            yield Plain(features, slopes.expand(-1, self.head.classes), targets)


class HeadRows(KeptRows):
    """The rows of a `head` on the data of `J`."""

    def __init__(self, J: TaskJacobian, head: Head, budget: int) -> None:
        super().__init__(head, budget, J.device, Ranks() if J.cache is not None else J.shard.ranks)
        self._J, self._strays = J, 0
        self._waiting: list[Plain] = []

    def read(self, workload: Workload) -> None:
        """Take a pass over the data."""
        J, step = self._J, Step(self._take, lambda *_: (), lambda *_: None, replayable=False)
        done = J.each(step, workload, 0) if J.cache is None else map(self._take, J.blocks(workload))
        for _ in with_progress(done, J.count, "linearising"):
            if self._strays and self.ranks.size == 1:
                break
        self._flush()
        own = [self._strays, self.totals.labels, self.totals.squares, self.is_alike, self.is_plain]
        strays, labels, squares, alike, plain = zip(*self.ranks.all_gather_object(own), strict=True)
        if any(strays):
            raise NotPlainFeatures
        self.totals = Totals(sum(labels), 0.0, sum(squares))
        self.is_alike, self.is_plain = all(alike), all(plain)

    def _take(self, block: Block) -> tuple[()]:
        if (term := block.jacobian.head_term) is None or term.head != self.head:
            self._strays += 1
            return ()
        labels, squares = _totals_of(block)
        self.is_alike &= term.is_alike
        if isinstance(term, Resampled):
            self.is_plain = False
            for piece in _tiled(term, block.target):
                self.keep(piece)
        else:
            slopes = term.slopes
            if slopes is None:  # a row with no label has been made zero
                slopes = term.features.any(1, True).to(term.features)
                labels = int(slopes.sum()) * term.classes if self._J.weighted else labels
            targets = None if block.target is None else term.by_feature(block.target[None])[0]
            self._waiting.append(Plain(term.features, slopes, targets))
            held = term.features.numel() + block.jacobian.n_rows
            if held * len(self._waiting) >= at_once(_ENTRIES, 4 * slopes.element_size()):
                self._flush()
        self.totals = Totals(self.totals.labels + labels, 0.0, self.totals.squares + squares)
        return ()

    def _flush(self) -> None:
        if self._waiting:
            features, slopes, targets = zip(*self._waiting, strict=True)
            width = max(part.shape[1] for part in slopes)
            joined = torch.cat(features), torch.cat([part.expand(-1, width) for part in slopes])
            self._waiting = []
            self.keep(Plain(*joined, None if targets[0] is None else torch.cat(targets)))
