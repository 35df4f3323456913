"""Gathering a prediction batch by batch, with its samples only while they are few."""

import torch
from torch import Tensor

from . import _memory
from ._errors import FastlinError, warn
from ._fitted import Fitted
from ._outputs import Outputs
from ._task import softmax_axis

#: Unless they are asked for, samples are kept up to this many bytes.
_MOST_SAMPLES = 1 << 30
#: Likewise the factor of an exact covariance, in bytes and in outputs.
_MOST_FACTOR, _MOST_JOINT = 1 << 27, 8192
#: Even when asked for: a covariance of more outputs takes over 4 GB.
_MOST_JOINT_ASKED = 1 << 15


class Collector:
    def __init__(self, fitted: Fitted, keep: bool | None, count: int | None, room: int) -> None:
        """`count` is the number of batches, if it is known."""
        self._fitted, self._keep, self._count = fitted, keep, count
        self._limit = min(_MOST_SAMPLES, room // 2)
        self._parts: list[Outputs] = []
        self._sound: list[Tensor] = []
        self._fixed: list[Tensor] = []
        self._sample_bytes = self._factor_bytes = self._entries = 0
        self._thin = keep is False
        self._jointly = keep is not False

    def jointly(self, entries: int) -> bool:
        """Whether the next batch, with this many outputs, should have its covariance's factor."""
        self._entries += entries
        large = self._entries > _MOST_JOINT or self._factor_bytes > _MOST_FACTOR or self._thin
        if self._jointly and (self._entries > _MOST_JOINT_ASKED if self._keep else large):
            self._jointly = False
            for part in self._parts:
                part.factor = None
        return self._jointly

    def add(self, part: Outputs) -> None:
        output, deviations = part.output, part.deviations
        assert deviations is not None
        self._check_shape(output)
        self._sound.append(part.sound())
        spread = deviations if part.variance is None else part.variance[None]
        self._fixed.append((spread == 0).all(0).reshape(len(output), -1).all(1))
        self._sample_bytes += deviations.nbytes
        self._factor_bytes += part.factor.rows.nbytes if part.factor else 0
        first, others = not self._parts, max(1, (self._count or 1) - 1)
        expected = self._sample_bytes * (others if first else 1)
        if self._keep is None and not self._thin and expected > self._limit:
            self._thin, self._parts = True, [self._thinned(held) for held in self._parts]
        if first:
            joint = self._keep and others * output.numel() <= _MOST_JOINT_ASKED
            kept = self._sample_bytes + (self._factor_bytes if joint else 0)
            self._require(
                others * (output.nbytes + (2 * output.nbytes if self._thin else kept)), part
            )
        self._parts.append(self._thinned(part) if self._thin else part)

    def _thinned(self, part: Outputs) -> Outputs:
        try:
            axis = softmax_axis(self._fitted.task, part.output.shape, self._fitted.class_axis)
        except FastlinError:  # it is raised again for whoever asks for probabilities
            return part.thinned(False, None)
        return part.thinned(True, axis)

    def _require(self, size: int, part: Outputs) -> None:
        """Twice over: batch by batch, and joined."""
        remedy = "Predict fewer inputs at a time"
        _memory.require_free(2 * size, part.output.device, "This prediction", remedy)

    def _check_shape(self, output: Tensor) -> None:
        if output.ndim <= (self._fitted.class_axis or 0):
            raise FastlinError(
                f"The model's output has shape {tuple(output.shape)}, with fewer axes than in the "
                "fit. Put examples along the first axis; for one example x, pass x[None]."
            )
        if self._parts and output.shape[1:] != (first := self._parts[0].output.shape)[1:]:
            raise FastlinError(
                f"Batch {len(self._parts)} gave an output of shape {tuple(output.shape)}, which "
                f"cannot be joined to the first batch's {tuple(first)}. Pad the inputs to one "
                "size, or predict one batch at a time."
            )

    def joined(self) -> Outputs:
        if False in (sound := torch.stack(self._sound).tolist()):
            raise FastlinError(
                "The model's output or its gradient is NaN or infinite on batch "
                f"{sound.index(False)}. Check that batch's inputs."
            )
        if (fixed := torch.cat(self._fixed)).any() and not fixed.all():
            warn(
                f"{int(fixed.sum())} of these outputs do not depend on the chosen parameters, so "
                "they have no variance. If the model has several heads, name all in `params`."
            )
        return Outputs.join(self._parts)
