"""Dot products between the rows of two Jacobians, from their factors: the factored kernel.

A flat Jacobian holds no graph, and counts each row as an example of its own. Each of its parameters
is in its `rows` or in exactly one term, which is of `Factors`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._kernels import Segments
from .._runtime.errors import FastlinError
from .._runtime.files import Json, Tensors
from .._tape import Weight
from .factored import Factors, Linear, Lookup
from .operator import Jacobian
from .rows import Rows
from .weighted import Weighted, unweighted

_NONE = Segments([])


class TooLarge(FastlinError):
    """Rows are more, or wider, than their first batch suggested, and a sketch must take over."""


def require(size: float, most: float) -> None:
    if size > most:
        raise TooLarge("The new rows do not fit in `memory`. Fit again on all the data.")


def terms_of(jacobian: Jacobian) -> list[Factors]:
    """The terms of a flat Jacobian."""
    return [term for _, term in jacobian.terms if isinstance(term, Factors)]


def work(jacobian: Jacobian) -> float:
    """Multiply-adds in the product of two of its rows; infinite unless all terms are factors."""
    total: float = jacobian.fused.width
    for term in (unweighted(term) for _, term in jacobian.terms):
        if not isinstance(term, Factors):
            return math.inf
        total += term.work_per_pair(term.weights[0].shape, term.left.shape[2])
    return total


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def flat(
    jacobian: Jacobian,
    rows: Tensor | None = None,
    written: Segments = _NONE,
    dtype: torch.dtype = torch.float64,
) -> Jacobian:
    """A flat copy of the `rows` of `jacobian`, or of all, with the columns `written` as rows."""
    output, ranges = jacobian.output.flatten(), [*jacobian.fused.ranges, *written.ranges]
    every = rows is None
    rows = torch.arange(len(output), device=output.device) if rows is None else rows

    def taken(values: Tensor, at: Tensor) -> Tensor:
        """A copy of `values` at the places `at`, which are all of them if `every` row has one."""
        kind = dtype if values.is_floating_point() else values.dtype
        if every and values.shape[0] == at.shape[0]:
            return values.to(kind, memory_format=torch.contiguous_format, copy=True)
        return values[at].to(kind)

    uses = Counter(weight.columns for _, term in jacobian.terms for weight in term.weights)
    kept, others = {}, []
    for at, term in jacobian.terms:
        inner, scale, start = term, None, term.weights[0].columns.start
        while isinstance(inner, Weighted):
            scale, inner = (
                inner.scaled(torch.ones_like(output) if scale is None else scale),
                inner.inner,
            )
        alone = uses[term.weights[0].columns] == 1 and at == slice(0, len(output))
        if isinstance(inner, Factors) and alone and not any(a <= start < b for a, b in ranges):
            outputs = inner.left.shape[0]
            examples = rows if outputs == 1 else rows // outputs
            if outputs == 1 and scale is None:
                left = taken(inner.left[0], rows)
            else:
                left = inner.left[rows % outputs, examples]
                left = (left if scale is None else left * scale[rows, None, None]).to(dtype)
            kept[start] = inner.like(left[None], taken(inner.right, examples))
        else:
            others.append((at, term))
            ranges += [(weight.columns.start, weight.columns.stop) for weight in term.weights]
    segments = Segments(ranges)
    if segments == jacobian.fused and not others:
        matrix = (
            taken(jacobian.rows.matrix, rows) if jacobian.rows else output.new_empty(len(rows), 0)
        )
    else:
        chunks = replace(jacobian, terms=others).dense_chunks(rows)
        matrix = torch.cat([torch.cat([c[:, at] for at, _ in segments], 1) for c in chunks])
    terms, held = map(kept.__getitem__, sorted(kept)), Rows(matrix.to(dtype), segments)
    return Jacobian.of(taken(output, rows), jacobian.n_params, held, *terms)


def part(jacobian: Jacobian, start: int, stop: int) -> Jacobian:
    """A view of the rows [start, stop) of a flat Jacobian."""
    assert jacobian.rows is not None
    at = slice(start, stop)
    terms = [term.like(term.left[:, at], term.right[at]) for term in terms_of(jacobian)]
    rows = Rows(jacobian.rows.matrix[at], jacobian.fused)
    return Jacobian.of(jacobian.output.flatten()[at], jacobian.n_params, rows, *terms)


def parts(jacobian: Jacobian, step: int) -> Iterator[Jacobian]:
    return (part(jacobian, start, start + step) for start in range(0, jacobian.n_rows, step))


def _kinds(jacobian: Jacobian) -> set[tuple[type, object]]:
    return {(type(term), term.weights[0]) for term in terms_of(jacobian)}


def joined(parts: Sequence[Jacobian], widest: float = math.inf) -> Jacobian:
    """Stack flat Jacobians. Weights that they hold differently become rows, up to `widest` wide."""
    shared = set.intersection(*map(_kinds, parts))
    odd = [t.weights[0] for p in parts for t in terms_of(p) if (type(t), *t.weights) not in shared]
    ranges = [pair for part in parts for pair in part.fused.ranges]
    written = Segments(ranges + [(weight.columns.start, weight.columns.stop) for weight in odd])
    require(written.width, widest)
    parts = [part if part.fused == written else flat(part, None, written) for part in parts]
    terms = []
    for each in zip(*map(terms_of, parts), strict=True):
        ends = [(0, max(term.right.shape[1] for term in each) - t.right.shape[1]) for t in each]
        pad, pairs = torch.nn.functional.pad, list(zip(each, ends, strict=True))
        left = torch.cat([pad(term.left, (0, 0, *end)) for term, end in pairs], 1)
        right = torch.cat([pad(t.right, (0, 0) * (t.right.ndim - 2) + end) for t, end in pairs])
        terms.append(each[0].like(left, right))
    matrix = torch.cat([part.rows.matrix for part in parts if part.rows])
    output = torch.cat([part.output for part in parts])
    return Jacobian.of(output, parts[0].n_params, Rows(matrix, written), *terms)


def cross(one: Jacobian, other: Jacobian) -> Tensor:
    """The rows of `one` times those of `other`, both flat. The second may be written out."""
    assert one.rows is not None and other.rows is not None
    if one.fused != other.fused or _kinds(one) != _kinds(other):
        return torch.cat([one.jvp(rows).T for rows in other.dense_chunks()], 1)
    mine, theirs = ([matrix, matrix[:, :0]] for matrix in (one.rows.matrix, other.rows.matrix))
    unfused = []
    for term, partner in zip(terms_of(one), terms_of(other), strict=True):
        if (own := term.single()) and (their := partner.single()):
            mine, theirs = mine + own, theirs + their
        else:
            unfused.append((term, partner))
    out = one.output.new_empty(one.n_rows, other.n_rows)
    kernels.factored_cross(out, mine, theirs)
    for term, partner in unfused:
        out += term.paired(partner)
    return out


def grams(jacobian: Jacobian, size: int) -> Tensor:
    """The dot products within each `size` consecutive rows of a flat Jacobian, (B, size, size)."""
    assert jacobian.rows is not None
    rows, terms = jacobian.rows.matrix, terms_of(jacobian)
    if size == 1 and all(isinstance(term, Linear) and term.right.shape[1] == 1 for term in terms):
        total = rows.square().sum(1)  # a batch of 1 x 1 products is several times slower
        for term in terms:
            total.addcmul_(term.left.square().sum((0, 2, 3)), term.right.square().sum((1, 2)))
        return total.view(-1, 1, 1)
    rows = rows.unflatten(0, (-1, size))
    total = rows @ rows.mT
    for term in terms:
        left, right = (t.unflatten(0, (-1, size)).flatten(1, 2) for t in (term.left[0], term.right))
        pairs = (left @ left.mT).mul_(term.similarity(right, right))
        total += pairs.view(len(rows), size, -1, size, term.right.shape[1]).sum((2, 4))
    return total


def squares(jacobian: Jacobian) -> Tensor:
    """The squared norm of each row of a flat Jacobian."""
    return grams(jacobian, 1).flatten()


def state_dict(jacobian: Jacobian, dtype: torch.dtype) -> tuple[Json, Tensors]:
    """A flat Jacobian as a part of a file. Its factors came from `dtype`, and go back to it."""
    assert jacobian.rows is not None
    rows, terms = jacobian.rows.matrix, []
    # Those that `joined` wrote out are products of factors, and need all their digits.
    rows = narrow if torch.equal(narrow := rows.to(dtype), rows) else rows
    tensors = {"output": jacobian.output, "rows": rows}
    for at, term in enumerate(terms_of(jacobian)):
        columns, *view = term.weights[0]
        terms.append([columns.start, columns.stop, term.padding, *view])
        tensors |= {f"left{at}": term.left.to(dtype), f"right{at}": _cast(term.right, dtype)}
    return {"width": jacobian.n_params, "fused": jacobian.fused.ranges, "terms": terms}, tensors


def from_state_dict(saved: Json, read: Callable[[str], Tensor]) -> Jacobian:
    terms = []
    for at, (start, stop, padding, shape, stride, offset) in enumerate(saved["terms"]):
        weight, right = (
            Weight(range(start, stop), tuple(shape), tuple(stride), offset),
            read(f"right{at}"),
        )
        terms.append(
            (Lookup if right.ndim == 2 else Linear)(weight, read(f"left{at}"), right, padding)
        )
    rows = Rows(read("rows"), Segments(saved["fused"]))
    return flat(Jacobian.of(read("output"), saved["width"], rows, *terms))
