"""Momentum steps on a Jacobian that is made of rows and factored layers, in one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import kernel
from ..probe import Draw
from ..segments import Segments
from .factored import factored_accumulate, factored_products
from .state import advance, row_products, row_step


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
    carry: Tensor,
    rows: Tensor | None,
    segments: Segments,
    layers: Sequence[Layer],
    target: Tensor | None,
    steps: int,
    lr: float,
    momentum: float,
) -> Tensor:
    """The examples are `steps` equal batches, and each gives a step on its mean square residual.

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
            factored_accumulate(layer.of(carry), by_example, layer.left, layer.right)
        if rows is not None:
            row_step(offsets, carry, residual, rows[at], segments, lr, momentum)
        advance(offsets, carry, rest, -lr, momentum)
    return torch.stack(squares)
