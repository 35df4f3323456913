"""Novelty: the share of the prior's variance that the training data leave at an input."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._forms import Form, Hashed
from .._runtime.scratch import at_once
from .._solvers.accumulator import spectral_of
from .by_class import ClassSums, ClassTables, augmented, sharpened, unit

#: Where both are known, the last layer's part in the geometric mean of the two novelties.
_HEAD_WEIGHT = 0.25
#: Entries of the classes' directions that are gathered at once.
_GATHERED = 1 << 21


class ByClass(NamedTuple):
    """A last layer's part. The `tables` give scores, and an update goes on from the `sums`."""

    #: The prior, whose subspace maps the features to the rows' columns.
    pooled: Form
    sums: ClassSums
    tables: ClassTables

    def rows(self, features: Tensor) -> Tensor:
        return unit(self.pooled.subspace.project_rows(sharpened(augmented(features))))

    @property
    def rows_at_once(self) -> int:
        classes, rank, width = self.tables.bases.shape
        each = 2 * width * (2 if self.tables.by_class else rank) + classes
        most = _GATHERED * (1 if self.tables.bases.is_cpu else 32)
        subspace = self.pooled.subspace
        each += subspace.matrix.held * 3 if isinstance(subspace, Hashed) else 0
        return at_once(max(1, most // each), 2 * each * self.tables.bases.itemsize)


@dataclass(frozen=True)
class Novelty:
    """The posteriors of a last layer's features, of the hashed gradients, or of both."""

    by_class: ByClass | None
    whole: Form | None

    @property
    def rows_at_once(self) -> int:
        return self.by_class.rows_at_once if self.by_class else 1 << 20

    def of_sketches(self, sketches: Tensor) -> Tensor | None:
        """The novelty of whole gradients, (N,), or None if the guard has none."""
        if self.whole is None:
            return None
        left = spectral_of(self.whole).spectrum.variance(sketches, self.whole.scales.ridge)
        length = sketches.square().sum(1)
        return (left / length).masked_fill(length == 0, 1)

    def of_rows(self, features: Tensor, classes: Tensor, whole: Tensor | None) -> Tensor:
        """The novelty of M positions, given `of_sketches` for each one's example."""
        if (by_class := self.by_class) is None:
            assert whole is not None
            return whole.clamp_max(1)
        own = by_class.tables.novelty(by_class.rows(features), classes)
        own = own if whole is None else own**_HEAD_WEIGHT * whole ** (1 - _HEAD_WEIGHT)
        return by_class.tables.raised(own.clamp_max(1), features)

    def for_scoring(self) -> "Novelty":
        """Return it without the sums of the training data, which only an update needs."""
        if (by_class := self.by_class) is None:
            return self
        nothing = torch.empty(0, dtype=torch.float64, device="cpu")
        return replace(self, by_class=by_class._replace(sums=ClassSums(*[nothing] * 5)))

    def to(self, device: torch.device) -> "Novelty":
        by_class = self.by_class and self.by_class._replace(tables=self.by_class.tables.to(device))
        return replace(self, by_class=by_class, whole=self.whole and self.whole.to(device))
