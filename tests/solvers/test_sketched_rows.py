"""SGD on sketched rows, against Algorithm 1 written out in float64."""

import copy
import gc
import pickle
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from fastlin import SGD, FastlinError
from fastlin._operators import Store
from fastlin._solvers import width as widths
from tests.helpers.graphs import like_a_gpu
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import (
    assert_close,
    choices,
    dense_descent,
    dense_jacobian,
    forced,
    offsets_of,
    prior,
)

pytestmark = ANY_PROGRESS


def job(hidden=12, examples=22, outputs=3, inputs=5):
    torch.manual_seed(0)
    layers = nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(hidden, outputs)).double()
    x = torch.randn(examples, inputs, dtype=torch.float64)
    return model, x, model(x).detach() + 0.01 * torch.randn(examples, outputs).double()


def fit(model, data, solver, task="classification", **settings):
    settings = {"params": "all", "batch_size": 8 if isinstance(data, tuple) else None} | settings
    return fastlin.fit(model, data, task, solver=solver, **settings)


def subspace_of(posterior):
    return posterior._predictor.form.subspace


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("momentum, size", [(0.9, 8), (0.0, 8), (0.9, 22)])
@pytest.mark.parametrize("one_block", [False, True])
def test_it_is_the_descent_on_the_hashed_jacobian(task, momentum, size, one_block, monkeypatch):
    monkeypatch.setattr("fastlin._planner.cost.one_block_serves", lambda *_: one_block)
    model, x, y = job()
    sgd = SGD(0.02, momentum, 4, width=128)
    data = (x, y) if task == "regression" else (x,)
    posterior = fit(model, data, sgd, task, samples=5, prior_std=0.3, batch_size=size)
    project = subspace_of(posterior).project_rows
    offsets, velocity = prior(5, 128, 0.3), 0
    for _ in range(4):
        for inputs, labels in zip(x.split(size), y.split(size), strict=True):
            output, J = dense_jacobian(model, inputs)
            target = (labels - output).flatten() * (task == "regression")
            velocity = momentum * velocity + (offsets @ project(J).T - target) @ project(J) / len(J)
            offsets = offsets - 0.02 * velocity
    (gain,), mean = choices(posterior)["gain"], offsets.mean(0)
    assert 1 < gain < 1.2 and ("one block" in choices(posterior)["shortcut"]) == one_block
    expected = mean + gain**0.5 * (offsets - mean)
    assert_close(offsets_of(posterior), expected, 1e-10)
    assert (posterior.report.passes, posterior.report.steps) == (1, 4 * len(x.split(size)))

    output, J = dense_jacobian(model, test := torch.randn(7, 5).double())
    samples = output + (expected @ project(J).T).view(5, 7, 3)
    assert_close(posterior.predict(test).samples, samples, 1e-10)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_column_for_each_parameter_gives_the_exact_descent_from_other_draws(task):
    model, x, y = job()
    sgd = SGD(0.02, 0.9, 4, width=10**6)
    posterior = fit(model, (x, y) if task == "regression" else (x,), sgd, task, samples=4)
    subspace, batches = subspace_of(posterior), list(zip(x.split(8), y.split(8), strict=True))
    start = subspace.lift(prior(4, subspace.n_params))
    expected, residuals = dense_descent(model, batches, start, sgd, None, task == "regression")
    assert_close(subspace.lift(offsets_of(posterior)), expected, 1e-10)
    assert posterior.report.residuals == pytest.approx(residuals.tolist(), rel=1e-9)


def test_a_narrow_sketch_errs_wide_and_says_so():
    model, x, _ = job(hidden=60, examples=64, inputs=30)
    test, sgd = torch.randn(100, 30).double(), SGD(epochs=40)
    exact = fit(model, (x,), sgd, samples=200)
    with pytest.warns(RuntimeWarning, match="narrow for this descent.*again with width=2048.*auto"):
        narrow = fit(model, (x,), replace(sgd, width=256, lr=exact.report.lr), samples=200)
    ratio = (narrow.predict(test).variance / exact.predict(test).variance).median()
    assert 1 < ratio < choices(narrow)["gain"][0]
    with pytest.raises(FastlinError, match="removed nearly all"):
        fit(model, (x,), replace(sgd, width=16))


