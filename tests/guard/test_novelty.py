"""A guard's novelty against dense float64 references, for each kind of model and task."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastlin
from fastlin import FastlinError
from fastlin._guard import by_class, familiar
from tests.helpers.novelty import assert_each_close, dense_novelty, inputs_of
from tests.helpers.support import choices, forced


def mlp(width, outputs, *ending, bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, outputs, bias), *ending)


def data(*counts, shape=(8,)):
    generator = torch.Generator().manual_seed(1)
    return [2 * torch.randn(count, *shape, generator=generator) for count in counts]


def own_class(output):
    return output.argmax(-1) if output.shape[-1] > 1 else (output[..., 0] > 0).long()


def expected(guard, model, train, test, layer="2", classes=own_class, whole=None):
    """The dense novelty of every position, with all of each class's directions if it has them."""
    (known, output), (features, new) = (inputs_of(model, layer, x) for x in (train, test))
    mixing = guard._state.scorer.novelty.by_class.sums.mixing
    flat = known.flatten(0, -2), classes(output).flatten(), features.flatten(0, -2)
    mixing = mixing if mixing.shape[1] < mixing.shape[0] else None
    return dense_novelty(*flat, classes(new).flatten(), mixing, whole).view(features.shape[:-1])


@pytest.mark.parametrize(
    ("width", "classes", "count", "directions"),
    [
        (16, 5, 400, 18),
        (16, 2, 400, 18),
        (16, 1, 400, 18),
        (62, 3, 500, 64),
        (63, 3, 500, 64),
        (100, 3, 500, 64),
        (100, 4, 20, 64),
        (16, 3, 1, 18),
        (300, 1000, 600, 55),
    ],
)
def test_a_last_layer_matches_the_dense_novelty(width, classes, count, directions):
    model, (train, held_out, test) = mlp(width, classes), data(count, 40, 30)
    guard = fastlin.guard(model, train, held_out)
    verdict = guard.check(test)
    assert_each_close(verdict.novelty, expected(guard, model, train, test), 2e-3)
    assert torch.equal(verdict.label, own_class(model(test)))
    assert choices(guard)["directions"] == [directions]
    assert choices(guard)["schedule"] == ["features"]


@pytest.mark.parametrize("classes", [5, 128, 129])
def test_many_rows_match_the_dense_novelty_as_few_do(classes, monkeypatch):
    """With up to 128 classes, many rows are taken class by class."""
    monkeypatch.setattr(by_class, "_CALL", 30)
    model, (train, held_out, test) = mlp(16, classes), data(400, 40, 300)
    guard, shapes, left = fastlin.guard(model, train, held_out), set(), by_class._left
    monkeypatch.setattr(by_class, "_left", lambda *a: shapes.add(a[0].ndim) or left(*a))
    many = guard.check(test, batch_size=300).novelty
    assert shapes == {2 if classes <= 128 else 4}
    assert_each_close(many, expected(guard, model, train, test), 2e-3)
    monkeypatch.setattr(by_class, "_LOOPED", 0)
    assert_each_close(many, guard.check(test, batch_size=300).novelty.double(), 1e-4)


def test_one_direction_for_each_class_is_its_mean(monkeypatch):
    monkeypatch.setattr(familiar, "_CLASS_ENTRIES", 1)
    model, (train, held_out, test) = mlp(16, 4), data(300, 40, 30)
    guard = fastlin.guard(model, train, held_out)
    assert choices(guard)["directions"] == [1]
    assert_each_close(guard.check(test).novelty, expected(guard, model, train, test), 1e-3)


def test_inputs_do_not_tie_when_features_outnumber_examples():
    torch.manual_seed(0)
    model, (train, held_out, test) = nn.Linear(1000, 2), data(200, 100, 100, shape=(1000,))
    guard = fastlin.guard(model, train + 1, held_out + 1)
    assert len(guard.check(test + 1).novelty.unique()) > 95
    assert guard.check(test).unfamiliar().float().mean() > 0.9


@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_inputs_in_the_wrong_units_are_flagged(params):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64, bias=False), nn.ReLU(), nn.Linear(64, 3))
    train, held_out, test = data(500, 200, 100)
    guard = fastlin.guard(model, train, held_out, params=params)
    for scale in 20, 1e30:
        verdict = guard.check(scale * test)
        assert verdict.unfamiliar().all() and verdict.novelty.max() <= 1
    if params == "last_layer":
        long = 4 * test
        assert_each_close(guard.check(long).novelty, expected(guard, model, train, long), 2e-3)


