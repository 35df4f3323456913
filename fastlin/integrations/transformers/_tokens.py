"""A posterior's uncertainty at each position of a batch, without holding its sampled logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _kernels as kernels
from ..._forms import Form
from ..._jacobian import Jacobian
from ..._likelihood import Link
from ..._predict.estimates import draws_for, pooled
from ..._runtime.scratch import at_once, piece_on

#: The likeliest tokens, which are followed one by one. The rest are one class, with a spread.
_LIKELIEST = 32
#: Pairs of opposite draws, where the logits' law is known.
_PAIRS = 64
#: Logits that are worked on at once, few enough to stay in a CPU's cache.
_AT_ONCE = 1 << 20
#: Multiply-adds up to which each position takes a backward pass of its own, for an exact variance.
_MOST_WORK = 2e9
#: The novelty compares draws with the prior's behind them: at least 16, and all but 40.
_COMPARED, _UNCOMPARED = 16, 40


class TokenScores(NamedTuple):
    """The scores of the tokens at M positions."""

    log_prob: Tensor
    variance: Tensor
    entropy: Tensor
    mutual_information: Tensor
    max_prob: Tensor
    novelty: Tensor


class _Softmax(NamedTuple):
    """What is kept of M distributions over the vocabulary."""

    log_prob: Tensor
    entropy: Tensor
    #: The likeliest tokens and their probabilities, (M, K).
    likeliest: Tensor
    probs: Tensor
    #: The sum of the other tokens' probabilities, and of the squares of those.
    rest: Tensor
    rest_squares: Tensor


def _wide(values: Tensor) -> Tensor:
    """`values` in float64, on their own device unless it lacks that dtype."""
    return (values.cpu() if values.is_mps else values).double()


def _pieces(logits: Tensor, each: int) -> list[slice]:
    """The positions of `logits` in pieces, for work that takes `each` entries at a position."""
    step = max(1, at_once(piece_on(logits.device, _AT_ONCE), 16) // each)
    return [slice(start, start + step) for start in range(0, len(logits), step)]


def _likeliest(probs: Tensor) -> Tensor:
    """`topk`'s indices. In a large vocabulary, they lie in the runs with the largest maxima."""
    count, size = min(_LIKELIEST, probs.shape[1]), probs.shape[1] // 64 * 64
    if size < 256 * count:
        return probs.topk(count).indices
    runs = probs[:, :size].unflatten(1, (-1, 64)).amax(2).topk(count, sorted=False).indices
    places = (64 * runs[..., None] + torch.arange(64, device=runs.device)).flatten(1)
    last = torch.arange(size, probs.shape[1], device=runs.device).expand(len(probs), -1)
    places = torch.cat((places, last), 1)
    return places.gather(1, probs.gather(1, places).topk(count).indices)


def _softmax(logits: Tensor, tokens: Tensor, others: Tensor | None) -> _Softmax:
    """`others` (M, V), if given, is filled with the probabilities of all but the likeliest."""
    parts = []
    for at in _pieces(logits, logits.shape[1]):
        logs = logits[at].log_softmax(1)
        probs, log_prob = logs.exp(), logs.gather(1, tokens[at, None])[:, 0]
        entropy, likeliest = -logs.mul_(probs).sum(1), _likeliest(probs)
        own = probs.gather(1, likeliest)
        rest = probs.scatter_(1, likeliest, 0).sum(1)
        if others is not None:
            others[at] = probs
        parts.append((log_prob, entropy, likeliest, own, rest, probs.square_().sum(1)))
    return _Softmax(*map(torch.cat, zip(*parts, strict=True)))


def _information(softmax: _Softmax, deviations: Tensor, spread: Tensor, size: int) -> Tensor:
    """The mutual information, from draws and their opposites.

    `deviations` (T, M, K + 1) are of the likeliest logits and then of the others' mean, about which
    those have the variance `spread` (T, M). A vocabulary has `size` tokens.
    """
    probs = torch.cat((softmax.probs, softmax.rest[:, None]), 1)
    logs, deviations = _wide(probs).clamp_min(1e-300).log(), _wide(deviations)
    gain = (_wide(spread) / 2).clamp(0, math.log(size))
    logits, gain = logs + torch.cat((deviations, -deviations)), gain.repeat(2, 1)
    logits[..., -1] += gain  # a lognormal's mean, and what it tells of a token within the rest
    within = (logits.softmax(2)[..., -1] * gain).mean(0)
    return (Link(-1).mutual_information(logits) + within).to(softmax.rest)


def _in_closed_form(
    logits: Tensor, tokens: Tensor, variance: Tensor
) -> tuple[_Softmax, Tensor, Tensor]:
    """Score independent logits, which have one `variance` (M,) at each position."""
    softmax = _softmax(logits, tokens, None)
    own = softmax.log_prob.exp()
    others = softmax.probs.where(softmax.likeliest != tokens[:, None], 0).square().sum(1)
    in_rest = (softmax.likeliest != tokens[:, None]).all(1)
    others += (softmax.rest_squares - own.square() * in_rest).clamp_min(0)
    of_log_prob = variance * (softmax.log_prob.expm1().square() + others)

    # Orthogonal draws have the right covariance exactly, which is all that a small variance needs.
    draws = torch.empty(_PAIRS, softmax.probs.shape[1] + 1, dtype=torch.float64, device="cpu")
    kernels.fill_normal(draws, 0, 1.0)
    draws = torch.linalg.qr(draws).Q * _PAIRS**0.5
    share = (softmax.rest_squares.sqrt() / softmax.rest.clamp_min(1e-30)).square().clamp_max(1)
    variances = variance[:, None] * torch.cat((torch.ones_like(softmax.probs), share[:, None]), 1)
    parts, stds = [], _wide(variances).sqrt()
    draws = draws.to(stds.device)
    for at in _pieces(logits, 4 * draws.numel()):
        spread = (variance * (1 - share))[at].expand(_PAIRS, -1)
        deviations = draws[:, None] * stds[at]
        parts.append(
            _information(_Softmax(*(t[at] for t in softmax)), deviations, spread, logits.shape[1])
        )
    return softmax, of_log_prob, torch.cat(parts)


