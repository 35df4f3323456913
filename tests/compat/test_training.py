"""`train` against the specification's update rule, metrics and order of draws."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from fastlin import FastlinError
from fastlin._planner import Linearizer, cost
from fastlin.compat import _train
from tests.compat.reference import (
    SETTINGS,
    assert_as_specified,
    by_autograd,
    examples,
    mlp,
    posterior,
    short_runs,
    specified,
    trained,
)
from tests.helpers.support import SCHEDULES, assert_close, forced

pytestmark = short_runs
KINDS = [("DNN", None), ("LL", "4.weight")]


class Augmented(Dataset):
    """Adds noise to both x and y, from one of several generators."""

    def __init__(self, source):
        self.clean, self.source = examples(), source
        self.restart()

    def restart(self):
        self.own = np.random.default_rng(0)
        random.seed(0)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        draw = {"torch": lambda: float(torch.rand(())), "own": self.own.random}
        x, y = self.clean[index]
        noise = draw.get(self.source, random.random)()
        return x + noise, y - noise


def by_loader(data):
    return ConcatDataset([data])  # which only a loader can read


@pytest.mark.parametrize("bs", [5, 12])
@pytest.mark.parametrize(
    ("loss", "outputs"),
    [("regression", 2), ("logits", 3), ("logits", 1), ("cross_entropy", 3), ("cross_entropy", 1)],
)
@pytest.mark.parametrize(("glm_type", "head"), KINDS)
def test_every_loss(glm_type, head, loss, outputs, bs):
    data = examples(classes=None if loss == "regression" else max(2, outputs))
    result, theta = assert_as_specified(mlp(outputs), data, glm_type, loss, head, bs=bs)
    assert_close(result.theta, theta.T, 1e-10)
    assert result.J is None


@pytest.mark.parametrize(
    "settings", [{"epochs": 1}, {"epochs": 2}, {"mu": 0}, {"bs": 50}, {"S": 1}, {"bs": 11}]
)
@pytest.mark.parametrize(("glm_type", "head"), KINDS)
def test_edges_of_the_settings(glm_type, head, settings):
    data = by_loader(examples(classes=2))
    assert_as_specified(mlp(), data, glm_type, "logits", head, **settings)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("gram", [False, True])
def test_gradient_norms_of_states_too_large_to_copy(schedule, gram):
    cheaper = mock.patch.object(cost, "gram_seconds", return_value=-1 if gram else 1e9)
    with forced(schedule), cheaper, mock.patch.object(_train, "_SCRATCH", 1200):
        assert_as_specified(mlp(), examples(), epochs=2)


def test_last_epoch_follows_blocked_ones():
    with forced("rows"), mock.patch.object(cost, "block_length", return_value=2):
        assert_as_specified(mlp(), by_loader(examples(classes=2)), loss="logits", bs=3)


@pytest.mark.parametrize("bs", [5, 12])
@pytest.mark.parametrize("source", ["torch", "python", "own"])
@pytest.mark.parametrize(("glm_type", "head"), KINDS)
def test_random_data_is_read_in_every_epoch(glm_type, head, source, bs):
    assert_as_specified(mlp(), Augmented(source), glm_type, head=head, bs=bs)


@pytest.mark.parametrize("wrap", [lambda data: data, by_loader])
def test_backbone_passes_do_not_grow_with_epochs(wrap):
    counts = []
    for epochs in (2, 9):
        network, calls = mlp(), []
        network[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))
        trained(network, wrap(examples(classes=2)), "LL", "classification", epochs=epochs)
        counts.append(len(calls))
    assert counts[0] == counts[1] <= 3 + 2  # each batch, and the search for the last layer


def test_the_engine_takes_the_epochs_between():
    real = _train.Training._epoch
    with mock.patch.object(_train.Training, "_epoch", autospec=True, side_effect=real) as epoch:
        trained(mlp(), examples(), bs=12, epochs=500)
    assert epoch.call_count == 2


def test_training_defers_no_check_on_an_accelerator():
    """Its draws come from the global generator, so it could not start again."""
    bind, pending = Linearizer._bind, []

    def as_on_an_accelerator(self):
        bind(self)
        self._defers = True

    with mock.patch.multiple(
        Linearizer,
        _bind=as_on_an_accelerator,
        flush_checks=lambda self: pending.append(self._pending_checks),
    ):
        trained(mlp(), examples())
    assert pending == [None]


@pytest.mark.parametrize("bs", [5, 12])
@pytest.mark.parametrize("wrap", [lambda data: data, by_loader])
def test_draws_of_prediction_and_tuning(wrap, bs):
    data = wrap(examples())
    result = trained(mlp(), data)
    calls = [
        (lambda: result.test(data, bs), 1),
        (lambda: result.UncertaintyPrediction(data, bs), 1),
        (lambda: result.HyperparameterTuning(data, bs, 0.1, 2, 3, "ece"), 2),
    ]
    for call, passes in calls:
        torch.manual_seed(3)
        for _ in range(passes + (bs == 12)):
            iter(DataLoader(data))
        expected = torch.get_rng_state()
        torch.manual_seed(3)
        call()
        assert torch.equal(torch.get_rng_state(), expected)


def test_rank_restriction_cuts_full_batch_features():
    network, data = mlp(), examples()

    def restricted(x):
        left, values, right = torch.linalg.svd(network[:-1](x).detach(), full_matrices=False)
        features = left[:, :2] * values[:2] @ right[:2] if len(x) == 12 else network[:-1](x)
        J = torch.einsum("nd,ck->nckd", features.detach(), torch.eye(2).double())
        return network(x).detach(), J.reshape(-1, 10)

    result, theta = assert_as_specified(
        network, data, "LL", head="4.weight", linearised=restricted, bs=12, rank_restriction=2
    )
    f, J = restricted(data.tensors[0])
    expected = f + ((theta - network[4].weight.detach().flatten()) @ J.T).view(3, 12, 2)
    assert_close(result.test(data, 12, rank_restriction=2), expected, 1e-10)
    assert_as_specified(network, data, "LL", head="4.weight", rank_restriction=2)


def test_an_extractor_is_followed_where_it_is_not_the_heads_input():
    network = mlp()

    def linearised(x):
        J = torch.einsum("nd,ck->nckd", network[:2](x).detach(), torch.eye(2).double())
        return network(x).detach(), J.reshape(-1, 12)

    make = {"feature_extractor": network[:2], "num_features": 6, "num_outputs": 2}
    data = examples(classes=2)
    result = trained(network, data, "LL", "classification", make)
    D, _ = specified(linearised, [12], data, "logits", True)
    f, J = linearised(data.tensors[0])
    assert_close(result.test(data, 5), f + (D @ J.T).view(3, 12, 2), 1e-10)
    flat = nn.utils.parameters_to_vector(network.parameters()).detach()
    assert_close(result.theta, (D + flat[-14:-2]).T, 1e-10)


def test_an_extractor_of_the_heads_input_is_called_once():
    network = mlp()
    extractor = mock.Mock(side_effect=lambda x: network[:-1](x))
    make = {"feature_extractor": extractor, "num_features": 5, "num_outputs": 2}
    assert_as_specified(network, examples(classes=2), "LL", "logits", "4.weight", make=make)
    assert extractor.call_count == 1
    assert_as_specified(network, examples(classes=2), "DNN", "logits", make=make)
    assert extractor.call_count == 1


def test_integers_are_cast_for_a_network_that_takes_floats():
    x, y = examples().tensors
    data = list(zip(x.round().long(), y, strict=True))
    floats = by_autograd(mlp())
    assert_as_specified(mlp(), data, linearised=lambda x: floats(x.double()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("glm_type", ["DNN", "LL"])
def test_gradient_modes_change_nothing(glm_type, mode):
    network, data = mlp(), examples()
    expected = trained(network, data, glm_type).test(data, 5)
    with mode():
        result = trained(network, data, glm_type)
        result.theta = result.theta + 0
        assert_close(result.test(data, 5), expected, 1e-12)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"epochs": 0}, "epochs"),
        ({"S": 0}, "S must"),
        ({"bs": 0}, "bs must"),
        ({"lr": -1}, "lr must"),
        ({"gamma": float("nan")}, "gamma must"),
        ({"mu": 1}, "mu must"),
        ({"S": 10**13}, "bytes"),
        ({"bs": 12, "rank_restriction": 0}, "rank_restriction"),
        ({"train": []}, "empty"),
        ({"train": DataLoader(examples())}, r"\.dataset"),
        ({"train": examples(outputs=3)}, "shape"),
        ({"train": examples().tensors[0]}, "needs labels"),
    ],
)
def test_bad_settings(settings, text):
    with pytest.raises(FastlinError, match=text):
        posterior(mlp()).train(**{"train": examples(), **SETTINGS, **settings})


@pytest.mark.parametrize("data", [examples(classes=5), examples(), examples(outputs=1)])
def test_bad_class_labels(data):
    with pytest.raises(FastlinError, match="class number"):
        trained(mlp(), data, task="classification")
