"""The exact posterior from the rows' kernel and its Cholesky factor, for a fit or an update."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from .._forms import Distribution, Factored, Form, Full, Kernel, Scales, Spectral, Spectrum
from .._forms.cholesky import Cholesky
from .._forms.spectral import RightHandSides
from .._jacobian import Jacobian, pairing
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .._runtime.scratch import at_once
from . import health, scales
from .accumulator import Solution
from .scales import Prior
from .state import TaskJacobian


def nbytes(height: int, width: float) -> float:
    """The peak memory for `height` rows: two triangular factors, and the rows three times over."""
    return 8 * height * (height + 3 * width + 1024)


def width_of(jacobian: Jacobian) -> float:
    """Bound the entries that are held for each row."""
    return min(pairing.work(jacobian), jacobian.n_params)


def planned(workload: Workload) -> Workload:
    return replace(workload.less(workload.budget // 2), purpose="kernel")


def gathered(J: TaskJacobian, workload: Workload, parts: list[Jacobian]) -> Jacobian:
    """Join `parts` and the labelled rows of all the data, with their targets as the `output`."""
    height, what = sum(part.n_rows for part in parts), "the new data" if parts else "the data"
    width = max(map(width_of, parts), default=0)  # all rows are padded to the widest
    for block in J.blocks(planned(workload), title="linearising"):
        jacobian, observed, target = block.jacobian, block.observed, block.target
        target = torch.zeros_like(jacobian.output) if target is None else target
        chosen = None if observed is None else observed.flatten().nonzero()[:, 0]
        height += jacobian.n_rows if chosen is None else len(chosen)
        width = max(width, width_of(jacobian))
        pairing.require(nbytes(height, width), workload.budget)
        if chosen is None or len(chosen):
            parts.append(
                pairing.flat(replace(jacobian, output=target.view_as(jacobian.output)), chosen)
            )
        del block, jacobian
    rows = pairing.joined(parts, workload.budget / (24 * height))
    if not 0 < float(pairing.squares(rows).sum() + 0 * rows.output.sum()) < math.inf:
        raise bad_gradient(what, or_zero=True)
    return rows


def _solution(posterior: Kernel, J: TaskJacobian, is_fit: bool) -> Solution:
    cholesky, level = posterior.cholesky, float(posterior.squares.mean())
    left = cholesky.ridge * max(0.0, 1 - cholesky.free / posterior.labels)
    barely = is_fit and health.is_barely_reduced(left / level, J)
    residual = left * posterior.scales.prior_std**2 + posterior.misfit()
    warnings = {"barely": health.barely_reduced(left / level)} if barely else {}
    return Solution(Form(Factored(posterior.size), posterior), residual, warnings)


def fitted(J: TaskJacobian, prior: Prior, rows: Jacobian) -> Solution:
    """Choose the scales that were left out, and factorise the kernel of the `gathered` rows."""
    given = scales.distribution_fields(J, prior, Scales(1.0, 1.0), J.n_params)
    given["shard"] = replace(J.shard, split="examples")

    @functools.lru_cache(1)
    def at(ridge: float) -> Kernel:
        return Kernel(**given, rows=rows, cholesky=Cholesky(ridge).extended(rows), dtype=J.dtype)

    @functools.cache
    def noise_variance(ridge: float | None, left_out: float) -> float:
        if ridge is None or not J.likelihood.has_targets:
            return max(left_out, float(rows.output.square().mean()))
        free = at(ridge).cholesky.free / rows.n_rows
        return max(left_out * free, at(ridge).misfit() / max(free, 1 / rows.n_rows))

    def freedom(ridge: float) -> float:
        return rows.n_rows - at(ridge).cholesky.free

    level = float(pairing.squares(rows).mean())
    chosen = scales.from_sums(prior, J, level, noise_variance, freedom)
    scales.report(prior, chosen, J)
    posterior = replace(at(chosen.ridge), fitted_scales=chosen)
    J.log.add("Solver", str(posterior), **posterior.facts())
    return _solution(posterior, J, is_fit=True)


def extended(earlier: Kernel, J: TaskJacobian, workload: Workload) -> Solution:
    """Add the data of `J`, by adding rows to the factor."""
    rows = gathered(J, workload, [earlier.rows])
    cholesky = earlier.cholesky.extended(rows)
    return _solution(replace(earlier, rows=rows, cholesky=cholesky), J, is_fit=False)


@dataclass(frozen=True, kw_only=True)
class _Undecomposed(Spectrum):
    """A spectrum with an empty basis, which can only give an `Accumulator` its `rows`."""

    rows: Jacobian

    def equivalent_rows(self, columns: int = 0) -> Iterator[tuple[Tensor, Tensor | None]]:
        step = max(1, at_once(1 << 22, 32) // max(columns, self.rows.n_params))
        for part in pairing.parts(self.rows, step):
            targets = None if self.projected_rhs is None else part.output[:, None]
            yield part.dense("Raise `memory`").to(self.basis), targets


def as_spectral(earlier: Kernel) -> Form:
    """Return the same data in a form that an `Accumulator` can start from, but not predict with."""
    rows, like = earlier.rows, earlier.squares.new_empty(0, dtype=earlier.dtype)
    none = Spectrum.empty(None, earlier.size, like, earlier.has_targets)
    totals = float(earlier.squares.mean()), rows.n_rows, float(rows.output.square().sum())
    spectrum = _Undecomposed(
        None, none.basis, none.eigenvalues, none.projected_rhs, *totals, rows=rows
    )
    unmixed = None
    if spectrum.projected_rhs is not None:
        rows.add_vjp_(exact := rows.output.new_zeros(1, earlier.size), rows.output[None])
        unmixed = RightHandSides(spectrum.projected_rhs, exact.to(like))
    common = {field.name: getattr(earlier, field.name) for field in fields(Distribution)}
    return Form(Full(earlier.size), Spectral(**common, spectrum=spectrum, unmixed=unmixed))
