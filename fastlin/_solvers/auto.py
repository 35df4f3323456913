"""Choosing a solver from the size of the problem."""

import math
from dataclasses import replace

import torch

from .._forms import Decomposition, Form
from .._forms.cholesky import Cholesky
from .._forms.form import MOST_LOGITS
from .._jacobian import Jacobian, pairing
from .._jacobian.features import Head
from .._likelihood import FunctionTask
from .._planner import Workload
from . import exact, kernel, large_batches, scales, softmax
from .checkpoint import Checkpoint
from .driver import Run, Solver
from .exact import Exact
from .scales import Prior
from .sketch import MARGIN, QUIETER, Sketch
from .state import TaskJacobian

#: The widest Gram matrix of features. Its decomposition takes seconds on two cores.
_WIDEST_FEATURES = 4100
#: For other parameters: entries in the basis, by which every predicted output is multiplied.
_LARGEST_BASIS = 1 << 23
#: Under a softmax, the widest matrix of all a last layer's classes; and of two, which are exact
#: either way.
_WHOLE_SOFTMAX, _WHOLE_OF_TWO = 2100, 256
#: Multiply-adds in the Gram matrix, unless it is so narrow that no other solver is quicker.
_MOST_WORK, _NARROW = 2e11, 1024
#: A basis with this many entries is as quick as the factored kernel.
_TRIVIAL_BASIS = 1 << 20
#: The kernel's most rows. Its cost is cubic, so past these a sketch often fits and predicts sooner.
_KERNEL_LABELS, _KERNEL_LOGITS = 8192, 4096
#: Past this many rows, a sketch is quicker if a width of `_SAMPLED` serves.
_KERNEL_ALWAYS, _SAMPLED = 5120, 1024
#: The kernel's most multiply-adds for an entry, and most parameters (a gradient touches them all).
_KERNEL_WORK, _KERNEL_PARAMS = 8192, 1 << 18


class _Exact(Exact):
    _widest = _LARGEST_BASIS**0.5


class Auto(Solver):
    """The cheaper exact method if either is cheap, or else `Sketch`. A checkpoint keeps its own."""

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        if checkpoint and checkpoint.saved_run():
            J.log.add("Choice", "Sketch, as in the checkpoint")
        elif checkpoint is None and prior.noise_std != 0 and _suits_kernel(J, workload):
            try:
                large_batches.grow(J, kernel.planned(workload))
                rows = kernel.gathered(J, workload, [])
                if rows.n_rows <= _KERNEL_ALWAYS or not _has_little_freedom(J, prior, rows):
                    return exact.Solved("Exact", J, kernel.fitted(J, prior, rows))
                del rows
                why, fact = "the data have few degrees of freedom", "freedom"
            except pairing.TooLarge:
                why, fact = "later batches are larger", "later"
            J.forget()
            J.log.add("Choice", f"Sketch after all, as {why}", not_exact=fact)
        elif (layer := _softmax_layer(J, workload)) or _suits_exact(J, workload):
            try:
                if layer is not None:
                    large_batches.grow(J, replace(workload, purpose="rows"))
                    return softmax.fitted(layer, J, prior, workload)
                return _Exact()._start(J, prior, workload, checkpoint)
            except exact.NotPlainFeatures:
                J.forget()
                remark = "Sketch after all, as the classes do not share their rows"
                J.log.add("Choice", remark, not_exact="unshared rows")
        large_batches.shrink(J)
        return Sketch()._start(J, prior, workload, checkpoint)


def _has_little_freedom(J: TaskJacobian, prior: Prior, rows: Jacobian) -> bool:
    """Whether a sketch of width `_SAMPLED` would serve the flat `rows`, by that many of them."""
    level, misfit = float(pairing.squares(rows).mean()), float(rows.output.square().mean())
    places = torch.linspace(0, rows.n_rows - 1, _SAMPLED, device=J.device).long()
    ridge = scales.choose(prior, J, level, misfit).ridge / QUIETER**2 * _SAMPLED / rows.n_rows
    free = Cholesky(ridge).extended(pairing.flat(rows, places)).free
    return MARGIN * (_SAMPLED - free) <= _SAMPLED


def height_of(J: TaskJacobian, first: Jacobian) -> int | None:
    """The rows that `Exact` would take from all the batches, if that can be told by the `first`."""
    examples, in_first = J.batches.examples, J.batches.peek(1)[0].inputs.examples()
    if examples and in_first:
        return (exact.shape(first, examples)[0] or 0) // in_first
    return exact.shape(first, J.count)[0]


def outgrows_kernel(
    J: TaskJacobian, height: int, first: Jacobian, budget: int, times: int = 1
) -> bool:
    """Whether `height` rows like those of `first` are too many for the factored kernel.

    It may have this many `times` the rows that a fit would give it, if they fit the `budget`.
    """
    most = _KERNEL_LABELS if J.likelihood.has_targets else _KERNEL_LOGITS
    return height > most * times or kernel.nbytes(height, kernel.width_of(first)) > budget


