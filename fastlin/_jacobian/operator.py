"""The Jacobian of one batch, or of several stacked, as a linear operator."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import NamedParts
from .._kernels import Segments
from .._runtime.log import counted
from .._runtime.memory import zeros
from .._runtime.scratch import at_once, require_scratch
from .._tape import Scratch, State
from .autograd import Autograd
from .expansion import Expansion
from .factored import Linear
from .features import Features, HeadTerm
from .grouped import Grouped
from .mixed import Root, mixed
from .picked_rows import add_head_rows_
from .rows import Rows
from .sketch_matrix import SketchMatrix
from .sketched import Sketcher
from .streamed import Streamed
from .term import Term
from .weighted import Weighted, unweighted

#: Entries of parameter-space scratch held at once while a Gram matrix is formed.
_GRAM_SCRATCH = 1 << 24
#: Terms are written out this many rows at a time, each row counting as a sample.
_ROWS_AT_ONCE = 64
#: A last layer's rows need no samples, and are written this many at a time.
_HEAD_ROWS = 512
#: Up to this many rows, a product is memory-bound, and is best fused with the Gram matrix.
_FEW_ROWS = 16
#: Entries of the rows that are weighted at a time, few enough to stay in cache.
_WEIGHTED_AT_ONCE = 1 << 18

Ending = Literal["linear", "logarithm", "activation"]


class OutputInfo(NamedTuple):
    """What the forward pass shows of the model's output, whichever schedule runs."""

    #: The axis along which the last layer wrote its features, where that can be told.
    class_axis: int | None = None
    #: What the output has been through since the last layer.
    ending: Ending = "activation"
    #: How many features the last layer wrote, or 0 if that is not known.
    features: int = 0
    #: Where each named output lies in this batch's joined one, if the outputs have names.
    layout: NamedParts | None = None

    @classmethod
    def described(cls, saved: Sequence[Any]) -> "OutputInfo":
        """Rebuild one that has been through JSON."""
        info = cls(*saved)
        return info._replace(layout=info.layout and NamedParts.described(info.layout))


def _columns(matrix: Tensor, at: slice) -> Tensor:
    """`matrix[:, at]`, without the cost of a view where that is the whole of it."""
    return matrix if at.stop - at.start == matrix.shape[1] else matrix[:, at]


