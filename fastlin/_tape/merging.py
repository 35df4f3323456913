"""Merging neighbouring steps of a tape into one.

A linear layer takes in the reshapes round it, and reshapes in a row become one. Where a max pool
follows an entrywise function, its slope is applied to the pooled tangents, which are fewer.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .graph import Binder, Graph
from .rules import NoRule, Rule
from .rules.activation import Entrywise
from .rules.matmul import Matmul
from .rules.pooling import GatedMaxPool, MaxPool
from .rules.shape import Reshape
from .tape import Op


def merged(ops: list[Op], binders: dict[int, Binder]) -> list[Op]:
    """`ops`, merged where they can be. `binders`, by each step's first output, change to suit."""
    return _paired(_layers(ops, binders), binders)


def _merger(first: Op, second: Op) -> Callable[[Any, Any], Rule] | None:
    """What makes one rule of two steps' rules, if anything does."""
    if isinstance(first.rule, Entrywise) and type(second.rule) is MaxPool:
        return GatedMaxPool
    return Reshape.joined if type(first.rule) is type(second.rule) is Reshape else None


def _bound(merge: Callable[..., Rule], parts: list[Binder], graph: Graph) -> Rule:
    return merge(*[part(graph) for part in parts])


def _layers(ops: list[Op], binders: dict[int, Binder]) -> list[Op]:
    """`ops`, with each linear layer taking in the reshapes on its two sides, where it can."""
    readers = Counter(source for op in ops for source in op.inputs)
    steps: dict[object, Op] = {op.outputs.start: op for op in ops}
    for after in ops:
        product = steps.get(after.inputs[0]) if type(after.rule) is Reshape else None
        if not product or type(product.rule) is not Matmul or readers[after.inputs[0]] > 1:
            continue
        *added, left, right = product.inputs
        before = steps.get(left)
        if not before or type(before.rule) is not Reshape or readers[left] > 1:
            continue
        with suppress(NoRule):
            rule = product.rule.spanning(before.rule, after.rule)
            inputs = *added, before.inputs[0], right
            steps[after.outputs.start] = Op(product.name, rule, inputs, after.outputs)
            parts = [binders[op.outputs.start] for op in (product, before, after)]
            binders[after.outputs.start] = partial(_bound, Matmul.spanning, parts)
            del steps[left], steps[product.outputs.start]
    return list(steps.values())


def _paired(ops: list[Op], binders: dict[int, Binder]) -> list[Op]:
    """`ops`, with each step that only the next one reads merged into that, where they merge."""
    readers = Counter(source for op in ops for source in op.inputs)
    steps: dict[object, Op] = {op.outputs.start: op for op in ops}
    for second in ops:
        first, at = steps.get(source := second.inputs[0]), second.outputs.start
        if first and readers[source] == 1 and (merge := _merger(first, second)):
            name = second.name if second.rule.is_view else f"{first.name} {second.name}"
            steps[at] = Op(name, merge(first.rule, second.rule), first.inputs, second.outputs)
            binders[at] = partial(_bound, merge, [binders[first.outputs.start], binders[at]])
            del steps[source]
    return list(steps.values())
