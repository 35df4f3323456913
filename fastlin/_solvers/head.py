"""The exact posterior of a last layer that is resampled, or whose outputs' rows differ."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._forms import Decomposition, Distribution, Form, PerOutput, Spectral
from .._forms.per_output import Totals
from .._jacobian.features import Head
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .._runtime.log import with_progress
from .._runtime.memory import require
from .._runtime.ranks import Ranks
from . import health, scales
from .accumulator import Accumulator, Settings, Solution, is_minor
from .head_rows import HeadRows, KeptRows, NotPlainFeatures, Plain
from .scales import Prior
from .state import TaskJacobian

#: `Later` rows give each output a root of its own, which every prediction then multiplies by. So
#: more outputs than this keep a basis that they share, at the cost of decomposing it again.
_FEW_OUTPUTS = 8


def extended(
    earlier: Form,
    J: TaskJacobian,
    workload: Workload,
    settings: Settings,
    may_decline: bool = False,
) -> Solution:
    """Add the data to an `earlier` posterior of a `LastLayer`, which for a fit is of no data.

    Raises:
        NotPlainFeatures: If some batch is not that layer's features; or if it `may_decline`, and a
            basis for each output would not fit in memory.
    """
    old, head, budget = earlier.distribution, earlier.subspace.head, workload.budget
    assert head is not None and isinstance(old, Spectral | PerOutput)
    J.divide(replace(J.shard, split="examples"))
    with closing(HeadRows(J, head, budget // 4)) as rows:
        rows.read(workload.less(budget // 2))
        J.forget()
        if not (rows.is_alike and isinstance(old, Spectral)):
            posterior = with_later(old, rows, settings, budget)
            posterior = posterior or per_output(old, rows, J, settings, budget, may_decline)
            return solution(replace(earlier, distribution=posterior), not old.labels, J, settings)
        sums = (accumulator := Accumulator(J, earlier.subspace, earlier, settings, budget)).sums
        for piece in rows:
            piece.add_to(sums, None)
    sums.all_reduce(rows.ranks)
    labels, _, squares = rows.totals
    sums.stand_for(labels // head.classes, squares, head.classes * old.has_targets)
    accumulator.outputs = sums.height
    return accumulator.finish()


def with_later(
    old: Spectral | PerOutput, rows: KeptRows, settings: Settings, budget: int
) -> PerOutput | None:
    """The posterior of the `old` data and a few `rows`, if that needs no decomposition."""
    head, labels = rows.head, rows.totals.labels
    bases = old.bases if isinstance(old, PerOutput) else old.spectrum.basis[None]
    few = (
        is_minor(labels, old.labels, bases.shape[:2].numel())
        and labels <= head.classes * head.width
    )
    if not (few and rows.is_plain) or settings.rank or settings.tolerance:
        return None
    if head.classes > _FEW_OUTPUTS and _keeps_one_basis(old, rows):
        return None
    pieces = [Plain._make(p) for p in rows.ranks.interleaved([list(p) for p in rows.as_kept()])]
    if isinstance(old, Spectral):
        if old.spectrum.summed is not None:
            return None
        if pending := old.spectrum.pending:
            pieces.insert(
                0, Plain(pending.rows, bases.new_ones(len(pending.rows), 1), pending.targets)
            )
        old = _for_each_output(old, head)
    like = old.bases
    features = torch.cat([piece.features.to(like) for piece in pieces])
    slopes = torch.cat([piece.slopes.to(like).expand(-1, head.classes) for piece in pieces])
    known = [piece.targets.to(like) for piece in pieces if piece.targets is not None]
    targets = torch.cat(known).where(slopes != 0, 0) if known else None
    if len(features) > head.width or not math.isfinite(rows.totals.squares):
        return None
    if (new := old.with_rows(features, slopes, targets, budget)) is None:
        return None
    own = sum(float(p.features.square().sum(1) @ p.slopes.square().sum(1)) for p in rows.plain())
    trace = sum(rows.ranks.all_gather_object(own))
    before = old.totals
    totals = Totals(
        before.labels + labels, before.trace + trace, before.squares + rows.totals.squares
    )
    return replace(new, totals=totals)


def _keeps_one_basis(old: Spectral | PerOutput, rows: KeptRows) -> bool:
    """Whether one basis serves all the `old` outputs, and would still do so with the `rows`."""
    if not isinstance(old, PerOutput) or len(old.bases) > 1 or old.later:
        return False
    shares, traces = _shares(rows, torch.finfo(old.bases.dtype).eps), old.eigenvalues.sum(1)
    return shares is not None and torch.allclose(shares, traces / traces.sum(), 1e-3, 0)


def _common_fields(old: Distribution) -> dict[str, Any]:
    return {field.name: getattr(old, field.name) for field in fields(Distribution)}


def _for_each_output(old: Spectral, head: Head) -> PerOutput:
    """The same posterior, with any pending rows only in its totals."""
    spectrum = old.spectrum
    return PerOutput(
        **_common_fields(old),
        head=head,
        bases=spectrum.basis[None],
        eigenvalues=spectrum.eigenvalues.repeat(head.classes, 1),
        rhs=spectrum.projected_rhs,
        totals=_totals_of(old),
    )


def decomposed(form: Form, budget: int) -> Form:
    """Return a regression's posterior with any `later` rows decomposed, to serve any ridge."""
    if not (isinstance(old := form.distribution, PerOutput) and old.later):
        return form
    like = old.bases.new_empty(0)
    with closing(KeptRows(old.head, budget // 4, like.device, Ranks())) as rows:
        bases, values, rhs, _ = _spectra(old, rows, like, Settings(), 0, budget)
    return Form(form.subspace, replace(old, bases=bases, eigenvalues=values, rhs=rhs, later=None))


def _spectra(
    old: Spectral | PerOutput,
    rows: KeptRows,
    like: Tensor,
    settings: Settings,
    rounding: float,
    budget: int,
    may_decline: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, float]:
    """What `_decomposed` gives for the `old` data and the `rows`, in one basis if that serves."""
    new_sums = partial(Decomposition, rows.head.width, like, budget, "fastlin.Sketch()")
    own = old if isinstance(old, PerOutput) and len(old.bases) > 1 else None
    if not rows.ranks.rank:
        for piece in [] if own else _equivalent_rows(old):
            rows.keep(piece)
        if isinstance(old, PerOutput) and old.later:
            rows.keep(Plain(*old.later[:3]))
    eps, dropped = max(rounding, torch.finfo(like.dtype).eps), 0 if old.scales.ridge else rounding
    truncated = settings.rank or settings.tolerance
    if not (own or truncated) and (shares := _shares(rows, eps)) is not None:
        return _in_one_basis(rows, shares, new_sums(), dropped)
    if may_decline and _nbytes(rows.head, old.labels + rows.totals.labels, like) > budget:
        raise NotPlainFeatures
    return _decomposed(own, rows, new_sums, settings, dropped, budget)


def per_output(
    old: Spectral | PerOutput,
    rows: HeadRows,
    J: TaskJacobian,
    settings: Settings,
    budget: int,
    may_decline: bool = False,
    kind: Callable[..., PerOutput] = PerOutput,
) -> PerOutput:
    """The posterior of the `old` data and the `rows`. A fit's scales are chosen too."""
    head, like = rows.head, torch.empty(0, dtype=J.dtype, device=J.device)
    before = old.totals if isinstance(old, PerOutput) else _totals_of(old)
    labels = before.labels + rows.totals.labels
    bases, values, rhs, trace = _spectra(old, rows, like, settings, J.rounding, budget, may_decline)
    totals = Totals(labels, trace, before.squares + rows.totals.squares)
    if not (trace > 0 and math.isfinite(trace + totals.squares)):
        raise bad_gradient("the new data" if before.labels else "the data", or_zero=True)
    common = _common_fields(old) | {"shard": J.shard}
    held: dict[str, Any] = {
        "bases": bases,
        "eigenvalues": values,
        "rhs": rhs if old.has_targets else None,
    }
    posterior = kind(**common | held, head=head, totals=totals)
    if not before.labels:
        prior = Prior(settings.prior_std, settings.noise_std, old.seed)
        level, freedom = posterior.mean_sq_row_norm, posterior.freedom
        chosen = scales.from_sums(
            prior, J, level, posterior.noise_variance, lambda ridge: freedom(ridge) * labels
        )
        posterior = replace(posterior, fitted_scales=chosen)
    return posterior


def _nbytes(head: Head, labels: int, like: Tensor) -> int:
    """The peak bytes of a basis for each class, which are copied when they grow."""
    side = min(-(-labels // head.classes), head.width)
    return 2 * head.classes * side * head.width * like.element_size()


def _totals_of(old: Spectral) -> Totals:
    return Totals(old.labels, old.labels * old.spectrum.mean_sq_row_norm, old.spectrum.squares)


def _equivalent_rows(old: Spectral | PerOutput, number: int | None = None) -> list[Plain]:
    """Rows that have the `old` data's J'J and J'r: in its one basis, or for one class's."""
    if isinstance(old, Spectral):
        found = old.spectrum.equivalent_rows()
        return [Plain(h, h.any(1, True).to(h), y if y is None else y.to(h)) for h, y in found]
    at = slice(None) if number is None else slice(number, number + 1)
    basis, roots = old.bases[number or 0], old.eigenvalues[at].sqrt().T
    targets = None if old.rhs is None else (old.rhs[at].T / roots).where(roots > 0, 0).to(basis)
    return [Plain(basis, roots.to(basis), targets)]


def _shares(rows: KeptRows, eps: float) -> Tensor | None:
    """Each class's share of the squared slopes, (K,), if every row has those, to rounding `eps`.

    That is so where each output is scaled by a constant, or has its own noise.
    """
    if not rows.is_plain:
        return None
    total = torch.zeros(rows.head.classes, dtype=torch.float64, device="cpu")
    for piece in rows.plain():
        total += piece.slopes.square().sum(0).cpu()
    shares = (total := rows.sum_over_ranks(total)) / total.sum()

    def has_them(piece: Plain) -> bool:
        expected = (squares := piece.slopes.square()).sum(1, True) * shares.to(squares)
        return bool(((squares - expected).abs() <= 16 * eps * expected).all())

    return shares if all(rows.ranks.all_gather_object(all(map(has_them, rows.plain())))) else None


def _in_one_basis(
    rows: KeptRows, shares: Tensor, sums: Decomposition, rounding: float
) -> tuple[Tensor, Tensor, Tensor | None, float]:
    """What `_decomposed` gives, where each class's J'J is its share of one matrix."""
    for features, slopes, targets in rows.plain():
        kept = slopes.any(1) & features.any(1)
        sizes = slopes[kept].norm(dim=1, keepdim=True)
        targets = None if targets is None else (slopes * targets)[kept] / sizes
        sums.add((features[kept] * sizes).to(sums.like), targets)
    sums.all_reduce(rows.ranks)
    trace, spectrum = sums.trace(), sums.finish(None, rounding=rounding)
    values = shares[:, None] * spectrum.eigenvalues
    return spectrum.basis[None], values, spectrum.projected_rhs, trace


def _decomposed(
    old: PerOutput | None,
    rows: KeptRows,
    new_sums: Callable[[], Decomposition],
    settings: Settings,
    rounding: float,
    budget: int,
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Each class's basis, eigenvalues and J'r, and the sum of all their traces."""
    classes, width, trace = rows.head.classes, rows.head.width, 0.0
    bases = new_sums().like.new_zeros(classes, 0, width)
    both = torch.zeros(2, classes, width, dtype=torch.float64, device="cpu")
    for number in with_progress(range(classes), classes, "decomposing"):
        sums = new_sums()
        for piece in rows:
            piece.add_to(sums, number)
        sums.all_reduce(rows.ranks)
        for piece in [] if old is None else _equivalent_rows(old, number):
            piece.add_to(sums, 0)
        if not (own := sums.trace()):  # an output with no label, or no slope, keeps the prior
            continue
        spectrum = sums.finish(None, settings.rank, settings.tolerance or 0, rounding)
        count, trace = len(spectrum.basis), trace + own
        if count > bases.shape[1]:  # a little more, so that later classes seldom need a new copy
            longer = min(width, sums.height, settings.rank or width, count + count // 8)
            what = f"A basis for each of {classes:,} outputs"
            needed = classes * longer * width * bases.element_size()
            require(needed, budget, what, "Fit with `solver` left out, or raise `memory`")
            bases = torch.nn.functional.pad(bases, (0, 0, 0, longer - bases.shape[1]))
        bases[number, :count], both[0, number, :count] = spectrum.basis, spectrum.eigenvalues
        if spectrum.projected_rhs is not None:
            both[1, number, :count] = spectrum.projected_rhs[0]
    values, rhs = (part[:, : bases.shape[1]].clone() for part in both)
    return bases, values.contiguous(), rhs.contiguous(), trace


def solution(form: Form, is_fit: bool, J: TaskJacobian, settings: Settings) -> Solution:
    """Report a `PerOutput`'s scales, and find what to warn of."""
    posterior, warnings, (prior_std, noise_std) = form.distribution, {}, form.scales
    assert isinstance(posterior, PerOutput)
    left = form.scales.ridge * posterior.freedom(form.scales.ridge)
    if is_fit:
        prior = Prior(settings.prior_std, settings.noise_std, posterior.seed)
        scales.report(prior, form.scales, J)
    if not noise_std and posterior.is_whole:
        warnings["collapse"] = health.NO_NOISE
    elif is_fit and health.is_barely_reduced(left / posterior.mean_sq_row_norm, J):
        warnings["barely"] = health.barely_reduced(left / posterior.mean_sq_row_norm)
    return Solution(form, left * prior_std**2 + posterior.misfit(form.scales.ridge), warnings)
