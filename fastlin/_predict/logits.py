"""Statistics of class probabilities, from draws of the logits. In float64, confident ones vary."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._likelihood import Link
from .._runtime.log import counted
from .._runtime.scratch import at_once

#: The statistics, each named as the `Link` method that computes it.
SUMMARIES = "softmax_variance", "mutual_information"
#: Entries of the drawn logits that are converted to float64 at once.
_PIECE = 1 << 22
#: Where the logits' law is known: the most draws from it, and the most entries in an example's.
_DRAWS, _DRAWN = 256, 1 << 12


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
    parts, step = [], max(1, at_once(_PIECE, 48) // (count * mean[0].numel()))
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
