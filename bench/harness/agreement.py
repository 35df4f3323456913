"""The check that fastlin and the baseline changed the offsets in the same way.

A few steps move the offsets by a tiny fraction of their size, so those of a right and a wrong
program look alike. What is compared is the change, D - D0, at fixed columns of every parameter.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: Each parameter's offsets at its `compared_columns`, (T, columns).
Subsample = Mapping[str, NDArray[np.float32]]

#: The largest error allowed in any one parameter, relative to that parameter's change.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}
_COLUMNS = 2048


def compared_columns(size: int) -> Tensor:
    """The entries compared in a parameter of `size` entries."""
    if size <= _COLUMNS:
        return torch.arange(size)
    return torch.randint(size, (_COLUMNS,), generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Agreement:
    """The result of `compare`. `fault` says what is wrong, and is None if the two agree.

    `error` and `rounding` cover all the columns, and are relative to their change.
    """

    error: float
    rounding: float
    tolerance: float
    fault: str | None


def compare(
    start: Subsample, expected: Subsample, got: Subsample, steps: int, dtype: str
) -> Agreement:
    """Compares `got` with `expected`, both of which are `steps` steps on from `start`."""
    tolerance = TOLERANCE[dtype]
    if {k: v.shape for k, v in got.items()} != {k: v.shape for k, v in expected.items()}:
        return Agreement(math.inf, 0, tolerance, "the sides hold different parameters")
    norm, epsilon = np.linalg.norm, np.finfo(np.float32).eps
    ends = {name: end.astype(np.float64) for name, end in expected.items()}
    errors = np.array([norm(got[name] - end) for name, end in ends.items()])
    changes = np.array([norm(end - start[name]) for name, end in ends.items()])
    # Each step rounds each entry on each side, by under half of epsilon, in a random direction.
    rounding_errors = (
        np.array([norm(end) for end in ends.values()]) * epsilon * math.sqrt(steps) / 2
    )

    with np.errstate(divide="ignore", invalid="ignore"):
        error, rounding = (float(norm(v) / norm(changes)) for v in (errors, rounding_errors))
        wrong = ~(errors <= tolerance * changes + rounding_errors)
        fault = None
        if wrong.any():
            first = wrong.argmax()
            fault = (
                f"{list(ends)[first]} is off by {errors[first] / changes[first]:.2g} of its change"
            )
        elif not rounding <= tolerance:
            fault = "the state moved too little to tell a change from rounding"
    return Agreement(error, rounding, tolerance, fault)
