"""The user's model: calling it, naming its parameters, and leaving it as it was."""

from .columns import Columns, Params, choose
from .program import Program
from .subject import Subject, check_fingerprint, detached, fingerprint

__all__ = [
    "Columns",
    "Params",
    "Program",
    "Subject",
    "check_fingerprint",
    "choose",
    "detached",
    "fingerprint",
]
