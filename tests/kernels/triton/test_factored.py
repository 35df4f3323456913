"""The fused factored kernels against the Jacobian written out."""

import pytest
import torch

from tests.kernels.test_cross import written_out
from tests.kernels.triton.arena import BF16, F32, F64, Arena, assert_close, dtypes, exact

TOLERANCE = {F32: 5e-6, BF16: 1e-2}


@dtypes(F32, BF16)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 1, 1),
        (2, 3, 5, 7, 67, 69),
        (2, 2, 3, 47, 72, 40),
        (3, 10, 33, 1, 8, 40),
        (2, 2, 3, 5, 19, 1),
        (2, 1, 4, 3, 1, 19),
    ],
    ids=str,
)
def test_factored(device, dtype, transposed, shape):
    samples, outputs, examples, length, height, width = shape
    arena = Arena(device, dtype)
    if transposed:
        weights = arena.state(samples, width, height, gap=8).mT
        left = arena.normal(outputs, examples, height, length).mT
        right = arena.normal(examples, length, width, gap=3, shift=1)
        u = arena.state(samples, outputs, examples).mT
    else:
        weights = arena.state(samples, height * width, gap=8).unflatten(1, (height, width))
        left = arena.normal(outputs, examples, length, height)
        right = arena.normal(examples, length, width)
        u = arena.state(samples, examples, outputs)
    D, J = exact(weights), torch.einsum("cnsa,nsb->ncab", exact(left), exact(right))

    products = arena.call("factored_products", weights, left, right)
    assert products.dtype == F32
    assert_close(products, torch.einsum("tab,ncab->tnc", D, J), TOLERANCE[dtype])
    arena.call("factored_accumulate", weights, u, left, right)
    assert_close(weights, D + torch.einsum("tnc,ncab->tab", exact(u), J), TOLERANCE[dtype])


@dtypes(F32, BF16)
def test_accumulating_nothing_keeps_every_digit_of_the_state(device, dtype):
    arena = Arena(device, dtype)
    weights, factors = arena.state(2, 16, 24), (arena.normal(2, 3, 5, 16), arena.normal(3, 5, 24))
    before = weights.clone()
    arena.call("factored_accumulate", weights, arena.state(2, 3, 2).zero_(), *factors)
    assert torch.equal(weights, before)


@dtypes(F32, F64)
@pytest.mark.parametrize(
    "shape", [(1, 1, (1, 1)), (67, 5, (19, 0)), (3, 130, (17, 3, 1, 40, 5, 0))], ids=str
)
def test_cross(device, dtype, shape):
    *sizes, widths = shape
    arena = Arena(device, dtype)
    out = arena.blank(*sizes, dtype=dtype, gap=3)
    mine, theirs = ([arena.normal(n, k, gap=1) for k in widths] for n in sizes)
    arena.call("factored_cross", out, mine, theirs)
    assert_close(out, written_out(mine) @ written_out(theirs).T, TOLERANCE.get(dtype, 1e-13))
