"""A guard against the free scores, on the user's own data."""

from .gathering import evaluate
from .report import Evaluation
