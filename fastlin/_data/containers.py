"""Reaching the tensors inside a user's containers, without changing the containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .graphs import is_graph


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a dataclass's instance. Any other value has none."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Mapping):
        return {}
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def with_fields(value: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of a dataclass's instance, even a frozen one, with other values."""
    result = copy.copy(value)
    for name, item in fields.items():
        object.__setattr__(result, name, item)
    return result


def is_indivisible(value: object) -> bool:
    """Whether `value` holds tensors whose first axes need not run over the examples."""
    if isinstance(value, Tensor):
        return value.is_nested
    if isinstance(value, PackedSequence) or is_graph(value):
        return True
    return bool((fields := fields_of(value)) and found(fields))


def mapped(
    function: Callable[[Any], Any], value: Any, picks: Callable[[Any], bool] = is_tensor
) -> Any:
    """`value` with `function` applied to each part that `picks` accepts. Types are kept."""
    if picks(value):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the CPU
        data, *orders = mapped(function, [value.data, *value[2:]], picks)
        return PackedSequence(data, value.batch_sizes, *orders)
    if isinstance(value, tuple | list):
        parts = [mapped(function, item, picks) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, Mapping):
        items = {key: mapped(function, item, picks) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        result = copy.copy(value)
        for key, item in items.items():
            result[key] = item
        return result
    if is_graph(value):
        graph = copy.copy(value)
        for store in graph.stores:
            store.update(mapped(function, dict(store.items()), picks))
        return graph
    if (fields := fields_of(value)) and found(fields, picks):
        return with_fields(value, mapped(function, fields, picks))
    return value


def found(value: Any, picks: Callable[[Any], bool] = is_tensor) -> list[Any]:
    """The parts of `value` that `picks` accepts, in the order in which `mapped` meets them."""
    if picks(value):
        return [value]
    if isinstance(value, PackedSequence):
        value = value.data, *value[2:]
    elif is_graph(value):
        value = value.stores
    elif not isinstance(value, tuple | list):
        value = (value if isinstance(value, Mapping) else fields_of(value)).values()
    return [part for item in value for part in found(item, picks)]
