"""A fitted posterior: predicting with it, saving it and loading it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import _files, _memory
from . import _kernels as kernels
from ._data import Batch, Batches, prefetched
from ._errors import FastlinError, warn
from ._input_gradients import attach
from ._jacobian import Linearizer, RowBuffer
from ._model import Columns, Subject, detached, fingerprint
from ._prediction import Prediction
from ._report import Report
from ._settings import integer
from ._solvers import watched
from ._task import Task, check_labels, class_axis


@dataclass(frozen=True)
class Fitted:
    """What a posterior knows besides its offsets and its report. It is saved as it is."""

    task: Task
    parameters: list[str]
    dtype: str
    prior_std: float
    seed: int
    batch_size: int
    class_axis: int | None
    fingerprint: str
    explanation: str


class Posterior:
    """Samples of a linearised network's posterior. `fit` and `load` make it.

    It refers to the model without copying it, so the model must keep the weights it was fitted at.

    Attributes:
        report: Figures from the fit.
    """

    def __init__(
        self,
        model: nn.Module,
        offsets: Tensor,
        fitted: Fitted,
        report: Report,
        memory: float | str | None,
        progress: bool,
    ) -> None:
        self.report = report
        self._model, self._offsets, self._fitted = model, offsets, fitted
        self._memory, self._progress = memory, progress
        self._linearizer: Linearizer | None = None
        self._bound_to: object = None

    def __repr__(self) -> str:
        samples, width = self._offsets.shape
        return f"Posterior({self._fitted.task}, {samples} samples of {width:,} parameters)"

    def predict(self, inputs: Any, *, batch_size: int | None = None) -> Prediction:
        """Samples of the outputs at `inputs`, on the model's device.

        If `inputs` are tensors that require grad, the result can be differentiated, once, with
        respect to them. That runs the model again through plain autograd, which is far slower.

        Args:
            inputs: In any form that `fit` takes for its data. Labels are not used.
            batch_size: For tensors, arrays or a Dataset. Left out, it is the fit's; but tensors go
                through in one piece if a trial shows that splitting them would change the output.
        """
        linearizer = self._bound()
        size = None if batch_size is None else integer("batch_size", batch_size)
        batches = Batches(inputs, size, self._fitted.batch_size)

        parts = self._parts(linearizer, batches, size is None)
        with detached(self._offsets.device):
            output, deviations = torch.cat(parts[0]), torch.cat(parts[1], 1)
        if not deviations.isfinite().all() or not output.isfinite().all():
            sound = [bool((f + d).isfinite().all()) for f, d in zip(*parts, strict=True)]
            raise FastlinError(
                "The model's output or its gradient is NaN or infinite on batch "
                f"{sound.index(False)}. Check that batch's inputs."
            )
        fixed = (deviations == 0).all(0).reshape(len(output), -1).all(1)
        if fixed.any() and not fixed.all():
            warn(
                f"{int(fixed.sum())} of these outputs do not depend on the chosen parameters, so "
                "they have no variance. If the model has several heads, name all in `params`."
            )
        if output.ndim <= (self._fitted.class_axis or 0):
            raise FastlinError(
                f"The model's output has shape {tuple(output.shape)}, with fewer axes than in the "
                "fit. Put examples along the first axis; for one example x, pass x[None]."
            )
        if batches.whole and _wants_gradients(batches.whole):
            output, deviations = attach(
                output, deviations, batches, lambda: (self._bound(), self._offsets)
            )
        axis = class_axis(output.shape, None) or self._fitted.class_axis
        return Prediction(output, deviations, self._fitted.task, axis, linearizer.notes.normalised)

    def _parts(
        self, linearizer: Linearizer, batches: Batches, may_keep_whole: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each batch's output, and each sample's deviation from it."""
        loses_gradients = torch.is_grad_enabled() and batches.whole is None
        device = self._offsets.device

        def work() -> tuple[list[Tensor], list[Tensor]]:
            if may_keep_whole and batches.whole and batches.count != 1:
                if not linearizer.subject.splits(batches.whole.inputs):
                    batches.keep_whole()
            outputs, deviations, buffer = [], [], RowBuffer()
            moved = prefetched(batches, device)
            for batch in watched(moved, batches.count, "predicting", self._progress):
                buffer.rewind()
                jacobian = linearizer(batch, products=1, buffer=buffer)
                outputs.append(jacobian.output)
                check_labels(batch, jacobian.output)
                _check_joinable(batch, outputs[-1], outputs[0])
                if batch.number == 0:
                    self._require_room(outputs[0].nbytes * max(1, (batches.count or 1) - 1))
                    if loses_gradients and any(t.requires_grad for t in batch.inputs.tensors()):
                        warn(
                            "these batches require grad, but a prediction can be differentiated "
                            "only with respect to tensors that are passed whole."
                        )
                deviations.append(jacobian.jvp(self._offsets).view(-1, *jacobian.output.shape))
                del jacobian
            return outputs, deviations

        with kernels.logged(linearizer.notes.kernels):
            return linearizer.run(work, batches)

    def _require_room(self, output_bytes: int) -> None:
        """For the samples twice over: batch by batch, and joined."""
        needed = 2 * (len(self._offsets) + 1) * output_bytes
        if needed > _memory.WORTH_CHECKING:
            room = _memory.available(self._offsets.device)
            _memory.require(needed, room, "This prediction", "Predict fewer inputs at a time")

    def explain(self) -> str:
        """Which schedules, solver and kernels ran, and why: for the fit, and for any prediction."""
        if self._linearizer is None:
            return self._fitted.explanation
        predicting = self._linearizer.notes.text(self._offsets.device)
        return f"{self._fitted.explanation}\n\nIn prediction\n{predicting}"

    def save(self, path: _files.PathLike) -> None:
        """Write the samples, without the model, to a safetensors file. `fastlin.load` reads it."""
        report = dataclasses.asdict(self.report)
        series = {name: torch.tensor(report.pop(name), dtype=torch.float64) for name in _SERIES}
        header = {"fitted": dataclasses.asdict(self._fitted), "report": report}
        _files.write(path, "posterior", header, {"offsets": self._offsets, **series})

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
            with torch.inference_mode(False):
                self._offsets = self._offsets.to(subject.device)
            room = _memory.budget(self._memory, subject.device)
            self._linearizer = Linearizer(subject, names, len(self._offsets), room)
            self._bound_to = identity
        return self._linearizer


