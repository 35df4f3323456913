"""Checking batches for NaN and infinity, and moving them to the model's device ahead of use."""

import cmath
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._runtime.errors import FastlinError
from .._runtime.lengths import same
from .batch import Batch, Inputs
from .batches import Batches
from .containers import found
from .graphs import is_graph, labels_of_graph
from .sparse import stored
from .weights import broadcast


def is_finite(tensor: Tensor) -> bool:
    """Whether no entry is NaN or infinite. A sum is the quicker test, but may overflow."""
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def _looks_finite(tensor: Tensor, anywhere: bool) -> bool:
    """Whether `tensor` is finite. Unless `anywhere`, one on a GPU passes, to spare a wait."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or not (tensor.is_cpu or anywhere):
        return True
    if tensor.is_meta:
        raise FastlinError("The data is on the meta device, and so has no values.")
    values = stored(tensor)[-1]
    return is_finite(values if values.itemsize > 1 else values.float())


def _is_excused(tensor: Tensor, batch: Batch) -> Tensor:
    """Whether `tensor` is an additive attention mask, of zeros and -inf, or a graph's labels."""
    graphs, values = found(batch.inputs[:2], is_graph), stored(tensor)[-1]
    if any(tensor is labels for graph in graphs for labels in labels_of_graph(graph)):
        return torch.ones((), dtype=torch.bool, device=values.device)
    return _is_additive_mask(values)


def _is_additive_mask(values: Tensor) -> Tensor:
    return ((values == 0) | (values == -torch.inf)).all()


def usable_examples(inputs: Inputs, output: Tensor) -> Tensor:
    """Which of the `output`'s examples have only finite inputs, (N,), by operations that export."""
    usable = torch.ones(output.shape[0], dtype=torch.bool, device=output.device)
    for tensor in tree_leaves((inputs.args, inputs.kwargs)):
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1:
            values = tensor if tensor.layout == torch.strided else stored(tensor)[-1]
            finite = values.isfinite()
            if values is tensor and tensor.ndim and same(tensor.shape[0], output.shape[0]):
                finite = finite[..., None].flatten(1).all(1)
            else:
                finite = finite.all()
            usable = usable & (finite | _is_additive_mask(values))
    return usable


def has_usable_inputs(batch: Batch, device: torch.device) -> Tensor:
    """Whether `check_inputs` would pass a batch on `device`, without a wait for the answer."""
    usable = torch.ones((), dtype=torch.bool, device=device)
    for tensor in batch.inputs.tensors():
        if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.device == usable.device:
            usable = usable & (stored(tensor)[-1].isfinite().all() | _is_excused(tensor, batch))
    return usable


def check_inputs(batch: Batch, *, anywhere: bool = False) -> None:
    for tensor in batch.inputs.tensors():
        if not _looks_finite(tensor, anywhere) and not _is_excused(tensor, batch):
            raise FastlinError(
                f"The inputs of {batch.name} hold NaN or infinite values. Remove or impute them."
            )


def check_targets(batch: Batch, *, anywhere: bool = False, may_lack: bool = False) -> None:
    """Raise for infinite labels; and for NaN, unless the batch `may_lack` some labels."""
    if (labels := batch.labels) is None or _looks_finite(labels, anywhere):
        return
    infinite = labels.cpu().double().isinf()
    if batch.weights is not None and infinite.any():
        infinite = infinite & (broadcast(batch, labels.shape, of_labels=True) > 0).cpu()
    if not may_lack or infinite.any():
        raise FastlinError(
            f"The labels of {batch.name} hold NaN or infinite values. Remove those examples. "
            "In fit, update, calibrate and a guard, NaN marks a missing label, but no label may be "
            "infinite."
        )


def check_ahead(batches: Batches, *, targets: bool) -> None:
    """Check data that is all at hand before any work is spent on it."""
    if (whole := batches.whole) is not None:
        used = whole.inputs.tensors() + ([whole.labels] * targets)
        if all(tensor is None or _looks_finite(tensor, True) for tensor in used):
            return
    for batch in batches.at_hand():
        check_inputs(batch, anywhere=True)
        if targets and not batch.inputs.is_indivisible():  # a graph's mask may leave some out
            check_targets(batch, anywhere=True, may_lack=True)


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
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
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
