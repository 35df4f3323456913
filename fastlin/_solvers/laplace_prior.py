"""The prior that maximises the Laplace approximation's evidence, which needs no held-out data.

For trained weights w, a prior_std s and the Gauss-Newton matrix G, the log evidence is a constant
less (log det(I + s^2 G) + |w|^2 / s^2) / 2. It has one peak: where |w|^2 / s^2 equals the degrees
of freedom, the sum of eigenvalue / (eigenvalue + 1 / s^2).
"""

import math
from collections.abc import Callable

from .._forms import Scales

_STEPS = 40
#: A large network has this many weights. Its prior is suspect at this many times their own size.
_LARGE, _SUSPECT = 100_000, 30


def by_evidence(freedom: Callable[[float], float], squares: float, start: Scales) -> Scales:
    """Return `start` with the best prior_std, to three digits.

    `freedom` gives the degrees of freedom at a ridge; too few give a wider prior. It may cost a
    factorisation, so it is called only a few times, and last at the answer. `squares` is |w|^2.
    """
    tried: dict[float, float] = {}
    std, slope = start.prior_std, 3.0
    while (rounded := float(f"{std:.3g}")) not in tried and len(tried) < _STEPS:
        found = max(freedom(start._replace(prior_std=rounded).ridge), 1e-300)
        excess = math.log(found) + math.log(rounded**2 / squares)
        if tried:  # in log s, its slope is always from 2 to 4
            before, earlier = next(reversed(tried.items()))
            slope = min(4, max(2, (excess - earlier) / math.log(rounded / before)))
        tried[rounded], std = excess, rounded * math.exp(-max(-40, min(40, excess)) / slope)
    return start._replace(prior_std=min(tried, key=lambda one: abs(tried[one])))


def too_wide(prior_std: float, squares: float, count: int) -> str:
    """A warning if the data explain very few of the `count` weights, as after pretraining."""
    size = math.sqrt(squares / count)
    if count < _LARGE or not 0 < _SUSPECT * size < prior_std:
        return ""
    return (
        f"the evidence chose prior_std={prior_std:g}, though the weights' own size is {size:.2g}. "
        "The data determine too few of them, as in a pretrained network, so the variance is likely "
        'far too large. Call calibrate, or pass params="last_layer" or a prior_std.'
    )