def test_a_mean_that_the_sketch_cannot_hold_is_covered_by_the_variance():
    model, x, y = job(hidden=60, examples=64, inputs=30)
    data, test, sgd = (x, y + 1), torch.randn(100, 30).double(), SGD(0.01, epochs=5)
    settings = {"task": "regression", "samples": 50, "prior_std": 1e-3}
    exact = fit(model, data, sgd, **settings).predict(test)
    with pytest.warns(RuntimeWarning, match="narrow for this descent"):
        fits = [fit(model, data, replace(sgd, width=1024), seed=n, **settings) for n in range(8)]
    found = [posterior.predict(test) for posterior in fits]
    errors = torch.stack([each.mean - exact.mean for each in found]).square()
    assert (errors / exact.variance).mean() > 20
    assert 0.5 < (errors / torch.stack([each.variance for each in found])).mean() < 1


def test_noise_gives_the_gaussian_process():
    model, x, y = job()
    settings = {"task": "regression", "prior_std": 1.0, "noise_std": 0.5, "samples": 1000}
    exact = fit(model, (x, y), fastlin.Exact(), **settings).predict(x + 0.5)
    found = fit(model, (x, y), SGD(epochs=60, width=200), **settings).predict(x + 0.5)
    assert 0.95 < (found.variance / exact.variance).median() < 1.15


def test_missing_labels_leave_their_rows_out():
    model, x, y = job()
    y[::2, 1] = y[3] = torch.nan
    sgd, settings = SGD(0.02, epochs=4), {"task": "regression", "prior_std": 1e-12}
    exact = fit(model, (x, y), sgd, **settings).predict(x).mean
    found = fit(model, (x, y), replace(sgd, width=10**6), **settings).predict(x).mean
    assert_close(found - model(x), exact - model(x), 1e-7)


def test_rows_past_the_memory_go_to_a_file_that_closes_with_the_fit(monkeypatch):
    model, x, y = job(hidden=40, examples=600)
    sgd, stores, spill = SGD(0.01, epochs=2, width=1024), [], Store._spill
    monkeypatch.setattr(Store, "_spill", lambda self, t: stores.append(self) or spill(self, t))
    settings = {"task": "regression", "prior_std": 1.0}
    held = fit(model, (x, y), sgd, **settings)
    gc.disable()
    try:
        spilled = fit(model, (x, y), sgd, memory="12MB", **settings)
    finally:
        gc.enable()
    assert (choices(held)["cache"], choices(spilled)["cache"]) == (["memory"], ["disk"])
    assert_close(offsets_of(spilled), offsets_of(held), 1e-11)
    assert stores[0]._file.closed


def test_rows_that_no_disk_holds_are_refused_before_the_pass_and_never_chosen(monkeypatch):
    model, x, _ = job(hidden=100, examples=600)
    settings = {"memory": "40MB", "samples": 50}
    monkeypatch.setattr(widths, "_MOMENT", 0.0)
    monkeypatch.setattr(widths, "_WORTH_TAKING", 1e-3)
    with mock.patch.object(widths, "_spare_disk", return_value=10**6):
        with pytest.raises(FastlinError, match="would take 59 MB"):
            fit(model, (x,), SGD(width=4096), **settings)
        assert choices(fit(model, (x,), SGD(epochs=1, width="auto"), **settings))["sketched"] == [
            False
        ]
    assert choices(fit(model, (x,), SGD(epochs=1, width="auto"), **settings))["cache"] == ["disk"]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_pass_of_replayed_graphs_writes_the_same_rows(task):
    model, x, y = job(examples=200)
    given = model, (x, y) if task == "regression" else (x,), SGD(0.01, epochs=2, width=200), task
    expected = fit(*given, prior_std=1.0)
    with like_a_gpu() as graphs:
        found = fit(*given, prior_std=1.0)
        assert graphs.replays > 10
    assert_close(offsets_of(found), offsets_of(expected), 1e-10)


def test_a_model_that_mixes_its_examples():
    model, x, _ = job()
    model.insert(1, nn.BatchNorm1d(12, track_running_stats=False).double())
    sgd = SGD(0.02, epochs=3, width=10**6)
    subspace = subspace_of(posterior := fit(model, (x,), sgd, samples=4))
    start = subspace.lift(prior(4, subspace.n_params))
    expected, _ = dense_descent(model, [(part, None) for part in x.split(8)], start, sgd)
    assert_close(subspace.lift(offsets_of(posterior)), expected, 1e-10)


