"""Jobs with distributions, named outputs, molecules, weights and pipelines, for any device.

Each takes `place`, which moves a model or a tensor, and returns its results by name.
"""

import copy
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributions as D

import fastlin
from fastlin._solvers import auto
from tests.helpers import molecules, named, pipelines
from tests.helpers.small_models import cnn, mlp


def lived(model, batches, task, read, new=None, **settings):
    """What `read` finds in a prediction after each of fit, update, calibrate and load."""
    *train, more, held_out, last = batches
    new, found = [last] if new is None else new, {}

    def record(stage, posterior):
        found.update({f"{stage} {k}": v for k, v in read(posterior.predict(new)).items()})

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastlin. the fit barely reduced")  # descents are short
        record("fit", posterior := fastlin.fit(model, train, task, **settings))
    if not isinstance(settings.get("solver"), fastlin.SGD | fastlin.Projection):
        record("update", posterior.update([more]))
    posterior.calibrate([held_out, more])
    with tempfile.TemporaryDirectory() as folder:
        posterior.save(path := Path(folder, "posterior"))
        again = {"task": task} if callable(task) else {}
        record("load", fastlin.load(path, model, **again))
        if not callable(task):  # which may hold tensors
            record("load on the CPU", fastlin.load(path, copy.deepcopy(model).cpu()))
    return found


def spread(prediction):
    return {"variance": prediction.variance, "new label": prediction.predictive_variance}


def bounds(prediction):
    return spread(prediction) | {"interval": torch.stack(prediction.interval(0.9)).double()}


def classes(prediction):
    return {"variance": prediction.variance, "probs": prediction.probs}


def by_name(prediction):
    return {f"{name} {k}": v for name, one in prediction.items() for k, v in bounds(one).items()}


def in_batches(*columns, size=24):
    return list(zip(*(column.split(size) for column in columns), strict=True))


def mixture(out):
    parts = D.Normal(out[:, 2:4], out[:, 4:].exp())
    return D.MixtureSameFamily(D.Categorical(logits=out[:, :2]), parts)


def correlated(out):
    root = out[:, 2:4].exp().diag_embed() + out[:, 4:, None] * out.new_ones(2, 2).tril(-1)
    return D.MultivariateNormal(out[:, :2], scale_tril=root)


def stretched(out):
    return D.TransformedDistribution(D.Normal(out[:, 0], out[:, 1].exp()), D.SoftplusTransform())


#: For each: the network's outputs, and the function. Each takes other code for its information.
FAMILIES = {
    "Poisson": (1, lambda out: D.Poisson((out + 2).exp())),
    "NegativeBinomial": (2, lambda out: D.NegativeBinomial(5 * out[:, 0].exp(), logits=out[:, 1])),
    "StudentT": (2, lambda out: D.StudentT(4.0, out[:, 0], out[:, 1].exp())),
    "Gamma": (2, lambda out: D.Gamma(3 * out[:, 0].exp(), out[:, 1].exp())),
    "mixture": (6, mixture),
    "MultivariateNormal": (5, correlated),
    "transformed": (2, stretched),
}


def distribution(place, family, **settings):
    outputs, task = FAMILIES[family]
    model, x = mlp(outputs, 8), torch.randn(120, 4)
    batches = in_batches(x, task(model(x)).sample())
    return lived(place(model), batches, task, bounds, x[:6] + 1, **settings)


def categorical(place, count=5, by_class=False, **settings):
    model, x = cnn(count), torch.randn(120, 3, 8, 8)
    batches = in_batches(x, torch.randint(count, (120,)))
    with mock.patch.object(auto, "_WHOLE_SOFTMAX", 0 if by_class else auto._WHOLE_SOFTMAX):
        return lived(place(model), batches, lambda o: D.Categorical(logits=o), classes, **settings)


def bernoulli(place):
    batches = in_batches(torch.randn(120, 4), torch.randint(2, (120, 3)).float())
    return lived(place(mlp(3, 8)), batches, lambda out: D.Bernoulli(logits=out), classes)


