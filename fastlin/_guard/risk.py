"""Risk: one ranking for "wrong or unfamiliar", from the novelty and the softmax's doubt."""

from typing import NamedTuple

import torch
from torch import Tensor

from .softmax import doubt

#: The log odds of being unfamiliar are 0 at a surprise of `_EVEN`, and rise `_STEEPNESS` times as
#: fast as it does.
_EVEN, _STEEPNESS = 3.0, 1.5
#: The share of held-out scores, and the least number of them, that give the tail its slope.
_TAIL, _FEWEST_IN_TAIL = 0.1, 10
_KNOTS = 10
#: The share of held-out inputs, the least novel, that may be accepted.
_FAMILIAR = 0.95
#: Scores that differ by less than this share of their size may differ by rounding alone.
_RESOLUTION = 1e-3


class Surprise(NamedTuple):
    """Minus the logarithm of the share of held-out scores that are at least as large, smoothed.

    It is straight between a few quantiles. Past the last it keeps rising as an exponential tail
    would, and before the first it keeps falling slowly, so that extreme scores do not tie.
    """

    #: (K,): where each straight piece starts, its width, and its slope. The last has no end.
    starts: Tensor
    widths: Tensor
    slopes: Tensor

    @classmethod
    def of(cls, scores: Tensor) -> "Surprise":
        scores = scores.double().sort().values
        count = len(scores)
        tail = min(0.5, max(_TAIL, _FEWEST_IN_TAIL / count))
        shares = torch.linspace(0, 1 - tail, _KNOTS, dtype=torch.float64, device="cpu")
        starts = scores[(shares * count).long()]
        least = (_RESOLUTION * starts.abs()).clamp_min(1e-12)
        excess = (scores[scores >= starts[-1]] - starts[-1]).mean()
        widths = torch.cat((starts.diff(), excess[None])).maximum(least)
        slopes = torch.cat((-(-shares).log1p().diff(), shares.new_ones(1))) / widths
        widths[-1] = torch.finfo(torch.float32).max
        return cls(starts.float(), widths.float(), slopes.float())

    def __call__(self, scores: Tensor) -> Tensor:
        past = scores[..., None] - self.starts
        rise = (past.clamp_min(0).minimum(self.widths) * self.slopes).sum(-1)
        return rise - 0.01 * (1 - past[..., 0].clamp_max(0)).log()


class Risk(NamedTuple):
    """The logarithm of the odds of a mistake plus the odds of being unfamiliar."""

    surprise: Surprise
    #: The logits' temperature. Unlike that of `probs`, it owes nothing to the examples on which
    #: the risk's limits are tested.
    temperature: float
    #: The novelty past which no input is accepted.
    most_novel: float

    @classmethod
    def shaped_by(cls, novelty: Tensor, temperature: float) -> "Risk":
        most = float(novelty.sort().values[int(_FAMILIAR * len(novelty))])
        return cls(Surprise.of(novelty), temperature, most + _RESOLUTION * abs(most))

    def of(self, logits: Tensor, novelty: Tensor) -> Tensor:
        wrong = doubt(logits, self.temperature)
        unfamiliar = _STEEPNESS * (self.surprise(novelty) - _EVEN)
        # ONNX's translation of `logaddexp` overflows.
        return wrong.maximum(unfamiliar) + (1 + (-(wrong - unfamiliar).abs()).exp()).log()

    def if_familiar(self, risk: Tensor, novelty: Tensor) -> Tensor:
        """`risk`, or infinity for inputs that are more novel than nearly all the held-out ones.

        The held-out labels say nothing of how often the model is right on such inputs.
        """
        return risk.masked_fill(novelty > self.most_novel, torch.inf)

    def to(self, device: torch.device) -> "Risk":
        return self._replace(surprise=Surprise(*[part.to(device) for part in self.surprise]))
