"""Choosing the scale of the samples' spread on validation data."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ._errors import InvalidValue
from ._losses import class_labels, has_few_classes
from .util import multiclass_probit_probs

_LEVELS = 11


def _miscalibration(errors: Tensor, variance: Tensor) -> Callable[[float], float]:
    """The mean squared gap of `calibration_curve_r` at a scale, from errors sorted once."""
    nominal = torch.linspace(0, 1, _LEVELS, device="cpu")
    widths = torch.special.ndtri((1 + nominal.double()) / 2).numpy()
    ordered = np.sort((errors.cpu() / variance.cpu().double().sqrt()).numpy())

    @cache
    def gap(*covered: int) -> float:
        observed = nominal.new_tensor([count / len(ordered) for count in covered])
        return float((observed - nominal).square().mean())

    return lambda scale: gap(*ordered.searchsorted(scale * widths).tolist())


def objective(
    task: str, targets: list[Tensor | None], mean: Tensor, variance: Tensor
) -> Callable[[float], float]:
    """What is to be minimised over the scale. `mean` and `variance` are (N, C)."""
    given = [part.flatten() for part in targets if part is not None]
    y = torch.cat(given).detach().to(mean.device) if given else None
    if task == "ece":
        if y is None or y.numel() != mean.numel():
            raise InvalidValue(
                f"task='ece' needs a target for each of the {tuple(mean.shape)} outputs, and got "
                f"{0 if y is None else y.numel()}. For class labels, pass task='lppd'."
            )
        if not y.isfinite().all():
            raise InvalidValue("The validation targets hold NaN or infinite values. Remove them.")
        return _miscalibration((y - mean.flatten()).abs(), variance.flatten())

    labels = class_labels(y, len(mean), mean.shape[1], "the validation data").long()[:, None]
    if mean.shape[1] == 1:
        mean, variance = (torch.cat((torch.zeros_like(t), t), 1) for t in (mean, variance))
    if has_few_classes(mean):  # as (1, C, N)
        mean, variance, labels = (t.T.contiguous()[None] for t in (mean, variance, labels))

    def surprise(scale: float) -> float:
        probabilities = multiclass_probit_probs(mean, scale**2 * variance)
        return -float(probabilities.gather(1, labels).log().mean())

    return surprise
