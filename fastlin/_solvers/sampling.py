"""What SGD and Projection share: samples drawn from the prior, and then fitted batch by batch."""

from dataclasses import replace

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Form, Samples, Scales
from .._operators import Block
from .._planner import Workload
from .._runtime.memory import allocate, format_bytes, require
from . import health, scales
from .checkpoint import Checkpoint
from .driver import Run
from .scales import Prior
from .state import Residual, State, TaskJacobian, new_offsets

#: In a fit of more steps, linearising the first batch once more is too small a share to spend
#: memory on. So it is for a Jacobian of fewer bytes.
_FEW_STEPS, _COSTLY_FROM = 32, 1 << 26


class SamplingRun(Run[Form]):
    """A run whose state is T samples. A subclass sets `epochs` and `tolerance`, then calls this."""

    def __init__(
        self,
        name: str,
        J: TaskJacobian,
        prior: Prior,
        workload: Workload,
        checkpoint: Checkpoint | None,
        mean: bool = False,
    ) -> None:
        """Restore the state or draw it. With `mean`, the samples have one more row after them."""
        self._name, self._J, self._prior, self._workload = name, J, prior, workload
        J.keep(workload, self.epochs + mean)
        self._rows = new_offsets(J, mean)
        offsets = self._rows[: len(J.shard.rows)]
        saved = checkpoint.restore(name, offsets, J) if checkpoint else None
        self._scales = saved.scales if saved else scales.measure(prior, J, workload, offsets)
        if self._scales.noise_std and self.epochs > 1:
            self._reserve_noise()
        self._kept_first = None if saved else self._copy_of_first()
        self.state = saved or self._drawn(offsets)

    def _noise_per_row(self) -> int:
        """How many noise variables are kept for each row of the data."""
        return self._workload.vectors + len(self._rows) - len(self._J.shard.rows)

    def _reserve_noise(self) -> None:
        J, workload = self._J, self._workload
        rows = J.first(workload).jacobian.n_rows * (J.count or 1)
        needed = self._noise_per_row() * rows * J.dtype.itemsize
        remedy = "Use epochs=1, noise_std=0 or fewer samples, or raise `memory`"
        require(needed, workload.budget, "The noise on the training outputs", remedy)
        self._workload = workload.less(needed)
        if not J.repeats:
            J.log.add("Data", "each epoch replays the first, as the noise belongs to examples")
            J.require_repeats(
                "With noise, every epoch must see the same batches, and this data does not repeat "
                "batch {}. Turn off its persistent workers or its own random numbers, and keep "
                "other threads from the global generators; or use epochs=1 or noise_std=0."
            )

    def _copy_of_first(self) -> Block | None:
        """The first batch's block for the last probe, where a short fit has memory to spare.

        Its rows are in bfloat16. That adds about a millionth of the prior's variance to a probe,
        which would hide a collapse, so it is not for data that could determine the parameters.
        """
        J = self._J
        if J.cache is not None or J.shard.ranks.size > 1 or J.device.type != "cpu":
            return None
        if J.rounding != torch.finfo(torch.float32).eps:
            return None
        if not 0 < (J.count or 0) * self.epochs <= _FEW_STEPS:
            return None
        block = J.first(self._workload)
        jacobian, rows = block.jacobian, block.jacobian.rows
        if jacobian.nbytes < _COSTLY_FROM or jacobian.is_swept or jacobian.holds_nodes:
            return None
        size = jacobian.nbytes - (rows.nbytes // 2 if rows else 0)
        if 4 * size > self._workload.budget or health.is_determined(block, J):
            return None
        self._workload = self._workload.less(size)
        J.log.add("Solver", f"{format_bytes(size)} keep the first batch for the last checks")
        if rows is not None:
            narrow = allocate(tuple(rows.matrix.shape), torch.bfloat16, J.device, zero=False)
            rows = rows._replace(matrix=narrow.copy_(rows.matrix))
        return Block(replace(jacobian, rows=rows), block.bounds, block.target)

    def _first(self) -> Block:
        """The first batch's block, for the checks at the end."""
        return self._kept_first or self._J.first(self._workload)

    def _drawn(self, offsets: Tensor) -> State:
        """A state at the start, with this rank's `offsets` filled from the prior."""
        shard = self._J.shard
        corner = shard.rows.start, shard.columns(self._J.n_params).start
        kernels.fill_normal(offsets, self._prior.seed, self._scales.prior_std, *corner)
        start = self._probe(offsets, self._J.first(self._workload))
        return State(self._name, offsets, shard, self._scales, start)

    def _probe(self, offsets: Tensor, first: Block | None = None) -> Residual:
        residual = self._J.shard.all_samples((first or self._first()).residual(offsets))
        return Residual.of(residual, float(residual.square().mean()))

    def _form(self, end: Residual, result: Scales, *, centred: bool) -> Samples:
        """The samples as a form, with a warning if `end`, their residual, casts doubt on them."""
        J, prior = self._J, self._prior
        scales.report(prior, self._scales, J)
        health.warn_if_doubtful(self.state, end, J, self._first(), self.tolerance)
        scales.check_typical(prior, self._scales.noise_std, J)
        return Samples(**scales.form_fields(J, prior, result), offsets=self._rows, centred=centred)
