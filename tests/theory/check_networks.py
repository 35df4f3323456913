"""Every reference case against the mean of 10 networks. It is run by name, as it takes a while."""

import pytest
import torch

from fastlin.theory import limiting_free_energy
from tests.theory.networks import CASES, ck, expected_free_energy, layers, ntk


@pytest.mark.parametrize("case", CASES)
def test_ten_networks_of_800_examples_agree_with_the_limit(case):
    torch.manual_seed(0)
    networks = (layers(case, 800) for _ in range(10))
    found = [[expected_free_energy(kernel(*n), case) for kernel in (ck, ntk)] for n in networks]
    limits = [limiting_free_energy(kernel, **case.settings) for kernel in ("ck", "ntk")]
    gaps = torch.tensor(found).mean(0) / torch.tensor(limits) - 1
    print(f"\n{case.settings}: CK {gaps[0]:+.2%}, NTK {gaps[1]:+.2%}")
    assert abs(gaps[0]) < 0.015
    assert abs(gaps[1]) < 0.02
