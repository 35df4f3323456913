"""The root of the Fisher information in the outputs, against brute force and known limits."""

import math

import pytest
import torch
from torch import distributions as D

from fastlin import FastlinError
from fastlin._jacobian.mixed import MatrixRoot, Root, SoftmaxRoot
from fastlin._likelihood.function import fisher
from fastlin._likelihood.function.calling import called, evaluating
from tests.helpers.laplace import TASKS, ZeroInflated, information, mixture


def root_of(function, output):
    with evaluating(output.device, grad=True):
        wide = output.double().clone().requires_grad_()
        return fisher.root(called(function, wide, output.dtype), wide, None, output)


def dense(function, output):
    root = root_of(function, output)
    if not isinstance(root, Root):
        return root.flatten().square().diag()
    eye = torch.eye(output.numel(), dtype=output.dtype)
    torch.testing.assert_close(root.times(eye), root.mixed(eye))
    return root.times(eye).T @ root.times(eye)


def logistic(out):
    base = D.Uniform(torch.zeros_like(out[:, 0]), 1)
    maps = [D.SigmoidTransform().inv, D.AffineTransform(out[:, 0], out[:, 1].exp())]
    return D.TransformedDistribution(base, maps)


def two(family):
    return 2, lambda out: family(out[:, 0], out[:, 1].exp())


def positive(family):
    return 2, lambda out: family(1 + out[:, 0].exp(), 1 + out[:, 1].exp())


FAMILIES = TASKS | {
    "normal": two(D.Normal),
    "cauchy": two(D.Cauchy),
    "log normal": two(D.LogNormal),
    "inverse gamma": positive(D.InverseGamma),
    "half normal": (1, lambda out: D.HalfNormal(out.exp())),
    "half cauchy": (1, lambda out: D.HalfCauchy(out.exp())),
    "exponential": (2, lambda out: D.Exponential(out.exp())),
    "chi2": (1, lambda out: D.Chi2(2 + out.exp())),
    "geometric": (1, lambda out: D.Geometric(logits=out)),
    "binomial": (2, lambda out: D.Binomial(7, out.sigmoid())),
    "fixed dispersion": (1, lambda out: D.NegativeBinomial(torch.tensor(2.0), out.sigmoid())),
    "fixed df": (2, lambda out: D.StudentT(4.0, out[:, 0], out[:, 1].exp())),
    "tempered": (4, lambda out: D.Categorical(logits=out / 3 + torch.arange(4))),
    "capped": (4, lambda out: D.Categorical(probs=out.tanh().softmax(1))),
    "reference class": (2, lambda out: D.Categorical(logits=torch.nn.functional.pad(out, (1, 0)))),
    "halves": (6, lambda out: D.Gamma(*(1 + out.exp()).chunk(2, 1))),
    "shared scale": (4, lambda out: D.StudentT(5.0, out[:, :3], out[:, 3:].exp())),
    "cumulative": (3, lambda out: D.Poisson(out.exp().cumsum(1))),
    "mixture": (6, mixture),
    "zero inflated": (2, lambda out: ZeroInflated(out[:, 0].sigmoid(), (out[:, 1] + 2).exp())),
    "snedecor": (2, lambda out: D.FisherSnedecor(3 + out[:, 0].exp(), 9 + out[:, 1].exp())),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_the_mean_square_of_its_score(name):
    outputs, function = FAMILIES[name]
    output = 0.5 * torch.randn(2, outputs, generator=torch.Generator().manual_seed(0)).double()
    expected = torch.block_diag(*(information(function, one) for one in output))
    torch.testing.assert_close(dense(function, output), expected, rtol=1e-3, atol=2e-5)


def by_divergence(function, output):
    fixed = function(output)
    return torch.autograd.functional.hessian(
        lambda moved: D.kl_divergence(fixed, function(moved.view_as(output))).sum(),
        output.flatten(),
    )


def normal_of_two(out):
    rows = (out[:, 2].exp(), 0 * out[:, 2]), (out[:, 3], out[:, 4].exp())
    root = torch.stack([torch.stack(row, 1) for row in rows], 1)
    return D.MultivariateNormal(out[:, :2], scale_tril=root)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((2,), positive(D.Beta)[1]),
        ((2,), two(D.Gumbel)[1]),
        ((3,), lambda out: D.Dirichlet(out.exp())),
        ((5,), normal_of_two),
        ((3,), lambda out: D.OneHotCategorical(logits=out)),
        ((2, 3), lambda out: D.Independent(D.Normal(out[:, 0], out[:, 1].exp()), 1)),
        ((3, 3), lambda out: D.Categorical(logits=out)),
        ((3, 2, 3), lambda out: D.Categorical(logits=out.movedim(1, -1))),
    ],
)
def test_it_is_the_curvature_of_torchs_divergence(shape, function):
    output = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).double()
    torch.testing.assert_close(dense(function, output), by_divergence(function, output))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (logistic, [[1 / 3, 0], [0, (3 + math.pi**2) / 9]]),
        (two(D.Laplace)[1], [[1, 0], [0, 1]]),
        (lambda out: D.Weibull(*out.exp().T), [[1, -0.422784], [-0.422784, 1.823680]]),
        (two(D.VonMises)[1], [[0.446390, 0], [0, 0.354346]]),
    ],
)
def test_tabulated_values(function, expected):
    found = dense(function, torch.zeros(1, 2).double())
    torch.testing.assert_close(found, torch.tensor(expected).double(), rtol=1e-5, atol=1e-6)


