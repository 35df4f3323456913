"""Rows that are mixed within small groups: L'J, for a root L of a block-diagonal matrix L L'."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.scratch import at_once
from .._tape import State
from .factored import Factors
from .term import Term
from .weighted import Weighted

#: Entries of rows that are mixed at a time.
_ENTRIES = 1 << 22


class Grouping(NamedTuple):
    """Groups of `size` outputs, which lie `stride` apart in the flattened output."""

    size: int
    stride: int

    def split(self, values: Tensor) -> Tensor:
        """View `values` (..., M) as (..., A, stride, size), with each group along the last axis."""
        return values.unflatten(-1, (-1, self.size, self.stride)).mT

    def located(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The indices of these `rows` along the three axes of `split`."""
        return (
            rows // (self.size * self.stride),
            rows % self.stride,
            rows // self.stride % self.size,
        )

    def joined(self, values: Tensor) -> Tensor:
        """The inverse of `split`."""
        return values.mT.flatten(-3)


@dataclass(frozen=True)
class Root(ABC):
    """L, of shape (M, M), which has a block for each group. It is never written out."""

    grouping: Grouping

    @abstractmethod
    def times(self, vectors: Tensor) -> Tensor:
        """L u for each row u of `vectors` (T, M)."""

    @abstractmethod
    def mixed(self, rows: Tensor) -> Tensor:
        """L' times `rows` (M, X)."""

    @abstractmethod
    def is_used(self) -> Tensor:
        """Which of the M mixed rows are not zero."""

    @abstractmethod
    def _column(self, first: Tensor, second: Tensor, member: Tensor) -> Tensor:
        """One column (R, size) from each of R groups' blocks, as `Grouping.located` has them."""

    def columns(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of J that each of these mixed `rows` sums, and their factors: (R, size)."""
        first, second, member = self.grouping.located(rows)
        steps = torch.arange(self.grouping.size, device=rows.device) - member[:, None]
        return rows[:, None] + steps * self.grouping.stride, self._column(first, second, member)

    def split(self, count: int) -> list["Root"]:
        """A root for each of `count` equal batches of the examples."""
        held = {field.name: getattr(self, field.name) for field in fields(self)}
        parts: dict[str, Any] = {
            name: t.chunk(count) for name, t in held.items() if isinstance(t, Tensor)
        }
        return [replace(self, **{k: v[at] for k, v in parts.items()}) for at in range(count)]

    def mix_(self, rows: Tensor) -> Tensor:
        """`mixed` in place, a few columns at a time."""
        step = max(1, at_once(_ENTRIES, 16) // len(rows))
        for part in rows.split(step, 1):
            part.copy_(self.mixed(part))
        return rows


@dataclass(frozen=True)
class MatrixRoot(Root):
    """A root that holds each group's block: `matrices` (A, stride, size, size)."""

    matrices: Tensor

    def times(self, vectors: Tensor) -> Tensor:
        columns = self.grouping.split(vectors.to(self.matrices.dtype)).movedim(0, -1)
        return self.grouping.joined((self.matrices @ columns).movedim(-1, 0))

    def mixed(self, rows: Tensor) -> Tensor:
        groups = rows.to(self.matrices.dtype).unflatten(0, (-1, *self.grouping)).transpose(1, 2)
        return (self.matrices.mT @ groups).transpose(1, 2).reshape(rows.shape)

    def is_used(self) -> Tensor:
        return self.grouping.joined(self.matrices.any(-2))

    def _column(self, first: Tensor, second: Tensor, member: Tensor) -> Tensor:
        return self.matrices[first, second, :, member]


@dataclass(frozen=True)
class SoftmaxRoot(Root):
    """A root of a softmax's Fisher information, diag(p) - p p', in O(C) numbers for C classes.

    Class c's row becomes `scales[c] * (s[c] J[c] - sum(p s J))`. Each field is (A, size, stride).
    """

    #: The probabilities p; and their roots, or zero where the label is missing.
    probs: Tensor
    scales: Tensor
    #: The slope s of each logit in its own output, or None if all are 1.
    slopes: Tensor | None = None

    def times(self, vectors: Tensor) -> Tensor:
        scaled = vectors.reshape(-1, *self.probs.shape) * self.scales
        scaled = scaled.addcmul_(self.probs, scaled.sum(2, True), value=-1)
        return (scaled if self.slopes is None else scaled.mul_(self.slopes)).flatten(1)

    def mixed(self, rows: Tensor) -> Tensor:
        groups = rows.to(self.probs.dtype).unflatten(0, self.probs.shape)
        groups = groups if self.slopes is None else groups * self.slopes[..., None]
        centred = groups - (groups * self.probs[..., None]).sum(1, True)
        return centred.mul_(self.scales[..., None]).reshape(rows.shape)

    def is_used(self) -> Tensor:
        return (self.scales != 0).flatten()

    def _column(self, first: Tensor, second: Tensor, member: Tensor) -> Tensor:
        probs = self.probs[first, :, second]
        column = torch.zeros_like(probs).scatter_(1, member[:, None], 1).sub_(probs)
        column = column if self.slopes is None else column * self.slopes[first, :, second]
        return column * self.scales[first, member, second, None]


class Mixed(Weighted):
    """`inner`, with its rows mixed by a `root`."""

    def __init__(self, inner: Term, root: Root, output: Tensor) -> None:
        super().__init__(inner, output.new_ones(()).expand(output.shape))
        self.root = root

    def jvp(self, state: State) -> Tensor:
        return self.root.mixed(self.inner.jvp(state).T).T.contiguous()

    def scaled(self, coefficients: Tensor) -> Tensor:
        flat = coefficients.reshape(-1, self._factors.numel())
        return self.root.times(flat).reshape(coefficients.shape)

    def cross(self, other: Term) -> None:
        return None


def mixed(term: Term, root: Root, output: Tensor) -> Term:
    """`term` with its rows mixed. A layer's factors stay factors, so they can still be paired."""
    if not isinstance(term, Factors):
        return Mixed(term, root, output)
    left = term.left.transpose(0, 1)
    rows = root.mix_(left.flatten(0, 1).flatten(1).clone())
    return term.like(rows.view(left.shape).transpose(0, 1), term.right)
