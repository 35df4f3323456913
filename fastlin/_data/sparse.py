"""Sparse and nested tensors: their stored entries, and their rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def from_scipy(matrix: Any) -> Tensor:
    entries = matrix.tocoo()
    places = getattr(entries, "coords", None) or (entries.row, entries.col)
    indices, values = torch.from_numpy(np.stack(places)).long(), torch.tensor(entries.data)
    return torch.sparse_coo_tensor(indices, values, matrix.shape, check_invariants=False).coalesce()


def stored(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold `tensor`. Its values come last."""
    if tensor.is_nested:
        return [torch.cat([part.flatten() for part in tensor.detach().unbind()])]
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.to_dense()]


def in_row_order(tensor: Tensor) -> Tensor:
    """`tensor` in a layout from which `rows` takes a part without reading the rest."""
    if tensor.layout == torch.strided or (tensor.layout == torch.sparse_csr and tensor.ndim == 2):
        return tensor
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_sparse or tensor.ndim == 2:
        return tensor.to_sparse_coo().coalesce()
    return torch.stack([matrix.to_sparse_coo() for matrix in tensor.unbind()]).coalesce()


def rows(tensor: Tensor, start: int, stop: int) -> Tensor:
    """`tensor[start:stop]`, for any layout. A scalar is left as it is."""
    if tensor.layout == torch.strided:
        return tensor[start:stop] if tensor.ndim else tensor
    if start == 0 and stop >= len(tensor):
        return tensor
    tensor, start, stop = in_row_order(tensor), min(start, len(tensor)), min(stop, len(tensor))
    shape = stop - start, *tensor.shape[1:]
    if tensor.is_sparse:
        indices = tensor.indices()
        own = slice(*torch.searchsorted(indices[0], indices.new_tensor([start, stop])).tolist())
        indices = indices[:, own].clone()
        indices[0] -= start
        return torch.sparse_coo_tensor(
            indices, tensor.values()[own], shape, is_coalesced=True, check_invariants=False
        )
    bounds = tensor.crow_indices()[start : stop + 1]
    own = slice(int(bounds[0]), int(bounds[-1]))
    parts = bounds - own.start, tensor.col_indices()[own], tensor.values()[own]
    return torch.sparse_csr_tensor(*parts, shape, check_invariants=False)


def rows_at(tensor: Tensor, places: Tensor) -> Tensor:
    """`tensor[places]`, for any layout. A scalar is left as it is."""
    if tensor.layout == torch.strided:
        return tensor[places] if tensor.ndim else tensor
    tensor = in_row_order(tensor)
    found = tensor.to_sparse_coo().index_select(0, places.to(tensor.device)).coalesce()
    return found if tensor.is_sparse else found.to_sparse_csr()
