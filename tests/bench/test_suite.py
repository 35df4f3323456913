import copy
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench.__main__ import main, parse
from bench.harness import agreement, environment, roofline, suite
from bench.harness.comparison import Comparison
from bench.harness.gpu_tests import run_gpu_tests
from bench.harness.isolation import Isolator, Skip, describe_error
from bench.workloads import jobs, models, reviews
from bench.workloads.baseline import RIVALS
from bench.workloads.cases import CASES, SUITES
from bench.workloads.kernels import Operands, check_kernels, measure_kernel, workloads
from fastlin._kernels import dispatch, fill_normal
from fastlin._kernels.dispatch import KERNELS
from fastlin._runtime.heap import Heap

CHECKOUT = Path(__file__).parents[2]
CPU = torch.device("cpu")
SKIPPED_TEST = "import pytest\n@pytest.mark.gpu\ndef test(): pytest.skip()"


def results_in(path):
    text = path.read_text()
    assert str(CHECKOUT) not in text
    assert f'"{socket.gethostname()}"' not in text
    return json.loads(text)


def run_bench(tmp_path, *arguments):
    assert main(["--small", "--output", str(tmp_path / "results.json"), *arguments]) == 0
    return results_in(tmp_path / "results.json")


def assert_compared(record):
    """Every side has been timed and agrees, but the expert where there are many classes."""
    assert {"fastlin", "usual", "expert"} <= record["sides"].keys()
    for name, side in record["sides"].items():
        if name.startswith("expert") and record["case"]["outputs"] >= 10:
            assert side["status"] == "skipped" and "FLOPs" in side["reason"]
            continue
        assert side["status"] == "ok", side
        assert min(side["job_times"][0]) > 0 and side["peak_memory"] > 0
        assert name == "fastlin" or side["agreement"]["fault"] is None


def test_the_gpu_suite_runs_small_on_the_cpu(tmp_path, in_process, monkeypatch, capsys):
    """One stage is a run of pytest, which here collects one file in place of them all."""
    started = []

    def one_file(command, **settings):
        started.extend((command, capsys.readouterr().out))
        (file := tmp_path / "test_card.py").write_text(SKIPPED_TEST)
        kept = [*command[: command.index("-n")], command[-1], file]
        return subprocess.run(kept, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})

    monkeypatch.setattr(
        "bench.harness.gpu_tests.subprocess", SimpleNamespace(run=one_file, DEVNULL=None)
    )
    results = run_bench(tmp_path, "--suite", "gpu", "--budget", "3600", "--no-compile")
    printed = capsys.readouterr().out
    assert list(results["cases"]) == [case.name for case in SUITES["gpu"] if case.samples == 10]
    for record in results["cases"].values():
        assert_compared(record)
        assert record["title"] in printed
    stages = results["stages"]
    assert list(stages)[:5] == ["kernel checks", "sketch", "guard", "sketched rows", "tests"]
    before_the_tests = "kernels match", "tokens: fit", "building a guard", "expert torch.func"
    assert all(words in started[1] for words in before_the_tests)
    assert stages["tests"]["status"] == "skipped" and "gpu" in started[0]
    assert any("kernels" in argument for argument in started[0])
    assert {record["kernel"] for record in stages["kernels"]["values"]} == KERNELS.keys()
    assert {record["status"] for record in stages["kernels"]["values"]} == {"ok"}
    assert stages["sketch"]["values"][0]["solver"] == "Sketch"
    (sketched,) = stages["sketched rows"]["values"]
    assert sketched["width"] == 256 and "width 256, a different computation" in printed
    assert stages["language model"]["values"][0]["title"] in printed
    assert torch.__version__.startswith(results["environment"]["versions"]["torch"])


def test_the_gpu_tests_name_the_packages_that_they_lack(monkeypatch):
    monkeypatch.setitem(sys.modules, "xdist", None)
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(RuntimeError, match=r"pip install pytest-xdist scikit-learn$"):
        next(run_gpu_tests(False))


def test_a_wrong_kernel_fails_the_first_stage(monkeypatch):
    monkeypatch.setattr("fastlin._kernels.cpu.sketch_rows", lambda *_: None)
    monkeypatch.setattr(dispatch, "choose", dispatch.choose.__wrapped__)
    with pytest.raises(RuntimeError, match="sketch_rows failed its check"):
        list(check_kernels(CPU))


@pytest.mark.parametrize(
    ("tests", "cases", "passed"),
    [
        ("ok", ["ok", "out of time"], True),
        ("out of time", ["ok", "ok"], False),
        ("ok", ["out of time", "out of time"], False),
    ],
)
def test_a_suite_that_measured_nothing_fails(tests, cases, passed, in_process):
    run = suite.Suite(parse(["--suite", "gpu", "--small"]))
    run.results["stages"] = {"tests": {"status": tests}}
    run.results["cases"] = {n: {"sides": {"fastlin": {"status": s}}} for n, s in enumerate(cases)}
    assert run.passed == passed


