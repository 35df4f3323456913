"""The posterior from the factored kernel, against the dense one in float64."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import fastlin
from fastlin import Exact, FastlinError, Sketch
from fastlin._forms import Hashed, Kernel, Spectral, cholesky
from fastlin._solvers import auto, evidence, kernel, sketch
from tests.helpers.support import assert_close, choices, dense_jacobian, forced
from tests.helpers.zoo import Net, floats, shaken

PRIOR, NOISE = 0.7, 0.1
SCALES = {"params": "all", "prior_std": PRIOR, "noise_std": NOISE}


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Small problems take the kernel too, and their factors have several panels."""
    monkeypatch.setattr(auto, "_TRIVIAL_BASIS", 0)
    monkeypatch.setattr(cholesky, "_PANEL", 16)


def job(outputs=2, rows=30, inputs=3):
    torch.manual_seed(0)
    layers = nn.Linear(inputs, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh()
    model = shaken(nn.Sequential(*layers, nn.Linear(24, outputs)).double())
    x = floats(inputs)(rows)
    return model, x, model(x).detach() + 0.3 * floats(outputs)(rows), floats(inputs)(6)


def fit(model, data, task="regression", **settings):
    posterior = fastlin.fit(model, data, task, **SCALES | settings)
    assert isinstance(posterior._predictor.form.distribution, Kernel)
    return posterior


def dense(model, x, y, queries, prior=PRIOR, noise=NOISE):
    """The mean and the covariance, from a decomposition in which nothing cancels."""
    (output, J), (at, Z) = dense_jacobian(model, x), dense_jacobian(model, queries)
    weights = (torch.ones_like(output) / noise).flatten()
    targets = torch.zeros_like(weights) if y is None else (y - output).flatten() * weights
    seen = slice(None) if y is None else ~y.flatten().isnan()
    U, s, V = torch.linalg.svd((J * weights[:, None])[seen], full_matrices=False)
    inside = Z @ V.T
    root = torch.cat((inside / (s**2 + prior**-2).sqrt(), prior * (Z - inside @ V)), 1)
    mean = inside @ (targets[seen] @ U * s / (s**2 + prior**-2))
    return at + mean.view_as(at), root @ root.T


def assert_is_dense(posterior, model, x, y, queries, tolerance=1e-9, **scales):
    found, (mean, covariance) = posterior.predict(queries), dense(model, x, y, queries, **scales)
    assert_close(found.mean, mean, tolerance)
    assert_close(found.variance.flatten(), covariance.diagonal(), tolerance)
    assert_close(found.covariance.reshape(covariance.shape), covariance, tolerance)


@pytest.mark.parametrize("batch_size", [1, 4, 32])
@pytest.mark.parametrize("outputs", [1, 3])
def test_regression(outputs, batch_size):
    model, x, y, queries = job(outputs)
    posterior = fit(model, (x, y), batch_size=batch_size)
    assert_is_dense(posterior, model, x, y, queries)
    assert_is_dense(posterior, model, x, y, queries[:1])
    assert choices(posterior)["paired"]


@pytest.mark.parametrize("noise", [1e-1, 1e-3, 1e-5])
def test_float32_keeps_its_digits_at_a_small_noise(noise):
    model, x, y, queries = job(1, rows=150, inputs=1)
    model, x, y = model.float(), x.float(), y.float()
    queries = torch.cat((x[:20], queries.float(), 5 * queries.float()))
    expected = dense(model, x, y, queries, noise=noise)[1].diagonal()
    ours = fit(model, (x, y), noise_std=noise)
    exact = fastlin.fit(
        model, (x, y), "regression", solver=Exact(), **SCALES | {"noise_std": noise}
    )
    ours, exact = (p.predict(queries).variance.flatten() / expected - 1 for p in (ours, exact))
    assert ours.min() > -max(1e-4, float(exact.abs().max()))
    assert ours.abs().max() < max(1e-4, 2 * float(exact.abs().max()))


def test_a_noise_below_rounding_errs_wide_even_on_repeated_rows():
    model, x, y, _ = job(1, rows=10)
    x, y = x.repeat(8, 1), y.repeat(8, 1)
    found = fit(model, (x, y), noise_std=1e-12).predict(x[:10])
    assert_close(found.mean, y[:10], 1e-3)
    assert ((found.variance > 1e-24 / 8) & (found.variance < 1e-9)).all()


def test_samples_have_the_mean_and_the_covariance():
    model, x, y, queries = job()
    queries = torch.cat((x[:2], queries[:2]))
    samples = fit(model, (x, y), samples=4000).predict(queries).samples.flatten(1)
    mean, covariance = dense(model, x, y, queries)
    white = torch.linalg.solve(torch.linalg.cholesky(covariance), (samples - mean.flatten()).T)
    assert white.mean(1).abs().max() < 0.07
    assert (white.cov() - torch.eye(8)).abs().max() < 0.09


def test_a_classifier():
    model, x, _, queries = job(4)
    posterior = fit(model, x, "classification")
    assert_is_dense(posterior, model, x, None, queries)
    sketch = fastlin.fit(model, x, "classification", solver=Sketch(), **SCALES)  # which is whole
    for name in "probs", "mutual_information", "softmax_variance":
        assert_close(*(getattr(p.predict(queries), name) for p in (posterior, sketch)), 1e-6)


def test_missing_labels_and_a_noise_for_each_output():
    model, x, y, queries = job(3)
    y[torch.rand(y.shape) < 0.3], y[8:12] = torch.nan, torch.nan
    noise = torch.tensor([0.05, 0.2, 1.0]).double()
    posterior = fit(model, (x, y), noise_std=noise, batch_size=4)
    assert posterior._predictor.form.distribution.labels == y.isfinite().sum()
    assert_is_dense(posterior, model, x, y, queries, noise=noise)


def test_a_variance_head():
    body, x, y, queries = job(2)
    model = Net(lambda m, x: {"out": m.body(x)[:, :1], "std": x[:, :1].sigmoid()}, body=body)
    posterior = fit(model, (x, y[:, :1]), noise_std=lambda found: found["std"])
    plain = Net(lambda m, x: m.body(x)[:, :1], body=body)
    assert_is_dense(posterior, plain, x, y[:, :1], queries, noise=x[:, :1].sigmoid())


def embedded():
    torch.manual_seed(0)
    parts = {"few": nn.Embedding(7, 8), "many": nn.Embedding(3000, 8, padding_idx=1)}
    parts["body"] = nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 1))
    model = Net(lambda m, x: m.body(m.few(x[:, 0]) + m.many(x[:, 1:]).mean(1)), **parts).double()
    return model, torch.randint(7, (40, 3)), floats(1)(40), torch.randint(7, (5, 4))


