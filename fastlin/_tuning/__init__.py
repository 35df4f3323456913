"""Choosing scales from data: a regression's before its fit, and any posterior's afterwards."""

from .calibration import calibrate
from .new_labels import are_mistakes
from .parameters import head_suffices, trained_names
from .probabilities import best_temperature
from .regression import with_estimates
from .search import Metric
