"""A tensor whose rows affect each other gives what it gives as one batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastlin
from fastlin._planner import whole
from tests.helpers.end_to_end import dense
from tests.helpers.oracle import ANY_PROGRESS
from tests.helpers.support import assert_close, choices
from tests.helpers.zoo import Net

pytestmark = ANY_PROGRESS
SCALES = {"prior_std": 1.0, "noise_std": 0.3}


def lagged(lag):
    return lambda m, x: m.body(x + torch.cat([0 * x[:lag], x[:-lag]])[: len(x)]).tanh()


def causal(m, x):
    mask = nn.Transformer.generate_square_subsequent_mask(len(x), dtype=x.dtype)
    return m.body(x, mask, is_causal=True)


def smoothed(m, x):
    """It fails on fewer than five steps."""
    return m.body(F.avg_pool1d(F.pad(x.permute(1, 2, 0), (4, 0), "reflect"), 5, 1).permute(2, 0, 1))


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 4)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


def linear():
    return nn.Linear(4, 4)


BODIES = {
    "GRU": (lambda: nn.GRU(4, 4), lambda m, x: m.body(x)[0]),
    "LSTM": (lambda: nn.LSTM(4, 4), lambda m, x: m.body(x)[0]),
    "encoder": (encoder, lambda m, x: m.body(x)),
    "causal": (encoder, causal),
    "lag of 1": (linear, lagged(1)),
    "lag of 33": (linear, lagged(33)),
    "smoothed": (linear, smoothed),
    "fixed length": (linear, lambda m, x: m.body(x + torch.arange(40)[:, None, None] / 40)),
}


def build(name):
    torch.manual_seed(0)
    body, forward = BODIES[name]
    model = Net(lambda m, x: m.head(forward(m, x)), body=body(), head=nn.Linear(4, 1))
    x, y = torch.randn(40, 2, 4).double(), torch.randn(40, 2, 1).double()
    x[:6] = 0  # padding, which shows nothing
    return model.double().eval(), x, y


def variance(model, fitted_on, new, names):
    J, S = dense(model, [(x,) for x in fitted_on], names)[1], dense(model, [(new,)], names)[1]
    precision = J.T @ J / SCALES["noise_std"] ** 2 + torch.eye(J.shape[1])
    return (S * torch.linalg.solve(precision, S.T).T).sum(1)


@pytest.mark.parametrize("name", BODIES)
def test_fit_update_and_predict_keep_the_sequence_whole(name):
    model, x, y = build(name)
    posterior = fastlin.fit(model, (x, y), "regression", params="last_layer", **SCALES)
    assert choices(posterior)["whole"]
    assert_close(posterior.predict(-x).variance.flatten(), variance(model, [x], -x, "head"), 1e-8)
    posterior = fastlin.fit(
        model, list(zip(x[None], y[None], strict=True)), "regression", params="head", **SCALES
    )
    bound = posterior._predictor.bound
    bound.binding = bound.binding._replace(batch_size=16)  # as after a fit on shorter sequences
    got = posterior.update((2 * x, y)).predict(-x)
    assert_close(got.output, model(-x).detach(), 1e-10)
    assert_close(got.variance.flatten(), variance(model, [x, 2 * x], -x, "head"), 1e-8)


@pytest.mark.parametrize("name", ["GRU", "lag of 33"])
def test_the_default_fit_and_its_calibration(name):
    model, x, y = build(name)
    given, listed = (fastlin.fit(model, data, "regression") for data in ((x, y), [(x, y)]))
    assert given.noise_std == pytest.approx(listed.noise_std)
    given.calibrate((-x, y)), listed.calibrate([(-x, y)])
    got, expected = given.predict(2 * x), listed.predict([2 * x])
    assert_close(got.mean, expected.mean, 1e-8)
    assert_close(got.variance, expected.variance, 1e-8)
    J = dense(model, [(x,)], "")[1]
    assert_close(fastlin.linearize(model, x).gram(), J @ J.T, 1e-8)


def test_as_many_steps_as_examples():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(m.body(x)[0][-1]), body=nn.GRU(4, 4), head=nn.Linear(4, 1))
    x, y = torch.randn(40, 40, 4).double(), torch.randn(40, 1).double()
    posterior = fastlin.fit(model.double(), (x, y), "regression", params="last_layer", **SCALES)
    assert_close(posterior.predict(x).variance.flatten(), variance(model, [x], x, "head"), 1e-8)


def test_sequences_that_must_be_cut_are_refused(monkeypatch):
    model, x, y = build("GRU")
    with pytest.raises(fastlin.FastlinError, match=r"batch_size=8.*sequence first"):
        fastlin.fit(model, (x, y), "regression", batch_size=8)
    monkeypatch.setattr(whole, "available", lambda _: 1000)
    with pytest.raises(fastlin.FastlinError, match=r"too large.*sequence first"):
        fastlin.fit(model, (x, y), "regression")


def test_a_batchs_own_statistics_keep_a_given_size_and_warn_of_a_forced_one(monkeypatch):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head((x - x.mean(0)).flatten(1)), head=nn.Linear(8, 1)).double()
    x, y = build("GRU")[1], torch.randn(40, 1).double()
    posterior = fastlin.fit(model, (x, y), "regression", batch_size=8, **SCALES)
    assert_close(posterior.predict(x).variance.flatten(), variance(model, x.split(8), x, ""), 1e-8)
    monkeypatch.setattr(whole, "available", lambda _: 1000)
    with pytest.warns(RuntimeWarning, match="default batch size of 32"):
        fastlin.fit(model, (x, y), "regression", **SCALES)
