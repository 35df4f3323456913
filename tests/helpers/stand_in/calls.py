"""The calls that name a device, or that move values without going by way of an operator."""

import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from .card import CARD, CPU, CUDA, HOST, put, side_of
from .operators import Operators

_FACTORIES = frozenset(_device_constructors())
_FROM_VALUES = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
#: Frequent calls that cannot break a rule, and so are spared the time of the operators' checks.
_VIEWS = {Tensor.view, Tensor.transpose, Tensor.permute, Tensor.movedim, Tensor.unflatten}
_VIEWS |= {Tensor.T.__get__, Tensor.mT.__get__, Tensor.expand, Tensor.unsqueeze, Tensor.split}
_VIEWS |= {Tensor.detach, Tensor.data.__get__, Tensor.as_strided, Tensor.unbind}
_SIDES = {"cpu": HOST, "cuda": CARD}


def _side_named(device):
    return CARD if isinstance(device, int) else _SIDES.get(torch.device(device).type)


@contextmanager
def calls(card):
    """A mode is off inside the calls that it handles, but a backward pass may run Python."""
    stack, run = ExitStack(), torch.autograd._engine_run_backward

    @functools.cache
    def start():
        """Operators are checked from the first mention of the card, since that slows them."""
        assert not torch._C._len_torch_dispatch_stack(), "the card must be the lowest mode"
        stack.enter_context(Operators(card))

    mode = _Calls(card, start)

    def backward(*args, **kwargs):
        with mode:
            return run(*args, **kwargs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", backward), mode, stack:
        yield


class _Calls(TorchFunctionMode):
    def __init__(self, card, start):
        super().__init__()
        self._card, self._start = card, start
        self._special = {
            Tensor.to: self._to,
            Tensor.cuda: lambda t, device=None, **named: self._to(t, CUDA, **named),
            Tensor.cpu: lambda t: self._to(t, CPU),
            Tensor.type_as: self._to,
            Tensor.pin_memory: torch.clone,
            Tensor.get_device: lambda t: 0 if t.is_cuda else -1,
            Tensor.__deepcopy__: self._deep_copy,
            Tensor.tolist: self._to_list,
            Tensor.numpy: functools.partial(self._to_numpy, Tensor.numpy),
            Tensor.__array__: functools.partial(self._to_numpy, Tensor.__array__),
            F.one_hot: self._one_hot,
        } | {call: functools.partial(self._from_values, call) for call in _FROM_VALUES}

    def __torch_function__(self, call, types, args=(), kwargs=None):
        if (special := self._special.get(call)) is not None:
            return special(*args, **(kwargs or {}))
        if call in _VIEWS and not self._card.capturing:
            with torch._C._DisableTorchDispatch():
                return call(*args, **(kwargs or {}))
        if not kwargs and call not in _FACTORIES:
            return call(*args)
        kwargs = kwargs or {}
        if (device := kwargs.get("device")) is None and call not in _FACTORIES:
            return call(*args, **kwargs)
        side = HOST if device is None else _side_named(device)
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        if side is CARD:
            self._start()
        with self._card.setting(asked=side):
            return call(*args, **(kwargs | {"device": CPU} if side is CARD else kwargs))

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = args[0].device, args[0].dtype, *args[1:]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        settings = {
            "dtype": dtype or tensor.dtype,
            "memory_format": layout or torch.preserve_format,
        }
        here = tensor.device
        if device is None or device.type == here.type:
            return tensor.to(copy=copy, **settings)
        if here.type not in _SIDES or device.type not in _SIDES:
            return tensor.to(CPU if device.type == "cuda" else device, **settings)
        self._start()
        with self._card.setting(asked=_SIDES[device.type]):
            moved = torch.ops.aten._to_copy(
                tensor, device=device, non_blocking=non_blocking, **settings
            )
        if moved.grad_fn is not None:  # autograd sees one device, and would leave the gradient
            moved.grad_fn.register_hook(
                lambda found, _: tuple(g if g is None else self._to(g, here) for g in found)
            )
        return moved

    def _from_values(self, call, *args, device=None, pin_memory=False, **kwargs):
        like = next((arg for arg in args if isinstance(arg, Tensor)), None)
        made = call(*args, **kwargs)
        if not (args and isinstance(args[-1], Tensor)):
            with DisableTorchFunction():
                put(made, HOST)
        if device is None and like is None:
            return made
        with torch.no_grad() if made.is_leaf and made is not like else torch.enable_grad():
            moved = self._to(made, like.device if device is None else device)
        return moved.requires_grad_() if kwargs.get("requires_grad") else moved

    def _deep_copy(self, tensor, memo):
        with self._card.unseen():
            return put(tensor.__deepcopy__(memo), side_of(tensor))

    def _to_list(self, tensor):
        if tensor.is_cuda:
            self._card.wait("tolist")
        with self._card.unseen():
            return tensor.tolist()

    def _to_numpy(self, call, tensor, *args, force=False, **kwargs):
        if force:
            tensor = self._to(tensor.detach(), CPU)
        if tensor.is_cuda:
            self._card.fault("NumPy cannot read a tensor of the card")
        return call(tensor, *args, **kwargs)

    def _one_hot(self, tensor, num_classes=-1):
        """On the CPU it would check the classes' range, which on CUDA the kernel does."""
        classes = int(tensor.max()) + 1 if num_classes < 0 else num_classes
        return tensor.new_zeros(*tensor.shape, classes).scatter_(-1, tensor[..., None], 1)
