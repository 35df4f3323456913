"""Models that defeat the fast schedules still end right, and say so."""

import contextlib
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.data import DataLoader

import fastlin
from fastlin._jacobian.features import Features
from fastlin._planner import Linearizer, layers, linearizer
from fastlin._tape.rules.base import RULES
from tests.helpers.oracle import ANY_PROGRESS, Examples, assert_fits_as_dense, offsets, unlabelled
from tests.helpers.support import (
    assert_close,
    assert_matches_dense,
    choices,
    dense_jacobian,
    forced,
    offsets_of,
)
from tests.helpers.zoo import Net, build, floats

pytestmark = ANY_PROGRESS


def around(middle, outputs=2):
    torch.manual_seed(0)
    parts = {"a": nn.Linear(4, 5), "b": nn.Linear(5, 5), "head": nn.Linear(5, outputs)}
    return Net(lambda m, x: m.head(m.b(middle(m.a(x), x)).sin()), **parts).double()


@contextmanager
def planted(method):
    """A rule for tanh that is off by a thousandth in one direction."""
    right = RULES["Tanh0"]

    def wrong(self, t):
        return 1.001 * right.forward(self, t)

    methods = {"forward": right.forward, "backward": right.forward}
    methods[{"push": "forward", "pull": "backward"}[method]] = wrong
    with mock.patch.dict(RULES, Tanh0=type("Wrong", (right,), methods)):
        yield


@pytest.mark.parametrize(
    "schedule, method",
    [("rows", "pull"), ("factored", "pull"), ("streamed", "pull"), ("streamed", "push")],
)
def test_a_wrong_rule_is_caught(schedule, method):
    model = around(lambda h, x: h.tanh())
    with planted(method), forced(schedule, "autograd"):
        with pytest.warns(RuntimeWarning, match="schedule failed.*off by") as caught:
            J = assert_matches_dense(model, floats(4)(3))
            posterior = assert_fits_as_dense(model, unlabelled(floats(4), [3, 3, 1]))
    assert caught[0].filename.endswith("support.py")
    for chosen in (choices(J), choices(posterior)):
        assert chosen["failed"] and "autograd" in chosen["schedule"]


def test_a_wrong_rule_on_a_branch_that_only_a_later_batch_takes():
    model = around(lambda h, x: h.tanh() if len(x) == 2 else h.sigmoid())
    with planted("pull"), pytest.warns(RuntimeWarning, match="schedule failed"):
        assert_fits_as_dense(model, unlabelled(floats(4), [3, 3, 3, 3, 2, 3]))


def test_a_pass_that_cannot_be_recorded():
    with mock.patch.object(linearizer, "record", side_effect=NotImplementedError("unreadable")):
        with pytest.warns(RuntimeWarning, match="could not be read"):
            J = assert_matches_dense(around(lambda h, x: h.tanh()), floats(4)(3))
    assert choices(J)["schedule"] == ["autograd"]


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(np.sin(ctx.x))

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.detach().numpy() * np.cos(ctx.x))


@pytest.mark.parametrize("beside", [0, 1], ids=["alone", "beside a skip"])
@pytest.mark.parametrize("function", [Once, ThroughNumpy])
def test_a_function_with_no_second_derivative(function, beside):
    model = around(lambda h, x: function.apply(h) + h if beside else function.apply(h))
    batches = unlabelled(floats(4), [3, 3, 1])
    with forced("rows", "factored"):  # these need first derivatives only
        assert_fits_as_dense(model, batches)
    with forced("streamed", "autograd"), pytest.warns(RuntimeWarning, match="schedule failed"):
        assert "dense" in choices(assert_fits_as_dense(model, batches))["schedule"]
    posterior = fastlin.fit(model, batches, "classification")
    with pytest.raises(fastlin.FastlinError, match=f"custom function {function.__name__}"):
        posterior.predict(floats(4)(2).requires_grad_()).variance.sum().backward()


def compiled_in_place(model, x):
    model[3].compile(backend="aot_eager")
    return model


