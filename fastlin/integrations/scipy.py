"""A network's Jacobian, Gauss-Newton matrix and tangent kernel, as SciPy linear operators.

Each operator covers a whole data set, multiplies many columns in one pass, and uses the model's
current weights. Its `explain()` method says what ran.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from scipy.sparse.linalg import LinearOperator
from torch import Tensor, nn

from .._likelihood import Likelihood, Loss
from .._model import Params
from .._operators import GaussNewton, JacobianProducts, Products, repeatable_batches
from .._planner import Linearizer

__all__ = ["gauss_newton", "jacobian", "kernel"]

_Product = Callable[[Tensor], Tensor]


class _Operator(LinearOperator):
    def __init__(
        self, source: Products, shape: tuple[int, int], forward: _Product, backward: _Product
    ) -> None:
        super().__init__(np.float64 if source.dtype == torch.float64 else np.float32, shape)
        self._source, self._forward, self._backward = source, forward, backward

    def explain(self) -> str:
        """Which schedules and kernels ran, and why."""
        return self._source.explain()

    def _matmat(self, X: Any) -> Any:
        X = X.toarray() if issparse(X) else np.asarray(X)
        if np.iscomplexobj(X):
            real, imaginary = np.hsplit(self._matmat(np.hstack((X.real, X.imag))), 2)
            return real + 1j * imaginary
        dtype = np.result_type(X, self.dtype)
        if not X.shape[1]:
            return np.zeros((self.shape[0], 0), dtype)
        vectors = torch.from_numpy(np.array(X.T, self.dtype, order="C"))
        return self._forward(vectors).cpu().numpy().T.astype(dtype, copy=False)

    def _adjoint(self) -> "_Operator":
        return _Operator(self._source, self.shape[::-1], self._backward, self._forward)

    _transpose = _adjoint


def jacobian(
    model: nn.Module,
    data: Any,
    *,
    params: Params = "all",
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
    cache: bool = True,
) -> LinearOperator:
    """Return the Jacobian J over all the data, as a `LinearOperator`.

    J has a row for each output of each example, in the order of the data. Its columns are the same
    as in `fastlin.linearize`.

    Args:
        model: The network. It runs in eval mode, and is left as it was found.
        data: The data, in any form that `fastlin.fit` takes. It must give the same batches on every
            pass.
        params: The parameters to differentiate with respect to, as for `fastlin.fit`.
        batch_size: The batch size for data that is not in batches already. By default, tensors are
            cut into batches of up to 1,024 examples.
        dtype: The dtype to compute in, by default the model's.
        memory: The memory limit, as for `fastlin.fit`.
        cache: Whether to keep the batches' Jacobians while the weights stay the same. They are kept
            only if they fit in half of `memory` and in 1 GiB.
    """
    batches = repeatable_batches(data, ordered=True, batch_size=batch_size)
    J = JacobianProducts(Linearizer(model, params, dtype, memory), batches, cache=cache)
    return _Operator(J, (J.n_rows, J.n_params), J.jvp, J.vjp)


def kernel(
    model: nn.Module,
    data: Any,
    *,
    params: Params = "all",
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
    cache: bool = True,
) -> LinearOperator:
    """Return the empirical tangent kernel J J', as a `LinearOperator`.

    The arguments are as for `jacobian`. A product takes two passes over the data for every 128
    columns.
    """
    batches = repeatable_batches(data, ordered=True, batch_size=batch_size)
    J = JacobianProducts(Linearizer(model, params, dtype, memory), batches, cache=cache)
    return _Operator(J, (J.n_rows, J.n_rows), J.kernel, J.kernel)


def gauss_newton(
    model: nn.Module,
    data: Any,
    loss: nn.Module | None = None,
    *,
    params: Params = "all",
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
    cache: bool = True,
) -> LinearOperator:
    """Return the Gauss-Newton matrix J'W J, as a `LinearOperator`.

    W is the Hessian of `loss(output, labels)` with respect to the outputs. The loss's `reduction`,
    "sum" or "mean", extends over all the data. A mean is taken as torch takes it, allowing for any
    class weights and ignored labels. If you wrote the loss's `forward` yourself, its mean must be
    over the examples.

    Without a loss, the matrix is J'J, and the data needs no labels. The other arguments are as for
    `jacobian`, except that a loader may shuffle and augment. Its first pass's random draws are then
    used for every product.
    """
    weights = Likelihood() if loss is None else Loss(loss, pooled=True)
    batches = repeatable_batches(data, ordered=False, batch_size=batch_size)
    G = GaussNewton(Linearizer(model, params, dtype, memory), batches, weights, cache=cache)
    product = partial(G.product, mean=isinstance(weights, Loss) and weights.averages)
    return _Operator(G, (G.n_params, G.n_params), product, product)
