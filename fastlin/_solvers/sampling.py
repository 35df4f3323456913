"""What SGD and Projection share: samples drawn from the prior, and then fitted batch by batch."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from .. import _kernels as kernels
from .._forms import Empirical, Form, Full, Scales, Subspace
from .._planner import Workload
from .._runtime.memory import allocate_padded, require
from . import health, scales
from .checkpoint import Checkpoint
from .driver import Run, Solver
from .scales import Prior
from .state import Residual, State, TaskJacobian

S = TypeVar("S", bound=Solver)


@dataclass(eq=False, repr=False)
class SamplingRun(Run[Form], Generic[S]):
    """A run whose state is T samples."""

    _solver: S
    _J: TaskJacobian
    _prior: Prior
    _workload: Workload
    _checkpoint: Checkpoint | None

    def __post_init__(self) -> None:
        """Set `epochs` and `tolerance`, take the state's memory from the workload, and `_begin`."""

    def _begin(self, name: str, noise_per_row: int, mean: bool = False) -> None:
        """Restore the state or draw it. With `mean`, the samples have one more row after them.

        `noise_per_row` noise variables are kept for each row of the data.
        """
        self._name, J, workload = name, self._J, self._workload
        J.keep(workload, self.epochs + mean)
        shape = len(J.shard.rows) + mean, len(J.shard.columns(J.n_params))
        self._rows = allocate_padded(shape, J.dtype, J.device, zero=False)
        offsets = self._rows[: len(J.shard.rows)]
        saved = self._checkpoint.restore(name, offsets, J) if self._checkpoint else None
        self._scales = saved.scales if saved else scales.measure(self._prior, J, workload, offsets)
        if self._scales.noise_std and self.epochs > 1:
            self._reserve_noise(noise_per_row)
        self.state = saved or self._drawn(offsets)

    def _reserve_noise(self, per_row: int) -> None:
        J, workload = self._J, self._workload
        needed = per_row * J.first(workload).jacobian.n_rows * (J.count or 1) * J.dtype.itemsize
        remedy = "Use epochs=1, noise_std=0 or fewer samples, or raise `memory`"
        require(needed, workload.budget, "The noise on the training outputs", remedy)
        self._workload = workload.less(needed)
        if not J.repeats:
            J.log.add("Data", "each epoch replays the first, for its noise", same_order=True)
            J.require_repeats(
                "With noise, every epoch must see the same batches, and this data does not repeat "
                "batch {}. Turn off its persistent workers or its own random numbers, and keep "
                "other threads from the global generators; or use epochs=1 or noise_std=0."
            )

    def _drawn(self, offsets: Tensor) -> State:
        """A state at the start, with this rank's `offsets` filled from the prior."""
        shard = self._J.shard
        corner = shard.rows.start, shard.columns(self._J.n_params).start
        kernels.fill_normal(offsets, self._prior.seed, self._scales.prior_std, *corner)
        return State(self._name, offsets, shard, self._scales, self._probe(offsets))

    def _probe(self, offsets: Tensor) -> Residual:
        residual = self._J.shard.all_samples(self._J.first(self._workload).residual(offsets))
        return Residual.of(residual, float(residual.square().mean()))

    def _form(self, end: Residual, result: Scales, *, centred: bool) -> Form:
        """The samples as a form, with a warning if `end`, their residual, casts doubt on them."""
        J, prior = self._J, self._prior
        scales.report(prior, self._scales, J)
        health.warn_if_doubtful(self.state, end, J, J.first(self._workload), self.tolerance)
        scales.check_typical(prior, self._scales.noise_std, J)
        fields = scales.distribution_fields(J, prior, result, J.n_params)
        return Form(self._subspace(), Empirical(**fields, offsets=self._rows, centred=centred))

    def _subspace(self) -> Subspace:
        return Full(self._J.n_params)
