"""The user's model: calling it, naming its parameters, and leaving it as it was."""

from .columns import Columns, Params, choose
from .subject import Subject, detached, fingerprint

__all__ = ["Columns", "Params", "Subject", "choose", "detached", "fingerprint"]
