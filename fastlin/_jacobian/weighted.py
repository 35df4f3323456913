"""A term whose rows each have a weight: zero where a label is missing, or one over the noise."""

from torch import Tensor

from .._tape import State
from .term import Term


class Weighted(Term):
    """`inner`, with each row times its entry of `factors` (M,)."""

    def __init__(self, inner: Term, factors: Tensor) -> None:
        self.inner, self._factors = inner, factors
        self.weights, self.work, self.nbytes = inner.weights, inner.work, inner.nbytes
        self.calls, self.holds_graph, self.chunk = inner.calls + 1, inner.holds_graph, inner.chunk

    def jvp(self, state: State) -> Tensor:
        return self.inner.jvp(state) * self._factors

    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        self.inner.add_vjp_(state, self.scaled(coefficients))

    def scaled(self, coefficients: Tensor) -> Tensor:
        """Coefficients (T, ...) of its rows, as those of the rows of `inner`."""
        return coefficients * self._factors.view(coefficients.shape[1:])

    def cross(self, other: Term) -> Tensor | None:
        if (block := self.inner.cross(unweighted(other))) is None:
            return None
        block = block * self._factors[:, None]
        return block * other._factors if isinstance(other, Weighted) else block

    def cross_work(self, rows: int) -> int:
        return self.inner.cross_work(rows)


def unweighted(term: Term) -> Term:
    return term.inner if isinstance(term, Weighted) else term
