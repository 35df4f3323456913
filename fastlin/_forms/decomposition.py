"""The spectrum of a matrix whose rows arrive a few at a time, with the targets that they fit."""

import copy
from functools import partial

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian.features import Head
from .._runtime.errors import bad_gradient
from .._runtime.log import counted, eigh
from .._runtime.memory import require
from .._runtime.ranks import Ranks
from .._runtime.scratch import at_once, piece_on
from .spectrum import Spectrum

#: Entries converted to float64 at once.
_PIECE = 1 << 22
#: On a CPU, narrow rows are summed in pieces that stay in the cache: entries, and the fewest rows.
_CACHED, _CACHED_ROWS = 1 << 16, 512
_SUMS = "gram", "rhs", "squares"


class Decomposition:
    """The right singular vectors of a matrix whose rows arrive a few at a time.

    It holds the rows while they are fewer than the columns, and from then on only J'J and J'r.
    """

    def __init__(self, width: int, like: Tensor, budget: int, remedy: str) -> None:
        """`like` has the rows' dtype and device. `remedy` is what to use past the `budget`."""
        self.width, self.like, self._budget, self._remedy = width, like, budget, remedy
        self._device = torch.device("cpu") if like.is_mps else like.device
        self._piece = piece_on(self._device, _PIECE)
        self._rows: list[Tensor] = []
        self._targets: list[Tensor] = []
        self.height = self._waiting = 0
        self._gram: Tensor | None = None
        self._rhs: Tensor | float = 0.0
        #: The sum of the squared targets.
        self.squares: Tensor | float = 0.0

    @staticmethod
    def nbytes(height: int, width: int, itemsize: int) -> int:
        """Return the peak bytes: two copies of the rows, the Gram matrix, and 3 more in LAPACK."""
        side = min(height, width)
        return 2 * side * width * itemsize + 4 * 8 * side**2

    def require(self, height: int) -> None:
        """Raise unless `height` rows fit in the budget."""
        require(
            self.nbytes(height, self.width, self.like.dtype.itemsize),
            self._budget,
            f"An exact posterior from {height:,} rows of {self.width:,} columns",
            f"Use {self._remedy}, or raise `memory`",
        )

    def _precise(self, t: Tensor) -> Tensor:
        return t.to(self._device, torch.float64)

    def add(self, rows: Tensor, targets: Tensor | None) -> None:
        """Take `rows` (M, W) and their `targets` (M, K). Neither may be written to afterwards."""
        if not len(rows):
            return
        self.height, self._waiting = self.height + len(rows), self._waiting + rows.numel()
        self.require(self.height)
        self._rows.append(rows)
        if targets is not None:
            self._targets.append(self._precise(targets))
            self.squares += self._targets[-1].square().sum()
        if self.height > self.width and self._waiting >= at_once(self._piece // 4, 16):
            self._sum_rows()

    def add_gram(self, gram: Tensor, height: int) -> None:
        """Take the J'J of `height` rows without targets. All must then outnumber the columns."""
        self.height += height
        assert self.height > self.width
        self._gram = gram if self._gram is None else self._gram.add_(gram)

    def stand_for(self, height: int, squares: float = 0.0, classes: int = 0) -> None:
        """Add rows of zeros up to this `height`, with targets whose squares come to `squares`.

        That makes up for rows that were replaced by fewer. `classes` is any targets' width.
        """
        count = max(0, height - self.height)
        written = min(count, max(0, self.width + 1 - self.height))  # later ones change no sum
        zeros = self.like.new_zeros(written, self.width + classes)
        self.add(zeros[:, : self.width], zeros[:, self.width :] if classes else None)
        self.height += count - written
        self.squares += max(0.0, squares - float(self.squares))

    def _take(self) -> tuple[Tensor, Tensor | None]:
        rows = self._rows[0] if len(self._rows) == 1 else torch.cat(self._rows)
        targets = torch.cat(self._targets) if self._targets else None
        self._rows, self._targets, self._waiting = [], [], 0
        return rows, targets

    def held(self) -> tuple[Tensor, Tensor | None]:
        """All the rows and their targets, while there are no more of them than columns."""
        rows, targets = self._take()
        self._rows, self._targets = [rows], [] if targets is None else [targets]
        self._waiting = rows.numel()
        return rows, targets

    def trace(self) -> float:
        """The sum of the rows' squares so far."""
        summed = 0.0 if self._gram is None else self._gram.trace()
        lengths = (self._precise(kernels.norms(rows)) for rows in self._rows)
        return float(summed + sum(each.square().sum() for each in lengths))

    def _sum_rows(self) -> None:
        if self._gram is None:
            shape = self.width, self.width
            self._gram = torch.zeros(shape, dtype=torch.float64, device=self._device)
        if not self._rows:
            return
        rows, targets = self._take()
        step = max(1, at_once(self._piece, 8) // self.width)
        if self._gram.is_cpu:
            step = min(step, max(_CACHED_ROWS, _CACHED // self.width))
        for start in range(0, len(rows), step):
            piece = self._precise(rows[start : start + step])
            kernels.add_lower(self._gram, piece.T)
            if targets is not None:
                self._rhs += targets[start : start + step].T @ piece

    def folded(self, width: int) -> "Decomposition":
        """Return a decomposition of the same rows, each folded to `width` columns."""
        other, fold = copy.copy(self), partial(kernels.folded, length=width)
        other.width, other._rows = width, list(map(fold, self._rows))
        other._targets = list(self._targets)
        if isinstance(self._rhs, Tensor):
            other._rhs = fold(self._rhs)
        if isinstance(self.squares, Tensor):
            other.squares = self.squares.clone()
        if self._gram is not None:
            lower = fold(fold(self._gram.tril(-1)).T)
            other._gram = lower + lower.T + fold(self._gram.diagonal()).diag()
        return other

    def state_dict(self) -> dict[str, Tensor]:
        """The rows so far, or else their sums."""
        sizes = torch.tensor([self.height, self.width], device="cpu")
        if self.height <= self.width:
            held = {"rows": self._rows, "targets": self._targets}
            return {"sizes": sizes} | {k: torch.cat(parts) for k, parts in held.items() if parts}
        self._sum_rows()
        sums = {"gram": self._gram, "rhs": self._rhs, "squares": self.squares}
        return {"sizes": sizes} | {k: v for k, v in sums.items() if isinstance(v, Tensor)}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        """Take up what `state_dict` gave, into a new one of the same width."""
        if "rows" in saved:
            self.add(saved["rows"].to(self.like.device, copy=True), saved.get("targets"))
        elif "gram" in saved:
            sums = {
                name: saved[name].to(self._device, copy=True) for name in _SUMS if name in saved
            }
            self.height, self._gram = int(saved["sizes"][0]), sums["gram"]
            self._rhs, self.squares = sums.get("rhs", 0.0), sums.get("squares", 0.0)

    def all_reduce(self, ranks: Ranks) -> None:
        """Take in the other ranks' rows, in one message. All have the same width."""
        if ranks.size == 1:
            return
        held = [*self._targets, self._rhs.T if isinstance(self._rhs, Tensor) else torch.empty(0, 0)]
        heights, counts = zip(
            *ranks.all_gather_object([self.height, held[0].shape[1]]), strict=True
        )
        classes, width = max(counts), self.width
        if sum(heights) <= width:
            mine = self.like.new_zeros(max(heights), width + classes)
            if self.height:
                rows, targets = self._take()
                mine[: len(rows)] = (
                    rows if targets is None else torch.cat((rows, targets.to(rows)), 1)
                )
            self.height, self.squares = 0, 0.0
            for part, height in zip(ranks.all_gather(mine), heights, strict=True):
                self.add(part[:height, :width], part[:height, width:] if classes else None)
            return
        self._sum_rows()
        assert self._gram is not None
        packed = torch.cat((self._gram, self._gram.new_zeros(classes + 1, width)))
        packed[width:-1], packed[-1, 0], self._gram = self._rhs, self.squares, None
        packed = ranks.all_reduce(packed)
        self.height, self._gram = sum(heights), packed[:width]
        if classes:
            self._rhs, self.squares = packed[width:-1].clone(), packed[-1, 0].clone()

    def finish(
        self, head: Head | None, rank: int | None = None, tolerance: float = 0, rounding: float = 0
    ) -> Spectrum:
        """The spectrum, less the eigenvalues that rounding could give.

        Noise outweighs those that a narrower working precision gives, and true ones lie among them.
        So only a noiseless posterior passes that precision's `rounding` unit, to drop them too.
        """
        tall = self.height > self.width
        if tall:
            self._sum_rows()
            assert self._gram is not None
            gram = self._gram
        else:
            rows, targets = self._take()
            pieces = rows.split(max(1, at_once(self._piece, 16) // len(rows)), 1)
            gram = self._precise(rows.new_zeros(len(rows), len(rows)))
            for piece in counted(pieces):
                kernels.add_lower(gram, self._precise(piece))
        trace = float(gram.trace())
        if not 0 < trace < torch.inf:
            raise bad_gradient("the data", or_zero=True)
        values, vectors = eigh(gram)
        values, vectors = values.flip(0), vectors.flip(1).T
        # Rounding in the decomposition, and in the rows themselves, gives small false eigenvalues.
        eps = rounding or torch.finfo(self.like.dtype).eps
        floor = max(len(gram) * 2.0**-52 * float(values[0]), 4 * eps**2 * trace / len(gram))
        true = int((values > floor).sum())
        kept = min(true, rank or true, int((values >= tolerance * values[0]).sum()))
        like = self.like
        if tall:
            values[kept:] = 0
            if kept < true:
                values, vectors = values[:kept], vectors[:kept]
            basis = vectors.to(like).contiguous()
            rhs = self._rhs @ vectors.T if isinstance(self._rhs, Tensor) else None
        else:
            values, vectors = values[:kept], vectors[:kept]
            mixing, basis = vectors / values.sqrt()[:, None], like.new_empty(kept, self.width)
            for piece, out in zip(counted(pieces), basis.split(pieces[0].shape[1], 1), strict=True):
                out.copy_(kernels.product(mixing, self._precise(piece)))
            rhs = None if targets is None else (vectors @ targets).T * values.sqrt()
        rhs = None if rhs is None else rhs.cpu().contiguous()
        self.squares, self._gram = float(self.squares), None
        totals = trace / self.height, self.height, self.squares
        return Spectrum(head, basis, values.cpu(), rhs, *totals, truncated=kept < true)
