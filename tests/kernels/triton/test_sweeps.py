"""The sweeps over the state against dense float64 algebra."""

import importlib
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from fastlin._kernels import Segments
from tests.kernels.triton.arena import BF16, F32, F64, Arena, assert_close, dtypes, exact

#: bfloat16 rows are exact inputs: the state beside them must keep float32's digits.
TOLERANCE = {BF16: 3e-6, F32: 3e-6, F64: 1e-14}
ODD, WHOLE = [(3, 40), (51, 52), (60, 131)], [(8, 16), (24, 160)]
#: Samples, rows and segments. Between them they reach every tile, and more than one of each.
shapes = pytest.mark.parametrize(
    "shape",
    [
        (1, 1, [(5, 6)]),
        (3, 5, [(1, 2100), (2103, 2110)]),
        (10, 8, WHOLE),
        (19, 13, ODD),
        (35, 16, WHOLE),
        (10, 37, WHOLE),
        (18, 64, ODD),
        (67, 35, WHOLE),
        (17, 67, ODD),
        (5, 70, WHOLE),
    ],
    ids=lambda shape: f"{shape[0]}x{shape[1]}",
)


class Sweep:
    """Operands, and in capitals their float64 copies. J has all the state's columns."""

    def __init__(self, device, dtype, samples, count, ranges, padded=False):
        arena = self.arena = Arena(device, dtype)
        self.segments, self.tolerance = (
            Segments(ranges).spaced(8 if padded else 1),
            TOLERANCE[dtype],
        )
        width = ranges[-1][1] + 8
        odd = self.segments.width % 8 != 0 and not padded
        more, more_in_rows = (-n % 8 * padded for n in (width, self.segments.width))
        self.offsets = arena.state(samples, width, gap=3 if odd else 8 + more, shift=odd)
        self.velocity = arena.state(samples, width, gap=16 + more)
        self.rows = arena.normal(count, self.segments.width, gap=8 + more_in_rows), self.segments
        self.u, self.v = arena.state(samples, count), arena.state(count, samples, gap=1).T
        self.D, self.W, self.U, self.V = map(exact, (self.offsets, self.velocity, self.u, self.v))
        self.inside = torch.zeros(width, dtype=torch.bool)
        for start, stop in ranges:
            self.inside[start:stop] = True
        self.J = torch.zeros(count, width, dtype=F64)
        for columns, packed in self.segments:
            self.J[:, columns] = exact(self.rows[0])[:, packed]

    def assert_state(self, offsets, velocity):
        for got, new, old in (self.offsets, offsets, self.D), (self.velocity, velocity, self.W):
            assert_close(exact(got)[:, self.inside], new[:, self.inside], self.tolerance)
            assert torch.equal(exact(got)[:, ~self.inside], old[:, ~self.inside])


@shapes
@dtypes(F32, BF16, F64)
def test_products(device, dtype, shape):
    if dtype == F64:
        shape = min(shape[0], 19), min(shape[1], 19), shape[2]
    s = Sweep(device, dtype, *shape)
    alone = s.arena.call("row_products", s.offsets, *s.rows)
    together = s.arena.call("block_products", s.offsets, s.velocity, *s.rows)
    for got, left in zip((alone, *together), (s.D, s.D, s.W, s.J), strict=True):
        assert got.dtype == s.arena.wide
        assert_close(got, left @ s.J.T, s.tolerance)
    s.assert_state(s.D, s.W)


@dtypes(F32, BF16)
def test_products_with_more_tiles_than_programs_repeat_exactly(device, dtype):
    s = Sweep(device, dtype, 3, 20, [(7 * i, 7 * i + 1 + i % 5) for i in range(11)])
    with mock.patch.object(importlib.import_module("fastlin._triton.products"), "_WARPS", 12):
        first, second = (
            s.arena.call("block_products", s.offsets, s.velocity, *s.rows) for _ in "12"
        )
    for got, again, left in zip(first, second, (s.D, s.W, s.J), strict=True):
        assert_close(got, left @ s.J.T, s.tolerance)
        assert torch.equal(got, again)


