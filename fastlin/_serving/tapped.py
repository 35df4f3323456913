"""Seeing a last `nn.Linear`'s input and output, without following every call that a model makes."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._model import copied

#: A call of the layer: its input, its output, and that output's `_stamp`.
Seen = tuple[Tensor, Tensor, Any]


class _Uses(threading.local):
    """For each use of a tap in this thread's pass: what it saw, or None if it was not a call."""

    seen: list[Seen | None]

    def __init__(self) -> None:
        self.seen = []


_uses = _Uses()


def _stamp(tensor: Tensor) -> Any:
    """What shows an edit in place. A tensor of inference mode has no version."""
    return tensor.clone() if tensor.is_inference() else tensor._version


class _Tap(nn.Linear):
    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias"):
            _uses.seen.append(None)
        return super().__getattr__(name)

    def forward(self, input: Tensor) -> Tensor:
        held: Any = self._parameters
        output = F.linear(input, held["weight"], held["bias"])
        _uses.seen.append((input, output, _stamp(output)))
        return output


class Tapped:
    """A model that shares another's memory, and whose last layer notes how it is used."""

    def __init__(self, model: nn.Module, layer: str) -> None:
        """`layer` names an `nn.Linear` whose parameters no other module holds."""
        self._model = copied(model, share=True)
        self._model.get_submodule(layer).__class__ = _Tap

    def run(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Seen | None]:
        """What the model returns; and what the layer saw, if it was called once and only called."""
        outer, _uses.seen = _uses.seen, []
        try:
            returned = self._model(*args, **kwargs)
            return returned, _uses.seen[0] if len(_uses.seen) == 1 else None
        finally:
            _uses.seen = outer

    @staticmethod
    def gave(seen: Seen, output: Tensor) -> bool:
        """Whether `output` is what the layer gave, or a reshape of it, with no edit since."""
        _, own, stamp = seen
        if not (own._version == stamp if isinstance(stamp, int) else torch.equal(own, stamp)):
            return False
        if output is own:
            return True
        alike = output.numel() == own.numel() and output.is_contiguous() and own.is_contiguous()
        return alike and output.dtype == own.dtype and output.data_ptr() == own.data_ptr()
