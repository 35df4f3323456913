"""On the two sides of each size at which a default changes, the answer and the work are alike."""

import itertools
import math
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

import fastlin
from fastlin._solvers import auto, sketch
from tests.helpers.support import choices

#: The real widths and their row counts, over 16.
WIDTHS = (64, 1024), (256, 512), (math.inf, 256)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(sketch, "_WIDTHS", WIDTHS)
    monkeypatch.setattr(sketch, "_FIRST_TRIED", 64)
    monkeypatch.setattr(sketch, "_FEWEST_ROWS", 64)


class Side(NamedTuple):
    deviations: Tensor
    chosen: dict

    def __getitem__(self, fact):
        return self.chosen[fact][-1]


def side(examples, outputs=1, task="regression", hidden=48, inputs=6, **settings):
    """A fit's deviations, near its data and far from them, and what it chose."""
    torch.manual_seed(0)
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(hidden, outputs))
    for seed, layer in enumerate(
        model[::2]
    ):  # a larger network starts with a smaller one's weights
        rows, columns = layer.weight.shape
        for unit, weights in enumerate(layer.weight.data):
            weights.uniform_(-1, 1, generator=torch.Generator().manual_seed(3 * unit + seed))
        layer.weight.data /= columns**0.5
        layer.bias.data = torch.arange(rows).cos() / columns**0.5
    torch.manual_seed(0)
    new, x = torch.randn(2, 30, inputs), torch.randn(max(examples, 1024), inputs)[:examples]
    if task == "regression":
        settings = {"prior_std": 0.3, "noise_std": 0.1} | settings
    else:
        settings = {"params": "all"} | settings
    y = model(x).detach() + 0.1 * torch.randn(examples, outputs)
    posterior = fastlin.fit(model, (x, y) if task == "regression" else x, task, **settings)
    deviations = [posterior.predict(at).variance.mean().sqrt() for at in (new[0], 4 * new[1])]
    return Side(torch.stack(deviations), choices(posterior))


def assert_alike(below, above, within, rows=1.5):
    ratios = above.deviations / below.deviations
    assert 1 / within < ratios.min() and ratios.max() < within, ratios
    assert 1 / rows < above["rows"] / below["rows"] < rows


@pytest.mark.parametrize(
    ("below", "above"),
    [
        ({"examples": 8192, "outputs": 16}, {"examples": 8193, "outputs": 16}),
        ({"examples": 100, "outputs": 16}, {"examples": 100, "outputs": 17}),
    ],
    ids=["labels", "outputs"],
)
def test_a_regression_keeps_the_whole_network_as_its_data_grow(below, above):
    below, above = (side(**sizes, hidden=8, batch_size=1024) for sizes in (below, above))
    assert below["params"] == above["params"] == "trainable"
    assert_alike(below, above, 1.25)


def test_a_regression_keeps_the_whole_network_as_its_model_grows():
    below, above = (side(16, hidden=hidden) for hidden in (2230, 2235))  # 5 million lies between
    assert below["params"] == above["params"] == "trainable"
    assert_alike(below, above, 1.1)


@pytest.mark.parametrize("name", ["_LARGEST_BASIS", "_MOST_WORK", "_WIDEST_FEATURES"])
def test_exact_gives_way_to_a_sketch(name, monkeypatch):
    monkeypatch.setattr(auto, "_KERNEL_PARAMS", 0)
    params = "last_layer" if name == "_WIDEST_FEATURES" else "all"
    below = side(200, params=params)
    monkeypatch.setattr(auto, name, 0)
    above = side(200, params=params)
    assert (below["solver"], above["solver"]) == ("Exact", "Sketch")
    assert_alike(below, above, 1.02)


@pytest.mark.parametrize("name", ["_KERNEL_WORK", "_KERNEL_PARAMS"])
def test_the_kernel_gives_way_to_a_sketch_for_a_larger_model(name, monkeypatch):
    below = side(300, hidden=200)
    monkeypatch.setattr(auto, name, 0)
    above = side(300, hidden=200)
    assert below["paired"] and above["solver"] == "Sketch"
    assert_alike(below, above, 1.05)


@pytest.mark.filterwarnings("ignore:.*cannot resolve")
@pytest.mark.parametrize(
    ("name", "most", "task"),
    [("_KERNEL_LABELS", 512, "regression"), ("_KERNEL_LOGITS", 256, "multilabel")],
)
def test_the_kernel_gives_way_to_a_wider_answer_for_more_rows(name, most, task, small, monkeypatch):
    monkeypatch.setattr(auto, name, most)
    below, above = (side(examples, task=task, hidden=200) for examples in (most, most + 1))
    assert below["paired"] and above["solver"] == "Sketch"
    assert_alike(below, above, 1.6)
    assert (above.deviations > 0.95 * below.deviations).all()


