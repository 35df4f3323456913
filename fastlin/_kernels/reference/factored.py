"""Products with a linear layer's Jacobian, kept as two factors.

For N examples at S positions, `left` is (C, N, S, A) and `right` is (N, S, B). The row of output c
of example n is the A x B matrix: sum over s of left[c, n, s] outer right[n, s]. `weights` is the
layer's slice of the state, (T, A, B), with unit stride along either A or B. Coefficients and
products are (T, N, C), in the state's dtype.
"""

import torch
from torch import Tensor

from ..dispatch import kernel
from ..matmul import add_products, shared_right


@kernel(lambda draw: (draw.state(3, 19, 37), draw(2, 5, 3, 19), draw(5, 3, 37)))
def factored_products(weights: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """D J'."""
    outputs, examples = left.shape[:2]
    moved = shared_right(right.flatten(0, 1), weights.mT.to(right.dtype))  # (T, N S, A)
    moved = moved.reshape(len(weights), examples, -1).transpose(0, 1)
    cotangents = left.reshape(outputs, examples, -1).permute(1, 2, 0)
    return torch.bmm(moved, cotangents).transpose(0, 1).to(weights.dtype)


@kernel(lambda d: (d.state(3, 19, 37), d.state(3, 5, 2), d(2, 5, 3, 19), d(5, 3, 37)))
def factored_accumulate(weights: Tensor, coefficients: Tensor, left: Tensor, right: Tensor) -> None:
    """weights += U J."""
    outputs, examples, _, width = left.shape
    cotangents = left.reshape(outputs, examples, -1).transpose(0, 1)
    mixed = torch.bmm(coefficients.transpose(0, 1).to(left.dtype), cotangents)  # (N, T, S A)
    mixed = mixed.transpose(0, 1).reshape(len(weights), -1, width)
    add_products(weights, mixed, right.flatten(0, 1))
