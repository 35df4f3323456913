"""Whole jobs as users run them on a GPU, against the same jobs in float64 on the CPU."""

import copy
import io
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from fastlin._planner import trimming
from tests.helpers import likelihood_jobs, padding, small_updates
from tests.helpers.small_models import cnn, language_model, mlp, texts
from tests.helpers.support import choices

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:fastlin. the data have outgrown")]


def whole_life(place, model, x, y, task, **settings):
    """What `predict` gives after each of fit, update, calibrate and load, and through `module`."""
    model, found = place(model), {}
    fitted = len(x) - 120

    def record(stage, posterior):
        prediction = posterior.predict(x[-20:])
        found[f"{stage} variance"], found[f"{stage} mean"] = prediction.variance, prediction.mean
        regression = task == "regression"
        found[stage] = prediction.interval(0.9)[1] if regression else prediction.probs

    posterior = fastlin.fit(model, (x[:fitted], y[:fitted]), task, **settings)
    record("fit", posterior)
    if not isinstance(settings.get("solver"), fastlin.SGD | fastlin.Projection):
        posterior.update((x[fitted:-100], y[fitted:-100]))
        record("update", posterior)
    posterior.calibrate((x[-100:-20], y[-100:-20]))
    record("calibrate", posterior)
    with tempfile.TemporaryDirectory() as folder:
        posterior.save(path := Path(folder, "posterior"))
        record("load", fastlin.load(path, model))
        record("load on the CPU", fastlin.load(path, copy.deepcopy(model).cpu()))
    found["module"] = posterior.module()(place(x[-20:]))[1]
    return found


def regression(place, outputs=1, count=240, **settings):
    model, x = mlp(outputs), torch.randn(count, 4)
    noise = torch.logspace(-1, 0, outputs) * torch.randn(count, outputs)
    return whole_life(place, model, x, model(x).detach() + noise, "regression", **settings)


def classifier(place, classes=5, count=240, **settings):
    model, x = cnn(classes), torch.randn(count, 3, 8, 8)
    y = torch.multinomial((8 * model.eval()(x)).softmax(1), 1)[:, 0]
    return whole_life(place, model, x, y, "classification", **settings)


def padded_text(place, **settings):
    model, train, new = language_model("bert"), texts(96), texts(8)
    posterior = fastlin.fit(place(model), train, "classification", **settings)
    return {"variance": posterior.predict(new).variance}


def scored_text(place, kind, **settings):
    from fastlin.integrations.transformers import score

    model, train, new = language_model(kind), texts(24), texts(4)
    scores = score(fastlin.fit(place(model), train, "classification", **settings), **new)
    return {name: getattr(scores, name)[scores.mask] for name in ("log_prob", "variance")}


def input_gradients(place):
    model, x, y = mlp(1), torch.randn(100, 4), torch.randn(100)
    posterior = fastlin.fit(place(model), (x, y), "regression", prior_std=1.0, noise_std=0.5)
    new = place(x[:5] + 1).requires_grad_()
    return {"gradient": torch.autograd.grad(posterior.predict(new).variance.sum(), new)[0]}


def loader_with_workers(place):
    model, x = cnn(5), torch.randn(192, 3, 8, 8)
    loader = DataLoader(TensorDataset(x), 16, num_workers=2, pin_memory=True)
    posterior = fastlin.fit(place(model), loader, "classification", params="all", solver=SKETCH)
    return {"variance": posterior.predict(x[:8] + 1).variance}


def guarded(place, model, train, held_out, more, new, task="classification", **settings):
    """What `check` gives after each of guard, update and load, and what `module` does."""
    model, found = place(model), {}

    def record(stage, verdict):
        names = ["novelty", "p_value"] + ["probs", "risk"] * (task == "classification")
        found.update({f"{stage} {name}": getattr(verdict, name).double() for name in names})
        found[f"{stage} log novelty"] = verdict.novelty[verdict.novelty > 0].double().log()

    def decided(stage, *decisions):
        """Rounding may move a few inputs across a threshold, so it takes the share of them."""
        found[f"{stage} decisions"] = 1 + torch.stack([d.double().mean() for d in decisions])

    guard = fastlin.guard(model, train, held_out, task, **settings)
    record("guard", guard.check(new))
    record("update", verdict := guard.update(more).check(new))
    assert verdict.novelty.device == next(model.parameters()).device
    with tempfile.TemporaryDirectory() as folder:
        guard.save(path := Path(folder, "guard"))
        record("load", fastlin.load(path, model).check(new))
        record("load on the CPU", fastlin.load(path, copy.deepcopy(model).cpu()).check(new))
    module, device = guard.module(false_alarms=0.2, error_rate=0.4), verdict.novelty.device
    for stage, at in ("module", device), ("module on the CPU", "cpu"):
        module.to(at)
        for _ in range(2):  # the second call takes a quicker way
            if isinstance(new, dict):
                served = module(**{name: values.to(at) for name, values in new.items()})
            else:
                served = module(new.to(at))
        record(stage, served)
    decided("module", served.unfamiliar)
    decided("check", verdict.unfamiliar(0.2))
    if task == "classification":
        decided("labelled module", served.prediction_set, served.accepted)
        decided("labelled check", verdict.prediction_set(0.9), verdict.accepted(0.4))
    return found


