"""The Gauss-Newton matrix of a last layer under a softmax, without a row for each class.

For features h and probabilities p, the block of classes c and k is minus the sum of p[c] p[k] h h'.
So one row for each example, p times h, gives every block off the diagonal. Each row of blocks sums
to zero, which gives the rest with no cancellation.
"""

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Decomposition
from .._jacobian.features import Features, Head
from .._jacobian.mixed import Mixed, SoftmaxRoot
from .._operators import Block
from .._runtime.scratch import at_once, piece_on

#: Entries of rows, in float64, that are multiplied at once.
_PIECE = 1 << 19


class SoftmaxSums:
    """Takes the blocks that it suits, and at the end of a pass adds them to the `sums`."""

    def __init__(self, sums: Decomposition) -> None:
        self._sums, self._height = sums, 0
        self._head: Head | None = None
        self._lower: Tensor | None = None
        #: Features, and the probabilities times the root of what their example counts for.
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._step = at_once(piece_on(sums.like.device, _PIECE) // sums.width, 8 * sums.width)

    def take(self, block: Block) -> bool:
        """Take `block` if it is a softmax's, and the rows then outnumber the columns."""
        jacobian, sums = block.jacobian, self._sums
        term = jacobian.terms[0][1] if len(jacobian.terms) == 1 and jacobian.rows is None else None
        if not isinstance(term, Mixed) or block.target is not None or sums.like.is_mps:
            return False
        inner, root = term.inner, term.root
        if not (isinstance(inner, Features) and isinstance(root, SoftmaxRoot)):
            return False
        plain = inner.slopes is None and root.slopes is None and self._head in (None, inner.head)
        whole = inner.classes * inner.head.width == jacobian.n_params == sums.width
        if not (plain and whole and root.grouping == (inner.classes, inner.positions)):
            return False
        count = jacobian.n_rows if block.observed is None else int(block.observed.sum())
        if sums.height + self._height + count <= sums.width:
            return False
        sums.require(sums.width)
        both = torch.stack((root.probs, root.scales)).flatten(1)
        probs, scales = inner.by_feature(both).double()
        self._head, self._height = inner.head, self._height + count
        self._waiting.append((inner.features, probs * (scales.norm(dim=1) / probs.sum(1))[:, None]))
        if len(self._waiting) * len(probs) >= self._step:
            self._sum()
        return True

    def _sum(self) -> None:
        features, probs = map(torch.cat, zip(*self._waiting, strict=True))
        self._waiting, width = [], self._sums.width
        if self._lower is None:
            self._lower = probs.new_zeros(width, width)
        for h, p in zip(features.split(self._step), probs.split(self._step), strict=True):
            kernels.add_lower(self._lower, (p[:, :, None] * h.double()[:, None]).flatten(1).T)

    def flush(self) -> None:
        """Add all that has been taken to the sums."""
        if self._waiting:
            self._sum()
        if self._lower is None or (head := self._head) is None:
            return
        gram, self._lower = kernels.mirrored(self._lower).neg_(), None
        blocks = gram.view(head.classes, head.width, head.classes, head.width)
        own = blocks.diagonal(0, 0, 2).zero_()
        own.sub_(blocks.sum(2).permute(1, 2, 0))
        columns = torch.arange(len(gram), device=gram.device)
        order = head.gather(columns[None]).flatten().argsort()
        self._sums.add_gram(gram[order[:, None], order], self._height)
        self._height = 0
