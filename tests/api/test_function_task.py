"""A function from the output to a torch distribution, as `task`, through the public interface."""

import collections
import functools

import pytest
import torch
from torch import distributions as D
from torch import nn

import fastlin
from fastlin import FastlinError
from tests.helpers import laplace
from tests.helpers.laplace import TASKS

POISSON, GAMMA, CATEGORICAL = (TASKS[name][1] for name in ("poisson", "gamma", "categorical"))
GIVEN = {"params": "all", "prior_std": 0.5}


def drawn(model, function, count, seed=0):
    torch.manual_seed(seed)
    x = torch.randn(count, 2, dtype=model[0].weight.dtype)
    return x, function(model(x).detach()).sample()


def problem(name, count=30):
    outputs, function = TASKS[name]
    model = laplace.network(outputs)
    return model, function, *drawn(model, function, count)


def same(one, other, test):
    torch.testing.assert_close(one.predict(test).covariance, other.predict(test).covariance)


def monte_carlo(prediction, function, count=20_000):
    """The distribution at draws of the outputs, with the draws along the first axis."""
    output, torch_seed = prediction.output, torch.manual_seed(0)
    values, basis = torch.linalg.eigh(prediction.covariances(1))
    scores = torch.randn(len(output), output[0].numel(), count, generator=torch_seed).to(output)
    moves = (basis * values.clamp_min(0).sqrt()[:, None] @ scores).movedim(-1, 0)
    return function((output + moves.reshape(count, *output.shape)).flatten(0, 1))


@pytest.mark.parametrize("name", ["poisson", "negative binomial", "student", "gamma"])
def test_default_intervals_of_a_trained_network_cover(name):
    outputs, function = TASKS[name]
    truth, model = (laplace.network(outputs, dtype=torch.float32) for _ in range(2))
    with torch.no_grad():
        truth[2].weight.mul_(-2), truth[2].bias.add_(1)
    (x, y), (test, labels) = drawn(truth, function, 300), drawn(truth, function, 1500, 1)
    adam = torch.optim.Adam(model.parameters(), 0.05, weight_decay=1e-3)
    for _ in range(100):
        adam.zero_grad()
        function(model(x)).log_prob(y).mean().neg().backward()
        adam.step()
    prediction = fastlin.fit(model, (x, y), function).predict(test)
    low, high = prediction.interval(0.9)
    assert low.shape == labels.shape == prediction.predictive_variance.shape
    support = function(prediction.output).support
    assert support.check(low).all() and support.check(high).all()
    assert ((low <= labels) & (labels <= high)).float().mean() > 0.87
    assert ((low < labels) & (labels < high)).float().mean() < 0.93


@pytest.mark.parametrize("keep_samples", [None, False])
@pytest.mark.parametrize("name", ["categorical", "bernoulli"])
def test_probs_are_the_mean_over_the_posterior(name, keep_samples):
    model, function, x, y = problem(name)
    posterior = fastlin.fit(model, (x, y), function, prior_std=2.0)
    expected = monte_carlo(posterior.predict(3 * x[:5]), function).probs.unflatten(0, (-1, 5))
    prediction = posterior.predict(3 * x[:5], keep_samples=keep_samples, batch_size=2)
    torch.testing.assert_close(prediction.probs, expected.mean(0), rtol=0, atol=0.01)
    torch.testing.assert_close(prediction.softmax_variance, expected.var(0), rtol=0.3, atol=1e-3)


