"""A random sample of the examples that does not depend on their order or their batches."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batch import Batch, Inputs
from .batches import Batches
from .keys import example_keys, is_sliceable, mixed

#: The bytes that holding a tensor takes beyond its entries.
_OVERHEAD = 1024
#: The most bytes of a sample that is copied into one tensor. Larger batches would not speed it up.
_MOST_JOINED = 1 << 23


class Sample(NamedTuple):
    batches: list[Batch]
    #: How many times as many examples the whole data has.
    growth: float
    #: Whether it was drawn from all the data, and not from their start alone.
    of_all: bool
    #: If the labels have names, about how many of each the whole data has.
    totals: dict[str, float]


def _tensors(batch: Batch) -> list[Tensor]:
    own = batch.labels, batch.masked, batch.weights
    return [t for t in (*batch.inputs.tensors(), *own) if t is not None]


def _examples(batch: Batch) -> int:
    if batch.labels is not None and batch.layout is not None:
        return batch.layout.examples(batch.labels)
    return len(batch.labels) if batch.labels is not None and batch.labels.ndim else 1


def _nbytes(batch: Batch) -> int:
    return sum(t.nbytes + _OVERHEAD for t in batch.contents() if t is not None)


def concatenated(batches: list[Batch]) -> Batch | None:
    """One batch with the examples of all these, or None unless their tensors are alike."""
    each = list(map(_tensors, batches))
    kinds = {
        (batch.labels is None, batch.masked is None, *((t.shape, t.dtype, t.device) for t in own))
        for batch, own in zip(batches, each, strict=True)
    }
    if len(kinds) > 1 or any(t.shape[:1] != (batches[0].inputs.examples(),) for t in each[0]):
        return None
    return _joined(batches)


def _joined(parts: list[Batch]) -> Batch:
    joined = iter(map(torch.cat, zip(*map(_tensors, parts), strict=True)))
    return parts[0].map(lambda _: next(joined))._replace(places=None)


def _with_masks(parts: list[Batch]) -> Batch:
    def with_mask(part: Batch) -> Batch:
        none = torch.zeros_like(part.required_labels("Regression"), dtype=torch.bool)
        return part._replace(masked=none) if part.masked is None else part

    batch = _joined(list(map(with_mask, parts)))
    return batch if batch.masked is not None and batch.masked.any() else batch._replace(masked=None)


def _read(batches: Batches, budget: int) -> list[Batch]:
    """All the batches if they are at hand. A loader is read ahead as far as `budget` bytes."""
    if batches.fixed:
        return list(batches.at_hand())
    count = 1
    while len(some := batches.peek(count)) == count and (used := sum(map(_nbytes, some))) < budget:
        count += min(count, (budget - used) * count // max(1, used) + 1)
    return some


def sample(
    batches: Batches,
    read: Callable[[Batch], Batch],
    batch_size: Callable[[Inputs], int | None],
    most: int,
    budget: int,
) -> Sample:
    """About `most` of the examples that have labels. `read` masks those that are missing.

    They are put in new batches, of the `batch_size` for the first one's inputs. If that is None,
    as examples depend on each other, the sample is of whole batches, evenly spaced. If the labels
    have names, the sample has that many of each, however rare it is.
    """
    first = batches.peek(1)[0]
    size = batch_size(first.inputs) if is_sliceable(first) else None
    whole = batches.whole if size else None
    seen = list(map(read, [whole] if whole else _read(batches, budget)))
    unseen = 1.0 if batches.fixed else (batches.count or len(seen)) / len(seen)
    of_all = batches.fixed or len(seen) == batches.count or sum(map(_nbytes, seen)) < budget
    seen = [batch for batch in seen if batch.masked is None or not batch.masked.all()]
    counts, totals = list(map(named_counts, seen)), Counter[str]()
    for own in counts:
        totals.update(own)
    names: list[str | None] = [name for name, count in totals.items() if count]
    names, every = names or [None], {name: unseen * count for name, count in totals.items()}
    if not (size and seen and all(map(is_sliceable, seen))):
        numbers = set[int]()
        for name in names:
            having = [at for at, own in enumerate(counts) if name is None or own.get(name)]
            numbers.update(having[:: max(1, sum(_examples(seen[at]) for at in having) // most)])
        chosen = [seen[at] for at in sorted(numbers)]
        return Sample(chosen, unseen * len(seen) / max(1, len(chosen)), of_all, every)

    keys = np.concatenate(list(map(example_keys, seen)))
    each = np.array([np.concatenate([_labelled(batch, name) for batch in seen]) for name in names])
    labelled = each.any(0)
    order = np.flatnonzero(labelled)[keys[labelled].argsort(kind="stable")]
    repeats = np.arange(len(order)) - np.searchsorted(keys[order], keys[order])
    order = order[mixed(keys[order] + repeats.astype(np.uint64)).argsort()]
    drawn = order[((each := each[:, order]) & (each.cumsum(1) <= most)).any(0)]
    return Sample(_gathered(seen, drawn, size), unseen * len(order) / len(drawn), of_all, every)


def as_batches(drawn: Sample, source: Batches) -> Batches:
    """The sample's batches, whose size may change if it could in their `source`."""
    parts = drawn.batches
    free = len(parts) > 1 and source.row_bytes and source.resizable and is_sliceable(parts[0])
    if not free or sum(t.nbytes for part in parts for t in _tensors(part)) > _MOST_JOINED:
        return Batches(parts, None)
    found = Batches(None, None, _examples(parts[0]), whole=_with_masks(parts))
    found.cut_matters, found.row_bytes = False, source.row_bytes
    return found


def named_counts(batch: Batch) -> dict[str, int]:
    """How many labels a batch has of each name, if they have names."""
    if batch.labels is None or batch.layout is None:
        return {}
    if batch.masked is None:
        return {name: part.numel() for name, part in batch.layout.split(batch.labels).items()}
    return {name: int((~part).sum()) for name, part in batch.layout.split(batch.masked).items()}


def _labelled(batch: Batch, name: str | None) -> np.ndarray:
    """Which examples have a label: any, or one of this `name`."""
    masked, layout = batch.masked, batch.layout
    if layout is not None and name not in layout.names:
        return np.zeros(_examples(batch), bool)
    if masked is None:
        return np.ones(_examples(batch), bool)
    masked = masked if layout is None or name is None else layout.split(masked)[name]
    return ~masked.reshape(_examples(batch), -1).all(1).cpu().numpy()


def _at(batch: Batch, places: Tensor) -> Batch:
    some = batch.map(lambda t: t[places.to(t.device, non_blocking=True)])
    return some._replace(number=0, trim=None)


def _gathered(seen: list[Batch], drawn: np.ndarray, size: int) -> list[Batch]:
    """The examples at the places `drawn`, in batches of `size` whose examples have one shape."""
    if len(seen) == 1:
        return [_with_masks([_at(seen[0], some)]) for some in torch.from_numpy(drawn).split(size)]
    starts = np.cumsum([0, *map(_examples, seen)])
    by_shape: dict[object, list[Batch]] = defaultdict(list)
    for place, number in zip(drawn, np.searchsorted(starts, drawn, "right") - 1, strict=True):
        one = seen[number].part(at := int(place - starts[number]), at + 1, 0)
        shapes = [(t.shape, t.dtype, t.device) for t in _tensors(one._replace(masked=None))]
        by_shape[(one.layout, *one.inputs.kwargs, *shapes)].append(one)
    groups = by_shape.values()
    return [
        _with_masks(each[at : at + size]) for each in groups for at in range(0, len(each), size)
    ]
