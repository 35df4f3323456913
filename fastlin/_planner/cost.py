"""What a Jacobian is wanted for, and a rough model of the time that using it takes."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from .._jacobian import Jacobian
from .._runtime.precision import tf32_settings
from .._runtime.threads import Assigned

ALL_SCHEDULES = frozenset(["features", "rows", "factored", "streamed", "autograd", "dense"])
_allowed = ContextVar("schedules", default=ALL_SCHEDULES)

#: The most rows in a block, whose Gram matrix is held in float64.
MOST_ROWS = 4096
#: The most rows of one batch for which its Gram matrix is planned, to be factorised at each step.
MOST_GRAM_ROWS = 2048
#: Blocks take memory, so they must save this share of a step's time.
_WORTHWHILE = 0.15


def only_schedules(*names: str) -> Assigned:
    """Restrict this thread's workloads to some schedules, so that each can be timed or tested."""
    return Assigned(_allowed, frozenset(names))


class Machine(NamedTuple):
    """Speeds for comparing ways of doing the same sums. Only their ratios matter."""

    #: Multiply-adds a second in a large matrix product.
    speed: float
    #: Bytes a second to or from memory.
    bandwidth: float
    #: Seconds for a torch call, however small.
    overhead: float
    #: How many times `speed` the model's own convolutions reach.
    convolving: float = 1.0

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> "Machine":
        """Two cores of a server processor as measured; a data-centre GPU from its data sheet."""
        if device.type == "cpu":
            threads = torch.get_num_threads()
            return cls(1.4e11 * threads / dtype.itemsize, 1.4e10 * threads**0.5, 3e-6)
        plain = 3e14 if dtype == torch.bfloat16 else 2e13
        products, convolutions = (
            1.5e14 if tf32 and dtype == torch.float32 else plain for tf32 in tf32_settings()
        )
        return cls(products, 2.5e12, 8e-6, convolutions / products)

    def seconds(self, work: float = 0, traffic: float = 0, calls: float = 0) -> float:
        return work / self.speed + traffic / self.bandwidth + calls * self.overhead


@dataclass(frozen=True)
class Workload:
    """All that a plan depends on, apart from the model and the batch."""

    #: How many vectors are in each product, and how many products each Jacobian serves.
    vectors: int
    products: int
    #: Bytes that one Jacobian and its sweeps may take.
    budget: int
    machine: Machine
    #: What is wanted besides products: nothing, the Gram matrix, the rows, their sketches, or their
    #: kernel with other batches' rows.
    purpose: Literal["products", "gram", "rows", "sketch", "kernel"] = "products"
    schedules: frozenset[str] = field(default_factory=_allowed.get)
    #: Beside sketches, products are wanted only for examples with more outputs than this.
    most_sketched: float = math.inf
    #: The multiply-adds in one entry of a kernel, beyond which sketches are wanted in its place.
    most_paired: float = math.inf
    #: Whether a last layer's features must be its own inputs, with any slopes held apart.
    unscaled: bool = False
    #: Whether each example has one row, and not one for each output.
    one_row: bool = False

    def less(self, nbytes: int) -> "Workload":
        """This workload, with `nbytes` of its budget set aside."""
        return replace(self, budget=self.budget - nbytes)


def _products_seconds(jacobian: Jacobian, workload: Workload) -> float:
    """The time of a product with the Jacobian, apart from moving the state."""
    work = jacobian.n_rows * jacobian.fused.width + sum(term.work for _, term in jacobian.terms)
    calls = 4 + sum(term.calls for _, term in jacobian.terms)
    return workload.machine.seconds(workload.vectors * work, jacobian.nbytes, calls)


def _sweep_seconds(jacobian: Jacobian, workload: Workload) -> float:
    return workload.machine.seconds(
        traffic=workload.vectors * jacobian.n_params * jacobian.output.element_size()
    )


def _step_seconds(jacobian: Jacobian, workload: Workload) -> float:
    products = _products_seconds(jacobian, workload)
    return 2 * products + 5 * _sweep_seconds(jacobian, workload)


def gram_seconds(jacobian: Jacobian, workload: Workload) -> float:
    rows, terms = jacobian.n_rows, [term for _, term in jacobian.terms]
    work = rows**2 * jacobian.fused.width + sum(term.cross_work(rows) for term in terms)
    return workload.machine.seconds(work, 0, 2 * sum(term.calls for term in terms))


def _building_seconds(jacobian: Jacobian, workload: Workload) -> float:
    """Building a batch's Jacobian: about one product with one vector, and writing its rows."""
    writing = workload.machine.seconds(2 * jacobian.fused.width * jacobian.n_rows * 32)
    return _products_seconds(jacobian, replace(workload, vectors=1)) + writing


def _block_seconds(jacobian: Jacobian, count: int, workload: Workload) -> float:
    """Estimate the seconds for both sweeps and the Gram matrix, on `count` such batches."""
    pair = gram_seconds(jacobian, workload)
    products = 4 * count * _products_seconds(jacobian, workload)
    return count * (count + 1) / 2 * pair + products + 6 * _sweep_seconds(jacobian, workload)


def block_length(jacobian: Jacobian, workload: Workload) -> int:
    """How many batches like this one to stack, in a single pass over the data."""
    building = _building_seconds(jacobian, workload)
    best, least = 1, (1 - _WORTHWHILE) * (building + _step_seconds(jacobian, workload))
    for count in (2, 3, 4, 6, 8, 12, 16):
        if count * jacobian.n_rows > MOST_ROWS or 2 * count * jacobian.nbytes > workload.budget:
            break
        each = building + _block_seconds(jacobian, count, workload) / count
        if each < least:
            best, least = count, each
    return best


def joint_block_length(jacobian: Jacobian, count: int, workload: Workload) -> int:
    """How many of the `count` batches that share this Jacobian to take in one block."""
    best, least = 1, _step_seconds(jacobian.split(count, 1)[0], workload)
    for length in sorted({min(count, 2**power) for power in range(1, 7)}):
        block = jacobian.split(count, length)[0]
        each = _block_seconds(block, 1, workload) / length + workload.machine.seconds(calls=8)
        if each < least and block.n_rows <= MOST_GRAM_ROWS:
            best, least = length, each
    return best


def one_block_serves(jacobians: Sequence[Jacobian], epochs: int, workload: Workload) -> bool:
    """Whether to stack all the data's rows, and run every epoch on their Gram matrix."""
    first, count = jacobians[0], len(jacobians)
    rows = sum(jacobian.n_rows for jacobian in jacobians)
    if rows > MOST_ROWS or any(jacobian.fused != first.fused for jacobian in jacobians):
        return False
    if count == 1:
        iterating = workload.machine.seconds(12 * rows**3)
    else:
        iterating = epochs * workload.machine.seconds(
            2 * workload.vectors * rows**2, 8 * rows**2, 8 * count
        )
    blocked = _block_seconds(first, count, workload) + iterating
    return blocked < epochs * count * _step_seconds(first, workload)
