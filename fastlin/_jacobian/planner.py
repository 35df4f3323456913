"""Choosing a schedule, layer by layer, from shapes and the memory budget."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .._kernels import Segments
from .._tape import Op, Separation, Site, Tape, Weight
from .blocking import MOST_GRAM_ROWS
from .cost import Machine
from .rows import has_rows
from .streamed import sweep_bytes

#: The schedules that may be chosen. Tests and benchmarks narrow it to time or check each one.
SCHEDULES: Collection[str] = ("features", "rows", "factored", "streamed", "autograd", "dense")

#: What is wanted of a Jacobian besides products: nothing, its Gram matrix, or its rows written out.
Purpose = Literal["products", "gram", "rows"]
#: Running, recording and sweeping one step of a tape costs about as much as this many torch calls.
_CALLS_PER_STEP = 25


class Job(NamedTuple):
    """What a Jacobian is wanted for: `products` with T `samples`, within `room` bytes."""

    examples: int
    outputs: int
    samples: int
    products: int
    room: int
    machine: Machine
    purpose: Purpose = "products"
    #: How many batches the examples make up. If several, the Jacobian will be split among them.
    batches: int = 1

    @property
    def extra(self) -> float:
        """The further products that the purpose takes, if there is no shortcut to it."""
        height = self.examples * self.outputs // self.batches
        if self.purpose == "gram" and height <= MOST_GRAM_ROWS:
            return 2 * height / self.samples
        return height / self.samples if self.purpose == "rows" else 0


@dataclass
class Plan:
    """Rows for the parameters in `rows`, factors for the rest, and `room` bytes left for sweeps."""

    rows: frozenset[range]
    seconds: float
    room: int
    segments: Segments = field(init=False)

    def __post_init__(self) -> None:
        self.segments = Segments((columns.start, columns.stop) for columns in self.rows)


@dataclass
class _Choice:
    """Seconds and bytes for one parameter, by each schedule, over all its sites."""

    rows: float = 0
    factored: float = 0
    factor_bytes: int = 0


def _pass_seconds(op: Op, operands: int, width: int, job: Job, itemsize: int) -> float:
    """One step of a sweep, for `width` tangents of each of `operands` operands."""
    rule = op.rule
    if not operands:
        return 0.0
    if rule.is_view:
        return job.machine.seconds(calls=2)
    entries = sum(map(math.prod, rule.out_shapes))
    calls = 4 * operands * (2 * width if rule.generic else 1)
    traffic = 3 * operands * width * entries * itemsize
    return job.machine.seconds(min(operands, 2) * width * rule.work, traffic, calls)


def _state_seconds(columns: int, job: Job, itemsize: int) -> float:
    """Reading the state for a product, and for a step, adding to it and then advancing it."""
    return job.machine.seconds(traffic=(6 * job.products - 5) * job.samples * columns * itemsize)


def streamed_seconds(tape: Tape, job: Job) -> float:
    size = tape.dtype.itemsize
    sweep = sum(
        _pass_seconds(op, len(op.inputs) - op.inputs.count(None), job.samples, job, size)
        for op in tape.ops
    )
    columns = sum(map(len, {weight.columns for weight in tape.weights}))
    # A streamed Jacobian cannot be split, so each batch would need a pass of its own.
    apart = job.machine.seconds(calls=(job.batches - 1) * _CALLS_PER_STEP * len(tape.ops))
    return (job.products + job.extra) * sweep + _state_seconds(columns, job, max(size, 4)) + apart


def backward_seconds(tape: Tape, job: Job, skipping: Collection[int] = ()) -> float:
    """The C backward passes that rows and factors both need; infinite if they do not fit."""
    if job.outputs * sweep_bytes(tape) > job.room:
        return math.inf
    size = tape.dtype.itemsize
    return sum(
        _pass_seconds(op, sum(isinstance(s, int) for s in op.inputs), job.outputs, job, size)
        for at, op in enumerate(tape.ops)
        if at not in skipping
    )


def _pairing_seconds(width: int, entries: int, inputs: int, job: Job) -> float:
    """A factored layer's Gram matrix, which pairs every position with every other."""
    positions = entries // width
    pairs = (positions * job.outputs) ** 2 // job.batches
    return job.machine.seconds(pairs * width + positions * inputs // job.batches, 16 * pairs, 8)


def _choices(tape: Tape, sites: list[Site], job: Job) -> tuple[dict[range, _Choice], float, int]:
    """Each parameter's costs, and the seconds and bytes of the sites that shared values enter."""
    size, seconds = tape.dtype.itemsize, job.machine.seconds
    choices: dict[range, _Choice] = defaultdict(_Choice)
    shared = _Choice()
    for op, slots, layouts in sites:
        layout, entries = next(iter(layouts.values())), sum(map(math.prod, op.rule.out_shapes))
        traffic = (job.outputs + job.samples) * entries * size
        meeting = seconds(job.samples * job.outputs * entries, traffic, 6 * job.batches)
        for slot in slots:
            source = op.inputs[slot]
            choice = choices[source.columns] if isinstance(source, Weight) else shared
            entrywise = op.rule.spread(slot) is not None
            work = 0 if entrywise else op.rule.work
            moving = seconds(job.samples * work, 2 * job.samples * entries * size, 4 * job.batches)
            inputs = work // op.rule.shape[1] if work else entries
            extra = job.extra * (moving + meeting)
            if extra and work and job.purpose == "gram":
                extra = min(extra, _pairing_seconds(op.rule.shape[1], entries, inputs, job))
            choice.factored += job.products * (moving + meeting) + extra
            if entrywise and job.batches > 1:  # only its rows can be split
                choice.factored = math.inf
            choice.factor_bytes += (job.outputs * entries + inputs) * size
            if has_rows(op, slot, layout, job.examples):
                choice.rows += seconds(job.outputs * work, 2 * job.outputs * entries * size, 8)
            else:
                choice.rows = math.inf
    height, state_size = job.examples * job.outputs, max(size, 4)
    for columns, choice in choices.items():
        traffic = (job.products + 2) * height * size + (
            4 * job.products - 3
        ) * job.samples * state_size
        choice.rows += len(columns) * seconds(job.products * height * job.samples, traffic)
        if job.extra and job.purpose == "gram":
            choice.rows += seconds(len(columns) * height**2 / job.batches)
        choice.factored += _state_seconds(len(columns), job, state_size)
    return choices, shared.factored, shared.factor_bytes


def plan(tape: Tape, separation: Separation, sites: list[Site], job: Job) -> Plan:
    """The fastest mixture of rows and factors that fits. Its time is infinite if none does."""
    size = tape.dtype.itemsize
    choices, seconds, held = _choices(tape, sites, job)
    for at in separation.shared:
        op = tape.ops[at]
        operands = len(op.inputs) - op.inputs.count(None)
        seconds += job.products * _pass_seconds(op, operands, job.samples, job, size)
        for source in op.inputs:
            if isinstance(source, Weight):
                choices[source.columns].rows = math.inf
                choices[source.columns].factored += _state_seconds(
                    len(source.columns), job, max(size, 4)
                )

    def growth(columns: range) -> int:
        """The bytes that rows take beyond factors."""
        return job.examples * job.outputs * len(columns) * size - choices[columns].factor_bytes

    def gain(columns: range) -> float:
        return choices[columns].factored - choices[columns].rows

    possible = [
        c for c, choice in choices.items() if choice.rows < math.inf and "rows" in SCHEDULES
    ]
    rows = {c for c in possible if gain(c) > 0 or "factored" not in SCHEDULES}
    room = job.room - held - job.outputs * sweep_bytes(tape)
    room -= sum(choice.factor_bytes for choice in choices.values()) + sum(map(growth, rows))
    # Over budget, switch first the layers that free the most bytes for each second lost.
    savers = [c for c in possible if growth(c) and (growth(c) > 0) == (c in rows)]
    for columns in sorted(savers, key=lambda c: abs(gain(c) / growth(c))):
        if room >= 0:
            break
        rows ^= {columns}
        room += abs(growth(columns))
    seconds += backward_seconds(tape, job, separation.shared)
    seconds += sum(choice.rows if c in rows else choice.factored for c, choice in choices.items())
    room_for_sweeps = room + job.outputs * sweep_bytes(tape)
    return Plan(frozenset(rows), seconds if room >= 0 else math.inf, room_for_sweeps)
