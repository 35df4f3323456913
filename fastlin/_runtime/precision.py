"""How coarsely a device rounds, given torch's TF32 settings."""

from typing import Any

import torch
from torch import nn

TF32_EPS = 2.0**-10


def tf32_settings() -> tuple[bool, bool]:
    """Whether a CUDA device may round float32 to TF32 in matrix products, and in convolutions."""
    backends: Any = torch.backends
    return (
        backends.cuda.matmul.fp32_precision == "tf32",
        backends.cudnn.conv.fp32_precision == "tf32",
    )


def has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules())


def rounding(dtype: torch.dtype, device: torch.device, convolves: bool = False) -> float:
    """The rounding unit of matrix products in `dtype`, and of convolutions if there are any."""
    if dtype == torch.float32 and device.type == "cuda":
        in_products, in_convolutions = tf32_settings()
        if in_products or (in_convolutions and convolves):
            return TF32_EPS
    return torch.finfo(dtype).eps


def between_passes(dtype: torch.dtype, device: torch.device, convolves: bool) -> float:
    """How far an output may move, as a share of its largest entry, when it is batched otherwise.

    A GPU's libraries choose their algorithms by the batch's size, and only some of them use TF32.
    """
    eps = torch.finfo(dtype).eps
    if dtype != torch.float32 or device.type != "cuda":
        return float(10 * eps**0.75)
    return (16 if rounding(dtype, device, convolves) > eps else 2) * TF32_EPS
