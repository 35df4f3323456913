"""What a pass over the data shows of the labels and the outputs, from which scales are chosen."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .._data import Batch, Batches, Keys, example_keys, is_sliceable
from .._data.weights import broadcast
from .._jacobian import OutputInfo
from .._runtime.ranks import Ranks
from .example_weights import WeightSums
from .named import aligned
from .outliers import Outliers
from .output_range import OutputRange
from .tasks import TaskLikelihood, Weights, read_ahead

#: The examples that are hashed, so that calibration can leave out those that it meets again.
_MOST_KEYS = 1 << 18
#: The most examples and labels that are counted at once, of data that came whole.
_EXAMPLES, _LABELS = 1 << 10, 1 << 15


def _wide(values: Tensor) -> Tensor:
    return (values.cpu() if values.is_mps else values).double()


class LabelStatistics:
    """Sums over the observed labels of the first pass, each counted once, left on their device."""

    def __init__(self, ahead: Iterable[Batch], standing_for: int | None = None) -> None:
        """`ahead` are the batches whose labels can be read before the pass.

        They may be larger ones that are `standing_for` that many of the pass's.
        """
        #: How many batches' residuals have been added.
        self.batches = 0
        self._next_labels = self._hashed = 0
        self._keys: list[Keys] = []
        self._residuals: Tensor | int = 0
        self._squares: Tensor | float = 0.0
        # The weights, the weighted labels and squares, and the squared weights, summed for all
        # outputs and for each.
        self._pooled: Tensor | None = None
        self._each: Tensor | None = None
        #: The sums of the batches that only this rank has read, until they are gathered.
        self._own: LabelStatistics | None = None
        for batch in ahead:
            self.add_labels(batch)
        self._next_labels = standing_for or self._next_labels

    def add_labels(self, batch: Batch) -> None:
        if batch.number == self._next_labels:
            self._next_labels += self._count(batch, self._hashed)

    def add_own(self, batch: Batch) -> None:
        """Count the labels of a batch that no other rank has. They show after `gather`."""
        if batch.number >= self._next_labels:
            own = self._own = self._own or LabelStatistics(())
            own._count(batch, batch.places[0] if batch.places else own._hashed)

    def gather(self, ranks: Ranks, batches: int) -> None:
        """After a pass of this many `batches`, add what every rank has counted on its own."""
        own, sent, self._own, self._next_labels = self._own, [], None, batches
        if own is not None and own._pooled is not None:
            keys = np.concatenate([np.empty(0, np.uint64), *own._keys]).view(np.int64)
            sent.append((torch.from_numpy(keys), own._pooled, own._each))
        for hashes, pooled, each in ranks.interleaved(sent):
            self._keys.append(hashes.cpu().numpy().view(np.uint64))
            self._hashed += len(hashes)
            self._add_sums(pooled, each)

    def _count(self, batch: Batch, hashed: int) -> bool:
        """Count a batch that follows this many `hashed` examples. Returns whether it has labels."""
        if batch.labels is None or not batch.labels.numel():
            return False
        if hashed < _MOST_KEYS and is_sliceable(batch):
            self._keys.append(example_keys(batch))
            self._hashed += len(batch.labels)
        labels = torch.atleast_1d(batch.labels.detach())
        labels = _wide(labels).reshape(len(labels), -1)
        counted = torch.ones_like(labels)
        if batch.weights is not None:
            counted *= (
                broadcast(batch, batch.labels.shape, of_labels=True).reshape_as(labels).to(labels)
            )
        if batch.masked is not None:
            counted.masked_fill_(batch.masked.to(labels.device).reshape(labels.shape), 0)
        weighted = counted * labels
        sums = torch.stack([t.sum(0) for t in (counted, weighted, weighted * labels, counted**2)])
        self._add_sums(sums.sum(1, keepdim=True), sums)
        return True

    def _add_sums(self, pooled: Tensor, each: Tensor | None) -> None:
        if self._pooled is None:
            self._pooled, self._each = pooled, each
            return
        self._pooled = self._pooled.to(pooled.device) + pooled  # batches need not share a device
        if each is None or self._each is None or self._each.shape != each.shape:
            self._each = None
        else:
            self._each = self._each.to(each.device) + each

    def add(self, batch: Batch, residual: Tensor, observed: Tensor | None) -> None:
        """`residual` is zero where it is not `observed`."""
        if batch.number == self.batches:
            count = len(residual) if observed is None else observed.sum()
            self.batches, self._residuals = self.batches + 1, self._residuals + count
            self._squares = self._squares + _wide(residual.square().sum())

    def _distinct(self) -> np.ndarray:
        return np.unique(np.concatenate([np.empty(0, np.uint64), *self._keys]).view(np.int64))

    def keys(self) -> Tensor | None:
        """Return the examples' hashes, sorted. None if most repeat, as new data will then too."""
        distinct = self._distinct()
        return torch.from_numpy(distinct) if 4 * len(distinct) > self._hashed else None

    def keys_with(self, earlier: Tensor) -> Tensor:
        """Return the sorted hashes of `earlier` examples, and of these while there is room."""
        known, new = earlier.numpy(), self._distinct()
        new = new[known[np.searchsorted(known, new).clip(max=len(known) - 1)] != new]
        new = new[: max(0, 2 * _MOST_KEYS - len(known))]
        return torch.from_numpy(np.insert(known, np.searchsorted(known, new), new))

    def spread(self) -> float:
        """The labels' standard deviation about each output's mean."""
        if (sums := self._pooled if self._each is None else self._each) is None:
            return 0.0
        count, total, squares, own = sums.cpu()
        spread, freedom = squares - total**2 / count, count - own / count
        variances = (spread / freedom).where((spread > 1e-13 * squares) & (freedom > 0), 0)
        deviation = float(variances[count > 0].mean()) ** 0.5
        return deviation if math.isfinite(deviation) else 0.0

    def misfit(self) -> float:
        """The network's mean square residual."""
        return float(self._squares) / max(1, int(self._residuals))