def test_data_that_changes_keeps_its_first_draw():
    model, x, _ = job()
    sgd = SGD(0.02, epochs=3, width=128)

    def loader():
        generator = torch.Generator().manual_seed(1)
        return DataLoader(TensorDataset(x), 8, shuffle=True, generator=generator)

    shuffled, first = fit(model, loader(), sgd), fit(model, list(loader()), sgd)
    assert torch.equal(offsets_of(shuffled), offsets_of(first))
    assert torch.equal(offsets_of(fit(model, iter(loader()), sgd)), offsets_of(first))
    assert choices(shuffled)["same_order"] and not choices(first)["same_order"]


def test_it_saves_small_loads_calibrates_serves_and_refuses_an_update(tmp_path):
    model, x, y = job(hidden=300)
    posterior = fit(model, (x, y), SGD(epochs=3, width=512), "regression", prior_std=1.0)
    before = posterior.predict(x + 1)
    posterior.calibrate((x + 0.1, y))
    after = posterior.predict(x + 1)
    assert not torch.allclose(before.variance, after.variance)
    posterior.save(path := tmp_path / "posterior")
    assert path.stat().st_size < 60_000 < subspace_of(posterior).n_params
    assert torch.equal(fastlin.load(path, model).predict(x + 1).samples, after.samples)
    served = posterior.module()(x + 1)
    assert_close(served.variance, after.variance, 1e-9)
    inputs = (x + 1).requires_grad_()
    assert_close((followed := posterior.predict(inputs)).variance.detach(), after.variance, 1e-9)
    assert torch.autograd.grad(followed.variance.sum(), inputs)[0].abs().min() > 0
    with pytest.raises(FastlinError, match="cannot take more data"):
        posterior.update((x, y))


@pytest.mark.parametrize("outputs", [4, 5])
def test_prediction_is_the_same_by_rows_and_by_tangents(outputs):
    model, x, _ = job(outputs=outputs)
    posterior = fit(model, (x,), SGD(epochs=1, width=128), samples=2)
    output, J = dense_jacobian(model, x)
    expected = subspace_of(posterior).lift(offsets_of(posterior)) @ J.T
    assert_close(posterior.predict(x).samples - output, expected.view(2, *output.shape), 1e-10)


@pytest.mark.parametrize("width", ["auto", 64])
def test_a_last_layer_takes_the_exact_descent(width):
    model, x, _ = job()
    found = fit(model, (x,), SGD(width=width), params=None)
    assert torch.equal(offsets_of(found), offsets_of(fit(model, (x,), SGD(), params=None)))
    assert choices(found)["sketched"] == [False]


def test_auto_takes_the_exact_descent_where_that_is_the_quicker():
    model, x, _ = job()
    found = fit(model, (x,), SGD(width="auto"))
    assert torch.equal(offsets_of(found), offsets_of(fit(model, (x,), SGD())))
    assert choices(found)["sketched"] == [False]


def test_auto_sketches_where_the_samples_would_not_fit():
    model, x, _ = job(hidden=500, examples=16)
    settings = {"samples": 40, "memory": "100MB"}
    with pytest.raises(FastlinError, match="The state of 40 samples"):
        fit(model, (x,), SGD(), **settings)
    assert choices(fit(model, (x,), SGD(width="auto"), **settings))["sketched"] == [True]


def test_auto_widens_with_the_directions_that_the_descent_removes(monkeypatch):
    monkeypatch.setattr(widths, "_NARROWEST", 64)
    monkeypatch.setattr(widths, "_AMPLE", 64)
    model, x, _ = job(hidden=150, examples=256, inputs=40)
    found = [
        choices(fit(model.float(), (x.float(),), SGD(epochs=n, width="auto", keep_rows=True)))
        for n in (1, 10)
    ]
    assert found[0]["width"] < found[1]["width"]
    for each in found:
        assert 1 / 100 < each["removed"][0] / each["width"][0] < 1 / 12