def test_extreme_rates_and_saturated_logits_keep_their_digits_in_float32():
    output = torch.tensor([[-1000.0], [-80], [-30], [0], [30], [80]])
    wide = output.double()
    for function, expected in [
        (lambda out: D.Poisson(out.exp()), (wide / 2).exp()),
        (lambda out: D.Bernoulli(logits=out), (wide.sigmoid() * (-wide).sigmoid()).sqrt()),
        (lambda out: D.NegativeBinomial(3.0, logits=out), (3 * wide.sigmoid()).sqrt()),
    ]:
        torch.testing.assert_close(root_of(function, output), expected.float(), rtol=1e-6, atol=0)
    logits = torch.tensor([[40.0, 0, -900, 5], [0, 0, 0, -math.inf]])
    found = dense(lambda out: D.Categorical(logits=out), logits)
    assert found[1, 1] == pytest.approx(math.exp(-40), rel=1e-5) and found[:4, :4].max() < 1e-14
    assert found[4, 4] == pytest.approx(2 / 9) and not found[7].any()


@pytest.mark.parametrize(("log_mean", "log_count"), [(14, 14), (20, -5), (-20, 0), (2, 18)])
def test_a_negative_binomials_mean_and_dispersion_stay_orthogonal(log_mean, log_count):
    found = dense(
        lambda out: D.NegativeBinomial(out[:, 1].exp(), logits=out[:, 0] - out[:, 1]),
        torch.tensor([[log_mean, log_count]]).double(),
    )
    mean, count = math.exp(log_mean), math.exp(log_count)
    assert found[0, 0] == pytest.approx(mean * count / (mean + count), rel=1e-9)
    assert abs(found[0, 1]) < 1e-8 and 0 <= found[1, 1] < 1
    if log_mean == log_count:  # where it is nearly a normal, of variance mean + mean^2 / count
        assert found[1, 1] == pytest.approx(1 / 8, rel=1e-3)


def test_the_series_for_large_parameters_join_the_closed_forms():
    for function in (
        lambda out: D.StudentT(out.exp(), 0.0, 1.0),
        lambda out: D.Gamma(out.exp(), out.exp()),
    ):
        below, above = root_of(function, (200 + torch.tensor([[-1e-6], [1e-6]]).double()).log())
        assert below == pytest.approx(above, rel=1e-4)


def test_zeros_may_be_inflated_by_a_rate_of_zero():
    def inflated(out):
        gate, rate = (torch.nn.functional.pad(t, (1, 0)) for t in (-out[:, :1], out[:, 1:].exp()))
        return D.MixtureSameFamily(D.Categorical(logits=gate), D.Poisson(rate))

    output = torch.tensor([[0.3, 1.0]]).double()
    expected = information(lambda o: ZeroInflated(o[:, 0].sigmoid(), o[:, 1].exp()), output[0])
    torch.testing.assert_close(dense(inflated, output), expected)


def test_groups_are_as_small_as_they_can_be():
    softmax = root_of(lambda out: D.Categorical(logits=out), torch.randn(3, 5000))
    assert isinstance(softmax, SoftmaxRoot) and softmax.slopes is None
    image = root_of(lambda out: D.Gamma(*out.exp().chunk(2, 1)), torch.randn(2, 6, 41, 41))
    assert isinstance(image, MatrixRoot) and image.grouping == (2, 3 * 41 * 41)
    assert torch.is_tensor(root_of(two(D.Normal)[1], torch.randn(3, 2)))


def test_a_support_that_moves_unannounced_is_refused():
    def shifted(out):
        return D.TransformedDistribution(D.Exponential(1 + 0 * out), D.AffineTransform(out, 1.0))

    with pytest.raises(FastlinError, match="support must not depend"):
        root_of(shifted, torch.randn(3, 1))
