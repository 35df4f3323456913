"""A prediction of outputs that have names, as a `Prediction` for each."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._data import NamedParts, quoted
from .._forms import Factor, Form
from .._likelihood import Link, TaskLikelihood
from .._likelihood.named import Named
from .._runtime.errors import FastlinError
from .input_gradients import FollowedMoments
from .joined import Joined, joined
from .moments import Moments, Sent
from .prediction import Prediction


class _Batch:
    """One batch's moments, whose mean and variance are computed once for all the names."""

    def __init__(self, moments: Moments, layout: NamedParts) -> None:
        self.moments, self.layout = moments, layout

    @cached_property
    def shift(self) -> Tensor | None:
        return self.moments.shift

    @cached_property
    def variance(self) -> Tensor | None:
        return self.moments.variance


class _Part(Moments):
    """One name's entries of a batch's moments."""

    def __init__(self, batch: _Batch, name: str) -> None:
        self._batch, self._name, whole = batch, name, batch.moments
        self.output, self.samples, self.draws = self._own(whole.output), whole.samples, whole.draws
        self.noise, self.sampled, real = map(self._own, (whole.noise, whole.sampled, whole.real))
        self.real = real[..., :1] if real is not None and real.ndim > 2 else real
        if whole.summaries is not None:
            self.summaries = {key: self._own(values) for key, values in whole.summaries.items()}

    def _own(self, values: Tensor | None, leading: int = 0) -> Any:
        return None if values is None else self._batch.layout.split(values, leading)[self._name]

    @property
    def shift(self) -> Tensor | None:  # type: ignore[override]
        return self._own(self._batch.shift)

    @property
    def variance(self) -> Tensor | None:  # type: ignore[override]
        return self._own(self._batch.variance)

    @property
    def deviations(self) -> Tensor | None:  # type: ignore[override]
        return self._own(self._batch.moments.deviations, 1)

    def _entries(self) -> Tensor:
        """The places of its entries among the batch's."""
        output = self._batch.moments.output
        every = torch.arange(output.numel(), device=output.device).view(output.shape)
        return self._own(every).flatten()

    @property
    def factor(self) -> Factor | None:  # type: ignore[override]
        if (factor := self._batch.moments.factor) is None:
            return None
        return Factor(factor.rows[entries := self._entries()], factor.groups[entries])

    def covariances(self, size: int) -> Tensor | None:
        """None, unless autograd follows the batch: it does so through the covariance of all."""
        whole = self._batch.moments
        if not isinstance(whole, FollowedMoments) or (factor := whole.factor) is None:
            return None
        every = (factor.rows @ factor.rows.T).mul_(factor.groups == factor.groups[:, None])
        sets = self._entries().view(-1, size)
        return whole.follow(every[None])[0][sets[..., None], sets[:, None]]

    def over_logits(self, link: Link, names: Sequence[str]) -> dict[str, Tensor]:
        found = self._batch.moments.over_logits(link, names)  # each logit has a sigmoid of its own
        return {name: self._own(values) for name, values in found.items()}


class ByName(Sent):
    """The moments of each batch of named outputs, which are joined one name at a time."""

    def __init__(
        self, parts: list[Moments], layouts: list[NamedParts], places: list[int] | None = None
    ) -> None:
        """`places` are those of the examples, if they were regrouped."""
        self._batches, self._places = list(map(_Batch, parts, layouts)), places
        self.names, self.output = layouts[0].names, parts[0].output
        self.draws, self.samples = max(part.draws for part in parts), parts[0].samples
        #: Not None if some variances are estimated from draws.
        self.sampled = next((part.sampled for part in parts if part.sampled is not None), None)

    def of(self, name: str) -> Moments:
        parts: list[Moments] = [_Part(batch, name) for batch in self._batches]
        for number, part in enumerate(parts):
            if part.output.ndim != (first := parts[0].output).ndim:
                raise FastlinError(
                    f"Batch {number} gave {name!r} the shape {tuple(part.output.shape)}, which "
                    f"cannot be joined to the first batch's {tuple(first.shape)}. Predict them "
                    "apart."
                )
        own = Joined(parts, self._places) if parts[1:] else parts[0]
        own.most_joint, own.many, own.link = self.most_joint, self.many, self.link
        return own

    def changed(self, change: Callable[[Moments, NamedParts], Moments]) -> "ByName":
        """Return the `change` of all the batches as one. They were cut from the same tensors."""
        layout, *others = {batch.layout for batch in self._batches}
        if others or (layout.flat and self._batches[1:]):
            raise FastlinError(
                "Outputs of unlike lengths can be differentiated only in one batch. Leave "
                "batch_size out, or detach the inputs."
            )
        return ByName([change(joined([one.moments for one in self._batches]), layout)], [layout])


def _by_name_only(statistic: str) -> Callable[..., NoReturn]:
    def refuse(self: "NamedPrediction", *_: object, **__: object) -> NoReturn:
        raise FastlinError(
            f"This prediction has the named outputs {quoted(self)}, so it has no one "
            f"`{statistic}`. Read prediction[{next(iter(self))!r}].{statistic}."
        )

    return refuse


class NamedPrediction(Prediction):
    """A `Prediction` for each named output, in that output's own shape."""

    def __init__(
        self, moments: ByName, form: Form, likelihood: TaskLikelihood, progress: bool
    ) -> None:
        assert isinstance(likelihood, Named)
        self._each = {}
        for name in moments.names:
            own = moments.of(name)
            alone = likelihood.of_name(name, tuple(own.output.shape))
            self._each[name] = Prediction(own, form, alone, progress)

    def __repr__(self) -> str:
        return f"Prediction({', '.join(f'{name}={one!r}' for name, one in self.items())})"

    def __getitem__(self, name: str) -> Prediction:
        if not isinstance(name, str) or name not in self._each:
            raise FastlinError(f"This prediction has the outputs {quoted(self)}, and not {name!r}.")
        return self._each[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._each)

    def __len__(self) -> int:
        return len(self._each)

    def keys(self) -> KeysView[str]:
        return self._each.keys()

    def values(self) -> ValuesView[Prediction]:
        return self._each.values()

    def items(self) -> ItemsView[str, Prediction]:
        return self._each.items()


for _name, _member in {"output": property(), **vars(Prediction)}.items():
    if not _name.startswith("_"):
        _refuse = _by_name_only(_name)
        setattr(
            NamedPrediction, _name, property(_refuse) if isinstance(_member, property) else _refuse
        )
