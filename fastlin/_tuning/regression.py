"""What a regression chooses before its fit: its scales, its outliers, and its mean's move."""

import math
from dataclasses import replace
from functools import partial

import torch

from .._data import Batches, Inputs
from .._data.sample import as_batches, sample
from .._likelihood import (
    Estimate,
    Gaussian,
    OutputScales,
    TaskLikelihood,
    named,
    relative_scales,
    rms,
)
from .._model import Columns, Readout
from .._operators import DatasetJacobian
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._runtime.log import Log
from .._solvers import Prior, evidence, large_batches
from .._solvers.validation import Given
from . import named_scales
from .named_scales import Reach
from .noise_floor import noise_floor
from .parameters import trained_names
from .uneven_noise import Uneven, profile_of, uneven_noise

#: The most bytes of a loader's batches that are held while a sample of them is drawn.
_READ_AHEAD = 1 << 28
#: In comparing outputs: the most error for a unit of noise, and the labels that earn half weight.
_NOISE_TOLD, _FEW_LABELS = 10, 30
#: New data may surprise the network. So in an update a plain mistake is this many of the labels'
#: standard deviations off, and there are none after a fit on fewer labels than this.
_SURPRISE, _SETTLED = 30, 100


def with_estimates(
    likelihood: TaskLikelihood,
    linearizer: Linearizer,
    batches: Batches,
    prior: Prior,
    readout: Readout,
    progress: bool,
    alone: bool = False,
) -> tuple[TaskLikelihood, str]:
    """Return `likelihood` with an estimate of the scales left out, and why that failed, if so.

    With `alone`, it looks at the chosen parameters alone, and not at the whole network.
    """
    chosen, trained = linearizer.columns.names, trained_names(linearizer.model)
    whole = set(trained) <= set(chosen)
    if prior.given() or batches.peek(1)[0].labels is None:  # the fit says what is missing
        return likelihood, ""
    if prior.noise_std is not None or alone:  # only the noise needs the whole network
        trained = []
    factors = likelihood.scales.noise
    plain_noise = readout.noise is None and (factors is None or readout.names)
    given = Given(
        prior.std**2 if prior.std and (whole or not trained) else None,
        prior.noise_std**2 if prior.noise_std is not None and plain_noise else None,
        1.0 if factors is None or not readout.names else factors,
    )
    model, dtype, budget = linearizer.adapter.model, linearizer.adapter.dtype, linearizer.budget
    names, head_only = trained + chosen, not trained and (linearizer.head_only or None)
    columns = Columns(model, names) if names else "last_layer"
    settings = dtype, budget, None, replace(readout, noise=None)
    wide = Linearizer(model, columns, *settings, head_only)
    wide.adapter.warns_of_hidden = False
    with wide.session():
        wide.keep_graph_whole(batches)
        most = evidence.sample_size(wide.columns.n_params or 1)
        size = partial(_batch_size, wide, batches)
        drawn = sample(batches, likelihood.read, size, most, min(_READ_AHEAD, budget // 8))

    def work() -> tuple[evidence.OutputEstimates, Uneven | None, list[list[float]] | None] | None:
        plain = Gaussian(likelihood.class_axis, ignores=False, conventions=likelihood.conventions)
        plain = replace(plain, scales=OutputScales(names=likelihood.scales.names))
        with DatasetJacobian(wide, data, named.with_names(plain), progress=progress) as J:
            found = evidence.estimate(J, wide.workload(1, 1), drawn, given, prior.seed)
        if found is None or prior.noise_std is not None:
            return found and (found[0], None, None)
        doubted, weighted = whole or found[0].head, likelihood.scales.plain_weight is not None
        floor = noise_floor(*found, doubted=doubted) if weighted else None
        return found[0], uneven_noise(*found, doubted=doubted), floor

    data, found, reach, failure = as_batches(drawn, batches), None, None, ""
    if drawn.batches and linearizer.ranks.rank == 0:
        try:
            found = large_batches.allowing(data, partial(wide.run, work, data))
            if found and readout.names and not whole:
                own = Columns(model, chosen) if chosen else "last_layer"
                narrow = Linearizer(model, own, *settings, linearizer.head_only or None)
                reach = named_scales.reach(narrow, drawn.batches)
        except FastlinError as error:  # if the data is at fault, the fit says so itself
            failure = str(error)
    shared, reach, failure = linearizer.ranks.all_gather_object([found, reach, failure])[0]
    if failure and readout.names and trained and not whole:  # one noise would not suit them all
        known = likelihood, linearizer, batches, prior, readout, progress
        return with_estimates(*known, alone=True)[0], failure
    if shared is not None:
        estimates = evidence.OutputEstimates(*shared[0])
        likelihood = _adopt(
            estimates, likelihood, linearizer, prior, whole, reach and Reach(*reach)
        )
        likelihood = _with_mean_and_noise(
            estimates, shared[1], shared[2], likelihood, linearizer.log
        )
        likelihood = _with_limits(estimates, likelihood, linearizer, drawn.of_all)
    return likelihood, failure


def _with_mean_and_noise(
    found: evidence.OutputEstimates,
    uneven: Uneven | None,
    floor: list[list[float]] | None,
    likelihood: TaskLikelihood,
    log: Log,
) -> TaskLikelihood:
    """Return `likelihood` with the share of its move that the mean keeps, and any uneven noise."""
    shift = found.shift
    if found.dependent:
        remark = "nearby examples share their noise, so held-out blocks chose the scales"
        log.add("Scales", remark, dependent=True)
    if shift < 1:
        log.add("Mean", f"held-out blocks support {shift:.0%} of its move", fitted_shift=shift)
    profile = None if uneven is None else profile_of(*uneven)
    if profile is not None:
        low, high = profile.least.min().exp(), profile.greatest.max().exp()
        remark = f"the noise varies with the input, from {low:.2g} to {high:.2g} times its level"
        log.add("Scales", remark, uneven=True)
    scales = replace(likelihood.scales, fitted_shift=shift, shift=shift, profile=profile)
    if floor is not None:
        parts = torch.tensor(floor, dtype=torch.float64, device="cpu").view(2, *found.shape)
        remark = f"at any weight, a new label keeps {parts[1].max().sqrt():.2g} times noise_std"
        log.add("Scales", remark)
        scales = replace(scales, floor=parts)
    return replace(likelihood, scales=scales)


def _with_limits(
    found: evidence.OutputEstimates,
    likelihood: TaskLikelihood,
    linearizer: Linearizer,
    of_all: bool,
) -> TaskLikelihood:
    """Add the outliers' limits, from a sample that may not be `of_all` the data."""
    limits, spreads, *bulks = torch.tensor(
        [found.limits, found.spreads, *found.bulks], dtype=torch.float64, device="cpu"
    )
    later = limits.maximum(_SURPRISE * spreads) if found.labels >= _SETTLED else limits + math.inf
    if not (of_all or found.has_outliers):  # the data that were not read may be of another kind
        limits = later
    scales = replace(
        likelihood.scales, limits=torch.stack((limits, later, *bulks)).view(4, *found.shape)
    )
    if found.scatter is not None:
        units, fixed = limits.new_tensor(found.scatter)
        scales = replace(scales, scatter=torch.stack((units.sqrt(), fixed)).view(2, *found.shape))
    # Leaving out only some of an example's outputs would stop a last layer's sharing their rows.
    masks = found.has_outliers and not (linearizer.last_layer and len(limits) > 1)
    return replace(likelihood, scales=scales, outliers="masked" if masks else "rare")


def _batch_size(linearizer: Linearizer, batches: Batches, inputs: Inputs) -> int | None:
    """A size for new batches of examples like `inputs`, or None if they depend on each other."""
    size, tried = batches.typical_size(), batches.row_bytes > 0
    if not (tried or linearizer.adapter.splits(inputs)) and (
        size > 1 or linearizer.adapter.uses_batch_statistics
    ):
        return None
    return linearizer.size_for_graph(inputs, size, linearizer.budget)


def _adopt(
    found: evidence.OutputEstimates,
    likelihood: TaskLikelihood,
    linearizer: Linearizer,
    prior: Prior,
    whole: bool,
    reach: Reach | None,
) -> TaskLikelihood:
    # Fewer parameters cannot express the rest of the network's uncertainty, so it counts as noise.
    each = found.noise if whole or found.head else found.error
    if (
        len(each) > 1 or reach
    ) and not whole:  # nor can they mend an output that the network fits badly
        each = list(map(max, each, found.residual))
    variances, counts = torch.tensor([each, found.counts], dtype=torch.float64, device="cpu")
    # Few labels hardly tell the noise from the rest of the error, and may put it near zero.
    steadier = variances.maximum(variances.new_tensor(found.error) / _NOISE_TOLD)
    worth = counts.square() / (counts + _FEW_LABELS)
    if likelihood.scales.names:
        known = variances, steadier, worth
        return named_scales.adopted(found, known, reach, likelihood, prior, linearizer.log)
    prior_std = found.prior_variance**0.5 if whole else None
    spread = rms(torch.tensor(found.spreads, device="cpu")) if found.has_outliers else 0.0
    if prior.noise_std is not None:
        return replace(likelihood, estimate=Estimate(prior_std, None, found.labels, spread))
    # All the labels and outputs together are surer than the sample, so the noise may have to rise.
    left_out = float(counts.new_tensor(found.typical)[counts > 0].mean()) * whole
    unsampled = 1 - found.labels / sum(found.totals)
    noise_std = float(variances[counts > 0].mean()) ** 0.5
    likelihood = replace(
        likelihood,
        estimate=Estimate(prior_std, noise_std, found.labels, spread, left_out, unsampled),
    )
    if (relative := relative_scales(steadier, worth)) is None:
        return likelihood
    relative, scales = relative.view(found.shape), likelihood.scales
    if linearizer.last_layer or found.head:  # with priors in proportion, all are fitted alike
        scales = replace(scales, fitted_gain=relative, gain=relative)
    else:
        # Where the noise is tinier still, the output's prior shrinks in proportion.
        noise = relative.maximum(
            relative.new_tensor(found.resolved).sqrt().view_as(relative) / noise_std
        )
        gain = None if noise.equal(relative) else relative / noise
        scales = replace(scales, noise=noise, fitted_gain=gain, gain=gain)
    span = f"{relative.min():.2g} to {relative.max():.2g}"
    linearizer.log.add("Scales", f"each output has its own noise, {span} times noise_std")
    return replace(likelihood, scales=scales)
