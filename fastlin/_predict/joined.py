"""The moments of several batches as one. Batches of unequal shape are padded with zeros."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._forms import Factor
from .._likelihood import Link
from .._runtime.log import counted
from .._runtime.memory import require_free
from .moments import Moments, RowMoments


def joined(parts: list[Moments], places: Sequence[int] | None = None) -> Moments:
    """Concatenate `parts`. Values are moved out of them, so only one field is ever held twice.

    If their examples were regrouped, they go back to their `places`.
    """
    if len(parts) == 1:
        return parts[0]
    whole = Joined(parts, places)
    if any(isinstance(part, RowMoments) for part in parts):
        return whole
    values = {}
    for name in reversed([field.name for field in fields(Moments)]):
        values[name] = getattr(whole, name)
        for part in parts:
            setattr(part, name, None)
    return Moments(**values)


def _padded(values: Tensor, shape: Sequence[int], fill: float) -> Tensor:
    if values.shape == tuple(shape):
        return values
    ends = (end for have, want in zip(values.shape, shape, strict=True) for end in (want - have, 0))
    return torch.nn.functional.pad(values, list(ends)[::-1], value=fill)


def padded_cat(
    parts: Sequence[Tensor | None],
    axis: int = 0,
    fill: float = 0,
    places: Sequence[int] | None = None,
) -> Any:
    """`torch.cat`, with the other axes padded to the longest; or None if any part is.

    With `places`, that is where each entry along the `axis` goes.
    """
    if len(given := [part for part in parts if part is not None]) < len(parts):
        return None
    shape = [max(lengths) for lengths in zip(*(part.shape for part in given), strict=True)]
    padded = (_padded(p, [*shape[:axis], p.shape[axis], *shape[axis + 1 :]], fill) for p in given)
    if places is None:
        return torch.cat([*padded], axis)
    out = given[0].new_empty(*shape[:axis], len(places), *shape[axis + 1 :])
    each = torch.tensor(places, device=out.device).split([part.shape[axis] for part in given])
    for at, part in zip(each, padded, strict=True):
        out.index_copy_(axis, at, part)
    return out


def _masks(parts: list[Moments], places: Sequence[int] | None) -> Tensor | None:
    """Which of the joined outputs are real. An axis on which all are has length one."""
    shapes = {part.output.shape[1:] for part in parts}
    masked = [part.real.shape[1:] for part in parts if part.real is not None]
    if len(shapes) == 1 and not masked:
        return None
    lengths = enumerate(zip(*shapes, strict=True))
    varies = [len(set(each)) > 1 or any(m[at] > 1 for m in masked) for at, each in lengths]
    masks = []
    for part in parts:
        output = part.output
        own = (n if vary else 1 for n, vary in zip(output.shape[1:], varies, strict=True))
        real = output.new_ones((), dtype=torch.bool) if part.real is None else part.real
        masks.append(real.expand(len(output), *own))
    return padded_cat(masks, places=places)


def _field(name: str) -> Any:
    return property(lambda self: self._cat([getattr(part, name) for part in counted(self.parts)]))


class Joined(Moments):
    """Joins each of its parts' fields when that is read."""

    def __init__(self, parts: list[Moments], places: Sequence[int] | None) -> None:
        self._cat, self._in_order = partial(padded_cat, places=places), places is None
        self.parts, self.samples = parts, parts[0].samples
        self.output, self.real = self._cat([part.output for part in parts]), _masks(parts, places)
        self.noise = self._cat([part.noise for part in parts])
        self.roots = self._cat([part.roots for part in parts])
        self._alike = len({part.output.shape[1:] for part in parts}) == 1
        self.independent = self._alike and all(part.independent for part in parts)
        self.classes = min(part.classes for part in parts)
        most = max(parts, key=lambda part: part.draws)
        self.draws, self.class_axis = most.draws, most.class_axis
        if any(part.sampled is not None for part in parts):
            exact = [torch.zeros_like(part.output, dtype=torch.bool) for part in parts]
            pairs = zip(parts, exact, strict=True)
            self.sampled = self._cat(
                [no if part.sampled is None else part.sampled for part, no in pairs]
            )
        if all(held := [part.summaries or {} for part in parts]):
            self.summaries = {name: self._cat([one[name] for one in held]) for name in held[0]}
        elif parts[0].summaries is not None:
            self.summaries = {}

    shift, variance, contrast = _field("shift"), _field("variance"), _field("contrast")

    @property
    def deviations(self) -> Tensor | None:  # type: ignore[override]
        needed = 2 * self.samples * self.output.nbytes * (self.summaries is None)
        require_free(needed, self.output.device, "Sampling", "Predict fewer inputs at a time")
        return self._cat([part.deviations for part in counted(self.parts)], 1)

    @property
    def blocks(self) -> Tensor | None:  # type: ignore[override]
        return self._cat([part.blocks for part in self.parts]) if self._alike else None

    @property
    def factor(self) -> Factor | None:  # type: ignore[override]
        rows, groups = list[Tensor](), list[Tensor]()
        for part in self.parts:
            if (factor := part.factor) is None or (
                rows and rows[0].shape[-1] != factor.rows.shape[1]
            ):
                return None
            rows.append(factor.rows.unflatten(0, part.output.shape))
            groups.append(factor.groups.view(part.output.shape))
        return Factor(self._cat(rows).flatten(0, -2), self._cat(groups).flatten())

    def covariances(self, size: int) -> Tensor | None:
        rows = [part for part in self.parts if isinstance(part, RowMoments)]
        whole = self._alike and self._in_order and len(rows) == len(self.parts)
        return rows[0].covariances(size, *rows[1:]) if whole else None

    def over_logits(self, link: Link, names: Sequence[str]) -> dict[str, Tensor]:
        found = [part.over_logits(link, names) for part in counted(self.parts)]
        return {name: self._cat([one[name] for one in found]) for name in names}
