"""Rank-normalised split R-hat, which needs no moments: the scales have none."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from ._arguments import Array

#: Each half of a chain needs two draws for a variance.
FEWEST_DRAWS = 4


def _of_ranks(halves: Array) -> Array:
    chains, draws, *rest = halves.shape
    ranks = rankdata(halves.reshape(chains * draws, *rest), axis=0).reshape(halves.shape)
    scores = ndtri((ranks - 3 / 8) / (chains * draws + 1 / 4))
    within = (scores - scores[:, :1]).var(1, ddof=1).mean(0)  # Exactly 0 if nothing moved.
    between = scores.mean(1).var(0, ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt((draws - 1) / draws + between / within)


def rhat(trace: Array) -> Array:
    """The worse of bulk and tail for (chains, draws, ...): inf if stuck, NaN if too short."""
    if trace.shape[1] < FEWEST_DRAWS:
        return np.full(trace.shape[2:], np.nan)
    half = trace.shape[1] // 2
    halves = np.concatenate([trace[:, :half], trace[:, -half:]])
    distances = np.abs(halves - np.median(halves, axis=(0, 1)))
    worse = np.fmax(_of_ranks(halves), _of_ranks(distances))
    return np.where(np.isnan(worse), np.inf, worse)
