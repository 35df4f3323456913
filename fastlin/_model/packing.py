"""Several tensors that a model returns, as the one output that a `task` function takes apart."""

import math
from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.errors import FastlinError


class _Entries(dict[Any, Any]):
    """Stands for a mapping or a dataclass, so its entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no tensor {name!r}, only {[*self]}")
        return self[name]


class Part(NamedTuple):
    key: Any
    #: Its shape after the axes that all the parts have in common.
    shape: list[int]
    #: Whether it is the same for all examples, as a learnt dispersion is, and must be broadcast.
    shared: bool


@dataclass
class Packing:
    """How the tensors are joined along a last axis. The first return value settles that."""

    #: The entries that were asked for, if not all.
    wanted: tuple[str, ...] = ()
    parts: tuple[Part, ...] = ()
    #: The number of axes in common.
    axes: int = 0
    #: If the model returns a tuple or a list, every position or field.
    fields: list[Any] | None = None

    @classmethod
    def described(cls, saved: Mapping[str, Any]) -> "Packing":
        parts = tuple(map(Part._make, saved["parts"]))
        return cls(tuple(saved["wanted"]), parts, saved["axes"], saved["fields"])

    def _settle(self, tensors: Mapping[Any, Tensor], fields: list[Any] | None) -> None:
        chosen = {key: tensors[key] for key in self.wanted or tensors}
        main = max(chosen.values(), key=lambda tensor: tensor.ndim)
        shared = {key: t.shape[:1] != main.shape[:1] for key, t in chosen.items()}
        shapes = [main.shape if shared[key] else tensor.shape for key, tensor in chosen.items()]
        alike = [len(set(lengths)) == 1 for lengths in zip(*shapes, strict=False)]
        self.axes, self.fields = [*alike, False].index(False), fields
        pairs = zip(chosen, shapes, strict=True)
        self.parts = tuple(Part(key, list(shape[self.axes :]), shared[key]) for key, shape in pairs)

    def packed(self, tensors: Mapping[Any, Tensor], fields: list[Any] | None) -> Tensor:
        """Join the floating-point `tensors` of a return value, which has `fields` if a sequence."""
        try:
            if not self.parts:
                self._settle(tensors, fields)
            lead = next(tensors[p.key] for p in self.parts if not p.shared).shape[: self.axes]
            pieces = [
                tensors[key].expand(*lead, *shape).reshape(*lead, math.prod(shape))
                for key, shape, _ in self.parts
            ]
        except (KeyError, RuntimeError, ValueError) as error:
            shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
            raise FastlinError(
                f"The model returned tensors of shapes {shapes}, which cannot be joined for `task` "
                f"({type(error).__name__}: {error}). Pass `output=` the names of those it needs, "
                "or a function that stacks them, with the examples along the first axis."
            ) from error
        return torch.cat(pieces, -1)

    def unpacked(self, output: Tensor) -> Any:
        """What the model would have returned, with None in place of all but these tensors."""
        pieces = output.split([math.prod(part.shape) for part in self.parts], -1)
        found = _Entries(
            (part.key, piece.reshape(*output.shape[:-1], *part.shape))
            for part, piece in zip(self.parts, pieces, strict=True)
        )
        if self.fields is None:
            return found
        values = tuple(map(found.get, self.fields))
        if not isinstance(self.fields[0], str):
            return values
        kind: Any = namedtuple("Output", self.fields)  # type: ignore[misc]
        return kind(*values)


@dataclass(frozen=True)
class Unpacking:
    """A `function` of several tensors, as one of the output that they are joined in."""

    function: Callable[[Any], Any]
    packing: Packing

    def __call__(self, output: Tensor) -> Any:
        return self.function(self.packing.unpacked(output))
