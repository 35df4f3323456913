"""The posterior of one batch's outputs: as values, or as rows that give them when they are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .._forms import Distribution, Factor, Form, Full
from .._forms.distribution import stacked
from .._forms.form import MOST_LOGITS, affords_sweeps
from .._jacobian import Jacobian
from .._likelihood import Link
from .._model import detached
from .._runtime.memory import require_free
from .._runtime.scratch import at_once, scratch_within
from . import estimates, logits

#: Entries of a last layer's sampled logits that are held at once, on the way to their summaries.
_SAMPLED = 1 << 24


class Sent:
    """What moments keep when they are pickled. A collector sets it for the whole prediction."""

    #: The most outputs whose exact covariance is kept.
    most_joint = 1 << 15
    #: Whether the samples are so `many` that summaries replace them, and the `link` for those.
    many = False
    link: Link | None = None


@dataclass(repr=False, eq=False)
class Moments(Sent):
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
    #: Of many classes, that is the covariance of `logits.likeliest`.
    independent: bool = False
    blocks: Tensor | None = None
    #: True where an exact variance would cost too much, and it is estimated from draws.
    sampled: Tensor | None = None
    #: The link's `summaries`, if the deviations were not kept.
    summaries: dict[str, Tensor] | None = None
    #: The standard deviation that a variance head gives each output.
    noise: Tensor | None = None
    #: Which outputs are not padding, if some may be. It broadcasts to them, with their first axis.
    real: Tensor | None = None
    #: A last layer's number of classes, which are independent at each position; or else 0.
    classes: int = 0
    #: How many draws gave the estimates, if any did; and the axis of the classes in those.
    draws: int = 0
    class_axis: int | None = None
    #: The mean of `estimates.contrasts` over those draws, if there are positions.
    contrast: Tensor | None = None
    #: Where `task` takes a few outputs together: each one's row of a root of their covariance.
    roots: Tensor | None = None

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
            kept = self.over_logits(link, link.summaries) if link else {}
        held = {n: getattr(self, n) for n in ("shift", "sampled", "noise", "real", "roots")}
        return Moments(self.output, self.samples, variance=variance, summaries=kept or {}, **held)

    def over_logits(self, link: Link, names: Sequence[str]) -> dict[str, Tensor]:
        """Compute the statistics `names`: from the logits' law if it is known, or the samples."""
        if self.summaries is not None:
            return {name: self.summaries[name].clone() for name in names}
        mean = self.output if (shift := self.shift) is None else self.output + shift
        given, many = (link, names, mean, self.real), mean[0].numel() > MOST_LOGITS
        apart = link.axis is None or mean.shape[link.axis] == self.classes
        if apart and (many or (self.classes and not self.independent)):
            if (variance := self.variance) is not None:
                return logits.of_independent(*given, variance, self.samples)
        draws = None if many else logits.standard_draws(mean, self.samples)
        if draws is not None and self.independent and (variance := self.variance) is not None:
            std = variance.clamp_min(1e-37).sqrt().reshape(len(mean), -1)
            return logits.summaries(*given, len(draws), lambda at: draws[:, None] * std[at])
        if draws is not None and (blocks := self.blocks) is not None:
            return logits.summaries(
                *given, len(draws), lambda at: logits.correlated(draws, blocks[at])
            )
        deviations = self.deviations
        assert deviations is not None
        if many and (top := self.blocks) is not None and (variance := self.variance) is not None:
            return logits.of_likeliest(*given, top, variance, deviations)
        if link.axis is not None and (contrast := self.contrast) is not None:
            if contrast.shape[axis := link.axis] == 1:  # the samples take the size of all the draws
                deviations = deviations - deviations.mean(0)
                own = estimates.contrasts(mean.softmax(axis), deviations, axis) / len(deviations)
                deviations = deviations * (contrast / own.clamp_min(1e-37)).clamp_min(1e-37).sqrt()
        return logits.sampled_summaries(*given, deviations)


