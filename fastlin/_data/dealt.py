"""A loader's batches, dealt among the ranks, so that each example is read on only one of them."""

import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np
import torch

from .._runtime.digest import digest
from .._runtime.ranks import Ranks
from .batch import Batch, Inputs
from .replay import Loader
from .samplers import Whole, whole_of, with_sampler

#: Batches that a rank reads before it reports on them, in a pass that needs none of the others'.
_AHEAD = 4
#: In any pass, it works up to this many small batches, of these bytes in all.
_MOST, _BYTES = 32, 1 << 20


class Elsewhere(Batch):
    """Stands for a batch that another rank holds. It has that one's length and digest."""

    @classmethod
    def of(cls, examples: int | None, digested: str) -> "Elsewhere":
        rows = None if examples is None else torch.empty(examples, 0, device="cpu")
        return cls(Inputs((rows, digested), {}), None)

    def digest(self, by: Callable[[Iterable[object]], str] = digest) -> str:
        return str(self.inputs.args[1])


def _nbytes(batch: Batch) -> int:
    return sum(tensor.nbytes for tensor in batch.contents() if tensor is not None)


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Dealt(Loader):
    """Passes over an `undivided` loader. Every rank meets the batches that one process would.

    The ranks read them in turn, and send them to each other, except in `own_only`. So every rank
    must ask for the same batches.
    """

    def __init__(self, loader: Loader, ranks: Ranks) -> None:
        """Settle on the first rank's shuffle, and on the smallest of the ranks' batch sizes."""
        vars(self).update(vars(loader))
        self._ranks, self._sends, (whole, size) = ranks, True, self._whole()
        ranks.assert_same({"data set's length": len(whole), "use of batches": size is None})
        heard = ranks.all_gather_object([size, digest([whole.indices])])
        sizes, shuffles = zip(*heard, strict=True)
        if len(set(shuffles)) > 1:
            whole.indices = ranks.broadcast(whole.indices, 0)
        self.source = with_sampler(self.source, whole, size and min(sizes))

    def own_only(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """A pass over `batches`, which come from here. Another rank's may be just `Elsewhere`."""
        rest = iter(batches)
        while True:
            self._sends = False
            try:
                batch = next(rest, None)
            finally:
                self._sends = True
            if batch is None:
                return
            yield batch

    def _whole(self) -> tuple[Whole, int | None]:
        found = whole_of(self.source)
        assert found is not None
        return found

    def _own_loader(self) -> Any:
        (whole, size), ranks = self._whole(), self._ranks
        own = np.arange(len(whole)) // (size or 1) % ranks.size == ranks.rank
        loader = with_sampler(self.source, Whole(whole.order()[own], 1, shuffled=True), size)
        loader.generator = None  # its workers take their seeds from this rank's generator
        return loader

    def _batches(self) -> Iterator[Batch]:
        ranks, number = self._ranks, 0
        # The generators are private, and alike on all the ranks, whose draws must differ.
        with self._reading():
            seed = int(torch.randint(1 << 31, (), device="cpu"))
            _seed(seed + 1 + ranks.rank)
        items = self._items(self._own_loader())

        def read(count: int) -> list[Batch | None]:
            numbers = range(number + ranks.rank, number + count * ranks.size, ranks.size)
            found = map(self._batch, islice(items, count), numbers)
            return [batch and batch.copy() for batch in found]

        def notes(own: list[Batch | None]) -> list[Any]:
            return [b and (b.inputs.examples(), b.digest(self.digest), _nbytes(b)) for b in own]

        count = 1
        while True:
            own, heard = ranks.run_each(partial(read, count), notes)
            if not any(heard):
                break
            sent: dict[int, list[Batch | None]] = {}
            for turn, reader in product(range(len(heard[0])), range(ranks.size)):
                if turn >= len(heard[reader]) or (note := heard[reader][turn]) is None:
                    continue
                # After an empty batch, the rank that reads one is not the one that takes it.
                if reader not in sent and (self._sends or reader != number % ranks.size):
                    sent[reader] = ranks.broadcast(own, reader)
                held = own if reader == ranks.rank else sent.get(reader)
                batch = held[turn] if held else None
                yield (batch or Elsewhere.of(*note[:2]))._replace(number=number)
                number += 1
            del own, sent
            largest = max((note[2] for told in heard for note in told if note), default=0)
            count = max(
                1 if self._sends else _AHEAD, min(2 * count, _BYTES // (largest + 1), _MOST)
            )
        with self._reading():
            _seed(seed)
