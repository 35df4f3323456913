"""Noise that varies with the input, through every way to read a prediction."""

import pytest
import torch
from torch import nn

import fastlin
from fastlin._data import Inputs
from fastlin._solvers.evidence import Errors
from fastlin._tuning.uneven_noise import _terms_of, profile_of
from tests.api.test_export import exported, in_onnx
from tests.helpers.support import assert_close, choices

NOISES = {
    "rising": lambda x, _: 0.03 + 0.5 * (3 * x[:, 1:2] - 2).sigmoid(),
    "at both ends": lambda x, _: 0.03 + 0.2 * x[:, 2:3].square(),
    "in a corner": lambda x, _: 0.05 + 0.5 * ((x[:, :1] > 0) & (x[:, 1:2] > 0)),
    "with the output": lambda _, f: 0.1 * (3 * (f - f.mean())).exp(),
    "rarely": lambda x, _: 0.1 + (x[:, :1] > 1.7).double(),
    "even": lambda _, f: torch.full_like(f, 0.2),
}


def problem(kind, outputs=1, seed=0, rows=700):
    """A network that is the truth; training data; and test data with its noise."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs)).double()
    x = 4 * torch.rand(rows + 4000, 4).double() - 2
    noise = NOISES[kind](x, f := model(x).detach()).expand_as(f)
    y = f + noise * torch.randn_like(f)
    return model, (x[:rows], y[:rows]), (x[rows:], y[rows:], noise[rows:])


def coverages(posterior, x, y, noise):
    """In the quietest fifth of the data, and in the noisiest."""
    low, high = posterior.predict(x).interval(0.9)
    inside = ((low <= y) & (y <= high)).flatten()[noise.flatten().argsort()].double()
    return float(inside.chunk(5)[0].mean()), float(inside.chunk(5)[-1].mean())


def quiet_width(posterior, x, _, noise):
    """The deviation over the true noise in the quietest fifth, which for even noise is 3 to 9."""
    ratios = posterior.predict(x).predictive_variance.sqrt() / noise
    return ratios.flatten()[noise.flatten().argsort()].chunk(5)[0].median()


@pytest.mark.parametrize("params", [None, "last_layer"])
@pytest.mark.parametrize("kind", [*NOISES][:-1])
def test_quiet_and_noisy_regions_are_both_covered(kind, params):
    model, train, test = problem(kind)
    posterior = fastlin.fit(model, train, "regression", params=params)
    quiet, noisy = coverages(posterior, *test)
    assert quiet > 0.85 and 0.8 < noisy < 0.95
    assert quiet_width(posterior, *test) < 2.5


@pytest.mark.parametrize("outputs", [8, 9])
def test_so_they_are_with_more_outputs_than_are_measured(outputs):
    model, train, test = problem("rising", outputs, rows=300)
    posterior = fastlin.fit(model, train, "regression", params="last_layer")
    quiet, noisy = coverages(posterior, *test)
    assert quiet > 0.85 and 0.85 < noisy < 0.95
    assert quiet_width(posterior, *test) < 2.5


@pytest.mark.parametrize("seed", range(6))
def test_even_noise_stays_even(seed):
    model, train, _ = problem("even", seed=seed, rows=[80, 400][seed % 2])
    assert not choices(fastlin.fit(model, train, "regression"))["uneven"]


def test_it_never_lowers_the_average_noise():
    """Here the doubts explain most of the typical error, and the errors have heavy tails."""
    torch.manual_seed(0)
    x = torch.rand(1000, 2).double()
    errors = (0.5 + 4 * (x[:, 1] > 0.8)).sqrt() * torch.distributions.StudentT(4).sample(
        (1000,)
    ).double()
    sample = Errors(
        0, errors, torch.full_like(errors, 0.4), x, 1, errors / 10, 0.01, errors**0, 0.0
    )
    profile = profile_of([_terms_of(sample, doubted=True)], (1,), 2)
    factors = profile.at(Inputs((x[:, 1:],), {}), x[:, :1])
    assert factors.square().mean() > 0.95 and factors.max() > 3 * factors.min()


def test_a_wide_table_keeps_few_columns():
    model = nn.Linear(3000, 1)
    x = torch.randn(300, 3000)
    y = model(x).detach() + (0.05 + (x[:, :1] > 0)) * torch.randn(300, 1)
    model = nn.Sequential(model, nn.Linear(1, 1)).requires_grad_(False)
    model[1].weight.fill_(1), model[1].bias.zero_(), model[1].requires_grad_()
    profile = fastlin.fit(model, (x, y), "regression")._predictor.likelihood.scales.profile
    assert len(profile.layout) < 600 and profile.greatest - profile.least > 1.5


def test_a_given_noise_stays_even():
    model, train, (x, _, _) = problem("rising")
    p = fastlin.fit(model, train, "regression", noise_std=0.3).predict(x)
    assert_close(p.predictive_variance - p.variance, torch.full_like(p.mean, 0.09), 1e-9)


def test_it_is_kept_by_calibration_an_update_and_a_file(tmp_path):
    model, train, (x, y, noise) = problem("with the output")
    posterior = fastlin.fit(model, train, "regression").update((x[:50], y[:50]))
    posterior.calibrate((x[50:1000], y[50:1000])).save(tmp_path / "p")
    loaded = fastlin.load(tmp_path / "p", model)
    assert coverages(loaded, x[1000:], y[1000:], noise[1000:]) == pytest.approx(
        (0.9, 0.9), abs=0.06
    )
    assert loaded.predict(x).predictive_variance.equal(posterior.predict(x).predictive_variance)


def test_it_is_bounded_far_from_the_data():
    model, train, (x, _, _) = problem("rising")
    posterior = fastlin.fit(model, train, "regression")
    near, far = (p.predictive_variance - p.variance for p in map(posterior.predict, (x, 1e3 * x)))
    assert 0.99 * near.min() < far.min() and far.max() < 1.01 * near.max()


def test_autograd_follows_it():
    model, train, (x, _, _) = problem("rising")
    posterior, x = fastlin.fit(model, train, "regression"), x[:8].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(posterior.predict(x).predictive_variance.sum(), x)
    step = torch.tensor([0, 1e-6, 0, 0], dtype=torch.float64)
    up, down = (posterior.predict(x.detach() + s).predictive_variance for s in (step, -step))
    assert_close(slopes[:, 1:2], (up - down) / 2e-6, 1e-5)


def test_a_module_follows_it_and_exports():
    model, train, (x, _, _) = problem("rising")
    posterior, x = fastlin.fit(model.float(), train, "regression", params="last_layer"), x.float()
    module, wanted = posterior.module(), posterior.predict(x[:40]).predictive_variance
    assert wanted.max() > 20 * wanted.min()
    program = exported(module, x[:5])
    for run in (module, module, program.module(), in_onnx(program)):
        assert_close(torch.as_tensor(run(x[:40])[2]), wanted, 1e-4)