@dataclass
class Jacobian:
    """J, of shape (M, P): `rows`, plus each of `terms` in its range of the M rows.

    No term has a column in common with `rows`. `output` is the model's, in the state's dtype, with
    one entry for each row. States are (T, P), and coefficients and products are (T, M). In the
    formulas, D is the offsets, V the velocity, and U, A and B are coefficients.
    """

    output: Tensor
    n_params: int
    rows: Rows | None
    terms: list[tuple[slice, Term]]
    #: Where it has only one rank's columns, this sums a product over all the ranks.
    all_reduce: Callable[[Tensor], Tensor] | None = None
    info: OutputInfo = field(default_factory=OutputInfo)
    #: The bytes that it was planned for, which those who write out its rows keep within.
    budget: float = math.inf
    #: The standard deviation that the model's own variance head gives each output, (M,).
    noise: Tensor | None = None
    #: Multiply-adds for a sweep through the model, where rows and factors have taken its place.
    sweep_work: int = 0

    @classmethod
    def of(cls, output: Tensor, n_params: int, rows: Rows | None, *terms: Term) -> "Jacobian":
        return cls(output, n_params, rows, [(slice(0, output.numel()), term) for term in terms])

    @classmethod
    def of_matrix(cls, output: Tensor, matrix: Tensor) -> "Jacobian":
        """A Jacobian that is already written out, as `matrix` (M, P)."""
        return cls.of(output, matrix.shape[1], Rows(matrix, Segments([(0, matrix.shape[1])])))

    @classmethod
    def stack(cls, parts: Sequence["Jacobian"]) -> "Jacobian":
        """Jacobians with the same `fused` columns, one under another."""
        if len(parts) == 1:
            return parts[0]
        tops = accumulate((part.n_rows for part in parts), initial=0)
        terms = [
            (slice(top + at.start, top + at.stop), term)
            for top, part in zip(tops, parts, strict=False)
            for at, term in part.terms
        ]
        rows = [part.rows for part in parts if part.rows is not None]
        output = torch.cat([part.output.flatten() for part in parts])
        stacked = Rows.stack(rows) if rows else None
        return cls(output, parts[0].n_params, stacked, terms, parts[0].all_reduce)

    def split(self, count: int, length: int) -> list["Jacobian"]:
        """A Jacobian for each `length` of the `count` equal batches that its examples make up."""
        outputs = self.output.split(len(self.output) // count * length)
        rows: list[Rows | None] = [None] * len(outputs)
        if self.rows is not None:
            matrices = self.rows.matrix.split(self.n_rows // count * length)
            rows = [Rows(matrix, self.rows.segments) for matrix in matrices]
        terms = [term.split(count, length) for _, term in self.terms]
        parts = [
            Jacobian.of(output, self.n_params, *rest)
            for output, *rest in zip(outputs, rows, *terms, strict=True)
        ]
        noises = () if self.noise is None else self.noise.split(self.n_rows // count * length)
        for part, noise in zip_longest(parts, noises):
            part.info, part.noise = self.info, noise
        return parts

    def by_positions(self, step: int) -> Iterator["Jacobian"]:
        """A last layer's, whose classes are the output's last axis, `step` positions at a time."""
        term = self.features
        assert term is not None
        outputs = self.output.view(-1, term.classes).split(step)
        for output, part in zip(outputs, term.split(len(term.features), step), strict=True):
            yield Jacobian.of(output, self.n_params, None, part)

    def weighted(self, factors: Tensor) -> "Jacobian":
        """Each row times its factor, broadcast to the output. This one's `rows` are overwritten."""
        factors = factors.expand_as(self.output)
        if self.rows is not None:
            self.rows.matrix.mul_(factors.reshape(-1, 1))
        if features := self.head_term:
            return replace(self, terms=[(self.terms[0][0], features.weighted(factors))])
        return replace(self, terms=[(at, Weighted(term, factors)) for at, term in self.terms])

    def mixed(self, root: Root) -> "Jacobian":
        """L'J, for the `root` L. This one's `rows` are overwritten."""
        if self.rows is not None:
            root.mix_(self.rows.matrix)
        return replace(
            self, terms=[(at, mixed(term, root, self.output)) for at, term in self.terms]
        )

    @property
    def n_rows(self) -> int:
        return self.output.numel()

    @property
    def nbytes(self) -> int:
        return sum(term.nbytes for _, term in self.terms) + (self.rows.nbytes if self.rows else 0)

    @property
    def fused(self) -> Segments:
        """The columns that are held as rows, whose updates are fused with their products."""
        return self.rows.segments if self.rows else _NOTHING

    @property
    def head_term(self) -> HeadTerm | None:
        """The last layer's term, if that is the whole of it."""
        term = self.terms[0][1] if len(self.terms) == 1 and self.rows is None else None
        return term if isinstance(term, HeadTerm) else None

    @property
    def features(self) -> Features | None:
        """That term, if it has a row of features for each position of the output."""
        return term if isinstance(term := self.head_term, Features) else None

    @property
    def sketcher(self) -> Sketcher | None:
        """Return the only term, if one sweep through it sketches a row of every example."""
        term = unweighted(self.terms[0][1]) if len(self.terms) == 1 and self.rows is None else None
        return term if isinstance(term, Sketcher) else None

    @property
    def work_per_sketch(self) -> int:
        """Multiply-adds for a sketched row: a product, which a `sketcher` shares among examples."""
        work = self.n_rows * self.fused.width + sum(term.work for _, term in self.terms)
        return max(1, work * term.turns // len(self.output) if (term := self.sketcher) else work)

    @property
    def feature_matrix(self) -> Tensor | None:
        """The features (rows, B), if the Jacobian is that one matrix repeated for each class."""
        term = self.features
        return term.features if term and term.slopes is None else None

    @property
    def holds_graph(self) -> bool:
        """Whether products with J go through the forward pass's autograd graph."""
        return any(term.holds_graph for _, term in self.terms)

    @property
    def is_swept(self) -> bool:
        """Whether each product sweeps the whole model, as against a few of its layers."""
        swept = Streamed, Sketcher, Grouped, Autograd
        return any(type(unweighted(t)) in swept for _, t in self.terms)

    @cached_property
    def layers(self) -> list[kernels.Layer]:
        """Return the terms as `factored_steps` takes them, or [] if that kernel does not apply.

        This ignores whether the kernel is compiled, since every rank must choose alike.
        """
        layers = [term.layer() for at, term in self.terms if at == slice(0, self.n_rows)]
        found = [layer for layer in layers if layer is not None]
        if not found or len(found) < len(self.terms) or self.all_reduce is not None:
            return []
        like = found[0].left
        return found if like.is_cpu and like.dtype == self.output.dtype else []

    def dense(self, remedy: str) -> Tensor:
        """J written out, (M, P). `remedy` is advice for when it does not fit in memory."""
        if self.rows is not None and self.fused.ranges == ((0, self.n_params),):
            if self.rows.matrix.is_contiguous():
                return self.rows.matrix.to(self.output.dtype)
        shape, like = (self.n_rows, self.n_params), self.output
        dense = zeros(shape, like.dtype, like.device, "This batch's Jacobian", remedy)
        self._copy_rows(dense, slice(None))
        if (head := self.features) and head.positions > 1:  # else each row takes a product
            rows = torch.arange(self.n_rows, device=like.device)
            for part, some in zip(dense.split(_HEAD_ROWS), rows.split(_HEAD_ROWS), strict=True):
                add_head_rows_(head, part, some)
            return dense
        for at, term in self.terms:
            term.add_rows_(dense[at])
        return dense

    def dense_chunks(self, rows: Tensor | None = None, most: int | None = None) -> Iterator[Tensor]:
        """Yield the given `rows` of J, or all, as dense chunks of up to `most` rows."""
        rows = torch.arange(self.n_rows, device=self.output.device) if rows is None else rows
        step = _ROWS_AT_ONCE if self.terms else self.n_rows
        entries = at_once(_GRAM_SCRATCH, 4 * self.output.element_size())  # its user makes copies
        for chunk in counted(rows.split(most or max(1, min(entries // self.n_params, step)))):
            out = self.output.new_zeros(len(chunk), self.n_params)
            self._copy_rows(out, chunk)
            self._write_terms(out, chunk)
            yield out

    def sketch(self, matrix: SketchMatrix, cotangents: Tensor, groups: int | None = None) -> Tensor:
        """S J'u for each example's share u of `cotangents` (R, N, C), as (N, R, k).

        With fewer `groups` than N, example n is added to those of its number modulo that. Without
        a `sketcher`, each of the results takes a product with all of J.
        """
        width, examples = cotangents.shape[:2]
        groups = groups or examples
        assert groups >= examples or not matrix.layers  # unit blocks do not add
        if sketcher := self.sketcher:
            seeds = self._seeds(cotangents)
            each = (sketcher.sums if groups == 1 else sketcher.sketch)(matrix, seeds)
            return kernels.folded(each.movedim(0, -1), groups).movedim(-1, 0)
        group = torch.arange(examples, device=cotangents.device) % groups
        most = at_once(_GRAM_SCRATCH, self.output.element_size())
        step = max(1, min(int(most) // max(self.n_params, self.n_rows, matrix.held), _ROWS_AT_ONCE))
        scratch = self.output.new_empty(min(step, groups * width), self.n_params)
        sketches = self.output.new_zeros(groups * width, matrix.width)
        wanted = torch.arange(groups * width, device=group.device)
        if cotangents.is_cpu:  # the rows of outputs that have no label are zero
            wanted = wanted[kernels.folded(cotangents.abs().sum(2), groups).T.flatten() > 0]
        for rows in counted(wanted.split(step)) if len(wanted) else ():
            own = (rows // width)[:, None, None] == group[:, None]
            gradients = scratch[: len(rows)].zero_()
            self.add_vjp_(gradients, (cotangents[rows % width] * own).flatten(1))
            sketches[rows] = matrix.apply(gradients)
        return sketches.unflatten(0, (groups, width))

    def portions(self, width: int, most: int) -> Sequence[Tensor | slice]:
        """Divide the N `width` rows of a `sketch` into parts of about `most`, if that is free."""
        if isinstance(term := self.sketcher, Grouped) and len(self.output) * width > most:
            return term.portions(width, most)
        return [slice(None)]

    def sketch_at(self, matrix: SketchMatrix, cotangents: Tensor, at: Tensor | slice) -> Tensor:
        """The rows `at` of the N R that `sketch` gives."""
        if isinstance(term := self.sketcher, Grouped) and isinstance(at, Tensor):
            return term.sketch_at(matrix, self._seeds(cotangents), at.to(cotangents.device))
        return self.sketch(matrix, cotangents).flatten(0, 1)[at]

    def group_sketches(self, matrix: SketchMatrix, cotangents: Tensor) -> Tensor:
        """`sketch`, summed over each of the `sketcher`'s independent groups: (G, R, k)."""
        assert self.sketcher is not None
        return self.sketcher.sums(matrix, self._seeds(cotangents))

    def _seeds(self, cotangents: Tensor) -> Tensor:
        """`cotangents` as the `sketcher` takes them, after any weights on its rows."""
        term, shape = self.terms[0][1], self.output.shape
        while isinstance(term, Weighted):
            shape, cotangents = term.shape, term.scaled(cotangents)
            term = term.inner
        return cotangents.reshape(len(cotangents), *shape)

    def sketched_jvps(self, matrix: SketchMatrix, sketches: Tensor) -> Iterator[Tensor]:
        """J S'w for each row w of `sketches` (T, k), a few at a time, in new tensors (t, M)."""
        size = self.output.element_size()
        held = 3 * (max(sides.height * sides.width for sides in matrix.sides) + matrix.buckets)
        if any(isinstance(unweighted(term), Autograd) for _, term in self.terms):
            what = f"One sample of {self.n_params:,} parameters"
            require_scratch(self.n_params * size, what, "Choose fewer parameters")
            held += self.n_params
        limits = [len(sketches), self.budget / 2 / size / held, *(t.chunk for _, t in self.terms)]
        step = at_once(int(min(limits)), self.output.nbytes)
        if self.sketcher and step < len(sketches):
            self.sketcher.expect_reuse()
        for part in counted(sketches.tensor_split(math.ceil(len(sketches) / step))):
            state = Expansion(matrix, part)
            products = self._term_jvps(state).contiguous()
            for at in matrix.hashes(part.device, part.dtype):
                if self.rows and any(a <= at.start < b for a, b in self.fused.ranges):
                    rows = self.rows.matrix.narrow(1, self.fused.packed(at.start), len(at))
                    products += kernels.row_products(state.part(at), rows, Segments([(0, len(at))]))
            yield products
            del products

    def pieces(self) -> list[tuple[range, Tensor]]:
        """J written out as ranges of columns, with no copy of `rows`. Other columns are zero."""
        step, parts = min([_ROWS_AT_ONCE, *(term.chunk for _, term in self.terms)]), []
        for chunk in counted(torch.arange(self.n_rows, device=self.output.device).split(step)):
            parts.append(Scratch(len(chunk), self.output.dtype, self.output.device))
            self._write_terms(parts[-1], chunk)
        pieces = [
            (columns, torch.cat([p.part(columns) for p in parts]) if parts[1:] else piece)
            for columns, piece in parts[0].parts().items()
        ]
        if self.rows is not None:
            matrix, segments = self.rows
            pieces += [(range(at.start, at.stop), matrix[:, packed]) for at, packed in segments]
        return pieces

    def _copy_rows(self, out: Tensor, rows: Tensor | slice) -> None:
        for columns, packed in self.fused:
            assert self.rows is not None
            out[:, columns] = self.rows.matrix[rows, packed]

    def _write_terms(self, out: State, rows: Tensor) -> None:
        """Add the terms' share of the `rows` of J to `out`."""
        whole = len(self.terms) == 1 and self.terms[0][0] == slice(0, self.n_rows) and len(rows)
        if self.terms and not (whole and add_head_rows_(self.terms[0][1], out, rows)):
            units = self.output.new_zeros(len(rows), self.n_rows).scatter_(1, rows[:, None], 1)
            self._add_term_vjps(out, units)

    def ggn_diagonal(self, weighted: Callable[[Tensor], Tensor], remedy: str) -> Tensor:
        """The diagonal of J'W J, (P,), where `weighted` multiplies a matrix (M, Q) by W."""
        total = self.output.new_zeros(1, self.n_params)

        def squares(values: Tensor) -> Tensor:
            values = values.to(self.output)
            return weighted(values) * values

        def add(columns: slice, values: Tensor) -> None:
            step = max(256, _WEIGHTED_AT_ONCE // len(values))
            for at, piece in zip(total[0, columns].split(step), values.split(step, 1), strict=True):
                at += squares(piece).sum(0)

        uses = Counter(weight.columns for _, term in self.terms for weight in term.weights)
        others = []
        for at, term in self.terms:  # a layer that each example passes through once needs no rows
            once = uses[term.weights[0].columns] == 1
            if isinstance(term, Linear) and term.right.shape[1] == 1 and once:
                left = squares(term.left.transpose(0, 1).reshape(self.n_rows, -1))
                left = left.unflatten(0, (len(term.right), -1)).sum(1)
                term.weights[0].view(total)[0] = left.T @ term.right[:, 0].to(total).square()
            else:
                others.append((at, term))
        for columns, packed in self.fused:
            assert self.rows is not None
            add(columns, self.rows.matrix[:, packed])
        if others:
            dense = replace(self, rows=None, terms=others).dense(remedy)
            for span in {weight.columns for _, term in others for weight in term.weights}:
                add(slice(span.start, span.stop), dense[:, span.start : span.stop])
        return total[0]

    def _summed(self, *products: Tensor) -> list[Tensor]:
        """Each of `products` summed over the ranks' columns, in one message."""
        if self.all_reduce is None:
            return list(products)
        return list(self.all_reduce(torch.cat(products)).split([len(part) for part in products]))

    def _add_term_jvps(self, total: Tensor, state: State) -> Tensor:
        for at, term in self.terms:
            _columns(total, at).add_(term.jvp(state))
        return total

    def _add_term_vjps(self, state: State, coefficients: Tensor) -> None:
        for at, term in self.terms:
            term.add_vjp_(state, _columns(coefficients, at))

    def require_products(self, samples: int, copies: float = 2.5) -> None:
        """Raise unless the budget holds `copies` copies of J's products with `samples` vectors."""
        what = f"A batch of {self.n_rows:,} outputs for each of {samples} samples"
        require_scratch(int(copies * samples * self.output.nbytes), what, "Use a smaller batch")

    def _term_jvps(self, state: State) -> Tensor:
        if len(self.terms) == 1 and isinstance(self.terms[0][1], Streamed):
            at, term = self.terms[0]
            if at.stop - at.start == self.n_rows:  # it writes a new array, which may be all logits
                return term.jvp(state).to(state.dtype)
        total = self.output.new_zeros(len(state), self.n_rows, dtype=state.dtype)
        return self._add_term_jvps(total, state)

    def jvp(self, state: Tensor) -> Tensor:
        """D J'."""
        if self.rows is None:
            return self._term_jvps(state)
        return self._add_term_jvps(self._summed(kernels.row_products(state, *self.rows))[0], state)

    def add_vjp_(self, state: Tensor, coefficients: Tensor) -> None:
        """state += U J."""
        self._add_term_vjps(state, coefficients)
        if self.rows is not None:
            kernels.row_accumulate(state, coefficients, *self.rows)

    def step(
        self, offsets: Tensor, velocity: Tensor, coefficients: Tensor, lr: float, momentum: float
    ) -> None:
        """One momentum step along the gradient U J, which is never formed. See `row_step`."""
        self._add_term_vjps(velocity, coefficients)
        if self.rows is not None:
            kernels.row_step(offsets, velocity, coefficients, *self.rows, lr, momentum)
        self._advance(offsets, velocity, -lr, momentum)

    def block_products(self, offsets: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """D J', V J' and J J', in one sweep over the rows."""
        if self.rows is None:
            return self.jvp(offsets), self.jvp(velocity), self.gram()
        on_offsets, on_velocity, gram = self._summed(
            *kernels.block_products(offsets, velocity, *self.rows)
        )
        self._add_term_grams(gram)
        return (
            self._add_term_jvps(on_offsets, offsets),
            self._add_term_jvps(on_velocity, velocity),
            gram,
        )

    def jvp_and_gram(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """D J' and J J'."""
        if self.rows is None or self.n_rows > _FEW_ROWS:
            return self.jvp(state), self.gram()
        products, _, gram = self._summed(*kernels.block_products(state, state, *self.rows))
        self._add_term_grams(gram)
        return self._add_term_jvps(products, state), gram

    def block_update(
        self,
        offsets: Tensor,
        velocity: Tensor,
        to_offsets: Tensor,
        to_velocity: Tensor,
        a: float,
        b: float,
    ) -> None:
        """D += a V + A J, then V = b V + B J."""
        if self.rows is not None:
            kernels.block_update(offsets, velocity, to_offsets, to_velocity, *self.rows, a, b)
        self._advance(offsets, velocity, a, b)
        self._add_term_vjps(offsets, to_offsets)
        self._add_term_vjps(velocity, to_velocity)

    def _advance(self, offsets: Tensor, velocity: Tensor, a: float, b: float) -> None:
        if (rest := self.fused.complement(self.n_params)).width:
            kernels.advance(offsets, velocity, rest, a, b)

    def gram(self) -> Tensor:
        """J J'."""
        if self.rows is None:
            gram = self.output.new_zeros(self.n_rows, self.n_rows)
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
        entries = at_once(_GRAM_SCRATCH, self.output.element_size())
        chunk = max(1, min(entries // columns, *(one.chunk for one in involved)))
        dtype, device = self.output.dtype, self.output.device
        products = []
        for unit in torch.eye(at.stop - at.start, dtype=dtype, device=device).split(chunk):
            rows = Scratch(len(unit), dtype, device)
            term.add_vjp_(rows, unit)
            products.append([other.jvp(rows) for other in others])
        return [torch.cat(parts) for parts in zip(*products, strict=True)]


_NOTHING = Segments([])