COMPILERS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": torch.jit.trace,
    "eager": lambda model, x: torch.compile(model, backend="eager"),
    "aot_eager": lambda model, x: torch.compile(model, backend="aot_eager"),
    "one layer": compiled_in_place,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", COMPILERS)
def test_compiled_models_that_have_already_run(name):
    (plain, inputs), (model, _) = build("mlp"), build("mlp")
    batches = unlabelled(inputs, [4, 4, 4, 2])
    model = COMPILERS[name](model.eval(), batches[0][0])
    for _ in range(4):
        model(batches[0][0]).sum().backward()
    for params in ("all", "last_layer"):
        expected = offsets(plain, batches, params=params)
        assert_close(offsets(model, batches, params=params), expected, 1e-10)


def neighbours(x):
    """Examples are joined where their first entries are equal."""
    return x[:, :1] == x[:, 0]


#: Each leaves the examples apart until some have the same first entry.
MIXERS = {
    "branch": lambda h, x: h + h.mean(0) if x[0, 0] == x[1 % len(x), 0] else h,
    "gate": lambda h, x: h + (neighbours(x).sum() - len(x)) * h.mean(0),
    "where": lambda h, x: torch.where(neighbours(x).sum() > len(x), h.flip(0), h),
    "adjacency": lambda h, x: neighbours(x).double() @ h,
    "adjacency on the right": lambda h, x: (h.T @ neighbours(x).double()).T,
    "sparse": lambda h, x: torch.sparse.mm(neighbours(x).double().to_sparse(), h),
    "pairs": lambda h, x: (neighbours(x)[..., None] * h).sum(1),
    "expanded": lambda h, x: (neighbours(x)[..., None] * h.expand(len(h), -1, -1)).sum(1),
    "einsum": lambda h, x: torch.einsum("ij,jd->id", neighbours(x).double(), h),
    "attention": lambda h, x: F.scaled_dot_product_attention(*[h[None, None]] * 3, neighbours(x))[
        0, 0
    ],
    "index": lambda h, x: h[neighbours(x).int().argmax(1)],
}


def joined_later():
    batches = unlabelled(floats(4), [4] * 6)
    batches[4][0][1, 0] = batches[4][0][0, 0]
    return batches


@pytest.mark.parametrize("schedule", ["rows", "factored"])
@pytest.mark.parametrize("name", MIXERS)
def test_mixing_that_appears_only_on_a_later_batch(name, schedule):
    with forced(schedule, "streamed"), mock.patch.object(
        layers, "streamed_seconds", return_value=1e9
    ):  # fmt: skip
        posterior = assert_fits_as_dense(around(MIXERS[name]), joined_later())
    assert "separated" in choices(posterior)["schedule"]


def test_mixing_after_a_first_batch_of_one():
    model = around(lambda h, x: h - 0.5 * h.mean(0))
    assert_fits_as_dense(model, unlabelled(floats(4), [1, 4, 1, 4]))


def sorted_later(size=4):
    model, inputs = build("sorted_inside")
    batches = [(x[x[:, 0].argsort()], None) for x, _ in unlabelled(inputs, [size] * 5)]
    return model, [*batches[:4], (batches[4][0].flip(0), None)]


def test_sorting_inside_the_model_when_the_first_batches_are_in_order():
    with forced("rows", "factored"):
        assert_fits_as_dense(*sorted_later())


def test_any_one_swap_in_a_large_batch_is_seen():
    model, batches = sorted_later(40)
    x = batches[0][0]
    with forced("factored"):
        posterior = fastlin.fit(model, [x], "classification", params="all")
        expected = posterior.predict([x]).samples
        for other in range(1, 40):
            order = torch.arange(40)
            order[0], order[other] = other, 0
            posterior._predictor.bound._linearizer = None
            got = posterior.predict([(x,), (x[order],)]).samples[:, 40:]
            assert_close(got, expected[:, order], 1e-12)


