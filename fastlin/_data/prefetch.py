"""Checking batches and moving them to the model's device ahead of their use."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._errors import FastlinError
from .batch import Batch


def _check(batch: Batch) -> None:
    """Tensors on an accelerator are skipped: reading them would stall it. Residuals show them."""
    for tensor in batch.inputs.tensors():
        if not tensor.is_floating_point() or not tensor.is_cpu or tensor.sum().isfinite():
            continue
        # An additive attention mask holds -inf on purpose, beside zeros.
        if not (tensor.isfinite().all() or ((tensor == 0) | (tensor == -torch.inf)).all()):
            raise FastlinError(
                f"The inputs of batch {batch.number} hold NaN or infinite values. "
                "Remove or impute them."
            )


def prefetched(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """The batches, checked. On a CUDA device, each is copied while the one before it is in use."""
    if device.type != "cuda":
        for batch in batches:
            _check(batch)
            yield batch
        return
    copying = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    working = torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        with torch.cuda.stream(copying):
            moved = tensor.detach().pin_memory().to(device, non_blocking=True)
        moved.record_stream(working)
        return moved

    ready = None
    for batch in batches:
        _check(batch)
        working.wait_stream(copying)  # for the copy of `ready`, and not for the one below
        following = batch.map(copy)
        if ready is not None:
            yield ready
        ready = following
    if ready is not None:
        working.wait_stream(copying)
        yield ready
