"""Calibration, and the summaries of a prediction that go with it."""

import pytest
import torch
from torch import nn

import fastlin
from fastlin import SGD, Exact, FastlinError, Projection, metrics
from fastlin._tuning import calibration
from tests.helpers.allocations import Allocations
from tests.helpers.gaussian_process import NAMES, posterior_at, small_job
from tests.helpers.oracle import ANY_PROGRESS, Loader
from tests.helpers.support import SCHEDULES, assert_close, choices, forced
from tests.helpers.zoo import Net

pytestmark = ANY_PROGRESS
SOLVERS = pytest.mark.parametrize("solver", [SGD(epochs=3), Projection(2), Exact()], ids=repr)


def regression():
    model, _, _ = small_job(outputs=2, hidden=8, inputs=3)
    x = 2 * torch.randn(1500, 3).double()
    y = model(x).detach() + 0.3 * torch.randn(1500, 2).double()
    return model, *((x[at], y[at]) for at in (slice(60), slice(60, 800), slice(800, None)))


def overconfident(classes=4):
    """The true logits are a third of the network's."""
    model, _, _ = small_job(outputs=classes, hidden=8, inputs=3)
    model[2].weight.data *= 10
    x = 2 * torch.randn(900, 3).double()
    logits = model(x).detach() / 3
    y = (
        torch.bernoulli(logits.sigmoid())
        if classes == 1
        else logits.softmax(1).multinomial(1)[:, 0]
    )
    return model, (x[:100], y[:100]), (x[100:], y[100:])


def score(posterior, x, y, metric):
    p = posterior.predict(x, batch_size=1000)
    scorer = metrics.regression_ece if metric == "ece" else metrics.gaussian_nll
    return scorer(p.mean, p.predictive_variance, y)


@SOLVERS
@pytest.mark.parametrize("metric", ["nll", "ece"])
def test_a_regression_s_intervals_come_to_cover(solver, metric):
    model, train, validation, (x, y) = regression()
    posterior = fastlin.fit(model, train, "regression", noise_std=1e-3, solver=solver)
    before = score(posterior, *validation, metric)
    assert posterior.calibrate(validation, metric, batch_size=200) is posterior
    after = score(posterior, *validation, metric)
    assert after < before and choices(posterior)["labels"] == [1480]
    assert choices(posterior)["score"] == pytest.approx([after], rel=1e-4)
    low, high = posterior.predict(x, batch_size=700).interval(0.8)
    assert ((low < y) & (y < high)).double().mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("params", NAMES)
def test_a_calibrated_exact_posterior_is_the_process_at_its_new_scales(params):
    model, train, validation, (x, _) = regression()
    posterior = fastlin.fit(model, train, "regression", params=params, noise_std=5, solver=Exact())
    posterior.calibrate(validation, batch_size=200)
    scales = {"prior_std": posterior.prior_std, "noise_std": posterior.noise_std}
    assert posterior.noise_std == pytest.approx(0.3, rel=0.1)
    mean, covariance = posterior_at(model, [train], x[:4], *scales.values(), NAMES[params])
    p = posterior.predict(x[:4])
    assert_close(p.mean.flatten(), mean, 1e-9)
    assert_close(p.covariance, covariance, 1e-9)
    again = fastlin.fit(model, train, "regression", params=params, solver=Exact(), **scales)
    assert_close(p.samples, again.predict(x[:4]).samples, 1e-12)


@SOLVERS
@pytest.mark.parametrize("classes", [1, 4])
def test_a_classifier_s_samples_are_scaled(solver, classes):
    model, train, (x, y) = overconfident(classes)
    posterior = fastlin.fit(model, train, "classification", solver=solver)
    before, prior = posterior.predict(x, batch_size=800), posterior.prior_std
    after = posterior.calibrate((x, y), "lppd", batch_size=400).predict(x, batch_size=800)
    scale = posterior.prior_std / prior
    assert_close(after.samples - after.output, scale * (before.samples - before.output), 1e-9)

    own = after.output.softmax(1) if classes > 1 else after.output.sigmoid()
    assert metrics.lppd(after.probs, y) > metrics.lppd(own, y) + 0.02


def test_calibrating_by_ece():
    model, train, (x, y) = overconfident()
    posterior = fastlin.fit(model, train, "classification")
    before = metrics.classification_ece(posterior.predict(x).probs, y)
    after = metrics.classification_ece(posterior.calibrate((x, y), "ece").predict(x).probs, y)
    assert after < before / 3


