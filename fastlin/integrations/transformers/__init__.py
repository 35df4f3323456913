"""Uncertainty for each token of a Hugging Face language model's text."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._api.posterior import Posterior, predictor_of
from ..._data import IGNORED, Batch, Conventions, Inputs, Padding, as_batch
from ..._jacobian import Jacobian
from ..._model import locked
from ..._predict import Predictor
from ..._runtime.errors import FastlinError
from ._generation import generated
from ._tokens import TokenScores, token_scores

__all__ = ["Scores", "generate", "score"]


@dataclass(frozen=True)
class Scores:
    """The uncertainty of each token in N sequences of S tokens, from `score` or `generate`.

    Each attribute has shape (N, S), and the scores are 0 outside `mask`. Entry t describes token t,
    as predicted from the tokens before it. All the scores describe the model's own logits:
    `calibrate` scales their variance, but its temperature is not applied.

    For a last layer, `variance` and `novelty` are exact, unless the logits are soft-capped, as in
    Gemma 2. With a cap, the noise applies to the logits before the cap. Where they are not exact,
    `variance` generally comes from 56 or more draws, and `novelty` from 16 or more. Such a variance
    is within a factor of 1.5 for 95% of tokens. After `SGD`, both scores come from the samples.

    Attributes:
        tokens: The tokens' ids.
        mask: True for the tokens that were scored. It is False for padding, for a prompt, and for a
            causal model's first token.
        log_prob: The model's own log-probability of the token.
        variance: The variance of that log-probability under the posterior.
        entropy: The entropy of the model's own distribution over tokens, in nats.
        mutual_information: How much the token would tell about the weights, in nats. It treats the
            32 likeliest tokens separately, and all the others as one class.
        max_prob: The probability that the model gives its likeliest token.
        novelty: The share of the prior's variance that remains after the fit, from 0 to 1. It is
            measured on the position's logits, minus their mean. Use `mean("novelty")` to find text
            that is unlike the training data.
    """

    tokens: Tensor
    mask: Tensor
    log_prob: Tensor
    variance: Tensor
    entropy: Tensor
    mutual_information: Tensor
    max_prob: Tensor
    novelty: Tensor

    def mean(self, name: str) -> Tensor:
        """Return the mean of attribute `name` over each sequence's scored tokens, of shape (N,)."""
        if name not in TokenScores._fields:
            raise FastlinError(f"name must be one of {TokenScores._fields}, not {name!r}.")
        values: Tensor = getattr(self, name)
        return values.sum(1) / self.mask.sum(1).clamp_min(1)

    @property
    def sequence_score(self) -> Tensor:
        """Each sequence's mean mutual information, of shape (N,).

        To find unfamiliar text, use `mean("novelty")` instead.
        """
        return self.mean("mutual_information")


def _language_model(posterior: Posterior) -> Predictor:
    conventions = (predictor := predictor_of(posterior)).bound.conventions
    if (
        not (conventions.causal or conventions.seq2seq)
        or predictor.likelihood.task != "classification"
    ):
        raise FastlinError(
            "This needs a causal or sequence-to-sequence language model, fitted with "
            "task='classification'. For any other, use posterior.predict."
        )
    if predictor.bound.ranks.size > 1:
        raise FastlinError("Tokens are scored on one rank. Load the posterior without a group.")
    return predictor


