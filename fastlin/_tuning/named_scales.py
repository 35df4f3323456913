"""The noise of each named output, and the prior that suits them all, from their estimates."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch, quoted
from .._jacobian import Jacobian
from .._likelihood import Estimate, TaskLikelihood, rms
from .._planner import Linearizer
from .._runtime.log import Log
from .._solvers import Prior
from .._solvers.evidence import OutputEstimates

#: The rows of each name, and the batches, that show the size of its gradient.
_ROWS, _BATCHES = 16, 2


class Reach(NamedTuple):
    """How the chosen parameters bear on each name."""

    #: The mean squared norm of each name's rows of J.
    levels: dict[str, float]
    #: Whether no parameter bears on two names, as with the last layers of separate heads.
    apart: bool


def reach(linearizer: Linearizer, batches: list[Batch]) -> Reach:
    """Measure a few rows of each name, in a few of the `batches`."""
    squares: dict[str, list[Tensor]] = {}

    def measure(jacobian: Jacobian) -> None:
        output, layout = jacobian.output, jacobian.info.layout
        assert layout is not None
        every = torch.arange(output.numel(), device=output.device).view(output.shape)
        generator = torch.Generator().manual_seed(0)
        for name, entries in layout.split(every).items():
            some = torch.randperm(entries.numel(), generator=generator, device="cpu")[:_ROWS]
            if len(some):
                chunks = jacobian.dense_chunks(entries.flatten()[some.sort().values])
                total = sum(rows.square().sum(0) for rows in chunks) / len(some)
                squares.setdefault(name, []).append(torch.as_tensor(total))

    for batch in batches[:: math.ceil(len(batches) / _BATCHES)]:
        linearizer.at(batch.inputs, measure, 1, 1)
    columns = {name: torch.stack(each).mean(0) for name, each in squares.items()}
    users = torch.stack([own > 0 for own in columns.values()]).sum(0)
    return Reach({name: float(own.sum()) for name, own in columns.items()}, bool(users.max() < 2))


def _priors(chosen: Reach, names: dict[str, int], spreads: Tensor) -> Tensor:
    """The prior at which each channel varies as much as its labels; or if unknown, the widest."""
    levels = [chosen.levels.get(name, 0.0) for name, count in names.items() for _ in range(count)]
    priors = (spreads / spreads.new_tensor(levels).sqrt()).nan_to_num(posinf=0)
    return priors.where(priors > 0, priors.max())


def adopted(
    found: OutputEstimates,
    variances: tuple[Tensor, Tensor, Tensor],
    chosen: Reach | None,
    likelihood: TaskLikelihood,
    prior: Prior,
    log: Log,
) -> TaskLikelihood:
    """Return `likelihood` with a noise for each name, unless that was given, and an estimate.

    `variances` are each channel's noise, and the arguments for `relative_scales`. The reach of the
    `chosen` parameters is None if they are the whole network's.
    """
    scales = likelihood.scales
    totals, spreads, typical, resolved = variances[0].new_tensor(
        [found.totals, found.spreads, found.typical, found.resolved]
    )
    shares = totals / totals.sum()
    noise = scales.pooled(variances[0], totals).sqrt() * scales.within_names(*variances[1:])
    noise = noise.maximum(scales.pooled(resolved, totals).sqrt())
    unknown = [name for name, own in scales.by_name(noise).items() if own.isnan().any()]
    noise = noise.nan_to_num(rms(noise[noise.isfinite()]))
    prior_std, gain = found.prior_variance**0.5, None
    if chosen is not None:  # the widest suits them all, unless each can have its own
        priors = _priors(chosen, scales.names or {}, spreads.maximum(noise).where(totals > 0, 0))
        prior_std = float(priors.max())
        if prior_std and chosen.apart and prior.std is None and prior.noise_std is None:
            prior_std = float(shares @ priors.square()) ** 0.5
            gain = priors / prior_std
    estimate = Estimate(prior_std, None, found.labels, by_evidence=chosen is None)
    if prior.noise_std is not None:
        return replace(likelihood, estimate=estimate)
    if unknown:
        log.warn(
            f"there are no labels for {quoted(unknown)}, so that noise is unknown, and is taken to "
            "be the others'. `variance` holds, but for intervals pass noise_std."
        )
    noise_std = float(shares @ noise.square()) ** 0.5
    relative = noise / noise_std / (1 if gain is None else gain)
    # A solver sees every label in the units of its own noise.
    left_out = float(1 / (shares / typical * relative.square())[totals > 0].sum())
    estimate = estimate._replace(
        noise_std=noise_std,
        spread=noise_std,  # the labels' own would be in unlike units
        left_out=left_out * (chosen is None),
        unsampled=1 - found.labels / float(totals.sum()),
    )
    log.add("Scales", "each name has its own noise, as below", noise_by_name=True)
    scales = replace(scales, noise=relative, fitted_gain=gain, gain=gain)
    return replace(likelihood, scales=scales, estimate=estimate)
