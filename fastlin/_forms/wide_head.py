"""The exact posterior of a last layer with so many classes that its samples are never held."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian
from .._jacobian.features import Features
from .._planner import Workload
from .._runtime.memory import allocate
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import require_scratch
from .form import Candidates, Form, Json, Moments, Scales, Tensors
from .low_rank import Spectrum

#: The entries of a classifier's samples, beyond which they are drawn when they are needed.
MOST_HELD = 1 << 24


@dataclass(frozen=True, kw_only=True)
class WideHead(Form):
    """As `LowRank`, and with the same samples, but it holds only a basis of the features."""

    exact: ClassVar[bool] = True

    spectrum: Spectrum

    def planned(self, workload: Workload) -> Workload:
        return replace(workload, vectors=1, purpose="rows")

    def _sample(self) -> Tensor:
        basis, what = self.spectrum.basis, f"One sample of {self.n_params:,} parameters"
        require_scratch(self.n_params * basis.element_size(), what, "Choose fewer parameters")
        return allocate((1, self.n_params), basis.dtype, basis.device, zero=False)

    def deviations(self, jacobian: Jacobian) -> Iterator[Tensor]:
        """The posterior's square root is applied to the features, which are fewer than classes."""
        term, sample, scales = jacobian.features, self._sample(), self.scales
        if term and term.head == self.spectrum.head:
            shrunk = self.spectrum.shrunk(term.features, scales.ridge)
            term = Features(term.head, shrunk, term.slopes, term.positions)
            for number in range(self.shard.samples):
                kernels.fill_normal(sample, self.seed, scales.prior_std, number)
                yield term.jvp(sample)
            return
        for number in range(self.shard.samples):
            self.spectrum.draw(sample, self.seed, scales, number)
            yield jacobian.jvp(sample)

    def independent_variance(self, jacobian: Jacobian) -> Tensor | None:
        return self.spectrum.independent_variance(jacobian, self.scales)

    def moments(self, jacobian: Jacobian, jointly: bool) -> Moments:
        jacobian.require_products(self.shard.samples, copies=1.5)
        output = jacobian.output
        deviations = output.new_empty(self.shard.samples, *output.shape)
        for out, one in zip(deviations, self.deviations(jacobian), strict=True):
            out.copy_(one.view_as(output))
        variance, factor = self.spectrum.variance(jacobian, self.scales, jointly)
        shift = output.new_zeros(()).expand_as(output)
        return Moments(output, deviations, shift, variance, exact=True, factor=factor)

    def differentiated(self, output: Tensor, cotangents: Tensors) -> tuple[Tensor, Tensor]:
        offsets = self.spectrum.basis.new_empty(self.shard.samples, self.n_params)
        self.spectrum.draw(offsets, self.seed, self.scales, 0)
        return offsets, cotangents["deviations"]

    def factor_of(self, rows: Tensor) -> Tensor:
        return self.spectrum.factor_of(rows, self.scales.ridge) * self.scales.prior_std

    def candidates(self, jacobian: Jacobian) -> Candidates:
        raise NotImplementedError("a regression's samples are held")

    def noises(self, mean_variance: float) -> Tensor:
        raise NotImplementedError("a regression's samples are held")

    def rescaled(self, factor: float, noise_std: float) -> "WideHead":
        return replace(self, calibrated=Scales(factor * self.fitted_scales.prior_std, noise_std))

    def to(self, device: torch.device) -> "WideHead":
        return replace(self, spectrum=self.spectrum.to(device))

    def state_dict(self) -> tuple[Json, Tensors]:
        described, tensors = self.spectrum.state_dict()
        sizes = {"samples": self.shard.samples, "parameters": self.n_params, "seed": self.seed}
        scales = {"scales": self.fitted_scales, "calibrated": self.calibrated}
        return {"wide head": {"spectrum": described} | sizes | scales}, tensors

    @classmethod
    def from_state_dict(
        cls, header: Json, tensors: Tensors, ranks: Ranks, placed: Callable[[Tensor], Tensor]
    ) -> "WideHead | None":
        if not (saved := header.get("wide head")):
            return None
        return cls(
            shard=Shard(ranks, saved["samples"], "examples"),
            n_params=saved["parameters"],
            seed=saved["seed"],
            fitted_scales=Scales(*saved["scales"]),
            calibrated=saved["calibrated"] and Scales(*saved["calibrated"]),
            has_targets=False,
            spectrum=Spectrum.from_state_dict(saved["spectrum"], tensors, placed),
        )
