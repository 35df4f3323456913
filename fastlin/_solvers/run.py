"""Where an iterative solver stands."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._memory import allocate
from .._ranks import WHOLE, Shard


@dataclass
class Run:
    """All that is needed to go on from batch `batch` of epoch `epoch`.

    `carry` is the velocity times the momentum; None stands for zero. `start` is the mean square
    residual of the prior on the first batch, and its part that varies between samples.
    """

    offsets: Tensor
    lr: float
    momentum: float
    start: tuple[float, float] = (0.0, 0.0)
    solver: str = "SGD"
    #: prior_std and noise_std.
    scales: tuple[float, float] = (0.0, 0.0)
    shard: Shard = WHOLE
    carry: Tensor | None = None
    epoch: int = 0
    batch: int = 0
    steps: int = 0
    #: The mean square residual in each finished epoch, each batch's taken just before its step.
    residuals: list[float] = field(default_factory=list)
    #: The sum of squared residuals so far in this epoch, and how many there were.
    squares: float = 0.0
    count: int = 0
    #: Each batch's share of the noise, and how many rows of the data it has been drawn for.
    slack: list[Tensor] = field(default_factory=list)
    rows: int = 0
    #: Whatever else the solver keeps.
    extra: dict[str, Tensor] = field(default_factory=dict)

    @property
    def samples(self) -> int:
        """On all the ranks."""
        return self.shard.count(self.offsets)

    def carried(self) -> Tensor:
        if self.carry is None:
            like = self.offsets
            self.carry = allocate(tuple(like.shape), like.dtype, like.device, zero=True)
        return self.carry


def precise(t: Tensor) -> Tensor:
    """In float64, for the small problems inside a block, on devices that have it."""
    return t if t.is_mps else t.to(torch.float64)
