"""A fitted posterior: predicting with it, calibrating it, saving it and loading it."""

from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from . import _storage
from ._binding import Binding, Visits
from ._calibration import Calibrator, Metric
from ._collector import Collector
from ._data import Batch, Batches, check_ahead
from ._errors import FastlinError, warn
from ._files import PathLike, check_type
from ._fitted import Parts
from ._input_gradients import attach
from ._jacobian import Linearizer
from ._model import Subject, detached
from ._outputs import Outputs
from ._prediction import Prediction
from ._ranks import Team
from ._task import check_labels


class Posterior:
    """A linearised network's posterior. `fit` and `load` make it.

    It refers to the model without copying it, so the model must keep the weights it was fitted at.
    If it was fitted or loaded with a `group`, every rank must make the same calls on it.

    Attributes:
        report: Figures from the fit.
    """

    def __init__(
        self, model: nn.Module, parts: Parts, memory: float | str | None, progress: bool
    ) -> None:
        self.report = parts.report
        self._offsets, self._shard, self._width, self._spectrum, self._fitted, _ = parts
        self._binding = Binding(model, parts, memory, progress)

    def __repr__(self) -> str:
        size = f"{self._shard.samples} samples of {self._width:,} parameters"
        return f"Posterior({self._fitted.task}, {size})"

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
        parts, fitted, watching = self._parts(), self._fitted, torch.is_grad_enabled()
        attaching = watching and batches.whole is not None and _require_grad(batches.whole)
        if attaching and self._shard.team.size > 1:
            raise FastlinError(
                "A prediction over several ranks cannot be differentiated. Detach the inputs, or "
                "load the posterior without a group."
            )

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
                collector.add(Outputs.at(jacobian, parts, jointly))
                del jacobian
            return collector

        collector = self._binding.visit(batches, batch_size is None, "predicting", collect)
        with detached(self._offsets.device):
            outputs = collector.joined()
        if attaching:

            def bound() -> tuple[Linearizer, Tensor]:
                linearizer = self._bound()
                return linearizer, parts.offsets.to(linearizer.subject.device)

            outputs = attach(outputs, batches, bound, parts.spectrum, fitted)
        return Prediction(outputs, self._shard.samples, fitted, linearizer.notes.normalised)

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
        if self._shard.samples < 2 and self._spectrum is None:
            raise FastlinError("One sample has no spread. Fit with samples=2 or more.")
        linearizer, batches = self._bound(), self._batches(data, batch_size)
        calibrator = Calibrator(self._parts(), metric, batches.count)
        check_ahead(batches, targets=True)

        def measure(visits: Visits) -> list[list[Tensor]]:
            return list(starmap(calibrator.measure, visits))

        seen = self._binding.visit(batches, batch_size is None, "calibrating", measure)
        if linearizer.notes.normalised and self._fitted.task != "regression":
            raise FastlinError(
                "The model ends in a softmax or a sigmoid, and calibration needs logits. Fit the "
                "model without that step."
            )
        with detached(self._offsets.device):
            fitted, offsets = calibrator.tuned(seen), self._offsets
            if self._spectrum is not None:
                offsets, first = torch.empty_like(offsets), self._shard.rows.start
                self._spectrum.draw(offsets, fitted.seed, fitted.prior_std, fitted.ridge, first)
        self._offsets, self._fitted = offsets, fitted
        return self

    def _batches(self, data: Any, batch_size: int | None) -> Batches:
        return Batches(data, batch_size, self._fitted.batch_size)

    def explain(self) -> str:
        """Which schedules, solver and kernels ran, and why: for the fit, and for any prediction."""
        text = self._fitted.explanation
        if self._fitted.calibration:
            text += f"\n{'Calibrated':<12}{self._fitted.calibration}"
        if (linearizer := self._binding.linearizer) is None:
            return text
        return f"{text}\n\nIn prediction\n{linearizer.notes.text(self._offsets.device)}"

    def save(self, path: PathLike) -> None:
        """Write the posterior, without the model, to a safetensors file that `load` reads."""
        _storage.save(path, self._parts())

    def _parts(self) -> Parts:
        held = self._offsets, self._shard, self._width, self._spectrum, self._fitted
        return Parts(*held, self.report)

    def _bound(self) -> Linearizer:
        """The model's linearizer, with the tensors moved to wherever the model now is."""
        linearizer = self._binding.bind()
        with torch.inference_mode(False):
            self._offsets = self._offsets.to(linearizer.subject.device)
            if self._spectrum is not None:
                self._spectrum.basis = self._spectrum.basis.to(linearizer.subject.device)
        return linearizer


def _require_grad(batch: Batch) -> bool:
    return any(tensor.requires_grad for tensor in batch.inputs.tensors())


def load(path: PathLike, model: nn.Module, *, group: Any = None) -> Posterior:
    """Read what `Posterior.save` wrote. `model` must have the weights it was fitted at.

    With a torch.distributed `group`, each rank keeps its share, however many ranks saved it.
    """
    check_type(path)
    device = Subject.device_of(model)
    posterior = Posterior(model, _storage.load(path, device, Team(group, device)), None, True)
    posterior._bound()
    return posterior
