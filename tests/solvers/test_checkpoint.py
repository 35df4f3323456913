"""A fit that is stopped at any moment resumes to the same samples."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin import SGD, FastlinError, Projection
from fastlin._data import generator_states
from fastlin._operators import Store, joining
from fastlin._planner import cost
from fastlin._runtime import files
from fastlin._solvers import checkpoint, descent, rows, width
from tests import saved
from tests.helpers.oracle import ANY_PROGRESS, Examples
from tests.helpers.support import assert_close, choices, offsets_of
from tests.helpers.zoo import Net, floats

pytestmark = ANY_PROGRESS


@pytest.fixture(autouse=True)
def save_at_every_chance(monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@contextlib.contextmanager
def stopped_after(saves):
    """Ctrl-C comes just after that many checkpoints. Yields the list of those written."""
    write, written = files.write, []

    def counted(*args):
        write(*args)
        written.append(args)
        if len(written) == saves:
            raise KeyboardInterrupt

    with mock.patch.object(files, "write", counted), contextlib.suppress(KeyboardInterrupt):
        yield written


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def noise():
    return 0.1 * (torch.randn(4).double() + np.random.randn() + random.random())


def job(after=lambda h: h):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(4, 5), "head": nn.Linear(5, 2)}
    model = Net(lambda m, x: after(m.head(m.a(x).tanh())), **parts).double()
    return model, floats(4)(14), floats(2)(14)


DATA = {
    "list": lambda x, y: list(zip(x.split(3), y.split(3), strict=True)),
    "augmented": lambda x, y: DataLoader(Examples(x, y, noise), 3, shuffle=True),
    "own generator": lambda x, y: DataLoader(
        Examples(x, y), 3, shuffle=True, generator=torch.Generator().manual_seed(2)
    ),
    "iterator": lambda x, y: zip(x.split(3), y.split(3), strict=True),
    "workers": lambda x, y: DataLoader(Examples(x, y, noise), 7, shuffle=True, num_workers=1),
}


def assert_resumes(fit, path, stops=None, extra_saves=1):
    """Stop once at each checkpoint in turn, and then at every one. Returns the unbroken fit."""
    seed_all(1)
    expected = fit(None)
    seed_all(1)
    with stopped_after(None) as written:
        assert torch.equal(offsets_of(fit(path)), offsets_of(expected))
    assert 1 < len(written) < 30

    def same(posterior):
        assert_close(offsets_of(posterior), offsets_of(expected), 1e-11)
        assert posterior.report.residuals == pytest.approx(expected.report.residuals, rel=1e-9)
        assert (posterior.report.steps, posterior.report.lr) == (
            expected.report.steps,
            expected.report.lr,
        )

    for saves in stops or range(1, len(written) + 1):
        path.unlink()
        seed_all(1)
        with stopped_after(saves):
            fit(path)
        seed_all(2)  # a new process has other generators
        before = generator_states()
        with stopped_after(None) as later:
            same(fit(path))
        assert generator_states() == before
        assert len(later) <= len(written) - saves + extra_saves  # it did not start again
    if stops is None:
        path.unlink()
        finished = []
        for attempt in range(len(written) + expected.report.steps):
            seed_all(1 + attempt)
            with stopped_after(1):
                finished.append(fit(path))
                break
        same(*finished)
    return expected


def fitter(data, epochs=2, momentum=0.9, after=lambda h: h, scale=1, **settings):
    model, x, y = job(after)
    x[10] *= scale
    settings = {"params": "all", "samples": 3, "solver": SGD(None, momentum, epochs), **settings}
    return lambda path: fastlin.fit(
        model, DATA[data](x, y), "regression", checkpoint=path, **settings
    )


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("data", ["list", "augmented", "own generator", "iterator"])
def test_single_steps(data, momentum, path):
    with mock.patch.multiple(cost, block_length=lambda *_: 1, one_block_serves=lambda *_: False):
        assert_resumes(fitter(data, 1 if data == "iterator" else 2, momentum), path)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("augmented", {"solver": SGD(epochs=2), "noise_std": 0.1}),
        ("augmented", {"solver": Projection(2)}),
        ("list", {"solver": Projection(2), "noise_std": 0}),
        ("iterator", {"solver": Projection(2), "params": "last_layer"}),
    ],
)
def test_noise_and_projection(data, settings, path):
    assert_resumes(fitter(data, **settings), path)


@pytest.mark.parametrize(
    ("data", "settings"),
    [("list", {}), ("augmented", {}), ("iterator", {}), ("augmented", {"noise_std": 0.1})],
)
def test_sketched_rows_in_the_pass_and_in_the_descent(data, settings, path):
    solver = SGD(epochs=2, width=32)
    assert_resumes(fitter(data, solver=solver, prior_std=10.0, **settings), path)


def test_sketched_rows_on_disk_are_saved_and_the_model_does_not_run_again(path, monkeypatch):
    monkeypatch.setattr(rows, "Store", lambda _, device: Store(2000, device))
    fit = fitter("list", solver=SGD(epochs=2, width=32), prior_std=10.0)
    assert choices(assert_resumes(fit, path, stops=[4, 8]))["cache"] == ["disk"]
    with mock.patch.object(rows._Pass, "_sketched", side_effect=AssertionError):
        fit(path)


@pytest.mark.parametrize("began", [None, 32])
def test_an_automatic_width_resumes_as_it_began(began, path):
    fit = fitter("list", solver=SGD(epochs=2, width="auto"), prior_std=10.0)
    with mock.patch.object(width, "_automatic", return_value=(began, "so it is told", False)):
        expected = fit(None)
        with stopped_after(2):
            fit(path)
    with mock.patch.object(width, "_automatic", return_value=(16, "so it is told", False)):
        assert_close(offsets_of(fit(path)), offsets_of(expected), 1e-11)


def test_a_loader_with_workers(path):
    assert_resumes(fitter("workers"), path, stops=[3])


@pytest.mark.parametrize("length", [1, 2])
def test_batches_that_share_a_pass(length, path):
    """A resumed fit takes its first batches singly again, and so saves more often."""
    with mock.patch.object(cost, "joint_block_length", return_value=length):
        posterior = assert_resumes(fitter("augmented", 3), path, extra_saves=length)
    assert True in choices(posterior)["shared_passes"]


def test_batches_that_were_read_ahead_do_not_count(path):
    model, x, y = job()[0], floats(4)(40), floats(2)(40)

    def fit(x, path):
        data, solver = DataLoader(Examples(x, y), 2), SGD(0.01, 0, 1)
        return fastlin.fit(model, data, "regression", params="all", solver=solver, checkpoint=path)

    def changed(row):
        return x.index_fill(0, torch.tensor(row), 1.0)

    with stopped_after(8):
        fit(x, path)
    before = path.read_bytes()
    with pytest.raises(FastlinError, match="does not repeat"):
        fit(changed(11), path)
    assert path.read_bytes() == before
    mended = fit(changed(30), path)
    assert True in choices(mended)["shared_passes"]
    assert_close(offsets_of(mended), offsets_of(fit(changed(30), None)), 1e-11)


@pytest.mark.parametrize("data", ["augmented", "iterator"])
def test_blocked_steps(data, path, monkeypatch):
    monkeypatch.setattr(joining, "_PATIENCE", 10**6)
    with mock.patch.object(cost, "block_length", return_value=3):
        posterior = assert_resumes(fitter(data, 1 if data == "iterator" else 3), path)
    assert 3 in choices(posterior)["block"]


def test_one_block_for_every_epoch(path):
    with mock.patch.dict(descent._STEPS_BETWEEN_SWEEPS, {torch.float64: 100}):
        with mock.patch.object(cost, "one_block_serves", return_value=True):
            assert "one block" in choices(assert_resumes(fitter("list", 80), path))["shortcut"]


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize(
    "data, settings, route",
    [
        ("list", {}, "memory"),
        ("augmented", {}, "memory"),
        ("iterator", {"memory": 1200}, "disk"),
        ("augmented", {"samples": 40, "epochs": 12}, "span"),
        ("augmented", {"after": torch.sigmoid, "epochs": 2, "memory": 2000}, "disk"),
    ],
)
def test_the_last_layer(data, settings, route, momentum, path):
    fit = fitter(data, **{"epochs": 4, **settings}, momentum=momentum, params="last_layer")
    chosen = choices(assert_resumes(fit, path))
    assert route in chosen["cache"] + chosen["shortcut"]


def test_the_closed_form_needs_no_checkpoint(path):
    model, x, y = job()
    posterior = fastlin.fit(model, (x, y), "regression", solver=SGD(epochs=99), checkpoint=path)
    assert "closed form" in choices(posterior)["shortcut"]
    assert not path.exists()


def test_a_model_that_draws_random_numbers_to_no_effect(path):
    assert_resumes(fitter("augmented", after=lambda h: h + 0 * torch.rand(())), path)


@pytest.mark.filterwarnings("ignore:fastlin. the descent diverged")
def test_a_fit_that_starts_again_at_a_lower_rate(path):
    _, x, y = job()
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).double()
    x[10] *= 100

    def fit(path):
        data, solver = DataLoader(Examples(x, y, noise), 3), SGD(epochs=2)
        return fastlin.fit(model, data, "multilabel", params="all", solver=solver, checkpoint=path)

    assert choices(assert_resumes(fit, path))["restarted_at"]


@pytest.mark.parametrize(
    "changed, settings",
    [
        ("seed", {"seed": 1}),
        ("samples", {"samples": 4}),
        ("prior_std", {"prior_std": 0.1}),
        ("params", {"params": "last_layer"}),
        ("dtype", {"dtype": torch.float32}),
        ("epochs", {"epochs": 3}),
        ("momentum", {"momentum": 0.5}),
        ("data", {"scale": 2}),
    ],
)
def test_another_job_is_refused(changed, settings, path):
    with stopped_after(1):
        fitter("list")(path)
    before = path.read_bytes()
    with pytest.raises(FastlinError, match=f"different {changed}\\."):
        fitter("list", **settings)(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_a_loader_whose_later_batches_have_changed_is_refused(params, path):
    with stopped_after(4), mock.patch.object(cost, "block_length", return_value=1):
        fitter("iterator", 1 if params == "all" else 9, params=params)(path)
    with pytest.raises(FastlinError, match="does not repeat"):
        fitter("iterator", 1 if params == "all" else 9, params=params, scale=2)(path)


def test_a_loader_that_cannot_be_rewound_is_refused(path):
    model, x, y = job()

    def fit():
        rng = np.random.default_rng(0)
        data = DataLoader(Examples(x, y, rng.random), 7)
        fastlin.fit(model, data, "regression", params="all", solver=SGD(), checkpoint=path)

    with stopped_after(5):
        fit()
    with pytest.raises(FastlinError, match="does not repeat"):
        fit()


def test_other_weights_and_other_files_are_refused_and_kept(path, tmp_path):
    model, x, y = job()
    with stopped_after(1):
        fastlin.fit(model, (x, y), "regression", batch_size=3, solver=SGD(), checkpoint=path)
    model.a.bias.data += 1
    with pytest.raises(FastlinError, match="different weights"):
        fastlin.fit(model, (x, y), "regression", batch_size=3, solver=SGD(), checkpoint=path)
    path.write_bytes(b"someone's model")
    with pytest.raises(FastlinError, match="not a fastlin file"):
        fastlin.fit(model, (x, y), "regression", checkpoint=path)
    assert path.read_bytes() == b"someone's model"
    with pytest.raises(FastlinError, match="Cannot write"):
        fastlin.fit(model, (x, y), "regression", checkpoint=tmp_path / "missing" / "checkpoint")


def test_a_resumed_fit_that_fails_leaves_the_generators(path):
    with stopped_after(4):
        fitter("augmented", 3)(path)
    resume, other = fitter("augmented", 3), fitter("augmented", 4)
    seed_all(5)
    before = generator_states()
    with stopped_after(1):
        resume(path)
    with pytest.raises(FastlinError, match="different epochs"):
        other(path)
    assert generator_states() == before


def test_a_checkpoint_in_format_1_with_noise_and_a_shuffle(path):
    shutil.copy(saved.FOLDER / "shuffled-checkpoint-1.safetensors", path)
    posterior = saved.fit_shuffled(path)
    expected = json.loads((saved.FOLDER / "shuffled-samples.json").read_text())
    samples = posterior.predict(saved.new_inputs()).samples
    assert_close(samples, torch.tensor(expected, dtype=torch.float64), 1e-10)
    assert (len(posterior.report.step_seconds), posterior.report.steps) == (5, 9)


@pytest.mark.parametrize("saves", [1, 3])
def test_a_fit_resumed_from_format_1_resumes_again_from_the_present_format(saves, path):
    shutil.copy(saved.FOLDER / "shuffled-checkpoint-1.safetensors", path)
    with stopped_after(saves):
        saved.fit_shuffled(path)
    assert files.read(path, "checkpoint")[0]["format"] == 3
    expected = json.loads((saved.FOLDER / "shuffled-samples.json").read_text())
    samples = saved.fit_shuffled(path).predict(saved.new_inputs()).samples
    assert_close(samples, torch.tensor(expected, dtype=torch.float64), 1e-10)


def test_a_checkpoint_in_format_1_refuses_other_weights_and_data(path):
    shutil.copy(saved.FOLDER / "checkpoint-1.safetensors", path)
    model, data = saved.model(), saved.batches()[::-1]
    model[0].bias.data[0] += 1
    with pytest.raises(FastlinError, match="different weights, data"):
        fastlin.fit(model, data, "regression", checkpoint=path, **saved.SETTINGS)


def test_a_checkpoint_in_format_1(path):
    shutil.copy(saved.FOLDER / "checkpoint-1.safetensors", path)
    posterior = fastlin.fit(
        saved.model(), saved.batches(), "regression", checkpoint=path, **saved.SETTINGS
    )
    expected = json.loads((saved.FOLDER / "samples.json").read_text())
    samples = posterior.predict(saved.new_inputs()).samples
    assert_close(samples, torch.tensor(expected, dtype=torch.float64), 1e-12)
    assert (len(posterior.report.step_seconds), posterior.report.steps) == (5, 9)


KILLED_WHILE_WRITING = """
import itertools, os, signal, sys
from fastlin._solvers import checkpoint
from tests.solvers.test_checkpoint import fitter, seed_all

