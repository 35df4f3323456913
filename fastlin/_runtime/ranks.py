"""Working over torch.distributed: collectives whose errors every rank sees, and shards."""

import io
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .errors import FastlinError
from .memory import available, budget

R = TypeVar("R")
#: With "samples", each rank takes every batch, for some of the samples. With "features" it also
#: has some of the samples, but runs the backbone on some of the batches. With "columns" it writes
#: the rows of some of the batches, and holds some of the columns of every sample. With
#: "examples" it sums the rows of some of the batches, and holds all of the result.
Split = Literal["samples", "features", "columns", "examples"]

#: Entries that each rank sends at once when the state is put together.
_WINDOW = 1 << 22
_COLUMNS_SEEN = 4096


class _Lost(FastlinError):
    """A collective has failed, so no later one can be relied on."""


class _Heard(Exception):
    """Another rank has failed. It is no `FastlinError`, so that no fallback catches it."""


def _words(error: Exception) -> str:
    return str(error) if isinstance(error, FastlinError) else f"{type(error).__name__}: {error}"


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _Lost(
            "Another rank has died, has timed out, or is not making the same call "
            f"({str(error).partition(chr(10))[0]}). Start every rank again; a fit with "
            "checkpoint= then resumes."
        ) from error


def _carrier(config: str, device: torch.device) -> torch.device:
    """Where a model on `device` sends its messages from. `config` is as "cpu:gloo,cuda:nccl"."""
    back_ends = dict(pair.split(":") for pair in config.split(","))
    if "cpu" in back_ends and back_ends.get(device.type, "gloo") == "gloo":
        return torch.device("cpu")  # gloo lacks some collectives on a GPU
    if device.type not in back_ends:
        raise FastlinError(
            f"The process group ({config}) has no back end for the model's device, {device}. Move "
            'the model, or start the group with backend="gloo".'
        )
    return device


