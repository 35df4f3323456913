"""What autograd's graph shows of the model's output."""

from torch import Tensor

from .._jacobian import OutputInfo
from .._tape import is_view, nodes


def describe_output(output: Tensor) -> OutputInfo:
    """Read from autograd's graph, so that every schedule finds the same."""
    order = list(nodes.ancestry(output.grad_fn)) if output.grad_fn else []
    names = [nodes.name(node) for node in order]
    last = next((name for name in reversed(names) if not is_view(name)), None)
    normalised = last in ("Softmax0", "Sigmoid0")
    products = [at for at, name in enumerate(names) if name in ("Mm0", "Addmm0", "Convolution0")]
    if not products or output.ndim < 2:
        return OutputInfo(None, normalised)
    head, shape = products[-1], output.shape
    ends = (1, len(shape) - 1) if names[head] == "Convolution0" else (len(shape) - 1, 1)
    fitting = [axis for axis in ends if shape[axis] == order[head]._input_metadata[0].shape[1]]
    moved = any(name.startswith(("Permute", "Transpose")) for name in names[head:])
    known = fitting and not (moved and len(set(fitting)) > 1)
    return OutputInfo(fitting[0] if known else None, normalised)
