"""The scikit-learn interface that the two estimators share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import assert_all_finite, validate_data
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from .._runtime.errors import warn
from . import _arguments as check
from ._arguments import Array, BadValue, NotFitted, Seed
from ._chain import FEWEST_DRAWS, Draws, Model, Schedule, State, rhat, run_chains
from ._distributions import mixture_quantile, whitened

Self = TypeVar("Self", bound="StableRegressor")

#: Test inputs that are predicted together.
_BLOCK = 1024
#: Test inputs that can be sampled jointly, which takes an eigendecomposition for each state.
_MOST_JOINT = 4000
_WORST_RHAT = 1.1
#: Past this ratio, rounding in a kernel's entries adds up to a noticeable part of the noise.
_WORST_SIGNAL_TO_NOISE = 1e13


@cache
def _pools() -> Any:
    """The thread pools of BLAS and torch, which on small matrices would spin against each other.

    Finding them is slow, and those that this package uses were all loaded by its imports.
    """
    return ThreadpoolController()


@dataclass(kw_only=True, repr=False, eq=False)
class StableRegressor(RegressorMixin, BaseEstimator, ABC):
    """The settings and the methods that both estimators have."""

    alpha: float = 1.0
    noise_variance: float | None = None
    chains: int = 2
    iterations: int = 3000
    burn_in: int | None = None
    thin: int = 10
    progress: bool = True
    random_state: Seed = None

    @abstractmethod
    def _prior(self, x: Array, alpha: float) -> Model:
        """Check the model's own settings and limits, and build it."""

    def _schedule(self) -> Schedule:
        iterations = check.count("iterations", self.iterations)
        burn_in = iterations // 3 if self.burn_in is None else self.burn_in
        return Schedule(
            check.count("chains", self.chains),
            iterations,
            check.count("burn_in", burn_in, 0, iterations),
            check.count("thin", self.thin),
        )

    def fit(self: Self, X: ArrayLike, y: ArrayLike) -> Self:
        """Run the chains on inputs `X` (n, p) and targets `y` (n,), and return the estimator.

        Neither `X` nor `y` is standardised.
        """
        self._states: list[State] = []  # A fit that fails must not leave half of the last one.
        alpha, schedule, noise = check.stability(self.alpha), self._schedule(), self.noise_variance
        noise = None if noise is None else check.positive("noise_variance", noise)
        rng = check.generator(self.random_state)
        with check.checking():
            x, targets = validate_data(self, X, y, dtype=np.float64, y_numeric=True, copy=True)
            self._y = np.array(targets, np.float64)
            assert_all_finite(self._y, input_name="y")  # A None has only now become NaN.
        self._model = self._prior(x, alpha)
        with _pools().limit(limits=1):
            draws = run_chains(self._model, self._y, noise, schedule, rng, self.progress)
        self._states, self.trace_, self.acceptance_ = draws.states, draws.trace, draws.acceptance
        sampled = [*draws.acceptance, "log_likelihood"] if draws.acceptance else []
        self.rhat_ = {name: rhat(draws.trace[name]) for name in sampled}
        _warn_if_unreliable(draws, self.rhat_)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return bool(getattr(self, "_states", None))

    def _inputs(self, X: ArrayLike) -> Array:
        if not self.__sklearn_is_fitted__():
            raise NotFitted(f"This {type(self).__name__} is not fitted yet. Call fit(X, y) first.")
        with check.checking():
            return validate_data(self, X, dtype=np.float64, reset=False)

    def _given(self, state: State, x: Array, joint: bool) -> tuple[Array, Array]:
        """The mean, and the variances or covariance, of the function at `x` in one state."""
        with np.errstate(all="ignore"):
            train, cross, test = self._model.blocks(state.scales, x, joint)
            covariance = train + state.noise * np.eye(len(train))
            solved = whitened(covariance, np.column_stack([self._y, cross]))
            if solved is None:
                raise BadValue(
                    "The training covariance is singular in float64. Scale X and y to about 1, or "
                    "fix a larger noise_variance, and fit again."
                )
            white, cross = solved[:, 0], solved[:, 1:]
            spread = test - (cross.T @ cross if joint else np.einsum("ij,ij->j", cross, cross))
        if not np.isfinite(spread).all():
            raise BadValue("The kernel overflows float64 at X. Scale it as the training X was.")
        return white @ cross, spread

    def predict(self, X: ArrayLike) -> Array:
        """Return the predictive median, of shape (n,). For `alpha < 2` there is no mean."""
        return self.predict_quantiles(X, 0.5)

    def predict_quantiles(self, X: ArrayLike, quantiles: ArrayLike, *, noise: bool = True) -> Array:
        """Return quantiles of a new observation, or with `noise=False` of the function itself.

        The result has shape (n,) if `quantiles` is one number, and (n, len(quantiles)) if it is a
        sequence.
        """
        x, levels = self._inputs(X), check.probabilities("quantiles", quantiles)
        noises = np.array([[state.noise if noise else 0.0] for state in self._states])
        blocks = []
        with _pools().limit(limits=1):
            for start in range(0, len(x), _BLOCK):
                given = [self._given(s, x[start : start + _BLOCK], False) for s in self._states]
                means, variances = np.stack(given, 1)
                deviations = np.sqrt(variances.clip(np.finfo(np.float64).tiny) + noises)
                found = [mixture_quantile(means, deviations, q) for q in levels.reshape(-1)]
                blocks.append(np.column_stack(found))
        return np.concatenate(blocks).reshape(len(x), *levels.shape)

    def predict_interval(
        self, X: ArrayLike, level: float = 0.9, *, noise: bool = True
    ) -> tuple[Array, Array]:
        """Return the lower and upper ends, each of shape (n,), of the central interval at `level`.

        The interval is for a new observation, or with `noise=False` for the function itself.
        """
        if check.probabilities("level", level).ndim:
            raise BadValue("level must be one number. For several, use predict_quantiles.")
        ends = self.predict_quantiles(X, [(1 - level) / 2, (1 + level) / 2], noise=noise)
        return ends[:, 0], ends[:, 1]

    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, *, noise: bool = True, random_state: Seed = None
    ) -> Array:
        """Return joint draws of new observations at `X`, of shape (n, n_samples).

        With `noise=False`, the draws are of the function itself. `X` may have at most 4,000 rows.
        """
        x, rng = self._inputs(X), check.generator(random_state)
        if len(x) > _MOST_JOINT:
            raise BadValue(
                f"Joint samples are limited to {_MOST_JOINT:,} rows, and X has {len(x):,}. Sample "
                "it in parts, or use predict_quantiles, which has no limit."
            )
        chosen = rng.integers(len(self._states), size=check.count("n_samples", n_samples))
        samples = rng.standard_normal((len(x), len(chosen)))
        for index in np.unique(chosen):
            state, columns = self._states[index], chosen == index
            mean, covariance = self._given(state, x, True)
            values, vectors = np.linalg.eigh(covariance)
            root = vectors * np.sqrt(values.clip(0) + (state.noise if noise else 0.0))
            samples[:, columns] = mean[:, None] + root @ samples[:, columns]
        return samples


def _warn_if_unreliable(draws: Draws, rhats: dict[str, Array]) -> None:
    if np.median([s.largest_variance / s.noise for s in draws.states]) > _WORST_SIGNAL_TO_NOISE:
        warn(
            "the kernel is so much larger than the noise variance that rounding affects the fit. "
            "Scale X and y to about 1, or fix a larger noise_variance."
        )
    if not rhats:
        return
    name = max(rhats, key=lambda name: rhats[name].max())
    if draws.trace[name].shape[1] < FEWEST_DRAWS:
        warn(
            f"each chain kept fewer than {FEWEST_DRAWS} states, too few to judge convergence by. "
            "Raise iterations, or lower thin."
        )
    elif rhats[name].max() > _WORST_RHAT:
        lowest = min(rates.min() for rates in draws.acceptance.values())
        warn(
            f"the chains have not mixed: R-hat is {rhats[name].max():.2f} for {name}, above "
            f"{_WORST_RHAT}, and the lowest acceptance rate is {lowest:.1%}. Raise iterations, or "
            "scale X and y to about 1."
        )
