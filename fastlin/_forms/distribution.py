"""Distributions over a subspace's coordinates.

A subclass gives the mean, a root of the covariance, and samples. All that a prediction needs
follows from those, and may be overridden where there is a quicker way. A `jacobian` here is in the
subspace's coordinates, and has M rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian
from .._jacobian.features import HeadTerm
from .._runtime.files import Json, Placed, Tensors
from .._runtime.memory import allocate_padded
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import at_once, require_scratch
from .subspace import products

D = TypeVar("D", bound="Distribution")
#: The noise variances that calibration tries, as multiples of the posterior's mean variance.
_NOISES = 10 ** torch.arange(-4, 3.01, 0.25, dtype=torch.float64, device="cpu")
#: Entries of the samples that are drawn at once.
_DRAWN_AT_ONCE = 1 << 22


class Scales(NamedTuple):
    """The standard deviations of the prior, and of the noise on a training output."""

    prior_std: float
    noise_std: float

    @property
    def ridge(self) -> float:
        """What the noise adds to the diagonal of J J'."""
        return (self.noise_std / self.prior_std) ** 2


class Factor(NamedTuple):
    """A covariance's root. Outputs covary as their `rows` do, but only within their `groups`."""

    rows: Tensor
    groups: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Factor":
        """Return a factor in which all the outputs covary."""
        return cls(rows, torch.zeros_like(rows[:, 0], dtype=torch.int64))

    @classmethod
    def by_class(cls, term: HeadTerm, roots: Tensor) -> "Factor":
        """Return a last layer's, given its independent classes' `roots` (K or 1, height, X)."""
        classes = torch.arange(term.classes, device=roots.device).expand(1, term.height, -1)
        return cls(term.per_output(roots.transpose(0, 2), 1).T, term.by_output(classes)[0])


class Candidates(NamedTuple):
    """The mean of J D and its variance for calibration: (G, M) at G noises, or (1, M) at any."""

    #: Which M of the flattened outputs these are.
    entries: Tensor
    means: Tensor
    variances: Tensor


def stacked(parts: Iterable[Tensor], count: int) -> Tensor:
    """Join `parts` that have `count` rows in all, holding one of them at a time."""
    out, done = None, 0
    for part in parts:
        if len(part) == count:
            return part
        out = part.new_empty(count, *part.shape[1:]) if out is None else out
        out[done : (done := done + len(part))] = part
    assert out is not None
    return out


def dense_rows(jacobian: Jacobian) -> Iterable[Tensor]:
    """The rows of `jacobian` in pieces, which are not copied if it is one matrix already."""
    whole = jacobian.rows and not jacobian.terms and jacobian.fused.width == jacobian.n_params
    return [jacobian.rows.matrix] if whole and jacobian.rows else jacobian.dense_chunks()


