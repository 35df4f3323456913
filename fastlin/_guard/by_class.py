"""A last layer's novelty: a posterior for each class, on the features of the inputs that it got.

A matrix for each class would take too much memory, and a rare class could not fill one. So the
classes share their scatter about their means, and each adds its mean and a few directions of its
own. With Z a class's rows and O a fixed random matrix, those are the directions of Z projected on
the columns of P = [1, Z O]. That needs only the sums P'Z, so it takes one pass in any order.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _kernels as kernels
from .._forms.summed import inverse_root_
from .._runtime.ranks import Ranks
from .._runtime.scratch import at_once

#: The ridge on the rows' mean outer product is `_RIDGE` of a column's mean square, plus `_FEW` of
#: their total scatter over their number. Few rows underrate the scatter's smallest directions.
_RIDGE, _FEW = 1e-4, 0.03
#: Features are too long past this many deviations of their log length, each at least `_FINEST`.
_USUAL, _FINEST = 2, 0.1
#: A class's own scatter has at most this weight, and half of that at this many rows.
_OWN_WEIGHT, _HALF_AT = 0.8, 100
#: Entries of the classes' directions that are worked on at once.
_AT_ONCE = 1 << 22
#: The most classes that are looped over, and the entries that take as long to copy as one turn.
_LOOPED, _CALL = 128, 1 << 16
#: Eigenvalues below this share of their scale are rounding.
_FLOOR = 1e-13
#: Stands for the log length of features whose sum overflows.
_LONGEST = 100
#: Keeps the slope of a root finite.
_FAINTEST = 1e-30


def augmented(features: Tensor) -> Tensor:
    """Append a constant to a last layer's inputs: (M, W + 1)."""
    return F.pad(features, (0, 1), value=1.0)


def sharpened(rows: Tensor) -> Tensor:
    """Raise each entry's share of its row's largest to the power 1.25, and keep its sign.

    Faint features, which are mostly noise, then count for less. Two roots are quicker than `pow`.
    """
    shares = rows / rows.abs().amax(-1, keepdim=True)
    return shares * shares.abs().clamp_min(_FAINTEST).sqrt().sqrt()


def _log_lengths(features: Tensor) -> Tensor:
    return (1 + features.abs().sum(-1)).log()


def unit(rows: Tensor) -> Tensor:
    """Scale `rows` to unit length. Their squares must not overflow."""
    return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True)


