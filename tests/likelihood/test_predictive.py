"""The likelihood averaged over Gaussian outputs, against closed forms and plain Monte Carlo."""

import math

import pytest
import torch
from scipy import stats
from torch import distributions as D

from fastlin import FastlinError
from fastlin._likelihood import Predictive
from tests.helpers.laplace import TASKS, ZeroInflated, mixture


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


@pytest.mark.parametrize("level", [0.0005, 0.05, 0.5, 0.995])
def test_a_normal_is_right_however_wide_the_posterior_is_beside_the_noise(level):
    std = column(0, 0.1, 0.6, 1, 2, 5, 20, 1000)
    predictive = Predictive(lambda out: D.Normal(out, 1.0), 7 + 0 * std, std[..., None])
    scores = (predictive.quantile(level) - 7) / (1 + std**2).sqrt()
    assert (scores - stats.norm.ppf(level)).abs()[:-1].max() < 0.01
    assert abs(scores[-1] - stats.norm.ppf(level)) < 0.045


@pytest.mark.parametrize(
    ("function", "known"),
    [
        (lambda out: D.Poisson(out), stats.poisson),
        (
            lambda out: D.NegativeBinomial(2.5, out / (2.5 + out)),
            lambda m: stats.nbinom(2.5, 2.5 / (2.5 + m)),
        ),
        (lambda out: D.Binomial(40, out / (1 + out)), lambda m: stats.binom(40, m / (1 + m))),
        (lambda out: D.Geometric(1 / (1 + out)), lambda m: stats.geom(1 / (1 + m), -1)),
        (lambda out: D.Gamma(out + 0.05, 2.0), lambda m: stats.gamma(m + 0.05, scale=0.5)),
        (lambda out: D.Beta(out + 0.5, 2 + 0 * out), lambda m: stats.beta(m + 0.5, 2)),
        (lambda out: D.StudentT(0.7, out, out), lambda m: stats.t(0.7, m, m)),
        (lambda out: D.Cauchy(out, 1.0), stats.cauchy),
        (lambda out: D.Weibull(out, 0.5), lambda m: stats.weibull_min(0.5, scale=m)),
        (lambda out: D.Gumbel(out, 1.0), stats.gumbel_r),
        (lambda out: D.HalfNormal(out), lambda m: stats.halfnorm(scale=m)),
        (lambda out: D.InverseGamma(1.5 + 0 * out, out), lambda m: stats.invgamma(1.5, scale=m)),
    ],
)
def test_with_no_variance_the_quantiles_are_the_familys_own(function, known):
    output = column(1e-6, 0.04, 1, 17.3, 1e3, 3e6)
    for level in 0.01, 0.95:
        found = Predictive(function, output, 0 * output[..., None]).quantile(level)
        expected = torch.as_tensor(known(output.numpy()).ppf(level))
        if function(output).support.is_discrete:
            assert torch.equal(found, expected)
        else:
            reached = torch.as_tensor(known(output.numpy()).cdf(found.numpy()))
            torch.testing.assert_close(reached, 0 * found + level, rtol=1e-3, atol=0)


OTHERS = {
    "mixture": (6, mixture),
    "dirichlet": (3, lambda out: D.Dirichlet(out.exp() + 0.5)),
    "vector": (2, lambda out: D.MultivariateNormal(out, torch.eye(2, dtype=out.dtype) + 1)),
}


@pytest.mark.parametrize("name", ["poisson", "negative binomial", "student", "gamma", *OTHERS])
def test_quantiles_and_moments_agree_with_draws(name):
    size, function = (TASKS | OTHERS)[name]
    torch.manual_seed(0)
    output = 1 + 0.5 * torch.randn(3, size).double()
    roots = torch.randn(3, size, size).double() * column(0.05, 0.2, 0.5)[..., None] / size**0.5
    predictive = Predictive(function, output, roots)
    drawn = output + (roots @ torch.randn(size, 40_000).double()).movedim(-1, 0)
    labels = function(drawn.flatten(0, 1)).sample().unflatten(0, (-1, 3))
    for level in 0.05, 0.95:
        found = predictive.quantile(level)
        assert (labels < found).double().mean(0).max() < level + 0.006
        assert (labels <= found).double().mean(0).min() > level - 0.006
    mean, variance = predictive.moments()
    assert ((mean - labels.mean(0)).abs() < 0.025 * variance.sqrt()).all()
    torch.testing.assert_close(variance, labels.var(0), rtol=0.15, atol=0)


def test_a_poissons_moments_are_a_lognormals_however_wide():
    std = column(0, 0.1, 0.5, 1, 2.5)
    mean, variance = Predictive(TASKS["poisson"][1], 0 * std + 2, std[..., None]).moments()
    expected = (2 + std**2 / 2).exp()
    torch.testing.assert_close(mean, expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(
        variance, expected + expected**2 * (std**2).expm1(), rtol=2e-3, atol=0
    )


def test_extreme_rates_end_inside_the_support_in_float32():
    output, std = torch.tensor([[-200.0], [-20], [60], [0]]), torch.tensor([1, 1, 0.1, 40])
    predictive = Predictive(TASKS["poisson"][1], output, std.view(-1, 1, 1))
    low, high = predictive.quantile(0.05).flatten(), predictive.quantile(0.95).flatten()
    assert low[[0, 1, 3]].tolist() == [0, 0, 0] and high[:2].tolist() == [0, 0]
    assert ((high[2:].log() - output[2:, 0]) / std[2:] - 1.645).abs().max() < 0.045


def test_outputs_past_a_parameters_range_are_left_out():
    predictive = Predictive(D.Poisson, column(0.5), column(1)[..., None])
    expected = stats.truncnorm(-0.5, math.inf, 0.5).mean()
    assert float(predictive.moments()[0]) == pytest.approx(expected, rel=0.03)
    assert float(predictive.quantile(0.01)) == 0


def test_a_family_with_only_a_log_probability_has_intervals_if_it_counts():
    rate = column(0.5, 9)
    predictive = Predictive(lambda out: ZeroInflated(0.5 + 0 * out, out), rate, 0 * rate[..., None])
    assert predictive.quantile(0.95).flatten().tolist() == stats.poisson([0.5, 9]).ppf(0.9).tolist()
    torch.testing.assert_close(predictive.moments(), (rate / 2, rate / 2 + rate**2 / 4))
    with pytest.raises(FastlinError, match="`cdf` method"):
        Predictive(lambda out: D.VonMises(out, 1.0), rate, rate[..., None]).quantile(0.9)


def test_a_variance_that_does_not_exist_is_infinite():
    mean, variance = Predictive(
        lambda out: D.StudentT(1.5, out), column(3), column(1)[..., None]
    ).moments()
    assert float(mean) == pytest.approx(3) and float(variance) == math.inf
