"""`fit` with a Categorical and no other setting, against laplace-torch's full posterior."""

import pytest
import torch
from laplace import Laplace
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader, TensorDataset

import fastlin
from tests.helpers.support import assert_close


@pytest.mark.filterwarnings("ignore:By default `link_approx`")
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("params", [None, "all"])
def test_the_prior_the_covariances_and_the_probabilities_match(params):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(90, 2)
    y = Categorical(logits=2 * x @ torch.randn(2, 3)).sample()
    adam = torch.optim.Adam(model.parameters(), 0.03, weight_decay=1e-2)
    for _ in range(100):
        adam.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        adam.step()
    posterior = fastlin.fit(model, (x, y), lambda out: Categorical(logits=out), params=params)
    full = Laplace(model, "classification", params or "last_layer", "full")
    full.fit(DataLoader(TensorDataset(x, y), 45))
    full.optimize_prior_precision(prior_structure="scalar", n_steps=200)
    assert posterior.prior_std == pytest.approx(float(full.prior_precision) ** -0.5, rel=0.006)

    full.prior_precision, test = posterior.prior_std**-2, 3 * torch.randn(12, 2)
    prediction, (logits, covariances) = (
        posterior.predict(test),
        full._glm_predictive_distribution(test),
    )
    assert_close(prediction.mean, logits, 1e-10)
    assert_close(prediction.covariances(1), covariances, 1e-7)
    probs = full(test, link_approx="mc", n_samples=50_000)
    assert (prediction.probs - probs).abs().max() < 0.01 < (logits.softmax(1) - probs).abs().max()
