"""Named outputs, or their labels, as one tensor."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._runtime.errors import FastlinError
from .arrays import label_tensors


def quoted(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "nothing"


def is_names(value: object) -> bool:
    """Whether `value` is a list of names, as `fit` takes for its `labels` and its `output`."""
    listed = isinstance(value, list | tuple | Set) and len(value) > 0
    return listed and all(isinstance(name, str) for name in cast(Iterable[object], value))


class NamedParts(NamedTuple):
    """Where each name's entries lie along the last axis of a joined tensor.

    Parts that share their first axis lie side by side, as (N, C), and `shapes` are one example's.
    Others, such as molecules and atoms, are `flat`: end to end, as (M,), and `shapes` are whole.
    """

    #: In sorted order, so that the order of a user's keys never matters.
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    flat: bool

    @classmethod
    def of(cls, parts: Mapping[str, Tensor]) -> "NamedParts":
        """The layout of `parts`, each of which has a first axis."""
        names, flat = tuple(sorted(parts)), len({len(part) for part in parts.values()}) != 1
        return cls(names, tuple(tuple(parts[name].shape[not flat :]) for name in names), flat)

    @classmethod
    def described(cls, saved: Sequence[Any]) -> "NamedParts":
        """Rebuild a layout that has been through JSON."""
        return cls(tuple(saved[0]), tuple(map(tuple, saved[1])), saved[2])

    @property
    def sizes(self) -> list[int]:
        """Each name's length along the last axis."""
        return list(map(math.prod, self.shapes))

    def examples(self, joined: Tensor) -> int:
        """The rows of the shortest part, which stand for the examples if the layout is flat."""
        lengths = (shape[0] for shape in self.shapes if shape[0])
        return min(lengths, default=0) if self.flat else len(joined)

    def join(self, parts: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(map(parts.__getitem__, self.names), self.sizes, strict=True)
        pieces = [part.reshape(n if self.flat else (len(part), n)) for part, n in pairs]
        return torch.cat(pieces, -1) if pieces[1:] else pieces[0]

    def split(self, joined: Tensor, leading: int = 0) -> dict[str, Tensor]:
        """Each name's entries in its own shape, after any `leading` axes, such as the samples'."""
        before = joined.shape[: leading + (not self.flat)]
        pieces = zip(self.names, joined.split(self.sizes, -1), self.shapes, strict=True)
        return {name: piece.reshape(*before, *shape) for name, piece, shape in pieces}

    def owners(self, joined: Tensor) -> Tensor:
        """Each entry's example, flat and on the CPU. Longer parts are dealt evenly among them."""
        count, owners = self.examples(joined), {}
        for name, part in self.split(joined).items():
            rows = torch.arange(len(part), device="cpu") * count // max(1, len(part))
            owners[name] = rows.view(-1, *[1] * (part.ndim - 1)).expand(part.shape)
        return self.join(owners).flatten()

    def place(self, entry: int) -> tuple[str, int]:
        """The name that an entry of the flattened tensor has, and its row in that part."""
        row, entry = divmod(entry, sum(self.sizes))
        for name, shape, size in zip(self.names, self.shapes, self.sizes, strict=True):
            if entry < size:
                return name, entry // math.prod(shape[1:]) if self.flat else row
            entry -= size
        raise IndexError(entry)


def joined_labels(
    given: Mapping[Any, Any], number: int
) -> tuple[Tensor, Tensor | None, NamedParts]:
    """Batch `number`'s labels as one tensor, where NumPy masked any, and their layout."""
    if odd := [key for key in given if not isinstance(key, str)]:
        raise FastlinError(
            f"The labels of batch {number} have the keys {quoted(odd)}. They must be strings: the "
            "names of the model's outputs."
        )
    read = {name: label_tensors(one, number) for name, one in given.items() if one is not None}
    if not read:
        return torch.empty(0, device="cpu"), None, NamedParts((), (), True)
    device = next(iter(read.values()))[0].device
    parts = {name: torch.atleast_1d(labels.to(device)) for name, (labels, _) in read.items()}
    if not all(part.is_floating_point() for part in parts.values()):
        # Joined to half precision, whole numbers would be rounded.
        halves = torch.float16, torch.bfloat16
        parts = {name: one.float() if one.dtype in halves else one for name, one in parts.items()}
    layout, masks = NamedParts.of(parts), {name: masked for name, (_, masked) in read.items()}
    if all(masked is None for masked in masks.values()):
        return layout.join(parts), None, layout
    every = {
        name: torch.zeros_like(part).bool() if (own := masks[name]) is None else own.to(device)
        for name, part in parts.items()
    }
    return (
        layout.join(parts),
        layout.join({n: torch.atleast_1d(m) for n, m in every.items()}),
        layout,
    )


def label_counts(labels: Tensor, masked: Tensor | None, layout: NamedParts) -> dict[str, int]:
    """How many labels each name has that are not `masked`."""
    if masked is None:
        return {name: part.numel() for name, part in layout.split(labels).items()}
    return {name: int((~part).sum()) for name, part in layout.split(masked).items()}
