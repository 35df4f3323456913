"""Joining a data set's examples into a batch: torch's default, and what that drops or refuses."""

import copy
import sys
from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from .._runtime.errors import FastlinError
from .arrays import has_masks, is_numbers, is_scipy, stack_masked
from .containers import fields_of, mapped, with_fields
from .frames import is_pandas
from .graphs import batch_of_graphs, is_graph


class _Leaf(ABC):  # noqa: B024
    """Any type that torch's `collate` does not look into."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return not issubclass(kind, Mapping | Sequence)


def _stacked(items: Any, *, collate_fn_map: Any) -> Any:
    first = items[0]
    if has_masks(items):
        return stack_masked(items)
    if isinstance(first, Tensor) and first.layout != torch.strided and not first.is_nested:
        return torch.stack([item.to_sparse_coo() for item in items])
    if isinstance(first, tuple(default_collate_fn_map)):
        return default_collate(items)
    if is_graph(first):
        return batch_of_graphs(list(items))
    if is_scipy(first):
        return sys.modules["scipy.sparse"].vstack(items)
    if is_pandas(first):
        return sys.modules["pandas"].DataFrame(items) if first.ndim == 1 else np.stack(items)
    if fields_of(first):
        fields = collate([fields_of(item) for item in items], collate_fn_map=collate_fn_map)
        return with_fields(first, fields)
    return None if all(item is None for item in items) else default_collate(items)


def collated(examples: list[Any]) -> Any:
    """`default_collate`, which also keeps NumPy's masks and joins graphs, rows and dataclasses."""
    joins: dict[Any, Any] = {
        kind: _stacked if isinstance(kind, type) and issubclass(kind, _Leaf) else join
        for kind, join in default_collate_fn_map.items()
    }
    try:
        return collate(examples, collate_fn_map=joins | {_Leaf: _stacked}) if examples else None
    except (TypeError, RuntimeError, ValueError, KeyError) as error:
        raise FastlinError(
            f"The data set's examples cannot be stacked into a batch ({type(error).__name__}: "
            f"{error}). Pass a DataLoader whose collate_fn pads or converts them."
        ) from error


def collated_with_lists(examples: list[Any]) -> Any:
    """Collate `examples`, reading a list of numbers in one as a vector, not as several inputs."""
    if not any(map(is_numbers, _parts(examples[0]))):
        return collated(examples)
    return collated([mapped(np.array, example, is_numbers) for example in examples])


def collated_beside(examples: list[Any], key: Any) -> Any:
    """`collated_with_lists`, but labels under `key` that cannot be stacked stay a list."""
    try:
        return collated_with_lists(examples)
    except FastlinError:
        keyed = isinstance(first := examples[0], Mapping)
        if not (key in first if keyed else isinstance(first, tuple | list) and len(first) > 1):
            raise
    batch = collated_with_lists(
        [{**one, key: 0} if keyed else (one[0], 0, *one[2:]) for one in examples]
    )
    batch[key] = [one[key] for one in examples]
    return batch


def with_batches(loader: DataLoader[Any], function: Callable[[Any], Any]) -> DataLoader[Any]:
    """A copy of `loader` that yields `function` of each batch, called outside any worker."""

    def batches(self: DataLoader[Any]) -> Iterator[Any]:
        return map(function, kind.__iter__(self))

    kind, changed = type(loader), copy.copy(loader)
    changed.__class__ = type(kind.__name__, (kind,), {"__iter__": batches})
    return changed


def _parts(example: Any) -> Any:
    if isinstance(example, Mapping):
        return example.values()
    return example if isinstance(example, tuple) else ()
