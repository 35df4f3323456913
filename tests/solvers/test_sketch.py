"""`Sketch` against the dense Gaussian process, and what does not change it."""

import functools
import json
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin import FastlinError, Sketch
from fastlin._forms import form
from fastlin._planner import linearizer
from fastlin._runtime import files
from fastlin._solvers import checkpoint, sketch
from tests.helpers.allocations import Allocations
from tests.helpers.gaussian_process import NAMES, posterior_at, small_job
from tests.helpers.graphs import like_a_gpu
from tests.helpers.oracle import Examples, Loader
from tests.helpers.support import assert_close, choices, dense_jacobian
from tests.helpers.zoo import ZOO, Net, build

SCALES = {"prior_std": 0.7, "noise_std": 0.3}


def trained(model, x, y, loss):
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(60):
        chosen = torch.randint(len(x), (64,))
        optimiser.zero_grad()
        loss(model(x[chosen]), y[chosen]).backward()
        optimiser.step()
    return model.eval()


def cnn():
    digits = load_digits()
    x, y = torch.tensor(digits.images[:200, None] / 16).float(), torch.tensor(digits.target[:200])
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 10))
    return trained(model, x[:150], y[:150], nn.functional.cross_entropy), x, None


def mlp(outputs=1, examples=1550, hidden=96):
    x = torch.randn(examples, 4)
    y = (x @ torch.randn(4, outputs)).sin() + 0.1 * torch.randn(examples, outputs)
    layers = nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(hidden, outputs))
    return trained(model, x[:-50], y[:-50], nn.functional.mse_loss), x, y


def transformer():
    x = (60 * torch.rand(350, 8) ** 2).long()
    model = Net(
        lambda m, x: m.head(m.layer(m.words(x) + m.places).mean(1)),
        words=nn.Embedding(60, 48),
        places=torch.randn(1, 8, 48),
        layer=nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True),
        head=nn.Linear(48, 2),
    )
    y = (x[:, 0] > x[:, 1]).long()
    return trained(model, x[:300], y[:300], nn.functional.cross_entropy), x, None


class Job:
    """A trained network, whose last 50 examples are for testing."""

    def __init__(self, make, *args):
        torch.manual_seed(0)
        self.model, x, y = make(*args)
        self.x, self.new, self.y = x[:-50], x[-50:], None if y is None else y[:-50]
        self.task = "classification" if y is None else "regression"
        self.held_out = self.new, None if y is None else y[-50:]

    def fit(self, data=None, solver=None, **settings):
        solver = solver or Sketch()
        data = (self.x, self.y) if data is None else data
        return fastlin.fit(self.model, data, self.task, params="all", solver=solver, **settings)

    @functools.cached_property
    def _kernels(self):
        parts = [dense_jacobian(self.model, x) for x in self.x.split(5)]
        output, J = (torch.cat(part) for part in zip(*parts, strict=True))
        new = torch.cat([dense_jacobian(self.model, x)[1] for x in self.new.split(5)])
        residual = 0 * output if self.y is None else self.y - output
        return J @ J.T, J @ new.T, new.square().sum(1), residual.flatten()

    def exact(self, posterior):
        """The mean's shift and the variance, at the posterior's own scales."""
        kernel, cross, own, residual = self._kernels
        ridge = (posterior.noise_std / posterior.prior_std) ** 2
        gain = torch.linalg.solve(kernel + ridge * torch.eye(len(kernel)), cross)
        return residual @ gain, posterior.prior_std**2 * (own - (cross * gain).sum(0))

    def assert_near(self, posterior, rank, within):
        variance, expected = (
            posterior.predict(self.new).variance.flatten(),
            self.exact(posterior)[1],
        )
        assert spearmanr(variance, expected)[0] > rank
        assert 1 / within < (variance / expected).median() < within


job_of = functools.cache(Job)


