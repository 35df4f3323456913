"""The factored schedule: a layer's input and its cotangents stand in for its rows."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._runtime.scratch import at_once, piece_on
from .._tape import Layout, State, Tape, Weight
from .streamed import Streamed
from .term import Term

_PAIRS_AT_ONCE = 1 << 22
#: A table of up to this many rows is quickest paired as a linear layer with one-hot inputs.
_SMALL_TABLE = 256
#: Outside the fused kernel, a pair of positions costs this many multiply-adds beyond its own.
_UNFUSED = 128


class Factors(Term):
    """A weight's rows as cotangents `left` (C, N, S, A) and what they met, `right` (N, S, ...)."""

    divisible = True

    def __init__(self, weight: Weight, left: Tensor, right: Tensor, padding: int = -1) -> None:
        """`padding` is the row of a table that has no gradient."""
        self.weights, self.left, self.right = [weight], left.contiguous(), right.contiguous()
        self.padding, self.nbytes = padding, left.nbytes + right.nbytes
        looks_up = right.ndim == 2
        self.work = left.numel() + (3 * left.numel() if looks_up else right.numel() * left.shape[3])

    def like(self, left: Tensor, right: Tensor) -> "Factors":
        """A term for the same weight, with other factors."""
        return type(self)(self.weights[0], left, right, self.padding)

    def split(self, count: int, length: int) -> list[Term]:
        size = len(self.right) // count * length
        return list(map(self.like, self.left.split(size, 1), self.right.split(size)))

    @classmethod
    def work_per_pair(cls, shape: tuple[int, ...], positions: int) -> int:
        """Multiply-adds in the product of two rows, for a weight of `shape`."""
        widths = sum(shape) if cls is Linear else min(shape[0], _SMALL_TABLE) + shape[1]
        return positions**2 * (widths + _UNFUSED * (positions > 1))

    @abstractmethod
    def similarity(self, mine: Tensor, theirs: Tensor) -> Tensor:
        """A A' between two sets of positions, or stacks of such, that are laid out as `right`."""

    @abstractmethod
    def single(self) -> list[Tensor]:
        """G and A for `factored_cross`, if there is one output and that kernel suits them."""

    def paired(self, other: "Factors") -> Tensor:
        """Return J J_other' from the factors: (G G') * (A A'), summed over positions."""
        outputs, _, positions, _ = self.left.shape
        theirs = other.left.flatten(0, 2).to(kernels.state_dtype(self.left.dtype))
        most = at_once(piece_on(theirs.device, _PAIRS_AT_ONCE), 4 * theirs.element_size())
        step = max(1, most // (outputs * positions * len(theirs)))
        blocks = []
        for left, right in zip(self.left.split(step, 1), self.right.split(step), strict=True):
            pairs = kernels.matmul(left.to(theirs.dtype), theirs.T)
            pairs = pairs.view(*left.shape[:3], *other.left.shape[:3])
            similarity = self.similarity(right.flatten(0, 1), other.right.flatten(0, 1))
            pairs *= similarity.view(len(right), positions, 1, *other.right.shape[:2])
            blocks.append(pairs.sum((2, 5)).permute(1, 0, 3, 2).flatten(2).flatten(0, 1))
        return torch.cat(blocks) if blocks[1:] else blocks[0].contiguous()

    def cross(self, other: Term) -> Tensor | None:
        alike = isinstance(other, type(self)) and other.weights == self.weights
        return self.paired(other) if alike else None  # type: ignore[arg-type]


class Linear(Factors):
    """A weight (A, B), whose `right` is its inputs, (N, S, B)."""

    def jvp(self, state: State) -> Tensor:
        return kernels.factored_products(
            self.weights[0].view(state), self.left, self.right
        ).flatten(1)

    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        by_example = coefficients.reshape(-1, self.left.shape[1], self.left.shape[0])
        kernels.factored_accumulate(self.weights[0].view(state), by_example, self.left, self.right)

    def add_rows_(self, dense: Tensor) -> None:
        target = self.weights[0].view(dense).unflatten(0, (len(self.right), -1))
        left, right = self.left.transpose(0, 1).mT.to(dense), self.right[:, None].to(dense)
        if right.shape[2] == 1:
            target.addcmul_(left, right)
        else:
            target += (left.flatten(1, 2) @ right[:, 0]).view(target.shape)

    def similarity(self, mine: Tensor, theirs: Tensor) -> Tensor:
        dtype = kernels.state_dtype(mine.dtype)
        return mine.to(dtype) @ theirs.to(dtype).mT

    def single(self) -> list[Tensor]:
        return [self.left[0, :, 0], self.right[:, 0]] if self.right.shape[1] == 1 else []

    def layer(self) -> kernels.Layer | None:
        weight = self.weights[0]
        if weight.stride != (weight.shape[1], 1):
            return None
        return kernels.Layer(weight.columns.start + weight.offset, self.left, self.right)

    def _pairing_work(self) -> int:
        outputs, examples, positions, height = self.left.shape
        return (examples * positions) ** 2 * (outputs**2 * (height + 8) + self.right.shape[-1])

    def cross_work(self, rows: int) -> int:
        return min(self._pairing_work(), super().cross_work(rows))

    def cross(self, other: Term) -> Tensor | None:
        dear = self._pairing_work() > super().cross_work(len(self.left) * len(self.right))
        return None if dear else super().cross(other)


class Lookup(Factors):
    """An embedding table, whose `right` is the numbers of the rows that were read, (N, S)."""

    @property
    def ids(self) -> Tensor:
        return self.right

    def jvp(self, state: State) -> Tensor:
        def some(tables: Tensor) -> Tensor:
            rows = kernels.embedding_jvp(tables, self.ids.flatten(), self.padding)
            return _contract(rows.view(len(rows), len(self.ids), -1), self.left)

        products = [some(part) for part in self._parts(self.weights[0].view(state))]
        return torch.cat(products) if products[1:] else products[0]

    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        parts = map(self._parts, (self.weights[0].view(state), coefficients))
        for tables, some in zip(*parts, strict=True):
            g = _mix(some, self.left).flatten(1, 2)
            kernels.embedding_accumulate(tables, g, self.ids.flatten(), self.padding)

    def _parts(self, by_sample: Tensor) -> tuple[Tensor, ...]:
        each = 3 * self.left.nbytes // len(self.left)
        return by_sample.split(at_once(len(by_sample), each))

    def add_rows_(self, dense: Tensor) -> None:
        target = self.weights[0].view(dense).unflatten(0, (len(self.ids), -1))
        ids = self.ids[:, None, :, None].long()
        cotangents = self.left.transpose(0, 1).masked_fill(ids == self.padding, 0)
        target.scatter_add_(2, ids.expand_as(cotangents), cotangents.to(dense))

    def similarity(self, mine: Tensor, theirs: Tensor) -> Tensor:
        return (mine[..., None] == theirs[..., None, :]) & (mine[..., None] != self.padding)

    def single(self) -> list[Tensor]:
        if self.ids.shape[1] > 1 or (size := self.weights[0].shape[0]) > _SMALL_TABLE:
            return []
        hits = self.similarity(self.ids[:, 0], torch.arange(size, device=self.ids.device))
        return [self.left[0, :, 0], hits.to(self.left.dtype)]

    def cross_work(self, rows: int) -> int:
        return self.left.numel() ** 2 // self.left.shape[-1]


class Local(Streamed):
    """The remaining layers: their rules push tangents to their outputs, to meet the cotangents.

    The tape also holds the steps that make what these layers share among all examples.
    """

    def __init__(self, tape: Tape, exits: Mapping[int, tuple[Layout, Tensor]], budget: int) -> None:
        """`exits` has the cotangents of the sites' outputs, split by example: (C, N, ...)."""
        super().__init__(tape, budget)
        self.exits = {value: (layout, g.contiguous()) for value, (layout, g) in exits.items()}
        cotangents = [g for _, g in self.exits.values()]
        self.nbytes += sum(g.nbytes for g in cotangents)
        self.work += sum(g.numel() for g in cotangents)

    def _products(self, state: State) -> Tensor:
        like = next(iter(self.exits.values()))[1]
        shape, dtype = (len(state), like.shape[0] * like.shape[1]), kernels.state_dtype(like.dtype)
        total = like.new_zeros(shape, dtype=dtype)
        for value, tangent in self.tape.push(state):
            if value in self.exits:
                layout, g = self.exits[value]
                total += _contract(layout.split(tangent, g.shape[1]), g)
        return total

    def _seeds(self, coefficients: Tensor) -> Mapping[int, Callable[[], Tensor]]:
        def seed(layout: Layout, g: Tensor) -> Callable[[], Tensor]:
            return lambda: layout.merge(_mix(coefficients, g))

        return {value: seed(*exit) for value, exit in self.exits.items()}


def _contract(tangents: Tensor, cotangents: Tensor) -> Tensor:
    """Tangents (T, N, ...) against cotangents (C, N, ...), example by example: (T, N C)."""
    dtype = kernels.state_dtype(cotangents.dtype)
    left, right = (t.flatten(2).to(dtype) for t in (tangents, cotangents))
    return kernels.long_products(left, right).flatten(1)


def _mix(coefficients: Tensor, cotangents: Tensor) -> Tensor:
    """The transpose of `_contract`: (T, N C) and (C, N, ...) give (T, N, ...)."""
    left = coefficients.unflatten(1, (cotangents.shape[1], -1)).transpose(0, 1)
    mixed = torch.bmm(left.to(cotangents.dtype), cotangents.flatten(2).transpose(0, 1))
    return mixed.transpose(0, 1).unflatten(2, cotangents.shape[2:])
