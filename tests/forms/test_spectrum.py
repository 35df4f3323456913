"""A spectrum's quick variance against the dense float64 posterior, on both sides of each choice."""

import pytest
import torch

from fastlin._forms import Decomposition


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("height", [20, 200])
@pytest.mark.parametrize("decay", [1.0, 0.5])
@pytest.mark.parametrize("ridge", [1e-5, 1e-1, 1e3])
def test_variance_keeps_its_digits_at_and_away_from_the_data(dtype, height, decay, ridge):
    torch.manual_seed(0)
    rows = (torch.randn(height, 60, dtype=torch.float64) * decay ** torch.arange(60)).to(dtype)
    # From a training row, where subtraction would cancel, to a new direction.
    away = torch.logspace(-3, 1, 20, dtype=dtype)[:, None] * torch.randn(20, 60, dtype=dtype)
    new = torch.cat((rows[:5], rows[:20] + away))
    sums = Decomposition(60, rows[:0], 1 << 30, "")
    sums.add(rows, None)
    precision = rows.double().T @ rows.double() / ridge + torch.eye(60)
    expected = (new.double() * torch.linalg.solve(precision, new.double().T).T).sum(1)
    errors = sums.finish(None).variance(new, ridge) / expected - 1
    assert errors.abs().max() < (3e-4 if dtype == torch.float32 else 1e-5)
