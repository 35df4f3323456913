"""The sweeps over the state, against dense float64 products."""

import pytest
import torch

from fastlin._kernels import Segments, state_dtype

GUARD = 70
DTYPES = [torch.float32, torch.float64, torch.bfloat16]
# Samples, rows, width and ranges. They leave every remainder of the register blocks, and ends that
# are shorter than, equal to and just past a group and a tile.
SHAPES = [
    (1, 1, 1, [(0, 1)]),
    (1, 7, 200, [(1, 65), (66, 129), (130, 195)]),
    (2, 2, 4100, [(0, 4100)]),
    (3, 3, 131, [(i, i + 2) for i in range(0, 130, 3)]),
    (9, 1, 2049, [(0, 2049)]),
    (10, 8, 9001, [(5, 2053), (2060, 2070), (2100, 9000)]),
    (14, 21, 1777, [(300, 1777)]),
    (37, 19, 3001, [(1, 2500), (2990, 3001)]),
    (100, 64, 1300, [(7, 1290)]),
    (6, 203, 700, [(0, 699)]),
]


class Case:
    """Operands inside NaN guard bands, with float64 copies and a dense J."""

    def __init__(self, samples, count, width, ranges, dtype):
        generator = torch.Generator().manual_seed(samples * width)
        self.bands = []

        def draw(rows, columns, dtype):
            guard = GUARD + len(self.bands)  # no two operands share a stride
            band = torch.full((rows + 2, columns + 2 * guard), torch.nan, dtype=dtype)
            inside = band[1:-1, guard:-guard]
            inside.copy_(torch.randn(rows, columns, generator=generator, dtype=torch.float64))
            self.bands.append((band, band.isnan()))
            return inside

        self.segments = Segments(ranges)
        self.covered = torch.zeros(width, dtype=torch.bool)
        for start, stop in ranges:
            self.covered[start:stop] = True
        self.dtype = state_dtype(dtype)
        self.offsets, self.velocity = (draw(samples, width, self.dtype) for _ in range(2))
        self.first = draw(samples, count, self.dtype)
        self.second = draw(count, samples, self.dtype).T
        self.rows = draw(count, int(self.covered.sum()), dtype)
        self.D, self.W, self.A, self.B = (
            t.to(torch.float64, copy=True)
            for t in (self.offsets, self.velocity, self.first, self.second)
        )
        self.J = torch.zeros(count, width, dtype=torch.float64)
        self.J[:, self.covered] = self.rows.double()

    def check(self, got, expected):
        # bfloat16 rows widen exactly, so they get float32's tolerance.
        tolerance = 1e-5 if self.dtype == torch.float32 else 1e-13
        assert got.dtype == self.dtype
        scale = max(expected.abs().max().item(), 1)
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=tolerance * scale)

    def check_state(self, offsets=None, velocity=None):
        """Covered columns hold what is given. Everything else is as it was, to the bit."""
        for got, before, after in (
            (self.offsets, self.D, offsets),
            (self.velocity, self.W, velocity),
        ):
            same = slice(None) if after is None else ~self.covered
            assert torch.equal(got[:, same].double(), before[:, same])
            if after is not None:
                self.check(got[:, self.covered], after[:, self.covered])
        assert torch.equal(self.rows.double(), self.J[:, self.covered])
        assert torch.equal(self.first.double(), self.A)
        assert torch.equal(self.second.double(), self.B)
        for band, guards in self.bands:
            assert torch.equal(band.isnan(), guards)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=SHAPES, ids=lambda shape: "x".join(map(str, shape[:3])))
def c(request, dtype):
    return Case(*request.param, dtype)


def test_row_products(back_end, c):
    c.check(back_end.row_products(c.offsets, c.rows, c.segments), c.D @ c.J.T)
    c.check_state()


def test_block_products(back_end, c):
    products = back_end.block_products(c.offsets, c.velocity, c.rows, c.segments)
    for got, left in zip(products, (c.D, c.W, c.J), strict=True):
        c.check(got, left @ c.J.T)
    c.check_state()


def test_row_accumulate(back_end, c):
    back_end.row_accumulate(c.offsets, c.first, c.rows, c.segments)
    c.check_state(c.D + c.A @ c.J)


def test_row_step(back_end, c):
    back_end.row_step(c.offsets, c.velocity, c.first, c.rows, c.segments, 0.3, 0.9)
    stepped = c.W + c.A @ c.J
    c.check_state(c.D - 0.3 * stepped, 0.9 * stepped)


def test_block_update(back_end, c):
    back_end.block_update(c.offsets, c.velocity, c.first, c.second, c.rows, c.segments, -0.3, 0.8)
    c.check_state(c.D - 0.3 * c.W + c.A @ c.J, 0.8 * c.W + c.B @ c.J)


def test_advance(back_end, c):
    back_end.advance(c.offsets, c.velocity, c.segments, -0.3, 0.8)
    c.check_state(c.D - 0.3 * c.W, 0.8 * c.W)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads(compiled, dtype, threads, set_threads):
    c = Case(3, 5, 140_001, [(3, 70_000), (70_100, 140_001)], dtype)
    set_threads(threads)
    c.check(compiled.row_products(c.offsets, c.rows, c.segments), c.D @ c.J.T)
    compiled.row_accumulate(c.offsets, c.first, c.rows, c.segments)
    compiled.advance(c.offsets, c.velocity, c.segments, -0.3, 0.8)
    c.check_state(c.D + c.A @ c.J - 0.3 * c.W, 0.8 * c.W)


def test_reference_converts_rows_in_pieces(monkeypatch):
    from fastlin._kernels.reference import state

    monkeypatch.setattr(state, "_CONVERTED_AT_ONCE", 100)
    c = Case(3, 7, 200, [(1, 65), (70, 195)], torch.bfloat16)
    state.row_accumulate.__wrapped__(c.offsets, c.first, c.rows, c.segments)
    c.check_state(c.D + c.A @ c.J)


def test_long_sums_keep_their_digits(compiled):
    """Summed in float32 lanes from end to end, this is off by a part in a thousand or worse."""
    width = 1 << 23
    row = torch.full((1, width), 1.1)
    got = compiled.row_products(row, row, Segments([(0, width)]))
    assert got.item() == pytest.approx(row[0, 0].item() ** 2 * width, rel=1e-5)


def test_a_non_finite_sample_stays_in_its_row(back_end):
    c = Case(7, 5, 300, [(0, 100), (110, 300)], torch.float32)
    c.offsets[2, 99] = torch.inf
    finite = back_end.row_products(c.offsets, c.rows, c.segments).isfinite()
    assert torch.equal(finite, (torch.arange(7) != 2)[:, None].expand(7, 5))


def test_more_rows_than_one_sweep_takes(compiled, dtype):
    c = Case(3, 1025, 150, [(3, 70), (72, 149)], dtype)
    c.check(compiled.row_products(c.offsets, c.rows, c.segments), c.D @ c.J.T)
    compiled.row_accumulate(c.offsets, c.second, c.rows, c.segments)
    compiled.row_step(c.offsets, c.velocity, c.first, c.rows, c.segments, 0.3, 0.9)
    stepped = c.W + c.A @ c.J
    c.check_state(c.D + c.B @ c.J - 0.3 * stepped, 0.9 * stepped)