def test_the_command_runs_each_side_in_a_process(tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "bench", "toy", "--small", "--output", output]
    command += ["--sides", "fastlin", "expert"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # on a busy machine, threads wait for each other
    done = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "RuntimeWarning" not in done.stderr, done.stdout + done.stderr
    sides = results_in(output)["cases"]["toy"]["sides"]
    assert [side["status"] for side in sides.values()] == ["ok", "ok"] and "Cubic" in done.stdout


def test_each_kind_of_cpu_case_runs_small(tmp_path, in_process):
    """The first is also compiled."""
    names = ["mlp", "lenet", "gpt2-predict", "gpt2-last", "toy", "features"]
    results = run_bench(tmp_path, *names, "--chunk", "1")
    records = results["cases"]
    assert list(records) == names
    for record in records.values():
        assert record["environment"] == results["environment"]
        assert (record["floor"] is None) == (record["case"]["kind"] == "fit")
        assert_compared(record)
    sides = records["mlp"]["sides"]
    assert [sides[f"{rival}-compiled"]["compiler"] for rival in RIVALS] == ["aot_eager"] * 2
    assert [sides[rival]["chunks"] for rival in RIVALS] == [2, 4]


def test_a_run_goes_on_by_case_and_by_side(tmp_path, in_process, monkeypatch):
    def ran(commit, *arguments):
        in_process.clear()
        monkeypatch.setattr(environment, "current_commit", lambda: commit)
        sides = run_bench(tmp_path, "toy", "--no-compile", *arguments)["cases"]["toy"]["sides"]
        timed = [call for call in in_process if call[0] in (jobs.fastlin_job, jobs.rival_job)]
        return len(timed), [side["commit"] for side in sides.values() if side["status"] == "ok"]

    monkeypatch.setattr(roofline, "_ROUNDS", 1)
    assert ran("aaaaaaa", "--sides", "usual") == (1, [])
    assert ran("bbbbbbb-dirty", "--sides", "fastlin") == (1, ["bbbbbbb-dirty", "aaaaaaa"])
    assert ran("ccccccc", "--resume") == (2, ["ccccccc", "aaaaaaa", "ccccccc"])
    monkeypatch.setitem(CASES, "toy", replace(CASES["toy"], lr=5e-4))
    assert ran("ddddddd", "--resume") == (3, ["ddddddd"] * 3)


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize("rival", RIVALS.values())
def test_a_rival_follows_algorithm_1_on_a_dense_jacobian(rival, chunk):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    sampler = rival(model, samples=3, prior_std=0.5, seed=7, lr=0.3, momentum=0.9, chunk=chunk)
    sampler.draw()
    fill_normal(drawn := torch.zeros(3, 26), 7, 0.5)
    offsets, velocity, exact = drawn.double(), 0, copy.deepcopy(model).double()
    for _ in range(3):
        x, y = torch.randn(5, 3), torch.randn(5, 2)
        sampler.step(x, y)
        output = exact(x.double()).flatten()
        grads = [torch.autograd.grad(o, exact.parameters(), retain_graph=True) for o in output]
        jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in grads])
        residual = offsets @ jacobian.T - (y.flatten() - output.detach())
        velocity = 0.9 * velocity + residual @ jacobian / 10
        offsets = offsets - 0.3 * velocity
    expected = (output + offsets @ jacobian.T).float()
    torch.testing.assert_close(sampler.predict(x).flatten(1), expected)


def test_a_last_layers_rival_keeps_its_features_and_has_fastlins_heap(monkeypatch):
    case = replace(CASES["gpt2-last"].shrunk(), lr=1e-3)
    side, passes, checks = jobs.TorchFunc(case, CPU, "usual", None, None), [], []
    side.model.transformer.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(Heap, "check", lambda heap: checks.append(heap))
    side.run(4)
    assert (len(passes), len(checks)) == (case.count, 5 * case.count)


class Scripted:
    """A side whose job takes 30 s to set up and 8 s a step, and 100 s more the first time."""

    def __init__(self, case):
        self.device, self.details, self.extra = CPU, {}, 100

    def run(self, size):
        took, self.extra = 30 + 8 * size + self.extra, 0
        return took

    def take_result(self):
        return {}


