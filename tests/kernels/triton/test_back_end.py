"""What the back end serves, declines and reports."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from fastlin._kernels import Segments, dispatch
from fastlin._kernels.probe import Draw, mismatch
from tests.kernels.triton.arena import (
    BF16,
    F32,
    F64,
    Arena,
    back_end,
    dtypes,
    error,
    exact,
    matmul_precision,
)
from tests.kernels.triton.marks import REAL_CARD

SWEEPS = ["row_products", "block_products", "row_accumulate", "row_step", "block_update"]
PRODUCTS = [*SWEEPS, "factored_products", "factored_accumulate", "attention_jvp"]
STATE_ONLY = ["advance", "feature_steps", "fill_normal"]
SKETCHES = ["sketch_rows", "sketch_products"]
SERVED = {
    F32: [*PRODUCTS, *SKETCHES, *STATE_ONLY, "factored_cross", "sketch_units"],
    BF16: PRODUCTS + SKETCHES,
    F64: [*SWEEPS, *STATE_ONLY, "factored_cross"],
}


def probe(name, device, dtype=F32):
    return list(dispatch.KERNELS[name][1](Draw(device, dtype)))


def tensors(*values):
    flat = [t for value in values for t in (value if isinstance(value, tuple) else [value])]
    return [t for t in flat if isinstance(t, torch.Tensor)]


def assert_declined(name, *args):
    before = [t.clone() for t in tensors(*args)]
    assert getattr(back_end(), name)(*args) is NotImplemented, name
    assert all(map(torch.equal, tensors(*args), before))


@dtypes(F32, BF16, F64)
def test_first_use_checks_run_and_pass(device, dtype):
    for name in SERVED[dtype]:
        assert dispatch.choose(name, device, dtype)[0] == "Triton", name
        Arena(device, dtype).call(name, *probe(name, device, dtype))


@pytest.mark.kernels
def test_the_first_use_check_reaches_the_aligned_fold():
    reference, operands = dispatch.KERNELS["sketch_products"]
    aligned = []

    def recorded(*args):
        with mock.patch.object(back_end().sketch, "launch") as launch:
            back_end().sketch_products(*args)
        aligned.extend(c.kwargs["ALIGN"] for c in launch.call_args_list if "PAD" in c.kwargs)
        reference(*args)

    assert mismatch(recorded, reference, operands, torch.device("cpu"), F32) is None
    assert aligned == [1, 1, 8, 8]


@pytest.mark.kernels
def test_a_kernel_that_does_not_compile_is_a_fault_and_a_sketch_goes_on_without_it():
    import triton

    args, kernels = probe("sketch_rows", torch.device("cpu")), back_end()
    refusal = triton.CompilationError(None, None, "no such tile")
    plain = kernels.sketch_rows.__wrapped__
    with mock.patch.object(kernels.sketch._sketch_rows, "run", side_effect=refusal) as run:
        with pytest.raises(RuntimeError, match="no such tile"):
            plain(*args)
        with mock.patch.object(kernels, "sketch_rows", kernels._if_it_compiles(plain)):
            with pytest.warns(RuntimeWarning, match="sketch_rows failed"):
                assert_declined("sketch_rows", *args)
            assert_declined("sketch_rows", *args)
    assert run.call_count == 2


@pytest.mark.parametrize("name", [*PRODUCTS, "sketch_products"])
def test_tf32_is_used_only_where_torch_allows_it(device, name):
    results = {}
    for precision in ("ieee", "tf32"):
        args = probe(name, device)
        with matmul_precision(precision):
            results[precision] = tensors(getattr(back_end(), name)(*args), *args)[0]
    args = [exact(a) if isinstance(a, torch.Tensor) else a for a in probe(name, device)]
    expected = tensors(dispatch.KERNELS[name][0](*args), *args)[0]
    assert error(results["ieee"], expected) < 5e-6
    assert 2e-5 < error(results["tf32"], expected) < 1e-2


@pytest.mark.parametrize("name", PRODUCTS + STATE_ONLY)
def test_tensors_that_do_not_go_together_are_declined(device, name):
    args = probe(name, device)
    for index, t in enumerate(args):
        if not isinstance(t, torch.Tensor):
            continue
        faulty = [t.half(), t[None], t[:0]]
        if name != "fill_normal":
            faulty += [t.double(), t[..., :-1] if t.shape[-1] < 300 else t[..., :299]]
        for fault in faulty:
            if (name, index, fault.shape) != ("feature_steps", 3, (23, 1)):  # one target is valid
                assert_declined(name, *args[:index], fault, *args[index + 1 :])


def test_layouts_and_sizes_that_are_left_to_the_reference(device):
    def ones(*shape, dtype=F32):
        return torch.ones(shape, dtype=dtype, device=device)

    segments = Segments([(0, 8)])
    assert_declined("row_products", ones(3, 8), ones(8, 5).T, segments)
    assert_declined("row_products", ones(8, 3).T, ones(5, 8), segments)
    assert_declined("row_products", ones(257, 8), ones(257, 8), segments)
    assert_declined("block_products", ones(3, 8), ones(3, 8), ones(257, 8), segments)
    assert_declined("row_accumulate", ones(65, 8), ones(65, 65), ones(65, 8), segments)
    assert_declined("advance", ones(3, 8), ones(3, 8), Segments([]), 0.1, 0.9)
    assert_declined("fill_normal", ones(3, 8), 0, 1.0, 2**32 - 2)

    assert_declined("factored_products", *probe("factored_products", device, F64))
    wide = ones(1, 8, 520), ones(1, 1, 1025, 8), ones(1, 1025, 520)
    with matmul_precision("tf32"):
        assert_declined("factored_products", *wide)
    with matmul_precision("ieee"):
        assert back_end().factored_products(*wide).item() == 8 * 520 * 1025
    assert_declined("factored_products", ones(1, 8, 8), ones(33, 1, 1, 8), ones(1, 1, 8))
    factors = ones(10, 2, 64, 8), ones(2, 64, 256)
    assert_declined("factored_accumulate", ones(1, 8, 256), ones(1, 2, 10), *factors)
    factors = ones(1, 1, 257, 8), ones(1, 257, 8)
    assert_declined("factored_accumulate", ones(1, 8, 8), ones(1, 1, 1), *factors)
    assert_declined("factored_cross", ones(2, 2), [ones(2, 257)] * 2, [ones(2, 257)] * 2)

    for rows, width, bounds in (1, 4098, [0, 33]), (1, 8, [0, 0, 2]), (1024, 1024, [0, 128]):
        state = ones(rows, width), ones(rows, width)
        assert_declined("feature_steps", *state, ones(128, width), None, 0, bounds, 0.1, 0.9)

    assert_declined("attention_jvp", *probe("attention_jvp", device, F64))
    for x, mask in (ones(1, 1, 3, 136), None), (ones(1, 1, 3, 8), ones(3, 1)):
        assert_declined("attention_jvp", x, x, x, x[None], None, None, mask, False, 1.0)


@pytest.mark.parametrize("name", SWEEPS + STATE_ONLY[:2])
def test_a_second_call_copies_nothing_to_the_device(device, name):
    """Though its arguments are new objects, as the segments of a dense Jacobian are."""
    kernel, again = getattr(back_end(), name), probe(name, device)
    kernel(*probe(name, device))
    with mock.patch.object(back_end(), "_upload", side_effect=AssertionError("copied")):
        assert kernel(*again) is not NotImplemented


@pytest.mark.gpu
@REAL_CARD
@pytest.mark.parametrize("name", SERVED[F32])
def test_a_second_call_can_be_captured_and_replayed(name):
    card, kernel = torch.device("cuda", 0), getattr(back_end(), name)
    first, again, graph = probe(name, card), probe(name, card), torch.cuda.CUDAGraph()
    expected = tensors(kernel(*first), *first)
    with torch.cuda.graph(graph):
        got = tensors(kernel(*again), *again)
    graph.replay()
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.kernels
def test_the_cpu_needs_the_interpreter():
    code = "import torch, fastlin._kernels.triton as t; print(t.unavailable(torch.device('cpu')))"
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "need an NVIDIA GPU" in printed
