"""A weight, or a noise, for each example, against the dense process."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from fastlin import SGD, Exact, FastlinError, Projection, Sketch
from fastlin._solvers import checkpoint
from tests.helpers import laplace
from tests.helpers.graphs import like_a_gpu
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices

SCALES = {"prior_std": 0.7, "noise_std": 0.3}


def job(count=60, outputs=2, width=6, dtype=torch.float64):
    """A network, and data whose noise is 0.1 over the root of each example's weight."""
    model = laplace.network(outputs, width, dtype)
    x, w = torch.randn(count, 2, dtype=dtype), (2 * torch.randn(count, dtype=dtype)).exp()
    y = model(x).detach() + 0.1 * torch.randn(count, outputs, dtype=dtype) / w[:, None].sqrt()
    return model, x, y, w, torch.randn(5, 2, dtype=dtype)


def dense(model, x, y, w, new, prior_std=0.7, noise_std=0.3, last_layer=False):
    """The mean and the variance at `new`. Without labels `y`, the mean stays."""
    (f, J), (g, Z) = (laplace.jacobian(model, inputs, last_layer) for inputs in (x, new))
    w = w.double().view(len(x), -1).expand_as(f) / noise_std**2
    r = 0 * f if y is None else (y - f).where(w > 0, 0)
    w, J, Z = w.where(r.isfinite(), 0).flatten(), J.flatten(0, 1), Z.flatten(0, 1)
    gains = torch.linalg.solve(J.T * w @ J + torch.eye(J.shape[1]) / prior_std**2, Z.T).T
    mean = g + (gains @ (J.T @ (w * r.nan_to_num().flatten()))).view_as(g)
    return mean, (gains * Z).sum(1).view_as(g)


def assert_is(prediction, expected, tolerance=1e-7):
    assert_close(prediction.mean, expected[0], tolerance)
    assert_close(prediction.variance, expected[1], tolerance)


@pytest.mark.parametrize("task", ["regression", "classification", "multilabel"])
@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("solver", [None, Exact(), Sketch()])
def test_one_pass_solvers(task, params, solver):
    model, x, y, w, new = job()
    w[:34], y[3], y[4], y[5] = 0, math.nan, math.inf, 1e30  # the first batch is all left out
    y = y if task == "regression" else None
    posterior = fastlin.fit(
        model, (x, y, w), task, weights=2, params=params, solver=solver, **SCALES
    )
    assert_is(posterior.predict(new), dense(model, x, y, w, new, last_layer=params != "all"))
    if solver is not None:  # the outputs still share their rows
        assert choices(posterior)["features"] == [params == "last_layer"]


def test_the_factored_kernel_and_its_update():
    model, x, y, w, new = job(600, 2, 40)
    w[::7] = 0
    posterior = fastlin.fit(
        model, (x[:500], y[:500], w[:500]), "regression", weights=2, params="all", **SCALES
    )
    assert "layer by layer" in posterior.explain()
    assert_is(
        posterior.update((x[500:], y[500:], w[500:])).predict(new), dense(model, x, y, w, new)
    )


@ANY_PROGRESS
@pytest.mark.parametrize(
    ("params", "solver"),
    [
        ("all", SGD(epochs=300)),
        ("all", SGD(epochs=300, width=1024)),
        ("last_layer", SGD(epochs=300)),
        ("all", Projection(60)),
        ("last_layer", Projection(60)),
    ],
)
def test_samplers(params, solver):
    model, x, y, w, new = job(24)
    w = w.clamp(0.02, 1) * (torch.arange(24) != 2)
    settings = {"params": params, "solver": solver, "samples": 1000, "batch_size": 24, **SCALES}
    got = fastlin.fit(model, (x, y, w), "regression", weights=2, **settings).predict(new)
    mean, variance = dense(model, x, y, w, new, last_layer=params != "all")
    assert (got.variance / variance).log().abs().max() < 0.2
    assert ((got.mean - mean) / variance.sqrt()).abs().max() < 0.15


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_a_weight_for_each_label(params):
    model, x, y, _, new = job()
    w, y[7, 0] = torch.rand_like(y).where(torch.rand_like(y) > 0.2, 0), math.nan
    posterior = fastlin.fit(model, (x, y, w), "regression", weights=2, params=params, **SCALES)
    assert_is(posterior.predict(new), dense(model, x, y, w, new, last_layer=params != "all"))


