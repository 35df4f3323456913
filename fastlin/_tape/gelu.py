"""The tanh form of GELU where a model writes it out, as GPT-2 and T5 do, bound as one step."""

from functools import partial

import torch
from torch import Tensor

from .graph import Binder, Graph
from .rules import NoRule
from .rules.activation import Entrywise
from .rules.base import as_number, cast
from .tape import Op

#: h x (b + tanh(c (x + d x^3))): each step, with its operands' places. x is -1.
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


class TanhGelu(Entrywise):
    """Any numbers h, c and d will do, and any b, which is read as a part of a saved value."""

    def __init__(self, numbers: list[int], graph: Graph) -> None:
        """`numbers` are those of the eight steps' nodes."""
        nodes = [graph.nodes[number] for number in numbers]
        last = nodes[7]
        h, d, c = (as_number(nodes[at]._saved_other) for at in (0, 2, 4))
        fixed = nodes[1]._saved_exponent, nodes[3]._saved_alpha, nodes[6]._saved_alpha
        if not h or d is None or c is None or fixed != (3, 1, 1):
            raise NoRule
        # x, the tanh, and the last product's two factors, which a stored rule drops as any node.
        self.node = (
            nodes[1]._saved_self,
            nodes[5]._saved_result,
            last._saved_self,
            last._saved_other,
        )
        self._numbers, self.device, self.dtype = (h, c, d), graph.device, graph.dtype
        self.in_shapes = self.out_shapes = graph.shapes[numbers[1]]
        self.shape, self._kept = self.out_shapes[0], None

    def _slope(self) -> Tensor:
        (h, c, d), (x, tanh, scaled, shifted) = self._numbers, self.node
        inner: Tensor = torch.ops.aten.tanh_backward.default(cast(scaled, tanh.dtype), tanh)
        inner.addcmul_(inner * x, x, value=3 * d)
        return torch.add(shifted, inner, alpha=c / h).mul_(h)


def as_gelu(steps: list[Op], source: int, numbers: list[int], graph: Graph) -> Binder | None:
    """The binder of a chain of `steps` from the value `source`, if it has that form."""
    places: dict[object, int] = {op.outputs.start: at for at, op in enumerate(steps)} | {source: -1}
    if [(op.name, tuple(map(places.get, op.inputs))) for op in steps] != _STEPS:
        return None
    try:
        TanhGelu(numbers, graph)
    except NoRule:
        return None
    return partial(TanhGelu, numbers)
