"""The Jacobian of one batch, or of several stacked: all that a solver sees of a model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._kernels import Segments
from .._tape import Scratch, State
from .features import Features
from .rows import Rows
from .term import Term

#: Entries of parameter-space scratch held at once while a Gram matrix is formed.
_GRAM_SCRATCH = 1 << 24
#: Terms are written out this many rows at a time, each row counting as a sample.
_ROWS_AT_ONCE = 64
#: With so few rows, a product is bound by reading them, and is best fused with the Gram matrix.
_FEW_ROWS = 16


def _columns(matrix: Tensor, at: slice) -> Tensor:
    """Most terms cover all the rows, and on a small network even a view's cost counts."""
    return matrix if at.stop - at.start == matrix.shape[1] else matrix[:, at]


@dataclass
class Jacobian:
    """J, of shape (M, P): `rows`, plus each of `terms` in its range of the M rows.

    No term has a column in common with `rows`. `output` is the model's, in the state's dtype, with
    one entry for each row. States are (T, P), and coefficients and products are (T, M).
    """

    output: Tensor
    width: int
    rows: Rows | None
    terms: list[tuple[slice, Term]]
    #: Where it has only one rank's columns, this sums a product over all the ranks.
    total: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, output: Tensor, width: int, rows: Rows | None, *terms: Term) -> "Jacobian":
        return cls(output, width, rows, [(slice(0, output.numel()), term) for term in terms])

    @classmethod
    def stack(cls, parts: Sequence["Jacobian"]) -> "Jacobian":
        """Jacobians with the same `fused` columns, one under another."""
        if len(parts) == 1:
            return parts[0]
        tops = accumulate((part.height for part in parts), initial=0)
        terms = [
            (slice(top + at.start, top + at.stop), term)
            for top, part in zip(tops, parts, strict=False)
            for at, term in part.terms
        ]
        rows = [part.rows for part in parts if part.rows is not None]
        output = torch.cat([part.output.flatten() for part in parts])
        return cls(
            output, parts[0].width, Rows.stack(rows) if rows else None, terms, parts[0].total
        )

    def split(self, count: int, length: int) -> list["Jacobian"]:
        """If its examples are `count` equal batches: a Jacobian for each `length` of them."""
        outputs = self.output.split(len(self.output) // count * length)
        rows: list[Rows | None] = [None] * len(outputs)
        if self.rows is not None:
            matrices = self.rows.matrix.split(self.height // count * length)
            rows = [Rows(matrix, self.rows.segments) for matrix in matrices]
        terms = [term.split(count, length) for _, term in self.terms]
        parts = zip(outputs, rows, *terms, strict=True)
        return [Jacobian.of(output, self.width, *rest) for output, *rest in parts]

    @property
    def height(self) -> int:
        return self.output.numel()

    @property
    def nbytes(self) -> int:
        return sum(term.nbytes for _, term in self.terms) + (self.rows.nbytes if self.rows else 0)

    @property
    def fused(self) -> Segments:
        """The columns that are held as rows, whose updates are fused with their products."""
        return self.rows.segments if self.rows else _NOTHING

    @property
    def features(self) -> Features | None:
        """The last layer's features, if they are the whole of it."""
        term = self.terms[0][1] if len(self.terms) == 1 and self.rows is None else None
        return term if isinstance(term, Features) else None

    @cached_property
    def layers(self) -> list[kernels.Layer]:
        """Its terms, if `factored_steps` should take whole steps with it. Or else none.

        This ignores whether the kernel is compiled, since every rank must choose alike.
        """
        layers = [term.layer() for at, term in self.terms if at == slice(0, self.height)]
        found = [layer for layer in layers if layer is not None]
        if not found or len(found) < len(self.terms) or self.total is not None:
            return []
        like = found[0].left
        return found if like.is_cpu and like.dtype == self.output.dtype else []

    def dense(self) -> Iterator[Tensor]:
        """J written out in the state's dtype, a few rows at a time."""
        most = _ROWS_AT_ONCE if self.terms else self.height
        step = max(1, min(_GRAM_SCRATCH // self.width, most))
        for start in range(0, self.height, step):
            out = self.output.new_zeros(min(step, self.height - start), self.width)
            if self.rows is not None:
                for columns, packed in self.rows.segments:
                    out[:, columns] = self.rows.matrix[start : start + step, packed]
            self._write_terms(out, start)
            yield out

    def pieces(self) -> list[tuple[range, Tensor]]:
        """J written out as ranges of columns, with no copy of `rows`. Other columns are zero."""
        step, parts = min([_ROWS_AT_ONCE, *(term.chunk for _, term in self.terms)]), []
        for start in range(0, self.height, step):
            scratch = Scratch(min(step, self.height - start), self.output.dtype, self.output.device)
            self._write_terms(scratch, start)
            parts.append(scratch)
        pieces = [
            (columns, torch.cat([p.part(columns) for p in parts]) if parts[1:] else piece)
            for columns, piece in parts[0].parts().items()
        ]
        if self.rows is not None:
            matrix, segments = self.rows
            pieces += [(range(at.start, at.stop), matrix[:, packed]) for at, packed in segments]
        return pieces

    def _write_terms(self, zeros: State, start: int) -> None:
        """The terms' share of as many rows as `zeros` has, from row `start`."""
        if self.terms:
            units = self.output.new_zeros(len(zeros), self.height)
            units.diagonal(start).fill_(1)
            self._accumulate_terms(zeros, units)

    def _summed(self, *products: Tensor) -> list[Tensor]:
        """In one message."""
        if self.total is None:
            return list(products)
        return list(self.total(torch.cat(products)).split([len(part) for part in products]))

    def _add_terms(self, total: Tensor, state: Tensor) -> Tensor:
        for at, term in self.terms:
            _columns(total, at).add_(term.jvp(state))
        return total

    def _accumulate_terms(self, state: State, coefficients: Tensor) -> None:
        for at, term in self.terms:
            term.accumulate(state, _columns(coefficients, at))

    def jvp(self, state: Tensor) -> Tensor:
        """D J'."""
        if self.rows is None:
            return self._add_terms(state.new_zeros(len(state), self.height), state)
        return self._add_terms(self._summed(kernels.row_products(state, *self.rows))[0], state)

    def accumulate(self, state: Tensor, coefficients: Tensor) -> None:
        """state += U J."""
        self._accumulate_terms(state, coefficients)
        if self.rows is not None:
            kernels.row_accumulate(state, coefficients, *self.rows)

    def step(
        self, offsets: Tensor, carry: Tensor, coefficients: Tensor, lr: float, momentum: float
    ) -> None:
        """One momentum step along the gradient U J, which is never formed. See `row_step`."""
        self._accumulate_terms(carry, coefficients)
        if self.rows is not None:
            kernels.row_step(offsets, carry, coefficients, *self.rows, lr, momentum)
        self._advance(offsets, carry, -lr, momentum)

    def block_products(self, offsets: Tensor, carry: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """D J', W J' and J J', in one sweep over the rows."""
        if self.rows is None:
            return self.jvp(offsets), self.jvp(carry), self.gram()
        on_offsets, on_carry, gram = self._summed(
            *kernels.block_products(offsets, carry, *self.rows)
        )
        self._add_term_grams(gram)
        return self._add_terms(on_offsets, offsets), self._add_terms(on_carry, carry), gram

    def jvp_and_gram(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """D J' and J J'."""
        if self.rows is None or self.height > _FEW_ROWS:
            return self.jvp(state), self.gram()
        products, _, gram = self._summed(*kernels.block_products(state, state, *self.rows))
        self._add_term_grams(gram)
        return self._add_terms(products, state), gram

    def block_update(
        self,
        offsets: Tensor,
        carry: Tensor,
        to_offsets: Tensor,
        to_carry: Tensor,
        a: float,
        b: float,
    ) -> None:
        """D += a W + A J, then W = b W + B J."""
        if self.rows is not None:
            kernels.block_update(offsets, carry, to_offsets, to_carry, *self.rows, a, b)
        self._advance(offsets, carry, a, b)
        self._accumulate_terms(offsets, to_offsets)
        self._accumulate_terms(carry, to_carry)

    def _advance(self, offsets: Tensor, carry: Tensor, a: float, b: float) -> None:
        if (rest := self.fused.complement(self.width)).width:
            kernels.advance(offsets, carry, rest, a, b)

    def gram(self) -> Tensor:
        """J J'."""
        if self.rows is None:
            gram = self.output.new_zeros(self.height, self.height)
        else:
            (gram,) = self._summed(self.rows.gram())
        self._add_term_grams(gram)
        return gram

    @cached_property
    def _partners(self) -> list[list[int]]:
        """For each term, itself and the later ones with which it has a parameter in common."""
        users = defaultdict(set)
        for index, (_, term) in enumerate(self.terms):
            for weight in term.weights:
                users[weight.columns].add(index)
        return [
            sorted({j for weight in term.weights for j in users[weight.columns] if j >= i})
            for i, (_, term) in enumerate(self.terms)
        ]

    def _add_term_grams(self, gram: Tensor) -> None:
        for i, (mine, term) in enumerate(self.terms):
            blocks = {j: term.cross(self.terms[j][1]) for j in self._partners[i]}
            if slow := [j for j, block in blocks.items() if block is None]:
                others = [self.terms[j][1] for j in slow]
                blocks.update(zip(slow, self._through_rows(term, mine, others), strict=True))
            for j, block in blocks.items():
                assert block is not None
                theirs = self.terms[j][0]
                gram[mine, theirs] += block
                if j != i:
                    gram[theirs, mine] += block.T

    def _through_rows(self, term: Term, at: slice, others: list[Term]) -> list[Tensor]:
        """`term` times the transpose of each of `others`, writing out a few rows at a time."""
        involved = [term, *others]
        columns = sum(map(len, {weight.columns for one in involved for weight in one.weights}))
        chunk = max(1, min(_GRAM_SCRATCH // columns, *(one.chunk for one in involved)))
        dtype, device = self.output.dtype, self.output.device
        products = []
        for unit in torch.eye(at.stop - at.start, dtype=dtype, device=device).split(chunk):
            rows = Scratch(len(unit), dtype, device)
            term.accumulate(rows, unit)
            products.append([other.jvp(rows) for other in others])
        return [torch.cat(parts) for parts in zip(*products, strict=True)]


_NOTHING = Segments([])
