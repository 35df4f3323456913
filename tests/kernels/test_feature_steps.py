"""Last-layer steps, against torch.optim.SGD on each row's own loss."""

from itertools import pairwise

import pytest
import torch

from fastlin._kernels import feature_steps
from tests.helpers.support import assert_close


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("targeted", [None, 3, 9])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_matches_sgd(dtype, tolerance, targeted, momentum):
    torch.manual_seed(0)
    offsets, features, targets = (torch.randn(s, dtype=dtype) for s in ((9, 13), (23, 13), (23, 3)))
    bounds = [0, 9, 10, 18, 23]

    wanted = torch.zeros(23, 9, dtype=torch.float64)
    for row in range(targeted or 0):
        wanted[:, row] = targets[:, row % 3]
    weights = offsets.double().clone().requires_grad_()
    optimizer = torch.optim.SGD([weights], lr=0.05, momentum=momentum)
    squares = []
    for start, stop in 2 * list(pairwise(bounds)):
        squared = (features[start:stop].double() @ weights.T - wanted[start:stop]) ** 2
        squares.append(squared.detach().sum(0))
        optimizer.zero_grad()
        (squared.mean(0).sum() / 2).backward()
        optimizer.step()

    # The second epoch depends on the velocity that the first one leaves.
    velocity = torch.zeros_like(offsets)
    data = features, targets if targeted else None, targeted or 0, bounds
    got = torch.cat([feature_steps(offsets, velocity, *data, 0.05, momentum) for _ in range(2)])
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(got.double(), torch.stack(squares), **close)
    torch.testing.assert_close(offsets.double(), weights.detach(), **close)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
@pytest.mark.parametrize("width", [1, 37, 5001])
@pytest.mark.parametrize("samples", [1, 10, 64, 65])
def test_batches_of_several_pieces(set_threads, dtype, tolerance, width, samples):
    set_threads(2)
    torch.manual_seed(0)
    shapes = (samples, width), (samples, width), (331, width), (331, 1)
    offsets, velocity, features, targets = given = [torch.randn(s, dtype=dtype) for s in shapes]
    D, V, X, Y = (t.double().clone() for t in given)
    bounds, lr, squares = [3, 67, 132, 133, 331], 0.3 / width, []
    for start, stop in pairwise(bounds):
        residual = D @ X[start:stop].T - Y[start:stop].T
        squares.append(residual.square().sum(1))
        stepped = V + residual @ X[start:stop] / (stop - start)
        D, V = D - lr * stepped, 0.9 * stepped
    got = feature_steps(offsets, velocity, features, targets, samples, bounds, lr, 0.9)
    for found, expected in (got, torch.stack(squares)), (offsets, D), (velocity, V):
        assert_close(found, expected, tolerance)


def test_threads_that_share_the_samples_keep_each_one_s_targets(set_threads):
    torch.manual_seed(0)
    given = [torch.randn(s).double() for s in ((55, 13), (55, 13), (23, 13), (23, 5))]
    results = []
    for threads, kernel in (3, feature_steps), (1, feature_steps.__wrapped__):
        set_threads(threads)
        offsets, velocity, *data = (t.clone() for t in given)
        results.append((kernel(offsets, velocity, *data, 25, [0, 9, 23], 0.05, 0.9), offsets))
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_a_large_step_takes_the_faster_products():
    torch.manual_seed(0)
    offsets, velocity, features = (
        torch.randn(301, 400),
        torch.randn(301, 400),
        torch.randn(150, 400),
    )
    residual = offsets.double() @ features.double().T
    stepped = velocity + residual @ features.double() / 150
    expected = offsets - 0.05 * stepped
    squares = feature_steps(offsets, velocity, features, None, 0, [0, 150], 0.05, 0.9)
    assert_close(squares[0], residual.square().sum(1), 1e-5)
    assert_close(offsets, expected, 1e-5)
    assert_close(velocity, 0.9 * stepped, 1e-5)
