"""A calibrated regression's intervals, by simulation under noise that is not Gaussian."""

import math

import pytest
import torch
from torch import nn

import fastlin
from fastlin import Projection, Sketch
from fastlin._likelihood import Conformal
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices

pytestmark = ANY_PROGRESS
NOISES = [
    lambda n: torch.distributions.StudentT(1.5).sample((n,)),
    lambda n: 20 * torch.randn(n).exp(),
    lambda n: 0.1 * torch.randn(n).sign() + 0.01 * torch.randn(n),
]


def problem(noises=NOISES, **options):
    """A network with an output for each noise, its posterior, and a source of examples."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, len(noises))).double()

    def draw(count):
        x = torch.randn(count, 2).double()
        return x, model(x).detach() + torch.stack([noise(count) for noise in noises], 1)

    options = {"params": "last_layer", "prior_std": 1.0, "noise_std": 1.0} | options
    return model, fastlin.fit(model, draw(40), "regression", **options), draw


def inside(prediction, y, level):
    low, high = prediction.interval(level)
    return ((low <= y) & (y <= high)).double()


@pytest.mark.parametrize(
    "options", [{}, {"params": "all", "solver": Sketch()}, {"solver": Projection()}], ids=str
)
def test_each_output_is_covered_at_every_level(options):
    _, posterior, draw = problem(**options)
    (x, y), held_out = draw(6000), draw(3000)
    p, seen = posterior.calibrate(held_out).predict(x), posterior.predict(held_out[0])
    for level in 0.1, 0.5, 0.8, 0.95, 0.99:
        error = math.sqrt(level * (1 - level) / 2000)
        assert (inside(p, y, level).mean(0) - level).abs().max() < 4 * error
        # The scores are over the very deviation that a prediction has.
        excess = inside(seen, held_out[1], level).mean(0) - level
        assert excess.min() >= 0 and excess.max() < 0.01 * (1 - level) + 1e-3


def test_few_examples_cover_on_average():
    _, posterior, draw = problem()
    (x, y), levels = draw(500), torch.tensor([0.5, 0.9])
    found = []
    for _ in range(100):
        p = posterior.calibrate(draw(29)).predict(x)
        found.append(torch.stack([inside(p, y, level).mean() for level in (0.5, 0.9)]))
    excess = torch.stack(found).mean(0) - levels
    assert excess.min() > -0.02 and excess.max() < 0.03


def test_an_example_s_positions_count_as_one_where_they_err_together():
    torch.manual_seed(0)
    outputs, examples = torch.zeros(24 * 40).long(), torch.arange(24).repeat_interleave(40)
    scores = torch.arange(1.0, 25)[examples]
    widths = Conformal.of(scores, outputs, examples, ()).widths
    assert float(widths(0.8, scores[None])) == pytest.approx(0.8 * 25, rel=1e-4)


def test_channels_are_covered_at_any_length():
    torch.manual_seed(0)
    model = nn.Conv1d(2, 2, 1)

    def draw(count, length):
        x, shape = torch.randn(count, 2, length), (count, length)
        noise = torch.stack((torch.rand(shape) - 0.5, torch.randn(shape) ** 3), 1)
        return x, model(x).detach() + noise

    posterior = fastlin.fit(model, draw(20, 8), "regression", prior_std=1.0, noise_std=1.0)
    x, y = draw(500, 13)
    covered = inside(posterior.calibrate(draw(300, 8)).predict(x), y, 0.6).mean((0, 2))
    assert (covered - 0.6).abs().max() < 0.04


def test_outputs_with_few_labels_are_covered_together():
    _, posterior, draw = problem(NOISES[2:] * 40)
    (x, y), test = draw(200), draw(500)
    y[:, 1:] = y[:, 1:].where(torch.rand(200, 39) < 0.04, torch.nan)
    covered = inside(posterior.calibrate((x, y)).predict(test[0]), test[1], 0.5).mean(0)
    assert abs(covered[0] - 0.5) < 0.12 and abs(covered[1:].mean() - 0.5) < 0.08


@pytest.mark.parametrize("count", [19, 20, 200])
def test_intervals_widen_with_the_level_and_away_from_the_data(count):
    _, posterior, draw = problem(params="all")
    p = posterior.calibrate(draw(count)).predict(torch.tensor([[0.0, 0.0], [30.0, -30.0]]))
    levels = [1e-3, 0.3, 0.9, 0.95, 20 / 21, 0.96, 0.995, 0.996, 0.9999]
    halves = torch.stack([p.interval(level)[1] - p.mean for level in levels])
    assert (halves.diff(dim=0) >= 0).all() and (halves[:, 1] > halves[:, 0]).all()
    multiples = halves / p.predictive_variance.sqrt()
    assert multiples[-1].min() > 3.89
    assert torch.allclose(multiples[2], torch.tensor(1.644854).double()) == (count < 20)


def test_copies_of_training_examples_do_not_count():
    model, _, draw = problem()
    train, held_out, (x, _) = draw(300), draw(100), draw(3)
    posterior = fastlin.fit(model, train, "regression", prior_std=1.0, noise_std=1.0)
    expected = posterior.calibrate(held_out).predict(x).interval(0.7)
    both = tuple(map(torch.cat, zip(train, held_out, strict=True)))
    assert_close(posterior.calibrate(both).predict(x).interval(0.7)[1], expected[1], 1e-9)
    p = posterior.calibrate(train).predict(x)
    assert_close(p.interval(0.9)[1], p.mean + 1.644854 * p.predictive_variance.sqrt(), 1e-6)


def test_the_widths_are_saved_in_a_bounded_size_and_outlast_an_update(tmp_path):
    model, posterior, draw = problem()
    posterior.save(tmp_path / "before")
    (x, y), after = draw(3000), tmp_path / "after"
    posterior.calibrate(draw(20_000)).save(after)
    assert after.stat().st_size - (tmp_path / "before").stat().st_size < 25_000
    loaded = fastlin.load(after, model)
    assert loaded.predict(x).interval(0.6)[0].equal(posterior.predict(x).interval(0.6)[0])
    covered = inside(loaded.update(draw(5)).predict(x), y, 0.9).mean(0)
    assert (covered - 0.9).abs().max() < 0.05 and loaded._predictor.likelihood.conformal


@pytest.mark.parametrize("count", [15, 300])
@pytest.mark.parametrize("wild", [30.0, 1e12])
def test_a_wild_label_leaves_the_scales_alone(wild, count):
    _, posterior, draw = problem([torch.randn, lambda n: 50 * torch.randn(n)])
    x, y = draw(count)
    expected = posterior.calibrate((x[1:], y[1:])).predict(x).predictive_variance
    assert "wild" not in choices(posterior)
    y[0, 0] = wild
    ratio = posterior.calibrate((x, y)).predict(x).predictive_variance / expected
    assert choices(posterior)["wild"] == [1] and ratio.log().abs().max() < 0.3


def test_stray_labels_of_minus_100_are_named():
    _, posterior, draw = problem([torch.randn])
    x, y = draw(200)
    y[::8] = -100
    with pytest.warns(RuntimeWarning, match="are -100.*NaN"):
        assert posterior.calibrate((x, y)).noise_std < 1.3
