"""What a sketch resolves, and how to correct for it.

A sketch acts as extra noise. So the variance is solved at the smaller ridge that stands for the one
wanted, and divided by the column correction c. Keeping c above 1/16 sets the least noise. The mean
is solved where c is at least 1/2, which can only hold it nearer the network's output.
"""

import math
from functools import cache
from typing import NamedTuple

import scipy

from .spectrum import Spectrum
from .summed import Estimate

#: The least share of the sketch that the data must leave free: for a variance, and for a mean,
#: whose error grows as the inverse of that share.
FREE, FREE_FOR_MEAN = 1 / 16, 1 / 2


def share_left(freedom: float, kept: int, whole: int) -> float:
    """Return the correction for `kept` numbers that stand for `whole`, at this `freedom`."""
    return 1.0 if kept >= whole else (1 - freedom / kept) / (1 - freedom / whole)


class Shares(NamedTuple):
    """A sketch's degrees of freedom d, its column correction c and its row correction h."""

    freedom: float
    columns: float
    rows: float

    @property
    def free(self) -> float:
        """The share of the sketch that the data leave free."""
        return self.columns * self.rows


class Resolution(NamedTuple):
    """The sizes of a sketch: `width` numbers stand for `columns`, and `rows` for J's `outputs`.

    Solved at a ridge r where it has d degrees of freedom, it gives c times the exact posterior's
    variance at the ridge r / (c h). Here c = (1 - d / width) / (1 - d / columns), and h is the same
    for the rows (LeJeune et al., arXiv:2211.03751).
    """

    width: int
    columns: int
    rows: int
    outputs: int

    @property
    def is_lossless(self) -> bool:
        """Whether it keeps every column and every row, so that there is nothing to correct."""
        return self.width >= self.columns and self.rows >= self.outputs

    def shares(self, spectrum: Spectrum | Estimate, ridge: float) -> Shares:
        """Return the degrees of freedom and both corrections, at the sketch's own `ridge`."""
        freedom = spectrum.freedom(ridge)
        columns = share_left(freedom, self.width, self.columns)
        return Shares(freedom, columns, share_left(freedom, self.rows, self.outputs))

    def own_ridge(self, spectrum: Spectrum | Estimate, wanted: float, free: float = FREE) -> float:
        """Find the ridge to solve at, so that with what sketching adds it comes to `wanted`.

        If that would leave less than the share `free` of the sketch, it is the least that does not.
        """

        @cache
        def surplus(power: float) -> float:
            left = self.shares(spectrum, ridge := math.exp(power)).free
            return min(left - free, ridge / wanted - left) if wanted else left - free

        high = math.log(wanted + 16 * spectrum.trace)
        low = max(high - 80, math.log(wanted * free) if wanted else -math.inf)
        if wanted and low < (middle := math.log(wanted)):
            low, high = (low, middle) if surplus(middle) >= 0 else (middle, high)
        return math.exp(
            low if surplus(low) >= 0 else scipy.optimize.brentq(surplus, low, high, xtol=1e-11)
        )

    def least_ridge(self, spectrum: Spectrum, wanted: float = 0.0) -> float:
        """Return the least ridge whose posterior it can give, or 0 if that is below `wanted`."""
        left = self.shares(spectrum, own := self.own_ridge(spectrum, wanted)).free
        return 0.0 if left > 1.001 * FREE else own / left