@pytest.mark.parametrize("seed", range(4))
def test_a_few_validation_points_do_not_erase_the_variance_far_away(seed):
    model, train, (x, y), _ = regression()
    posterior, far = fastlin.fit(model, train, "regression", params="all"), 20 * x[:20]
    before = posterior.predict(far).variance.mean()
    posterior.calibrate((x[10 * seed :][:6], y[10 * seed :][:6]))
    assert 0.1 < posterior.predict(far).variance.mean() / before < 10


@pytest.mark.parametrize("classes", [1, 4])
def test_an_exact_last_layer_s_softmax_variance_has_little_sampling_error(classes):
    model, train, (x, _) = overconfident(classes)
    settings = {"prior_std": 1.0, "noise_std": 1.0}
    few = fastlin.fit(model, train, "classification", samples=3, **settings).predict(x[:30])
    many = fastlin.fit(model, train, "classification", samples=20_000, **settings).predict(x[:30])
    probs = many.samples.softmax(2) if classes > 1 else many.samples.sigmoid()
    assert_close(many.softmax_variance, probs.var(0), 1e-10)
    assert_close(few.softmax_variance, many.softmax_variance, 0.15)
    assert_close(few.mutual_information, many.mutual_information, 0.15)


def test_labels_in_other_forms():
    model, train, (x, y) = overconfident()

    def scale(inputs, labels):
        return fastlin.fit(model, train, "classification").calibrate((inputs, labels)).prior_std

    expected = scale(x[:100], y[:100])
    assert scale(x[:100], nn.functional.one_hot(y[:100])) == pytest.approx(expected)
    assert scale(x[:100], y[:100, None].numpy()) == pytest.approx(expected)
    assert scale(x[:150], y[:150].where(torch.arange(150) < 100, -100)) == pytest.approx(expected)


@SOLVERS
def test_calibration_is_one_pass_is_repeatable_and_is_saved(solver, tmp_path):
    model, train, (x, y), _ = regression()
    data = Loader(list(zip(x.split(200), y.split(200), strict=True)))
    posterior = fastlin.fit(model, train, "regression", solver=solver)
    posterior.save(tmp_path / "raw")
    once = posterior.calibrate(data).predict(x[:5])
    assert data.taken == 4
    posterior.calibrate(data, "ece").calibrate(data).save(tmp_path / "tuned")
    late = fastlin.load(tmp_path / "raw", model).calibrate(data)
    for other in (posterior, late, fastlin.load(tmp_path / "tuned", model)):
        p = other.predict(x[:5])
        for name in ("samples", "mean", "predictive_variance", "covariance"):
            assert_close(getattr(p, name), getattr(once, name), 1e-12)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: x, "needs labels"),
        (lambda x, y: (x, y + 1), "from 0 to 3"),
        (lambda x, y: (x, y / 2), "whole numbers"),
        (lambda x, y: (x, y[:, None].expand(-1, 2)), "of shape"),
        (lambda x, y: (x, y * torch.nan), "missing"),
        (lambda x, y: (x, y + torch.inf), "infinite"),
        (lambda x, y: (x, y * 0 - 100), "ignored"),
        (lambda x, y: (x[:0], y[:0]), "empty"),
    ],
)
def test_bad_validation_data_changes_nothing(spoil, message):
    model, train, (x, y) = overconfident()
    posterior = fastlin.fit(model, train, "classification")
    before = posterior.predict(x[:3]).samples
    with pytest.raises(FastlinError, match=message):
        posterior.calibrate(spoil(x[:64], y[:64]))
    with pytest.raises(FastlinError, match="metric must be"):
        posterior.calibrate((x, y), "brier")
    assert posterior.predict(x[:3]).samples.equal(before)


@SOLVERS
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_summaries_are_the_same_without_the_samples(solver, task, monkeypatch):
    model, train, _, (x, _) = regression()
    posterior = fastlin.fit(model, train, task, solver=solver)
    whole, asked = (posterior.predict(x[:100], keep_samples=keep) for keep in (True, False))
    monkeypatch.setattr("fastlin._predict.collector._MOST_SAMPLES", 12_000)
    monkeypatch.setattr("fastlin._predict.collector._MOST_ROWS", 1)
    found = posterior.predict(Loader([(part,) for part in x[:100].split(32)]))
    more = ["probs", "softmax_variance", "mutual_information"]
    for thin in (asked, found):
        for name in [
            "mean",
            "variance",
            *(more if task != "regression" else ["predictive_variance"]),
        ]:
            assert_close(getattr(thin, name), getattr(whole, name), 1e-12)
        for name in ("samples", "covariance"):
            with pytest.raises(FastlinError, match="keep_samples=True"):
                getattr(thin, name)
    assert_close(whole.covariance.diagonal(), whole.variance.flatten(), 1e-12)


