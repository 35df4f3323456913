"""J J' across batches, within a memory budget."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch, Batches
from .._jacobian import Jacobian, OutputInfo
from .._likelihood import Likelihood
from .._planner import Linearizer, Workload
from .._runtime.errors import bad_gradient
from .._runtime.memory import require
from .dataset import DatasetJacobian

#: The budget is shared by the Jacobians that are held, their copy as one stack, the one being
#: built, and the rows being written out.
_SHARES = 4
_ROWS_AT_ONCE = 256
#: The planner weighs products with this many vectors beside the Gram matrix.
_VECTORS = 10


class _Selection(NamedTuple):
    """The rows `kept` of a Jacobian, or all if None, and their `places` in the Gram matrix."""

    jacobian: Jacobian
    kept: Tensor | None
    places: Tensor

    def dense_chunks(self, budget: int) -> Iterator[Tensor]:
        jacobian, remedy = self.jacobian, "Choose fewer parameters, or raise `memory`"
        each = (jacobian.n_params + jacobian.n_rows) * jacobian.output.element_size()
        require(each, budget, "One row of the Jacobian", remedy)
        return jacobian.dense_chunks(self.kept, min(_ROWS_AT_ONCE, budget // each))

    def times(self, other: "_Selection", budget: int) -> Tensor:
        """Return these rows times the transpose of `other`'s, whatever their schedules."""
        if len(other.places) < len(self.places):
            return other.times(self, budget).T
        kept = slice(None) if other.kept is None else other.kept
        return torch.cat([other.jacobian.jvp(rows)[:, kept] for rows in self.dense_chunks(budget)])

    def for_reuse(self, budget: int) -> "_Selection":
        """Write the rows out densely, if they fit and each product would else repeat a sweep."""
        jacobian = self.jacobian
        size = len(self.places) * jacobian.n_params * jacobian.output.element_size()
        if not (jacobian.is_swept or self.kept is not None) or size > budget:
            return self
        output = jacobian.output.flatten()[slice(None) if self.kept is None else self.kept]
        matrix = torch.cat(list(self.dense_chunks(budget)))
        return _Selection(Jacobian.of_matrix(output, matrix), None, self.places)


def _stacks(parts: list[_Selection]) -> list[_Selection]:
    """`parts`, stacked where they are whole and hold the same columns as rows."""
    alike = defaultdict(list)
    for part in parts:
        if part.kept is None:
            alike[part.jacobian.fused].append(part)
    return [part for part in parts if part.kept is not None] + [
        _Selection(
            Jacobian.stack([part.jacobian for part in group]),
            None,
            torch.cat([part.places for part in group]),
        )
        for group in alike.values()
    ]


def _fill(gram: Tensor, parts: Iterator[_Selection], budget: int) -> int:
    """Fill the rows of as many of `parts` as can be held at once. Returns how many that was."""

    def put(one: _Selection, other: _Selection) -> None:
        whole = one is other and one.kept is None
        block = (one.jacobian.gram() if whole else one.times(other, budget)).to(gram)
        gram[one.places[:, None], other.places] = block
        gram[other.places[:, None], one.places] = block.T

    held, free = [], budget
    for part in parts:
        held.append(part.for_reuse(budget))
        del part
        free -= held[-1].jacobian.nbytes
        if free < held[-1].jacobian.nbytes:
            break
    count, held = len(held), _stacks(held)
    for one, other in combinations_with_replacement(held, 2):
        put(one, other)
    for part in parts:
        for stack in held:
            put(stack, part)
        del part
    return count


def gram(
    linearizer: Linearizer, batches: list[Batch], heights: list[int], rows: Tensor, progress: bool
) -> tuple[Tensor, OutputInfo]:
    """J J' in float64 on the CPU, for the sorted `rows` of batches with `heights` rows each."""
    whole = linearizer.workload(_VECTORS, 2)
    workload = Workload(_VECTORS, 2, whole.budget // _SHARES, whole.machine, "gram")
    # Whole batches multiply in factored form, which is worth some rows too many.
    formed = torch.arange(sum(heights), device="cpu") if sum(heights) <= 1.5 * len(rows) else rows
    tops = list(accumulate(heights, initial=0))
    bounds = torch.searchsorted(formed, formed.new_tensor(tops)).tolist()
    matrix = torch.empty(len(formed), len(formed), dtype=torch.float64, device="cpu")

    def selection(number: int, jacobian: Jacobian) -> _Selection:
        places = torch.arange(bounds[number], bounds[number + 1], device="cpu")
        kept = (formed[places] - tops[number]).to(jacobian.output.device)
        return _Selection(jacobian, None if len(places) == jacobian.n_rows else kept, places)

    def fill() -> OutputInfo:
        waiting = [number for number in range(len(batches)) if bounds[number] < bounds[number + 1]]
        while waiting:
            data = Batches([batches[number] for number in waiting], None)
            J = DatasetJacobian(linearizer, data, Likelihood(), progress=progress)
            blocks = J.blocks(workload, title="linearising", lasting=True)
            parts = map(lambda block, n: selection(n, block.jacobian), blocks, waiting)
            waiting = waiting[_fill(matrix, parts, workload.budget) :]
        return J.output_info

    info = linearizer.run(fill)
    if len(formed) > len(rows):
        matrix = matrix[rows[:, None], rows]
    if not matrix.isfinite().all():
        raise bad_gradient("some of the data")
    return (matrix + matrix.T).div_(2), info
