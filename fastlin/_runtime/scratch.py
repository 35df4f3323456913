"""Holding short-lived temporaries, which no plan counts, to the memory budget of the job."""

import math
from contextvars import ContextVar

import torch

from .memory import require
from .threads import Assigned

#: Temporaries take the budget divided by `_PARTS`, or `_LEAST` bytes if that is more.
_PARTS, _LEAST = 8, 1 << 20
_budget = ContextVar("budget", default=math.inf)


def scratch_within(budget: float) -> Assigned:
    """In this thread, size temporaries for a job with `budget` bytes."""
    return Assigned(_budget, budget)


def _allowance() -> float:
    return max(_LEAST, _budget.get() / _PARTS)


def at_once(most: int, nbytes: float) -> int:
    """How many items to take at a time, if each needs `nbytes` of temporaries: 1 to `most`."""
    return max(1, int(min(most, _allowance() / max(nbytes, 1))))


def piece_on(device: torch.device, entries: int) -> int:
    """`entries` that stay in a CPU's cache; or on an accelerator, enough to be worth a launch."""
    return entries if device.type == "cpu" else 16 * entries


def fits(needed: int, left: float = math.inf) -> bool:
    """Whether temporaries that cannot be split fit in the budget, or in what is `left` of it."""
    return needed <= min(left, _budget.get()) + _allowance()


def require_scratch(needed: int, what: str, remedy: str, left: float = math.inf) -> None:
    """Raise unless `needed` bytes of temporaries fit."""
    if not fits(needed, left):
        require(needed, int(min(left, _budget.get())), what, f"{remedy}, or raise `memory`")
