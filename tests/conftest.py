import pytest
import torch

from tests.helpers.accelerators import tf32


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def without_tf32():
    with tf32(False, False):
        yield
