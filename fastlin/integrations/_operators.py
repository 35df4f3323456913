"""The Jacobian and the Gauss-Newton matrix of a whole data set, for any library's interface.

Vectors are rows: (T, P) in parameter space, and (T, M) in the space of all the outputs.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from .._data import prefetched
from .._jacobian import Jacobian, Linearizer, RowBuffer
from .._memory import show
from .._model import detached
from ._curvature import Curvature, Weighting, unweighted
from ._engine import VECTORS_AT_ONCE, Engine, groups, matrix
from ._passes import Passes

R = TypeVar("R")
#: Jacobians are kept from one product to the next only below this many bytes.
_WORTH_KEEPING = 1 << 30
#: Those that may be kept are planned for this many sweeps: a short run of an iterative solver.
_SWEEPS_WHEN_KEPT = 20


class Part(NamedTuple):
    jacobian: Jacobian
    curvature: Curvature


class _Operator:
    """Passes over the batches' Jacobians, at the weights that the model has at the time."""

    def __init__(
        self, engine: Engine, passes: Passes, weighting: Weighting, cache: bool, progress: bool
    ) -> None:
        self.engine, self._passes, self._weighting = engine, passes, weighting
        self._may_keep, self._progress = cache, progress
        self._kept: list[Part] | None = None
        self._kept_at: object = None
        #: Sweeps made over all the batches, whether or not the model ran.
        self.sweeps = 0
        if engine.names is None:
            with passes.replayed():
                engine.at(next(iter(passes)).inputs, lambda jacobian: None, 1)
        self.width = engine.linearizer.columns.width

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    @property
    def dtype(self) -> torch.dtype:
        return self.engine.linearizer.subject.state_dtype

    @property
    def device(self) -> torch.device:
        return self.engine.linearizer.subject.device

    def explain(self) -> str:
        data = "the model runs in every product"
        if self._kept is not None:
            size = show(sum(part.jacobian.nbytes for part in self._kept))
            data = f"one pass, kept as {size} in memory"
        return f"{'Data':<12}{data}\n{self.engine.explain()}"

    def zeros(self, vectors: int, width: int) -> Tensor:
        shape = vectors, width
        return matrix(shape, self.dtype, self.device, "A product", "Use fewer columns at a time")

    def sweep(self, work: Callable[[Iterable[Part]], R], vectors: int) -> R:
        """What `work` makes of the batches in turn. It may be called twice."""
        stamp = self.engine.stamp() if self._may_keep else None
        if stamp != self._kept_at:
            self._kept = None
        keeping: list[Part] = []

        def attempt(linearizer: Linearizer) -> R:
            if self._kept is not None:
                return work(self._kept)
            keeping.clear()
            with self._passes.replayed():
                return work(self._linearized(linearizer, keeping))

        result = self.engine.run(attempt, min(vectors, VECTORS_AT_ONCE))
        if keeping:
            self._kept, self._kept_at = keeping, stamp
        self.sweeps += 1
        return result

    def _linearized(self, linearizer: Linearizer, keeping: list[Part]) -> Iterator[Part]:
        """Each batch's Jacobian, which is also added to `keeping` unless they will not all fit."""
        buffer, held, count = RowBuffer(), 0, self._passes.count
        limit = min(linearizer.room // 2, _WORTH_KEEPING)
        batches = prefetched(self._passes, linearizer.subject.device)
        for batch in tqdm(batches, total=count, leave=False) if self._progress else batches:
            buffer.rewind()
            if self._may_keep:
                jacobian = linearizer(batch, products=_SWEEPS_WHEN_KEPT)
            else:
                jacobian = linearizer(batch, products=2, buffer=buffer)
            part = Part(jacobian, self._weighting(batch, jacobian.output))
            if self._may_keep:
                keeping.append(part)
                held += jacobian.nbytes
                if held * max(1, (count or 1) / len(keeping)) > limit:
                    self._may_keep = False
                    keeping.clear()
            yield part
            del jacobian, part

    def _operand(self, vectors: Tensor) -> Tensor:
        with detached(self.device):
            copy = vectors.is_inference()
            return vectors.detach().to(self.device, self.dtype, copy=copy).contiguous()


class DataJacobian(_Operator):
    """J, with the batches' rows one under another.

    Attributes:
        shapes: Of each batch's output.
    """

    def __init__(
        self, engine: Engine, passes: Passes, *, cache: bool, progress: bool = False
    ) -> None:
        super().__init__(engine, passes, unweighted, cache, progress)
        self.shapes = engine.run(
            lambda linearizer: [
                linearizer.subject.forward(batch.inputs).shape
                for batch in prefetched(passes, self.device)
            ],
            1,
        )
        deque(passes, maxlen=0)  # a loader that shuffles shows it on a second pass
        *tops, self.height = accumulate((shape.numel() for shape in self.shapes), initial=0)
        self._rows = list(map(slice, tops, [*tops[1:], self.height]))

    def jvp(self, vectors: Tensor) -> Tensor:
        """J v for each row v."""
        vectors = self._operand(vectors)

        def work(parts: Iterable[Part]) -> Tensor:
            total = self.zeros(len(vectors), self.height)
            for (jacobian, _), rows in zip(parts, self._rows, strict=True):
                for group in groups(len(vectors)):
                    total[group, rows] = jacobian.jvp(vectors[group])
            return total

        return self.sweep(work, len(vectors))

    def vjp(self, vectors: Tensor) -> Tensor:
        """J'u for each row u."""
        vectors = self._operand(vectors)

        def work(parts: Iterable[Part]) -> Tensor:
            total = self.zeros(len(vectors), self.width)
            for (jacobian, _), rows in zip(parts, self._rows, strict=True):
                for group in groups(len(vectors)):
                    jacobian.accumulate(total[group], vectors[group, rows].contiguous())
            return total

        return self.sweep(work, len(vectors))

    def kernel(self, vectors: Tensor) -> Tensor:
        """J J'u for each row u, in two sweeps for each group of them."""
        return torch.cat([self.jvp(self.vjp(vectors[group])) for group in groups(len(vectors))])


class GaussNewton(_Operator):
    """The sum over the batches of J'W J, or with `averages` their mean."""

    def __init__(
        self,
        engine: Engine,
        passes: Passes,
        weighting: Weighting,
        *,
        cache: bool,
        averages: bool = False,
        examples: int | None = None,
        progress: bool = False,
    ) -> None:
        """`examples` divides a mean, in place of the number found in the data."""
        super().__init__(engine, passes, weighting, cache, progress)
        self._averages, self._examples = averages, examples

    def product(self, vectors: Tensor) -> Tensor:
        """With each row, in one sweep."""
        vectors = self._operand(vectors)

        def work(parts: Iterable[Part]) -> Tensor:
            total, shares = self.zeros(len(vectors), self.width), 0
            for jacobian, curvature in parts:
                for group in groups(len(vectors)):
                    moved = jacobian.jvp(vectors[group]).view(-1, *jacobian.output.shape)
                    jacobian.accumulate(total[group], curvature.times(moved).flatten(1))
                shares += curvature.share
                del jacobian
            return total.div_(self._examples or shares) if self._averages else total

        return self.sweep(work, len(vectors))
