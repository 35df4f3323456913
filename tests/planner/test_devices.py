"""Steps on devices other than the CPU."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastlin
from fastlin._data import Batch, Batches, as_inputs, prefetched
from fastlin._forms import Scales
from fastlin._jacobian import SketchMatrix
from fastlin._model import adapter, eval_context
from fastlin._operators import Block
from fastlin._planner import Linearizer
from fastlin._planner.selfcheck import rounding_unit
from fastlin._runtime.ranks import Ranks, Shard
from fastlin._solvers import Residual, State
from fastlin._solvers.descent import block_steps
from tests.helpers.accelerators import tf32
from tests.helpers.support import SCHEDULES, assert_close, dense_jacobian, forced
from tests.helpers.zoo import ZOO, build


def linearizer_of(model):
    return Linearizer(model, "all", memory=1 << 30)


def take_steps(linearizer, x):
    """A single step and a block of two, as a fit takes them."""
    with linearizer.session():
        linearizer._pending_checks = [] if linearizer._defers else None
        jacobian = linearizer.jacobian(Batch(as_inputs(x), None), linearizer.workload(3, 2))
        offsets, start = jacobian.output.new_ones(3, jacobian.n_params), Residual(1, 1)
        state = State("SGD", offsets, Shard(Ranks(), 3), Scales(1, 0), start, 0.1, 0.9)
        block = Block(jacobian, [0, jacobian.n_rows], jacobian.output.flatten())
        return block_steps(state, block), block_steps(state, Block.stack([block, block]))


def on_meta(work, model, x):
    """`work(linearizer, x)` on the meta device, with the plans that it checked on the CPU."""
    with sdpa_kernel(SDPBackend.MATH):
        checked = linearizer_of(model)
        work(checked, x)
        with mock.patch.object(adapter, "device_of", return_value=torch.device("meta")):
            blind = linearizer_of(copy.deepcopy(model).to("meta"))
        blind._plans, blind._machine = checked._plans, checked._machine
        blind.adapter._first_pass_done, blind.adapter._draws = True, False
        with mock.patch.object(torch, "equal", return_value=True):  # buffers, once a fit ends
            return work(blind, x.to("meta"))


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
@pytest.mark.parametrize(
    "name", ["cnn", "hand_written_attention", "bag_of_words", "sorted_inside", "batch_statistics"]
)
def test_a_step_reads_no_value_and_mixes_no_devices(name, schedule):
    """Meta tensors have no values, so any wait for one raises, as does a stray CPU tensor."""
    model, inputs = build(name)
    x = inputs(4).sort(0).values
    with forced(schedule):
        single, blocked = on_meta(take_steps, model, x)
    assert single.is_meta and blocked.shape == (2,)


@pytest.mark.parametrize(
    "name", ["cnn", "hand_written_attention", "bag_of_words", "without_rules", "batch_statistics"]
)
def test_a_sketch_reads_no_value_and_mixes_no_devices(name):
    def sketch(linearizer, x):
        with linearizer.session():
            linearizer._pending_checks = [] if linearizer._defers else None
            workload = replace(linearizer.workload(1, 1), purpose="sketch")
            jacobian = linearizer.jacobian(Batch(as_inputs(x), None), workload)
            columns, output = linearizer.columns, jacobian.output
            matrix = SketchMatrix.of([p.shape for p in columns.parameters], 16, 0)
            rows = jacobian.sketch(matrix, output.new_ones(2, len(output), output[0].numel()))
            return matrix.expand(rows[0], output.new_empty(2, jacobian.n_params))

    model, inputs = build(name)
    assert on_meta(sketch, model, inputs(4)).is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "hand_written_attention"])
def test_a_step_does_not_wait_for_the_gpu(name, schedule):
    model, inputs = build(name)
    x, linearizer = inputs(4).cuda(), linearizer_of(model.float().cuda())
    with forced(schedule), linearizer.session():
        with mock.patch.object(linearizer, "session", nullcontext):
            expected = take_steps(linearizer, x)[0]
            torch.cuda.set_sync_debug_mode("error")
            try:
                again = take_steps(linearizer, x)[0]
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert_close(again, expected.double().cpu(), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ZOO)
def test_gpu_products_match_dense(name, schedule):
    model, inputs = build(name)
    x = inputs(5)
    output, dense = dense_jacobian(model, x)
    V = torch.randn(3, dense.shape[1], dtype=torch.float64)
    with forced(schedule), tf32(False, False):
        J = fastlin.linearize(model.float().cuda(), x)
        assert_close(J.jvp(V), (V @ dense.T).view(3, *output.shape), 1e-4)
        assert_close(J.jtj(V), V @ dense.T @ dense, 1e-4)


def assert_same_samples(params, dtype, tolerance, move):
    """SGD's samples for a model that `move` has placed, against those in float64 on the CPU."""
    model, inputs = build("encoder")
    x, new = inputs(40), inputs(6)
    settings = {"params": params, "batch_size": 4, "prior_std": 1.0}
    expected = fastlin.fit(model, x, "classification", solver=fastlin.SGD(), **settings)
    variance, solver = expected.predict(new).variance, fastlin.SGD(expected.report.lr)
    model = move(model.float())
    got = fastlin.fit(model, x, "classification", solver=solver, dtype=dtype, **settings)
    assert_close(got.predict(new).variance, variance, tolerance)


