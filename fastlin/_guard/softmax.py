"""What a guard reads from logits (..., C) alone.

Each score is a logarithm, so that a softmax that rounds to 0 or 1 makes no ties.
"""

import torch
from torch import Tensor

#: Stands for minus infinity, in the logit of a class that the model masks.
_LOWEST = -1e30


def by_class(logits: Tensor) -> Tensor:
    """`logits` in float32 or better. A single logit becomes two, of which the first is 0."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return torch.cat((torch.zeros_like(logits), logits), -1) if logits.shape[-1] == 1 else logits


def usable(logits: Tensor) -> Tensor:
    """Where there is a softmax: no logit is NaN, and the largest is finite."""
    return (logits - logits.amax(-1, keepdim=True)).exp().sum(-1).isfinite()


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Each logit less the largest, over the `temperature`."""
    return (logits - logits.amax(-1, keepdim=True)) / temperature


def doubt(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """The log odds against the likeliest class."""
    gaps = tempered(logits, temperature).clamp_min(_LOWEST)
    others = gaps.masked_fill(_likeliest(logits), _LOWEST)
    second = others.amax(-1, keepdim=True)
    return ((others - second).exp().sum(-1).log() + second[..., 0]).float()


def misfit(logits: Tensor) -> Tensor:
    """Minus the log probability of each class, but 0 for the likeliest, which is in every set.

    It has no temperature, since all the held-out labels go to set its threshold.
    """
    return (-logits.log_softmax(-1).clamp_min(_LOWEST)).masked_fill(_likeliest(logits), 0).float()


def _likeliest(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], device=logits.device) == logits.argmax(-1, keepdim=True)
