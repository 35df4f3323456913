"""Scores that need no guard, against which one is judged. A higher score is stranger.

The softmax's is `softmax.doubt`. These two compare features (N, W) with the training data's, on
the device of the former. Each is infinite where a feature is not finite.
"""

import torch
from torch import Tensor

#: The most distances that are held at once.
_AT_ONCE = 1 << 23
#: k is the mean number of examples in a class over `_PER_NEIGHBOUR`, within these limits.
_PER_NEIGHBOUR, _FEWEST, _MOST = 200, 3, 50


class Neighbours:
    """The distance to the kth nearest training example (Sun et al., arXiv:2204.06507).

    Args:
        features: The training data's, (M, W).
        classes: Their classes (M,), true or predicted, or None if there are none.
        normalise: Whether to scale each example's features to unit length.
        k: Left out, it grows with the examples in a class.
    """

    def __init__(
        self, features: Tensor, classes: Tensor | None, normalise: bool = True, k: int | None = None
    ) -> None:
        self.normalise = normalise
        features = _prepared(features, normalise)
        # Distances come from products, which lose less to rounding about the mean.
        self.centre = features.mean(0)
        self.points = (features - self.centre).float()
        count = 1 if classes is None else len(classes.unique())
        k = k or min(max(_FEWEST, len(features) // (_PER_NEIGHBOUR * count)), _MOST)
        self.k = min(k, len(features))

    def __call__(self, features: Tensor) -> Tensor:
        centre, points = self.centre.to(features.device), self.points.to(features.device)
        found = []
        for part in features.split(max(1, _AT_ONCE // max(points.shape))):
            distances = torch.cdist((_prepared(part, self.normalise) - centre).float(), points)
            found.append(distances.topk(self.k, largest=False).values[:, -1])
        return _or_infinite(torch.cat(found), features)


class Mahalanobis:
    """The distance to the nearest class's mean, under a covariance that the classes share.

    With normalised features this is Mahalanobis++ (arXiv:2505.18032). The arguments are as for
    `Neighbours`. The `ridge` is a share of the covariance's trace over the number of examples.
    """

    def __init__(
        self, features: Tensor, classes: Tensor | None, normalise: bool = True, ridge: float = 0.05
    ) -> None:
        self.normalise = normalise
        features = _prepared(features, normalise)
        count, width = features.shape
        own = features.new_zeros(count).long() if classes is None else classes.to(features.device)
        _, own, sizes = own.unique(return_inverse=True, return_counts=True)
        means = features.new_zeros(len(sizes), width).index_add_(0, own, features) / sizes[:, None]
        spread = features - means[own]
        if width > count:
            _, roots, axes = torch.linalg.svd(spread, full_matrices=False)
            values, axes = roots.square() / count, axes.T
        else:
            values, axes = torch.linalg.eigh(spread.T @ spread / count)
        added = (ridge * values.sum() / count).clamp_min(1e-12 * features.square().mean() + 1e-30)
        #: Whitening keeps every direction but the `axes`, which it shrinks by these shares.
        self.axes, self.shrinking = axes, 1 - (added / (values.clamp_min(0) + added)).sqrt()
        self.means = self._whitened(means)

    def __call__(self, features: Tensor) -> Tensor:
        means = self.means.to(features.device)
        found = [
            torch.cdist(self._whitened(_prepared(part, self.normalise)), means).amin(1)
            for part in features.split(max(1, _AT_ONCE // max(means.shape)))
        ]
        return _or_infinite(torch.cat(found), features)

    def _whitened(self, features: Tensor) -> Tensor:
        axes, shrinking = self.axes.to(features.device), self.shrinking.to(features.device)
        return features - (features @ axes * shrinking) @ axes.T


def _prepared(features: Tensor, normalise: bool) -> Tensor:
    features = features.detach().double()
    return torch.nn.functional.normalize(features, dim=1) if normalise else features


def _or_infinite(scores: Tensor, features: Tensor) -> Tensor:
    return scores.where(features.isfinite().all(1) & ~scores.isnan(), torch.inf)