@pytest.mark.parametrize("make", [cnn, mlp, transformer])
def test_the_default_is_the_posterior_whatever_the_order_and_the_container(make):
    job = job_of(make)
    posterior = job.fit()
    job.assert_near(posterior, 0.98, 1.1)
    expected = posterior.predict(job.new)
    order = (
        job.model(job.x).detach().argmax(1).argsort() if job.y is None else job.y[:, 0].argsort()
    )
    examples = Examples(job.x[order], job.x[order, 0].flatten(1)[:, 0] if make is cnn else order)
    if job.y is not None:
        examples = Examples(job.x[order], job.y[order])
    other = job.fit(iter(DataLoader(examples, 47)))
    assert (other.prior_std, other.noise_std) == (posterior.prior_std, posterior.noise_std)
    got = other.predict(job.new, batch_size=7)
    assert ((got.variance / expected.variance - 1).abs() < 2e-3).all()
    assert_close(got.samples - got.output, (expected.samples - expected.output).double(), 2e-3)


def test_the_default_mean_is_the_posterior_s():
    job = job_of(mlp)
    posterior = job.fit()
    prediction, (shift, variance) = posterior.predict(job.new), job.exact(posterior)
    error = (prediction.mean - prediction.output).flatten() - shift
    assert error.norm() < 0.1 * shift.norm() and error.square().mean() < 0.1 * variance.mean()


@pytest.mark.parametrize(("make", "width"), [(cnn, 512), (transformer, 256)])
def test_a_narrow_sketch_reports_the_noise_that_its_variance_has(make, width):
    job = job_of(make)
    posterior = job.fit(solver=Sketch(width))
    assert choices(posterior)["resolved_scales"]
    job.assert_near(posterior, 0.8, 1.2)


def test_a_given_noise_is_met_or_else_named():
    job = job_of(cnn)
    least = job.fit(solver=Sketch(512))
    scales = {"prior_std": least.prior_std, "noise_std": 1.5 * least.noise_std}
    job.assert_near(job.fit(solver=Sketch(512), **scales), 0.9, 1.15)
    with pytest.warns(RuntimeWarning, match=f"variance is that at noise_std={least.noise_std:g}"):
        assert job.fit(solver=Sketch(512), noise_std=0).noise_std == 0


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_random_rows_stand_for_many_outputs(task, monkeypatch):
    job = job_of(mlp, 12, 350, 8)
    monkeypatch.setattr(sketch, "_ROWS_FOR_MEAN", 3)
    monkeypatch.setattr(sketch, "_FEW_OUTPUTS", 0)
    settings = {"params": "all", "solver": Sketch(), "prior_std": 0.3, "noise_std": 0.3}
    posterior = fastlin.fit(job.model, (job.x, job.y), task, **settings)
    assert choices(posterior)["rows"] == [900] and choices(posterior)["outputs"] == [3600]
    job.assert_near(posterior, 0.95, 1.08)
    if task == "regression":
        prediction, shift = posterior.predict(job.new), job.exact(posterior)[0]
        error = (prediction.mean - prediction.output).flatten() - shift
        assert error.norm() < 0.46 * shift.norm()  # either estimate alone errs by 0.5 or more


@pytest.mark.parametrize("rows_at_most", [300, 10_000], ids=["summed", "held"])
def test_few_degrees_of_freedom_take_a_narrower_sketch(rows_at_most, monkeypatch):
    monkeypatch.setattr(sketch, "_WIDTHS", ((rows_at_most, 2048), (float("inf"), 1024)))
    monkeypatch.setattr(sketch, "_FIRST_TRIED", 256)
    job, scales = job_of(mlp), {"prior_std": 0.01, "noise_std": 0.8}
    posterior = job.fit(**scales)
    assert choices(posterior)["width"] == [256] and choices(posterior)["width_for"] == ["freedom"]
    expected = job.fit(solver=Sketch(256), **scales).predict(job.new)
    assert_close(posterior.predict(job.new).samples, expected.samples.double(), 1e-5)
    assert_close(posterior.predict(job.new).variance, expected.variance.double(), 1e-4)
    assert choices(job.fit(prior_std=1.0, noise_std=0.8))["width"][0] > 256


