"""log det(I + s G) as a differentiable function of s, by stochastic Lanczos quadrature.

The probes v are draws from N(0, G), so the estimate is the mean of v' g(G) v with
g(x) = log(1 + s x) / x. White probes would lie almost wholly in the null space of G, and multiply
the rounding of its zero eigenvalues by the number of parameters.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _kernels as kernels


def _divided(rows: Tensor, norms: Tensor) -> Tensor:
    return rows.div_(norms.clamp_min(torch.finfo(rows.dtype).tiny ** 0.5)[:, None])


class Quadrature:
    """One Lanczos recurrence for each probe, taken further whenever a larger s needs it."""

    def __init__(self, probes: Tensor) -> None:
        """`probes` (T, P) are overwritten."""
        norms = kernels.norms(probes)
        self._squares = norms.cpu().double().numpy() ** 2
        self._latest, self._previous = _divided(probes, norms), torch.zeros_like(probes)
        self._diagonal: list[NDArray[np.float64]] = []
        self._off_diagonal: list[NDArray[np.float64]] = []
        self._rule: tuple[Tensor, Tensor] | None = None

    @property
    def steps(self) -> int:
        return len(self._diagonal)

    def refine(
        self,
        product: Callable[[Tensor], Tensor],
        scale: float,
        tolerance: float,
        steps: Iterable[object],
    ) -> float:
        """Step until the relative error at `scale` is within `tolerance`, and return its bound."""
        for _ in steps:
            if not self._error(scale) > tolerance:
                break
            self._step(product)
        return self._error(scale)

    def _step(self, product: Callable[[Tensor], Tensor]) -> None:
        following = product(self._latest)
        if self._off_diagonal:
            last = following.new_tensor(self._off_diagonal[-1])
            following.addcmul_(last[:, None], self._previous, value=-1)
        diagonal = torch.linalg.vecdot(following, self._latest)
        off_diagonal = kernels.norms(following.addcmul_(diagonal[:, None], self._latest, value=-1))
        self._previous, self._latest = self._latest, _divided(following, off_diagonal)
        self._rule = None
        self._diagonal.append(diagonal.cpu().double().numpy())
        self._off_diagonal.append(off_diagonal.cpu().double().numpy())

    def _error(self, scale: float) -> float:
        """A bound on the relative error, from the implied conjugate gradients on G + I / s.

        With their solution x for v, and residuals r, the quadrature is at least v'x, and is low
        by at most s / sum(1 / r'r): the Gauss-Radau bound, which holds for its slope in log s too.
        """
        if not self._diagonal:
            return math.inf
        diagonal, off_diagonal = np.array(self._diagonal), np.square(self._off_diagonal)
        pivots, carried = np.empty_like(diagonal), 0
        for step in range(self.steps):
            pivots[step] = np.maximum(diagonal[step] - carried, 0) + 1 / scale
            carried = off_diagonal[step] / pivots[step]
        squares = np.vstack((self._squares, off_diagonal / pivots**2)).cumprod(0)
        least = (squares[:-1] / pivots).sum()
        most = scale * (1 / (1 / squares.clip(1e-300)).sum(0)).sum()
        return float(most / least) if least else 0.0

    def log_det(self, scale: Tensor) -> Tensor:
        with torch.inference_mode(False):
            if self._rule is None:
                pairs = zip(
                    np.transpose(self._diagonal), np.transpose(self._off_diagonal), strict=True
                )
                rules = (scipy.linalg.eigh_tridiagonal(a, b[:-1]) for a, b in pairs)
                nodes, firsts = map(np.array, zip(*((w, V[0]) for w, V in rules), strict=True))
                nodes = nodes.clip(1e-100)
                weights = self._squares[:, None] * firsts**2 / nodes
                self._rule = torch.from_numpy(nodes), torch.from_numpy(weights)
        logs = (scale.cpu().double() * self._rule[0]).log1p()
        return (self._rule[1] * logs).sum(1).mean().to(scale)
