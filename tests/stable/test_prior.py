"""The scales, the kernels and the mutual information, against reference values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fastlin import FastlinError
from fastlin.stable import arccosine_kernel, conditional_mutual_information, positive_stable
from fastlin.stable._distributions import log_likelihood
from tests.stable import dense


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1, 1.5, 1.9])
def test_scales_have_the_stable_laplace_transform(alpha):
    scales = positive_stable(alpha, 10**6, random_state=0)
    for u in (0.1, 1, 5):
        assert np.exp(-u * scales).mean() == pytest.approx(np.exp(-(u ** (alpha / 2))), abs=0.002)


def test_scales_at_known_alphas():
    assert np.array_equal(positive_stable(2, (2, 3)), np.ones((2, 3)))
    levy = positive_stable(1, 200_000, random_state=0)
    assert np.median(levy) == pytest.approx(1.09905, abs=0.02)
    assert stats.kstest(1 / (2 * levy[:20_000]), stats.chi2(1).cdf).pvalue > 0.01
    assert_allclose(positive_stable(1 + 1e-12, 200_000, random_state=0), levy, rtol=1e-8)
    nearly_one = positive_stable(1.999, 200_000, random_state=0)
    assert_allclose(np.quantile(nearly_one, [0.1, 0.9]), [0.996, 1.002], atol=5e-4)


def test_a_scaled_gaussian_has_the_characteristic_function_with_a_half():
    rng = np.random.default_rng(0)
    sigma, u = np.array([[2, 0.5], [0.5, 1]]), np.array([0.7, -0.4])
    scales = positive_stable(1.3, 200_000, random_state=rng)
    values = np.sqrt(scales) * (rng.multivariate_normal([0, 0], sigma, len(scales)) @ u)
    assert np.cos(values).mean() == pytest.approx(np.exp(-((u @ sigma @ u / 2) ** 0.65)), abs=0.005)


KERNELS = {
    0: ([1, 0.87512299, 0.78139859, 1, 0.77934408, 1], -8.05415945),
    1: ([2.75, 2.27394240, 1.91709203, 2.225, 1.75166641, 3.8], -6.66778256),
    2: (
        [598.546875, 243.11640556, 347.08102858, 165.67042969, 184.49546126, 3591.48],
        -12.13475104,
    ),
}


@pytest.mark.parametrize("delta", KERNELS)
def test_reference_kernels_and_likelihoods(delta):
    x, (upper, likelihood) = [[1, 0], [0.5, -1], [-1, 2]], KERNELS[delta]
    k = arccosine_kernel(x, delta=delta, input_scales=(2, 0.5), layer_scales=(1.5, 0.7))
    assert_allclose(k[np.triu_indices(3)], upper, rtol=0, atol=1e-7)
    found = log_likelihood(k + 0.25 * np.eye(3), np.array([1.0, -1, 2]))
    assert found == pytest.approx(likelihood, abs=1e-7)


@pytest.mark.parametrize("delta", [0, 1, 2])
@pytest.mark.parametrize("n, p, layers", [(1, 1, 1), (7, 3, 3), (40, 5, 2)])
def test_kernels_match_the_dense_recursion(delta, n, p, layers):
    rng = np.random.default_rng(n)
    x, t, s = rng.normal(size=(n, p)), rng.lognormal(size=p), rng.lognormal(size=layers)
    expected, settings = dense.kernel(x, t, s, delta), {"input_scales": t, "layer_scales": s}
    assert_allclose(arccosine_kernel(x, delta=delta, **settings), expected, rtol=1e-10)
    # Equal rows meet off the diagonal here, where delta = 0 magnifies any rounding.
    cross = arccosine_kernel(x, x[::-2].copy(), delta=delta, **settings)
    assert_allclose(cross, expected[:, ::-2], rtol=1e-10)


@pytest.mark.parametrize("delta", [0, 1, 2])
def test_a_wide_layer_has_the_kernel(delta):
    rng, x = np.random.default_rng(0), np.array([[1, 0], [0.5, -1], [-1, 0.5]])
    z = rng.normal(size=(400_000, 2)) @ x.T / np.sqrt(2) + rng.normal(size=(400_000, 1))
    g = np.where(z > 0, z**delta, 0)
    assert_allclose(2 * g.T @ g / len(g), arccosine_kernel(x, delta=delta, layer_scales=[1]), 0.03)


INFORMATION = {
    2: [0.853584, 0.422733, 0.200116],
    1.5: [0.841, 0.434, 0.210],
    1: [0.845, 0.474, 0.243],
    0.5: [0.969, 0.646, 0.405],
}


@pytest.mark.parametrize("alpha", INFORMATION)
def test_reference_mutual_information(alpha):
    settings = {"hidden_layers": 1, "input_scales": 1, "draws": 10**6, "random_state": 0}
    found = conditional_mutual_information([[0]], [[0.5], [1], [2]], alpha=alpha, **settings)
    assert_allclose(found, [INFORMATION[alpha]], rtol=0, atol=1e-6 if alpha == 2 else 0.005)


def test_mutual_information_with_drawn_input_scales_and_noise():
    x, values = np.array([[0.5, -1], [1, 0.3], [-0.2, 0.1]]), []
    for scales in positive_stable(1.5, (2000, 4), random_state=1):
        k = dense.kernel(x, scales[:2], scales[2:], 1)
        values.append(-np.log1p(-(k**2) / np.outer(k.diagonal() + 0.3, k.diagonal() + 0.3)) / 2)
    found = conditional_mutual_information(x, alpha=1.5, noise_variance=0.3, random_state=0)
    assert np.all(np.abs(found - np.mean(values, 0)) < 4 * np.std(values, 0) / np.sqrt(2000))


def test_mutual_information_is_infinite_only_between_equal_inputs():
    found = conditional_mutual_information([[1], [2], [1]], draws=100, random_state=0)
    assert np.array_equal(np.isinf(found), [[1, 0, 1], [0, 1, 0], [1, 0, 1]])


def test_mutual_information_beyond_float64_is_not_silent():
    with pytest.warns(RuntimeWarning, match="lower bound"):
        conditional_mutual_information([[1]], [[2]], alpha=0.2, random_state=0)
    with pytest.raises(FastlinError, match="overflows"):
        conditional_mutual_information([[1]], [[2]], alpha=0.01, random_state=0)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: positive_stable(2.1, 3), "alpha must"),
        (lambda: positive_stable(1, -1), "size must"),
        (lambda: positive_stable(1, 3, random_state="a"), "random_state must"),
        (lambda: arccosine_kernel([[1, 2]], [[1]]), "2 columns and Y has 1"),
        (lambda: arccosine_kernel([[np.nan]]), "NaN"),
        (lambda: arccosine_kernel([[1, 2]], input_scales=[1, 2, 3]), "each of the 2 columns"),
        (lambda: arccosine_kernel([[1]], layer_scales=[1, -1]), "for each layer"),
        (lambda: arccosine_kernel([[1]], layer_scales=2), "for each layer"),
        (lambda: arccosine_kernel([[1]], delta=3), "delta must"),
        (lambda: arccosine_kernel([[1e100]], delta=2), "overflows"),
        (lambda: conditional_mutual_information([[1]], noise_variance=-1), "noise_variance"),
        (lambda: conditional_mutual_information([[1]], draws=0), "draws must"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(FastlinError, match=message):
        call()
