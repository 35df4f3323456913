"""Last-layer steps against the iteration written out."""

from itertools import pairwise

import pytest
import torch

from tests.kernels.triton.arena import F32, F64, Arena, assert_close, exact

TOLERANCE = {F32: 5e-6, F64: 1e-13}


def check(device, dtype, rows, width, bounds, targeted):
    arena = Arena(device, dtype)
    offsets, velocity, x = (arena.state(n, width) for n in (rows, rows, bounds[-1]))
    y = arena.state(bounds[-1], 2) if targeted else None
    D, W, X, lr = exact(offsets), exact(velocity), exact(x), 0.3 / width
    wanted = torch.zeros(rows, len(x), dtype=F64)
    for row in range(targeted):
        wanted[row] = exact(y)[:, row % 2]
    expected = []
    for start, stop in pairwise(bounds):
        residual = D @ X[start:stop].T - wanted[:, start:stop]
        expected.append(residual.square().sum(1))
        stepped = W + residual @ X[start:stop] / (stop - start)
        D, W = D - lr * stepped, 0.9 * stepped

    squares = arena.call("feature_steps", offsets, velocity, x, y, targeted, bounds, lr, 0.9)
    for got, want in (squares, torch.stack(expected)), (offsets, D), (velocity, W):
        assert got.dtype == dtype
        assert_close(got, want, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(F32, width) for width in (1, 129, 130, 769, 2049, 4097)]
    + [(F64, width) for width in (37, 1025, 4097)],
    ids=str,
)
def test_every_width(device, dtype, width):
    check(device, dtype, 3, width, [0, 9, 10, 13], 2)


@pytest.mark.parametrize("targeted", [0, 2, 4])
@pytest.mark.parametrize("bounds", [[0, 1], [5, 37, 53, 70, 71], range(0, 13, 4)], ids=str)
def test_batches_and_targets(device, bounds, targeted):
    check(device, F32, 4, 21, bounds, targeted)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(("bounds", "targeted"), [([2, 10, 11, 14], 2), ([0, 31, 40], 0)], ids=str)
def test_rows_too_wide_for_the_registers(device, dtype, bounds, targeted):
    check(device, dtype, 3, 4099, bounds, targeted)