def guarded_images(place, classes=5, task="classification", **settings):
    model, x = cnn(classes).eval(), torch.randn(440, 3, 8, 8)
    y = torch.multinomial((1000 * model(x[140:340])).softmax(1), 1)[:, 0]
    train, held_out = DataLoader(TensorDataset(x[:100]), 48), (x[140:340], y)
    new = x[340:] * torch.linspace(0.8, 2, 100)[:, None, None, None]
    held_out = held_out if task == "classification" else held_out[0]
    return guarded(place, model, train, held_out, x[100:140], new, task, **settings)


def guarded_text(place, kind, **settings):
    unit = 12 if kind == "bert" else 3  # a causal model is checked at each token
    model, held_out = language_model(kind).eval(), texts(10 * unit)
    labels = model(**held_out).logits.argmax(-1)
    if kind != "bert":  # a causal model's labels are shifted
        labels = labels.roll(1, 1).masked_fill(held_out["attention_mask"] == 0, -100)
    held_out["labels"] = labels
    return guarded(
        place, model, texts(5 * unit), held_out, texts(unit), texts(3 * unit), **settings
    )


def evaluated(place):
    model, x = cnn(5).eval(), torch.randn(500, 3, 8, 8)
    y = torch.multinomial((30 * model(x)).softmax(1), 1)[:, 0]
    guard = fastlin.guard(place(model), x[:100], (x[100:300], y[100:300]))
    report = guard.evaluate((x[300:], y[300:]), unfamiliar={"far": 2 * x[:60]})
    found = {"unfamiliar": report.unfamiliar["far"], "nll": report.nll}
    return {name: torch.tensor([*scores.values()]) for name, scores in found.items()}


def sketched_text(place):
    """Small batches of wide rows, as the paper's GPT-2 has; and those rows again, from a file."""
    model, train, new = place(language_model("bert")), texts(72), texts(8)
    solver = fastlin.SGD(lr=1e-3, epochs=2, width=16384, keep_rows=True)
    settings = {"params": "all", "batch_size": 4, "solver": solver, "memory": "16MB"}
    posterior = fastlin.fit(model, train, "classification", **settings)
    assert choices(posterior)["cache"] == ["disk"]
    rerun = posterior.rerun(epochs=4, momentum=0.5)
    return {"variance": posterior.predict(new).variance, "rerun": rerun.predict(new).variance}


def trimmed_text(place, family, head, side="right", **settings):
    """A card's texts are trimmed only where that saves more positions than these have."""
    model = place(padding.stock(family, head))
    train, new = (padding.texts(70, side=side, seed=seed) for seed in (0, 1))
    with mock.patch.object(trimming, "_WORTH_A_BATCH", (16, 16)):
        posterior = fastlin.fit(model, train, "classification", batch_size=16, **settings)
        prediction = posterior.predict(new, batch_size=16)
    assert choices(posterior)["trimmed"] == [True, True]
    return {name: getattr(prediction, name)[prediction.mask] for name in ("variance", "probs")}