@pytest.mark.parametrize("name", ZOO)
def test_a_sketch_as_wide_as_the_parameters_is_exact(name):
    model, inputs = build(name)
    x, new = inputs(6), inputs(3)
    batches = [(part, torch.randn_like(model.eval()(part))) for part in x.split(3)]
    posterior = fastlin.fit(model, batches, "regression", params="all", solver=Sketch(), **SCALES)
    mean, covariance = posterior_at(model, batches, new, *SCALES.values())
    prediction = posterior.predict([(new,)])
    assert_close(prediction.mean.flatten(), mean, 1e-8)
    assert_close(prediction.covariance, covariance, 1e-8)
    assert_close(prediction.variance.flatten(), covariance.diagonal(), 1e-8)


@pytest.mark.parametrize("examples", [6, 300])
@pytest.mark.parametrize("params", NAMES)
def test_its_scales_and_calibration_are_exact_s_at_full_width(params, examples):
    model, batches, new = small_job(examples, batch=6, hidden=9)
    held_out = torch.randn(40, 12).double(), torch.randn(40, 2).double()
    both = [
        fastlin.fit(model, batches, "regression", params=params, solver=solver)
        for solver in (Sketch(), fastlin.Exact())
    ]
    for _ in "fitted", "calibrated":
        got, expected = (posterior.predict(new) for posterior in both)
        assert_close(got.mean, expected.mean, 1e-7)
        assert_close(got.predictive_variance, expected.predictive_variance, 1e-7)
        both = [posterior.calibrate(held_out) for posterior in both]
    assert both[0].report.residuals == pytest.approx(both[1].report.residuals)


def test_calibration_gives_the_posterior_at_the_new_scales():
    job = job_of(mlp)
    posterior = job.fit(solver=Sketch(1024), prior_std=0.5, noise_std=3.0)
    before = posterior.noise_std / posterior.prior_std
    posterior.calibrate(job.held_out)
    assert posterior.noise_std / posterior.prior_std < before / 1.5
    job.assert_near(posterior, 0.95, 1.15)


def wide_head():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5000), nn.ReLU(), nn.Linear(5000, 300))
    return model, torch.randn(4200, 6), 2 * torch.randn(40, 6)


def test_a_wide_last_layer_is_sketched_once_for_all_its_classes(tmp_path):
    model, x, new = wide_head()
    posterior = fastlin.fit(model, x, "classification", memory="400MB")
    assert choices(posterior)["width"] == [2048] and choices(posterior)["width_for"] == ["memory"]
    assert choices(posterior)["features"] == [True]
    with torch.no_grad():
        seen, features = (
            nn.functional.pad(model[:2](t), (0, 1), value=1).double() for t in (x, new)
        )
    ridge = (posterior.noise_std / posterior.prior_std) ** 2
    precision = (seen.T @ seen) / ridge + torch.eye(5001)
    root = torch.linalg.cholesky(precision)
    expected = torch.linalg.solve_triangular(root, features.T, upper=False).square().sum(0)
    prediction = posterior.predict(new)
    ratio = prediction.variance / (posterior.prior_std**2 * expected[:, None])
    assert 0.8 < ratio.min() and ratio.max() < 1.2
    posterior.save(tmp_path / "file")
    assert torch.equal(
        fastlin.load(tmp_path / "file", model).predict(new).samples, prediction.samples
    )


def test_a_head_whose_later_batches_are_not_plain_features_starts_again():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU()).double()
    nn.init.constant_(model[0].bias, 1)
    batches = [
        (scale * torch.randn(8, 3).double(), torch.randn(8, 2).double()) for scale in (0.1, 9)
    ]
    posterior = fastlin.fit(model, batches, "regression", solver=Sketch(), **SCALES)
    _, covariance = posterior_at(model, batches, batches[1][0], *SCALES.values())
    assert_close(posterior.predict(batches[1][0]).covariance, covariance, 1e-9)
    with pytest.raises(FastlinError, match="read only once"):
        fastlin.fit(model, iter(batches), "regression", solver=Sketch(), **SCALES)


def classifier(classes, **settings):
    model, batches, new = small_job(30, classes, 10)
    settings = {"params": "all", "solver": Sketch(100), "prior_std": 0.3, **settings}
    return fastlin.fit(model, batches, "classification", **settings), new


