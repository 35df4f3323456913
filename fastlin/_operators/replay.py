"""Replaying a solver's whole step on a batch, from the forward pass on, as one CUDA graph."""

import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from .._data import Batch
from .._kernels import norms
from .._model import Hooks
from .._runtime.capture import RECORDINGS, NeedsHost, Recording
from .._runtime.errors import summary
from .._runtime.log import Log
from .._runtime.memory import available
from .cache import Block

R = TypeVar("R")

#: The most graphs that are kept.
MOST_GRAPHS = 64
#: Steps of one shape that run eagerly before a capture. The first few still check and plan.
SEEN_BEFORE_CAPTURE = 4
#: A capture and its comparison take about as long as this many steps.
_STEPS_TO_REPAY = 6
#: Replays between a graph's first two comparisons with an eager step. Each later gap is doubled.
_FIRST_GAP = 4
_STEPS_TO_JUDGE, _MOST_REFUSALS = 256, 3
#: The most by which a replay may differ, as a share of what the step changes, in any dtype.
_WIDEST_TOLERANCE = 0.03
_ENTRIES_AT_ONCE = 1 << 24
_NO_ROOM = "the device has no room to check a replay on a copy of the samples"
_PLAIN = (type(None), bool, int, float, str)


class Outline(NamedTuple):
    """What the host may know of a block, which is the same for all the batches of one graph."""

    shape: tuple[int, ...]
    bounds: list[int]
    #: Whether one sweep sketches a row of every example, and the multiply-adds for a row.
    sketches_apart: bool
    work_per_sketch: int
    #: The block's mask of observed outputs. A block that has one is never replayed.
    observed: Tensor | None

    @classmethod
    def of(cls, block: Block) -> "Outline":
        jacobian = block.jacobian
        apart, work = jacobian.sketcher is not None, jacobian.work_per_sketch
        return cls(jacobian.output.shape, block.bounds, apart, work, block.observed)


@dataclass(frozen=True)
class Step(Generic[R]):
    """What a solver does with a block, with the device's part set apart from the host's."""

    #: Given the block and the operands, yields tensors. It may write to the operands and to
    #: `state`, and must have no other effect. Nothing else that it reads may change.
    run: Callable[..., Iterable[Any]]
    #: Tensors and numbers for a batch, which is None for a block of several.
    operands: Callable[[Batch | None, Outline], tuple[Any, ...]]
    #: Takes all that `run` yields.
    finish: Callable[[Batch | None, Outline, Iterable[Any]], R]
    state: Callable[[], Sequence[Tensor]] = tuple
    #: False if `run` does have other effects.
    replayable: bool = True

    def take(self, block: Block) -> R:
        """The step, eagerly."""
        outline = Outline.of(block)
        results = self.run(block, *self.operands(block.batch, outline))
        return self.finish(block.batch, outline, results)


class Found(NamedTuple):
    """What a replay finds of its batch: as the block has them, and the checks that it put off."""

    output: Tensor
    target: Tensor | None
    checks: list[Tensor]


class Source(NamedTuple):
    """The ways from a batch to its block."""

    #: Builds a batch's block in the usual way, outside any capture.
    eager: Callable[[Batch], Block]
    #: Builds a block during a capture, with the deferred checks that each replay must pass.
    captured: Callable[[Batch], tuple[Block, list[Tensor]]]
    #: Takes note of a replayed batch, as building its block would have.
    replayed: Callable[[Batch, Found], None]
    #: Gives the work up, since replays that it has used may be wrong.
    spoilt: Callable[[], NoReturn]


