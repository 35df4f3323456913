"""A guard as a module with fixed levels, which torch can move, compile and export."""

from collections import namedtuple
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._data import Inputs, usable_examples
from .._forms import Full, Hashed
from .._jacobian import OutputInfo
from .._model import Columns
from .._predict import BoundModel
from .._runtime.lengths import same
from .._runtime.memory import require_free
from .._serving.head_trace import NOT_LAST_LAYER
from .._serving.results import exportable, result
from .._serving.tables import identity
from .._serving.tangents import Value
from .._serving.traced import FromLayer, TracedModule
from .followed import Followed
from .novelty import Novelty
from .rows import chosen_rows
from .scorer import Scorer, of_positions
from .thresholds import Thresholds
from .verdict import Verdict


@cache
def _kind(fields: tuple[str, ...]) -> Any:
    """The named tuple that a module with these outputs returns."""
    kind = exportable(namedtuple("Decisions", fields))
    kind.__reduce__ = lambda self: (_unpickled, (fields, *self))
    return kind


def _unpickled(fields: tuple[str, ...], *parts: Tensor) -> Any:
    return _kind(fields)(*parts)


@dataclass(frozen=True)
class _WrittenOut(Full):
    """A hash of the features as a matrix, since its kernels do not export."""

    matrix: Tensor

    def project_rows(self, rows: Tensor) -> Tensor:
        return rows @ self.matrix


class GuardModule(TracedModule):
    """A snapshot of a guard and of its model. `Guard.module` makes it.

    Attributes:
        output_names: The fields of the named tuple that it returns, in order.
    """

    _OWNER, _METHOD = "guard", "check"
    _FOR_LAST_LAYER = (
        'Build the guard with params="last_layer", on a model that ends in that layer.'
    )

    def _hold(
        self, predictor: Scorer, columns: Columns, like: Tensor, *settings: Any
    ) -> str | None:
        thresholds: Thresholds = settings[0]
        likelihood, head = predictor.likelihood, predictor.reader.head
        #: Each of the verdict's decisions, with its level.
        self._levels: dict[str, float] = settings[1]
        self._reader, self._thresholds = replace(predictor.reader), thresholds.to(like.device)
        names = ["output", "novelty", "p_value"]
        if likelihood.has_classes:
            names = ["label", *["probs"] * bool(thresholds.labelled), *names[1:], "risk"]
        self.output_names = (*names, *self._levels)
        self._kind, self._wide = _kind(self.output_names), like.dtype
        self._novelty = novelty = predictor.novelty.for_scoring()
        # A level that the held-out data cannot support fails now, and not in service.
        self._decided(like, like.new_zeros(0, 2), like, None)
        if head is None or novelty.whole is not None:
            return NOT_LAST_LAYER
        self._plain_novelty = _without_kernels(novelty, like)
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        make, arguments, state = super().__reduce_ex__(protocol)
        return make, arguments, state | {"_kind": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_kind": _kind(state["output_names"])})

    def _move(self, device: torch.device) -> None:
        self._novelty, self._thresholds = self._novelty.to(device), self._thresholds.to(device)
        if self._obstacle is None:
            like = torch.empty(0, dtype=self._wide, device=device)
            self._plain_novelty = _without_kernels(self._novelty, like)

    def _from_trace(self, value: Value, returned: Any, inputs: Inputs) -> Any:
        if isinstance(followed := Followed.of(value), str):
            return followed
        return self._judged(value.tensor, followed, inputs)

    def _from_layer(self, layer: Value) -> FromLayer | None:
        def from_layer(x: Tensor, own: Tensor, output: Tensor, _: Any, inputs: Inputs) -> Any:
            followed = Followed(x.reshape(-1, x.shape[-1]), own.shape[-1], 1, None)
            return self._judged(output, followed, inputs)

        return from_layer

    def _judged(self, output: Tensor, followed: Followed, inputs: Inputs) -> Any:
        likelihood, output = self._reader.likelihood, output.to(self._wide)
        self._reader.require_layout(output, 0)
        fitting = [
            axis for axis in range(1, output.ndim) if same(output.shape[axis], followed.classes)
        ]
        info = OutputInfo(fitting[-1] if fitting else None, "linear", followed.classes)
        logits, mask = likelihood.masked(output, likelihood.unpadded(inputs, output, info))
        classes, rows = chosen_rows(likelihood, output, logits, *followed[1:])
        features = followed.features if rows is None else followed.features[rows]
        features = features.to(self._wide)
        novelty = of_positions(self._plain_novelty, lambda at: features[at], classes, None)
        novelty = novelty.view(logits.shape[:-1])
        usable = usable_examples(inputs, output).view(-1, *[1] * (novelty.ndim - 1))
        usable = usable & logits.isfinite().all(-1)
        return self._decided(output, logits, novelty.masked_fill(~usable, torch.nan), mask)

    def _decided(self, output: Any, logits: Any, novelty: Tensor, mask: Tensor | None) -> Any:
        verdict, levels = Verdict(self._thresholds, logits, novelty, mask), self._levels
        parts = [
            output if name == "output" else getattr(verdict, name) for name in self.output_names
        ]
        for at, level in enumerate(levels.values(), len(parts) - len(levels)):
            parts[at] = parts[at](level)
        return result(self._kind, *parts)

    def _by_method(self, twin: BoundModel, data: Any, batch_size: int | None) -> Any:
        scorer = Scorer.of(twin, self._reader, self._novelty)
        scores = scorer.scores(data, batch_size, outputs="output" in self.output_names)
        return self._decided(scores.output, scores.logits, scores.novelty, scores.real)

    def _is_finite(self, found: Any) -> bool:
        return bool(found.novelty.numel() and found.novelty.isfinite().all())

    def _differing(self, found: Any, expected: Any, tolerance: float) -> str | None:
        """The rest follows from the novelty. That may jump, where rounding changes a class."""
        got, wanted = found.novelty, expected.novelty
        if got.shape != wanted.shape or not torch.equal(got == 0, wanted == 0):
            return "padding"
        errors = (got / wanted - 1).abs()[wanted > 0]
        return "novelty" if (errors > 4 * tolerance).sum() > len(errors) // 10 else None


def _without_kernels(novelty: Novelty, like: Tensor) -> Novelty:
    """A last layer's `novelty`, with any hash of its features written out as a matrix."""
    by_class = novelty.by_class
    assert by_class is not None
    if not isinstance(hashed := by_class.pooled.subspace, Hashed):
        return novelty
    needed = 2 * hashed.n_params * hashed.width * like.element_size()
    require_free(needed, like.device, "This module", "Use check, or a narrower last layer")
    matrix = torch.cat([hashed.project_rows(some) for some in identity(hashed.n_params, like)])
    pooled = replace(by_class.pooled, subspace=_WrittenOut(hashed.n_params, matrix))
    return replace(novelty, by_class=by_class._replace(pooled=pooled))
