"""What a rule is.

A tangent or cotangent has the shape of its value behind one leading axis, of any width W. None
stands for zero. A complex value counts as real, with a last axis of two, and has the generic rule.
Rules never write to what they are given, and may return views of it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from ... import _kernels as kernels
from ..._data import plain
from ..._runtime.nodes import Node
from ..layout import Layout
from ..weight import Weight

Shape = tuple[int, ...]
Tensors = Sequence[Tensor | None]

#: The most entries of a sparse operand that a rule writes out. Autograd takes larger ones.
_MOST_DENSE = 1 << 24
#: The fewest entries for which a kernel moves channels last sooner than torch does.
_FEWEST_MOVED = 1 << 15
#: For the dtypes in which autograd saves Python's numbers, a narrow tensor of the same kind.
_NARROWEST = {
    wide: torch.zeros((), dtype=narrow, device="cpu")
    for wide, narrow in ((torch.float64, torch.float16), (torch.int64, torch.int8))
}


class NoRule(Exception):
    """Raised by a rule's constructor for a variant of the operation that it does not cover."""


def as_number(saved: Any) -> float | None:
    """The Python number that `saved` was made of, if any. Such a tensor yields to all dtypes."""
    if not isinstance(saved, Tensor):
        return saved
    if saved.ndim or (narrow := _NARROWEST.get(saved.dtype)) is None:
        return None
    with torch._C._DisableTorchDispatch():
        return saved.item() if torch.result_type(saved, narrow) == narrow.dtype else None


def _signed(value: int) -> int:
    return value - (value >> 63 << 64) if value > 0 else value


class Call(NamedTuple):
    """One node of autograd's graph, with the shapes and dtypes of its operands and results.

    Operands that do not depend on the chosen parameters have None for both. `used` lists the
    results that something reads.
    """

    node: Node
    in_shapes: Sequence[Shape | None]
    out_shapes: Sequence[Shape]
    in_dtypes: Sequence[torch.dtype | None]
    out_dtypes: Sequence[torch.dtype]
    used: list[int]
    dtype: torch.dtype
    device: torch.device

    @property
    def custom(self) -> bool:
        return isinstance(self.node, torch.autograd.function.BackwardCFunction)

    @property
    def is_complex(self) -> bool:
        return any(dtype and dtype.is_complex for dtype in (*self.in_dtypes, *self.out_dtypes))

    def saved(self, name: str) -> Any:
        """Something that the node saved. Tensors keep their dtype, and leave the graph."""
        value = getattr(self.node, "_saved_" + name)
        if not isinstance(value, Tensor):
            return value
        value = value if type(value) in (Tensor, Parameter) else plain(value)
        if value.layout != torch.strided:
            if value.numel() > _MOST_DENSE:
                raise NoRule
            return value.detach().to_dense()
        if value.ndim:
            return value.data  # as `detach`, in half the time
        # A Python number is saved as a tensor whose arithmetic is float32, until it is copied, and
        # which a dispatch mode would turn back into a number.
        number = as_number(value) is not None or (value.dtype == torch.bool and value.is_cpu)
        with torch._C._DisableTorchDispatch() if number else nullcontext():
            return value.detach().clone()

    def factor(self, name: str) -> Tensor | float:
        """Return the node's saved value `name`, as a Python number if the model gave one."""
        number = as_number(getattr(self.node, "_saved_" + name))
        return self.saved(name) if number is None else number

    def signed(self, name: str) -> Any:
        """A saved integer or tuple of them. Autograd shows negative ones as unsigned."""
        value = self.saved(name)
        if isinstance(value, tuple):
            return tuple(map(_signed, value))
        return value and _signed(value)

    def axis(self, name: str, rank: int) -> int:
        """A saved axis of a tensor of `rank` axes, as an axis of its tangent."""
        if rank == 0:
            raise NoRule
        return int(_signed(getattr(self.node, "_saved_" + name)) % rank + 1)


