"""Taking tensors in large batches, in a pass whose result does not depend on them.

On a small network, Python takes longer over 32 examples than the arithmetic does.
"""

from collections.abc import Callable
from typing import TypeVar

from .._data import Batches
from .._jacobian import Jacobian, pairing
from .._jacobian.features import HeadTerm
from .._jacobian.weighted import unweighted
from .._planner import Workload
from .._runtime.errors import FastlinError
from .state import TaskJacobian

R = TypeVar("R")

#: The bytes that a batch may write. A larger one leaves a CPU's cache.
_BYTES = 1 << 23
_MOST = 4096


def allowing(batches: Batches, work: Callable[[], R]) -> R:
    """Do `work`, during which `grow` may enlarge `batches`.

    If it fails on large ones, it is done again on the usual ones, so that the error names only a
    few examples.
    """
    size = batches.usual_size = batches.size
    try:
        return work()
    except FastlinError:
        if not batches.is_grown:
            raise
    finally:
        if batches.is_grown:
            batches.resize(size)
        batches.usual_size = None
    return work()


def grow(J: TaskJacobian, workload: Workload) -> None:
    """Before a pass, enlarge batches that fastlin cut from tensors, if that changes no output."""
    batches, size = J.batches, J.batches.size
    if not (batches.usual_size == size and batches.row_bytes and batches.resizable):
        return
    if J.device.type != "cpu" or J.shard.ranks.size > 1 or batches.padding or J.cache is not None:
        return
    first = J.first(workload).jacobian
    if len(first.output) != size or not _is_linear(first, workload):
        return
    sweeps = 0 if J.may_be_head and not first.rows else first.n_rows / size
    # A likelihood makes some copies of the output, which may be in float64.
    each = batches.row_bytes * (1 + sweeps) + (first.nbytes + 64 * first.n_rows) / size
    del first
    most, examples = min(_MOST, int(min(_BYTES, workload.budget / 64) / each)), batches.examples
    assert examples is not None
    if most >= 2 * size:
        J.rebatch(-(-examples // -(-examples // most)))  # all of about one size
        if _is_linear(J.first(workload).jacobian, workload):
            remark = f"batches of {batches.size:,}, as no output depends on the rest of its batch"
            J.log.add("Data", remark, large_batch=batches.size)
        else:
            shrink(J)


def shrink(J: TaskJacobian) -> None:
    """Undo `grow`, before another pass."""
    if J.batches.is_grown:
        J.rebatch(J.batches.usual_size or J.batches.size)


def _is_linear(jacobian: Jacobian, workload: Workload) -> bool:
    """Whether a row costs no more to take from a large batch than from a small one."""
    if workload.purpose == "kernel":
        return pairing.work(jacobian) < float("inf")
    return all(isinstance(unweighted(term), HeadTerm) for _, term in jacobian.terms)
