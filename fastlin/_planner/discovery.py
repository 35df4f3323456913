"""Finding the last layer with one forward pass."""

from collections import deque

import torch
from torch import Tensor

from .._data import Inputs
from .._model import Columns, Mode, ModelAdapter
from .._runtime.errors import FastlinError
from .._tape import last_layer

#: Saved tensors kept from the end of the pass: the fewest, and the most while they have so few
#: entries. The backbone's are let go, as in inference.
_FEWEST_KEPT, _MOST_KEPT, _ENTRIES = 8, 24, 1 << 22


class SavedTensorDropped(Exception):
    """The head needs a tensor from earlier in the pass than was kept."""


def find_last_layer(adapter: ModelAdapter, inputs: Inputs, mode: Mode) -> tuple[Columns, Tensor]:
    """The last layer's columns, and the output with as much of its graph as a head needs."""
    recent: deque[list[tuple[Tensor, int]]] = deque()

    def pack(tensor: Tensor) -> list[tuple[Tensor, int]]:
        while len(recent) >= _MOST_KEPT or (
            len(recent) >= _FEWEST_KEPT and sum(held[0][0].numel() for held in recent) > _ENTRIES
        ):
            recent.popleft().clear()
        recent.append([(tensor.detach(), tensor._version)])
        return recent[-1]

    def unpack(held: list[tuple[Tensor, int]]) -> Tensor:
        if not held or held[0][0]._version != held[0][1]:
            raise SavedTensorDropped
        return held[0][0]

    adapter.differentiate(None)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        output = adapter.forward(inputs, mode)
    columns = Columns.of(adapter.model, last_layer(output))
    if not columns.n_params:
        raise FastlinError(
            "No linear, convolutional or similar layer leads to the model's output, so it has no "
            "last layer. Name the parameters in `params`, and check that the forward pass does not "
            "detach its output or run under torch.no_grad()."
        )
    return columns, output
