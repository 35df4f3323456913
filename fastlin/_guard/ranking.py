"""Conformal p-values: the rank of a new score among held-out ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: The most rows of one example that are held out. They are drawn at random, so a larger example,
#: such as an image's pixels, has only this weight.
MOST_ROWS = 4096
#: The most scores that are kept. Past that, a p-value is raised by up to about a thousandth of it.
_MOST = 1 << 14
#: Scores are raised by this share, so that rounding cannot lift a new score above one that it ties.
_ROUNDING = 1e-5
#: The bits of an index that each step of a search finds.
_BITS = 5


class Ranking(NamedTuple):
    """The order statistics of held-out scores, of which a larger one is stranger.

    An example may have several rows, such as a sentence's tokens, which depend on each other in
    any way. So a new row is ranked as if all `size` rows of its example were at least as strange.
    Pool the new example with the held-out ones: at most a share `a` of the pooled rows have a rank
    of `a` or less, and every example is as likely as any other to hold them. Hence the expected
    number of new rows with a p-value of `a` or less is at most `a` times the expected `size`.
    """

    #: (K + 1,): ascending scores, after a first entry of minus infinity.
    scores: Tensor
    #: (K + 1,): how many held-out rows come after each. The first is the number of rows.
    after: Tensor

    @classmethod
    def of(cls, scores: Tensor) -> "Ranking":
        count = len(scores)
        after = torch.arange(count, device="cpu")
        if count > _MOST:
            steps = torch.linspace(0, 1, _MOST, dtype=torch.float64, device="cpu")
            after = (count**steps).round().long().unique() - 1
        after = after.flip(0)
        kept = scores.float().sort(descending=True).values[after]
        return cls(
            torch.cat((kept.new_tensor([-torch.inf]), kept + _ROUNDING * kept.abs())),
            torch.cat((after.new_tensor([count]), after)).float(),
        )

    def p_value(self, scores: Tensor, size: Tensor) -> Tensor:
        """The share of rows, held-out or of the same example, that may be at least as strange."""
        if torch.compiler.is_compiling():  # ONNX has no `searchsorted`
            below = self._last(lambda at: self.scores[at] < scores[..., None], scores)
        else:
            below = torch.searchsorted(self.scores[1:], scores.contiguous())
        return self._share(below, size)

    def limit(self, share: float, size: Tensor) -> Tensor:
        """The largest score whose p-value is above `share`. It is infinite if every one's is."""
        scores = torch.cat((self.scores[1:], torch.full_like(self.scores[:1], torch.inf)))
        return scores[self._last(lambda at: self._share(at, size[..., None]) > share, size)]

    def to(self, device: torch.device) -> "Ranking":
        return Ranking(self.scores.to(device), self.after.to(device))

    def _share(self, at: Tensor, size: Tensor) -> Tensor:
        return (size + self.after[at]) / (size + self.after[:1])

    def _last(self, holds: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """The last index at which `holds`, or 0. It is given a last axis of indices to try."""
        last = self.scores.shape[0] - 1
        found = torch.zeros_like(like, dtype=torch.long)
        for bit in reversed(range(0, last.bit_length(), _BITS)):
            steps = torch.arange(0, 1 << bit + _BITS, 1 << bit, device=like.device)
            tried = (found[..., None] + steps).clamp_max(last)
            found = torch.where(holds(tried), tried, 0).amax(-1)
        return found
