"""What the C++ back end declines and what it refuses, before any address reaches the extension."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastlin import _kernels
from fastlin._kernels import Segments, cpu


def step_arguments(**changes):
    arguments = {
        "offsets": torch.ones(3, 100),
        "velocity": torch.ones(3, 100),
        "coefficients": torch.ones(3, 2),
        "rows": torch.ones(2, 80),
        "segments": Segments([(10, 90)]),
        "lr": 0.5,
        "momentum": 0.25,
    }
    return arguments | changes


DECLINED = {
    "transposed state": {"velocity": torch.ones(100, 3).T},
    "overlapping samples": {"velocity": torch.ones(100).expand(3, 100)},
    "transposed rows": {"rows": torch.ones(80, 2).T},
    "lazily negated rows": {"rows": torch._neg_view(torch.ones(2, 80))},
    "sparse rows": {"rows": torch.ones(2, 80).to_sparse()},
    "rows elsewhere": {"rows": torch.ones(2, 80, device="meta")},
    "coefficients elsewhere": {"coefficients": torch.ones(3, 2, device="meta")},
    "float16 rows": {"rows": torch.ones(2, 80).half()},
    "float64 rows": {"rows": torch.ones(2, 80).double()},
    "bfloat16 velocity": {"velocity": torch.ones(3, 100).bfloat16()},
    "bfloat16 coefficients": {"coefficients": torch.ones(3, 2).bfloat16()},
    "no rows": {"rows": torch.ones(0, 80), "coefficients": torch.ones(3, 0)},
    "many rows": {"rows": torch.ones(600, 80), "coefficients": torch.ones(3, 600).double()},
    "no columns": {"segments": Segments([])},
}


@pytest.mark.parametrize("why", DECLINED)
def test_declines_before_writing(why):
    arguments = step_arguments(**DECLINED[why])
    assert cpu.row_step(**arguments) is NotImplemented
    assert (arguments["offsets"] == 1).all() and (arguments["velocity"] == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"segments": Segments([(30, 110)])}, "columns 30 to 110"),
        ({"segments": Segments([(-1, 79)])}, "columns -1 to 79"),
        ({"velocity": torch.ones(3, 89)}, r"\(3, 89\)"),
        ({"velocity": torch.ones(2, 100)}, "of 3 samples"),
        ({"rows": torch.ones(2, 79)}, "79 columns"),
        ({"coefficients": torch.ones(2, 3)}, "coefficients"),
    ],
)
def test_refuses_shapes_that_would_overrun(changes, message):
    with pytest.raises(ValueError, match=message):
        cpu.row_step(**step_arguments(**changes))


@pytest.mark.parametrize(
    "key",
    [
        {"seed": -1},
        {"seed": 2**64},
        {"first_sample": 2**32 - 1},
        {"first_index": -1},
        {"stream": 2**32},
    ],
    ids=str,
)
def test_refuses_keys_that_would_wrap(key):
    with pytest.raises(ValueError, match=next(iter(key))):
        cpu.fill_normal(torch.empty(2, 5), **{"seed": 0, "std": 1.0} | key)


@pytest.mark.parametrize(
    "out", [torch.empty(5, 2).T, torch.empty(2, 5).bfloat16(), torch.empty(2, 0)]
)
def test_noise_declines(out):
    assert cpu.fill_normal(out, 0, 1.0) is NotImplemented


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("samples", "count"), [(0, 2), (3, 0), (65, 65), (2, 600)])
def test_every_size_is_served_by_someone(samples, count, dtype):
    rows = torch.ones(count, 80, dtype=dtype)
    got = _kernels.row_products(torch.ones(samples, 100), rows, Segments([(10, 90)]))
    assert torch.equal(got, torch.full((samples, count), 80.0))


def test_calls_from_several_threads():
    def product(value):
        state, rows = torch.full((4, 50_000), float(value)), torch.ones(3, 50_000)
        return cpu.row_products(state, rows, Segments([(0, 50_000)]))

    with ThreadPoolExecutor(4) as pool:
        for value, got in enumerate(pool.map(product, range(16))):
            assert (got == value * 50_000).all()