def test_probs_of_many_classes_ignore_what_moves_all_the_logits():
    model = laplace.network(40)
    with torch.no_grad():
        model[2].weight.mul_(4)
    posterior = fastlin.fit(model, drawn(model, CATEGORICAL, 600), CATEGORICAL, prior_std=1.5)
    prediction = posterior.predict(test := torch.randn(4, 2).double())
    expected = monte_carlo(prediction, CATEGORICAL, 4000).probs.unflatten(0, (-1, 4)).mean(0)
    for one in prediction, posterior.predict(test, keep_samples=False):
        assert (one.probs - expected).abs().sum(1).max() < 0.06


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize(
    ("channels", "function"),
    [
        (3, lambda out: D.Categorical(logits=out.movedim(1, -1))),
        (2, lambda out: D.Independent(D.Gamma(1 + out[:, 0].exp(), out[:, 1].exp()), 1)),
        (2, lambda out: D.Normal(out[:, 0], out[:, 1].exp())),
    ],
)
def test_a_distribution_at_each_of_many_positions(channels, function, params):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 3, 3), nn.Tanh(), nn.Conv1d(3, channels, 1)).double()
    x, test = torch.randn(3, 1, 6).double(), torch.randn(2, 1, 22).double()

    def bare(out):
        return getattr(found := function(out), "base_dist", found)

    prediction = fastlin.fit(model, (x, None), function, params=params, prior_std=0.4).predict(test)
    expected = laplace.covariance(model, bare, x, test, 0.4, params == "last_layer")
    torch.testing.assert_close(prediction.covariance, expected)
    reference = monte_carlo(prediction, bare, 4000)
    if channels == 3:
        wanted = reference.probs.unflatten(0, (-1, 2)).mean(0)
        torch.testing.assert_close(prediction.probs, wanted, rtol=0, atol=0.01)
    else:
        below = reference.cdf(prediction.interval(0.8)[0].repeat(4000, 1))
        assert (below.unflatten(0, (-1, 2)).mean(0) - 0.1).abs().max() < 0.008


@pytest.mark.parametrize("name", ["poisson", "gamma", "categorical"])
def test_missing_labels_and_weights(name):
    model, function, x, y = problem(name)
    weights = torch.rand(30).double() * (torch.arange(30) != 20)
    y[:7] = -100 if name == "categorical" else torch.nan
    posterior = fastlin.fit(model, (x, y, weights), function, weights=2, batch_size=5, **GIVEN)
    expected = laplace.covariance(model, function, x[7:], x[:3], 0.5, weights=weights[7:])
    torch.testing.assert_close(posterior.predict(x[:3]).covariance, expected)


@pytest.mark.parametrize("solver", [None, fastlin.Sketch()], ids=str)
@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("name", ["bernoulli", "student", "categorical"])
def test_an_update_is_a_refit_and_survives_a_file(name, params, solver, tmp_path):
    model, function, x, y = problem(name)
    fit = functools.partial(fastlin.fit, task=function, params=params, prior_std=1.0, solver=solver)
    fit(model, (x[:20], y[:20])).save(path := tmp_path / "posterior")
    loaded = fastlin.load(path, model, task=function).update((x[20:], y[20:]))
    same(loaded, whole := fit(model, (x, y)), x[:4])
    torch.testing.assert_close(loaded.predict(x[:4]).interval(), whole.predict(x[:4]).interval())


def test_load_wants_the_function_that_was_fitted(tmp_path):
    model, function, x, y = problem("poisson")
    fastlin.fit(model, (x, y), function).save(path := tmp_path / "counts")
    for task, words in [
        (None, "Pass it again"),
        (lambda out: D.Exponential(out.exp()), "gave a Poisson"),
        (lambda out: D.Poisson(nn.functional.softplus(out)), "other parameters"),
    ]:
        with pytest.raises(FastlinError, match=words):
            fastlin.load(path, model, task=task)
    fastlin.fit(model, (x, y), "regression", noise_std=1.0, **GIVEN).save(path)
    with pytest.raises(FastlinError, match="Leave `task` out"):
        fastlin.load(path, model, task=function)


def test_a_checkpoint_resumes_only_with_the_same_function(tmp_path, monkeypatch):
    monkeypatch.setattr("fastlin._solvers.checkpoint.INTERVAL", 0)
    model, function, x, y = problem("gamma")
    data = torch.utils.data.DataLoader([*zip(x, y, strict=True)], 10, shuffle=True)
    settings = GIVEN | {"solver": fastlin.SGD(epochs=2), "checkpoint": tmp_path / "run"}
    same(*(fastlin.fit(model, data, function, **settings) for _ in range(2)), x[:3])
    with pytest.raises(FastlinError, match="different distribution"):
        fastlin.fit(model, data, lambda out: GAMMA(2 * out), **settings)