def _has_blocks(distribution: Distribution, output: Tensor) -> bool:
    few = output[0].numel() <= MOST_LOGITS
    return few and distribution.draws_logits and not distribution.has_targets


def _draws_many_logits(distribution: Distribution, output: Tensor) -> bool:
    return output[0].numel() > MOST_LOGITS and not distribution.has_targets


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

    def __init__(self, rows: Jacobian, form: Form, budget: float, axis: int | None = None) -> None:
        """`axis` is that of a classifier's classes, if it is known."""
        self.rows, self._form, self._distribution = rows, form, form.distribution
        self.output, self.samples, self._budget = rows.output, form.shard.samples, budget
        if (term := rows.head_term) is not None and not form.distribution.couples_classes:
            self.independent, self.classes = (
                term.height == rows.output.shape[0],
                term.classes,
            )
        elif self.output.ndim > 2 and axis and _draws_many_logits(form.distribution, self.output):
            self.draws, self.class_axis = estimates.draws_for(form, self.output), axis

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
        term, output = self.rows.head_term, self.output
        needed = 4 * (output.nbytes * term.head.width if term else self.rows.nbytes)
        require_free(needed, output.device, "This covariance", "Predict fewer inputs at a time")
        return self._distribution.factor(self.rows)

    @_when_read
    def blocks(self) -> Tensor | None:
        rows, distribution, output = self.rows, self._distribution, self.output
        if rows.head_term and not distribution.couples_classes:
            return None
        if output.ndim == 2 and distribution.couples_classes:
            if (found := distribution.class_blocks(rows, logits.likeliest(output))) is not None:
                return found
        if _has_blocks(distribution, output):
            return distribution.blocks(rows, output[0].numel())
        if output.ndim != 2 or not _draws_many_logits(distribution, output):
            return None
        own = Form(Full(rows.n_params), distribution)
        return _likeliest_blocks(own, rows, logits.likeliest(output))

    @_when_read
    def contrast(self) -> Tensor | None:
        if (axis := self.class_axis) is None:
            return None
        drawn = self._form.with_samples(self.draws).distribution.deviations(self.rows)
        probabilities, shape = self.output.softmax(axis), (-1, *self.output.shape)
        each = [estimates.contrasts(probabilities, some.view(shape), axis) for some in drawn]
        return torch.stack(each).sum(0) / self.draws

    def covariances(self, size: int, *later: "RowMoments") -> Tensor | None:
        with detached(self.output.device), scratch_within(self._budget):
            return self._distribution.covariances([part.rows for part in (self, *later)], size)

    def sizes(self) -> Tensor:
        norms, examples = self._distribution.row_norms(self.rows), self.output.shape[0]
        return norms if norms.numel() == examples else norms.view(examples, -1).amax(1)

    def for_softmax(self) -> "RowMoments":
        """Return moments without what classes share, if they are too many to have their blocks."""
        few = self.output.ndim == 2 and self.output.shape[1] <= logits.MOST_LOGITS
        if few or (same := self._distribution.for_softmax()) is self._distribution:
            return self
        return RowMoments(self.rows, Form(self._form.subspace, same), self._budget)

    def over_logits(self, link: Link, names: Sequence[str]) -> dict[str, Tensor]:
        if (same := self.for_softmax()) is not self:
            return same.over_logits(link, names)
        with detached(self.output.device), scratch_within(self._budget):
            if (pieces := by_positions(self.rows, self.samples, link)) is None:
                return super().over_logits(link, names)
            parts = (RowMoments(rows, self._form, self._budget) for rows in pieces)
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
    if not form.exact:
        jacobian.require_products(form.shard.samples)
        shift, deviations = distribution.pushed(partial(subspace.push, jacobian))
        shift = None if shift is None else shift.view_as(output)
        return Moments(output, form.shard.samples, shift, deviations.view(-1, *output.shape))
    if not form.projects(jacobian):
        return _from_draws(form, jacobian)
    held = partial(RowMoments, form=form, budget=jacobian.budget)
    axis = estimates.class_axis(form, jacobian)
    keeps = subspace.size * output.nbytes <= room
    keeps = keeps or (subspace.takes_sweeps and _has_blocks(distribution, output))
    whole: dict[str, Tensor] = {}
    for at, rows in subspace.project(jacobian):
        if at is None:
            return held(rows, axis=axis)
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
        return held(Jacobian.of_matrix(output, whole["rows"]), axis=axis)
    shaped: Any = {n: t.movedim(0, -1).unflatten(-1, output.shape) for n, t in whole.items()}
    moments = Moments(output, form.shard.samples, **shaped)
    if output.ndim == 2 and _draws_many_logits(distribution, output):
        moments.blocks = _likeliest_blocks(form, jacobian, logits.likeliest(output))
    elif axis is not None and _draws_many_logits(distribution, output):
        drawn = _from_draws(form, jacobian)
        moments.contrast, moments.draws, moments.class_axis = drawn.contrast, drawn.draws, axis
    return moments


