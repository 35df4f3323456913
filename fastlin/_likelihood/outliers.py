"""A regression's outliers: labels so far from the network's output that they must be mistakes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .._data import IGNORED, Batch, Batches, NamedParts
from .._runtime.ranks import Ranks

#: Outliers begin at a residual of `_FAR` times the root mean square of the smaller ones, or of
#: `NEAREST` times that if it is also three times the next smaller.
_FAR, NEAREST = 12.0, 6.0
#: The largest share of the labels that can be outliers, and the fewest that must be left.
_MOST, _FEWEST = 0.3, 5
#: No residual below this share of the labels' interquartile range is an outlier.
_NEGLIGIBLE = 0.05
#: The nearest rows that show whether large residuals cluster, and the z-score at which they do.
_NEIGHBOURS, _BEYOND_CHANCE = 7, 5.5
#: The share of the labels with one value, past which it is not a placeholder.
_TIED = 0.35
_NAMED = 3


def bulk(labels: Tensor) -> Tensor:
    """Return each column's median and interquartile range, (2, K). NaN is missing."""
    low, median, high = labels.nanquantile(labels.new_tensor([0.25, 0.5, 0.75]), 0)
    return torch.stack((median, high - low))


def excess(labels: Tensor, output: Tensor, median: Tensor, width: Tensor) -> Tensor:
    """Return the residuals' sizes, less how far each `output` lies outside the labels' `bulk`.

    A network often falls short at the extremes, where the labels are right.
    """
    outside = ((output - median).abs_() - width).clamp_min_(0)
    return ((labels - output).abs_() - outside).clamp_min_(0)


def without_ties(labels: Tensor) -> Tensor:
    """Mark as missing a column's median, if so many labels have it that it is a zero or a cap.

    The other labels are then the signal, and are compared only with each other.
    """
    ties = labels == labels.nanmedian(0).values
    return labels.masked_fill(ties & (ties.sum(0) > _TIED * labels.isfinite().sum(0)), math.nan)


def first_outlier(residuals: Tensor, widths: Tensor, marks: Tensor) -> Tensor:
    """Return the residual at which outliers begin in each column, or infinity. NaN is missing.

    Any number of labels may be outliers if they are `marks`, which once meant a missing label.
    """
    sizes, others = residuals.abs(), residuals.abs().where(~marks, math.nan)
    wild = sizes.where(marks, math.nan).nanmedian(0).values > others.nanmedian(0).values
    sizes = sizes.where(wild, others).sort(0).values
    ranks = torch.arange(len(sizes), device=sizes.device)[:, None]
    smaller = torch.cat((sizes[:1], sizes[:-1]))
    level = (smaller.square().cumsum(0) / (ranks + 1)).sqrt()
    apart = (sizes > _FAR * level) | ((sizes > NEAREST * level) & (sizes > 3 * smaller))
    late = ranks >= ((1 - _MOST) * others.isfinite().sum(0)).clamp_min(_FEWEST)
    found = apart & late & (sizes > _NEGLIGIBLE * widths) & (widths > 0)
    limits = sizes.minimum(_FAR * level).clamp_min(_NEGLIGIBLE * widths)
    return limits.where(found, math.inf).amin(0)


def inliers(sizes: Tensor, labels: Tensor, limit: float, apart: Tensor, columns: Tensor) -> Tensor:
    """Which residuals' `sizes` are below `limit`, or are those of a noisy or a missed region.

    Mistakes fall anywhere, but a region's rows are near each other by the distances `apart`, or
    differ from the rest in one of their `columns`. A label that many share is a placeholder.
    """
    large = (inside := sizes < limit).logical_not()
    large &= (labels == labels[:, None]).logical_and(large).sum(1) <= max(2, int(large.sum()) // 4)
    if (count := int(large.sum())) < _FEWEST or len(sizes) <= _NEIGHBOURS:
        return inside
    nearest = apart[large].topk(_NEIGHBOURS + 1, largest=False).indices[:, 1:]
    expected = _NEIGHBOURS * count * (count - 1) / len(sizes)
    together = (int(large[nearest].sum()) - expected) / (2 * expected + 2) ** 0.5
    both = torch.cat((columns, (columns - columns.median(0).values).abs()), 1)
    tracking = normalize(large.double() - count / len(sizes), dim=0) @ normalize(
        both - both.mean(0), dim=0
    )
    if max(together, float(tracking.abs().max()) * len(sizes) ** 0.5) < _BEYOND_CHANCE:
        return inside
    return inside | (large & (sizes < _FAR * sizes[large].median()))


class _Seen(NamedTuple):
    """A batch's count of outliers, and of labels of -100 among them; and its farthest one."""

    outliers: int
    marks: int
    distance: float
    #: Its example; or if the labels have names, its entry.
    example: int
    label: float
    output: float


class Outliers:
    """The outliers that a pass has met. Nothing is read from the device until `warning`."""

    def __init__(self, batches: Batches) -> None:
        self._seen = dict[int, Tensor]()
        self._layouts: dict[int, NamedParts | None] = {}
        #: Where the data came whole, the places of the examples in each batch.
        self._places: dict[int, Sequence[int] | None] | None = {} if batches.whole else None

    def add(self, batch: Batch, output: Tensor, wild: Tensor) -> None:
        """Count the `wild` ones among a batch's labels, in the shape of its `output`."""
        labels = batch.required_labels("Regression").to(output).reshape(output.shape)
        distance, at = ((labels - output).abs() * wild).flatten().max(0, keepdim=True)
        counts = torch.stack((wild.sum(), (wild & (labels == IGNORED)).sum()))
        each = output[0].numel() if batch.layout is None else 1
        found = counts, distance, at // each, labels.take(at), output.take(at)
        self._seen[batch.number] = torch.cat([part.float() for part in found])
        self._layouts[batch.number] = batch.layout
        if self._places is not None:
            self._places[batch.number] = batch.places

    def warning(self, ranks: Ranks) -> tuple[int, str]:
        """Return the number of outliers on all the ranks, and a message that names the worst."""
        found = ((number, _Seen(*seen.tolist())) for number, seen in self._seen.items())
        own = [(self._place(n, int(one.example)), [*one]) for n, one in found if one.outliers]
        seen = {at: _Seen(*one) for part in ranks.all_gather_object(own) for at, one in part}
        if not (count := round(sum(one.outliers for one in seen.values()))):
            return 0, ""
        worst = sorted(seen.items(), key=lambda item: -item[1].distance)[:_NAMED]
        names = "; ".join(
            f"{one.label:g} at {at}, where the network gives {one.output:.3g}" for at, one in worst
        )
        words = f"{count:,} labels are outliers, and were left out. Among them: {names}."
        if count == 1:
            words = f"one label is an outlier, and was left out: {names}."
        if any(one.marks for one in seen.values()):
            words += " In a regression -100 is an ordinary number: mark a missing label with NaN."
        return count, f"{words} To fit every label, pass both prior_std and noise_std."

    def _place(self, number: int, at: int) -> str:
        if (layout := self._layouts[number]) is None:
            return self._example(number, at)
        name, row = layout.place(at)
        where = f"row {row:,} of batch {number:,}" if layout.flat else self._example(number, row)
        return f"{where}, in {name!r}"

    def _example(self, number: int, example: int) -> str:
        places = self._places and self._places[number]
        if not places or example >= len(places):
            return f"example {example:,} of batch {number:,}"
        return f"example {places[example]:,}"