def test_a_streamed_prediction_never_holds_every_sample():
    model, x = nn.Linear(4, 50), torch.randn(640, 4)
    posterior = fastlin.fit(model, x, "classification", samples=80)
    with Allocations() as seen:
        p = posterior.predict(x, batch_size=32, keep_samples=False)
    assert seen.largest <= 80 * p.output.nbytes / 10  # one batch in twenty, in float64


@SOLVERS
@pytest.mark.parametrize("params", NAMES)
def test_calibrated_intervals_can_be_differentiated(solver, params):
    model, train, validation, (x, _) = regression()
    posterior = fastlin.fit(model, train, "regression", params=params, samples=3, solver=solver)
    posterior.calibrate(validation, batch_size=1000)

    def bound(inputs):
        p = posterior.predict(inputs, batch_size=2)
        return p.interval(0.9)[1].sum() + 50 * p.variance.sum() + p.samples[0].square().sum()

    inputs, direction = x[:3].clone().requires_grad_(), torch.randn(3, 3).double()
    bound(inputs).backward()
    slope = (bound(x[:3] + 1e-5 * direction) - bound(x[:3] - 1e-5 * direction)) / 2e-5
    assert float((inputs.grad * direction).sum()) == pytest.approx(float(slope), rel=1e-6)


def test_intervals_are_for_regression():
    model, train, (x, _) = overconfident()
    with pytest.raises(FastlinError, match="Only a regression"):
        fastlin.fit(model, train, "classification").predict(x[:2]).interval()
    model, train, _, (x, _) = regression()
    with pytest.raises(FastlinError, match="level"):
        fastlin.fit(model, train, "regression").predict(x[:2]).interval(90)


def test_very_few_labels_warn_and_very_many_are_sampled(monkeypatch):
    model, train, (x, y), _ = regression()
    posterior = fastlin.fit(model, train, "regression")
    with pytest.warns(RuntimeWarning, match="4 labels are too few"):
        posterior.calibrate((x[:2], y[:2]))
    monkeypatch.setattr(calibration, "_MOST_ENTRIES", 41 * 600)
    posterior.calibrate((x, y), batch_size=370)
    assert choices(posterior)["labels"] == [600]
    assert posterior.noise_std == pytest.approx(0.3, rel=0.1)


ENDS = {
    "softmax": lambda h: h.softmax(1),
    "sigmoid, reshaped": lambda h: h.sigmoid()[:, None].squeeze(1),
}


@ANY_PROGRESS
@pytest.mark.filterwarnings("ignore:fastlin.*runs in every epoch")
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("schedule", ["features", *SCHEDULES])
def test_probabilities_are_known_for_such_under_every_schedule(schedule, params, end):
    torch.manual_seed(0)
    model = Net(lambda m, x: ENDS[end](m.b(m.a(x).tanh())), a=nn.Linear(4, 5), b=nn.Linear(5, 3))
    x, y = torch.randn(20, 4), torch.randint(3, (20,))
    with forced(schedule):
        posterior = fastlin.fit(model, x, "classification", params=params)
        with pytest.raises(FastlinError, match="already probabilities"):
            posterior.calibrate((x, y))
        with pytest.raises(FastlinError, match="already probabilities"):
            _ = posterior.predict(x).probs


@ANY_PROGRESS
@pytest.mark.parametrize("head, axis", [(nn.Conv1d(4, 3, 1), 1), (nn.Linear(6, 3), 2)])
@pytest.mark.parametrize("schedule", ["features", *SCHEDULES])
def test_the_class_axis_is_known_under_every_schedule(schedule, head, axis):
    x = torch.randn(8, 4, 6, generator=torch.Generator().manual_seed(0))
    with forced(schedule):
        probs = fastlin.fit(head, x, "classification", params="all").predict(x).probs
    assert torch.allclose(probs.sum(axis), torch.tensor(1.0))
