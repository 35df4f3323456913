"""The user's model: calling it, naming its parameters, and leaving it as it was."""

from .adapter import (
    Mode,
    ModelAdapter,
    check_fingerprint,
    device_of,
    fingerprint,
    twice_differentiable,
)
from .columns import Columns, Params, choose
from .eval_context import detached, eval_context, locked
from .independence import IndependenceCheck

__all__ = [
    "Columns",
    "IndependenceCheck",
    "Mode",
    "ModelAdapter",
    "Params",
    "check_fingerprint",
    "choose",
    "detached",
    "device_of",
    "eval_context",
    "fingerprint",
    "locked",
    "twice_differentiable",
]
