"""Choosing a schedule, layer by layer, from shapes and the memory budget."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from .._jacobian.factored import Linear, Lookup
from .._jacobian.rows import has_rows
from .._jacobian.streamed import sweep_bytes
from .._kernels import Segments
from .._tape import Op, Separation, Site, Tape, Weight
from .._tape.rules.embedding import Embedding
from .cost import MOST_GRAM_ROWS, Workload

#: Running, recording and sweeping one step of a tape costs about as much as this many torch calls.
_CALLS_PER_STEP = 25


class Extent(NamedTuple):
    """The size of a forward pass: its examples, each one's outputs, and the batches it joins."""

    examples: int
    outputs: int
    batches: int


def _extra_products(size: Extent, workload: Workload) -> float:
    """The further products that the workload's purpose takes, if there is no shortcut to it."""
    height = size.examples * size.outputs // size.batches
    if workload.purpose == "gram" and height <= MOST_GRAM_ROWS:
        return 2 * height / workload.vectors
    return height / workload.vectors if workload.purpose in ("rows", "kernel") else 0


@dataclass
class Plan:
    """Rows for the parameters in `rows`, factors for the rest, and a `budget` left for sweeps."""

    rows: frozenset[range]
    seconds: float
    budget: int
    segments: Segments = field(init=False)

    def __post_init__(self) -> None:
        self.segments = Segments((columns.start, columns.stop) for columns in self.rows)


@dataclass
class _Choice:
    """Seconds and bytes for one parameter, by each schedule, over all its sites."""

    rows: float = 0
    factored: float = 0
    factor_bytes: int = 0


def _pass_seconds(op: Op, operands: int, width: int, workload: Workload, itemsize: int) -> float:
    """The time of a step of a sweep, for `width` tangents of each of `operands` operands."""
    rule = op.rule
    if not operands:
        return 0.0
    if rule.is_view:
        return workload.machine.seconds(calls=2)
    entries = sum(map(math.prod, rule.out_shapes))
    calls = 4 * operands * (2 * width if rule.generic else 1)
    traffic = 3 * operands * width * entries * itemsize
    work = rule.work / workload.machine.convolving if "Convolution" in op.name else rule.work
    return workload.machine.seconds(min(operands, 2) * width * work, traffic, calls)


def _push_seconds(op: Op, workload: Workload, itemsize: int) -> float:
    """The time of a step of a sweep, for the workload's tangents of every operand."""
    operands = len(op.inputs) - op.inputs.count(None)
    return _pass_seconds(op, operands, workload.vectors, workload, itemsize)


def _state_seconds(columns: int, workload: Workload, itemsize: int) -> float:
    """Reading the state for a product, and for a step, adding to it and then advancing it."""
    nbytes = workload.vectors * columns * max(itemsize, 4)
    return workload.machine.seconds(traffic=(6 * workload.products - 5) * nbytes)


def streamed_seconds(tape: Tape, size: Extent, workload: Workload) -> float:
    itemsize = tape.dtype.itemsize
    sweep = sum(_push_seconds(op, workload, itemsize) for op in tape.ops)
    columns = sum(map(len, {weight.columns for weight in tape.weights}))
    # A streamed Jacobian cannot be split, so each batch would need a pass of its own.
    apart = workload.machine.seconds(calls=(size.batches - 1) * _CALLS_PER_STEP * len(tape.ops))
    products = workload.products + _extra_products(size, workload)
    return products * sweep + _state_seconds(columns, workload, itemsize) + apart


def backward_seconds(
    tape: Tape, size: Extent, workload: Workload, skipping: Collection[int] = ()
) -> float:
    """The C backward passes that rows and factors both need; infinite if they do not fit."""
    if size.outputs * sweep_bytes(tape) > workload.budget:
        return math.inf
    itemsize = tape.dtype.itemsize
    return sum(
        _pass_seconds(
            op, sum(isinstance(s, int) for s in op.inputs), size.outputs, workload, itemsize
        )
        for at, op in enumerate(tape.ops)
        if at not in skipping
    )


def _pairing_seconds(
    width: int, entries: int, inputs: int, size: Extent, workload: Workload
) -> float:
    """A factored layer's Gram matrix, which pairs every position with every other."""
    positions = entries // width
    pairs = (positions * size.outputs) ** 2 // size.batches
    return workload.machine.seconds(
        pairs * width + positions * inputs // size.batches, 16 * pairs, 8
    )


