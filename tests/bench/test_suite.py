import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.__main__ import parse
from bench.harness import agreement, roofline
from bench.harness.comparison import Comparison
from bench.harness.isolation import Isolator, Outcome, Skip, describe_error
from bench.harness.suite import Suite
from bench.workloads import jobs, models
from bench.workloads.baseline import TorchFuncSampler
from bench.workloads.cases import CASES, SUITES
from bench.workloads.kernels import Operands, measure_kernel, workloads
from fastlin._kernels import fill_normal
from fastlin._kernels.dispatch import KERNELS

CHECKOUT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def run_bench(tmp_path, *arguments):
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "bench", "--small", "--output", output, *arguments]
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # on a busy machine, threads wait for each other
    done = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    text = output.read_text()
    assert str(CHECKOUT) not in text
    assert f'"{socket.gethostname()}"' not in text
    return json.loads(text), done.stdout


def assert_compared(record):
    sides = record["sides"]
    for side in sides.values():
        assert side["status"] == "ok", side
        assert {"seconds", "peak_memory"} <= side.keys()
    assert sides["eager"]["agreement"]["fault"] is None
    fastest = min(side["seconds"] for name, side in sides.items() if name != "fastlin")
    assert record["speed_up"] == fastest / sides["fastlin"]["seconds"]
    if record["timed"] != "fit":
        steps = (record["case"]["rounds"] + 1) * sides["eager"]["warm_up_steps"]
        assert {len(side["step_seconds"]) for side in sides.values()} == {steps}
    elif record["case"]["architecture"] == "gpt2":
        assert "forward_passes" in sides["fastlin"]


def test_the_gpu_suite_runs_small_on_the_cpu(tmp_path):
    results, printed = run_bench(tmp_path, "--suite", "gpu", "--budget", "3600")
    assert list(results["cases"]) == [case.name for case in SUITES["gpu"] if case.samples == 10]
    for name, record in results["cases"].items():
        assert_compared(record)
        assert name in printed
    assert "compiled" in results["cases"][SUITES["gpu"][0].name]["sides"]
    assert results["stages"]["tests"]["status"] in ("ok", "skipped")
    kernels = results["stages"]["kernels"]["values"]
    assert {record["kernel"] for record in kernels} == KERNELS.keys()
    assert {record["status"] for record in kernels} == {"ok"}
    assert torch.__version__.startswith(results["environment"]["versions"]["torch"])


@pytest.mark.parametrize(
    ("tests", "cases", "passed"),
    [
        ("ok", ["ok", "out of time"], True),
        ("out of time", ["ok", "ok"], False),
        ("ok", ["out of time", "out of time"], False),
    ],
)
def test_a_suite_that_measured_nothing_fails(tests, cases, passed):
    suite = Suite(parse(["--suite", "gpu", "--small"]))
    suite.results["stages"] = {"tests": {"status": tests}}
    suite.results["cases"] = {n: {"sides": {"fastlin": {"status": s}}} for n, s in enumerate(cases)}
    assert suite.passed == passed


def test_each_kind_of_cpu_case_runs_small(tmp_path):
    names = ["mlp-t1", "lenet-b1", "toy", "features", "gpt2-projection", "gpt2-predict"]
    results, printed = run_bench(tmp_path, *names, "--no-compile", "--chunk", "1")
    records = results["cases"]
    assert list(records) == names
    for name, record in records.items():
        assert record["environment"] == results["environment"]
        assert (record["floor"] is None) == (record["timed"] == "fit")
        if name != "gpt2-projection":
            assert_compared(record)
    projection = records["gpt2-projection"]
    assert projection["sides"]["fastlin"]["seconds"] and projection["speed_up"] is None
    assert "seconds" not in projection["sides"]["reference"]
    assert "its budget of 500 MB" in printed and "estimated from 2 of its 4 steps" in printed


@pytest.mark.parametrize("chunk", [None, 2])
def test_the_baseline_follows_algorithm_1_on_a_dense_jacobian(chunk):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    sampler = TorchFuncSampler(
        model, samples=3, prior_std=0.5, seed=7, lr=0.3, momentum=0.9, chunk=chunk
    )
    offsets, velocity = torch.zeros(2, 3, 26)
    fill_normal(offsets, 7, 0.5)
    for _ in range(3):
        x, y = torch.randn(5, 3), torch.randn(5, 2)
        sampler.step(x, y)
        output = model(x).flatten()
        grads = [torch.autograd.grad(o, model.parameters(), retain_graph=True) for o in output]
        jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in grads])
        residual = offsets @ jacobian.T - (y.flatten() - output.detach())
        velocity = 0.9 * velocity + residual @ jacobian / 10
        offsets = offsets - 0.3 * velocity
    torch.testing.assert_close(sampler.predict(x).flatten(1), output + offsets @ jacobian.T)


class InProcess:
    """Stands in for the isolator, and lets a test tamper with torch.func's side."""

    def __init__(self, tamper):
        self.tamper = tamper

    def run(self, job, *args, limit):
        if job not in jobs.FASTLIN_JOBS.values():
            return self.tamper(*args)
        return Outcome("ok", values=list(job(*args)))


def compare_small(tamper, name="lenet"):
    comparison = Comparison(CASES[name].shrunk(), CPU, InProcess(tamper), 60)
    comparison.run_fastlin()
    comparison.run_torch_func(None, None)
    return comparison.record()


