"""Adding rows to a posterior that `Exact` or `Sketch` solved.

New rows are made as in a fit. A few are left pending beside the spectrum. Once they are many, they
are decomposed together with rows that stand for the spectrum, of which there are at most as many as
columns, however much data it has had.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from .. import _kernels as kernels
from .._forms import Form, LowRank, Resolution, Scales, Sketched, Spectrum, WideHead
from .._jacobian import Jacobian
from .._jacobian.features import Head
from .._planner import Workload
from .._runtime.errors import FastlinError, bad_gradient
from .._runtime.log import with_progress
from .._runtime.scratch import at_once
from . import auto, exact, health, sketch, sketch_solution
from .decomposition import Decomposition
from .driver import Solver
from .scales import Prior
from .state import AnyJacobian, TaskJacobian, new_offsets, reserve

Updatable = LowRank | WideHead | Sketched
Rows = Iterator[tuple[Tensor, Tensor | None]]

#: Rows stay pending up to one in so many of the basis. An update costs their number squared.
_PENDING = 32
#: An `Exact` that fastlin chose gives way to `Sketch` past the most that one of those would hold.
_LARGEST_SIDE, _LARGEST_BASIS = 4100, 1 << 25
#: Entries of the rows that stand for a spectrum, written out at once.
_PIECE = 1 << 22
_REMEDY = "fastlin.Sketch() in a new fit on all the data"


class Settings(NamedTuple):
    """What was asked of a fit. The defaults are for a file that does not say."""

    #: Whether the solver was left to fastlin, and its arguments if not.
    automatic: bool = False
    rank: int | None = None
    tolerance: float | None = None
    width: int | None = None
    #: The scales that were given.
    prior_std: float | None = None
    noise_std: float | None = None
    #: Whether a label of -100 marks a missing one.
    ignores: bool = True

    @classmethod
    def of(cls, solver: Solver | None, prior: Prior, ignores: bool) -> "Settings":
        given: Any = (getattr(solver, name, None) for name in ("rank", "tolerance", "width"))
        return cls._make((solver is None, *given, prior.std, prior.noise_std, ignores))


class Updated(NamedTuple):
    form: Updatable
    #: The expected mean square of J D - r on all the data.
    residual: float
    #: What the user should be warned of, by topic.
    doubts: dict[str, str]


def outputs_of(form: Updatable) -> int:
    """The rows of J, or of a last layer's features, that it was fitted on."""
    return form.resolution.outputs if isinstance(form, Sketched) else form.spectrum.height


def _unmixed(form: Updatable) -> Spectrum:
    """Its spectrum, with the right-hand side that its rows' own targets give."""
    if isinstance(form, Sketched) and form.unmixed is not None:
        return replace(form.spectrum, projected_rhs=form.unmixed.own)
    return form.spectrum


def _own_ridge(form: Updatable, ridge: float) -> float:
    return form.resolution.own_ridge(form.spectrum, ridge) if isinstance(form, Sketched) else ridge


def classes_of(spectrum: Spectrum) -> int:
    return spectrum.head.classes if spectrum.head else 1


def _left(spectrum: Spectrum, ridge: float, outputs: int) -> float:
    """The mean variance of the training outputs, for a prior_std of 1."""
    dropped = max(0.0, spectrum.mean_sq_row_norm - spectrum.trace / outputs) * spectrum.truncated
    return dropped + ridge * spectrum.freedom(ridge) / outputs


def with_squares(form: Updatable, residual: float) -> Updatable:
    """`form`, with the sum of its squared targets found from the fit's `residual` if need be."""
    if (spectrum := form.spectrum).squares is not None:
        return form
    ridge, outputs = _own_ridge(form, form.fitted_scales.ridge), outputs_of(form)
    misfit = residual - _left(spectrum, ridge, outputs) * form.fitted_scales.prior_std**2
    squares = max(0.0, misfit) * outputs * classes_of(spectrum) + spectrum.explained(ridge)
    return replace(form, spectrum=replace(spectrum, squares=squares * form.has_targets))


