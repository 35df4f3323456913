"""The grouped schedule: each sweep back gives a row for one example of every group."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .._runtime.log import counted
from .._runtime.scratch import at_once
from .._runtime.threads import usual_backends
from .._tape import Groups, Site, Tape, Tier, ranks_within, untracked
from .rows import RowWriter, has_rows
from .sketch_matrix import SketchMatrix
from .sketched import Buckets, Sketcher

#: Padded copies share a CPU's cache with the cotangents, so this many times fewer go at once. But
#: each turn pads the layers' inputs again, which takes this many sweeps to repay.
_COPIES, _FEWEST_SWEEPS = 4, 8

#: Takes a site, the cotangents of its outputs, and the sweeps and groups that those have.
_Sink = Callable[[Site, Sequence[Tensor | None], torch.Size], None]


class Grouped(Sketcher):
    """A tape whose examples depend on each other only within `groups`."""

    def __init__(self, tape: Tape, groups: Groups, budget: int) -> None:
        super().__init__(tape, groups.shared, [*groups.tiers[0].sites.values()], budget)
        self.groups, self.turns = groups, groups.largest
        self.owners = self._placed(groups.owners)
        if tape.device.type == "cpu":
            self.chunk = max(min(self.chunk, _FEWEST_SWEEPS), self.chunk // _COPIES)

    def count(self, examples: int) -> int:
        return self.groups.number

    def dealt(self, outputs: int, count: int) -> Tensor:
        """Deal each group's outputs among `count` rows in turn: the row of each, (N, `outputs`)."""
        places = ranks_within(self.groups.owners)[:, None] * outputs + np.arange(outputs)
        return self._placed(places % count)

    def summed(self, values: Tensor) -> Tensor:
        """`values` (R, N), summed over each group's examples."""
        assert self.owners is not None
        return values.new_zeros(len(values), self.groups.number).index_add_(1, self.owners, values)

    def _placed(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.tape.device)

    def _sweep(self, cotangents: Tensor, sinks: Sequence[tuple[Tier, int, _Sink]]) -> None:
        """Pull `cotangents` back. Each tier's sink gets the given number of them, at each site."""
        for start, found in self._reached(cotangents):
            for tier, width, sink in sinks:
                own = [None if g is None else g[:width] for g in found]
                sink(tier.sites[start], own, torch.Size((width, len(tier.groups))))

    def _pieces(
        self,
        cotangents: Tensor,
        turns: np.ndarray,
        each: int,
        begin: Callable[[int, int], tuple[_Sink, Callable[[], Tensor]]],
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield rows for the seeds in `cotangents` (R, N, ...), in as few sweeps as groups allow.

        Example n's seed r is pulled back in sweep `turns[r, n]`, or in none if that is negative.
        For some groups and sweeps, `begin` gives a sink and what then returns their rows, which
        take `each` bytes. Each piece has the rows' seeds r, their examples n, and their values.
        """
        seeds, examples = (turns >= 0).nonzero()
        turns, owners = turns[seeds, examples], self.groups.owners[examples]
        needs = np.zeros(self.groups.number, np.int64)
        np.maximum.at(needs, owners, turns + 1)
        tiers = [(tier, int(needs[tier.groups].max())) for tier in self.groups.tiers]
        starts, total = [0], int(needs.max())
        while (start := starts[-1]) < total:
            busy = [len(tier.groups) for tier, need in tiers if need > start]
            held = max(sum(busy) * each, max(busy) * self.groups.widest * cotangents.itemsize)
            most = at_once(min(self.chunk, self._spare // held), held)
            starts.append(start + math.ceil((total - start) / math.ceil((total - start) / most)))
        if len(starts) > 2:
            self.expect_reuse()
        for start, stop in counted(list(pairwise(starts))):
            now = (turns >= start) & (turns < stop)
            seed, example, turn = map(self._placed, (seeds[now], examples[now], turns[now] - start))
            together = cotangents.new_zeros(stop - start, *cotangents.shape[1:])
            together[turn, example] = cotangents[seed, example]
            active = [(tier, min(need, stop) - start) for tier, need in tiers if need > start]
            begun = [begin(len(tier.groups), width) for tier, width in active]
            with untracked():
                self._sweep(together, [(*a, b[0]) for a, b in zip(active, begun, strict=True)])
            for (tier, width), (_, finish) in zip(active, begun, strict=True):
                own = now & (owners >= tier.groups.start) & (owners < tier.groups.stop)
                places = (owners[own] - tier.groups.start) * width + turns[own] - start
                rows = finish().flatten(0, 1)
                yield self._placed(seeds[own]), self._placed(examples[own]), rows[places]

    def _turns(self, wanted: np.ndarray) -> np.ndarray:
        """Give each seed that is `wanted` (R, N) a sweep that no other in its group has."""
        turns = np.full(wanted.shape, -1)
        turns[wanted] = ranks_within(np.broadcast_to(self.groups.owners, wanted.shape)[wanted])
        return turns

    def _sketching(
        self, matrix: SketchMatrix, like: Tensor, groups: int, width: int
    ) -> tuple[_Sink, Callable[[], Tensor]]:
        out = matrix.blank(like, groups, width)
        sink = functools.partial(self._hash, matrix, functools.partial(matrix.own, out))
        return sink, functools.partial(matrix.finished, out)

    def sketch(self, matrix: SketchMatrix, cotangents: Tensor) -> Tensor:
        every = torch.arange(math.prod(cotangents.shape[:2]), device=cotangents.device)
        return self.sketch_at(matrix, cotangents, every).unflatten(0, (-1, len(cotangents)))

    @usual_backends
    def sketch_at(self, matrix: SketchMatrix, cotangents: Tensor, places: Tensor) -> Tensor:
        """The rows at these distinct `places` of the N R. Others take no sweep, nor do zeros."""
        width, examples = cotangents.shape[:2]
        numbers = places.new_full((examples * width,), -1)
        numbers[places] = torch.arange(len(places), device=places.device)
        numbers = numbers.view(examples, width).T
        wanted = cotangents.reshape(width, examples, -1).any(2) & (numbers >= 0)
        out = cotangents.new_zeros(len(places), matrix.width)
        begin = functools.partial(self._sketching, matrix, cotangents)
        turns, each = self._turns(wanted.cpu().numpy()), self._row_bytes(matrix, cotangents)
        for seed, example, rows in self._pieces(cotangents, turns, each, begin):
            out[numbers[seed, example]] = rows.to(out.dtype)
        return out

    def portions(self, width: int, most: int) -> Sequence[Tensor]:
        """Divide the places of N `width` rows, so that each part still fills its sweeps."""
        turns = self._turns(np.ones((width, len(self.groups.owners)), bool))
        order = self._placed(turns.T.ravel().argsort(kind="stable"))
        return order.split(max(1, most // self.groups.number) * self.groups.number)

    @usual_backends
    def write(self, matrix: SketchMatrix, cotangents: Tensor, buckets: Buckets) -> None:
        """The `buckets` have a row for each group, which gets the sum of its examples'."""

        def sink(groups: range) -> _Sink:
            own = slice(groups.start, groups.stop)
            return functools.partial(self._hash, matrix, lambda columns: buckets(columns)[own])

        self._sweep(cotangents, [(t, len(cotangents), sink(t.groups)) for t in self.groups.tiers])

    @usual_backends
    def write_rows(self, out: Tensor, shape: torch.Size) -> None:
        """Overwrite `out` (M, P) with the Jacobian of an output of this `shape`."""
        examples, outputs = shape[0], len(out) // shape[0]
        starts = {weight.columns: weight.columns.start for weight in self.weights}

        def begin(groups: int, width: int) -> tuple[_Sink, Callable[[], Tensor]]:
            rows = out.new_zeros(groups * width, out.shape[1])
            writer = RowWriter(starts, rows, groups).adding()
            return functools.partial(self._add_rows, writer), lambda: rows[None]

        units = torch.eye(outputs, dtype=out.dtype, device=out.device)
        units = units.view(outputs, 1, *shape[1:]).expand(outputs, *shape)
        turns = self._turns(np.ones((outputs, examples), bool))
        for seed, example, rows in self._pieces(units, turns, 2 * out[0].nbytes, begin):
            out[example * outputs + seed] = rows

    def _add_rows(
        self, writer: RowWriter, site: Site, found: Sequence[Tensor | None], shape: torch.Size
    ) -> None:
        op, layout, others = site.op, next(iter(site.layouts.values())), []
        for slot in site.slots:
            if found[0] is not None and has_rows(op, slot, layout, shape[1]):
                writer.write(op, slot, layout, found[0])
            else:
                others.append(slot)
        for rows, gradients in self._gradients(site, others, found, shape):
            for columns, part in gradients.items():
                writer.matrix[rows, columns.start : columns.stop] += part
