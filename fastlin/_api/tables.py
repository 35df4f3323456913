"""A form written out as matrices, so that its moments are a few products with a layer's inputs."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._forms import Form, LowRank, Samples, Sketched, WideHead
from .._jacobian.features import Head
from .._runtime.memory import require_free

#: Rows of an identity that go through a form at once.
_ROWS = 512
#: Past so many features, a root is held as the prior's and a correction, if that has a low rank.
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


def shared_head(form: Form) -> Head | None:
    """The last layer, if the form gives each of its classes the same covariance."""
    if isinstance(form, Sketched):
        return form.head
    return form.spectrum.head if isinstance(form, LowRank | WideHead) else None


def width_of(head: Head) -> int:
    """Its features, with the bias's column."""
    return head.weight.shape[1] + (head.bias is not None)


def _identity(size: int, like: Tensor) -> Iterator[Tensor]:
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
    """For a form with a `shared_head`. `like` has the form's dtype and device."""
    head = shared_head(form)
    assert head is not None and isinstance(form, LowRank | WideHead | Sketched)
    size = width_of(head)
    scales = form._own_scales[0] if isinstance(form, Sketched) else form.scales

    def shrunk(rows: Tensor) -> Tensor:
        rows = form.matrix.apply(rows) if isinstance(form, Sketched) else rows
        return form.spectrum.shrunk(rows, scales.ridge)

    if size > _WIDEST_SQUARE and not isinstance(form, Sketched):
        if (down := _changed_directions(shrunk, size, like)) is not None:
            up = (shrunk(down) - down).mul_(scales.prior_std).T
            return SharedRoot(down.contiguous(), up.contiguous(), scales.prior_std)
    columns = form.matrix.width if isinstance(form, Sketched) else size
    remedy = "Use predict, or a narrower last layer"
    require_free(2 * size * columns * like.element_size(), like.device, "This module", remedy)
    parts = [shrunk(rows).mul_(scales.prior_std).T for rows in _identity(size, like)]
    return SharedRoot(torch.cat(parts, 1))


def root(form: Form, like: Tensor) -> Tensor:
    """R (Q, P), where the variance of a row j of J is |R j|^2."""
    if not form.exact:
        assert isinstance(form, Samples)
        deviations = form.from_products(form.offsets[0], form.offsets).deviations
        assert deviations is not None
        return (deviations - deviations.mean(0)) / math.sqrt(len(deviations) - 1)
    size = form.n_params
    rows = torch.cat([form.factor_of(some).T for some in _identity(size, like)], 1)
    return torch.linalg.qr(rows, mode="r").R.contiguous() if len(rows) > 2 * size else rows


def mean(form: Form, like: Tensor) -> Tensor | None:
    """The mean offset (P,), or None if that is zero."""
    if not form.exact:
        assert isinstance(form, Samples)
        if form.centred and not form.has_targets:
            return None
        return form.from_products(form.offsets[0], form.offsets).mean_shift.clone()
    if not form.has_targets:
        return None
    offsets, shares = form.differentiated(like.new_zeros(1), {"shift": like.new_ones(1)})
    return shares[:, 0] @ offsets
