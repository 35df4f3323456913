"""No small update decomposes, however many there have been, and the result is still a refit."""

import copy
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import fastlin
from fastlin import Exact, Sketch
from fastlin._forms import Decomposition, Hashed, Kernel, spectral, summed
from fastlin._solvers import accumulator, auto, sketch, update
from tests.helpers.gaussian_process import NAMES, posterior_at, small_job
from tests.helpers.support import assert_close, distribution_of

SCALES = {"prior_std": 0.7, "noise_std": 0.3}


@pytest.fixture(autouse=True)
def small_jobs_count_as_large(monkeypatch):
    monkeypatch.setattr(accumulator, "_QUICK", 8)
    monkeypatch.setattr(accumulator, "_PENDING", 8)


@contextmanager
def no_decomposition():
    with mock.patch.object(Decomposition, "finish", side_effect=AssertionError):
        yield


def one_by_one(posterior, batches, x):
    with no_decomposition():
        for batch in batches:
            prediction = posterior.update(batch).predict(x)
        assert prediction.samples.isfinite().all() and prediction.variance.isfinite().all()
    return posterior


def joined(batches):
    """The same examples as one batch, which is quicker to fit."""
    return [tuple(map(torch.cat, zip(*batches, strict=True)))]


def assert_moves_alike(got, expected):
    move = expected.mean - expected.output
    assert (got.mean - expected.mean).norm() <= spectral._SLACK_FOR_MEAN * move.norm()


def assert_dense(posterior, model, batches, x, names=None, tolerance=1e-9):
    scales = posterior.prior_std, posterior.noise_std
    mean, covariance = posterior_at(model, joined(batches), x, *scales, names)
    prediction = posterior.predict(x)
    assert_close(prediction.mean.flatten(), mean, tolerance)
    assert_close(prediction.variance.flatten(), covariance.diagonal(), tolerance)
    assert_close(prediction.covariance, covariance, tolerance)


def assert_samples_have_its_covariance(posterior):
    """With the identity as the white noise, the draws' Gram matrix is the covariance."""
    held = distribution_of(posterior)
    root = held.root(torch.eye(held.size, dtype=torch.float64))

    def white(distribution, _, std):
        return iter([torch.eye(distribution.size, dtype=torch.float64) * std])

    with mock.patch(f"{type(held).__module__}.prior_draws", white):
        drawn = torch.cat(list(held._drawn()))
    assert_close(drawn.T @ drawn, root @ root.T, 1e-9)


@pytest.mark.parametrize(
    ("params", "solver", "hidden"),
    [("last_layer", Exact(), 20), ("all", Exact(), 30), ("all", Sketch(), 9)],
    ids=["tall", "wide", "a lossless sketch"],
)
def test_summed_rows_give_the_dense_posterior(params, solver, hidden, tmp_path):
    model, batches, x = small_job(110, batch=1, hidden=hidden, inputs=3)
    settings = {"params": params, "solver": solver, **SCALES}
    posterior = one_by_one(
        fastlin.fit(model, joined(batches[:40]), "regression", **settings), batches[40:54], x
    )
    assert distribution_of(posterior).spectrum.summed is not None
    posterior.save(tmp_path / "file")
    loaded = fastlin.load(tmp_path / "file", model)
    for other in loaded, pickle.loads(pickle.dumps(posterior)):
        assert_close(other.predict(x).samples, posterior.predict(x).samples, 1e-12)
    assert_dense(
        one_by_one(loaded, [batches[54:59], batches[59]], x), model, batches[:60], x, NAMES[params]
    )
    assert_samples_have_its_covariance(loaded)

    refitted = fastlin.fit(model, joined(batches[:54]), "regression", **settings)
    assert posterior.report.residuals == pytest.approx(refitted.report.residuals, rel=1e-8)
    for each in posterior, refitted:
        each.calibrate(joined(batches[80:]))
    assert_close(posterior.predict(x).samples, refitted.predict(x).samples, 1e-6)
    assert distribution_of(loaded.update(batches[60:80])).spectrum.is_decomposed
    assert_dense(loaded, model, batches[:80], x, NAMES[params])


