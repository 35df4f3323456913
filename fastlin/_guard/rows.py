"""What a guard reads of a batch: a row for each example, or for each token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import IGNORED, Batch, Inputs, full_keys, has_usable_inputs, mixed
from .._forms import Hashed
from .._jacobian import Jacobian
from .._jacobian.features import Head, HeadTerm
from .._jacobian.head_reading import Resamplings, last_features
from .._jacobian.streamed import Streamed
from .._jacobian.widened import Widened
from .._likelihood.unobserved import marked
from .._predict import padded_cat
from .._runtime.errors import FastlinError
from .._runtime.lengths import same
from .by_class import augmented, unit
from .own_class import ABSENT, OwnClass
from .ranking import MOST_ROWS

#: An example that has no row of the inputs is known by this many numbers, rounded to this step.
_PROJECTIONS, _STEP = 6, 2.0**-12


class Rows(NamedTuple):
    """M positions. A part that the guard does not need has no columns."""

    #: (M, C), and (M,) labels, which are -100 where there is none.
    logits: Tensor
    labels: Tensor
    #: (M,): the predicted class, as the last layer numbers it.
    classes: Tensor
    #: The last layer's inputs, (M, W); and the hashed gradient of each position's example, (M, k).
    features: Tensor
    sketches: Tensor
    #: (M,): a number for each position's example, in the data's order; and a hash of that example.
    examples: Tensor
    keys: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        logits, *others = zip(*parts, strict=True)
        return cls(padded_cat(logits, fill=ABSENT), *map(torch.cat, others))

    @property
    def height(self) -> int:
        return len(self.keys)

    @property
    def width(self) -> int:
        return self.logits.shape[1] + self.features.shape[1] + self.sketches.shape[1] + 8

    def at(self, kept: Tensor) -> "Rows":
        return Rows(*(part[kept.to(part.device)] for part in self))

    def in_order(self) -> "Rows":
        """The same rows, in the order of their examples."""
        rising = bool((self.examples.diff() >= 0).all())
        return self if rising else self.at(self.examples.argsort(stable=True))

    def to(self, device: torch.device | str) -> "Rows":
        return Rows(*(part.to(device) for part in self))

    def places(self) -> Tensor:
        """Each row's place among those of its example, which must be together and in order."""
        starts = torch.searchsorted(self.examples, self.examples)
        return torch.arange(self.height, device=starts.device) - starts


def scrambled(keys: Tensor) -> Tensor:
    """Hash int64 `keys` again, so that their order is random."""
    return torch.from_numpy(mixed(keys.cpu().numpy().view("uint64")).view("int64")).to(keys.device)


def require_usable(usable: Tensor | bool | None, batch: str) -> None:
    """Raise if `Reading.usable` was false on the `batch` of this name."""
    if usable is not None and not usable:
        raise FastlinError(
            f"The inputs or the model's output hold NaN or infinite values on {batch}. "
            "Remove or impute them."
        )


def head_term(jacobian: Jacobian, known: Resamplings) -> HeadTerm | None:
    """The last linear layer's share of a Jacobian, if its schedule shows that."""
    if jacobian.head_term is not None or len(jacobian.terms) != 1:
        return jacobian.head_term
    if isinstance(term := jacobian.terms[0][1], Widened):
        found = head_term(term.narrow, known)
        return found and term.features(found)
    return last_features(term.tape, jacobian.output, known) if isinstance(term, Streamed) else None


def without_bias(features: Tensor, has_bias: bool) -> Tensor:
    """A layer's own inputs, from features that end in a bias's column and share any slope."""
    if not has_bias:
        return features
    slope = features[..., -1:]
    return features[..., :-1] / slope.masked_fill(slope == 0, 1)


