"""What a regression chooses before its fit: the scales, and each output's share."""

from dataclasses import replace
from functools import partial

import torch

from .._data import Batches, Inputs
from .._data.sample import sample
from .._likelihood import Estimate, Gaussian, TaskLikelihood, relative_scales
from .._model import Columns, Readout
from .._operators import DatasetJacobian
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._solvers import Prior, evidence
from .parameters import trained_names

#: The most bytes of a loader's batches that are held while a sample of them is drawn.
_READ_AHEAD = 1 << 28
#: In comparing outputs: the most error for a unit of noise, and the labels that earn half weight.
_NOISE_TOLD, _FEW_LABELS = 10, 30


def with_estimates(
    likelihood: TaskLikelihood,
    linearizer: Linearizer,
    batches: Batches,
    prior: Prior,
    readout: Readout,
    progress: bool,
) -> tuple[TaskLikelihood, str]:
    """Return `likelihood` with an estimate of the scales left out, and why that failed, if so."""
    chosen, trained = linearizer.columns.names, trained_names(linearizer.model)
    whole = set(trained) <= set(chosen)
    given = prior.noise_std is not None and (prior.std is not None or not whole)
    if given or batches.peek(1)[0].labels is None:  # the fit says what is missing
        return likelihood, ""
    model, dtype, budget = (
        linearizer.adapter.model,
        linearizer.adapter.dtype,
        linearizer.budget,
    )
    wide = Linearizer(
        model, Columns(model, trained + chosen), dtype, budget, None, Readout(readout.output)
    )
    wide.adapter.warns_of_hidden = False
    with wide.session():
        wide.keep_graph_whole(batches)
        most, ahead = evidence.sample_size(wide.columns.n_params), min(_READ_AHEAD, budget // 8)
        size = partial(_batch_size, wide, batches.typical_size())
        drawn = sample(batches, likelihood.read, size, most, ahead)

    def work() -> evidence.OutputEstimates | None:
        plain = Gaussian(likelihood.class_axis, ignores=False, conventions=likelihood.conventions)
        with DatasetJacobian(wide, data, plain, progress=progress) as J:
            return evidence.estimate(J, wide.workload(1, 1), drawn.growth, prior.seed)

    data, found, failure = Batches(drawn.batches, None), None, ""
    if drawn.batches and linearizer.ranks.rank == 0:
        try:
            found = wide.run(work, data)
        except FastlinError as error:  # if the data is at fault, the fit says so itself
            failure = str(error)
    shared, failure = linearizer.ranks.all_gather_object([found, failure])[0]
    if shared is not None:
        likelihood = _adopt(evidence.OutputEstimates(*shared), likelihood, linearizer, prior, whole)
    return likelihood, failure


def _batch_size(linearizer: Linearizer, size: int, inputs: Inputs) -> int | None:
    """A size for new batches of examples like `inputs`, or None if they depend on each other."""
    if not linearizer.adapter.splits(inputs) and (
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
) -> TaskLikelihood:
    prior_std = found.prior_variance**0.5 if whole else None
    if prior.noise_std is not None:
        return replace(likelihood, estimate=Estimate(prior_std, None, found.labels))
    # Fewer parameters cannot express the rest of the network's uncertainty, so it counts as noise.
    each = found.noise if whole or found.head else found.error
    variances, counts = torch.tensor([each, found.counts], dtype=torch.float64, device="cpu")
    # Each output was looked at alone. Together they are surer, and the noise must make up for that.
    left_out = found.typical if whole and len(each) > 1 else 0.0
    noise_std = float(variances[counts > 0].mean()) ** 0.5
    likelihood = replace(
        likelihood, estimate=Estimate(prior_std, noise_std, found.labels, left_out)
    )
    # Few labels hardly tell the noise from the rest of the error, and may put it near zero.
    steadier = variances.maximum(variances.new_tensor(found.error) / _NOISE_TOLD)
    if (relative := relative_scales(steadier, counts.square() / (counts + _FEW_LABELS))) is None:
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
