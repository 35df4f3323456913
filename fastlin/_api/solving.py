"""A fit's passes over the data, once its arguments are settled: the scales, and then the solver."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._forms import Form
from .._likelihood import (
    FunctionTask,
    Tally,
    TaskLikelihood,
)
from .._operators import DatasetJacobian
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._runtime.ranks import Shard
from .._solvers import (
    SGD,
    Auto,
    Checkpoint,
    Descents,
    Driver,
    Prior,
    Projection,
    Report,
    Solver,
    large_batches,
)
from .._solvers.scales import noise_moments, weight_moments
from .._solvers.sgd import SGDRun
from .._tuning import head_suffices, trained_names, with_estimates
from .opening import Opened


class Fitted(NamedTuple):
    """A solve's result. The `likelihood` has what the data showed, and `examples` their hashes."""

    linearizer: Linearizer
    form: Form
    likelihood: TaskLikelihood
    examples: Tensor | None
    report: Report
    descents: Descents | None


@dataclass(frozen=True)
class Solving:
    """All that a fit has settled, except which parameters vary."""

    opened: Opened[Any]
    likelihood: TaskLikelihood
    prior: Prior
    solver: Solver | None
    samples: int
    saving: Checkpoint | None
    #: Whether a regression's scales are first estimated from a sample of the data.
    estimates: bool
    progress: bool
    report_of: Callable[[Driver[Form]], Report]

    def by_default(self, model: nn.Module, last_layer: Linearizer) -> Fitted:
        """Fit the last layer; but in a regression, where that is too sure, all that was trained."""
        likelihood, solver, batches = self.likelihood, self.solver, self.opened.batches
        regresses = isinstance(likelihood, FunctionTask) and not likelihood.classifies
        if not (self.estimates or (regresses and not isinstance(solver, SGD))):
            return self.over(last_layer)
        if head_suffices(model, batches.peek(1)[0].labels):
            why = "the last layer, which is nearly the whole network"
            last_layer.log.add("Choice", why, params="last_layer")
            return self.over(last_layer)
        trained = trained_names(model)
        if not trained or (isinstance(solver, Projection) and not batches.repeatable):
            return self.over(last_layer)
        whole = self.opened.linearizer_of(trained)
        whole.adapter.warns_of_hidden, whole.needs_whole_gradient = False, True
        why = "every parameter that was trained; params='last_layer' is quicker"
        whole.log.add("Choice", why, params="trainable")
        try:
            with self.opened.ranks.in_step():
                return self.over(whole, must_estimate=True)
        except FastlinError as error:  # the last layer asks less of a model
            if not batches.can_start_again():
                raise
            fault = str(error)
        fitted = self.over(last_layer)
        last_layer.log.warn(f"only the last layer is used, as the whole network failed. {fault}")
        return fitted

    def over(self, linearizer: Linearizer, must_estimate: bool = False) -> Fitted:
        """Fit the parameters of `linearizer`."""
        likelihood, batches, failure = self.likelihood, self.opened.batches, ""
        if self.estimates:
            likelihood, failure = with_estimates(
                likelihood, linearizer, batches, self.prior, self.opened.readout, self.progress
            )
        if failure and must_estimate:
            raise FastlinError(failure)
        run = partial(linearizer.run, partial(self._solved, linearizer, likelihood), batches)
        # A checkpoint must meet the same batches.
        fitted = run() if self.saving else large_batches.allowing(batches, run)
        if failure and self.prior.noise_std is None:
            linearizer.log.warn(
                "noise_std is only the training residual, which is too small if the network "
                "overfits, so call calibrate or pass noise_std. The whole network gave no "
                f"estimate. {failure}"
            )
        return fitted

    def _solved(self, linearizer: Linearizer, likelihood: TaskLikelihood) -> Fitted:
        batches, ranks = self.opened.batches, self.opened.ranks
        tally, shard = Tally(likelihood, batches), Shard(ranks, self.samples)
        with DatasetJacobian(
            linearizer, batches, likelihood, tally=tally, shard=shard, progress=self.progress
        ) as J:
            workload = linearizer.workload(self.samples, 2)
            run = (self.solver or Auto())._start(J, self.prior, workload, self.saving)
            form = (driver := Driver(run, J, self.saving)).solve()
            descents = run.kept() if isinstance(run, SGDRun) else None
        if likelihood.scales.limits is not None and (wild := tally.outliers.warning(ranks))[0]:
            J.log.warn(wild[1], "Data", outliers=wild[0])
        if batches.is_grown:  # back to the first batch whose shape J has
            batches.resize(batches.usual_size or batches.size)
        found, examples = _as_found(J), tally.labels.keys()
        return Fitted(linearizer, form, found, examples, self.report_of(driver), descents)


def _as_found(J: DatasetJacobian[TaskLikelihood]) -> TaskLikelihood:
    """The likelihood, with what the fit has shown of the outputs' class axis, kind and scales."""
    likelihood, scales, kind = J.likelihood, J.likelihood.scales, "logits"
    axis = likelihood.axis_of(J.output_shape, J.batches.peek(1)[0].labels, J.output_info)
    if J.tally.noise_sums:
        scales = replace(scales, head=noise_moments(J)[0] ** 0.5)
    if (roles := likelihood.conventions.roles).weights is not None:
        scales = replace(scales, plain_weight=1 / weight_moments(J)[1] if roles.of_noise else 1.0)
    unknown = not (likelihood.has_targets or likelihood.output_kind)
    if unknown and (kind := J.tally.range.kind(J.shard.ranks)) != "logits":
        J.log.add("Outputs", f"means and variances are of {kind}, not logits", output_kind=kind)
    return replace(likelihood, class_axis=axis, scales=scales, output_kind=kind)
