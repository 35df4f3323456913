"""A linear layer's Jacobian, kept as two factors: its products, its rows, and whole steps.

For N examples at S positions, `left` is (C, N, S, A) and `right` is (N, S, B). The row of output c
of example n is the A x B matrix: sum over s of left[c, n, s] outer right[n, s]. `weights` is the
layer's slice of the state, (T, A, B), with unit stride along either A or B. Coefficients and
products are (T, N, C), in the state's dtype.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.scratch import at_once
from ..dispatch import kernel
from ..matmul import add_products, long_products, matmul, shared_right, takes_onednn
from ..probe import Draw
from ..segments import Segments
from .state import advance, row_products, row_step

#: Entries of a temporary product: few enough to stay in a CPU's cache until it is copied, and on
#: an accelerator enough to be worth a launch.
_PIECE, _DEVICE_PIECE = 1 << 20, 1 << 28


def _samples_at_once(weights: Tensor, left: Tensor) -> int:
    return at_once(len(weights), 3 * left.nbytes // len(left))


def _factors(draw: Draw, coefficients: int) -> tuple[Tensor, ...]:
    height, width = draw.lengths(19, 37)
    states = draw.state(3, height, width), *(draw.state(3, 5, 2) for _ in range(coefficients))
    return *states, draw(2, 5, 3, height), draw(5, 3, width)


@kernel(lambda draw: _factors(draw, 0))
def factored_products(weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """D J'."""
    outputs, examples = left.shape[:2]
    cotangents, products = left.reshape(outputs, examples, -1), []
    for some in weights.split(_samples_at_once(weights, left)):
        moved = shared_right(right.flatten(0, 1), some.mT.to(right.dtype))  # (T, N S, A)
        products.append(long_products(moved.reshape(len(some), examples, -1), cotangents))
    return (torch.cat(products) if products[1:] else products[0]).to(weights.dtype)


