"""Fusing entrywise steps that compute one function of one value, such as a GELU written out.

Each step would sweep over all the tangents. Their product is one slope, found once.
"""

from collections import defaultdict

import torch
from torch import Tensor

from .rules.activation import Entrywise
from .rules.arithmetic import Add, Divide, Multiply, Negate, Subtract
from .tape import Op, Tape
from .weight import Weight

_ARITHMETIC = (Add, Subtract, Negate, Multiply, Divide)


class Chain(Entrywise):
    def __init__(self, steps: Tape, source: int) -> None:
        self.node, self._source, self.device = steps, source, steps.device
        self.dtype, self.shape, self._kept = steps.dtype, steps.ops[-1].rule.shape, None
        self.in_shapes, self.out_shapes = [self.shape], [self.shape]

    def _slope(self) -> Tensor:
        """Backward from ones, in autograd's order."""
        steps: Tape = self.node
        ones = torch.ones((), dtype=self.dtype, device=self.device).expand(1, *self.shape)
        reader = Op("", self, (None,), range(self._source, self._source + 1))
        seeds = {steps.ops[-1].outputs.start: lambda: ones}
        for op, (slope,) in steps.restricted([reader, *steps.ops]).pull(seeds):
            if op is reader and slope is not None:
                return slope[0]
        raise NotImplementedError("a chain of entrywise steps has no slope")


def _entrywise(op: Op) -> bool:
    """A product with a tensor of constants is left alone: the layout checks watch such masks."""
    rule = op.rule
    if any(isinstance(source, Weight) for source in op.inputs):
        return False
    if not isinstance(rule, _ARITHMETIC):
        return isinstance(rule, Entrywise)
    masks = None in op.inputs and any(isinstance(m, Tensor) and m.ndim for m in rule.multipliers)
    return not masks and all(shape in (None, rule.shape) for shape in rule.in_shapes)


def fused(tape: Tape) -> Tape:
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
            name, rule = " ".join(op.name for op in steps), Chain(tape.restricted(steps), source)
            changes |= dict.fromkeys(inner)
            changes[steps[-1].outputs.start] = Op(name, rule, (source,), steps[-1].outputs)
    ops = [kept for op in tape.ops if (kept := changes.get(op.outputs.start, op))]
    return Tape(ops, tape.output, tape.dtype, tape.device, tape.eps)
