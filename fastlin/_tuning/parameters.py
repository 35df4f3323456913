"""Which parameters a regression varies when `params` is left out."""

import torch
from torch import nn

from .._data import Batches
from .._model import is_continuous

#: The most parameters, outputs an example, and labels at which the whole network counts as cheap.
_CHEAP_PARAMS, _CHEAP_OUTPUTS, _CHEAP_LABELS = 5_000_000, 16, 1 << 17


def default_params(model: nn.Module, batches: Batches) -> tuple[list[str] | None, str]:
    """All that was trained, where that is cheap, or None for the last layer; and that in words."""
    first, trained = batches.peek(1)[0], trained_names(model)
    labels = torch.atleast_1d(first.labels if first.labels is not None else torch.zeros(1))
    outputs, total = labels[0].numel(), labels.numel() * (batches.count or 1)
    if batches.examples and first.inputs.examples() == len(labels):
        total = batches.examples * outputs
    sizes = {
        "parameters": (sum(p.numel() for p in model.parameters()), _CHEAP_PARAMS),
        "outputs an example": (outputs, _CHEAP_OUTPUTS),
        "labels": (total, _CHEAP_LABELS),
    }
    for what, (size, most) in sizes.items():
        if size > most:
            return None, f"the last layer, as the whole network is costly at {size:,} {what}"
    return trained, "every parameter that was trained; params='last_layer' is quicker"


def trained_names(model: nn.Module) -> list[str]:
    """The parameters that require grad; or if all are frozen, as for inference, every one."""
    usable = {
        name: p
        for name, p in model.named_parameters()
        if is_continuous(p) and p.numel() and p.layout == torch.strided
    }
    return [name for name, p in usable.items() if p.requires_grad] or list(usable)