def named_heads(place, **settings):
    model = named.Heads(100.0).double()
    batches = named.labelled(model, [named.rows(30) for _ in range(6)], {"price": 9, "size": 0.1})
    del batches[1][1]["price"]
    return lived(place(model), batches, "regression", by_name, **settings)


def named_molecules(place, **settings):
    model, inputs = named.Field().double(), [named.molecules(12) for _ in range(5)]
    batches = named.labelled(model, inputs, {"energy": 0.05, "forces": 0.2})
    return lived(place(model), batches, "regression", by_name, **settings)


def grouped(place, output, **settings):
    model = molecules.field(output)
    inputs = [molecules.molecules(1 + molecules.sizes_of(12, seed, 3), seed) for seed in range(5)]
    batches = [(x, (y := model(*x).detach()) + 0.1 * torch.randn_like(y)) for x in inputs]
    scales = {"prior_std": 0.5, "noise_std": 0.1}
    return lived(place(model), batches, "regression", bounds, **scales | settings)


def weighted(place, task="regression", on_device=False, **settings):
    """Some weights are zero, and some of a regression's labels are missing."""
    model, x, weights = mlp(3, 8), torch.randn(120, 4), (3 * torch.rand(120) - 0.3).relu()
    weights[-24:] += 0.5
    y = model(x).detach() + 0.2 * torch.randn(120, 3)
    y[:48:7, 1] = torch.nan
    columns = x, y if task == "regression" else y.nan_to_num().argmax(1), weights
    columns = [c.to(place(x).device) if on_device else c for c in columns]
    read = bounds if task == "regression" else classes
    return lived(place(model), in_batches(*columns), task, read, weights=2, **settings)


def known_noise(place):
    model, x, sigma = mlp(1, 8), torch.randn(120, 4), 0.1 + torch.rand(120, 1)
    batches = in_batches(x, model(x).detach() + sigma * torch.randn(120, 1), sigma)
    batches = [dict(zip(("input", "y", "sigma"), batch, strict=True)) for batch in batches]
    return lived(place(model), batches, "regression", bounds, noise_std="sigma")


def pipeline(place):
    pipe, texts, labels = pipelines.pipeline_of(), pipelines.TEXTS, pipelines.LABELS
    pipe.device = place(pipe.model).device
    posterior = fastlin.fit(pipe, texts[:40], "classification")
    posterior.calibrate((texts[40:80], labels[40:80]))
    guard = fastlin.guard(pipe, texts[:40], (texts[40:80], labels[40:80]))
    return classes(posterior.predict(texts[80:])) | {"novelty": guard.check(texts[80:]).novelty}


SKETCH, DESCENT = fastlin.Sketch(256), fastlin.SGD(lr=1e-3, epochs=2)
ON_ROWS = fastlin.SGD(lr=1e-3, epochs=2, width=256)
JOBS = {
    **{family: partial(distribution, family=family) for family in FAMILIES},
    "Poisson, descent": partial(distribution, family="Poisson", solver=DESCENT),
    "StudentT, sketch": partial(distribution, family="StudentT", solver=SKETCH),
    "Gamma, last layer": partial(distribution, family="Gamma", params="last_layer"),
    "Bernoulli": bernoulli,
    "Categorical": categorical,
    "Categorical, class by class": partial(categorical, count=40, by_class=True),
    "Categorical, sketched rows": partial(categorical, params="all", solver=ON_ROWS),
    "named heads": named_heads,
    "named heads, last layer": partial(named_heads, params="last_layer"),
    "named molecules": named_molecules,
    "energies": partial(grouped, output="energy"),
    "forces, sketch": partial(grouped, output="forces", solver=SKETCH),
    "energies and forces, descent": partial(grouped, output="both", solver=DESCENT),
    "weights": weighted,
    "weights on the device, sketch": partial(weighted, on_device=True, solver=SKETCH),
    "weights, classifier": partial(weighted, task="classification"),
    "known noise": known_noise,
    "pipeline": pipeline,
}
