"""The limit against reference values, closed forms and its own identities."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.optimize import brentq
from torch import nn

from fastlin import FastlinError
from fastlin.theory import descent_thresholds, limiting_free_energy
from fastlin.theory._activation import _NAMED, moments
from tests.theory.networks import ACTIVATIONS, CASES

LEAST = 1.41893853
KERNELS = ["ck", "ntk"]
#: For tanh and three layers: the kernel's one eigenvalue at infinite and at vanishing widths.
EXTREMES = {"ck": (1, 0), "ntk": (5.198926, 1.597105)}


def limit(kernel, **changes):
    return limiting_free_energy(kernel, **CASES[0].settings | changes)


def thresholds(kernel, noise, activation="tanh", depth=3):
    return descent_thresholds(kernel, activation=activation, depth=depth, noise=noise)


def phi(h):
    return (h - math.log(h) + math.log(2 * math.pi)) / 2


def transforms(energy):
    """The limits of tr (K + x I)^-1 / n and of ln det (K + x I) / n."""
    precision = energy.precision
    return 2 * energy.data_fit / precision, 2 * energy.log_determinant + math.log(precision)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_moments_of_activations(name):
    *_, slope, gain = ACTIVATIONS[name]
    assert moments(name) == pytest.approx((slope**2, gain), abs=2e-8)


def test_every_name_has_moments_on_either_side_of_one():
    for name in _NAMED:
        linear, gain = moments(name)
        assert 0.5 < linear < 1 < gain < 2 or (name, linear, gain) == ("identity", 1, 1)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.tanh, "tanh"),
        (np.tanh, "tanh"),
        (math.tanh, "tanh"),
        (lambda x: 100 - 3 * torch.tanh(x), "tanh"),
        (lambda x: x * (1 + math.erf(x / 2**0.5)) / 2, "gelu"),
        (nn.ReLU(inplace=True), "relu"),
        (lambda x: max(x, 0.0), "relu"),
        (lambda x: np.maximum(x, 0), "relu"),
        (nn.PReLU(init=0.01), "leaky_relu"),
    ],
)
def test_functions_agree_with_names(function, name):
    with torch.inference_mode():
        assert moments(function) == pytest.approx(tuple(moments(name)), abs=1e-7)


def test_kinks_away_from_zero():
    edge = 0.37
    inside, density = math.erf(edge / 2**0.5), math.exp(-(edge**2) / 2) / (2 * math.pi) ** 0.5
    variance = inside - 2 * edge * density + edge**2 * (1 - inside)
    expected = inside**2 / variance, inside / variance
    assert moments(nn.Hardtanh(-edge, edge)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_reference_values(kernel, case):
    assert limit(kernel, **case.settings) == pytest.approx(getattr(case, kernel), abs=1e-7)


@pytest.mark.parametrize(
    ("kernel", "terms", "best", "orthonormal"),
    [
        ("ck", (6.9059282, -1.1336157), (0.111659, 2.238802), 2.2501386),
        ("ntk", (0.3096331, 1.3744293), (3.748958, 1.507528), 1.9265626),
    ],
)
def test_reference_terms_best_precision_and_spectrum(kernel, terms, best, orthonormal):
    assert transforms(limit(kernel)) == pytest.approx(terms, abs=1e-7)
    found = limit(kernel, precision=None)
    assert (found.precision, found) == pytest.approx(best, abs=1e-6)
    given = limit(kernel, ratios=[1, 1, 1], spectrum=np.ones(7))
    assert given == pytest.approx(orthonormal, abs=1e-7)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("spectrum", [None, [0, 0.5, 2.5]])
def test_the_trace_is_the_slope_of_the_log_determinant(kernel, spectrum):
    def at(shift):
        return transforms(limit(kernel, noise=shift, precision=1, spectrum=spectrum))

    assert (at(0.3 + 1e-5)[1] - at(0.3 - 1e-5)[1]) / 2e-5 == pytest.approx(at(0.3)[0], abs=1e-8)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_extremes(kernel):
    for eigenvalue, ratios in zip(EXTREMES[kernel], [(0, 1e-8), (math.inf, 1e8)], strict=True):
        for ratio in ratios:
            expected = phi(0.5 / (eigenvalue + 0.05))
            assert limit(kernel, ratios=[ratio] * 4) == pytest.approx(expected, abs=1e-6)
            best = limit(kernel, ratios=[ratio] * 4, precision=None)
            assert best == pytest.approx(LEAST if eigenvalue else phi(10), abs=1e-6)
            if eigenvalue:
                assert best.precision == pytest.approx(eigenvalue / 0.9, rel=1e-5)


def test_other_ways_for_the_last_layer_to_reach_the_least():
    assert limit("ck", ratios=[math.inf] * 4, noise=1) == pytest.approx(LEAST, abs=1e-7)
    best = limit("ck", ratios=[math.inf, 0, 0, 0], precision=None)
    assert best == pytest.approx(LEAST, abs=1e-7)
    assert best.precision == pytest.approx((1 - 0.96460869**6) / 0.9, rel=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
def test_infinite_ratios_beside_finite_ones_are_limits(kernel):
    for at in range(4):
        infinite, large = ([g if i == at else 2 for i in range(4)] for g in (math.inf, 1e10))
        assert limit(kernel, ratios=infinite) == pytest.approx(
            limit(kernel, ratios=large), abs=1e-6
        )


def test_a_linear_layer_follows_the_marchenko_pastur_law():
    ratio, shift = 3.0, 0.05
    b = shift + 1 - ratio
    trace = (math.sqrt(b * b + 4 * ratio * shift) - b) / (2 * ratio * shift)
    for ratios in ([ratio, 0], [0, ratio]):
        found = limit("ck", activation="identity", ratios=ratios)
        assert transforms(found)[0] == pytest.approx(trace, rel=1e-10)


@pytest.mark.parametrize("noise", [1, 1.5])
def test_no_finite_precision_is_best_under_heavy_noise(noise):
    best = limit("ntk", noise=noise, precision=None)
    assert (best.precision, best) == (math.inf, pytest.approx(phi(1 / noise)))
    assert best == limit("ntk", noise=noise, precision=math.inf)
    assert 0 < limit("ntk", noise=noise, precision=1e4) - best < 1e-3
    assert thresholds("ntk", noise) == (math.inf, math.inf)


def test_a_best_precision_far_below_the_noise_is_found():
    at = partial(limit, "ck", activation="identity", ratios=[1] * 6, noise=0.01)
    best = at(precision=None)
    assert best.precision < 1e-6
    assert all(best < at(precision=best.precision * factor) for factor in (0.9, 1.1))


def test_random_cases_converge_above_the_least_and_descend_where_promised():
    rng = np.random.default_rng(0)
    for _ in range(50):
        kernel, activation = str(rng.choice(KERNELS)), str(rng.choice(list(_NAMED)))
        depth, noise = int(rng.integers(1, 13)), 10 ** rng.uniform(-6, -0.01)
        at = partial(limiting_free_energy, kernel, activation=activation, noise=noise)
        ratios = 10 ** rng.uniform(-6, 6, depth + 1)
        assert LEAST < at(ratios=ratios, precision=10 ** rng.uniform(-10, 6) / noise) < math.inf
        strong, weak = thresholds(kernel, noise, activation, depth)
        above, wide = strong * rng.choice([1, 3]), [0] * (depth + 1)
        assert at(ratios=ratios, precision=above) > at(ratios=wide, precision=above)
        for precision in (0.999 * weak, 1.001 * weak) if weak else ():
            narrow = at(ratios=[math.inf] * (depth + 1), precision=precision)
            assert (at(ratios=wide, precision=precision) < narrow) == (precision > weak)


@pytest.mark.parametrize(
    ("kernel", "activation", "depth", "mean", "weak"),
    [
        ("ck", "tanh", 3, 1, [0, 0.00045422618, 0.51000195, 4.64295491]),
        ("ntk", "tanh", 3, 5.198926, [2.720837, 3.093403, 6.115390, 33.332366]),
        ("ntk", "gelu", 5, 13.367440, [11.683546, 12.996741, 23.502724, 118.056820]),
    ],
)
def test_reference_thresholds(kernel, activation, depth, mean, weak):
    for noise, expected in zip((0, 0.1, 0.5, 0.9), weak, strict=True):
        found = thresholds(kernel, noise, activation, depth)
        assert found == pytest.approx((mean / (1 - noise), expected), rel=3e-7)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_weak_threshold_as_the_noise_nears_one(kernel):
    for gap in (1e-3, 1e-6, 1e-9):
        expected = sum(EXTREMES[kernel]) / (2 * gap)
        assert thresholds(kernel, 1 - gap).weak == pytest.approx(expected, rel=gap + 1e-5)


@pytest.mark.parametrize(
    ("activation", "depth", "crossing", "area"),
    [("tanh", 3, 0.838403, 1.78976), ("gelu", 5, 0.958425, 10.07052)],
)
def test_the_area_in_which_only_the_last_layer_can_descend(activation, depth, crossing, area):
    def margin(noise):
        return thresholds("ntk", 0, activation, depth).weak - thresholds("ck", noise).weak

    end = brentq(margin, 0.5, 0.999)
    assert end == pytest.approx(crossing, abs=1e-6)
    assert quad(margin, 0, end)[0] == pytest.approx(area, abs=1e-5)


def test_a_free_energy_is_a_number_that_keeps_its_terms():
    energy = limit("ck")
    assert energy == energy.data_fit + energy.log_determinant + math.log(2 * math.pi) / 2
    assert float(str(energy)) == energy
    assert "precision=0.5" in repr(energy)
    for again in (pickle.loads(pickle.dumps(energy)), copy.deepcopy(energy)):
        assert (again, vars(again)) == (energy, vars(energy))


def test_a_spectrum_of_unscaled_inputs_is_doubted():
    with pytest.warns(RuntimeWarning, match="mean is 20"):
        limit("ck", spectrum=[10, 30])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": "nngp"}, "'ck' or 'ntk'"),
        ({"activation": "swish"}, "one of elu"),
        ({"activation": None}, "one of elu"),
        ({"activation": nn.ReLU}, "acts on each entry"),
        ({"activation": torch.cos}, "linear part"),
        ({"activation": lambda x: 1.0}, "linear part"),
        ({"activation": torch.sign}, "jumps"),
        ({"activation": lambda x: x + (x > 0.3)}, "jumps"),
        ({"activation": lambda x: np.tanh(np.float32(x))}, "float64"),
        ({"activation": torch.log}, "not finite"),
        ({"ratios": 1.0}, "flat sequence"),
        ({"ratios": [1]}, "at least two"),
        ({"ratios": [1, -1]}, "none negative"),
        ({"ratios": [1, math.nan]}, "none negative"),
        ({"ratios": ["a", "b"]}, "sequence of numbers"),
        ({"ratios": [1] * 2000}, "fewer layers"),
        ({"noise": 0}, "noise must be"),
        ({"precision": -1}, "precision must be"),
        ({"spectrum": [-1, 3]}, "not negative"),
        ({"spectrum": [0, 0]}, "not all zero"),
        ({"spectrum": np.eye(2)}, "flat sequence"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(FastlinError, match=message):
        limit(**{"kernel": "ntk"} | changes)


@pytest.mark.parametrize(("noise", "depth", "message"), [(-1, 3, "noise"), (0.1, 0, "depth")])
def test_bad_input_for_thresholds(noise, depth, message):
    with pytest.raises(FastlinError, match=f"{message} must be"):
        thresholds("ck", noise, depth=depth)
