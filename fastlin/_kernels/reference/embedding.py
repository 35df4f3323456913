"""T-wide tangents and cotangents of a table look-up.

`tables` is the table's slice of the state, (T, V, D), contiguous within a sample. `ids` is an int64
vector (R,). The row `padding` is held fixed, as autograd holds it; -1 stands for no such row.
"""

import torch
from torch import Tensor

from ..dispatch import kernel


@kernel(lambda draw: (draw.state(3, 7, 37), draw.indices(7, 19), 2))
def embedding_jvp(tables: Tensor, ids: Tensor, padding: int) -> Tensor:
    """The rows `ids` of each table, (T, R, D), in the state's dtype."""
    out = tables.new_empty(len(tables), len(ids), tables.shape[2])
    for table, rows in zip(tables, out, strict=True):  # over all T at once, torch copies the tables
        torch.index_select(table, 0, ids, out=rows)
    return out if padding < 0 else out.masked_fill_((ids == padding)[:, None], 0)


@kernel(lambda draw: (draw.state(3, 7, 37), draw(3, 19, 37), draw.indices(7, 19), 2))
def embedding_accumulate(tables: Tensor, g: Tensor, ids: Tensor, padding: int) -> None:
    """Add `g` (T, R, D) to the rows `ids` of each table. Ids may repeat."""
    if padding >= 0:
        g = g.masked_fill((ids == padding)[:, None], 0)
    for table, rows in zip(tables, g.to(tables.dtype), strict=True):
        table.index_add_(0, ids, rows)