@kernel(lambda draw: _factors(draw, 1))
def factored_accumulate(weights: Tensor, coefficients: Tensor, left: Tensor, right: Tensor) -> None:
    """weights += U J."""
    outputs, examples, _, width = left.shape
    cotangents = left.reshape(outputs, examples, -1).transpose(0, 1)
    step = _samples_at_once(weights, left)
    for some, factors in zip(weights.split(step), coefficients.split(step), strict=True):
        factors = factors.transpose(0, 1).to(left.dtype)
        if some.is_cpu:
            mixed = torch.bmm(factors, cotangents).transpose(0, 1)  # (T, N, S A)
        else:  # cuBLAS writes through strides, which spares a copy
            mixed = left.new_empty(len(some), examples, cotangents.shape[2])
            torch.bmm(factors, cotangents, out=mixed.transpose(0, 1))
        mixed, inputs = mixed.reshape(len(some), -1, width), right.flatten(0, 1)
        if some.is_cpu or some.dtype == left.dtype:
            add_products(some, mixed, inputs)
            continue
        most = at_once(len(some), some.numel() // len(some) * left.element_size())
        for total, part in zip(some.split(most), mixed.split(most), strict=True):
            total += torch.bmm(part.mT, inputs.expand(len(part), -1, -1))


@kernel(lambda draw: (draw(5, 2, 19, 37), draw(2, 5, 3, 19), draw(5, 3, 37), True))
def outer_sums(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """Write, or `add`, to `out` (N, C, A, B): `left` (C, N, S, A) by `right` (N, S, B), over S.

    `out` has unit stride along either A or B.
    """
    examples, outputs, height, width = out.shape
    put = Tensor.add_ if add else Tensor.copy_
    if height * width < _PIECE // 4:  # small: outputs join the rows of one product per example
        piece = _PIECE if out.is_cpu else _DEVICE_PIECE
        step = max(1, at_once(piece, 8) // (outputs * height * width))
        parts: Iterable[tuple[Tensor, Tensor, Tensor]] = [(out, left, right)]
        if step < examples:
            parts = zip(out.split(step), left.split(step, 1), right.split(step), strict=True)
        for target, a, b in parts:
            folded = a.permute(1, 2, 0, 3).flatten(2).mT
            put(target, torch.bmm(folded, b).view(*target.shape))
        return
    for target, a in zip(out.unbind(1), left.unbind(), strict=True):
        target, a, b = (target, a, right) if target.stride(2) == 1 else (target.mT, right, a)
        if not out.is_cpu:
            target.baddbmm_(a.mT, b, beta=int(add))
        elif takes_onednn(a, height, a.shape[1], width):
            for one, x, y in zip(target, a, b, strict=True):
                put(one, matmul(x.T, y))
        else:  # where baddbmm_ would copy a strided target
            for one, x, y in zip(target, a, b, strict=True):
                one.addmm_(x.T, y, beta=int(add))


@kernel(lambda draw: (draw(5, 2, 37), draw(2, 5, 3, 37), draw(5, 3, 37), True))
def entry_sums(out: Tensor, left: Tensor, right: Tensor | None, add: bool) -> None:
    """Sum `left * right` over positions into `out` (N, C, A). None stands for ones."""
    terms = left if right is None else left * right
    sums = (terms[:, :, 0] if terms.shape[2] == 1 else terms.sum(2)).transpose(0, 1)
    (out.add_ if add else out.copy_)(sums)


@kernel(lambda draw: (draw(7, 37), *([draw(n, k) for k in (19, 3, 5, 0)] for n in (7, 37))))
def factored_cross(out: Tensor, mine: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    """Write to `out` (M, N) the dot products of two sets of rows: the layers' sum of G G' * A A'.

    Each side lists G and then A for every layer. Explicit rows are a G whose A has no columns.
    """
    out.zero_()
    for g, a, other_g, other_a in zip(
        *(s[i::2] for s in (mine, theirs) for i in (0, 1)), strict=True
    ):
        out += (g @ other_g.T).mul_(a @ other_a.T if a.shape[1] else 1)


class Layer(NamedTuple):
    """The factors of a weight whose entries lie in row-major order from the column `start`."""

    start: int
    left: Tensor
    right: Tensor

    def of(self, state: Tensor) -> Tensor:
        height, width = self.left.shape[3], self.right.shape[2]
        return state[:, self.start : self.start + height * width].unflatten(1, (height, width))


def _operands(draw: Draw) -> tuple[Any, ...]:
    segments = Segments([(0, 21), (154, 190)])
    layers = [
        Layer(21, draw(2, 6, 3, 7), draw(6, 3, 19)),
        Layer(190, draw(2, 6, 1, 5), draw(6, 1, 3)),
    ]
    state = draw.state(3, 207), draw.state(3, 207)
    return *state, draw(12, segments.width), segments, layers, draw.state(12), 2, 0.01, 0.9


@kernel(_operands)
def factored_steps(
    offsets: Tensor,
    velocity: Tensor,
    rows: Tensor | None,
    segments: Segments,
    layers: Sequence[Layer],
    target: Tensor | None,
    steps: int,
    lr: float,
    momentum: float,
) -> Tensor:
    """One step on the mean square residual of each of the examples' `steps` equal batches.

    J is `rows`, in the columns `segments`, plus one or more `layers` in other columns. Without a
    `target`, J D fits zero. Returns the sum of squared residuals before each step.
    """
    outputs, size = len(layers[0].left), len(layers[0].right) // steps
    height, rest, squares = outputs * size, segments.complement(offsets.shape[1]), []
    for step in range(steps):
        at, own = slice(step * height, (step + 1) * height), slice(step * size, (step + 1) * size)
        batch = [Layer(one.start, one.left[:, own].contiguous(), one.right[own]) for one in layers]
        residual = offsets.new_zeros(len(offsets), height)
        if rows is not None:
            residual = row_products(offsets, rows[at], segments)
        for layer in batch:
            residual += factored_products(layer.of(offsets), layer.left, layer.right).flatten(1)
        if target is not None:
            residual -= target[at]
        squares.append(residual.square().sum())
        by_example = residual.div_(height).view(-1, size, outputs)
        for layer in batch:
            factored_accumulate(layer.of(velocity), by_example, layer.left, layer.right)
        if rows is not None:
            row_step(offsets, velocity, residual, rows[at], segments, lr, momentum)
        advance(offsets, velocity, rest, -lr, momentum)
    return torch.stack(squares)