def test_no_time_is_reported_when_the_learning_rates_differ_by_three_percent():
    def tamper(case, device, lr, *rest):
        return Outcome("ok", values=list(jobs.torch_func_step(case, device, 1.03 * lr, *rest)))

    record = compare_small(tamper)
    assert record["sides"]["eager"]["status"] == "disagrees"
    assert record["speed_up"] is None
    assert "seconds" not in json.dumps(record)


@pytest.mark.filterwarnings("ignore:.*barely reduced")
@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("features", jobs.torch_func_streaming_fit),
        ("gpt2-predict", jobs.torch_func_prediction),
        ("gpt2-projection", jobs.autograd_projection),
    ],
)
def test_no_time_is_reported_when_the_priors_differ_by_three_percent(name, job):
    def tamper(case, *rest):
        return Outcome("ok", values=list(job(replace(case, prior_std=0.0103), *rest)))

    record = compare_small(tamper, name)
    assert [side["status"] for side in record["sides"].values()] == ["unchecked", "disagrees"]
    assert "seconds" not in json.dumps(record)


def test_bfloat16_is_skipped_on_a_processor_without_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    with pytest.raises(Skip, match="no bfloat16 instructions"):
        jobs.set_up(CASES["gpt2-bfloat16"], CPU)


def test_the_floor_takes_the_cheapest_schedule():
    # A convolution that reuses its weights at 16 positions, then a layer that does not.
    layers = torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(32, 2)
    found = roofline.count_operations(torch.nn.Sequential(*layers), torch.zeros(5, 1, 6, 6))
    assert found == roofline.OperationCounts(1440 + 320, 320, [(1440, 18), (320, 64)], 86)
    case, rates = replace(CASES["lenet"], batch=5, outputs=2), {"float32": 10, "bandwidth": 4}
    flops = 2 * (1760 + 2 * 320 + (2 * 1440 + 2 * 5 * 2 * 10 * 18) + 2 * 10 * 320)
    assert roofline.estimate(case, found, rates)["seconds"] == flops / 10 + 5 * 10 * 86
    streamed = roofline.estimate(replace(case, outputs=100, kind="predict"), found, rates)
    assert (streamed["flops"], streamed["bytes"]) == (2 * (1760 + 10 * 2080), 4 * 10 * 86)


def test_the_floor_counts_attention_and_only_the_embeddings_looked_up():
    model = models.gpt2(2, small=True).eval()
    found = roofline.count_operations(model, {"input_ids": torch.zeros(3, 8, dtype=torch.long)})
    attention = 2 * 2 * 3 * 8 * 8 * 32
    assert found.forward == 3 * 8 * (2 * 12 * 32**2 + 2 * 32) + attention
    assert found.propagation == found.forward + attention
    assert found.columns == sum(p.numel() for p in model.parameters()) - (100 + 56) * 32


def test_the_baseline_takes_fewer_samples_until_they_fit():
    def tamper(case, device, lr, chunk, compiler):
        if chunk > 1:
            return Outcome("out of memory")
        return Outcome("ok", values=list(jobs.torch_func_step(case, device, lr, chunk, compiler)))

    record = compare_small(tamper)
    assert_compared(record)
    assert record["sides"]["eager"]["chunk"] == 1


def moved_state(size):
    random = np.random.default_rng(0)
    start = {"big": random.normal(size=(4, 900)), "tiny": random.normal(size=(4, 3))}
    end = {name: d + size * random.normal(size=d.shape) for name, d in start.items()}
    return ({k: v.astype(np.float32) for k, v in state.items()} for state in (start, end))


@pytest.mark.parametrize("dtype", agreement.TOLERANCE)
def test_agreement_rejects_one_small_parameter_left_behind(dtype):
    start, end = moved_state(1e-4)
    assert agreement.compare(start, end, end, 3, dtype).fault is None
    assert "tiny" in agreement.compare(start, end, end | {"tiny": start["tiny"]}, 3, dtype).fault
    assert (
        "big" in agreement.compare(start, end, end | {"big": end["big"] * np.nan}, 3, dtype).fault
    )
    assert "different" in agreement.compare(start, end, {"big": end["big"]}, 3, dtype).fault


@pytest.mark.parametrize("size", [0, 1e-6])
def test_agreement_rejects_a_change_lost_in_rounding(size):
    start, end = moved_state(size)
    assert "too little" in agreement.compare(start, end, end, 3, "float32").fault


def test_a_wrong_kernel_is_not_timed():
    reference, workload = KERNELS["row_accumulate"][0], workloads(True)["row_accumulate"]
    found = measure_kernel(lambda *_: None, reference, workload, Operands(CPU, torch.float32), 1)
    assert found["status"] == "failed"
    assert "seconds" not in found


@pytest.mark.parametrize(
    ("job", "args", "limit", "status"),
    [
        (signal.raise_signal, [signal.SIGKILL], 600, "out of memory"),
        (torch.empty, [1 << 60], 600, "out of memory"),
        (os._exit, [3], 600, "failed"),
        (int, ["x"], 600, "failed"),
        (signal.pause, [], 1, "out of time"),
        (range, [2], 600, "ok"),
    ],
)
def test_the_end_of_a_job_is_recorded(job, args, limit, status, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    outcome = Isolator(["bench.harness.isolation"], 3600).run(job, *args, limit=limit)
    assert outcome.status == status
    assert outcome.values == ([0, 1] if status == "ok" else [])


def test_errors_are_recorded_without_folders():
    assert (
        describe_error(OSError("no '/home/me/a.cpp' for 1/2\nmore"))
        == "OSError: no 'a.cpp' for 1/2"
    )


@pytest.mark.parametrize("arguments", [["gpt3"], ["--rounds", "0"], ["--sanitize"], ["--device=x"]])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        parse(arguments)