def test_embeddings():
    model, x, y, queries = embedded()
    assert_is_dense(fit(model, (x, y)), model, x, y, queries)


def test_batches_that_take_other_paths():
    body, x, y, queries = job()

    def forward(m, x):
        return m.body(x) if x[0, 0] > 0 else m.body(x) * m.body(2 * x) + m.other(x)

    model = Net(forward, body=body, other=nn.Linear(3, 2).double())
    x[0, 0], queries[0, 0], queries[1, 0] = 1, 1, -1
    posterior = fit(model, (x, y))
    for some in queries, queries[1:]:
        assert_is_dense(posterior, model, x, y, some)
    with forced("streamed"):
        assert_is_dense(posterior, model, x, y, queries)
    posterior.update((queries[1:], labels := floats(2)(5)))
    both = Net(lambda m, x: torch.cat([m.net(p) for p in x.split(30)]), net=model)
    x, y = torch.cat((x, queries[1:])), torch.cat((y, labels))
    assert_is_dense(posterior, both, x, y, queries)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_updates_equal_a_refit(task):
    model, x, y, queries = job(rows=40)
    posterior = fit(model, (x[:9], y[:9] if task == "regression" else None), task)
    before, variance = copy.copy(posterior), posterior.predict(queries).variance
    for at in slice(9, 10), slice(10, 12), slice(12, 39), slice(39, 40):
        posterior.update(iter([(x[at], y[at])] if task == "regression" else [x[at]]))
    y = y if task == "regression" else None
    assert_is_dense(posterior, model, x, y, queries)
    refit = fit(model, (x, y), task)
    assert_close(posterior.predict(queries).samples, refit.predict(queries).samples, 1e-9)
    assert posterior.report.residuals == pytest.approx(refit.report.residuals)
    assert torch.equal(before.predict(queries).variance, variance)