@pytest.mark.parametrize("name", ["poisson", "gamma", "categorical"])
def test_weights_multiply_a_distributions_information(name):
    outputs, task = laplace.TASKS[name]
    model, x, _, w, new = job(20, outputs)
    w[3] = 0
    posterior = fastlin.fit(model, (x, None, w), task, weights=2, params="all", prior_std=0.7)
    expected = laplace.covariance(model, task, x, new, 0.7, weights=w)
    assert_close(posterior.predict(new).covariance, expected, 1e-4)


def forms(x, y, w):
    rows = [{"input": a, "target": b, "w": c} for a, b, c in zip(x, y, w, strict=True)]
    return {
        "arrays": ((x.numpy(), y.numpy(), w.tolist()), 2),
        "a column": ((x, y, w[:, None]), -1),
        "in the middle": (DataLoader(TensorDataset(x, w, y), 7, shuffle=True), 1),
        "joined batches": (list(zip(x.split(1), y.split(1), w.split(1), strict=True)), 2),
        "a stream": (zip(x.split(9), y.split(9), w.split(9), strict=True), 2),
        "a data set": (torch.utils.data.Subset(rows, range(len(rows))), "w"),
        "mappings": (DataLoader(rows, 8), "w"),
        "one mapping": ({"input": x, "y": y, "w": w}, "w"),
    }


@pytest.mark.parametrize("form", list(forms(*torch.ones(3, 2, 1))))
def test_forms_of_data(form):
    model, x, y, w, new = job()
    data, key = forms(x, y, w)[form]
    posterior = fastlin.fit(model, data, "regression", weights=key, params="all", **SCALES)
    assert_is(posterior.predict(new), dense(model, x, y, w, new))
    assert form != "joined batches" or choices(posterior)["shared_passes"][0]


def test_frames():
    pd = pytest.importorskip("pandas")
    model, x, y, w, new = job(outputs=1)
    table = pd.DataFrame({"w": w, "a": x[:, 0], "price": y[:, 0], "b": x[:, 1]})
    table.index = [f"row {at}" for at in range(len(x))]
    for data, keys in (
        (table, {"labels": "price", "weights": "w"}),
        ((table[["a", "b"]], table["price"], table["w"][::-1]), {"weights": 2}),
    ):
        posterior = fastlin.fit(model, data, "regression", params="all", **keys, **SCALES)
        frame = pd.DataFrame(new, columns=["a", "b"])
        assert_is(posterior.predict(frame), dense(model, x, y, w, new))


class OnNodes(nn.Sequential):
    def forward(self, graph):
        return super().forward(graph.x)


