"""A learned dispersion may be huge in the posterior's tails, where the family meets its limit."""

import pytest
import torch
from torch import distributions as D
from torch import nn

import fastlin
from fastlin._likelihood.function.cumulative import cdf
from fastlin._likelihood.function.densities import log_prob

LABELS = torch.arange(12.0, dtype=torch.float64)


def counts(out, kind=D.NegativeBinomial):
    return kind(out[..., 1].exp(), logits=out[..., 0] - out[..., 1])


def student(out):
    return D.StudentT(out[..., 1].exp(), out[..., 0], 2.0)


def mixed(family):
    shares = D.Categorical(torch.tensor([0.3, 0.7], dtype=torch.float64))
    return lambda out: D.MixtureSameFamily(shares, family(torch.stack((out, out + 0.5), -2)))


def poisson(out):
    return D.Poisson(out[..., 0].exp())


def outputs(log_size):
    return torch.tensor([1.5, log_size], dtype=torch.float64).expand(len(LABELS), 2)


@pytest.mark.parametrize("family", [counts, student, mixed(counts), mixed(student)])
@pytest.mark.parametrize("log_size", [-20.0, 0.3, 9.0, 10.5])
def test_torch_is_matched_where_it_has_its_digits(family, log_size):
    d = family(outputs(log_size))
    torch.testing.assert_close(log_prob(d, LABELS), d.log_prob(LABELS), atol=1e-7, rtol=0)


@pytest.mark.parametrize("log_size", [25.0, 38.0, 100.0])
@pytest.mark.parametrize(
    ("family", "limit"),
    [(counts, poisson), (mixed(counts), mixed(poisson)), (student, lambda o: D.Normal(o[:, 0], 2))],
)
def test_a_huge_dispersion_gives_the_limit(family, limit, log_size):
    d, expected = family(outputs(log_size)), limit(outputs(log_size))
    torch.testing.assert_close(log_prob(d, LABELS), expected.log_prob(LABELS), atol=1e-7, rtol=0)
    torch.testing.assert_close(cdf(d, LABELS), cdf(expected, LABELS), atol=1e-7, rtol=0)


class Own(D.NegativeBinomial):
    def log_prob(self, value):
        return super().log_prob(value)


@pytest.mark.parametrize("kind", [D.NegativeBinomial, Own])
def test_calibration_does_not_widen_to_reach_rounding_errors(kind):
    torch.manual_seed(0)
    model, x = nn.Linear(2, 2), torch.randn(400, 2)
    with torch.no_grad():
        model.bias.copy_(torch.tensor([2.0, 6.0]))
        y = counts(model(x)).sample()
    posterior = fastlin.fit(model, (x[:200], y[:200]), lambda out: counts(out, kind), prior_std=3.0)
    before = posterior.predict(x).variance
    assert (posterior.calibrate((x[200:], y[200:])).predict(x).variance < 4 * before).all()