@contextmanager
def deferring():
    """Put checks off, as on an accelerator. Yields a list that gains an entry for each retry."""
    start, retries = Linearizer.__init__, []

    def init(self, *args):
        start(self, *args)
        self._defers = True

    def failed(self):
        retries.append(self)

    with mock.patch.object(Linearizer, "__init__", init), forced("rows", "factored"):
        with mock.patch.object(linearizer.DeferredCheckFailed, "__init__", failed):
            yield retries


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_deferred_check_that_fails_redoes_the_work(epochs):
    with deferring() as retries:
        assert_fits_as_dense(*sorted_later(), solver=fastlin.SGD(epochs=epochs))
    assert len(retries) == 1


def test_a_deferred_check_in_prediction():
    model, batches = sorted_later()
    expected = torch.cat([dense_jacobian(model, x)[1] for x, _ in batches])
    posterior = fastlin.fit(model, batches, "classification", params="all")
    for data, tries in ((batches, 1), (iter(batches), 0)):
        posterior._predictor.bound._linearizer = None
        with deferring() as retries:
            p = posterior.predict(data)
        assert_close((p.samples - p.output).flatten(1), offsets_of(posterior) @ expected.T, 1e-9)
        assert len(retries) == tries


def test_work_that_is_redone_sees_the_same_shuffle():
    model, x = around(MIXERS["index"]), floats(4)(40)

    def loader():
        generator = torch.Generator().manual_seed(3)
        return DataLoader(Examples(x, torch.arange(40)), 4, True, generator=generator)

    def fitted():
        return offsets(model, loader(), params="all", solver=fastlin.SGD(epochs=2))

    x[list(loader())[5][1], 0] = 1  # the sixth batch of the first pass is the first to mix

    expected = fitted()
    with deferring() as retries:
        assert_close(fitted(), expected, 1e-10)
    assert retries


def test_an_iterator_is_checked_at_once():
    model, batches = sorted_later()
    with deferring() as retries:
        assert_fits_as_dense(model, batches, data=iter(batches), solver=fastlin.SGD(epochs=1))
    assert not retries


def test_hooks_that_clip_gradients_do_not_change_the_jacobian():
    model, x = around(lambda h, x: h.tanh()), floats(4)(3)
    expected = fastlin.linearize(model, x).gram()
    model.a.weight.register_hook(lambda g: g.clamp(-1e-3, 1e-3))
    model.b.register_full_backward_hook(lambda module, gs, _: tuple(0.5 * g for g in gs))
    for schedule in ("rows", "streamed", "autograd"):
        with forced(schedule):
            assert_close(fastlin.linearize(model, x).gram(), expected, 1e-12)


def test_chosen_parameters_that_autograd_cannot_see_warn():
    parts = {"a": nn.Linear(4, 3), "head": nn.Linear(3, 2)}
    model = Net(lambda m, x: m.head(torch.no_grad()(m.a)(x)), **parts)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        J = fastlin.linearize(model, torch.randn(3, 4))
    assert any("a.weight, run under torch.no_grad()" in str(w.message) for w in caught)
    assert "a.weight" in choices(J)["unreached_params"]


@pytest.mark.parametrize("wrong", [False, True])
def test_a_wide_head_is_checked_by_its_output(wrong, monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Linear(5, 200).double(), torch.randn(3, 4, 5).double()
    monkeypatch.setattr("fastlin._planner.selfcheck._WIDE_HEAD", 0)
    if wrong:
        reversed_rows = lambda head, rows, *rest: Features(head, rows.flip(0), *rest)  # noqa: E731
        monkeypatch.setattr("fastlin._jacobian.features.Features", reversed_rows)
    with (
        pytest.warns(RuntimeWarning, match="schedule failed") if wrong else contextlib.nullcontext()
    ):
        J = fastlin.linearize(model, x)
    assert ("the output" in choices(J)["self_check"]) != wrong
    assert torch.allclose(J.gram()[::200, ::200], x.view(12, 5) @ x.view(12, 5).T + 1)