class Ranks:
    """A process group, or one process. Every rank must make the same calls in the same order."""

    def __init__(self, group: Any = None, device: torch.device | None = None) -> None:
        #: Whether the user gave the group. If not, one may be joined for a call, unless an earlier
        #: call found that its other ranks were not making the same calls.
        self.given, self.stays_alone = group is not None, False
        #: Whether every collective first asks if a rank has failed.
        self._watches = False
        self.leave()
        if group is not None:
            self.join(group, device)

    def leave(self) -> None:
        """Be one process."""
        self.rank, self.size = 0, 1
        self._group: Any = None
        self._device: torch.device | None = None
        self._home: torch.device | None = None

    def join(self, group: Any, device: torch.device | None) -> None:
        """Be a rank of `group`, with a model on `device`."""
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise FastlinError(
                f"group must be a process group that this rank is in, not {group!r}. After "
                "torch.distributed.init_process_group(), pass torch.distributed.group.WORLD."
            )
        self._device = device and _carrier(dist.get_backend_config(group), device)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._home = group, device

    @contextmanager
    def watching(self, wanted: bool) -> Iterator[None]:
        """Keep the ranks `in_step`, if that is `wanted`. Each collective takes a message more."""
        before, self._watches = self._watches, wanted and self.size > 1
        try:
            with self.in_step():
                yield
        finally:
            self._watches = before

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """While `watching`: if an error leaves this block on one rank, one does on them all."""
        self._check_others()
        try:
            yield
            self._check_others()
        except _Heard as heard:
            raise FastlinError(*heard.args) from None
        except Exception as error:
            if self._watches and not isinstance(error, _Lost):
                with suppress(_Heard, _Lost):  # this answers whichever collective the others are in
                    self._all_gather_bytes(f"On rank {self.rank}: {_words(error)}".encode(), True)
            raise

    def _check_others(self) -> None:
        if self._watches:
            self._all_gather_bytes(b"")

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum of `values` over the ranks. `values` may be overwritten."""
        if self.size == 1:
            return values
        total = values.to(self._device).contiguous()
        self._check_others()
        with _communicating():
            dist.all_reduce(total, group=self._group)
        return total.to(values.device)

    def all_gather(self, values: Tensor) -> Tensor:
        """Every rank's `values`, which have one shape, stacked along a new first axis."""
        if self.size == 1:
            return values[None]
        return self._all_gather(values, self._check_others)

    def _all_gather(self, values: Tensor, ready: Callable[[], None] = lambda: None) -> Tensor:
        mine = values.to(self._device).contiguous()
        out = mine.new_empty(self.size, *values.shape)
        ready()
        with _communicating():
            dist.all_gather(list(out.unbind()), mine, group=self._group)
        return out.to(values.device)

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Send `parts[r]` to rank r, and return what each sent here."""
        sent = parts.to(self._device).contiguous()
        received = torch.empty_like(sent)
        self._check_others()
        with _communicating():  # as bytes, since gloo knows few dtypes
            dist.all_to_all_single(
                received.view(torch.uint8), sent.view(torch.uint8), group=self._group
            )
        return received.to(parts.device)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's value, as it comes back from JSON."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        return list(map(json.loads, self._all_gather_bytes(text)))

    def _all_gather_bytes(self, mine: bytes, failed: bool = False) -> list[bytes]:
        """A rank that has `failed` sends its error, and marks it by a negative length."""
        signed = torch.tensor([-len(mine) if failed else len(mine)], device="cpu")
        lengths = self._all_gather(signed)[:, 0].tolist()
        if not (longest := max(map(abs, lengths))):
            return [b""] * self.size
        padded = torch.frombuffer(bytearray(mine.ljust(longest)), dtype=torch.uint8)
        rows = zip(self._all_gather(padded), lengths, strict=True)
        found = [row[: abs(length)].numpy().tobytes() for row, length in rows]
        if errors := [text for text, length in zip(found, lengths, strict=True) if length < 0]:
            raise _Heard(errors[0].decode())
        return found

    def broadcast(self, value: Any, sender: int) -> Any:
        """The `sender`'s value, pickled. Tensors on its accelerator arrive on this rank's."""
        buffer = io.BytesIO()
        if self.rank == sender:
            torch.save(value, buffer)
        length = self.all_gather_object(buffer.tell())[sender]
        sent = buffer.getbuffer() if self.rank == sender else bytearray(length)
        carried = torch.frombuffer(sent, dtype=torch.uint8).to(self._device)
        with _communicating():
            dist.broadcast(carried, dist.get_global_rank(self._group, sender), group=self._group)
        if self.rank == sender:
            return value

        def placed(storage: Any, place: str) -> Any:
            home = "cpu" if place == "cpu" else str(self._home)
            return torch.serialization.default_restore_location(storage, home)

        return torch.load(io.BytesIO(carried.cpu().numpy().data), placed, weights_only=False)

    def interleaved(self, own: list[R]) -> list[R]:
        """Return every rank's items, the first of each and then the second, and so on.

        An item is a plain container of tensors, which arrive on the model's device.
        """
        if self.size == 1:
            return own
        items, counts = [], self.all_gather_object(len(own))
        for turn in range(max(counts)):
            torch.save(own[turn : turn + 1], buffer := io.BytesIO())
            for sent in self._all_gather_bytes(buffer.getvalue()):
                items += torch.load(io.BytesIO(sent), self._home, weights_only=True)
        return items

    def run_each(
        self, work: Callable[[], R], summary: Callable[[R], Any] = lambda _: None
    ) -> tuple[R, list[Any]]:
        """This rank's result of `work`, and every rank's `summary`. If one raises, all do."""
        if self.size == 1:
            return (result := work()), [summary(result)]
        try:
            result = work()
        except (_Heard, _Lost):
            raise
        except Exception as error:
            self.all_gather_object({"error": _words(error)})
            raise
        messages = self.all_gather_object({"summary": summary(result)})
        for rank, message in enumerate(messages):
            if "error" in message:
                raise FastlinError(f"On rank {rank}: {message['error']}")
        return result, [message["summary"] for message in messages]

    def on_rank0(self, work: Callable[[], None]) -> None:
        """Run `work` on the first rank, while the others wait for it."""
        self.run_each(lambda: None if self.rank else work())

    def assert_same(self, facts: dict[str, Any]) -> None:
        """Raise on every rank, naming the keys, unless all have the same `facts`."""
        if self.size == 1:
            return
        first, *others = self.all_gather_object(facts)
        if differing := [name for name in first if any(o.get(name) != first[name] for o in others)]:
            raise FastlinError(
                f"The ranks differ in their {', '.join(differing)}. Give each the same model, the "
                "same settings, and either all of the same data or a DataLoader with a "
                "DistributedSampler over the same data set: fastlin divides the work itself."
            )

    def budget(self, memory: float | str | None, device: torch.device) -> int:
        """The least of the ranks' budgets, so that all plan alike. Those on one CPU share it."""
        own = budget(memory, device)
        if self.size > 1 and memory is None and device.type == "cpu":
            own //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return int(min(self.all_gather_object(own)))


