"""A distribution that is held as its samples, as `SGD` and `Projection` leave it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._runtime.errors import FastlinError
from .._runtime.files import Json, Placed, Tensors
from .._runtime.memory import padded
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import at_once
from .distribution import Distribution, stacked


def require_spread(samples: int) -> None:
    if samples < 2:
        raise FastlinError(
            "A variance needs at least 2 samples, and this posterior has 1. Refit with samples=10."
        )


@dataclass(frozen=True, kw_only=True)
class Empirical(Distribution):
    """`offsets` has a row for each of this rank's samples.

    If they are `centred` and there are targets, the mean is a further, last row. The two share a
    buffer, so that one sweep serves both.
    """

    exact: ClassVar[bool] = False

    offsets: Tensor
    #: The factor that calibration has put on the deviations. `offsets` does not include it.
    spread: float = 1.0

    def _mean_of(self, rows: Tensor) -> Tensor | None:
        """The mean of `rows` that are the offsets, or a linear function of each."""
        if self.centred:
            return rows[-1] if self.has_targets else None
        return rows.mean(0) * (1 if self.has_targets else self.spread)

    def mean(self) -> Tensor | None:
        return self._mean_of(self.offsets)

    def draws(self) -> Iterator[Tensor]:
        samples = self.offsets[: len(self.shard.rows)]
        if self.spread == 1:
            return iter([samples])
        return (s * self.spread for s in samples.split(at_once(len(samples), samples[0].nbytes)))

    def root(self, rows: Tensor) -> Tensor:
        require_spread(count := self.shard.samples)
        found = rows @ self.offsets[:count].T
        return (found - found.mean(1, keepdim=True)) * (self.spread / (count - 1) ** 0.5)

    def pushed(self, push: Callable[[Tensor], Iterable[Tensor]]) -> tuple[Tensor | None, Tensor]:
        found = self.shard.all_samples(stacked(push(self.offsets), len(self.offsets)))
        shift, deviations = self._mean_of(found), found[: self.shard.samples]
        if not self.centred:
            deviations -= deviations.mean(0)
        return shift if shift is None else shift.clone(), deviations.mul_(self.spread)

    def redrawn(self, count: int, seed: int) -> "Empirical":
        require_spread(held := self.shard.samples)
        mixing = torch.randn(
            count, held, generator=torch.Generator().manual_seed(seed), device="cpu"
        )
        samples, mean = self.offsets[:held], self.mean()
        drawn = mixing.to(samples) / (held - 1) ** 0.5 @ (samples - samples.mean(0))
        offsets = torch.cat((drawn, mean[None])) if mean is not None and self.has_targets else drawn
        return replace(self, shard=Shard(Ranks(), count), offsets=offsets, centred=True)

    def rescaled(self, factor: float, noise_std: float) -> "Empirical":
        return replace(super().rescaled(factor, noise_std), spread=factor)

    def to(self, device: torch.device) -> "Empirical":
        offsets = padded(self.offsets, device)
        return self if offsets is self.offsets else replace(self, offsets=offsets)

    def state_dict(self) -> tuple[Json, Tensors]:
        return {"spread": self.spread}, {"offsets": self.shard.whole(self.offsets, self.size)}

    @classmethod
    def from_state_dict(
        cls, saved: Json, tensors: Tensors, placed: Placed, **fields: Any
    ) -> "Empirical":
        offsets = placed(fields["shard"].part(tensors["offsets"]))
        return cls(**fields, offsets=offsets, spread=saved["spread"])
