"""J and the Gauss-Newton matrix of a data set, as operators that follow the model's weights.

Vectors are rows: (T, P) in parameter space, and (T, M) in the space of all the outputs.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._data import Batch, Batches, prefetched
from .._jacobian import VECTORS_AT_ONCE, vector_groups
from .._likelihood import Likelihood, Loss, OutputHessian
from .._model import detached, fingerprint, locked
from .._planner import Linearizer
from .._runtime import memory
from .._runtime.errors import FastlinError
from .._runtime.scratch import piece_on, scratch_within
from .cache import Block
from .dataset import WORTH_KEEPING, DatasetJacobian, no_labels

R = TypeVar("R")
#: Jacobians that may be kept are planned for this many sweeps: a short run of an iterative solver.
_SWEEPS_WHEN_KEPT = 20
#: Tensors are cut into batches whose forward pass writes about this many bytes on a CPU, and which
#: have at most this many examples, since checking one takes several passes over it.
_BATCH_BYTES, _MOST_EXAMPLES = 1 << 22, 1024


@contextmanager
def multiplying(linearizer: Linearizer, holds_graph: bool) -> Iterator[None]:
    """For products with Jacobians that were built earlier, of a `locked` model.

    A checkpointed graph runs parts of the model again, and must find it as it was.
    """
    with linearizer.session() if holds_graph else detached(linearizer.adapter.device):
        with kernels.logged(linearizer.log.kernels), scratch_within(linearizer.budget):
            yield


def _enlarge(batches: Batches, linearizer: Linearizer) -> None:
    """Give tensors large batches, since every product pays Python for each batch."""
    if batches.whole is None or batches.count == 1 or not batches.resizable:
        return
    with linearizer.session():
        linearizer.keep_graph_whole(batches)
    if not (batches.row_bytes and batches.resizable):
        return
    most = min(linearizer.budget // 256, piece_on(linearizer.adapter.device, _BATCH_BYTES))
    if (size := min(int(most / batches.row_bytes), _MOST_EXAMPLES)) > batches.size:
        linearizer.at(next(batches.at_hand()).inputs, lambda jacobian: None, 1, _SWEEPS_WHEN_KEPT)
        if linearizer.is_taped:  # otherwise each row may take a pass over its whole batch
            batches.resize(size)


def repeatable_batches(
    data: Any,
    *,
    ordered: bool,
    read: Callable[[Any], Batch] | None = None,
    batch_size: int | None = None,
) -> Batches:
    """`data` as `Batches` that must be the same on every pass, as the rows of a matrix are.

    Unless the examples' order shows in the result, a loader's random draws are replayed.
    """
    if isinstance(data, Iterator) or (read and not isinstance(data, Iterable)):
        raise FastlinError(
            f"The data is a {type(data).__name__}, but each product takes a pass over it. "
            "Pass a DataLoader or a list of batches."
        )
    remedy = (
        "Turn off shuffling and random augmentation"
        if ordered
        else "Augment through the global generators of torch, NumPy or Python, without "
        "persistent workers"
    )
    batches = Batches(data, batch_size, read=read)
    batches.require_repeats(
        "Batch {} differs from one pass over the data to the next, so the data does not define "
        f"one matrix. {remedy}, or pass list(loader); and leave the data unchanged.",
        replay=not ordered,
    )
    return batches


class Products:
    """Sweeps over the batches' Jacobians, which with `cache` are kept until the weights change."""

    def __init__(
        self,
        linearizer: Linearizer,
        batches: Batches,
        likelihood: Likelihood,
        *,
        cache: bool,
        progress: bool = False,
        reserved: int = 0,
    ) -> None:
        """`reserved` bytes of the memory budget are the caller's."""
        self.linearizer, self._batches, self._likelihood = linearizer, batches, likelihood
        self._may_keep, self._progress, self._reserved = cache, progress, reserved
        self._kept: list[Block] = []
        self._kept_at: object = None
        #: Sweeps made over all the batches, whether or not the model ran.
        self.sweeps = 0
        _enlarge(batches, linearizer)
        if linearizer.last_layer and not linearizer.columns.n_params:
            linearizer.at(next(iter(batches)).inputs, lambda jacobian: None, 1, 1)
        self.n_params = linearizer.columns.n_params

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": []}

    @property
    def dtype(self) -> torch.dtype:
        self.linearizer.refresh()
        return self.linearizer.adapter.state_dtype

    @property
    def device(self) -> torch.device:
        self.linearizer.refresh()
        return self.linearizer.adapter.device

    def explain(self) -> str:
        data = "the model runs in every product"
        if size := sum(block.nbytes for block in self._kept):
            data = f"one pass, kept as {memory.format_bytes(size)} in memory"
        return f"{'Data':<12}{data}\n{self.linearizer.explain()}"

    def zeros(self, vectors: int, length: int) -> Tensor:
        adapter, remedy = self.linearizer.adapter, "Use fewer columns at a time"
        shape = vectors, length
        return memory.zeros(shape, adapter.state_dtype, adapter.device, "A product", remedy)

    def _weights(self) -> object:
        """A value that changes whenever the Jacobians, or the graphs that they hold, go stale."""
        adapter = self.linearizer.adapter
        return fingerprint(adapter.model), adapter.versions()

    def sweep(self, work: Callable[[Iterable[Block]], R], vectors: int) -> R:
        """Run `work` over the batches' blocks, for its result. It may be called twice."""
        keeping: list[Block] = []
        with locked(self.linearizer.model):
            self.linearizer.refresh()
            if (weights := self._weights() if self._may_keep else None) != self._kept_at:
                self._kept = []
            if self._kept and not any(block.jacobian.holds_graph for block in self._kept):
                with multiplying(self.linearizer, holds_graph=False):
                    result = work(self._kept)
            else:
                result = self.linearizer.run(
                    lambda: work(self._kept or self._linearized(vectors, keeping)), self._batches
                )
            self._kept, self._kept_at = self._kept or keeping, weights
            self.sweeps += 1
        return result

    def _linearized(self, vectors: int, keeping: list[Block]) -> Iterator[Block]:
        """Each batch's block, which is also put in `keeping` unless they will not all fit."""
        keeping.clear()
        products, held = _SWEEPS_WHEN_KEPT if self._may_keep else 2, 0
        workload = self.linearizer.workload(min(vectors, VECTORS_AT_ONCE), products)
        workload = workload.less(self._reserved)
        limit = min(workload.budget // 2, WORTH_KEEPING)
        J = DatasetJacobian(
            self.linearizer, self._batches, self._likelihood, progress=self._progress
        )
        for block in J.blocks(workload, title="multiplying", lasting=self._may_keep):
            if self._may_keep:
                keeping.append(block._replace(batch=None))
                held += block.nbytes
                if held * max(1, (J.count or 1) / len(keeping)) > limit:
                    self._may_keep = False
                    keeping.clear()
            yield block
            del block

    def _operand(self, vectors: Tensor) -> Tensor:
        """In a sweep, `vectors` as the Jacobians take them."""
        adapter, copy = self.linearizer.adapter, vectors.is_inference()
        return vectors.detach().to(adapter.device, adapter.state_dtype, copy=copy).contiguous()


class JacobianProducts(Products):
    """J, with the batches' rows one under another. `shapes` are those of the batches' outputs."""

    def __init__(
        self, linearizer: Linearizer, batches: Batches, *, cache: bool, progress: bool = False
    ) -> None:
        super().__init__(linearizer, batches, Likelihood(), cache=cache, progress=progress)
        with linearizer.session():
            adapter = linearizer.adapter
            moved = prefetched(batches, adapter.device)
            self.shapes = [adapter.forward(batch.inputs).shape for batch in moved]
        deque(batches, maxlen=0)  # a loader that shuffles shows it on a second pass
        *tops, self.n_rows = accumulate((shape.numel() for shape in self.shapes), initial=0)
        self._rows = list(map(slice, tops, [*tops[1:], self.n_rows]))

    def _each(self, step: Callable[..., object], vectors: Tensor, length: int) -> Tensor:
        """A row of `length` for each of `vectors`, to which `step` adds each batch's part."""

        def work(blocks: Iterable[Block]) -> Tensor:
            total, operand = self.zeros(len(vectors), length), self._operand(vectors)
            for block, rows in zip(blocks, self._rows, strict=True):
                for group in vector_groups(len(vectors)):
                    step(block.jacobian, rows, total[group], operand[group])
            return total

        return self.sweep(work, len(vectors))

    def jvp(self, vectors: Tensor) -> Tensor:
        """J v for each row v."""
        return self._each(lambda J, at, out, v: out[:, at].copy_(J.jvp(v)), vectors, self.n_rows)

    def vjp(self, vectors: Tensor) -> Tensor:
        """J'u for each row u."""
        return self._each(
            lambda J, at, out, u: J.add_vjp_(out, u[:, at].contiguous()), vectors, self.n_params
        )

    def kernel(self, vectors: Tensor) -> Tensor:
        """J J'u for each row u, in two sweeps for each group of them."""
        return torch.cat([self.jvp(self.vjp(vectors[at])) for at in vector_groups(len(vectors))])


class GaussNewton(Products):
    """The sum over the batches of J'W J, for a likelihood's weighted rows or a loss's Hessian W."""

    def __init__(
        self, linearizer: Linearizer, batches: Batches, weights: Likelihood | Loss, **settings: Any
    ) -> None:
        likelihood = Likelihood() if isinstance(weights, Loss) else weights
        super().__init__(linearizer, batches, likelihood, **settings)
        self._loss = weights if isinstance(weights, Loss) else None
        #: W for each of the blocks that are kept, which no longer have their labels.
        self._hessians: dict[int, OutputHessian] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_hessians": {}}

    def _hessian(self, number: int, block: Block) -> OutputHessian:
        if self._loss is None:
            return OutputHessian()
        if not self._may_keep:
            self._hessians.clear()
        if block.batch is not None:
            self._hessians[number] = self._loss.hessian(block.batch, block.jacobian.output)
        return self._hessians[number]

    def product(self, vectors: Tensor, mean: bool = False, examples: int | None = None) -> Tensor:
        """The product with each row, in one sweep.

        With `mean` it is divided by `examples`, or else by the sum of the batches' shares.
        """

        def work(blocks: Iterable[Block]) -> Tensor:
            total, shares, numbers = self.zeros(len(vectors), self.n_params), 0.0, count()
            operand = self._operand(vectors)
            for block in blocks:  # `enumerate` would hold each block while the next is built
                jacobian, hessian = block.jacobian, self._hessian(next(numbers), block)
                for group in vector_groups(len(vectors)):
                    moved = jacobian.jvp(operand[group]).view(-1, *jacobian.output.shape)
                    jacobian.add_vjp_(total[group], hessian.times(moved).flatten(1))
                shares += hessian.share
                del block, jacobian
            if mean and not (examples or shares):
                raise no_labels()
            return total.div_(examples or shares) if mean else total

        return self.sweep(work, len(vectors))