class Rule:
    """The linear map of one step, about the point where it ran."""

    #: Whether tangents come out as views of those that went in, where strides allow.
    is_view: ClassVar[bool] = False
    many_outputs: ClassVar[bool] = False
    #: For a rule that reads no tensor: all the node's attributes that it may read. Passes in which
    #: those and its shapes are the same share one rule.
    settings: ClassVar[tuple[str, ...] | None] = None
    #: Whether torch picks among its operations by sizes or masks, so that they make one path.
    interchangeable: ClassVar[bool] = False
    #: Operands whose weights are read from the state as they are, and added to by `add_vjp`.
    in_place: tuple[int, ...] = ()
    #: Whether the data can decide which example ends up where.
    routes = False
    #: The axis of its operand that it takes parts of, at places that may come from the data.
    cuts: int | None = None
    #: Whether the rule goes through autograd, one tangent at a time.
    generic: ClassVar[bool] = False
    #: Multiply-adds for one tangent of one operand, beyond reading and writing it.
    work = 0
    #: Entries of temporary storage for each tangent, beyond a few copies of the output.
    scratch = 0
    #: How many times smaller a sketch must fold its `matrix`, for folded products to be faster.
    folded_from = 1.5

    def __init__(self, call: Call) -> None:
        self.dtype, self.in_shapes = call.dtype, call.in_shapes
        self.out_shapes = call.out_shapes if self.many_outputs else call.out_shapes[:1]
        self.shape = self.out_shapes[0]
        self._kept: dict[str, Tensor] | None = None
        self.read(call)

    def read(self, call: Call) -> None:
        """Take what the rule needs from the node."""

    def expect_reuse(self) -> None:
        """From now on, keep what `derived` makes: the rule will be swept many times."""
        self._kept = self._kept or {}

    def derived(
        self, name: str, make: Callable[[], Tensor], beside: Tensor | None = None
    ) -> Tensor:
        """A tensor made from the primal, in the working dtype.

        It is laid out in memory as each tangent of `beside` is. Convolutions put channels last, and
        entrywise work on two different layouts is several times slower.
        """
        value = self._kept[name] if self._kept and name in self._kept else cast(make(), self.dtype)
        if beside is not None and value.ndim > 2 and beside.stride(2) == 1 != value.stride(1):
            value = channels_last(value)
        if self._kept is not None:
            self._kept[name] = value
        return value

    @property
    def channels(self) -> int:
        """The A of its `matrix`."""
        return self.shape[1]

    def in_shape(self, slot: int = 0) -> Shape:
        shape = self.in_shapes[slot]
        assert shape is not None
        return shape

    def jvp(self, tangents: Tensors) -> Tensor:
        """The output's tangent. At least one operand's is not None."""
        raise NotImplementedError

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        """The cotangents of the wanted operands. Others may be anything."""
        raise NotImplementedError

    def add_vjp(self, slot: int, g: Tensor, total: Tensor) -> None:
        """Add the cotangent of an `in_place` operand to `total`."""
        raise NotImplementedError

    def push(self, tangents: Tensors) -> Tensors:
        return [self.jvp(tangents)]

    def pull(self, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        assert cotangents[0] is not None
        return self.vjp(cotangents[0], wanted)

    def spread(self, slot: int) -> Shape | None:
        """The operand's shape in the output, if it is broadcast into it times `multiplier`."""
        return None

    def multiplier(self, slot: int) -> Tensor | float:
        return 1.0

    def matrix(self, slot: int, weight: Weight, layout: Layout) -> Weight | None:
        """`weight` as a matrix (A, B), if the step multiplies each position's B inputs by it."""
        return None

    def inputs(self, layout: Layout, examples: int) -> Tensor:
        """What `matrix` multiplies: (N, S, B)."""
        raise NotImplementedError

    def by_position(self, g: Tensor, layout: Layout, examples: int) -> Tensor:
        """The output's cotangent at the positions of `inputs`: (W, N, S, A)."""
        raise NotImplementedError

    def from_positions(self, t: Tensor) -> Tensor:
        """The output's tangent, from its values at all the positions of `inputs`, (W, S, A)."""
        return t.view(len(t), *self.shape)

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        """Each example's share of an operand's cotangent, (N W, ...), if it is not a `matrix`."""
        return None


class Unary(Rule):
    """A rule for a step with one differentiable operand."""

    def forward(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def backward(self, g: Tensor) -> Tensor:
        raise NotImplementedError

    def jvp(self, tangents: Tensors) -> Tensor:
        assert tangents[0] is not None
        return self.forward(tangents[0])

    def vjp(self, g: Tensor, wanted: Sequence[bool]) -> Tensors:
        return [self.backward(g)]


RULES: dict[str, type[Rule]] = {}
R = TypeVar("R", bound=type[Rule])


def rule(*names: str) -> Callable[[R], R]:
    """Register a rule under the names of autograd's nodes, less `Backward`."""

    def register(cls: R) -> R:
        RULES.update(dict.fromkeys(names, cls))
        return cls

    return register


def cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    """`t.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return t if t.dtype == dtype else t.to(dtype)


def channels_last(t: Tensor) -> Tensor:
    """`t` (N, C, ...) with the same shape, laid out densely in memory with C last."""
    moved = t.movedim(1, -1)
    if t.is_cpu and t.numel() >= _FEWEST_MOVED and t.is_contiguous() and not moved.is_contiguous():
        moved = kernels.channels_last(t.flatten(2)).view(moved.shape)
    return moved.contiguous().movedim(-1, 1)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def lift(t: Tensor, rank: int) -> Tensor:
    """Align a tangent for broadcasting against values of `rank` axes."""
    return t if t.ndim > rank else t.reshape(t.shape[0], *padded(t.shape[1:], rank))


def reduce(g: Tensor, shape: Shape) -> Tensor:
    """The transpose of broadcasting a value of `shape`."""
    if g.shape[1:] == shape:
        return g
    return g.sum_to_size(len(g), *padded(shape, g.ndim - 1)).reshape(len(g), *shape)


def size(shape: Shape | None) -> int:
    return 0 if shape is None else math.prod(shape)
