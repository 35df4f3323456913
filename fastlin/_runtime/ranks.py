"""A process group's collectives, with errors that every rank sees."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import FastlinError
from .memory import budget

R = TypeVar("R")


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise FastlinError(
            "Another rank has died, has timed out, or is not making the same call "
            f"({str(error).partition(chr(10))[0]}). Start every rank again; a fit with "
            "checkpoint= then resumes."
        ) from error


class Ranks:
    """A process group, or one process. Every rank must make the same calls in the same order."""

    def __init__(self, group: Any = None, device: torch.device | None = None) -> None:
        self.rank, self.size = 0, 1
        self._group, self._device = group, device
        if group is None:
            return
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise FastlinError(
                f"group must be a process group that this rank is in, not {group!r}. After "
                "torch.distributed.init_process_group(), pass torch.distributed.group.WORLD."
            )
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if dist.get_backend(group) == "gloo":  # which lacks some collectives on a GPU
            self._device = torch.device("cpu")
        elif dist.get_backend(group) == "nccl" and device is not None and device.type != "cuda":
            raise FastlinError(f"NCCL needs the model on a GPU, not on {device}. Move it there.")

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum of `values` over the ranks. `values` may be overwritten."""
        if self.size == 1:
            return values
        total = values.to(self._device).contiguous()
        with _communicating():
            dist.all_reduce(total, group=self._group)
        return total.to(values.device)

    def all_gather(self, values: Tensor) -> Tensor:
        """Every rank's `values`, which have one shape, stacked along a new first axis."""
        if self.size == 1:
            return values[None]
        mine = values.to(self._device).contiguous()
        out = mine.new_empty(self.size, *values.shape)
        with _communicating():
            dist.all_gather(list(out.unbind()), mine, group=self._group)
        return out.to(values.device)

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Send `parts[r]` to rank r, and return what each sent here."""
        sent = parts.to(self._device).contiguous()
        received = torch.empty_like(sent)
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
        longest = int(self.all_gather(torch.tensor([len(text)], device="cpu")).max())
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self.all_gather(padded)]

    def run_each(
        self, work: Callable[[], R], summary: Callable[[R], Any] = lambda _: None
    ) -> tuple[R, list[Any]]:
        """This rank's result of `work`, and every rank's `summary`. If one raises, all do."""
        if self.size == 1:
            return (result := work()), [summary(result)]
        try:
            result = work()
        except FastlinError as error:
            self.all_gather_object({"error": str(error)})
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
                "same settings and all of the same data, without a DistributedSampler: fastlin "
                "divides the work itself."
            )

    def budget(self, memory: float | str | None, device: torch.device) -> int:
        """The least of the ranks' budgets, so that all plan alike. Those on one CPU share it."""
        own = budget(memory, device)
        if self.size > 1 and memory is None and device.type == "cpu":
            own //= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return int(min(self.all_gather_object(own)))
