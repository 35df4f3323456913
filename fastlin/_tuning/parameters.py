"""Which parameters a regression varies when `params` is left out."""

import torch
from torch import nn

from .._model import is_continuous


def trained_names(model: nn.Module) -> list[str]:
    """The parameters that require grad; or if all are frozen, as for inference, every one."""
    usable = {
        name: p
        for name, p in model.named_parameters()
        if is_continuous(p) and p.numel() and p.layout == torch.strided
    }
    return [name for name, p in usable.items() if p.requires_grad] or list(usable)