@dataclass(eq=False)
class _Graph:
    #: The captured step. Its first result lists everything that the step yields.
    recording: Recording[tuple[list[Any], Found]]
    #: The graph's static copies of the latest batch and of its operands.
    batch: Batch
    operands: tuple[Any, ...]
    #: The replays that may be used between two comparisons, and those used since the last.
    gap: int = 0
    unchecked: int = 0
    #: The sizes of what the step changed and yielded at the first comparison.
    sizes: Sequence[float] = ()

    def __post_init__(self) -> None:
        self._inputs, self._operands = _tensors(_contents(self.batch)), _tensors(self.operands)

    def replay(self, batch: Batch, operands: tuple[Any, ...]) -> Any:
        """Copies of the recording's results, which the next replay would overwrite."""
        given = _tensors(operands)
        pairs = zip(self._inputs + self._operands, _tensors(_contents(batch)) + given, strict=True)
        for own, tensor in pairs:
            own.copy_(tensor)
        self.batch = self.batch._replace(number=batch.number, places=batch.places)
        self.recording.replay()
        for own, tensor in zip(self._operands, given, strict=True):
            tensor.copy_(own)
        return _cloned(self.recording.results)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _shapes(tensors: list[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def _cloned(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


def _contents(batch: Batch) -> tuple[Any, ...]:
    return batch.inputs, batch.labels, batch.trim and batch.trim.spans, batch.layout, batch.weights


def _key(tree: object, device: torch.device) -> Hashable:
    """All but the values of `tree`'s tensors; or None if it holds what a graph cannot be given."""
    leaves, structure = tree_flatten(tree)
    parts: list[object] = [repr(structure)]
    for leaf in leaves:
        if type(leaf) in _PLAIN:
            parts.append((type(leaf), leaf))
        elif type(leaf) is not Tensor or leaf.layout != torch.strided or leaf.is_nested:
            return None
        else:
            parts.append((leaf.shape, leaf.stride(), leaf.dtype))
            if leaf.device != device:
                return None
    return tuple(parts)


class Replayer:
    """The graphs of one solve's step.

    A graph is keyed on everything about a batch and its operands but their tensors' values. It is
    captured after an eager step. A replay runs none of the model's Python, so it is compared with
    an eager step: at first, at growing intervals, and in `verify`. After any doubt of a replay, all
    graphs are dropped, the log says why, and steps run eagerly. If that graph's replays have been
    used since its last comparison, the work is given up too.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        rounding: float,
        log: Log,
        budget: int,
        steps: float,
    ) -> None:
        """`rounding` is the products' unit, `budget` the bytes to spare, and `steps` a forecast."""
        self._device, self._log, self._budget, self._steps = device, log, budget, steps
        self._tolerance = min(rounding**0.5, _WIDEST_TOLERANCE)
        self._graphs: dict[Hashable, _Graph] = {}
        #: The graphs, kept or dropped, whose latest replay came after their last comparison.
        self._unchecked: dict[_Graph, Hashable] = {}
        self._outlines: dict[Hashable, Outline] = {}
        self._seen: Counter[Hashable] = Counter()
        self._refused: set[Hashable] = set()
        self._taken = self._replayed = self._nbytes = 0
        self.active = device.type in RECORDINGS
        if self.active and os.environ.get("FASTLIN_CUDA_GRAPHS") == "0":
            self.stop("environment", "FASTLIN_CUDA_GRAPHS is 0")
        if self.active:
            self._hooks = Hooks(model)
            self._stop_if_hooked()

    def _stop_if_hooked(self) -> None:
        if (hooked := self._hooks.first()) is not None:
            self.stop("hooks", f"a replay would skip the hooks on {hooked}")

    def stop(self, cause: str, reason: str, *, warn: bool = False) -> None:
        """Take every step from now on eagerly. `cause` is the `reason` in a word."""
        if self.active:
            self.active, self._graphs = False, {}
            remark = f"steps are not replayed as CUDA graphs, because {reason}"
            if warn:
                self._log.warn(f"{remark}.", "Replay", not_replayed=cause)
            else:
                self._log.add("Replay", remark, not_replayed=cause)

    def stop_if_idle(self) -> None:
        """Stop, if enough steps have gone by to show that few of them will be replayed."""
        if self._taken >= _STEPS_TO_JUDGE and 4 * self._replayed < self._taken:
            self.stop("shapes", "too few batches share a shape")

    def take(self, step: Step[R], batch: Batch, source: Source) -> R:
        """The `step` on one batch."""
        self._taken += 1
        self._stop_if_hooked()
        if not self.active:
            return step.take(source.eager(batch))
        kind, block = _key(_contents(batch), self._device) if batch.masked is None else None, None
        if (outline := self._outlines.get(kind)) is None:
            block = source.eager(batch)
            if kind is None or block.observed is not None:
                which = "unobserved outputs" if block.observed is not None else "other objects"
                self._log.add("Replay", f"batches with {which} run eagerly", some_eager=which)
                return step.take(block)
            outline = Outline.of(block)
        operands = step.operands(batch, outline)
        key = kind, _key(operands, self._device), *[t.data_ptr() for t in step.state()]
        self._seen[key] += 1
        if (graph := self._graphs.get(key)) and graph.unchecked < graph.gap:
            results, found = graph.replay(batch, operands)
            source.replayed(batch, found)
            self._replayed += 1
            graph.unchecked, self._unchecked[graph] = graph.unchecked + 1, key
            return step.finish(batch, outline, results)
        block = block or source.eager(batch)
        if graph:
            results = self._compared(graph, step, block, batch, operands, source)
        elif self._makes_room(key):
            results = list(step.run(block, *operands))
            del block
            if graph := self._captured(step, batch, operands, source):
                self._graphs[key], self._outlines[kind] = graph, outline
            else:
                self._refused.add(key)
        else:
            results = step.run(block, *operands)
        return step.finish(batch, outline, results)

    def begin_pass(self) -> None:
        """Forget the replays of a pass that was abandoned, as when a descent diverged."""
        self._unchecked = {}

    def verify(self, step: Step[R], source: Source, *, dropped_only: bool = False) -> None:
        """Between steps, compare each graph that is unchecked on its latest batch, to no effect."""
        for graph, key in list(self._unchecked.items()):
            if dropped_only and self._graphs.get(key) is graph:
                continue
            try:
                before = [tensor.clone() for tensor in step.state()]
            except torch.OutOfMemoryError:
                self._doubt(graph, source, "copy", _NO_ROOM)
                return
            batch, operands = graph.batch, _cloned(graph.operands)
            self._compared(graph, step, source.eager(batch), batch, operands, source, past=True)
            for tensor, values in zip(step.state(), before, strict=True):
                tensor.copy_(values)
            del before

    def _doubt(self, graph: _Graph, source: Source, cause: str, reason: str) -> None:
        """Stop replaying; and give the work up if it rests on unchecked replays of `graph`."""
        used = graph in self._unchecked
        self.active |= used  # so that the reason is given
        self.stop(cause, reason, warn=used or cause == "differed")
        if used:
            source.spoilt()

    def _makes_room(self, key: Hashable) -> bool:
        """Whether `key` is worth a graph. If all are taken, it must be far commoner than one."""
        seen, taken = self._seen[key], self._taken
        left = self._steps - taken if taken <= self._steps else taken
        if (
            key in self._refused
            or seen < SEEN_BEFORE_CAPTURE
            or seen * left / taken < _STEPS_TO_REPAY
        ):
            return False
        if len(self._graphs) >= MOST_GRAPHS:
            remark = f"there are over {MOST_GRAPHS} shapes; pad batches to fewer"
            self._log.add("Replay", remark, some_eager="shapes")
            rarest = min(self._graphs, key=self._seen.__getitem__)
            if seen <= 2 * self._seen[rarest]:
                return False
            del self._graphs[rarest]
        return True

    def _captured(
        self, step: Step[R], batch: Batch, operands: tuple[Any, ...], source: Source
    ) -> _Graph | None:
        copy = sum(tensor.nbytes for tensor in step.state())
        if 2 * copy > min(self._budget, available(self._device)):
            self.stop("copy", "`memory` has no room to check a replay on a copy of the samples")
            return None
        batch, operands = batch.copy(), _cloned(operands)

        def work() -> tuple[list[Any], Found]:
            block, checks = source.captured(batch)
            if block.observed is not None:
                raise NeedsHost("a mask")
            found = Found(block.jacobian.output, block.target, checks)
            return list(step.run(block, *operands)), found

        beside = next((graph.recording for graph in self._graphs.values()), None)
        try:
            recording = RECORDINGS[self._device.type](work, self._device, beside)
        except NeedsHost as call:
            reason = f"a step needs values on the host (for {call})"
            if self._graphs and len(self._refused) < _MOST_REFUSALS:
                self._log.add("Replay", f"some shapes run eagerly, as {reason}", some_eager="host")
            else:
                self.stop(str(call), reason)
        except torch.OutOfMemoryError:
            self.stop("memory", "the device has no room for one")
        except Exception as error:  # the same step has just run eagerly
            self.stop("capture", f"capturing one failed ({summary(error)})", warn=True)
        else:
            self._nbytes += recording.nbytes
            if 2 * (self._nbytes + copy) <= self._budget:  # an eager step takes as much again
                return _Graph(recording, batch, operands)
            self.stop("memory", "`memory` has no room for them beside an eager step")
        return None

    def _compared(
        self,
        graph: _Graph,
        step: Step[R],
        block: Block,
        batch: Batch,
        operands: tuple[Any, ...],
        source: Source,
        past: bool = False,
    ) -> list[Any]:
        """Take the step both ways from the same state, and keep the eager one's results.

        Since a `past` step the solver may have changed its results' shapes, as when a sketch
        narrows. Then only the model's output and the targets can be compared.
        """
        written = [*step.state(), *_tensors(operands)]
        try:
            others = [tensor.clone() for tensor in written]
        except torch.OutOfMemoryError:
            self._doubt(graph, source, "copy", _NO_ROOM)
            return list(step.run(block, *operands))
        results = list(step.run(block, *operands))
        changes = list(map(_exchange, written, others))
        replayed, found = graph.replay(batch, operands)
        got, wanted = _tensors(replayed), _tensors(results)
        if past and _shapes(got) != _shapes(wanted):
            got, wanted = [], []
        got += _tensors((found.output, found.target))
        wanted += _tensors((block.jacobian.output, block.target))
        alike = _shapes(got) == _shapes(wanted)
        gaps = [
            *map(_exchange, written, others),
            *map(_exchange, got if alike else (), _cloned(wanted)),
        ]
        sizes = [*changes, *(float(t.double().norm()) for t in wanted)]
        if not math.isfinite(sum(sizes)):
            return results  # nothing can be told, and the solver will report the values
        if len(graph.sizes) == len(sizes):  # a step that has converged is all rounding error
            sizes = list(map(max, sizes, graph.sizes))
        if alike and all(
            gap <= self._tolerance * size for gap, size in zip(gaps, sizes, strict=True)
        ):
            if not past:
                graph.gap, graph.sizes = max(_FIRST_GAP, 2 * graph.gap), graph.sizes or sizes
            graph.unchecked = 0
            self._unchecked.pop(graph, None)
            self._log.add("Replay", "steps are CUDA graphs that match eager steps", replayed=True)
        else:
            self._doubt(
                graph, source, "differed", "a replay differed from the eager step on its batch"
            )
        return results


def _exchange(first: Tensor, second: Tensor) -> float:
    """Swap two tensors' values, with little memory besides. Returns the distance between them."""
    squares = first.new_zeros((), dtype=torch.float64)
    wide = torch.promote_types(first.dtype, torch.float32)
    pieces = (torch.atleast_2d(t) for t in (first, second))
    step = max(1, _ENTRIES_AT_ONCE // max(1, math.prod(first.shape[:-1])))
    for a, b in zip(*(t.split(step, -1) for t in pieces), strict=True):
        held = a.clone()
        a.copy_(b)
        b.copy_(held)
        squares += norms(held.to(wide).sub_(a.to(wide)).reshape(1, -1))[0].double() ** 2
    return float(squares) ** 0.5
