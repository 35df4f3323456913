"""Other forms in which a model may take its inputs, where the data does not show which.

A table's integers may be measurements or an embedding's ids, a series may be a column, and a sparse
matrix may only be a way to store dense rows.
"""

from collections.abc import Iterator
from itertools import chain, combinations, count, islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._data import Inputs
from .columns import is_continuous

_MOST_TRIALS = 64


class Cast(NamedTuple):
    """A change to the tensor at one place among `Inputs.tensors`."""

    place: int
    kind: Literal["float", "dense", "column", "grad"]


def _possible(inputs: Inputs) -> list[Cast]:
    casts = []
    for place, tensor in enumerate(inputs.tensors()):
        untyped = place in inputs.untyped
        casts += [Cast(place, "float")] * (untyped and not is_continuous(tensor))
        casts += [Cast(place, "dense")] * (tensor.layout not in (torch.strided, torch.jagged))
        casts += [Cast(place, "column")] * (untyped and tensor.ndim == 1)
        casts += [Cast(place, "grad")] * tensor.is_floating_point()
    return casts


def _subsets(items: list[Cast] | list[str]) -> Iterator[tuple[object, ...]]:
    return chain.from_iterable(combinations(items, size) for size in range(len(items) + 1))


def alternatives(inputs: Inputs, error: str, tried: frozenset[Cast]) -> Iterator[frozenset[Cast]]:
    """The sets of casts that are worth a trial after `error`: first those that treat all alike."""
    possible = _possible(inputs)
    casts = [one for one in possible if one.kind != "grad" or "require grad" in error]
    kinds: list[str] = sorted({one.kind for one in casts}, reverse=True)
    alike = ([one for one in casts if one.kind in some] for some in _subsets(kinds))
    seen = {tried.intersection(possible)}
    for some in islice(chain(alike, _subsets(casts)), _MOST_TRIALS):
        if (trial := frozenset(one for one in casts if one in some)) not in seen:
            seen.add(trial)
            yield trial


def cast(inputs: Inputs, casts: frozenset[Cast], dtype: torch.dtype) -> Inputs:
    """The model's own copy of `inputs`, with those of `casts` that apply to them."""
    casts, places = casts.intersection(_possible(inputs)), count()

    def changed(tensor: Tensor) -> Tensor:
        place = next(places)
        tensor = tensor.to(dtype) if (place, "float") in casts else tensor
        tensor = tensor.to_dense() if (place, "dense") in casts else tensor
        tensor = tensor[:, None] if (place, "column") in casts else tensor
        return tensor.requires_grad_() if (place, "grad") in casts else tensor

    return inputs.map(changed)
