"""A max pool, and its transpose."""

import pytest
import torch
import torch.nn.functional as F

from fastlin._kernels import cpu
from tests.helpers.support import assert_close

TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-14}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (3, 2, 5, 11, 4), (7, 9, 6, 49, 801)], ids=str)
def test_against_the_dense_matrix(back_end, set_threads, sizes, dtype):
    copies, images, channels, places, positions = sizes
    torch.manual_seed(0)
    winners = torch.randint(positions, (images, channels, places))
    g = torch.randn(copies, images, channels, places, dtype=dtype)
    expected = torch.einsum("tnko,nkos->tnks", g.double(), F.one_hot(winners, positions).double())
    for threads in 1, 3:
        set_threads(threads)
        assert_close(back_end.max_pool_vjp(g, winners, positions), expected, TOLERANCE[dtype])
        g, winners = (t.mT.contiguous().mT for t in (g, winners))


def test_what_is_not_served():
    g, winners = torch.ones(2, 3, 4, 5), torch.ones(3, 4, 5, dtype=torch.int64)
    assert cpu.max_pool_vjp(g.bfloat16(), winners, 2) is NotImplemented
    assert cpu.max_pool_vjp(g, winners.int(), 2) is NotImplemented
    assert cpu.max_pool_vjp(g[:0], winners, 2) is NotImplemented
    for outside in winners * 2, -winners:
        with pytest.raises(ValueError, match="outside the 2 positions"):
            cpu.max_pool_vjp(g, outside, 2)
    with pytest.raises(ValueError, match="no cotangents"):
        cpu.max_pool_vjp(g, winners[:2], 2)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "window",
    [((2, 2), (2, 2), (0, 0)), ((3, 2), (2, 1), (1, 1)), ((5, 19), (7, 3), (2, 0))],
    ids=str,
)
def test_maxima_and_winners_are_torch_s(set_threads, window, dtype):
    torch.manual_seed(0)
    x = torch.randn(7, 31, 17, 19, dtype=dtype).relu()  # which has many ties
    x[0], x[1, :, ::2], x[2, :, ::3, ::2] = -torch.inf, torch.inf, torch.nan
    expected = F.max_pool2d_with_indices(x, *window)
    for threads in 1, 3:
        set_threads(threads)
        found = cpu.max_pool(x, *window)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_windows_that_torch_refuses_are_left_to_it():
    x = torch.ones(1, 2, 3, 3)
    for size, stride, padding in (4, 1, 0), (2, 0, 0), (2, 1, 2), (0, 1, 0), (2, 1, -1):
        assert cpu.max_pool(x, [size] * 2, [stride] * 2, [padding] * 2) is NotImplemented
    assert cpu.max_pool(x.mT, [2, 2], [1, 1], [0, 0]) is NotImplemented
