"""Drawing no more of the data than a Gram matrix has room for."""

import heapq
import math
from collections.abc import Iterable, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from .._data import Batch, Batches, check_ahead, prefetched
from .._data.sparse import rows_at
from .._model import ModelAdapter, eval_context, locked
from .._runtime.errors import FastlinError
from .._runtime.log import progress_bar

#: The most bytes that a batch is enlarged to, and the most of the budget.
_LARGEST, _SHARE = 1 << 28, 1 / 16
#: Activations that are allowed for, for each entry of the inputs.
_ACTIVATIONS = 1024


class Evaluated(NamedTuple):
    """A batch, the model's output on it in float64 on the CPU, and its examples' places."""

    batch: Batch
    output: Tensor
    examples: Tensor


def _output(adapter: ModelAdapter, batch: Batch) -> Tensor:
    inputs = next(prefetched([batch], adapter.device)).inputs
    output = adapter.forward(inputs).detach().to("cpu", torch.float64)
    if not output.isfinite().all():
        raise FastlinError(
            f"The model's output is NaN or infinite on batch {batch.number}. Check that batch's "
            "inputs, and the model's weights."
        )
    return output


def _indexable(data: Any, batches: Batches) -> int | None:
    """The number of examples, if they are batched here and any of them can be fetched."""
    if batches.whole is not None:
        return batches.whole.inputs.examples()
    mapped = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    return len(data) if mapped and isinstance(data, Sized) else None


def _size(adapter: ModelAdapter, first: Evaluated, count: int, budget: int) -> int:
    """The size of the fewest equal batches for `count` examples that fit, even if held as rows.

    Every two batches are multiplied apart, so a small model's time would go on the calls.
    """
    weights = sum(map(Tensor.numel, adapter.model.parameters()))
    inputs = sum(map(Tensor.numel, first.batch.inputs.tensors()))
    entries = (first.output.numel() * weights + _ACTIVATIONS * inputs) / len(first.output)
    most = max(1, int(min(_LARGEST, _SHARE * budget) / (8 * max(1, entries))))
    return math.ceil(count / math.ceil(count / most))


def _of_examples(
    adapter: ModelAdapter, data: Any, batches: Batches, chosen: Tensor, size: int
) -> list[Evaluated]:
    subset: object = (
        Subset(data, chosen.tolist())
        if batches.whole is None
        else batches.whole.map(lambda tensor: rows_at(tensor, chosen))
    )
    pairs = zip(Batches(subset, size), chosen.split(size), strict=True)
    return [Evaluated(batch, _output(adapter, batch), examples) for batch, examples in pairs]


def _of_batches(
    adapter: ModelAdapter,
    batches: Iterable[Batch],
    first: Evaluated,
    wanted: int,
    rng: np.random.Generator,
) -> tuple[list[Evaluated], int]:
    """In one pass, the fewest whole batches, taken in a random order, with `wanted` examples."""
    # Sequences may come first in the inputs, and then only the output tells the batch's size.
    legible = first.batch.inputs.examples() == len(first.output)
    reservoir: list[tuple[float, int, int, Batch]] = []
    total = held = 0
    for batch in batches:
        size = (legible and batch.inputs.examples()) or len(_output(adapter, batch))
        rank = rng.random()
        if held < wanted or rank > reservoir[0][0]:
            heapq.heappush(reservoir, (rank, total, size, batch.copy()))
            held += size
            while held - reservoir[0][2] >= wanted:
                held -= heapq.heappop(reservoir)[2]
        total += size
    parts = []
    for _, start, size, batch in sorted(reservoir, key=lambda entry: entry[1]):
        output = _output(adapter, batch)
        if len(output) != size:
            raise FastlinError(
                f"Batch {batch.number} has inputs of length {size}, but an output of shape "
                f"{tuple(output.shape)}. Put examples along the first axis of both."
            )
        parts.append(Evaluated(batch, output, torch.arange(start, start + size, device="cpu")))
    return parts, total


def draw(
    adapter: ModelAdapter,
    data: Any,
    batch_size: int | None,
    rows: int,
    budget: int,
    rng: np.random.Generator,
    progress: bool,
) -> tuple[list[Evaluated], int]:
    """Batches with about `rows` outputs in all, or every batch; and the data's count of examples.

    Batches stay whole if the user made them, or if their examples affect each other.
    """
    batches = Batches(data, batch_size)
    check_ahead(batches, targets=False)
    if adapter.uses_batch_statistics:
        batches.warn_of_default_size()
    with locked(adapter.model), eval_context(adapter.model, adapter.device, []):
        batch = batches.peek(1)[0]
        output = _output(adapter, batch)
        wanted, total = max(1, rows // output[0].numel()), _indexable(data, batches)
        first = Evaluated(batch, output, torch.arange(len(output), device="cpu"))
        if total and batches.count != 1:
            size, count = batches.size, min(total, wanted)
            stacked = batches.whole is not None  # a data set's examples may differ in shape
            if stacked and batches.resizable and batch.inputs.examples() == len(output):
                size = max(size, _size(adapter, first, count, budget))
            if (count < total or size > batches.size) and adapter.splits(batch.inputs):
                chosen = torch.from_numpy(np.sort(rng.choice(total, count, replace=False)))
                return _of_examples(adapter, data, batches, chosen, size), total
        once = iter(batches)  # tqdm asks for an iterator twice, which would begin a second pass
        reading = progress_bar(once, batches.count, "reading", "batch") if progress else once
        return _of_batches(adapter, reading, first, wanted, rng)


def thin(groupings: Iterable[Tensor], rows: int, rng: np.random.Generator) -> Tensor:
    """The indices of at most `rows` rows, in whole groups that are drawn at random.

    Each grouping labels every row. The first whose groups are all small enough is used.
    """
    for labels in groupings:
        _, groups, sizes = labels.unique(return_inverse=True, return_counts=True)
        if sizes.max() <= rows:
            order = torch.from_numpy(rng.permutation(len(sizes)))
            return torch.isin(groups, order[sizes[order].cumsum(0) <= rows]).nonzero()[:, 0]
    raise FastlinError(
        f"One prediction has {int(sizes.max()):,} classes, which is more than max_rows={rows}. "
        "Raise it, or wrap the model so that it returns fewer outputs."
    )
