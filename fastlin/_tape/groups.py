"""Groups of examples that do not depend on each other, such as the atoms of each molecule.

`Links` proposes the groups from a batch's own indices, and probes like the survey's confirm them.
One sweep back can then give a row of the Jacobian for every group.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime.capture import NeedsHost, capturing
from .examples import Site, keep_apart
from .layout import Layout
from .links import Labels, Links
from .rules.base import size
from .tape import Tape
from .weight import Weight

#: A group starts a new tier if the tier's first is this many times as large, and padding it and
#: the smaller ones would take this many entries, which is about what a tier's calls cost.
_UNEVEN, _WASTED = 1.5, 1 << 17
#: The most entries in a tier's shares of one operand, for each sweep.
_MOST_SHARES = 1 << 23


@dataclass(frozen=True, eq=False, kw_only=True)
class Ragged(Layout):
    """Groups that each have some rows along `axis`, in any order. A split pads them with zeros."""

    #: The rows of each group, (G, S), and the flat places in that which are padding.
    rows: Tensor
    padding: Tensor
    #: The splits of the cotangents that are still in use. A layer's weight and bias both need one.
    _splits: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary, repr=False)

    def is_first(self, shape: tuple[int, ...], examples: int) -> bool:
        return False

    def split(self, t: Tensor, examples: int, first: int = 1) -> Tensor:
        axis = self.axis + first
        found: Tensor | None = self._splits.get(t) if first else None
        if found is None:
            found = t.index_select(axis, self.rows.flatten()).index_fill_(axis, self.padding, 0)
            if first:
                self._splits[t] = found
        return found.unflatten(axis, self.rows.shape).movedim(axis, first)

    def alone(self, t: Tensor, examples: int, taken: Tensor, example: Tensor) -> Tensor:
        length = t.shape[self.axis + 1]
        rows = self.rows.flatten().index_fill(0, self.padding, length).view_as(self.rows)
        own = t.new_zeros(len(taken), length + 1, dtype=torch.bool).scatter_(1, rows[example], True)
        own = own[:, :-1].view(len(own), *[1] * self.axis, length, *[1] * (t.ndim - self.axis - 2))
        return t[taken].where(own, 0)


class Tier(NamedTuple):
    """Consecutive groups of about one size, which are padded alike."""

    groups: range
    #: By the first output of each one's step.
    sites: dict[int, Site]


class Groups(NamedTuple):
    """The groups of one batch, numbered from the one with the most work."""

    #: The group of each example, on the host.
    owners: Labels
    #: The positions of the steps that make values which all the groups share.
    shared: frozenset[int]
    tiers: list[Tier]
    #: The most entries in a shared operand, of which each group's share is written out.
    widest: int

    @property
    def number(self) -> int:
        return self.tiers[-1].groups.stop

    @property
    def largest(self) -> int:
        """The most examples in a group."""
        return int(np.bincount(self.owners).max())


def ranks_within(owners: Labels) -> Labels:
    """Each item's place among those that have the same owner."""
    order = owners.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - owners[order].searchsorted(owners[order])
    return ranks


class _Rows(NamedTuple):
    """The group of each row along an `axis` of a value."""

    axis: int
    owners: Labels

    @classmethod
    def of(cls, groups: Labels, shape: tuple[int, ...], count: int) -> "_Rows | None":
        """From the `groups` of a value's entries, if each row along some axis has just one."""
        for axis in sorted(range(len(shape)), key=lambda axis: groups.shape[axis] == 1):
            others = tuple(at for at in range(len(shape)) if at != axis)
            top = groups.max(others, keepdims=True)
            if len(shape) == 1 or ((groups == top) | (groups < 0)).all():
                owners = np.broadcast_to(top.ravel(), shape[axis])
                # A row that no output reads has no cotangent, so any group may take it.
                return cls(axis, np.where(owners < 0, np.arange(len(owners)) % count, owners))
        return None

    def layout(self, groups: range, device: torch.device) -> Ragged:
        (places,) = ((self.owners >= groups.start) & (self.owners < groups.stop)).nonzero()
        owners = self.owners[places] - groups.start
        ranks = ranks_within(owners)
        rows = np.full((len(groups), ranks.max(initial=0) + 1), -1)
        rows[owners, ranks] = places
        own, padding = map(torch.from_numpy, (rows.clip(0), np.flatnonzero(rows < 0)))
        return Ragged(self.axis, rows=own.to(device), padding=padding.to(device))


