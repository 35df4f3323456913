"""Solvers. They see a least-squares problem as operators, never a model."""

from .choice import Solver, solve
from .exact import Exact
from .monitor import Monitor, watched
from .projection import Projection
from .run import Run
from .scales import Request
from .sgd import SGD
from .solution import Centre, Solution
from .spectrum import Factor, Spectrum

__all__ = [
    "SGD",
    "Centre",
    "Exact",
    "Factor",
    "Monitor",
    "Projection",
    "Request",
    "Run",
    "Solution",
    "Solver",
    "Spectrum",
    "solve",
    "watched",
]