ON_ROWS, WIDE_PRIOR = fastlin.SGD(lr=1e-3, width=256), {"params": "all", "prior_std": 1.0}
SKETCH = fastlin.Sketch(256)
JOBS = {
    "regression": regression,
    "regression, own noises": lambda p: regression(p, 3),
    "regression, last layer": lambda p: regression(p, 3, params="last_layer"),
    "regression, exact": lambda p: regression(p, solver=fastlin.Exact()),
    "regression, sketch": lambda p: regression(p, 3, 400, solver=SKETCH),
    "regression, descent": lambda p: regression(p, solver=fastlin.SGD(lr=1e-3), params="all"),
    "regression, sketched rows": lambda p: regression(p, 3, solver=ON_ROWS, **WIDE_PRIOR),
    "classifier, sketched rows": lambda p: classifier(p, 5, 280, solver=ON_ROWS, **WIDE_PRIOR),
    "padded text, sketched rows": sketched_text,
    "classifier": classifier,
    "classifier, 300 classes": lambda p: classifier(p, 300),
    "classifier, all weights": lambda p: classifier(p, 5, 160, params="all"),
    "classifier, sketch": lambda p: classifier(p, 5, 280, params="all", solver=SKETCH),
    "classifier, projection": lambda p: classifier(p, params="all", solver=fastlin.Projection()),
    "padded text": padded_text,
    "padded text, all weights": lambda p: padded_text(p, params="all", solver=SKETCH),
    "trimmed text, all weights": lambda p: trimmed_text(
        p, "gpt2", "SequenceClassification", params="all", solver=SKETCH
    ),
    "trimmed tagger": lambda p: trimmed_text(p, "bert", "TokenClassification"),
    "trimmed on the left": lambda p: trimmed_text(p, "llama", "CausalLM", "left"),
    "scored GPT-2": lambda p: scored_text(p, "gpt2"),
    "scored Llama": lambda p: scored_text(p, "llama"),
    "scored Llama, all weights": lambda p: scored_text(p, "llama", params="all", solver=SKETCH),
    "small updates, sketch": lambda p: small_updates.job("sketch", p),
    "small updates, each output": lambda p: small_updates.job("sigmoid", p),
    "input gradients": input_gradients,
    "loader with workers": loader_with_workers,
    "guard": guarded_images,
    "guard, evaluated": evaluated,
    "guard, 300 classes": lambda p: guarded_images(p, 300),
    "guard, all weights": lambda p: guarded_images(p, params="all"),
    "guard, regression": lambda p: guarded_images(p, 2, "regression"),
    "guard, padded text": lambda p: guarded_text(p, "bert"),
    "guard, padded text, all weights": lambda p: guarded_text(p, "bert", params="all"),
    "guard, GPT-2": lambda p: guarded_text(p, "gpt2"),
    "guard, Llama, all weights": lambda p: guarded_text(p, "llama", params="all"),
}


def run(name, device, dtype):
    torch.manual_seed(0)
    return (JOBS | likelihood_jobs.JOBS)[name](lambda thing: thing.to(device, dtype))


@pytest.fixture(scope="module")
def job(request):
    """A job's name, and what it gives on the CPU."""
    return request.param, run(request.param, "cpu", torch.float64)


def assert_as_on_the_cpu(job, dtype, tolerance):
    name, expected = job
    got = run(name, "cuda", dtype)
    errors = {key: ((got[key].cpu() - e).norm() / e.norm()).item() for key, e in expected.items()}
    assert {key: error for key, error in errors.items() if not error < tolerance} == {}


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-4), (torch.float32, 2e-2)])
@pytest.mark.parametrize("job", JOBS, indirect=True, scope="module")
def test_a_job_gives_what_the_cpu_does(job, dtype, tolerance):
    """With torch's own settings, under which cuDNN's convolutions round to TF32."""
    assert_as_on_the_cpu(job, dtype, tolerance)


@pytest.mark.parametrize("job", likelihood_jobs.JOBS, indirect=True)
def test_each_kind_of_likelihood_gives_what_the_cpu_does(job, without_tf32):
    assert_as_on_the_cpu(job, torch.float32, 2e-3)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_guard_refuses_inputs_that_are_not_finite(device):
    model, x = mlp(3).cuda(), torch.randn(300, 4, device=device)
    guard = fastlin.guard(model, x[:100], x[100:200])
    x[250, 0] = torch.inf  # which tanh hides
    for bad in (x[200:], x[250:251], DataLoader(TensorDataset(x[200:]), 16)):
        with pytest.raises(fastlin.FastlinError, match="NaN or infinite"):
            guard.check(bad)
        with pytest.raises(fastlin.FastlinError, match="NaN or infinite"):
            guard.update(bad)
    assert guard.module()(x[250:251].cuda()).unfamiliar.all()


@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_a_module_moved_to_the_cpu_holds_nothing_on_the_gpu(params):
    model, x = cnn(5).cuda(), torch.randn(300, 3, 8, 8)
    solver = SKETCH if params == "all" else None
    module = fastlin.fit(model, x, "classification", params=params, solver=solver).module()
    expected = module(x[:4].cuda()).variance.cpu()
    torch.save(module.cpu(), file := io.BytesIO())
    places = set()
    file.seek(0)
    torch.load(file, lambda storage, place: places.add(place) or storage, weights_only=False)
    assert places == {"cpu"}
    torch.testing.assert_close(module(x[:4]).variance, expected, rtol=2e-2, atol=0)
