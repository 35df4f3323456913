"""The rows schedule: a layer's share of the Jacobian, written out example by example."""

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._kernels import Segments
from .._runtime.memory import allocate, allocate_padded, row_stride
from .._runtime.scratch import at_once
from .._tape import Layout, Op, Weight
from .._tape.rules.base import channels_last

#: Entries of the rows that are widened at a time, for their Gram matrix.
_PIECE = 1 << 24
#: The most terms in one float32 sum. A longer one loses digits.
_SUMMED = 1 << 18
#: The most writers that a buffer keeps, each for one size of batch in one place.
_MOST_WRITERS = 32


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
        self._writers: dict[object, RowWriter] = {}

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
            self._flat, self._writers = None, {}  # freed before its successor is allocated
            self._flat = allocate((wanted,), dtype, device, zero=False)
        self._used += size
        return self._flat.as_strided(shape, (stride, 1), self._used - size)

    def writer(
        self, parameters: frozenset[range], segments: Segments, output: Tensor, dtype: torch.dtype
    ) -> "RowWriter":
        """Return a writer for the next batch. Batches of one size and address reuse its views."""
        matrix = self.take((output.numel(), segments.width), dtype, output.device)
        key = parameters, segments, matrix.data_ptr(), output.shape[0], matrix.shape[0]
        if (writer := self._writers.get(key)) is None:
            writer = RowWriter(
                {c: segments.packed(c.start) for c in parameters}, matrix, len(output)
            )
            if matrix._base is self._flat and len(self._writers) < _MOST_WRITERS:
                self._writers[key] = writer
        for gap in segments.gaps:
            matrix[:, gap].zero_()
        return writer.begun()


def has_rows(op: Op, slot: int, layout: Layout, examples: int) -> bool:
    """Whether `RowWriter` can write this operand's share."""
    weight, spread = op.inputs[slot], op.rule.spread(slot)
    if not isinstance(weight, Weight):
        return False
    if spread is not None:
        return spread[layout.axis] == 1 or examples == 1
    return op.rule.matrix(slot, weight, layout) is not None


class RowWriter:
    """Fills the rows of some parameters as the cotangents of their sites arrive."""

    def __init__(self, starts: Mapping[range, int], matrix: Tensor, examples: int) -> None:
        """`starts` has the column of `matrix` at which each parameter begins."""
        self._starts, self.matrix, self._examples = starts, matrix, examples
        self._views: dict[tuple[Weight, bool], Tensor] = {}
        self.begun()

    def begun(self) -> "RowWriter":
        """Reset the writer for a new batch, and return it."""
        self._blank = set(self._starts)
        return self

    def adding(self) -> "RowWriter":
        """Have the writer add to what the matrix holds, and return it."""
        self._blank = set()
        return self

    def _clear(self, columns: range) -> None:
        self.matrix.narrow(1, self._starts[columns], len(columns)).zero_()

    def _target(self, weight: Weight, outputs_first: bool = False) -> tuple[Tensor, bool]:
        """The weight's rows, (N, C, *shape), and whether to add to them or overwrite them."""
        columns = weight.columns
        add = columns not in self._blank
        self._blank.discard(columns)
        if (view := self._views.get(key := (weight, outputs_first))) is None:
            view = weight.at(self.matrix, self._starts[columns]).unflatten(0, (self._examples, -1))
            view = view.transpose(0, 1) if outputs_first else view
            # Only whole parameters are kept: the parts that the data may pick are without number.
            if math.prod(weight.shape) == len(columns):
                self._views[key] = view
            elif not add:
                self._clear(columns)
        return view, add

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
        axis, others = _long_axis(spread)
        vector = axis is not None and len(weight.shape) == 1 and axis != layout.axis
        if vector and g.is_cpu and (plain or getattr(by, "shape", None) == g.shape[1:]):
            assert axis is not None
            left, right = self._by_entry(g, layout, axis), None
            if isinstance(by, Tensor):
                right = self._by_entry(by[None], layout, axis)[0]
                right = channels_last(right.mT).mT if left.stride(3) == 1 else right
            target, add = self._target(weight)
            kernels.entry_sums(target, left, right, add)
            return
        share, (target, add) = g if plain else g * by, self._target(weight, outputs_first=True)
        if vector and not add and others and layout.is_first(rule.shape, self._examples):
            torch.sum(share, others, out=target)
        else:
            share = layout.split(share, self._examples)
            share = share.sum_to_size(g.shape[0], self._examples, *spread).reshape(target.shape)
            (target.add_ if add else target.copy_)(share)

    def _by_entry(self, t: Tensor, layout: Layout, axis: int) -> Tensor:
        """`t` (W, ...) as (W, N, S, A), where A is along `axis` of the value."""
        return layout.split(t, self._examples).movedim(axis + 2, -1).flatten(2, -2)

    def finish(self) -> None:
        for columns in self._blank:
            self._clear(columns)


@functools.lru_cache(256)
def _long_axis(spread: tuple[int, ...]) -> tuple[int | None, list[int]]:
    """The only axis longer than 1, if there is one; and a cotangent's others, but its first two."""
    axes = [axis for axis, length in enumerate(spread) if length > 1]
    others = [1 + axis for axis in range(1, len(spread)) if axis not in axes]
    return axes[0] if len(axes) == 1 else None, others


def _outer_sums(out: Tensor, add: bool, left: Tensor, right: Tensor) -> None:
    """Run the `outer_sums` kernel, skipping positions where an example's cotangents are zero."""
    if (live := kernels.occupied(left, out.shape[3])) is None:
        kernels.outer_sums(out, left, right, add)
        return
    for n, own in enumerate(live):
        at = own.nonzero()[:, 0]
        kernels.outer_sums(out[n : n + 1], left[:, n : n + 1, at], right[n : n + 1, at], add)
