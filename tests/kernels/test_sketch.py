"""The sketching kernels on the CPU, against the sketch's explicit matrix."""

import itertools

import pytest
import torch

from fastlin import _kernels
from fastlin._kernels import cpu
from tests.kernels.sketches import (
    LAYOUTS,
    check_units,
    product_operands,
    row_operands,
    sketched_products,
    sketched_rows,
)
from tests.kernels.triton.arena import BF16, F32, F64, Arena, assert_close, dtypes

CPU = torch.device("cpu")
TOLERANCE = {F32: 5e-6, BF16: 5e-6, F64: 1e-13}
#: C, N, S, B and the length.
ROWS = [
    (1, 1, 1, 1, 1),
    (2, 3, 7, 45, 20),
    (3, 2, 1, 531, 531),
    (1, 2, 129, 301, 131),
    (2, 1, 70, 23, 3),
    (2, 2, 19, 5, 9),
    (1, 2, 17, 64, 64),
]
#: C on each side, N, S, A, B, R and the length.
PRODUCTS = [
    (1, 1, 1, 1, 1, 1, 1, 1),
    (2, 1, 3, 19, 37, 45, 17, 20),
    (1, 3, 2, 65, 53, 150, 53, 67),
    (2, 2, 1, 301, 6, 25, 6, 25),
    (3, 1, 2, 1, 270, 139, 270, 139),
    (1, 2, 2, 1, 40, 7, 9, 3),
    (2, 1, 1, 5, 13, 600, 13, 531),
    (1, 1, 1, 70, 3, 4200, 2, 4200),
    (2, 1, 2, 3, 19, 1, 19, 1),
]
KINDS = {
    "sketch_rows": (row_operands, sketched_rows, ROWS[1]),
    "sketch_products": (product_operands, sketched_products, PRODUCTS[1]),
}


def check(back_end, name, arena, operands):
    expected = KINDS[name][1](*operands)
    getattr(back_end, name)(*operands)
    arena.check_guards()
    assert_close(operands[0], expected, TOLERANCE[arena.dtype])


@dtypes(F32, F64, BF16)
def test_rows(back_end, dtype):
    for shape, layout in itertools.product(ROWS, LAYOUTS):
        arena = Arena(CPU, dtype)
        check(back_end, "sketch_rows", arena, row_operands(arena, shape, layout))


@dtypes(F32, F64, BF16)
def test_products(back_end, dtype):
    for shape, layouts in itertools.product(PRODUCTS, itertools.product(LAYOUTS, repeat=2)):
        arena = Arena(CPU, dtype)
        check(back_end, "sketch_products", arena, product_operands(arena, shape, layouts))


def test_expanded_and_strided_signs_and_shifts(back_end):
    def spaced(t):
        return t.repeat_interleave(2)[::2]

    arena = Arena(CPU, F32)
    out, rows, row_signs, signs, shifts, length = row_operands(arena, ROWS[1])
    row_signs, shifts = (spaced(t[0]).expand_as(t) for t in (row_signs, shifts))
    check(back_end, "sketch_rows", arena, [out, rows, row_signs, spaced(signs), shifts, length])
    out, left, right, *vectors, length = product_operands(arena, PRODUCTS[1])
    sides = left[:, :1].expand_as(left), right.expand(2, -1, -1, -1)
    check(back_end, "sketch_products", arena, [out, *sides, *map(spaced, vectors), length])


@dtypes(F32, F64, BF16)
@pytest.mark.parametrize("side", [1, 2])
def test_positions_that_are_zero(back_end, dtype, side):
    arena = Arena(CPU, dtype)
    operands = product_operands(arena, (3 - side, side, 4, 300, 141, 141, 17, 20))
    wide = operands[side]
    wide[:, :3] *= 0
    wide[1, 1, 299, 140] = 1
    # Each entry is the only one of some position.
    wide[0, 2, :141].fill_diagonal_(1)
    wide[:, 3, ::7] = 0
    check(back_end, "sketch_products", arena, operands)
    narrow = product_operands(arena, (3 - side, side, 2, 30, 6, 25, 6, 25))
    narrow[side][:, 0, :11], narrow[side][:, 1, ::7] = 0, 0
    check(back_end, "sketch_products", arena, narrow)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_threads_share_a_row_and_repeat_themselves(compiled, set_threads, threads):
    set_threads(threads)
    for name, shape, layout in [
        ("sketch_rows", (1, 1, 901, 301, 131), "entries"),
        ("sketch_rows", (2, 2, 301, 301, 131), "positions"),
        ("sketch_rows", (3, 40, 1, 2001, 2001), "entries"),
        ("sketch_products", (1, 1, 1, 601, 90, 301, 37, 131), ("positions", "entries")),
        ("sketch_products", (5, 1, 1, 201, 90, 301, 37, 131), ("entries", "entries")),
        ("sketch_products", (1, 1, 1, 1, 601, 401, 601, 401), ("entries", "entries")),
        ("sketch_products", (1, 2, 2, 9, 301, 201, 299, 201), ("entries", "positions")),
    ]:
        arena = Arena(CPU, F32)
        operands = KINDS[name][0](arena, shape, layout)
        again = operands[0].clone()
        check(compiled, name, arena, operands)
        getattr(compiled, name)(again, *operands[1:])
        assert torch.equal(again, operands[0])