saves = itertools.count(1)
os.fsync = lambda _: next(saves) == 5 and os.kill(os.getpid(), signal.SIGKILL)
checkpoint.INTERVAL = 0
fit = fitter("augmented", 4)
seed_all(1)
fit(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_process_killed_while_it_writes(path):
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, str(path)]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert len(list(path.parent.iterdir())) == 2
    fit = fitter("augmented", 4)
    resumed = fit(path)
    seed_all(1)
    assert_close(offsets_of(resumed), offsets_of(fit(None)), 1e-11)
    assert 0 < len(resumed.report.step_seconds) < resumed.report.steps
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("solver", ["projection", "sgd"])
def test_a_default_fit_of_format_1_resumes_with_its_solver(solver, path):
    shutil.copy(saved.FOLDER / f"default-{solver}-checkpoint-1.safetensors", path)
    posterior = saved.fit_by_default(path, loader=solver == "sgd")
    samples, noise_std = json.loads((saved.FOLDER / "default-samples.json").read_text())[solver]
    expected = torch.tensor(samples, dtype=torch.float64)
    assert_close(posterior.predict(saved.new_inputs()).samples, expected, 1e-9)
    assert posterior.noise_std == noise_std


def test_a_sketch_of_format_2_loads_and_resumes(path):
    shutil.copy(saved.FOLDER / "sketch-checkpoint-2.safetensors", path)
    resumed = saved.fit_sketch(path)
    assert len(resumed.report.step_seconds) == 1
    expected = json.loads((saved.FOLDER / "sketch-samples.json").read_text())
    for posterior in (
        resumed,
        fastlin.load(saved.FOLDER / "sketch-2.safetensors", saved.wide_model()),
    ):
        samples = posterior.predict(saved.new_inputs()).samples
        assert_close(samples, torch.tensor(expected, dtype=torch.float64), 1e-9)
