"""Ranks taking turns at the batches, and sending each other what they found."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._data import Batch, prefetched
from .._jacobian import Jacobian, OutputInfo
from .._jacobian.features import Features, Head
from .._planner import Linearizer
from .._runtime.memory import allocate_padded
from .._runtime.ranks import Shard

#: Entries that a rank sends in one exchange.
_WINDOW = 1 << 24

#: What the other ranks need to know of a Jacobian before its tensors arrive.
_Summary = dict[str, Any]


def _summary(jacobian: Jacobian | None) -> _Summary | None:
    if jacobian is None:
        return None
    term = jacobian.features
    features = term and [term.head.describe(), term.positions, term.slopes is not None]
    noise = None if jacobian.noise is None else jacobian.noise.tolist()
    return {
        "shape": jacobian.output.shape,
        "info": jacobian.info,
        "features": features,
        "noise": noise,
    }


def in_turns(
    batches: Iterable[Batch],
    build: Callable[[Batch], Jacobian],
    linearizer: Linearizer,
    shard: Shard,
) -> Iterator[tuple[Batch, Jacobian]]:
    """Each batch with its Jacobian, or this rank's columns of it. One rank builds each."""
    ranks, source = shard.ranks, iter(batches)

    def own(batch: Batch) -> Jacobian:
        return build(next(prefetched([batch], linearizer.adapter.device)))

    while turn := [batch.copy() for batch in islice(source, ranks.size)]:
        mine, summaries = ranks.run_each(
            lambda: own(turn[ranks.rank]) if ranks.rank < len(turn) else None, _summary
        )
        summaries = summaries[: len(turn)]
        jacobians: Iterable[Jacobian]
        if shard.by_columns:
            jacobians = _by_columns(mine, summaries, linearizer, shard)
        elif all(summary["features"] for summary in summaries):
            jacobians = _features(mine, summaries, linearizer)
        else:
            linearizer.log.add("Ranks", "every rank ran some batches, which had no features")
            jacobians = map(own, turn)
        del mine
        for batch, jacobian, summary in zip(turn, jacobians, summaries, strict=True):
            jacobian.info = OutputInfo.described(summary["info"])
            jacobian.noise = summary["noise"] and jacobian.output.new_tensor(summary["noise"])
            yield batch, jacobian
        del jacobians, jacobian


def _all_gather(
    mine: list[Tensor], shapes: list[list[tuple[int, ...]]], linearizer: Linearizer
) -> list[list[Tensor]]:
    """Each rank's tensors, given this one's and the shapes of them all."""
    sizes = [[torch.Size(shape).numel() for shape in each] for each in shapes]
    adapter = linearizer.adapter
    flat = torch.zeros(max(map(sum, sizes)), dtype=adapter.state_dtype, device=adapter.device)
    if mine:
        flat[: sum(map(torch.numel, mine))] = torch.cat([tensor.flatten() for tensor in mine])
    return [
        [part.view(shape) for part, shape in zip(row[: sum(own)].split(own), each, strict=True)]
        for row, own, each in zip(linearizer.ranks.all_gather(flat), sizes, shapes, strict=False)
    ]


def _features(
    mine: Jacobian | None, summaries: list[_Summary], linearizer: Linearizer
) -> list[Jacobian]:
    """Every rank's Jacobian, where each is a last layer's features."""
    heads, shapes = [Head.described(item["features"][0]) for item in summaries], []
    for head, item in zip(heads, summaries, strict=True):
        rows = torch.Size(item["shape"]).numel() // (classes := head.classes)
        own = [tuple(item["shape"]), (rows, head.width)]
        shapes.append(own + [(rows, classes)] * item["features"][2])
    sent = []
    if mine is not None and (term := mine.features):
        sent = [mine.output, term.features] + ([] if term.slopes is None else [term.slopes])
    jacobians = []
    for head, item, (output, features, *slopes) in zip(
        heads, summaries, _all_gather(sent, shapes, linearizer), strict=True
    ):
        term = Features(head, features.clone(), slopes[0] if slopes else None, item["features"][1])
        jacobians.append(Jacobian.of(output.clone(), linearizer.columns.n_params, None, term))
    return jacobians


def _copy_columns(out: Tensor, pieces: list[tuple[range, Tensor]], start: int) -> None:
    """Fill `out` with the columns from `start` on."""
    for columns, piece in pieces:
        low, high = max(start, columns.start), min(start + out.shape[1], columns.stop)
        if low < high:
            part = piece[:, low - columns.start : high - columns.start]
            out[: len(piece), low - start : high - start] = part


def _of_columns(output: Tensor, matrix: Tensor, shard: Shard) -> Jacobian:
    jacobian = Jacobian.of_matrix(output, matrix)
    jacobian.all_reduce = shard.sum_columns
    return jacobian


def own_columns(jacobian: Jacobian, dtype: torch.dtype, shard: Shard) -> Jacobian:
    """This rank's columns of a Jacobian that every rank has built in full."""
    columns, output = shard.columns(jacobian.n_params), jacobian.output
    matrix = allocate_padded((jacobian.n_rows, len(columns)), dtype, output.device, zero=True)
    _copy_columns(matrix, jacobian.pieces(), columns.start)
    return replace(_of_columns(output, matrix, shard), info=jacobian.info, noise=jacobian.noise)


def _by_columns(
    mine: Jacobian | None, summaries: list[_Summary], linearizer: Linearizer, shard: Shard
) -> list[Jacobian]:
    """This rank's columns of every rank's Jacobian. Their rows lie side by side."""
    ranks, adapter = shard.ranks, linearizer.adapter
    shapes = [[tuple(item["shape"])] for item in summaries]
    outputs = [own[0] for own in _all_gather([mine.output] if mine else [], shapes, linearizer)]
    heights, each = [o.numel() for o in outputs], len(shard.columns(linearizer.columns.n_params))
    pieces = mine.pieces() if mine else []
    matrices = allocate_padded((sum(heights), each), adapter.dtype, adapter.device, zero=False)
    step = max(1, _WINDOW // (ranks.size * max(heights)))
    for start in range(0, each, step):
        parts = matrices.new_zeros(ranks.size, max(heights), min(step, each - start))
        for rank, part in enumerate(parts):
            _copy_columns(part, pieces, rank * each + start)
        for matrix, part in zip(matrices.split(heights), ranks.all_to_all(parts), strict=False):
            matrix[:, start : start + step] = part[: len(matrix)]
    pairs = zip(outputs, matrices.split(heights), strict=True)
    return [_of_columns(output, matrix, shard) for output, matrix in pairs]