@pytest.mark.parametrize("pays", [False, True])
def test_kept_rows_that_do_not_pay_are_warned_of(pays, monkeypatch):
    """Many outputs make many rows, but add little to an exact step."""
    monkeypatch.setattr(widths, "_MOMENT", 0.0)
    model, x, _ = job(hidden=64, examples=64, outputs=1 if pays else 100)
    sgd = SGD(0.001, width="auto", keep_rows=True)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        posterior = fit(model, (x,), sgd, batch_size=32, samples=50 if pays else 2)
    assert sum("Leave keep_rows out" in str(each.message) for each in said) == (not pays)
    assert posterior.rerun(epochs=2).report.passes == 0


def test_a_long_exact_descent_suggests_a_width_once(monkeypatch):
    model, x, _ = job(hidden=300, examples=8)
    sgd, data = SGD(0.001), DataLoader(TensorDataset(x), 2)
    fit(model, data, sgd)
    monkeypatch.setattr(widths, "_MINUTES", 0.0)
    fit(model, data, replace(sgd, epochs=1), samples=2)  # which a sketch would not hurry
    assert fit(model, data, replace(sgd, epochs=10**5, tolerance=0.9)).report.steps < 40
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fit(model, data, sgd)
    assert sum('SGD(width="auto")' in str(each.message) for each in said) == 1


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
def test_the_estimates_count_the_model_s_work_under_any_schedule(schedule, monkeypatch):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    found, times = [], widths._Times
    monkeypatch.setattr(widths, "_Times", lambda *given: found.append(times(*given)) or found[-1])
    with forced(schedule):
        for positions in 2000, 20000:
            fit(model, (torch.randn(2, positions, 64),), SGD(0.01, epochs=1), samples=2)
    assert found[1].sweeping > 5 * found[0].sweeping


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_a_rerun_is_a_fresh_fit_without_the_model(params):
    model, x, y = job()
    sgd = SGD(epochs=2, width=200, keep_rows=True)
    settings = {"task": "regression", "params": params, "prior_std": 1.0}
    first = fit(model, (x, y), sgd, **settings)
    before, calls = offsets_of(first).clone(), []
    changes = [{"epochs": 5}, {"lr": 0.003}, {"momentum": 0.0}]
    fresh = [sgd := replace(sgd, **change) for change in changes]
    fresh = [fit(model, (x, y), solver, **settings) for solver in fresh]
    posterior, test = first.calibrate((x + 0.1, y)), x + 1
    x.zero_()
    for change, expected in zip(changes, fresh, strict=True):
        with model.register_forward_hook(lambda *_: calls.append(1)):
            posterior = posterior.rerun(**change)
        assert torch.equal(offsets_of(posterior), offsets_of(expected))
        assert torch.equal(posterior.predict(test).variance, expected.predict(test).variance)
        assert (posterior.report.lr, posterior.report.passes) == (expected.report.lr, 0)
    assert not calls and torch.equal(offsets_of(first), before)
    replaced, current = posterior.explain().split("Rerun")
    assert replaced.count("replaces its descent") == 1 and "2 epochs" in replaced
    assert "the current descent" in current and "5 epochs, momentum 0," in current


def test_a_rerun_refuses_rows_that_are_stale_or_missing():
    model, x, _ = job()
    posterior = fit(model, (x,), SGD(epochs=2, width=200, keep_rows=True))
    others = fit(model, (x,), SGD(epochs=2, width=200)), copy.deepcopy(posterior)
    for other in (*others, pickle.loads(pickle.dumps(posterior))):
        with pytest.raises(FastlinError, match=r"Saving.*drops.*keep_rows=True"):
            other.rerun(epochs=3)
    with pytest.raises(FastlinError, match="momentum"):
        posterior.rerun(momentum=2)
    with pytest.raises(FastlinError, match="diverged at lr=50"):
        posterior.rerun(lr=50, epochs=20)
    assert torch.equal(offsets_of(posterior.rerun()), offsets_of(posterior))
    with torch.no_grad():
        model[0].weight += 1
    with pytest.raises(FastlinError, match="weights"):
        posterior.rerun(epochs=3)


@pytest.mark.parametrize(
    "given", [{"width": "wide"}, {"width": 0}, {"width": 1.5}, {"keep_rows": True}]
)
def test_bad_settings_are_refused(given):
    with pytest.raises(FastlinError, match="width"):
        SGD(**given)
