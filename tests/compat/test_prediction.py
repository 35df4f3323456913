"""The ways by which data reaches a prediction all give the dense reference's numbers."""

from unittest import mock

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from fastlin import FastlinError
from fastlin._model import ModelAdapter
from fastlin.compat import _data, _tuning
from fastlin.compat.util import calibration_curve_r
from tests.compat.reference import (
    assert_as_specified,
    by_autograd,
    examples,
    mlp,
    short_runs,
    trained,
)
from tests.helpers.support import assert_close

pytestmark = short_runs


@pytest.mark.parametrize(("glm_type", "names"), [("DNN", None), ("LL", ["4.weight"])])
def test_small_batches_share_a_pass_and_keep_their_order(glm_type, names):
    network, data = mlp(), examples(count=83)
    posterior, real = trained(network, examples(), glm_type), ModelAdapter.forward
    f, J = by_autograd(network, names)(data.tensors[0])
    offsets = posterior.theta.T - posterior.kernel_function.theta_t
    with mock.patch.object(ModelAdapter, "forward", autospec=True, side_effect=real) as passes:
        z, output = posterior.test(data, 4, network_mean=True)
    assert passes.call_count < 8
    assert_close(output, f, 1e-12)
    assert_close(z - f, (offsets @ J.T).view(z.shape), 1e-9)


def test_an_overflow_in_a_shared_pass_names_its_batch():
    network, (x, _) = mlp()[:1], examples(count=80).tensors
    posterior = trained(network, examples(outputs=6), "LL")
    posterior.theta = posterior.theta * 1e300
    x[50] *= 1e20
    with pytest.raises(FastlinError, match="infinite on batch 12"):
        posterior.test(TensorDataset(x), 4)


@pytest.mark.parametrize("bs", [5, 20])
@pytest.mark.parametrize("most", [0, _data._MOST_COPIED])
def test_a_subset_is_copied_if_small_and_gives_a_loaders_numbers(bs, most, monkeypatch):
    monkeypatch.setattr(_data, "_MOST_COPIED", most)
    data = Subset(Subset(examples(count=20), range(3, 20)), [7, 0, 0, -1, 4, 9, 2, 11, 3])
    assert (_data._columns(data) is None) == (most == 0)
    assert_as_specified(mlp(), data, bs=bs)


def test_tuning_follows_the_calibration_curve():
    y, mean, spread = torch.randn(3, 101, 1, generator=torch.Generator().manual_seed(0))
    variance = spread.square()
    variance[:4], y[2:6] = 0, mean[2:6]
    gap = _tuning.objective("ece", [y], mean, variance)
    for scale in (1e-3, 0.3, 1.0, 2.7, 1e4):
        observed, nominal = calibration_curve_r(y, mean, scale**2 * variance, 11)
        assert gap(scale) == float((observed - nominal).square().mean())
