"""What autograd's graph shows of the model's output."""

from torch import Tensor

from .._jacobian import Ending, OutputInfo
from .._runtime import nodes
from .._tape import is_view

_PRODUCTS = "Mm0", "Addmm0", "Convolution0"
_LAYERS = *_PRODUCTS, "Bmm0", "Baddbmm0", "Mv0", "Addmv0"
#: The most steps from parameters to a weight.
_WEIGHT_STEPS = 16
#: Steps that pick, average or add values, and so cannot confine them to a range.
_PASSING = (
    *("Add", "Sub", "Sum", "Mean", "Max", "Amax", "Avg", "Adaptive", "Upsample"),
    *("Cat", "Stack", "Index", "Gather", "Select", "Slice", "Split", "Unbind", "Expand", "Clone"),
    "ToCopy",
)


def _is_weight(node: nodes.Node) -> bool:
    """Whether a value is made of parameters alone, as a head's weight or a temperature is."""
    stack, budget = [node], _WEIGHT_STEPS
    while stack and (budget := budget - 1):
        if nodes.name(node := stack.pop()) in _LAYERS:
            return False
        stack += nodes.parents(node)
    return not stack


def _ending(root: nodes.Node) -> Ending:
    """What lies between the last layers and `root`."""
    stack, seen, activations = [root], {root}, []
    while stack:
        name, parents = nodes.name(node := stack.pop()), nodes.parents(node)
        inputs = [parent for parent in parents if not _is_weight(parent)]
        if name in _LAYERS and len(inputs) < len(parents):
            continue
        scaled = (name in _LAYERS or name.startswith(("Mul", "Div"))) and len(inputs) < 2
        if not (scaled or nodes.is_leaf(node) or is_view(name) or name.startswith(_PASSING)):
            activations.append(name)
        stack += [parent for parent in inputs if parent not in seen]
        seen.update(inputs)
    if any(name.startswith(("Log", "Softplus")) for name in activations):
        return "logarithm"
    return "activation" if activations else "linear"


def describe_output(output: Tensor) -> OutputInfo:
    """The output's class axis and ending, read from autograd's graph for any schedule."""
    if output.grad_fn is None:
        return OutputInfo()
    order, ending = list(nodes.ancestry(output.grad_fn)), _ending(output.grad_fn)
    names = [nodes.name(node) for node in order]
    products = [at for at, name in enumerate(names) if name in _PRODUCTS]
    if not products or output.ndim < 2:
        return OutputInfo(None, ending)
    head, shape = products[-1], output.shape
    ends = (1, len(shape) - 1) if names[head] == "Convolution0" else (len(shape) - 1, 1)
    features = order[head]._input_metadata[0].shape[1]
    fitting = [axis for axis in ends if shape[axis] == features]
    moved = any(name.startswith(("Permute", "Transpose")) for name in names[head:])
    known = fitting and not (moved and len(set(fitting)) > 1)
    return OutputInfo(fitting[0] if known else None, ending, features)
