"""A quantised layer gives the right Jacobian, or is refused by name."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import fastlin
from tests.helpers.end_to_end import dense
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net

pytestmark = [
    ANY_PROGRESS,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*torch.(ao|jit).* is deprecated"),
]


def dynamic():
    return quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 6)))


def static():
    model = quantization.QuantWrapper(nn.Linear(6, 6)).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    (observed := quantization.prepare(model))(torch.randn(64, 6))
    return quantization.convert(observed)


def recurrent():
    inner = quantization.quantize_dynamic(nn.Sequential(nn.LSTM(6, 6)))
    return Net(lambda m, x: m.inner(x[None])[0][0], inner=inner)


def after(function):
    return lambda: Net(lambda m, x: m.layer(function(x)), layer=nn.Linear(6, 6))


def in_place(x):
    scaled = 7 * x
    scaled.round_()
    return scaled / 7


def int8_weights():
    layer = Net(lambda m, x: F.linear(x, m.codes.float() / 100, m.bias))
    layer.bias = nn.Parameter(torch.zeros(6))
    layer.register_buffer("codes", torch.randint(-127, 128, (6, 6), dtype=torch.int8))
    return layer


class Coded(torch.Tensor):
    """A weight that poses as floating-point, as torchao's do."""

    def __new__(cls, codes, detaches):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes, made.detaches = codes, detaches
        return made

    def __tensor_flatten__(self):
        return ["codes"], self.detaches

    @staticmethod
    def __tensor_unflatten__(parts, detaches, *_):
        return Coded(parts["codes"], detaches)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        x, weight, bias = args
        return F.linear(x.detach() if weight.detaches else x, weight.codes / 100, bias)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Coded(args[0].codes, args[0].detaches)
        return op(*tree_map_only(Coded, lambda t: t.codes / 100, args), **kwargs or {})


def subclassed(detaches):
    layer = nn.Linear(6, 6)
    layer.weight = nn.Parameter(Coded(int8_weights().codes, detaches), requires_grad=False)
    return layer


TABLE = torch.linspace(1, 2, 50)
BLOCKING = {
    "dynamic": dynamic,
    "static": static,
    "LSTM": recurrent,
    "scripted": lambda: torch.jit.script(static()),
    "traced": lambda: torch.jit.trace(dynamic(), torch.ones(2, 6)),
    "round trip": after(lambda x: (40 * x).round().clamp(-127, 127).to(torch.int8).float() / 40),
    "truncated": after(lambda x: (40 * x).char() * 0.025),
    "own scale": after(lambda x: (x / (s := x.abs().max() / 127)).round() * s),
    "in place": after(in_place),
    "coarse": after(lambda x: x.floor()),
    "subclass": lambda: subclassed(True),
}
PASSING = {
    "straight through": after(lambda x: x + ((40 * x).to(torch.int8) / 40 - x).detach()),
    "fake": after(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.02, 0, -127, 127)),
    "periodic": after(lambda x: 3 * x - (3 * x).round()),
    "interpolated": after(lambda x: (x - (low := x.floor())) * TABLE[low.long() + 25]),
    "index": after(lambda x: x * TABLE[(3 * x).abs().long()]),
    "unused": lambda: Net(lambda m, x: (m.side(x), x.tanh())[1], side=static()),
    "int8 weights": int8_weights,
    "subclass": lambda: subclassed(False),
}


def around(block):
    torch.manual_seed(0)
    parts = {"stem": nn.Linear(4, 6), "block": block(), "head": nn.Linear(6, 3)}
    return Net(lambda m, x: m.head((h := m.stem(x)) + m.block(h)), **parts), torch.randn(8, 4)


@pytest.mark.parametrize("name", BLOCKING)
def test_a_block_that_passes_no_gradient_is_named_but_may_feed_the_head(name):
    model, x = around(BLOCKING[name])
    for params in ("stem", "all"):
        with pytest.raises(fastlin.FastlinError, match=r"layer 'block.*' is quantised"):
            fastlin.fit(model, x, "classification", params=params)
    J = dense(model, [(x,)], "head")[1]
    assert_close(fastlin.linearize(model, x, "last_layer").gram(), J @ J.T, 1e-5)


@pytest.mark.parametrize("name", PASSING)
def test_a_block_that_passes_its_gradient_is_accepted(name):
    model, x = around(PASSING[name])
    J = dense(model, [(x,)], "stem")[1]
    assert_close(fastlin.linearize(model, x, "stem").gram(), J @ J.T, 1e-5)


@pytest.mark.parametrize(
    "head", [dynamic, static, int8_weights, BLOCKING["subclass"], PASSING["subclass"]]
)
def test_a_quantised_head_does_not_make_an_earlier_layer_the_last(head):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), head())
    with pytest.raises(fastlin.FastlinError, match=r"layer '2.*' is quantised.*no last layer"):
        fastlin.fit(model, torch.randn(8, 4), "classification")


def test_a_layer_that_only_a_later_batch_reaches_is_named():
    model, x = around(lambda: Net(lambda m, x: m.rare(x) if len(x) == 3 else x, rare=dynamic()))
    fastlin.fit(model, [(x,), (x[:4],)], "classification", params="stem")
    with pytest.raises(fastlin.FastlinError, match=r"layer 'block.rare.0' is quantised"):
        fastlin.fit(model, [(x,), (x[:3],)], "classification", params="stem")


@pytest.mark.parametrize("name", ["dynamic", "static", "round trip"])
def test_a_default_regression_falls_back_on_its_head(name):
    model, x = around(BLOCKING[name])
    with pytest.warns(RuntimeWarning, match="only the last layer.*quantised") as caught:
        posterior = fastlin.fit(model, (x, torch.randn(8, 3)), "regression")
    assert "of 21 parameters" in repr(posterior)
    assert sum("fastlin:" in str(warning.message) for warning in caught) == 1
