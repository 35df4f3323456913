"""Which parameters a regression varies when `params` is left out."""

import math

import torch
from torch import Tensor, nn

from .._model import is_continuous

#: A last layer stands for a network if it has this many times the parameters of the rest.
_OUTWEIGHS = 19


def head_suffices(model: nn.Module, labels: Tensor | None) -> bool:
    """Whether a last layer's deviation is close to the whole network's, even far from the data.

    That is so after one small hidden layer, if both layers widen. An example's `labels` then fix
    the hidden values, which are linear in that layer's weights, and a new kind of input has new
    features. It is not so after two hidden layers, however small.
    """
    owners = [m for m in model.modules() if list(m.parameters(recurse=False))]
    layers = [m for m in owners if type(m) is nn.Linear]
    if labels is None or not len(owners) == len(layers) == 2:
        return False
    (hidden, inputs), (outputs, features) = (layer.weight.shape for layer in layers)
    body, head = (sum(p.numel() for p in layer.parameters()) for layer in layers)
    widens = inputs <= hidden == features <= outputs <= math.prod(labels.shape[1:])
    all_trained = len({p.requires_grad for p in model.parameters()}) == 1
    return widens and all_trained and head >= _OUTWEIGHS * body


def trained_names(model: nn.Module) -> list[str]:
    """The parameters that require grad; or if all are frozen, as for inference, every one."""
    usable = {
        name: p
        for name, p in model.named_parameters()
        if is_continuous(p) and p.numel() and p.layout == torch.strided
    }
    return [name for name, p in usable.items() if p.requires_grad] or list(usable)