@pytest.mark.filterwarnings("ignore:.*barely reduced")
@pytest.mark.parametrize(("noise_std", "solver"), [(0.01, "Exact"), (40.0, "Sketch")])
def test_many_rows_keep_the_kernel_only_if_they_need_it(noise_std, solver, small, monkeypatch):
    monkeypatch.setattr(auto, "_KERNEL_ALWAYS", 320)
    monkeypatch.setattr(auto, "_SAMPLED", 64)
    below, above = (side(examples, hidden=200, noise_std=noise_std) for examples in (320, 321))
    assert below["paired"] and above["solver"] == solver
    assert_alike(below, above, 1.15)


@pytest.mark.filterwarnings("ignore:.*cannot resolve")
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_the_width_follows_the_rows_in_small_steps(task, small):
    counts = [64, 65, 90, 128, 129, 160, 180, 200, 220, 256, 257, 300, 340, 384, 385]
    sides = [side(count, task=task, hidden=260, solver=fastlin.Sketch()) for count in counts]
    assert sides[0]["width"] >= 2 * sides[-1]["width"]
    for below, above in itertools.pairwise(sides):
        assert_alike(below, above, 1.35, rows=2)
        held = [each["width"] * min(each["width"], each["rows"]) for each in (below, above)]
        assert 1 / 2.6 < held[1] / held[0] < 2.6


def test_the_width_follows_the_model_s_size_in_small_steps(small, monkeypatch):
    sides = []
    for size in 1000, 1500, 2000, 2736, 2738, 4000, 6000:  # it has 2,737 parameters
        monkeypatch.setattr(sketch, "_SMALL_MODEL", size)
        sides.append(side(600, task="multilabel", solver=fastlin.Sketch()))
    assert (sides[0]["width"], sides[-1]["width"]) == (256, 128)
    for below, above in itertools.pairwise(sides):
        assert_alike(below, above, 1.2)
        assert below["width"] < 1.3 * above["width"]


@pytest.mark.parametrize("outputs", [16, 256])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_one_more_output_keeps_the_rows(task, outputs, monkeypatch):
    monkeypatch.setattr(sketch, "_MOST_WORK", 2e7)
    monkeypatch.setattr(sketch, "_LEAST_WORK", 0)
    monkeypatch.setattr(sketch, "_FEWEST_ROWS", 64)
    monkeypatch.setattr(sketch, "_MANY_LOGITS", 256)
    scales = {"prior_std": 0.1, "noise_std": 2.0, "solver": fastlin.Sketch(256)}
    below, above = (side(100, count, task, hidden=16, **scales) for count in (outputs, outputs + 1))
    assert_alike(below, above, 1.25)


@pytest.mark.parametrize(
    ("below", "above"), [((23, 40), (24, 40)), ((20, 16), (20, 17))], ids=["examples", "classes"]
)
def test_the_likeliest_classes_give_way_to_all(below, above, small, monkeypatch):
    monkeypatch.setattr(sketch, "_LIKELIEST", 16)
    settings = {"task": "classification", "solver": fastlin.Sketch()}
    below, above = side(*below, **settings), side(*above, **settings)
    assert bool(below.chosen["likeliest"]) != bool(above.chosen["likeliest"])
    assert_alike(below, above, 1.35)


def test_a_few_long_texts_have_many_rows_each(small, monkeypatch):
    monkeypatch.setattr(sketch, "_MANY_LOGITS", 1)
    monkeypatch.setattr(sketch, "_LEAST_WORK", 0)
    monkeypatch.setattr(sketch, "_MOST_WORK", 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 30))
    texts, settings = torch.randint(30, (2, 50)), {"params": "1", "class_axis": -1}
    got = fastlin.fit(model, texts, "classification", solver=fastlin.Sketch(), **settings)
    scales = {"prior_std": got.prior_std, "noise_std": got.noise_std}
    exact = fastlin.fit(
        model, texts, "classification", solver=fastlin.Exact(), **settings, **scales
    )
    assert choices(got)["rows"] == [60]  # three times the width
    assert 0.7 < got.predict(texts).variance.mean() / exact.predict(texts).variance.mean() < 1.5
