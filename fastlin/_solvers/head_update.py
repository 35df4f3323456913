"""Adding data to a last layer that is resampled, or whose outputs' rows differ."""

from dataclasses import replace

from .._forms import Form, PerOutput, Spectral, Subspace
from .._forms.subspace import LastLayer
from .._planner import Workload
from .._runtime.errors import FastlinError
from . import head
from .accumulator import Settings, Solution
from .head_rows import NotPlainFeatures
from .state import TaskJacobian, divide
from .update import updated


def with_data(
    form: Form, J: TaskJacobian, workload: Workload, settings: Settings, batches: int
) -> Solution:
    """Return what `updated` does, unless the new data are more than a head's plain features."""
    earlier, subspace = form.distribution, form.subspace
    if isinstance(earlier, Spectral) and isinstance(subspace, LastLayer):
        first = J.first(replace(workload, purpose="rows")).jacobian
        plain, term = first.feature_matrix is not None, first.head_term
        own = term is not None and term.head == subspace.head
        del first, term
        if own and not plain:
            return _extended(earlier, subspace, J, workload, settings, batches)
    return updated(earlier, subspace, J, workload, settings, batches)


@updated.register(PerOutput)
def _extended(
    earlier: Spectral | PerOutput,
    subspace: Subspace,
    J: TaskJacobian,
    workload: Workload,
    settings: Settings,
    batches: int,
) -> Solution:
    workload = divide(J, replace(workload, purpose="rows"), may_split_columns=False)
    try:
        return head.extended(Form(subspace, earlier), J, workload, settings)
    except NotPlainFeatures:
        raise FastlinError(
            "Cannot update: on the new data, the model's last layer or what follows it is not as "
            "it was in the fit. Fit again on all the data."
        ) from None
