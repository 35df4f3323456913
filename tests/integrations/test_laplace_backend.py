"""`FastlinGGN` against laplace-torch's default backend, and against dense Jacobians."""

import copy

import pytest
import torch
from laplace import Laplace
from laplace.curvature import CurvlinopsGGN
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fastlin import FastlinError
from fastlin.integrations.laplace import FastlinGGN
from tests.helpers.support import assert_close, choices, dense_jacobian, forced
from tests.helpers.zoo import ZOO, Net, build, head_names

pytestmark = pytest.mark.usefixtures("float64")


def assert_as_dense(model, x, names=None):
    output, J = dense_jacobian(model, x, names)
    backend = FastlinGGN(model, "classification")
    jacobians, f = backend.jacobians(x)
    assert_close(f, output, 1e-10)
    assert_close(jacobians, J.view(*output.shape, -1), 1e-10)
    if output.ndim > 1 and output.shape[-1] > 1:
        p = output.softmax(-1).flatten(0, -2)
        weighted = torch.block_diag(*(p.diag_embed() - p[:, :, None] * p[:, None])) @ J
        assert_close(backend.diag(x, output.argmax(-1))[1], (J * weighted).sum(0), 1e-10)
    assert_close(FastlinGGN(model, "regression").full(x, output)[1], J.T @ J, 1e-10)


@pytest.mark.parametrize("name", ZOO)
def test_every_kind_of_model(name):
    model, inputs = build(name)
    assert_as_dense(model.requires_grad_(True), inputs(3))


@pytest.mark.parametrize("name", ["cnn", "encoder", "tied", "bag_of_words", "used_twice"])
def test_every_kind_of_factor(name):
    model, inputs = build(name)
    with forced("factored"):
        assert_as_dense(model, inputs(3))


@pytest.mark.parametrize("name", ["mlp", "sigmoid_after", "per_position", "segmentation"])
def test_a_frozen_backbone(name):
    model, inputs = build(name)
    names = head_names(model)
    for title, parameter in model.named_parameters():
        parameter.requires_grad_(title in names)
    assert_as_dense(model, inputs(3), names)


@pytest.mark.parametrize("name", ["mlp", "centred_on_the_batch"])
def test_more_rows_than_one_group(name):
    model, inputs = build(name)
    assert_as_dense(model, inputs(70))


def setting(likelihood):
    model, inputs = build("mlp")
    x = inputs(10)
    y = torch.randint(3, (10,)) if likelihood != "regression" else torch.randn(10, 3).double()
    return model, DataLoader(TensorDataset(x, y), 4), inputs(5)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize(
    ("weights", "structure", "options"),
    [
        *((w, s, {}) for w in ("all", "last_layer") for s in ("full", "diag", "kron")),
        *(
            ("subnetwork", s, {"subnetwork_indices": torch.arange(3, 90, 7)})
            for s in ("full", "diag")
        ),
        ("all", "gp", {"n_subset": 6}),
    ],
)
def test_posteriors_are_those_of_the_default(weights, structure, options, likelihood):
    model, loader, x = setting(likelihood)
    results = []
    for backend in (FastlinGGN, CurvlinopsGGN):
        la = Laplace(
            copy.deepcopy(model), likelihood, weights, structure, backend=backend, **options
        )
        la.fit(loader)
        predicted = la(x)
        parts = predicted if likelihood == "regression" else [predicted]
        results.append([la.log_marginal_likelihood().detach(), *parts])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 1e-9)


@pytest.mark.parametrize("last_layer", [False, True])
def test_each_method_with_class_weights_and_ignored_labels(last_layer):
    model, loader, _ = setting("classification")
    x, y = next(iter(loader))
    y[1] = -100
    loss = nn.CrossEntropyLoss(torch.tensor([1, 2, 0.5], dtype=torch.float64))
    la = Laplace(model, loss, "last_layer" if last_layer else "all", "diag")
    la.fit(loader)
    ours, theirs = (kind(la.model, loss, last_layer) for kind in (FastlinGGN, CurvlinopsGGN))
    calls = [("full", y), ("diag", y), ("gradients", y)]
    if not last_layer:
        selections = torch.tensor([2, 0, 1, 1]), torch.randint(3, (4, 2))
        calls += [("selected_output_jacobians", selection) for selection in selections]
    for method, second in calls:
        pairs = zip(*(getattr(side, method)(x, second) for side in (ours, theirs)), strict=True)
        for got, expected in pairs:
            assert_close(got, expected.detach(), 1e-10)


def test_mappings_and_a_predicted_variance():
    inner, loader, x = setting("regression")

    def forward(self, batch):
        out = self.inner(batch["input_ids"])
        return out[:, :2], out[:, 2:].exp()

    examples = [{"input_ids": x, "labels": y[:2]} for x, y in loader.dataset]
    results = []
    for backend in (FastlinGGN, None):
        model = Net(forward, inner=copy.deepcopy(inner))
        la = Laplace(model, "heteroscedastic_gaussian", "all", "full", backend=backend)
        la.fit(DataLoader(examples, 4))
        results.append(la({"input_ids": x}))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, 1e-9)


def test_a_copy_has_its_own_weights_and_both_follow_theirs():
    model, inputs = build("mlp")
    backend, x = FastlinGGN(model, "regression"), inputs(4)
    before = backend.jacobians(x)[0]
    twin = copy.deepcopy(backend)
    model[0].weight.data.mul_(2)
    assert_close(backend.jacobians(x)[0].flatten(0, 1), dense_jacobian(model, x)[1], 1e-10)
    assert_close(twin.jacobians(x)[0], before, 1e-12)
    assert choices(twin)["self_check"] == ["autograd"]


def test_backprop_falls_back_visibly():
    model, inputs = build("mlp")
    backend, x = FastlinGGN(model.eval(), "regression"), inputs(2).requires_grad_()
    with pytest.warns(RuntimeWarning, match="slower"):
        jacobians, _ = backend.jacobians(x, enable_backprop=True)
    assert torch.autograd.grad(jacobians.square().sum(), x)[0].any()
    with pytest.raises(FastlinError, match="each of the 2 inputs"):
        backend.selected_output_jacobians(x, torch.tensor([0]))