def test_a_graphs_weight_goes_to_its_nodes():
    Data = pytest.importorskip("torch_geometric.data").Data
    model, x, y, w, new = job(12)
    sizes = [2, 6, 4]  # whose mean is whole, so that the weights could be dealt out evenly
    w[1], y[3] = 0, math.nan
    parts = zip(x.split(sizes), y.split(sizes), w, strict=False)
    graphs = [Data(x=a, charge=b, trust=c) for a, b, c in parts]
    settings = {"labels": "charge", "weights": "trust", "params": "all", **SCALES}
    posterior = fastlin.fit(OnNodes(*model), graphs, "regression", **settings)
    each = w[:3].repeat_interleave(torch.tensor(sizes))
    assert_is(posterior.predict(Data(x=new)), dense(model, x, y, each, new))


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_a_loaded_posterior_needs_weights_except_to_predict(params, tmp_path):
    model, x, y, w, new = job()
    first = x[:20], y[:20], w[:20]
    fastlin.fit(model, first, "regression", weights=2, params=params, **SCALES).save(tmp_path / "p")
    posterior = fastlin.load(tmp_path / "p", model)
    for call in posterior.update, posterior.calibrate:
        with pytest.raises(FastlinError, match="pass ones"):
            call((x[20:], y[20:]))
    with pytest.warns(RuntimeWarning, match=r"\(x, None, w\)"):
        posterior.predict((new, w[:5]))
    posterior.update((x[20:], y[20:], w[20:]))
    assert_is(posterior.predict(new), dense(model, x, y, w, new, last_layer=params != "all"))

    got = posterior.predict([(new[:3], None, torch.tensor([4, 0.25, 0])), (new[3:], None)])
    noise = 0.09 / torch.tensor([4, 0.25, 0, 1, 1]).double()[:, None].expand(5, 2)
    torch.testing.assert_close(got.predictive_variance - got.variance, noise)
    assert_close(posterior.module()(new).predictive_variance, got.variance + 0.09, 1e-7)


def test_a_known_noise_for_each_example(tmp_path):
    model, x, y, w, new = job()
    sigma = 0.1 / w.sqrt()
    data = {"x": x, "y": y, "sigma": sigma}
    posterior = fastlin.fit(model, data, "regression", noise_std="sigma", prior_std=0.7)
    posterior.save(tmp_path / "p")
    for one in posterior, fastlin.load(tmp_path / "p", model):
        assert_is(plain := one.predict(new), dense(model, x, y, w, new, noise_std=0.1))
        assert one.noise_std == pytest.approx(float(sigma.square().mean().sqrt()))
        assert_close(plain.predictive_variance, plain.variance + one.noise_std**2, 1e-9)
        assert_close(one.module()(new).predictive_variance, plain.predictive_variance, 1e-7)
        with pytest.raises(FastlinError, match=r"'sigma' names nothing.*'sigmas'"):
            one.predict({"x": x, "sigmas": sigma})
        got = one.predict(data)
        assert_close(got.predictive_variance, got.variance + sigma[:, None] ** 2, 1e-9)


def test_weights_divide_a_variance_heads_noise_and_its_gradient():
    model, x, y, w, new = job()
    heads = {"output": lambda out: out[:, 0], "noise_std": lambda out: out[:, 1].exp()}
    posterior = fastlin.fit(model, (x, y[:, 0], w), "regression", weights=2, **heads)
    got = posterior.predict((new.requires_grad_(), None, w[:5]))
    found, wanted = got.predictive_variance - got.variance, (2 * model(new)[:, 1]).exp() / w[:5]
    assert_close(found, wanted.detach(), 1e-9)
    assert_close(*(torch.autograd.grad(one.sum(), new)[0] for one in (found, wanted)), 1e-7)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("regression", {}),
        ("regression", {"params": "last_layer"}),
        ("regression", {"solver": Projection(2)}),
        ("classification", {}),
    ],
)
def test_the_defaults_do_not_depend_on_the_weights_unit(task, settings):
    model, x, y, w, new = job(150, dtype=torch.float32)
    y = y if task == "regression" else y.argmax(1)

    def results(unit):
        train, held_out = ((x[at], y[at], unit * w[at]) for at in (slice(100), slice(100, None)))
        posterior = fastlin.fit(model, train, task, weights=2, **settings)
        for _ in range(2):
            got = posterior.predict(new)
            yield from (got.mean, got.variance, torch.tensor(posterior.noise_std / unit**0.5))
            posterior.calibrate(held_out)

    expected = list(results(1.0))
    for unit in 3e-13, 7e11:
        for got, wanted in zip(results(unit), expected, strict=True):
            assert_close(got, wanted.double(), 5e-3)


