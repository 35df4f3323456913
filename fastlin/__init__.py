"""Error bars for a trained PyTorch network, from samples of its linearised posterior."""

from ._errors import FastlinError

__all__ = ["FastlinError"]
