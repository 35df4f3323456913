"""A classifier's labels, which may be soft or have weights, as class numbers with weights."""

import torch
from torch import Tensor

from .._data import Batch
from .._data.weights import broadcast
from .._likelihood import Link

#: The likeliest classes of a soft label, which are each kept. One draw stands for the others.
_KEPT = 3


def plain_labels(
    link: Link, batch: Batch, shape: tuple[int, ...], real: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """What `Link.labelled` gives, and each label's weight. A soft label's place may recur."""
    if (shares := link.soft(batch, shape)) is not None and link.axis is None:
        batch = batch._replace(labels=batch.required_labels("Calibration").round())
    places, labels = link.labelled(batch, shape, real)
    weights = torch.ones(len(places), dtype=torch.float64, device="cpu")
    if shares is not None:
        rows, labels, weights = _as_classes(shares[places], batch.number)
        places = places[rows]
    if batch.weights is not None:
        each = broadcast(batch, shape)
        each = each if link.axis is None else each.mean(link.axis)
        weights = weights * each.flatten().cpu()[places]
    return places, labels, weights


def _as_classes(shares: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """For probabilities (M, C): each plain label's row, its class, and its share of that row.

    The shares of a row's labels sum to one, and their expectation is the row.
    """
    parts, classes = shares.topk(min(_KEPT, shares.shape[1]))
    if (rest := shares.scatter(1, classes, 0)).any():
        drawn = (rest + 1e-300).multinomial(1, generator=torch.Generator().manual_seed(seed))
        parts, classes = torch.cat((parts, rest.sum(1, True)), 1), torch.cat((classes, drawn), 1)
    rows, columns = parts.nonzero().T
    return rows, classes[rows, columns], parts[rows, columns]
