"""What the survey needs to know of a feature: its job, the plain way to do it, and its floor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


def relative_error(ours: Any, plain: Any) -> float:
    """The norm of the difference between two tensors or arrays, over the norm of `plain`."""
    found, wanted = (torch.as_tensor(x).detach().double().flatten() for x in (ours, plain))
    return float((found - wanted).norm() / wanted.norm())


@dataclass(frozen=True)
class Race:
    """One job at one size. Each function does the whole job, and may be called many times.

    Attributes:
        ours: Does it through fastlin's public interface, and returns the answer.
        plain: Does it the best plain way, without fastlin, and returns the answer.
        floor: Does only the work that no method could avoid, such as the model's forward pass.
        error: How far the first answer is from the second. It is not timed.
        tolerance: The greatest error at which the times count.
    """

    ours: Callable[[], Any]
    plain: Callable[[], Any]
    floor: Callable[[], object]
    error: Callable[[Any, Any], float] = relative_error
    tolerance: float = 1e-3


@dataclass(frozen=True)
class Feature:
    """A line of the survey. Its texts are cells of the manual's tables, in Markdown.

    Attributes:
        title: The call and the kind of model, such as "`predict`, last layer of an MLP".
        build: Makes the model and data for a size, without being timed. Torch is seeded first.
        sizes: The small size and the large one. fastlin also runs at ten times the large one.
        unit: What a size counts, such as "rows".
        plain: The plain way, in a few words.
        floor: What `Race.floor` does, in a few words.
        reason: One or two sentences on where fastlin's time goes, shown if it misses its target.
    """

    title: str
    build: Callable[[int], Race]
    sizes: tuple[int, int]
    unit: str
    plain: str
    floor: str
    reason: str
