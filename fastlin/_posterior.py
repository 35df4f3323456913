"""A fitted posterior: predicting with it, calibrating it, saving it and loading it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _kernels as kernels
from . import _memory, _storage
from ._calibration import Calibrator, Metric
from ._collector import Collector
from ._data import Batch, Batches, check_ahead, prefetched
from ._errors import FastlinError, warn
from ._files import PathLike
from ._fitted import Fitted
from ._input_gradients import attach
from ._jacobian import Jacobian, Linearizer, RowBuffer
from ._model import Columns, Subject, detached, fingerprint
from ._outputs import Outputs
from ._prediction import Prediction
from ._report import Report
from ._settings import integer
from ._solvers import Spectrum, watched
from ._task import check_labels

R = TypeVar("R")
Visits = Iterator[tuple[Batch, Jacobian]]


class Posterior:
    """A linearised network's posterior. `fit` and `load` make it.

    It refers to the model without copying it, so the model must keep the weights it was fitted at.

    Attributes:
        report: Figures from the fit.
    """

    def __init__(
        self,
        model: nn.Module,
        offsets: Tensor,
        spectrum: Spectrum | None,
        fitted: Fitted,
        report: Report,
        memory: float | str | None = None,
        progress: bool = True,
    ) -> None:
        self.report = report
        self._model, self._offsets, self._spectrum, self._fitted = model, offsets, spectrum, fitted
        self._samples = len(offsets) - (fitted.centre == "row")
        self._memory, self._progress = memory, progress
        self._linearizer: Linearizer | None = None
        self._bound_to: object = None

    def __repr__(self) -> str:
        width = self._offsets.shape[1]
        return f"Posterior({self._fitted.task}, {self._samples} samples of {width:,} parameters)"

    @property
    def prior_std(self) -> float:
        """As given or chosen, and then as calibrated."""
        return self._fitted.prior_std * self._fitted.scale

    @property
    def noise_std(self) -> float:
        """As given or chosen, and then as calibrated."""
        return self._fitted.noise_std

    def predict(
        self, inputs: Any, *, batch_size: int | None = None, keep_samples: bool | None = None
    ) -> Prediction:
        """The posterior at `inputs`, on the model's device.

        If `inputs` are tensors that require grad, the result can be differentiated, once, with
        respect to them. That runs the model again through plain autograd, which is far slower.

        Args:
            inputs: In any form that `fit` takes for its data. Labels are not used.
            batch_size: For tensors, arrays or a Dataset. Left out, it is the fit's; but tensors go
                through in one piece if a trial shows that splitting them would change the output.
            keep_samples: If False, each batch is reduced to its summaries as it goes by, and the
                result has no `samples` or `covariance`. Left out, that happens past 1 GB of
                samples, or half of `memory`.
        """
        if keep_samples not in (None, True, False):
            raise FastlinError(f"keep_samples must be True, False or None, not {keep_samples!r}.")
        linearizer, batches = self._bound(), self._batches(inputs, batch_size)
        fitted, spectrum, watching = self._fitted, self._spectrum, torch.is_grad_enabled()
        attaching = watching and batches.whole is not None and _require_grad(batches.whole)

        def collect(visits: Visits) -> Collector:
            keep = True if attaching else keep_samples
            collector = Collector(fitted, keep, batches.count, linearizer.room)
            for batch, jacobian in visits:
                check_labels(batch, jacobian.output)
                if watching and not attaching and batch.number == 0 and _require_grad(batch):
                    warn(
                        "these batches require grad, but a prediction can be differentiated "
                        "only with respect to tensors that are passed whole."
                    )
                jointly = not attaching and collector.jointly(jacobian.height)
                collector.add(Outputs.at(jacobian, self._offsets, spectrum, fitted, jointly))
                del jacobian
            return collector

        collector = self._visit(linearizer, batches, batch_size is None, "predicting", collect)
        with detached(self._offsets.device):
            outputs = collector.joined()
        if attaching:
            offsets = self._offsets

            def bound() -> tuple[Linearizer, Tensor]:
                linearizer = self._bound()
                return linearizer, offsets.to(linearizer.subject.device)

            outputs = attach(outputs, batches, bound, spectrum, fitted)
        return Prediction(outputs, self._samples, fitted, linearizer.notes.normalised)

    def calibrate(
        self, data: Any, metric: Metric = "nll", *, batch_size: int | None = None
    ) -> "Posterior":
        """Tune the posterior in place, from one pass over held-out data. Returns the posterior.

        It sets the scale of the variance, and for a regression the noise. After `Exact`, the mean
        and the shape of the variance follow the new noise; other solvers' samples are only scaled.

        Args:
            data: Labelled validation data, in any form that `fit` takes.
            metric: "nll", the negative log likelihood; "lppd", its negative; or "ece", the
                expected calibration error, of intervals or of the top class's probability.
            batch_size: As for `predict`.
        """
        calibrator = Calibrator(self._fitted, self._spectrum, metric)
        if self._samples < 2 and self._spectrum is None:
            raise FastlinError("One sample has no spread. Fit with samples=2 or more.")
        linearizer, batches = self._bound(), self._batches(data, batch_size)
        check_ahead(batches, targets=True)

        def measure(visits: Visits) -> list[list[Tensor]]:
            return list(starmap(partial(calibrator.measure, self._offsets), visits))

        seen = self._visit(linearizer, batches, batch_size is None, "calibrating", measure)
        if linearizer.notes.normalised and self._fitted.task != "regression":
            raise FastlinError(
                "The model ends in a softmax or a sigmoid, and calibration needs logits. Fit the "
                "model without that step."
            )
        with detached(self._offsets.device):
            fitted, offsets = calibrator.tuned(seen), self._offsets
            if self._spectrum is not None:
                offsets = torch.empty_like(offsets)
                self._spectrum.draw(offsets, fitted.seed, fitted.prior_std, fitted.ridge)
        self._offsets, self._fitted = offsets, fitted
        return self

    def _batches(self, data: Any, batch_size: int | None) -> Batches:
        size = None if batch_size is None else integer("batch_size", batch_size)
        return Batches(data, size, self._fitted.batch_size)

    def _visit(
        self,
        linearizer: Linearizer,
        batches: Batches,
        may_keep_whole: bool,
        title: str,
        use: Callable[[Visits], R],
    ) -> R:
        """Give `use` each batch with its Jacobian, which lasts until the next is asked for."""

        def visits() -> Visits:
            buffer, moved = RowBuffer(), prefetched(batches, self._offsets.device)
            for batch in watched(moved, batches.count, title, self._progress):
                buffer.rewind()
                yield batch, linearizer(batch, products=1, buffer=buffer)

        def work() -> R:
            if may_keep_whole and batches.whole and batches.count != 1:
                if not linearizer.subject.splits(batches.whole.inputs):
                    batches.keep_whole()
            return use(visits())

        with kernels.logged(linearizer.notes.kernels):
            return linearizer.run(work, batches)

    def explain(self) -> str:
        """Which schedules, solver and kernels ran, and why: for the fit, and for any prediction."""
        text = self._fitted.explanation
        if self._fitted.calibration:
            text += f"\n{'Calibrated':<12}{self._fitted.calibration}"
        if self._linearizer is None:
            return text
        return f"{text}\n\nIn prediction\n{self._linearizer.notes.text(self._offsets.device)}"

    def save(self, path: PathLike) -> None:
        """Write the posterior, without the model, to a safetensors file that `load` reads."""
        _storage.save(path, self._offsets, self._spectrum, self._fitted, self.report)

    def _bound(self) -> Linearizer:
        """The linearizer for the model as it is now, which may have moved to another device."""
        if fingerprint(self._model) != self._fitted.fingerprint:
            raise FastlinError(
                "The model's weights or buffers are not the ones that this posterior was fitted "
                "around. Restore them, in the same dtype, or fit again."
            )
        identity = [(id(p), p.device) for p in self._model.parameters()]
        if self._linearizer is None or identity != self._bound_to:
            subject = Subject(self._model, getattr(torch, self._fitted.dtype))
            names = self._fitted.parameters
            if Columns(subject.model, names).names != names:
                raise FastlinError(
                    "The model does not have the parameters that this posterior was fitted for, "
                    f"such as {names[0]!r}. Pass the model itself, not a wrapper or a part of it."
                )
            room = _memory.budget(self._memory, subject.device)
            self._linearizer = Linearizer(subject, names, len(self._offsets), room)
            self._bound_to = identity
            with torch.inference_mode(False):
                self._offsets = self._offsets.to(subject.device)
                if self._spectrum is not None:
                    self._spectrum.basis = self._spectrum.basis.to(subject.device)
                    self._linearizer.purpose = "rows"
        return self._linearizer


def _require_grad(batch: Batch) -> bool:
    return any(tensor.requires_grad for tensor in batch.inputs.tensors())


def load(path: PathLike, model: nn.Module) -> Posterior:
    """Read what `Posterior.save` wrote. `model` must have the weights it was fitted at."""
    posterior = Posterior(model, *_storage.load(path, Subject.device_of(model)))
    posterior._bound()
    return posterior
