"""A fixed, sparse linear map from a layer's S positions to the output's Q, such as upsampling."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.scratch import at_once

#: Entries that are gathered at once, and the most that are held of the map while it is measured.
_GATHERED, _MOST_TAPS = 1 << 22, 1 << 26
#: How far apart, along each axis, the positions are that share a probe. Each is tried in turn.
_PERIODS = 1, 2, 3, 4, 5, 7, 11, 17, 29, 53, 101, 257, 1021, 4093


class Resampling(NamedTuple):
    """The map as T tiles, in each of which t outputs are combinations of the same m inputs."""

    #: Each tile's inputs, (T, m), and its outputs' weights on them, (T, t, m).
    sources: Tensor
    weights: Tensor
    #: Each tile's outputs, (T, t), where Q fills a tile up; and each output's index in that, (Q,).
    places: Tensor
    slots: Tensor
    inputs: int

    @classmethod
    def of(cls, sources: Tensor, weights: Tensor, inputs: int) -> "Resampling":
        """Tile a map in which each output has `weights` on its `sources`, both (Q, m)."""
        outputs, device = len(sources), sources.device
        sources, order = sources.masked_fill(weights == 0, inputs).sort(1)
        width = max(1, int((sources < inputs).sum(1).max()))
        sources, weights = sources[:, :width] % inputs, weights.gather(1, order[:, :width])
        hashes = torch.randint(1 << 62, (width,), generator=torch.Generator(), device="cpu")
        keys, order = (sources * hashes.to(device)).sum(1).sort(stable=True)
        _, group, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
        size = min(int(counts[group].median()), 2 * outputs // len(counts))
        room = (counts + size - 1) // size * size
        slots, every = torch.empty_like(order), torch.arange(outputs, device=device)
        slots[order] = every + ((room - counts).cumsum(0) - (room - counts))[group]
        places = order.new_full((int(room.sum()),), outputs).index_put_((slots,), every)
        places = places.view(-1, size)
        return cls(sources[places[:, 0]], _tiled(weights, places), places, slots, inputs)

    def tiles(self, columns: int) -> Iterator[slice]:
        """Yield runs of tiles, short enough to gather this many `columns` for each position."""
        entries = max(self.weights.shape[1:]) * columns
        step = max(1, at_once(_GATHERED, 4 * self.weights.element_size()) // entries)
        return (slice(start, start + step) for start in range(0, len(self.weights), step))

    def tiled(self, values: Tensor) -> Tensor:
        """Arrange `values` (Q, X) as (T, t, X)."""
        return _tiled(values, self.places)

    def forward(self, values: Tensor) -> Tensor:
        """Map `values` (S, X) to (Q, X)."""
        out = values.new_empty(*self.places.shape, values.shape[1])
        for at in self.tiles(values.shape[1]):
            torch.bmm(self.weights[at].to(values), values[self.sources[at]], out=out[at])
        return out.flatten(0, 1)[self.slots]

    def backward(self, values: Tensor) -> Tensor:
        """Map `values` (Q, X) to (S, X) by the transpose."""
        out, tiled = values.new_zeros(self.inputs, values.shape[1]), self.tiled(values)
        for at in self.tiles(values.shape[1]):
            shares = self.weights[at].to(values).mT @ tiled[at]
            out.index_put_((self.sources[at],), shares, accumulate=True)
        return out

    def picked(self, values: Tensor, examples: Tensor, outputs: Tensor) -> Tensor:
        """Map `values` (N, S, X) to just the `outputs` (R,) of the `examples` (R,), as (R, X)."""
        slots = self.slots[outputs]
        weights, sources = self.weights.flatten(0, 1), self.sources[slots // self.places.shape[1]]
        flat, sources = values.flatten(0, 1), sources + examples[:, None] * self.inputs
        return torch.nn.functional.embedding_bag(
            sources, flat, mode="sum", per_sample_weights=weights[slots].to(values)
        )

    def squares(self, values: Tensor) -> Tensor:
        """Return the squared norms, (K, Q), of what each of `values` (K, S, X) is mapped to."""
        out = values.new_empty(len(values), *self.places.shape)
        for at in self.tiles(len(values) * values.shape[2]):
            weights, near = self.weights[at].to(values), values[:, self.sources[at]]
            if weights.shape[1] > weights.shape[2]:  # the neighbours' products are the fewer
                out[:, at] = (weights @ (near @ near.mT)).mul_(weights).sum(3).clamp_min_(0)
            else:
                out[:, at] = (weights @ near).square_().sum(3)
        return out.flatten(1)[:, self.slots]


def _tiled(values: Tensor, places: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, 0, 0, 1))[places]


def measured(
    push: Callable[[Tensor], Tensor], like: Tensor, grid: tuple[int, ...], eps: float
) -> Resampling | None:
    """Find the map that `push` applies to each example's classes, if all have one, which is sparse.

    `push` takes values `like` these, (N, S, K), and has the rounding unit `eps`. Positions of the
    `grid` that lie a period apart share a probe, and further probes spell out which of them an
    output has read. The period grows until no output reads two.
    """
    (examples, inputs, classes), base = like.shape, 2 ** int(-math.log2(eps) / 2)

    def push_rows(rows: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % (examples * classes)))
        each = padded.view(-1, examples, classes, inputs).mT.contiguous()
        return torch.cat([push(one).mT.flatten(0, 1)[: len(rows)] for one in each])[: len(rows)]

    every, trial = torch.arange(inputs, device=like.device).view(grid), noise(like, inputs, 1)
    alike = push(trial.expand_as(like).contiguous())
    if not agrees(alike, expected := alike[0, :, :1].clone(), eps):
        return None
    del alike
    tried = 0
    for period in _PERIODS:
        starts = list(product(*(range(min(period, length)) for length in grid)))
        if len(starts) == tried or len(starts) * len(expected) > _MOST_TAPS:
            break
        tried = len(starts)
        members = [every[tuple(slice(at, None, period) for at in one)].flatten() for one in starts]
        powers = base ** torch.arange(math.ceil(math.log(len(members[0]), base) - 1e-9))
        planes = like.new_zeros(tried, 1 + len(powers), inputs)
        for plane, own in zip(planes, members, strict=True):
            plane[0, own] = 1
            plane[1:, own] = (torch.arange(len(own)) // powers[:, None] % base).to(like)
        pushed = push_rows(planes.flatten(0, 1)).unflatten(0, planes.shape[:2])
        weights = pushed[:, 0]
        digits = (pushed[:, 1:] / weights[:, None]).nan_to_num_().clamp_(0, base).round_().long()
        ranks = (digits * powers.to(like.device)[:, None]).sum(1)
        pairs = zip(members, ranks, strict=True)
        sources = torch.stack([own[rank.clamp_max(len(own) - 1)] for own, rank in pairs], 1)
        if agrees((weights.T * trial[sources, 0]).sum(1, True), expected, eps):
            return Resampling.of(sources, weights.T, inputs)
    return None


def noise(like: Tensor, *shape: int) -> Tensor:
    """Return fixed random numbers from -1 to 1, which any floating-point dtype holds exactly."""
    draws = torch.randint(-128, 128, shape, generator=torch.Generator(), device="cpu")
    return draws.to(like).div_(128)


def agrees(found: Tensor, expected: Tensor, eps: float) -> bool:
    """Whether two results of a map differ only by rounding."""
    return bool((found - expected).abs_().max() <= 16 * eps * expected.abs().max())
