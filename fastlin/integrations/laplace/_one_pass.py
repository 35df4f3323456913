"""The posterior that `fastlin.fit` would find, which serves any scalar prior and any noise."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..._data import Batches
from ..._forms import Form, Kernel, Resolution, Spectral
from ..._forms.resolution import FREE
from ..._likelihood import Tally
from ..._operators import DatasetJacobian
from ..._planner import Linearizer
from ..._runtime.log import Log
from ..._runtime.ranks import Ranks, Shard
from ..._solvers import Auto, Driver, Prior
from ._curvature import Curvature


class _Quiet(Log):
    """A solver's warnings are of the scales that it was given, which here may still change."""

    def warn(self, message: str, heading: str = "Warning", **facts: Any) -> None:
        return


def _error(resolution: Resolution, freedom: float) -> float:
    """Twice the relative standard error that a sketch gives a standard deviation."""
    sizes = (resolution.width, resolution.columns), (resolution.rows, resolution.outputs)
    return math.sqrt(sum(2 / (kept - freedom) for kept, whole in sizes if kept < whole))


@dataclass(eq=False)
class OnePass:
    """A `form` whose rows' Gram matrix is G. Its ridge is the prior's precision over G's factor."""

    form: Form

    @classmethod
    def fit(
        cls,
        linearizer: Linearizer,
        batches: Batches,
        curvature: Curvature,
        prior: Prior,
        samples: int,
        progress: bool,
    ) -> "OnePass | None":
        """Return None if the solver left some rows out, as it does of very many classes."""

        def solve() -> Form:
            tally, shard = Tally(curvature, batches), Shard(linearizer.ranks, samples)
            with DatasetJacobian(
                linearizer, batches, curvature, tally=tally, shard=shard, progress=progress
            ) as J:
                J.log = _Quiet()
                run = Auto()._start(J, prior, linearizer.workload(samples, 2), None)
                return Driver(run, J, None).solve()

        form = linearizer.run(solve, batches)
        rows = sum(counts.rows for counts in curvature.counts.values())
        return cls(form) if form.distribution.labels == rows else None

    def serves(self, ridge: float, tolerance: float) -> bool:
        """Whether it gives standard deviations at `ridge` to within the share `tolerance`."""
        held = self.form.distribution
        if not isinstance(held, Spectral) or held.resolution is None:
            return True
        shares = held.resolution.shares(held.spectrum, held.solved_at(ridge).ridge)
        return shares.free > 1.001 * FREE and _error(held.resolution, shares.freedom) <= tolerance

    def at(self, factor: float, prior: float) -> Form:
        """Return the posterior whose precision is `factor` G + `prior`."""
        std, noise_std, held = prior**-0.5, factor**-0.5, self.form.distribution
        if not all(map(partial(math.isclose, rel_tol=1e-12), held.scales, (std, noise_std))):
            self.form = self.form.rescaled(std / held.fitted_scales.prior_std, noise_std)
        return self.form

    @cached_property
    def _eigenvalues(self) -> Tensor:
        held = self.form.distribution
        if isinstance(held, Spectral):
            return held.spectrum.eigenvalues
        assert isinstance(held, Kernel)
        with torch.inference_mode(False):
            return held.eigenvalues()

    def log_det_ratio(self, ridge: Tensor) -> Tensor:
        """log det(I + G / ridge), which can be differentiated once."""
        held, wide = self.form.distribution, ridge.cpu().double()
        if not isinstance(held, Spectral) or (sizes := held.resolution) is None:
            return (self._eigenvalues / wide).log1p().sum().to(ridge)
        # Its slope in log ridge is minus the degrees of freedom, and this is the integral of that.
        own = held.solved_at(float(wide.detach())).ridge
        freedom, value = held.spectrum.freedom(own), float((self._eigenvalues / own).log1p().sum())
        for kept, whole in (sizes.width, sizes.columns), (sizes.rows, sizes.outputs):
            if kept < whole:
                value += kept * math.log1p(-freedom / kept) - whole * math.log1p(-freedom / whole)
        return (value - freedom * (wide / wide.detach()).log()).to(ridge)

    def draws(self, count: int, seed: int) -> Tensor:
        """Return `count` new offsets from the mean, (count, P), at the latest scales."""
        return replace(self.form, distribution=self.form.distribution.redrawn(count, seed)).draws()

    def state_dict(self) -> dict[str, Any]:
        header, tensors = self.form.state_dict()
        return {"header": json.dumps(header), "tensors": tensors}

    @classmethod
    def from_state_dict(cls, saved: dict[str, Any], device: torch.device) -> "OnePass":
        header, tensors = json.loads(saved["header"]), saved["tensors"]
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        return cls(Form.from_state_dict(header, tensors, Ranks(), lambda t: t.to(device)))