def _causal(
    conventions: Conventions, inputs: dict[str, Any], labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tokens, and which of them to score. Left padding is kept from moving the positions."""
    if not isinstance(tokens := inputs.get("input_ids", labels), Tensor) or tokens.ndim != 2:
        raise FastlinError(
            "Pass input_ids of shape (N, S), as tokenizer(..., return_tensors='pt') gives."
        )
    real = conventions.real_tokens(Inputs((), inputs))
    real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real.to(tokens.device)
    if not real[:, 0].all() and "position_ids" in conventions.arguments:
        inputs.setdefault("position_ids", (real.cumsum(1) - 1).clamp_min(0))
    scored = real & pad(real[:, :-1], (1, 0))
    if labels is None:
        return tokens, scored
    labels = labels.to(tokens.device)
    if labels.shape != tokens.shape or ((labels != tokens) & (labels != IGNORED)).any():
        raise FastlinError(
            "labels must be input_ids, unshifted, with -100 at the tokens to leave out."
        )
    return tokens, scored & (labels != IGNORED)


def _after_prompts(predictor: Predictor, inputs: dict[str, Any], labels: Tensor) -> int | None:
    """If prompts are most of the positions, ask for no logits there, and count the others."""
    takes = "logits_to_keep" in predictor.bound.conventions.arguments
    if not takes or "logits_to_keep" in inputs or predictor.form.subspace.head is None:
        return None
    needed = int((labels != IGNORED).any(0).cumsum(0).count_nonzero())
    # Such logits do not line up with the tokens, so padding on the right could not be trimmed.
    if not 0 < 2 * needed <= labels.shape[1]:
        return None
    inputs["logits_to_keep"] = needed
    return needed


def score(posterior: Posterior, /, *, batch_size: int | None = None, **inputs: Any) -> Scores:
    """Return `Scores` that say how sure the model is of each token in the given text.

    Args:
        posterior: The posterior of a language model's logits.
        batch_size: The number of sequences in a forward pass. The default is the fit's batch size,
            or fewer if the sequences are long.
        inputs: The model's own keyword arguments, as a tokenizer returns them. For a causal model,
            the `input_ids` are scored, except where any `labels` are -100. For a
            sequence-to-sequence model, the `labels` are scored.
    """
    conventions = (predictor := _language_model(posterior)).bound.conventions
    whole, causal = as_batch(inputs, 0), conventions.causal
    inputs, labels = dict(whole.inputs.kwargs), whole.labels
    tokens: Tensor | None
    needed = None
    if causal:
        tokens, mask = _causal(conventions, inputs, labels)
        labels = pad(tokens[:, 1:].where(mask[:, 1:], IGNORED), (0, 1), value=IGNORED)
        needed = _after_prompts(predictor, inputs, labels)
    elif labels is None or labels.ndim != 2:
        raise FastlinError("Pass the tokens to score as `labels`, of shape (N, S).")
    else:
        if "decoder_input_ids" not in inputs:
            labels = conventions.without_padding(labels)
        tokens, mask = whole.labels, labels != IGNORED

    def trimmed(padding: Padding) -> None:  # the padding's logits would cost as much to score
        batches.trim(replace(padding, restores=False), regroup=True)

    def scored(batch: Batch, jacobian: Jacobian) -> list[Tensor]:
        assert batch.labels is not None
        width, trim, shape = batch.labels.shape[1], batch.trim, jacobian.output.shape
        kept = range(width)[trim.positions if trim and trim.padding.by_token else slice(None)]
        kept = kept[-needed:] if needed else kept
        wanted = batch.labels[:, kept.start : kept.stop].clamp_min(0).long()
        before = shape[1] - wanted.shape[1] if len(shape) == 3 else -1
        if before < 0 or int(wanted.max()) >= shape[2]:
            raise FastlinError(
                f"The posterior's output, of shape {tuple(shape)}, is not the logits of these "
                "tokens. Fit without `output=`, and use the model's own tokenizer."
            )
        found = token_scores(predictor.form, jacobian, pad(wanted, (before, 0)), width / len(kept))
        ends = kept.start, width - kept.stop
        own = batch.numbered(torch.arange(shape[0], device=jacobian.output.device))
        return [own, *(pad(values.view(shape[:2])[:, before:], ends) for values in found)]

    with locked(predictor.bound.model):
        predictor.bind()
        predictor.form.require_variance()
        batches = predictor.bound.batches((inputs, labels), batch_size)
        parts = predictor.each(batches, "scoring", scored, products_only=True, trimmed=trimmed)
    examples, *found = (torch.cat(values) for values in zip(*parts, strict=True))
    found = [values[examples.argsort()] for values in found]
    assert tokens is not None
    tokens, mask = tokens.to(found[0].device), mask.to(found[0].device)
    found = [(values.roll(1, 1) if causal else values).where(mask, 0) for values in found]
    if not all(values.isfinite().all() for values in found):
        raise FastlinError("The model's output or its gradient is NaN or infinite on this text.")
    return Scores(tokens, mask, *found)


def generate(posterior: Posterior, /, *, batch_size: int | None = None, **arguments: Any) -> Scores:
    """Generate text with the model's own `generate`, in eval mode, and return the text's `Scores`.

    In the result, `tokens` holds the generated sequences, and `mask` is True at the new tokens, up
    to the end of each text. The scores describe the model's own logits, before any temperature or
    other processing.

    Args:
        posterior: The posterior of a language model's logits.
        batch_size: The number of sequences in a forward pass, as for `score`.
        arguments: The keyword arguments for `model.generate`, such as a tokenizer's output and
            `max_new_tokens`.
    """
    model, conventions = (bound := _language_model(posterior).bound).model, bound.conventions
    if not conventions.native:
        raise FastlinError(
            "The model has no `generate`. Generate the text yourself, and call score."
        )
    with locked(model):
        tokens, new, inputs = generated(model, conventions.causal, arguments)
        found = score(posterior, batch_size=batch_size, **inputs)
    first = (tokens.shape[1] - found.tokens.shape[1], 0)  # a decoder's, which nothing predicts
    return Scores(tokens, new, *(pad(getattr(found, name), first) for name in TokenScores._fields))
