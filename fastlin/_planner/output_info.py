"""What autograd's graph shows of the model's output."""

from torch import Tensor

from .._jacobian import OutputInfo
from .._tape import is_view, nodes

_PRODUCTS = "Mm0", "Addmm0", "Convolution0"
#: Steps that pick, average or add values, and so cannot confine them to a range.
_PASSING = (
    *("Add", "Sub", "Sum", "Mean", "Max", "Amax", "Avg", "Adaptive", "Upsample"),
    *("Cat", "Stack", "Index", "Gather", "Select", "Slice", "Split", "Unbind", "Expand", "Clone"),
    "ToCopy",
)


def _is_linear(root: nodes.Node) -> bool:
    """Whether no activation lies between the last layers and `root`."""
    stack, seen = [root], {root}
    while stack:
        node = stack.pop()
        name = nodes.name(node)
        if nodes.is_leaf(node) or name in (*_PRODUCTS, "Mv0", "Addmv0"):
            continue
        parents = nodes.parents(node)
        scaled = name.startswith(("Mul", "Div")) and sum(not nodes.is_leaf(p) for p in parents) < 2
        if not (scaled or is_view(name) or name.startswith(_PASSING)):
            return False
        stack += [parent for parent in parents if parent not in seen]
        seen.update(parents)
    return True


def describe_output(output: Tensor) -> OutputInfo:
    """Read from autograd's graph, so that every schedule finds the same."""
    if output.grad_fn is None:
        return OutputInfo()
    order, linear = list(nodes.ancestry(output.grad_fn)), _is_linear(output.grad_fn)
    names = [nodes.name(node) for node in order]
    products = [at for at, name in enumerate(names) if name in _PRODUCTS]
    if not products or output.ndim < 2:
        return OutputInfo(None, linear)
    head, shape = products[-1], output.shape
    ends = (1, len(shape) - 1) if names[head] == "Convolution0" else (len(shape) - 1, 1)
    features = order[head]._input_metadata[0].shape[1]
    fitting = [axis for axis in ends if shape[axis] == features]
    moved = any(name.startswith(("Permute", "Transpose")) for name in names[head:])
    known = fitting and not (moved and len(set(fitting)) > 1)
    return OutputInfo(fitting[0] if known else None, linear, features)
