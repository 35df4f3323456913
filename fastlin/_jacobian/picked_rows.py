"""Writing out a few rows of a last layer, at a cost that does not grow with the rest of them."""

import torch
from torch import Tensor

from .._tape import State
from .features import HeadTerm
from .mixed import Mixed
from .term import Term
from .weighted import Weighted


def add_head_rows_(term: Term, out: State, rows: Tensor) -> bool:
    """Add these `rows` of `term` to `out`, and return True, if it is a last layer's."""
    # Each row is a sum of a few of the layer's own: those at `places`, times `shares`.
    places, shares = rows[:, None], None
    if type(term) is Weighted:
        shares, term = term.factors_at(places), term.inner
    if isinstance(term, Mixed) and isinstance(term.inner, HeadTerm):
        (places, own), term = term.root.columns(rows), term.inner
        shares = own if shares is None else own * shares
    if not isinstance(term, HeadTerm):
        return False
    places, positions, head = places.flatten(), term.positions, term.head
    classes = places // positions % term.classes
    plain = term.written(places // (positions * term.classes) * positions + places % positions)
    features = plain.features if shares is None else plain.features * shares.reshape(-1, 1)
    if plain.slopes is not None:
        features = features * plain.slopes.expand(-1, term.classes).gather(1, classes[:, None])
    blocks = features.new_zeros(len(rows), term.classes, head.width)
    owners = torch.arange(len(rows), device=rows.device).repeat_interleave(len(places) // len(rows))
    blocks.index_put_((owners, classes), features, accumulate=True)
    for view, at, part in head.paired(out, blocks):
        view[:, at] += part.to(view)
    return True
