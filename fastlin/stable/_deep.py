"""The deep alpha-stable kernel process, as an estimator."""

from ._arguments import Array, BadValue, Seed, count, degree
from ._chain import Model, Schedule
from ._deep_chain import DeepModel
from ._regressor import StableRegressor

#: Every proposal factorises an n x n matrix. At this size a default fit takes hours.
_MOST_ROWS = 2000


class DeepStableRegressor(StableRegressor):
    """An infinitely wide deep network whose weights have infinite variance.

    It is a Gaussian process with a random arc-cosine kernel, which has a positive stable scale for
    each input and each hidden layer. The scales and the noise are sampled by Metropolis chains.
    It takes at most 2,000 training rows. It can turn sharply only near the origin and across
    planes through it, so put 0 where a jump is expected.

    Args:
        alpha: the stability index, in (0, 2]. Lower has heavier tails; 2 is the NNGP.
        delta: the activation is `max(z, 0) ** delta`, for 0, 1 or 2.
        hidden_layers: their number, which is the paper's L less one.
        noise_variance: a fixed value, or `None` to sample it under a half-Cauchy prior.
        chains: independent chains, whose states are pooled.
        iterations: the length of each chain. An iteration gives every scale one proposal.
        burn_in: iterations to drop; `None` drops the first third.
        thin: one state is kept in this many.
        progress: show a bar for a fit that takes over two seconds.
        random_state: a seed, `RandomState` or `Generator`. Prediction draws nothing more.

    Attributes:
        trace_: the kept "input_scales", "layer_scales", "noise_variance" and "log_likelihood",
            each (chains, states, ...).
        acceptance_: the acceptance rate, after the burn-in, of each of those that was sampled.
        rhat_: their rank-normalised split R-hat, and the log likelihood's. Above 1.1, `fit` warns.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        delta: int = 1,
        hidden_layers: int = 2,
        noise_variance: float | None = None,
        chains: int = 2,
        iterations: int = 3000,
        burn_in: int | None = None,
        thin: int = 10,
        progress: bool = True,
        random_state: Seed = None,
    ) -> None:
        self.alpha, self.delta, self.hidden_layers = alpha, delta, hidden_layers
        self.noise_variance = noise_variance
        self.chains, self.iterations, self.burn_in, self.thin = chains, iterations, burn_in, thin
        self.progress, self.random_state = progress, random_state

    def _schedule(self) -> Schedule:
        schedule = super()._schedule()
        nothing_to_sample = self.alpha == 2 and self.noise_variance is not None
        return Schedule(1, 1, 0, 1) if nothing_to_sample else schedule

    def _prior(self, x: Array, alpha: float) -> Model:
        if len(x) > _MOST_ROWS:
            raise BadValue(
                f"DeepStableRegressor takes at most {_MOST_ROWS:,} rows, and X has {len(x):,}: "
                "every proposal factorises a matrix of that order. Fit on a subsample."
            )
        return DeepModel(x, alpha, degree(self.delta), count("hidden_layers", self.hidden_layers))
