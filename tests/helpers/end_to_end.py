"""Every public call on some data, against the dense Gaussian process."""

import tempfile
from pathlib import Path

import pytest
import torch

import fastlin
from tests.helpers.support import assert_close, offsets_of

PRIOR, NOISE = 0.5, 0.3
#: For tests whose data is tiny. A fallback's warning is still an error.
TINY_DATA = pytest.mark.filterwarnings(
    "ignore:fastlin. (the fit barely|the variance has|.* labels are too few):RuntimeWarning"
)
BOTH = pytest.mark.parametrize("params", ["last_layer", "all"])


def dense(model, calls, names):
    """The flat outputs and the Jacobian of `model(*arguments)` for each of `calls`."""
    chosen = [p for name, p in model.named_parameters() if name.startswith(names)]
    outputs = torch.cat([model(*arguments).flatten() for arguments in calls])
    rows = []
    for entry in outputs:
        parts = torch.autograd.grad(entry, chosen, retain_graph=True, materialize_grads=True)
        real = (torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in parts)
        rows.append(torch.cat([part.to_dense().flatten() for part in real]))
    return outputs.detach().double(), torch.stack(rows).double()


def assert_works(model, data, calls, y, params, head="head", batch=None, tolerance=1e-8, **kw):
    """`data` means `model(*arguments)` for each of `calls`, with labels `y`.

    `head` starts the last layer's names, and `batch` is the first call as `linearize` takes it.
    A `reference` stands in for the model in the dense computation.
    """
    reference = kw.pop("reference", model)
    names = {"all": "", "trainable": "", "last_layer": head}.get(params, params)
    output, J = dense(reference, calls, names)
    kernel = J @ J.T
    gain = torch.linalg.solve(kernel + (NOISE / PRIOR) ** 2 * torch.eye(len(J)).double(), kernel)
    mean = output + gain.T @ (y.flatten() - output)
    variance = PRIOR**2 * (kernel - kernel @ gain).diagonal()

    other_labels = [(calls[0], 3 + torch.randn_like(reference(*calls[0])))]
    settings = {"params": params, "prior_std": PRIOR, "noise_std": NOISE, **kw}
    for solver in (fastlin.Exact(), fastlin.Sketch()):
        posterior = fastlin.fit(model, data, "regression", solver=solver, **settings)
        with tempfile.TemporaryDirectory() as folder:
            posterior.save(path := Path(folder) / "posterior")
            posterior = fastlin.load(path, model)
        prediction = posterior.predict(data)
        assert_close(prediction.mean.flatten(), mean, tolerance)
        assert_close(prediction.variance.flatten(), variance, tolerance)
        assert posterior.calibrate(other_labels).noise_std != NOISE

    # A sampler's variance is noisy, but its samples differ by J times what its offsets do.
    for solver in (fastlin.Projection(epochs=2), fastlin.SGD(epochs=2)):
        posterior = fastlin.fit(model, data, "regression", solver=solver, samples=3, **settings)
        samples = posterior.predict(data).samples.flatten(1)
        assert_close(samples.diff(dim=0), offsets_of(posterior)[:3].diff(dim=0) @ J.T, tolerance)
        assert posterior.calibrate(data).noise_std != NOISE

    operator = fastlin.linearize(model, calls[0] if batch is None else batch, params)
    first, V = J[: operator.shape[0]], torch.randn(2, J.shape[1]).double()
    assert operator.shape[1] == J.shape[1]
    assert_close(operator.jtj(V), V @ first.T @ first, tolerance)
    return operator