@pytest.mark.parametrize("solver", [None, fastlin.SGD(epochs=20)], ids=["exact", "sgd"])
@pytest.mark.parametrize("name", ["poisson", "gamma"])
def test_calibration_widens_an_overconfident_posterior_and_starts_from_the_fit(name, solver):
    model, function, x, y = problem(name)
    posterior = fastlin.fit(model, (x, y), function, params="all", prior_std=0.15, solver=solver)
    before = posterior.predict(x).variance
    noisy = drawn(model, lambda out: function(out + 0.7 * torch.randn_like(out)), 150, 1)
    ratio = posterior.calibrate(noisy).predict(x).variance / before
    assert ratio.std() < 1e-6 * ratio.mean() and 0.15 < (before * ratio).mean() < 1
    posterior.calibrate(drawn(model, function, 60, 2))
    assert 0.3 < (posterior.predict(x).variance / before).mean() < ratio.mean() / 3


def test_a_dispersion_that_the_function_closes_over_is_held_fixed():
    model, _, x, y = problem("poisson")
    count = nn.Parameter(torch.tensor(2.0))

    def function(out):
        return D.NegativeBinomial(count, logits=out - count.log())

    posterior = fastlin.fit(model, (x, y), function, **GIVEN)
    prediction = posterior.predict(x[:3])
    expected = laplace.covariance(model, function, x, x[:3], 0.5)
    torch.testing.assert_close(prediction.covariance, expected.detach(), rtol=1e-4, atol=1e-7)
    assert count.grad is None and not prediction.predictive_mean.requires_grad
    count.data += 1
    for call in prediction.interval, lambda: posterior.update((x, y)):
        with pytest.raises(FastlinError, match="must keep its value"):
            call()


Pair = collections.namedtuple("Pair", "shape rate")


class Heads(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.body, self.wrap = laplace.network(3), wrap
        self.shape, self.rate = nn.Linear(3, 1).double(), nn.Linear(3, 1).double()
        self.shared = nn.Parameter(torch.tensor(0.3).double())

    def forward(self, x):
        features = self.body(x)
        return self.wrap(self.shape(features), self.rate(features), self.shared)


def gamma_of(shape, rate):
    return GAMMA(torch.cat((shape, rate), 1))


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize(
    ("wrap", "function", "output"),
    [
        (lambda a, b, _: (a, b), lambda out: gamma_of(*out), None),
        (lambda a, b, _: Pair(a, b), lambda out: gamma_of(out.shape, out.rate), None),
        (
            lambda a, b, _: {"logits": a, "b": b},
            lambda o: gamma_of(o.logits, o["b"]),
            ["logits", "b"],
        ),
        (lambda a, _, shared: [a, shared], lambda out: gamma_of(*out), None),
    ],
)
def test_a_function_may_take_several_tensors(wrap, function, output, params, tmp_path):
    model, x = Heads(wrap), torch.randn(20, 2).double()

    def stacked(returned):
        parts = returned.values() if isinstance(returned, dict) else returned
        return torch.cat(torch.broadcast_tensors(*parts), 1)

    settings = {"params": params, "prior_std": 0.5, "batch_size": 8}
    fastlin.fit(model, (x, None), function, output=output, **settings).save(tmp_path / "heads")
    found = fastlin.load(tmp_path / "heads", model, task=function).predict(x[:3])
    expected = fastlin.fit(model, (x, None), GAMMA, output=stacked, **settings).predict(x[:3])
    torch.testing.assert_close(found.interval(), expected.interval(), rtol=0.02, atol=0)
    torch.testing.assert_close(found.variance.flatten(1).sum(1), expected.variance.sum(1))


def test_a_module_gives_what_predict_does():
    for name, fields in (
        ("gamma", ["predictive_mean", "predictive_variance"]),
        ("categorical", ["probs"]),
    ):
        model, function, x, y = problem(name)
        posterior = fastlin.fit(model, (x, y), function)
        result, prediction = posterior.module()(x), posterior.predict(x)
        assert [*result._fields] == ["mean", "variance", *fields]
        torch.testing.assert_close([*result], [getattr(prediction, n) for n in result._fields])


@pytest.mark.parametrize(("name", "read"), [("gamma", "predictive_mean"), ("categorical", "probs")])
def test_averages_are_differentiable_in_the_inputs(name, read):
    model, function, x, y = problem(name)
    posterior = fastlin.fit(model, (x, y), function, **GIVEN)

    def value(inputs):
        return getattr(posterior.predict(inputs), read).flatten()[0]

    (slope,) = torch.autograd.grad(value(leaf := x[:1].clone().requires_grad_()), leaf)
    assert float(slope.sum()) == pytest.approx(
        float(value(x[:1] + 1e-6) - value(x[:1])) / 1e-6, 1e-3
    )


@pytest.mark.parametrize("validates", [False, True])  # torch.compile turns that off for good
def test_the_callers_modes_change_nothing(validates, monkeypatch):
    model, function, x, y = problem("negative binomial")
    expected = fastlin.fit(model, (x, y), function).predict(x[:1]).interval()
    monkeypatch.setattr(D.Distribution, "_validate_args", validates)
    with torch.inference_mode():
        found = fastlin.fit(model, (x, y), function).predict(x[:1]).interval()
    torch.testing.assert_close(found, expected)
    assert D.Distribution._validate_args is validates


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda out: D.Poisson((out - out.mean(0)).exp()), "mixes examples"),
        (lambda out: D.Poisson((out - out.max().detach()).exp()), "mixes examples"),
        (lambda out: D.Poisson(out.flip(0).exp()), "mixes examples"),
        (lambda out: D.Poisson(out.exp() * torch.ones(30, 1)), "must come from the model"),
        (lambda out: D.Poisson(out.exp().sum(0)), "Each example needs its own"),
        (lambda out: D.Uniform(out - 9, out + 9), "support of this Uniform depends"),
        (lambda out: D.Pareto(out.exp(), 2.0), "support of this Pareto depends"),
        (lambda out: D.Poisson(out - 5), "out of range"),
        (lambda out: D.Poisson(out.detach().exp()), "does not depend"),
        (lambda out: D.Bernoulli(logits=out), "which a Bernoulli cannot give"),
        (lambda out: D.Poisson(out.exp().expand(-1, 2)), "Reshape one to match"),
        (lambda out: out.exp(), "must return a"),
        (nn.PoissonNLLLoss(), "not a loss"),
    ],
)
def test_bad_functions_are_refused(function, words):
    model, _, x, y = problem("poisson")
    with pytest.raises(FastlinError, match=words):
        fastlin.fit(model, (x, y + 1), function)


