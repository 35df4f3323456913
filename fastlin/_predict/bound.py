"""A model, bound to the weights and the parameters that a posterior was fitted at."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from .._data import Batches, Conventions, Intake, Roles, check_ahead, check_columns
from .._model import Columns, Readout, check_fingerprint, own_names
from .._planner import Linearizer
from .._runtime.ranks import Ranks


class Binding(NamedTuple):
    """What a posterior records of its model, and of the data that the model took."""

    #: The names of the chosen parameters, and the digest of the model's state.
    parameters: list[str]
    fingerprint: str
    dtype: str
    #: Whether a head that is tied to an embedding varies alone.
    head_only: bool
    batch_size: int
    #: The columns of any frames that it was fitted on.
    columns: list[list[str]] | None
    #: Where its batches have their labels and weights, as `Roles.describe` gives it.
    roles: dict[str, Any] | None = None


class BoundModel:
    """The user's model, with the one `Linearizer` that every call on a posterior goes through.

    It refers to the model without copying it. Hold `locked(model)` around any use.
    """

    def __init__(
        self,
        model: nn.Module,
        binding: Binding,
        readout: Readout,
        ranks: Ranks,
        memory: float | str | None = None,
        progress: bool = True,
    ) -> None:
        self.model, self.binding, self.readout, self.ranks = model, binding, readout, ranks
        self.memory, self.progress = memory, progress
        self.conventions = Conventions.of(model, readout.output, Roles(**binding.roles or {}))
        #: The Hugging Face pipeline that the model came in, which reads strings.
        self.pipeline: Any = None
        #: Whether a prediction may trim the padding of texts.
        self.trims = True
        #: Built at the first use, which is when the weights are first read.
        self._linearizer: Linearizer | None = None
        self._batch_sizes: dict[object, int] = {}

    @property
    def linearizer(self) -> Linearizer:
        """The linearizer that `checked` last returned."""
        assert self._linearizer is not None
        return self._linearizer

    @property
    def intake(self) -> Intake:
        return Intake(self.model, self.pipeline, self.conventions)

    def explain(self) -> str:
        return "" if self._linearizer is None else self._linearizer.explain()

    def checked(self) -> Linearizer:
        """Return the linearizer for the model as it is now. Raise if its weights have changed."""
        model, binding, ranks = self.model, self.binding, self.ranks
        if (linearizer := self._linearizer) is not None:
            if ranks.size > 1 or not linearizer.is_untouched(binding.fingerprint):
                linearizer.refresh(binding.fingerprint)
                self._batch_sizes = {}
            return linearizer
        ranks.run_each(lambda: check_fingerprint(model, binding.fingerprint))
        columns = Columns(model, own_names(model, binding.parameters))
        self.binding = binding._replace(parameters=columns.names)
        dtype = getattr(torch, binding.dtype)
        settings = dtype, self.memory, ranks, self.readout, binding.head_only
        self.adopt(Linearizer(model, columns, *settings))
        return self.linearizer

    def adopt(self, linearizer: Linearizer) -> None:
        """Go on with a `linearizer` of these parameters, and keep the checks that it has made."""
        linearizer.trust(self.binding.fingerprint)
        self._linearizer = linearizer

    def batches(
        self,
        data: Any,
        batch_size: int | None,
        *,
        targets: bool | None = None,
        weighed: bool = False,
    ) -> Batches:
        """Open `data` for one pass. Unless `targets` is None, check its values first.

        If it must be `weighed`, every batch needs weights if the fit's had them.
        """
        conventions = self.conventions
        if weighed:
            conventions = replace(conventions, roles=replace(conventions.roles, needs_weights=True))
        if self.binding.columns:
            check_columns(data, self.binding.columns, self.conventions.roles.keys)
        batches = Batches(data, batch_size, self.binding.batch_size, conventions=conventions)
        linearizer = self.linearizer
        batches.limit_logits(linearizer.adapter.device, linearizer.budget)
        if targets is not None and linearizer.adapter.uses_batch_statistics:
            batches.keep_shuffle()
        batches.spare_global_generator()
        batches.share(ranks := self.ranks)
        if targets is not None:
            ranks.run_each(lambda: check_ahead(batches, targets=targets))
        if ranks.size > 1:
            ranks.assert_same({"data": batches.identity(), "batch size": batch_size})
        return batches

    def batch_size(self, key: object, measure: Callable[[], int]) -> int:
        """Return the size that `measure` found for inputs of the kind `key`, measuring it once."""
        if key not in self._batch_sizes:
            kept = list(self._batch_sizes.items())[-63:]
            self._batch_sizes = dict(kept) | {key: min(self.ranks.all_gather_object(measure()))}
        return self._batch_sizes[key]
