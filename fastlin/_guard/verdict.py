"""What a guard says of some inputs.

Each step is a tensor operation that ONNX has, and no branch depends on the data, so a module that
makes a verdict can be exported.
"""

import math

import torch
from torch import Tensor

from .._runtime.errors import warn
from . import softmax
from .ranking import MOST_ROWS
from .thresholds import Thresholds

#: The label of padding.
_IGNORED = -100


class Verdict:
    """A guard's scores for N inputs, and three decisions that follow from them.

    Each decision has a guarantee that holds for any model and any amount of held-out data, if new
    examples are drawn independently from the same distribution as the held-out ones. It is for
    those examples as a whole, not for each class. If some held-out examples repeat training ones
    or each other, it holds whether or not new examples repeat too.

    For a tagger, read (N, tokens) for (N,), and "tokens" for "inputs". A sentence's tokens may
    depend on each other in any way. Padding has label -100, p-value 1 and zeros elsewhere, and
    every decision on it is False. Sets and acceptance have no guarantee for kinds of token that
    the held-out data labels -100, such as the later pieces of a word. A sentence's tokens share one
    novelty unless `params` has a last linear layer whose input has the sentences first.

    An input whose logits or novelty are NaN or infinite has p-value 0 and infinite risk. It is
    unfamiliar, is never accepted, and has every class in its set.

    Attributes:
        novelty: (N,), from 0 to 1. Higher is less like the training data. Only the order
            matters: familiar and unfamiliar inputs may both be close to 0.
        p_value: (N,). The share of held-out inputs, and this one, that are at least as novel.
        mask: (N,). False at padding.
    """

    def __init__(
        self,
        thresholds: Thresholds,
        logits: Tensor | None,
        novelty: Tensor,
        mask: Tensor | None = None,
    ) -> None:
        """`logits` has the shape of `novelty` and `mask`, and then an axis of classes."""
        self._thresholds = thresholds = thresholds.to(novelty.device)
        self.mask = torch.ones_like(novelty, dtype=torch.bool) if mask is None else mask.bool()
        self.novelty = novelty.float().masked_fill(~self.mask, 0)
        self._size = self.novelty.new_ones(1)
        if novelty.ndim > 1:
            self._size = self.mask.float().sum(tuple(range(1, novelty.ndim)), keepdim=True)
            self._size = self._size.clamp_max(MOST_ROWS)
        self._usable = self.novelty.isfinite()
        self._probs: Tensor | None = None
        self._logits = self._label = self._risk = None
        if logits is not None and thresholds.risk is not None:
            self._logits = logits = softmax.by_class(logits)
            self._usable = self._usable & softmax.usable(logits)
            self._label = logits.argmax(-1).masked_fill(~self.mask, _IGNORED)
            self._risk = self._filled(thresholds.risk.of(logits, self.novelty), math.inf, 0)
        self.p_value = self._filled(thresholds.novelty.p_value(self.novelty, self._size), 0, 1)

    @property
    def label(self) -> Tensor:
        """(N,): the model's own class. With one logit, it is 1 where that is positive."""
        return self._of_classifier("label", self._label)

    @property
    def probs(self) -> Tensor:
        """(N, C): the softmax at the temperature that suits the held-out labels best.

        One logit gives two columns.
        """
        if self._probs is None:
            self._thresholds.require_labels("probs")
            logits = self._of_classifier("probs", self._logits)
            gaps = softmax.tempered(logits, self._thresholds.temperature)
            self._probs = gaps.softmax(-1).masked_fill(~self.mask[..., None], 0)
        return self._probs

    @property
    def risk(self) -> Tensor:
        """(N,): one ranking for "wrong or unfamiliar". Higher is worse; 0 is about even odds."""
        return self._of_classifier("risk", self._risk)

    def unfamiliar(self, false_alarms: float = 0.05) -> Tensor:
        """Which inputs are unlike the training data: boolean (N,).

        Guarantee: on average over held-out sets, at most a share `false_alarms` of familiar inputs
        is flagged. That takes at least `1 / false_alarms - 1` held-out examples, and no labels.
        """
        return (self.p_value <= self._thresholds.p_value_limit(false_alarms)) & self.mask

    def prediction_set(self, level: float = 0.9) -> Tensor:
        """The classes that each input may have: boolean (N, C). A set always holds `label`.

        Guarantee: on average over held-out sets, the true class is in the set for at least a share
        `level` of familiar inputs. That takes at least `level / (1 - level)` labelled held-out
        examples. If the model is right more often than `level`, a set is just its `label`.
        """
        limit = self._thresholds.misfit_limit(level, self._size)
        misfit = softmax.misfit(self._of_classifier("prediction_set", self._logits))
        return ((misfit <= limit[..., None]) | ~self._usable[..., None]) & self.mask[..., None]

    def accepted(self, error_rate: float = 0.02) -> Tensor:
        """Which inputs are familiar, and have a risk low enough to act on: boolean (N,).

        At any `error_rate`, it refuses inputs that are more novel than about 95% of the held-out
        ones, so it seldom accepts one that `unfamiliar(0.05)` flags.

        Guarantee: for at least 90% of held-out sets, at most a share `error_rate` of the familiar
        inputs that are accepted are mistakes. That is for an `error_rate` that you choose before
        seeing how much it accepts. It takes about `5 / error_rate` labelled held-out examples if
        the model makes few mistakes, and more if it makes many.

        A tagger needs that many sentences, times the longest one's length over their mean. A
        sentence that is longer than all of a random fifth of the held-out ones has only the weight
        of the longest of those.

        If the held-out labels support no limit on the risk, it warns and accepts nothing.
        """
        limit = self._thresholds.risk_limit(error_rate)
        if limit == -math.inf and not torch.compiler.is_compiling():
            warn(self._thresholds.why_none_accepted(error_rate))
        return self._thresholds.accepts(error_rate, self.risk, self.novelty) & self.mask

    def __len__(self) -> int:
        return len(self.novelty)

    def __repr__(self) -> str:
        classes = "" if self._logits is None else f", classes={self._logits.shape[-1]}"
        return f"Verdict(shape={tuple(self.novelty.shape)}{classes})"

    def _filled(self, scores: Tensor, unusable: float, padding: float) -> Tensor:
        return scores.masked_fill(~self._usable, unusable).masked_fill(~self.mask, padding)

    def _of_classifier(self, name: str, values: Tensor | None) -> Tensor:
        self._thresholds.require_classes(name)
        assert values is not None
        return values
