"""Batches of random tokens with the lengths of IMDB's reviews (Maas et al., 2011)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

#: GPT-2's token counts for 5,000 training reviews, cut at 1,024, at the quantiles 0, 1/32, ..., 1.
_QUANTILES = (
    *(20, 67, 87, 109, 130, 140, 147, 152, 158, 163, 170, 176, 185, 192, 200, 210, 220),
    *(230, 243, 255, 269, 288, 307, 330, 352, 384, 417, 458, 507, 576, 690, 867, 1024),
)
_BITS = 16


def imdb_lengths(number: int, size: int) -> list[int]:
    """The lengths in batch `number`, longest first, as if its `size` reviews were drawn at random.

    The longest follows van der Corput's sequence through its own distribution. So any eight batches
    from a multiple of eight cover that evenly, and a short run has about a long one's mean.
    """
    place = int(f"{number % 2**_BITS:0{_BITS}b}"[::-1], 2) / 2**_BITS
    others = np.random.default_rng(number).random(size - 1)
    levels = place ** (1 / size) * np.append(1, others)
    lengths = np.interp(levels, np.linspace(0, 1, len(_QUANTILES)), _QUANTILES)
    return [round(length) for length in lengths]


def padded(
    lengths: Sequence[int], multiple: int, pad: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """Random tokens below `pad`, padded on the left to a multiple of `multiple`, and their mask."""
    width = -(-max(lengths) // multiple) * multiple
    ids = torch.randint(pad, (len(lengths), width), generator=generator)
    mask = torch.arange(width, 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": ids.masked_fill(~mask, pad), "attention_mask": mask.long()}
