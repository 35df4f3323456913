import pytest
import torch

from fastlin._kernels import cpu, dispatch


def forget_choices():
    for cached in dispatch.unavailable, dispatch.choose, dispatch._announce:
        cached.cache_clear()
    cpu._extension.cache_clear()
    cpu._variant.cache_clear()


@pytest.fixture
def fresh_dispatch():
    """No choice of back end enters or leaves the test."""
    forget_choices()
    yield
    forget_choices()


class BackEnd:
    """The kernels of one back end, with no way to fall back on another."""

    def __init__(self, name):
        self.name = name

    def __getattr__(self, kernel):
        function = dispatch.KERNELS[kernel][0] if self.name == "reference" else getattr(cpu, kernel)

        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            assert result is not NotImplemented
            return result

        return call


# Without the extension the C++ cases fail: a broken build must not pass as an absent one.
VARIANTS = ["missing"] if cpu.unavailable(torch.device("cpu")) else cpu._extension().variants()


def select(name, monkeypatch):
    if name != "reference":
        monkeypatch.setenv("FASTLIN_CPU_VARIANT", name)
        assert cpu.unavailable(torch.device("cpu")) is None
        assert cpu.describe().startswith(name)
    return BackEnd(name)


@pytest.fixture(params=["reference", *VARIANTS])
def back_end(request, monkeypatch, fresh_dispatch):
    return select(request.param, monkeypatch)


@pytest.fixture(params=VARIANTS)
def compiled(request, monkeypatch, fresh_dispatch):
    return select(request.param, monkeypatch)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
