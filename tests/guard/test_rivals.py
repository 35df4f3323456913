"""The free scores against dense float64 references."""

import pytest
import torch
from torch.nn.functional import normalize

from fastlin._guard import rivals


def problem(count, width):
    torch.manual_seed(0)
    classes = torch.randint(3, (count,)) * 2  # classes 1 and 3 are never predicted
    return 5 + torch.randn(count, width) + classes[:, None], classes, 5 + 2 * torch.randn(40, width)


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize(("count", "width"), [(2, 4), (20, 50), (3000, 8)])
def test_against_dense(count, width, normalise, monkeypatch):
    monkeypatch.setattr(rivals, "_AT_ONCE", 200)
    train, classes, new = problem(count, width)
    a, b = (normalize(t.double()) if normalise else t.double() for t in (train, new))
    neighbours = rivals.Neighbours(train, classes, normalise)
    distances = (b[:, None] - a).norm(dim=2).sort().values
    assert neighbours(new).double() == pytest.approx(distances[:, neighbours.k - 1], rel=1e-4)
    if count > 3:
        means = torch.stack([a[classes == c].mean(0) for c in (0, 2, 4)])
        covariance = (a - means[classes // 2]).T.cov(correction=0)
        ridge = 0.05 * covariance.trace() / count
        gaps, precision = b[:, None] - means, (covariance + ridge * torch.eye(width)).inverse()
        expected = (ridge * (gaps @ precision * gaps).sum(2).amin(1)).sqrt()
        assert rivals.Mahalanobis(train, classes, normalise)(new) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("kind", [rivals.Neighbours, rivals.Mahalanobis])
def test_degenerate_features(kind):
    new = torch.tensor([[0, 0], [1, 2], [torch.nan, 0], [torch.inf, 0]])
    same, other, *broken = kind(torch.zeros(5, 2), None)(new).tolist()
    assert same == 0 < other < 9 and broken == [torch.inf] * 2
