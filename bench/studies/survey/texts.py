"""A language model's head: `fit`, `score` and `generate`, on GPT-2 with two layers."""

from typing import Any

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import fastlin
from fastlin.integrations.transformers import Scores, generate, score

from .feature import Feature, Race, relative_error

#: Tokens in a text, texts in a plain pass, and texts in the fit that `score` and `generate` use.
_TOKENS, _BATCH, _FITTED = 43, 16, 5
#: Both sides are given the scales.
_PRIOR_STD, _NOISE_STD = 0.04, 0.5


def _model() -> Any:
    config = GPT2Config(n_layer=2)
    config.pad_token_id = config.eos_token_id
    return GPT2LMHeadModel(config).eval()


def _texts(count: int, tokens: int = _TOKENS) -> dict[str, Tensor]:
    ids = torch.randint(50_000, (count, tokens))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _fit(model: Any, texts: dict[str, Tensor]) -> fastlin.Posterior:
    return fastlin.fit(model, texts, "classification", prior_std=_PRIOR_STD, noise_std=_NOISE_STD)


@torch.no_grad()
def _features(model: Any, ids: Tensor) -> list[Tensor]:
    """The head's inputs, batch by batch."""
    return [model.transformer(some, use_cache=False)[0] for some in ids.split(_BATCH)]


def _plain_fit(model: Any, ids: Tensor) -> Tensor:
    """The Cholesky factor of the precision that every row of the head shares."""
    precision = torch.eye(model.config.n_embd, dtype=torch.float64) / _PRIOR_STD**2
    for features in _features(model, ids):
        rows = features.flatten(0, 1).double()
        precision.addmm_(rows.T, rows, alpha=_NOISE_STD**-2)
    return torch.linalg.cholesky(precision).float()


def _plain_scores(factor: Tensor, features: Tensor, logits: Tensor, tokens: Tensor) -> list[Tensor]:
    """The scores that `_exact_scores` lists, of the `tokens` that these positions predict."""
    white = torch.linalg.solve_triangular(factor.T, features.flatten(0, 1), upper=True, left=False)
    shared = white.square().sum(1).view_as(tokens)
    logs = logits.log_softmax(2)
    probs, log_prob = logs.exp(), logs.gather(2, tokens[..., None])[..., 0]
    variance = shared * (1 - 2 * log_prob.exp() + torch.linalg.vector_norm(probs, dim=2).square())
    novelty = shared / (_PRIOR_STD**2 * features.square().sum(2))
    return [log_prob, variance, -logs.mul_(probs).sum(2), probs.amax(2), novelty]


@torch.no_grad()
def _plain_score(model: Any, factor: Tensor, ids: Tensor) -> list[Tensor]:
    pairs = zip(_features(model, ids[:, :-1]), ids[:, 1:].split(_BATCH), strict=True)
    parts = [_plain_scores(factor, rows, model.lm_head(rows), tokens) for rows, tokens in pairs]
    return [torch.cat(values) for values in zip(*parts, strict=True)]


def _exact_scores(scores: Scores) -> list[Tensor]:
    """All but the mutual information, which is an estimate, and which the plain way leaves out."""
    names = "log_prob", "variance", "entropy", "max_prob", "novelty"
    return [getattr(scores, name)[scores.mask] for name in names]


def _error(ours: Scores, plain: list[Tensor]) -> float:
    return max(relative_error(*pair) for pair in zip(_exact_scores(ours), plain, strict=True))


def _fitting(count: int) -> Race:
    model, texts, new = _model(), _texts(count), _texts(1)
    return Race(
        ours=lambda: _fit(model, texts),
        plain=lambda: _plain_fit(model, texts["input_ids"]),
        floor=lambda: _features(model, texts["input_ids"]),
        error=lambda ours, plain: _error(
            score(ours, **new), _plain_score(model, plain, new["input_ids"])
        ),
    )


def _fitted() -> tuple[Any, fastlin.Posterior, Tensor]:
    model, texts = _model(), _texts(_FITTED)
    return model, _fit(model, texts), _plain_fit(model, texts["input_ids"])


def _scoring(count: int) -> Race:
    (model, posterior, factor), texts = _fitted(), _texts(count)
    ids = texts["input_ids"]

    @torch.no_grad()
    def floor() -> None:
        for features in _features(model, ids[:, :-1]):
            model.lm_head(features)

    return Race(
        ours=lambda: score(posterior, **texts),
        plain=lambda: _plain_score(model, factor, ids),
        floor=floor,
        error=_error,
    )


def _generating(count: int) -> Race:
    model, posterior, factor = _fitted()
    arguments = _texts(1, 11) | {"max_new_tokens": count}

    def plain() -> list[Tensor]:
        wanted = {"output_logits": True, "output_hidden_states": True}
        made = model.generate(**arguments, **wanted, return_dict_in_generate=True)
        features = torch.stack([layers[-1][:, -1] for layers in made.hidden_states], 1)
        tokens = made.sequences[:, -len(made.logits) :]
        return _plain_scores(factor, features, torch.stack(made.logits, 1), tokens)

    return Race(
        ours=lambda: generate(posterior, **arguments),
        plain=plain,
        floor=lambda: model.generate(**arguments),
        error=_error,
    )


FEATURES = {
    "fit-language-model": Feature(
        title="`fit`, head of a two-layer GPT-2",
        build=_fitting,
        sizes=(5, 31),
        unit=f"texts of {_TOKENS} tokens",
        plain="the model's body, then a Cholesky factor of the features' Gram matrix",
        floor="the model's body, without its head",
        reason=(
            "fastlin hashes every weight, and runs the whole model twice on a few tokens to "
            "find and check its head. It takes an eigendecomposition, which `calibrate` needs, "
            "where the plain way takes a Cholesky factor."
        ),
    ),
    "score": Feature(
        title="`score`, head of a two-layer GPT-2",
        build=_scoring,
        sizes=(1, 7),
        unit=f"texts of {_TOKENS} tokens",
        plain="a forward pass and the closed forms, without the mutual information",
        floor="a forward pass",
        reason=(
            "Most of the time is the forward pass. The rest is the softmax over the vocabulary,"
            " and the draws for the mutual information."
        ),
    ),
    "generate": Feature(
        title="`generate`, head of a two-layer GPT-2",
        build=_generating,
        sizes=(5, 29),
        unit="new tokens",
        plain="the closed forms on the logits and features that the model's `generate` kept",
        floor="the model's own `generate`",
        reason=(
            "fastlin scores the finished text in one more forward pass, which serves every "
            "posterior and every way of decoding. The plain way keeps what greedy decoding "
            "computed."
        ),
    ),
}
