"""Ranks taking turns at the batches, and sending each other what they found."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._data import Batch, prefetched
from .._kernels import Segments
from .._memory import allocate
from .._ranks import Shard
from .features import Features, Head
from .linearizer import Linearizer
from .operator import Jacobian
from .rows import Rows

#: Entries that a rank sends in one exchange.
_WINDOW = 1 << 24

Build = Callable[[Batch], Jacobian]


def in_turns(
    batches: Iterable[Batch], build: Build, linearizer: Linearizer, shard: Shard
) -> Iterator[tuple[Batch, Jacobian]]:
    """Each batch with its Jacobian, or this rank's columns of it. One rank builds each."""
    team, source = shard.team, iter(batches)

    def own(batch: Batch) -> Jacobian:
        return build(next(prefetched([batch], linearizer.subject.device)))

    def news(jacobian: Jacobian | None) -> dict[str, Any] | None:
        if jacobian is None:
            return None
        features = jacobian.features
        return {
            "shape": jacobian.output.shape,
            "normalised": linearizer.notes.normalised,
            "features": features
            and [features.head.describe(), features.positions, features.slopes is not None],
        }

    while turn := [_kept(batch) for batch in islice(source, team.size)]:
        mine, told = team.attempt(
            lambda: own(turn[team.rank]) if team.rank < len(turn) else None, news
        )
        told = told[: len(turn)]
        linearizer.notes.normalised = told[0]["normalised"]
        if shard.by_columns:
            jacobians = _by_columns(mine, told, linearizer, shard)
        elif all(item["features"] for item in told):
            jacobians = _features(mine, told, linearizer, shard)
        else:
            linearizer.notes.add("Ranks", "every rank ran some batches, which had no features")
            jacobians = map(own, turn)
        del mine
        yield from zip(turn, jacobians, strict=True)
        del jacobians


def _kept(batch: Batch) -> Batch:
    """A loader may fill the same tensors again for its next batch."""
    return batch.map(lambda tensor: tensor.detach().clone())


def _spread(
    mine: list[Tensor], shapes: list[list[tuple[int, ...]]], linearizer: Linearizer, shard: Shard
) -> list[list[Tensor]]:
    """Each rank's tensors, given the shapes of them all."""
    sizes = [[torch.Size(shape).numel() for shape in each] for each in shapes]
    subject = linearizer.subject
    flat = torch.zeros(max(map(sum, sizes)), dtype=subject.state_dtype, device=subject.device)
    if mine:
        flat[: sum(map(torch.numel, mine))] = torch.cat([tensor.flatten() for tensor in mine])
    return [
        [part.view(shape) for part, shape in zip(row[: sum(own)].split(own), each, strict=True)]
        for row, own, each in zip(shard.team.gather(flat), sizes, shapes, strict=False)
    ]


def _features(
    mine: Jacobian | None, told: list[dict[str, Any]], linearizer: Linearizer, shard: Shard
) -> Iterator[Jacobian]:
    heads, shapes = [Head.described(item["features"][0]) for item in told], []
    for head, item in zip(heads, told, strict=True):
        classes, inputs = head.weight.shape
        rows = torch.Size(item["shape"]).numel() // classes
        own = [tuple(item["shape"]), (rows, inputs + (head.bias is not None))]
        shapes.append(own + [(rows, classes)] * item["features"][2])
    sent = []
    if mine is not None and (term := mine.features):
        sent = [mine.output, term.features] + ([] if term.slopes is None else [term.slopes])
    jacobians = []
    for head, item, (output, features, *slopes) in zip(
        heads, told, _spread(sent, shapes, linearizer, shard), strict=True
    ):
        term = Features(head, features.clone(), slopes[0] if slopes else None, item["features"][1])
        jacobians.append(Jacobian.of(output.clone(), linearizer.columns.width, None, term))
    return iter(jacobians)


def _copy_columns(out: Tensor, pieces: list[tuple[range, Tensor]], start: int) -> None:
    """Fill `out` with the columns from `start` on."""
    for columns, piece in pieces:
        low, high = max(start, columns.start), min(start + out.shape[1], columns.stop)
        if low < high:
            part = piece[:, low - columns.start : high - columns.start]
            out[: len(piece), low - start : high - start] = part


def _of_columns(output: Tensor, matrix: Tensor, shard: Shard) -> Jacobian:
    width = matrix.shape[1]
    return Jacobian(output, width, Rows(matrix, Segments([(0, width)])), [], shard.sum_columns)


def own_columns(jacobian: Jacobian, linearizer: Linearizer, shard: Shard) -> Jacobian:
    """Of a Jacobian that every rank has built."""
    columns, output = shard.columns(jacobian.width), jacobian.output
    shape = jacobian.height, len(columns)
    matrix = allocate(shape, linearizer.subject.dtype, output.device, zero=True)
    _copy_columns(matrix, jacobian.pieces(), columns.start)
    return _of_columns(output, matrix, shard)


def _by_columns(
    mine: Jacobian | None, told: list[dict[str, Any]], linearizer: Linearizer, shard: Shard
) -> Iterator[Jacobian]:
    team, subject = shard.team, linearizer.subject
    shapes = [[tuple(item["shape"])] for item in told]
    outputs = [own[0] for own in _spread([mine.output] if mine else [], shapes, linearizer, shard)]
    heights, each = [o.numel() for o in outputs], len(shard.columns(linearizer.columns.width))
    pieces = mine.pieces() if mine else []
    matrices = allocate((sum(heights), each), subject.dtype, subject.device, zero=False)
    step = max(1, _WINDOW // (team.size * max(heights)))
    for start in range(0, each, step):
        parts = matrices.new_zeros(team.size, max(heights), min(step, each - start))
        for rank, part in enumerate(parts):
            _copy_columns(part, pieces, rank * each + start)
        for matrix, part in zip(matrices.split(heights), team.exchange(parts), strict=False):
            matrix[:, start : start + step] = part[: len(matrix)]
    pairs = zip(outputs, matrices.split(heights), strict=True)
    return iter([_of_columns(output, matrix, shard) for output, matrix in pairs])
