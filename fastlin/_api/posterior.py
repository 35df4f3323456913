"""A fitted posterior: predicting with it, calibrating it, saving it and loading it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

import torch
from torch import nn

from .._data import Batch, Batches, Conventions, check_ahead, check_columns
from .._forms import Form, Moments
from .._likelihood import (
    Likelihood,
    OutputRange,
    OutputScales,
    TaskLikelihood,
    check_unused_labels,
    likelihood_of,
)
from .._model import Columns, Readout, Selector, check_fingerprint, device_of, fingerprint, locked
from .._operators import DatasetJacobian
from .._planner import Linearizer, Workload
from .._runtime.arguments import one_of
from .._runtime.errors import FastlinError, warn
from .._runtime.files import PathLike, check_type
from .._runtime.ranks import Ranks
from .._solvers import Report
from . import calibration, files, updating
from .calibration import Metric
from .collector import Collector
from .files import Header
from .input_gradients import attach
from .prediction import Prediction
from .quick import QuickPath
from .serving import module_of

R = TypeVar("R")


class Posterior:
    """A linearised network's posterior. `fit` and `load` make it.

    It refers to the model without copying it, so the model must keep the weights it was fitted at.
    If it was fitted or loaded with a `group`, every rank must make the same calls on it.
    Threads may share it: their calls take turns with the model.

    It reads all the weights at its first use, and again after any sign of change. It refuses
    weights that differ, and works again once they are restored. To see optimisers' steps, it
    registers a global hook on them. Quantised, sparse, scripted and extra state is read in full at
    every call. The model's code, and buffers that are not persistent, are never checked.

    Attributes:
        report: Figures from the fit.
    """

    def __init__(
        self,
        model: nn.Module,
        form: Form,
        scales: OutputScales,
        header: Header,
        report: Report,
        readout: Readout,
        memory: float | str | None = None,
        progress: bool = True,
    ) -> None:
        self.report, self._model, self._form, self._header = report, model, form, header
        self._scales, self._readout = scales, readout
        self._conventions = Conventions.of(model, readout.output)
        self._memory, self._progress = memory, progress
        self._linearizer: Linearizer | None = None
        #: The form that was last moved to the model's device, and that device.
        self._placed: tuple[Form, torch.device] | None = None
        self._quick: QuickPath | None = None

    def __repr__(self) -> str:
        size = f"{self._form.shard.samples} samples of {self._form.n_params:,} parameters"
        return f"Posterior({self._header.task}, {size})"

    @property
    def prior_std(self) -> float:
        """The prior's standard deviation: as given or chosen, and then as calibrated.

        Where each output has its own, this is their root mean square. So is `noise_std`.
        """
        return self._form.scales.prior_std * self._scales.mean_gain

    @property
    def noise_std(self) -> float:
        """The noise's standard deviation: as given or chosen, and then as calibrated."""
        return self._form.scales.noise_std * self._scales.mean_noise

    def _likelihood(self) -> TaskLikelihood:
        """A new one, for the data of one call."""
        likelihood = likelihood_of(self._header.task, self._header.class_axis)
        likelihood.scales, likelihood.conventions = self._scales, self._conventions
        if (kind := self._header.output_kind) is not None:
            likelihood.range = OutputRange.known(kind)
        return likelihood

    def predict(
        self, inputs: Any, *, batch_size: int | None = None, keep_samples: bool | None = None
    ) -> Prediction:
        """The posterior at `inputs`, on the model's device.

        If `inputs` are tensors that require grad, the result can be differentiated, once, with
        respect to them, `covariance` included. That runs the model again through plain autograd,
        and is refused for a model with a custom `autograd.Function`.

        After `Sketch`, a variance is free of sampling error if the parameters are a last linear
        layer with nothing after it, or if an example has at most 32 logits or 256 regression
        outputs. With more logits, as (N, C), that holds for the 8 largest. With many positions, as
        in text or segmentation, it holds for all if that is little work, and otherwise for none.
        Where examples depend on each other, it takes at most 512 backward passes, or little work,
        for a batch. The other variances come from the samples, and `explain` then says so.

        It is quickest for one tensor or array, no longer than a batch, through a last `nn.Linear`
        of up to 512 features.

        Args:
            inputs: In any form that `fit` takes for its data. Labels are not used.
            batch_size: For tensors, arrays or a Dataset. Left out, it is the fit's; but tensors go
                through in one piece if a trial shows that splitting them would change the output.
            keep_samples: If False, each batch is reduced to its summaries as it goes by, and the
                result has no `samples` or `covariance`. Left out, that happens past 1 GB of
                samples, or half of `memory`. The exact covariance is kept with the samples up to
                8,192 outputs and 128 MB, or if True up to 32,768 outputs.
        """
        if keep_samples not in (None, True, False):
            raise FastlinError(f"keep_samples must be True, False or None, not {keep_samples!r}.")
        if torch._C._are_functorch_transforms_active():
            raise FastlinError(
                "torch.func cannot transform predict. Use autograd, or a last layer's module()."
            )
        with locked(self._model):
            linearizer, form, watching = self._bound(), self._form, torch.is_grad_enabled()
            likelihood, lone = self._likelihood(), None
            if batch_size is None and keep_samples is None:
                lone = self._quick_path().lone_batch(inputs, watching)
            if lone is not None and (known := self._quick_path().predicted(lone, linearizer)):
                return Prediction(known, form, likelihood)
            batches = self._batches(inputs, batch_size)
            attaching = watching and batches.whole is not None and _require_grad(batches.whole)
            if attaching and form.shard.ranks.size > 1:
                raise FastlinError(
                    "A prediction over several ranks cannot be differentiated. Detach the inputs, "
                    "or load the posterior without a group."
                )

            def collect(J: DatasetJacobian[Likelihood], workload: Workload) -> Moments:
                keep = attaching or keep_samples
                collector = Collector(form, likelihood, keep, batches.count, workload.budget)
                for block in J.blocks(workload, title="predicting"):
                    batch, jacobian = block.batch, block.jacobian
                    assert batch is not None
                    check_unused_labels(batch, jacobian.output)
                    if lone is not None and (quick := self._quick_path().moments(jacobian)):
                        return quick
                    if watching and not attaching and batch.number == 0 and _require_grad(batch):
                        warn(
                            "these batches require grad, but a prediction can be differentiated "
                            "only with respect to tensors that are passed whole."
                        )
                    collector.add(jacobian, likelihood.real(batch, jacobian))
                    del block, jacobian
                return collector.joined()

            moments = self._over(batches, batch_size is None, collect)
            if moments.sampled is not None:
                remark = "some are from the samples, since a row for each output costs too much"
                linearizer.log.add("Variances", remark)
        if attaching:
            moments = attach(moments, batches, linearizer, self._header.fingerprint, form)
        return Prediction(moments, form, likelihood)

    def calibrate(
        self, data: Any, metric: Metric = "nll", *, batch_size: int | None = None
    ) -> "Posterior":
        """Tune the posterior in place, from one pass over held-out data. Returns the posterior.

        It sets the scale of the variance, and for a regression each output's noise. After `Exact`
        or `Sketch`, the mean and the shape of the variance follow the new noise; other solvers'
        samples are only scaled.

        A classifier's scale is tuned for `probs`, and stops at a mean logit variance of 0.01. In a
        regression, a scale moves only as far as the labels demand, and lowering the prior takes the
        most evidence, since it narrows the intervals far from the data. Examples that repeat
        training ones, label and all, are left out; if nearly all do, the scales can only rise. The
        mean is never left worse than the network's output by two standard errors, or by 18% in
        RMSE.

        Past 16 million outputs, or 400,000 in a regression by `Exact` or `Sketch`, a random part of
        each batch may stand for it.

        Args:
            data: Labelled validation data, in any form that `fit` takes.
            metric: "nll", the negative log likelihood; "lppd", its negative; or "ece", the
                expected calibration error, of intervals or of the top class's probability.
            batch_size: As for `predict`.
        """
        if self._form.shard.samples < 2 and not self._form.exact:
            raise FastlinError("One sample has no spread. Fit with samples=2 or more.")
        one_of("metric", metric, get_args(Metric))
        with locked(self._model):
            self._bound()
            batches = self._batches(data, batch_size)
            check_ahead(batches, targets=True)
            tune = partial(
                calibration.calibrate, self._form, self._likelihood(), self._header.examples, metric
            )
            self._form, self._scales, words = self._over(batches, batch_size is None, tune)
            self._header = self._header._replace(calibration=words)
        return self

    def update(self, data: Any, *, batch_size: int | None = None) -> "Posterior":
        """Add training data in place, as a refit at the same scales would. Returns the posterior.

        The network's weights stay as they are. If it fails, the posterior is left as it was. Only
        `Exact` and `Sketch` can do it.

        Calibrated scales are kept. Of `report`, only `residuals` changes. Empty data is an error.

        New rows are held as a low-rank correction, and are decomposed with the rest when they pass
        1/32 of the rank, or when a regression is calibrated. Every update decomposes if there is
        almost no noise, or if `Exact` truncates. The old posterior is held, outside `memory`, until
        the new one is ready. The result differs from a refit in these ways:

        - A sketch narrows as the rows grow, but never widens. If the data outgrow it, a scale that
          was left out moves, with one warning.
        - An `Exact` that fastlin chose becomes a `Sketch` once it is larger than one. One that was
          given refuses an update past `memory`.
        - Directions that `rank` or `tolerance` dropped stay lost, with one warning.
        - A sketched last layer refuses an example that has only some of its labels.

        Args:
            data: The new data alone, in any form that `fit` takes.
            batch_size: For tensors, arrays or a Dataset. Left out, it is the fit's.
        """
        with locked(self._model):
            updating.update(self, data, batch_size)
        return self

    def module(self) -> nn.Module:
        """A module that takes the model's own arguments, and returns a named tuple.

        That has `mean` and `variance`, and then `predictive_variance` in a regression, or `probs`
        where the outputs are logits. For a last layer the module is plain tensor operations, which
        torch can compile and export. Otherwise it runs `predict`; its own `explain()` says which.

        It holds a copy of the model, and the posterior as it is now. Later changes to either, by
        training, `calibrate` or `update`, do not reach it.

        The plain module moves with `.to()`, differentiates in its inputs, and compiles with
        `fullgraph=True`. Its layer may be linear or convolutional, tied, or several in parallel,
        but a large one whose classes do not share their rows may go through `predict`. The first
        call down each path is compared with `predict`; export sees no values, so call the module
        once beforehand. An exported file returns a plain tuple.

        The module does not split batches or check for NaN. If its own weights are changed, as by
        `load_state_dict`, then calling, moving or exporting it is an error. Edits through `.data`,
        or after compiling, go unnoticed.
        """
        if self._form.shard.ranks.size > 1:
            raise FastlinError(
                "A posterior over several ranks has no module. Save it, and load it with no group."
            )
        if self._form.shard.samples < 2 and not self._form.exact:
            raise FastlinError("One sample has no spread. Fit with samples=2 or more.")
        with locked(self._model):
            linearizer = self._bound()
            check_fingerprint(self._model, self._header.fingerprint)  # it is copied whole anyway
            return module_of(self, linearizer)

    def _on(self, model: Any) -> "Posterior":
        """The same posterior for a copy of the model, in any dtype; or for None, with no model."""
        other = copy.copy(self)
        other._model, other._memory, other._progress = model, None, False
        other._linearizer = other._quick = None
        if model is not None:
            other._header = self._header._replace(fingerprint=fingerprint(model))
        return other

    def explain(self) -> str:
        """Which schedules, solver and kernels ran, and why: for the fit, and for any prediction."""
        text = self._header.explanation
        if self._header.calibration:
            text += f"\n{'Calibrated':<12}{self._header.calibration}"
        if self._linearizer is None:
            return text
        return f"{text}\n\nIn prediction\n{self._linearizer.explain()}"

    def save(self, path: PathLike) -> None:
        """Write the posterior, without the model, to a safetensors file that `load` reads.

        Over several ranks, the first gathers the samples in main memory, or in a temporary file if
        memory is short, and writes the one file.
        """
        with locked(self._model):
            held = self._form, self._scales, self._header
        files.save(path, *held, self.report)

    def _quick_path(self) -> QuickPath:
        """The one for the present form, once the posterior is `_bound`."""
        assert self._linearizer is not None
        if self._quick is None or self._quick.form is not self._form:
            budget = self._linearizer.workload(1, 1).budget
            self._quick = QuickPath(self._form, self._header, self._conventions, budget)
        return self._quick

    def _batches(self, data: Any, batch_size: int | None) -> Batches:
        check_columns(data, self._header.columns or [])
        batches = Batches(data, batch_size, self._header.batch_size, conventions=self._conventions)
        linearizer = self._linearizer or self._bound()
        batches.limit_logits(linearizer.adapter.device, linearizer.workload(1, 1).budget)
        return batches

    def _bound(self) -> Linearizer:
        """The linearizer for the model as it is now, with the form moved to its device."""
        model, header, ranks = self._model, self._header, self._form.shard.ranks
        if self._linearizer is not None:
            if ranks.size > 1 or not self._linearizer.is_untouched(header.fingerprint):
                self._linearizer.refresh(header.fingerprint)
        else:
            weights, _ = ranks.run_each(lambda: check_fingerprint(model, header.fingerprint))
            self._header = header._replace(fingerprint=weights)
            if (columns := Columns(model, header.parameters)).names != header.parameters:
                raise FastlinError(
                    "The model does not have the parameters that this posterior was fitted for, "
                    f"such as {header.parameters[0]!r}. Pass the model itself, not a wrapper or a "
                    "part of it."
                )
            dtype = getattr(torch, header.dtype)
            self._linearizer = Linearizer(model, columns, dtype, self._memory, ranks, self._readout)
            self._linearizer.head_only = header.head_only
            self._linearizer.trust(weights)
        form, device = self._form, self._linearizer.adapter.device
        if self._placed is None or self._placed[0] is not form or self._placed[1] != device:
            with torch.inference_mode(False):
                self._form = form.to(device)
            self._placed = self._form, device
        return self._linearizer

    def _over(
        self,
        batches: Batches,
        may_keep_whole: bool,
        use: Callable[[DatasetJacobian[Likelihood], Workload], R],
    ) -> R:
        """Run `use` on the Jacobian of `batches`, for its result."""
        linearizer, form, shard = self._linearizer, self._form, self._form.shard
        assert linearizer is not None
        batches.spare_global_generator()
        batches.share(ranks := shard.ranks)
        if ranks.size > 1:
            ranks.assert_same({"data": batches.identity(), "batch size": may_keep_whole})
        workload = form.planned(linearizer.workload(1, 1))
        if shard.by_columns:  # half of the budget is for the rows that arrive
            workload = replace(workload, purpose="rows", budget=workload.budget // 2)

        def work() -> R:
            if may_keep_whole and batches.whole and (batches.count or 0) > 1:
                if not all(
                    ranks.all_gather_object(linearizer.adapter.splits(batches.whole.inputs))
                ):
                    batches.keep_whole()
            progress = self._progress and batches.count != 1
            J = DatasetJacobian(linearizer, batches, Likelihood(), shard=shard, progress=progress)
            return use(J, workload)

        return linearizer.run(work, batches)


def _require_grad(batch: Batch) -> bool:
    return any(tensor.requires_grad for tensor in batch.inputs.tensors())


def load(
    path: PathLike,
    model: nn.Module,
    *,
    output: Selector | None = None,
    noise_std: Callable[[Any], torch.Tensor] | None = None,
    group: Any = None,
) -> Posterior:
    """Read what `Posterior.save` wrote. `model` must have the weights it was fitted at.

    Functions are not saved, so pass `output` and `noise_std` again if `fit` had functions for them.
    With a torch.distributed `group`, each rank keeps its share, however many ranks saved it.
    Every rank reads the whole file, to verify it.
    """
    check_type(path)
    with locked(model):
        device = device_of(model)
        form, scales, header, report = files.load(path, device, Ranks(group, device))
        readout = Readout.described(header.readout or {}, output, noise_std)
        posterior = Posterior(model, form, scales, header, report, readout)
        posterior._bound()
    return posterior
