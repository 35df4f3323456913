"""Fusing entrywise steps that compute one function of one value, such as a GELU written out.

Each step would sweep over all the tangents. Their product is one slope, found once. Where a max
pool follows, that slope is applied to the pooled tangents, which are fewer.
"""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from .rules.activation import Entrywise
from .rules.arithmetic import Add, Divide, Multiply, Negate, Subtract
from .rules.base import Tensors
from .rules.pooling import GatedMaxPool, MaxPool
from .tape import Op, Tape
from .weight import Weight

_ARITHMETIC = (Add, Subtract, Negate, Multiply, Divide)


class Chain(Entrywise):
    def __init__(self, steps: list[Op], source: int, tape: Tape) -> None:
        self.node, self._source, self.device = steps, source, tape.device
        self.dtype, self.shape, self._kept = tape.dtype, steps[-1].rule.shape, None
        self.in_shapes, self.out_shapes = [self.shape], [self.shape]

    def _slope(self) -> Tensor:
        """Backward from ones, through the nodes themselves: a ReLU then stops an infinite slope."""
        steps: list[Op] = self.node
        ones = torch.ones((), dtype=self.dtype, device=self.device).expand(1, *self.shape)
        pending: dict[object, Tensor] = {steps[-1].outputs.start: ones}
        for op in reversed(steps):
            rule, g = op.rule, pending.pop(op.outputs.start)
            if isinstance(rule, Entrywise):
                shares: Tensors = [rule.node(g[0].to(rule.node_dtype))[None]]
            else:
                shares = rule.vjp(g, [source is not None for source in op.inputs])
            for source, share in zip(op.inputs, shares, strict=True):
                if share is not None:
                    pending[source] = pending[source] + share if source in pending else share
        return pending[self._source][0]


def _entrywise(op: Op) -> bool:
    """A product with a tensor of constants is left alone: the layout checks watch such masks."""
    rule = op.rule
    if any(isinstance(source, Weight) for source in op.inputs):
        return False
    if not isinstance(rule, _ARITHMETIC):
        return isinstance(rule, Entrywise)
    masks = None in op.inputs and any(isinstance(m, Tensor) and m.ndim for m in rule.multipliers)
    return not masks and all(shape in (None, rule.shape) for shape in rule.in_shapes)


def _gated(ops: list[Op]) -> list[Op]:
    pools = [op for op in ops if type(op.rule) is MaxPool]
    if not pools:
        return ops
    readers = Counter(source for op in ops for source in op.inputs)
    steps: dict[object, Op] = {op.outputs.start: op for op in ops}
    for pool in pools:
        gate = steps.get(pool.inputs[0])
        if gate and isinstance(gate.rule, Entrywise) and readers[pool.inputs[0]] == 1:
            assert isinstance(pool.rule, MaxPool)
            name, rule = f"{gate.name} {pool.name}", GatedMaxPool(gate.rule, pool.rule)
            steps[pool.outputs.start] = Op(name, rule, gate.inputs, pool.outputs)
            del steps[gate.outputs.start]
    return list(steps.values())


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
            name, rule = " ".join(op.name for op in steps), Chain(steps, source, tape)
            changes |= dict.fromkeys(inner)
            changes[steps[-1].outputs.start] = Op(name, rule, (source,), steps[-1].outputs)
    ops = [kept for op in tape.ops if (kept := changes.get(op.outputs.start, op))]
    return Tape(_gated(ops), tape.output, tape.dtype, tape.device, tape.eps)