def chosen_rows(
    likelihood: OwnClass,
    output: Tensor,
    logits: Tensor,
    classes: int | None,
    positions: int,
    places: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each position's class; and its row of the features, or None if that is its own number.

    The features give a tensor of shape (-1, `classes`, `positions`), and `places` has each output's
    place in that, unless it is its own. Without a last layer, `classes` is None.
    """
    own, rows = likelihood.chosen(logits), None
    last = likelihood.class_axis in (None, output.ndim - 1)
    in_order = places is None and last and same(positions, 1)
    if classes is not None and not (in_order and same(classes, logits.shape[-1])):
        if places is None:
            places = torch.arange(output.numel(), device=logits.device).view(output.shape)
        places = likelihood.arranged(places).gather(-1, own[..., None]).flatten()
        example, within = places // positions, places % positions
        own, rows = example % classes, example // classes * positions + within
    if not likelihood.has_classes:
        own = torch.zeros_like(own)
    elif same(logits.shape[-1], 1):
        own = (logits > 0).long()
    return own.flatten(), rows


@dataclass(frozen=True)
class Reader:
    """How to read batches: the last layer's inputs if there is a `head`, and any `sketch`."""

    likelihood: OwnClass
    head: Head | None
    sketch: Hashed | None
    #: How many axes the output had on the training data.
    axes: int
    _resamplings: Resamplings = field(default_factory=dict, init=False, repr=False)

    def require_layout(self, output: Tensor, number: int) -> None:
        """Raise unless the output on the batch of this `number` has the training data's axes."""
        if max(output.ndim, 2) != max(self.axes, 2):
            raise FastlinError(
                f"The model's output on batch {number} has shape {tuple(output.shape)}, but it had "
                f"{self.axes} axes on the training data. Pass inputs that are shaped as those "
                "were, with examples along the first axis."
            )

    def term_of(self, batch: Batch, jacobian: Jacobian) -> HeadTerm | None:
        if self.head is None:
            return None
        term = head_term(jacobian, self._resamplings)
        if term is None or term.head != self.head:
            raise FastlinError(
                f"Batch {batch.number} does not reach the model's output through the same last "
                "layer, in the same way, as the first batch of the training data did. Check that "
                "its first axis has the examples, or build a guard for each path in the model."
            )
        return term

    def read(self, batch: Batch, jacobian: Jacobian) -> "Reading":
        """Take what is needed of a Jacobian, with at most one sweep back and no wait."""
        likelihood, output = self.likelihood, jacobian.output
        self.require_layout(output, batch.number)
        real = likelihood.real(batch, jacobian)
        logits, mask = likelihood.masked(output, real)
        sketches = output.new_empty(len(output), 0)
        if self.sketch is not None:
            cotangents = likelihood.cotangents(output, logits, mask)
            sketches = jacobian.sketch(self.sketch.matrix, cotangents)[:, 0]
        term = self.term_of(batch, jacobian)
        return Reading(likelihood, output, real, logits, mask, term, sketches)


class Reading(NamedTuple):
    """One batch, without the model's graph. Positions are numbered in row-major order."""

    likelihood: OwnClass
    #: The model's output, and which of its entries are not padding, broadcast.
    output: Tensor
    real: Tensor | None
    #: The same as (N, *positions, C) and (N, *positions).
    logits: Tensor
    mask: Tensor | None
    term: HeadTerm | None
    #: (N, k), where k is 0 without a sketch.
    sketches: Tensor

    @property
    def positions(self) -> int:
        """The positions of one example."""
        return self.logits.shape[1:-1].numel()

    @property
    def entries(self) -> int:
        held = self.output.numel() + self.sketches.numel() * self.positions
        return held + (self.term.height * self.term.head.width if self.term else 0)

    def chosen(self) -> tuple[Tensor, Tensor | None]:
        """Each position's class, and its row of the term, or None if that is its own number."""
        term, logits = self.term, self.logits
        layout = (term.classes, term.positions) if term else (None, 1)
        return chosen_rows(self.likelihood, self.output, logits, *layout)

    def features(self, rows: Tensor | None, at: Tensor | slice) -> Tensor:
        """The last layer's inputs `at` some positions, given their `chosen` rows."""
        if (term := self.term) is None:
            return self.output.new_empty(self.logits[..., 0].flatten()[at].shape[0], 0)
        if rows is None and term.height == len(term.features):
            features = term.features[at]
        else:
            rows = torch.arange(term.height, device=self.output.device) if rows is None else rows
            features = term.written(rows[at]).features
        return without_bias(features, term.head.bias is not None)

    def usable(self, batch: Batch) -> Tensor | None:
        """Whether the inputs and the output are finite. None on the CPU, where that is known."""
        if (output := self.output).is_cpu:
            return None
        return has_usable_inputs(batch, output.device) & output.isfinite().all()

    def input_keys(self, batch: Batch) -> Tensor | None:
        """A hash of each example's inputs, if they are dense tensors with a row for each."""
        inputs, likelihood = batch.inputs, self.likelihood
        dense = all(tensor.layout == torch.strided for tensor in inputs.tensors())
        if not dense or inputs.examples() != len(self.output):
            return None
        tensors = likelihood.conventions.unpadded(inputs, likelihood.pad)
        return full_keys(tensors).to(self.output.device) if tensors else None

    def keys(self, of_inputs: Tensor | None) -> Tensor:
        """Each example's final hash, given `input_keys`. It waits for the device.

        Graphs and sparse inputs are known by what the model makes of them, less its rounding.
        """
        if of_inputs is not None:
            return scrambled(of_inputs)
        values = self.features(self.chosen()[1], slice(None, None, self.positions))
        values = unit(augmented(torch.cat((values, self.sketches), 1).cpu().double()))
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(values.shape[1], _PROJECTIONS, generator=generator, device="cpu")
        steps = (values @ directions.double() / _STEP).round().long()
        return scrambled(full_keys([steps])).to(self.output.device)

    def labels(self, batch: Batch) -> Tensor | None:
        """A classifier's labels for each position, on the CPU; -100 where they do not count."""
        if (batch.labels is None and not batch.unread) or not self.likelihood.has_classes:
            return None
        link = self.likelihood.link(self.output.shape)
        batch = marked(batch, IGNORED, self.likelihood.for_held_out().split)
        places, given = link.labelled(batch, self.output.shape, self.real)
        labels = given.new_full((self.logits.shape[:-1].numel(),), IGNORED)
        return labels.index_copy_(0, places, given)


class Waiting(NamedTuple):
    """A batch of training or held-out data, whose `rows` take a wait for the device."""

    reading: Reading
    #: Its labels and its number, without its inputs.
    batch: Batch
    #: Which positions count, and each example's hash if its inputs give one.
    counted: Tensor | None
    keys: Tensor | None
    usable: Tensor | None

    @classmethod
    def of(cls, reader: Reader, batch: Batch, jacobian: Jacobian) -> "Waiting":
        likelihood, output = reader.likelihood, jacobian.output
        reading = reader.read(batch, jacobian)
        counted = reading.mask
        # A missing label leaves nothing out, but a graph's split does.
        split = marked(batch._replace(masked=None), None, likelihood.split)
        if split.masked is not None and (seen := likelihood.observed(split, jacobian)) is not None:
            counted = likelihood.arranged(seen.expand(output.shape)).any(-1)
        labels = batch._replace(inputs=Inputs((), {})).copy()  # a loader may fill them again
        return cls(reading, labels, counted, reading.input_keys(batch), reading.usable(batch))

    def rows(self, held_out: bool) -> Rows:
        """The positions that count. Only those that are `held_out` have logits and labels."""
        reading = self.reading
        require_usable(self.usable, self.batch.name)
        (classes, rows), each = reading.chosen(), reading.positions
        at = torch.arange(len(classes), device=classes.device)
        keys = reading.keys(self.keys)
        if self.counted is not None or each > MOST_ROWS:
            at = at[self._drawn(keys)]
        examples, labels = at // each, reading.labels(self.batch) if held_out else None
        logits = reading.logits.flatten(0, -2)
        return Rows(
            logits[at] if held_out and reading.likelihood.has_classes else logits[:, :0][at],
            torch.full_like(at, IGNORED) if labels is None else labels.to(at.device)[at],
            classes[at],
            reading.features(rows, at),
            reading.sketches[examples],
            self.batch.numbered(examples),
            keys[examples],
        )

    def _drawn(self, keys: Tensor) -> Tensor:
        """Which positions are kept: those that count, up to `MOST_ROWS` of an example."""
        shape = len(keys), self.reading.positions
        kept = keys.new_ones(shape).bool() if self.counted is None else self.counted.reshape(shape)
        if shape[1] > MOST_ROWS:
            order = scrambled(keys[:, None] + torch.arange(shape[1], device=keys.device))
            order = order.masked_fill(~kept, torch.iinfo(order.dtype).min)
            kept = kept & (order >= order.topk(MOST_ROWS).values[:, -1:])
        return kept.flatten()
