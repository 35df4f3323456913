"""Telling whether a model still has the weights that a posterior was fitted at."""

from torch import nn

from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from .eval_context import locked


def fingerprint(model: nn.Module) -> str:
    """A digest of the model's parameters and buffers."""
    with locked(model):
        return digest(model.state_dict().values())


def check_fingerprint(model: nn.Module, expected: str) -> None:
    if fingerprint(model) != expected:
        raise FastlinError(
            "The model's weights or buffers are not the ones that this posterior was fitted "
            "around. Restore them, in the same dtype, or fit again."
        )