@pytest.mark.parametrize(("well_scaled", "dtype"), [(1e9, torch.float32), (0, torch.float64)])
def test_float32_with_a_factor_in_either_precision(well_scaled, dtype, monkeypatch):
    monkeypatch.setattr(summed, "_WELL_SCALED", well_scaled)
    model, batches, x = small_job(80, outputs=1, batch=1, hidden=30, inputs=3)
    settings = {"params": "last_layer", **SCALES}
    narrow = pickle.loads(pickle.dumps(model)).float()
    posterior = one_by_one(
        fastlin.fit(narrow, joined(batches[:60]), "regression", **settings), batches[60:], x
    )
    (factor,) = distribution_of(posterior).spectrum.summed._factors.values()
    assert factor._upper.dtype == dtype
    assert_dense(posterior, model, batches, x, NAMES["last_layer"], 1e-4)
    with torch.inference_mode():
        posterior.predict(x)
    gradients = []
    for each in posterior, fastlin.fit(model, joined(batches), "regression", **settings):
        variance = each.predict(watched := x.clone().requires_grad_()).variance
        gradients += torch.autograd.grad(variance.sum(), watched)
    assert_close(*gradients, 1e-3)
    assert_close(posterior.module()(x.float()).variance, variance.detach(), 1e-4)


@pytest.mark.filterwarnings("ignore:.*sketch")
@pytest.mark.parametrize("prior_std", [0.05, 0.4, 30], ids=["roomy", "half full", "outgrown"])
def test_a_sketch_errs_wide_by_no_more_than_its_slack(prior_std):
    model, batches, x = small_job(130, outputs=1, batch=1, hidden=80, inputs=6)
    settings = {"params": "all", "solver": Sketch(48), "prior_std": prior_std, "noise_std": 0.3}
    posterior = fastlin.fit(model, joined(batches[:100]), "regression", **settings)
    for start, stop in (100, 107), (107, 114):
        got = one_by_one(posterior, batches[start:stop], x).predict(x)
        expected = fastlin.fit(model, joined(batches[:stop]), "regression", **settings).predict(x)
        excess = got.variance / expected.variance - 1
        assert -1e-9 < excess.min() and excess.max() < spectral._SLACK
        assert_moves_alike(got, expected)
    assert distribution_of(posterior).spectrum.summed is not None


@pytest.mark.parametrize("form", ["kernel", "exact", "sketch"])
def test_only_a_large_update_changes_the_form_at_a_limit(form, monkeypatch):
    monkeypatch.setattr(update, "_LARGEST_SIDE", 40)
    monkeypatch.setattr(auto, "_KERNEL_LABELS", 40)
    monkeypatch.setattr(auto, "_TRIVIAL_BASIS", 0 if form == "kernel" else 1 << 30)
    monkeypatch.setattr(sketch, "_WIDTHS", ((40, 256), (float("inf"), 128)))
    model, batches, x = small_job(60, outputs=1, batch=1, hidden=300, inputs=12)
    settings = {"params": "all", "solver": Sketch() if form == "sketch" else None}
    settings |= {"prior_std": 0.05, "noise_std": 0.5}
    posterior = fastlin.fit(model, joined(batches[:39]), "regression", **settings)
    assert isinstance(distribution_of(posterior), Kernel) == (form == "kernel")
    before = posterior._predictor.form.subspace
    assert one_by_one(posterior, batches[39:46], x)._predictor.form.subspace.width == before.width
    if form != "sketch":
        assert_dense(posterior, model, batches[:46], x)
    after = posterior.update(batches[46:])._predictor.form.subspace
    assert isinstance(after, Hashed) and after.width == 128
    refitted = fastlin.fit(model, joined(batches), "regression", **settings | {"solver": Sketch()})
    assert_close(posterior.predict(x).variance, refitted.predict(x).variance, 1e-8)


def categorical(logits):
    return Categorical(logits=logits)


