"""Models and data that are common, and hard for a linearisation to serve."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fastlin
from fastlin._solvers import sketch
from tests.helpers.allocations import Allocations
from tests.helpers.gaussian_process import posterior_at
from tests.helpers.oracle import ANY_PROGRESS, assert_fits_as_dense, labelled, unlabelled
from tests.helpers.support import (
    assert_close,
    assert_matches_dense,
    choices,
    dense_jacobian,
    offsets_of,
)
from tests.helpers.zoo import Net, build, floats, head_names, shaken

pytestmark = ANY_PROGRESS
SHORT = fastlin.SGD(epochs=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(outputs, width=6):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, outputs)).double()


def fits_both_ways(model, batches, task="classification"):
    assert_fits_as_dense(model, batches, task=task)
    return assert_fits_as_dense(model, batches, "last_layer", head_names(model), task)


@pytest.mark.parametrize("params", ["last_layer", "all"])
@pytest.mark.parametrize("after", [nn.Identity(), nn.LogSoftmax(1), nn.Sigmoid()], ids=str)
@pytest.mark.parametrize("examples", [1, 6])
@pytest.mark.parametrize("solver", [SHORT, fastlin.Sketch(16)], ids=["SGD", "Sketch"])
def test_thousands_of_classes_take_no_memory_for_pairs_of_them(solver, examples, after, params):
    classes = 3000
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, classes), after)
    x = torch.randn(examples, 4)
    settings = {"params": params, "samples": 4, "batch_size": 4, "solver": solver}
    with Allocations() as seen, mock.patch.object(sketch, "_BUCKETS_AT_ONCE", 1 << 18):
        posterior = fastlin.fit(model, x, "classification", **settings)
        assert (posterior.predict(x[:1]).samples.var(0) > 0).all()
    assert 4 * 4 * 16 * classes <= seen.largest < classes**2 // 2


def test_an_image_for_an_output_never_builds_the_jacobian():
    model = nn.Sequential(nn.Conv2d(2, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 2, 3, padding=1))
    x = torch.randn(8, 2, 16, 16)
    with Allocations() as seen:
        posterior = fastlin.fit(model, (x, x), "regression", params="all", samples=4, solver=SHORT)
        assert posterior.predict(x).variance.shape == x.shape
    assert seen.largest < x.numel() * offsets_of(posterior)[0].nbytes / 10


def test_cost_grows_linearly_with_the_batch():
    model, totals = mlp(3, 32), []
    for examples in (64, 256, 1024):
        with Allocations() as seen:
            J = fastlin.linearize(model, floats(4)(examples))
            J.jtj(torch.ones(10, J.shape[1]))
        totals.append(seen.total)
    assert totals[0] < totals[1] < 4.5 * totals[0]
    assert totals[2] < 4.5 * totals[1]


def test_a_subset_is_all_that_is_stored():
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=4,
        image_size=8, patch_size=4,
    )  # fmt: skip
    model = shaken(transformers.ViTForImageClassification(config).double())
    sizes = {name: p.numel() for name, p in model.named_parameters()}
    weights = [name for name, p in model.named_parameters() if p.shape in ((4, 32), (32, 4))]
    blocks = [name.removesuffix(".weight") for name in weights]
    names = [name for name in sizes if name.rpartition(".")[0] in blocks]
    batches = unlabelled(floats(3, 8, 8), [2, 2])
    posterior = assert_fits_as_dense(model, batches, blocks, names)
    assert offsets_of(posterior).shape[1] == sum(sizes[name] for name in names)
    with Allocations() as seen:
        fastlin.fit(model, batches, "classification", params=blocks, samples=3, solver=SHORT)
    assert seen.largest < 8 * sum(sizes.values()) / 2


def test_batch_norm_parameters_of_a_resnet():
    def block():
        branch = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU())
        return Net(lambda m, x: F.relu(x + m.branch(x)), branch=branch)

    model = nn.Sequential(block(), block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    fits_both_ways(shaken(model.double()), unlabelled(floats(3, 5, 5), [3, 2]))


def test_an_lstm_with_a_squeezed_output():
    model, inputs = build("lstm")
    posterior = fits_both_ways(model, labelled(inputs, [4, 1, 3]), "regression")
    assert posterior.predict(inputs(5)).variance.shape == (5,)


def test_a_head_at_each_position_then_flattened():
    model = nn.Sequential(nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 5), nn.Flatten()).double()
    posterior = fits_both_ways(model, labelled(floats(10, 10), [3, 2], 50), "regression")
    assert "features" in choices(posterior)["schedule"]


@pytest.mark.parametrize("logits, task", [(1, "classification"), (3, "multilabel")])
def test_one_logit_and_independent_logits(logits, task):
    posterior = fits_both_ways(mlp(logits), labelled(floats(4), [4, 3], logits), task)
    p = posterior.predict(floats(4)(5))
    assert_close(p.softmax_variance, p.samples.sigmoid().var(0), 1e-12)
    assert ((p.probs > 0.5) == (p.output > 0)).all()
    assert (p.softmax_variance > 0).all()


@pytest.mark.parametrize("with_labels", [False, True])
@pytest.mark.parametrize("size", [(4, 5), (2, 2)])
def test_classes_along_the_second_axis(size, with_labels):
    model, _ = build("segmentation")
    x, y = floats(1, *size)(3), torch.randint(2, (3, *size))
    p = fastlin.fit(model, (x, y) if with_labels else x, "classification", samples=4000).predict(x)
    ratio = p.softmax_variance / p.samples.softmax(2).var(0)
    assert ratio.log().abs().max() < 0.1
    assert p.mutual_information.shape == y.shape


def test_a_convolution_for_a_head():
    model, inputs = build("segmentation")
    assert "features" in choices(fits_both_ways(model, unlabelled(inputs, [3, 2])))["schedule"]


@pytest.mark.parametrize("samples", [2, 200])
def test_prediction_runs_the_backbone_once_for_any_number_of_samples(samples):
    model, calls = mlp(3), []
    batches = unlabelled(floats(4), [4, 4, 2])
    posterior = fastlin.fit(model, batches, "classification", samples=samples)
    model[0].register_forward_hook(lambda *_: calls.append(None))
    assert posterior.predict(batches).samples.shape == (samples, 10, 3)
    assert len(calls) == 3


def test_fewer_samples_than_classes():
    x = floats(4)(6)
    p = fastlin.fit(mlp(20), x, "classification", samples=3).predict(x)
    assert torch.linalg.matrix_rank(p.samples[:, 0] - p.samples[:, 0].mean(0), rtol=1e-9) == 2
    assert_close(p.probs.sum(1), torch.ones(6).double(), 1e-12)
    assert (p.mutual_information > 0).all()


def test_a_small_budget_chunks_or_refuses_with_numbers():
    model, batches = mlp(3, 50), unlabelled(floats(4), [20, 20])
    state = 2 * 3 * 403 * 8
    assert_fits_as_dense(model, batches, memory=state + 40_000)
    with pytest.raises(fastlin.FastlinError, match=f"needs {state:,} bytes.*10,000 bytes.*fewer"):
        assert_fits_as_dense(model, batches, memory=10_000)


def test_fused_attention_with_padding():
    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        kept = (x[..., 0] > 0).index_fill(1, torch.tensor(0), True)[:, None, None]
        return m.head(F.scaled_dot_product_attention(q, k, v, kept).mean(2).flatten(1))

    model = Net(forward, qkv=nn.Linear(4, 24), head=nn.Linear(8, 40)).double()
    J = assert_matches_dense(model, floats(6, 4)(3))
    assert "attention_jvp" in choices(J)["C++"] + choices(J)["PyTorch"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell])
def test_recurrent_layers(kind, device):
    def forward(m, x):
        if kind is nn.GRUCell:
            return m.head(m.rnn(x[:, 1], m.rnn(x[:, 0])))
        return m.head(m.rnn(x.transpose(0, 1))[0][-1])

    model, x = Net(forward, rnn=kind(3, 4), head=nn.Linear(4, 2)), torch.randn(5, 4, 3)
    output, dense = dense_jacobian(model, x)
    posterior = fastlin.fit(model.to(device), x, "classification", params="all", prior_std=0.5)
    expected = (offsets_of(posterior).cpu().double() @ dense.T).view(10, 5, 2)
    assert_close(posterior.predict(x).samples.cpu() - output, expected, 1e-4)


@pytest.mark.parametrize("tracking", [True, False])
def test_batch_norm_in_a_model_left_in_training_mode(tracking):
    norm = nn.BatchNorm1d(5, track_running_stats=tracking)
    model = shaken(nn.Sequential(nn.Linear(4, 5), norm, nn.Tanh(), nn.Linear(5, 2)).double())
    before, x = copy.deepcopy(model.state_dict()), floats(4)(6)
    fits_both_ways(model, unlabelled(floats(4), [5, 3]))
    assert_fits_as_dense(model, [(x, None)], data=x, batch_size=100)
    assert norm.training
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())


def test_a_module_used_twice_keeps_its_parameters():
    model, inputs = build("used_twice")
    weight = model[0].weight
    fits_both_ways(model, unlabelled(inputs, [4, 3]))
    assert model[0].weight is weight is model[2].weight
    assert type(weight) is nn.Parameter


def test_in_place_steps_equal_their_plain_forms():
    def in_place(m, x):
        h = F.relu(m.a(x), inplace=True)
        out = m.b(h)
        out += h
        return m.head(out.relu_())

    def plain(m, x):
        h = F.relu(m.a(x))
        return m.head((m.b(h) + h).relu())

    parts = {"a": nn.Linear(4, 5), "b": nn.Linear(5, 5), "head": nn.Linear(5, 2)}
    batches = unlabelled(floats(4), [4, 3])
    one, other = (fits_both_ways(Net(f, **parts).double(), batches) for f in (in_place, plain))
    assert_close(offsets_of(one), offsets_of(other), 1e-12)


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_covariance_between_outputs_and_the_gradient_of_the_variance(params):
    model, x = mlp(2), floats(4)(3).requires_grad_()
    data = labelled(floats(4), [2, 2], 2)
    posterior = fastlin.fit(model, data, "regression", params=params)
    names, scales = (
        posterior._predictor.bound.binding.parameters,
        (posterior.prior_std, posterior.noise_std),
    )
    p = posterior.predict(x.detach())
    assert_close(p.covariance, posterior_at(model, data, x.detach(), *scales, names)[1], 1e-9)
    assert_close(p.predictive_variance, p.variance + posterior.noise_std**2, 1e-12)
    assert torch.autograd.gradcheck(lambda x: posterior.predict(x).variance, x, atol=1e-7)


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("batch_size", [8, 60])
def test_duplicate_rows_and_collinear_features_in_float32(params, batch_size):
    column = torch.randn(6, 1).repeat(10, 1)
    x = torch.cat((column, column, 2 * column, torch.full_like(column, 100)), 1)
    model, solver = nn.Linear(4, 1), fastlin.SGD(epochs=500)
    posterior = fastlin.fit(
        model, (x, column), "regression", params=params, solver=solver, batch_size=batch_size
    )
    on_data, across = (posterior.predict(v).variance for v in (x, torch.tensor([[1.0, -1, 0, 0]])))
    assert ((on_data >= 0) & (on_data < 1e-3)).all()
    prior = posterior.predict(torch.zeros(1, 4)).variance
    assert 2e-5 < prior < across < 1e-3  # directions that the data never saw keep their spread
