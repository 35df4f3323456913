"""A learning rate from the largest eigenvalue of the batches' operators."""

import math

import numpy as np
import scipy
import torch

from .._jacobian import Jacobian
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .state import AnyJacobian

#: Up to this many rows, the Gram matrix is cheaper than Lanczos iteration.
_DIRECT = 16
#: So it is for a last layer with at least `_MANY_CLASSES` and at most `_FEW_FEATURES` feature rows.
_MANY_CLASSES, _FEW_FEATURES = 32, 1024


def _top(gram: torch.Tensor) -> float:
    gram = gram.cpu().double()
    return float(torch.linalg.eigvalsh(gram)[-1]) if gram.isfinite().all() else math.nan


def curvature(jacobian: Jacobian) -> float:
    """The largest eigenvalue of J'J / M."""
    rows, like = jacobian.n_rows, jacobian.output
    if rows <= _DIRECT:
        return _top(jacobian.gram()) / rows
    features = jacobian.feature_matrix  # the classes all have the same operator
    if features is not None and len(features) <= min(_FEW_FEATURES, rows // _MANY_CLASSES):
        return _top(features @ features.T) / rows
    scratch = like.new_empty(1, jacobian.n_params)

    def product(u: np.ndarray) -> np.ndarray:
        jacobian.add_vjp_(scratch.zero_(), torch.tensor(u).to(like).view(1, rows))
        return jacobian.jvp(scratch)[0].cpu().double().numpy()

    start = product(np.random.default_rng(0).standard_normal(rows))
    if not 0 < (size := float(np.linalg.norm(start))) < math.inf:
        return size
    operator = scipy.sparse.linalg.LinearOperator((rows, rows), product, dtype=np.float64)
    top = scipy.sparse.linalg.eigsh(
        operator, 1, which="LA", v0=start / size, ncv=6, tol=3e-3, return_eigenvectors=False
    )
    return float(top[0]) / rows


def _steepness(jacobian: Jacobian, ridge: float) -> float:
    return curvature(jacobian) + ridge / jacobian.n_rows


def safe_rate(J: AnyJacobian, workload: Workload, momentum: float, ridge: float) -> float:
    """Half the rate at which descent on the steepest of a few batches could become unstable.

    With momentum, a batch's gradient goes on acting after the batch has gone, for a total of
    1 / (1 - momentum) steps. Only when every step sees the same batch is that reined in. The rate
    has two digits, so that rounding, which differs between schedules, does not show in it.
    """
    curvatures = [_steepness(b.jacobian, ridge) for b in J.probes(workload, spread=J.last_layer)]
    if not all(map(math.isfinite, curvatures)) or max(curvatures) <= 0:
        raise bad_gradient("the batches tried for a learning rate", or_zero=True)
    return rate_for(J, momentum, max(curvatures))


def rate_for(J: AnyJacobian, momentum: float, steepest: float) -> float:
    """The `safe_rate` where the `steepest` batch has this curvature."""
    return float(f"{(1 if J.count == 1 else 1 - momentum) / steepest:.2g}")


def rate_after_divergence(
    J: AnyJacobian, workload: Workload, momentum: float, ridge: float, lr: float
) -> float:
    """A rate well below `lr`. If a few batches do not show why `lr` failed, all are measured."""
    rate = safe_rate(J, workload, momentum, ridge)
    if J.cache is not None or (lr < 4 * rate and J.batches.repeatable):
        for number, block in enumerate(J.blocks(workload)):
            if not math.isfinite(steepness := _steepness(block.jacobian, ridge)):
                raise bad_gradient(f"batch {number}")
            rate = min(rate, rate_for(J, momentum, steepness)) if steepness > 0 else rate
    return min(rate, float(f"{lr / 4:.2g}"))