@dataclass(frozen=True)
class Shard:
    """A rank's share of T `samples`. A state may have further rows, such as the mean, after them.

    A rank for which no sample is left works on a spare one, which counts for nothing. Columns are
    padded to the same number on every rank.
    """

    ranks: Ranks
    samples: int
    split: Split = "samples"

    @property
    def by_samples(self) -> bool:
        return self.ranks.size > 1 and self.split in ("samples", "features")

    @property
    def by_columns(self) -> bool:
        return self.ranks.size > 1 and self.split == "columns"

    def _owned(self, rank: int) -> range:
        size = self.ranks.size
        return range(self.samples * rank // size, self.samples * (rank + 1) // size)

    @property
    def rows(self) -> range:
        """The samples that this rank works on."""
        if not self.by_samples:
            return range(self.samples)
        return self._owned(self.ranks.rank) or range(1)

    @property
    def most_rows(self) -> int:
        """The most samples on any rank. Plans go by this, so that all take the same steps."""
        return -(-self.samples // self.ranks.size) if self.by_samples else self.samples

    def columns(self, n_params: int) -> range:
        if not self.by_columns:
            return range(n_params)
        each = -(-n_params // self.ranks.size)
        return range(each * self.ranks.rank, each * (self.ranks.rank + 1))

    def sum_samples(self, values: Tensor) -> Tensor:
        """Sums over all the samples, given sums over this rank's."""
        if not self.by_samples:
            return values
        return self.ranks.all_reduce(
            values if self._owned(self.ranks.rank) else torch.zeros_like(values)
        )

    def sum_columns(self, values: Tensor) -> Tensor:
        """Sums over all the columns, given sums over this rank's."""
        return self.ranks.all_reduce(values) if self.by_columns else values

    def all_samples(self, values: Tensor) -> Tensor:
        """A row for every sample, given this rank's. Rows after the samples stay at the end."""
        if not self.by_samples:
            return values
        own = len(self.rows)
        padded = values.new_zeros(self.most_rows, *values.shape[1:])
        padded[:own] = values[:own]
        parts = [
            part[: len(self._owned(r))] for r, part in enumerate(self.ranks.all_gather(padded))
        ]
        return torch.cat((*parts, values[own:]))

    def some_columns(self, offsets: Tensor) -> Tensor:
        """A few thousand evenly spaced columns from each rank, with a row for every sample."""
        seen = self.all_samples(offsets[:, :: max(1, offsets.shape[1] // _COLUMNS_SEEN)])
        return torch.cat(tuple(self.ranks.all_gather(seen)), 1) if self.by_columns else seen

    def part(self, whole: Tensor, *, samples: bool = True, columns: bool = True) -> Tensor:
        """This rank's share of a matrix whose rows are `samples`, or its columns `columns`."""
        if self.by_samples and samples:
            return torch.cat((whole[self.rows.start : self.rows.stop], whole[self.samples :]))
        if self.by_columns and columns:
            own = self.columns(whole.shape[1])
            piece = whole[:, own.start : own.stop]
            return torch.nn.functional.pad(piece, (0, len(own) - piece.shape[1]))
        return whole

    def whole(self, part: Tensor, n_params: int | None, *, samples: bool = True) -> Tensor:
        """The inverse of `part`, on the first rank. Without `n_params`, columns are not shared."""
        if not (self.by_samples and samples) and not (self.by_columns and n_params):
            return part
        height = len(part) + self.samples - len(self.rows)
        first = self.ranks.rank == 0
        shape = height * first, (n_params if self.by_columns and n_params else part.shape[1])
        out, step = _empty_or_mapped(shape, part.dtype), max(1, _WINDOW // height)
        for start in range(0, part.shape[1], step):
            window = part[:, start : start + step]
            pieces = (
                self.ranks.all_gather(window) if self.by_columns else [self.all_samples(window)]
            )
            for rank, piece in enumerate(pieces if first else ()):
                target = out[:, rank * part.shape[1] + start :][:, : piece.shape[1]]
                target.copy_(piece[:, : target.shape[1]])
        return out


def _empty_or_mapped(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """An empty CPU tensor: in memory if there is plenty, or else in a temporary file."""
    size, cpu = shape[0] * shape[1] * dtype.itemsize, torch.device("cpu")
    if size <= available(cpu) // 4:
        return torch.empty(shape, dtype=dtype, device=cpu)
    with tempfile.TemporaryFile(prefix="fastlin-") as file:  # the mapping outlives it
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", 0, (size,))).view(dtype).view(shape)
