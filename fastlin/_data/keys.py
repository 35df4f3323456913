"""A hash of each example, by which those that repeat are known."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batch import Batch

#: The most entries of one input, or of a label, that are hashed. They are evenly spaced.
_ENTRIES = 512
#: What a hash is multiplied by before the next tensor's is added.
_STEP = 0x2545F4914F6CDD1D
Keys = np.ndarray[tuple[int, ...], np.dtype[np.uint64]]


def is_sliceable(batch: Batch) -> bool:
    """Whether the batch's inputs and labels are dense tensors with a row for each example."""
    values: Any = *batch.inputs.args, *batch.inputs.kwargs.values(), batch.labels
    plain = all(type(t) is Tensor and t.layout == torch.strided and t.ndim for t in values)
    return plain and not any(t.is_nested for t in values) and len(set(map(len, values))) == 1


def mixed(keys: Keys) -> Keys:
    """SplitMix64's last step, in which each bit of a key affects all of the result's."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)


_FACTORS = mixed(np.arange(1, _ENTRIES + 1, dtype=np.uint64))


def _spaced(tensor: Tensor) -> Tensor:
    """Each example's entries that are hashed, without a copy of the others."""
    size = tensor.shape[1:].numel()
    step = max(1, -(-size // _ENTRIES))
    if step == 1 or tensor.is_contiguous():
        return tensor.reshape(len(tensor), -1)[:, ::step]
    places: Any = np.unravel_index(np.arange(0, size, step), tensor.shape[1:])
    return tensor[(slice(None), *places)]


def example_keys(batch: Batch) -> Keys:
    """For a batch that `is_sliceable`: each example's hash, of its values rounded to float32."""
    labels = batch.required_labels("Regression")
    keys: Keys = np.zeros(len(labels), np.uint64)
    for tensor in (*batch.inputs.tensors(), labels):
        rows = _spaced(tensor.detach().real).to("cpu", torch.float32)
        keys = mixed(keys + rows.numpy().view(np.uint32) @ _FACTORS[: rows.shape[1]])
    return keys


@lru_cache(maxsize=8)
def _factors(count: int, device: torch.device) -> Tensor:
    odd = mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)
    return torch.from_numpy(odd.view(np.int64)).to(device)


def full_keys(tensors: Sequence[Tensor]) -> Tensor:
    """Hash every entry of each example's rows of `tensors`, on their device: int64 (N,).

    Floating-point values are rounded to float32. Zeros at the end of a row change nothing.
    """
    keys = torch.zeros(len(tensors[0]), dtype=torch.int64, device=tensors[0].device)
    for tensor in tensors:
        rows = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        rows = rows.detach().reshape(len(keys), -1)
        if rows.is_floating_point():
            rows = (rows.float() + 0.0).view(torch.int32)  # -0.0 becomes 0.0
        factors = _factors(1 << rows.shape[1].bit_length(), rows.device)[: rows.shape[1]]
        keys = keys * _STEP + (rows * factors).sum(1).to(keys.device)
    return keys
