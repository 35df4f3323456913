"""A form written out as matrices, so that its moments are a few products with a layer's inputs."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._forms import Form, Full
from .._runtime.memory import require_free

#: Rows of an identity that go through a form at once.
_ROWS = 512
#: Above this many features, a root is held as the prior's plus a correction, if that has low rank.
_WIDEST_SQUARE = 4100
#: What that correction may leave out, in roundings of a feature.
_ROUNDINGS = 16


class SharedRoot(NamedTuple):
    """A last layer whose classes are independent and alike.

    Each has the variance |f|^2, for f = `down` times the features (B [+ 1],). If there is an `up`,
    f is the features times `scale`, plus `up` times that product.
    """

    down: Tensor
    up: Tensor | None = None
    scale: float = 1.0


def identity(size: int, like: Tensor) -> Iterator[Tensor]:
    """An identity matrix, a few rows at a time."""
    for start in range(0, size, _ROWS):
        rows = like.new_zeros(min(_ROWS, size - start), size)
        rows.diagonal(start).fill_(1)
        yield rows


def _changed_directions(
    shrunk: Callable[[Tensor], Tensor], size: int, like: Tensor
) -> Tensor | None:
    """Orthonormal rows outside whose span `shrunk` changes nothing, unless they would be many."""
    generator, eps = torch.Generator().manual_seed(0), torch.finfo(like.dtype).eps
    found = like.new_empty(0, size)
    while 3 * len(found) < size:
        probes = torch.randn(max(_ROWS, len(found) // 2), size, generator=generator, device="cpu")
        probes = probes.to(like)
        changes = probes - shrunk(probes)
        left = changes - changes @ found.T @ found
        if len(found) and left.norm(dim=1).max() <= _ROUNDINGS * eps * math.sqrt(size):
            return found
        found = torch.linalg.qr(torch.cat((found, changes)).T).Q.T
    return None


def shared_root(form: Form, like: Tensor) -> SharedRoot:
    """Write out the root of a form that has a `head`. `like` has the form's dtype and device."""
    subspace, prior_std = form.subspace, form.scales.prior_std
    assert subspace.head is not None
    size = subspace.head.width

    def shrunk(rows: Tensor) -> Tensor:
        return form.distribution.shared_root(subspace.project_features(rows))

    if size > _WIDEST_SQUARE and isinstance(subspace, Full) and not subspace.head.others:
        down = _changed_directions(lambda rows: shrunk(rows) / prior_std, size, like)
        if down is not None:
            up = (shrunk(down) - down * prior_std).T
            return SharedRoot(down.contiguous(), up.contiguous(), prior_std)
    needed, remedy = (
        2 * size * subspace.width * like.element_size(),
        "Use predict, or a narrower last layer",
    )
    require_free(needed, like.device, "This module", remedy)
    return SharedRoot(torch.cat([shrunk(rows).T for rows in identity(size, like)], 1))


def class_roots(form: Form, like: Tensor) -> Tensor:
    """Return R (Q, K, W) for a form that has a `head`: class c has the variance |R[:, c] h|^2."""
    assert form.subspace.head is not None
    units = torch.eye(size := form.subspace.head.width, dtype=like.dtype, device=like.device)
    roots = [some.mT for some in form.distribution.class_roots(units)]
    short = [torch.linalg.qr(some, "r").R if some.shape[1] > size else some for some in roots]
    return torch.cat(short).transpose(0, 1)


def root(form: Form, like: Tensor) -> Tensor:
    """Return R (Q, P), where the variance of a row j of J is |R j|^2."""
    if not form.exact:
        draws = form.draws()
        return (draws - draws.mean(0)) / math.sqrt(len(draws) - 1)
    size = form.subspace.n_params
    rows = torch.cat([form.root(some).T for some in identity(size, like)], 1)
    return torch.linalg.qr(rows, mode="r").R.contiguous() if len(rows) > 2 * size else rows
