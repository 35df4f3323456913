"""A term whose rows each have a weight: zero where a label is missing, or one over the noise."""

from torch import Tensor

from .._tape import State
from .term import Term


class Weighted(Term):
    """`inner`, with each row times its entry of `factors`, which have the output's shape."""

    def __init__(self, inner: Term, factors: Tensor) -> None:
        self.inner, self._factors = inner, factors
        #: The shape of the output that `inner` has rows for.
        self.shape = factors.shape
        self.weights, self.work, self.nbytes = inner.weights, inner.work, inner.nbytes
        self.calls, self.holds_graph, self.chunk = inner.calls + 1, inner.holds_graph, inner.chunk

    def jvp(self, state: State) -> Tensor:
        return self.scaled(self.inner.jvp(state))

    def add_vjp_(self, state: State, coefficients: Tensor) -> None:
        self.inner.add_vjp_(state, self.scaled(coefficients))

    def scaled(self, coefficients: Tensor) -> Tensor:
        """Convert coefficients (T, ...) on the weighted rows to coefficients on `inner`'s."""
        return (coefficients.reshape(-1, *self._factors.shape) * self._factors).view(
            coefficients.shape
        )

    def factors_at(self, rows: Tensor) -> Tensor:
        return self._factors.take(rows)

    def cross(self, other: Term) -> Tensor | None:
        scales_rows = type(other) is Weighted  # a subclass does more than that
        if (block := self.inner.cross(unweighted(other) if scales_rows else other)) is None:
            return None
        block = block * self._factors.reshape(-1, 1)
        return block * other._factors.flatten() if isinstance(other, Weighted) else block

    def cross_work(self, rows: int) -> int:
        return self.inner.cross_work(rows)


def unweighted(term: Term) -> Term:
    return unweighted(term.inner) if isinstance(term, Weighted) else term
