"""Linearising several small batches in one pass, where Python would take longer than the sums."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch, Batches, Inputs
from .._model import Program
from .._ranks import WHOLE, Team
from .linearizer import Linearizer
from .operator import Jacobian
from .rows import RowBuffer

#: Bytes of activations and cotangents in a joint pass. Larger ones leave the cache for no gain.
_MOST_BYTES = 1 << 25
#: Bytes of rows in a joint pass. Each batch's are read on their own, so the cache does not matter.
_MOST_ROW_BYTES = 1 << 26
_FEWEST, _MOST = 4, 64
#: Batches of one kind in a row, after which more are likely enough to repay a joint pass's checks.
_PATIENCE = 3


class Joint(NamedTuple):
    """Batches of one shape, and their Jacobians one under another."""

    batches: list[Batch]
    jacobian: Jacobian

    def each(self) -> Iterator[tuple[Batch, Jacobian]]:
        return zip(self.batches, self.jacobian.split(len(self.batches), 1), strict=True)


class _Known(NamedTuple):
    """The calls that one batch of a kind makes, and how many such batches are joined."""

    program: Program
    length: int


def _kind(batch: Batch) -> Hashable:
    """Equal for batches that can be concatenated, and None for one that cannot."""
    args, kwargs = batch.inputs
    values = *args, *kwargs.values()
    for value in values:
        if type(value) is not Tensor or value.layout != torch.strided or not value.ndim:
            return None
    if len({len(value) for value in values}) != 1:
        return None
    return *kwargs, *[(value.shape, value.dtype, value.device) for value in values]


def _concatenated(batches: list[Batch]) -> Batch:
    inputs = [batch.inputs for batch in batches]
    args = tuple(map(torch.cat, zip(*(one.args for one in inputs), strict=True)))
    kwargs = {key: torch.cat([one.kwargs[key] for one in inputs]) for key in inputs[0].kwargs}
    return Batch(Inputs(args, kwargs), None, batches[0].number)


class Joiner:
    """Learns from the batches that go through `single` which of them `joined` may join."""

    def __init__(
        self,
        linearizer: Linearizer,
        data: Batches,
        products: int,
        exact: bool,
        team: Team = WHOLE.team,
    ) -> None:
        """The ranks of `team` join the same batches, even if only one has a hook on its model."""
        self._linearizer, self._data, self._team = linearizer, data, team
        self._products, self._exact = products, exact
        self._known: dict[Hashable, _Known | None] = {None: None}
        self._latest: Hashable = None
        self._run = 0
        #: The pass before this one, if it was followed.
        self._before: Program | None = None

    @property
    def _room(self) -> int:
        return min(_MOST_BYTES, self._linearizer.room // 8)

    def single(self, batch: Batch, buffer: RowBuffer | None) -> Jacobian:
        kind = _kind(batch)
        self._latest, self._run = kind, self._run + 1 if kind == self._latest else 1
        due = self._run >= _PATIENCE - 1 and kind not in self._known
        program = Program(self._room // _FEWEST) if due else None
        jacobian = self._linearizer(
            batch, products=self._products, exact=self._exact, buffer=buffer, program=program
        )
        before, self._before = self._before, program
        if program is not None and before is not None:
            verdict = self._length(program, jacobian), self._doubt(program, before)
            lengths, doubts = zip(*self._team.tell(verdict), strict=True)
            self._known[kind], self._before = None, None
            if min(lengths) >= _FEWEST and any(doubts):
                self._note_apart(max(doubts))
            elif min(lengths) >= _FEWEST:
                self._known[kind] = _Known(program, min(lengths))
        return jacobian

    def _length(self, program: Program, jacobian: Jacobian) -> int:
        cotangents = 0 if jacobian.features else jacobian.output[0].numel()
        swept, rows = (
            program.nbytes * (1 + cotangents),
            jacobian.rows.nbytes if jacobian.rows else 0,
        )
        for_rows = min(_MOST_ROW_BYTES, self._linearizer.room // 8)
        return min(_MOST, self._room // max(1, swept), for_rows // max(1, rows))

    def _doubt(self, program: Program, before: Program) -> str:
        """A model that remembers its last batch must not be given a joint one, even on trial."""
        if doubt := program.doubt or before.doubt:
            return f"the model {doubt}"
        if not program.repeats(before):
            return "the model's calls change from one batch to the next"
        if not self._data.passive:
            return "only tensors, a list, a Dataset or a plain DataLoader are read ahead"
        return ""

    def joined(self, batches: Iterable[Batch]) -> Iterator[Batch | Joint]:
        """The batches of a pass over the data, in order."""
        held: list[Batch] = []
        held_kind: Hashable = None
        for batch in batches:
            kind = _kind(batch)
            if held and kind != held_kind:
                yield from self._join(held, held_kind)
                held = []
            if (known := self._known.get(kind)) is None:
                yield batch
                continue
            # A loader may fill the same tensors again for its next batch.
            held.append(batch if self._data.fixed else batch.map(Tensor.clone))
            held_kind = kind
            if len(held) == known.length:
                yield from self._join(held, kind)
                held = []
        yield from self._join(held, held_kind)

    def each(self, batches: Iterable[Batch], buffer: RowBuffer) -> Iterator[tuple[Batch, Jacobian]]:
        """Each batch with its Jacobian, which lasts until the next is asked for."""
        for item in self.joined(batches):
            if isinstance(item, Joint):
                yield from item.each()
            else:
                buffer.rewind()
                yield item, self.single(item, buffer)
            del item

    def _join(self, batches: list[Batch], kind: Hashable) -> Iterable[Batch | Joint]:
        if len(batches) < 2 or (known := self._known[kind]) is None:
            return batches
        try:
            found = self._linearizer.joint(
                _concatenated(batches), len(batches), known.program, self._products, self._exact
            )
        except Exception:  # if a batch is at fault, its own pass will say which
            found = "the model fails on several at once"
        reasons = self._team.tell(found if isinstance(found, str) else "")
        if isinstance(found, str) or any(reasons):
            self._known[kind] = None
            self._note_apart(max(reasons))
            return batches
        remark = "small batches share a pass, as the model is seen to treat each example alone"
        self._linearizer.notes.add("Data", remark)
        return [Joint(batches, found)]

    def _note_apart(self, reason: str) -> None:
        self._linearizer.notes.add("Data", f"small batches take a pass each, because {reason}")