def test_features_that_are_hashed_rank_inputs_alike(monkeypatch):
    model, (train, held_out, test) = mlp(128, 3), data(600, 40, 200)
    test *= torch.linspace(0.5, 3, 200)[:, None]
    whole = fastlin.guard(model, train, held_out).check(test).novelty
    monkeypatch.setattr(familiar, "_MOST_FEATURES", 128)
    guard = fastlin.guard(model, train, held_out)
    assert choices(guard)["features"] == [127]
    assert torch.stack((whole, guard.check(test).novelty)).log().corrcoef()[0, 1] > 0.97


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("ending", [nn.LogSoftmax(1), nn.Tanh(), nn.Identity()], ids=repr)
def test_what_follows_the_layer_changes_nothing(ending, bias):
    model, (train, held_out, test) = mlp(16, 4, ending, bias=bias), data(300, 40, 30)
    guard = fastlin.guard(model, train, held_out)
    assert_each_close(guard.check(test).novelty, expected(guard, model, train, test), 1e-3)


def test_a_temperature_or_a_squeeze_changes_nothing():
    train, held_out, test = data(300, 40, 30)
    for model in mlp(16, 4, Halved()), mlp(16, 1, nn.Flatten(0)):
        guard = fastlin.guard(model, train, held_out)
        novelty = expected(guard, model[:3], train, test)
        assert_each_close(guard.check(test).novelty, novelty, 1e-3)


def test_probabilities_are_refused():
    with pytest.raises(FastlinError, match="already probabilities"):
        fastlin.guard(mlp(16, 4, nn.Softmax(1)), *data(100, 40))


@pytest.mark.parametrize("task", ["regression", "multilabel"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_other_tasks_have_a_novelty_and_no_more(task, outputs):
    model, (train, held_out, test) = mlp(16, outputs), data(300, 40, 30)
    guard = fastlin.guard(model, train, (held_out, model(held_out).detach().round()), task)
    verdict = guard.check(test)
    one_class = expected(guard, model, train, test, classes=lambda y: 0 * y.argmax(-1))
    assert_each_close(verdict.novelty, one_class, 1e-3)
    assert verdict.unfamiliar(0.1).shape == verdict.p_value.shape == (30,)
    with pytest.raises(FastlinError, match="classification"):
        verdict.accepted()


def test_a_convolution_is_judged_at_each_pixel():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, 3, 1))
    train, held_out, test = data(20, 25, 3, shape=(2, 5, 4))
    verdict = fastlin.guard(model, train, (held_out, model(held_out).argmax(1))).check(test)
    rows = [t.movedim(1, -1).flatten(0, 2) for x in (train, test) for t in inputs_of(model, "2", x)]
    novelty = dense_novelty(rows[0], rows[1].argmax(1), rows[2], rows[3].argmax(1))
    assert_each_close(verdict.novelty, novelty.view(3, 5, 4), 1e-3)
    assert torch.equal(verdict.label, model(test).argmax(1))


def test_upsampled_pixels_are_judged_by_their_upsampled_features():
    torch.manual_seed(0)
    body = nn.Conv2d(2, 6, 3, padding=1), nn.Tanh()
    head, up = nn.Conv2d(6, 3, 1), nn.Upsample(scale_factor=2, mode="bilinear")
    train, held_out, test = data(20, 25, 3, shape=(2, 4, 4))
    after, before = (
        fastlin.guard(nn.Sequential(*body, *end), train, held_out).check(test).novelty
        for end in ((head, up), (up, head))
    )
    assert_each_close(after, before.double(), 1e-3)