def _equivalent_rows(spectrum: Spectrum, columns: int = 0) -> Rows:
    """Few enough at a time that each may become so many `columns`."""
    each = max(columns, spectrum.basis.shape[1])
    return spectrum.equivalent_rows(max(1, at_once(_PIECE, 16) // each))


def _decompose(
    sums: Decomposition, rows: Rows, head: Head | None, settings: Settings, noiseless: bool = False
) -> Spectrum:
    for some, targets in rows:
        sums.add(some, targets)
    return sums.finish(head, settings.rank, settings.tolerance or 0, noiseless)


def _pending(old: Spectrum, sums: Decomposition, ridge: float) -> Spectrum | None:
    """`old` with the rows of `sums` pending, if they are few and that is accurate at `ridge`."""
    if not sums.height:
        return old
    held = 0 if old.pending is None else len(old.pending.rows)
    if not ridge or (held + sums.height) * _PENDING > len(old.basis):
        return None
    spectrum = old.with_rows(*sums.held())
    return spectrum if spectrum.is_accurate(ridge) else None


def _totals(old: Spectrum, sums: Decomposition, outputs: int, more: int) -> dict[str, Any]:
    """A spectrum's totals, for an `old` one of so many `outputs`, and `sums` of so many `more`."""
    trace, squares = sums.trace(), float(sums.squares)
    if not math.isfinite(trace + squares):
        raise bad_gradient("the new data")
    assert old.squares is not None
    level = (old.mean_sq_row_norm * outputs + trace) / (outputs + more)
    totals = {"height": old.height + sums.height, "squares": old.squares + squares}
    return totals | {"mean_sq_row_norm": level}


def _residual(spectrum: Spectrum, ridge: float, prior_std: float, outputs: int) -> float:
    assert spectrum.squares is not None
    misfit = max(0.0, spectrum.squares - spectrum.explained(ridge)) / classes_of(spectrum)
    return _left(spectrum, ridge, outputs) * prior_std**2 + misfit / outputs


def decomposed(form: Form, J: AnyJacobian, budget: int) -> Form:
    """The same posterior with no rows pending, so that it serves every ridge at once."""
    if not isinstance(form, Updatable) or (old := _unmixed(form)).pending is None:
        return form
    sums = Decomposition(old.basis.shape[1], J, budget, _REMEDY)
    new = _decompose(sums, _equivalent_rows(old), old.head, Settings())
    spectrum = replace(
        old,
        basis=new.basis,
        eigenvalues=new.eigenvalues,
        projected_rhs=new.projected_rhs,
        pending=None,
    )
    if not isinstance(form, Sketched) or form.unmixed is None:
        return replace(form, spectrum=spectrum)
    return _mixed(replace(form, spectrum=spectrum), form.unmixed.exact)


def updated(
    form: Updatable, J: TaskJacobian, workload: Workload, settings: Settings, batches: int
) -> Updated:
    """`form` with the data of `J` too. It has had so many `batches`."""
    if isinstance(form, Sketched):
        return _to_sketch(form, J, workload, settings, batches)
    planned = replace(workload, purpose="rows", vectors=J.shard.most_rows)
    if isinstance(form, LowRank):
        planned = reserve(J, planned, 1, form.has_targets)
    if settings.automatic and _outgrows(form.spectrum, J, planned):
        J.forget()
        J.divide(replace(J.shard, split="examples"))
        return _to_sketch(form, J, workload, settings, batches)
    return _to_exact(form, J, planned, settings)


def _new_height(spectrum: Spectrum, J: TaskJacobian, first: Jacobian, count: int | None) -> int:
    """The rows that `spectrum` will gain, from all the batches or else from `count` of them."""
    height = auto.height_of(J, first) or exact.shape(first, count)[0] or 0
    features = first.features if spectrum.head else None
    each = first.n_rows if features is None else len(features.features)
    return height * each // (exact.shape(first, 1)[0] or 1)


def _too_large(height: int, width: int, J: TaskJacobian, budget: int) -> bool:
    side = min(height, width)
    large = side > _LARGEST_SIDE or side * width > _LARGEST_BASIS
    return large or Decomposition.nbytes(height, width, J.dtype.itemsize) > budget


def _outgrows(spectrum: Spectrum, J: TaskJacobian, workload: Workload) -> bool:
    """Whether the new data make it too large. Data of unknown length are read ahead to see."""
    width, count = spectrum.basis.shape[1], 1
    if not _too_large(width, width, J, workload.budget):
        return False
    first = J.first(workload).jacobian
    while True:
        seen = J.count or len(J.batches.head(count))
        height = len(spectrum.basis) + _new_height(spectrum, J, first, seen)
        if (large := _too_large(height, width, J, workload.budget)) or J.count or seen < count:
            return large
        count *= 2


def _for_each_class(spectrum: Spectrum, n_params: int) -> Rows:
    """The rows that stand for a last layer's spectrum, as whole rows of J."""
    head, classes = spectrum.head, classes_of(spectrum)
    assert head is not None
    for features, targets in _equivalent_rows(spectrum, n_params):
        for number in range(classes):
            blocks = features.new_zeros(len(features), classes, features.shape[1])
            blocks[:, number] = features
            head.scatter(rows := features.new_zeros(len(features), n_params), blocks.flatten(0, 1))
            yield rows, None if targets is None else targets[:, number, None]


def _unlike_classes() -> FastlinError:
    return FastlinError(
        "This posterior shares its rows among the last layer's outputs, but in the new data they "
        "differ, as when only some of an example's labels are missing. Leave those examples out, "
        "or fit again on all the data."
    )


def _to_exact(
    form: LowRank | WideHead, J: TaskJacobian, workload: Workload, settings: Settings
) -> Updated:
    old, budget, ridge = form.spectrum, workload.budget, form.scales.ridge
    head, side, rows = old.head, len(old.basis), _equivalent_rows(old)
    sums = Decomposition(old.basis.shape[1], J, budget, _REMEDY)
    sums.require(side + _new_height(old, J, J.first(workload).jacobian, 1))
    if head is not None:
        J.keep(workload.less(budget * 3 // 4), 1)
    if widened := head is not None and J.head != head:
        classes, rows = classes_of(old), _for_each_class(old, J.n_params)
        head, side, old = None, side * classes, replace(old, height=old.height * classes)
        if isinstance(form, WideHead) or _too_large(side, J.n_params, J, budget):
            raise _unlike_classes()
        sums = Decomposition(J.n_params, J, budget, _REMEDY)
    for some, targets in exact.rows_of(J, workload):
        sums.require(side + sums.height + len(some))
        sums.add(some, targets)
    totals = _totals(old, sums, old.height, sums.height)

    limited = settings.tolerance or (settings.rank or math.inf) < side + sums.height
    least = min(ridge, form.fitted_scales.ridge)
    if widened or limited or not (spectrum := _pending(old, sums, least)):
        spectrum = _decompose(sums, rows, head, settings, not ridge)
    spectrum = replace(spectrum, **totals, truncated=old.truncated or spectrum.truncated)

    doubts = {}
    if old.truncated:
        doubts["rank"] = (
            "the directions that `rank` or `tolerance` dropped cannot be had back, so an update is "
            "not quite a refit. Its variance is still at least the exact posterior's."
        )
    if not ridge and spectrum.height >= sums.width and not spectrum.truncated:
        doubts["collapse"] = health.NO_NOISE
    form = replace(form, spectrum=spectrum)
    if isinstance(form, LowRank):
        form = replace(form, offsets=new_offsets(J, form.has_targets))
        spectrum.draw(form.offsets, form.seed, form.scales, form.shard.rows.start)
    return Updated(form, _residual(spectrum, ridge, form.scales.prior_std, spectrum.height), doubts)


def _to_sketch(
    form: Updatable, J: TaskJacobian, workload: Workload, settings: Settings, batches: int
) -> Updated:
    """An exact `form` becomes a sketch, by hashing the rows that stand for it."""
    old, outputs, budget = _unmixed(form), outputs_of(form), workload.budget // 2
    if isinstance(form, Sketched):
        matrix, head = form.matrix, form.head
    else:
        matrix, head = sketch.widest_matrix(J, old.head, None, form.seed), old.head
    earlier = sketch.Earlier(old.height, outputs, batches)
    new = sketch.SketchSums(J, matrix, head, settings.width, budget, earlier)
    new.decomposition.require(len(old.basis) + 1)
    done = J.each(new.step, sketch.sweeping(workload, head, budget), 0)
    for _ in with_progress(done, J.count, "sketching", J.progress and J.shard.ranks.size == 1):
        pass
    new.reduce()
    sums, matrix, (more, unlike) = new.decomposition, new.matrix, new.counts.tolist()
    if unlike:
        raise _unlike_classes()
    totals = _totals(old, sums, outputs, more)
    resolution = Resolution(matrix.width, matrix.entries, totals["height"], outputs + more)

    def hashed(rows: Tensor) -> Tensor:
        return (
            kernels.folded(rows, matrix.width) if isinstance(form, Sketched) else matrix.apply(rows)
        )

    spectrum = None
    if isinstance(form, Sketched) and matrix.width == form.matrix.width:
        least = min(form.scales.ridge, form.fitted_scales.ridge)
        spectrum = _pending(old, sums, least * resolution.least_share)
    if spectrum is None:
        rows = ((hashed(some), targets) for some, targets in _equivalent_rows(old, matrix.buckets))
        plain = head and Head.plain(head.classes, matrix.width)
        spectrum = _decompose(sums, rows, plain, settings)
    spectrum = replace(spectrum, **totals)

    names = "n_params", "seed", "fitted_scales", "calibrated", "has_targets"
    fields: dict[str, Any] = {name: getattr(form, name) for name in names} | {"shard": J.shard}
    result = Sketched(**fields, matrix=matrix, head=head, spectrum=spectrum, resolution=resolution)
    result, doubts = _resolved(result, settings)
    ridge = _own_ridge(result, result.scales.ridge)
    ample = settings.width or min(new.wanted(resolution.rows), matrix.buckets)
    if not doubts and matrix.width < ample and 2 * spectrum.freedom(ridge) > matrix.width:
        doubts["width"] = (
            f"the data now fill over half of a sketch of width {matrix.width:,}, so it errs more. "
            "An update cannot widen it, but a new fit on all the data can."
        )
    residual = _residual(spectrum, ridge, result.scales.prior_std, resolution.outputs)
    if form.has_targets and resolution.rows < resolution.outputs:
        result = _mixed(result, _exact_rhs(form, hashed, new.exact_rhs))
    return Updated(result, residual, doubts)


def _exact_rhs(form: Updatable, hashed: Callable[[Tensor], Tensor], new: Tensor) -> Tensor:
    """Z'r over every output, (1, k): that of `form` once it is `hashed`, plus the `new`."""
    if isinstance(form, Sketched) and form.unmixed is not None:
        return hashed(form.unmixed.exact) + new.cpu().double()
    spectrum = form.spectrum
    old = hashed(spectrum.whole_rhs().to(spectrum.basis) @ spectrum.basis)
    return old.cpu().double() + new.cpu().double()


def _mixed(form: Sketched, exact_rhs: Tensor) -> Sketched:
    """`form`, whose mean is that of its random rows alone, with the `exact_rhs` mixed in."""
    ridge = _own_ridge(form, form.fitted_scales.ridge)
    by_rows = form.resolution.shares(form.spectrum, ridge)[2]
    spectrum, unmixed = sketch_solution.with_exact_rhs(form.spectrum, exact_rhs, ridge, by_rows)
    return replace(form, spectrum=spectrum, unmixed=unmixed)


def _resolved(form: Sketched, settings: Settings) -> tuple[Sketched, dict[str, str]]:
    """`form` at scales that it resolves, as a fit would move them; and a warning if it did not."""
    spectrum, resolution, width = form.spectrum, form.resolution, form.matrix.width
    if spectrum.pending is None:
        least = sketch_solution.least_ridge(spectrum, resolution)
    else:
        least = resolution.least_ridge(spectrum, min(form.scales.ridge, form.fitted_scales.ridge))
    prior = Prior(settings.prior_std, settings.noise_std, form.seed)

    def moved(scales: Scales) -> tuple[Scales, str]:
        if scales.ridge >= least:
            return scales, ""
        scales, remark, warning = sketch_solution.resolved(
            scales, prior, form.has_targets, least, width
        )
        if remark:
            warning = (
                f"the data have outgrown a sketch of width {width:,}: {remark}, and more data will "
                "move it further. To keep the scales, fit again with a wider fastlin.Sketch."
            )
        return scales, warning

    (fitted, _), (present, doubt) = moved(form.fitted_scales), moved(form.scales)
    form = replace(form, fitted_scales=fitted, calibrated=form.calibrated and present)
    return form, {"scales": doubt} if doubt else {}
