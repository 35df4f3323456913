"""After success, an error or Ctrl-C, the model is as it was."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fastlin
from fastlin._data import generator_states
from tests.helpers.oracle import ANY_PROGRESS, Loader
from tests.helpers.support import SCHEDULES, assert_close, forced

pytestmark = [ANY_PROGRESS, pytest.mark.filterwarnings("ignore:fastlin.*runs in every epoch")]


class Restless(nn.Module):
    """In mixed modes, with hooks and gradients, and changing itself whenever it runs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.a, self.head = (
            nn.Embedding(9, 4, max_norm=1),
            nn.Linear(4, 4),
            nn.Linear(4, 2),
        )
        self.norm, self.frozen = nn.BatchNorm1d(4), nn.BatchNorm1d(4).requires_grad_(False)
        self.again = nn.Sequential(self.frozen, self.a, nn.Dropout())
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("seen", None, persistent=False)
        self.training = self.frozen.training = False
        self.a.weight.grad = torch.ones(4, 4)
        self.a.weight.register_hook(lambda g: g.clamp(-1, 1))
        self.a.weight.register_post_accumulate_grad_hook(lambda p: p.data.zero_())
        self.a.register_forward_hook(lambda *_: None)
        self.head.register_full_backward_hook(lambda *_: None)
        self.interrupt = lambda: None

    def forward(self, ids, shift=0):
        self.calls += 1
        self.seen = ids
        self.head.weight.data = self.head.weight.data.renorm(2, 0, 0.1)
        h = self.norm(self.a(self.words(ids) + shift))
        self.interrupt()
        return self.head(self.again(h).tanh())


def portrait(model):
    def tensor(t):
        if t is None:
            return None
        grad = None if t.grad is None else (id(t.grad), t.grad.tolist())
        hooks = list(t._backward_hooks or ())
        return id(t), type(t), t.data_ptr(), t.dtype, t.tolist(), t.requires_grad, grad, hooks

    modules = [
        (
            module.training,
            {name: tensor(t) for name, t in (module._parameters | module._buffers).items()},
            {name: list(held) for name, held in vars(module).items() if name.endswith("hooks")},
        )
        for module in model.modules()
    ]
    backends = torch.backends
    flags = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, torch.is_grad_enabled()
    return (
        modules,
        flags,
        backends.cuda.flash_sdp_enabled(),
        torch._C._get_graph_executor_optimize(),
    )


@contextlib.contextmanager
def unchanged(model):
    before = portrait(model)
    yield
    assert portrait(model) == before


def everything(model, tmp_path, **settings):
    batches = [torch.arange(n) for n in (5, 5, 3)]
    J = fastlin.linearize(model, batches[0], **settings)
    J.jtj(torch.ones(2, J.shape[1]))
    solver = fastlin.SGD(epochs=2)
    posterior = fastlin.fit(model, Loader(batches), "classification", solver=solver, **settings)
    posterior.save(tmp_path / "posterior")
    shift = torch.zeros(5, 4, requires_grad=True)
    loaded = fastlin.load(tmp_path / "posterior", model)
    loaded.predict(((batches[0], shift), None)).variance.sum().backward()
    assert shift.grad.any()


@pytest.mark.parametrize("params", ["all", "last_layer", "trainable", "frozen"])
@pytest.mark.parametrize("schedule", ["features", *SCHEDULES])
def test_after_success(schedule, params, tmp_path):
    model = Restless()
    with unchanged(model), forced(schedule):
        everything(model, tmp_path, params=params)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_in_another_precision(dtype, tmp_path):
    model = Restless()
    with unchanged(model):
        everything(model, tmp_path, dtype=dtype)


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError])
def test_after_an_exception_in_any_forward_pass(kind, params, tmp_path):
    model = Restless()
    for fatal in itertools.count():
        calls = itertools.count()

        def interrupt(calls=calls, fatal=fatal):
            if next(calls) == fatal:
                raise kind("stop")

        model.interrupt = interrupt
        with unchanged(model), forced("features", "autograd"):
            with contextlib.suppress(KeyboardInterrupt, fastlin.FastlinError):
                everything(model, tmp_path, params=params)
        if next(calls) <= fatal:
            break
    assert fatal > 5


def test_buffers_of_every_kind_are_put_back():
    """The small ones of a dtype are compared together, and the others alone."""
    model, ramp = nn.Linear(4, 2), torch.arange(6.0)
    buffers = {
        "still": ramp.expand(2, 6),
        "strided": ramp.view(2, 3).clone().T,
        "reshaped": ramp.clone(),
        "counter": torch.tensor(3),
        "large": torch.zeros(1 << 17),
    }
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer, persistent=False)
    edits = [lambda name=name: buffers[name].data.add_(1) for name in list(buffers)[1:]]
    for edit in *edits, lambda: model.reshaped.resize_(2, 3):
        with model.register_forward_hook(lambda *_, edit=edit: (edit(), None)[1]), unchanged(model):
            fastlin.linearize(model, torch.ones(3, 4))


def test_after_divergence_and_a_failing_loader():
    model, ids = Restless(), torch.arange(5)
    with unchanged(model), pytest.raises(fastlin.FastlinError, match="diverged"):
        fastlin.fit(model, ids, "classification", params="all", solver=fastlin.SGD(1e6))
    with unchanged(model), pytest.raises(ZeroDivisionError):
        fastlin.fit(model, (ids[: 4 // n] for n in (1, 2, 0)), "classification")


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_has_no_effect(mode):
    def samples(model):
        x = torch.linspace(-1, 1, 24).view(6, 4)
        posterior = fastlin.fit(model, (x, x[:, :2]), "regression", params="all", batch_size=4)
        return torch.cat(
            (posterior.predict(x).samples.flatten(), fastlin.linearize(model, x).gram()[0])
        )

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2))

    model = make()
    expected = samples(model)
    with mode():
        assert torch.equal(samples(model), expected)
        assert torch.equal(samples(make()), expected)


def test_a_pruned_model_in_another_precision():
    torch.manual_seed(0)
    model, x = prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5), torch.randn(3, 4)
    gram = fastlin.linearize(model, x, dtype=torch.float64).gram()
    assert_close(fastlin.linearize(model, x).gram(), gram, 1e-6)
    assert model.weight.dtype == torch.float32


DRAWS = {
    "torch": lambda: torch.rand(()),
    "dropout": lambda: nn.functional.dropout(torch.ones(9)),
    "numpy": np.random.randn,
    "python": random.random,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_model_that_draws_to_no_effect_leaves_the_generators(name):
    model, x = nn.Linear(4, 2), torch.randn(12, 4)
    model.register_forward_hook(lambda *_: (DRAWS[name](), None)[1])
    before = generator_states()
    fastlin.fit(model, x, "classification", batch_size=4).predict(x)
    assert generator_states() == before
