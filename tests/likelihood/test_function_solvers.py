"""A function as `task`, under each solver, against the dense Laplace posterior."""

import functools

import pytest
import torch

import fastlin
from tests.helpers import laplace

PRIOR = 0.5


@functools.cache
def problem(name, last_layer=False, width=6):
    outputs, function = laplace.TASKS[name]
    model = laplace.network(outputs, width)
    x, test = torch.randn(24, 2).double(), 2 * torch.randn(5, 2).double()
    return model, function, x, test, laplace.covariance(model, function, x, test, PRIOR, last_layer)


def fitted(name, last_layer=False, width=6, **settings):
    model, function, x, test, expected = problem(name, last_layer, width)
    params = "last_layer" if last_layer else "all"
    posterior = fastlin.fit(
        model, (x, None), function, params=params, prior_std=PRIOR, batch_size=10, **settings
    )
    return posterior, posterior.predict(test), expected


@pytest.mark.parametrize("solver", [None, fastlin.Exact(), fastlin.Sketch()], ids=str)
@pytest.mark.parametrize("last_layer", [False, True])
@pytest.mark.parametrize("name", laplace.TASKS)
def test_one_pass_solvers_give_the_laplace_posterior(name, last_layer, solver):
    _, prediction, expected = fitted(name, last_layer, solver=solver)
    torch.testing.assert_close(prediction.covariance, expected, rtol=1e-6, atol=1e-8)
    assert torch.equal(prediction.mean, prediction.output)


@pytest.mark.parametrize("name", ["poisson", "gamma", "categorical"])
def test_the_factored_kernel_gives_it(name, monkeypatch):
    monkeypatch.setattr("fastlin._solvers.auto._TRIVIAL_BASIS", 1)
    posterior, prediction, expected = fitted(name, width=24)
    assert "pair" in posterior.explain()
    torch.testing.assert_close(prediction.covariance, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "solver",
    [fastlin.Projection(epochs=25), fastlin.SGD(epochs=60), fastlin.SGD(epochs=60, width=1024)],
    ids=["projection", "sgd", "sketched sgd"],
)
@pytest.mark.parametrize(
    ("name", "last_layer"), [("poisson", True), ("gamma", False), ("categorical", True)]
)
def test_samplers_converge_to_it(name, last_layer, solver):
    _, prediction, expected = fitted(name, last_layer, solver=solver, samples=1000)
    ratio = prediction.variance.flatten() / expected.diagonal()
    assert 0.85 < ratio.min() and ratio.max() < 1.15


@pytest.mark.parametrize("name", ["poisson", "student", "categorical"])
def test_a_sketch_narrower_than_the_weights_is_close(name):
    _, prediction, expected = fitted(name, width=40, solver=fastlin.Sketch(width=512))
    ratio = prediction.variance.flatten() / expected.diagonal()
    assert 0.75 < ratio.min() and ratio.max() < 1.3 and abs(ratio.mean() - 1) < 0.15


@pytest.mark.parametrize(
    ("name", "bias"), [("poisson", 9.0), ("bernoulli", 14.0), ("categorical", 14.0)]
)
def test_float32_holds_at_high_rates_and_saturated_logits(name, bias):
    outputs, function = laplace.TASKS[name]
    model, x = laplace.network(outputs, dtype=torch.float32), torch.randn(40, 2)
    model[2].bias.data[0] = bias
    prior = 0.3 if name == "poisson" else 300.0
    found = fastlin.fit(model, x, function, params="all", prior_std=prior).predict(x[:4]).variance
    expected = laplace.covariance(model, function, x, x[:4], prior).diagonal()
    torch.testing.assert_close(found.flatten().double(), expected, rtol=0.01, atol=0)


def test_examples_that_interact_in_the_model_are_streamed():
    model, function, x, _, _ = problem("gamma")
    norm = torch.nn.BatchNorm1d(6, affine=False, track_running_stats=False)
    model = torch.nn.Sequential(model[0], norm, *model[1:])
    posterior = fastlin.fit(model, [(x, None)], function, params="all", prior_std=PRIOR)
    expected = laplace.covariance(model, function, x, x, PRIOR)
    torch.testing.assert_close(posterior.predict([(x, None)]).covariance, expected)
