"""LinearSampling's specification written out on dense float64 Jacobians, and small problems."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastlin.compat as LinearSampling
from tests.helpers.support import assert_close, dense_jacobian

SETTINGS = {"bs": 5, "gamma": 0.3, "S": 3, "epochs": 4, "lr": 0.05, "mu": 0.7}


def mlp(outputs=2, bias=True):
    torch.manual_seed(0)
    layers = nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, outputs, bias)
    return nn.Sequential(*layers).double()


def examples(*shape, outputs=2, classes=None, count=12):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, *(shape or (3,)), dtype=torch.float64, generator=generator)
    if classes:
        return TensorDataset(x, torch.randint(classes, (count,), generator=generator))
    return TensorDataset(x, torch.randn(count, outputs, dtype=torch.float64, generator=generator))


def posterior(network, glm_type="DNN", task="regression", **more):
    return LinearSampling.Posterior(network, glm_type, task, "double", **more)


def trained(network, data, glm_type="DNN", task="regression", make=None, **settings):
    result = posterior(network, glm_type, task, **(make or {}))
    torch.manual_seed(2)
    result.train(data, **{**SETTINGS, **settings})
    return result


@contextmanager
def warns_once(text):
    with pytest.warns(RuntimeWarning, match=text) as caught:
        warnings.filterwarnings("ignore", "fastlin: training has not converged")
        yield
    assert len([w for w in caught if str(w.message).startswith("fastlin:")]) == 1


def by_autograd(network, names=None):
    def linearised(x):
        f, J = dense_jacobian(network, x, names)
        return f.reshape(len(f), -1), J

    return linearised


def specified(linearised, sizes, data, loss="regression", last_layer=False, **settings):
    """Offsets (S, P), and each epoch's mean metrics. `sizes` are the parameters' sizes."""
    bs, gamma, S, epochs, lr, mu = ({**SETTINGS, **settings}[key] for key in SETTINGS)
    torch.manual_seed(2)
    loader = DataLoader(data, bs, collate_fn=settings.get("collate_fn"))
    frozen = next(iter(loader))[0] if bs >= len(data) else None
    if last_layer:
        D = gamma * torch.randn(sum(sizes), S, dtype=torch.float64).T
    else:
        draws = [torch.randn(size, dtype=torch.float64) for _ in range(S) for size in sizes]
        D = gamma * torch.cat(draws).view(S, -1)
    D = settings.get("start", D)[:, settings.get("keep", slice(None))]
    history, velocity = [], None
    for epoch in range(epochs):
        rows = []
        for x, y in loader:
            f, J = linearised(x if frozen is None else frozen)
            u = (D @ J.T).view(S, *f.shape)
            z, metrics = f + u, {}
            if loss == "regression":
                residual = z - y.view(f.shape)
            else:
                both = torch.cat((torch.zeros_like(z), z), 2) if f.shape[1] == 1 else z
                onehot = nn.functional.one_hot(y.long(), both.shape[2])
                metrics["ce_loss"] = -(both.log_softmax(2) * onehot).sum(2).mean()
                metrics["accuracy"] = (both.argmax(2) == y).double().mean()
                residual = u if loss == "logits" else (both.softmax(2) - onehot)[..., -f.shape[1] :]
            g = residual.flatten(1) @ J / (len(f) if loss == "cross_entropy" else f.numel())
            if loss != "cross_entropy":
                metrics = {"sq_loss": residual.square().mean(), **metrics}
            rows.append({**metrics, "grad_norm": g.norm()})
            velocity = mu * velocity + g if epoch else g
            D = D - lr * velocity
        history.append({f"mean_{k}": float(sum(r[k] for r in rows)) / len(rows) for k in rows[0]})
    return D, history


def assert_as_specified(network, data, glm_type="DNN", loss="regression", head=None, **settings):
    """Train, and compare theta, the metrics, the generator's state and predictions."""
    names = head and [head]
    chosen = [p.detach().flatten() for n, p in network.named_parameters() if head in (None, n)]
    linearised = settings.pop("linearised", None) or by_autograd(network, names)
    make = {"cross_entropy": loss == "cross_entropy", **settings.pop("make", {})}
    D, history = specified(linearised, list(map(len, chosen)), data, loss, bool(head), **settings)
    following = torch.rand(2)

    if hasattr(data, "restart"):
        data.restart()
    task = "regression" if loss == "regression" else "classification"
    result = posterior(network, glm_type, task, **make)
    torch.manual_seed(2)
    metrics = result.train(data, **{**SETTINGS, **settings})
    assert torch.equal(torch.rand(2), following)
    assert list(metrics) == list(history[-1])
    assert metrics == pytest.approx(history[-1], rel=1e-6)  # they are averaged in float32
    x, _ = next(iter(DataLoader(data, 4, collate_fn=settings.get("collate_fn"))))
    f, J = linearised(x)
    assert_close(result.eval(x) - f, (D @ J.T).view(-1, *f.shape), 1e-9)
    return result, D + torch.cat(chosen)


#: For tests whose runs are a few steps long, on purpose.
short_runs = pytest.mark.filterwarnings("ignore:fastlin. training has not converged")
