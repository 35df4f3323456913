"""Gathering a prediction batch by batch, within the memory that it may take."""

from dataclasses import replace

import torch
from torch import Tensor

from .._forms import Form, Moments
from .._jacobian import Jacobian
from .._likelihood import Link, TaskLikelihood, check_noise
from .._runtime.errors import FastlinError, warn
from .._runtime.memory import require_free
from .._runtime.scratch import at_once

#: Unless they are asked for, samples are kept up to this many bytes.
_MOST_SAMPLES = 1 << 30
#: Likewise the factor of an exact covariance, in bytes and in outputs.
_MOST_FACTOR, _MOST_JOINT = 1 << 27, 8192
#: Even when asked for: a covariance of more outputs takes over 4 GB.
_MOST_JOINT_ASKED = 1 << 15


class Collector:
    """A prediction's moments so far, with their samples only while they are few."""

    def __init__(
        self,
        form: Form,
        likelihood: TaskLikelihood,
        keep: bool | None,
        count: int | None,
        budget: int,
    ) -> None:
        """`keep` is `predict`'s `keep_samples`, and `count` the number of batches, if known."""
        self._form, self._likelihood, self._keep, self._count = form, likelihood, keep, count
        self._limit = min(_MOST_SAMPLES, budget // 2)
        self._parts: list[Moments] = []
        self._finite: list[Tensor] = []
        self._constant: list[Tensor] = []
        self._sample_bytes = self._factor_bytes = self._entries = 0
        self._brief = keep is False
        self._jointly = keep is not False

    def _is_joint(self, entries: int) -> bool:
        """Whether the next batch, with this many outputs, should have its covariance's factor."""
        self._entries += entries
        ahead = 1.0
        if self._limit < _MOST_FACTOR:  # too little to hold a factor that will be dropped later
            ahead = max(1, ((self._count or 1) - 1) / (len(self._parts) + 1))
        large = max(self._entries / _MOST_JOINT, self._factor_bytes / _MOST_FACTOR) * ahead > 1
        large |= self._brief
        if self._jointly and (self._entries > _MOST_JOINT_ASKED if self._keep else large):
            self._jointly = False
            for part in self._parts:
                part.factor = None
        return self._jointly

    def add(self, jacobian: Jacobian, real: Tensor | None) -> None:
        """Predict a batch. `real` says which of its positions are not padding."""
        output, first = jacobian.output, not self._parts
        self._check_shape(output)
        if not self._likelihood.has_targets:
            self._likelihood.range.add(output, jacobian.info.ending)
        self._sample_bytes += self._form.shard.samples * output.nbytes
        others = max(1, (self._count or 1) - 1)
        expected = self._sample_bytes * (others if first else 1)
        if self._keep is None and not self._brief and expected > self._limit:
            self._brief = True
            self._parts = [held.summarised(self._link(held.output)) for held in self._parts]

        part = self._moments(jacobian, real, self._is_joint(jacobian.n_rows))
        if self._likelihood.has_targets and jacobian.noise is not None:
            part.noise = jacobian.noise.to(output).view_as(output)
            check_noise(part.noise, len(self._parts))
        self._finite.append(part.is_finite())
        spread = part.deviations if part.variance is None else part.variance[None]
        if spread is not None:
            self._constant.append((spread == 0).all(0).reshape(len(output), -1).all(1))
        self._factor_bytes += part.factor.rows.nbytes if part.factor else 0
        if first:
            joint = self._keep and others * output.numel() <= _MOST_JOINT_ASKED
            kept = self._sample_bytes + (self._factor_bytes if joint else 0)
            size = others * (output.nbytes + (2 * output.nbytes if self._brief else kept))
            remedy = "Predict fewer inputs at a time"  # all is held twice while it is joined
            require_free(2 * size, output.device, "This prediction", remedy)
        self._parts.append(part)

    def _moments(self, jacobian: Jacobian, real: Tensor | None, jointly: bool) -> Moments:
        """Summaries of a last layer's many positions are found a few positions at a time."""
        form, output, term = self._form, jacobian.output, jacobian.features
        link = self._link(output) if self._brief else None
        if self._brief and term and term.positions == 1 and term.classes == output.shape[-1]:
            rows, each = len(term.features), form.shard.samples * term.classes
            step = at_once(
                min(rows, max(1, _MOST_SAMPLES // 16 // each)), each * output.element_size()
            )
            if (
                step < rows
                and form.shard.ranks.size == 1
                and (link is None or link.axis in (None, -1))
            ):
                pieces = jacobian.by_positions(step)
                joined = Moments.join([form.moments(one, False).summarised(link) for one in pieces])
                return replace(joined.shaped(output.shape[:-1]), real=real)
        part = replace(form.moments(jacobian, jointly), real=real)
        return part.summarised(link) if self._brief else part

    def _link(self, output: Tensor) -> Link | None:
        try:
            return self._likelihood.link(output.shape)
        except FastlinError:  # it is raised again for whoever asks for probabilities
            return None

    def _check_shape(self, output: Tensor) -> None:
        if output.ndim <= (self._likelihood.class_axis or 0):
            raise FastlinError(
                f"The model's output has shape {tuple(output.shape)}, with fewer axes than in the "
                "fit. Put examples along the first axis; for one example x, pass x[None]."
            )
        if self._parts and output.ndim != (first := self._parts[0].output).ndim:
            raise FastlinError(
                f"Batch {len(self._parts)} gave an output of shape {tuple(output.shape)}, which "
                f"cannot be joined to the first batch's {tuple(first.shape)}. Predict them apart."
            )

    def joined(self) -> Moments:
        if False in (finite := torch.stack(self._finite).tolist()):
            raise FastlinError(
                "The model's output or its gradient is NaN or infinite on batch "
                f"{finite.index(False)}. Check that batch's inputs."
            )
        if self._constant and (constant := torch.cat(self._constant)).any() and not constant.all():
            warn(
                f"{int(constant.sum())} of these outputs do not depend on the chosen parameters, "
                "so they have no variance. If the model has several heads, name all in `params`; "
                "if it ends in a sigmoid or the like, which has saturated, leave that off."
            )
        return Moments.join(self._parts)
