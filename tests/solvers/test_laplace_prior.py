"""A distribution's default prior, against the peak of the dense Laplace evidence."""

import math

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import distributions as D
from torch import nn

import fastlin
from fastlin._forms import Scales
from fastlin._solvers.laplace_prior import by_evidence
from tests.helpers import laplace
from tests.helpers.support import choices


def peak(eigenvalues, squares):
    def cost(log_std):
        variance = math.exp(2 * log_std)
        return float((eigenvalues * variance).log1p().sum()) + squares / variance

    return math.exp(minimize_scalar(cost, bounds=(-25, 25), method="bounded").x)


def best_std(model, function, x, last_layer=False):
    outputs, rows = laplace.jacobian(model, x, last_layer)
    each = torch.stack([laplace.information(function, output) for output in outputs])
    values, vectors = torch.linalg.eigh(each)
    rows = ((vectors * values.clamp_min(0).sqrt()[:, None]).mT @ rows).flatten(0, 1)
    chosen = [*model.parameters()][-2 * last_layer :]
    squares = sum(float(p.detach().square().sum()) for p in chosen)
    return peak(torch.linalg.svdvals(rows).square(), squares)


@pytest.mark.parametrize("size", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("squares", [1e-4, 30.0, 1e6])
def test_the_search_finds_the_peak_in_a_few_trials(size, squares):
    values, trials = size * torch.logspace(-4, 4, 200).double(), []

    def freedom(ridge):
        trials.append(ridge)
        return float((values / (values + ridge)).sum())

    found = by_evidence(freedom, squares, Scales(1.0, 1.0))
    assert found == pytest.approx((peak(values, squares), 1), rel=0.006) and len(trials) <= 8


@pytest.mark.parametrize("name", ["poisson", "bernoulli", "negative binomial", "categorical"])
@pytest.mark.parametrize("params", ["last_layer", "all"])
@pytest.mark.parametrize("solver", [None, fastlin.Exact(), fastlin.Sketch()])
def test_one_pass_solvers_find_the_peak(name, params, solver):
    outputs, function = laplace.TASKS[name]
    model, x = laplace.network(outputs), torch.randn(30, 2).double()
    posterior = fastlin.fit(model, x, function, params=params, solver=solver)
    wanted = best_std(model, function, x, params == "last_layer")
    assert posterior.prior_std == pytest.approx(wanted, rel=0.02)
    assert (posterior.noise_std, posterior.report.passes) == (1, 1)


def test_the_factored_kernel_finds_it():
    outputs, function = laplace.TASKS["categorical"]
    model, x = laplace.network(outputs, 96), torch.randn(120, 2).double()
    posterior = fastlin.fit(model, x, function, params="all")
    assert choices(posterior)["paired"] == [True]
    assert posterior.prior_std == pytest.approx(best_std(model, function, x), rel=0.006)


def test_a_sketch_is_corrected_and_errs_wide_once_it_is_full():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))
    x, function = 2 * torch.randn(400, 40), lambda out: D.Normal(out, 0.2)
    exact, close, full = (
        fastlin.fit(model, x, function, params="all", solver=solver)
        for solver in (fastlin.Exact(), fastlin.Sketch(512), fastlin.Sketch(64))
    )
    assert close.prior_std == pytest.approx(exact.prior_std, rel=0.02)
    assert full.prior_std > exact.prior_std and "errs wide" in full.explain()
    test = torch.cat((x[:20], 2 * torch.randn(20, 40)))
    assert (full.predict(test).variance > exact.predict(test).variance).all()


def test_weights_that_are_all_zero_have_no_evidence():
    model = nn.Linear(3, 1)
    nn.utils.vector_to_parameters(torch.zeros(4), model.parameters())
    x = torch.randn(50, 3)
    posterior = fastlin.fit(model, x, lambda out: D.Poisson(out.exp()))
    assert posterior.prior_std == pytest.approx(
        float(x.square().sum(1).mean() + 1) ** -0.5, rel=0.05
    )


@pytest.mark.parametrize("solver", [fastlin.SGD(), fastlin.Projection()])
def test_a_sampler_takes_it_from_one_more_pass(solver):
    outputs, function = laplace.TASKS["poisson"]
    model, x = laplace.network(outputs), torch.randn(30, 2).double()
    posterior = fastlin.fit(model, x, function, solver=solver)
    wanted = best_std(model, function, x, last_layer=isinstance(solver, fastlin.SGD))
    assert posterior.prior_std == pytest.approx(wanted, rel=0.02)
    with pytest.raises(fastlin.FastlinError, match="Pass prior_std"):
        fastlin.fit(model, stream := iter([x]), function, solver=solver)
    assert next(stream) is x


def test_outputs_that_share_their_rows_each_count():
    model, x = laplace.network(3), torch.randn(30, 2).double()
    posterior = fastlin.fit(model, x, lambda out: D.Normal(out, 0.3), params="last_layer")
    rows = laplace.jacobian(model, x, last_layer=True)[1].flatten(0, 1) / 0.3
    squares = sum(float(p.detach().square().sum()) for p in model[-1].parameters())
    wanted = peak(torch.linalg.svdvals(rows).square(), squares)
    assert posterior.prior_std == pytest.approx(wanted, rel=0.006)


def test_far_more_weights_than_the_data_determine_get_a_warning_and_calibrate_repairs_them():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 400), nn.Tanh(), nn.Linear(400, 2))
    model[2].weight.data *= 10
    x, function = 10 * torch.randn(320, 300), lambda out: D.Categorical(logits=out)
    own = function(model(x[20:]).detach())
    with pytest.warns(RuntimeWarning, match="the weights' own size"):
        posterior = fastlin.fit(model, x[:20], function, params="all")
    before, y = posterior.predict(x[20:]).probs, own.sample()
    after = posterior.calibrate((x[20:], y)).predict(x[20:]).probs
    assert (after - own.probs).abs().mean() < 0.05 < 0.2 < (before - own.probs).abs().mean()
