"""Which tensors are on the card, and the record of its waits and faults."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, TensorBase, _functorch

import fastlin

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
#: Where a storage is. Torch's own code makes tensors like their operands, whose device it reads as
#: the CPU. Such a tensor is on `EITHER` side until it is written from one.
HOST, CARD, EITHER = "host", "card", "either"

_PRODUCT = str(Path(fastlin.__file__).parent)
#: Code that passes calls on, and is not their source.
_BETWEEN = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
_RELAYS = {"__torch_function__", "__torch_dispatch__"}


class Card:
    def __init__(self):
        #: Calls that made the host wait, by their source.
        self.waits = Counter()
        self.faults = []
        #: Why the host may not wait now, if it may not.
        self.no_waiting = None
        self.capturing = False
        #: The side that the call under way names for its result, if it names one.
        self.asked = None
        #: Whether tensors are taken for the CPU tensors that they are.
        self.absent = False

    def fault(self, what):
        """Raise as torch would. It is recorded too, since fastlin falls back on some errors."""
        self.faults.append(message := f"{what}, in {_source()}")
        raise RuntimeError(message)

    def wait(self, what):
        if self.no_waiting:
            self.fault(f"{what} waits for the card {self.no_waiting}")
        self.waits[_source()] += 1

    @contextmanager
    def setting(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextmanager
    def unseen(self):
        """Compute as the card itself does: on the values, with no rule applied."""
        with self.setting(absent=True), DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield


def _source():
    """The function of fastlin's that makes the present call, or else "outside fastlin"."""
    frame = sys._getframe(1)
    while (code := frame.f_code).co_filename.startswith(_BETWEEN) or code.co_name in _RELAYS:
        frame = frame.f_back
    if not code.co_filename.startswith(_PRODUCT):
        return "outside fastlin"
    while frame.f_code.co_name.startswith("<"):  # a comprehension, which Python 3.12 inlines
        frame = frame.f_back
    return f"{frame.f_globals['__name__'].removeprefix('fastlin.')}.{frame.f_code.co_name}"


def _storage(tensor):
    """Call this, and the two functions below, with `__torch_function__` off."""
    try:
        return TensorBase.untyped_storage(tensor)
    except RuntimeError:
        if _functorch.is_functorch_wrapped_tensor(tensor):
            return _storage(_functorch.get_unwrapped(tensor))
        if tensor.layout == torch._mkldnn:
            return None
        with torch._C._DisableTorchDispatch():
            return _storage(tensor._values() if tensor.is_sparse else tensor.detach().values())


def side_of(tensor):
    return getattr(_storage(tensor), "side", HOST)


def put(tensor, side):
    if (storage := _storage(tensor)) is not None:
        storage.side = side
    return tensor


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_in(value)
    return found


def claims(card):
    """A context in which the card's tensors say that they are there."""
    true_device = TensorBase.device.__get__

    def device(tensor):
        with DisableTorchFunction():
            true = true_device(tensor)
            return true if card.absent or true != CPU or side_of(tensor) is HOST else CUDA

    return mock.patch.multiple(
        Tensor,
        device=property(device),
        is_cuda=property(lambda tensor: device(tensor) == CUDA),
        is_cpu=property(lambda tensor: device(tensor) == CPU),
    )