@pytest.mark.parametrize("params", [None, "last_layer"])
def test_equal_weights_and_examples_of_no_weight_change_no_default(params):
    model, x, y, w, new = job(120)
    y = model(x).detach() + 0.1 * torch.randn_like(y)
    plain = fastlin.fit(model, (x[:90], y[:90]), "regression", params=params)
    w[:90], w[90:], y[90:] = 25, 0, 1e6
    posterior = fastlin.fit(model, (x, y, w), "regression", weights=2, params=params)
    assert posterior.noise_std == pytest.approx(5 * plain.noise_std)
    assert_is(posterior.predict(new), (plain.predict(new).mean, plain.predict(new).variance))


@pytest.mark.parametrize("params", [None, "last_layer"])
def test_the_estimated_noise_covers_heavy_and_light_examples(params):
    model, x, y, w, _ = job(2400)
    train = x[:400], y[:400], w[:400]
    posterior = fastlin.fit(model, train, "regression", weights=2, params=params)
    assert 0.09 < posterior.noise_std < 0.12
    assert "uneven" not in choices(posterior)
    for _ in range(2):
        low, high = posterior.predict((x[800:], None, w[800:])).interval(0.9)
        inside = ((low < y[800:]) & (y[800:] < high)).double()
        assert 0.87 < inside[w[800:] > 3].mean() < 0.96
        assert 0.87 < inside[w[800:] < 0.3].mean() < 0.96
        posterior.calibrate((x[400:800], y[400:800], w[400:800]))


@pytest.mark.parametrize("params", [None, "last_layer"])
@pytest.mark.parametrize("case", ["misfit", "importance", "normalised"])
def test_a_heavy_examples_interval_keeps_the_error_that_no_weight_removes(case, params, tmp_path):
    model, x, _, _, _ = job(3000, 1)
    heavy = torch.arange(3000) % 15 == 0
    w, errors = 1 + 299 * heavy.double(), 0.2 * torch.randn(3000).double()
    if case == "misfit":  # which is too rough for the network to follow
        errors = errors / w.sqrt() + 0.2 * (40 * x[:, 0]).sin()
    w = (1 + x[:, 0].sigmoid()) / 900 if case == "normalised" else w
    y, train, test = model(x).detach() + errors[:, None], slice(600), slice(600, None)
    data = x[train], y[train], w[train]
    fastlin.fit(model, data, "regression", weights=2, params=params).save(tmp_path / "p")
    posterior = fastlin.load(tmp_path / "p", model)
    got = posterior.predict(x[test] if case == "normalised" else (x[test], None, w[test]))
    low, high = got.interval(0.9)
    assert ((low < y[test]) & (y[test] < high))[heavy[test]].double().mean() > 0.85
    assert (high - low)[heavy[test]].mean() < 1.2
    served, plain = posterior.module()(x[:5]), posterior.predict(x[:5])
    assert_close(served.predictive_variance, plain.predictive_variance, 1e-7)


@pytest.mark.parametrize("unit", [1e-50, 1e50])
def test_weights_beyond_the_precision_are_blamed(unit):
    model, x, y, w, _ = job(dtype=torch.float32)
    data = x, y, unit * w.double()
    with pytest.raises(FastlinError, match="Rescale the weights"):
        fastlin.fit(model, data, "regression", weights=2)
    fastlin.fit(model, data, "regression", weights=2, dtype=torch.float64)


def test_an_outlier_is_far_out_for_its_weight():
    model, x, _, _, _ = job(200, 1)
    w = torch.tensor([1, 1e-4]).double().repeat(100)
    y = model(x).detach()[:, 0] + 0.01 * torch.randn(200) / w.sqrt()
    fastlin.fit(model, (x, y, w), "regression", weights=2)  # with no warning
    y[10] += 0.8  # which is usual for the light examples
    with pytest.warns(RuntimeWarning, match="one label is an outlier.*example 10,"):
        assert fastlin.fit(model, (x, y, w), "regression", weights=2).noise_std < 0.013