def test_samples_are_whole_functions_with_the_posterior_s_covariance():
    posterior, new = classifier(3, samples=4000)
    prediction = posterior.predict(new)
    assert_close(posterior.predict(new[1:2]).samples, prediction.samples[:, 1:2], 1e-10)
    assert_close(prediction.samples.flatten(1).T.cov(), prediction.covariance, 0.08)
    few = classifier(3)[0].predict(new)
    assert_close(few.samples, prediction.samples[:10], 1e-10)
    # Ten samples would be off by half.
    assert_close(few.mutual_information, prediction.mutual_information, 0.2)
    assert_close(few.softmax_variance, prediction.softmax_variance, 0.2)
    brief = classifier(3)[0].predict(new, keep_samples=False)
    assert torch.equal(brief.mutual_information, few.mutual_information)


def test_of_many_classes_the_likeliest_have_exact_rows(monkeypatch):
    posterior, new = classifier(40)
    got = posterior.predict(new)
    monkeypatch.setattr(form, "MOST_LOGITS", 40)
    expected, top = posterior.predict(new), got.output.topk(8).indices
    assert_close(got.samples, expected.samples, 1e-10)
    assert_close(got.variance.gather(1, top), expected.variance.gather(1, top), 1e-10)
    others = (got.variance / expected.variance).scatter(1, top, torch.nan)
    assert 0.8 < others.nanmean() < 1.2 and not torch.allclose(got.variance, expected.variance)
    assert_close(got.covariance.diagonal(), got.variance.flatten(), 1e-10)


@pytest.mark.parametrize("source", ["tensor", "iterator", "update", "like a GPU"])
def test_a_few_examples_of_many_classes_err_wide_and_keep_their_likeliest(source, monkeypatch):
    monkeypatch.setattr(form, "MOST_LOGITS", 50)  # so that no variance is sampled
    monkeypatch.setattr(sketch, "_LIKELIEST", 16)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 50)).double()
    x, y = torch.randn(12, 6).double(), torch.arange(12) * 4
    model, new = trained(model, x, y, nn.functional.cross_entropy), torch.cat([x, 2 * x.flip(1)])
    data = {"tensor": x, "iterator": iter(x.split(5)), "update": x[:8]}.get(source, [*x[:, None]])
    with like_a_gpu() if source == "like a GPU" else nullcontext():
        posterior = fastlin.fit(model, data, "classification", params="all", solver=Sketch())
    if source == "update":
        posterior.update(x[8:])
    assert choices(posterior)["rows"] == [192]
    assert posterior.noise_std < 0.02 and choices(posterior)["likeliest"] == [16]

    output, rows = map(torch.cat, zip(*(dense_jacobian(model, t[None]) for t in new), strict=True))
    J, ridge = rows[: 12 * 50], (posterior.noise_std / posterior.prior_std) ** 2
    cross = J @ rows.T
    gain = torch.linalg.solve(J @ J.T + ridge * torch.eye(len(J)), cross)
    exact = posterior.prior_std**2 * (rows.square().sum(1) - (cross * gain).sum(0))
    variance = posterior.predict(new).variance
    ratio, top = variance / exact.view(24, 50), output.argmax(1, True)
    assert ratio.min() > 0.9
    assert ratio.gather(1, top)[:12].max() < 1.1
    assert variance.gather(1, top)[12:].min() > 100 * variance.gather(1, top)[:12].max()


def test_choosing_a_solver_takes_no_sweep_for_each_of_many_classes():
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1000))
    chosen = choices(fastlin.fit(model, torch.randn(4, 6), "classification", params="all"))
    assert chosen["rows"] == [256] and "separated" not in chosen["schedule"]


def test_a_regression_of_many_outputs_calibrates_on_some(monkeypatch):
    job = job_of(mlp, 40, 250, 20)
    expected = job.fit(solver=Sketch(256), prior_std=0.05).calibrate(job.held_out)
    with monkeypatch.context() as patch:
        patch.setattr(form, "MOST_OUTPUTS", 35)
        got = job.fit(solver=Sketch(256), prior_std=0.05).calibrate(job.held_out)
    # The labels tell the sum of the noise and the variance far better than they tell either.
    sums = [each.predict(job.new).predictive_variance.mean() for each in (got, expected)]
    assert 0.9 < sums[0] / sums[1] < 1.1
    assert got.noise_std != expected.noise_std


