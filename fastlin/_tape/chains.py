"""Fusing entrywise steps that compute one function of one value, such as a GELU written out.

Each step would sweep over all the tangents. Their product is one slope, found once.
"""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from .gelu import as_gelu
from .graph import Binder, Graph, Unbound, unbound
from .merging import merged
from .rules.activation import Entrywise
from .rules.arithmetic import Add, Divide, Multiply, Negate, Subtract
from .rules.base import Rule, cast
from .tape import Op, Tape
from .tracking import tracked
from .weight import Weight

_ARITHMETIC = (Add, Subtract, Negate, Multiply, Divide)
#: A number times a tensor, for which None is ones.
_Scaled = tuple[float, Tensor | None]


class Chain(Entrywise):
    def __init__(self, steps: list[Op], source: int, device: torch.device) -> None:
        self.node, self._source, self.device = steps, source, device
        self.dtype, self.shape, self._kept = steps[-1].rule.dtype, steps[-1].rule.shape, None
        self.in_shapes, self.out_shapes = [self.shape], [self.shape]

    @tracked
    def _slope(self) -> Tensor:
        """Backward from ones, through the nodes themselves: a ReLU then stops an infinite slope.

        Numbers are carried beside the tensors, and so take no pass over them of their own.
        """
        steps: list[Op] = self.node
        pending: dict[object, _Scaled] = {steps[-1].outputs.start: (1, None)}
        for _, rule, inputs, outputs in reversed(steps):
            given = pending.pop(outputs.start)
            for slot, source in enumerate(inputs):
                if source is not None:
                    share = self._through(rule, slot, *given)
                    pending[source] = (
                        self._sum(pending[source], share) if source in pending else share
                    )
        number, slope = pending[self._source]
        return self._filled(slope) if number == 1 else self._filled(slope) * number

    def _filled(self, t: Tensor | None) -> Tensor:
        if t is None:
            return torch.ones((), dtype=self.dtype, device=self.device).expand(self.shape)
        return t

    def _through(self, rule: Rule, slot: int, number: float, g: Tensor | None) -> _Scaled:
        if isinstance(rule, Entrywise):
            return number, rule.node(cast(self._filled(g), rule.node_dtype))
        if not isinstance(by := rule.multiplier(slot), Tensor):
            return number * by, g
        return number, by if g is None and by.shape == self.shape else self._filled(g) * by

    def _sum(self, first: _Scaled, second: _Scaled) -> _Scaled:
        (a, x), (b, y) = (second, first) if second[0] == 1 else (first, second)
        x = self._filled(x) if a == 1 else self._filled(x) * a
        return 1, x + b if y is None else x.add(y, alpha=b)


def _entrywise(op: Op) -> bool:
    """A product with a tensor of constants is left alone: the layout checks watch such masks."""
    rule = op.rule
    if any(isinstance(source, Weight) for source in op.inputs):
        return False
    if not isinstance(rule, _ARITHMETIC):
        return isinstance(rule, Entrywise)
    masks = None in op.inputs and any(isinstance(m, Tensor) and m.ndim for m in rule.multipliers)
    return not masks and all(shape in (None, rule.shape) for shape in rule.in_shapes)


def _chain(steps: list[Unbound], source: int, graph: Graph) -> Chain:
    return Chain([step.bound(graph) for step in steps], source, graph.device)


def fused(tape: Tape, graph: Graph, numbers: dict[int, int], binders: dict[int, Binder]) -> Tape:
    """`tape`, which was read from `graph`, with its chains fused and its neighbours `merged`.

    By each step's first output, `numbers` has its node, and `binders` are changed to suit.
    """
    root: dict[object, object] = {}  # for the result of an entrywise step, what it is a function of
    groups: dict[object, list[Op]] = defaultdict(list)
    leaving: set[object] = {tape.output}
    for op in tape.ops:
        sources = [source for source in op.inputs if isinstance(source, int)]
        roots = {root.get(source, source) for source in sources}
        if len(roots) == 1 and _entrywise(op):
            root[op.outputs.start] = only = roots.pop()
            groups[only].append(op)
        else:
            leaving.update(sources)
    changes: dict[int, Op | None] = {}
    for source, steps in groups.items():
        inner = [op.outputs.start for op in steps[:-1]]
        if inner and leaving.isdisjoint(inner) and isinstance(source, int):
            own = [numbers[op.outputs.start] for op in steps]
            general = partial(_chain, unbound(steps, binders), source)
            binder = as_gelu(steps, source, own, graph) or general
            name, rule = " ".join(op.name for op in steps), binder(graph)
            binders[steps[-1].outputs.start] = binder
            changes |= dict.fromkeys(inner)
            changes[steps[-1].outputs.start] = Op(name, rule, (source,), steps[-1].outputs)
    ops = [kept for op in tape.ops if (kept := changes.get(op.outputs.start, op))]
    return Tape(merged(ops, binders), tape.output, tape.dtype, tape.device, tape.eps)
