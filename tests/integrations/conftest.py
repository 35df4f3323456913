import pytest
import torch


@pytest.fixture
def float64():
    """laplace-torch's default backend sums its full matrix in torch's default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