def test_costly_coupled_batches_take_fewer_rows_and_pushed_samples(monkeypatch):
    model, inputs = build("batch_statistics")
    batches, new = [(inputs(40),) for _ in range(5)], inputs(8)
    for name, value in {"_MOST_WORK": 0, "_FEWEST_ROWS": 50}.items():
        monkeypatch.setattr(sketch, name, value)
    posterior = fastlin.fit(model, batches, "classification", params="all", solver=Sketch())
    assert choices(posterior)["rows"] == [50] and choices(posterior)["random"] == [True]
    exact = posterior.predict([(new,)])
    for name in "_SWEEPS", "_WORK":
        monkeypatch.setattr(form, name, 0)
    pushed = posterior.predict([(new,)])
    assert_close(pushed.samples, exact.samples, 1e-9)
    assert (pushed.variance / exact.variance).log().abs().max() < 0.4
    assert choices(posterior)["sampled_variances"]
    monkeypatch.setattr(form, "_SWEEPS", exact.output[:3].numel())
    short = posterior.predict([(new[:3],)]).variance
    for order in 1, -1:  # only the short batch affords its rows
        mixed = posterior.predict([(new,), (new[:3],)][::order])
        assert_close(mixed.variance, torch.cat([pushed.variance, short][::order]), 1e-9)
        assert mixed.mutual_information.isfinite().all()


@pytest.mark.parametrize(("params", "classes"), [("all", 3), ("all", 40), ("last_layer", 3)])
@pytest.mark.parametrize("field", ["variance", "samples", "mutual_information", "probs"])
def test_gradients_in_the_inputs_match_finite_differences(field, params, classes):
    posterior, new = classifier(classes, params=params, solver=Sketch(16))
    weights = torch.randn_like(getattr(posterior.predict(new), field))

    def value(x):
        return (getattr(posterior.predict(x), field) * weights).sum()

    step = 1e-6 * torch.randn_like(new)
    expected = (value(new + step) - value(new - step)) / 2
    (gradient,) = torch.autograd.grad(value(new.requires_grad_()), new)
    assert float((gradient * step).sum()) == pytest.approx(float(expected), rel=1e-5)


def test_a_covariance_that_was_not_kept_comes_from_the_samples(monkeypatch):
    posterior, new = classifier(3, samples=2000)
    expected = posterior.predict(new).covariance
    for name in ("_JOINT_ASKED", "_JOINT_OUTPUTS", "_MOST_ROWS"):
        monkeypatch.setattr(f"fastlin._predict.collector.{name}", 1)
    with pytest.warns(RuntimeWarning, match="correlations are the samples'"):
        got = posterior.predict(new.requires_grad_()).covariance
    assert got.requires_grad
    assert_close(got.diagonal(), expected.diagonal(), 1e-10)
    assert_close(got, expected, 0.1)


def test_it_saves_without_the_parameters(tmp_path):
    job, path = job_of(transformer), tmp_path / "file"
    labels = torch.arange(50) % 2
    posterior = job.fit(solver=Sketch(64), samples=100).calibrate((job.new, labels))
    posterior.save(path)
    assert path.stat().st_size < 30_000
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["fastlin"])["format"] == 3
    loaded = fastlin.load(path, job.model)
    assert (loaded.prior_std, loaded.noise_std) == (posterior.prior_std, posterior.noise_std)
    assert torch.equal(loaded.predict(job.new).samples, posterior.predict(job.new).samples)


