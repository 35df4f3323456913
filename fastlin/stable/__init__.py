"""Uncertainty for small regression problems with jumps, from alpha-stable kernel processes.

The models are Loria and Bhadra's: arXiv:2410.01284 (deep) and arXiv:2305.10664 (shallow).

Both models use positive stable scales. Such a scale S is a random number with
`E exp(-u S) = exp(-u ** (alpha / 2))`. The deep model has a scale t_j for each of the p inputs, and
a scale s_h for each of the H hidden layers. With v as the noise variance, the model is::

    K_0(x, x') = sum_j t_j x_j x'_j / p
    K_h(x, x') = 2 E g(z) g(z'),  where z ~ N(0, 1 + s_h K_{h-1}) and g(z) = max(z, 0) ** delta
    y ~ N(0, K_H + v I)

In the shallow model, a unit `sgn(b + w'x)` makes the sign pattern z_k on the inputs with
probability q_k. Each pattern has a scale s_k, and the kernel is
`sum_k q_k ** (2 / alpha) s_k z_k z_k'`.

These models differ from the authors' formulas in four ways:

- The deep model has the scales t_j and no scale on its output, as in the authors' experiments.
  Their formulas have no t_j, and one more scale on K_H.
- `sqrt(S) N(0, V)` has the characteristic function `exp(-(u'V u / 2) ** (alpha / 2))`. The authors
  omit the factor 1/2.
- `delta=2` gives the arc-cosine kernel of degree 2, from which the authors' program departs.
- The shallow model's patterns come from the training inputs alone, so `fit` needs no test inputs.
  That leaves the training likelihood unchanged, and approximates the infinite layer between the
  training inputs.

The deep estimator passes scikit-learn's `check_estimator`. The shallow estimator refuses those
checks' data of three or more columns, and passes if given just one of the columns. One check sets
`alpha=0.01`, where a chain of under 100 iterations may miss the required score.
"""

from .._runtime import errors as _errors

with _errors.needs("stable", "scikit-learn 1.6 or later"):
    from sklearn.utils.validation import validate_data as _validate_data  # noqa: F401

from ._deep import DeepStableRegressor
from ._distributions import positive_stable
from ._information import conditional_mutual_information
from ._kernel import arccosine_kernel
from ._shallow import ShallowStableRegressor

__all__ = [
    "DeepStableRegressor",
    "ShallowStableRegressor",
    "arccosine_kernel",
    "conditional_mutual_information",
    "positive_stable",
]
