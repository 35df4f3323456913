"""What a regression chooses before its fit: the parameters, the scales, and each output's share."""

from dataclasses import replace

import torch
from torch import nn

from .._data import Batches
from .._data.sample import sample
from .._likelihood import Estimate, Gaussian, TaskLikelihood, relative_scales
from .._model import Columns, Readout, is_continuous
from .._operators import DatasetJacobian
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._solvers import Prior, evidence

#: The whole network is cheap up to so many parameters, outputs of an example, and labels in all.
_CHEAP_PARAMS, _CHEAP_OUTPUTS, _CHEAP_LABELS = 5_000_000, 16, 1 << 17
#: The most bytes of a loader's batches that are held while a sample of them is drawn.
_READ_AHEAD = 1 << 28


def default_params(model: nn.Module, batches: Batches) -> tuple[bool, str]:
    """Whether to take the whole network, which is where that is cheap; and the choice in words."""
    first = batches.head(1)[0]
    labels = torch.atleast_1d(first.required_labels("Regression"))
    outputs = labels[0].numel()
    total = (
        batches.examples * outputs
        if batches.examples and first.inputs.examples() == len(labels)
        else labels.numel() * (batches.count or 1)
    )
    sizes = {
        "parameters": (sum(p.numel() for p in model.parameters()), _CHEAP_PARAMS),
        "outputs an example": (outputs, _CHEAP_OUTPUTS),
        "labels": (total, _CHEAP_LABELS),
    }
    for what, (size, most) in sizes.items():
        if size > most:
            return False, f"the last layer, as the whole network is costly at {size:,} {what}"
    return True, "the whole network, as that is cheap"


def estimate_scales(
    likelihood: TaskLikelihood,
    linearizer: Linearizer,
    batches: Batches,
    prior: Prior,
    readout: Readout,
    progress: bool,
) -> None:
    """Give `likelihood` what the trained network's kernel shows of the scales left out."""
    model, chosen = linearizer.adapter.model, linearizer.columns.names
    floats = {
        n: p
        for n, p in linearizer.model.named_parameters()
        if is_continuous(p) and p.numel() and p.layout == torch.strided
    }
    trained = [name for name, p in floats.items() if p.requires_grad] or list(floats)
    whole = set(trained) <= set(chosen)
    if prior.noise_std is not None and (prior.std is not None or not whole):
        return
    budget = linearizer.workload(1, 1).budget
    columns = Columns(model, [*trained, *chosen])
    wide = Linearizer(
        model, columns, linearizer.adapter.dtype, budget, readout=Readout(readout.output)
    )
    with wide.session():
        wide.keep_graph_whole(batches)
        drawn = sample(
            batches,
            likelihood.read,
            wide.adapter.splits,
            evidence.MOST_LABELS,
            min(_READ_AHEAD, budget // 8),
        )
    if not drawn.batches:
        return

    def work() -> evidence.OutputEstimates | None:
        plain = Gaussian(likelihood.class_axis, ignores=False)
        with DatasetJacobian(
            wide, data, plain, progress=progress and not linearizer.ranks.rank
        ) as J:
            return evidence.estimate(J, wide.workload(1, 1), drawn.growth, prior.seed)

    data = Batches(drawn.batches, None)
    try:
        found = wide.run(work, data)
    except FastlinError as error:
        likelihood.failure = str(error)
        return
    if found is None:
        return
    prior_std = found.prior_variance**0.5 if whole else None
    if prior.noise_std is not None:
        likelihood.estimate = Estimate(prior_std, None, found.labels)
        return
    # Fewer parameters cannot express the rest of the network's uncertainty, so it counts as noise.
    variances = found.noise if whole or found.head else found.error
    level = float(variances[found.counts > 0].mean()) ** 0.5
    likelihood.estimate = Estimate(prior_std, level, found.labels)
    if (relative := relative_scales(variances, found.counts)) is not None:
        relative = relative.view(found.shape)
        if (
            linearizer.last_layer or found.head
        ):  # with its prior in proportion, each output is fitted alike
            likelihood.scales = replace(likelihood.scales, fitted_gain=relative, gain=relative)
        else:
            likelihood.scales = replace(likelihood.scales, noise=relative)
        linearizer.log.add(
            "Scales",
            f"each output has its own noise, {relative.min():.2g} to {relative.max():.2g} times "
            "noise_std",
        )
