"""Finding the last layer in a pass that also serves as the first batch's."""

from collections import deque

import torch
from torch import Tensor

from .._data import Inputs
from .._errors import FastlinError
from .._model import Columns, Subject
from .._tape import last_layer

#: Saved tensors kept from the end of the pass. The backbone's are let go, as in inference.
_KEPT = 24


class Dropped(Exception):
    """The head needs a tensor from earlier in the pass than was kept."""


def discover(subject: Subject, inputs: Inputs, exact: bool) -> tuple[Columns, Tensor]:
    """The last layer's columns, and the output with as much of its graph as a head needs."""
    recent: deque[list[tuple[Tensor, int]]] = deque()

    def pack(tensor: Tensor) -> list[tuple[Tensor, int]]:
        if len(recent) == _KEPT:
            recent.popleft().clear()
        recent.append([(tensor.detach(), tensor._version)])
        return recent[-1]

    def unpack(held: list[tuple[Tensor, int]]) -> Tensor:
        if not held or held[0][0]._version != held[0][1]:
            raise Dropped
        return held[0][0]

    subject.differentiate(None)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        output = subject.forward(inputs, exact=exact)
    columns = Columns.of(subject.model, last_layer(output))
    if not columns.width:
        raise FastlinError(
            "No linear, convolutional or similar layer leads to the model's output, so it has no "
            "last layer. Name the parameters in `params`, and check that the forward pass does not "
            "detach its output or run under torch.no_grad()."
        )
    return columns, output
