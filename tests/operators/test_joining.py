"""Small batches share a pass only where that leaves each batch's function as it was."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fastlin
from fastlin import _kernels as kernels
from fastlin._model import IndependenceCheck, examplewise
from fastlin._operators import joining
from fastlin._planner import cost
from tests.helpers import zoo
from tests.helpers.oracle import ANY_PROGRESS, assert_fits_as_dense, labelled, unlabelled
from tests.helpers.support import assert_close, choices, dense_jacobian, forced

pytestmark = ANY_PROGRESS


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def loaded(batches, collate=lambda batch: batch):
    return DataLoader(batches, batch_size=None, collate_fn=collate)


class Around(nn.Module):
    """Two layers, with `before` applied to the input and `between` to the hidden values."""

    def __init__(self, before=lambda x: x, between=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 4).double(), nn.Linear(4, 2).double()
        self.before, self.between, self.sizes = before, between, []

    def forward(self, x):
        self.sizes.append(len(x))
        return self.last(self.between(self.first(self.before(x))))


def vectors(n):
    return randn(n, 4)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_many_small_batches_fit_as_dense(name):
    model, inputs = zoo.build(name)
    batches = unlabelled(inputs, [2] * 6)
    assert_fits_as_dense(model, batches, data=loaded(batches), solver=fastlin.SGD(epochs=1))


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("kept", [False, True])
def test_groups_break_where_the_shape_changes(params, momentum, kept):
    model, batches = Around(), labelled(vectors, [2] * 9 + [3] + [2] * 5 + [1] * 8, 2)
    names = None if params == "all" else ["last.weight", "last.bias"]
    data, solver = batches if kept else loaded(batches), fastlin.SGD(None, momentum, 2)
    with mock.patch.object(joining, "_MOST", 4):
        posterior = assert_fits_as_dense(
            model, batches, params, names, "regression", data, solver=solver
        )
    assert True in choices(posterior)["shared_passes"] and max(model.sizes) == 8


@pytest.mark.parametrize(
    "solver", [fastlin.Exact(), fastlin.Projection(2), fastlin.SGD(epochs=2)], ids=str
)
@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_every_solver_gives_what_it_does_a_batch_at_a_time(solver, params):
    model, batches, new = Around(), labelled(vectors, [2] * 12, 2), unlabelled(vectors, [2] * 9)

    def run():
        posterior = fastlin.fit(
            model, loaded(batches), "regression", params=params, solver=solver, noise_std=0.3
        )
        return posterior.predict(new), choices(posterior)["shared_passes"]

    joined, shared = run()
    with mock.patch.object(joining, "_PATIENCE", 10**6):
        single, plain = run()
    assert shared == [True, True] and True not in plain  # in the fit, and in prediction
    for name in ("output", "samples", "variance"):
        assert_close(getattr(joined, name), getattr(single, name), 1e-10)


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_shared_pass_gives_its_steps_in_one_call(task, epochs):
    batches = (
        labelled(vectors, [3] * 14, 2) if task == "regression" else unlabelled(vectors, [3] * 14)
    )
    solver = fastlin.SGD(epochs=epochs)
    with (
        mock.patch.object(cost, "joint_block_length", return_value=1),
        mock.patch.object(kernels, "factored_steps", wraps=kernels.factored_steps) as steps,
        forced("factored", "rows"),
    ):
        model = nn.Sequential(nn.Linear(4, 150), nn.Tanh(), nn.Linear(150, 150), nn.Linear(150, 2))
        posterior = assert_fits_as_dense(
            model.double(), batches, task=task, data=loaded(batches), solver=solver
        )
    assert max(call.args[6] for call in steps.call_args_list) >= 10
    assert posterior.report.steps == len(posterior.report.step_seconds) == 14 * epochs


@pytest.mark.parametrize(("slow", "lengths"), [(0, [4, 5, 12, 5]), (1 << 24, [12, 12, 2])])
def test_a_descent_s_checks_fall_on_short_passes(slow, lengths):
    model, batches = Around(), labelled(vectors, [2] * 26, 2)
    with mock.patch.multiple(joining, _MOST=12, _SLOW_TO_CHECK=slow):
        assert_fits_as_dense(model, batches, task="regression", solver=fastlin.SGD(epochs=1))
    assert [size // 2 for size in model.sizes if size > 2][: len(lengths)] == lengths


def test_a_loader_may_refill_its_tensors():
    batches = labelled(vectors, [2] * 12, 2)
    x, y = randn(2, 4), randn(2, 2)
    data = loaded(batches, lambda batch: (x.copy_(batch[0]), y.copy_(batch[1])))
    posterior = assert_fits_as_dense(Around(), batches, task="regression", data=data)
    assert True in choices(posterior)["shared_passes"]


class ScaledBack(torch.autograd.Function):
    """The same values, and a gradient that depends on the size of the batch."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g / len(g)


