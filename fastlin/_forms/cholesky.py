"""The Cholesky factor of a kernel plus a ridge, grown by a few rows at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian, pairing
from .._runtime.log import with_progress
from .._runtime.scratch import at_once, piece_on

#: A row's ridge is at least this share of its square, or rounding could break the factor.
_LEAST_RIDGE = 1e-12
_PANEL = 192


class Cholesky(NamedTuple):
    """L, where L L' = J J' + `ridge`, in float64.

    Each of `panels` is some rows of L as far as the diagonal, negated left of its last square.
    """

    ridge: float
    panels: tuple[Tensor, ...] = ()
    #: The trace of `ridge` (L L')^-1: the number of rows, less the degrees of freedom.
    free: float = 0.0

    def ridges(self, squares: Tensor) -> Tensor:
        """Return the ridge of each row, given the rows' `squares`."""
        return (_LEAST_RIDGE * squares).clamp_min(self.ridge)

    def whiten_(self, columns: Tensor) -> Tensor:
        """Multiply `columns` (n, M) by L^-1 in place."""
        for panel in self.panels:
            start, stop = panel.shape[1] - len(panel), panel.shape[1]
            kernels.add_product(own := columns[start:stop], panel[:, :start], columns[:start])
            torch.linalg.solve_triangular(panel[:, start:], own, upper=False, out=own)
        return columns

    def unwind_(self, columns: Tensor) -> Tensor:
        """Multiply `columns` (n, M) by the transpose of L^-1 in place."""
        for panel in reversed(self.panels):
            start, stop = panel.shape[1] - len(panel), panel.shape[1]
            own = columns[start:stop]
            torch.linalg.solve_triangular(panel[:, start:].T, own, upper=True, out=own)
            kernels.add_product(columns[:start], panel[:, :start].T, own)
        return columns

    def solve(self, rows: Tensor) -> Tensor:
        """Return `rows` (M, n) times (L L')^-1."""
        return self.unwind_(self.whiten_(rows.T.clone(memory_format=torch.contiguous_format))).T

    def extended(self, rows: Jacobian) -> "Cholesky":
        """Return the factor for all the flat `rows`, of which it has the first ones already."""
        grown, ridges = self, self.ridges(pairing.squares(rows))
        step = max(_PANEL, at_once(piece_on(ridges.device, _PANEL), 3 * ridges.nbytes))
        starts = range(sum(map(len, self.panels)), len(ridges), step)
        for start in with_progress(starts, len(starts), "factorising"):
            stop = min(start + step, len(ridges))
            columns = pairing.cross(pairing.part(rows, 0, stop), pairing.part(rows, start, stop))
            above, corner = grown.whiten_(columns)[:start], columns[start:]
            corner.diagonal().add_(ridges[start:stop])
            corner.copy_(torch.linalg.cholesky(corner.addmm_(above.T, above, alpha=-1)).T)
            above.neg_()
            panels, panel = grown.panels, columns.T.clone(memory_format=torch.contiguous_format)
            if panels and len(panels[-1]) + len(panel) <= step:  # updates leave no slivers
                panel[:, start - len(panels[-1]) : start].neg_()
                padded = torch.nn.functional.pad(panels[-1], (0, len(panel)))
                panels, panel = panels[:-1], torch.cat((padded, panel))
            grown = Cholesky(self.ridge, (*panels, panel), grown.free)
            columns.zero_()[start:].diagonal().fill_(1)
            free = grown.unwind_(columns).square_().sum(1) @ ridges[:stop]
            grown = grown._replace(free=grown.free + float(free))
        return grown
