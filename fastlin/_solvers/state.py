"""Where an iterative solver stands, the memory that it takes, and each rank's share of it.

Observation noise is one more unknown for each row of the data. A sample of the noisy posterior is
the nearest solution of J D + u = r to a draw of the prior and of u ~ N(0, noise_std^2), with
distance in units of each one's spread. That system always has a solution, so a solver that takes
one batch at a time converges to it exactly.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Scales
from .._likelihood import Likelihood, TaskLikelihood
from .._operators import DatasetJacobian
from .._planner import Workload
from .._runtime.memory import allocate_padded, require
from .._runtime.ranks import Shard, Split

#: The Jacobian for any likelihood, and that of one of `fit`'s tasks.
AnyJacobian = DatasetJacobian[Likelihood]
TaskJacobian = DatasetJacobian[TaskLikelihood]

#: The random stream of the noise variables. The prior is drawn from stream 0.
_NOISE_STREAM = 1
_SPLITS = {
    "samples": "each takes every batch, for its share of the samples",
    "features": "each runs the backbone on some of the batches, and has a share of the samples",
    "columns": "each writes the rows of some of the batches, and has a share of the columns",
}


class Residual(NamedTuple):
    """J D - r on the first batch: its mean square, and the part that varies between samples."""

    mean_square: float
    variance: float

    @classmethod
    def of(cls, residual: Tensor, level: float) -> "Residual":
        """From a row for each sample. One sample has no variance, so `level` stands in."""
        return cls(level, float(residual.var(0).mean()) if len(residual) > 1 else level)


@dataclass
class State:
    """All that is needed to go on from batch `batch` of epoch `epoch`."""

    solver: str
    #: This rank's share of the samples, (T, P). On an accelerator its rows are padded apart.
    offsets: Tensor
    shard: Shard
    scales: Scales
    #: The residual of the prior's draws.
    start: Residual = field(default=Residual(0.0, 0.0))
    lr: float = 0.0
    momentum: float = 0.0
    #: The velocity times the momentum, (T, P). None stands for zero.
    velocity: Tensor | None = None
    epoch: int = 0
    batch: int = 0
    steps: int = 0
    #: The mean square residual in each finished epoch, each batch's taken just before its step.
    residuals: list[float] = field(default_factory=list)
    #: The sum of squared residuals so far in this epoch, and how many there were.
    squares: float = 0.0
    count: int = 0
    #: Each batch's noise variables, and how many rows of the data they have been drawn for.
    noise: list[Tensor] = field(default_factory=list)
    rows: int = 0
    #: Whatever else the solver keeps, each with P columns.
    extra: dict[str, Tensor] = field(default_factory=dict)
    #: For a solver that holds no samples, what a checkpoint saves of the first rank's.
    sums: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def without_samples(cls, solver: str, J: AnyJacobian) -> "State":
        offsets = torch.empty(J.shard.samples, 0, dtype=J.dtype, device=J.device)
        return cls(solver, offsets, J.shard, Scales(0.0, 0.0))

    @property
    def prior_residual(self) -> float:
        """The first batch's mean square residual before any step, with the noise's."""
        return self.start.mean_square + self.scales.noise_std**2

    def reached(self, tolerance: float | None) -> bool:
        """Whether the last epoch's residual was at most `tolerance` times the prior's."""
        if tolerance is None or not self.residuals:
            return False
        return self.residuals[-1] <= tolerance * self.prior_residual

    def ensure_velocity(self) -> Tensor:
        if self.velocity is None:
            like = self.offsets
            self.velocity = allocate_padded(like.shape, like.dtype, like.device, zero=True)
        return self.velocity

    def batch_noise(self, n_rows: int, seed: int, shape: tuple[int, int], keep: bool) -> Tensor:
        """The present batch's noise variables, of `shape`. Beyond (T, n_rows), they start at 0."""
        if self.epoch:
            return self.noise[self.batch]
        noise, key = self.offsets.new_zeros(shape), (self.shard.rows.start, self.rows)
        drawn = noise[: len(self.offsets), :n_rows]
        kernels.fill_normal(drawn, seed, self.scales.noise_std, *key, _NOISE_STREAM)
        self.rows += n_rows
        self.noise += [noise] * keep
        return noise


def precise(t: Tensor) -> Tensor:
    """`t` in float64, on devices that have it."""
    return t if t.is_mps else t.to(torch.float64)


def reserve(J: AnyJacobian, workload: Workload, states: float, spare: int = 0) -> Workload:
    """`workload`, less the memory for `states` arrays like the offsets and `spare` further rows."""
    if not J.n_params:  # the last layer is found by the first batch
        J.first(workload)
    entries = (states * workload.vectors + spare) * len(J.shard.columns(J.n_params))
    needed = int(entries) * J.dtype.itemsize
    what = f"The state of {J.shard.samples} samples of {J.n_params:,} parameters"
    remedy = f"Use fewer samples or parameters{' or momentum=0' * (states > 1)}, or raise `memory`"
    require(needed, workload.budget, what, remedy)
    return workload.less(needed)


def divide(J: AnyJacobian, workload: Workload, *, may_split_columns: bool) -> Workload:
    """Settle how several ranks share the work. Returns the workload of each."""
    if (ranks := J.shard.ranks.size) == 1:
        return workload
    left = reserve(J, workload, 1 / ranks)
    first = J.first(left).jacobian
    split: Split = "features" if first.features else "samples"
    if may_split_columns and not J.last_layer and 2 * first.fused.width >= J.n_params:
        # Half of what the state leaves is for the rows that arrive.
        split, workload = "columns", replace(workload.less(left.budget // 2), purpose="rows")
    J.divide(replace(J.shard, split=split))
    J.log.add("Ranks", f"{ranks}: {_SPLITS[split]}", split=split)
    return replace(workload, vectors=J.shard.most_rows)
