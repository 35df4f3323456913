"""The posterior of one batch's outputs: as values, or as rows that give them when they are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._forms import Distribution, Factor, Form
from .._forms.distribution import stacked
from .._forms.form import MOST_LOGITS, affords_sweeps
from .._jacobian import Jacobian
from .._likelihood import Link
from .._model import detached
from .._runtime.memory import require_free
from .._runtime.scratch import at_once, scratch_within
from . import logits

#: Entries of a last layer's sampled logits that are held at once, on the way to their summaries.
_SAMPLED = 1 << 24
#: Where not every class can have its own row, this many of the likeliest do.
_LIKELIEST = 8


class _Sent:
    """What moments keep when they are pickled. A collector sets it for the whole prediction."""

    #: The most outputs whose exact covariance is kept.
    most_joint = 1 << 15
    #: Whether the samples are so `many` that summaries replace them, and the `link` for those.
    many = False
    link: Link | None = None


@dataclass(repr=False, eq=False)
class Moments(_Sent):
    """Samples of outputs (N, ...), as `output` + `shift` + `deviations` (T, N, ...), and summaries.

    The three are held apart, to keep their digits.
    """

    output: Tensor
    samples: int
    #: The mean less the output, or None for zero.
    shift: Tensor | None = None
    #: The samples less the mean, or None if they were not kept.
    deviations: Tensor | None = None
    #: The exact variance, or None if it must be estimated from the deviations.
    variance: Tensor | None = None
    #: A root of the exact covariance, if one was kept.
    factor: Factor | None = None
    #: Or that covariance itself, (1, M, M), in a pickle of moments whose root is far larger.
    joint: Tensor | None = None
    #: Whether an example's outputs are independent; or else their covariance (N, C, C), if known.
    independent: bool = False
    blocks: Tensor | None = None
    #: True where an exact variance would cost too much, and the deviations' mean square is used.
    sampled: Tensor | None = None
    #: The `logits.SUMMARIES`, if the deviations were not kept.
    summaries: dict[str, Tensor] | None = None
    #: The standard deviation that a variance head gives each output.
    noise: Tensor | None = None
    #: Which outputs are not padding, if some may be. It broadcasts to them, with their first axis.
    real: Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds values, and not the posterior that they come from."""
        few = self.output.numel() <= self.most_joint
        joint = self.covariances(self.output.numel()) if few else None
        values = self.summarised(self.link) if self.many else self.settled(few and joint is None)
        values.joint = joint
        return Moments, tuple(vars(values).values())

    def covariances(self, size: int) -> Tensor | None:
        """Return the covariance of each `size` consecutive outputs, or None to use `factor`."""
        if self.joint is None:
            return None
        sets = self.joint.view(len(self.joint[0]) // size, size, -1, size)
        return sets.diagonal(0, 0, 2).movedim(-1, 0).clone(memory_format=torch.contiguous_format)

    def settled(self, factor: bool) -> "Moments":
        """Return the values themselves, with or without the `factor`."""
        names = (field.name for field in fields(Moments))
        return Moments(**{n: getattr(self, n) for n in names if factor or n != "factor"})

    def sizes(self) -> Tensor:
        """Return a number for each example: zero if it has no variance, and NaN if any value is."""
        parts = self.shift, self.variance, self.deviations
        if all(part is None for part in parts):  # one sample, which was not kept
            return self.output.new_ones(len(self.output))
        flat = [
            p.reshape(-1, len(self.output), self.output[0].numel()) for p in parts if p is not None
        ]
        return torch.stack([t.amax((0, 2)).maximum(-t.amin((0, 2))) for t in flat]).amax(0)

    def summarised(self, link: Link | None) -> "Moments":
        """Return summaries in place of the samples; with a `link`, of class probabilities too."""
        variance, kept = self.variance, self.summaries
        if kept is None and self.samples > 1:
            if variance is None and (deviations := self.deviations) is not None:
                variance = deviations.var(0)
            kept = self.over_logits(link, logits.SUMMARIES) if link else {}
        held = {name: getattr(self, name) for name in ("shift", "sampled", "noise", "real")}
        return Moments(self.output, self.samples, variance=variance, summaries=kept or {}, **held)

    def over_logits(self, link: Link, names: Sequence[str]) -> dict[str, Tensor]:
        """Compute the statistics `names`: from the logits' law if it is known, or the samples."""
        if self.summaries is not None:
            return {name: self.summaries[name].clone() for name in names}
        mean = self.output if (shift := self.shift) is None else self.output + shift
        draws, given = logits.standard_draws(mean, self.samples), (link, names, mean, self.real)
        if draws is not None and self.independent and (variance := self.variance) is not None:
            std = variance.clamp_min(1e-37).sqrt().reshape(len(mean), -1)
            return logits.summaries(*given, len(draws), lambda at: draws[:, None] * std[at])
        if draws is not None and (blocks := self.blocks) is not None:
            return logits.summaries(
                *given, len(draws), lambda at: logits.correlated(draws, blocks[at])
            )
        deviations = self.deviations
        assert deviations is not None
        return logits.sampled_summaries(*given, deviations)


def _has_blocks(distribution: Distribution, output: Tensor) -> bool:
    few = output[0].numel() <= MOST_LOGITS
    return few and distribution.draws_logits and not distribution.has_targets


def _when_read(compute: Callable[["RowMoments"], Any]) -> Any:
    """A property that is computed as inside `predict`, whatever modes the reader has set."""

    def read(self: "RowMoments") -> Any:
        with scratch_within(self._budget):
            if not (torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled()):
                return compute(self)  # nothing here requires grad
            with detached(self.output.device):
                return compute(self)

    return property(read)


class RowMoments(Moments):
    """Moments held as projected `rows` and a distribution. Each is computed when it is read."""

    def __init__(self, rows: Jacobian, distribution: Distribution, budget: float) -> None:
        self.rows, self._distribution, self._budget = rows, distribution, budget
        self.output, self.samples = rows.output, distribution.shard.samples
        term = rows.features
        self.independent = term is not None and term.features.shape[0] == rows.output.shape[0]

    def _shaped(self, values: Tensor) -> Tensor:
        return values if values.shape == self.output.shape else values.reshape(self.output.shape)

    @_when_read
    def shift(self) -> Tensor | None:
        shift = self._distribution.shift(self.rows)
        return None if shift is None else self._shaped(shift)

    @_when_read
    def variance(self) -> Tensor:
        return self._shaped(self._distribution.variance(self.rows))

    @_when_read
    def deviations(self) -> Tensor:
        output, remedy = self.output, "Predict fewer inputs at a time"
        require_free(2 * self.samples * output.nbytes, output.device, "Sampling", remedy)
        found = stacked(self._distribution.deviations(self.rows), self.samples)
        return found.view(-1, *output.shape)

    @_when_read
    def factor(self) -> Factor:
        term, output = self.rows.features, self.output
        needed = 4 * (self.rows.nbytes * term.classes if term else self.rows.nbytes)
        require_free(needed, output.device, "This covariance", "Predict fewer inputs at a time")
        return self._distribution.factor(self.rows)

    @_when_read
    def blocks(self) -> Tensor | None:
        if self.rows.features or not _has_blocks(self._distribution, self.output):
            return None
        return self._distribution.blocks(self.rows, self.output[0].numel())

    def covariances(self, size: int, *later: "RowMoments") -> Tensor | None:
        with detached(self.output.device), scratch_within(self._budget):
            return self._distribution.covariances([part.rows for part in (self, *later)], size)

    def sizes(self) -> Tensor:
        norms, examples = self._distribution.row_norms(self.rows), self.output.shape[0]
        return norms if norms.numel() == examples else norms.view(examples, -1).amax(1)

    def over_logits(self, link: Link, names: Sequence[str]) -> dict[str, Tensor]:
        with detached(self.output.device), scratch_within(self._budget):
            if (pieces := by_positions(self.rows, self.samples, link)) is None:
                return super().over_logits(link, names)
            parts = (RowMoments(rows, self._distribution, self._budget) for rows in pieces)
            found = [Moments.over_logits(part, link, names) for part in parts]
            leading = self.output.shape[:-1]
            return {n: torch.cat([one[n] for one in found]).unflatten(0, leading) for n in names}


def by_positions(jacobian: Jacobian, samples: int, link: Link | None) -> Iterator[Jacobian] | None:
    """Divide a last layer's Jacobian by position, if its samples are too many to hold at once."""
    term, output = jacobian.features, jacobian.output
    if not term or term.positions > 1 or term.classes != output.shape[-1]:
        return None
    each = samples * term.classes
    step = at_once(max(1, _SAMPLED // each), each * output.element_size())
    divisible = step < len(term.features) and (link is None or link.axis in (None, -1))
    return jacobian.by_positions(step) if divisible else None


def moments_of(form: Form, jacobian: Jacobian, room: float = 0) -> Moments:
    """Return the posterior of a batch's outputs. This is the only step that needs the model.

    Rows that come in pieces are kept if they take at most `room` bytes.
    """
    subspace, distribution, output = form.subspace, form.distribution, jacobian.output
    if not form.projects(jacobian):
        return _from_samples(form, jacobian)
    held = partial(RowMoments, distribution=distribution, budget=jacobian.budget)
    keeps = subspace.size * output.nbytes <= room
    keeps = keeps or (subspace.takes_sweeps and _has_blocks(distribution, output))
    whole: dict[str, Tensor] = {}
    for at, rows in subspace.project(jacobian):
        if at is None:
            return held(rows)
        if keeps:
            found = {"rows": rows.dense("Use a smaller batch").T}
        else:
            part = held(replace(rows, output=rows.output.flatten()))
            found = {name: getattr(part, name) for name in ("shift", "deviations", "variance")}
        for name, values in found.items():
            if values is not None:
                if name not in whole:
                    jacobian.require_products(form.shard.samples)
                    whole[name] = values.new_empty(jacobian.n_rows, *values.shape[:-1])
                whole[name][at] = values.movedim(-1, 0)
    if keeps:
        return held(Jacobian.of_matrix(output, whole["rows"]))
    shaped: Any = {n: t.movedim(0, -1).unflatten(-1, output.shape) for n, t in whole.items()}
    return Moments(output, form.shard.samples, **shaped)


def _from_samples(form: Form, jacobian: Jacobian) -> Moments:
    """Push the samples through the model. If it can, give the likeliest classes their own rows."""
    output, count, distribution = jacobian.output, form.shard.samples, form.distribution
    jacobian.require_products(count)
    shift, deviations = distribution.pushed(partial(form.subspace.push, jacobian))
    shift = None if shift is None else shift.view_as(output)
    deviations = deviations.view(-1, *output.shape)
    if not form.exact:
        return Moments(output, count, shift, deviations)
    variance, sampled = deviations.square().mean(0), torch.ones_like(output, dtype=torch.bool)
    classes = not distribution.has_targets and output.ndim == 2 and output.shape[1] > _LIKELIEST
    if classes and affords_sweeps(jacobian, len(output) * _LIKELIEST):
        for at, rows in form.subspace.project(jacobian, output.topk(_LIKELIEST).indices):
            assert at is not None
            variance.view(-1)[at] = distribution.variance(rows)
            sampled.view(-1).index_fill_(0, at, False)
    return Moments(output, count, shift, deviations, variance, sampled=sampled)
