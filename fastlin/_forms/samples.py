"""A posterior held as samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._jacobian import Jacobian
from .._planner import Workload
from .._runtime.memory import padded
from .._runtime.ranks import Ranks, Shard
from .._runtime.scratch import at_once
from .form import Candidates, Form, Json, Moments, Scales, Tensors

#: The noise's variance as a multiple of the samples' own. The last keeps them in play.
_NOISES = 10 ** torch.arange(-4, 3.01, 0.25, dtype=torch.float64, device="cpu")
#: Entries of the deviations that are found at once, where they need not all be held.
_PRODUCTS = 1 << 22


@dataclass(frozen=True, kw_only=True)
class Samples(Form):
    """`offsets` has a row for each of this rank's samples.

    If they are `centred`, they are deviations from the mean. That is zero, or with targets is a
    further, last row: the two share a buffer, so that one sweep serves both.
    """

    exact: ClassVar[bool] = False

    offsets: Tensor
    centred: bool
    #: The factor that calibration has put on the deviations. `offsets` does not include it.
    spread: float = 1.0

    def from_products(self, output: Tensor, products: Tensor) -> Moments:
        """The moments, from J D for each row D of the offsets: (rows, N, ...)."""
        shift = None
        if self.centred and self.has_targets:
            products, shift = products[:-1], products[-1]
        elif self.centred:
            shift = output.new_zeros(()).expand_as(output)
        elif self.has_targets and self.spread != 1:
            shift = products.mean(0)
            products = products - shift
        return Moments(output, products if self.spread == 1 else products * self.spread, shift)

    def planned(self, workload: Workload) -> Workload:
        vectors = self.shard.most_rows + (self.centred and self.has_targets)
        return replace(workload, vectors=vectors, purpose="rows" if self.exact else "products")

    def moments(self, jacobian: Jacobian, jointly: bool) -> Moments:
        jacobian.require_products(self.shard.samples)
        products = self.shard.all_samples(jacobian.jvp(self.offsets))
        return self.from_products(jacobian.output, products.view(-1, *jacobian.output.shape))

    def deviations(self, jacobian: Jacobian) -> Iterator[Tensor]:
        step = at_once(max(1, _PRODUCTS // jacobian.n_rows), jacobian.output.nbytes)
        for some in self.offsets[: len(self.shard.rows)].split(step):
            yield jacobian.jvp(some).mul_(self.spread)

    def differentiated(self, output: Tensor, cotangents: Tensors) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            products = output.new_zeros(len(self.offsets), *output.shape).requires_grad_()
            moments = self.from_products(output, products)
            names = [name for name in ("deviations", "shift") if name in cotangents]
            total = torch.stack([(getattr(moments, n) * cotangents[n]).sum() for n in names]).sum()
        return self.offsets, torch.autograd.grad(total, products)[0]

    def candidates(self, jacobian: Jacobian) -> Candidates:
        moments = self.moments(jacobian, False).summarised(None)
        assert moments.variance is not None
        variances = moments.variance.reshape(1, -1).cpu().double()
        return Candidates(slice(None), moments.mean_shift.reshape(1, -1), variances)

    def noises(self, mean_variance: float) -> Tensor:
        return _NOISES * mean_variance

    def rescaled(self, factor: float, noise_std: float) -> "Samples":
        scales = Scales(factor * self.fitted_scales.prior_std, noise_std)
        return replace(self, calibrated=scales, spread=factor)

    def to(self, device: torch.device) -> "Samples":
        return replace(self, offsets=padded(self.offsets, device))

    def state_dict(self) -> tuple[Json, Tensors]:
        fitted = {
            "prior_std": self.fitted_scales.prior_std,
            "noise_std": self.scales.noise_std,
            "scale": self.spread,
            "uncalibrated": self.calibrated and self.fitted_scales,
            "seed": self.seed,
            "centre": ("zero", "row")[self.has_targets] if self.centred else "sampled",
            "split": self.shard.split,
        }
        return {"fitted": fitted}, {"offsets": self.shard.whole(self.offsets, self.n_params)}

    @classmethod
    def from_state_dict(
        cls, header: Json, tensors: Tensors, ranks: Ranks, placed: Callable[[Tensor], Tensor]
    ) -> "Samples | None":
        # The earliest files of format 1 lack all of these.
        defaults = {"noise_std": 0.0, "centre": "sampled", "split": "samples", "scale": 1.0}
        fitted: dict[str, Any] = defaults | header["fitted"]
        whole, before = tensors["offsets"], fitted.get("uncalibrated")
        shard = Shard(ranks, len(whole) - (fitted["centre"] == "row"), fitted["split"])
        scales = Scales(fitted["prior_std"] * fitted["scale"], fitted["noise_std"])
        return Samples(
            shard=shard,
            n_params=whole.shape[1],
            seed=fitted["seed"],
            fitted_scales=Scales(*before or (fitted["prior_std"], fitted["noise_std"])),
            calibrated=scales if before or fitted["scale"] != 1 else None,
            has_targets=fitted["task"] == "regression",
            offsets=placed(shard.part(whole)),
            centred=fitted["centre"] != "sampled",
            spread=fitted["scale"],
        )
