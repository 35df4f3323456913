"""The shallow model, against the same model written over training and test inputs together."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastlin.stable import ShallowStableRegressor, _shallow, positive_stable
from fastlin.stable._shallow import ShallowChain, ShallowModel
from fastlin.stable._splits import Splits, signs
from tests.stable import dense

AXIS = np.linspace(-1, 1, 4)
POINTS = {
    "one": np.array([[0.3, -2.0]]),
    "line": np.array([[0.4], [-3], [0], [0.4], [7]]),
    "scatter": np.random.default_rng(0).normal(size=(9, 2)),
    "grid": np.stack(np.meshgrid(AXIS, AXIS), -1).reshape(-1, 2),
    "far": 50 + np.random.default_rng(1).normal(size=(6, 2)),
}


def test_probabilities_on_a_line():
    x = np.array([0.4, -3, 0, 1.1, 7])
    splits = Splits(x[:, None])
    found = dict(zip(map(tuple, splits.patterns), splits.probabilities, strict=True))
    patterns, probabilities = dense.line_patterns(x)
    assert found == pytest.approx(dict(zip(map(tuple, patterns), probabilities, strict=True)))


def test_probabilities_in_the_plane_are_the_frequencies_among_random_lines():
    x, splits = POINTS["scatter"], Splits(POINTS["scatter"])
    assert len(splits.patterns) == 9 * 8 // 2 + 1
    units = np.random.default_rng(0).normal(size=(200_000, 3))
    above = units[:, :2] @ x.T + units[:, 2:] > 0
    bits = 2 ** np.arange(9)
    counts = np.bincount((above == above[:, :1]) @ bits, minlength=512)
    found, expected = counts[(splits.patterns > 0) @ bits], splits.probabilities * len(units)
    assert found.sum() == len(units)
    assert np.all(np.abs(found - expected) < 4 * np.sqrt(expected) + 1)


@pytest.mark.parametrize("name", POINTS)
def test_patterns_give_the_sign_kernel_and_units_make_their_patterns(name):
    x, splits = POINTS[name], Splits(POINTS[name])
    z = splits.patterns
    assert len(np.unique(z, axis=0)) == len(z)
    assert_allclose((z.T * splits.probabilities) @ z, dense.sign_kernel(x), rtol=0, atol=1e-10)
    wanted = np.arange(len(z)).repeat(20)
    assert np.array_equal(signs(splits.draw_units(wanted, np.random.default_rng(0)), x), z[wanted])


@pytest.mark.parametrize("name", ["line", "scatter"])
def test_units_have_the_prior_law_at_new_inputs(name):
    x, splits, rng = POINTS[name], Splits(POINTS[name]), np.random.default_rng(0)
    both = np.vstack([x, rng.normal(0, 2, (6, x.shape[1]))])
    patterns = rng.choice(len(splits.patterns), 100_000, p=splits.probabilities)
    outputs = signs(splits.draw_units(patterns, rng), both)
    assert_allclose(outputs.T @ outputs / len(outputs), dense.sign_kernel(both), atol=0.012)


@pytest.mark.parametrize("block", [64, 9])
@pytest.mark.parametrize("alpha, largest_step", [(1, 1e5), (0.4, 1e5), (1, 1.05)])
def test_rank_one_steps_are_metropolis_steps(alpha, largest_step, block, monkeypatch):
    monkeypatch.setattr(_shallow, "_BLOCK", block)
    monkeypatch.setattr(_shallow, "_LARGEST_STEP", largest_step)
    x = POINTS["scatter"]
    y, model, rng = 3.0 * (x[:, 0] > 0), ShallowModel(x, alpha), np.random.default_rng(0)
    chain, z = ShallowChain(model, y, 0.2, np.random.default_rng(0)), model.splits.patterns
    chain.start()
    rng.bit_generator.state, weights = chain.rng.bit_generator.state, chain._weights

    def likelihood(w):
        return dense.log_likelihood((z.T * w) @ z, 0.2, y)

    for _ in range(15):
        chain.update_scales()
        proposed = model.by_pattern(model.draw_weights(rng))
        for k, slack in enumerate(rng.standard_exponential(len(z))):
            trial = np.where(np.arange(len(z)) == k, proposed, weights)
            weights = trial if likelihood(trial) - likelihood(weights) > -slack else weights
        assert np.array_equal(chain.state().traced["pattern_weights"], weights)
        assert np.array_equal(model.by_pattern(chain.state().scales[0]), weights)
        assert chain.log_likelihood == pytest.approx(likelihood(weights))


def test_the_posterior_matches_importance_sampling():
    alpha = 1
    x, y = np.array([-1, -0.5, 0, 0.5, 1, 0.15, 2.5]), np.array([0, 0.2, 0.1, 2.9, 3.1])
    (z, q), rng = dense.line_patterns(x), np.random.default_rng(0)
    weights = q ** (2 / alpha) * positive_stable(alpha, (60_000, len(q)), random_state=rng)
    weights = weights[weights.max(1) < 1e8]  # The rest have no posterior mass to speak of.
    kernels, noise = (z.T * weights[:, None]) @ z, np.abs(rng.standard_cauchy(len(weights)))
    importance = np.exp(dense.log_likelihood(kernels[:, :5, :5], noise, y))
    means, covariances = dense.conditional(kernels, noise, y)

    fitted = ShallowStableRegressor(alpha=alpha, chains=6, thin=3, burn_in=300, random_state=0)
    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    found = fitted.fit(x[:5, None], y).predict_quantiles(x[5:, None], levels)
    for i in range(2):
        deviations = np.sqrt(covariances[:, i, i] + noise)
        mass = importance @ dense.norm.cdf(found[i], means[:, i, None], deviations[:, None])
        # Over seeds, one chain's error has a deviation of 0.02, and rounding acts as a new seed.
        assert_allclose(mass / importance.sum(), levels, atol=0.03)


def test_alpha_two_is_the_gaussian_process_of_the_sign_kernel():
    x = POINTS["scatter"]
    y = 2.0 * (x[:6, 0] > 0)
    mean, covariance = dense.conditional(dense.sign_kernel(x), 0.1, y)
    fitted = ShallowStableRegressor(alpha=2, noise_variance=0.1, iterations=400, random_state=0)
    fitted.fit(x[:6], y)
    assert_allclose(fitted.predict(x[6:]), mean, atol=0.02)
    samples = fitted.sample_y(x[6:], 50_000, noise=False, random_state=0)
    assert_allclose(np.cov(samples), covariance, atol=0.02)