def _centre(x):
    return x.sub_(x.mean(0))


def _mean_into(out, x):
    return out.copy_(x.mean(0))


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    scripted, mean_into = torch.jit.script(_centre), torch.jit.script(_mean_into)


def _in_place_out_of_sight(x):
    scripted(x)
    return x


def _constant_written_out_of_sight(x):
    mean = torch.zeros(4, dtype=x.dtype)
    mean_into(mean, x)
    return x - mean


def _at_most_two(x):
    if len(x) > 2:
        raise OverflowError
    return x


def _caught(x):
    try:
        F.embedding((x > 2).long(), torch.zeros(1, 1))
    except IndexError:
        return x * 0.5
    return x


#: What is done to the input. None of it shows in the graph, and some only for an outlier.
COUPLINGS = {
    "centred": lambda x: x - x.mean(0),
    "clipped together": lambda x: x / x.abs().max().clamp(min=5),
    "branch on values": lambda x: x * 0.5 if (x > 5).any() else x,
    "through NumPy": lambda x: torch.from_numpy(x.numpy() - x.numpy().mean(0)),
    "through a list": lambda x: x * min(1, 5 / max(map(abs, x.flatten().tolist()))),
    "size as a number": lambda x: x / len(x),
    "size as a tensor": lambda x: x / torch.tensor(x.shape[0]),
    "size as a branch": lambda x: x if len(x) < 4 else -x,
    "place in the batch": lambda x: x + torch.arange(len(x))[:, None],
    "fixed size": lambda x: x.view(2, 4),
    "rolled": lambda x: x.roll(1, 0),
    "softmax across": lambda x: x.softmax(-2),
    "reshaped across": lambda x: x.view(4, -1).softmax(1).view(-1, 4),
    "unbatched convolution": lambda x: F.conv1d(x, torch.ones(len(x), len(x), 1).to(x)),
    "normalised as one": lambda x: F.layer_norm(x, x.shape),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "scripted": lambda x: scripted(x.clone()) + 0,
    "scripted in place": _in_place_out_of_sight,
    "scripted into a constant": _constant_written_out_of_sight,
    "caught error": _caught,
    "raised error": _at_most_two,
}


@pytest.mark.parametrize("name", COUPLINGS)
def test_batches_stay_apart_if_the_model_could_tell(name):
    model, batches = Around(COUPLINGS[name]), unlabelled(lambda n: vectors(n).tanh(), [2] * 9)
    batches[7][0][0, 0] = 9
    posterior = assert_fits_as_dense(model, batches, data=loaded(batches))
    assert choices(posterior)["shared_passes"] == [False]
    expected = torch.cat([dense_jacobian(model, x)[0] for x, _ in batches])
    assert_close(posterior.predict(batches).output, expected, 1e-12)


def test_a_backward_pass_that_counts_the_examples_keeps_batches_apart():
    batches = unlabelled(vectors, [2] * 9)
    posterior = assert_fits_as_dense(
        Around(between=ScaledBack.apply), batches, data=loaded(batches)
    )
    assert False in choices(posterior)["shared_passes"]


