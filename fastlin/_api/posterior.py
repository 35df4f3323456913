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
    """A linearised network's posterior over its weights, as returned by `fit` and `load`.

    The model is not copied, so it must keep the weights that the posterior was fitted at.
    If it was fitted or loaded with a `group`, every rank must make the same calls on it.
    Otherwise, ranks share only a call whose data has a `DistributedSampler`.
    Threads may share it: their calls take turns with the model.

    The weights are checked at first use, and after any sign of change. If they differ, calls raise
    `FastlinError` until they are restored. To notice training, fastlin registers a global hook on
    optimiser steps. Quantised, sparse, scripted and extra state is read in full at
    every call. The model's code, and buffers that are not persistent, are never checked.

    Attributes:
        report: The fit's time, peak memory, passes, steps and residuals.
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
        """The prior's standard deviation: as given or chosen, and then as calibrated.

        Where each output has its own, this is their root mean square. So is `noise_std`.
        """
        return self._predictor.form.scales.prior_std * self._predictor.likelihood.scales.mean_gain

    @property
    def noise_std(self) -> float:
        """The noise's standard deviation: as given or chosen, and then as calibrated.

        It is for an example of weight 1. Where each has its own, it is their root mean square.
        """
        return self._predictor.form.scales.noise_std * self._predictor.likelihood.scales.mean_noise

    @property
    def temperature(self) -> float:
        """What a classifier's logits are divided by, to give probabilities. 1 until `calibrate`."""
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
        """Return a `Prediction` at `inputs`, on the model's device.

        If `inputs` are tensors that require grad, the result can be differentiated, once, with
        respect to them, `covariance` included. That runs the model again through plain autograd,
        and is refused for a model with a custom `autograd.Function`.

        With `Exact`, variances have no sampling error. Nor do they with `Sketch`, for a last linear
        layer or up to 32 logits or 256 regression outputs per example. Beyond that, some are
        estimated from draws, 95% of them within a factor of 1.5, and `explain()` says so.

        Args:
            inputs: In any form that `fit` takes for its data. Labels are not used, and weights
                only set the noise in `predictive_variance` and `interval`. A loader with a
                `DistributedSampler` gives every rank all the results, in the data set's order.
            batch_size: For tensors, arrays or a Dataset. Left out, it is chosen from the model and
                `memory`. Tensors go through in one piece if a trial shows that splitting them
                would change the output.
            keep_samples: If False, each batch is reduced to its summaries as it goes by, and the
                result has no `samples` or `covariance`. Left out, that may happen past 1 GB of
                samples, or half of `memory`. The exact covariance is kept for at least 8,192
                outputs that take up to 128 MB, or if True for 32,768 outputs.
        """
        inputs = self._predictor.bound.intake(inputs, "predict")
        with self._going_on("predict", inputs):
            return self._predictor.predict(inputs, batch_size, keep_samples)

    def calibrate(
        self, data: Any, metric: Metric = "nll", *, batch_size: int | None = None
    ) -> "Posterior":
        """Tune the posterior in place, from one pass over held-out data. Returns the posterior.

        A classifier gets a `temperature` and a scale for its variance, which are tuned together for
        `probs`. On this data they score as well as the best temperature alone, to within 0.0001.
        But n labels move the temperature by at most a factor of 1 + n / 4, and never sharpen the
        network until it expects under half a mistake among them. The mean variance of a logit stops
        at 0.01, unless that would cost more than the 0.0001.

        A regression gets the scale of the variance and each output's noise, and from 20 examples
        on, conformal intervals: see `Prediction.interval`. After `Exact` or `Sketch`, the mean and
        the shape of the variance follow the new noise; other solvers' samples are only scaled.
        A scale moves only as far as the labels demand, and lowering `prior_std` takes the most
        evidence, since it narrows the intervals far from the data. A few wild labels do not move
        the scales. Copies of training examples are ignored; if nearly all are copies, the scales
        can only rise. The mean's error never ends above the network's by two standard errors, or by
        18% in RMSE.

        With a function as `task`, one factor on the covariance is tuned, for the labels' predictive
        log likelihood. It multiplies the squares of `prior_std` and of `noise_std`, which was 1.

        Each call starts from the fit, so an earlier calibration has no effect.

        Past 16 million outputs, or 400,000 in a regression by `Exact` or `Sketch`, only a random
        subset of each batch may be used.

        Args:
            data: Labelled validation data, in any form that `fit` takes.
            metric: "nll", the negative log likelihood; "lppd", its negative; or "ece", the
                expected calibration error, of intervals or of the top class's probability.
            batch_size: For tensors, arrays or a Dataset. Left out, it is chosen as in `predict`.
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
        """Add training data in place, as a refit at the same scales would. Returns the posterior.

        The network's weights stay as they are. If it fails, the posterior is left as it was. Only
        posteriors from `Exact` and `Sketch` can be updated.

        What `calibrate` found is kept. Of `report`, only `residuals` changes.
        Empty data is an error.

        New rows are held as a low-rank correction, and are decomposed with the rest when they pass
        1/32 of the rank, or when a regression is calibrated. Every update decomposes if there is
        almost no noise, or if `Exact` truncates. The old posterior is held, outside `memory`, until
        the new one is ready. The result differs from a refit in these ways:

        - If a regression's mean kept only part of its move, the new labels move it in full from
          where it is. After a fit that chose a scale from 100 labels or more, new outliers
          are left out with a warning: a few stray ones where the posterior is sure, if the data
          can be read twice, and any that are 30 of the labels' standard deviations off.
        - A sketch narrows as the rows grow, but never widens. If the data outgrow it, its
          variance errs wide, with one warning.
        - If fastlin chose `Exact`, it switches to `Sketch` once that is smaller. If you chose it,
          an update that exceeds `memory` is an error.
        - Directions that `rank` or `tolerance` dropped stay lost, with one warning.
        - A sketched last layer refuses an example that has only some of its labels.

        Args:
            data: The new data alone, in any form that `fit` takes.
            batch_size: For tensors, arrays or a Dataset. Left out, it is the fit's.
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
        """Return a new posterior, from another descent on the rows that this one's fit kept.

        Fit with `SGD(width=..., keep_rows=True)` first. The model does not run, and the data is not
        read again: the result is that of a fit at the same width, on the data as it was then. It
        starts from the same draws of the prior, is not calibrated, and can itself be rerun.

        The rows, and a reference to the data, are held until the last of these posteriors is
        dropped. They are not saved, pickled or copied.

        Args:
            lr: The learning rate. Left out, this posterior's if it was given, or else it is found.
            momentum: Left out, this posterior's.
            epochs: Left out, this posterior's.
        """
        given = {"lr": lr, "momentum": momentum, "epochs": epochs}
        changes = {name: value for name, value in given.items() if value is not None}
        with locked(self._predictor.bound.model):
            return Posterior(*rerunning.rerun(self._predictor, self._record, self._kept, changes))

    def module(self) -> nn.Module:
        """Return an `nn.Module` that takes the model's arguments, and returns a named tuple.

        The tuple has `mean` and `variance`, and `predictive_variance` in a regression, or `probs`
        where the outputs are logits. Named outputs give a dict of such tuples, through `predict`.
        For one output's last layer, the module is plain tensor operations, which torch can compile
        and export. Otherwise it runs `predict`; its own `explain()` says which.
        With a function as `task` it runs `predict`, and gives `probs`, or else `predictive_mean`
        and `predictive_variance`.

        The module holds a copy of the model and of the posterior. Later training, `calibrate` or
        `update` does not change it.

        The plain module moves with `.to()`, differentiates in its inputs, and compiles with
        `fullgraph=True`. Its layer may be linear or convolutional, tied, or several in parallel,
        but a large one whose classes do not share their rows may go through `predict`. The first
        call down each path is compared with `predict`; export sees no values, so call the module
        once beforehand. An exported file returns a plain tuple.

        The module does not split batches or check for NaN. If its own weights are changed, as by
        `load_state_dict`, then calling, moving or exporting it is an error. Edits through `.data`,
        or after compiling, go unnoticed.
        """
        return PosteriorModule.of(self._predictor)

    def explain(self) -> str:
        """Which schedules, solver and kernels ran, and why: for the fit, and for any prediction."""
        text, since = self._record.explanation, self._predictor.bound.explain()
        if self._record.calibration:
            text += f"\n{'Calibrated':<12}{self._record.calibration}"
        if (likelihood := self._predictor.likelihood).scales.names and likelihood.has_targets:
            each = named.noise_in_words(likelihood.scales, self._predictor.form.scales.noise_std)
            text += f"\n{'Noise':<12}{each}"
        return f"{text}\n\nIn prediction\n{since}" if since else text

    def save(self, path: PathLike) -> None:
        """Write the posterior, without the model, to a safetensors file that `load` reads.

        Over several ranks, the first gathers the samples in main memory, or in a temporary file if
        memory is short, and writes the one file.
        """
        with locked(self._predictor.bound.model):
            held = self._predictor, self._record, self.report
        files.save(path, *held)


def predictor_of(posterior: Posterior) -> Predictor:
    """Return what `posterior` predicts with at present. It is the integrations' only way in."""
    if not isinstance(posterior, Posterior):
        raise FastlinError(f"Pass what fastlin.fit returned, not a {type(posterior).__name__}.")
    return posterior._predictor  # noqa: SLF001