def test_products_in_the_tile_of_other_cards(device):
    s = Sweep(device, F32, 35, 37, WHOLE)
    with mock.patch("fastlin._triton.launch._generation", return_value=8):
        products = s.arena.call("block_products", s.offsets, s.velocity, *s.rows)
    for got, left in zip(products, (s.D, s.W, s.J), strict=True):
        assert_close(got, left @ s.J.T, s.tolerance)


@shapes
@dtypes(F32, BF16, F64)
@pytest.mark.parametrize("kernel", ["row_accumulate", "row_step", "block_update"])
def test_updates(device, kernel, dtype, shape):
    if dtype == F64:
        shape = min(shape[0], 19), *shape[1:]
    s = Sweep(device, dtype, *shape)
    if kernel == "row_accumulate":
        s.arena.call(kernel, s.offsets, s.v, *s.rows)
        s.assert_state(s.D + s.V @ s.J, s.W)
    elif kernel == "row_step":
        s.arena.call(kernel, s.offsets, s.velocity, s.u, *s.rows, 0.3, 0.9)
        s.assert_state(s.D - 0.3 * (s.W + s.U @ s.J), 0.9 * (s.W + s.U @ s.J))
    else:
        s.arena.call(kernel, s.offsets, s.velocity, s.u, s.v, *s.rows, -0.3, 0.7)
        s.assert_state(s.D - 0.3 * s.W + s.U @ s.J, 0.7 * s.W + s.V @ s.J)


@dtypes(F32, BF16)
@pytest.mark.parametrize("count", [5, 67])
def test_padded_matrices_take_vectors_but_for_the_ragged_ends(device, dtype, count):
    """The short range is out of step with the rows, and the last is brought into step by a gap."""
    alignments, launcher = [], importlib.import_module("fastlin._triton.launch").launch

    def launch(*args, **constants):
        assert all(t.data_ptr() % 16 == 0 for t in args if torch.is_tensor(t)), "would recompile"
        alignments.append(constants["ALIGN"])
        launcher(*args, **constants)

    with ExitStack() as stack:
        stack.enter_context(mock.patch("fastlin._kernels.segments._WORTH_A_LAUNCH", 32))
        for name in "products", "update", "advance":
            stack.enter_context(mock.patch(f"fastlin._triton.{name}.launch", launch))
        s = Sweep(device, dtype, 3, count, [(0, 43), (46, 57), (61, 134)], padded=True)
        assert s.segments.gaps
        alone = s.arena.call("row_products", s.offsets, *s.rows)
        together = s.arena.call("block_products", s.offsets, s.velocity, *s.rows)
        s.arena.call("row_accumulate", s.offsets, s.v, *s.rows)
        s.arena.call("row_step", s.offsets, s.velocity, s.u, *s.rows, 0.3, 0.9)
        s.arena.call("block_update", s.offsets, s.velocity, s.u, s.v, *s.rows, -0.3, 0.7)
        s.arena.call("advance", s.offsets, s.velocity, s.segments, -0.3, 0.7)
    assert alignments == [8, 1] * (6 if count == 5 else 8)
    for got, left in zip((alone, *together), (s.D, s.D, s.W, s.J), strict=True):
        assert_close(got, left @ s.J.T, s.tolerance)
    U, V = s.U @ s.J, s.V @ s.J
    D, W = s.D + V - 0.3 * (s.W + U), 0.9 * (s.W + U)
    D, W = D - 0.3 * W + U, 0.7 * W + V
    s.assert_state(D - 0.3 * W, 0.7 * W)


@dtypes(F32, F64)
@pytest.mark.parametrize("ranges", [ODD, WHOLE, [(1, 4200)]], ids=["odd", "whole", "long"])
def test_advance(device, dtype, ranges):
    s = Sweep(device, dtype, 3, 1, ranges)
    s.arena.call("advance", s.offsets, s.velocity, s.segments, -0.3, 0.7)
    s.assert_state(s.D - 0.3 * s.W, 0.7 * s.W)
