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
    """A guard's scores and decisions for N inputs, as returned by `Guard.check`.

    The decisions are `unfamiliar`, `prediction_set` and `accepted`. Each has a guarantee that holds
    for any model and any amount of held-out data. The guarantees are for familiar inputs, meaning
    new examples that are drawn independently from the same distribution as the held-out set. They
    cover those inputs as a whole, not each class separately. If some held-out examples repeat
    training examples or each other, the guarantees hold whether or not new examples repeat too.

    An input whose logits or novelty are NaN or infinite has p-value 0 and infinite risk. It is
    unfamiliar, is never accepted, and has every class in its prediction set.

    A tagger, which classifies each token, gets a verdict for each token. So read (N, tokens) for
    (N,) below, and "tokens" for "inputs". These points apply to a tagger:

    - The guarantees hold however a sentence's tokens depend on each other.
    - Padding has label -100, p-value 1, zero for the other scores, and False for every decision.
    - `prediction_set` and `accepted` guarantee nothing for the kinds of token that the held-out
      data labels -100, such as the later pieces of a word.
    - Each token has its own novelty only if `params` includes a last linear layer whose input has
      the sentences along its first axis. Otherwise a sentence's tokens share one novelty.

    Attributes:
        novelty: How unlike the training data each input is, from 0 to 1, of shape (N,). Only the
            order matters, since familiar and unfamiliar inputs may both be close to 0.
        p_value: The share of held-out inputs that are at least as novel as each input, counting the
            input itself among them, of shape (N,).
        mask: A boolean tensor of shape (N,) that is False at padding.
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
        """The class that the model predicts, of shape (N,). A lone logit gives 1 if positive."""
        return self._of_classifier("label", self._label)

    @property
    def probs(self) -> Tensor:
        """The class probabilities, of shape (N, C). A model with one logit gives two columns.

        They are the model's softmax, at the temperature that best fits the held-out labels.
        """
        if self._probs is None:
            self._thresholds.require_labels("probs")
            logits = self._of_classifier("probs", self._logits)
            gaps = softmax.tempered(logits, self._thresholds.temperature)
            self._probs = gaps.softmax(-1).masked_fill(~self.mask[..., None], 0)
        return self._probs

    @property
    def risk(self) -> Tensor:
        """A score for being either wrong or unfamiliar, of shape (N,).

        Higher is worse, and 0 means about even odds.
        """
        return self._of_classifier("risk", self._risk)

    def unfamiliar(self, false_alarms: float = 0.05) -> Tensor:
        """Return a boolean tensor (N,) that is True for inputs unlike the training data.

        On average over held-out sets, at most the share `false_alarms` of familiar inputs is
        flagged. This guarantee needs at least `1 / false_alarms - 1` held-out examples, and no
        labels.
        """
        return (self.p_value <= self._thresholds.p_value_limit(false_alarms)) & self.mask

    def prediction_set(self, level: float = 0.9) -> Tensor:
        """Return a boolean tensor (N, C) that is True for each class that an input may belong to.

        On average over held-out sets, the set holds the true class for at least the share `level`
        of familiar inputs. This guarantee needs at least `level / (1 - level)` labelled held-out
        examples.

        A set always holds `label`. If the model's accuracy is above `level`, a set holds only
        `label`.
        """
        limit = self._thresholds.misfit_limit(level, self._size)
        misfit = softmax.misfit(self._of_classifier("prediction_set", self._logits))
        return ((misfit <= limit[..., None]) | ~self._usable[..., None]) & self.mask[..., None]

    def accepted(self, error_rate: float = 0.02) -> Tensor:
        """Return a boolean tensor (N,) that is True for familiar inputs with a low enough risk.

        For at least 90% of held-out sets, at most the share `error_rate` of the accepted familiar
        inputs are mistakes. This guarantee holds only if you choose `error_rate` before you see how
        many inputs it accepts. It needs about `5 / error_rate` labelled held-out examples if the
        model makes few mistakes, and more if it makes many. If the held-out labels support no limit
        on the risk, this method warns and accepts nothing.

        At any `error_rate`, an input is refused if it is more novel than about 95% of the held-out
        inputs. So an input that `unfamiliar(0.05)` flags is seldom accepted.

        A tagger needs `5 / error_rate` sentences, times the ratio of the longest sentence's length
        to the mean length. Its guarantee weights each sentence by its length, up to a cap. The cap
        is the longest length in a random fifth of the held-out sentences.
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
