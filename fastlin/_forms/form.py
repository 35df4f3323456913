"""A form: a subspace and a distribution over it, seen from the model's own weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from .._jacobian import Jacobian
from .._planner import Linearizer, Workload
from .._runtime.files import Json, Placed, Tensors
from .._runtime.ranks import Ranks, Shard
from .distribution import Distribution, Scales, prior_draws
from .empirical import require_spread
from .subspace import Hashed, Subspace, products

#: Where rows take sweeps, an example gets them all if it has at most this many logits, or
#: regression outputs.
MOST_LOGITS, MOST_OUTPUTS = 32, 256
#: So does an example with several positions, if that takes at most this many multiply-adds.
_WORK_ON_POSITIONS = 1e10
#: Where examples cannot share a sweep, the most sweeps for a batch, or else multiply-adds.
_SWEEPS, _WORK = 512, 1e12


def affords_sweeps(jacobian: Jacobian, rows: int) -> bool:
    """Whether it is cheap enough to sketch this many `rows` of a batch."""
    sweeps = (
        rows if (term := jacobian.sketcher) is None else rows / len(jacobian.output) * term.turns
    )
    cheap = sweeps <= _SWEEPS or rows * jacobian.work_per_sketch <= _WORK
    return cheap or (term is not None and term.turns == 1)


@dataclass(frozen=True)
class Form:
    """A Gaussian over offsets D from the trained weights. It is immutable."""

    subspace: Subspace
    distribution: Distribution

    @property
    def shard(self) -> Shard:
        return self.distribution.shard

    @property
    def scales(self) -> Scales:
        return self.distribution.scales

    @property
    def exact(self) -> bool:
        """Whether the covariance is known, and not only estimated from the samples."""
        return self.distribution.exact

    @property
    def most_projected(self) -> int | None:
        """The outputs of an example past which variances may come from the samples, if any."""
        if not self.subspace.takes_sweeps:
            return None
        return MOST_OUTPUTS if self.distribution.has_targets else MOST_LOGITS

    def require_variance(self) -> None:
        if not self.exact:
            require_spread(self.shard.samples)

    def workload(self, linearizer: Linearizer) -> Workload:
        """Return the workload of a prediction."""
        distribution = self.distribution
        vectors = self.shard.most_rows + (distribution.centred and distribution.has_targets)
        if self.exact and (most := self.most_projected):
            return linearizer.workload(vectors, 1, purpose="sketch", most_sketched=most)
        if isinstance(self.subspace, Hashed) and self.subspace.takes_sweeps:
            return self.subspace.workload(linearizer, vectors)
        purpose = self.subspace.purpose if self.exact else "products"
        return linearizer.workload(vectors, 1, purpose=purpose)

    def projects(self, jacobian: Jacobian) -> bool:
        """Whether every output of this batch gets its own row, and so an exact variance."""
        if not self.exact or (most := self.most_projected) is None:
            return self.exact
        output, each = jacobian.output, jacobian.work_per_sketch + self.distribution.work
        few = output[0].numel() <= most
        few |= output.ndim > 2 and output[0].numel() * each <= _WORK_ON_POSITIONS
        return few and affords_sweeps(jacobian, jacobian.n_rows)

    def mean(self) -> Tensor | None:
        """Return the mean offset, (P,), or None if it is zero."""
        mean = self.distribution.mean()
        return None if mean is None else self.subspace.lift(mean[None])[0]

    def root(self, rows: Tensor) -> Tensor:
        """Return F, where F F' is the covariance of `rows` (M, P) times D. Autograd follows it."""
        return self.distribution.root(self.subspace.project_rows(rows))

    def draws(self) -> Tensor:
        """Return the distribution's draws as offsets, (T, P)."""
        first, *others = map(self.subspace.lift, self.distribution.draws())
        return torch.cat((first, *others)) if others else first

    def deviations(self, jacobian: Jacobian) -> Iterator[Tensor]:
        """Yield J times those draws without holding them all, a few at a time: each (t, M)."""
        if (shared := self.subspace.shared_rows(jacobian)) is not None:
            return self.distribution.deviations(shared)
        pushes = (self.subspace.push(jacobian, some) for some in self.distribution.draws())
        return chain.from_iterable(pushes)

    def prior_deviations(self, jacobian: Jacobian, count: int, like: Tensor) -> Iterator[Tensor]:
        """As `deviations`, for the prior's draws behind the first `count`, in `like`'s dtype."""
        shared = self.subspace.shared_rows(jacobian)
        for white in prior_draws(self.distribution, like, self.scales.prior_std, count):
            yield from (
                self.subspace.push(jacobian, white) if shared is None else products(shared, white)
            )

    def shared_variance(self, jacobian: Jacobian) -> Tensor | None:
        """Return each position's variance, if the last axis's classes independently share it."""
        term = jacobian.features
        if term is None or term.head != self.subspace.head or term.slopes is not None:
            return None
        last = term.positions == 1 and term.classes == jacobian.output.shape[-1]
        if not (last and self.distribution.shares_root):
            return None
        return self.distribution.shared_variance(self.subspace.project_features(term.features))

    @cached_property
    def _resampled(self) -> dict[int, "Form"]:
        return {}

    def with_samples(self, count: int) -> "Form":
        """Return the same exact posterior with `count` samples, of which its own are the first."""
        if count != self.shard.samples and count not in self._resampled:
            self._resampled.clear()
            more = self.distribution.redrawn(count, self.distribution.seed)
            self._resampled[count] = Form(self.subspace, more)
        return self._resampled.get(count, self)

    def rescaled(self, factor: float, noise_std: float) -> "Form":
        """Return the posterior at `factor` times the fitted prior_std, and at `noise_std`."""
        return Form(self.subspace, self.distribution.rescaled(factor, noise_std))

    def to(self, device: torch.device) -> "Form":
        subspace, distribution = self.subspace.to(device), self.distribution.to(device)
        unmoved = subspace is self.subspace and distribution is self.distribution
        return self if unmoved else Form(subspace, distribution)

    def state_dict(self) -> tuple[Json, Tensors]:
        """Return its part of a file. Every rank calls this, and the first gets the whole."""
        held = self.distribution
        (subspace, tensors), (own, more) = self.subspace.state_dict(), held.state_dict()
        own |= {"kind": type(held).__name__, "samples": held.shard.samples, "seed": held.seed}
        own |= {"split": held.shard.split, "targets": held.has_targets, "centred": held.centred}
        own |= {"scales": held.fitted_scales, "calibrated": held.calibrated}
        subspace |= {"kind": type(self.subspace).__name__}
        return {"subspace": subspace, "distribution": own}, tensors | more

    @classmethod
    def from_state_dict(cls, saved: Json, tensors: Tensors, ranks: Ranks, placed: Placed) -> "Form":
        space, own = saved["subspace"], saved["distribution"]
        subspace = Subspace.kinds[space["kind"]].from_state_dict(space, tensors, placed)
        distribution = Distribution.kinds[own["kind"]].from_state_dict(
            own,
            tensors,
            placed,
            size=subspace.size,
            shard=Shard(ranks, own["samples"], own["split"]),
            seed=own["seed"],
            fitted_scales=Scales(*own["scales"]),
            calibrated=own["calibrated"] and Scales(*own["calibrated"]),
            has_targets=own["targets"],
            centred=own["centred"],
        )
        return cls(subspace, distribution)
