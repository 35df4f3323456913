"""The shallow alpha-stable network, as an estimator."""

from ._arguments import Array, BadValue, Seed
from ._chain import Model
from ._regressor import StableRegressor
from ._shallow_chain import ShallowModel

#: By the number of inputs. An iteration costs n^3 for one, and n^4 for two.
_MOST_ROWS = {1: 500, 2: 150}


class ShallowStableRegressor(StableRegressor):
    """One infinitely wide layer of sign units whose output weights have infinite variance.

    Each way in which a line splits the inputs has its own positive stable weight, so the function
    can jump at one split and stay flat elsewhere. It takes one input and at most 500 training
    rows, or two inputs and at most 150.

    The arguments are those of `DeepStableRegressor`, less `delta` and `hidden_layers`. So are the
    attributes, with "pattern_weights", one for each split, in place of the two kinds of scale.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        noise_variance: float | None = None,
        chains: int = 2,
        iterations: int = 3000,
        burn_in: int | None = None,
        thin: int = 10,
        progress: bool = True,
        random_state: Seed = None,
    ) -> None:
        self.alpha, self.noise_variance = alpha, noise_variance
        self.chains, self.iterations, self.burn_in, self.thin = chains, iterations, burn_in, thin
        self.progress, self.random_state = progress, random_state

    def _prior(self, x: Array, alpha: float) -> Model:
        rows, columns = x.shape
        if columns not in _MOST_ROWS:
            raise BadValue(
                f"ShallowStableRegressor takes one or two inputs, and X has {columns} columns. "
                "Use DeepStableRegressor."
            )
        if rows > _MOST_ROWS[columns]:
            raise BadValue(
                f"ShallowStableRegressor takes at most {_MOST_ROWS[1]} rows of one input or "
                f"{_MOST_ROWS[2]} of two, and X is {rows:,} by {columns}. Fit on a subsample, or "
                "use DeepStableRegressor."
            )
        return ShallowModel(x, alpha)