PRECISIONS = [(torch.float32, 1e-3), (torch.bfloat16, 5e-2)]


@pytest.mark.parametrize("dtype, tolerance", PRECISIONS)
@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_a_seed_gives_the_same_samples_in_each_precision(params, dtype, tolerance):
    assert_same_samples(params, dtype, tolerance, torch.nn.Module.cpu)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, tolerance", PRECISIONS)
@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_a_seed_gives_the_same_samples_on_the_gpu(params, dtype, tolerance):
    assert_same_samples(params, dtype, tolerance, torch.nn.Module.cuda)


def test_cudnn_attention_is_off_only_during_a_call_on_a_gpu():
    for device, expected in ("cuda", False), ("cpu", True):
        with eval_context(torch.nn.Linear(1, 1), torch.device(device)):
            assert torch.backends.cuda.cudnn_sdp_enabled() == expected
        assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("step", "conv", "matmul", "wide"),
    [
        ("Addmm0", "tf32", "ieee", False),
        ("Addmm0", "ieee", "tf32", True),
        ("Convolution0", "tf32", "ieee", True),
        ("Convolution0", "ieee", "ieee", False),
    ],
)
def test_the_self_check_allows_for_tf32_only_where_it_runs(step, conv, matmul, wide):
    backends = SimpleNamespace(
        cuda=SimpleNamespace(matmul=SimpleNamespace(fp32_precision=matmul)),
        cudnn=SimpleNamespace(conv=SimpleNamespace(fp32_precision=conv)),
    )
    output = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float32)
    tape = SimpleNamespace(eps=2.0**-23, ops=[SimpleNamespace(name=step)])
    with mock.patch.object(torch, "backends", backends):
        assert rounding_unit(output, tape) == (2.0**-10 if wide else 2.0**-23)


def test_the_module_lists_each_back_end_and_why():
    printed = subprocess.run(
        [sys.executable, "-m", "fastlin"], capture_output=True, text=True, check=True
    ).stdout
    lines = {line.split()[0]: line for line in printed.splitlines() if line.startswith("  ")}
    assert set(lines) == {"C++", "CUDA", "Triton"}
    assert "kernels match their references" in lines["C++"]
    assert torch.cuda.is_available() or "not live: " in lines["Triton"]


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cpu", "pinned", "cuda"])
def test_prefetching_survives_a_loader_that_refills_one_buffer(place):
    buffer = torch.zeros(2, 1, device="cuda" if place == "cuda" else "cpu")
    buffer = buffer.pin_memory() if place == "pinned" else buffer
    loader = (buffer.fill_(number).expand(2, 3) for number in range(4))
    moved = prefetched(Batches(loader, None), torch.device("cuda", 0))
    assert [batch.inputs.args[0].mean().item() for batch in moved] == [0, 1, 2, 3]
