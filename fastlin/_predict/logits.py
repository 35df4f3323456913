"""Statistics of class probabilities, from draws of the logits. In float64, confident ones vary."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms.form import MOST_LOGITS
from .._likelihood import Link
from .._runtime.log import counted
from .._runtime.scratch import at_once, piece_on

#: Entries of the drawn logits that a CPU converts to float64 at once.
_PIECE = 1 << 18
#: Where the logits' law is known: the most draws from it, and the most entries in an example's.
_DRAWS, _DRAWN = 256, 1 << 12
#: For more logits: the most and the fewest pairs of opposite draws. See `_pairs`.
_PAIRS, _FEWEST_PAIRS = 40, 8
#: Past `MOST_LOGITS` classes, the fewest whose own covariance is found.
_LIKELIEST = 8


def standard_draws(output: Tensor, samples: int) -> Tensor | None:
    """Return draws for an example's logits, (D, C), if there can be more than `samples`."""
    pairs = min(_DRAWS, _DRAWN // output[0].numel()) // 2
    if 2 * pairs <= samples:
        return None
    kernels.fill_normal(half := output.new_empty(pairs, output[0].numel()), 0, 1.0)
    draws = torch.cat((half, -half))
    return draws / draws.std(0)


def correlated(draws: Tensor, blocks: Tensor) -> Tensor:
    """Give `draws` (D, C) each of the covariances `blocks` (N, C, C), for deviations (D, N, C)."""
    eps = torch.finfo(blocks.dtype).eps
    blocks = (blocks.cpu() if blocks.is_mps else blocks).double()
    jitter = 8 * blocks.shape[1] * eps * blocks.diagonal(0, 1, 2) + 1e-74  # to cover rounding
    roots: Tensor = torch.linalg.cholesky_ex(blocks + jitter.diag_embed()).L
    return (draws.to(roots) @ roots.mT).transpose(0, 1)


def likeliest(output: Tensor, count: int | None = None) -> Tensor:
    """Return the likeliest classes of logits (N, C), in their own order, as (N, `count`).

    By default their number falls from `MOST_LOGITS` as the classes grow, so the cost does not jump.
    """
    count = count or max(_LIKELIEST, MOST_LOGITS**2 // output.shape[1])
    return output.topk(min(count, output.shape[1])).indices.sort().values


def _pairs(mean: Tensor, samples: int) -> int:
    """Return an example's pairs of draws: fewer for more logits, but at least the `samples`."""
    return max(_FEWEST_PAIRS, (samples + 1) // 2, min(_PAIRS, 2 * _DRAWN // mean[0].numel()))


def _design(like: Tensor, pairs: int, exact: int, others: int = 0) -> Tensor:
    """Opposite draws (2 `pairs`, `exact` + `others`) of variance 1, in float64.

    The first `exact` columns have no correlation at all.
    """
    half = torch.empty(pairs, exact + others, dtype=torch.float64, device="cpu")
    kernels.fill_normal(half, 0, 1.0)
    half[:, :exact] = torch.linalg.qr(half[:, :exact]).Q
    half *= pairs**0.5 / half.norm(dim=0)
    return torch.cat((half, -half)).to("cpu" if like.is_mps else like.device)


def of_independent(
    link: Link,
    names: Sequence[str],
    mean: Tensor,
    real: Tensor | None,
    variance: Tensor,
    samples: int,
) -> dict[str, Tensor]:
    """Compute the statistics where the logits of a softmax are independent, or there is none.

    The likeliest classes of each position take the draws that have no correlation.
    """
    pairs, axis = _pairs(mean, samples), link.axis
    mean, std = link.among(mean, real), variance.clamp_min(1e-37).sqrt()
    mean, std = (t[..., None] if axis is None else t.movedim(axis, -1) for t in (mean, std))
    leading, classes = mean.shape[:-1], mean.shape[-1]
    mean, std, top = mean.flatten(0, -2), std.flatten(0, -2), min(pairs, classes)
    draws = _design(mean, pairs, top, classes * (top < classes))

    def deviations(at: slice) -> Tensor:
        scale = std[at].to(draws)
        if top == classes:
            return draws[:, None] * scale
        columns = torch.arange(top, top + classes, device=draws.device).repeat(len(scale), 1)
        first = torch.arange(top, device=draws.device).expand(len(scale), -1)
        return draws[:, columns.scatter_(1, mean[at].topk(top).indices.to(columns), first)] * scale

    flat = link._replace(axis=axis and -1)
    found = summaries(flat, names, mean, None, len(draws), deviations)
    for name, t in found.items():
        by_class = axis is not None and t.ndim > 1
        found[name] = t.view(*leading, -1).movedim(-1, axis or 0) if by_class else t.view(leading)
    return found


def of_likeliest(
    link: Link,
    names: Sequence[str],
    mean: Tensor,
    real: Tensor | None,
    blocks: Tensor,
    variance: Tensor,
    samples: Tensor,
) -> dict[str, Tensor]:
    """Compute the statistics of logits (N, C), given the covariance `blocks` of the `likeliest`.

    The other classes follow those as far as the `samples` (T, N, C) show, and otherwise move as the
    samples do, at their own `variance`.
    """
    count, places = blocks.shape[1], likeliest(mean, blocks.shape[1])
    blocks = blocks + 1e-6 * blocks.diagonal(0, 1, 2).diag_embed()  # a singular one's root is rough
    pairs, samples = _pairs(mean, len(samples)), samples[: 2 * _PAIRS]
    draws = _design(mean, max(pairs, count + len(samples)), count + len(samples))

    def deviations(at: slice) -> Tensor:
        own, logits, wanted = (t.to(draws) for t in (samples[:, at], mean[at], variance[at]))
        top = places[at].to(draws.device)
        exact = correlated(draws[:, :count], blocks[at])
        # What the likeliest do on average, and how much of that the others' average shares.
        weights, others = logits.gather(1, top).softmax(1), logits.scatter(1, top, -1e30).softmax(1)
        own = own * (wanted / own.square().mean(0).clamp_min(1e-74)).clamp_min(1e-74).sqrt()
        lead = (own.gather(2, top.expand(len(own), -1, -1)) * weights).sum(2, True)
        size = lead.square().mean(0).clamp_min(1e-74)
        share = (lead * (own * others).sum(2, True)).mean(0) / size
        rest = torch.tensordot(draws[:, count:], own - share * lead, 1) / len(own) ** 0.5
        rest = rest + share * (exact * weights).sum(2, True)
        return rest.scatter(2, top.expand(len(draws), -1, -1), exact)

    return summaries(link, names, mean, real, len(draws), deviations)


def summaries(
    link: Link,
    names: Sequence[str],
    mean: Tensor,
    real: Tensor | None,
    count: int,
    deviations: Callable[[slice], Tensor],
) -> dict[str, Tensor]:
    """Compute the statistics `names`, from `count` `deviations` of a few examples at a time."""
    device = "cpu" if mean.is_mps else mean.device
    most = at_once(piece_on(mean.device, _PIECE), 48)
    parts, step = [], max(1, most // (count * mean[0].numel()))
    for at in counted([slice(start, start + step) for start in range(0, len(mean), step)]):
        centre = mean[at].to(device, torch.float64)
        logits = centre + deviations(at).to(centre).reshape(count, *centre.shape)
        logits = link.among(logits, None if real is None else real[at].to(device))
        parts.append([getattr(link, name)(logits).to(mean) for name in names])
    return dict(zip(names, map(torch.cat, zip(*parts, strict=True)), strict=True))


def sampled_summaries(
    link: Link, names: Sequence[str], mean: Tensor, real: Tensor | None, deviations: Tensor
) -> dict[str, Tensor]:
    """Compute the statistics from `deviations` (T, N, ...), by position if they can be divided."""
    if mean.ndim > 2 and link.axis in (None, -1) and (real is None or real.shape[-1] == 1):
        found = sampled_summaries(link, names, mean.flatten(0, -2), None, deviations.flatten(1, -2))
        return {name: values.unflatten(0, mean.shape[:-1]) for name, values in found.items()}
    return summaries(link, names, mean, real, len(deviations), lambda at: deviations[:, at])
