"""Gathering a prediction batch by batch, within the memory that it may take.

A batch is held as its projected rows while those are few. After that it is reduced to its samples
and variances, and once those are many, to summaries.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._data import Batch, NamedParts, name_of
from .._forms import Factor, Form
from .._jacobian import Jacobian
from .._jacobian.rows import RowBuffer
from .._likelihood import (
    FunctionTask,
    Link,
    OutputRange,
    TaskLikelihood,
    check_noise,
    check_unused_labels,
)
from .._runtime.errors import FastlinError, warn
from .._runtime.memory import require_free
from .._runtime.ranks import Ranks
from . import label_roots
from .joined import joined
from .moments import Moments, RowMoments, by_positions, moments_of
from .named import ByName

#: Unless samples are asked for, the most bytes of them that are kept; and the most bytes of rows.
#: Rows may take four times as much where their samples would be almost as large.
_MOST_SAMPLES, _MOST_ROWS = 1 << 30, 1 << 28
#: Whatever the budget, rows are kept for the covariance of this many outputs, in this many bytes.
_JOINT_OUTPUTS, _JOINT_BYTES = 8192, 1 << 27
#: Or of this many outputs, if samples are asked for. A covariance of more takes over 4 GB.
_JOINT_ASKED = 1 << 15


class Collector:
    """The moments of this rank's batches so far."""

    def __init__(
        self,
        form: Form,
        likelihood: TaskLikelihood,
        keep: bool | None,
        count: int | None,
        budget: int,
        ranks: Ranks,
    ) -> None:
        """`keep` is `predict`'s `keep_samples`. The `ranks` divide `count` batches, if known."""
        self._form, self._likelihood, self._keep = form, likelihood, keep
        self._count, self._budget, self._ranks = count or 1, budget, ranks
        self._parts: list[Moments] = []
        self._sizes: list[Tensor] = []
        self._store = RowBuffer()
        #: Each batch's, if the outputs have names.
        self._layouts: list[NamedParts] = []
        #: The outputs so far, and the bytes of their samples and of their rows, on all the ranks.
        self._outputs = self._sample_bytes = self._row_bytes = 0
        self._holds_rows, self._brief = keep is not False, keep is False
        #: Whether the samples are too many to hold, though rows may still give them.
        self._many = False
        #: What the outputs are, for a posterior that does not know.
        self._range = OutputRange() if likelihood.output_kind is None else None

    def add(self, batch: Batch, jacobian: Jacobian) -> None:
        form, likelihood, output = self._form, self._likelihood, jacobian.output
        copies, layout = self._ranks.size, jacobian.info.layout
        if layout is not None:
            self._layouts.append(layout)
        elif not isinstance(likelihood, FunctionTask):  # whose labels have a shape of their own
            check_unused_labels(batch, output)
        if output.ndim <= (likelihood.class_axis or 0):
            raise FastlinError(
                f"The model's output has shape {tuple(output.shape)}, with fewer axes than in the "
                "fit. Put examples along the first axis; for one example x, pass x[None]."
            )
        if self._range is not None and not likelihood.has_targets:
            self._range.add(output, jacobian.info.ending)
        self._outputs += output.numel() * copies
        self._sample_bytes += form.shard.samples * output.nbytes * copies
        # The last batch may be short, so the others tell what is to come.
        ahead = max(1, (self._count - 1) / (len(self._parts) + 1) / copies)
        expected = self._sample_bytes * (1 if self._parts else ahead)
        many = self._many = self._keep is None and expected > min(_MOST_SAMPLES, self._budget // 2)
        if many and not self._brief and not (self._holds_rows and form.projects(jacobian)):
            self._reduce(brief=True)
        room, real = self._room(ahead, many), likelihood.real(batch, jacobian)
        if grouping := label_roots.few_together(likelihood, output):
            part = _with_mask(label_roots.with_roots(form, jacobian, grouping, room), real)
            part = self._summarised(part) if self._brief else part
        elif self._brief:
            part = self._summary(jacobian, real)
        else:
            part = _with_mask(moments_of(form, jacobian, room), real)
        if likelihood.has_targets:
            part.noise = likelihood.scales.on(layout).own_noise(
                batch.inputs, output, jacobian.noise, batch
            )
            if jacobian.noise is not None:
                check_noise(jacobian.noise, batch.name)
        sizes = part.sizes()  # on a CPU the output has been checked already
        self._sizes.append(sizes if output.is_cpu else sizes + 0 * output.abs().amax())
        if ahead > 1 and not self._parts:
            each = 3 if self._brief or isinstance(part, RowMoments) else 1 + form.shard.samples
            needed = 2 * (self._count - 1) * each * output.nbytes  # it is held twice to be joined
            require_free(needed, output.device, "This prediction", "Predict fewer inputs at a time")
        self._parts.append(part)
        if isinstance(part, RowMoments):
            self._row_bytes += (nbytes := part.rows.nbytes * copies)
            if not self._holds_rows or nbytes > room:
                self._reduce(brief=many)
            elif self._count > copies and output.is_cpu and (term := part.rows.features):
                term.features = self._stored(term.features, room / nbytes)

    def _stored(self, features: Tensor, most: float) -> Tensor:
        """A copy of a last layer's `features`, in a block for `most` batches like it at most.

        One block can have huge pages. Faulting in small ones takes as long as a narrow network.
        """
        if not self._parts[1:]:
            self._store.batches = int(min(math.ceil(self._count / self._ranks.size), most))
        shape = len(features), features.shape[1]
        return self._store.take(shape, features.dtype, features.device).copy_(features)

    def _room(self, ahead: float, many: bool) -> float:
        """The bytes of rows that may still be kept."""
        if not self._holds_rows:
            return 0
        # Giving up rows means computing their samples, which is only worth a good saving.
        samples = 0 if many else self._sample_bytes * ahead
        most: float = min(max(_MOST_ROWS, 2 * samples), 4 * _MOST_ROWS, self._budget // 4)
        if self._keep and self._outputs <= _JOINT_ASKED:
            most = math.inf
        elif not many and self._outputs * ahead <= _JOINT_OUTPUTS:
            most = max(most, _JOINT_BYTES / ahead)
        return most - self._row_bytes

    def _reduce(self, *, brief: bool) -> None:
        """Give up the rows that are held, and if `brief` the samples too."""
        # Unless the policy changes, the earlier batches have been reduced already.
        start = 0 if self._holds_rows or brief > self._brief else len(self._parts) - 1
        self._holds_rows, self._brief = False, self._brief or brief
        self._store = RowBuffer()
        for at in range(start, len(self._parts)):
            part = self._parts[at]
            self._parts[at] = self._summarised(part) if self._brief else part.settled(False)

    def _link(self, output: Tensor) -> Link | None:
        try:
            return self._likelihood.link(output.shape)
        except FastlinError:  # it is raised again for whoever asks for probabilities
            return None

    def _summarised(self, part: Moments) -> Moments:
        return part.summarised(self._link(part.output))

    def _summary(self, jacobian: Jacobian, real: Tensor | None) -> Moments:
        """A batch's summaries, found a few positions at a time if that spares memory."""
        form, output = self._form, jacobian.output
        link, alone = self._link(output), form.shard.ranks.size == 1
        pieces = (
            by_positions(jacobian, form.shard.samples, link) if alone and not form.exact else None
        )
        if pieces is None:
            return _with_mask(moments_of(form, jacobian), real).summarised(link)
        whole = joined([moments_of(form, piece).summarised(link) for piece in pieces])
        shaped = partial(tree_map_only, Tensor, lambda t: t.unflatten(0, output.shape[:-1]))
        return _with_mask(Moments(**shaped(vars(whole))), real)

    def finish(self, places: list[int] | None) -> tuple[Moments | ByName, TaskLikelihood]:
        """Return the whole prediction, on every rank, and the likelihood that goes with it.

        `places` are those of the examples, in the order in which they came, if that was another.
        """
        parts, sizes, ranks, likelihood = self._parts, self._sizes, self._ranks, self._likelihood
        if ranks.size > 1:
            parts, sizes = self._gathered()
        layouts = self._every_layout() if likelihood.scales.names else None
        for number, part in enumerate(() if layouts else parts):
            if part.output.ndim != (first := parts[0].output).ndim:
                raise FastlinError(
                    f"Batch {number} gave an output of shape {tuple(part.output.shape)}, which "
                    f"cannot be joined to the first batch's {tuple(first.shape)}. Predict them "
                    "apart."
                )
        _check(sizes, places)
        if self._range is not None:
            likelihood = replace(likelihood, output_kind=self._range.kind(ranks))
        whole = ByName(parts, layouts, places) if layouts else joined(parts, places)
        if not self._keep:
            whole.most_joint, whole.many = 0 if self._many else _JOINT_OUTPUTS, self._many
            whole.link = self._link(whole.output) if self._many else None
        return whole, likelihood

    def _every_layout(self) -> list[NamedParts]:
        return list(
            map(NamedParts.described, self._ranks.interleaved(list(map(tuple, self._layouts))))
        )

    def _gathered(self) -> tuple[list[Moments], list[Tensor]]:
        """Every rank's batches in order, each computed by the rank that ran it."""
        state = [self._brief or self._many, self._holds_rows, self._outputs]
        states = self._ranks.all_gather_object(state)
        brief, holds_rows, outputs = zip(*states, strict=True)
        total = sum(outputs) // self._ranks.size
        # A factor is written out to be sent, and may be far larger than the rows that it is from.
        subspace, coupled = self._form.subspace, self._form.distribution.couples_classes
        width = subspace.size if coupled else subspace.width
        few = min(_JOINT_OUTPUTS, _JOINT_BYTES // (4 * width))
        joint = all(holds_rows) and total <= (_JOINT_ASKED if self._keep else few)
        own: list[tuple[Any, Tensor]] = []
        for part, sizes in zip(self._parts, self._sizes, strict=True):
            part = self._summarised(part) if any(brief) else part.settled(joint)
            own.append((vars(part) | {"factor": part.factor and tuple(part.factor)}, sizes))
        sent = self._ranks.interleaved(own)
        parts = [Moments(**v | {"factor": v["factor"] and Factor(*v["factor"])}) for v, _ in sent]
        return parts, [sizes for _, sizes in sent]


def _with_mask(part: Moments, real: Tensor | None) -> Moments:
    part.real = real
    return part


def _check(sizes: list[Tensor], places: list[int] | None) -> None:
    """Raise unless every batch's `Moments.sizes` are finite, and warn if some are zero."""
    every = torch.cat(sizes) if sizes[1:] else sizes[0]
    least, most = (
        every.tolist() * 2 if every.numel() == 1 else torch.stack(every.aminmax()).tolist()
    )
    if not math.isfinite(most):
        number = [bool(one.isfinite().all()) for one in sizes].index(False)
        bad = places and sorted(places[at] for at in (~every.isfinite()).nonzero()[:, 0].tolist())
        raise FastlinError(
            f"The model's output or its gradient is NaN or infinite on {name_of(number, bad)}. "
            "Check that batch's inputs."
        )
    if least == 0 < most:
        warn(
            f"{int((every == 0).sum())} of these outputs do not depend on the chosen parameters, "
            "so they have no variance. If the model has several heads, name all in `params`; "
            "if it ends in a sigmoid or the like, which has saturated, leave that off."
        )
