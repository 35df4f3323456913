"""Adding data to a posterior: in which subspace, and by which pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch

from .._forms import (
    Decomposition,
    Distribution,
    Form,
    Full,
    Hashed,
    Kernel,
    PerOutput,
    Softmax,
    Spectral,
    Subspace,
)
from .._jacobian import Jacobian, pairing
from .._planner import Workload
from .._runtime.errors import FastlinError
from .._runtime.log import with_progress
from . import auto, exact, head, kernel, sketch, softmax
from .accumulator import Accumulator, Settings, Solution, is_minor, spectral_of
from .head_rows import NotPlainFeatures
from .state import TaskJacobian, divide

#: An `Exact` that fastlin chose gives way to `Sketch` past the most that one of those would hold.
_LARGEST_SIDE, _LARGEST_BASIS = 4100, 1 << 25
#: That takes a decomposition. So minor updates go on to these multiples of the limits, where a step
#: is still far quicker than a refit: the side, the basis, and the factored kernel's rows.
_LATER_SIDE, _LATER_BASIS, _LATER_KERNEL = 1.5, 4, 2


@singledispatch
def updated(
    earlier: Distribution,
    subspace: Subspace,
    J: TaskJacobian,
    workload: Workload,
    settings: Settings,
    batches: int,
) -> Solution:
    """Return the posterior with the data of `J` too. It has had this many `batches` so far.

    A distribution that can take more data registers its own way to do so.
    """
    raise NotImplementedError


def takes_data(distribution: Distribution) -> bool:
    return updated.dispatch(type(distribution)) is not updated.dispatch(Distribution)


def require_updatable(distribution: Distribution) -> None:
    if not takes_data(distribution):
        raise FastlinError(
            "This posterior holds only samples, as those of SGD and Projection do, so it cannot "
            "take more data. Fit on all the data, or leave `solver` out for a posterior that can."
        )


@updated.register
def _spectral(
    earlier: Spectral,
    subspace: Subspace,
    J: TaskJacobian,
    workload: Workload,
    settings: Settings,
    batches: int,
    outgrown: bool = False,
) -> Solution:
    form = Form(subspace, earlier)
    J.trim(by_token=isinstance(subspace, Hashed) or subspace.head is not None)
    if not isinstance(subspace, Hashed):
        planned = divide(J, replace(workload, purpose="rows"), may_split_columns=False)
        if subspace.head and _is_more_than_features(J.first(planned).jacobian, subspace):
            return _head(earlier, subspace, J, workload, settings, batches)
        if not (outgrown or (settings.automatic and _outgrows(form, J, planned))):
            if subspace.head and J.batches.dealt:  # the ranks add up their sums
                return _head(earlier, subspace, J, workload, settings, batches)
            return _exactly(form, J, planned, settings)
        J.forget()
        J.first(sketch.sweeping(workload, subspace.head, workload.budget // 2))
        subspace = sketch.widest(J, subspace.head, None, earlier.seed)
    J.divide(replace(J.shard, split="examples"))
    budget = workload.budget // 2
    new = sketch.SketchPass(
        J, Accumulator(J, subspace, form, settings, 2 * budget), budget, batches
    )
    new.accumulator.sums.require(len(earlier.spectrum.basis) + 1)
    new.allow_for_trimming(workload := sketch.sweeping(workload, subspace.head, budget))
    done = J.each(new.step, workload, 0)
    for _ in with_progress(done, J.count, "sketching"):
        pass
    new.reduce()
    if new.unlike:
        raise _unlike_classes()
    solution = new.accumulator.finish()
    posterior, width = spectral_of(solution.form), solution.form.subspace.width
    ample = settings.width or min(new.wanted(posterior.spectrum.height), subspace.matrix.buckets)
    if not solution.warnings and width < ample:
        if (
            2 * posterior.spectrum.freedom(posterior.solved_at(posterior.scales.ridge).ridge)
            > width
        ):
            solution.warnings["width"] = (
                f"the data now fill over half of a sketch of width {width:,}, so it errs more. "
                "An update cannot widen it, but a new fit on all the data can."
            )
    return solution


@updated.register
def _kernel(
    earlier: Kernel,
    subspace: Subspace,
    J: TaskJacobian,
    workload: Workload,
    settings: Settings,
    batches: int,
) -> Solution:
    def too_many(height: int, first: Jacobian) -> bool:
        later = _LATER_KERNEL if is_minor(height, earlier.labels, earlier.labels) else 1
        return auto.outgrows_kernel(J, earlier.labels + height, first, workload.budget, later)

    # If the first batch suggests that the rows fit, only a later one can show that they do not.
    if tried := not _passes(Form(subspace, earlier), J, kernel.planned(workload), too_many):
        try:
            return kernel.extended(earlier, J, workload)
        except pairing.TooLarge:
            if not J.batches.may_read_ahead:  # a stream may go on from where it was left
                raise
    J.forget()
    form = kernel.as_spectral(earlier)
    return _spectral(spectral_of(form), form.subspace, J, workload, settings, batches, tried)


@updated.register(PerOutput)
def _head(
    earlier: Spectral | PerOutput,
    subspace: Subspace,
    J: TaskJacobian,
    workload: Workload,
    settings: Settings,
    batches: int,
) -> Solution:
    workload = divide(J, replace(workload, purpose="rows"), may_split_columns=False)
    J.trim()
    extended = softmax.extended if isinstance(earlier, Softmax) else head.extended
    try:
        return extended(Form(subspace, earlier), J, workload, settings)
    except NotPlainFeatures:
        raise FastlinError(
            "Cannot update: on the new data, the model's last layer or what follows it is not as "
            "it was in the fit. Fit again on all the data."
        ) from None


def _is_more_than_features(first: Jacobian, subspace: Subspace) -> bool:
    """Whether `first` is the subspace's last layer, but resampled or with unlike outputs."""
    term = first.head_term
    return term is not None and term.head == subspace.head and first.feature_matrix is None