@pytest.mark.parametrize("hashed", [False, True])
def test_an_update_that_outgrows_it(monkeypatch, hashed):
    model, x, y, queries = job(rows=40)
    posterior = fit(model, (x[:20], y[:20]))
    monkeypatch.setattr(auto, "_KERNEL_LABELS", 50)
    if hashed:
        monkeypatch.setattr("fastlin._solvers.update._LARGEST_SIDE", 50)
    posterior.update(iter(list(zip(x[20:].split(4), y[20:].split(4), strict=True))))
    assert isinstance(posterior._predictor.form.distribution, Spectral)
    assert isinstance(posterior._predictor.form.subspace, Hashed) == hashed
    assert_is_dense(posterior, model, x, y, queries, 1e-7)


@pytest.mark.parametrize("make", [job, embedded])
def test_files(tmp_path, make):
    model, x, y, queries = make()
    model, x, y, queries = (
        t if t is not model and not t.is_floating_point() else t.float()
        for t in (model, x, y, queries)
    )
    posterior = fit(model, (x[:20], y[:20]))
    posterior.save(tmp_path / "file")
    copies = fastlin.load(tmp_path / "file", model), copy.deepcopy(posterior)
    for _ in range(2):
        for other in copies:
            for name in "mean", "variance", "samples":
                found = (getattr(p.predict(queries), name) for p in (posterior, other))
                assert torch.equal(*found)
        for each in posterior, *copies:
            each.update((x[20:], y[20:]))


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_chosen_scales_and_calibration_are_those_of_exact(task):
    model, x, y, queries = job(rows=260)
    y = y if task == "regression" else y.argmax(1)
    ours = fit(model, (x[:60], y[:60]), task, prior_std=None, noise_std=None)
    exact = fastlin.fit(model, (x[:60], y[:60]), task, params="all", solver=Exact())
    assert ours.report.residuals == pytest.approx(exact.report.residuals)
    for _ in range(2):
        scales = {"prior": ours.prior_std, "noise": ours.noise_std}
        assert list(scales.values()) == pytest.approx([exact.prior_std, exact.noise_std])
        for name in "mean", "variance":
            assert_close(*(getattr(p.predict(queries), name) for p in (ours, exact)), 1e-7)
        held_out = x[60:], y[60:] + (task == "regression") * (y[60:] - y[60:].flip(0))
        ours.calibrate(held_out), exact.calibrate(held_out)
    assert (
        ours._predictor.form.distribution.calibrated
        and ours._predictor.form.distribution.spectrum is None
    )


@pytest.mark.parametrize(
    "name", ["mean", "variance", "samples", "covariance", "mutual_information"]
)
def test_input_gradients(name):
    model, x, y, queries = job()
    data, task = (x, "classification") if name == "mutual_information" else ((x, y), "regression")
    posterior, direction = fit(model, data, task), torch.randn_like(queries)

    def value(inputs):
        return getattr(posterior.predict(inputs), name).square().sum()

    (gradient,) = torch.autograd.grad(value(queries.requires_grad_()), queries)
    with torch.no_grad():
        slope = (value(queries + 1e-5 * direction) - value(queries - 1e-5 * direction)) / 2e-5
    assert_close((gradient * direction).sum(), slope, 1e-5)


def test_module():
    model, x, y, queries = job()
    found, (mean, covariance) = fit(model, (x, y)).module()(queries), dense(model, x, y, queries)
    assert_close(found.mean.detach(), mean, 1e-9)
    assert_close(found.variance.detach().flatten(), covariance.diagonal(), 1e-9)


def test_botorch():
    from botorch.sampling.pathwise import get_matheron_path_model

    from fastlin.integrations.botorch import FastlinModel

    model, x, y, queries = job(1)
    surrogate = FastlinModel(fit(model, (x[:25], y[:25]))).condition_on_observations(x[25:], y[25:])
    found, (mean, covariance) = surrogate.posterior(queries), dense(model, x, y, queries)
    assert_close(found.mean, mean, 1e-7)
    assert_close(found.mvn.covariance_matrix, covariance, 1e-7)
    paths = get_matheron_path_model(FastlinModel(fit(model, (x, y))), torch.Size([2000]))
    assert_close(paths(queries).detach().var(0).flatten(), covariance.diagonal(), 0.15)


