"""Tuning a posterior's scales on held-out data."""

from .calibrator import Calibrator
from .search import Metric

__all__ = ["Calibrator", "Metric"]
