"""The C++ kernels beside their references and a plain copy, timed by pytest-benchmark.

Each result's `extra_info` has the rate in GB/s of the bytes that a single sweep must move.
"""

import argparse
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from fastlin._kernels import Segments, cpu, dispatch, state_dtype
from fastlin._kernels.probe import mismatch

# Samples, rows and columns. The first is an eighth of GPT-2's matrices, far past any cache.
SHAPES = [(10, 8, 10_616_832), (10, 64, 2_000_000), (100, 8, 1_000_000), (10, 8, 60_000)]
# Each kernel's arguments, its reads and writes of a T x P state, and its reads of the rows.
KERNELS = {
    "row_products": (lambda o: (o.D, o.J, o.segments), 1, 1),
    "block_products": (lambda o: (o.D, o.W, o.J, o.segments), 2, 1),
    "row_accumulate": (lambda o: (o.D, o.U, o.J, o.segments), 2, 1),
    "row_step": (lambda o: (o.D, o.W, o.U, o.J, o.segments, 1e-3, 0.9), 4, 1),
    "block_update": (lambda o: (o.D, o.W, o.U, o.U, o.J, o.segments, -1e-3, 0.9), 4, 1),
    "advance": (lambda o: (o.D, o.W, o.segments, -1e-3, 1.0), 4, 0),
    "fill_normal": (lambda o: (o.D, 0, 0.01), 1, 0),
}


@pytest.fixture(scope="module", params=SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def shape(request):
    return request.param


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def operands(request, shape):
    samples, count, width = shape
    dtype = getattr(torch, request.param)
    D, W = torch.ones(2, samples, width + 768, dtype=state_dtype(dtype))
    return SimpleNamespace(
        D=D,
        W=W,
        J=torch.ones(count, width, dtype=dtype),
        U=torch.ones(samples, count, dtype=D.dtype),
        segments=Segments([(0, width // 3), (width // 3 + 768, width + 768)]),
        label=f"T={samples} M={count} P={width} {request.param}",
    )


def measure(benchmark, group, function, arguments, moved):
    benchmark.group = group
    small = moved < 1 << 26
    benchmark.pedantic(function, arguments, rounds=30 if small else 3, warmup_rounds=int(small))
    if benchmark.stats:
        benchmark.extra_info["GB/s"] = moved / benchmark.stats["min"] / 1e9


def test_copy(benchmark, operands):
    D, W = operands.D, operands.W
    measure(benchmark, f"{operands.label} copy", W.copy_, (D,), 2 * D.nbytes)


@pytest.mark.parametrize("side", ["C++", "PyTorch"])
@pytest.mark.parametrize("name", KERNELS)
def test_kernel(benchmark, operands, name, side):
    arguments, state_passes, row_passes = KERNELS[name]
    dtype = operands.J.dtype
    if not row_passes and dtype != operands.D.dtype:
        pytest.skip("the rows' dtype plays no part")
    reference, probe = dispatch.KERNELS[name]
    function = reference
    if side == "C++":
        function = getattr(cpu, name)
        assert mismatch(function, reference, probe, operands.D.device, dtype) is None
        assert function(*arguments(operands)) is not NotImplemented
    moved = state_passes * operands.D.nbytes + row_passes * operands.J.nbytes
    measure(benchmark, f"{operands.label} {name}", function, arguments(operands), moved)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench study kernels",
        description=__doc__,
        epilog="Other options, such as -k row_step, go to pytest.",
    )
    _, options = parser.parse_known_args(argv)
    command = [sys.executable, "-m", "pytest", __file__, "--benchmark-columns=min,median,rounds"]
    return subprocess.run([*command, *options]).returncode
