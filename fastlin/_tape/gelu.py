"""Recognising the tanh form of GELU where a model writes it out, as GPT-2 and T5 do."""

import math
from functools import partial

import torch
from torch import Tensor

from .._runtime.capture import capturing
from .graph import Binder, Graph
from .rules import NoRule
from .rules.activation import Entrywise
from .rules.base import as_number
from .tape import Op
from .tracking import tracked

#: 0.5 x (1 + tanh(c (x + d x^3))): each step, with its operands' places. x is -1.
_STEPS = [
    ("Mul0", (-1, None)),
    ("Pow0", (-1,)),
    ("Mul0", (1, None)),
    ("Add0", (-1, 2)),
    ("Mul0", (3, None)),
    ("Tanh0", (4,)),
    ("Add0", (5, None)),
    ("Mul0", (0, 6)),
]
#: The numbers that the steps save: the step's place, the number's name, and its value.
_NUMBERS = [
    (0, "_saved_other", 0.5),
    (1, "_saved_exponent", 3),
    (2, "_saved_other", 0.044715),
    (3, "_saved_alpha", 1),
    (4, "_saved_other", math.sqrt(2 / math.pi)),
    (6, "_saved_alpha", 1),
]
_BACKWARD = torch.ops.aten.gelu_backward.default


class TanhGelu(Entrywise):
    """Its slope is one kernel, where the steps' own backward passes are seven."""

    def __init__(self, numbers: list[int], graph: Graph) -> None:
        """`numbers` are those of the eight steps' nodes."""
        for at, name, value in _NUMBERS:
            if as_number(getattr(graph.nodes[numbers[at]], name)) != value:
                raise NoRule
        self.node, self.device, self.dtype = graph.nodes[numbers[1]], graph.device, graph.dtype
        self.in_shapes = self.out_shapes = graph.shapes[numbers[1]]
        self.shape, self._kept = self.out_shapes[0], None

    @tracked
    def _slope(self) -> Tensor:
        x = self.node._saved_self
        slope: Tensor = _BACKWARD(x.new_ones(()), x, approximate="tanh")
        return slope


def as_gelu(steps: list[Op], source: int, numbers: list[int], graph: Graph) -> Binder | None:
    """The binder of a chain of `steps` from the value `source`, if it is that function.

    Autograd does not save the 1, so that is found from the values of this pass alone.
    """
    places: dict[object, int] = {op.outputs.start: at for at, op in enumerate(steps)} | {source: -1}
    if [(op.name, tuple(map(places.get, op.inputs))) for op in steps] != _STEPS:
        return None
    try:
        TanhGelu(numbers, graph)
    except NoRule:
        return None
    if capturing.get():  # it can read no value, and must match the signature of a pass that could
        return partial(TanhGelu, numbers)
    tanh, shifted = graph.nodes[numbers[5]]._saved_result, graph.nodes[numbers[7]]._saved_other
    gap = (shifted.detach() - tanh.detach()).sub_(1).abs_()
    return None if (gap > 2 * torch.finfo(gap.dtype).eps).any() else partial(TanhGelu, numbers)
