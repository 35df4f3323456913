"""Linearising several small batches in one pass, where Python would take longer than the sums."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Batch, Batches, Inputs, prefetched
from .._jacobian import Jacobian
from .._jacobian.rows import RowBuffer
from .._model import IndependenceCheck, Mode
from .._planner import Linearizer, Workload

#: Bytes of activations and cotangents in a joint pass. Larger ones leave the cache for no gain.
_MOST_BYTES = 1 << 25
#: Bytes of rows in a joint pass. Each batch's are read on their own, so the cache does not matter.
_MOST_ROW_BYTES = 1 << 26
_FEWEST, _MOST = 4, 64
#: Batches of one kind in a row, after which more are likely enough to repay a joint pass's checks.
_PATIENCE = 3
#: A descent's first joint passes are checked, at two sizes, which takes longer than the passes do.
#: So on the CPU, if the later ones hold over `_SLOW_TO_CHECK` bytes, those two are this short.
_TRIALS, _SLOW_TO_CHECK = (_FEWEST, _FEWEST + 1), 1 << 24


class _Joinable(NamedTuple):
    """The calls that one batch of a kind makes, and how many such batches are joined."""

    check: IndependenceCheck
    length: int
    #: The lengths of the shorter passes that are still to come first.
    trials: list[int]


def _kind(batch: Batch) -> Hashable:
    """A key that batches share if they can be concatenated, or None for one that never can."""
    if batch.trim is not None and batch.trim.padding.by_token:
        return None
    args, kwargs, untyped = batch.trimmed
    values = *args, *kwargs.values()
    for value in values:
        if type(value) is not Tensor or value.layout != torch.strided or not value.ndim:
            return None
        if value.is_nested:
            return None
    if len({value.shape[0] for value in values}) != 1:
        return None
    return untyped, *kwargs, *[(value.shape, value.dtype, value.device) for value in values]


def _concatenated(batches: list[Batch]) -> Batch:
    inputs = [batch.trimmed for batch in batches]
    args = tuple(map(torch.cat, zip(*(one.args for one in inputs), strict=True)))
    kwargs = {key: torch.cat([one.kwargs[key] for one in inputs]) for key in inputs[0].kwargs}
    return Batch(Inputs(args, kwargs, inputs[0].untyped), None, batches[0].number)


class Joiner:
    """Learns from the batches that go through `single` which of them `groups` may join.

    Ranks join the same batches, even if only one has a hook on its model.
    """

    def __init__(self, linearizer: Linearizer, data: Batches, mode: Mode) -> None:
        self._linearizer, self._data, self._mode = linearizer, data, mode
        self._gather = linearizer.ranks.all_gather_object
        self._joinable: dict[Hashable, _Joinable | None] = {None: None}
        #: The latest batch's kind, and how many of that kind have come in a row.
        self._latest: Hashable = None
        self._streak = 0
        #: The pass before this one, if it was followed.
        self._before: IndependenceCheck | None = None

    def single(self, batch: Batch, workload: Workload, buffer: RowBuffer | None) -> Jacobian:
        """The Jacobian of one batch, from a pass of its own."""
        if self._data.count == 1 or self._data.is_grown:
            return self._linearizer.jacobian(batch, workload, self._mode, buffer)
        kind, limit = _kind(batch), min(_MOST_BYTES, workload.budget // 8)
        self._latest, self._streak = kind, self._streak + 1 if kind == self._latest else 1
        due = self._streak >= _PATIENCE - 1 and kind not in self._joinable
        due &= workload.purpose != "sketch"  # whose schedule cannot be split
        check = IndependenceCheck(limit // _FEWEST) if due else None
        jacobian = self._linearizer.jacobian(batch, workload, self._mode, buffer, check)
        before, self._before = self._before, check
        if check is not None and before is not None:
            cotangents = 0 if jacobian.features else jacobian.output[0].numel()
            rows = jacobian.rows.nbytes if jacobian.rows else 0
            by_rows = min(_MOST_ROW_BYTES, workload.budget // 8) // max(1, rows)
            length = min(_MOST, limit // max(1, check.nbytes * (1 + cotangents)), by_rows)
            length = min(length, workload.budget // 32 // jacobian.output.nbytes)  # and its probes
            verdicts = self._gather((length, self._obstacle(check, before)))
            lengths, obstacles = zip(*verdicts, strict=True)
            self._joinable[kind], self._before = None, None
            if min(lengths) >= _FEWEST and any(obstacles):
                self._log_apart(max(obstacles))
            elif min(lengths) >= _FEWEST:
                length = min(lengths)
                descends = workload.purpose == "products" and workload.products > 1
                slow = length * check.nbytes * (1 + cotangents) > _SLOW_TO_CHECK
                # Ranks must join alike, and need not measure the same bytes.
                alone = self._linearizer.ranks.size == 1 and jacobian.output.is_cpu
                tried = descends and slow and alone and cotangents and length > sum(_TRIALS)
                self._joinable[kind] = _Joinable(check, length, [*_TRIALS] if tried else [])
        return jacobian

    def _obstacle(self, check: IndependenceCheck, before: IndependenceCheck) -> str:
        """Why a joint pass may not even be tried, judging by two single ones; or nothing."""
        if obstacle := check.obstacle or before.obstacle:
            return f"the model {obstacle}"
        if not check.repeats(before):
            return "the model's calls change from one batch to the next"
        if not self._data.may_read_ahead:
            return "only tensors, a list, a Dataset or a plain DataLoader are read ahead"
        return ""

    def groups(self, batches: Iterable[Batch]) -> Iterator[list[Batch]]:
        """A pass over the data on the device, in runs of batches that may share a forward pass."""
        held: list[Batch] = []
        held_kind: Hashable = None
        for batch in prefetched(batches, self._linearizer.adapter.device):
            kind = None if self._data.count == 1 or self._data.is_grown else _kind(batch)
            if held and kind != held_kind:
                yield held
                held = []
            if (joinable := self._joinable.get(kind)) is None:
                yield [batch]
                continue
            held.append(batch if self._data.fixed else batch.copy())
            held_kind = kind
            if len(held) == (joinable.trials or [joinable.length])[0]:
                del joinable.trials[:1]
                yield held
                held = []
        if held:
            yield held

    def joint(self, batches: list[Batch], workload: Workload) -> Jacobian | None:
        """The Jacobians of one of `groups`, one under another; or None if each needs a pass."""
        if len(batches) < 2 or (joinable := self._joinable[kind := _kind(batches[0])]) is None:
            return None
        try:
            found = self._linearizer.joint_jacobian(
                _concatenated(batches), len(batches), joinable.check, workload, self._mode
            )
        except Exception:  # if a batch is at fault, its own pass will say which
            found = "the model fails on several at once"
        reasons = self._gather(found if isinstance(found, str) else "")
        if isinstance(found, str) or any(reasons):
            self._joinable[kind] = None
            self._log_apart(max(reasons))
            return None
        remark = "small batches share a pass, as the model is seen to treat each example alone"
        self._linearizer.log.add("Data", remark, shared_passes=True)
        return found

    def _log_apart(self, reason: str) -> None:
        remark = f"small batches take a pass each, because {reason}"
        self._linearizer.log.add("Data", remark, shared_passes=False)
