"""Recognising a loader that gives each rank a share of its data set, and putting the whole back."""

import copy
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler

from .._runtime.errors import FastlinError

#: Where Accelerate's and Lightning Fabric's loaders keep the one that they wrap.
_WRAPPED = "base_dataloader", "_dataloader"
#: Where a loader, its iterator or a sampler keeps the sampler that it draws from.
_DRAWS_FROM = "batch_sampler", "_batch_sampler", "_index_sampler", "sampler"


class Whole(Sampler[int]):
    """The `indices` that a distributed sampler divides among its `replicas`, without its padding.

    They come in the data set's order, unless they are left `shuffled`, as the sampler drew them.
    """

    def __init__(self, indices: np.ndarray, replicas: int, shuffled: bool = False) -> None:
        self.indices, self.replicas, self.shuffled = indices, replicas, shuffled

    def order(self) -> np.ndarray:
        return self.indices if self.shuffled else np.sort(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.order().tolist())

    def __len__(self) -> int:
        return len(self.indices)


def bare(data: Any) -> Any:
    """The loader that `data` wraps, if it is Accelerate's or Fabric's; or else `data`."""
    held = getattr(data, "__dict__", {})
    return next((held[name] for name in _WRAPPED if isinstance(held.get(name), DataLoader)), data)


def _samplers(loader: Any) -> list[Any]:
    """The samplers of `loader`, from the outermost to the one that picks the examples."""
    found = [loader]
    while True:
        inner = (getattr(found[-1], name, None) for name in _DRAWS_FROM)
        new = next((s for s in inner if s is not None and all(s is not f for f in found)), None)
        if not hasattr(new, "__iter__"):
            return found[1:]
        found.append(new)


def _replicas(sampler: Any) -> int:
    """Torch's samplers have a `num_replicas`, as do their imitators. Accelerate's is otherwise."""
    for count, own in ("num_replicas", "rank"), ("num_processes", "process_index"):
        if hasattr(sampler, own) and isinstance(found := getattr(sampler, count, None), int):
            return found
    return 0


def replicas_of(data: Any) -> int:
    """How many ranks `data` is made to be divided among, or 0 if it is not such a loader."""
    if type(data) in (torch.Tensor, tuple, list, dict) or not hasattr(data, "__iter__"):
        return 0
    if type(data).__name__ == "DataLoaderDispatcher" and _replicas(data.state) > 1:
        return _replicas(data.state)
    dataset = loader.dataset if isinstance(loader := bare(data), DataLoader) else data
    parts = [dataset] * isinstance(dataset, IterableDataset) + _samplers(loader)
    return max(map(_replicas, parts), default=0)


def _refusal(what: object) -> FastlinError:
    return FastlinError(
        f"This loader gives each rank only a share of the data, and its {type(what).__name__} does "
        "not show what the whole is. Pass a DataLoader with torch's own DistributedSampler and "
        "BatchSampler, or one with no distributed sampler, or the data set itself."
    )


def _apart(sampler: Any) -> Any:
    """A copy that can be run through without moving `sampler` on."""
    other = copy.copy(sampler)
    if isinstance(generator := getattr(other, "generator", None), torch.Generator):
        other.generator = torch.Generator(generator.device)
        other.generator.set_state(generator.get_state())
    if "_sampler" in getattr(getattr(other, "dataset", None), "__dict__", ()):  # Lightning's
        other.dataset = copy.copy(other.dataset)
        other.dataset._sampler = _apart(other.dataset._sampler)
    return other


def _drawn(sampler: Any) -> list[Any]:
    """What a distributed `sampler` would give if there were one rank."""
    if not (hasattr(getattr(sampler, "dataset", None), "__len__") and hasattr(sampler, "__len__")):
        raise _refusal(sampler)
    total, alone = len(sampler.dataset), _apart(sampler)
    vars(alone).update(num_replicas=1, rank=0, num_samples=total, total_size=total)
    try:
        indices = list(alone)
    except Exception as error:
        raise _refusal(sampler) from error
    # Otherwise it draws only some of its data set, or each example several times.
    if len(indices) != total or abs(len(sampler) - total / sampler.num_replicas) > 1:
        raise _refusal(sampler)
    return indices


def undivided(data: Any) -> Any:
    """`data`; or if it is one rank's loader, a copy that gives all the examples, each once."""
    if not (replicas := replicas_of(data)):
        return data
    try:
        return _whole_loader(data, replicas)
    except FastlinError:
        if replicas > 1:
            raise
        return data  # which is whole as it is


def _whole_loader(data: Any, replicas: int) -> Any:
    if not isinstance(loader := bare(data), DataLoader):
        raise _refusal(data)
    # Accelerate's shard and Lightning's record of the indices pass on another sampler's batches.
    passing = "BatchSamplerShard", "_IndexBatchSamplerWrapper"
    samplers = [s for s in _samplers(loader) if type(s).__name__ not in passing]
    if not any(map(_replicas, _samplers(loader))):
        raise _refusal(loader.dataset)
    size = None
    if type(samplers[0]).__iter__ is BatchSampler.__iter__:
        size = samplers.pop(0).batch_size
    elif loader.batch_sampler is not None or not _replicas(samplers[0]):
        raise _refusal(samplers[0])
    if not _replicas(sampler := samplers[0]) and any(map(_replicas, samplers)):
        raise _refusal(sampler)
    indices = _drawn(sampler) if _replicas(sampler) else list(_apart(sampler))
    if not all(issubclass(kind, numbers.Integral) for kind in set(map(type, indices))):
        raise _refusal(sampler)
    return with_sampler(_apart(loader), Whole(np.array(indices, np.int64), replicas), size)


def with_sampler(loader: Any, whole: Whole, size: int | None) -> Any:
    """A copy of `loader` that takes its indices from `whole`, `size` at a time or else singly."""
    batches = None if size is None else BatchSampler(whole, size, False)
    settings: dict[str, Any] = {"sampler": whole if batches is None else batches}
    if loader.batch_sampler is not None:
        settings = {"sampler": whole, "batch_sampler": batches, "batch_size": size}
    settings |= {"drop_last": False, "persistent_workers": False, "in_order": True}
    vars(other := copy.copy(loader)).update(settings, _iterator=None)  # setting them is an error
    return other


def whole_of(source: Any) -> tuple[Whole, int | None] | None:
    """The sampler and the batch size of a loader that `undivided` made; or None for other data."""
    samplers = _samplers(source) if isinstance(source, DataLoader) else []
    if not (samplers and isinstance(samplers[-1], Whole)):
        return None
    return samplers[-1], getattr(samplers[0], "batch_size", None)
