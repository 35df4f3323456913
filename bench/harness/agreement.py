"""The check that two sides moved the state in the same way.

A few steps move the state by a tiny fraction of its size, so the states of a right and a wrong
program look alike. What is compared is the change, D - D0, at fixed columns of every parameter.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: Each parameter's offsets at its `columns`, (T, columns).
Excerpt = Mapping[str, NDArray[np.float32]]

#: The largest error allowed in any one parameter, relative to that parameter's change.
TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}
_COLUMNS = 2048


def columns(size: int) -> Tensor:
    """The entries compared in a parameter of `size` entries."""
    if size <= _COLUMNS:
        return torch.arange(size)
    return torch.randint(size, (_COLUMNS,), generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Agreement:
    """`error` and `rounding` cover all the columns, and are relative to their change."""

    error: float
    rounding: float
    tolerance: float
    fault: str | None


def compare(start: Excerpt, expected: Excerpt, got: Excerpt, steps: int, dtype: str) -> Agreement:
    """Whether `got` lies where `expected` does, `steps` steps after `start`."""
    tolerance = TOLERANCE[dtype]
    if {k: v.shape for k, v in got.items()} != {k: v.shape for k, v in expected.items()}:
        return Agreement(math.inf, 0, tolerance, "the sides hold different parameters")
    norm, epsilon = np.linalg.norm, np.finfo(np.float32).eps
    ends = {name: end.astype(np.float64) for name, end in expected.items()}
    gaps = np.array([norm(got[name] - end) for name, end in ends.items()])
    changes = np.array([norm(end - start[name]) for name, end in ends.items()])
    # Each step rounds each entry on each side, by under half of epsilon, in a random direction.
    floors = np.array([norm(end) for end in ends.values()]) * epsilon * math.sqrt(steps) / 2

    with np.errstate(divide="ignore", invalid="ignore"):
        error, rounding = (float(norm(v) / norm(changes)) for v in (gaps, floors))
        wrong = ~(gaps <= tolerance * changes + floors)
        fault = None
        if wrong.any():
            first = wrong.argmax()
            fault = (
                f"{list(ends)[first]} is off by {gaps[first] / changes[first]:.2g} of its change"
            )
        elif not rounding <= tolerance:
            fault = "the state moved too little to tell a change from rounding"
    return Agreement(error, rounding, tolerance, fault)
