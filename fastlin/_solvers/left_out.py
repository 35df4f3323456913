"""Which rows of a kernel are alike, and a Gaussian process's errors when they are left out.

One eigendecomposition gives the errors on any rows that are left out, at every ridge. Blocks are
clusters of rows that the kernel finds alike, such as a subject's visits or a stretch of a time
series, so the rows may come in any order.
"""

import copy
import math
from functools import cached_property
from itertools import groupby

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import normalize

from .. import _kernels as kernels
from .._runtime.log import eigh

#: The ridges that are tried, as multiples of the mean eigenvalue.
_RIDGES = 10 ** torch.arange(-8, 2.01, 1 / 32, dtype=torch.float64, device="cpu")
#: Rows whose squared distance is below this share of their square are those of one input.
_SAME = 1e-11
#: A group's rows are nearer each other than any other row by this factor, in squared distance.
_SEPARATED = 4.0
#: The least correlation between the signs of neighbouring residuals, along a column like time.
_SERIAL = 0.2
#: Fewer clusters than this are taken for categories, to which new data will belong too.
_FEWEST_GROUPS = 16


def distances(kernel: Tensor) -> Tensor:
    """Return the rows' squared distances."""
    squares = kernel.diagonal()
    return (squares + squares[:, None]).sub_(kernel, alpha=2).clamp_min_(0).fill_diagonal_(0)


