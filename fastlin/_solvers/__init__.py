"""Solvers. They see a least-squares problem as operators, never a model."""

from .monitor import Monitor, watched
from .run import Run
from .sgd import SGD, solve

__all__ = ["SGD", "Monitor", "Run", "solve", "watched"]
