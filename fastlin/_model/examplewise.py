"""Torch functions that act on each example alone, and the arguments with which they do.

Every operand that comes from the data has the examples along its first axis, and so has every
result, as `IndependenceCheck` sees to. Each test here says whether example i of the results depends
only on example i of the operands, in a way that does not depend on how many examples there are.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Call(NamedTuple):
    """A torch call. Of its tensors, `data` come from the examples, and `fixed` do not."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    data: list[Tensor]
    fixed: list[Tensor]
    results: list[Tensor]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def rank(self) -> int:
        return self.data[0].ndim

    @property
    def is_layer(self) -> bool:
        """Whether the first argument alone comes from the data."""
        return len(self.data) == 1 and self.argument(0, "input") is self.data[0]

    def spares(self, axes: Any) -> bool:
        """Whether `axes` are given, and the examples' is not among them."""
        axes = axes if isinstance(axes, tuple | list) else [axes]
        rank = max(self.rank, self.results[0].ndim)
        return bool(axes) and all(type(axis) is int and axis not in (0, -rank) for axis in axes)


Test = Callable[[Call], bool]


def _entrywise(call: Call) -> bool:
    rank = call.results[0].ndim
    aligned = all(t.ndim == rank for t in call.data)
    return aligned and all(t.ndim < rank or len(t) == 1 for t in call.fixed)


def _layer(condition: Test = lambda call: True) -> Test:
    return lambda call: call.is_layer and condition(call)


def _along(position: int, default: int | None = None) -> Test:
    return _layer(lambda call: call.spares(call.argument(position, "dim", default)))


def _trailing(name: str, entries_per_axis: int = 1) -> Test:
    """The test for a function whose second argument describes the last axes of its first."""

    def spares(call: Call) -> bool:
        sizes = call.argument(1, name)
        return isinstance(sizes, tuple | list) and len(sizes) < entries_per_axis * call.rank

    return _layer(spares)


def _over_positions(axes: int) -> Test:
    return _layer(lambda call: call.rank > axes)


def _product(call: Call) -> bool:
    return call.rank > 1 and all(t.ndim <= 2 for t in call.fixed)


def _convolution(call: Call) -> bool:
    """Whether the input has a batch axis. Without one, the first axis is the channels'."""
    return bool(call.rank == call.argument(1, "weight").ndim)


def _embedding(call: Call) -> bool:
    return call.argument(3, "max_norm") is None and not call.argument(5, "scale_grad_by_freq")


def _transpose(call: Call) -> bool:
    return call.spares([call.argument(1, "dim0"), call.argument(2, "dim1")])


def _permute(call: Call) -> bool:
    order = call.argument(1, "dims")
    return (order[0] if isinstance(order, tuple | list) else order) in (0, -call.rank)


def _index(call: Call) -> bool:
    index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    if call.fixed or not index:
        return False
    if not all(type(part) in (int, slice) or part is None or part is ... for part in index):
        return False
    indexed = sum(type(part) in (int, slice) for part in index)
    return indexed < call.rank if index[0] is ... else bool(index[0] == slice(None))


def _join(call: Call) -> bool:
    return not call.fixed and call.spares(call.argument(1, "dim"))


def _named(names: str) -> Iterator[object]:
    """Each name as a function, as a method, in place, and as an operator."""
    for name in names.split():
        for form in (name, f"{name}_", f"__{name}__", f"__r{name}__", f"__i{name}__"):
            for owner in (torch, F, Tensor):
                if callable(function := getattr(owner, form, None)):
                    yield function


_RESHAPES = "view reshape flatten unflatten squeeze unsqueeze"
_TESTS: dict[str, Test] = {
    "add sub mul div truediv pow neg abs sqrt rsqrt square reciprocal exp log log1p erf sin cos "
    "clamp clip clamp_min clamp_max maximum minimum gt ge lt le eq ne masked_fill "
    "relu relu6 leaky_relu elu selu celu gelu silu mish tanh sigmoid logsigmoid softplus softsign "
    "hardtanh hardsigmoid hardswish threshold": _entrywise,
    f"{_RESHAPES} contiguous clone detach to type_as float double long prelu group_norm": _layer(),
    "linear matmul mm": _layer(_product),
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": _layer(_convolution),
    **{
        f"max_pool{n}d avg_pool{n}d adaptive_max_pool{n}d adaptive_avg_pool{n}d": _over_positions(n)
        for n in (1, 2, 3)
    },
    "batch_norm": _layer(lambda call: call.argument(5, "training", False) is False),
    "dropout dropout1d dropout2d dropout3d alpha_dropout": _layer(
        lambda call: call.argument(2, "training") is False
    ),
    "layer_norm rms_norm": _trailing("normalized_shape"),
    "pad": _trailing("pad", 2),
    "embedding": _layer(_embedding),
    "softmax log_softmax sum mean amax amin max min logsumexp cumsum unbind": _along(1),
    "glu": _along(1, -1),
    "normalize": _along(2, 1),
    "chunk split": _along(2),
    "transpose": _layer(_transpose),
    "permute": _layer(_permute),
    "getitem": _layer(_index),
    "cat concat stack": _join,
}
TESTS = {function: test for names, test in _TESTS.items() for function in _named(names)}
del TESTS[torch.embedding], TESTS[Tensor.__rmatmul__]  # their operands come in another order

#: The shape of the result says all that these do, whereas their arguments may count the examples.
RESHAPES = frozenset(_named(_RESHAPES))
_PROPERTIES = "shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested"
#: Calls that read no values. Whatever the model makes of a size shows in the calls that follow.
QUERIES = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point]
)
