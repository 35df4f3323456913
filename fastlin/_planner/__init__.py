"""From a model to a checked way of computing its Jacobian."""

from .cost import ALL_SCHEDULES, Workload, only_schedules
from .linearizer import Linearizer
