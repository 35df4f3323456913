"""A guard's module says what `check` does: eagerly, compiled, exported, and in ONNX Runtime."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fastlin
from fastlin import FastlinError
from fastlin._guard import familiar
from tests.helpers import heads
from tests.helpers.exporting import exported, in_onnx
from tests.helpers.guards import hugging_face, texts, with_own_labels
from tests.helpers.support import choices


def two_bodies():
    return heads.Net(lambda m, x: (m.a(x) + m.b(x)) / 2, a=heads.mlp(), b=heads.mlp())


LEVELS = {"unfamiliar": 0.2, "prediction_set": 0.8, "accepted": 0.4}
ALL = ("label", "probs", "novelty", "p_value", "risk", *LEVELS)
CASES = heads.CASES | {
    "dead outputs": lambda: heads.Case(heads.mlp(1, nn.ReLU()), heads.VECTORS, "regression"),
    "two layers' mean": lambda: heads.Case(two_bodies(), heads.VECTORS),
    "scaled, no bias": lambda: heads.Case(
        heads.Net(lambda m, x: m.net(x) / 7, net=heads.mlp(bias=False)), heads.VECTORS
    ),
}
#: Their last layer is not one matrix and a bias, whose classes all read the same inputs.
EAGER = {"added bias", "cosine", "difference", "dueling", "grouped", "parallel", "transposed"}
EAGER |= {"noise function"}


def module_of(guard):
    return guard.module(false_alarms=0.2, level=0.8, error_rate=0.4)


def guarded(name, dtype=torch.float64, **settings):
    torch.manual_seed(0)
    case = CASES[name]()
    model = case.model.to(dtype).eval()
    settings |= {key: value for key, value in case.settings.items() if key != "noise_std"}
    train, held_out = case.inputs(150), case.inputs(120)
    if case.task == "classification":
        held_out = with_own_labels(model, train, held_out, **settings)
    return case, fastlin.guard(model, train, held_out, case.task, **settings)


def assert_as_checked(found, names, verdict, tolerance=1e-5):
    assert len(found) == len(names)
    for name, got in zip(names, map(torch.as_tensor, found), strict=True):
        if name in LEVELS:
            assert torch.equal(got, getattr(verdict, name)(LEVELS[name])), name
        elif name != "output":
            wanted = getattr(verdict, name)
            atol = tolerance * (name != "novelty")
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=atol, msg=name)


@pytest.mark.parametrize("name", [name for name in CASES if name != "softmax"])
def test_every_kind_of_last_layer(name):
    case, guard = guarded(name)
    module = module_of(guard)
    for x in (2 * case.inputs(9) % 11, case.inputs(1), case.inputs(4)):
        assert_as_checked(found := module(x), module.output_names, guard.check(x))
    assert choices(module)["module"] == ["eager" if name in EAGER else "plain"]
    if case.task == "classification":
        assert found._fields == module.output_names == ALL
    else:
        assert found._fields == ("output", "novelty", "p_value", "unfamiliar")
        expected = case.settings.get("output", lambda output: output)(case.model(x))
        torch.testing.assert_close(found.output, expected)


@pytest.mark.parametrize(
    "name", ["one logit", "squeezed", "upsampled", "last token", "masked mean"]
)
def test_export(name):
    case, guard = guarded(name)
    module = module_of(guard)
    program = exported(module, case.inputs(4)).module()
    for x in (case.inputs(7), case.inputs(2)):
        assert_as_checked(program(x), module.output_names, guard.check(x))


def test_onnx_agrees_with_check_and_trusts_no_input_that_is_not_finite():
    _, guard = guarded("classes", torch.float32)
    x = torch.randn(200, 4) * torch.linspace(0.5, 4, 200)[:, None]
    run, verdict = in_onnx(exported(module := module_of(guard), x[:4].clone())), guard.check(x)
    assert_as_checked(run(x), ALL, verdict, 1e-3)
    assert_as_checked(run(x[:1]), ALL, guard.check(x[:1]), 1e-3)
    for decision in (verdict.unfamiliar(0.2), verdict.accepted(0.4)):
        assert 10 < decision.sum() < 190

    x = x[verdict.accepted(0.4) & ~verdict.unfamiliar(0.2)][:5]
    x[1:4, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])  # tanh hides the last two
    for found in (run(x), module(x)):
        found = dict(zip(ALL, found, strict=True))
        assert found["unfamiliar"].tolist() == [False, True, True, True, False]
        assert found["accepted"].tolist() == [True, False, False, False, True]
        assert found["prediction_set"][1:4].all()


def test_it_exports_from_a_slice_of_a_column_major_table():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.randn(4, 300).T
    guard = fastlin.guard(model, x[:100], x[100:])
    (module := guard.module())(x[:4])
    program = torch.export.export(module, (x[:4],), dynamic_shapes=[{0: Dim("batch")}])
    assert_as_checked(program.module()(x[:9])[:4], module.output_names[:4], guard.check(x[:9]))


def test_a_tagger_exports_at_any_length():
    model, train = hugging_face("distilbert", "TokenClassification"), texts(60)
    guard = fastlin.guard(model, train, with_own_labels(model, train, texts(200)))
    shapes = {name: {0: Dim("batch"), 1: Dim("length", max=64)} for name in train}
    program = torch.export.export(module_of(guard), (), texts(4, 6), dynamic_shapes=shapes)
    new = texts(3, 11)
    assert_as_checked(in_onnx(program)(*new.values()), ALL, guard.check(new), 1e-3)


@pytest.mark.parametrize("kind", ["SequenceClassification", "TokenClassification", "CausalLM"])
def test_gpt2(kind):
    model, train = hugging_face("gpt2", kind), texts(60)
    guard = fastlin.guard(model, train, texts(40))
    module = guard.module(false_alarms=0.2, level=0.8, error_rate=None)
    for new in (texts(3, 11), texts(1, 3)):
        assert_as_checked(module(**new), module.output_names, guard.check(new), 1e-3)
    assert choices(module)["module"] == ["plain"]


def test_hashed_features_export(monkeypatch):
    monkeypatch.setattr(familiar, "_MOST_FEATURES", 6)
    case, guard = guarded("classes")
    assert choices(guard)["features"] == [5]
    program, x = exported(module_of(guard), case.inputs(4)).module(), case.inputs(7)
    assert_as_checked(program(x), ALL, guard.check(x))


def test_compile():
    case, guard = guarded("temperature")
    torch.compiler.reset()
    compiled = torch.compile(module_of(guard), fullgraph=True, backend="eager", dynamic=True)
    for x in (case.inputs(7), case.inputs(9)):
        assert_as_checked(compiled(x), ALL, guard.check(x))


def test_the_file_runs_without_fastlin(tmp_path):
    case, guard = guarded("classes")
    torch.export.save(exported(module_of(guard), case.inputs(4)), tmp_path / "program.pt2")
    torch.save(x := case.inputs(6), tmp_path / "x.pt")
    script = """
