"""The covariance of the outputs that share a label, where `task` is a function."""

import torch
from torch import Tensor

from .._forms import Form
from .._forms.empirical import require_spread
from .._forms.form import MOST_LOGITS, MOST_OUTPUTS
from .._jacobian import Jacobian
from .._jacobian.mixed import Grouping
from .._likelihood import FunctionTask, TaskLikelihood, square_roots
from .._runtime.errors import FastlinError
from . import estimates
from .input_gradients import FollowedMoments
from .moments import Moments, RowMoments, moments_of

#: The most bytes of a batch's rows that are held, to find its covariances exactly.
_MOST_ROWS = 1 << 28
#: With this many outputs for each entry of a label, its variance rests on their correlations, and
#: the many points that those need are cheap.
_POOLED = 8


def few_together(likelihood: TaskLikelihood, output: Tensor) -> Grouping | None:
    """The outputs that share a label, if several do, but few enough to have their covariance."""
    if not isinstance(likelihood, FunctionTask):
        return None
    if (grouping := likelihood.grouping(output)).size <= MOST_LOGITS:
        return grouping if grouping.size > 1 else None
    if likelihood.classifies or grouping.size > MOST_OUTPUTS:
        return None
    return grouping if _POOLED * likelihood.label_entries(output) <= output[0].numel() else None


def with_roots(form: Form, jacobian: Jacobian, grouping: Grouping, room: float = 0) -> Moments:
    """`moments_of` a batch, with their `roots`: exact if there are rows, and else from draws."""
    moments = moments_of(form, jacobian, max(room, min(_MOST_ROWS, jacobian.budget / 4)))
    moments.roots = _measured(moments, grouping, form, jacobian)
    return moments


def _measured(
    moments: Moments, grouping: Grouping, form: Form, jacobian: Jacobian
) -> Tensor | None:
    output, size = moments.output, grouping.size
    moments = moments.for_softmax() if isinstance(moments, RowMoments) else moments
    if (found := _from_blocks(moments, grouping)) is not None:
        return found
    if isinstance(moments, RowMoments):
        term = moments.rows.head_term
        if term and (term.classes, term.positions) == grouping:  # whose classes are independent
            return _shaped(grouping.split(moments.variance.flatten()).diag_embed(), output)
        rows, classes = (grouping.split(part.movedim(0, -1)) for part in moments.factor)
        rows = rows.movedim(0, -1)
        return _shaped(rows @ rows.mT * (classes[..., None] == classes[..., None, :]), output)
    if not form.exact:
        if moments.samples < 2 or moments.deviations is None:
            return None
        drawn = iter([moments.deviations.flatten(1) / (moments.samples - 1) ** 0.5])
    else:
        drawn = form.with_samples(estimates.draws_for(form, output)).deviations(jacobian)
    total = output.new_zeros(size, size)
    for some in drawn:
        groups = grouping.split(some).movedim(0, -1)
        total = total + groups @ groups.mT
    if form.exact:  # whose variances are better known than the draws show
        assert moments.variance is not None
        scale = grouping.split(moments.variance.flatten()) / total.diagonal(0, -2, -1)
        scale = scale.nan_to_num(0, 0, 0).sqrt()
        total = total * scale[..., None] * scale[..., None, :]
    return _shaped(total, output)


def _shaped(covariances: Tensor, output: Tensor) -> Tensor:
    """Roots of the groups' `covariances` (A, stride, size, size), as a row for each output."""
    return square_roots(covariances).transpose(1, 2).reshape(*output.shape, -1).to(output)


def _from_blocks(moments: Moments, grouping: Grouping) -> Tensor | None:
    output = moments.output
    if output[0].numel() > MOST_LOGITS or (blocks := moments.blocks) is None:
        return None
    places = grouping.split(torch.arange(blocks.shape[1], device=blocks.device))
    return _shaped(blocks[:, places[..., None], places[..., None, :]].flatten(0, 1), output)


def roots_of(moments: Moments, likelihood: FunctionTask) -> Tensor:
    """What `Predictive` takes. Past a few outputs to a label, their correlations are sampled."""
    output, grouping = moments.output, likelihood.grouping(moments.output)
    if few_together(likelihood, output) and moments.roots is not None:
        if not isinstance(moments, FollowedMoments):
            return moments.roots
        found = _from_blocks(moments, grouping)
        return moments.roots if found is None else found
    if (variance := moments.variance) is None or grouping.size > 1:
        require_spread(moments.samples)
        if (deviations := moments.deviations) is None:
            raise FastlinError(
                f"`task` takes {grouping.size:,} outputs together, which needs their samples. Pass "
                "keep_samples=True, or predict fewer inputs at a time."
            )
        if grouping.size > 1:
            roots = deviations.movedim(0, -1) / (len(deviations) - (variance is None)) ** 0.5
            if variance is None or likelihood.classifies:  # a softmax needs their differences
                return roots
            return torch.nn.functional.normalize(roots, dim=-1, eps=1e-37) * _std(variance)
        variance = deviations.var(0)
    return _std(variance)


def _std(variance: Tensor) -> Tensor:
    return variance.clamp_min(1e-37).sqrt()[..., None]
