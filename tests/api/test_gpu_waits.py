"""How often each batch makes the host wait for a card. A new wait stalls every step of a fit."""

from collections import Counter

import pytest
import torch
from torch.distributions import Categorical, Poisson

import fastlin
from fastlin._data import Batch, prefetch
from fastlin._operators import dataset, joining
from fastlin._predict.named import NamedPrediction
from tests.helpers import named
from tests.helpers.small_models import cnn, language_model, mlp, texts
from tests.helpers.stand_in import stand_in

pytestmark = [pytest.mark.stand_in, pytest.mark.filterwarnings("ignore:fastlin")]

FEW, MORE = 2, 4
SCALES = {"prior_std": 1.0, "noise_std": 0.5}
ALL = {"params": "all", **SCALES}


@pytest.fixture(autouse=True)
def as_a_large_model(monkeypatch):
    """Each batch has a pass of its own, and runs eagerly. A replayed step can have no wait."""
    monkeypatch.setattr(joining, "_FEWEST", 1 << 30)
    monkeypatch.setattr(dataset, "WORTH_KEEPING", 0)
    monkeypatch.setenv("FASTLIN_CUDA_GRAPHS", "0")


def rows():
    return mlp(2), lambda: (torch.randn(4, 4), torch.randn(4, 2)), "regression"


def images(classes=5):
    return cnn(classes), lambda: (torch.randn(4, 3, 8, 8), torch.arange(4)), "classification"


def reviews():
    return language_model("gpt2 classifier"), lambda: texts(4), "classification"


def tokens():
    return language_model("gpt2", 5), lambda: texts(2, 5), "classification"


def counts():
    return mlp(1), lambda: (torch.randn(4, 4), torch.ones(4, 1)), lambda out: Poisson(out.exp())


def categories():
    return *images()[:2], lambda out: Categorical(logits=out)


def weighted():
    return mlp(2), lambda: (torch.randn(4, 4), torch.randn(4, 2), torch.rand(4)), "regression"


def heads():
    def batch():
        return torch.randn(4, 3), {"price": torch.randn(4), "size": torch.randn(4, 2)}

    return named.Heads(), batch, "regression"


def per_batch(card, work, batch):
    """The waits that each further batch adds to `work(batches)`, by their source in fastlin."""
    batches, counts = [batch() for _ in range(MORE)], []
    for count in FEW, FEW, MORE:  # the first run checks the model
        card.waits = Counter()
        result = work(batches[:count])
        counts.append(card.waits)
    added = counts[2] - counts[1]
    del added["outside fastlin"]  # the model's own
    return result, {source: count / (MORE - FEW) for source, count in added.items()}


def variance(prediction):
    return (prediction["price"] if isinstance(prediction, NamedPrediction) else prediction).variance


def waits_of(job, **settings):
    """Those of a fit's step, and of a prediction's batch."""
    torch.manual_seed(0)
    model, batch, task = job()
    with stand_in() as card:
        model.cuda()
        fitted, step = per_batch(card, lambda b: fastlin.fit(model, b, task, **settings), batch)
        return step, per_batch(card, lambda b: variance(fitted.predict(b)), batch)[1]


def checks(*further):
    """Each batch checks what a task's function gives, and its labels, and then the information."""
    return {f"_likelihood.function.{f}": 1 for f in ("task._checked", "labels.matched", *further)}


SKETCH = {"solver": fastlin.Sketch(256), **ALL}
DESCENT = {"solver": fastlin.SGD(lr=1e-4, epochs=1), **ALL}
ON_ROWS = {"solver": fastlin.SGD(lr=1e-4, epochs=1, width=256), **ALL}
#: Whether the head reads one token of each text, whether any is padded, and which rows are kept.
POOLING, PADDING = {"_jacobian.head_reading._pooled": 1}, {"_likelihood.tasks.observed": 1}
KEPT_ROWS = {"_solvers.sketch._plan_random_rows": 1, "_solvers.sketch._whole_rows": 1}
#: Whether any factorisation of the covariance between classes has failed.
CLASS_ROOTS = {"_likelihood.function.fisher.square_roots": 1}
#: For each job: its data, its settings, and the waits of a step and of a prediction's batch.
PINNED = {
    "regression": (rows, SCALES, {}, {}),
    "regression, exact": (rows, {"solver": fastlin.Exact(), **ALL}, {}, {}),
    "regression, sketch": (rows, SKETCH, {}, {}),
    "regression, descent": (rows, DESCENT, {}, {}),
    "classifier": (images, {}, {}, {}),
    "classifier, 300 classes": (lambda: images(300), {}, {}, {}),
    "classifier, sketch": (images, SKETCH, {}, {}),
    "classifier, projection": (images, {"solver": fastlin.Projection(epochs=1), **ALL}, {}, {}),
    "text classifier": (reviews, {}, POOLING, POOLING),
    "text classifier, sketch": (reviews, SKETCH, {}, {}),
    "text classifier, descent": (reviews, DESCENT, {}, {}),
    "text classifier, sketched rows": (reviews, ON_ROWS, {}, {}),
    "Poisson": (counts, {}, checks("fisher.grouping_of", "fisher.root"), {}),
    "Categorical": (categories, {}, checks("fisher.softmax_root"), CLASS_ROOTS),
    "weights": (weighted, {"weights": 2, **SKETCH}, {}, {}),
    "named outputs": (heads, SKETCH, {}, {}),
    "language model": (tokens, {}, PADDING, {}),
    "language model, sketch": (tokens, SKETCH, PADDING | KEPT_ROWS, {}),
}


@pytest.mark.parametrize("name", PINNED)
def test_a_fit_and_a_prediction(name):
    job, settings, *pinned = PINNED[name]
    assert list(waits_of(job, **settings)) == pinned


#: A guard hashes each batch's rows on the host, once it has a run of them.
HASHING = {"_guard.rows.require_usable": 1, "_guard.rows.scrambled": 2}


@pytest.mark.parametrize(
    ("job", "params", "pinned"),
    [
        (images, "last_layer", [HASHING, {}]),
        (images, "all", [HASHING, {}]),
        (reviews, "last_layer", [HASHING | POOLING, POOLING]),
        (tokens, "last_layer", [HASHING | {"_guard.rows.rows": 1}, {}]),
    ],
)
def test_a_guard_and_its_check(job, params, pinned):
    torch.manual_seed(0)
    model, batch, _ = job()
    held_out = [batch() for _ in range(2)]
    with stand_in() as card:
        model.cuda()
        guard, step = per_batch(
            card, lambda b: fastlin.guard(model, b, held_out, params=params), batch
        )
        assert [step, per_batch(card, guard.check, batch)[1]] == pinned


def test_a_planted_wait_is_found(monkeypatch):
    """The check of each batch for NaN is made after its move to the card."""
    copy = Batch.map

    def checked(batch, function):
        moved = copy(batch, function)
        prefetch.check_inputs(moved, anywhere=True)
        return moved

    monkeypatch.setattr(Batch, "map", checked)
    assert all("_data.prefetch.is_finite" in waits for waits in waits_of(rows, **DESCENT))
