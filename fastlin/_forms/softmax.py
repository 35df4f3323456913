"""The Laplace posterior of a last layer under a softmax, with a small spectrum for each class.

A softmax cannot see what is added to every class's weights, so that common part keeps the prior.
The rest is taken as independent classes, each with its own block of the Gauss-Newton matrix, less
their mean. With two classes that is exact. With more it leaves out which classes the network
confuses with which: a gap between likely classes usually varies a little too much, and a logit by
itself too little.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian
from .._jacobian.features import Features
from .._runtime.memory import require_free
from .distribution import Distribution, Factor, prior_draws
from .per_output import PerOutput

#: What subtraction leaves of a variance is at least this many rounding units of the prior's.
_ROUNDINGS = 16


@dataclass(frozen=True, kw_only=True)
class _Apart(PerOutput):
    """The independent classes. They may be so many that a variance must take only one product."""

    def _plain(self, jacobian: Jacobian) -> Features | None:
        term = jacobian.features
        return term if term and term.head == self.head else None

    def _own_variances(self, features: Tensor) -> Tensor:
        """Each class's variance, (M, K)."""
        kept, whole = self._deviations[:, 0].square(), features.square().sum(1, True)
        found = []
        for at in self._runs(len(features) * self.bases.shape[1] // 2):
            bases = self.bases if len(self.bases) == 1 else self.bases[at]
            inside = kernels.matmul(features, bases.flatten(0, 1).T).square_()
            inside = inside.unflatten(1, (len(bases), -1))
            found.append(own := (inside * kept[at]).sum(2))
            if not self.is_whole:
                least = _ROUNDINGS * torch.finfo(whole.dtype).eps * whole
                own += (whole - inside.sum(2)).maximum(least) * self.scales.prior_std**2
        return torch.cat(found, 1)

    def variance(self, jacobian: Jacobian) -> Tensor:
        if (term := self._plain(jacobian)) is None:
            return Distribution.variance(self, jacobian)
        return term.per_output(self._own_variances(term.features), 2)


@dataclass(frozen=True, kw_only=True)
class Softmax(_Apart):
    """K independent classes less their mean, plus a common part that has the prior."""

    couples_classes = True

    def __str__(self) -> str:
        return f"Laplace for each class, of {self.labels:,} rows"

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"solver": "by class"}

    def freedom(self, ridge: float) -> float:
        return super().freedom(ridge) * (1 - 1 / self.head.classes)

    @cached_property
    def _apart(self) -> _Apart:
        return _Apart(**{field.name: getattr(self, field.name) for field in fields(self)})

    def for_softmax(self) -> Distribution:
        return self._apart

    def root(self, rows: Tensor) -> Tensor:
        common = (blocks := self._blocks(rows)).mean(0)
        own = self._root(blocks - common).transpose(0, 1).flatten(1)
        return torch.cat((own, common * (self.scales.prior_std * len(blocks) ** 0.5)), 1)

    def _drawn(self) -> Iterator[Tensor]:
        # The common part takes draws of its own, which follow each sample's others.
        classes, width = self.head.classes, self.head.width
        for white in prior_draws(replace(self, size=self.size + width), self.bases, 1.0):
            own, common = white[:, : self.size], white[:, self.size :]
            blocks = self._root(self._blocks(own), symmetric=True)
            blocks += common * (self.scales.prior_std / classes**0.5) - blocks.mean(0)
            yield self._written(blocks, torch.empty_like(own))

    def _parts(self, own: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Return s and t, given the classes' `own` covariances (..., K) and the `prior`'s.

        Classes c and d then covary by s[c] + s[d] + t, plus `own` if they are the same.
        """
        shared = own.mean(-1, True) + prior * self.scales.prior_std**2
        return own / -self.head.classes, shared / self.head.classes

    def variance(self, jacobian: Jacobian) -> Tensor:
        if (term := self._plain(jacobian)) is None:
            return Distribution.variance(self, jacobian)
        own = self._own_variances(term.features)
        each, shared = self._parts(own, term.features.square().sum(1, True))
        return term.per_output(own + 2 * each + shared, 2)

    def class_blocks(self, jacobian: Jacobian, chosen: Tensor) -> Tensor | None:
        term = self._plain(jacobian)
        if term is None or term.height != len(chosen):
            return None
        own = self._own_variances(term.features)
        each, shared = self._parts(own, term.features.square().sum(1, True))
        each, own = each.gather(1, chosen), own.gather(1, chosen)
        found = own.diag_embed() + each[:, None] + (each + shared)[..., None]
        if term.slopes is not None:
            slopes = term.slopes.expand(-1, term.classes).gather(1, chosen)
            found *= slopes[:, None] * slopes[..., None]
        return found

    def covariances(self, parts: Sequence[Jacobian], size: int) -> Tensor | None:
        terms, classes = [*map(self._plain, parts)], self.head.classes
        plain = [t.features for t in terms if t and t.slopes is None and t.positions == 1]
        if len(plain) < len(terms) or size % classes:
            return None
        sets = (features := torch.cat(plain)).unflatten(0, (-1, size // classes))
        roots = (some.unflatten(1, sets.shape[:2]) for some in self.class_roots(features))
        own = torch.cat([some @ some.mT for some in roots]).movedim(0, -1)
        each, shared = self._parts(own, (sets @ sets.mT)[..., None])
        found = own.diag_embed().add_(each[..., None, :]).add_((each + shared)[..., None])
        return found.transpose(2, 3).reshape(-1, size, size)

    def factor(self, jacobian: Jacobian) -> Factor:
        output, remedy = jacobian.output, "Predict fewer inputs at a time"
        require_free(4 * self.size * output.nbytes, output.device, "This covariance", remedy)
        return Distribution.factor(self, jacobian)