@pytest.mark.parametrize("stop", [1, 4, 10])
@pytest.mark.parametrize(
    "settings",
    [{"params": "all"}, {"params": "all", "solver": Sketch(4)}, {"solver": Sketch(20)}],
    ids=["narrowing", "random rows", "features"],
)
def test_it_resumes_from_a_checkpoint(settings, stop, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(sketch, "_WIDTHS", ((10, 64), (20, 32), (float("inf"), 16)))
    monkeypatch.setattr(sketch, "_FEW_OUTPUTS", 0)
    monkeypatch.setattr(sketch, "_ROWS_FOR_MEAN", 6)
    monkeypatch.setattr("fastlin._solvers.auto._LARGEST_BASIS", 0)
    model, batches, new = small_job(40, batch=40)
    write, written = files.write, []

    def fit(path, seed=0):
        torch.manual_seed(seed)
        loader = DataLoader(Examples(*batches[0]), 4, shuffle=True)
        return fastlin.fit(model, loader, "regression", checkpoint=path, **settings)

    def stopping(*args):
        written.append(write(*args))
        if len(written) == stop:
            raise KeyboardInterrupt

    expected = fit(tmp_path / "unbroken")
    with mock.patch.object(files, "write", stopping), pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken")
    got = fit(tmp_path / "broken", 1)
    assert len(got.report.step_seconds) == 10 - stop
    assert choices(got)["random"] == [settings.get("solver") == Sketch(4)]
    assert (got.prior_std, got.noise_std) == (expected.prior_std, expected.noise_std)
    assert_close(got.predict(new).samples, expected.predict(new).samples, 1e-9)


@pytest.mark.parametrize("container", ["tensors", "dataset", "loader", "given size"])
def test_only_default_batches_shrink_to_keep_the_graph_small(container, monkeypatch):
    model, ((x, y),), new = small_job(50, batch=50)
    settings = {"params": "all", "solver": Sketch(200)}
    expected = fastlin.fit(model, (x, y), "regression", **settings)
    monkeypatch.setattr(linearizer, "_SMALL_MODEL", 0)
    monkeypatch.setattr(linearizer, "_CPU_GRAPH", 3000)
    data = {"dataset": Examples(x, y), "loader": DataLoader(Examples(x, y), 32)}.get(container)
    size = 32 if container == "given size" else None
    got = fastlin.fit(model, data or (x, y), "regression", batch_size=size, **settings)
    assert got.report.steps == (7 if container in ("tensors", "dataset") else 2)
    assert choices(got)["batch"] == [8] * (container in ("tensors", "dataset"))
    assert_close(got.predict(new).samples, expected.predict(new).samples, 1e-9)


def test_a_sorted_loader_takes_its_scales_from_all_the_data():
    model, ((x, y),), _ = small_job(200, batch=200)
    y = y * torch.linspace(0.01, 10, 200)[:, None]
    fits = [
        fastlin.fit(model, data, "regression", params="all", solver=Sketch())
        for data in ((x, y), Loader(list(zip(x.split(5), y.split(5), strict=True))))
    ]
    assert len({(one.prior_std, one.noise_std) for one in fits}) == 1


@pytest.mark.parametrize("width", [32, 512])
@pytest.mark.parametrize("given", [{}, {"noise_std": 0.02}, {"prior_std": 1.0}])
def test_a_regression_that_outgrows_its_sketch_keeps_its_scales_and_errs_wide(given, width):
    job = job_of(mlp)
    posterior, ample = (job.fit(solver=Sketch(k), **given) for k in (width, 1024))
    assert posterior.prior_std == ample.prior_std
    prediction, exact = posterior.predict(job.new), job.exact(posterior)[1]
    residual = (job.model(job.x).detach() - job.y).square().mean().sqrt()
    assert 0.9 * ample.noise_std < posterior.noise_std < 1.1 * residual
    noise = prediction.predictive_variance - prediction.variance
    assert_close(noise, torch.full_like(noise, posterior.noise_std**2).double(), 1e-3)
    ratio = prediction.variance.flatten() / exact
    assert ratio.median() > 0.9 and ratio.min() > 0.6
    errors = [(t - job.held_out[1]).norm() for t in (prediction.mean, prediction.output)]
    assert errors[0] < 1.1 * errors[1]


def test_calibration_finds_a_noise_below_what_the_sketch_resolves():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 1)
    )
    x = torch.randn(3000, 8)
    y = model(x).detach() + 0.001 * torch.randn(3000, 1)
    posterior = fastlin.fit(model, (x[:2000], y[:2000]), "regression", solver=Sketch(256))
    assert choices(posterior)["resolved_scales"]
    assert posterior.noise_std == pytest.approx(0.001, rel=0.1)
    assert posterior.calibrate((x[2000:], y[2000:])).noise_std == pytest.approx(0.001, rel=0.3)