class LeftOut:
    """The Gaussian process on a `kernel`, at a prior variance of one and any ridge.

    Where the rows have weights, each one's target and error are times the root of its weight. Which
    rows are alike does not depend on those `roots`.
    """

    def __init__(self, kernel: Tensor, roots: Tensor | None = None) -> None:
        self.roots = kernel.new_ones(len(kernel)) if roots is None else roots
        # The labels' mean has a flat prior: its direction becomes the last eigenvector, and goes.
        self._level = level = normalize(self.roots, dim=0)
        means = kernel @ (shares := level.square())
        centred = (kernel - means - means[:, None]).add_(shares @ means)
        centred.mul_(self.roots).mul_(self.roots[:, None])
        values, vectors = eigh(centred.addr_(2 * centred.trace() * level, level))
        self.values, self.vectors = values[:-1].clamp_min_(0), vectors[:, :-1].contiguous()
        self.ridges = _RIDGES * self.values.mean().clamp_min(1e-100)
        self.kernel = kernel
        #: If it is set, blocks are runs of the rows in this order.
        self.order: Tensor | None = None
        self._clusters: dict[int, Tensor] = {}

    @cached_property
    def _tree(self) -> object:
        apart = distances(self.kernel).sqrt_().numpy()
        return scipy.cluster.hierarchy.ward(scipy.spatial.distance.squareform(apart, checks=False))

    def _numbers(self, count: int) -> Tensor:
        """Each row's cluster, of at most `count`."""
        if count not in self._clusters:
            numbers = scipy.cluster.hierarchy.fcluster(self._tree, count, "maxclust")
            self._clusters[count] = torch.from_numpy(numbers)
        return self._clusters[count]

    @cached_property
    def _precisions(self) -> Tensor:
        """The inverse of each row's variance when it is left out, (G, M), at all the ridges."""
        return kernels.product(1 / (self.values + self.ridges[:, None]), self.vectors.square().T)

    def _solved(self, targets: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor]:
        inverses = 1 / (self.values + ridges[:, None])
        centred = targets - self._level * (targets @ self._level)
        return inverses, kernels.product(inverses * (centred @ self.vectors), self.vectors.T)

    def misfits(self, targets: Tensor, ridge: float) -> Tensor:
        """Return what the mean leaves of the `targets` that it was fitted to."""
        return ridge * self._solved(targets, targets.new_tensor([ridge]))[1][0]

    def evidence(self, targets: Tensor) -> tuple[int, float]:
        """Return the place of the ridge with the most evidence, and its prior variance."""
        inverses, coordinates = 1 / (self.values + self.ridges[:, None]), targets @ self.vectors
        priors = (inverses @ coordinates.square() / len(self.values)).clamp_min(1e-300)
        return (best := int((priors.log() - inverses.log().mean(1)).argmin())), float(priors[best])

    def rows(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's error and variance when it is left out, (G, M), at all the ridges."""
        return self._solved(targets, self.ridges)[1] / self._precisions, 1 / self._precisions

    def members(self, count: int) -> tuple[Tensor, ...]:
        """Divide the rows' numbers into at most `count` blocks of rows that are alike."""
        if self.order is not None:
            return self.order.tensor_split(count)
        numbers = self._numbers(count)
        if numbers.max() == 1:  # the rows are all equally far apart
            numbers = torch.arange(len(numbers), device="cpu") % count
        return numbers.argsort().split(numbers.unique(return_counts=True)[1].tolist())

    def along(self, order: Tensor) -> "LeftOut":
        """Return the same process, whose blocks are runs of the rows in this `order`."""
        other = copy.copy(self)
        other.order = order
        return other

    @cached_property
    def groups(self) -> int | None:
        """The fewest blocks that lie well apart from each other, if any number do."""
        apart, count = distances(self.kernel), _FEWEST_GROUPS
        if 3 * count > len(apart) or not (_has_gaps(apart) or self._numbers(count).max() == 1):
            return None
        while 3 * count <= len(apart):
            if self._are_apart(apart, count, _SEPARATED):
                return count
            count += count // 4
        return None

    def are_subjects(self, count: int, columns: Tensor) -> bool:
        """Whether the inputs' `columns` show that new data would not fall in these groups.

        They would if the groups are categories, or only the regions in which a network is linear.
        """
        if not columns.numel():
            return True
        ends = (columns == columns.amin(0)) | (columns == columns.amax(0))
        discrete = columns[:, ends.all(0) | (columns == columns.round()).all(0)]
        if discrete.numel() and 2 * len(discrete.unique(dim=0)) > _FEWEST_GROUPS:
            return False
        columns = normalize(columns - columns.mean(0), dim=0)
        return self._are_apart(distances(columns @ columns.T), count, _SEPARATED / 2)

    def _are_apart(self, apart: Tensor, count: int, factor: float) -> bool:
        """Whether most rows are far nearer their own block than any other, judged by some rows."""
        numbers = self._numbers(count)
        same, apart = numbers == _judges(numbers)[:, None], _judges(apart)
        within = (apart * same).sum(1) / (same.sum(1) - 1)
        return bool((apart.where(~same, math.inf).amin(1) > factor * within).double().mean() > 0.5)

    def doubts(self, ridges: Tensor, count: int) -> Tensor:
        """Return the median variance, less the noise, of rows whose block is left out."""
        return self.blocks(self.vectors[:, 0], ridges, count)[1].median(1).values - ridges

    def blocks(self, targets: Tensor, ridges: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each row's error and variance when its block, of `count`, is left out."""
        inverses, weights = self._solved(targets, ridges)
        errors, variances = torch.empty_like(weights), torch.empty_like(weights)
        for _, alike in groupby(sorted(self.members(count), key=len), len):
            own = self.vectors[at := torch.stack(list(alike))]
            covariances = torch.linalg.inv(torch.stack([own * each @ own.mT for each in inverses]))
            errors[:, at] = (covariances @ weights[:, at, None])[..., 0]
            variances[:, at] = covariances.diagonal(0, -2, -1).abs()
        return errors, variances


class Processes:
    """Makes `LeftOut`s. It keeps the latest, so outputs with one kernel decompose it once."""

    def __init__(self) -> None:
        self._known: list[LeftOut] = []

    def of(self, kernel: Tensor, roots: Tensor) -> LeftOut:
        for known in self._known:
            if known.kernel.equal(kernel) and known.roots.equal(roots):
                return known
        del self._known[:-1]  # an output may need two: with its rows' copies, and without
        self._known.append(LeftOut(kernel, roots))
        return self._known[-1]


def submatrix(kernel: Tensor, rows: Tensor) -> Tensor:
    """The kernel of these `rows`, whose numbers rise. If they are all, it is not a copy."""
    return kernel if len(rows) == len(kernel) else kernel[rows[:, None], rows]


def _judges(rows: Tensor) -> Tensor:
    """The rows by which blocks are judged to lie apart."""
    return rows[:: len(rows) // 128 + 1]


def _has_gaps(apart: Tensor) -> bool:
    """Whether most rows have some neighbours that are far nearer than all the others.

    Without that, no division into blocks can be `_SEPARATED`.
    """
    nearest = torch.from_numpy(np.sort(_judges(apart).numpy()))[:, 1:]
    means = nearest.cumsum(1) / torch.arange(1, len(apart), device="cpu")
    return bool((nearest[:, 1:] > _SEPARATED * means[:, :-1]).any(1).double().mean() > 0.5)


def serial_order(residuals: Tensor, columns: Tensor) -> Tensor | None:
    """Return the rows in the order of a column, such as time, along which residuals correlate."""
    if not columns.numel():
        return None
    orders, signs = columns.argsort(dim=0, stable=True), (residuals - residuals.median()).sign()
    alike, best = (signs[orders[1:]] * signs[orders[:-1]]).mean(0).max(0)
    return orders[:, best] if alike > max(_SERIAL, 5 / len(signs) ** 0.5) else None


def _on_a_grid(labels: Tensor) -> bool:
    """Whether the labels fill a grid, as counts and rounded values do, and so agree by chance."""
    gaps = labels.unique().diff()
    return len(gaps) < 8 or bool(gaps.log().diff().abs().median() < 0.5)


def originals(kernel: Tensor, labels: Tensor) -> Tensor:
    """Which rows are not copies of an earlier one. Copies would make the labels look noiseless.

    Off a grid, rows with one label are copies, unless it is as common as a cap or a zero is. On a
    grid they must also be close, and nearly all such close rows must agree.
    """
    squares = kernel.diagonal()
    if len(labels.unique()) == len(labels):
        return squares > 0
    apart, agree = distances(kernel), labels == labels[:, None]
    twins = agree.sum(1)
    same = (apart <= _SAME * squares).tril_(-1)
    copies = same if (same & agree).sum() >= 0.75 * same.sum() else torch.zeros_like(same)
    if not _on_a_grid(labels):
        copies = copies | (twins <= 4 * twins.median())
    else:
        close = apart < apart.where(~agree, math.inf).amin(1, keepdim=True) / _SEPARATED
        counts = close.sum(
            1
        )  # the flat stretches of a step function are larger than sets of copies
        if ((counts > 1) & (counts <= len(labels) / 20)).double().mean() > 0.9:
            copies = copies | close
    return ~(agree & copies).tril_(-1).any(1) & (squares > 0)
