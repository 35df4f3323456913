import gc

import pytest
import torch

from tests.helpers.accelerators import tf32


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run `gpu` tests on a stand-in")


def pytest_collection_finish():
    """Spares every later garbage collection the millions of objects that the imports made."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.config.getoption("--stand-in"):
        if real := item.get_closest_marker("real_card"):
            pytest.skip(f"needs a real card: {real.kwargs['reason']}")
    elif item.get_closest_marker("stand_in"):  # fastlin caches tensors by device, true or claimed
        pytest.skip("needs --stand-in")
    elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or --stand-in")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """The stand-in covers the test itself, and none of its fixtures."""
    if not (pyfuncitem.get_closest_marker("gpu") and pyfuncitem.config.getoption("--stand-in")):
        return (yield)
    from tests.helpers.stand_in import stand_in

    with stand_in():
        return (yield)


@pytest.fixture
def without_tf32():
    with tf32(False, False):
        yield
