"""A last layer whose output is resampled, held as the features from before that."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._tape import State
from .features import Features, Head, HeadTerm
from .resampling import Resampling


class Resampled(HeadTerm):
    """`features` (N S, W) whose K outputs pass through a `resampling` to Q positions.

    The `slopes` come after that. They are (N Q, K), or (N Q, 1) if the classes share them.
    """

    def __init__(
        self,
        head: Head,
        features: Tensor,
        slopes: Tensor | None,
        positions: int,
        resampling: Resampling,
    ) -> None:
        super().__init__(head, features, slopes, positions)
        self.resampling, self._layer = resampling, Features(head, features, None, 1)
        self.examples = len(features) // resampling.inputs
        self.work += self.examples * self.classes * resampling.weights.numel()

    @property
    def height(self) -> int:
        return self.examples * len(self.resampling.slots)

    def with_features(self, head: Head, features: Tensor) -> "Resampled":
        return Resampled(head, features, self.slopes, self.positions, self.resampling)

    def weighted(self, factors: Tensor) -> "Resampled":
        each = self.by_feature(factors.reshape(1, -1))[0]
        each = each[:, :1].clone() if (each == each[:, :1]).all() else each
        slopes = each if self.slopes is None else each * self.slopes
        return Resampled(self.head, self.features, slopes, self.positions, self.resampling)

    def norms(self) -> Tensor:
        parts = [self.features] + ([] if self.slopes is None else [self.slopes])
        return torch.stack([part.reshape(self.examples, -1).norm(dim=1) for part in parts]).prod(0)

    def _mapped(self, apply: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Apply a map over positions to `values` (T, N S, K), one sample at a time."""
        planes = values.view(len(values), self.examples, -1, self.classes).transpose(1, 2)
        each = (apply(one.flatten(1)).unflatten(1, one.shape[1:]) for one in planes)
        return torch.stack([one.transpose(0, 1) for one in each]).flatten(1, 2)

    def jvp(self, state: State) -> Tensor:
        out = self._mapped(self.resampling.forward, self._layer.jvp(state))
        return self.by_output(out if self.slopes is None else out.mul_(self.slopes))

    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        g = self.by_feature(coefficients)
        g = g if self.slopes is None else g * self.slopes
        self._layer.add_vjp_(state, self._mapped(self.resampling.backward, g).flatten(1))

    def written(self, rows: Tensor | None = None) -> Features:
        """Write out the resampled features: all N Q of them, or else just these `rows`."""
        outputs, device = len(self.resampling.slots), self.features.device
        at = torch.arange(self.height, device=device) if rows is None else rows
        planes = self.features.unflatten(0, (self.examples, -1))
        features = self.resampling.picked(planes, at // outputs, at % outputs)
        term = Features(self.head, features, None, self.positions if rows is None else 1)
        if self.slopes is None:
            return term
        if self.slopes.shape[1] == 1:
            features.mul_(self.slopes[at])
            return term
        return Features(self.head, features, self.slopes[at], term.positions)

    def squares(self, roots: Callable[[Tensor], Iterable[Tensor]]) -> Tensor:
        each = [
            torch.cat([self.resampling.squares(some) for some in roots(features)]).T
            for features in self.features.split(self.resampling.inputs)
        ]
        return torch.cat(each)
