"""Choosing scales from data: a regression's before its fit, and any posterior's afterwards."""

from .calibration import Metric, calibrate
from .parameters import default_params
from .regression import with_estimates
