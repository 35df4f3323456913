"""The ways by which data reaches a prediction all give the dense reference's numbers."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from fastlin import FastlinError
from fastlin._model import ModelAdapter
from fastlin._planner import Linearizer
from fastlin.compat import _data, _losses, _samples, _tuning
from fastlin.compat.util import calibration_curve_r, multiclass_probit_probs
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


@pytest.mark.parametrize(("rows", "mixes", "most"), [(20, 0, 20), (21, 0, 10), (21, 1, 21)])
def test_eval_cuts_many_rows_unless_they_affect_each_other(rows, mixes, most, monkeypatch):
    network, (x, _) = mlp(), examples(count=rows).tensors
    if mixes:
        network.register_forward_pre_hook(lambda _, given: given[0] - given[0].mean(0))
    posterior, real = trained(network, examples(), "DNN"), Linearizer.jacobian
    whole = posterior.eval(x)
    monkeypatch.setattr(_samples, "_AT_ONCE", 10)
    with mock.patch.object(Linearizer, "jacobian", autospec=True, side_effect=real) as built:
        assert_close(posterior.eval(x), whole, 1e-12)
    assert max(call.args[1].inputs.examples() for call in built.call_args_list) == most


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


def test_a_subset_may_have_a_reversed_array_of_indices():
    assert_as_specified(mlp(), Subset(examples(count=20), np.arange(9)[::-1]), bs=5)


def test_tuning_follows_the_calibration_curve():
    y, mean, spread = torch.randn(3, 101, 1, generator=torch.Generator().manual_seed(0))
    variance = spread.square()
    variance[:4], y[2:6] = 0, mean[2:6]
    gap = _tuning.objective("ece", [y.clone().requires_grad_()], mean, variance)
    for scale in (1e-3, 0.3, 1.0, 2.7, 1e4):
        observed, nominal = calibration_curve_r(y, mean, scale**2 * variance, 11)
        assert gap(scale) == float((observed - nominal).square().mean())


@pytest.mark.parametrize("classes", [15, 16])
def test_few_classes_and_many_give_torchs_softmax(classes):
    z = torch.randn(3, 7, classes, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(7)
    assert_close(_losses.probabilities(z), z.softmax(2), 1e-14)
    expected = torch.nn.functional.cross_entropy(z.flatten(0, 1), labels.repeat(3))
    assert_close(_losses.cross_entropy(z, labels), expected, 1e-14)
    mean, variance = z.mean(0), z.var(0)
    expected = -multiclass_probit_probs(mean, 4 * variance)[labels, labels].log().mean()
    assert _tuning.objective("lppd", [labels], mean, variance)(2) == pytest.approx(float(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("glm_type", ["DNN", "LL"])
def test_samples_follow_their_network_to_a_gpu(glm_type):
    data = Subset(examples(count=50), range(3, 48))
    posterior, found = trained(mlp(), data, glm_type), []
    for device in ("cpu", "cuda"):
        posterior.network.to(device)
        z = posterior.test(data, 4)
        assert z.device.type == device
        posterior.HyperparameterTuning(data, 4, 0.01, 100, 50, "ece")
        found.append((z.cpu(), posterior.eval(data[0][0][None]).cpu(), posterior.scale_cal))
    torch.testing.assert_close(*found)
