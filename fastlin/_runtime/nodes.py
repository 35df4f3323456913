"""Reading autograd's graph."""

from collections.abc import Iterator
from typing import Any

#: A node of autograd's graph. Its attributes depend on its operation, so it has no useful type.
Node = Any


def name(node: Node) -> str:
    """The operation and its overload: `AddmmBackward0` is `Addmm0`."""
    return type(node).__name__.replace("Backward", "", 1)


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def parents(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def ancestry(root: Node) -> Iterator[Node]:
    """`root` and all that it depends on, each once and after its parents."""
    seen = {root}
    stack = [(root, iter(root.next_functions))]
    while stack:
        node, edges = stack[-1]
        for parent, _ in edges:
            if parent is not None and parent not in seen:
                seen.add(parent)
                stack.append((parent, iter(parent.next_functions)))
                break
        else:
            stack.pop()
            yield node
