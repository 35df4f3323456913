"""The ways in which a random line splits points in the plane, with their exact probabilities.

A unit sgn(b + w'x) with standard normal weights is, up to its sign, sgn(u'x - c): the direction u
has a uniform angle in [0, pi), and c / sqrt(1 + c^2) is uniform on (-1, 1). The order of the points
along u changes only where u is normal to the line through two of them. Between two such angles,
each gap in that order is a *piece* of the space of lines, whose probability has a closed form.
Points on a line are the case x_2 = 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arguments import Array

#: Angles are cut at least this finely, so that within a piece they are close to uniform.
_SECTORS = 256
#: A narrower sector comes from rounding in collinear points, and their order in it is arbitrary.
_NARROWEST = 1e-12
#: A distance that is as good as infinite, and can still be squared.
_FAR = 1e100


def _in_plane(x: Array) -> Array:
    return np.hstack([x, np.zeros((len(x), 2 - x.shape[1]))])


def _directions(angles: Array) -> Array:
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _sectors(points: Array) -> tuple[Array, Array]:
    first, second = np.triu_indices(len(points), 1)
    dx, dy = (points[first] - points[second]).T
    normals = np.arctan2(dx, -dy) % np.pi
    edges = np.union1d(normals, np.linspace(0, np.pi, _SECTORS + 1))
    wide = np.diff(edges) > _NARROWEST
    return edges[:-1][wide], edges[1:][wide]


def _masses(points: Array, starts: Array, stops: Array, order: NDArray[Any]) -> Array:
    """The probability of each gap in each sector, the two unbounded ones included."""

    def integral(angles: Array) -> Array:  # Of c / sqrt(1 + c^2) at c = u'x, over the angle.
        along, across = _directions(angles) @ points.T, _directions(angles - np.pi / 2) @ points.T
        return np.arctan2(across, np.hypot(1, along))

    inner = np.take_along_axis(integral(stops) - integral(starts), order, 1)
    widths = (stops - starts)[:, None]
    return np.diff(np.hstack([-widths, inner, widths])) / (2 * np.pi)


def _fingerprints(order: NDArray[Any]) -> NDArray[np.uint64]:
    """A 64-bit hash of the split at each gap, which is the same with its sides exchanged."""
    keys = np.random.default_rng(0).integers(2**64, size=len(order.T), dtype=np.uint64)
    below = np.pad(np.bitwise_xor.accumulate(keys[order], 1), ((0, 0), (1, 0)))
    return np.minimum(below, below ^ below[:, -1:])


class Splits:
    """`patterns` (k, n) holds signs, each row beginning with +1, and `probabilities` is (k,)."""

    def __init__(self, x: Array) -> None:
        self._points, rows = np.unique(_in_plane(x), axis=0, return_inverse=True)
        self._starts, self._stops = _sectors(self._points)
        middles = _directions((self._starts + self._stops) / 2)
        order = np.argsort(middles @ self._points.T, 1)
        masses = _masses(self._points, self._starts, self._stops, order).ravel()

        pieces = np.flatnonzero(masses > 0)
        prints = _fingerprints(order).ravel()[pieces]
        self._pieces = pieces[np.argsort(prints, kind="stable")].astype(np.int32)
        sizes = np.unique(prints, return_counts=True)[1]
        #: Pattern k owns the pieces from `_bounds[k]` to `_bounds[k + 1]`.
        self._bounds = np.concatenate([[0], sizes.cumsum()])
        masses = masses[self._pieces]
        self.probabilities = np.add.reduceat(masses, self._bounds[:-1])
        #: Rises by one over each pattern's pieces.
        self._cumulative = (masses / self.probabilities.repeat(sizes)).cumsum()

        ranks = np.argsort(order, 1)[:, rows.ravel()]
        self._order, self._first_rank = order.astype(np.int16), ranks[:, 0].copy()
        sector, gap = np.divmod(self._pieces[self._bounds[:-1]], len(self._points) + 1)
        above = ranks[sector] >= gap[:, None]
        self.patterns = np.where(above == above[:, :1], 1.0, -1.0)

    def draw_units(self, pattern: NDArray[Any], rng: np.random.Generator) -> Array:
        """Rows (w_1, w_2, b) of random units, given the pattern that each makes on the points."""
        choice, turn, shift = rng.random((3, len(pattern)))
        piece = np.searchsorted(self._cumulative, pattern + choice)
        piece = piece.clip(self._bounds[pattern], self._bounds[pattern + 1] - 1)
        n = len(self._points)
        sector, gap = np.divmod(self._pieces[piece], n + 1)
        angle = self._starts[sector] * (1 - turn) + self._stops[sector] * turn
        direction = np.array([np.cos(angle), np.sin(angle)])

        def level(rank: NDArray[Any]) -> Array:
            neighbour = self._order.take(sector * n + rank, mode="clip")
            along = (direction * self._points.T.take(neighbour, 1)).sum(0).clip(-_FAR, _FAR)
            return along / np.sqrt(1 + along * along)

        cut = np.where(gap == 0, -1, level(gap - 1)) * (1 - shift)
        cut += np.where(gap == n, 1, level(gap)) * shift
        units = np.vstack([direction * np.sqrt((1 - cut * cut).clip(0)), -cut])
        return (units * np.where(self._first_rank[sector] >= gap, 1.0, -1.0)).T


def signs(units: Array, x: Array) -> Array:
    """The output of each unit at each row of `x`."""
    values = units @ np.vstack([_in_plane(x).T, np.ones(len(x))])
    return np.copysign(1.0, values, out=values)
