"""Checking batches and moving them to the model's device ahead of their use."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .batch import Batch
from .finite import check_inputs


def prefetched(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """The batches, checked. On a CUDA device, each is copied while the one before it is in use."""
    if device.type != "cuda":
        for batch in batches:
            check_inputs(batch)
            yield batch
        return
    copying = torch.cuda.Stream(device)
    working = torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        """Always a copy: the loader runs a batch ahead, and may refill the same memory."""
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.to(device, copy=True)
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        with torch.cuda.stream(copying):
            moved = pinned.copy_(tensor.detach()).to(device, non_blocking=True)
        moved.record_stream(working)
        return moved

    ready = None
    for batch in batches:
        check_inputs(batch)
        working.wait_stream(copying)  # for the copy of `ready`, and not for the one below
        following = batch.map(copy)
        if ready is not None:
            yield ready
        ready = following
    if ready is not None:
        working.wait_stream(copying)
        yield ready
