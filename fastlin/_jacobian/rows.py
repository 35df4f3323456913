"""The rows schedule: a layer's share of the Jacobian, written out example by example."""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._kernels import Segments
from .._runtime.memory import allocate, allocate_padded, row_stride
from .._runtime.scratch import at_once
from .._tape import Layout, Op, Weight

#: Entries of the rows that are widened at a time, for their Gram matrix.
_PIECE = 1 << 24
#: The most terms in one float32 sum. A longer one loses digits.
_SUMMED = 1 << 18
#: With this many weights, a layer is worth a call for each example.
_LARGE_LAYER = 1 << 18


class Rows(NamedTuple):
    """`matrix` (M, Q) holds the columns `segments` of the Jacobian."""

    matrix: Tensor
    segments: Segments

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    @classmethod
    def stack(cls, parts: Sequence["Rows"]) -> "Rows":
        """`parts`, one under another: a view, if they were taken from a `RowBuffer` in turn."""
        first, matrices = parts[0].matrix, [part.matrix for part in parts]
        shape, stride = (sum(map(len, matrices)), first.shape[1]), first.stride(0)
        sizes = (len(matrix) * stride * first.element_size() for matrix in matrices)
        storage = first.untyped_storage().data_ptr()
        if stride >= shape[1] and all(
            (m.data_ptr(), m.stride(0), m.untyped_storage().data_ptr()) == (end, stride, storage)
            for m, end in zip(matrices, accumulate(sizes, initial=first.data_ptr()), strict=False)
        ):
            return cls(first.as_strided(shape, (stride, 1)), parts[0].segments)
        stacked = allocate_padded(shape, first.dtype, first.device, zero=False)
        return cls(torch.cat(matrices, out=stacked), parts[0].segments)

    def gram(self) -> Tensor:
        dtype = kernels.state_dtype(self.matrix.dtype)
        gram = self.matrix.new_zeros(len(self.matrix), len(self.matrix), dtype=dtype)
        step = max(1024, at_once(_PIECE, 2 * dtype.itemsize) // len(gram))
        for piece in self.matrix.split(min(step, _SUMMED), 1):
            piece = piece.to(dtype)
            if kernels.takes_onednn(piece, len(piece), piece.shape[1], len(piece)):
                piece = piece.contiguous()
            gram += kernels.matmul(piece, piece.T)
        return gram


class RowBuffer:
    """Memory for rows that is used again and again: fresh pages cost more than filling them."""

    def __init__(self) -> None:
        #: How many batches' rows are wanted side by side.
        self.batches = 1
        self._flat: Tensor | None = None
        self._used = 0

    def rewind(self) -> None:
        """Give up the rows taken so far, which will be overwritten."""
        self._used = 0

    def take(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        stride = row_stride(shape[1], device)
        size = shape[0] * stride
        wanted = self._used + size if self._used else size * self.batches
        if self._flat is None or len(self._flat) < wanted or self._flat.dtype != dtype:
            if self._used:
                return allocate_padded(shape, dtype, device, zero=False)
            self._flat = None  # freed before its successor is allocated
            self._flat = allocate((wanted,), dtype, device, zero=False)
        self._used += size
        return self._flat.as_strided(shape, (stride, 1), self._used - size)


def has_rows(op: Op, slot: int, layout: Layout, examples: int) -> bool:
    """Whether `RowWriter` can write this operand's share."""
    weight, spread = op.inputs[slot], op.rule.spread(slot)
    if not isinstance(weight, Weight):
        return False
    if spread is not None:
        return spread[layout.axis] == 1 or examples == 1
    return op.rule.matrix(slot, weight, layout) is not None


@functools.lru_cache(8)
def _packed_starts(parameters: frozenset[range]) -> dict[range, int]:
    """Where each parameter's columns begin, in a matrix that has only theirs."""
    ordered = sorted(parameters, key=lambda columns: columns.start)
    return dict(zip(ordered, accumulate(map(len, ordered), initial=0), strict=False))


class RowWriter:
    """Fills the rows of some parameters as the cotangents of their sites arrive."""

    def __init__(self, parameters: Iterable[range], matrix: Tensor, examples: int) -> None:
        self._starts = _packed_starts(frozenset(parameters))
        self._blank = set(self._starts)
        self._matrix, self._examples, self._offset = matrix, examples, matrix.storage_offset()
        self._outputs, self._row = matrix.shape[0] // examples, matrix.stride(0)

    def _clear(self, columns: range) -> None:
        self._matrix.narrow(1, self._starts[columns], len(columns)).zero_()

    def _target(self, weight: Weight, outputs_first: bool = False) -> tuple[Tensor, bool]:
        """The weight's rows, (N, C, *shape), and whether to add to them or overwrite them."""
        columns, shape, stride, offset = weight
        if not (add := columns not in self._blank):
            self._blank.remove(columns)
            if math.prod(shape) < len(columns):
                self._clear(columns)
        sizes, steps = (self._examples, self._outputs), (self._outputs * self._row, self._row)
        if outputs_first:
            sizes, steps = sizes[::-1], steps[::-1]
        offset += self._offset + self._starts[columns]
        return self._matrix.as_strided(sizes + shape, steps + stride, offset), add

    def write(self, op: Op, slot: int, layout: Layout, g: Tensor) -> None:
        """`g` (C, ...) is the cotangent of the step's output, for each output of the model."""
        rule, weight = op.rule, op.inputs[slot]
        assert isinstance(weight, Weight)
        if (spread := rule.spread(slot)) is None:
            matrix = rule.matrix(slot, weight, layout)
            assert matrix is not None
            left = rule.by_position(g, layout, self._examples)
            _outer_sums(*self._target(matrix), left, rule.inputs(layout, self._examples))
            return
        by = rule.multiplier(slot)
        plain = not isinstance(by, Tensor) and by == 1
        axes = [axis for axis, length in enumerate(spread) if length > 1]
        vector = len(axes) == 1 == len(weight.shape) and axes[0] != layout.axis
        if vector and g.is_cpu and (plain or getattr(by, "shape", None) == g.shape[1:]):
            left, right = self._by_entry(g, layout, axes[0]), None
            if isinstance(by, Tensor):
                right = self._by_entry(by[None], layout, axes[0])[0]
                right = right.contiguous() if left.stride(3) == 1 else right
            target, add = self._target(weight)
            kernels.entry_sums(target, left, right, add)
            return
        share = layout.split(g if plain else g * by, self._examples)
        target, add = self._target(weight, outputs_first=True)
        if vector and not add:
            torch.sum(share, [2 + a for a in range(len(spread)) if a != axes[0]], out=target)
        else:
            share = share.sum_to_size(g.shape[0], self._examples, *spread).reshape(target.shape)
            (target.add_ if add else target.copy_)(share)

    def _by_entry(self, t: Tensor, layout: Layout, axis: int) -> Tensor:
        """`t` (W, ...) as (W, N, S, A), where A is along `axis` of the value."""
        return layout.split(t, self._examples).movedim(axis + 2, -1).flatten(2, -2)

    def leave_gaps(self, segments: Segments) -> None:
        """Before any writing: lay the parameters out as `segments` does, with zeros in its gaps."""
        self._starts = {columns: segments.packed(columns.start) for columns in self._starts}
        for gap in segments.gaps:
            self._matrix[:, gap].zero_()

    def finish(self) -> None:
        for columns in self._blank:
            self._clear(columns)


def _outer_sums(out: Tensor, add: bool, left: Tensor, right: Tensor) -> None:
    """As the kernel, leaving out the positions at which an example's cotangents are all zero."""
    height, width = out.shape[2:]
    if not out.is_cpu or height * width < _LARGE_LAYER:
        kernels.outer_sums(out, left, right, add)
        return
    for n, inputs in enumerate(right):
        cotangents = left[:, n]
        if (live := kernels.occupied(cotangents, width)) is not None:
            cotangents, inputs = cotangents[:, live], inputs[live]
        kernels.outer_sums(out[n : n + 1], cotangents[:, None], inputs[None], add)
