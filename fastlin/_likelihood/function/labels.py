"""Matching a batch's labels to the distribution that they are drawn from."""

import torch
from torch import Tensor
from torch import distributions as D

from ..._data import Batch
from ..._runtime.errors import FastlinError
from .calling import name_of, support_of


def matched(batch: Batch, distribution: D.Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """The labels in the distribution's shape, and which of its batch entries have theirs.

    A Categorical's labels may also be one-hot or soft, and then the likeliest class stands in.
    """
    given = batch.required_labels("Calibration").detach()
    labels, shape, event = given.to(like), distribution.batch_shape, distribution.event_shape
    masked = torch.zeros_like(labels).bool() if batch.masked is None else batch.masked
    masked = masked.to(labels.device)
    if isinstance(distribution, D.Categorical) and labels.shape == distribution.param_shape:
        labels, masked = labels.argmax(-1).to(like), masked.any(-1)
    own, wanted = labels.squeeze().shape, tuple(n for n in shape + event if n != 1)
    flat = 1 in (len(own), len(shape)) and labels.numel() == (shape + event).numel()
    if own != wanted and not flat:
        raise FastlinError(
            f"The labels of {batch.name} have shape {tuple(given.shape)}, but `task` gives a "
            f"{name_of(distribution)} of shape {tuple(shape + event)}. Reshape one to match, or "
            "fit without the labels, which only show what is missing."
        )
    labels, counted = labels.reshape(shape + event), ~masked.reshape(*shape, -1).any(-1)
    support = support_of(distribution)
    inside = (support.check(labels) & _by_entry(labels.isfinite(), support)).reshape(*shape, -1)
    if (outside := counted & ~inside.all(-1)).any():
        value = labels[outside][0]
        shown = f"{float(value):g}" if value.numel() == 1 else str(value.flatten()[:8].tolist())
        raise FastlinError(
            f"A label of {batch.name} is {shown}, which a {name_of(distribution)} cannot give. "
            "Correct it, mark it as missing with NaN, or use another distribution."
        )
    return labels, counted


def _by_entry(holds: Tensor, support: D.constraints.Constraint) -> Tensor:
    return holds.flatten(-support.event_dim).all(-1) if support.event_dim else holds


def shares_of(batch: Batch, distribution: D.Distribution, like: Tensor) -> Tensor | None:
    """What each of the distribution's batch entries counts for: its weight, or 0 with no label.

    None means that all count once. Any labels are checked.
    """
    shape, shares = distribution.batch_shape, None
    if batch.labels is not None:
        counted = matched(batch, distribution, like)[1]
        shares = None if batch.masked is None else counted.to(like)
    if batch.weights is None:
        return shares
    weights, entries = batch.weights.to(like), (shape + distribution.event_shape).numel()
    if weights.numel() not in (len(like), shape.numel(), entries):
        raise FastlinError(
            f"The weights of {batch.name} have shape {tuple(weights.shape)}. Give one for each "
            f"example, or for each entry of the distribution's batch shape, {tuple(shape)}."
        )
    if weights.numel() == len(like):
        weights = weights.reshape(-1, 1).expand(-1, shape.numel() // len(like))
    weights = weights.reshape(*shape, -1).mean(-1)
    return weights if shares is None else weights * shares
