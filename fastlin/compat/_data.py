"""A data set as batches, drawing from the global generator just as LinearSampling's loaders do.

Each pass of a DataLoader takes one draw. Those of passes that the core has no need of are made up
for, so that whatever is drawn next is the same.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, TensorDataset

from .._data import Batch, Batches, Conventions, Inputs, as_batch, generator_states, one_argument
from .._data.containers import found, mapped
from .._runtime.arguments import integer
from ._errors import InvalidValue

#: The most bytes of a `Subset` that are copied, to spare a loader that reads one row at a time.
_MOST_COPIED = 1 << 28


def _draw(count: int) -> None:
    torch.empty(max(count, 0), dtype=torch.int64, device="cpu").random_()


def _refuse_columns(dataset: Any, collated: bool) -> None:
    """Raise for a tokenizer's output or a pair (x, y), whose items are not examples."""
    stack = "torch.utils.data.StackDataset(**encoding, labels=y)"
    if isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset):
        raise InvalidValue(
            f"The data must be a data set of examples, not a {type(dataset).__name__} of columns. "
            f"For a tokenizer's output, pass {stack}, leaving labels out if you have none."
        )
    if collated or type(dataset) not in (tuple, list) or len(dataset) != 2:
        return
    x, y = dataset  # which may also be two examples, if they are alike
    if isinstance(x, Mapping) and not isinstance(y, Mapping):
        remedy = stack
    elif isinstance(y, Tensor | np.ndarray) and (
        type(dataset) is tuple or getattr(x, "shape", None) != y.shape
    ):
        remedy = "torch.utils.data.TensorDataset(x, y)"
    else:
        return
    raise InvalidValue(
        f"The data must be a data set of examples, not a pair (x, y). Pass {remedy}."
    )


def _rows_of(columns: Any, indices: Any) -> Any:
    """A copy of some rows of `columns`, if it is small. Otherwise None, and a loader reads them."""
    if isinstance(indices, np.ndarray):  # torch takes no array that is reversed or read-only
        indices = indices.copy()
    rows, tensors = torch.as_tensor(indices, device="cpu"), found(columns)
    if rows.ndim != 1 or rows.dtype != torch.int64:
        return None
    if any(t.layout != torch.strided or t.is_nested for t in tensors):
        return None
    if len(rows) * sum(t[:1].nbytes for t in tensors) > _MOST_COPIED:
        return None
    return mapped(lambda t: t[rows.to(t.device, non_blocking=True)], columns)


def _columns(dataset: Any) -> Any:
    """A data set's tensors, if its examples are just their rows."""
    if type(dataset) is TensorDataset:
        return dataset.tensors
    if type(dataset) is StackDataset and isinstance(columns := dataset.datasets, dict):
        return columns if all(isinstance(column, Tensor) for column in columns.values()) else None
    if type(dataset) is Subset and (whole := _columns(dataset.dataset)) is not None:
        return _rows_of(whole, dataset.indices)
    return None


class _OneMapping(Conventions):
    """The network's one argument may be a mapping, whose keys then name its inputs."""

    def by_name(self, inputs: Inputs) -> list[tuple[str, Any]]:
        (argument,) = inputs.args if len(inputs.args) == 1 else (None,)
        return [*argument.items()] if isinstance(argument, Mapping) else super().by_name(inputs)


class Data:
    """A data set in batches of `bs`. If that covers it, its inputs are read once, here."""

    def __init__(
        self, dataset: Any, bs: int, collate_fn: Callable[[Any], Any] | None, *, labelled: bool
    ) -> None:
        if isinstance(dataset, DataLoader | str) or not isinstance(dataset, Sized):
            raise InvalidValue(
                f"The data must be a data set with a length, not a {type(dataset).__name__}. For a "
                "DataLoader, pass its .dataset."
            )
        if not len(dataset):
            raise InvalidValue("The data set is empty. Pass at least one example.")
        _refuse_columns(dataset, collate_fn is not None)
        self._size, self._labelled = integer("bs", bs), labelled
        self._dataset: Any = dataset
        self._collate = collate_fn
        self.full = self._size >= len(dataset)
        self._count = -(-len(dataset) // self._size)
        self._passes = 0
        #: Whether a pass has been seen to draw random numbers or to give other values.
        self._random = False
        self._opened: Iterator[Batch] | None = None
        self._first_contents: str | None = None
        self._tensors: Batch | None = None
        self._frozen: Batch | None = None
        if collate_fn is None and (columns := _columns(dataset)) is not None:
            self._tensors = self._batch(columns, 0)
            _draw(int(self.full))
        elif self.full:
            (self._frozen,) = self._read()
            self._passes = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        opened, self._opened = self._opened, None
        for batch in opened or self._read():
            yield batch if self._frozen is None else batch._replace(inputs=self._frozen.inputs)

    def _batch(self, item: Any, number: int) -> Batch:
        if isinstance(item, Mapping):
            item = {key: item[key] for key in item if key != "labels"}, item.get("labels")
        elif type(item) not in (tuple, list) and not hasattr(item, "_fields"):
            item = (item,)
        if len(item) not in (1, 2):
            raise InvalidValue(
                f"The data set's items have {len(item)} parts. Each must be (x, y); for a network "
                "with several inputs, ((x1, x2), y)."
            )
        y = item[1] if self._labelled and len(item) == 2 else None
        return as_batch((one_argument(item[0]), y), number)

    def _read(self) -> Iterator[Batch]:
        self._passes += 1
        items = iter(DataLoader(self._dataset, self._size, collate_fn=self._collate))
        before = generator_states() if self._passes == 1 else None
        for number, item in enumerate(items):
            batch = self._batch(item, number)
            if number == 0 and self._passes <= 2:
                contents = batch.digest()
                self._random |= self._first_contents not in (None, contents)
                self._first_contents = contents
            yield batch
        self._random |= before is not None and before != generator_states()

    def batches(self) -> Batches:
        """The data as the core takes it. Call this once, just before the first pass."""
        if self._tensors is not None:
            batches = Batches(self._tensors, self._size, conventions=_OneMapping())
            batches.cut_matters = False  # a data set's rows are its examples, so no trial is needed
            return batches
        if self._frozen is not None:
            self._opened = iter(list(self._read()))
            if not self._random:
                return Batches([self._frozen], None)
        batches = Batches(self, None)
        batches.may_read_ahead = not isinstance(self._dataset, IterableDataset)
        return batches

    def proves_random(self) -> bool:
        """After the first pass, whether the second will differ. It may be begun to find out."""
        if self._tensors is None and self._frozen is None and not self._random:
            rest = self._read()
            self._opened = chain([next(rest)], rest)
        return self._random

    def labels(self) -> list[Tensor | None]:
        """The labels of one more pass."""
        read: Iterable[Batch] = self._read() if self._tensors is None else [self._tensors]
        return [batch.labels for batch in read]

    def finish(self, passes: int) -> None:
        """Leave the generator as that many passes would have."""
        _draw(passes - self._passes)
        self._passes = max(passes, self._passes)