def _from_draws(form: Form, jacobian: Jacobian) -> Moments:
    """Push the samples through the model, and further draws that serve only for the variance.

    If it can, it gives the likeliest classes their own rows.
    """
    output, count, subspace = jacobian.output, form.shard.samples, form.subspace
    axis, top = estimates.class_axis(form, jacobian), None
    if output.ndim == 2 and _draws_many_logits(form.distribution, output):
        top = logits.likeliest(output)
        top = top if affords_sweeps(jacobian, top.numel()) else None
    draws = estimates.draws_for(form, output, 0 if top is None else top.shape[1])
    jacobian.require_products(count)
    moments = Moments(output, count, draws=draws, class_axis=axis)
    if (mean := form.distribution.mean()) is not None:
        moments.shift = next(subspace.push(jacobian, mean[None])).view_as(output)
    deviations = moments.deviations = output.new_empty(count, *output.shape)
    squares, done = torch.zeros_like(output), 0
    probabilities = None if axis is None or output.ndim == 2 else output.softmax(axis)
    drawn = form.with_samples(draws).distribution.draws()
    coordinates = (few for part in drawn for few in part.split(max(count, draws // 4)))
    for some in chain.from_iterable(subspace.push(jacobian, part) for part in coordinates):
        some = some.view(-1, *output.shape)
        deviations[done : done + len(some)] = some[: max(0, count - done)]
        if probabilities is not None and axis is not None:
            contrast = estimates.contrasts(probabilities, some, axis) / draws
            moments.contrast = contrast if moments.contrast is None else moments.contrast + contrast
        done, squares = done + len(some), squares.add_(some.square_().sum(0), alpha=1 / draws)
        del some
    moments.variance = estimates.pooled(squares, draws, axis)
    moments.sampled = torch.ones_like(output, dtype=torch.bool)
    if top is not None:
        moments.blocks = _likeliest_blocks(form, jacobian, top)
        moments.variance.scatter_(1, top, moments.blocks.diagonal(0, 1, 2))
        moments.sampled.scatter_(1, top, False)
    return moments


def _likeliest_blocks(form: Form, jacobian: Jacobian, top: Tensor) -> Tensor:
    """The exact covariance of each example's classes `top` (N, L), as (N, L, L)."""
    output, roots = jacobian.output, None
    places = (top + torch.arange(0, output.numel(), output.shape[1]).to(top)[:, None]).flatten()
    for at, rows in form.subspace.project(jacobian, top):
        assert at is not None
        found = form.distribution.factor(rows).rows
        roots = found.new_empty(len(places), found.shape[1]) if roots is None else roots
        roots[torch.searchsorted(places, at.contiguous())] = found
    assert roots is not None
    return (roots := roots.unflatten(0, top.shape)) @ roots.mT