def _squares(deviations: Tensor, logits: Tensor) -> Tensor:
    """Sum the squares of t `deviations` of the `logits` (M, V), about each row's mean: (M,)."""
    some = deviations.view(-1, *logits.shape)
    parts = (some[:, at] for at in _pieces(logits, len(some) * logits.shape[1]))
    return torch.cat([(part - part.mean(2, True)).square_().sum((0, 2)) for part in parts])


def _share(left: Tensor, prior: Tensor) -> Tensor:
    """The share of the `prior` variance that is `left`. If there was none, none was explained."""
    return (left / prior).masked_fill(prior == 0, 1).clamp_max(1)


def _from_samples(
    form: Form, jacobian: Jacobian, logits: Tensor, tokens: Tensor
) -> tuple[_Softmax, Tensor, Tensor, Tensor]:
    """Score from the samples, reducing each one's logits before computing the next's.

    The novelty sets the first few against the prior's draws that they came from, whose errors are
    much the same.
    """
    softmax = _softmax(logits, tokens, others := torch.empty_like(logits))
    followed, parts = torch.cat((softmax.likeliest, tokens[:, None]), 1), []
    compared = wanted = min(form.shard.samples, max(_COMPARED, form.shard.samples - _UNCOMPARED))
    left = prior = logits.new_zeros(())
    for some in form.deviations(jacobian):
        some, sums = some.view(-1, *logits.shape), []
        if wanted > 0:
            left, wanted = left + _squares(some[:wanted], logits), wanted - len(some)
        picked = some.gather(2, followed.expand(len(some), -1, -1))
        for at in _pieces(logits, len(some) * logits.shape[1]):
            centred = some[:, at].sub_(picked[:, at, :1])  # so that no squares cancel
            weighted = centred * others[at]
            sums.append(torch.stack((weighted.sum(2), weighted.mul_(centred).sum(2))))
        parts.append(
            (picked - picked[..., :1], *torch.cat(sums, 2) / softmax.rest.clamp_min(1e-30))
        )
        del some, centred
    for some in form.prior_deviations(jacobian, compared, left):
        prior = prior + _squares(some, logits)
        del some
    picked, mean, square = map(torch.cat, zip(*parts, strict=True))
    moved = picked[..., -1] - (picked[..., :-1] * softmax.probs).sum(2) - mean * softmax.rest
    deviations, spread = torch.cat((picked[..., :-1], mean[..., None]), 2), square - mean.square()
    information = _information(softmax, deviations, spread, logits.shape[1])
    return softmax, moved.square().mean(0), information, _share(left, prior)


def _exact_variance(form: Form, jacobian: Jacobian, logits: Tensor, tokens: Tensor) -> Tensor:
    """Return each log-probability's variance, from its gradient in the parameters."""
    slopes = (
        logits.softmax(1).neg_().scatter_add_(1, tokens[:, None], torch.ones_like(logits[:, :1]))
    )
    parts, step = [], max(1, 4 * _AT_ONCE // max(jacobian.n_rows, jacobian.n_params))
    for at in torch.arange(len(logits), device=logits.device).split(step):
        cotangents = logits.new_zeros(len(at), *logits.shape)
        cotangents[at - at[0], at] = slopes[at]
        gradients = logits.new_zeros(len(at), jacobian.n_params)
        jacobian.add_vjp_(gradients, cotangents.flatten(1))
        parts.append(form.root(gradients).square().sum(1))
    return torch.cat(parts)


def token_scores(form: Form, jacobian: Jacobian, tokens: Tensor, padded: float = 1) -> TokenScores:
    """The scores of `tokens` (N, S), under the logits (N, S, V) that `jacobian` is of.

    The texts were `padded` times as long before they were trimmed, and that length sets the method.
    """
    logits, tokens = jacobian.output.flatten(0, 1), tokens.flatten().to(jacobian.output.device)
    if (shared := form.shared_variance(jacobian)) is not None:
        softmax, variance, information = _in_closed_form(logits, tokens, shared)
        assert jacobian.features is not None
        prior = jacobian.features.features.to(shared).square().sum(1) * form.scales.prior_std**2
        novelty = _share(shared, prior)
    else:
        drawn = form.with_samples(draws_for(form, logits)) if form.exact else form
        softmax, variance, information, novelty = _from_samples(drawn, jacobian, logits, tokens)
        variance = pooled(variance, drawn.shard.samples) if form.exact else variance
        work = jacobian.work_per_sketch * len(jacobian.output) + jacobian.n_params
        if form.exact and len(logits) * work * padded**2 <= _MOST_WORK:
            variance = _exact_variance(form, jacobian, logits, tokens)
    return TokenScores(
        softmax.log_prob, variance, softmax.entropy, information, softmax.probs[:, 0], novelty
    )
