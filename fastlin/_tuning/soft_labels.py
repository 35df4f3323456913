"""Labels that are class probabilities, as a few plain labels with weights."""

import torch
from torch import Tensor

#: The likeliest classes of a soft label, which are each kept. One draw stands for the others.
_KEPT = 3


def as_classes(shares: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """For probabilities (M, C): each plain label's row, its class, and its share of that row.

    The shares of a row's labels sum to one, and their expectation is the row.
    """
    parts, classes = shares.topk(min(_KEPT, shares.shape[1]))
    if (rest := shares.scatter(1, classes, 0)).any():
        drawn = (rest + 1e-300).multinomial(1, generator=torch.Generator().manual_seed(seed))
        parts, classes = torch.cat((parts, rest.sum(1, True)), 1), torch.cat((classes, drawn), 1)
    rows, columns = parts.nonzero().T
    return rows, classes[rows, columns], parts[rows, columns]
