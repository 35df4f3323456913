"""The stand-in for a card refuses what a card does, finds planted faults, and leaves no trace."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastlin
from fastlin import _kernels
from fastlin._forms import Spectral
from fastlin._kernels import dispatch
from fastlin._runtime import capture
from tests.helpers.stand_in import stand_in

pytestmark = pytest.mark.stand_in


def indices(device=None):
    return torch.arange(2, device=device)


REFUSED = {
    "a factory without a device": lambda x: x + torch.ones(3),
    "values without a device": lambda x: x * torch.tensor([1.0, 2, 3]),
    "values from NumPy": lambda x: x * torch.from_numpy(x.cpu().numpy()),
    "a view of the host's": lambda x: x @ torch.eye(3).T,
    "a list of both": lambda x: torch.cat([x, x.cpu()]),
    "a number in a list": lambda x: torch.stack([x.sum(), torch.ones(())]),
    "a sum kept on the host": lambda x: torch.zeros(()).add_(x.sum()),
    "a result put on the host": lambda x: torch.add(x, 1, out=torch.empty(3)),
    "the card's indices on the host": lambda x: x.cpu()[indices("cuda")],
    "the host's values at indices": lambda x: x.index_put_((indices("cuda"),), torch.ones(2)),
    "the host's indices to select": lambda x: x.index_select(0, indices()),
    "a model left behind": lambda x: nn.Linear(3, 1)(x),
    "a CPU's generator": lambda x: torch.randn(3, device="cuda", generator=torch.Generator()),
    "a CPU's generator, in place": lambda x: x.normal_(generator=torch.Generator()),
    "NumPy": lambda x: x.numpy(),
    "a product of integers": lambda x: x.long() @ x.long(),
    "under vmap": lambda x: torch.vmap(lambda row: row + torch.ones(3))(x[None]),
    "a kernel's operand": lambda x: _kernels.activation_product(x[None], torch.ones(3)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_card_refuses_raises_and_cannot_be_hidden(name):
    with pytest.raises(AssertionError, match="a card would have refused"), stand_in():
        x = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match=r", in (outside fastlin|_kernels)"):
            REFUSED[name](x)


def gradient_on_the_host(x):
    leaf = torch.ones(3, requires_grad=True)
    found = torch.autograd.grad((leaf.to(x.device, non_blocking=True) * x).sum(), leaf)[0]
    assert found.is_cpu


def recomputed(x):
    leaf = x.clone().requires_grad_()
    checkpoint(lambda t: t * torch.ones(3, device=t.device), leaf, **CHECKPOINT).sum().backward()
    assert leaf.grad.is_cuda


CHECKPOINT = {"use_reentrant": False, "preserve_rng_state": False}
WAITS = {
    "item": (1, lambda x: x[0].item()),
    "a truth": (1, lambda x: bool(x.any())),
    "tolist": (1, lambda x: x.tolist()),
    "cpu": (1, lambda x: x.cpu()),
    "an upload": (1, lambda x: torch.ones(3).to(x)),
    "values": (1, lambda x: x.new_tensor([1.0])),
    "copy_": (1, lambda x: x.copy_(torch.ones(3))),
    "a mask": (1, lambda x: x[x > 0]),
    "a list of indices": (1, lambda x: x[[0, 1]]),
    "nonzero": (1, lambda x: x.nonzero()),
    "repeats": (1, lambda x: x.repeat_interleave(x.long())),
    "a checked factorisation": (1, lambda x: torch.linalg.cholesky(x.diag())),
    "an event": (1, lambda x: torch.cuda.Event().synchronize()),
    "a gradient for the host": (1, gradient_on_the_host),
    "repeats of a known size": (0, lambda x: x.repeat_interleave(x.long(), output_size=3)),
    "an unchecked factorisation": (0, lambda x: torch.linalg.cholesky_ex(x.diag())),
    "a number from the host": (0, lambda x: (x * torch.ones(())).where(x > 0, 0.0)),
    "a number under a mask": (0, lambda x: x.__setitem__(x > 0, 2.0)),
    "a pinned upload": (0, lambda x: torch.ones(3).pin_memory().cuda(non_blocking=True) + x),
    "one_hot": (0, lambda x: nn.functional.one_hot(x.long(), 3) + x),
    "a copy": (0, lambda x: copy.deepcopy(x) + x),
    "Python in a backward pass": (0, recomputed),
}


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_counted(name):
    count, work = WAITS[name]
    with stand_in() as card:
        work(torch.ones(3, device="cuda"))
    assert card.waits.total() == count


def test_a_pickle_keeps_the_device():
    with stand_in():
        torch.save([torch.ones(2).cuda(), torch.ones(2)], file := io.BytesIO())
        for place, expected in (None, [True, False]), ("cpu", [False, False]):
            loaded = torch.load(io.BytesIO(file.getvalue()), place)
            assert [tensor.is_cuda for tensor in loaded] == expected


def test_a_wait_that_the_capture_s_guard_misses_is_a_fault():
    with pytest.raises(AssertionError, match="during a capture"), stand_in():
        device = torch.ones(1).cuda().device
        with pytest.raises(RuntimeError):
            capture.RECORDINGS["cuda"](torch.cuda.synchronize, device, None)


def predicted(device):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(40, 3)
    return fastlin.fit(model.to(device), x, "classification").predict(x).variance


def test_a_planted_fault_that_the_cpu_cannot_show_is_found():
    root = Spectral.shared_variance

    def careless(*args, **kwargs):
        found = root(*args, **kwargs)
        return found + torch.zeros(found.shape)

    with stand_in():
        assert predicted("cuda").is_cuda
    with mock.patch.object(Spectral, "shared_variance", careless):
        predicted("cpu")
        with pytest.raises(RuntimeError, match="add mixes tensors"), stand_in():
            predicted("cuda")


def test_nothing_outlasts_it_even_after_an_error():
    def state():
        owners = torch.Tensor, torch.cuda, torch.autograd, torch.serialization, dispatch
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return (
            [dict(vars(owner)) for owner in owners],
            modes,
            torch.autocast,
            {**capture.RECORDINGS},
        )

    expected = predicted("cpu")
    before = state()
    with pytest.raises(KeyError), stand_in():
        left = predicted("cuda")
        raise KeyError
    assert state() == before and left.device.type == "cpu"
    assert torch.equal(predicted("cpu"), expected)
