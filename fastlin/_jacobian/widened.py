"""The Jacobian of texts that were trimmed, with rows of zeros at all their padding."""

from dataclasses import replace

import torch
from torch import Tensor

from .._tape import State
from .features import Features, HeadTerm
from .operator import Jacobian
from .rows import Rows
from .term import Term
from .weighted import Weighted


def _spread(values: Tensor, real: Tensor, at: slice, fill: float = 0) -> Tensor:
    """`values` (N, L, ...) at the positions `at` of (N, S, ...), and `fill` where not `real`."""
    out = values.new_empty(*real.shape, *values.shape[2:])
    out[:, : at.start], out[:, at.stop :] = fill, fill
    kept = real[:, at].view(*values.shape[:2], *[1] * (values.ndim - 2))
    torch.where(kept, values, values.new_full((), fill), out=out[:, at])
    return out


class Widened(Weighted):
    """A term of the `narrow` Jacobian, whose positions are those `at` of the `real` ones (N, S)."""

    def __init__(self, inner: Term, narrow: Jacobian, real: Tensor, at: slice) -> None:
        super().__init__(inner, real[:, at, None])
        self.narrow, self._real, self._at, self.shape = narrow, real, at, narrow.output.shape
        # Choices between exact rows and draws should not depend on how much was trimmed.
        self.work = inner.work * real.shape[1] // self.shape[1]

    def jvp(self, state: State) -> Tensor:
        found = self.inner.jvp(state)
        real = self._real.repeat(len(found), 1)
        found = found.reshape(len(real), self.shape[1], -1)
        return _spread(found, real, self._at).view(len(state), -1)

    def scaled(self, coefficients: Tensor) -> Tensor:
        own = coefficients.reshape(len(coefficients), *self._real.shape, -1)[:, :, self._at]
        return (own * self._factors).flatten(1)

    def cross(self, other: Term) -> None:
        return None

    def features(self, term: HeadTerm) -> Features | None:
        """Widen a last layer's `term`, if each of its rows belongs to one position."""
        plain, (examples, length) = term.written(), self.shape[:2]
        if len(plain.features) % (examples * length * plain.positions):
            return None

        def spread(rows: Tensor) -> Tensor:
            rows = rows.unflatten(0, (examples, length, -1))
            return _spread(rows, self._real, self._at).flatten(0, 2)

        slopes = None if plain.slopes is None else spread(plain.slopes)
        return Features(plain.head, spread(plain.features), slopes, plain.positions)


def widened(narrow: Jacobian, real: Tensor, at: slice) -> Jacobian:
    """Give a Jacobian at the positions `at` all those of `real` (N, S). Padding gets zeros."""
    output, rows, noise = _spread(narrow.output, real, at), narrow.rows, narrow.noise
    terms: list[Term] = [Widened(term, narrow, real, at) for _, term in narrow.terms]
    if (head := narrow.head_term) is not None:
        terms = [Widened(head, narrow, real, at).features(head) or terms[0]]
    if rows is not None:
        matrix = rows.matrix.unflatten(0, (*narrow.output.shape[:2], -1))
        rows = Rows(_spread(matrix, real, at).flatten(0, 2), rows.segments)
    if noise is not None:
        noise = _spread(noise.view_as(narrow.output), real, at, 1).flatten()
    every = slice(0, output.numel())
    return replace(narrow, output=output, rows=rows, terms=[(every, t) for t in terms], noise=noise)
