"""A guard: scores that say when not to trust a model, and the decisions that follow from them."""

from .thresholds import Thresholds
from .verdict import Verdict
