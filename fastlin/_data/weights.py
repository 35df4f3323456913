"""The weight of each example, as a batch gives it."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.errors import FastlinError
from .arrays import input_tensor


def weight_tensor(value: Any, number: int, *, of_noise: bool) -> Tensor:
    """Batch `number`'s weights, checked. If `of_noise`, `value` holds standard deviations."""
    what = f"The {'values of noise_std' if of_noise else 'weights'} in batch {number}"
    given = input_tensor(value, what).detach()
    if given.is_complex() or given.is_nested or given.layout != torch.strided:
        raise FastlinError(f"{what} must be a dense tensor of real numbers, one for each example.")
    given = torch.atleast_1d(given.to(torch.float32 if given.is_mps else torch.float64))
    weights = given**-2 if of_noise else given
    if not (usable := (given >= 0) & given.isfinite() & weights.isfinite()).all():
        rule = "positive." if of_noise else "not negative. A weight of zero leaves an example out."
        raise FastlinError(f"{what} include {given[~usable][0]:g}. They must be finite and {rule}")
    return weights
