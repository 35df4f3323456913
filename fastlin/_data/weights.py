"""The weight of each example, as a batch gives it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._runtime.errors import FastlinError
from .arrays import input_tensor

if TYPE_CHECKING:
    from .batch import Batch
    from .batches import Batches

#: A smaller weight counts as zero, since float32 could not hold its root.
_NEGLIGIBLE = 1e-70


def weight_tensor(value: Any, number: int, *, of_noise: bool) -> Tensor:
    """Batch `number`'s weights, checked. If `of_noise`, `value` holds standard deviations."""
    what = f"The {'values of noise_std' if of_noise else 'weights'} in batch {number}"
    given = input_tensor(value, what).detach()
    if given.is_complex() or given.is_nested or given.layout != torch.strided:
        raise FastlinError(f"{what} must be a dense tensor of real numbers, one for each example.")
    given = torch.atleast_1d(given.to(torch.float32 if given.is_mps else torch.float64))
    weights = given**-2 if of_noise else given
    if not (usable := (given >= 0) & given.isfinite() & weights.isfinite()).all():
        rule = "positive." if of_noise else "not negative. A weight of zero leaves an example out."
        raise FastlinError(f"{what} include {given[~usable][0]:g}. They must be finite and {rule}")
    return weights.where(weights > _NEGLIGIBLE, 0)


@contextmanager
def blaming_extremes(batches: "Batches", dtype: torch.dtype) -> Iterator[None]:
    """Explain a failure by the first batch's weights, if they are too extreme for `dtype`."""
    weights = None if batches.conventions.roles.weights is None else batches.peek(1)[0].weights
    try:
        yield
    except FastlinError as error:
        largest = 0.0 if weights is None else float(weights.max())
        if not largest or abs(math.log(largest)) < 0.8 * math.log(torch.finfo(dtype).max):
            raise
        raise FastlinError(
            f"The largest weight, or 1 / noise_std^2, in the first batch is {largest:.2g}, "
            f"too far from 1 for {dtype}. Rescale the weights, or pass dtype=torch.float64."
        ) from error


def broadcast(batch: "Batch", shape: tuple[int, ...], *, of_labels: bool = False) -> Tensor:
    """A batch's weights, expanded to the `shape` of its output, or else `of_labels`."""
    weights, shape = batch.weights, tuple(shape) or (1,)
    assert weights is not None
    if (
        (layout := batch.layout) is not None
        and layout.flat
        and math.prod(shape) == sum(layout.sizes)
    ):
        parts = zip(layout.names, layout.shapes, strict=True)
        return layout.join({name: _expanded(weights, part, batch) for name, part in parts}).view(
            shape
        )
    # Batching graphs puts their vectors of labels end to end.
    flat = of_labels and len(shape) == 1 and not shape[0] % weights.numel()
    if flat and weights.shape != shape and _owners(batch, shape[0], len(weights)) is None:
        return weights.flatten().repeat_interleave(shape[0] // weights.numel())
    return _expanded(weights, shape, batch)


def _expanded(weights: Tensor, shape: tuple[int, ...], batch: "Batch") -> Tensor:
    """`weights` run along the first axes, or along all but the second, which has the channels."""
    given = tuple(weights.shape)
    if given[0] != shape[0] and (owners := _owners(batch, shape[0], given[0])) is not None:
        weights = weights[owners.to(weights.device)]
    if len(weights) == shape[0]:
        own = tuple(weights.shape)
        if weights.squeeze().shape == tuple(n for n in shape if n != 1):
            return weights.reshape(shape)
        if weights.numel() == len(weights):
            own = own[:1]
        for form in own + (1,) * (len(shape) - len(own)), (own[0], 1, *own[1:]):
            if len(form) == len(shape) and all(n in (1, shape[at]) for at, n in enumerate(form)):
                return weights.reshape(form).expand(shape)
    raise FastlinError(
        f"The weights in {batch.name} have shape {given}, which does not suit labels or outputs of "
        f"shape {shape}. Give one weight for each example, or for each label."
    )


def _owners(batch: "Batch", rows: int, examples: int) -> Tensor | None:
    """The input that gives the example of each of `rows` nodes or atoms, if just one could."""
    indexes = [t for t in batch.inputs.tensors() if t.dtype == torch.int64 and t.shape == (rows,)]
    each = list(range(examples))
    found = [t for t in indexes if t.unique_consecutive().tolist() == each]
    return found[0] if found and all(map(found[0].equal, found)) else None
