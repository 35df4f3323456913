"""Random networks against the limit, and the example that draws them."""

import pytest
import torch

from examples import free_energy
from fastlin.theory import empirical_kernel, limiting_free_energy
from tests.helpers.support import assert_close
from tests.theory.networks import ACTIVATIONS, CASES, ck, expected_free_energy, layers, ntk


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", [*CASES, CASES[0]._replace(activation="relu")])
def test_the_conjugate_kernel_of_one_network(case):
    found = expected_free_energy(ck(*layers(case, 800)), case)
    assert found == pytest.approx(limiting_free_energy("ck", **case.settings), rel=0.015)


def test_the_tangent_kernel_of_ten_networks():
    case = CASES[0]
    found = sum(expected_free_energy(ntk(*layers(case, 800)), case) for _ in range(10)) / 10
    assert found == pytest.approx(limiting_free_energy("ntk", **case.settings), rel=0.02)


@pytest.mark.parametrize("correlated", [False, True])
def test_the_mixture_that_stands_for_the_tangent_kernel(correlated):
    case, (*_, slope, gain) = CASES[0], ACTIVATIONS["tanh"]
    inputs = spectrum = None
    if correlated:
        inputs = torch.randn(800, 400) * torch.linspace(0, 1, 400)
        inputs /= inputs.norm(dim=1, keepdim=True)
        spectrum = torch.linalg.eigvalsh(inputs @ inputs.T)
    xs, *_ = layers(case, 800, inputs)
    gram = sum(gain**j - slope ** (2 * j) for j in (1, 2, 3)) * torch.eye(800)
    gram += sum(slope ** (2 * (3 - at)) * x @ x.T for at, x in enumerate(xs))
    limit = limiting_free_energy("ntk", **case.settings, spectrum=spectrum)
    assert expected_free_energy(gram, case) == pytest.approx(limit, abs=2e-3)
    assert (abs(limit - case.ntk) > 0.03) == correlated


def test_the_engine_gives_the_kernels_that_were_simulated():
    xs, weights, slopes = layers(CASES[3], 40)
    model = free_energy.Network([x.shape[1] for x in xs])
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    for params, kernel in (("last_layer", ck), ("all", ntk)):
        found = empirical_kernel(model, xs[0], params=params).gram
        assert_close(found, kernel(xs, weights, slopes).double(), 1e-5)


def test_the_example_draws_its_plot(tmp_path, capsys):
    free_energy.main(["--small", f"--plot={tmp_path / 'plot.png'}"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.count("of the limit") == 2