_SERIES = ("residuals", "step_seconds")


def _wants_gradients(batch: Batch) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in batch.inputs.tensors())


def _check_joinable(batch: Batch, output: Tensor, first: Tensor) -> None:
    if output.shape[1:] != first.shape[1:]:
        raise FastlinError(
            f"Batch {batch.number} gave an output of shape {tuple(output.shape)}, which cannot be "
            f"joined to the first batch's {tuple(first.shape)}. Pad the inputs to one size, or "
            "predict one batch at a time."
        )


def load(path: _files.PathLike, model: nn.Module) -> Posterior:
    """Read what `Posterior.save` wrote. `model` must have the weights it was fitted at."""
    header, tensors = _files.read(path, "posterior")
    device = Subject.device_of(model)
    series: dict[str, Any] = {name: tuple(tensors[name].tolist()) for name in _SERIES}
    saved = tensors["offsets"]
    _memory.require(
        saved.nbytes, _memory.available(device), f"The posterior in {path}", "Free some memory"
    )
    with torch.inference_mode(False):
        offsets = _memory.allocate(tuple(saved.shape), saved.dtype, device, zero=False).copy_(saved)
    posterior = Posterior(
        model, offsets, Fitted(**header["fitted"]), Report(**header["report"], **series), None, True
    )
    posterior._bound()
    return posterior
