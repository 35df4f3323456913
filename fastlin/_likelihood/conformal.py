"""The widths of a regression's intervals, in predictive deviations, from held-out labels."""

import math
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from .output_scales import fits

#: With fewer examples than this, an output keeps its Gaussian interval.
FEWEST_EXAMPLES = 20
#: The most scores that are kept in all, and for a row. An output has no row with under `_FEWEST`.
_MOST, _MOST_IN_A_ROW, _FEWEST = 1 << 17, 1024, 32
#: Scores are raised by this factor, so that rounding cannot put a label that ties outside.
_ROUNDING = 1 + 1e-5
_SAVED = "conformal."


def gaussian_width(level: float) -> float:
    """Half of the central interval of a standard normal, at `level`."""
    return float(scipy.special.ndtri((1 + level) / 2))


def largest_first(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sort `values` (M,) into a row for each of `count` `groups`, largest first, padded with zeros.

    Returns that table, and each value's column in it.
    """
    order = values.argsort(descending=True, stable=True)
    order = order[groups[order].argsort(stable=True)] if count > 1 else order
    sizes = groups.bincount(minlength=count)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cpu"))
    columns = places - (sizes.cumsum(0) - sizes)[groups]
    return values.new_zeros(count, int(sizes.max())).index_put_((groups, columns), values), columns


class Conformal(NamedTuple):
    """Order statistics of held-out scores, each a label's error over its predictive deviation.

    An output with enough examples has a row of its own, and the others share one.
    """

    #: Each output's row. It broadcasts to one example's output.
    rows: Tensor
    #: (R, J): each row's scores that have `above` (J,) larger ones. The largest are all there.
    scores: Tensor
    above: Tensor
    #: (R,): the labels in each row, and the examples that they came from.
    labels: Tensor
    examples: Tensor

    @classmethod
    def of(
        cls, scores: Tensor, outputs: Tensor, examples: Tensor, shape: tuple[int, ...]
    ) -> "Conformal":
        """`outputs` numbers each label's place in `shape`, and `examples` its example."""
        own = has_own_row(outputs, examples, math.prod(shape))
        rows = torch.where(own, own.cumsum(0) - 1, own.sum())
        count, groups = int(rows.max()) + 1, rows[outputs]
        table, most = largest_first(scores, groups, count)[0], min(_MOST_IN_A_ROW, _MOST // count)
        above = torch.arange(length := table.shape[1], device="cpu")
        if length > most:
            above = (length ** torch.linspace(0, 1, most, device="cpu")).long().unique() - 1
            above = above[above < length]
        kept = (table[:, above] * _ROUNDING).float()
        sizes = groups.bincount(minlength=count), _examples_in(groups, examples, count)
        return cls(rows.view(shape), kept, above, *sizes)

    def widths(self, level: float, output: Tensor) -> Tensor:
        """Half of each interval at `level`, in predictive deviations. It broadcasts to `output`.

        An example's labels may depend on each other, so the allowance for chance is by examples.
        """
        examples, gaussian = self.examples.double(), gaussian_width(level)
        covered = (level * (examples + 1) / examples.clamp_min(1) * self.labels - 1e-9).ceil()
        spare = self.labels - covered.long().clamp_min(1)
        column = torch.searchsorted(self.above, spare.clamp_min(0), right=True) - 1
        widths = self.scores.gather(1, column[:, None])[:, 0].double()
        # Past the largest score, the tail is taken to be exponential.
        beyond = (widths * -math.log1p(-level) / examples.log1p()).clamp_min(gaussian)
        widths = widths.where(spare >= 0, beyond).where(examples >= FEWEST_EXAMPLES, gaussian)
        return (widths[self.rows] if fits(self.rows, output.shape) else widths.max()).to(output)

    def state_dict(self) -> dict[str, Tensor]:
        return {_SAVED + name: values.contiguous() for name, values in self._asdict().items()}

    @classmethod
    def from_state_dict(cls, tensors: dict[str, Tensor]) -> "Conformal | None":
        if _SAVED + "rows" not in tensors:
            return None
        return cls._make(tensors[_SAVED + name].clone() for name in cls._fields)


def has_own_row(outputs: Tensor, examples: Tensor, count: int) -> Tensor:
    """Which of `count` outputs have enough examples for their own widths, if there is room."""
    own = _examples_in(outputs, examples, count) >= FEWEST_EXAMPLES
    return own & (own.sum() < _MOST // _FEWEST)


def _examples_in(groups: Tensor, examples: Tensor, count: int) -> Tensor:
    if examples.diff().gt(0).all():  # each has one label, as is usual, so there is nothing to sort
        return groups.bincount(minlength=count)
    distinct: Tensor = (examples.unique(return_inverse=True)[1] * count + groups).unique()
    return (distinct % count).bincount(minlength=count)
