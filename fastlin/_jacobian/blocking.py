"""Deciding how many steps to take in one block."""

from collections.abc import Sequence

from .cost import Machine
from .operator import Jacobian

#: The most rows in a block, whose Gram matrix is held in float64.
MOST_ROWS = 4096
#: The most rows of one batch for which its Gram matrix is planned, to be factorised at each step.
MOST_GRAM_ROWS = 2048
#: Blocks take memory, so they must save this share of a step's time.
_WORTHWHILE = 0.15


def _products_seconds(jacobian: Jacobian, samples: int, machine: Machine) -> float:
    """One product with the Jacobian, apart from moving the state."""
    work = jacobian.height * jacobian.fused.width + sum(term.work for _, term in jacobian.terms)
    calls = 4 + sum(term.calls for _, term in jacobian.terms)
    return machine.seconds(samples * work, jacobian.nbytes, calls)


def _sweep_seconds(jacobian: Jacobian, samples: int, machine: Machine) -> float:
    return machine.seconds(traffic=samples * jacobian.width * jacobian.output.element_size())


def _step_seconds(jacobian: Jacobian, samples: int, machine: Machine) -> float:
    products = _products_seconds(jacobian, samples, machine)
    return 2 * products + 5 * _sweep_seconds(jacobian, samples, machine)


def _gram_seconds(jacobian: Jacobian, machine: Machine) -> float:
    rows, terms = jacobian.height, [term for _, term in jacobian.terms]
    work = rows**2 * jacobian.fused.width + sum(term.cross_work(rows) for term in terms)
    return machine.seconds(work, 0, 2 * sum(term.calls for term in terms))


def _building_seconds(jacobian: Jacobian, machine: Machine) -> float:
    """Building a batch's Jacobian takes about as long as a product with one sample for each row."""
    writing = machine.seconds(2 * jacobian.fused.width * jacobian.height * 32)
    return _products_seconds(jacobian, 1, machine) + writing


def gram_in_steps(jacobian: Jacobian, samples: int, machine: Machine) -> float:
    """How many steps of descent take as long as the batch's Gram matrix."""
    step = _building_seconds(jacobian, machine) + _step_seconds(jacobian, samples, machine)
    return _gram_seconds(jacobian, machine) / step


def _block_seconds(jacobian: Jacobian, count: int, samples: int, machine: Machine) -> float:
    """Both sweeps and the Gram matrix, for `count` batches like this one."""
    pair = _gram_seconds(jacobian, machine)
    products = 4 * count * _products_seconds(jacobian, samples, machine)
    return (
        count * (count + 1) / 2 * pair + products + 6 * _sweep_seconds(jacobian, samples, machine)
    )


def block_length(jacobian: Jacobian, samples: int, room: int, machine: Machine) -> int:
    """How many batches like this one to stack, in a single pass over the data."""
    building = _building_seconds(jacobian, machine)
    best, least = 1, (1 - _WORTHWHILE) * (building + _step_seconds(jacobian, samples, machine))
    for count in (2, 3, 4, 6, 8, 12, 16):
        if count * jacobian.height > MOST_ROWS or 2 * count * jacobian.nbytes > room:
            break
        each = building + _block_seconds(jacobian, count, samples, machine) / count
        if each < least:
            best, least = count, each
    return best


def joint_block_length(jacobian: Jacobian, count: int, samples: int, machine: Machine) -> int:
    """How many of the `count` batches that share this Jacobian to take in one block."""
    best, least = 1, _step_seconds(jacobian.split(count, 1)[0], samples, machine)
    for length in sorted({min(count, 2**power) for power in range(1, 7)}):
        block = jacobian.split(count, length)[0]
        each = _block_seconds(block, 1, samples, machine) / length + machine.seconds(calls=8)
        if each < least and block.height <= MOST_GRAM_ROWS:
            best, least = length, each
    return best


def one_block_serves(
    jacobians: Sequence[Jacobian], epochs: int, samples: int, machine: Machine
) -> bool:
    """Whether to stack all the data's rows, and run every epoch on their Gram matrix."""
    first, count = jacobians[0], len(jacobians)
    rows = sum(jacobian.height for jacobian in jacobians)
    if rows > MOST_ROWS or any(jacobian.fused != first.fused for jacobian in jacobians):
        return False
    if count == 1:
        iterating = machine.seconds(12 * rows**3)
    else:
        iterating = epochs * machine.seconds(2 * samples * rows**2, 8 * rows**2, 8 * count)
    blocked = _block_seconds(first, count, samples, machine) + iterating
    return blocked < epochs * count * _step_seconds(first, samples, machine)