def test_what_does_not_apply_is_refused():
    model, function, x, y = problem("poisson")
    posterior = fastlin.fit(model, (x, y), function)
    for call, words in [
        (lambda: fastlin.fit(model, (x, y), function, noise_std=0.1), "has the noise already"),
        (lambda: fastlin.fit(model, (x, y + 0.5), function), "which a Poisson cannot give"),
        (lambda: fastlin.guard(model, (x, y), (x, y), task=function), "Only `fit`"),
        (lambda: posterior.predict(x).probs, "no class probabilities"),
        (lambda: posterior.calibrate((x, y), "ece"), "only 'nll'"),
        (lambda: posterior.calibrate((x, None)), "needs labels"),
        (lambda: posterior.calibrate((x, -1 - y)), "cannot give"),
    ]:
        with pytest.raises(FastlinError, match=words):
            call()


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize(
    ("outputs", "location"),
    [
        (2, lambda out: out[:, 0].clamp(200, 400) - out[:, 1]),
        (2, lambda out: (out[:, 0] - out[:, 1] - 20).relu()),
        (40, lambda out: out.sum(1)),
    ],
)
def test_outputs_that_share_a_label_keep_their_covariance(outputs, location, params):
    """The first two are flat near zero, and the last has more outputs than a softmax's block."""
    model = laplace.network(outputs)
    model[2].bias.data[0] += 300

    def function(out):
        return D.Normal(location(out), 0.1)

    data, new = drawn(model, function, 10), 3 * torch.randn(4, 2, dtype=torch.float64)
    prediction = fastlin.fit(model, data, function, params=params, prior_std=0.5).predict(new)
    slopes = torch.func.grad(lambda out: location(out).sum())(prediction.output)
    expected = 0.01 + torch.einsum("ni,nij,nj->n", slopes, prediction.covariances(1), slopes)
    torch.testing.assert_close(prediction.predictive_variance, expected, rtol=1e-5, atol=0)
