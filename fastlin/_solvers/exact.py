"""The posterior from one eigendecomposition."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._forms import Form, LowRank, Scales, Spectrum
from .._jacobian import Jacobian
from .._jacobian.features import Head
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .._runtime.memory import require
from . import health, scales
from .checkpoint import Checkpoint
from .driver import Run, Solver
from .scales import Prior, form_fields
from .state import AnyJacobian, State, TaskJacobian, divide, new_offsets, reserve

_NOISE_ITERATIONS = 30
#: Entries converted to float64 at once.
_PIECE = 1 << 22


@dataclass(frozen=True)
class Exact(Solver):
    """One pass, and a float64 eigendecomposition of J'J or J J', whichever is smaller.

    Means and variances have no sampling error, and `calibrate` can tune the noise. For a last
    layer, the matrix is at most as wide as the features, however many classes there are.

    Args:
        rank: The most eigenvectors to keep; for a last layer, for each class. The other directions
            keep the prior, which can only raise a variance.
        tolerance: Eigenvalues below this share of the largest are dropped in the same way.
    """

    rank: int | None = None
    tolerance: float | None = None

    def _start(
        self, J: TaskJacobian, prior: Prior, workload: Workload, checkpoint: Checkpoint | None
    ) -> Run[Form]:
        workload = divide(J, replace(workload, purpose="rows"), may_split_columns=False)
        run = _ExactRun(self, J, prior, reserve(J, workload, 1, J.likelihood.has_targets))
        if checkpoint is not None:
            J.log.add("Solver", "no checkpoint is written, since there is only the one pass")
        return run


def shape(first: Jacobian, count: int | None) -> tuple[int | None, int]:
    """The shape of the matrix to decompose, for `count` batches like the `first`."""
    features = first.feature_matrix
    height, width = (first.n_rows, first.n_params) if features is None else features.shape
    return count and height * count, width


class _ExactRun(Run[Form]):
    """A run of no epochs: making it takes the pass over the data, and `finish` draws samples."""

    epochs = 0

    def __init__(self, exact: Exact, J: TaskJacobian, prior: Prior, workload: Workload) -> None:
        height, width = shape(J.first(workload).jacobian, J.count)
        Decomposition(width, J, workload.budget).require(height or 0)
        J.keep(workload, 1)
        head = J.head
        sums = Decomposition(width if head else J.n_params, J, workload.budget)
        for rows, targets in _rows(J, workload):
            sums.add(rows, targets)
        self._sums, self._spectrum = sums, sums.finish(head, exact.rank, exact.tolerance or 0)
        chosen = prior.given() or _choose(prior, J, self._spectrum, sums)
        offsets, self._J, self._prior = new_offsets(J, J.likelihood.has_targets), J, prior
        self.state = State("Exact", offsets, J.shard, chosen)
        side, rank = min(sums.height, sums.width), self._spectrum.eigenvalues.count_nonzero()
        product = ("J J'", "J'J")[sums.height > side] + (" for one class" if head else "")
        J.log.add("Solver", f"Exact, from {product}, {side:,} x {side:,}, at rank {int(rank):,}")

    def finish(self) -> Form:
        J, spectrum, sums, state = self._J, self._spectrum, self._sums, self.state
        chosen, ridge, level = state.scales, state.scales.ridge, spectrum.mean_sq_row_norm
        spectrum.draw(state.offsets, self._prior.seed, chosen, J.shard.rows.start)
        scales.report(self._prior, chosen, J)
        removed = float(spectrum.eigenvalues @ (1 - spectrum.shrinkage(ridge))) / sums.height
        left = max(0.0, 1 - removed / level)
        determined = sums.height >= sums.width and not sums.truncated
        health.warn_if_doubtful_exact(left, determined and not ridge, J)
        state.residuals = [left * level * chosen.prior_std**2 + _misfit(spectrum, sums, ridge)]
        fields = form_fields(J, self._prior, chosen)
        return LowRank(**fields, offsets=state.offsets, centred=True, spectrum=spectrum)


def _rows(J: TaskJacobian, workload: Workload) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rows of J or of the features, with their targets, (rows, K)."""
    if J.cache is not None and J.head is not None:
        yield from ((chunk.features, chunk.targets) for chunk in J.cache.chunks())
        return
    for block in J.blocks(workload, title="summing"):
        done, target = 0, block.target
        for rows in block.jacobian.dense_chunks():
            yield rows, None if target is None else target[done : done + len(rows), None]
            done += len(rows)
        del block


def _misfit(spectrum: Spectrum, sums: "Decomposition", ridge: float) -> float:
    """The mean square training residual of the posterior's mean."""
    if (rhs := spectrum.projected_rhs) is None:
        return 0.0
    weights = spectrum.inverse_eigenvalues(ridge) * (1 + spectrum.shrinkage(ridge))
    explained = float((rhs.square() * weights).sum())
    return max(0.0, float(sums.squares) - explained) / (sums.height * len(rhs))


def _choose(prior: Prior, J: TaskJacobian, spectrum: Spectrum, sums: "Decomposition") -> Scales:
    """The scales. The noise is the residual over the degrees of freedom left, which it affects."""
    level = spectrum.mean_sq_row_norm
    if (rhs := spectrum.projected_rhs) is None:
        return scales.choose(prior, J, level, 0.0)
    chosen = scales.choose(prior, J, level, float(sums.squares) / (sums.height * len(rhs)))
    for _ in range(_NOISE_ITERATIONS):
        free = 1 - float((1 - spectrum.shrinkage(chosen.ridge)).sum()) / sums.height
        misfit = _misfit(spectrum, sums, chosen.ridge) / max(free, 1 / sums.height)
        chosen = scales.choose(prior._replace(std=chosen.prior_std), J, level, misfit)
    return chosen


class Decomposition:
    """The right singular vectors of a matrix whose rows arrive a few at a time.

    It holds the rows while they are fewer than the columns, and from then on only J'J and J'r.
    """

    def __init__(self, width: int, J: AnyJacobian, budget: int) -> None:
        self.width, self._J, self._budget = width, J, budget
        self._device = torch.device("cpu") if J.device.type == "mps" else J.device
        self._rows: list[Tensor] = []
        self._targets: list[Tensor] = []
        self.height = self._waiting = 0
        self._gram: Tensor | None = None
        self._rhs: Tensor | float = 0.0
        #: The sum of the squared targets.
        self.squares: Tensor | float = 0.0
        #: Whether `finish` dropped eigenvalues for another reason than being zero.
        self.truncated = False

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
        self.height, self._waiting = self.height + len(rows), self._waiting + rows.numel()
        self.require(self.height)
        self._rows.append(rows)
        if targets is not None:
            self._targets.append(self._precise(targets))
            self.squares += self._targets[-1].square().sum()
        if self.height > self.width and self._waiting >= _PIECE // 4:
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

    def finish(self, head: Head | None, rank: int | None, tolerance: float) -> Spectrum:
        tall = self.height > self.width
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
            raise bad_gradient("the data", or_zero=True)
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
        self.squares, self.truncated, self._gram = float(self.squares), kept < true, None
        return Spectrum(head, basis, values.cpu(), rhs, trace / self.height)


def _add_lower(gram: Tensor, rows: Tensor) -> None:
    """Add `rows` times its transpose, at least to the lower triangle, which alone `eigh` reads."""
    step = max(256, -(-len(rows) // 8))
    for start in range(0, len(rows), step):
        stop = start + step
        gram[start:stop, :stop].addmm_(rows[start:stop], rows[:stop].T)
