"""The right singular vectors of a matrix whose rows arrive a few at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._forms import Spectrum
from .._jacobian.features import Head
from .._runtime.errors import FastlinError
from .._runtime.memory import require
from .state import AnyJacobian

#: Entries converted to float64 at once.
_PIECE = 1 << 22


class Totals(NamedTuple):
    """What a decomposition saw, besides the spectrum."""

    height: int
    #: The sum of the squared targets.
    squares: float
    #: Whether eigenvalues were dropped for another reason than being zero.
    truncated: bool


class Decomposition:
    """Holds the rows while they are fewer than the columns, and from then on only J'J and J'r."""

    def __init__(self, width: int, J: AnyJacobian, budget: int) -> None:
        self.width, self._J, self._budget = width, J, budget
        self._device = torch.device("cpu") if J.device.type == "mps" else J.device
        self._rows: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._height = self._waiting = 0
        self._gram: Tensor | None = None
        self._rhs: Tensor | float = 0.0
        self._squares: Tensor | float = 0.0

    @staticmethod
    def nbytes(height: int, width: int, itemsize: int) -> int:
        """Its peak memory: the rows twice over, the Gram matrix, and LAPACK's three more."""
        side = min(height, width)
        return 2 * side * width * itemsize + 4 * 8 * side**2

    def require(self, height: int) -> None:
        """Raise unless so many rows fit in the budget."""
        require(
            self.nbytes(height, self.width, self._J.dtype.itemsize),
            self._budget,
            f"An exact posterior from {height:,} rows of {self.width:,} columns",
            "Use fastlin.Projection(), fewer parameters or less data, or raise `memory`",
        )

    def _precise(self, t: Tensor) -> Tensor:
        return t.to(self._device, torch.float64)

    def add(self, rows: Tensor, targets: Tensor | None) -> None:
        """Take `rows` (M, W) and their `targets` (M, K). Neither may be written to afterwards."""
        self._height, self._waiting = self._height + len(rows), self._waiting + rows.numel()
        self.require(self._height)
        self._rows.append(rows)
        if targets is not None:
            self._targets.append(self._precise(targets))
            self._squares += self._targets[-1].square().sum()
        if self._height > self.width and self._waiting >= _PIECE // 4:
            self._fold()

    def _take(self) -> tuple[Tensor, Tensor | None]:
        rows = self._rows[0] if len(self._rows) == 1 else torch.cat(self._rows)
        targets = torch.cat(self._targets) if self._targets else None
        self._rows, self._targets, self._waiting = [], [], 0
        return rows, targets

    def _fold(self) -> None:
        if self._gram is None:
            shape = self.width, self.width
            self._gram = torch.zeros(shape, dtype=torch.float64, device=self._device)
        if not self._rows:
            return
        rows, targets = self._take()
        step = max(1, _PIECE // self.width)
        for start in range(0, len(rows), step):
            piece = self._precise(rows[start : start + step])
            _add_lower(self._gram, piece.T)
            if targets is not None:
                self._rhs += targets[start : start + step].T @ piece

    def finish(
        self, head: Head | None, rank: int | None, tolerance: float
    ) -> tuple[Spectrum, Totals]:
        tall = self._height > self.width
        if tall:
            self._fold()
            assert self._gram is not None
            gram = self._gram
        else:
            rows, targets = self._take()
            pieces = rows.split(max(1, _PIECE // len(rows)), 1)
            gram = self._precise(rows.new_zeros(len(rows), len(rows)))
            for piece in pieces:
                _add_lower(gram, self._precise(piece))
        trace = float(gram.trace())
        if not 0 < trace < torch.inf:
            raise FastlinError(
                "The Jacobian is zero, NaN or infinite on the data. Look for a square "
                "root, a logarithm or a norm taken at zero, or for huge inputs, and check that the "
                "chosen parameters affect the output."
            )
        values, vectors = torch.linalg.eigh(gram)
        values, vectors = values.flip(0), vectors.flip(1).T
        # Rounding in the decomposition, and in the rows themselves, gives small false eigenvalues.
        eps = torch.finfo(self._J.working_dtype).eps
        floor = max(len(gram) * 2.0**-52 * float(values[0]), 4 * eps**2 * trace / len(gram))
        true = int((values > floor).sum())
        kept = min(true, rank or true, int((values >= tolerance * values[0]).sum()))
        like = torch.empty(0, dtype=self._J.dtype, device=self._J.device)
        if tall:
            values[kept:] = 0
            if kept < true:
                values, vectors = values[:kept], vectors[:kept]
            basis = vectors.to(like).contiguous()
            rhs = self._rhs @ vectors.T if isinstance(self._rhs, Tensor) else None
        else:
            values, vectors = values[:kept], vectors[:kept]
            mixing, basis = vectors / values.sqrt()[:, None], like.new_empty(kept, self.width)
            for piece, out in zip(pieces, basis.split(pieces[0].shape[1], 1), strict=True):
                out.copy_(mixing @ self._precise(piece))
            rhs = None if targets is None else (vectors @ targets).T * values.sqrt()
        rhs = None if rhs is None else rhs.cpu().contiguous()
        spectrum = Spectrum(head, basis, values.cpu(), rhs, trace / self._height)
        return spectrum, Totals(self._height, float(self._squares), kept < true)


def _add_lower(gram: Tensor, rows: Tensor) -> None:
    """Add `rows` times its transpose, at least to the lower triangle, which alone `eigh` reads."""
    step = max(256, -(-len(rows) // 8))
    for start in range(0, len(rows), step):
        stop = start + step
        gram[start:stop, :stop].addmm_(rows[start:stop], rows[:stop].T)
