"""The estimators as scikit-learn's users meet them: its checks, bad input, and the warnings."""

import importlib
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

from fastlin import FastlinError
from fastlin._runtime import log
from fastlin.stable import DeepStableRegressor, ShallowStableRegressor, _regressor

pytestmark = pytest.mark.filterwarnings("ignore:fastlin. (the chains have not|each chain kept)")
both = pytest.mark.parametrize("estimator", [DeepStableRegressor, ShallowStableRegressor])
X = np.linspace(-1, 1, 12)[:, None]
Y = 3.0 * (X[:, 0] > 0) + np.random.default_rng(0).normal(0, 0.3, 12)


class OneColumn(ShallowStableRegressor):
    """Most of scikit-learn's checks use more than two columns. This keeps the most useful one."""

    def _prior(self, x, alpha):
        self._column = [np.abs((self._y - self._y.mean()) @ x).argmax()]
        return super()._prior(x[:, self._column], alpha)

    def _inputs(self, X):
        return super()._inputs(X)[:, self._column]


def failures(estimator, iterations):
    quick = estimator(chains=1, iterations=iterations, random_state=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastlin: ")  # Such short chains raise every doubt.
        results = check_estimator(quick, on_fail=None, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 15
    return [result["exception"] for result in results if result["status"] == "failed"]


# check_regressors_train takes alpha for a ridge penalty and sets it to 0.01. Chains this short then
# reach its score with its seed, but not with every seed: if the draws change, lengthen them.
@pytest.mark.parametrize("estimator, iterations", [(DeepStableRegressor, 3), (OneColumn, 10)])
def test_scikit_learns_checks(estimator, iterations):
    assert failures(estimator, iterations) == []


def test_the_shallow_model_fails_checks_only_by_refusing_wide_data():
    for error in failures(ShallowStableRegressor, 1):
        assert "takes one or two inputs" in f"{error} {error.__cause__}"


@both
def test_a_seed_fixes_the_fit_and_the_data_is_copied(estimator):
    x, y = X.copy(), Y.copy()
    first, other = (estimator(iterations=20, random_state=seed).fit(x, y) for seed in (0, 1))
    x[:], y[:] = 0, 0
    again = estimator(iterations=20, random_state=0).fit(X, Y)
    assert np.array_equal(first.predict(X), again.predict(X))
    assert not np.array_equal(first.predict(X), other.predict(X))
    assert np.array_equal(
        first.sample_y(X, 3, random_state=0), again.sample_y(X, 3, random_state=0)
    )


@both
def test_predictions_do_not_depend_on_the_blocks(estimator, monkeypatch):
    fitted = estimator(iterations=20, random_state=0).fit(X, Y)
    whole = fitted.predict_quantiles(X + 0.05, [0.1, 0.9], noise=False)
    monkeypatch.setattr(_regressor, "_BLOCK", 5)
    assert_allclose(fitted.predict_quantiles(X + 0.05, [0.1, 0.9], noise=False), whole, atol=1e-8)


@both
@pytest.mark.parametrize("alpha", [0.05, 0.3, 1.999, 2])
def test_extreme_alphas_and_repeated_rows(estimator, alpha):
    fitted = estimator(alpha=alpha, chains=1, iterations=90, random_state=0)
    lower, upper = fitted.fit(X.repeat(2, 0), Y.repeat(2)).predict_interval(X)
    assert np.mean((lower < Y) & (Y < upper)) > 0.7 and np.isfinite(upper - lower).all()


@both
def test_doubtful_fits_warn(estimator):
    with pytest.warns(RuntimeWarning, match=r"not mixed: R-hat is .* acceptance rate") as caught:
        estimator(iterations=60, thin=2, random_state=0).fit(X, 1e4 * Y)
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="fewer than 4 states"):
        estimator(iterations=9, random_state=0).fit(X, Y)
    with pytest.warns(RuntimeWarning, match="rounding affects the fit"):
        estimator(alpha=2, noise_variance=1e-14, iterations=9).fit(X, Y)


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar(progress, monkeypatch, capsys):
    monkeypatch.setattr(log, "_BAR_DELAY", 0)
    DeepStableRegressor(iterations=7, progress=progress).fit(X, Y)
    assert ("0/14" in capsys.readouterr().err) == progress


@both
@pytest.mark.parametrize(
    "name, value",
    [
        ("alpha", 0),
        ("alpha", 2.5),
        ("alpha", np.nan),
        ("alpha", "1"),
        ("noise_variance", 0),
        ("chains", 0),
        ("iterations", 2.5),
        ("burn_in", 3000),
        ("thin", 0),
        ("random_state", -1),
    ],
)
def test_bad_settings(estimator, name, value):
    with pytest.raises(FastlinError, match=f"{name} must") as caught:
        estimator(**{name: value}).fit(X, Y)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    "estimator, x, y, message",
    [
        (DeepStableRegressor(delta=1.5), X, Y, "delta must"),
        (DeepStableRegressor(hidden_layers=0), X, Y, "hidden_layers must"),
        (DeepStableRegressor(), X[:, 0], Y, "Expected 2D array"),
        (DeepStableRegressor(), X, Y[:5], "inconsistent numbers"),
        (DeepStableRegressor(), X, Y * np.nan, "NaN"),
        (DeepStableRegressor(), X, [None, *Y[1:]], "NaN"),
        (DeepStableRegressor(), X, ["a"] * 12, "could not convert"),
        (DeepStableRegressor(), X, np.c_[Y, Y], "1d array"),
        (DeepStableRegressor(), X * 1e200, Y, "Scale X and y"),
        (DeepStableRegressor(), np.ones((2001, 1)), np.ones(2001), "at most 2,000 rows"),
        (ShallowStableRegressor(), np.ones((501, 1)), np.ones(501), "X is 501 by 1"),
        (ShallowStableRegressor(), np.ones((151, 2)), np.ones(151), "X is 151 by 2"),
        (ShallowStableRegressor(), np.ones((12, 3)), Y, "one or two inputs"),
    ],
)
def test_bad_data(estimator, x, y, message):
    with pytest.raises(FastlinError, match=message):
        estimator.fit(x, y)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda fitted: fitted.predict(np.ones((2, 3))), "expecting 1 features"),
        (lambda fitted: fitted.predict([[1e200]]), "overflows"),
        (lambda fitted: fitted.predict_interval(X, 90), "level must"),
        (lambda fitted: fitted.predict_interval(X, [0.5, 0.9]), "one number"),
        (lambda fitted: fitted.predict_quantiles(X, [0, 0.5]), "quantiles must"),
        (lambda fitted: fitted.sample_y(X, 0), "n_samples must"),
        (lambda fitted: fitted.sample_y(np.ones((4001, 1))), "4,000 rows"),
    ],
)
def test_bad_requests(call, message):
    fitted = DeepStableRegressor(alpha=2, noise_variance=0.1).fit(X, Y)
    with pytest.raises(FastlinError, match=message):
        call(fitted)


def test_a_failed_refit_leaves_nothing_to_predict_from():
    fitted = DeepStableRegressor(alpha=2, noise_variance=0.1).fit(X, Y)
    with pytest.raises(FastlinError):
        fitted.fit(X * 1e200, Y)
    with pytest.raises(NotFittedError) as caught:
        fitted.predict(X)
    assert isinstance(caught.value, FastlinError)


def test_without_scikit_learn_the_error_names_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "sklearn"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "fastlin.stable")
    with pytest.raises(ImportError, match=r"fastlin\[stable\]") as caught:
        importlib.import_module("fastlin.stable")
    assert isinstance(caught.value, FastlinError)