@pytest.mark.parametrize("axis", ["outputs", "examples", "positions", "width"])
def test_an_empty_axis_adds_nothing(axis):
    c, n, s, w = (
        0 if name == axis else 2 for name in ("outputs", "examples", "positions", "width")
    )
    out, x, signs = torch.ones(n, c, 5), torch.ones(c, n, s, w), torch.ones(w)
    _kernels.sketch_rows(out, x, torch.ones(n, s), signs, torch.zeros(n, s, dtype=torch.int64), 2)
    _kernels.sketch_products(out, x, x[:1], signs, signs, torch.arange(w), w)
    assert (out == 1).all()


@pytest.mark.parametrize("name", KINDS)
def test_bad_shifts_and_shapes_are_errors(name):
    operands = KINDS[name][0](Arena(CPU, F32), KINDS[name][2])
    before, (*others, shifts, length) = operands[0].clone(), operands
    for bad in shifts + 1, shifts - 1, torch.full_like(shifts, 2**63 - 1):
        with pytest.raises(ValueError, match="outside the sketch"):
            getattr(cpu, name)(*others, bad, length)
    for index, t in enumerate(operands):
        fault = 0 if t is length else t[None] if t.dim() == 1 else t[:, 1:]
        with pytest.raises(ValueError, match="have no sketch"):
            getattr(cpu, name)(*operands[:index], fault, *operands[index + 1 :])
    assert torch.equal(operands[0], before)


@pytest.mark.parametrize("name", KINDS)
def test_other_dtypes_and_overlapping_rows_are_declined(name):
    operands = KINDS[name][0](Arena(CPU, F32), KINDS[name][2])
    for index, t in enumerate(operands[:-1]):
        assert getattr(cpu, name)(*operands[:index], t.half(), *operands[index + 1 :]) is (
            NotImplemented
        )
    out = operands[0]
    for fault in out[:1].expand_as(out), out.mT.contiguous().mT:
        assert getattr(cpu, name)(fault, *operands[1:]) is NotImplemented


@dtypes(F32, F64)
def test_units(back_end, dtype, set_threads):
    set_threads(3)
    check_units(back_end.sketch_units, Arena(CPU, dtype), TOLERANCE[dtype])


def test_units_that_are_refused_or_declined():
    blocks = torch.ones(2, 3, 9)
    for bad, size in (blocks, 4), (blocks, 10), (blocks[0], 9):
        with pytest.raises(ValueError, match="have no sketch"):
            cpu.sketch_units(bad, size, 0.1)
    for other in blocks.bfloat16(), blocks[:, ::2], blocks[:, :0]:
        assert cpu.sketch_units(other, 9, 0.1) is NotImplemented
    assert _kernels.sketch_units(blocks[:, :0], 9, 0.1).shape == (0, 9)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(("buckets", "width"), [(32, 40), (33, 5), (352, 88), (413, 100)])
def test_rings_are_mixed_shuffled_and_folded(back_end, set_threads, buckets, width, dtype):
    set_threads(3)
    torch.manual_seed(0)
    rings, mixer = torch.randn(301, buckets + 9, dtype=dtype)[:, :-9], torch.randn(32, 32)
    matrix, order = torch.eye(buckets, dtype=F64), torch.randperm(buckets)
    for start in sorted({*range(0, buckets - 31, 32), buckets - 32}):
        matrix[:, start : start + 32] = matrix[:, start : start + 32] @ mixer.double()
    folding = torch.nn.functional.one_hot(torch.arange(buckets) % width).double()
    expected = rings.double() @ matrix[:, order] @ folding
    found = back_end.sketch_rings(rings, mixer.to(dtype), order, width)
    assert (found - expected).norm() < 20 * torch.finfo(dtype).eps * expected.norm()
    with pytest.raises(ValueError, match="reads outside"):
        cpu.sketch_rings(rings, mixer.to(dtype), order + 1, width)
