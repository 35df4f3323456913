"""A regression's scales without held-out data, from the whole network's kernel on a sample.

The rows are factored or else sketched. Up to eight outputs have a kernel each, which `validation`
reads, and the rest are judged by their residuals. Many outputs with many labels at the same places
share the mean of their kernels, and so one decomposition.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import IGNORED, is_finite
from .._data.sample import Sample, named_counts
from .._data.weights import broadcast
from .._jacobian import Jacobian, pairing
from .._likelihood import OutputScales
from .._likelihood.example_weights import evening, fixed_share, weighted_variance
from .._likelihood.named import aligned
from .._likelihood.noise_profile import columns_of
from .._likelihood.outliers import NEAREST, bulk, excess, first_outlier, inliers, without_ties
from .._operators import Block
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .._runtime.memory import require
from . import large_batches
from .jointly import MOST_ROWS, Output, shared_out, validated_jointly
from .left_out import Processes, distances, submatrix
from .state import TaskJacobian
from .validation import Given, Labelled, Validated, Variances, mean_square, validate

#: The most labels of one output in the sample, and the fewest that a large model is cut down to.
_MOST_LABELS, _FEWEST_LABELS = 1024, 256
#: The sample's examples times the parameters, beyond which there are fewer.
_MOST_ENTRIES = 1 << 33
#: The outputs that have a kernel of their own, and the backward passes for them all.
MEASURED, _SWEEPS = 8, 64
#: Multiply-adds in all the rows, beyond which there are fewer.
_MOST_WORK = 2e12
_WIDTH = 8192
#: The most outputs of an example for which factors are used, since each takes a backward pass.
_MOST_PAIRED = 16
#: There may be up to this many, if those passes take no more multiply-adds than `_PAIRED_WORK`.
_MOST_PAIRED_IF_SMALL, _PAIRED_WORK = 128, 2e10
#: The rows of a panel of the kernel's lower triangle.
_PANEL = 256
#: Outputs share a kernel if their number times the cube of their labels is above this. With fewer
#: labels, a shared kernel overstates the error of a network that has overfitted.
_MOST_DECOMPOSED = 4 * _MOST_LABELS**3
_LEAST_RIDGE = 1e-10
#: About the most residuals that are kept, among which outliers are sought.
_MOST_RESIDUALS = 1 << 21
#: An output without a kernel has outliers only beyond this many of its labels' interquartile range.
_PLAINLY_WILD = 3.0
#: A label is left out of the `bulk` if it is so noisy that its factor for `evening` is below this.
_NOISY = 0.3
#: Where rows share their noise, this many count as one in a test of uneven noise.
_SHARING = 20


class OutputEstimates(NamedTuple):
    """Variances for each output, in the `shape` that they broadcast from."""

    shape: tuple[int, ...]
    prior_variance: float
    noise: list[float]
    #: The mean square error on new data, which the noise is a part of.
    error: list[float]
    #: The network's mean square residual, without outliers.
    residual: list[float]
    #: The harmonic mean of the leave-one-out variances.
    typical: list[float]
    #: The least noise at which an output's rows do not drown the others' in rounding.
    resolved: list[float]
    #: The labels behind each output's estimate, and those in the largest kernel.
    counts: list[float]
    labels: int
    #: About how many labels each output has in the whole data.
    totals: list[float]
    #: Whether the parameters are a last layer's and no more.
    head: bool
    #: The share of the mean's move that every measured output supports.
    shift: float
    #: Whether nearby examples share their noise.
    dependent: bool
    #: The residual beyond which a label is an outlier, and whether the sample had any.
    limits: list[float]
    has_outliers: bool
    #: The standard deviation of each output's other labels.
    spreads: list[float]
    #: Each output's median label, and then its labels' interquartile range.
    bulks: list[list[float]]
    #: If the labels have weights: each output's mean weight, and then its `fixed_share`. The limits
    #: are for a label of that weight, and the variances for one of weight 1.
    scatter: list[list[float]] | None


class Errors(NamedTuple):
    """One output's errors on M labels, as a new label would have them."""

    output: int
    errors: Tensor
    #: The part of each error's variance that is not noise.
    doubts: Tensor
    #: Each label's output, and its input's `columns_of`: (M, F).
    columns: Tensor
    #: How many of the labels count as one that is independent.
    shared: float
    #: The network's own residuals, and their mean square over that of the errors on new data.
    residuals: Tensor
    misfit: float
    #: The roots of the labels' weights, and the mean square of what the posterior leaves of them.
    roots: Tensor
    left: float
    #: `Validated.unseen`.
    unseen: Tensor | None = None