def test_more_rows_than_the_width_never_resolve_no_noise():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 400), nn.Tanh(), nn.Linear(400, 1))
    data = torch.randn(300, 1), torch.randn(300, 1)
    with pytest.warns(RuntimeWarning, match="cannot resolve noise_std=0 "):
        fastlin.fit(model, data, "regression", params="all", solver=Sketch(200), noise_std=0)


@pytest.mark.parametrize(("task", "outputs"), [("regression", 200), ("classification", 40)])
def test_a_prediction_keeps_within_memory(task, outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(500, 1000), nn.Tanh(), nn.Linear(1000, outputs))
    data, new = (torch.randn(3, 500), torch.randn(3, outputs)), torch.randn(8, 500)
    settings = {"params": "all", "solver": Sketch(256), "prior_std": 0.3}
    expected = fastlin.fit(model, data, task, **settings).predict(new)
    posterior = fastlin.fit(model, data, task, memory="16MB", **settings)
    with Allocations() as seen:
        got = posterior.predict(new)
    assert seen.largest < 8e6
    assert_close(got.variance, expected.variance.double(), 1e-4)


def test_one_sample_gives_no_sampled_variance():
    posterior, new = classifier(40, samples=1)
    with pytest.raises(FastlinError, match="at least 2 samples"):
        _ = posterior.predict(new).variance


def test_bfloat16_products_keep_the_variance():
    job = job_of(transformer)
    job.assert_near(job.fit(dtype=torch.bfloat16), 0.95, 1.15)


def test_bad_widths_and_gradients_are_named():
    for width in 0, 2.5, "wide":
        with pytest.raises(FastlinError, match="width"):
            Sketch(width)
    model, batches, _ = small_job(400, batch=100)
    with pytest.raises(FastlinError, match="a narrower Sketch"):
        fastlin.fit(model, batches, "regression", params="all", solver=Sketch(300), memory="2MB")
    model = Net(lambda m, x: m.a(x).abs().sqrt(), a=nn.Linear(2, 1, bias=False))
    nn.init.ones_(model.a.weight)
    data = [(torch.ones(2, 2),), (torch.tensor([[1.0, -1], [1, 1]]),)]
    with pytest.raises(FastlinError, match=r"gradient.* NaN or infinite"):
        fastlin.fit(model, data, "classification", params="all", solver=Sketch())


@pytest.mark.gpu
@pytest.mark.parametrize("make", [cnn, mlp, transformer])
def test_a_gpu_gives_the_cpu_s_posterior(make, tmp_path, without_tf32):
    job = Job(make)
    fit = functools.partial(job.fit, (job.x[:256], None if job.y is None else job.y[:256]))
    on_cpu = fit()
    expected = on_cpu.predict(job.new)
    on_cpu.save(tmp_path / "file")
    job.model.cuda()
    loaded = fastlin.load(tmp_path / "file", job.model)
    for posterior, within in (fit(), 0.02), (fit(dtype=torch.bfloat16), 0.3), (loaded, 0.02):
        got = posterior.predict(job.new)
        assert (got.variance.cpu() / expected.variance - 1).abs().median() < within
        assert_close(got.mean, expected.mean.double(), within)


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize("examples", [95, 96])
def test_the_likeliest_classes_give_way_to_random_rows_whatever_holds_the_data(examples, container):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 32), nn.Linear(32, 200)), torch.randn(examples, 6)
    with mock.patch.object(sketch._SketchRun, "finish", autospec=True, side_effect=KeyError) as end:
        with pytest.raises(KeyError):
            fastlin.fit(
                model, container(x.split(1)), "classification", params="all", solver=Sketch()
            )
    sums = end.call_args.args[0]._pass.accumulator
    assert sums.outputs == (sums.sums.height if examples == 95 else 96 * 200)
