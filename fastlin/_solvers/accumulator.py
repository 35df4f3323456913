"""From projected rows to a posterior. A fit adds its rows to an empty one, as an update does.

A few new rows are left pending beside the spectrum. Once they are many, they are summed and
factorised. Only a large update decomposes: its own rows, together with rows that stand for the
spectrum, of which there are at most as many as columns, however much data it has had.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import (
    Decomposition,
    Form,
    Full,
    Hashed,
    Resolution,
    Scales,
    Spectral,
    Spectrum,
    Subspace,
)
from .._forms.resolution import FREE
from .._likelihood import FunctionTask
from .._operators import Block, Step
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .._runtime.log import with_progress
from . import health, scales
from .driver import Solver
from .scales import Prior
from .softmax_sums import SoftmaxSums
from .state import TaskJacobian

Rows = Iterator[tuple[Tensor, Tensor | None]]

#: Rows stay pending until they are the basis's size over this. An update costs their square.
_PENDING = 32
#: An update is minor if it adds at most the earlier rows over this.
_MINOR = 8
#: A basis of at most this many rows is decomposed about as soon as the rest of an update is done.
_QUICK = 256


def is_minor(added: int, height: int, side: int) -> bool:
    """Whether adding rows to `height` others, with a basis of this `side`, must not decompose."""
    return side > _QUICK and added * _MINOR <= height


class Settings(NamedTuple):
    """What was asked of a fit. An update goes by it too."""

    #: Whether the solver was left to fastlin, and its arguments if not.
    automatic: bool = False
    rank: int | None = None
    tolerance: float | None = None
    width: int | None = None
    #: The scales that were given.
    prior_std: float | None = None
    noise_std: float | None = None

    @classmethod
    def of(cls, solver: Solver | None, prior: Prior) -> "Settings":
        given: Any = (getattr(solver, name, None) for name in ("rank", "tolerance", "width"))
        return cls._make((solver is None, *given, prior.std, prior.noise_std))


class Solution(NamedTuple):
    form: Form
    #: The expected mean square of J D - r on all the data.
    residual: float
    #: What the user should be warned of, by topic.
    warnings: dict[str, str]


def spectral_of(form: Form) -> Spectral:
    assert isinstance(form.distribution, Spectral)
    return form.distribution


def no_data(J: TaskJacobian, subspace: Subspace, prior: Prior, like: Tensor) -> Form:
    """Return the posterior of no data, in the dtype and on the device of `like`."""
    provisional = Scales(prior.std or 1.0, 1.0 if prior.noise_std is None else prior.noise_std)
    nothing = Spectral(
        **scales.distribution_fields(J, prior, provisional, subspace.size),
        spectrum=Spectrum.empty(subspace.blocks, subspace.width, like, J.likelihood.has_targets),
    )
    return Form(subspace, nothing)


def least_ridge(posterior: Spectral) -> float:
    """Return the least ridge that a sketch resolves, or 0 if it is known to resolve its own."""
    resolution, spectrum = posterior.resolution, posterior.spectrum
    if resolution is None:
        return 0.0
    if not spectrum.is_decomposed:
        ridge = min(posterior.scales.ridge, posterior.fitted_scales.ridge)
        return resolution.least_ridge(spectrum, ridge)
    least, values = resolution.least_ridge(spectrum), spectrum.eigenvalues
    if resolution.width < min(resolution.rows, resolution.columns):  # rounding took the rest
        return least or float(values[values > 0].min())
    return least


class Accumulator:
    """The sums of rows in a `subspace`: an `earlier` posterior's, and those that are added."""

    def __init__(
        self, J: TaskJacobian, subspace: Subspace, earlier: Form, settings: Settings, budget: int
    ) -> None:
        """`subspace` is `earlier`'s own, a sketch of it, or a last layer's whole weights."""
        self._J, self.subspace, self.earlier = J, subspace, earlier
        self.settings, self._budget = settings, budget
        self.clear()

    @classmethod
    def empty(
        cls, J: TaskJacobian, subspace: Subspace, solver: Solver, prior: Prior, budget: int
    ) -> "Accumulator":
        """Start a fit, from the posterior of no data."""
        like = torch.empty(0, dtype=J.dtype, device=J.device)
        return cls(
            J, subspace, no_data(J, subspace, prior, like), Settings.of(solver, prior), budget
        )

    def clear(self) -> None:
        """Forget the rows that have been added."""
        old, width = spectral_of(self.earlier).spectrum, self.subspace.width
        remedy = "fastlin.Sketch(), fewer parameters or less data"
        if old.height or isinstance(self.subspace, Hashed):
            remedy = "fastlin.Sketch() in a new fit" if old.height else "a narrower Sketch"
        self.sums = Decomposition(width, old.basis[:0], self._budget, remedy)
        #: Where rows are random: how many outputs they stand for, and Z'r over all of those.
        self.outputs, self.exact_rhs = 0, old.basis.new_zeros(1, width)

    def folded(self, width: int) -> "Accumulator":
        """Return the sums of a sketch at a narrower `width`. These are left as they are."""
        assert isinstance(self.subspace, Hashed)
        other = copy.copy(self)
        other.subspace, other.sums = self.subspace.folded(width), self.sums.folded(width)
        other.exact_rhs = kernels.folded(self.exact_rhs, width)
        return other

    def add_pass(self, workload: Workload) -> None:
        """Add a row for every labelled output of the data, or the features that stand for them."""
        J, held = self._J, len(spectral_of(self.earlier).spectrum.basis)

        def add(_: object, __: object, found: Iterable[tuple[Tensor, Tensor | None]]) -> None:
            for rows, targets in found:
                self.sums.require(held + self.sums.height + len(rows))
                self.sums.add(rows, targets)

        softmax = SoftmaxSums(self.sums)

        def rows_of(block: Block) -> Rows:
            taken = type(self.subspace) is Full and softmax.take(block)
            return iter(()) if taken else self._rows_of(block)

        if J.batches.dealt and J.cache is None:
            step: Step[None] = Step(rows_of, lambda *_: (), add, replayable=False)
            done = (n for count in J.each(step, workload, 0) for n in range(count))
            for _ in with_progress(done, J.count, "summing"):
                pass
            softmax.flush()
            self.sums.all_reduce(J.shard.ranks)
        else:
            add(None, None, self._rows(workload, rows_of))
            softmax.flush()
        self.outputs = self.sums.height

    def _rows(self, workload: Workload, rows_of: Callable[[Block], Rows]) -> Rows:
        J = self._J
        if self.subspace.head is not None:
            assert J.cache is not None
            for features, targets, _ in J.cache.chunks():
                kept = features.any(1) if J.weighted else slice(None)
                yield features[kept], None if targets is None else targets[kept]
            return
        for block in J.blocks(workload, title="summing"):
            yield from rows_of(block)
            del block

    def _rows_of(self, block: Block) -> Rows:
        done, target, chosen = 0, block.target, None
        if block.observed is not None:
            chosen = block.observed.flatten().nonzero()[:, 0]
            target = None if target is None else target[chosen]
        for rows in block.jacobian.dense_chunks(chosen) if chosen is None or len(chosen) else ():
            own = None if target is None else target[done : (done := done + len(rows)), None]
            yield self.subspace.project_rows(rows), own

    def _carried(self, rows: Tensor) -> Tensor:
        """Map rows of the earlier posterior's subspace to this one's."""
        if not isinstance(self.subspace, Hashed):
            return rows
        if isinstance(self.earlier.subspace, Hashed):
            return kernels.folded(rows, self.subspace.width)
        return self.subspace.matrix.apply(rows)

    def _earlier_rows(self, old: Spectrum) -> Rows:
        """Rows and targets in this subspace that stand for the `old` spectrum."""
        head, subspace = self.earlier.subspace.head, self.subspace
        if head == subspace.head:
            columns = subspace.matrix.buckets if isinstance(subspace, Hashed) else 0
            yield from ((self._carried(rows), y) for rows, y in old.equivalent_rows(columns))
            return
        assert head is not None  # whose classes no longer share their rows
        for features, targets in old.equivalent_rows(subspace.size):
            for number in range(head.classes):
                blocks = features.new_zeros(len(features), head.classes, features.shape[1])
                blocks[:, number] = features
                rows = features.new_zeros(len(features), subspace.size)
                head.scatter(rows, blocks.flatten(0, 1))
                yield rows, None if targets is None else targets[:, number, None]

    def _left_pending(self, before: Spectral, old: Spectrum) -> Spectrum | None:
        """`old` with the new rows pending or summed, if they are few and that is accurate."""
        sums, settings, was, now = self.sums, self.settings, self.earlier.subspace, self.subspace
        if (type(was), was.width) != (type(now), now.width) or not old.height:
            return None
        if settings.tolerance or (settings.rank or math.inf) < len(old.basis) + sums.height:
            return None
        if not sums.height:
            return old
        ridge = min(before.scales.ridge, before.fitted_scales.ridge)
        held = 0 if old.pending is None else len(old.pending.rows)
        few = (held + sums.height) * _PENDING <= len(old.basis)
        minor = is_minor(sums.height, old.height, len(old.basis)) and sums.height <= sums.width
        if not (ridge and (few or minor)):
            return None
        spectrum = old.with_rows(*sums.held())
        if not spectrum.is_accurate(ridge * FREE**before.approximate):
            return None
        return spectrum if few else spectrum.summed_up()

    def solve(self) -> Form:
        """Return the posterior of all the rows, at the earlier scales. A fit chooses them."""
        J, sums, subspace, settings = self._J, self.sums, self.subspace, self.settings
        before = spectral_of(self.earlier)
        old, sketched = before.own_spectrum(), isinstance(subspace, Hashed)
        trace, squares = sums.trace(), float(sums.squares)
        if not math.isfinite(trace + squares):
            raise bad_gradient("the new data" if old.height else "the data")
        copies = 1 if self.earlier.subspace.head == subspace.head else old.classes
        height, outputs = old.height * copies + sums.height, before.outputs * copies + self.outputs
        if (spectrum := self._left_pending(before, old)) is None:
            for rows, targets in self._earlier_rows(old):
                sums.add(rows, targets)
            rounding = 0 if sketched or before.scales.ridge else J.rounding
            spectrum = sums.finish(
                subspace.blocks, settings.rank, settings.tolerance or 0, rounding
            )
        spectrum = replace(
            spectrum,
            mean_sq_row_norm=(old.mean_sq_row_norm * before.outputs * copies + trace) / outputs,
            height=height,
            squares=old.squares + squares,
            truncated=old.truncated or spectrum.truncated,
        )
        resolution = None
        if isinstance(subspace, Hashed):
            resolution = Resolution(subspace.width, subspace.matrix.entries, height, outputs)
        held = {"size": subspace.size, "shard": replace(J.shard, split="examples"), "unmixed": None}
        posterior = replace(before, **held, spectrum=spectrum, resolution=resolution)  # type: ignore[arg-type]
        if not old.height:
            prior = Prior(settings.prior_std, settings.noise_std, before.seed)
            level, freedom = spectrum.mean_sq_row_norm, posterior.freedom
            chosen = scales.from_sums(prior, J, level, posterior.noise_variance, freedom)
            posterior = replace(posterior, fitted_scales=chosen)
        return Form(subspace, posterior)

    def finish(self, form: Form | None = None) -> Solution:
        """Check that `solve`'s `form` resolves its scales, and find what to warn of."""
        J, form, before = self._J, form or self.solve(), spectral_of(self.earlier)
        posterior, subspace, is_fit = spectral_of(form), self.subspace, not before.outputs
        if is_fit:
            prior = Prior(self.settings.prior_std, self.settings.noise_std, posterior.seed)
            scales.report(prior, posterior.scales, J)
        posterior = posterior.factorised(before, self._budget)
        warnings, least = {}, least_ridge(posterior)
        fitted, _, _ = self._resolved(posterior.fitted_scales, least)
        present, remark, warnings["scales"] = self._resolved(posterior.scales, least)
        if remark and is_fit:
            J.log.add("Scales", remark, resolved_scales=True)
        elif remark:
            warnings["scales"] = (
                f"the data have outgrown a sketch of width {subspace.width:,}: {remark}. More "
                "data will lower the variance little, unless you fit again with a wider "
                "fastlin.Sketch."
            )
        calibrated = posterior.calibrated and present
        posterior = replace(posterior, fitted_scales=fitted, calibrated=calibrated)
        spectrum = (posterior := posterior.factorised(before, self._budget)).spectrum
        whole = not isinstance(subspace, Hashed) or subspace.width == subspace.inner.width
        left = posterior.variance_left(posterior.solved_at(present.ridge).ridge)
        if (
            whole
            and not (present.ridge or spectrum.truncated)
            and spectrum.height >= subspace.width
        ):
            warnings["collapse"] = health.NO_NOISE
        elif is_fit and health.is_barely_reduced(left := left / spectrum.mean_sq_row_norm, J):
            warnings["barely"] = health.barely_reduced(left)
        if before.spectrum.truncated:
            warnings["rank"] = (
                "the directions that `rank` or `tolerance` dropped cannot be had back, so an "
                "update is not quite a refit. Its variance is still at least the exact posterior's."
            )
        residual = posterior.residual()
        if posterior.has_targets and spectrum.height < posterior.outputs:
            posterior = posterior.mixed(self._earlier_rhs(before) + self.exact_rhs.cpu().double())
        warnings = {topic: words for topic, words in warnings.items() if words}
        return Solution(Form(subspace, posterior), residual, warnings)

    def _earlier_rhs(self, before: Spectral) -> Tensor:
        """Z'r over every earlier output, (1, width), in float64 on the CPU."""
        if before.unmixed is not None:
            return self._carried(before.unmixed.exact).cpu().double()
        old = before.spectrum
        return self._carried(old.whole_rhs().to(old.basis) @ old.basis).cpu().double()

    def _resolved(self, chosen: Scales, least: float) -> tuple[Scales, str, str]:
        """Say what it means if the ridge is below the `least` that the sketch resolves.

        The variance is then that at a larger noise, which bounds it from above. A classifier's
        noise, if left to fastlin, is raised to match. A regression's is its labels' own, and stays.
        Returns the scales, a remark and a warning. Either may be empty.
        """
        if chosen.ridge >= least:
            return chosen, "", ""
        settings, has_targets = self.settings, self._J.likelihood.has_targets
        if isinstance(self._J.likelihood, FunctionTask):
            bound = f"the variance is that of {chosen.ridge / least:.2g} of the data, so errs wide"
            if settings.prior_std is None:
                return chosen, f"the sketch is full; {bound}", ""
            return chosen, "", f"the sketch is full, and {bound}. Pass a wider fastlin.Sketch."
        noise_std = _rounded_up(chosen.prior_std * least**0.5)
        if settings.noise_std is None and not has_targets:
            remark = f"noise_std raised to {noise_std:g}, which the sketch resolves"
            return chosen._replace(noise_std=noise_std), remark, ""
        bound = f"the variance is that at noise_std={noise_std:g}, which errs wide"
        if has_targets and chosen.noise_std and None in (settings.prior_std, settings.noise_std):
            return chosen, bound, ""
        warning = (
            f"a sketch of width {self.subspace.width:,} cannot resolve noise_std="
            f"{chosen.noise_std:g} on this data, so {bound}. Pass a wider fastlin.Sketch."
        )
        return chosen, "", warning


def _rounded_up(value: float) -> float:
    place = 10 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / place) * place:.2g}")