def test_an_example_that_only_matters_more_is_no_outlier():
    model, x, _, _, _ = job(200, 1)
    y, w = model(x).detach() + 0.1 * torch.randn(200, 1), torch.ones(200)
    w[:3] = 1e4
    assert "outliers" not in choices(fastlin.fit(model, (x, y, w), "regression", weights=2))


def test_copies_with_weights_do_not_look_noiseless():
    model, x, y, w, _ = job(100, 1)
    copies = x.repeat(4, 1), y.repeat(4, 1), w.repeat(4)
    assert 0.085 < fastlin.fit(model, copies, "regression", weights=2).noise_std < 0.25


def test_uneven_noise_is_found_beside_the_weights():
    model, x, y, w, _ = job(800, 1)
    y = model(x).detach().lerp(y, 1 + 4 * (x[:, :1] > 0).double())
    got = fastlin.fit(model, (x, y, w), "regression", weights=2).predict((x, None, w))
    noise = ((got.predictive_variance - got.variance)[:, 0] * w).sqrt()
    assert 0.08 < noise[x[:, 0] < -0.5].median() < 0.14
    assert 0.4 < noise[x[:, 0] > 0.5].median() < 0.65


@pytest.mark.parametrize("metric", ["nll", "ece"])
def test_a_classifier_is_calibrated_for_the_examples_that_count(metric):
    model, x, _, w, _ = job(3000, 4)
    logits = model(x).detach()
    sharp, vague = (torch.distributions.Categorical(logits=k * logits).sample() for k in (4, 1))
    y, first = torch.cat((sharp[:1500], vague[1500:])), torch.arange(3000) < 1500
    posterior = fastlin.fit(model, (x[:99], None, w[:99]), "classification", weights=2)
    alone = posterior.calibrate((x[first], y[first]), metric).predict(x).probs
    weighted = posterior.calibrate((x, y, first + 1e-6), metric).predict(x).probs
    assert_close(weighted, alone, 0.01)
    assert (posterior.calibrate((x, y), metric).predict(x).probs - alone).abs().max() > 0.1


def test_replayed_steps_take_each_batchs_weights():
    model, x, y, w, new = job(160)
    settings = {"params": "all", "solver": Sketch(), "batch_size": 4, **SCALES}
    w[77] = 0
    with like_a_gpu() as recordings:
        posterior = fastlin.fit(model, (x, y, w), "regression", weights=2, **settings)
        assert recordings.replays > 10
    assert_is(posterior.predict(new), dense(model, x, y, w, new))


def test_a_checkpoint_knows_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    model, x, y, w, new = job()
    settings = {"weights": 2, "solver": Sketch(), "checkpoint": tmp_path / "c", "batch_size": 16}
    first, again = (fastlin.fit(model, (x, y, w), "regression", **settings) for _ in "12")
    assert_is(again.predict(new), (first.predict(new).mean, first.predict(new).variance))
    w[50] *= 2
    with pytest.raises(FastlinError, match="checkpoint"):
        fastlin.fit(model, (x, y, w), "regression", **settings)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_weighted_fit_resumes_within_a_pass(task, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    model, x, y, w, new = job()
    w[:30] *= 100  # so the weights that were read before the stop decide the scales
    data, save = DataLoader(TensorDataset(x, y, w), 10), checkpoint.Checkpoint.save
    settings, saves = {"weights": 2, "solver": Sketch(), "params": "all"}, []

    def stopping(self, *args):
        saves.append(save(self, *args))
        if len(saves) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.Checkpoint, "save", stopping)
        fastlin.fit(model, data, task, checkpoint=tmp_path / "c", **settings)
    resumed = fastlin.fit(model, data, task, checkpoint=tmp_path / "c", **settings)
    whole = fastlin.fit(model, data, task, **settings)
    assert 0 < len(resumed.report.step_seconds) < 6
    assert resumed.noise_std == pytest.approx(whole.noise_std)
    assert_is(resumed.predict(new), (whole.predict(new).mean, whole.predict(new).variance))


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (lambda w: w - 1, {"weights": 2}, "include -0.*not negative"),
        (lambda w: w / 0, {"weights": 2}, "include inf"),
        (lambda w: w * math.nan, {"weights": 2}, "include nan"),
        (lambda w: 1e-99 * w, {"weights": 2}, "weight of zero"),
        (lambda w: w[1:], {"weights": 2}, "one weight for each"),
        (lambda w: w[:, None].expand(-1, 3), {"weights": 2}, "one weight for each"),
        (lambda w: w, {}, r"weights=2.*1 / sigma"),
        (lambda w: w, {"weights": 3}, "weights=3 names nothing"),
        (lambda w: w, {"weights": "w"}, "weights='w' names nothing"),
        (lambda w: w, {"weights": torch.ones(60)}, "key or the position"),
        (lambda w: w, {"weights": 2, "noise_std": "sigma"}, "Pass one of them"),
    ],
)
def test_bad_weights(spoil, settings, message):
    model, x, y, w, _ = job()
    with pytest.raises(FastlinError, match=message):
        fastlin.fit(model, (x, y, spoil(w)), "regression", **settings)