def _product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows` times `matrix`, by the quickest library unless autograd or a compiler must see it."""
    seen = torch.compiler.is_compiling() or rows.requires_grad or matrix.ndim > 2
    return rows @ matrix if seen else kernels.matmul(rows, matrix)


def _whitened(rows: Tensor, gram: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply `rows` by the inverse root of `gram`. Also returns its eigenvalues above `floor`."""
    values, vectors = torch.linalg.eigh(gram)
    inverse = values.rsqrt().where(values > floor, 0)
    return (vectors.mT * inverse[..., None]) @ rows, values.where(values > floor, 0)


def _left(white: Tensor, bases: Tensor, shares: Tensor) -> Tensor:
    """The squared length of rows (..., M, W), with only `shares` of it along the `bases`."""
    inside = _product(white, bases.mT)
    outside = _product(inside, bases) - white  # so that no squares cancel
    return torch.linalg.vector_norm(outside, dim=-1).square() + (inside.square() * shares).sum(-1)


class ClassSums(NamedTuple):
    """For each of G classes, the number of its rows (G,) and the sums P'Z (G, R, W), in float64."""

    counts: Tensor
    sums: Tensor
    #: Over all the classes, the sums of the features' log lengths and of their squares, (2,).
    lengths: Tensor
    #: The lower triangle of Z'Z over all the classes, (W, W).
    gram: Tensor
    #: O, (W, R - 1).
    mixing: Tensor

    @classmethod
    def empty(cls, classes: int, rank: int, width: int, seed: int) -> "ClassSums":
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randn(width, rank - 1, generator=generator, dtype=torch.float64, device="cpu")
        mixing = torch.linalg.qr(drawn).Q
        zero = mixing.new_zeros(())
        sums, gram = zero.expand(classes, rank, width), zero.expand(width, width)
        return cls(mixing.new_zeros(classes), sums, mixing.new_zeros(2), gram, mixing)

    def to(self, device: torch.device) -> "ClassSums":
        return ClassSums(*(part.to(device) for part in self))

    def zeros(self, device: torch.device) -> "ClassSums":
        """Return sums like these, of no rows."""
        totals = (part.new_zeros(part.shape, device=device) for part in self[:-1])
        return ClassSums._make((*totals, self.mixing.to(device)))

    def add_(self, rows: Tensor, classes: Tensor, features: Tensor) -> None:
        """Add `rows`, which were made from these `features`."""
        logs = _log_lengths(features).clamp_max(_LONGEST).to(rows.device).double()
        self.lengths.add_(torch.stack((logs.sum(), logs.square().sum())))
        order, counts = classes.argsort(stable=True), classes.bincount(minlength=len(self.counts))
        rows = rows[order]
        kernels.add_lower(self.gram, rows.T)
        mixed = F.pad(kernels.product(rows, self.mixing), (1, 0), value=1.0)
        self.counts.add_(counts)
        sizes = {number: size for number, size in enumerate(counts.tolist()) if size}
        parts = (tensor.split(list(sizes.values())) for tensor in (mixed, rows))
        for number, left, right in zip(sizes, *parts, strict=True):
            self.sums[number].addmm_(left.T, right)

    def plus(self, earlier: "ClassSums", ranks: Ranks) -> "ClassSums":
        """Return every rank's sums, and the `earlier` ones. These are overwritten."""
        pairs = zip(self[:-1], earlier[:-1], strict=True)
        totals = (ranks.all_reduce(a).add_(b.to(a.device)) for a, b in pairs)
        return ClassSums._make((*totals, self.mixing))

    def means(self) -> Tensor:
        return self.sums[:, 0] / self.counts.clamp_min(1)[:, None]

    def scatter(self, at: Tensor) -> Tensor:
        """For the classes `at`, a root (g, r, W) of their covariance on their own directions."""
        sums = self.sums[at] / self.counts[at, None, None]
        means, moments = sums[:, :1], sums[:, 1:]
        moments = moments - (means @ self.mixing).mT * means
        # n rows have at most n - 1 directions about their mean, and any n - 1 columns span them.
        rank = min(moments.shape[1], int(self.counts[at].max()) + 3)
        moments = moments[:, :rank]
        return _whitened(moments, moments @ self.mixing[:, :rank], sums.new_tensor(_FLOOR / 100))[0]


class ClassTables(NamedTuple):
    """What gives the novelty of a row of unit length, given its class."""

    #: (W, W): whitens by the shared scatter and the ridge.
    whitening: Tensor
    #: After that, each class's orthonormal directions (G, R, W), the share of a row that is left
    #: along each (G, R), and a factor on the total (G,).
    bases: Tensor
    shares: Tensor
    gains: Tensor
    #: The weight (G, W) and the bias of a layer whose largest output is the nearest class mean.
    centres: Tensor
    offsets: Tensor
    #: The mean and the deviation of the features' log lengths, (2,).
    lengths: Tensor

    @classmethod
    def of(cls, sums: ClassSums, like: Tensor) -> "ClassTables":
        """Return the tables of these `sums`, in the dtype and on the device of `like`."""
        (classes, rank, width), counts, means = sums.sums.shape, sums.counts, sums.means()
        shared, height = (
            kernels.mirrored(sums.gram).addmm_(sums.sums[:, 0].T, means, alpha=-1),
            counts.sum(),
        )
        ridge = _RIDGE / width + _FEW * shared.trace() / height**2
        shared.div_(height * ridge).diagonal().add_(1)
        whitening = inverse_root_(shared)
        assert whitening is not None  # the rows are finite, and the ridge outweighs rounding
        weights = _OWN_WEIGHT * counts / (counts + _HALF_AT)
        rank = min(rank, int(counts.max()) + 4)
        bases, shares = like.new_zeros(classes, rank, width), like.new_ones(classes, rank)
        step = at_once(max(1, _AT_ONCE // (rank * width)), 40 * rank * width)
        for at in counts.argsort()[classes - int(counts.count_nonzero()) :].split(step):
            weight = weights[at, None, None]
            rows = torch.cat((means[at, None], sums.scatter(at) * weight.sqrt()), 1)
            rows = kernels.product(rows.flatten(0, 1), whitening).view_as(rows)
            rows /= (ridge * (1 - weight)).sqrt()
            gram = rows @ rows.mT
            rows, values = _whitened(rows, gram, _FLOOR * gram[:, :1, 0].clamp_min(1))
            bases[at, : values.shape[1]] = rows.to(like)
            shares[at, : values.shape[1]] = (1 / (1 + values)).to(like)
        white = means @ whitening
        middle = counts @ white / height  # a common part would only cost digits
        offsets = (middle.square().sum() - white.square().sum(1)) / 2
        offsets = offsets.masked_fill(counts == 0, -1e30)
        gains = (1 - weights.max()) / (1 - weights)  # at most 1, and so is the novelty
        mean, square = sums.lengths / height
        lengths = torch.stack((mean, (square - mean**2).clamp_min(_FINEST**2).sqrt()))
        parts = whitening, bases, shares, gains, white - middle, offsets, lengths
        return cls(*(part.to(like).contiguous() for part in parts))

    def novelty(self, rows: Tensor, classes: Tensor) -> Tensor:
        """The share of the prior that `rows` (M, W) keep, under their class or the nearest one.

        The nearest serves a class that has few rows or none. It exports.
        """
        white = _product(rows, self.whitening)
        nearest = torch.addmm(self.offsets, white, self.centres.T).argmax(1)
        both = torch.stack((classes, nearest), 1)
        if self.by_class and len(rows) * self.bases[0].numel() > _CALL * len(self.bases):
            found = torch.full_like(white[:, 0], torch.inf)
            for own in both.flatten().bincount().nonzero()[:, 0].tolist():
                at = ((classes == own) | (nearest == own)).nonzero()[:, 0]
                left = _left(white.index_select(0, at), self.bases[own], self.shares[own])
                found = found.scatter_reduce(0, at, left * self.gains[own], "amin")
            return found
        bases = F.embedding(both, self.bases.flatten(1)).unflatten(2, self.bases.shape[1:])
        left = _left(white[:, None, None], bases, self.shares[both][:, :, None])[..., 0]
        return (left * self.gains[both]).amin(1)

    @property
    def by_class(self) -> bool:
        """Whether many rows are taken class by class, which spares each a copy of its bases."""
        few = len(self.bases) <= _LOOPED
        return few and self.bases.is_cpu and not torch.compiler.is_compiling()

    def raised(self, novelty: Tensor, features: Tensor) -> Tensor:
        """Raise the odds of a `novelty` where `features` are too long, which unit rows hide."""
        excess = ((_log_lengths(features) - self.lengths[0]) / self.lengths[1] - _USUAL).relu()
        return novelty / (novelty + (1 - novelty) / (1 + excess.square()))

    def to(self, device: torch.device) -> "ClassTables":
        return ClassTables(*(part.to(device) for part in self))
