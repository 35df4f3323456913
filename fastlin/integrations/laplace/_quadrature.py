"""log det(I + s G) as a differentiable function of s, by stochastic Lanczos quadrature.

The probes v are draws from N(0, G), so the estimate is the mean of v' g(G) v with
g(x) = log(1 + s x) / x. White probes would lie almost wholly in the null space of G, and multiply
the rounding of its zero eigenvalues by the number of parameters.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def _divided(rows: Tensor, norms: Tensor) -> Tensor:
    return rows.div_(norms.clamp_min(torch.finfo(rows.dtype).tiny ** 0.5)[:, None])


class Quadrature:
    """One Lanczos recurrence for each probe, taken further whenever a larger s needs it."""

    def __init__(self, probes: Tensor) -> None:
        """It takes `probes` (T, P) over."""
        norms = probes.norm(dim=1)
        self._squares = norms.cpu().double().square()
        self._latest, self._previous = _divided(probes, norms), torch.zeros_like(probes)
        self._diagonal: list[Tensor] = []
        self._beside: list[Tensor] = []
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
        if self._beside:
            following.addcmul_(self._beside[-1].to(following)[:, None], self._previous, value=-1)
        diagonal = torch.linalg.vecdot(following, self._latest)
        beside = following.addcmul_(diagonal[:, None], self._latest, value=-1).norm(dim=1)
        self._previous, self._latest, self._rule = self._latest, _divided(following, beside), None
        self._diagonal.append(diagonal.cpu().double())
        self._beside.append(beside.cpu().double())

    def _error(self, scale: float) -> float:
        """From the run of conjugate gradients on (G + I / s) x = v that the recurrence implies.

        With its residual r, the quadrature is low by at most s r'r, and is at least v'x.
        """
        if not self._diagonal:
            return torch.inf
        squares, total, carried = self._squares, 0.0, torch.zeros(())
        for diagonal, beside in zip(self._diagonal, self._beside, strict=True):
            pivot = (diagonal - carried).clamp_min(0) + 1 / scale
            total += float((squares / pivot).sum())
            carried = beside.square() / pivot
            squares = squares * carried / pivot
        return scale * float(squares.sum()) / total if total else 0.0

    def log_det(self, scale: Tensor) -> Tensor:
        if self._rule is None:
            with torch.inference_mode(False):
                below = torch.stack(self._beside, 1)[:, :-1].diag_embed(-1)
                nodes, vectors = torch.linalg.eigh(
                    torch.stack(self._diagonal, 1).diag_embed() + below
                )
                nodes = nodes.clamp_min(1e-100)
                self._rule = nodes, self._squares[:, None] * vectors[:, 0].square() / nodes
        nodes, weights = self._rule
        return (weights * (scale.cpu().double() * nodes).log1p()).sum(1).mean().to(scale)
