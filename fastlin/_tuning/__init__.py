"""Choosing scales from data: a regression's before its fit, and any posterior's afterwards."""

from .calibration import Metric, calibrate
from .regression import default_params, with_estimates
