"""The checksum that format 1 has in place of a digest. It serves only to read what holds one.

It skips all but dense tensors, and is blind to a swap of entries 251 words apart.
"""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

_LANES = 251


def _sums(tensor: Tensor) -> Tensor:
    """Wrapping integer sums, so the same on any device, over lanes, so that order matters."""
    raw = tensor.detach().contiguous().flatten()
    raw = (raw if raw.stride(0) == 1 else raw.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )
    if raw.storage_offset() % 4:
        raw = raw.clone()
    whole = len(raw) // (4 * _LANES) * 4 * _LANES
    words = raw[:whole].view(torch.int32).view(-1, _LANES)
    return torch.cat((words.sum(0, dtype=torch.int32), raw[whole:].int()))


def checksum(tensors: Iterable[object]) -> str:
    """A hex checksum of the dense tensors among `tensors`. Other values are skipped."""
    total = hashlib.sha256()
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.numel():
            total.update(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
            total.update(_sums(tensor).cpu().numpy().astype("<i4").tobytes())
    return total.hexdigest()


def is_checksum(saved: object) -> bool:
    """Whether `saved` came from `checksum`. A digest is half as long."""
    return isinstance(saved, str) and len(saved) == 64
