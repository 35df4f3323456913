"""What a function gives at made-up outputs shows which outputs it takes together, and its link."""

import torch
from torch import Tensor
from torch import distributions as D

from ..._jacobian.mixed import Grouping
from ..link import Link
from . import fisher
from .calling import Function, called, evaluating, support_of, widest

#: The most real examples that are tried.
_REAL = 8


def made_up(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Four examples' outputs of this `shape`. The first's are valid as nearly any parameter."""
    unit = fisher.irregular(torch.Size(shape), torch.empty(0, dtype=torch.float64, device="cpu"))
    return torch.stack((unit - 1, 4 * unit - 5, 6 - 6 * unit, 8 * unit - 8)).to(like)


def log_probabilities(distribution: D.Distribution, like: Tensor) -> Tensor:
    """Those of three fixed labels, (3, *batch_shape). Their size is compressed."""
    support, shape, found = support_of(distribution), distribution.event_shape, []
    for step in range(3):
        if not support.is_discrete:
            free = (onto := D.transform_to(support)).inverse_shape(shape)
            label = onto(like.new_full(free, 0.9 * step - 0.6))
        elif shape:
            label = (torch.arange(shape.numel()).view(shape) == step % shape.numel()).to(like)
        else:
            label = like.new_tensor(step**2).clamp_max(getattr(support, "upper_bound", step**2))
        found.append(distribution.log_prob(label.detach().expand(distribution.batch_shape + shape)))
    return widest(torch.stack(found)).nan_to_num(0, 0, 0).asinh()


def grouping_of(function: Function, real: Tensor) -> Grouping:
    """Groups of an example's outputs, such that each label depends on only one group.

    Some `real` outputs are tried too, since a clamp may be flat at all the made-up ones.
    """
    with evaluating(real.device, grad=True):
        some = widest(real.detach()[:: len(real) // _REAL + 1])
        output = torch.cat((made_up(real.shape[1:], some), some)).requires_grad_()
        logs = log_probabilities(called(function, output, real.dtype), output)
        values = (logs * fisher.irregular(logs.shape, logs)).sum(0)
        return fisher.grouping_of(fisher.gram(values, output), output)


def link_of(function: Function, shape: tuple[int, ...], like: Tensor) -> Link | None:
    """The link, if a classifier's logits are just its outputs over a temperature."""
    with evaluating(like.device, grad=False):
        output = made_up(shape, widest(like))[1:3]
        distribution = called(function, output, like.dtype)
        logits = widest(distribution.logits)  # type: ignore[attr-defined]
        axes: list[int | None] = [None]
        if not isinstance(distribution, D.Bernoulli):
            axes = [a for a in range(-len(shape), 0) if shape[a] == logits.shape[-1]]
            logits = logits - logits.mean(-1, True)
        for axis in axes if logits.numel() == output.numel() else ():
            own = output if axis is None else (output - output.mean(axis, True)).movedim(axis, -1)
            own, given = own.flatten(), logits.flatten()
            slope = float(own @ given / (own @ own))
            if slope > 0 and torch.allclose(given, slope * own, 1e-5, 1e-5):
                return Link(axis, float(f"{1 / slope:.7g}"), drawn=True)
    return None
