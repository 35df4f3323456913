"""The sketched schedule: each layer hashes its share of a row as the cotangents pass it."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._runtime.log import counted
from .._runtime.scratch import require_scratch
from .._runtime.threads import usual_backends
from .._tape import Layout, Op, Scratch, Site, Tape, Weight, untracked
from .._tape.rules.conv import Convolution
from .factored import Linear, Lookup
from .rows import RowWriter, has_rows
from .separated import factors
from .sketch_matrix import Hash, SketchMatrix
from .streamed import Streamed, sweep_bytes

#: On the CPU, the bytes of gradients that are written out at once, for weights without factors.
_CPU_GRADIENTS = 1 << 26
#: In a smaller image, transforming a filter's gradient back costs more than Winograd's form saves.
_FEWEST_PIXELS = 64

#: For a parameter's columns, the buckets (N, R, W) that its share is added to.
Buckets = Callable[[range], Tensor]
Hashes = Mapping[range, list[Hash]]


class Sketcher(Streamed):
    """A tape that keeps its examples apart, so that one sweep back gives a row for each."""

    reused = False
    #: The sweeps that give a row for each example.
    turns = 1
    #: Each example's group, if the examples are apart only in groups.
    owners: Tensor | None = None

    def __init__(self, tape: Tape, shared: Iterable[int], sites: list[Site], budget: int) -> None:
        """`shared` are the positions of the steps that all the examples have in common."""
        super().__init__(tape, budget)
        self._shared = [tape.ops[at] for at in sorted(shared)]
        self._sites = {site.op.outputs.start: site for site in sites}
        self._spare = min(budget // 2, _CPU_GRADIENTS if tape.device.type == "cpu" else budget)

    def sparse_axes(self) -> dict[int, int]:
        """For each matrix that meets the data itself, by its first column: the axis that it reads.

        The data may be ids, one-hot or counts of words, which leave most of that axis unread.
        """
        axes = {}
        for op, slots, layouts in self._sites.values():
            if any(isinstance(s, int) and at not in slots for at, s in enumerate(op.inputs)):
                continue
            for slot in slots:
                if isinstance(weight := op.inputs[slot], Weight) and len(weight.shape) == 2:
                    matrix = op.rule.matrix(slot, weight, next(iter(layouts.values())))
                    axes[weight.columns.start] = int(matrix is not None and matrix.stride[1] == 1)
        return axes

    def sketch(self, matrix: SketchMatrix, cotangents: Tensor) -> Tensor:
        """S J'u for each example's share u of `cotangents` (R, N, ...): (N, R, k)."""
        return self.sums(matrix, cotangents)

    def count(self, examples: int) -> int:
        """The number of groups in a batch of this many `examples`."""
        return examples

    def _row_bytes(self, matrix: SketchMatrix, cotangents: Tensor) -> int:
        """The bytes that sketching one row takes. There must be room for one of each group."""
        what = f"Sketching a batch of {(count := self.count(cotangents.shape[1])):,} examples"
        each = (matrix.held + 2 * matrix.buckets) * cotangents.element_size()  # shuffled and folded
        require_scratch(count * each, what, "Use a smaller batch")
        return each

    def sums(self, matrix: SketchMatrix, cotangents: Tensor) -> Tensor:
        """`sketch`, summed over each group's examples. It takes a sweep for each of the R."""
        self._row_bytes(matrix, cotangents)

        def some(part: Tensor) -> Tensor:
            out = matrix.blank(part, self.count(part.shape[1]), len(part))
            with untracked():
                self.write(matrix, part, functools.partial(matrix.own, out))
            return matrix.finished(out)

        parts = [some(cotangents[at]) for at in counted(self._parts(len(cotangents)))]
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    @usual_backends
    def write(self, matrix: SketchMatrix, cotangents: Tensor, buckets: Buckets) -> None:
        """Sketch `cotangents` in one sweep, writing each parameter's share to its `buckets`."""
        for start, found in self._reached(cotangents):
            self._hash(matrix, buckets, self._sites[start], found, cotangents.shape[:2])

    def _reached(self, cotangents: Tensor) -> Iterator[tuple[int, Sequence[Tensor | None]]]:
        """One sweep, which yields each site's first output, and the cotangents of them all."""
        tape = self.tape
        assert tape.output is not None
        apart = {v for op in tape.ops for v in op.outputs}
        apart -= {v for op in self._shared for v in op.outputs}
        for op, found in tape.pull(
            {tape.output: lambda: cotangents.to(tape.dtype)}, None, apart, self._sites
        ):
            if op.outputs.start in self._sites:
                yield op.outputs.start, found

    def _hash(
        self,
        matrix: SketchMatrix,
        buckets: Buckets,
        site: Site,
        found: Sequence[Tensor | None],
        shape: torch.Size,
    ) -> None:
        """Add one site's share of R rows of N examples, where `shape` is (R, N)."""
        hashes = matrix.hashes(self.tape.device, self.tape.dtype)
        op, layout, examples, others = site.op, next(iter(site.layouts.values())), shape[1], []
        for slot in site.slots:
            if slot == 1 and _hash_filters(op, layout, found[0], examples, hashes, buckets):
                continue
            term = factors(op, slot, layout, found[0], examples)
            if term is None or not _hash_factors(term, hashes, buckets):
                others.append(slot)
        for rows, gradients in self._gradients(site, others, found, shape):
            for columns, part in gradients.items():
                matrix.add(buckets(columns).flatten(0, 1)[rows], columns, part)

    def _gradients(
        self, site: Site, slots: list[int], found: Sequence[Tensor | None], shape: torch.Size
    ) -> Iterator[tuple[slice, Mapping[range, Tensor]]]:
        """Some of the N R rows, written out for the parameters that lie behind these operands."""
        op, (width, examples), one_by_one = site.op, shape, []
        layout, count = next(iter(site.layouts.values())), width * examples
        for slot in slots:
            source, g, shares = op.inputs[slot], found[0], None
            size = math.prod(op.rule.in_shape(slot))
            size = len(source.columns) if isinstance(source, Weight) else size
            if g is not None and count * size <= max(self._spare // g.element_size(), g.numel()):
                shares = _by_example(op, slot, layout, g, examples)
            if shares is None:
                one_by_one.append(slot)
            elif isinstance(source, int):
                yield from self._pulled(self._behind([source]), {source: shares.__getitem__}, count)
            else:
                assert source is not None
                yield slice(None), {source.columns: _in_parameter(shares, source)}
        if one_by_one:
            op = op.keeping(one_by_one)
            seeds = {
                value: _masked(g, site.layouts[value], examples)
                for value, g in zip(op.outputs, found, strict=True)
                if g is not None and value in site.layouts
            }
            yield from self._pulled([*self._behind(op.inputs), op], seeds, count)

    def _behind(self, sources: Sequence[object]) -> list[Op]:
        """The shared steps that lead to `sources`."""
        wanted, ops = set(sources), []
        for op in reversed(self._shared):
            if wanted.intersection(op.outputs):
                ops.append(op)
                wanted.update(op.inputs)
        return ops[::-1]

    def _pulled(
        self, ops: list[Op], seeds: Mapping[int, Callable[[slice], Tensor]], count: int
    ) -> Iterator[tuple[slice, Mapping[range, Tensor]]]:
        """The gradients of the weights in `ops`, for `count` rows that `seeds` make in parts."""
        tape = replace(self.tape, ops=ops, output=None)
        dtype = kernels.state_dtype(tape.dtype)
        held = sum(map(len, {weight.columns for weight in tape.weights})) * dtype.itemsize
        step = max(1, self._spare // (held + sweep_bytes(tape)))
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            gradients = Scratch(rows.stop - start, dtype, tape.device)
            made = {value: functools.partial(seed, rows) for value, seed in seeds.items()}
            for _ in tape.pull(made, gradients):
                pass
            yield rows, gradients.parts()


def _hash_filters(
    op: Op, layout: Layout, g: Tensor | None, examples: int, hashes: Hashes, buckets: Buckets
) -> bool:
    """Hash a 3 x 3 convolution's share with no patches written out, unless it is much folded."""
    rule, weight = op.rule, op.inputs[1]
    if not (isinstance(rule, Convolution) and rule.by_winograd and isinstance(weight, Weight)):
        return False
    sides, *signs, shifts = hashes[weight.columns][0]
    fits = weight.as_matrix() == Weight.whole(weight.columns.start, sides[:2]) and sides.copies == 1
    pays = rule.folded_from * sides.folded_height * sides.folded_width > len(weight.columns)
    pays &= rule.shape[2] * rule.shape[3] >= _FEWEST_PIXELS
    if g is None or not (fits and pays and layout.is_first(rule.shape, examples)):
        return False
    g, x, out = g.movedim(2, 4), rule.packed_input().movedim(1, 3), buckets(weight.columns)
    kernels.sketch_filters(out, g, x, signs[0], signs[1], shifts, sides.folded_width)
    return True


def _hash_factors(term: Linear | Lookup, hashes: Hashes, buckets: Buckets) -> bool:
    """Hash a layer's share straight from its factors, if it spans whole rows of its parameter."""
    weight = term.weights[0]
    copies, out = hashes[weight.columns], buckets(weight.columns)
    if copies[0].stacked:
        return False
    width = copies[0].sides.width
    if isinstance(term, Linear):
        left, right = term.left, term.right[None]
        if (weight.shape[1], weight.stride[1]) != (width, 1):
            weight, left, right = weight.transposed(), right, left
    first, height = weight.offset // width, weight.shape[0]
    if (weight.shape[1], weight.stride[1], weight.offset % width) != (width, 1, 0):
        return False
    if height > 1 and weight.stride[0] != width:
        return False
    for (_, _, rows, length, _), signs, across, shifts in copies:
        signs, shifts = signs[first : first + height], shifts[first : first + height]
        if isinstance(term, Linear):
            kernels.sketch_products(out, left, right, signs, across, shifts[:rows], length)
        else:
            signs = signs[term.ids].masked_fill_(term.ids == term.padding, 0)
            kernels.sketch_rows(out, term.left, signs, across, shifts[term.ids], length)
    return True


def _by_example(op: Op, slot: int, layout: Layout, g: Tensor, examples: int) -> Tensor | None:
    """The operand's cotangent for each of the N R rows, if its rule can tell the examples apart."""
    operand = Weight.whole(0, op.rule.in_shape(slot))
    op = op._replace(inputs=(*op.inputs[:slot], operand, *op.inputs[slot + 1 :]))
    if not has_rows(op, slot, layout, examples):
        return op.rule.by_example(slot, g, layout, examples)
    shares = g.new_empty(examples * len(g), len(operand.columns))
    RowWriter({operand.columns: 0}, shares, examples).write(op, slot, layout, g)
    return shares.view(len(shares), *operand.shape)


def _in_parameter(shares: Tensor, weight: Weight) -> Tensor:
    """Rows for a view of a parameter, as rows for the whole of it."""
    if weight == Weight.whole(weight.columns.start, weight.shape):
        return shares.reshape(len(shares), -1)
    whole = shares.new_zeros(len(shares), len(weight.columns))
    weight.at(whole, 0).copy_(shares)
    return whole


def _masked(g: Tensor, layout: Layout, examples: int) -> Callable[[slice], Tensor]:
    """For some of the N R rows, the cotangent `g` (R, ...) with all other examples set to zero."""

    def seed(rows: slice) -> Tensor:
        numbers = torch.arange(rows.start, rows.stop, device=g.device)
        return layout.alone(g, examples, numbers % len(g), numbers // len(g))

    return seed
