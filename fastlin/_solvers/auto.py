"""Choosing a solver from the size of the problem."""

from dataclasses import replace

from .._forms import Decomposition, Form
from .._jacobian import Jacobian
from .._planner import Workload
from . import exact
from .checkpoint import Checkpoint
from .driver import Run, Solver
from .exact import Exact
from .scales import Prior
from .sketch import Sketch
from .state import TaskJacobian

#: The widest Gram matrix of features. Its decomposition takes seconds on two cores.
_WIDEST_FEATURES = 4100
#: For other parameters: entries in the basis, by which every predicted output is multiplied.
_LARGEST_BASIS = 1 << 23
#: Multiply-adds in the Gram matrix, unless it is so narrow that no other solver is quicker.
_MOST_WORK, _NARROW = 2e11, 1024


class _Exact(Exact):
    _widest = _LARGEST_BASIS**0.5


class Auto(Solver):
    """`Exact` if the problem is small enough, or else `Sketch`. A checkpoint keeps its solver."""

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        if checkpoint and checkpoint.saved_run():
            J.log.add("Choice", "Sketch, as in the checkpoint")
        elif _suits_exact(J, workload):
            try:
                return _Exact()._start(J, prior, workload, checkpoint)
            except exact.NotPlainFeatures:
                J.forget()
                J.log.add("Choice", "Sketch after all, as the classes do not share their rows")
        return Sketch()._start(J, prior, workload, checkpoint)


def height_of(J: TaskJacobian, first: Jacobian) -> int | None:
    """The rows that `Exact` would take from all the batches, if that can be told by the `first`."""
    examples, in_first = J.batches.examples, J.batches.head(1)[0].inputs.examples()
    if examples and in_first:
        return (exact.shape(first, examples)[0] or 0) // in_first
    return exact.shape(first, J.count)[0]


def _suits_exact(J: TaskJacobian, workload: Workload) -> bool:
    """Whether to decompose J itself. Where that is plainly too large, no row is written out."""
    least = J.batches.examples or J.count or J.n_params
    if J.likelihood.conventions.has_many_tokens:  # each dense row would pass through all the logits
        quick = replace(workload, purpose="rows", schedules=frozenset({"features", "streamed"}))
        if not J.may_be_head or J.first(quick).jacobian.feature_matrix is None:
            J.log.add(
                "Choice", "Sketch, because a language model's rows are too costly to write out"
            )
            return False
    elif not J.may_be_head and J.n_params > (most := _LARGEST_BASIS / J.n_params):
        # Planning for the rows would already take a sweep for each output.
        if least > most or J.first_outputs() > most:
            many = f"{J.n_params:,} parameters are too many"
            J.log.add("Choice", f"Sketch, because {many} to decompose")
            return False
    first = J.first(replace(workload, purpose="rows")).jacobian
    height, width = height_of(J, first), exact.shape(first, None)[1]
    side = min(height or width, width)
    size = f"{height:,} rows of {width:,}" if height else f"rows of {width:,}"
    if first.feature_matrix is not None:
        size, small = f"{size} features", side <= _WIDEST_FEATURES
    else:
        soon = width <= _NARROW or (height and height * width * side <= _MOST_WORK)
        size, small = f"{size} parameters", bool(soon) and side * width <= _LARGEST_BASIS
    if small and Decomposition.nbytes(side, width, J.dtype.itemsize) <= workload.budget:
        J.log.add("Choice", f"Exact, because {size} are few enough to decompose")
        return True
    within = " within `memory`" * small
    J.log.add("Choice", f"Sketch, because {size} are too many to decompose{within}")
    return False
