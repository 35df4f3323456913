"""What an evaluation finds, as plain numbers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .statistics import Lead

#: The guard's own scores. Every other is free.
OWN = "risk", "novelty"


class Levels(NamedTuple):
    """What the three decisions are asked for."""

    false_alarms: float
    error_rate: float
    level: float


class ClassFigures(NamedTuple):
    """The test inputs whose true class is `name`. A figure is None if its decision is lacking."""

    name: str
    inputs: int
    accuracy: float
    coverage: float | None
    set_size: float | None
    false_alarms: float | None
    accepted: float | None


class Chart(NamedTuple):
    """Named `curves`, each a list of x and a list of y. Both axes are shares."""

    title: str
    across: str
    up: str
    curves: dict[str, tuple[list[float], list[float]]]
    #: Whether to draw the line y = x.
    diagonal: bool = True


@dataclass(repr=False)
class Figures:
    """See `Evaluation`."""

    levels: Levels
    inputs: int
    accuracy: float | None = None
    mistakes: dict[str, float] = field(default_factory=dict)
    mean_error: dict[str, float] = field(default_factory=dict)
    unfamiliar: dict[str, dict[str, float]] = field(default_factory=dict)
    nll: dict[str, float] = field(default_factory=dict)
    calibration_error: dict[str, float] = field(default_factory=dict)
    coverage: dict[str, float] = field(default_factory=dict)
    set_size: dict[str, float] = field(default_factory=dict)
    false_alarms: float | None = None
    accepted: float | None = None
    error_rate: float | None = None
    unfamiliar_flagged: dict[str, float] = field(default_factory=dict)
    unfamiliar_accepted: dict[str, float] = field(default_factory=dict)
    by_class: list[ClassFigures] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The guard's lead over each free score: on each unfamiliar set, and under None on mistakes.
    leads: dict[str | None, dict[str, Lead]] = field(default_factory=dict)
    #: What is counted: "inputs", a tagger's "tokens", or an image's "positions".
    unit: str = "inputs"
