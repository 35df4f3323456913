"""The kernels that take one pass over activations, against float64."""

import pytest
import torch
import torch.nn.functional as F

from fastlin._kernels import Segments, cpu
from tests.helpers.support import assert_close

TOLERANCE = {torch.float32: 2e-6, torch.float64: 1e-14}


def test_tanh_is_within_two_units_in_the_last_place(compiled, set_threads):
    set_threads(3)
    x = torch.cat((torch.linspace(-12, 12, 100_001), torch.logspace(-37, 38, 1002)))
    expected = x.double().tanh()
    unit = torch.ldexp(torch.ones_like(expected), torch.frexp(expected).exponent - 24)
    assert ((compiled.tanh(x) - expected).abs() <= 2 * unit).all()
    special = torch.tensor([-0.0, 0.0, torch.inf, -torch.inf, torch.nan])
    found = compiled.tanh(special)
    torch.testing.assert_close(found, special.tanh(), rtol=0, atol=0, equal_nan=True)
    assert found[:2].signbit().tolist() == [True, False]
    assert cpu.tanh(x.double()) is cpu.tanh(x[::2]) is NotImplemented


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (5, 64), (301, 133)])
@pytest.mark.parametrize("centred", [False, True])
def test_layer_norm_cotangents_are_autograd_s(back_end, set_threads, centred, rows, width, dtype):
    torch.manual_seed(0)
    set_threads(3)
    x, g = torch.randn(rows, width).double(), torch.randn(width, rows, 2).double().permute(2, 1, 0)
    norm = F.layer_norm if centred else F.rms_norm
    rstd = ((x.var(1, correction=0) if centred else x.square().mean(1)) + 0.1).rsqrt()
    unit, weight = norm(x, [width], eps=0.1), torch.randn(width).double()
    pullback = torch.func.vjp(lambda x, w, b: norm(x, [width], eps=0.1) * w + b, x, weight, weight)
    expected = torch.vmap(pullback[1])(g)
    given = [t.to(dtype) for t in (g, unit, rstd, weight)]
    found = back_end.layer_norm_vjp(*given, centred, (True, True, True))
    for share, wanted in zip(found, expected, strict=True):
        assert_close(share, wanted, TOLERANCE[dtype])
    given = given[0] * given[3], *given[1:3], None
    dx, *others = back_end.layer_norm_vjp(*given, centred, (True, False, False))
    assert_close(dx, expected[0], TOLERANCE[dtype])
    assert others == [None, None]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_one_entry_makes_a_position_live(back_end, dtype):
    width = 133
    g = torch.zeros(2, 3, width, width, dtype=dtype)
    g[1, 0], g[0, 1], g[0, 2, 5, 70] = torch.eye(width) * -1e-40, -0.0, torch.nan
    expected = torch.zeros(3, width, dtype=torch.bool)
    expected[0] = expected[2, 5] = True
    for laid_out in g, g.mT.contiguous().mT:
        assert torch.equal(back_end.live_positions(laid_out), expected)


def test_a_lone_velocity_among_zeros_is_followed(back_end):
    velocity = torch.eye(200) * torch.linspace(1, 2, 200)
    offsets, before = torch.ones(200, 200), velocity.clone()
    back_end.advance(offsets, velocity, Segments([(0, 200)]), -0.5, 0.25)
    assert torch.equal(offsets, 1 - 0.5 * before) and torch.equal(velocity, 0.25 * before)
