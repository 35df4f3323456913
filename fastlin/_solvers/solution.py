"""What a solver hands back."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .spectrum import Spectrum

#: Where the posterior's mean is: known only through the samples, at zero, or in an extra last row
#: of the offsets, from which the other rows are deviations.
Centre = Literal["sampled", "zero", "row"]


@dataclass
class Solution:
    offsets: Tensor
    centre: Centre
    prior_std: float
    noise_std: float
    residuals: list[float]
    steps: int
    lr: float | None = None
    spectrum: Spectrum | None = None
