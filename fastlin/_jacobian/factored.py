"""The factored schedule: a layer's input and its cotangents stand in for its rows."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._runtime.scratch import at_once, piece_on
from .._tape import Layout, State, Tape, Weight
from .streamed import Streamed
from .term import Term

_PAIRS_AT_ONCE = 1 << 22


def _paired(left: Tensor, other: Tensor, similarity: Callable[[slice], Tensor]) -> Tensor:
    """The Gram matrix of two sets of factors, without their rows: (G G') * (A A'), summed.

    `similarity(examples)` is A A' between the positions of those examples and all the other's.
    """
    outputs, examples, positions, _ = left.shape
    theirs = other.flatten(0, 2).to(kernels.state_dtype(left.dtype))
    most = at_once(piece_on(left.device, _PAIRS_AT_ONCE), 4 * theirs.element_size())
    step = max(1, most // (outputs * positions * len(theirs)))
    blocks = []
    for start in range(0, examples, step):
        mine = left[:, start : start + step].to(theirs.dtype)
        pairs = kernels.matmul(mine, theirs.T).view(*mine.shape[:3], *other.shape[:3])
        pairs *= similarity(slice(start, start + step)).unsqueeze(2)
        blocks.append(pairs.sum((2, 5)).permute(1, 0, 3, 2).flatten(2).flatten(0, 1))
    return torch.cat(blocks) if blocks[1:] else blocks[0].contiguous()


class Linear(Term):
    """A weight (A, B), the cotangents `left` (C, N, S, A) and the inputs `right` (N, S, B)."""

    divisible = True

    def __init__(self, weight: Weight, left: Tensor, right: Tensor) -> None:
        self.weights, self.left, self.right = [weight], left.contiguous(), right.contiguous()
        self.work = right.numel() * left.shape[-1] + left.numel()
        self.nbytes = left.nbytes + right.nbytes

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

    def split(self, count: int, length: int) -> list[Term]:
        size = len(self.right) // count * length
        pairs = zip(self.left.split(size, 1), self.right.split(size), strict=True)
        return [Linear(self.weights[0], left, right) for left, right in pairs]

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
        if not isinstance(other, Linear) or other.weights != self.weights:
            return None
        if self._pairing_work() > super().cross_work(len(self.left) * len(self.right)):
            return None
        mine, theirs = (t.to(kernels.state_dtype(t.dtype)) for t in (self.right, other.right))
        return _paired(
            self.left, other.left, lambda n: torch.tensordot(mine[n], theirs, ([2], [2]))
        )


class Lookup(Term):
    """An embedding table, the cotangents `left` (C, N, S, D) and the rows read, `ids` (N, S)."""

    divisible = True

    def __init__(self, weight: Weight, left: Tensor, ids: Tensor, padding: int) -> None:
        self.weights, self.left, self.ids = [weight], left.contiguous(), ids.contiguous()
        self.padding = padding
        self.work, self.nbytes = 4 * left.numel(), left.nbytes + ids.nbytes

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

    def split(self, count: int, length: int) -> list[Term]:
        size = len(self.ids) // count * length
        pairs = zip(self.left.split(size, 1), self.ids.split(size), strict=True)
        return [Lookup(self.weights[0], left, ids, self.padding) for left, ids in pairs]

    def cross_work(self, rows: int) -> int:
        return self.left.numel() ** 2 // self.left.shape[-1]

    def cross(self, other: Term) -> Tensor | None:
        if not isinstance(other, Lookup) or other.weights != self.weights:
            return None
        mine = self.ids[:, :, None, None]
        theirs = other.ids.masked_fill(other.ids == other.padding, -1)
        return _paired(
            self.left, other.left, lambda n: (mine[n] == theirs) & (mine[n] != self.padding)
        )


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
    left, right = (t.flatten(2).transpose(0, 1).to(dtype) for t in (tangents, cotangents))
    return torch.bmm(left, right.mT).transpose(0, 1).flatten(1)


def _mix(coefficients: Tensor, cotangents: Tensor) -> Tensor:
    """The transpose of `_contract`: (T, N C) and (C, N, ...) give (T, N, ...)."""
    left = coefficients.unflatten(1, (cotangents.shape[1], -1)).transpose(0, 1)
    mixed = torch.bmm(left.to(cotangents.dtype), cotangents.flatten(2).transpose(0, 1))
    return mixed.transpose(0, 1).unflatten(2, cotangents.shape[2:])
