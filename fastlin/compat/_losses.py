"""The three losses and their metrics. Outputs `z` are (S, n, C); one logit means two classes."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._errors import InvalidValue

REGRESSION, LOGITS = "least_squares_regression", "least_squares_logits"
CROSS_ENTROPY = "cross_entropy"

METRICS = {
    REGRESSION: ("sq_loss", "grad_norm"),
    LOGITS: ("sq_loss", "ce_loss", "accuracy", "grad_norm"),
    CROSS_ENTROPY: ("ce_loss", "accuracy", "grad_norm"),
}
_LEAST_PROBABILITY = 1e-32
#: Fewer classes than this do not fill a vector register.
_FEW_CLASSES = 16


def class_labels(labels: Tensor | None, examples: int, classes: int, where: str) -> Tensor:
    """The labels as (n,): class numbers, or for one logit the probability of class 1."""
    if labels is None or labels.numel() != examples:
        found = "no labels" if labels is None else f"labels of shape {tuple(labels.shape)}"
        raise InvalidValue(
            f"There are {found} for the {examples} examples of {where}. Each item must be (x, y), "
            "with y one class number."
        )
    labels, top = labels.detach().flatten(), max(1, classes - 1)
    used = labels.double() if classes == 1 and not labels.is_mps else labels.long()
    if not ((used == labels) & (used >= 0) & (used <= top)).all():
        raise InvalidValue(
            f"The labels of {where} are not all class numbers from 0 to {top}. Renumber them, or "
            "pass task='regression'."
        )
    return used


def has_few_classes(z: Tensor) -> bool:
    """Whether the last axis is so short that torch's softmax is far quicker along another."""
    return z.is_cpu and z.shape[-1] < _FEW_CLASSES


def _over_classes(function: Callable[[Tensor, int], Tensor], z: Tensor) -> Tensor:
    return function(z.mT, -2).mT if has_few_classes(z) else function(z, -1)


def probabilities(z: Tensor) -> Tensor:
    return z.sigmoid() if z.shape[-1] == 1 else _over_classes(torch.softmax, z).contiguous()


def likelihood_residual(z: Tensor, labels: Tensor) -> Tensor:
    """The gradient of each example's cross-entropy with respect to `z`."""
    residual = probabilities(z).clamp_min_(_LEAST_PROBABILITY)
    if z.shape[-1] == 1:
        return residual.sub_(labels.to(z)[:, None])
    residual[:, torch.arange(len(labels), device=z.device), labels] -= 1
    return residual


def cross_entropy(z: Tensor, labels: Tensor, *, floored: bool = True) -> Tensor:
    if z.shape[-1] == 1:
        logs = torch.nn.functional.logsigmoid(torch.cat((-z, z), -1))
        weights = torch.stack((1 - labels, labels), -1).to(z)
    else:
        logs = _over_classes(torch.log_softmax, z).gather(-1, labels[:, None].expand(len(z), -1, 1))
        weights = z.new_ones(())
    if floored:
        logs = logs.clamp_min(z.new_tensor(torch.finfo(z.dtype).eps).log())
    return -(weights * logs).sum(-1).mean()


def accuracy(z: Tensor, labels: Tensor) -> Tensor:
    predicted = z[..., 0].sigmoid().round() if z.shape[-1] == 1 else z.argmax(-1)
    return (predicted == labels).to(z.dtype).mean()


def epoch_means(history: dict[str, list[float]]) -> dict[str, float]:
    """Each metric's mean, taken in the default dtype, which decides its last digits."""
    return {f"mean_{name}": torch.tensor(values).mean().item() for name, values in history.items()}
