"""The sketching kernels against the sketch's explicit matrix."""

import pytest
import torch

from tests.kernels.sketches import (
    LAYOUTS,
    check_units,
    product_operands,
    row_operands,
    sketched_products,
    sketched_rows,
)
from tests.kernels.triton.arena import BF16, F32, F64, Arena, assert_close, back_end, dtypes

TOLERANCE = {F32: 5e-6, BF16: 1e-2}


def small_calls(arena):
    yield "sketch_rows", row_operands(arena, (2, 3, 7, 45, 20))
    yield "sketch_products", product_operands(arena, (2, 1, 3, 19, 37, 45, 17, 20))


@dtypes(F32, BF16)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows(device, dtype, layout):
    for shape in (1, 1, 1, 1, 1), (2, 3, 7, 301, 131), (3, 2, 1, 259, 259), (1, 2, 19, 5, 9):
        arena = Arena(device, dtype)
        operands = row_operands(arena, shape, layout)
        if shape[2] == 19:
            operands[2], operands[4] = (operands[i][:1].expand(2, -1) for i in (2, 4))
        expected = sketched_rows(*operands)
        arena.call("sketch_rows", *operands)
        assert_close(operands[0], expected, TOLERANCE[F32])


@dtypes(F32, BF16)
@pytest.mark.parametrize(
    "layouts", [("entries", "entries"), ("positions", "neither"), ("neither", "positions")], ids=str
)
def test_products(device, dtype, layouts):
    for shape in [
        (1, 1, 1, 1, 1, 1, 1, 1),
        (2, 1, 3, 19, 37, 45, 17, 20),
        (1, 2, 1, 37, 136, 200, 72, 80),
        (2, 2, 1, 301, 6, 25, 6, 25),
        (3, 1, 2, 1, 13, 139, 13, 139),
        (1, 2, 2, 1, 11, 7, 11, 3),
        (1, 2, 2, 1, 40, 7, 9, 3),
        (2, 1, 2, 3, 19, 1, 19, 1),
    ]:
        arena = Arena(device, dtype)
        operands = product_operands(arena, shape, layouts)
        expected = sketched_products(*operands)
        arena.call("sketch_products", *operands)
        assert_close(operands[0], expected, TOLERANCE[dtype])


def test_units(device):
    arena = Arena(device, F32)
    check_units(lambda *operands: arena.call("sketch_units", *operands), arena, TOLERANCE[F32])
    blocks = arena.state(54).view(2, 3, 9)
    for other in blocks.double(), blocks[:, ::2], blocks[:, :0], blocks[0], blocks.view(2, 9, 3):
        assert back_end().sketch_units(other, 9, 0.1) is NotImplemented


def test_shifts_that_leave_the_sketch_write_nothing_outside_it(device):
    arena = Arena(device, F32)
    for name, (*others, shifts, length) in small_calls(arena):
        for offset in -3, 3:
            arena.call(name, *others, shifts + offset, length)


def test_what_is_left_to_the_reference(device):
    def declined(name, *operands):
        return getattr(back_end(), name)(*operands) is NotImplemented

    for name, operands in small_calls(Arena(device, F64)):
        assert declined(name, *operands)
    for name, (out, *others) in small_calls(Arena(device, F32)):
        before = out.clone()
        assert declined(name, out[:1].expand_as(out), *others)
        assert declined(name, out.mT.contiguous().mT, *others)
        for index, t in enumerate(operands := [out, *others[:-1]]):
            for fault in t.half(), t.double(), t[None], t[:0]:
                assert declined(name, *operands[:index], fault, *others[index:])
        torch.use_deterministic_algorithms(True)
        try:
            assert declined(name, out, *others)
        finally:
            torch.use_deterministic_algorithms(False)
        assert torch.equal(out, before)
