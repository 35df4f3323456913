"""Subclasses of Tensor, such as MONAI's, give what plain tensors do."""

import pytest
import torch
from monai.data import DataLoader, Dataset, MetaTensor
from monai.networks.nets import UNet
from torch import nn
from torchvision import tv_tensors

import fastlin
from tests.helpers.gaussian_process import posterior_at
from tests.helpers.support import assert_close
from tests.helpers.zoo import Net


class Tagged(torch.Tensor):
    pass


KINDS = {
    "MONAI": MetaTensor,
    "torchvision": tv_tensors.Mask,
    "own": lambda t: t.as_subclass(Tagged),
    "parameter": lambda t: nn.Parameter(t, requires_grad=False),
}


def small():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2)
    return nn.Sequential(*layers).double(), torch.randn(90, 1, 4, 4).double()


@pytest.mark.parametrize("kind", KINDS)
def test_every_call_gives_what_plain_tensors_do(kind):
    model, x = small()
    y = model(x).detach() + 0.1 * torch.randn(90, 2)

    def results(wrap):
        first, second, rest = ((wrap(x[at]), wrap(y[at])) for at in torch.arange(90).split(30))
        posterior = fastlin.fit(model, first, "regression").update([second]).calibrate(rest)
        guard, new = fastlin.guard(model, first[0], rest[0]), wrap(2 * x[:3])
        prediction, served = posterior.predict(new), posterior.module()(new)
        gram = fastlin.linearize(model, new).gram()
        return prediction.mean, prediction.variance, guard.check(new).novelty, gram, served.variance

    for got, expected in zip(results(KINDS[kind]), results(torch.clone), strict=True):
        assert type(got) is torch.Tensor
        assert_close(got, expected, 1e-10)


@pytest.mark.parametrize("params", ["last_layer", "all"])
def test_a_model_may_make_its_own(params):
    inner, x = small()
    model = Net(lambda m, x: m.inner(MetaTensor(x)), inner=inner)
    batches, scales = [(x[:6], x[:6, 0, 0, :2])], {"prior_std": 1, "noise_std": 0.3}
    posterior = fastlin.fit(model, batches * 2, "regression", params=params, **scales)
    names = None if params == "all" else ["3.weight", "3.bias"]
    expected = posterior_at(inner, batches * 2, x[6:9], 1, 0.3, names)[1].diag()
    assert_close(posterior.predict(x[6:9]).variance.flatten(), expected, 1e-9)


def test_monais_own_network_and_loader():
    torch.manual_seed(0)
    model = UNet(2, 1, 2, channels=(2, 4), strides=(2,)).double().eval()
    x, y = torch.randn(4, 1, 4, 4).double(), torch.randint(2, (4, 1, 4, 4))
    pairs = zip(map(MetaTensor, x), map(MetaTensor, y), strict=True)
    loader = DataLoader(Dataset([{"image": a, "label": b} for a, b in pairs]), batch_size=3)
    posterior = fastlin.fit(model, loader, "classification", params="all", noise_std=0.1)
    expected = posterior_at(model, [(x, y)], x, posterior.prior_std, 0.1, regression=False)[1]
    assert_close(posterior.predict(loader).variance.flatten(), expected.diag(), 1e-7)


def test_a_gradient_reaches_the_users_tensor():
    model, x = small()
    posterior = fastlin.fit(model, x, "classification")
    given = MetaTensor(x[:2].clone()).requires_grad_(), x[:2].clone().requires_grad_()
    got, expected = (torch.autograd.grad(posterior.predict(t).variance.sum(), t) for t in given)
    assert torch.equal(got[0], expected[0])


def test_a_model_that_reads_the_metadata_is_told_why_there_is_none():
    inner, x = small()
    model = Net(lambda m, x: m.inner(x * x.affine[0, 0]), inner=inner)
    with pytest.raises(fastlin.FastlinError, match=r"'affine'.*plain torch\.Tensor"):
        fastlin.fit(model, MetaTensor(x), "classification")


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_labels_that_compute_their_own_values_are_refused():
    model, x = small()
    y = torch.masked.masked_tensor(torch.ones(90, 2), torch.ones(90, 2, dtype=torch.bool))
    with pytest.raises(fastlin.FastlinError, match="MaskedTensor"):
        fastlin.fit(model, (x, y), "regression")
