"""A guard's pass over new inputs, which gives their logits and their novelty."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._data import IGNORED, Batch, name_of
from .._forms import Form, Full
from .._jacobian import Jacobian
from .._model import locked
from .._planner import Linearizer, Workload
from .._predict import BoundModel, Predictor, padded_cat
from .novelty import Novelty
from .own_class import ABSENT, OwnClass
from .rows import Reader, Rows, require_usable

#: These would write out a row for each output, and keep no tape that shows the last layer.
_BY_OUTPUT = {"rows", "factored"}


class Scores(NamedTuple):
    """What a pass finds at each of N inputs' positions, on the model's device."""

    #: (N, *positions, C), or None if the model is not a classifier.
    logits: Tensor | None
    #: The rest begin with the axes (N, *positions). `real` is False at padding.
    novelty: Tensor
    real: Tensor | None
    #: If they were asked for: labels, which are -100 where they do not count; and the last layer's
    #: inputs, or else the hashed gradients.
    labels: Tensor | None
    features: Tensor | None
    #: With the labels, (N,): each example's hash, as in `Rows`.
    keys: Tensor | None
    #: If it was asked for, the model's output.
    output: Tensor | None = None


def workload_of(linearizer: Linearizer, sketches: bool) -> Workload:
    """The workload of hashing one gradient for each example, or else of reading the last layer."""
    if sketches:
        return linearizer.workload(1, 1, purpose="sketch", unscaled=True, one_row=True)
    workload = linearizer.workload(1, 1, unscaled=True)
    return replace(workload, schedules=workload.schedules - _BY_OUTPUT)


def of_positions(
    novelty: Novelty, features: Callable[[slice], Tensor], classes: Tensor, whole: Tensor | None
) -> Tensor:
    """The novelty of M positions, whose `features` are read a few at a time, unless in a trace."""
    if torch.compiler.is_compiling() or len(classes) <= (step := novelty.rows_at_once):
        return novelty.of_rows(features(slice(None)), classes, whole)
    parts = (slice(start, start + step) for start in range(0, len(classes), step))
    return torch.cat(
        [
            novelty.of_rows(features(at), classes[at], whole if whole is None else whole[at])
            for at in parts
        ]
    )


def _form_of(reader: Reader, novelty: Novelty) -> Form:
    """A form whose rows take the work that the guard's do. It sets the size of the batches."""
    if novelty.whole is not None:
        return novelty.whole
    assert novelty.by_class is not None and reader.head is not None
    size = sum(len(weight.columns) for weight in reader.head.weights)
    return replace(novelty.by_class.pooled, subspace=Full.of(size, reader.head))


@dataclass
class Scorer(Predictor):
    """The `Predictor` of a guard. It reads one row for each position, not one for each logit."""

    likelihood: OwnClass
    reader: Reader
    novelty: Novelty

    @classmethod
    def of(cls, bound: BoundModel, reader: Reader, novelty: Novelty) -> "Scorer":
        return cls(bound, _form_of(reader, novelty), reader.likelihood, reader, novelty)

    def _move(self, device: torch.device) -> None:
        self.novelty = self.novelty.to(device)
        self.form = _form_of(self.reader, self.novelty)

    def workload(self) -> Workload:
        return workload_of(self.bound.linearizer, self.reader.sketch is not None)

    def _writes_whole_rows(self) -> bool:
        return False

    def scores(
        self,
        data: Any,
        batch_size: int | None = None,
        labels: bool = False,
        features: bool = False,
        outputs: bool = False,
    ) -> Scores:
        """Score `data` in one pass. Its `labels`, `features` and `outputs` are kept on request."""
        with locked(self.bound.model):
            self.bind()
            batches = self.bound.batches(data, batch_size)
            scored = partial(self._scored, labels, features, outputs)
            parts = self.each(batches, "checking", scored, trimmed=lambda _: None)
        columns = list(zip(*parts, strict=True))
        own = columns.pop()
        places = None if own[0] is None else [place for some in own for place in some]
        if (usable := columns.pop())[0] is not None:
            for number, flag in enumerate(torch.stack(usable).tolist()):
                require_usable(flag, name_of(number, own[number]))
        if len(parts) == 1:
            return Scores(*parts[0][:-2])
        logits, novelty, real, given, inputs, keys, output = columns
        if len({part.shape[1:] for part in novelty}) > 1 or any(r is not None for r in real):
            everywhere = (torch.ones_like(part, dtype=torch.bool) for part in novelty)
            real = tuple(a if r is None else r for r, a in zip(real, everywhere, strict=True))
        if any(part is not None for part in given):
            nowhere = (torch.full_like(part, IGNORED, dtype=torch.long) for part in novelty)
            given = tuple(a if g is None else g for g, a in zip(given, nowhere, strict=True))
        fills = (logits, ABSENT), (novelty, 0), (real, 0), (given, IGNORED), (inputs, 0), (keys, 0)
        return Scores(*(padded_cat(one, 0, fill, places) for one, fill in (*fills, (output, 0))))

    def _scored(
        self, labels: bool, features: bool, outputs: bool, batch: Batch, jacobian: Jacobian
    ) -> list[Any]:
        """A batch's `Scores`; off the CPU, if it is finite; and its places, if it was regrouped."""
        reading, novelty = self.reader.read(batch, jacobian), self.novelty
        shape, (classes, rows) = reading.logits.shape[:-1], reading.chosen()
        whole = novelty.of_sketches(reading.sketches)
        whole = None if whole is None else whole.repeat_interleave(reading.positions)
        scores = of_positions(novelty, partial(reading.features, rows), classes, whole).view(shape)
        given = inputs = keys = None
        if labels:
            keys = reading.keys(reading.input_keys(batch))
            batch = self.likelihood.for_held_out().read(batch)
            if (given := reading.labels(batch)) is not None:
                given = given.to(scores.device).view(shape)
        if features and reading.term is None:
            inputs = reading.sketches.repeat_interleave(reading.positions, 0).view(*shape, -1)
        elif features:
            inputs = reading.features(rows, slice(None)).reshape(*shape, -1)
        logits = reading.logits if self.likelihood.has_classes else None
        output = reading.output if outputs else None
        found = [logits, scores, reading.mask, given, inputs, keys, output, reading.usable(batch)]
        return [*found, batch.places if isinstance(batch.places, list) else None]

    def of_rows(self, rows: Rows) -> Tensor:
        """After `bind`, the novelty of rows that were kept on the CPU."""
        novelty, device, found = self.novelty, self.bound.linearizer.adapter.device, []
        step = min(novelty.rows_at_once, 1024)
        for start in range(0, rows.height, step):
            features, classes, sketches = (
                part[start : start + step].to(device)
                for part in (rows.features, rows.classes, rows.sketches)
            )
            found.append(novelty.of_rows(features, classes, novelty.of_sketches(sketches)))
        return torch.cat(found).cpu()