class Tally:
    """The running sums of a fit or an update, which its frozen `likelihood` does not keep."""

    def __init__(self, likelihood: TaskLikelihood, batches: Batches) -> None:
        self._likelihood = likelihood
        #: Whether a classifier's outputs are logits, as far as they have been seen.
        self.range = OutputRange()
        self.restart(batches)

    def restart(self, batches: Batches) -> None:
        """Forget what has been counted, before a first pass over `batches`."""
        ahead, whole = read_ahead(batches) if self._likelihood.has_targets else (), batches.whole
        standing_for = None
        if ahead and whole is not None and whole.labels is not None and whole.labels.numel():
            step = max(batches.size, min(_EXAMPLES, _LABELS // whole.labels[0].numel()))
            starts, standing_for = range(0, len(whole.labels), step), batches.count
            ahead = (whole.part(at, at + step, number) for number, at in enumerate(starts))
        #: A regression's labels and residuals. A classifier's stay empty.
        self.labels = LabelStatistics(map(self._likelihood.read, ahead), standing_for)
        self.outliers, self.weights = Outliers(batches), WeightSums()
        #: For each batch under a variance head: its observed outputs, and the sums of their
        #: noise's square and of the inverse of that.
        self.noise_sums: dict[int, Tensor] = {}

    def read(self, batch: Batch) -> None:
        """Count a batch's labels and weights, while it is still on the host."""
        self.weights.add(batch)
        if self._likelihood.has_targets:
            self.labels.add_labels(batch)

    def read_own(self, batch: Batch) -> None:
        """As `read`, for a batch that no other rank has."""
        self.weights.add(batch)
        if self._likelihood.has_targets:
            self.labels.add_own(batch)

    def add(self, batch: Batch, output: Tensor, info: OutputInfo, weights: Weights) -> None:
        """Count a batch whose `weights` have been found, eagerly or by a replay."""
        if weights.noise is not None and (factors := weights.factors) is not None:
            squares = (weights.noise * (factors > 0)).square().sum(), factors.square().sum()
            self.noise_sums[batch.number] = torch.stack((factors.count_nonzero(), *squares))
        if weights.target is not None:
            self.labels.add(batch, weights.target, weights.observed)
            if weights.outliers is not None:
                self.outliers.add(aligned(batch, info.layout, output), output, weights.outliers)
        elif self._likelihood.output_kind is None:
            self.range.add(output, info.ending)
