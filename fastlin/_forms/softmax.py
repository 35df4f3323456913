"""The Laplace posterior of a last layer under a softmax, with a small spectrum for each class.

A softmax cannot see what is added to every class's weights, so that common part keeps the prior.
The rest is taken as independent classes, each with its own block of the Gauss-Newton matrix, less
their mean. With two classes that is exact.

With more, those blocks overstate what the data say about a group of classes that the network never
confuses with the rest. A Kronecker model, of the classes' confusions times the blocks' mean
spectrum, shows how much of the prior such groups keep. That is added to the common part.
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
from .._runtime.files import Json, Placed, Tensors
from .._runtime.log import eigh
from .._runtime.memory import require_free
from .distribution import Distribution, Factor, prior_draws
from .per_output import PerOutput

#: What subtraction leaves of a variance is at least this many rounding units of the prior's.
_ROUNDINGS = 16
#: A group counts if it adds this share of a class's own variance.
_LEAST_ADDED = 0.05


@dataclass(frozen=True, kw_only=True)
class _Apart(PerOutput):
    """The independent classes. They may be so many that a variance must take only one product."""

    def _plain(self, jacobian: Jacobian) -> Features | None:
        term = jacobian.features
        return term if term and term.head == self.head else None

    def _own_variances(self, features: Tensor) -> Tensor:
        """Each class's variance, (M, K)."""
        if self.later:
            return torch.cat([some.square().sum(2) for some in self.class_roots(features)]).T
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
    """K independent classes less their mean, plus common parts in proportion to the prior."""

    couples_classes = True

    #: For each two classes, the sum of p p' times the features' squared norm. (K, K), in float64.
    confusions: Tensor

    def __str__(self) -> str:
        return f"Laplace for each class, of {self.labels:,} rows"

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"solver": "by class"}

    def freedom(self, ridge: float) -> float:
        apart = super().freedom(ridge) * (1 - 1 / self.head.classes)
        if self.head.classes == 2:
            return apart
        spectrum, own, coupled, _ = self._kronecker
        counts = [(1 - ridge / (v[:, None] * spectrum + ridge)).sum() for v in (own, coupled)]
        return apart * min(1.0, float(counts[1] / counts[0]) / (1 - 1 / self.head.classes))

    @cached_property
    def _kronecker(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean spectrum, of sum 1; the blocks' traces; the coupled classes' eigenpairs."""
        own, links = self.diagonals.sum(1), self.confusions.clone().fill_diagonal_(0)
        coupled = links.sum(1).diag() - links
        scale = own.sum() / (1 + (len(own) - 1) ** -2) / coupled.trace().clamp_min(1e-300)
        values, vectors = eigh(coupled * scale)
        return self.diagonals.sum(0) / own.sum(), own, values.clamp_min(0), vectors

    @cached_property
    def _common(self) -> Tensor:
        """A root, (K, G), of the classes' covariance in the common parts. The first is of all."""
        classes, ridge = self.head.classes, self.scales.ridge
        root = self.eigenvalues.new_full((classes, 1), classes**-0.5)
        if classes > 2:
            spectrum, own, values, vectors = self._kronecker
            # A group's few confusions lie in few rows, so they span less than the model has it.
            shares = values / (own @ vectors.square()).clamp_min(1e-300)
            values = values * shares.clamp_max(1).sqrt()
            apart, coupled = (
                ridge / (v[:, None] * spectrum + ridge) @ spectrum for v in (own, values)
            )
            lacking = vectors * coupled @ vectors.T - apart.diag()
            lacking -= lacking.mean(0)
            added, groups = eigh(lacking - lacking.mean(1, True))
            large = added > _LEAST_ADDED * apart.median()
            root = torch.cat((root, groups[:, large] * added[large].sqrt()), 1)
        with torch.inference_mode(False):
            return (root * self.scales.prior_std).to(self.bases).clone()

    @cached_property
    def _apart(self) -> _Apart:
        return _Apart(**{field.name: getattr(self, field.name) for field in fields(_Apart)})

    def for_softmax(self) -> Distribution:
        return self._apart

    def root(self, rows: Tensor) -> Tensor:
        blocks = self._blocks(rows)
        own = self._root(blocks - blocks.mean(0)).transpose(0, 1).flatten(1)
        return torch.cat((own, torch.einsum("kg,ktw->tgw", self._common, blocks).flatten(1)), 1)

    def _drawn(self) -> Iterator[Tensor]:
        # The common parts take draws of their own, which follow each sample's others.
        shape = self._common.shape[1], self.head.width
        longer = replace(self, size=self.size + shape[0] * shape[1])
        for white in prior_draws(longer, self.bases, 1.0):
            own, common = white[:, : self.size], white[:, self.size :].unflatten(1, shape)
            blocks = self._shaped(self._blocks(own))
            blocks += torch.einsum("kg,tgw->ktw", self._common, common) - blocks.mean(0)
            yield self._written(blocks, torch.empty_like(own))

    def _parts(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """Return s and t, given the classes' `own` covariances (..., K).

        Less their mean, classes c and d covary by s[c] + s[d] + t, plus `own` if they are the same.
        """
        return own / -self.head.classes, own.mean(-1, True) / self.head.classes

    def variance(self, jacobian: Jacobian) -> Tensor:
        if (term := self._plain(jacobian)) is None:
            return Distribution.variance(self, jacobian)
        own = self._own_variances(term.features)
        each, shared = self._parts(own)
        common = term.features.square().sum(1, True) * self._common.square().sum(1)
        return term.per_output(own + 2 * each + shared + common, 2)

    def class_blocks(self, jacobian: Jacobian, chosen: Tensor) -> Tensor | None:
        term = self._plain(jacobian)
        if term is None or term.height != len(chosen):
            return None
        own = self._own_variances(term.features)
        each, shared = self._parts(own)
        each, own = each.gather(1, chosen), own.gather(1, chosen)
        found = own.diag_embed() + each[:, None] + (each + shared)[..., None]
        common = (self._common @ self._common.T)[chosen[..., None], chosen[:, None]]
        found = found + common * term.features.square().sum(1)[:, None, None]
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
        each, shared = self._parts(own)
        found = own.diag_embed().add_(each[..., None, :]).add_((each + shared)[..., None])
        found.addcmul_((sets @ sets.mT)[..., None, None], self._common @ self._common.T)
        return found.transpose(2, 3).reshape(-1, size, size)

    def factor(self, jacobian: Jacobian) -> Factor:
        output, remedy = jacobian.output, "Predict fewer inputs at a time"
        require_free(6 * self.size * output.nbytes, output.device, "This covariance", remedy)
        return Distribution.factor(self, jacobian)

    def state_dict(self) -> tuple[Json, Tensors]:
        described, tensors = super().state_dict()
        return described, tensors | {"confusions": self.confusions}

    @classmethod
    def from_state_dict(
        cls, saved: Json, tensors: Tensors, placed: Placed, **fields: Any
    ) -> PerOutput:
        confusions = tensors["confusions"].clone()
        return super().from_state_dict(saved, tensors, placed, **fields, confusions=confusions)
