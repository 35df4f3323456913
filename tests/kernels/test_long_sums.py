"""Sums over tens of millions of float32 entries, as in a language model's head."""

import torch

from fastlin import _kernels as kernels
from fastlin._jacobian import Jacobian


def test_norms_and_products_keep_their_digits():
    rows = torch.rand(1, 30_000_001, generator=torch.Generator().manual_seed(0))
    expected = sum(float(part.double().square().sum()) for part in rows.split(1 << 20, 1))
    jacobian = Jacobian.of_matrix(rows[:, 0], rows)
    found = (
        kernels.norms(rows).square(),
        jacobian.jvp(rows),
        jacobian.gram(),
        *jacobian.block_products(rows, rows),
    )
    assert [abs(float(value) / expected - 1) < 1e-4 for value in found] == [True] * 6