@pytest.mark.parametrize("name", ["fastlin", "usual"])
def test_the_clock_parts_steps_from_set_up_and_compiling(name, monkeypatch):
    monkeypatch.setattr(jobs, "seconds", lambda work, device: work())
    case = replace(CASES["gpt2-full"], short=3)
    run = jobs.measure(Scripted, case, name, twin=False)[1]
    keys = "step_seconds", "job_seconds", "steps_outside", "start_up_seconds", "extrapolated"
    assert [run.figures[key] for key in keys] == [8, 94, 3.75, 100, name == "usual"]
    assert set(run.ends) == ({1, 2} if name == "usual" else {2, 3, 8})


def compare_small(name, tmp_path, monkeypatch, tampered):
    """The record of fastlin and the usual rival, whose job is replaced."""
    machine = next(environment.collect_environment(CPU))
    comparison = Comparison(CASES[name].shrunk(), CPU, Isolator([], 3600), machine, tmp_path)
    comparison.run("fastlin", 600, None, None)
    monkeypatch.setattr(jobs, "TorchFunc", tampered)
    comparison.run("usual", 600, None, None)
    return comparison.record()


@pytest.mark.parametrize(
    ("name", "setting"), [("lenet", "lr"), ("features", "prior_std"), ("gpt2-predict", "prior_std")]
)
def test_no_time_is_reported_when_a_setting_differs_by_three_percent(
    name, setting, tmp_path, monkeypatch, in_process
):
    class Tampered(jobs.TorchFunc):
        def __init__(self, case, *rest):
            super().__init__(replace(case, **{setting: 1.03 * getattr(case, setting)}), *rest)

    record = compare_small(name, tmp_path, monkeypatch, Tampered)
    assert [side["status"] for side in record["sides"].values()] == ["unchecked", "disagrees"]
    assert "seconds" not in json.dumps(record) and "job_times" not in json.dumps(record)


def test_a_rival_takes_fewer_samples_until_they_fit(tmp_path, monkeypatch, in_process):
    class Cramped(jobs.TorchFunc):
        def run(self, size):
            if self.details["chunk"] > 1:
                raise MemoryError
            super().run(size)

    usual = compare_small("lenet", tmp_path, monkeypatch, Cramped)["sides"]["usual"]
    assert (usual["status"], usual["chunk"]) == ("ok", 1)


def test_bfloat16_is_skipped_on_a_processor_without_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    with pytest.raises(Skip, match="no bfloat16 instructions"):
        jobs.set_up(CASES["gpt2-256-bfloat16"], CPU)


def test_imdbs_lengths_have_the_real_spread():
    """6,250 random batches of its reviews have 667 distinct lengths, with a mean of 509."""
    longest = np.array([max(reviews.imdb_lengths(number, 4)) for number in range(6250)])
    assert len(set(longest)) > 600 and longest.mean() == pytest.approx(509, rel=0.03)
    for case in CASES["imdb"], CASES["imdb-64"]:
        for short, long in case.sizes("fastlin"), case.sizes("usual"):
            assert longest[short:long].mean() == pytest.approx(509, rel=0.05)
    assert len(set(longest[: CASES["imdb"].count])) > 70
    text = reviews.padded([70, 3], 64, 9, torch.Generator())
    assert text["input_ids"].shape == (2, 128) and text["attention_mask"].sum(1).tolist() == [70, 3]
    assert torch.equal(text["input_ids"] == 9, text["attention_mask"] == 0)


def test_the_floor_takes_the_cheapest_schedule():
    # Winograd's convolution, which reuses its weights at 16 positions, then a layer that does not.
    layers = torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(32, 2)
    found = roofline.count_operations(torch.nn.Sequential(*layers), torch.zeros(5, 1, 6, 6))
    assert found == roofline.OperationCounts(1440 // 4 + 320, 320, [(360, 18), (320, 64)])
    case = replace(CASES["lenet"], batch=5, outputs=2)
    flops = 2 * (680 + 2 * 320 + (2 * 360 + 2 * 5 * 2 * 10 * 18) + 2 * 10 * 320)
    assert roofline.floor(case, found, 10)["seconds"] == flops / 10
    streamed = roofline.floor(replace(case, outputs=100, kind="predict"), found, 10)
    assert streamed["flops"] == 2 * (680 + 10 * 1000)


def test_the_floor_leaves_out_outputs_whose_cotangent_is_zero():
    model = models.gpt2(2, small=True).eval()
    found = roofline.count_operations(model, {"input_ids": torch.arange(24).view(3, 8)})
    # After the last block's attention, only each text's last token counts.
    assert found.forward == 24 * (12 + 3) * 32**2 + 3 * (9 * 32**2 + 2 * 32)
    # Nor do that block's other queries.
    assert found.layers[4] == ((2 * 24 + 3) * 32**2, 3 * 32**2)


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


@pytest.mark.parametrize(
    "arguments", [["gpt3"], ["--chunk", "0"], ["--resume"], ["--sanitize"], ["--device=x"]]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        parse(arguments)
