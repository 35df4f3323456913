"""Uncertainty for small regression problems with jumps, from alpha-stable kernel processes.

The models are Loria and Bhadra's: arXiv:2410.01284 (deep) and arXiv:2305.10664 (shallow).

A positive stable scale S has E exp(-u S) = exp(-u ** (alpha / 2)). The deep model has one for each
of the p inputs, t_j, and one for each of the H hidden layers, s_h:

    K_0(x, x') = sum_j t_j x_j x'_j / p
    K_h(x, x') = 2 E g(z) g(z'),  where z ~ N(0, 1 + s_h K_{h-1}) and g(z) = max(z, 0) ** delta
    y ~ N(0, K_H + v I)

The shallow model has one for each sign pattern z_k that a unit sgn(b + w'x) makes on the inputs,
with probability q_k. Its kernel is sum_k q_k ** (2 / alpha) s_k z_k z_k'.

These differ from the authors' formulas:

- The deep model has the t_j and no scale on its output, as in their experiments. Their formulas
  have no t_j, and one more scale on K_H.
- sqrt(S) N(0, V) has the characteristic function exp(-(u'V u / 2) ** (alpha / 2)). They omit the
  1/2.
- `delta=2` is the arc-cosine kernel of degree 2, from which their program departs.
- The shallow patterns are those of the training inputs alone, so `fit` needs no test inputs. That
  leaves the training likelihood unchanged, and approximates the infinite layer between the training
  inputs.

The deep estimator passes scikit-learn's `check_estimator`. The shallow one refuses the checks' data
of three or more columns, and passes when given one of them. One check sets `alpha=0.01`, where a
chain of under 100 iterations may miss its score.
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