def test_a_pooled_convolution_is_judged_by_its_mean_features():
    torch.manual_seed(0)
    ending = nn.Conv2d(6, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(nn.Conv2d(2, 6, 3), nn.Tanh(), *ending)
    train, held_out, test = data(200, 25, 9, shape=(2, 4, 4))
    (known, output), (features, new) = (inputs_of(model, "2", x) for x in (train, test))
    rows = known.mean((2, 3)), output.argmax(1), features.mean((2, 3)), new.argmax(1)
    novelty = fastlin.guard(model, train, held_out).check(test).novelty
    assert_each_close(novelty, dense_novelty(*rows), 1e-3)


def gradient_novelty(model, train, test, names):
    """The novelty of the gradients in the parameters `names`, with each layer at unit length."""
    model = copy.deepcopy(model).double()

    def row(x):
        logits = model(x.double()[None])[0]
        named = [(n, p) for n, p in model.named_parameters() if n in names]
        own = logits.max() - logits.mean()
        layers = {}
        for (name, _), part in zip(
            named, torch.autograd.grad(own, [p for _, p in named]), strict=True
        ):
            layers.setdefault(name.split(".")[0], []).append(part.flatten())
        return torch.cat([F.normalize(torch.cat(parts), dim=0) for parts in layers.values()])

    known, rows = (torch.stack(list(map(row, x))) for x in (train, test))
    ridge = 0.03 * known.square().sum(1).mean()
    matrix = known.T @ known + ridge * torch.eye(known.shape[1])
    return ridge * (rows.T * torch.linalg.solve(matrix, rows.T)).sum(0) / rows.square().sum(1)


@pytest.mark.parametrize("schedules", [("rows", "factored", "features"), ("streamed",)])
def test_all_weights_combine_the_gradients_with_the_last_layer(schedules):
    model, (train, held_out, test) = mlp(16, 4), data(150, 40, 20)
    with forced(*schedules):
        guard = fastlin.guard(model, train, held_out, params="all")
        novelty = guard.check(test).novelty
    whole = gradient_novelty(model, train, test, dict(model.named_parameters()))
    assert_each_close(novelty, expected(guard, model, train, test, whole=whole), 2e-3)


class Cosine(nn.Linear):
    def forward(self, x):
        return 10 * F.linear(F.normalize(x), F.normalize(self.weight))


def test_weights_that_are_no_linear_head_go_by_their_gradients():
    train, held_out, test = data(150, 40, 20)
    cosine = nn.Sequential(*mlp(16, 4)[:2], Cosine(16, 4, bias=False))
    for model, params, names in (
        (cosine, "last_layer", ["2.weight"]),
        (mlp(16, 4), ["0.*"], ["0.weight", "0.bias"]),
    ):
        novelty = fastlin.guard(model, train, held_out, params=params).check(test).novelty
        assert_each_close(novelty, gradient_novelty(model, train, test, names), 2e-3)


@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_a_verdict_does_not_depend_on_its_batch(params):
    model, (train, held_out, test) = mlp(100, 4), data(300, 40, 12)
    guard = fastlin.guard(model, train, held_out, params=params)
    test[5] *= 1000
    alone = torch.cat([guard.check(one).novelty for one in test.split(1)])
    assert_each_close(guard.check(test).novelty, alone.double(), 1e-3)


def test_rare_and_absent_classes_are_neither_all_flagged_nor_all_passed():
    generator = torch.Generator().manual_seed(0)
    centres = 3 * torch.randn(4, 8, generator=generator)
    model = nn.Linear(8, 4)
    model.load_state_dict({"weight": centres, "bias": -centres.square().sum(1) / 2})

    def drawn(*counts):
        means = centres.repeat_interleave(torch.tensor(counts), 0)
        return means + torch.randn(means.shape, generator=generator)

    guard = fastlin.guard(model, drawn(500, 500, 3, 0), drawn(200, 200, 2, 0))
    assert guard.check(drawn(0, 0, 200, 0)).unfamiliar().float().mean() < 0.3
    unseen = guard.check(drawn(0, 0, 0, 200))
    assert (unseen.label == 3).float().mean() > 0.9 and unseen.unfamiliar().float().mean() > 0.8
    with torch.no_grad():  # a class that is predicted only at the edge of the familiar data
        model.weight[3], model.bias[3] = model.weight[0] + torch.eye(8)[0], model.bias[0]
        model.bias[3] -= centres[0, 0] + 1.5
    train = drawn(500, 500, 0, 0)
    guard = fastlin.guard(model, train[model(train).argmax(1) != 3], drawn(200, 200, 0, 0))
    verdict = guard.check(drawn(2000, 0, 0, 0))
    assert 0 < verdict.unfamiliar()[verdict.label == 3].float().mean() < 0.5
