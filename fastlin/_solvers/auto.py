"""Choosing a solver from the size of the problem."""

from dataclasses import replace

from .._forms import Form
from .._planner import Workload, cost
from .._runtime.errors import warn
from . import exact, projection
from .checkpoint import Checkpoint
from .driver import Run, Solver
from .exact import Decomposition, Exact
from .projection import Projection
from .scales import Prior
from .sgd import SGD, SGDRun
from .state import TaskJacobian, reserve

#: The widest Gram matrix of features. Its decomposition takes seconds on two cores.
_WIDEST_FEATURES = 4100
#: For other parameters: entries in the basis, by which every predicted output is multiplied.
_LARGEST_BASIS = 1 << 23
#: Multiply-adds in the Gram matrix, unless it is so narrow that no other solver is quicker.
_MOST_WORK, _NARROW = 2e11, 1024
#: Multiply-adds in a pass's products, up to which Projection makes several passes.
_CHEAP_PASS, _PASSES = 5e10, 3
#: The most noise variables that a solver is chosen to keep.
_MOST_NOISE = 1 << 27


class Auto(Solver):
    """`Exact` if the problem is small enough; or else `Projection` if its batches are; or `SGD`."""

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        left = reserve(J, replace(workload, purpose="gram"), 1 / J.shard.ranks.size)
        # A last layer's batches are kept, and so repeat as fixed data do.
        rows = J.first(left).jacobian.n_rows * (J.count or 0)
        keeps_noise = (J.batches.fixed or J.last_layer) and 2 * left.vectors * rows <= _MOST_NOISE
        if solver := _direct(J, left, keeps_noise):
            return solver._start(J, prior, workload, checkpoint)
        noiseless = prior.noise_std is None and not keeps_noise
        return SGDRun(SGD(), J, prior, workload, checkpoint, noiseless=noiseless)


def _direct(J: TaskJacobian, workload: Workload, keeps_noise: bool) -> Exact | Projection | None:
    """A solver that needs no learning rate, if one suits."""
    first = J.first(workload).jacobian
    height, width = exact.shape(first, J.count)
    side = min(height or width, width)
    size = f"up to {height:,} rows of {width:,}" if height else f"rows of {width:,}"
    if first.feature_matrix is not None:
        size, small = f"{size} features", side <= _WIDEST_FEATURES
    else:
        quick = width <= _NARROW or (height and height * width * side <= _MOST_WORK)
        size, small = f"{size} parameters", bool(quick) and side * width <= _LARGEST_BASIS
    if small:
        itemsize = J.dtype.itemsize
        if Decomposition.nbytes(side, width, itemsize) + J.n_params * itemsize <= workload.budget:
            J.log.add("Choice", f"Exact, because {size} are few enough to decompose")
            return Exact()
        warn("an exact posterior would not fit in `memory`, so it is sampled instead.")
    reason = f"{size} are too many to decompose" + (" within `memory`" if small else "")

    rows = projection.system_size(first)
    fits = rows <= cost.MOST_GRAM_ROWS and 48 * rows**2 <= workload.budget
    if fits and (rows < first.n_rows or cost.gram_in_steps(first, workload) <= SGD().epochs):
        work = first.n_rows * (J.count or 0) * J.n_params * workload.vectors
        J.log.add("Choice", f"Projection, because {reason}")
        return Projection(_PASSES if J.batches.fixed and work <= _CHEAP_PASS and keeps_noise else 1)
    reason += f", and a batch's {rows:,} rows too costly to project on"
    J.log.add("Choice", f"SGD, because {reason}")
    return None
