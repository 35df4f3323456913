"""Following a tape back from its output, to see which examples depend on the same entries.

Each entry of a value is labelled with one example that depends on it. Where two labels meet in an
entry, their examples are joined. Only shapes and indices are read, so a zero slope hides no link.
A step that is not known here is taken to keep its rows apart, and `groups` tests that by probes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._runtime import nodes
from .rules.activation import Entrywise
from .rules.arithmetic import Weighted
from .rules.base import Rule, Shape, padded, size
from .rules.generic import Generic
from .rules.gradients import SliceGradient
from .rules.indexing import Along, Gather, Index, IndexPut, Indices, SegmentReduce, is_mask
from .rules.matmul import BatchedMatmul, Matmul
from .rules.shape import Cat, Expand, Permute, Reshape, Slice, Split, Stack, Sum
from .tape import Op, Tape

#: An array with a value's rank, and length 1 along each axis where it does not vary. Examples
#: are numbered from 1, and 0 marks an entry that none depends on.
Labels = NDArray[np.int64]
#: For a product and the slot of its right operand, where autograd keeps the left one.
_SPARSE = {
    ("Mm0", 1): "_saved_self",
    ("Addmm0", 2): "_saved_mat1",
    ("SparseAddmm0", 2): "_saved_mat1",
}


def _host(index: Tensor) -> NDArray[Any]:
    """`index` as an array, with length 1 along the axes that it was expanded along."""
    index = index[tuple(slice(None if stride else 1) for stride in index.stride())]
    return index.cpu().numpy()


def _varying(labels: Labels) -> list[int]:
    return [axis for axis, length in enumerate(labels.shape) if length != 1]


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _reshaped(labels: Labels, before: Shape, after: Shape) -> Labels:
    """Reshape the labels of a value, keeping short the axes that they cannot vary along."""
    if not (axes := _varying(labels)):
        return labels.reshape([1] * len(after))
    span = before[axes[0] : axes[-1] + 1]
    flat = np.broadcast_to(labels.reshape(labels.shape[axes[0] : axes[-1] + 1]), span).ravel()
    inner, places = math.prod(before[axes[-1] + 1 :]), np.zeros([1] * len(after), np.int64)
    for axis, length in enumerate(after):
        stride = math.prod(after[axis + 1 :])
        if inner % (stride * length) and stride % (inner * len(flat)):
            places = places + stride * np.arange(length).reshape(-1, *[1] * (len(after) - axis - 1))
    found: Labels = flat[places // inner % len(flat)]
    for axis in _varying(found)[1:]:
        if (found == (first := found.take([0], axis))).all():
            found = first
    return found


class Links:
    """The examples that one batch's tape joins, and the `labels` of its values."""

    def __init__(self, tape: Tape, shape: Shape) -> None:
        """`shape` is the output's, which has the examples along its first axis."""
        assert tape.output is not None
        self._examples, self._pairs = shape[0], [np.zeros((2, 0), np.int64)]
        #: A value that all the examples share has no labels.
        self.labels = {tape.output: np.arange(1, shape[0] + 1).reshape(-1, *[1] * (len(shape) - 1))}
        weights = _of_weights(tape)
        for op in reversed(tape.ops):
            for slot, source in enumerate(op.inputs):
                if isinstance(source, int) and source not in weights:
                    self._pull(op, slot, source)

    def components(self) -> Labels:
        """For each label, a number that those which were joined have in common; -1 for none."""
        ends = np.concatenate(self._pairs, 1) - 1
        graph = scipy.sparse.coo_array(
            (np.ones(ends.shape[1], bool), tuple(ends)), (self._examples,) * 2
        )
        return np.concatenate(
            ([-1], scipy.sparse.csgraph.connected_components(graph, directed=False)[1])
        )

    def _pull(self, op: Op, slot: int, source: int) -> None:
        shape = op.rule.in_shape(slot)
        for result, value in enumerate(op.outputs):
            if (labels := self.labels.get(value)) is None:
                continue
            if not size(shape) or not size(op.rule.out_shapes[result]):
                found = np.zeros([1] * len(shape), np.int64)
            else:
                before = len(self._pairs)
                found = self._operand(op.rule, slot, result, labels)
                if found.size == 1 and len(self._pairs) > before:  # every row reads all of it
                    del self._pairs[before:]
                    continue
            if (known := self.labels.get(source)) is not None and known is not found:
                self._join(known, found)
                found = np.maximum(known, found)
            self.labels[source] = found

    def _join(self, first: Labels, second: Labels) -> None:
        if (differ := (first != second) & (first > 0) & (second > 0)).any():
            self._pairs.append(np.stack([t[differ] for t in np.broadcast_arrays(first, second)]))

    def _merged(self, labels: Labels, axes: Iterable[int]) -> Labels:
        """The labels of an operand that all the entries along `axes` read."""
        if not (axes := tuple(axis for axis in axes if labels.shape[axis] > 1)):
            return labels
        self._join(labels, merged := labels.max(axes, keepdims=True))
        return merged

    def _reduced(self, labels: Labels, shape: Shape) -> Labels:
        """The labels of an operand of `shape` that was broadcast."""
        spread = (axis for axis, length in enumerate(padded(shape, labels.ndim)) if length == 1)
        labels = self._merged(labels, spread)
        return labels.reshape(labels.shape[labels.ndim - len(shape) :])

    def _scattered(self, labels: Labels, places: Labels, shape: Shape) -> Labels:
        """The labels of an operand of `shape`, whose flat `places` were read."""
        labels, places = np.broadcast_arrays(labels, places)
        found = np.zeros(math.prod(shape), np.int64)
        np.maximum.at(found, places.ravel(), labels.ravel())
        self._join(labels, found[places])
        return found.reshape(shape)

    def _operand(self, rule: Rule, slot: int, result: int, labels: Labels) -> Labels:
        """The labels that one `result` of a step gives to its operand in `slot`."""
        shape = rule.in_shape(slot)
        match rule:
            case Entrywise():
                return labels
            case Weighted() | Expand():
                return self._reduced(labels, shape)
            case Reshape():
                return _reshaped(labels, rule.shape, shape)
            case Sum():
                return _reshaped(labels, rule.shape, rule.kept)
            case Permute():
                return labels.transpose(np.argsort(rule.order[1:]))
            case Slice() | Split():
                return _uncut(rule, result, labels)
            case Cat():
                part = rule.indices[slot]
                return labels[part[1:]] if part and labels.shape[rule.axis - 1] > 1 else labels
            case SliceGradient():
                return _cut(rule.slice, labels)
            case Stack():
                return np.asarray(labels.take(slot, rule.axis - 1, mode="clip"))
            case Matmul() | BatchedMatmul():
                return self._factor(rule, slot - len(rule.in_shapes), labels)
            case IndexPut() | Along() if not slot and not isinstance(rule, Gather):
                return labels
            case Index():
                return self._indexed(labels, rule.indices, shape)
            case IndexPut():
                key, axes = _key(rule.indices)
                whole = [rule.shape[at] if at in axes else n for at, n in enumerate(labels.shape)]
                return self._reduced(np.asarray(np.broadcast_to(labels, whole)[key]), shape)
            case SegmentReduce():
                return labels.take(_host(rule.owners), 0) if len(labels) > 1 else labels
            case Gather():
                index, axis = _host(rule.index), rule.axis - 1
                kept = _resized(np.broadcast_shapes(index.shape, labels.shape), axis, shape[axis])
                places = np.take_along_axis(np.arange(math.prod(kept)).reshape(kept), index, axis)
                return self._scattered(labels, places, kept)
            case Along():
                axis = rule.axis - 1
                labels = np.broadcast_to(labels, _resized(labels.shape, axis, rule.shape[axis]))
                return np.take_along_axis(labels, _host(rule.index), axis)
            case Generic() if (matrix := _sparse_factor(rule, slot)) is not None:
                rows, columns = _host(matrix.detach().to_sparse_coo().coalesce().indices())
                labels = np.broadcast_to(self._merged(labels, [1]), (rule.shape[0], 1))
                return self._scattered(labels[rows, 0], columns, (shape[0], 1))
        return self._by_rows(labels, shape)

    def _factor(self, rule: Matmul | BatchedMatmul, slot: int, labels: Labels) -> Labels:
        """For a product: `slot` is -1 for its right operand, -2 for its left and -3 for a bias."""
        if slot == -3:
            return self._reduced(labels, rule.in_shape(slot))
        if slot == -2:
            return self._merged(labels, [-1])
        if isinstance(rule, BatchedMatmul):
            return self._merged(labels, [1])
        if rule.in_shapes[-2] is None and labels.shape == (rule.shape[0], 1):
            rows, columns = _host(rule.left.nonzero()).T  # an adjacency matrix, or one that pools
            if 2 * len(rows) <= rule.left.numel():
                return self._scattered(labels[rows, 0], columns, (rule.left.shape[1], 1))
        return self._reduced(labels, (1, rule.channels))

    def _indexed(self, labels: Labels, indices: Indices, shape: Shape) -> Labels:
        """The labels of an operand of `shape` that was read at `indices`."""
        key, axes = _key(indices)
        others = [axis for axis in range(len(shape)) if axis not in axes]
        # The index's own axes take the place of those that it reads, or else they come first.
        leading = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        kept = list(shape)
        for at, axis in enumerate(others):
            kept[axis] = labels.shape[at if at < leading else at - len(others)]
        places = np.asarray(np.arange(math.prod(kept)).reshape(kept)[key])
        return self._scattered(labels, places, tuple(kept))

    def _by_rows(self, labels: Labels, shape: Shape) -> Labels:
        """A guess for any other step: it keeps apart the first axis along which labels vary."""
        axes = _varying(labels)
        rows = self._merged(labels, axes[1:]).ravel()
        near = [axes[0], axes[0] + len(shape) - labels.ndim] if axes else []
        tried = [axis for axis in (*near, *range(len(shape))) if 0 <= axis < len(shape)]
        for axis in tried if axes else ():
            if shape[axis] == len(rows):
                return rows.reshape(_resized((1,) * len(shape), axis, -1))
        first = next((axis for axis, length in enumerate(shape) if length > 1), 0)
        length = shape[first] if axes and shape else 1
        if max(length, len(rows)) % min(length, len(rows)):  # or else several rows make one
            length = 1
        rows = self._merged(rows.repeat(max(1, length // len(rows))).reshape(length, -1), [1])
        return rows.reshape([length if axis == first else 1 for axis in range(len(shape))])


def _sparse_factor(rule: Generic, slot: int) -> Tensor | None:
    """The sparse matrix, such as a graph's adjacency, that multiplies the operand in `slot`."""
    saved = _SPARSE.get((nodes.name(rule.node), slot))
    matrix = getattr(rule.node, saved, None) if saved else None
    return matrix if matrix is not None and matrix.layout != torch.strided else None


def _key(indices: Indices) -> tuple[tuple[Any, ...], Sequence[int]]:
    """`indices` as NumPy takes them, and the axes that they read."""
    key: list[Any] = []
    axes: list[int] = []
    at = 0
    for index in indices:
        mask = index is not None and is_mask(index)
        rank = index.ndim if index is not None and mask else 1
        if index is None:
            key.append(slice(None))
        else:
            key.append((index.bool() if mask else index).cpu().numpy())
            axes += range(at, at + rank)
        at += rank
    return tuple(key), axes


def _cut(rule: Slice, labels: Labels) -> Labels:
    """The labels of a part of a value."""
    key: list[Any] = [*rule.index[1:]]
    if labels.shape[len(key) - 1] == 1:
        key[-1] = slice(None) if isinstance(key[-1], slice) else 0
    return np.asarray(labels[tuple(key)])


def _uncut(rule: Slice | Split, result: int, labels: Labels) -> Labels:
    """The labels of an operand, from those of a part of it."""
    axis, shape = rule.cuts, rule.in_shape()
    assert axis is not None
    drops = labels.ndim < len(shape)
    lengths = (*labels.shape[:axis], 1, *labels.shape[axis:]) if drops else labels.shape
    if lengths[axis] == 1 < labels.size:  # as when some features of every row are taken
        return labels.reshape(lengths)
    if isinstance(rule, Slice):
        part = rule.index[-1]
    elif drops:
        part = result
    else:
        start = sum(one[axis] for one in rule.out_shapes[:result])
        part = slice(start, start + rule.out_shapes[result][axis])
    whole = np.zeros(_resized(lengths, axis, shape[axis]), np.int64)
    whole[(*[slice(None)] * axis, part)] = labels
    return whole


def _of_weights(tape: Tape) -> set[int]:
    """The values that are plainly made of weights alone, as a scaled table is."""
    found: set[int] = set()
    for _, rule, inputs, outputs in tape.ops:
        if rule.routes or any(isinstance(one, int) and one not in found for one in inputs):
            continue
        grows = sum(map(size, rule.out_shapes)) > sum(map(size, rule.in_shapes))
        if None not in inputs[-2:] if rule.work else not grows:
            found.update(outputs)
    return found
