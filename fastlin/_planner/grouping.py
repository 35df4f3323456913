"""Choosing how to use a batch's independent groups, such as its molecules, if it has any."""

import math
from dataclasses import replace

from torch import Tensor

from .._jacobian import Jacobian
from .._jacobian.grouped import Grouped
from .._jacobian.rows import RowBuffer
from .._jacobian.streamed import sweep_bytes
from .._runtime.scratch import fits
from .._tape import Groups, Tape, confirmed, find_groups
from . import layers
from .cost import Workload
from .layers import Extent

#: A group with most of a batch's examples may take this many sweeps. More are a single graph's.
_MOST_SWEEPS = 512
#: If the probes fail on this many batches of a path, and have passed on none, it has no groups.
_TRIES = 3
#: Finding and confirming groups costs about as much as this many sweeps.
_SEARCH = 8
_CROSSED = "a probe crossed between their groups"


class Grouping:
    """The grouped schedule, for the batches that take one path through the model."""

    def __init__(self) -> None:
        self._tries: float = _TRIES

    def jacobian(
        self, tape: Tape, blank: Jacobian, workload: Workload, buffer: RowBuffer
    ) -> Jacobian | str:
        """`blank`, filled in with rows or with what sketches them; or why it is better streamed."""
        output, n_params, purpose = blank.output, blank.n_params, workload.purpose
        entries = blank.n_rows * n_params + output[0].numel() ** 2  # the rows, and their seeds
        left = workload.budget - entries * tape.dtype.itemsize
        sweeps = (2 + math.ceil(math.log(len(output), 17))) * sweep_bytes(tape)
        too_wide = n_params > workload.most_paired or left < sweeps
        sketches = purpose == "sketch" or (purpose == "kernel" and too_wide)
        budget = workload.budget if sketches else left
        if budget < 0 or not fits(sweeps, budget):
            return "any groups' rows would not fit in memory"
        dearer = f"rows would cost more than {workload.vectors} samples"
        if not _beats_streaming(tape, blank, workload, 1):
            return dearer
        if isinstance(groups := self.groups(tape, output), str):
            return groups
        if not _beats_streaming(tape, blank, workload, groups.largest):
            return dearer
        if not confirmed(groups, tape, output):
            self._tries -= 1
            return _CROSSED
        self._tries, term = math.inf, Grouped(tape, groups, budget)
        if sketches:
            return Jacobian.of(output, n_params, None, term)
        matrix = buffer.take((blank.n_rows, n_params), tape.dtype, output.device)
        term.write_rows(matrix, output.shape)
        return replace(Jacobian.of_matrix(output, matrix), sweep_work=2 * tape.work)

    def groups(self, tape: Tape, output: Tensor) -> Groups | str:
        """The groups that seem worth confirming, or why there are none."""
        if not self._tries:
            return _CROSSED
        if isinstance(groups := find_groups(tape, output), str):
            return groups
        few = groups.largest * output[0].numel() <= _MOST_SWEEPS
        return groups if few or 2 * groups.largest <= len(output) else "most are in one group"


def _beats_streaming(tape: Tape, blank: Jacobian, workload: Workload, largest: int) -> bool:
    """Whether rows serve the workload the sooner, if the `largest` group has that many examples."""
    if workload.purpose not in ("products", "gram") or "streamed" not in workload.schedules:
        return True
    if tape.device.type != "cpu" and workload.purpose == "products":  # the search would wait
        return False
    examples = len(blank.output)
    size, entries = Extent(examples, blank.n_rows // examples, 1), blank.n_rows * blank.n_params
    sweeps = size._replace(outputs=2 * largest * size.outputs + _SEARCH)
    in_parts = replace(workload, budget=sweeps.outputs * sweep_bytes(tape))
    work = workload.products * workload.vectors + blank.n_rows * (workload.purpose == "gram")
    traffic = (workload.products + 4) * entries * tape.dtype.itemsize
    seconds = workload.machine.seconds(work * entries, traffic)
    seconds += layers.backward_seconds(tape, sweeps, in_parts)
    return seconds < layers.streamed_seconds(tape, size, workload)
