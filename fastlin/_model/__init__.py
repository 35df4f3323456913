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
