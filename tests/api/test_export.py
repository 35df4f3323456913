"""A last layer's module goes through torch.compile, torch.export and ONNX, with any batch size."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import fastlin
from fastlin import FastlinError
from tests.helpers import heads
from tests.helpers.exporting import exported, in_onnx
from tests.helpers.heads import VECTORS, assert_as_predicted, fitted
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices, dense_jacobian

pytestmark = [ANY_PROGRESS, pytest.mark.filterwarnings("ignore:fastlin.*(sketch|no variance)")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["squeezed", "image", "tied", "dueling", "noise function"])
def test_export(name):
    case, posterior = fitted(name)
    program = exported(posterior.module(), case.inputs(4)).module()
    for x in (case.inputs(7), case.inputs(2)):
        assert_as_predicted(program(x), posterior.predict(x))


@pytest.mark.parametrize("name", ["in place", "last token"])
def test_compile(name):
    case, posterior = fitted(name)
    compiled = torch.compile(posterior.module(), fullgraph=True, backend="eager", dynamic=True)
    for x in (case.inputs(7), case.inputs(9)):
        assert_as_predicted(found := compiled(x), posterior.predict(x))
    assert found._fields[:2] == ("mean", "variance")


def test_onnx():
    case, posterior = fitted("pooled", torch.float32)
    run = in_onnx(exported(posterior.module(), case.inputs(4).float()))
    for x in (case.inputs(7).float(), case.inputs(1).float()):
        assert_as_predicted(run(x), posterior.predict(x), 1e-4)


def test_onnx_against_the_dense_posterior():
    torch.manual_seed(0)
    model, x, y, new = heads.mlp(2), torch.randn(50, 4), torch.randn(50, 2), torch.randn(9, 4)
    scales = {"prior_std": 0.7, "noise_std": 0.2}
    posterior = fastlin.fit(model, (x, y), "regression", params="last_layer", **scales)
    (f, J), (output, rows) = (dense_jacobian(model, t, ["2.weight", "2.bias"]) for t in (x, new))
    covariance = torch.linalg.inv(J.T @ J / 0.2**2 + torch.eye(14) / 0.7**2)
    mean = output + (rows @ covariance @ J.T @ (y - f).flatten() / 0.2**2).view(9, 2)
    variance = (rows @ covariance * rows).sum(1).view(9, 2)
    found = in_onnx(exported(posterior.module(), x))(new)
    for got, expected in zip(found, (mean, variance, variance + 0.2**2), strict=True):
        assert_close(torch.from_numpy(got), expected, 1e-4)


def test_the_file_runs_without_fastlin(tmp_path):
    case, posterior = fitted("classes")
    program, x = exported(posterior.module(), case.inputs(4)), case.inputs(6)
    assert_close(program.module()(x).probs, posterior.predict(x).probs, 1e-9)
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save(x, tmp_path / "x.pt")
    script = """
import sys, torch
sys.modules["fastlin"] = None
mean, variance, probs = torch.export.load("program.pt2").module()(torch.load("x.pt"))
torch.save((mean, variance, probs), "found.pt")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert_as_predicted(torch.load(tmp_path / "found.pt"), posterior.predict(x))


@pytest.mark.parametrize("strict", [False, True])
def test_inside_another_module(strict):
    class Upper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = posterior.module()

        def forward(self, x):
            found = self.inner(x)
            return found.mean + found.predictive_variance.sqrt()

    case, posterior = fitted("regression")
    x = case.inputs(5)
    expected = posterior.predict(x)
    found = torch.export.export(Upper(), (x,), strict=strict).module()(x)
    assert_close(found, expected.mean + expected.predictive_variance.sqrt(), 1e-9)


def test_compiled_gradients():
    case, posterior = fitted("regression")
    compiled = torch.compile(posterior.module(), fullgraph=True, backend="aot_eager")
    x = case.inputs(3).requires_grad_()
    got, expected = (
        torch.autograd.grad(f(x).variance.sum(), x) for f in (compiled, posterior.predict)
    )
    assert_close(*got, *expected, 1e-8)


def test_a_whole_network_says_what_to_do():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).double()
    x = VECTORS(20)
    posterior = fastlin.fit(model, (x, x[:, 0]), "regression")
    module, remedy = posterior.module(), 'Fit with params="last_layer"'
    with pytest.raises(FastlinError, match=remedy):
        exported(module, x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=remedy):
        torch.compile(module, fullgraph=True, backend="eager")(x)
    torch.compiler.reset()
    assert_as_predicted(torch.compile(module, backend="eager")(x), posterior.predict(x))


def test_an_assignment_that_the_compiler_hides_is_not_missed():
    def assigned(z):
        z[:, 0] = 0.5
        return z

    torch.manual_seed(0)
    x = VECTORS(9)
    posterior = fastlin.fit(heads.after(assigned).double(), x, "multilabel")
    with pytest.raises(FastlinError, match="setitem"):
        exported(posterior.module(), x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="setitem"):
        torch.compile(posterior.module(), fullgraph=True, backend="eager")(x)
    torch.compiler.reset()
    assert_as_predicted(torch.compile(posterior.module(), backend="eager")(x), posterior.predict(x))


def hugging_face(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    if kind == "CausalLM":
        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    else:
        config = transformers.DistilBertConfig(
            vocab_size=20, dim=8, n_layers=1, n_heads=2, hidden_dim=8
        )
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    settings = {"output": "start_logits"} if kind == "QuestionAnswering" else {"class_axis": -1}
    return fastlin.fit(model, text(12, 7), "classification", **settings)


def text(count, length):
    mask = torch.arange(length) < torch.randint(2, length, (count, 1))
    return {"input_ids": torch.randint(20, (count, length)), "attention_mask": mask.long()}


@pytest.mark.parametrize(
    "kind", ["SequenceClassification", "TokenClassification", "QuestionAnswering", "CausalLM"]
)
def test_hugging_face(kind):
    posterior = hugging_face(kind)
    module = posterior.module()
    for inputs in (text(3, 9), text(1, 4)):
        assert_as_predicted(module(**inputs), posterior.predict(inputs), 1e-4)
    assert choices(module)["module"] == ["plain"]


def test_keywords_and_a_softmax_over_tokens_export_at_any_length():
    posterior, inputs = hugging_face("QuestionAnswering"), text(3, 9)
    shapes = {name: {0: Dim("batch"), 1: Dim("length", max=64)} for name in inputs}
    program = torch.export.export(posterior.module(), (), text(4, 6), dynamic_shapes=shapes)
    found = in_onnx(program)(*inputs.values())
    assert_as_predicted(found, posterior.predict(inputs), 1e-4)
    assert not found[2][inputs["attention_mask"] == 0].any()


def test_compile_with_nested_and_keyword_arguments():
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3, 2)

        def forward(self, pair, *, extra, absent=None):
            return self.head((pair[0] - pair[1] * extra["by"]).tanh())

    torch.manual_seed(0)
    a, b, by, y = torch.randn(4, 9, 3)
    data = [({"pair": [a, b], "extra": {"by": by}}, y[:, :2])]
    module = fastlin.fit(Nested(), data, "regression", params="last_layer").module()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    found = compiled([b, a], extra={"by": by}, absent=None)
    assert_close(found.variance, module([b, a], extra={"by": by}).variance, 1e-5)
