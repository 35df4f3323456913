"""Complex parameters and values, as pairs of reals."""

import pytest
import torch
from torch import nn

import fastlin
from tests.helpers.end_to_end import TINY_DATA, assert_works, dense
from tests.helpers.support import SCHEDULES, assert_close, forced
from tests.helpers.zoo import Net, floats

pytestmark = TINY_DATA


def complexes(*shape):
    return torch.randn(shape, dtype=torch.complex128)


def spectral(h, weight):
    modes = torch.fft.rfft(h)
    kept = torch.zeros_like(modes)
    kept[..., :2] = torch.einsum("bim,iom->bom", modes[..., :2], weight)
    return torch.fft.irfft(kept, h.shape[-1])


def operator(stored_as_reals=False):
    """A Fourier neural operator, on inputs (N, 1, 6)."""

    def forward(m, x):
        h, weight = m.lift(x), torch.view_as_complex(m.modes) if stored_as_reals else m.modes
        return m.head(nn.functional.gelu(spectral(h, weight) + h))[:, 0, :3]

    torch.manual_seed(0)
    modes = torch.view_as_real(complexes(2, 2, 2)) if stored_as_reals else complexes(2, 2, 2)
    parts = {"lift": nn.Conv1d(1, 2, 1).double(), "head": nn.Conv1d(2, 1, 1).double()}
    return Net(forward, modes=modes, **parts)


def all_complex():
    torch.manual_seed(0)
    body, head = (nn.Linear(*sizes, dtype=torch.complex128) for sizes in ((2, 3), (3, 2)))
    return Net(lambda m, x: m.head(m.body(x).tanh().conj()).abs(), body=body, head=head)


@pytest.mark.parametrize("stored_as_reals", [False, True])
@pytest.mark.parametrize("params", ["all", "trainable", "modes", "last_layer"])
def test_a_fourier_operator(params, stored_as_reals):
    model, x, y = operator(stored_as_reals), floats(1, 6)(7), floats(3)(7)
    assert_works(model, (x, y), [(x,)], y, params, batch_size=2)


@pytest.mark.parametrize("stored_as_reals", [False, True])
def test_a_spectral_last_layer(stored_as_reals):
    model, x, y = operator(stored_as_reals), floats(1, 6)(3), floats(2, 6)(3)
    as_complex = torch.view_as_complex if stored_as_reals else lambda weight: weight
    model.function = lambda m, x: spectral(m.lift(x).tanh(), as_complex(m.modes))[..., :2]
    assert_works(model, (x, y[..., :2]), [(x,)], y[..., :2], "last_layer", "modes")


@pytest.mark.parametrize("params", ["all", "last_layer"])
def test_complex_inputs_and_layers(params):
    model, x, y = all_complex(), complexes(9, 2).to(torch.complex64), floats(2)(9)
    assert_works(model, (x.numpy(), y), [(x.to(torch.complex128),)], y, params, batch=x)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_where_reals_are_promoted(schedule):
    def forward(m, x):
        z = (m.body(x) * m.phase + m.body.bias) / m.phase.sum()
        return torch.cat((z.real, z.imag * z.angle()), 1)

    torch.manual_seed(0)
    model, x = Net(forward, phase=complexes(2), body=nn.Linear(3, 2).double()), floats(3)(4)
    with forced(schedule):
        got, (_, J) = fastlin.linearize(model, x), dense(model, [(x,)], "")
    assert_close(got.jvp(torch.eye(J.shape[1])).flatten(1), J.T, 1e-10)
    assert_close(got.vjp(torch.eye(16).view(16, 4, 4)), J, 1e-10)


def test_another_precision():
    model, x = all_complex(), complexes(4, 2)
    got, (_, J) = fastlin.linearize(model, x, dtype=torch.float32), dense(model, [(x,)], "")
    assert got.output.dtype == torch.float32
    assert_close(got.gram(), J @ J.T, 1e-4)


def test_the_gradient_of_a_variance():
    model, x, y = operator(), floats(1, 6)(7), floats(3)(7)
    posterior = fastlin.fit(model, (x, y), "regression", params="all")
    at = floats(1, 6)(1).requires_grad_()
    assert torch.autograd.gradcheck(lambda at: posterior.predict(at).variance.sum(), at)


def test_a_file_that_left_complex_parameters_out(tmp_path):
    model, x, y = operator(), floats(1, 6)(7), floats(3)(7)
    posterior = fastlin.fit(model, (x, y), "regression", params=["lift", "head"])
    posterior.save(tmp_path / "posterior")
    loaded = fastlin.load(tmp_path / "posterior", model)
    assert_close(loaded.predict(x).variance, posterior.predict(x).variance, 1e-12)


def test_what_is_refused():
    model, x = all_complex(), complexes(4, 2)
    with pytest.raises(fastlin.FastlinError, match="inputs of batch 0 hold NaN"):
        fastlin.fit(model, x * torch.nan, "classification")
    with pytest.raises(fastlin.FastlinError, match="complex128"):
        fastlin.fit(model.head, complexes(4, 3), "classification")
