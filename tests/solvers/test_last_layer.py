"""The last layer: finding it, and passing over the backbone once."""

import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from tests.helpers.oracle import (
    ANY_PROGRESS,
    Examples,
    Loader,
    assert_fits_as_dense,
    labelled,
    offsets,
)
from tests.helpers.support import assert_close, assert_matches_dense, choices, offsets_of
from tests.helpers.zoo import Net, build, floats

pytestmark = ANY_PROGRESS

FORMS = {
    "tensors": lambda x, y: (x, y),
    "list": lambda x, y: list(zip(x.split(32), y.split(32), strict=True)),
    "dataset": Examples,
    "shuffled": lambda x, y: DataLoader(Examples(x, y), 32, shuffle=True),
    "iterator": lambda x, y: zip(x.split(32), y.split(32), strict=True),
}
AFTER = {
    "nothing": lambda h: h,
    "sigmoid": torch.sigmoid,
    "log_softmax": lambda h: h.log_softmax(1),
    "no rule": lambda h: h.cumsum(1),
}


def headed(after=AFTER["nothing"]):
    torch.manual_seed(0)
    layers = [layer for _ in range(20) for layer in (nn.Linear(4, 4), nn.Softplus())]
    parts = {"body": nn.Sequential(*layers), "head": nn.Linear(4, 3)}
    return Net(lambda m, x: after(m.head(x + m.body(x))), **parts).double()


def counted(model):
    """The sizes of the backbone's batches, with a zero for each backward pass through it."""
    sizes = []

    def note(module, inputs, output):
        sizes.append(len(output))
        if output.requires_grad:
            output.register_hook(lambda _: sizes.append(0))

    model.body.register_forward_hook(note)
    return sizes


@pytest.mark.parametrize("epochs, samples", [(1, 2), (30, 50)])
@pytest.mark.parametrize("form", FORMS)
def test_one_backbone_pass(form, epochs, samples):
    model = headed()
    sizes, data = counted(model), FORMS[form](floats(4)(100), floats(3)(100))
    solver = fastlin.SGD(epochs=epochs)
    report = fastlin.fit(model, data, "regression", samples=samples, solver=solver).report
    trial = [4, 2, 2, 100, 50, 50] if form == "tensors" else []  # of cutting them into batches
    assert sizes == [*trial, 32, 32, 32, 4]
    assert (report.passes, report.steps) == (1, 4 * epochs)


@pytest.mark.parametrize(
    "after, params", [*((after, "last_layer") for after in AFTER), ("sigmoid", "head")]
)
def test_one_backbone_pass_whatever_follows_the_head(after, params):
    model = headed(AFTER[after])
    sizes, data = counted(model), Loader(labelled(floats(4), [5, 5, 2], 3))
    fastlin.fit(model, data, "regression", params=params, prior_std=1.0, noise_std=0.1)
    assert sizes == [5, 5, 2]
    assert_fits_as_dense(model, data.batches, params, ["head.weight", "head.bias"], "regression")


@pytest.mark.parametrize("after", ["nothing", "sigmoid", "log_softmax"])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_spilling_to_disk_gives_the_same_samples(after, momentum, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, batches = headed(AFTER[after]), labelled(floats(4), [8] * 40 + [3], 3)
    solver = fastlin.SGD(momentum=momentum, epochs=2)
    expected = offsets(model, batches, "regression", solver=solver)
    sizes = counted(model)
    spilled = fastlin.fit(model, iter(batches), "regression", solver=solver, memory="12kB")
    assert choices(spilled)["cache"] == ["disk"]
    assert len(sizes) == len(batches)
    assert_close(offsets_of(spilled), expected, 1e-12)
    assert not list(tmp_path.iterdir())


def test_nowhere_to_spill(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(fastlin.FastlinError, match="TMPDIR"):
        fastlin.fit(headed(), floats(4)(500), "classification", memory="12kB")


def test_a_head_that_cannot_be_kept_warns_and_is_still_right():
    model, batches = headed(AFTER["no rule"]), labelled(floats(4), [8] * 30, 3)
    names = ["head.weight", "head.bias"]
    with pytest.warns(RuntimeWarning, match="backbone runs in every epoch"):
        posterior = assert_fits_as_dense(
            model, batches, "last_layer", names, "regression", Loader(batches), memory=3500
        )
    assert posterior.report.passes == 2


def test_a_tied_head_that_is_named_varies_in_both_places():
    model, inputs = build("tied")
    batches = labelled(inputs, [4, 4, 1], 2, 11)
    assert_fits_as_dense(model, batches, "head.weight", ["words.weight"])
    assert_fits_as_dense(model, batches, "head", ["words.weight"])


def test_a_head_that_is_also_used_far_earlier():
    model = headed()
    model.head = nn.Linear(4, 4).double()
    model.function = lambda m, x: m.head(m.body(m.head(x)) + x)
    batches = labelled(floats(4), [4, 3], 4)
    assert_fits_as_dense(model, batches, "last_layer", ["head.weight", "head.bias"])


HEADS = {
    "functional": (lambda m, h: F.linear(h, m.w, m.b), "w b"),
    "by hand": (lambda m, h: h @ m.w.T + m.b, "w b"),
    "einsum": (lambda m, h: torch.einsum("nd,cd->nc", h, m.w), "w"),
    "cosine": (lambda m, h: F.normalize(h) @ F.normalize(m.w).T * m.t, "w"),
    "temperature": (lambda m, h: F.linear(h, m.w) / m.t, "w"),
    "prototypes": (lambda m, h: -(h[:, None] - m.w).square().sum(2), "w"),
    "distances": (lambda m, h: -torch.cdist(h, m.w), "w"),
    "vector": (lambda m, h: h[:, :3] @ m.b, "b"),
    "fixed projection after": (lambda m, h: F.linear(h, m.w) @ torch.ones(3, 2).double(), "w"),
}


@pytest.mark.parametrize("name", HEADS)
def test_heads_that_are_not_modules(name):
    torch.manual_seed(0)
    head, names = HEADS[name]
    tensors = {"w": torch.randn(3, 4), "b": torch.randn(3), "t": torch.tensor(2.0)}
    model = Net(lambda m, x: head(m, m.body(x).tanh()), **tensors, body=nn.Linear(4, 4)).double()
    assert_matches_dense(model, floats(4)(5), "last_layer", names.split())


def test_a_frozen_model_and_a_backbone_under_no_grad():
    model = headed().requires_grad_(False)
    names = ["head.weight", "head.bias"]
    assert_matches_dense(model, floats(4)(5), "last_layer", names)
    model.function = lambda m, x: m.head(torch.no_grad()(m.body)(x))
    assert_fits_as_dense(model, labelled(floats(4), [4, 3], 3), "last_layer", names)


def test_another_head_on_a_later_batch_warns():
    parts = {"a": nn.Linear(4, 2), "b": nn.Linear(4, 2)}
    model, x = Net(lambda m, x: (m.a if x[0, 0] > 0 else m.b)(x), **parts), torch.rand(3, 4)
    posterior = fastlin.fit(model, [x], "classification")
    with pytest.warns(RuntimeWarning, match="several heads"):
        posterior.predict([(x,), (-x,)])
