"""A fitted posterior: predicting with it, calibrating it, saving it and loading it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import nn

from .._likelihood import named
from .._model import locked
from .._predict import Prediction, Predictor
from .._runtime.errors import FastlinError
from .._runtime.files import PathLike
from .._runtime.threads import claim
from .._serving import PosteriorModule
from .._solvers import Report
from .._tuning import Metric, calibrate
from . import files, rerunning, updating
from .files import Record
from .rerunning import Kept
from .torchrun import going_on


class Posterior:
    """A Gaussian posterior over a linearised network's weights, as returned by `fit` and `load`.

    The posterior does not copy the model, so the model must keep the weights that it had in the
    fit. fastlin checks the weights at first use, and after any sign of change. If they differ,
    calls raise `FastlinError` until you restore them. To notice training, fastlin registers a
    global hook on optimiser steps. Every call reads quantised, sparse, scripted and extra state in
    full. The model's code and its non-persistent buffers are never checked.

    Threads may share a posterior, and their calls take turns with the model. If the posterior was
    fitted or loaded with a `group`, every rank must make the same calls on it. Otherwise, the ranks
    share a call only if its data has a `DistributedSampler`.

    Attributes:
        report: Figures from the fit: `seconds`, `step_seconds`, `peak_memory` in bytes, `passes`
            over the data, `steps`, each epoch's `residuals`, and `SGD`'s `lr`.
            `help(posterior.report)` defines each figure.
    """

    _kept: Kept | None = None

    def __init__(
        self, predictor: Predictor, record: Record, report: Report, kept: Kept | None = None
    ) -> None:
        self._predictor, self._record, self.report, self._kept = predictor, record, report, kept

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    def __repr__(self) -> str:
        form, task = self._predictor.form, self._predictor.likelihood.task
        size = f"{form.shard.samples} samples of {form.subspace.n_params:,} parameters"
        return f"Posterior({task}, {size})"

    @property
    def prior_std(self) -> float:
        """The prior's standard deviation, including any change that `calibrate` made.

        If each output has its own prior, this is the root mean square over the outputs.
        """
        return self._predictor.form.scales.prior_std * self._predictor.likelihood.scales.mean_gain

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on a label, including any change by `calibrate`.

        The value is for an example of weight 1. If the noise differs between outputs or examples,
        this is its root mean square.
        """
        return self._predictor.form.scales.noise_std * self._predictor.likelihood.scales.mean_noise

    @property
    def temperature(self) -> float:
        """The number that divides a classifier's logits in `probs`. It is 1 until `calibrate`."""
        return self._predictor.likelihood.temperature

    def _going_on(self, call: str, data: Any) -> AbstractContextManager[None]:
        predictor = self._predictor

        def state() -> object:
            scales = predictor.likelihood.scales.state_dict(), predictor.likelihood.temperature
            return predictor.bound.binding.fingerprint, predictor.form.state_dict(), scales

        return going_on(call, predictor, state, data)

    def predict(
        self, inputs: Any, *, batch_size: int | None = None, keep_samples: bool | None = None
    ) -> Prediction:
        """Return a `Prediction` for `inputs`, on the model's device.

        With `Exact`, variances have no sampling error. With `Sketch`, the same holds for a last
        linear layer, and for up to 32 logits or 256 regression outputs per example. With more
        outputs, some variances are estimated from random draws, and `explain()` says so. Of those
        estimates, 95% are within a factor of 1.5.

        If `inputs` are tensors that require grad, you can differentiate the result once with
        respect to them, including its `covariance`. Differentiating runs the model again through
        plain autograd, and is refused for a model with a custom `autograd.Function`.

        Args:
            inputs: The inputs, in any form that `fit` takes for its data. Labels are not used.
                Examples' weights only set the noise in `predictive_variance` and `interval`. A
                loader with a `DistributedSampler` gives every rank all the results, in the data
                set's order.
            batch_size: The batch size for tensors, arrays or a Dataset. By default it is chosen
                from the model and the fit's `memory`. Tensors are not split if a trial shows that
                splitting them would change the output.
            keep_samples: Whether the result keeps `samples` and `covariance`. If False, only each
                batch's summaries, such as the variance, are kept. By default, the samples may be
                dropped if they would take over 1 GB, or over half of `memory`.

                The exact covariance is kept for at least 8,192 outputs, provided that its factors
                take at most 128 MB. If True, it is kept for up to 32,768 outputs.
        """
        inputs = self._predictor.bound.intake(inputs, "predict")
        with self._going_on("predict", inputs):
            return self._predictor.predict(inputs, batch_size, keep_samples)

    def calibrate(
        self, data: Any, metric: Metric = "nll", *, batch_size: int | None = None
    ) -> "Posterior":
        """Tune the posterior in place from one pass over held-out data, and return the posterior.

        Each call starts again from the fit, so an earlier calibration has no effect.

        **For a classifier**, a `temperature` and a factor on the variance are tuned together to
        improve `probs`. On this data they score as well as the best temperature alone, to within
        0.0001. But n labels can change the temperature by at most a factor of 1 + n / 4. They also
        cannot make the network so confident that it expects under half a mistake among them. A
        logit's mean variance stays at 0.01 or more, unless that would worsen the score by more than
        0.0001.

        **For a regression**, the size of the variance and each output's noise are tuned. With 20 or
        more examples, `Prediction.interval` also becomes conformal. After `Exact` or `Sketch`, the
        mean and the variance are recomputed for the new noise. Other solvers' samples are only
        rescaled. The mean's error never ends up above the network's by two standard errors, or by
        18% in RMSE.

        A regression's prior and noise move only as far as the labels demand, and a few wild labels
        do not move them. Lowering `prior_std` takes the most evidence, since it narrows the
        intervals far from the data. Copies of training examples are ignored. If nearly all the
        examples are copies, the prior and the noise can only rise.

        **With a function as the task**, one factor on the covariance is tuned to maximise the
        labels' predictive log likelihood. The factor multiplies the squares of `prior_std` and
        `noise_std`. Before calibration, such a posterior's `noise_std` is 1.

        If the data has over 16 million outputs, only a random subset of each batch may be used. For
        a regression by `Exact` or `Sketch`, that limit is 400,000 outputs.

        Args:
            data: Labelled data that the model was not trained on, in any form that `fit` takes.
            metric: The score to optimise. "nll" is the negative log likelihood, and "lppd" is the
                log likelihood. "ece" is the expected calibration error of a regression's intervals,
                or of the top class's probability.
            batch_size: The batch size for tensors, arrays or a Dataset. The default is chosen as in
                `predict`.
        """
        with claim({id(self)}), locked(self._predictor.bound.model):
            record, data = self._record, self._predictor.bound.intake(data, "val")
            with self._going_on("calibrate", data):
                examples = record.examples
                predictor, log = calibrate(self._predictor, data, batch_size, metric, examples)
            words = "; ".join(remark for _, remark in reversed(log.remarks))  # the score is last
            choices = record.choices | {"calibration": log.choices()}
            record = record._replace(calibration=words, choices=choices)
            vars(self).update(_predictor=predictor, _record=record)
        return self

    def update(self, data: Any, *, batch_size: int | None = None) -> "Posterior":
        """Add training data to the posterior in place, and return the posterior.

        The result is that of a new fit on all the data, at the same `prior_std` and `noise_std`.
        The network's weights do not change, any calibration is kept, and in `report` only
        `residuals` changes. A failed update leaves the posterior as it was. Only posteriors from
        `Exact` and `Sketch` can be updated.

        A small update, which adds up to an eighth of the data so far, does not repeat a large
        eigendecomposition. A larger update does, and so does calibrating a regression. Every update
        repeats it if there is almost no noise, or if `Exact` drops eigenvectors. The old posterior
        is held until the new one is ready, and does not count against `memory`.

        The result differs from a new fit in these ways:

        - A regression's fit may have limited how far the mean moves toward the labels. The new
          labels move the mean in full, from where the fit left it.
        - If the fit chose the prior or the noise from 100 or more labels, new outliers are left out
          with a warning. An outlier is any label that is off by 30 of the labels' standard
          deviations. If the data can be read twice, a few stray labels at inputs where the
          posterior is sure count as outliers too.
        - After many small updates, the samples have the same distribution but are other draws, and
          a sketch's variance may be up to 0.4% larger.
        - Small updates put off a change of solver or of width, since that costs as much as a fit.
        - A sketch narrows as the data grow, but never widens. If the data outgrow the sketch, the
          variance tends to be too large, and you get one warning.
        - If fastlin chose `Exact`, it switches to `Sketch` once that is smaller. If you chose
          `Exact`, an update that exceeds `memory` is an error.
        - Directions that `rank` or `tolerance` dropped are not recovered, and you get one warning.
        - A sketched last layer refuses an example that has only some of its labels.

        Args:
            data: Only the new data, in any form that `fit` takes. Empty data is an error.
            batch_size: The batch size for tensors, arrays or a Dataset. The default is the fit's.
        """
        # The model may be lent while the data is read, but another update must not come between.
        with claim({id(self)}), locked(self._predictor.bound.model):
            data = self._predictor.bound.intake(data, "train")
            with self._going_on("update", data):
                predictor, record, residual = updating.update(
                    self._predictor, self._record, data, batch_size
                )
            report = replace(self.report, residuals=(residual,))
            # In one step, which Ctrl-C cannot divide.
            vars(self).update(_predictor=predictor, _record=record, report=report)
        return self

    def rerun(
        self, *, lr: float | None = None, momentum: float | None = None, epochs: int | None = None
    ) -> "Posterior":
        """Run `SGD` again with other settings, without the model, and return a new `Posterior`.

        First fit with `SGD(width=..., keep_rows=True)`, which keeps the Jacobian's sketched rows. A
        rerun uses those rows, and does not read the data again. So its result is that of a fit at
        the same width, on the data as it was in the first fit. The new posterior starts from the
        same draws of the prior, is not calibrated, and can itself be rerun.

        The rows, and a reference to the data, are held until the last posterior that shares them is
        deleted. They are not saved, pickled or copied.

        Args:
            lr: The learning rate. The default is this posterior's rate if you gave one. Otherwise a
                rate is found again.
            momentum: The momentum, by default the same as for this posterior.
            epochs: The most passes over the rows, by default the same as for this posterior.
        """
        given = {"lr": lr, "momentum": momentum, "epochs": epochs}
        changes = {name: value for name, value in given.items() if value is not None}
        with locked(self._predictor.bound.model):
            return Posterior(*rerunning.rerun(self._predictor, self._record, self._kept, changes))

    def module(self) -> nn.Module:
        """Return an `nn.Module` that takes the model's arguments, and predicts with error bars.

        The module returns a named tuple of `mean`, `variance` and, in a regression,
        `predictive_variance`. If the outputs are logits, the third field is `probs`. With a
        function as `task`, the tuple has either `probs`, or `predictive_mean` and
        `predictive_variance`. Named outputs give a dict of such tuples.

        The module holds its own copy of the model and the posterior, so later training, `calibrate`
        or `update` does not change it. It does not split batches or check for NaN.

        For a last layer's posterior, the module is plain tensor operations. You can move it with
        `.to()`, differentiate it in its inputs, compile it with `fullgraph=True`, and export it.
        The layer may be linear or convolutional, tied, or several layers in parallel. The first
        call down each path through the model is compared with `predict`. An export cannot make that
        check, so call the module once before you export it. An exported file returns a plain tuple.

        For other parameters, for named outputs, and with a function as `task`, the module calls
        `predict` instead. It may also do so for a large last layer whose classes do not share their
        Jacobian rows. The module's own `explain()` says which way it works.

        If you change the module's own weights, as by `load_state_dict`, then calling, moving or
        exporting it is an error. Edits through `.data`, or after compiling, go unnoticed.
        """
        return PosteriorModule.of(self._predictor)

    def explain(self) -> str:
        """Return text that says which schedules, solver and kernels ran, and why.

        The text covers the fit, and any predictions since.
        """
        text, since = self._record.explanation, self._predictor.bound.explain()
        if self._record.calibration:
            text += f"\n{'Calibrated':<12}{self._record.calibration}"
        if (likelihood := self._predictor.likelihood).scales.names and likelihood.has_targets:
            each = named.noise_in_words(likelihood.scales, self._predictor.form.scales.noise_std)
            text += f"\n{'Noise':<12}{each}"
        return f"{text}\n\nIn prediction\n{since}" if since else text

    def save(self, path: PathLike) -> None:
        """Write the posterior, without the model, to a safetensors file that `load` reads.

        With several ranks, the first rank gathers the samples and writes the one file. It gathers
        them in main memory, or in a temporary file if memory is short.
        """
        with locked(self._predictor.bound.model):
            held = self._predictor, self._record, self.report
        files.save(path, *held)


def predictor_of(posterior: Posterior) -> Predictor:
    """Return what `posterior` predicts with at present. It is the integrations' only way in."""
    if not isinstance(posterior, Posterior):
        raise FastlinError(f"Pass what fastlin.fit returned, not a {type(posterior).__name__}.")
    return posterior._predictor  # noqa: SLF001
