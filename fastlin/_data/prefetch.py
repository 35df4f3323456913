"""Checking batches for NaN and infinity, and moving them to the model's device ahead of use."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._runtime.errors import FastlinError
from .batch import Batch
from .batches import Batches


def is_finite(tensor: Tensor) -> bool:
    """Whether no entry is NaN or infinite. A sum is the quicker test, but may overflow."""
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def _looks_finite(tensor: Tensor, anywhere: bool) -> bool:
    """As `is_finite`, but unless `anywhere`, an accelerator is not stalled to read a tensor."""
    if not tensor.is_floating_point() or not (tensor.is_cpu or anywhere):
        return True
    return is_finite(tensor)


def check_inputs(batch: Batch, *, anywhere: bool = False) -> None:
    for tensor in batch.inputs.tensors():
        # An additive attention mask holds -inf on purpose, beside zeros.
        if (
            not _looks_finite(tensor, anywhere)
            and not ((tensor == 0) | (tensor == -torch.inf)).all()
        ):
            raise FastlinError(
                f"The inputs of batch {batch.number} hold NaN or infinite values. "
                "Remove or impute them."
            )


def check_targets(batch: Batch, *, anywhere: bool = False) -> None:
    if batch.labels is not None and not _looks_finite(batch.labels, anywhere):
        raise FastlinError(
            f"The labels of batch {batch.number} hold NaN or infinite values. "
            "Remove those examples."
        )


def check_ahead(batches: Batches, *, targets: bool) -> None:
    """Check data that is all at hand before any work is spent on it."""
    if (whole := batches.whole) is not None:
        used = whole.inputs.tensors() + ([whole.labels] * targets)
        if all(tensor is None or _looks_finite(tensor, True) for tensor in used):
            return
    for batch in batches.at_hand():
        check_inputs(batch, anywhere=True)
        if targets:
            check_targets(batch, anywhere=True)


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
        """A copy on the device, even of a tensor there: the loader may refill its memory."""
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