def _suits_kernel(J: TaskJacobian, workload: Workload) -> bool:
    """Whether the factored kernel is the cheapest exact method. It may run the first batch."""
    plain = J.device.type != "mps" and J.batches.repeatable
    if not plain or J.may_be_head or J.likelihood.conventions.has_many_tokens:
        return False
    least, width = J.batches.examples or J.count or math.inf, J.n_params
    if least > _KERNEL_LABELS or not _TRIVIAL_BASIS**0.5 < width <= _KERNEL_PARAMS:
        return False
    J.shrink_batches(workload, None)
    if math.prod((shape := J.first_shape())[1:]) > MOST_LOGITS:
        return False
    examples, in_first = J.batches.examples, J.batches.peek(1)[0].inputs.examples()
    if examples and in_first and shape.numel() * examples // in_first * width <= _TRIVIAL_BASIS:
        return False  # as below, but without linearising a batch
    first = J.first(replace(kernel.planned(workload), most_paired=_KERNEL_WORK)).jacobian
    height, work = height_of(J, first) or 0, pairing.work(first)
    if work > _KERNEL_WORK:
        return False
    # A variance takes height (height / 2 + work) multiply-adds in float64, or else one in float32
    # for each entry of a basis.
    basis = min(height, width) * width
    cheaper = basis > min(_LARGEST_BASIS, max(_TRIVIAL_BASIS, height * (height + 2 * work)))
    if not cheaper or outgrows_kernel(J, height, first, workload.budget):
        return False
    J.log.add("Choice", f"Exact, because {height:,} rows are cheap to pair, layer by layer")
    return True


def _softmax_layer(J: TaskJacobian, workload: Workload) -> Head | None:
    """The last layer, if a softmax follows it and its classes are best decomposed one by one."""
    if not (J.may_be_head and isinstance(J.likelihood, FunctionTask)):
        return None
    if J.likelihood.conventions.has_many_tokens:
        return None
    J.trim()
    first = J.first(replace(workload, purpose="rows")).jacobian
    if (term := softmax.by_class(first)) is None or term.head.width > _WIDEST_FEATURES:
        return None
    side, width = min(height_of(J, first) or J.n_params, J.n_params), term.head.width
    if Decomposition.nbytes(-(-side // term.classes), width, J.dtype.itemsize) > workload.budget:
        return None
    small = side <= (_WHOLE_OF_TWO if term.classes == 2 else _WHOLE_SOFTMAX)
    small = small and side * J.n_params <= _LARGEST_BASIS
    if small and Decomposition.nbytes(side, J.n_params, J.dtype.itemsize) <= workload.budget:
        return None
    J.log.add("Choice", f"class by class, because a matrix of side {side:,} costs far more")
    return term.head


def _suits_exact(J: TaskJacobian, workload: Workload) -> bool:
    """Whether to decompose J itself. Where that is plainly too large, no row is written out."""
    least = J.batches.examples or J.count or J.n_params
    if J.may_be_head:
        J.trim()
    if J.likelihood.conventions.has_many_tokens:  # each dense row would pass through all the logits
        quick = replace(workload, purpose="rows", schedules=frozenset({"features", "streamed"}))
        if not J.may_be_head or J.first(quick).jacobian.feature_matrix is None:
            remark = "Sketch, because a language model's rows are too costly to write out"
            J.log.add("Choice", remark, not_exact="tokens")
            return False
    elif not J.may_be_head and J.n_params > (most := _LARGEST_BASIS / J.n_params):
        # Planning for the rows would already take a sweep for each output.
        if least > most or J.first_shape().numel() > most:
            many = f"{J.n_params:,} parameters are too many"
            J.log.add("Choice", f"Sketch, because {many} to decompose", not_exact="parameters")
            return False
    first = J.first(replace(workload, purpose="rows")).jacobian
    height, width = height_of(J, first), exact.shape(first, None)[1]
    side = min(height or width, width)
    size = f"{height:,} rows of {width:,}" if height else f"rows of {width:,}"
    if first.head_term is not None:
        size, small = f"{size} features", side <= _WIDEST_FEATURES
    else:
        softmaxed = side <= _WHOLE_SOFTMAX and softmax.by_class(first) is not None
        soon = width <= _NARROW or softmaxed or (height and height * width * side <= _MOST_WORK)
        size, small = f"{size} parameters", bool(soon) and side * width <= _LARGEST_BASIS
    if small and Decomposition.nbytes(side, width, J.dtype.itemsize) <= workload.budget:
        J.log.add("Choice", f"Exact, because {size} are few enough to decompose")
        return True
    remark = f"Sketch, because {size} are too many to decompose{' within `memory`' * small}"
    J.log.add("Choice", remark, not_exact="memory" if small else "rows")
    return False
