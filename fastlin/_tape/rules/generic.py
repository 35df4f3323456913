"""The rule for any other operation: autograd's own backward, and the backward of that."""

import functools
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import nodes
from ..._runtime.backward import pulled_back
from ..layout import Layout
from ..tracking import tracked
from .base import Call, Rule, Shape, Tensors, cast, reduce, size

#: Operations that treat the same entries together whatever the data. Any other may route examples.
_FIXED = re.compile(
    "Convolution|Upsample|Pool|ReflectionPad|ReplicationPad|Shuffle|Rnn|Lstm|Gru|Prelu|Glu|Trilinear"
    "|Norm|Var|Std|Cumsum|Logsumexp|Maximum|Minimum|Addc|Lerp|Clamp|Pow|ScaledDotProduct"
)

_GEOMETRY = "stride", "padding", "dilation", "transposed", "output_padding", "groups"


@functools.lru_cache(256)
def _is_fixed(name: str) -> bool:
    return _FIXED.search(name) is not None


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _stack(parts: Tensors, dtype: torch.dtype) -> Tensor | None:
    if parts[0] is None:
        return None
    return cast(torch.stack([_dense(part) for part in parts if part is not None]), dtype)


def _real_shape(shape: Shape, dtype: torch.dtype | None) -> Shape:
    return (*shape, 2) if dtype and dtype.is_complex else shape


def as_real(tensor: Tensor) -> Tensor:
    """`tensor`, dense, and with a last axis of two if it was complex."""
    tensor = _dense(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _cotangent(g: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `as_real`, for a value of `dtype`."""
    g = cast(g, dtype.to_real()).contiguous()
    return torch.complex(*g.unbind(-1)) if dtype.is_complex else g


def _share(g: Tensor, shape: Shape, dtype: torch.dtype) -> Tensor:
    """What a node's backward gave, for an operand that the step may have promoted or broadcast."""
    g = as_real(g if g.is_complex() == dtype.is_complex else g.real.to(dtype))
    return g if g.shape == shape else reduce(g[None], shape)[0]


class Generic(Rule):
    many_outputs = True
    generic = True

    def read(self, call: Call) -> None:
        self.node, self.custom, self.device = call.node, call.custom, call.device
        self.used = call.used
        self.in_dtypes, self.out_dtypes = call.in_dtypes, call.out_dtypes
        if self.generic:  # no other rule is given complex values
            operands = zip(call.in_shapes, call.in_dtypes, strict=True)
            self.in_shapes = [None if s is None else _real_shape(s, dtype) for s, dtype in operands]
            self.out_shapes = list(map(_real_shape, call.out_shapes, call.out_dtypes))
            self.shape = self.out_shapes[0]
        self.routes = call.custom or not _is_fixed(nodes.name(call.node))
        self.scratch = sum(size(shape) for shape in self.in_shapes if shape)
        self._convolution = None
        if nodes.name(call.node) == "Convolution0" and not call.out_dtypes[0].is_complex:
            self._convolution = [call.saved(name) for name in ("input", "weight", *_GEOMETRY)]

    def by_example(self, slot: int, g: Tensor, layout: Layout, examples: int) -> Tensor | None:
        """A transposed convolution's filters and bias, which else take a whole batch for each."""
        if self._convolution is None or not slot or layout.axis or examples != self.shape[0]:
            return None
        if slot == 2:
            return g.flatten(3).sum(3).transpose(0, 1).flatten(0, 1)
        x, weight, *geometry = self._convolution
        x, weight, mask = x.to(g.dtype).contiguous(), weight.to(g.dtype), [False, True, False]
        backward = torch.ops.aten.convolution_backward
        shares = [
            backward(row[n, None].contiguous(), x[n, None], weight, None, *geometry, mask)[1]
            for n in range(examples)
            for row in g
        ]
        return torch.stack(shares)

    def _zeros(self, index: int) -> Tensor:
        dtype = self.out_dtypes[index].to_real()
        return torch.zeros(self.out_shapes[index], dtype=dtype, device=self.device)

    def _backward(self, cotangents: Tensors) -> list[Tensor | None]:
        """The node's backward on one cotangent, with one result for each operand."""
        if self.custom:
            cotangents = [self._zeros(i) if g is None else g for i, g in enumerate(cotangents)]
        given = [
            None if g is None else _cotangent(g, dtype)
            for g, dtype in zip(cotangents, self.out_dtypes, strict=True)
        ]
        result = self.node.apply(*given) if self.custom else self.node(*given)
        shares = list(result) if isinstance(result, tuple | list) else [result]
        if self.custom:  # it answers for every argument, but the graph has only the tensors
            needed = (
                g for g, need in zip(shares, self.node.needs_input_grad, strict=False) if need
            )
            shares = [None if p is None else next(needed) for p, _ in self.node.next_functions]
        return [
            None if g is None or shape is None or dtype is None else _share(g, shape, dtype)
            for g, shape, dtype in zip(shares, self.in_shapes, self.in_dtypes, strict=True)
        ]

    @tracked
    def pull(self, cotangents: Tensors, wanted: Sequence[bool]) -> Tensors:
        width = next(g for g in cotangents if g is not None).shape[0]
        singles = [[None] * width if g is None else g.unbind() for g in cotangents]
        each = list(map(self._backward, zip(*singles, strict=True)))
        shares = zip(zip(*each, strict=True), wanted, strict=True)
        return [_stack(parts, self.dtype) if want else None for parts, want in shares]

    @tracked
    def push(self, tangents: Tensors) -> Tensors:
        outputs: list[Tensor | None] = [None] * len(self.out_shapes)
        with torch.enable_grad():
            duals = {index: self._zeros(index).requires_grad_() for index in self.used}
            shares = self._backward([duals.get(index) for index in range(len(outputs))])
        pairs = [
            (share, tangent)
            for share, tangent in zip(shares, tangents, strict=True)
            if share is not None and tangent is not None and share.requires_grad
        ]
        if not pairs:
            return outputs
        each = [  # on copies, since a view at an odd offset cannot be read as complex
            pulled_back(
                [share for share, _ in pairs],
                list(duals.values()),
                [tangent[t].to(share.dtype, copy=True) for share, tangent in pairs],
            )
            for t in range(len(pairs[0][1]))
        ]
        for index, parts in zip(duals, zip(*each, strict=True), strict=True):
            outputs[index] = _stack(parts, self.dtype)
        return outputs
