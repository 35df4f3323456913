"""A regression's scales without held-out data, from the whole network's kernel on a sample.

A network that fits its training data leaves no residual to tell its noise by. But its linearisation
about zero weights has the targets t = y - f + J theta, and how well those can be predicted from one
another does not depend on how far the training went.

Their mean has a flat prior. The rows are factored or else sketched, and those that repeat others,
label and all, are dropped. One eigendecomposition then gives the evidence of t, and its
leave-one-out errors, at every ridge. The noise is the larger of their two estimates, and at least
the fit's own residual. The prior is the evidence's, though leave-one-out may double its variance.

With more data than the sample, the error is extrapolated as a power of the number of labels, from
the sample and its quarters. Up to eight outputs have a kernel each.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._jacobian import Jacobian, pairing
from .._likelihood import scale_shape
from .._operators import Block
from .._planner import Workload
from .._runtime.errors import bad_gradient
from .._runtime.log import eigh
from .._runtime.memory import require
from .state import TaskJacobian

#: The most labels of one output in the sample, and the fewest that a large model is cut down to.
_MOST_LABELS, _FEWEST_LABELS = 1024, 256
#: The sample's examples times the parameters, beyond which there are fewer.
_MOST_ENTRIES = 1 << 33
#: The fewest labels from which the scales are estimated.
_TOO_FEW = 4
#: The outputs that have a kernel of their own, and the backward passes for them all.
_MEASURED, _SWEEPS = 8, 64
#: Multiply-adds in all the rows, beyond which there are fewer.
_MOST_WORK = 2e12
_WIDTH = 8192
#: The most outputs of an example for which factors are used, since each takes a backward pass.
_MOST_PAIRED = 16
#: The ridges that are tried, as multiples of the mean eigenvalue.
_RIDGES = 10 ** torch.arange(-8, 2.01, 1 / 32, dtype=torch.float64, device="cpu")
_LEAST_RIDGE = 1e-10
#: Rows whose squared distance is below this share of their square are those of one input.
_SAME = 1e-11
#: The noise's variance is at least the residual's, or this share of the leave-one-out error.
_LEAST_SHARE = 0.1
#: Leave-one-out may raise the prior's variance by this factor. More lets the mean swing too far.
_MOST_RAISED = 2.0
#: The prior explains at least this share of the labels' variance, even if they look like noise.
_LEAST_SIGNAL = 0.25


class OutputEstimates(NamedTuple):
    """Variances for each output, in the `shape` that they broadcast from."""

    shape: tuple[int, ...]
    prior_variance: float
    noise: list[float]
    #: The mean square error on new data, which the noise is a part of.
    error: list[float]
    #: The harmonic mean of the leave-one-out variances, averaged over the outputs.
    typical: float
    #: The least noise at which an output's rows do not drown the others' in rounding.
    resolved: list[float]
    #: The labels behind each output's estimate, and those in the largest kernel.
    counts: list[float]
    labels: int
    #: Whether the parameters are a last layer's and no more.
    head: bool


class _Fit(NamedTuple):
    prior: float
    noise: float
    error: float
    #: The harmonic mean of the variances of labels that are left out.
    typical: float


def sample_size(n_params: int) -> int:
    """How many examples to estimate from."""
    return min(_MOST_LABELS, max(_FEWEST_LABELS, _MOST_ENTRIES // n_params))


def _fit(kernel: Tensor, targets: Tensor) -> _Fit:
    """The larger of the evidence's variances and leave-one-out's.

    Either alone is far too small on some data that the other gets right.
    """
    # The labels' mean has a flat prior: its direction is made the last eigenvector, and dropped.
    means = kernel.mean(0)
    centred = kernel - means - means[:, None] + means.mean()
    values, vectors = eigh(centred.add_(2 * centred.trace() / len(kernel)))
    values, vectors, targets = values[:-1], vectors[:, :-1], targets - targets.mean()
    ridges = _RIDGES * values.clamp_min_(0).mean().clamp_min(1e-100)
    inverses, coordinates = 1 / (values + ridges[:, None]), targets @ vectors
    priors = (inverses @ coordinates.square() / len(values)).clamp_min(1e-300)
    evident = (priors.log() - inverses.log().mean(1)).argmin()
    weights, precisions = (inverses * coordinates) @ vectors.T, inverses @ vectors.square_().T
    errors = weights / precisions
    left_out = (weights * errors).mean(1).clamp_min(1e-300)
    predictive = (left_out.log() - precisions.log().mean(1)).argmin()
    noise = max((priors * ridges)[evident], (left_out * ridges)[predictive])
    prior = left_out[predictive].clamp(priors[evident], _MOST_RAISED * priors[evident])
    error = max(
        errors[evident].square().mean(), priors[evident] * precisions[evident].reciprocal().mean()
    )
    return _Fit(
        float(prior),
        float(noise),
        float(error),
        float(priors[evident] / precisions[evident].mean()),
    )


def _distinct(kernel: Tensor, residuals: Tensor) -> Tensor:
    """Which rows do not repeat an earlier one, label and all. Repeats would look noiseless.

    Where the same input often has another label, those that agree do so by chance, and are kept.
    """
    squares = kernel.diagonal()
    same = (squares + squares[:, None] - 2 * kernel <= _SAME * squares).tril_(-1)
    agree = (
        residuals - residuals[:, None]
    ).abs() <= 1e-3 * residuals.square().mean().sqrt() + 1e-6 * residuals.abs().max()
    if (same & agree).sum() < 0.75 * same.sum():
        return squares > 0
    return ~(same & agree).any(1) & (squares > 0)


def _extrapolated(kernel: Tensor, targets: Tensor, growth: float, residual: float) -> _Fit | None:
    """One output's scales, for `growth` times as many labels as these.

    `targets` (M, 3) has each row's residual, its t and its label.
    """
    if len(kernel) < _TOO_FEW:
        return None
    if not (kernel.isfinite().all() and targets.isfinite().all()):
        raise bad_gradient("the data")
    kept = _distinct(kernel, targets[:, 0]).nonzero()[:, 0]
    varies = len(kept) >= _TOO_FEW and (kernel[kept, kept[0]] != kernel[kept[0], kept[0]]).any()
    if not (varies and targets[kept, 1].var() > 0):
        return None
    prior, noise, error, typical = _fit(kernel[kept[:, None], kept], targets[kept, 1])
    prior = max(
        prior, _LEAST_SIGNAL * float(targets[kept, 2].var() / kernel.diagonal()[kept].mean())
    )
    noise = max(noise, min(residual, _LEAST_SHARE * error))
    if growth > 1.05 and len(kept) >= 16 * _TOO_FEW:
        # The error falls as a power of the labels, though not below what training has left.
        quarters = (kept[start::4] for start in range(4))
        fewer = sum(_fit(kernel[at[:, None], at], targets[at, 1]).error for at in quarters) / 4
        decay = min(1.0, error / fewer) ** math.log(growth, 4) if fewer else 1.0
        error = max(error * decay, min(residual, error**2 / max(residual, 1e-300)))
        noise = min(noise, error)
    return _Fit(prior, noise, max(error, noise), min(error, typical))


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
        self.measured = torch.randperm(outputs, generator=self._generator, device="cpu")[:_MEASURED]
        self._theta = J.trained_weights()
        affordable = _MOST_WORK / len(self.measured) / (1 if paired else first.work_per_sketch)
        # A kernel is held about six times over, in float64.
        most = int(min(_MOST_LABELS, max(_FEWEST_LABELS, affordable), (budget / 96) ** 0.5))
        width = budget // (2 * J.dtype.itemsize * len(self.measured) * most)
        self._matrix = None if paired else J.sketch_matrix(min(_WIDTH, max(256, width)), seed)
        labels = sum(
            b.required_labels("Regression").numel() if b.masked is None else int((~b.masked).sum())
            for b in J.batches.at_hand()
        )
        self._share = min(1.0, most * outputs / labels)
        self.taken = [0] * len(self.measured)
        self._rows: list[list[Any]] = [[] for _ in self.measured]
        self.targets: list[list[Tensor]] = [[] for _ in self.measured]
        #: For each output, its labels and the sum of their squared residuals.
        self.sums = torch.zeros(2, outputs, dtype=torch.float64, device="cpu")

    def add(self, block: Block) -> None:
        jacobian, output, residual = block.jacobian, block.jacobian.output, block.target
        assert residual is not None
        which = torch.arange(self.sums.shape[1], device="cpu").view(self.shape)
        which = which.expand(output.shape).flatten()
        observed = (
            torch.ones_like(which).bool()
            if block.observed is None
            else block.observed.flatten().cpu()
        )
        about_zero, labels = residual + jacobian.jvp(self._theta)[0], residual + output.flatten()
        targets = torch.stack((residual, about_zero, labels), 1).cpu().double()
        self.sums.index_add_(1, which, torch.stack((observed.double(), targets[:, 0].square())))
        for at, chosen in enumerate(self.measured):
            own = (observed & (which == chosen)).view(len(output), -1)
            due = math.ceil(self._share * float(self.sums[0, chosen])) - self.taken[at]
            if count := min(due, int(own.sum())):
                entries, rows = self._some(jacobian, own, count)
                self.taken[at] += len(entries)
                self._rows[at].append(rows)
                self.targets[at].append(targets[entries])

    def kernel(self, at: int) -> Tensor:
        """The dot products of one measured output's rows, in float64 on the CPU."""
        if self._matrix is None:
            rows = pairing.joined(self._rows[at], self._widest)
            return pairing.cross(rows, rows).cpu()
        kernel = torch.zeros(self.taken[at], self.taken[at], dtype=torch.float64, device="cpu")
        for piece in map(Tensor.double, torch.cat(self._rows[at]).split(1024, 1)):
            kernel.addmm_(piece, piece.T)
        return kernel

    def _some(self, jacobian: Jacobian, own: Tensor, count: int) -> tuple[Tensor, Any]:
        """Up to `count` of the entries that are `own` (N, C), over the examples, and their rows."""
        output, matrix = jacobian.output, self._matrix
        sweeps = min(-(-count // int(own.any(1).sum())), _SWEEPS // len(self.measured))
        draws = torch.rand(own.shape, generator=self._generator, device="cpu")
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
        return entries, jacobian.sketch(matrix, units.to(output)).flatten(0, 1)[taken].cpu()


def estimate(
    J: TaskJacobian, workload: Workload, growth: float, seed: int
) -> OutputEstimates | None:
    """The scales by the sample `J`, of data `growth` times as large; None if it is too small."""
    remedy = "Raise `memory`"
    require(2 * J.n_params * J.dtype.itemsize, workload.budget, "A copy of the weights", remedy)
    budget = workload.budget // 2
    workload = replace(workload.less(budget), purpose="sketch", most_sketched=0)
    labels = torch.atleast_1d(J.batches.peek(1)[0].required_labels("Regression"))
    if labels[0].numel() <= _MOST_PAIRED and J.device.type != "mps":
        widest = min(_WIDTH, budget // (16 * min(labels[0].numel(), _MEASURED) * _MOST_LABELS))
        with suppress(pairing.TooLarge):
            paired = replace(workload, purpose="kernel", most_paired=widest)
            return _estimate(J, paired, budget, growth, seed)
    return _estimate(J, workload, budget, growth, seed)


def _estimate(
    J: TaskJacobian, workload: Workload, budget: int, growth: float, seed: int
) -> OutputEstimates | None:
    first = J.first(workload).jacobian
    pairing.require(pairing.work(first), workload.most_paired)
    axis = J.likelihood.axis_of(first.output.shape, None, first.info)
    axis = axis if first.output.ndim > 2 else None
    shape = scale_shape(tuple(first.output.shape), axis)
    if (
        axis is None
        and len({b.required_labels("Regression").shape[1:] for b in J.batches.at_hand()}) > 1
    ):
        shape = ()
    found, head = _Rows(J, first, shape, budget, seed, workload), first.features is not None
    del first
    for block in J.blocks(workload, title="estimating the noise"):
        found.add(block)
        del block
    J.forget()

    counts, residuals = found.sums[0], found.sums[1] / found.sums[0].clamp_min(1)
    fits: dict[int, _Fit] = {}
    levels = torch.zeros_like(counts)
    for place, at in enumerate(found.measured.tolist()):
        if not found.taken[place]:
            continue
        kernel, more = found.kernel(place), growth * float(counts[at]) / found.taken[place]
        levels[at], targets = kernel.diagonal().mean(), torch.cat(found.targets[place])
        if fit := _extrapolated(kernel, targets, more, float(residuals[at])):
            fits[at] = fit
    if not fits:
        return None
    table = residuals.new_tensor(list(fits.values())).clamp_min(1e-300)
    measured = torch.tensor(list(fits), device="cpu")
    # Other outputs are taken to be overfitted by as much as the typical one of these.
    floor = 1e-12 * table[:, 2].min()
    ratios = table[:, 1:] / residuals[measured, None].clamp_min(floor)
    variances = residuals[:, None].clamp_min(floor) * ratios.median(0).values
    variances[measured] = table[:, 1:]
    prior = float(table[:, 0].log().quantile(0.5).exp())
    resolved = (_LEAST_RIDGE * prior * levels).tolist()
    noise, error, _ = variances.T.tolist()
    typical = float(variances[counts > 0, 2].mean())
    return OutputEstimates(
        shape, prior, noise, error, typical, resolved, counts.tolist(), max(found.taken), head
    )