def sample_size(n_params: int) -> int:
    """How many examples to estimate from."""
    return min(_MOST_LABELS, max(_FEWEST_LABELS, _MOST_ENTRIES // n_params))


def _foreseen(kernel: Tensor, residuals: Tensor, kept: Tensor, scales: Variances) -> Tensor:
    """Which other rows' residuals the `kept` rows predict, or know too little about to reject."""
    own, cross = kernel[kept][:, kept], kernel[~kept][:, kept]
    own.diagonal().add_(max(scales.error / scales.prior, _LEAST_RIDGE * float(own.trace())))
    gains = torch.linalg.solve(own, cross.T).T
    doubts = scales.prior * (kernel.diagonal()[~kept] - (gains * cross).sum(1))
    near = (residuals[~kept] - gains @ residuals[kept]).square() < NEAREST**2 * doubts
    return torch.zeros_like(kept).masked_scatter_(~kept, near)


def _validated(
    kernel: Tensor,
    data: Labelled,
    sizes: Tensor,
    columns: Tensor,
    limit: float,
    growth: float,
    given: Given,
    processes: Processes,
) -> tuple[Validated | None, float]:
    """Validate without the outliers, whose `sizes` begin at `limit` or later; and return where."""
    if not (is_finite(kernel) and all(values.isfinite().all() for values in data)):
        raise bad_gradient("the data")
    if not (kept := sizes < limit).all():
        kept = inliers(sizes, data.labels, limit, distances(kernel), columns)
    while True:
        rows = kept.nonzero()[:, 0]
        found = validate(submatrix(kernel, rows), data.at(rows), growth, given, processes)
        if found is None:
            return None, math.inf
        # An overfitted network's residuals are all smaller than its errors.
        limit = max(limit, NEAREST * found.variances.error**0.5, 1.01 * float(sizes[kept].max()))
        if not kept.all():
            weighted = kernel * data.roots * data.roots[:, None]
            excused = _foreseen(weighted, data.residuals, kept, found.variances)
            excused &= sizes < _PLAINLY_WILD**2 * data.at(kept).variance().sqrt()
            limit = max(limit, 1.01 * float((sizes * excused).max()))
        if (sizes < limit).equal(kept):
            return found._replace(rows=rows[found.rows]), limit
        kept = sizes < limit


def _in_turn(order: Tensor, scales: OutputScales, counts: Tensor) -> Tensor:
    """Reorder named outputs so that each name comes up in turn, without those that lack labels."""
    owners = torch.repeat_interleave(torch.tensor([*(scales.names or {}).values()], device="cpu"))
    order = order[counts[order] > 0]
    return order[_ranks(owners[order]).argsort(stable=True)]


def _ranks(groups: Tensor) -> Tensor:
    """How many earlier entries each has in its group."""
    order, sizes = groups.argsort(stable=True), groups.bincount()
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cpu"))
    return places - (sizes.cumsum(0) - sizes)[groups]


def _expected(J: TaskJacobian, outputs: int) -> Tensor:
    """About how many labels each output has in the sample. Outputs without names have as many."""
    batches, names = list(J.batches.at_hand()), J.likelihood.scales.names
    if names:
        each = list(map(named_counts, batches))
        return _by_channel(names, {n: sum(own.get(n, 0) for own in each) for n in names})
    labels = sum(
        b.required_labels("Regression").numel() if b.masked is None else int((~b.masked).sum())
        for b in batches
    )
    return torch.full((outputs,), labels / outputs, dtype=torch.float64, device="cpu")


def _by_channel(names: dict[str, int], totals: Mapping[str, float]) -> Tensor:
    """Share each name's total among its channels."""
    each = [totals.get(name, 0) / count for name, count in names.items() for _ in range(count)]
    return torch.tensor(each, dtype=torch.float64, device="cpu")


class _Rows:
    """Factored or sketched rows of a few outputs, with their residuals and targets."""

    def __init__(
        self,
        J: TaskJacobian,
        first: Jacobian,
        shape: tuple[int, ...],
        budget: int,
        seed: int,
        workload: Workload,
    ) -> None:
        self.shape, outputs = shape, math.prod(shape)
        self._widest, paired = workload.most_paired, workload.purpose == "kernel"
        self._generator = torch.Generator().manual_seed(0)
        self.scales, self.expected = J.likelihood.scales, _expected(J, outputs)
        order = torch.randperm(outputs, generator=self._generator, device="cpu")
        order = _in_turn(order, self.scales, self.expected) if self.scales.names else order
        self.measured = order[:MEASURED]
        self._theta = J.trained_weights()
        affordable = _MOST_WORK / len(self.measured) / (1 if paired else first.work_per_sketch)
        # A kernel is held about six times over, in float64.
        most = int(min(_MOST_LABELS, max(_FEWEST_LABELS, affordable), (budget / 96) ** 0.5))
        width = budget // (2 * J.dtype.itemsize * len(self.measured) * most)
        self._matrix = None if paired else J.sketch_matrix(min(_WIDTH, max(256, width)), seed)
        #: The most rows of a kernel of all the outputs.
        self.most_joint = int(min(MOST_ROWS, (budget / 96) ** 0.5))
        self._shares = (most / self.expected).clamp_max(1)
        self.taken = [0] * len(self.measured)
        self._rows: list[list[Any]] = [[] for _ in self.measured]
        #: Beside the rows: the first fields of `Labelled`, and then `Errors.columns`.
        self._known: list[list[Tensor]] = [[] for _ in self.measured]
        #: And each row's example, if the outputs have names.
        self.owners: list[list[Tensor]] = [[] for _ in self.measured]
        #: Whether the measured outputs' rows have all been at the same examples and positions.
        self.aligned = len(self.measured) > 1 and not self.scales.names
        self.counts = torch.zeros(outputs, dtype=torch.float64, device="cpu")
        #: Residuals, labels and weights, (3, M, outputs), at all positions or evenly spaced ones.
        self.residuals: list[Tensor] = []
        self._strides = (self.expected * outputs / _MOST_RESIDUALS).ceil().long().clamp_min(1)
        self.examples = 0

    def add(self, block: Block) -> None:
        jacobian, output, residual = block.jacobian, block.jacobian.output, block.target
        assert residual is not None and block.batch is not None
        batch = aligned(block.batch, layout := jacobian.info.layout, output)
        which = self.scales.on(layout).places(self.shape, output.shape).flatten()
        observed = (
            torch.ones_like(which).bool()
            if block.observed is None
            else block.observed.flatten().cpu()
        )
        about_zero = residual + jacobian.jvp(self._theta)[0]
        labels = batch.required_labels("Regression").detach().to(output).flatten()
        known = torch.stack((residual, about_zero, labels, labels, output.flatten()), 1)
        known, weighted = known.cpu().double(), batch.weights is not None
        known[:, 3] = broadcast(batch, output.shape).flatten() if weighted else 1
        self.counts += which.bincount(observed, len(self.counts))
        self._keep(known[:, [0, 2, 3]].T.where(observed, math.nan), which)
        owners = None if layout is None else self.examples + layout.owners(output)
        self.examples += len(output) if layout is None else layout.examples(output)
        columns = columns_of(batch.inputs, output)[:, 1:].cpu().double()
        ranks, state, places = _ranks(which), self._generator.get_state(), []
        for at, chosen in enumerate(self.measured):
            own = (observed & (which == chosen)).view(len(output), -1)
            due = math.ceil(self._shares[chosen] * self.counts[chosen]) - self.taken[at]
            if count := min(due, int(own.sum())):
                if self.aligned:  # each output makes the same draws
                    self._generator.set_state(state)
                entries, rows = self._some(jacobian, own, count, ranks if self.aligned else None)
                places.append(ranks[entries])
                self.taken[at] += len(entries)
                self._rows[at].append(rows)
                self.owners[at] += [] if owners is None else [owners[entries]]
                examples = entries // own.shape[1]
                self._known[at].append(torch.cat((known[entries], columns[examples]), 1))
        self.aligned &= len(places) in (0, len(self.measured))
        self.aligned &= all(one.equal(places[0]) for one in places)

    def _keep(self, values: Tensor, which: Tensor) -> None:
        """Add `values` (3, M) to the `residuals`, each in the column `which` is its output's."""
        ranks, strides = _ranks(which), self._strides[which]
        kept, rows = ranks % strides == 0, ranks // strides
        table = values.new_full((3, int(rows.max()) + 1, len(self.counts)), math.nan)
        table[:, rows[kept], which[kept]] = values[:, kept]
        self.residuals.append(table)

    def labelled(self, at: int, unit: float) -> tuple[Labelled, Tensor]:
        """One measured output's labels, weighted in this `unit`; and the columns that all have."""
        parts, fields = self._known[at], len(Labelled._fields) - 1
        if len({part.shape[1] for part in parts}) > 1:
            parts = [part[:, : fields + 1] for part in parts]
        known = torch.cat(parts)
        residuals, targets, labels, weights = known[:, :fields].T.contiguous()
        roots, inputs = (weights / unit).sqrt(), known[:, fields + 1 :]
        data = Labelled(residuals * roots, targets * roots, labels, roots, inputs)
        return data, known[:, fields:]

    def kernel(self, chosen: Mapping[int, Tensor | None]) -> Tensor:
        """The dot products of measured outputs' `chosen` rows, or all, in float64 on a CPU."""
        return kernels.mirrored(self._lower(chosen))

    def _lower(self, chosen: Mapping[int, Tensor | None]) -> Tensor:
        """A matrix whose lower triangle is the `kernel`'s."""
        if self._matrix is None:
            each = ((pairing.joined(self._rows[at], self._widest), n) for at, n in chosen.items())
            parts = [
                own if n is None else pairing.flat(own, n.to(own.output.device)) for own, n in each
            ]
            rows = pairing.joined(parts, self._widest) if parts[1:] else parts[0]
            lower = rows.output.new_zeros(rows.n_rows, rows.n_rows)
            for start in range(0, rows.n_rows, _PANEL):
                stop = start + _PANEL
                panel = pairing.part(rows, start, stop)
                lower[start:stop, :stop] = pairing.cross(panel, pairing.part(rows, 0, stop))
            return lower.cpu()
        some = [
            torch.cat(self._rows[at])[slice(None) if n is None else n] for at, n in chosen.items()
        ]
        sketches = torch.cat(some) if some[1:] else some[0]
        kernel = torch.zeros(len(sketches), len(sketches), dtype=torch.float64, device="cpu")
        for piece in map(Tensor.double, sketches.split(1024, 1)):
            kernels.add_lower(kernel, piece)
        return kernel

    def each_kernel(self) -> Iterator[tuple[int, Tensor, float]]:
        """Yield the place of each measured output that has rows, a kernel, and a factor on that.

        Outputs that share one get the mean of their own, which all count alike. An output's
        factor gives that mean the trace of its own kernel.
        """
        places = [place for place, taken in enumerate(self.taken) if taken]
        if not (self.aligned and len(places) * self.taken[0] ** 3 > _MOST_DECOMPOSED):
            yield from ((place, self.kernel({place: None}), 1.0) for place in places)
            return
        size, traces = self.taken[0], []
        total = torch.zeros(size, size, dtype=torch.float64, device="cpu")
        for place in places:
            own = self._lower({place: None})
            traces.append(float(own.trace()))
            total.add_(own, alpha=1 / traces[-1] if traces[-1] else 0)
        del own
        total = kernels.mirrored(total)
        for place, trace in zip(places, traces, strict=True):
            if trace:  # an output that no weight moves says nothing
                yield place, total, trace / float(total.trace())

    def _some(
        self, jacobian: Jacobian, own: Tensor, count: int, ranks: Tensor | None
    ) -> tuple[Tensor, Any]:
        """Up to `count` of the entries that are `own` (N, C), over the examples, and their rows.

        Entries that have the same one of any `ranks` have the same draw.
        """
        output, matrix = jacobian.output, self._matrix
        sweeps = min(-(-count // int(own.any(1).sum())), _SWEEPS // len(self.measured))
        draws = torch.rand(own.shape, generator=self._generator, device="cpu")
        draws = draws if ranks is None else draws.take(ranks.view_as(own))
        values, places = draws.where(own, -1).topk(sweeps)
        taken = (values.flatten() >= 0).nonzero()[:, 0]
        order = torch.randperm(len(taken), generator=self._generator, device="cpu")
        taken = taken[order[:count]].sort().values
        entries = taken // sweeps * own.shape[1] + places.flatten()[taken]
        if matrix is None:
            pairing.require(pairing.work(jacobian), self._widest)
            return entries, pairing.flat(jacobian, entries.to(output.device))
        if jacobian.sketcher is None:
            chunks = jacobian.dense_chunks(entries.to(output.device))
            return entries, torch.cat(list(map(matrix.apply, chunks))).cpu()
        units = torch.zeros(sweeps, *own.shape, device="cpu").scatter_(2, places.T[..., None], 1)
        return entries, jacobian.sketch_at(matrix, units.to(output), taken).cpu()


def estimate(
    J: TaskJacobian, workload: Workload, drawn: Sample, given: Given, seed: int
) -> tuple[OutputEstimates, list[Errors]] | None:
    """The scales by `J`, which is of the sample that was `drawn`; None if it says nothing."""
    remedy = "Raise `memory`"
    require(2 * J.n_params * J.dtype.itemsize, workload.budget, "A copy of the weights", remedy)
    budget = workload.budget // 2
    workload = replace(workload.less(budget), purpose="sketch", most_sketched=0)
    labels = torch.atleast_1d(J.batches.peek(1)[0].required_labels("Regression"))
    outputs = max(labels[0].numel(), sum((J.likelihood.scales.names or {}).values()))
    small = outputs * J.n_params * _MOST_LABELS <= _PAIRED_WORK
    if outputs <= (_MOST_PAIRED_IF_SMALL if small else _MOST_PAIRED) and J.device.type != "mps":
        widest = min(_WIDTH, budget // (16 * min(outputs, MEASURED) * _MOST_LABELS))
        with suppress(pairing.TooLarge):
            paired = replace(workload, purpose="kernel", most_paired=widest)
            return _estimate(J, paired, budget, drawn, given, seed)
    return _estimate(J, workload, budget, drawn, given, seed)


def _estimate(
    J: TaskJacobian, workload: Workload, budget: int, drawn: Sample, given: Given, seed: int
) -> tuple[OutputEstimates, list[Errors]] | None:
    first = J.first(workload).jacobian
    pairing.require(pairing.work(first), workload.most_paired)
    axis = J.likelihood.axis_of(first.output.shape, None, first.info)
    axis = axis if first.output.ndim > 2 else None
    shape = (scales := J.likelihood.scales).shape_for(first.output.shape, axis)
    shapes = {batch.required_labels("Regression").shape[1:] for batch in J.batches.at_hand()}
    if axis is None and len(shapes) > 1 and not scales.names:
        shape = ()
    found, head = _Rows(J, first, shape, budget, seed, workload), first.features is not None
    del first
    large_batches.grow(J, workload)
    for block in J.blocks(workload, title="estimating the noise"):
        found.add(block)
        del block
    J.forget()

    growth = torch.full_like(found.counts, drawn.growth)
    if scales.names:
        growth = (_by_channel(scales.names, drawn.totals) / found.expected).nan_to_num(1.0, 1.0)
    return _by_outputs(found, growth, given, head)


def _jointly(
    found: _Rows, fits: dict[int, Validated], units: Tensor, prior: float, may_widen: bool
) -> tuple[dict[int, Validated], float]:
    """Revise the `fits` of named outputs and their `prior`, by evenly spaced rows of them all."""
    places = [found.measured.tolist().index(at) for at in fits]
    usable = [
        fit.rows if len(fit.rows) else torch.arange(found.taken[place], device="cpu")
        for place, fit in zip(places, fits.values(), strict=True)
    ]
    counts, outputs, chosen = shared_out(list(map(len, usable)), found.most_joint), [], {}
    for (at, fit), place, rows, count in zip(fits.items(), places, usable, counts, strict=True):
        data, _ = found.labelled(place, float(units[at]))
        chosen[place] = some = rows[torch.arange(count, device="cpu") * len(rows) // count]
        owners, residual = torch.cat(found.owners[place]), mean_square(data.residuals[rows])
        outputs.append(Output(data.at(some), owners[some], fit, residual))
    revised, prior = validated_jointly(found.kernel(chosen), outputs, prior, may_widen)
    return dict(zip(fits, revised, strict=True)), prior


def _by_outputs(
    found: _Rows, growth: Tensor, given: Given, head: bool
) -> tuple[OutputEstimates, list[Errors]] | None:
    counts, (residuals, labels, weights) = found.counts, torch.cat(found.residuals, 1)
    # Until the end, each output's weights are in the unit of their mean.
    units, weighted = weights.nanmean(0).nan_to_num(1.0), bool(((weights - 1).abs() > 0).any())
    weights, noises = weights / units, (given.noise or 0) * given.factors**2 / units
    fixed = fixed_share(residuals, weights) if weighted else torch.ones_like(units)
    factors, marks = evening(weights, fixed), labels == IGNORED
    untied = without_ties(labels.masked_fill(marks, math.nan))
    medians, widths = bulks = bulk(untied.masked_fill(factors < _NOISY, math.nan))
    compared = untied.isfinite() | marks
    sizes = excess(labels, labels - residuals, medians, widths).where(compared, math.nan) * factors
    first = 0.99 * first_outlier((residuals * factors).where(compared, math.nan), widths, marks)
    first = first.maximum(NEAREST * noises.sqrt())
    limits, levels = first.maximum(_PLAINLY_WILD * widths), torch.zeros_like(counts)
    fits, samples = dict[int, Validated](), list[Errors]()
    processes = Processes()
    for place, kernel, size in found.each_kernel():
        at = int(found.measured[place])
        more = float(growth[at] * counts[at]) / found.taken[place]
        processes = processes if found.aligned else Processes()  # which frees the last output's
        data, columns = found.labelled(place, float(units[at]))
        own = excess(data.labels, data.labels - data.residuals / data.roots, *bulks[:, at])
        own = own.nan_to_num() * evening(data.roots.square(), fixed[at])
        levels[at] = size * data.level(kernel)
        fixes = Given(given.prior and size * given.prior, given.noise and float(noises[at]))
        start = float(first[at])
        fit, limits[at] = _validated(kernel, data, own, columns, start, more, fixes, processes)
        if fit is not None:
            fit = fit._replace(variances=fit.variances._replace(prior=fit.variances.prior / size))
            fits[at], columns = fit, columns[fit.rows]
            shared = _SHARING if fit.dependent else max(1, len(columns) / found.examples)
            own = data.residuals[fit.rows]
            misfit = float(own.square().mean()) / max(fit.variances.error, 1e-300)
            rest = data.roots[fit.rows], float(fit.left[1].square().mean()), fit.unseen
            samples.append(Errors(at, fit.errors, fit.doubts, columns, shared, own, misfit, *rest))
    del processes
    if not fits:
        return None
    priors = counts.new_tensor([fit.variances.prior for fit in fits.values()]).clamp_min(1e-300)
    prior = float(priors.log().quantile(0.5).exp())
    if found.scales.names and not given.noise:
        with suppress(torch.linalg.LinAlgError):  # the outputs' own estimates err wide
            fits, prior = _jointly(found, fits, units, given.prior or prior, not given.prior)
    shift = math.floor(100 * min(fit.shift for fit in fits.values())) / 100
    table = counts.new_tensor([fit.at_shift(shift) for fit in fits.values()]).clamp_min(1e-300)
    measured = torch.tensor(list(fits), device="cpu")
    # Other outputs are taken to be overfitted by as much as the typical one of these.
    squares = (residuals.where(~(sizes >= limits), math.nan).square() * weights).nanmean(0)
    squares = squares.nan_to_num()
    squares = squares.clamp_min(1e-12 * table[:, 2].min())[:, None]
    variances = squares * (table[:, 1:] / squares[measured]).median(0).values
    variances[measured] = table[:, 1:]
    noise, error, typical = variances.T

    least = NEAREST * (4 * error).index_copy_(0, measured, table[:, 2]).maximum(noises).sqrt()
    beyond = sizes >= limits.maximum(least)
    inside, wild = residuals.isfinite() & ~beyond, beyond.any(0)
    # Where the sample has no outlier, the rest of the data may reach further than it does.
    unseen = growth * counts / residuals.isfinite().sum(0).clamp_min(1)
    largest = (residuals.abs() * factors).where(inside, 0).amax(0)
    limits = limits.where(wild, 2 * unseen.clamp_min(1) ** (1 / 3) * largest.maximum(least))
    kept = inside.sum(0)
    spreads = weighted_variance(labels.where(inside, math.nan), weights) * (1 - 1 / kept)
    spreads = spreads.sqrt().nan_to_num()
    estimates = OutputEstimates(
        shape=found.shape,
        prior_variance=prior,
        noise=(noise * units).tolist(),
        error=(error * units).tolist(),
        residual=(squares[:, 0] * units).tolist(),
        typical=(typical * units).tolist(),
        resolved=(_LEAST_RIDGE * prior * levels * units).tolist(),
        counts=counts.tolist(),
        labels=max(found.taken),
        totals=(growth * counts).tolist(),
        head=head,
        shift=shift,
        dependent=any(fit.dependent for fit in fits.values()),
        limits=limits.maximum(least).where(widths > 0, math.inf).tolist(),
        has_outliers=bool(wild.any()),
        spreads=spreads.tolist(),
        bulks=bulks.nan_to_num().tolist(),
        scatter=[units.tolist(), fixed.tolist()] if weighted else None,
    )
    return estimates, samples
