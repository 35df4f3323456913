"""Taking a fitted posterior's model over new data."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

from . import _kernels as kernels
from ._data import Batch, Batches, prefetched
from ._errors import FastlinError
from ._fitted import Parts
from ._jacobian import Jacobian, Joiner, Linearizer, RowBuffer, in_turns
from ._model import Columns, Subject, check_fingerprint
from ._solvers import watched

R = TypeVar("R")
Visits = Iterator[tuple[Batch, Jacobian]]


class Binding:
    """The linearizer for the model as it is now, which may have moved to another device."""

    def __init__(
        self, model: nn.Module, parts: Parts, memory: float | str | None, progress: bool
    ) -> None:
        self._model, self._shard, self._memory = model, parts.shard, memory
        self._progress = progress and parts.shard.team.rank == 0
        self._fitted = parts.fitted
        self._vectors = parts.shard.most_rows + (parts.fitted.centre == "row")
        self._wants_rows = parts.spectrum is not None or parts.shard.by_columns
        #: The latest, if there has been one.
        self.linearizer: Linearizer | None = None
        self._bound_to: object = None

    def bind(self) -> Linearizer:
        team = self._shard.team
        team.attempt(lambda: check_fingerprint(self._model, self._fitted.fingerprint))
        identity = [(id(p), p.device) for p in self._model.parameters()]
        if any(team.tell(identity != self._bound_to)) or self.linearizer is None:
            subject = Subject(self._model, getattr(torch, self._fitted.dtype))
            names = self._fitted.parameters
            if Columns(subject.model, names).names != names:
                raise FastlinError(
                    "The model does not have the parameters that this posterior was fitted for, "
                    f"such as {names[0]!r}. Pass the model itself, not a wrapper or a part of it."
                )
            room = team.budget(self._memory, subject.device) // (1 + self._shard.by_columns)
            self.linearizer = Linearizer(subject, names, self._vectors, room)
            self.linearizer.plan_with(team)
            self.linearizer.purpose = "rows" if self._wants_rows else "products"
            self._bound_to = identity
        return self.linearizer

    def visit(
        self, batches: Batches, may_keep_whole: bool, title: str, use: Callable[[Visits], R]
    ) -> R:
        """Give `use` each batch with its Jacobian, which lasts until the next is asked for."""
        linearizer, shard, buffer = self.linearizer, self._shard, RowBuffer()
        assert linearizer is not None
        batches.share(shard.team)
        if shard.team.size > 1:
            shard.team.agree({"data": batches.identity(), "batch size": may_keep_whole})

        def build(batch: Batch) -> Jacobian:
            buffer.rewind()
            return linearizer(batch, products=1, buffer=buffer)

        def work() -> R:
            if may_keep_whole and batches.whole and batches.count != 1:
                if not all(shard.team.tell(linearizer.subject.splits(batches.whole.inputs))):
                    batches.keep_whole()
            shown = watched(batches, batches.count, title, self._progress)
            if shard.team.size > 1 and shard.split != "samples":
                return use(in_turns(shown, build, linearizer, shard))
            moved = prefetched(shown, linearizer.subject.device)
            return use(Joiner(linearizer, batches, 1, True).each(moved, buffer))

        with kernels.logged(linearizer.notes.kernels):
            return linearizer.run(work, batches)