def _choices(
    tape: Tape, sites: list[Site], size: Extent, workload: Workload
) -> tuple[dict[range, _Choice], float, int]:
    """Each parameter's costs, and the seconds and bytes of the sites that shared values enter."""
    itemsize, seconds = tape.dtype.itemsize, workload.machine.seconds
    choices: dict[range, _Choice] = defaultdict(_Choice)
    shared, further = _Choice(), _extra_products(size, workload)
    for op, slots, layouts in sites:
        layout, entries = next(iter(layouts.values())), sum(map(math.prod, op.rule.out_shapes))
        traffic = (size.outputs + workload.vectors) * entries * itemsize
        meeting = seconds(workload.vectors * size.outputs * entries, traffic, 6 * size.batches)
        for slot in slots:
            source = op.inputs[slot]
            choice = choices[source.columns] if isinstance(source, Weight) else shared
            entrywise = op.rule.spread(slot) is not None
            work = 0 if entrywise else op.rule.work
            moving = seconds(
                workload.vectors * work, 2 * workload.vectors * entries * itemsize, 4 * size.batches
            )
            if work and size.batches > 1 and tape.device.type == "cpu" and itemsize >= 4:
                # `factored_steps` meets the cotangents in the registers, and writes no tangents.
                saved = seconds(traffic=3 * workload.vectors * entries * itemsize)
                choice.factored -= workload.products * saved
            inputs = work // op.rule.channels if work else entries
            extra = further * (moving + meeting)
            if extra and work and workload.purpose == "gram":
                extra = min(
                    extra, _pairing_seconds(op.rule.channels, entries, inputs, size, workload)
                )
            choice.factored += workload.products * (moving + meeting) + extra
            if entrywise and size.batches > 1:  # only its rows can be split
                choice.factored = math.inf
            choice.factor_bytes += (size.outputs * entries + inputs) * itemsize
            if has_rows(op, slot, layout, size.examples):
                choice.rows += seconds(
                    size.outputs * work, 2 * size.outputs * entries * itemsize, 8
                )
            else:
                choice.rows = math.inf
    height, state_size = size.examples * size.outputs, max(itemsize, 4)
    for columns, choice in choices.items():
        traffic = (workload.products + 2) * height * itemsize + (
            4 * workload.products - 3
        ) * workload.vectors * state_size
        choice.rows += len(columns) * seconds(
            workload.products * height * workload.vectors, traffic
        )
        if further and workload.purpose == "gram":
            choice.rows += seconds(len(columns) * height**2 / size.batches)
        choice.factored += _state_seconds(len(columns), workload, state_size)
    return choices, shared.factored, shared.factor_bytes


def _paired_plan(tape: Tape, sites: list[Site], size: Extent, workload: Workload) -> Plan:
    """The mixture with the cheapest kernel, which does not depend on the size of the batch."""
    uses = Counter(s.columns for op in tape.ops for s in op.inputs if isinstance(s, Weight))
    paired = dict.fromkeys(uses, math.inf)
    unwritten, held = Counter(uses), size.outputs * sweep_bytes(tape)
    for op, slots, layouts in sites:
        layout, rule = next(iter(layouts.values())), op.rule
        for slot in slots:
            if not isinstance(weight := op.inputs[slot], Weight):
                continue
            unwritten[weight.columns] -= has_rows(op, slot, layout, size.examples)
            if uses[columns := weight.columns] > 1:
                continue
            entries = math.prod(rule.shape) // size.examples
            if matrix := rule.matrix(slot, weight, layout):
                paired[columns] = Linear.work_per_pair(matrix.shape, entries // matrix.shape[0])
            elif isinstance(rule, Embedding):
                paired[columns] = Lookup.work_per_pair(weight.shape, entries // weight.shape[1])
    rows = frozenset(c for c in uses if not unwritten[c] and len(c) < paired[c])
    work = sum(len(c) if c in rows else paired[c] for c in uses)
    held += size.examples * size.outputs * sum(map(len, rows)) * tape.dtype.itemsize
    suits = work <= workload.most_paired and 2 * held <= workload.budget
    return Plan(rows, 0.0 if suits else math.inf, workload.budget // 2)


def plan(
    tape: Tape, separation: Separation, sites: list[Site], size: Extent, workload: Workload
) -> Plan:
    """The fastest mixture of rows and factors that fits. Its time is infinite if none does."""
    if workload.purpose == "kernel":
        return _paired_plan(tape, sites, size, workload)
    itemsize = tape.dtype.itemsize
    choices, seconds, held = _choices(tape, sites, size, workload)
    for at in separation.shared:
        seconds += workload.products * _push_seconds(tape.ops[at], workload, itemsize)
        for columns in (s.columns for s in tape.ops[at].inputs if isinstance(s, Weight)):
            choices[columns].rows = math.inf
            choices[columns].factored += _state_seconds(len(columns), workload, itemsize)

    def growth(columns: range) -> int:
        """The bytes that rows take beyond factors."""
        return (
            size.examples * size.outputs * len(columns) * itemsize - choices[columns].factor_bytes
        )

    def gain(columns: range) -> float:
        return choices[columns].factored - choices[columns].rows

    possible = [
        c
        for c, choice in choices.items()
        if choice.rows < math.inf and "rows" in workload.schedules
    ]
    rows = {c for c in possible if gain(c) > 0 or "factored" not in workload.schedules}
    budget = workload.budget - held - size.outputs * sweep_bytes(tape)
    budget -= sum(choice.factor_bytes for choice in choices.values()) + sum(map(growth, rows))
    # Over budget, switch first the layers that free the most bytes for each second lost.
    savers = [c for c in possible if growth(c) and (growth(c) > 0) == (c in rows)]
    for columns in sorted(savers, key=lambda c: abs(gain(c) / growth(c))):
        if budget >= 0:
            break
        rows ^= {columns}
        budget += abs(growth(columns))
    seconds += backward_seconds(tape, size, workload, separation.shared)
    seconds += sum(choice.rows if c in rows else choice.factored for c, choice in choices.items())
    for_sweeps = budget + size.outputs * sweep_bytes(tape)
    return Plan(frozenset(rows), seconds if budget >= 0 else math.inf, for_sweeps)