def test_a_fourth_part_is_not_taken_for_the_weights():
    model, x, y, w, _ = job()
    with pytest.raises(FastlinError, match="beside its weights"):
        fastlin.fit(model, (x, y, w, torch.arange(60)), "regression", weights=2)


def test_a_pair_is_never_inputs_and_weights():
    model, x, _, w, _ = job()
    with pytest.raises(FastlinError, match=r"\(x, None, w\)"):
        fastlin.fit(model, (x, w), "classification", weights=1)


def test_weights_are_copies_of_padded_texts():
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=20, hidden_size=8, **sizes)
    model, lengths = transformers.BertForTokenClassification(config), torch.randint(2, 8, (200, 1))
    lengths[0], counts = 60, torch.randint(3, (200,))
    mask = (torch.arange(60) < lengths).long()
    texts = {"input_ids": torch.randint(1, 20, (200, 60)) * mask, "attention_mask": mask}
    copies = {name: values.repeat_interleave(counts, 0) for name, values in texts.items()}
    weighted = fastlin.fit(model, texts | {"w": counts}, "classification", weights="w", **SCALES)
    assert choices(weighted)["trimmed"]
    got, expected = (
        posterior.predict(texts).variance[mask > 0].double()
        for posterior in (weighted, fastlin.fit(model, copies, "classification", **SCALES))
    )
    assert_close(got, expected, 1e-3)


class TwoNames(nn.Sequential):
    def forward(self, x, molecule):
        out = super().forward(x)
        return {"energy": out.new_zeros(4).index_add(0, molecule, out[:, 0]), "charge": out[:, 1]}


def test_a_molecules_weight_goes_to_its_atoms():
    network, x, _, w, _ = job(360)
    model, molecule, data = TwoNames(*network), torch.tensor([0, 0, 1, 2, 2, 2, 3, 3, 3]), []
    for atoms, own in zip(x.split(9), w.split(4), strict=False):
        energy, charge = (part.detach() for part in model(atoms, molecule).values())
        labels = {"energy": energy + 0.02 * torch.randn(4) / own.sqrt()}
        labels["charge"] = charge + 0.2 * torch.randn(9) / own[molecule].sqrt()
        data.append(((atoms, molecule), labels, own))
    got = fastlin.fit(model, data, "regression", weights=2).predict(data[:1])
    for name, true, each in ("energy", 0.02, w[:4]), ("charge", 0.2, w[molecule]):
        noise = ((got[name].predictive_variance - got[name].variance) * each).sqrt()
        assert 0.85 * true < noise.min() <= noise.max() < 1.3 * true


def test_a_guard_refuses_weights():
    model, x, y, w, _ = job()
    with pytest.raises(FastlinError, match="guard takes no weights"):
        fastlin.guard(model, (x, y, w), (-x, y, w), "regression", weights=2)