def test_when_it_is_not_chosen(tmp_path, monkeypatch):
    model, x, y, _ = job()

    def is_chosen(data=(x, y), **settings):
        posterior = fastlin.fit(model, data, "regression", **SCALES | settings)
        return isinstance(posterior._predictor.form.distribution, Kernel)

    assert is_chosen()
    assert not is_chosen(solver=Exact()) and not is_chosen(solver=Sketch())
    assert not is_chosen(noise_std=0) and not is_chosen(checkpoint=tmp_path / "run")
    assert not is_chosen(params="last_layer") and not is_chosen(iter([(x, y)]))
    assert not is_chosen(job(rows=450)[1:3])  # J'J is the smaller
    monkeypatch.setattr(auto, "_KERNEL_LABELS", 59)
    assert not is_chosen()


def test_bad_data_leaves_the_posterior_as_it_was():
    model, x, y, queries = job()
    posterior = fit(model, (x, y))
    with pytest.raises(FastlinError, match="NaN"):
        posterior.update((x * torch.nan, y))
    with pytest.raises(FastlinError, match="NaN"):
        posterior.predict(queries * torch.nan)
    assert_is_dense(posterior, model, x, y, queries)


def test_layers_without_biases_and_in_bfloat16():
    model, x, y, queries = job()
    layers = nn.Linear(3, 24, False), nn.Tanh(), nn.Linear(24, 24, False), nn.Linear(24, 2, False)
    model = nn.Sequential(*layers).double()
    assert_is_dense(fit(model, (x, y)), model, x, y, queries)
    posterior = fit(model.float(), (x.float(), y.float()), dtype=torch.bfloat16, noise_std=1.0)
    assert_is_dense(posterior, model, x, y, queries.float(), 0.05, noise=1.0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_it_turns_into_the_same_random_sketch_as_a_spectrum_does(monkeypatch, task):
    model, x, y, queries = job(8, rows=40)
    both = [fit(model, (x[:10], y[:10]), task)]
    monkeypatch.setattr(auto, "_KERNEL_PARAMS", 0)
    both.append(fastlin.fit(model, (x[:10], y[:10]), task, **SCALES))
    monkeypatch.setattr("fastlin._solvers.update._LARGEST_SIDE", 100)
    for name in "_KERNEL_LABELS", "_KERNEL_LOGITS":
        monkeypatch.setattr(auto, name, 100)
    for name, value in ("_ROWS", 0.1), ("_ROWS_FOR_MEAN", 0.1), ("_FEW_OUTPUTS", 1):
        monkeypatch.setattr(sketch, name, value)
    ours, theirs = (p.update((x[10:], y[10:])).predict(queries) for p in both)
    assert choices(both[0])["rows"] < choices(both[0])["outputs"] == [320]
    assert_close(ours.mean, theirs.mean, 1e-7)
    assert_close(ours.variance, theirs.variance, 1e-7)


def test_later_batches_with_too_many_rows_for_the_memory():
    model = job(1)[0]
    x = [(floats(1, 3)(4),), (floats(150, 3)(4),)]
    settings = SCALES | {"memory": "7MB"}
    posterior = fastlin.fit(model, x, "multilabel", **settings)
    assert isinstance(posterior._predictor.form.distribution, Spectral)
    assert choices(posterior)["not_exact"] == ["later"]
    posterior = fit(model, x[:1], "multilabel", memory="7MB")
    with pytest.raises(FastlinError, match="do not fit in `memory`"):
        posterior.update(iter(x))
    assert choices(posterior.update(x))["solver"] == ["Sketch"]


def test_the_scales_are_sketched_if_later_batches_are_too_wide_to_pair(monkeypatch):
    body = job(1)[0]
    model = Net(lambda m, x: m.body(x).mean(1), body=body)
    inputs = floats(1, 3)(60), floats(9, 3)(2)
    data = [(x, model(x).detach() + 0.3 * floats(1)(len(x))) for x in inputs]
    paired = fastlin.fit(model, data, "regression")
    monkeypatch.setattr(evidence, "_WIDTH", 700)
    with mock.patch.object(
        evidence._Rows, "add", autospec=True, side_effect=evidence._Rows.add
    ) as add:
        sketched = fastlin.fit(model, data, "regression")
    assert len({call.args[0] for call in add.call_args_list}) == 2
    assert sketched.noise_std == pytest.approx(paired.noise_std, rel=0.1)
    assert sketched.prior_std == pytest.approx(paired.prior_std, rel=0.2)


def test_calibration_without_a_decomposition(monkeypatch):
    model, x, y, queries = job(1, rows=360)
    y += x[:, :1]
    expected = fit(model, (x[:60], y[:60])).calibrate((x[60:], y[60:]))
    monkeypatch.setattr("fastlin._forms.kernel._MOST_DECOMPOSED", 59)
    posterior = fit(model, (x[:60], y[:60])).calibrate((x[60:], y[60:]))
    prior, noise = posterior.prior_std, posterior.noise_std
    assert (
        noise == pytest.approx(expected.noise_std, rel=0.15) and noise / prior > 1.5 * NOISE / PRIOR
    )
    assert_is_dense(posterior, model, x[:60], y[:60], queries, prior=prior, noise=noise)


@pytest.mark.gpu
def test_on_a_gpu():
    model, x, y, queries = job(rows=90)
    on_card = copy.deepcopy(model).cuda()
    posterior = fit(on_card, (x[:70], y[:70])).update((x[70:], y[70:]))
    assert any("factored_cross" in ran for ran in choices(posterior).values())
    assert_is_dense(posterior, model, x, y, queries)
    samples = posterior.predict(queries).samples.cpu()
    on_card.cpu()
    assert_close(posterior.predict(queries).samples, samples, 1e-6)


def test_covariances_and_pickles_write_out_no_rows():
    model, x, y, queries = job()
    posterior, expected = fit(model, (x, y)), dense(model, x, y, queries)[1]
    with mock.patch.object(Kernel, "factor", side_effect=AssertionError):
        prediction = posterior.predict(queries, batch_size=4)
        for found in prediction, pickle.loads(pickle.dumps(prediction)):
            assert_close(found.covariance, expected, 1e-9)
            pairs = torch.stack([expected[at : at + 4, at : at + 4] for at in (0, 4, 8)])
            assert_close(found.covariances(2), pairs, 1e-9)


def sequences():
    torch.manual_seed(0)
    layers = {"a": nn.Linear(3, 40), "b": nn.Linear(40, 40), "c": nn.Linear(40, 1)}
    return Net(lambda m, x: m.c(m.b(m.a(x).tanh()).tanh().mean(1)), **layers)


def test_a_file_keeps_the_digits_of_rows_that_an_update_wrote_out(tmp_path):
    model, x = sequences(), torch.randn(40, 1, 3)
    posterior = fit(model, x, "classification", noise_std=1e-4).update(torch.randn(1, 50, 3))
    posterior.save(tmp_path / "posterior")
    loaded = fastlin.load(tmp_path / "posterior", model)
    assert_close(loaded.predict(x).variance, posterior.predict(x).variance, 1e-5)


def test_an_update_whose_later_rows_are_too_wide_to_pair(monkeypatch):
    model, x, new = sequences(), torch.randn(20, 1, 3), [torch.randn(2, n, 3) for n in (1, 50, 1)]
    posterior = fit(model, x, "classification")
    expected = fastlin.fit(model, [x, *new], "classification", solver=Exact(), **SCALES)
    monkeypatch.setattr(kernel, "nbytes", lambda _, width: 0 if width < 1000 else float("inf"))
    found = posterior.update(new).predict(new[1]).variance
    assert_close(found, expected.predict(new[1]).variance, 1e-3)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("rows", [1, 2, 15, 16, 17, 18, 32, 33])
def test_a_fit_of_rows_on_both_sides_of_a_panel(rows, outputs):
    model, x, y, queries = job(outputs, rows)
    assert_is_dense(fit(model, (x, y)), model, x, y, queries)


@pytest.mark.parametrize("step", [1, 3, 17])
def test_updates_that_fill_panels_and_begin_new_ones(step):
    model, x, y, queries = job(1, 52)
    posterior = fit(model, (x[:10], y[:10]))
    for stop in range(10 + step, len(x) + 1, step):
        posterior.update((x[stop - step : stop], y[stop - step : stop]))
        assert_is_dense(posterior, model, x[:stop], y[:stop], queries[:2])
    assert isinstance(posterior._predictor.form.distribution, Kernel)
