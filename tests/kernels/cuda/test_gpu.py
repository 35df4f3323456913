"""The built extension on a real card."""

import pytest
import torch

from fastlin import _kernels
from fastlin._kernels import cuda

from .contract import CHECKS
from .values import CASES, DTYPES, Inputs, assert_rounded, check_call, check_values, exact

pytestmark = [pytest.mark.gpu, pytest.mark.real_card(reason="it runs a CUDA kernel")]


@pytest.fixture
def device():
    device = torch.device("cuda", 0)
    if reason := cuda.unavailable(device):
        pytest.skip(reason)
    return device


def sizeable(name, device):
    """The arguments of one of a kernel's cases that takes more than a few threads."""
    return next(a for a in CASES[name](Inputs(device, torch.float32)) if a[0].numel() > 100)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_values(device, name, dtype):
    check_values(name, device, DTYPES[dtype])


@pytest.mark.parametrize("check", CHECKS)
def test_contract(device, check):
    CHECKS[check](device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_grids_of_several_waves(device, dtype):
    draw, wanted = Inputs(device, DTYPES[dtype]), (True, True, True)
    g, unit = draw(3, 4001, 768), draw(4001, 768)
    check_call("layer_norm_vjp", (g, unit, draw(4001), draw(768), True, wanted))
    for order in (0, 1, 2, 3), (1, 3, 0, 2):
        g, unit = draw(3, 16, 64, 3136, order=order), draw(16, 64, 3136)
        check_call("batch_norm_vjp", (g, unit, draw(64), draw(64), True, wanted))
        check_call("max_pool_vjp", (g, draw.indices(2000, 16, 64, 3136), 2000))


@pytest.mark.parametrize("name", CASES)
def test_dispatch_chooses_the_extension(device, name):
    usage = set()
    with _kernels.logged(usage):
        getattr(_kernels, name)(*sizeable(name, device))
    assert usage == {("CUDA", name)}


@pytest.mark.parametrize("name", CASES)
def test_work_waits_its_turn_on_the_current_stream(device, name):
    """The input is NaN until a busy side stream fills it, so a launch elsewhere reads NaN."""
    lead, *rest = sizeable(name, device)

    def run(first):
        result = getattr(cuda, name)(first, *rest)
        return first if result is None else result[0] if isinstance(result, tuple) else result

    expected = exact(run(lead.clone()))
    late, stream = torch.full_like(lead, torch.nan), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        late.copy_(lead)
        got = run(late)
    stream.synchronize()
    assert_rounded(got, expected)


@pytest.mark.parametrize("name", CASES)
def test_nothing_synchronises(device, name):
    """Capturing a graph fails if a call waits for the device or allocates outside torch."""
    arguments = sizeable(name, device)
    getattr(cuda, name)(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        getattr(cuda, name)(*arguments)
    graph.replay()
    torch.cuda.synchronize(device)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_current(device):
    with torch.cuda.device(device):
        check_values("batch_norm_vjp", "cuda:1", torch.float32)
        assert torch.cuda.current_device() == 0
