"""Choosing a solver from the size of the problem."""

from dataclasses import replace

from .._errors import warn
from .._jacobian import Problem, blocking
from . import exact, projection, scales, sgd
from .decomposition import Decomposition
from .exact import Exact
from .monitor import Monitor
from .projection import Projection
from .scales import Request
from .sgd import SGD
from .solution import Solution

Solver = SGD | Projection | Exact

#: The widest Gram matrix of features. Its decomposition takes seconds on two cores.
_WIDEST_FEATURES = 4100
#: For other parameters: entries in the basis, by which every predicted output is multiplied.
_LARGEST_BASIS = 1 << 23
#: Multiply-adds in the Gram matrix, unless it is so narrow that no other solver is quicker.
_MOST_WORK, _NARROW = 2e11, 1024
#: Multiply-adds in a pass's products, up to which Projection makes several passes.
_CHEAP_PASS, _PASSES = 5e10, 3
#: Entries of noise that SGD may keep.
_MOST_SLACK = 1 << 27


def solve(solver: Solver | None, problem: Problem, monitor: Monitor, request: Request) -> Solution:
    if isinstance(solver, SGD):  # the paper's algorithm, with the paper's defaults
        request = request._replace(
            prior_std=request.prior_std or 0.01, noise_std=request.noise_std or 0.0
        )
    chosen = solver or _choose(problem, request.last_layer)
    if not isinstance(chosen, SGD):
        problem.plan_for("rows" if isinstance(chosen, Exact) else "gram")
    problem.divide(by_columns=not (isinstance(chosen, Exact) or request.last_layer))
    if isinstance(chosen, Exact):
        return exact.solve(chosen, problem, monitor, request)
    if isinstance(chosen, Projection):
        solution = projection.solve(chosen, problem, monitor, request)
    elif request.noise_std is None and not _noise_is_cheap(problem, request.last_layer):
        solution = sgd.solve(chosen, problem, monitor, request._replace(noise_std=0.0))
        problem.notes.add(
            "Scales", "no noise in the descent: it would take a number for each output"
        )
        if request.labels is not None:
            noise = scales.settle(request, 1.0, request.labels.misfit())[1]
            problem.notes.add("Scales", f"noise_std {noise:g} in predictions, from the residual")
            solution = replace(solution, noise_std=noise)
    else:
        solution = sgd.solve(chosen, problem, monitor, request)
    if problem.passes and len(monitor.step_seconds) == solution.steps:  # not resumed
        scales.check_typical(request, solution.noise_std, problem)
    return solution


def _noise_is_cheap(problem: Problem, last_layer: bool) -> bool:
    """A last layer's batches are kept, and so repeat as fixed data do."""
    rows = problem.first().jacobian.height * (problem.count or 0)
    return (problem.batches.fixed or last_layer) and 2 * problem.shard.samples * rows <= _MOST_SLACK


def _choose(problem: Problem, last_layer: bool) -> Solver:
    problem.plan_for("gram")
    problem.reserve(1)
    height, width = exact.shape(problem)
    first = problem.first().jacobian
    side = min(height or width, width)
    size = f"up to {height:,} rows of {width:,}" if height else f"rows of {width:,}"
    if first.features and first.features.slopes is None:
        size, small = f"{size} features", side <= _WIDEST_FEATURES
    else:
        quick = width <= _NARROW or (height and height * width * side <= _MOST_WORK)
        size, small = f"{size} parameters", bool(quick) and side * width <= _LARGEST_BASIS
    if small:
        itemsize = problem.dtype.itemsize
        needed = Decomposition.nbytes(side, width, itemsize) + problem.width * itemsize
        if needed <= problem.linearizer.room:
            problem.notes.add("Choice", f"Exact, because {size} are few enough to decompose")
            return Exact()
        warn("an exact posterior would not fit in `memory`, so it is sampled instead.")
    reason = f"{size} are too many to decompose" + (" within `memory`" if small else "")

    rows = projection.side(first)
    fits = rows <= blocking.MOST_GRAM_ROWS and 48 * rows**2 <= problem.linearizer.room
    steps = blocking.gram_in_steps(first, problem.samples, problem.machine)
    if fits and (rows < first.height or steps <= SGD().epochs):
        work = first.height * (problem.count or 0) * problem.width * problem.samples
        cheap = (
            problem.batches.fixed and work <= _CHEAP_PASS and _noise_is_cheap(problem, last_layer)
        )
        problem.notes.add("Choice", f"Projection, because {reason}")
        return Projection(_PASSES if cheap else 1)
    del first
    problem.notes.add(
        "Choice", f"SGD, because {reason}, and a batch's {rows:,} rows too costly to project on"
    )
    problem.plan_for("products", again=not last_layer)
    return SGD()