def _exactly(form: Form, J: TaskJacobian, workload: Workload, settings: Settings) -> Solution:
    layer, side = form.subspace.head, len(spectral_of(form).spectrum.basis)
    accumulator = Accumulator(J, form.subspace, form, settings, workload.budget)
    accumulator.sums.require(side + _new_height(form, J, J.first(workload).jacobian, 1))
    if layer is not None:
        J.keep(workload.less(workload.budget * 3 // 4), 1)
        if J.head != layer:
            if _too_large(side * layer.classes, J.n_params, J, workload.budget):
                raise _unlike_classes()
            accumulator = Accumulator(J, Full(J.n_params), form, settings, workload.budget)
    accumulator.add_pass(workload)
    return accumulator.finish()


def _unlike_classes() -> FastlinError:
    return FastlinError(
        "Cannot update: this posterior uses one covariance for all outputs, so each example needs "
        "all its labels or none. Leave out the others, or fit again on all the data."
    )


def _new_height(form: Form, J: TaskJacobian, first: Jacobian, count: int | None) -> int:
    """The rows that `form` will gain, from all the batches or else from `count` of them."""
    height = auto.height_of(J, first) or exact.shape(first, count)[0] or 0
    features = first.features if form.subspace.head else None
    each = first.n_rows if features is None else len(features.features)
    return height * each // (exact.shape(first, 1)[0] or 1)


def _too_large(height: int, width: int, J: TaskJacobian, budget: int, minor: bool = False) -> bool:
    side = min(height, width)
    large = side > _LARGEST_SIDE * _LATER_SIDE**minor
    large = large or side * width > _LARGEST_BASIS * _LATER_BASIS**minor
    return large or Decomposition.nbytes(height, width, J.dtype.itemsize) > budget


def _outgrows(form: Form, J: TaskJacobian, workload: Workload) -> bool:
    """Whether the new data make a `Spectral` too large."""
    spectrum, width, budget = spectral_of(form).spectrum, form.subspace.width, workload.budget

    def too_many(new: int, _: Jacobian) -> bool:
        minor = is_minor(new, spectrum.height, len(spectrum.basis))
        return _too_large((len(spectrum.basis) or spectrum.height) + new, width, J, budget, minor)

    return _too_large(width, width, J, budget) and _passes(form, J, workload, too_many)


def _passes(
    form: Form, J: TaskJacobian, workload: Workload, limit: Callable[[int, Jacobian], bool]
) -> bool:
    """Whether the new rows pass a `limit`. Data of unknown length are read ahead to see."""
    first, count = J.first(workload).jacobian, 1
    while True:
        seen = J.count or len(J.batches.peek(count))
        large = limit(_new_height(form, J, first, seen), first)
        if large or J.count or seen < count:
            return large
        count *= 2
