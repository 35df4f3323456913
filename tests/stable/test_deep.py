"""The deep model's chain and predictions, against reference values and dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastlin.stable import DeepStableRegressor
from fastlin.stable._chain import rhat
from fastlin.stable._deep import DeepChain, DeepModel
from fastlin.stable._distributions import half_cauchy, mixture_quantile, stable
from tests.stable import dense

short_chains = pytest.mark.filterwarnings("ignore:fastlin. the chains have not mixed")


def data(n, p):
    rng = np.random.default_rng(n)
    x = rng.uniform(-1, 1, (n, p))
    return x, 3.0 * (x[:, 0] > 0) + rng.normal(0, 0.3, n)


def test_reference_posterior():
    x, y = [[-1], [-0.5], [0], [0.5], [1]], [0, 0.2, 0.1, 2.9, 3.1]
    fitted = DeepStableRegressor(chains=1, thin=1, random_state=0).fit(x, y)
    assert fitted.trace_["noise_variance"].shape == (1, 2000)
    quantiles = fitted.predict_quantiles([[0.25]], [0.05, 0.5, 0.95])[0]
    found = np.r_[quantiles, np.median(fitted.trace_["noise_variance"])]
    deviations = np.array([0.036, 0.005, 0.027, 0.036])
    assert np.all(np.abs(found - [-0.837, 1.347, 3.264, 0.887]) < 4 * deviations)


@pytest.mark.parametrize(
    "n, p, delta, layers", [(1, 1, 1, 1), (2, 2, 0, 2), (9, 3, 2, 2), (12, 2, 0, 3), (37, 4, 1, 3)]
)
def test_the_savings_leave_every_step_unchanged(n, p, delta, layers):
    (x, y), rng = data(n, p), np.random.default_rng(0)
    chain = DeepChain(DeepModel(x, 1.5, delta, layers), y, None, np.random.default_rng(0))
    chain.start()

    def likelihood(v):
        return dense.log_likelihood(dense.kernel(x, v[:p], v[p:-1], delta), v[-1], y)

    def step(values, index, proposal):
        trial = np.where(np.arange(len(values)) == index, proposal, values)
        accepted = likelihood(trial) - likelihood(values) > -rng.standard_exponential()
        return (trial if accepted else values), accepted

    values = np.r_[stable(1.5, p + layers, rng), half_cauchy(rng)]
    for _ in range(25):
        moves = np.hstack([*chain.update_scales().values(), *chain.update_noise().values()])
        for index, proposal in enumerate([*stable(1.5, p + layers, rng), None]):
            values, accepted = step(values, index, proposal or half_cauchy(rng))
            assert moves[index] == accepted
        assert np.array_equal(np.hstack([*chain.state().traced.values(), chain.noise]), values)
        assert chain.log_likelihood == pytest.approx(likelihood(values), rel=1e-8)


def test_a_huge_scale_leaves_no_rounding_behind():
    x, y = data(8, 2)
    chain = DeepChain(DeepModel(x, 1.0, 1, 1), y, 0.1, np.random.default_rng(0))
    chain.start()
    chain.accepts = lambda _: True
    for scale in (1e16, 1e12, 1e8, 1e4, 1.0):
        chain._update_input(0, scale)
    expected = dense.log_likelihood(dense.kernel(x, *chain.state().scales, 1), 0.1, y)
    assert chain.likelihood_at(0.1) == pytest.approx(expected, rel=1e-8)


def test_alpha_two_is_the_nngp():
    x, y = data(20, 3)
    fitted = DeepStableRegressor(alpha=2, noise_variance=0.1).fit(x[:15], y[:15])
    mean, covariance = dense.conditional(dense.kernel(x, 1, [1, 1], 1), 0.1, y[:15])
    assert_allclose(fitted.predict(x[15:]), mean, rtol=1e-9)
    for noise in (True, False):
        half = 1.959963984540054 * np.sqrt(covariance.diagonal() + 0.1 * noise)
        ends = fitted.predict_interval(x[15:], 0.95, noise=noise)
        assert_allclose(ends, [mean - half, mean + half], rtol=1e-8)
        samples = fitted.sample_y(x[15:], 100_000, noise=noise, random_state=0)
        root = np.linalg.cholesky(covariance + 0.1 * noise * np.eye(5))
        white = np.linalg.solve(root, samples - mean[:, None])
        assert_allclose(white @ white.T / 100_000, np.eye(5), atol=0.02)
    assert fitted.acceptance_ == fitted.rhat_ == {}


@short_chains
@pytest.mark.parametrize("delta", [0, 1, 2])
def test_predictions_are_those_of_the_mixture_over_states(delta):
    (x, y), levels = data(14, 2), [0.05, 0.5, 0.9]
    fitted = DeepStableRegressor(delta=delta, iterations=60, thin=4, random_state=0)
    trace = fitted.fit(x[:11], y[:11]).trace_
    scales = [trace[name].reshape(20, 2) for name in ("input_scales", "layer_scales")]
    noise = trace["noise_variance"].ravel()
    kernels = np.array([dense.kernel(x, t, s, delta) for t, s in zip(*scales, strict=True)])
    likelihoods = dense.log_likelihood(kernels[:, :11, :11], noise, y[:11])
    assert_allclose(trace["log_likelihood"].ravel(), likelihoods, rtol=1e-7)
    means, covariances = dense.conditional(kernels, noise, y[:11])
    expected = [
        [dense.quantile(means[:, i], covariances[:, i, i] + noise, q) for q in levels]
        for i in range(3)
    ]
    assert_allclose(fitted.predict_quantiles(x[11:], levels), expected, atol=1e-7)
    samples = fitted.sample_y(x[11:], 40_000, random_state=0)
    below = (samples[:, None] < np.array(expected)[..., None]).mean(-1)
    assert_allclose(below, [levels] * 3, atol=0.01)


@short_chains
def test_acceptance_rates_count_the_moves_after_the_burn_in():
    settings = {"iterations": 60, "thin": 1, "chains": 3, "random_state": 0}
    whole = DeepStableRegressor(burn_in=0, **settings).fit(*data(10, 3))
    fitted = DeepStableRegressor(burn_in=20, **settings).fit(*data(10, 3))
    assert set(fitted.acceptance_) == {"input_scales", "layer_scales", "noise_variance"}
    for name, rates in fitted.acceptance_.items():
        assert np.array_equal(fitted.trace_[name], whole.trace_[name][:, 20:])
        assert_allclose(rates, (np.diff(whole.trace_[name][:, 19:], axis=1) != 0).mean((0, 1)))
    assert len(set(fitted.trace_["log_likelihood"][:, -1])) == 3


@pytest.mark.parametrize("width", [3, 1e-3, 1e-30])
@pytest.mark.parametrize("level", [1e-6, 0.05, 0.5, 0.95])
def test_quantiles_of_mixtures_with_gaps_and_spikes(width, level):
    rng = np.random.default_rng(0)
    means, deviations = rng.standard_cauchy((7, 4)), width * np.exp(2 * rng.normal(size=(7, 4)))
    expected = [dense.quantile(*pair, level) for pair in zip(means.T, deviations.T**2, strict=True)]
    assert_allclose(mixture_quantile(means, deviations, level), expected, atol=1e-8)


def test_rhat_tells_mixed_chains_from_the_rest():
    draws = np.random.default_rng(0).standard_cauchy((4, 500))
    one = np.array([[1], [0], [0], [0]])
    assert rhat(draws) == pytest.approx(1, abs=0.01)
    assert rhat(draws + 5 * one) > 1.1
    assert rhat(draws * (1 + 20 * one)) > 1.1
    assert rhat(draws[:1] + np.linspace(0, 10, 500)) > 1.1
    assert rhat(np.ones((2, 10))) == rhat(np.ones((4, 10)) + one) == np.inf
    assert np.isnan(rhat(draws[:, :3]))
    both = np.stack([draws, draws + 5 * one], -1)
    assert_allclose(rhat(both), [rhat(draws), rhat(draws + 5 * one)])
