"""The arguments that `fit` and `guard` share: the model, its training data, and how to run them."""

from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from .._data import Batches, Conventions, Intake, Roles, check_ahead, column_names
from .._likelihood import TaskLikelihood
from .._model import Params, Readout, device_of, fingerprint
from .._planner import Linearizer
from .._predict import Binding, BoundModel
from .._runtime.arguments import integer
from .._runtime.ranks import Ranks
from .naming import with_names

L = TypeVar("L", bound=TaskLikelihood)


class Opened(Generic[L]):
    """A `locked` model and its training data, checked and ready for a first pass."""

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        likelihood: L,
        readout: Readout,
        roles: Roles,
        *,
        params: Params | None,
        class_axis: int | None,
        batch_size: int | None,
        dtype: torch.dtype | None,
        memory: float | str | None,
        ranks: Ranks,
        pipeline: Any,
    ) -> None:
        class_axis = None if class_axis is None else integer("class_axis", class_axis, -64)
        self._model, self.readout = model, readout
        self._dtype, self._memory, self.device = dtype, memory, device_of(model)
        self.ranks = ranks
        conventions = Conventions.of(model, readout.output, roles)
        self.intake = Intake(model, pipeline, conventions)
        self._data = data = self.intake(data, "train")
        if roles.weights is not None:
            likelihood = replace(likelihood, scales=replace(likelihood.scales, plain_weight=1.0))
        self.likelihood = replace(likelihood, class_axis=class_axis, conventions=conventions)
        self.batches = Batches(data, batch_size, conventions=conventions)
        self.batches.share(self.ranks)
        self.ranks.run_each(lambda: check_ahead(self.batches, targets=likelihood.has_targets))
        self.linearizer = self.linearizer_of(params)
        if self.linearizer.adapter.uses_batch_statistics:
            self.batches.warn_of_default_size()
            self.batches.keep_shuffle()
        self.weights = fingerprint(model)
        self.dtype_name = str(self.linearizer.adapter.dtype).split(".")[1]

    def name_outputs(self, params: Params | None) -> None:
        """Settle whether the outputs have names. It reads the data, so a checkpoint goes first."""
        before = self.readout
        self.likelihood, self.readout = with_names(
            self.likelihood, before, self.batches, self.ranks
        )
        if self.readout != before:
            self.linearizer = self.linearizer_of(params)

    def linearizer_of(self, params: Params | None, head_only: bool | None = None) -> Linearizer:
        """Return a new linearizer in `params`, which are the last layer's if None."""
        settings = self._dtype, self._memory, self.ranks, self.readout, head_only
        linearizer = Linearizer(self._model, "last_layer" if params is None else params, *settings)
        if self.batches.dealt:
            remark = f"{self.ranks.size}: each reads some batches, without the sampler's repeats"
            linearizer.log.add("Ranks", remark, dealt=True)
        return linearizer

    def job(self) -> dict[str, Any]:
        """The facts that every rank, and any checkpoint, must agree on."""
        job: dict[str, Any] = {"weights": self.weights, "task": self.likelihood.task}
        job |= {"dtype": self.dtype_name, "params": self.linearizer.columns.names or None}
        return job | {"class_axis": self.likelihood.class_axis} | self.readout.describe()

    def assert_same_data(self) -> None:
        if self.ranks.size > 1:
            self.ranks.assert_same({"data": self.batches.identity()})

    def bound(self, linearizer: Linearizer, progress: bool) -> BoundModel:
        """Bind the model to the parameters of a `linearizer` that has seen a batch."""
        names, size = linearizer.columns.names, self.batches.typical_size()
        roles = self.batches.conventions.roles
        columns = column_names(self._data, roles.keys)
        facts = self.weights, self.dtype_name, linearizer.head_only, size, columns, roles.describe()
        settings = self.readout, self.ranks, self._memory, progress
        bound = BoundModel(self._model, Binding(names, *facts), *settings)
        bound.pipeline = self.intake.pipeline
        return bound