@pytest.mark.parametrize("width", [6, 40], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["sigmoid", "a noise for each", "a missing label"])
def test_outputs_that_weigh_the_features_differently(kind, width, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width + 3, 3), *[nn.Sigmoid()] * (kind == "sigmoid")).double()
    x, y = torch.randn(100, width + 3).double(), torch.randn(100, 3).double()
    noise = torch.tensor([0.1, 0.3, 1]) if kind == "a noise for each" else 0.3
    if kind == "a missing label":
        y[[31, 35], 1] = torch.nan
    settings = {"params": "last_layer", "prior_std": 0.7, "noise_std": noise}
    first, refitted = (
        fastlin.fit(model, (x[:count], y[:count]), "regression", **settings) for count in (30, 45)
    )
    batches, new = list(zip(x.split(1), y.split(1), strict=True)), x[-3:]
    one_by_one(first, batches[30:41], new).save(tmp_path / "file")
    posterior = fastlin.load(tmp_path / "file", model)
    assert_close(posterior.predict(new).samples, first.predict(new).samples, 1e-12)
    one_by_one(posterior, [batches[41:44], batches[44]], new)
    assert distribution_of(posterior).later.dense is not None
    assert posterior.report.residuals == pytest.approx(refitted.report.residuals, rel=1e-8)
    assert_samples_have_its_covariance(posterior)
    assert_close(posterior.module()(new).variance, refitted.predict(new).variance, 1e-8)

    def assert_same(one, other, tolerance=1e-8):
        for name in "mean", "variance", "covariance":
            assert_close(*(getattr(p.predict(new), name) for p in (one, other)), tolerance)

    assert_same(posterior, refitted)
    assert_same(first.update(batches[41:70]), copy.copy(refitted).update(batches[45:70]))
    assert distribution_of(first).later is None
    assert_same(*(p.calibrate((x[70:], y[70:])) for p in (posterior, refitted)), 1e-6)
    assert len(distribution_of(posterior).bases) == len(distribution_of(refitted).bases)


@pytest.mark.parametrize(("classes", "tolerance"), [(2, 1e-8), (5, 0.01)])
def test_a_softmax(classes, tolerance, monkeypatch):
    """Past two classes, the share of the prior that groups of them keep is an estimate."""
    monkeypatch.setattr(auto, "_WHOLE_SOFTMAX", 0)
    monkeypatch.setattr(auto, "_WHOLE_OF_TWO", 0)
    torch.manual_seed(0)
    model, x = nn.Linear(9, classes).double(), 4 * torch.randn(133, 9).double()
    posterior = one_by_one(fastlin.fit(model, x[:100], categorical), x[100:130].split(3), x[130:])
    refitted = fastlin.fit(model, x[:130], categorical, prior_std=posterior.prior_std)
    got, expected = posterior.predict(x[130:]), refitted.predict(x[130:])
    for name in "variance", "covariance", "probs":
        assert_close(getattr(got, name), getattr(expected, name), tolerance)
    assert_samples_have_its_covariance(posterior)
    posterior.calibrate((x[:100] + 1, model(x[:100]).argmax(1)))
    assert distribution_of(posterior).later is not None


@pytest.mark.filterwarnings("ignore:.*sketch")
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_random_rows_between_two_calibrations(task, monkeypatch):
    for name, value in ("_ROWS_FOR_MEAN", 1), ("_FEW_OUTPUTS", 0), ("_ROWS", 1):
        monkeypatch.setattr(sketch, name, value)
    model, batches, x = small_job(200, outputs=20, batch=10, hidden=8, inputs=3)
    batches = batches if task == "regression" else [(x, y.argmax(1)) for x, y in batches]
    settings = {"params": "all", "solver": Sketch(96), "prior_std": 0.1, "noise_std": 0.6}
    first, refitted = (fastlin.fit(model, batches[:n], task, **settings) for n in (13, 16))
    posterior = one_by_one(copy.copy(first), batches[13:16], x)
    got, expected = posterior.predict(x), refitted.predict(x)
    assert_close(got.variance, expected.variance, spectral._SLACK)
    assert_moves_alike(got, expected)
    posterior = one_by_one(first.calibrate(batches[16:18]), batches[13:16], x)
    assert distribution_of(posterior).spectrum.summed is not None
    got, expected = (each.calibrate(batches[16:]).predict(x) for each in (posterior, refitted))
    assert_close(got.variance, expected.variance, spectral._SLACK)
    assert_moves_alike(got, expected)


def test_many_outputs_that_share_a_basis_keep_it():
    """A root for each output would make every later prediction as many times as slow."""
    torch.manual_seed(0)
    model, x, y = nn.Linear(12, 9).double(), torch.randn(44, 12).double(), torch.randn(44, 9)
    y[41, 1] = torch.nan
    settings = {"params": "last_layer", "prior_std": 0.7, "noise_std": torch.linspace(0.1, 1, 9)}
    posterior = fastlin.fit(model, (x[:40], y[:40]), "regression", **settings)
    held = distribution_of(posterior.update((x[40:41], y[40:41])))
    assert held.later is None and len(held.bases) == 1
    # A missing label ends the sharing in any case.
    one_by_one(posterior, [(x[41:42], y[41:42]), (x[42:], y[42:])], x[:3])
    refitted = fastlin.fit(model, (x, y), "regression", **settings)
    assert_close(posterior.predict(x[:3]).variance, refitted.predict(x[:3]).variance, 1e-8)