def _tiers(sizes: Labels, sweeps: Labels, most: int) -> list[range]:
    """Cut groups into runs of up to `most`, given their falling `sizes` and their `sweeps`."""
    starts, later = [0], sweeps[::-1].cumsum()[::-1]
    for at, (own, rest) in enumerate(zip(sizes.tolist(), later.tolist(), strict=True)):
        first = sizes[starts[-1]]
        wasteful = first > _UNEVEN * own and (first - own) * rest > _WASTED
        if wasteful or at - starts[-1] >= most:
            starts.append(at)
    return list(map(range, starts, [*starts[1:], len(sizes)]))


def find_groups(tape: Tape, output: Tensor) -> Groups | str:
    """The groups of the examples on the first axis of `output`, or why there are none.

    They may not be relied on until they are `confirmed`.
    """
    if capturing.get():
        raise NeedsHost("the indices of a graph")
    links = Links(tape, tuple(output.shape))
    components = links.components()
    if (count := int(components.max()) + 1) == 1:
        return "they form a single group"
    shared, shared_values = set[int](), set[int]()
    slots: dict[int, tuple[int, ...]] = {}
    rows: dict[int, _Rows] = {}
    sizes = np.zeros(count, np.int64)
    for at, op in enumerate(tape.ops):
        entering = tuple(
            slot
            for slot, source in enumerate(op.inputs)
            if isinstance(source, Weight) or source in shared_values
        )
        if links.labels.keys().isdisjoint(op.outputs):
            if len(entering) + op.inputs.count(None) < len(op.inputs):
                return f"{op.name} mixes all their groups"
            shared.add(at)
            shared_values.update(op.outputs)
            continue
        for value, shape in zip(op.outputs, op.rule.out_shapes, strict=True) if entering else ():
            if value in links.labels and size(shape):
                if (found := _Rows.of(components[links.labels[value]], shape, count)) is None:
                    return f"{op.name} has no axis of groups"
                slots[at], rows[value] = entering, found
                each = size(shape) // shape[found.axis]
                sizes += each * np.bincount(found.owners, minlength=count)
    if not rows or 2 * sum(tape.ops[at].rule.work for at in shared) > tape.work:
        return "most of the model serves all their groups"

    order = np.argsort(-sizes, kind="stable")
    numbers = order.argsort()
    owners = numbers[components[1:]]
    rows = {value: one._replace(owners=numbers[one.owners]) for value, one in rows.items()}
    operands = ((tape.ops[at], slot) for at, entering in slots.items() for slot in entering)
    derived = (op.rule.in_shape(slot) for op, slot in operands if type(op.inputs[slot]) is int)
    widest, tiers = max([1, *map(size, derived)]), []
    sweeps = np.bincount(owners) * output[0].numel()
    for groups in _tiers(sizes[order], sweeps, max(1, _MOST_SHARES // widest)):
        made: dict[tuple[int, bytes], Ragged] = {}  # most sites have the atoms' rows, or the edges'
        sites = {}
        for at, entering in slots.items():
            op, layouts = tape.ops[at], dict[int, Layout]()
            for value in filter(rows.__contains__, op.outputs):
                if (key := (rows[value].axis, rows[value].owners.tobytes())) not in made:
                    made[key] = rows[value].layout(groups, tape.device)
                layouts[value] = made[key]
            sites[op.outputs.start] = Site(op, entering, layouts)
        tiers.append(Tier(groups, sites))
    return Groups(owners, frozenset(shared), tiers, widest)


def confirmed(groups: Groups, tape: Tape, output: Tensor) -> bool:
    """Whether each site's rows hear only from their own group's outputs, in this batch."""
    parts = [(tier.groups, list(tier.sites.values())) for tier in groups.tiers]
    return bool(keep_apart(tape, output, torch.from_numpy(groups.owners).to(tape.device), parts))
