"""The interface of what a solver makes and a posterior holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._jacobian import Jacobian
from .._runtime.ranks import Ranks
from .._runtime.shard import Shard
from .moments import Moments

#: A file's JSON header, and its tensors.
Json = dict[str, Any]
Tensors = dict[str, Tensor]


class Scales(NamedTuple):
    """The standard deviations of the prior, and of the noise on a training output."""

    prior_std: float
    noise_std: float

    @property
    def ridge(self) -> float:
        """What the noise adds to the diagonal of J J'."""
        return (self.noise_std / self.prior_std) ** 2


@dataclass(frozen=True, kw_only=True)
class Form(ABC):
    """A Gaussian over offsets D from the trained weights. It is immutable."""

    #: Whether its variances have no sampling error. They take the rows of J to compute.
    exact: ClassVar[bool]

    #: This rank's share of the samples.
    shard: Shard
    n_params: int
    seed: int
    #: The scales that it was fitted at, and those that `rescaled` has since given it.
    fitted_scales: Scales
    calibrated: Scales | None = None
    #: Whether it was fitted to labels, so that its mean is not zero.
    has_targets: bool

    @property
    def scales(self) -> Scales:
        return self.calibrated or self.fitted_scales

    @abstractmethod
    def moments(self, jacobian: Jacobian, jointly: bool) -> Moments:
        """The posterior of a batch's outputs; if `jointly`, with what their covariance needs."""

    @abstractmethod
    def differentiated(self, output: Tensor, cotangents: Tensors) -> tuple[Tensor, Tensor]:
        """Offsets D (R, P), and the cotangent of J D, (R, N, ...), given those of `moments`."""

    def variance_of(self, rows: Tensor) -> Tensor:
        """The variance of `rows` (M, P) times D, for an `exact` form. Autograd follows it."""
        raise NotImplementedError

    @abstractmethod
    def candidates(self, jacobian: Jacobian) -> tuple[Tensor, Tensor]:
        """The mean and the variance of J D, (G, M), at each of G `noises`; or (1, M), at any."""

    @abstractmethod
    def noises(self, mean_variance: float) -> Tensor:
        """The noise variances (G,) for calibration to try, at the fitted prior."""

    @abstractmethod
    def rescaled(self, factor: float, noise_std: float) -> "Form":
        """The posterior at `factor` times the fitted prior_std, and at `noise_std`."""

    @abstractmethod
    def to(self, device: torch.device) -> "Form": ...

    @abstractmethod
    def state_dict(self) -> tuple[Json, Tensors]:
        """Its part of a file. Every rank must call it, and the first gets the whole."""

    @classmethod
    @abstractmethod
    def from_state_dict(
        cls, header: Json, tensors: Tensors, ranks: Ranks, placed: Callable[[Tensor], Tensor]
    ) -> "Form | None":
        """The form that a file holds, if it is of this kind. `placed` copies to the device."""