def test_a_generator_may_change_the_model_between_batches():
    model, batches = Around(), unlabelled(vectors, [2] * 16)
    posterior = fastlin.fit(model, batches, "classification", params="all")

    def switching():
        for number, batch in enumerate(batches):
            model.between = torch.tanh if number < 9 else torch.sin
            yield batch

    expected = torch.cat([model(x) for x, _ in switching()])
    assert_close(posterior.predict(switching()).output, expected, 1e-12)
    assert choices(posterior)["shared_passes"][-1] is False


def test_a_model_that_remembers_its_last_batch_never_sees_a_joint_one():
    def remembering(h):
        h, model.last_seen = h + model.last_seen, h.detach()
        return h

    model, batches = Around(between=remembering), unlabelled(vectors, [1] * 20)
    model.last_seen = randn(1, 4)
    posterior = fastlin.fit(model, batches, "classification", params="all")
    assert len(posterior.predict(batches).output) == 20 and max(model.sizes) == 1


def test_rows_count_toward_a_joint_pass():
    model, batches = Around(), unlabelled(vectors, [2] * 20)
    rows_of_a_batch = 2 * 2 * 30 * 8
    with forced("rows"), mock.patch.object(joining, "_MOST_ROW_BYTES", 5 * rows_of_a_batch):
        assert_fits_as_dense(model, batches, data=loaded(batches))
    assert max(model.sizes) == 10


def test_a_bad_batch_is_named():
    batches = unlabelled(lambda n: vectors(n).abs(), [2] * 12)
    batches[9][0][1, 2] = -1
    with pytest.raises(fastlin.FastlinError, match="NaN or infinite on batch 9"):
        fastlin.fit(Around(torch.log), loaded(batches), "classification", params="all")


def test_a_small_budget_keeps_batches_apart():
    model, batches = Around(), unlabelled(vectors, [8] * 9)
    fastlin.fit(
        model,
        batches,
        "classification",
        params="all",
        samples=2,
        memory=40_000,
        solver=fastlin.SGD(),
    )
    assert max(model.sizes) == 8


def _calls():
    """Each listed function with many arguments, most of which it refuses or does not take."""
    same, wide = randn(3, 3), randn(3, 3, 3)
    tails = [
        *[(), (0,), (1,), (-1,), (-2,), (-3,), (2,), (0.5,), ((),), ((0, 1),), ((1, 2),)],
        *[(0, 1), (1, 2), (1, 0, 2), (0, 2, 1), (2, 0), (1, 1), (3, -1), (0.5, True), (0.5, False)],
        *[((3,),), ((3, 3),), ((3, 3, 3),), ((1, -1),), ((0, 0, 1, -1),), ((0, 0, 0, 0, 1, -1),)],
        *[(randn(3),), (randn(1, 3),), (same,), (wide,), (randn(3, 3, 1),), (randn(3, 3, 1, 1),)],
        *[(None,), (...,), (slice(None, None, -1),), ((slice(None), 0),), ((..., 0, 0),)],
        *[(torch.tensor([2, 0, 1]),), ([2, 0, 1],), ((None, ..., 0),), ((..., 0, 0, None),)],
        *[(randn(3), randn(3).abs(), None, None, flag) for flag in (False, True)],
    ]
    for function in examplewise.TESTS:
        for tail in tails:
            yield lambda x, f=function, tail=tail: f(x, *tail)
        for tail in tails[:7]:
            yield lambda x, f=function, tail=tail: f([x, x * 2], *tail)
        yield lambda x, f=function: f(same.clone(), x)
        yield lambda x, f=function: f(x, x[:, 0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_whatever_is_accepted_acts_on_each_example_alone(rank):
    """Every axis is as long as the batch, so that no shape gives a mistake away."""
    torch.manual_seed(0)
    x, accepted = randn(*[3] * rank), 0

    def first(result):
        return result[0] if isinstance(result, tuple | list) else result

    for call in _calls():
        check, given = IndependenceCheck(), x.clone()
        try:
            whole = check.follow(lambda: first(call(given)), [given])  # noqa: B023
        except Exception:
            continue
        if check.obstacle is None:
            accepted += 1
            for order in ([1, 2, 0], [0, 0, 0]):
                moved = first(call(x[order]))
                torch.testing.assert_close(moved, whole[order], equal_nan=True)
    assert accepted > 300