import sys, torch
sys.modules["fastlin"] = None
torch.save(torch.export.load("program.pt2").module()(torch.load("x.pt")), "found.pt")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert_as_checked(torch.load(tmp_path / "found.pt"), ALL, guard.check(x))


def test_all_weights_run_through_check_and_say_how_to_export():
    case, guard = guarded("classes", params="all")
    module, x = module_of(guard), case.inputs(5)
    assert_as_checked(module(x), ALL, guard.check(x))
    with pytest.raises(FastlinError, match='params="last_layer"'):
        exported(module, x)


def test_levels_are_checked_at_once_and_may_be_left_out():
    case, guard = guarded("classes")
    with pytest.raises(FastlinError, match=r"error_rate=0.02 needs at least \d+ labelled"):
        guard.module()
    with pytest.raises(FastlinError, match="level"):
        guard.module(level=90, error_rate=None)
    assert guard.module(error_rate=None)(case.inputs(2))._fields == ALL[:-1]
    unlabelled = fastlin.guard(case.model, case.inputs(50), case.inputs(50)).module()
    assert unlabelled(case.inputs(2))._fields == (
        "label",
        "novelty",
        "p_value",
        "risk",
        "unfamiliar",
    )


def test_it_is_a_snapshot_that_copies_and_converts():
    case, guard = guarded("classes")
    module, verdict = module_of(guard), guard.check(x := 3 * case.inputs(8))
    found = module(x)
    guard.update(x)
    nn.init.zeros_(case.model[0].weight)
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    for same in (module, copy.deepcopy(module), torch.load(file, weights_only=False)):
        assert_as_checked(same(x), ALL, verdict)
    assert_as_checked(pickle.loads(pickle.dumps(found)), ALL, verdict)
    assert_as_checked(module.float()(x.float()), ALL, verdict, 1e-3)
    module.model[0].weight.mul_(2)
    with pytest.raises(FastlinError, match=r"guard.module\(\) again"):
        module(x)


@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_it_holds_no_examples_and_none_of_the_sums_that_an_update_needs(params):
    case, guard = guarded("classes", params=params)
    (module := module_of(guard))(case.inputs(3))
    torch.save(module, file := io.BytesIO())
    state, own = guard._state, guard._state.scorer.novelty.by_class
    held = [own.sums.sums, own.sums.gram, state.training.distinct]
    held += [state.held_out.features, state.held_out.logits, state.sample.features]
    assert own.tables.whitening[0].numpy().tobytes() in file.getvalue()
    assert not any(part.flatten()[:2].numpy().tobytes() in file.getvalue() for part in held)


def test_what_follows_the_layer_cannot_hide_its_inputs():
    """A ReLU at the end has no slope where it gives zero."""
    case, guard = guarded("dead outputs")
    x = 5 * case.inputs(200)
    x = x[F.relu(case.model(x))[:, 0] == 0]
    torch.manual_seed(0)
    bare = fastlin.guard(heads.mlp(1).double(), case.inputs(150), case.inputs(120), "regression")
    assert len(x) > 5
    torch.testing.assert_close(guard.check(x).novelty, bare.check(x).novelty)