def prior_draws(
    distribution: "Distribution", like: Tensor, std: float, count: int | None = None
) -> Iterator[Tensor]:
    """Yield the white noise behind a `distribution`'s samples, a few at a time, at this `std`."""
    size, count = distribution.size, count or distribution.shard.samples
    what = f"One sample of {size:,} parameters"
    require_scratch(size * like.element_size(), what, "Choose fewer parameters")
    step = max(1, at_once(_DRAWN_AT_ONCE, 5 * like.element_size()) // size)
    for first in range(0, count, step):
        shape = min(step, count - first), size
        white = allocate_padded(shape, like.dtype, like.device, zero=False)
        kernels.fill_normal(white, distribution.seed, std, first)
        yield white


@dataclass(frozen=True, kw_only=True)
class Distribution(ABC):
    """A Gaussian over coordinates. It is immutable, so a prediction may read it at any time."""

    #: Every subclass, by the name under which a file holds it.
    kinds: ClassVar[dict[str, type["Distribution"]]] = {}
    #: Whether `root` is the covariance's own, and not an estimate from the samples.
    exact: ClassVar[bool] = True
    #: Whether the classes of a subspace's `head` all have the same covariance.
    shares_root: ClassVar[bool] = True
    #: Whether those classes covary, so that `class_roots` does not give their variances.
    couples_classes: ClassVar[bool] = False

    #: The number of coordinates.
    size: int
    #: The number of samples, and this rank's share of them.
    shard: Shard
    seed: int
    #: The scales that it was fitted at, and those that `rescaled` has since given it.
    fitted_scales: Scales
    calibrated: Scales | None = None
    #: Whether the fit used labels, so that the mean offset is not zero.
    has_targets: bool
    #: Whether `draws` are deviations from the mean. If not, their own average is the mean.
    centred: bool = True

    def __init_subclass__(cls) -> None:
        Distribution.kinds[cls.__name__] = cls

    def __str__(self) -> str:
        return type(self).__name__

    def facts(self) -> dict[str, Any]:
        """Return what `str` says, as data for a `Log`."""
        return {}

    @property
    def scales(self) -> Scales:
        return self.calibrated or self.fitted_scales

    @property
    def approximate(self) -> bool:
        """Whether it came from a sketch, so that samples may replace an unkept covariance."""
        return False

    @property
    def draws_logits(self) -> bool:
        """Whether statistics of a few logits use draws from their covariance, not the samples."""
        return self.exact

    @property
    def labels(self) -> int:
        """The number of training outputs, where a variance head's mean is kept up by `update`."""
        return 0

    @property
    def work(self) -> int:
        """The multiply-adds in `root`, for each row."""
        return 0

    @abstractmethod
    def mean(self) -> Tensor | None:
        """Return the mean, (size,), or None if it is zero."""

    @abstractmethod
    def root(self, rows: Tensor) -> Tensor:
        """Return F, where F F' is the covariance of `rows` (M, size). Autograd follows it."""

    @abstractmethod
    def draws(self) -> Iterator[Tensor]:
        """Yield the samples that `seed` fixes, less the mean, a few at a time: each (t, size)."""

    def redrawn(self: D, count: int, seed: int) -> D:
        """Return the same distribution with `count` new samples, on one rank."""
        return replace(self, shard=Shard(Ranks(), count), seed=seed)

    def rescaled(self: D, factor: float, noise_std: float) -> D:
        """Return the posterior at `factor` times the fitted prior_std, and at `noise_std`."""
        return replace(self, calibrated=Scales(factor * self.fitted_scales.prior_std, noise_std))

    def pushed(self, push: Callable[[Tensor], Iterable[Tensor]]) -> tuple[Tensor | None, Tensor]:
        """Return the mean (M,) and the deviations (T, M) of what `push` maps coordinates to."""
        deviations = stacked(chain.from_iterable(map(push, self.draws())), self.shard.samples)
        mean = self.mean()
        return None if mean is None else stacked(push(mean[None]), 1)[0], deviations

    def shift(self, jacobian: Jacobian) -> Tensor | None:
        """Return the mean of J D, as M entries in any shape, or None if it is zero."""
        return None if (mean := self.mean()) is None else jacobian.jvp(mean[None])[0]

    def deviations(self, jacobian: Jacobian) -> Iterator[Tensor]:
        """Yield J D for the `draws` D, a few at a time: each (t, M)."""
        return chain.from_iterable(products(jacobian, some) for some in self.draws())

    def row_norms(self, jacobian: Jacobian) -> Tensor:
        """Return the rows' norms, which show NaN and zeros cheaply. Classes may share an entry."""
        return torch.cat([rows.norm(dim=1) for rows in dense_rows(jacobian)])

    def variance(self, jacobian: Jacobian) -> Tensor:
        """Return the variance of J D, as M entries in any shape."""
        return torch.cat([self.root(rows).square().sum(1) for rows in dense_rows(jacobian)])

    def factor(self, jacobian: Jacobian) -> Factor:
        """Return a root of the covariance of J D."""
        return Factor.of(stacked(map(self.root, dense_rows(jacobian)), jacobian.n_rows))

    def blocks(self, jacobian: Jacobian, size: int) -> Tensor:
        """Return the covariance of J D within each `size` consecutive rows, (B, size, size)."""
        roots = self.factor(jacobian).rows.unflatten(0, (-1, size))
        return roots @ roots.mT

    def class_blocks(self, jacobian: Jacobian, chosen: Tensor) -> Tensor | None:
        """Return the covariance of each example's `chosen` classes (N, L), if it takes no rows."""
        return None

    def covariances(self, parts: Sequence[Jacobian], size: int) -> Tensor | None:
        """Return the stacked `parts`' `blocks` in float64, if that is cheaper than a `factor`."""
        return None

    def shared_root(self, features: Tensor) -> Tensor:
        """Multiply a last layer's `features` by the square root that all its classes share."""
        raise NotImplementedError

    def class_roots(self, features: Tensor) -> Iterable[Tensor]:
        """Multiply `features` by each class's root: (k, M, X) for a few at a time, or 1 for all."""
        return [self.shared_root(features)[None]]

    def shared_variance(self, features: Tensor) -> Tensor:
        """Return the variance that a last layer's classes share, for each row of `features`."""
        return self.shared_root(features).square_().sum(1)

    def for_softmax(self) -> "Distribution":
        """Return one with independent classes if it can, whose softmax has nearly the same law."""
        return self

    def for_calibration(self: D, budget: int) -> D:
        """Return the same posterior in a state that serves `candidates`, within `budget` bytes."""
        return self

    def noises(self, mean_variance: float) -> Tensor:
        """Return the noise variances (G,) for calibration to try, at the fitted prior."""
        return _NOISES * mean_variance

    def candidates(self, jacobian: Jacobian) -> Candidates:
        """Return the posterior of some or all of a regression's outputs, at those noises."""
        variance, shift = self.variance(jacobian)[None], self.shift(jacobian)
        means = torch.zeros_like(variance) if shift is None else shift[None]
        return Candidates(torch.arange(jacobian.n_rows, device=means.device), means, variance)

    @abstractmethod
    def to(self: D, device: torch.device) -> D: ...

    @abstractmethod
    def state_dict(self) -> tuple[Json, Tensors]:
        """Return what a file needs beyond this base class's fields. Every rank calls it."""

    @classmethod
    @abstractmethod
    def from_state_dict(
        cls, saved: Json, tensors: Tensors, placed: Placed, **fields: Any
    ) -> "Distribution":
        """Read what `state_dict` gave, given the base class's `fields`."""
