"""What a module returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class Regression(NamedTuple):
    mean: Tensor
    variance: Tensor
    predictive_variance: Tensor


class Classification(NamedTuple):
    mean: Tensor
    variance: Tensor
    probs: Tensor


class Outputs(NamedTuple):
    """A classifier's result if its outputs are not logits, or its class axis is unknown."""

    mean: Tensor
    variance: Tensor


class Labels(NamedTuple):
    """The moments of the outputs and of the labels, where `task` is a function."""

    mean: Tensor
    variance: Tensor
    predictive_mean: Tensor
    predictive_variance: Tensor


def _saved_as_tuple(named: Any) -> Any:
    """A tuple with the fields of `named`, which an exported file holds as a plain one.

    Torch would save a named tuple as a reference to its class, which only fastlin can resolve.
    """

    def field(at: int) -> property:
        return property(lambda result: result[at])

    fields = {name: field(at) for at, name in enumerate(named._fields)}
    kind = type(named.__name__, (tuple,), fields)
    pytree.register_pytree_node(
        kind,
        lambda result: (list(result), None),
        lambda parts, _: kind(parts),
        flatten_with_keys_fn=lambda result: (
            [(pytree.SequenceKey(at), part) for at, part in enumerate(result)],
            None,
        ),
        serialized_type_name=".".join((__name__, named.__name__, *named._fields)),
    )
    pytree.SUPPORTED_SERIALIZED_TYPES[kind] = pytree.SUPPORTED_SERIALIZED_TYPES[tuple]
    return kind


_EXPORTED = {named: _saved_as_tuple(named) for named in (Regression, Classification, Outputs)}


def exportable(named: Any) -> Any:
    """Let `result` take another kind of named tuple, and return that kind."""
    _EXPORTED[named] = _saved_as_tuple(named)
    return named


def result(named: Any, *parts: Tensor) -> Any:
    """`named(*parts)`, or under `torch.export` a tuple that loads without fastlin."""
    # In torch 2.11, `is_exporting()` is true under `torch.compile` too.
    return _EXPORTED[named](parts) if torch.compiler._is_exporting_flag else named(*parts)
