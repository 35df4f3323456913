"""What surrounds the card's tensors: `torch.cuda`, autocast, pickles, kernels and graphs."""

import functools
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch._dynamo  # a mode imports it, and it must not take the patches for torch's own names

from fastlin._kernels import cuda, dispatch, triton
from fastlin._runtime import capture
from tests.helpers.graphs import CpuRecording

from .card import CARD, CPU, HOST, put, side_of, tensors_in

#: As an H100 has, so that the plans are the same. Nothing is counted against it.
_MEMORY = 80 << 30


class _Queue:
    """A stream or an event. All work is done by the time its call returns."""

    def __init__(self, *_, **__):
        pass

    def synchronize(self):
        torch.cuda.synchronize()

    def wait_stream(self, stream):
        pass

    def record(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1.0


def _torch_cuda(card):
    def set_sync_debug_mode(mode):
        card.no_waiting = "in the debug mode" if mode == "error" else None

    return mock.patch.multiple(
        torch.cuda,
        **dict.fromkeys(("Stream", "Event", "current_stream"), _Queue),
        stream=lambda _: nullcontext(),
        synchronize=lambda device=None: card.wait("synchronize"),
        set_sync_debug_mode=set_sync_debug_mode,
        is_current_stream_capturing=lambda: card.capturing,
        current_device=lambda: 0,
        mem_get_info=lambda device=None: (_MEMORY, _MEMORY),
        memory_stats=lambda device=None: defaultdict(int),
        get_per_process_memory_fraction=lambda device=None: 1.0,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        _lazy_init=lambda: None,  # torch's own functions name their operands' device
    )


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def _pickles():
    """`torch.save` notes which storages are on the card, and `torch.load` puts them back."""

    def tag(storage):
        return None if getattr(storage, "side", HOST) is HOST else "cuda:0"

    def restore(storage, place):
        if place.startswith("cuda"):
            storage.side = CARD
            return storage

    registry = [(0, tag, restore), *torch.serialization._package_registry]
    return mock.patch.object(torch.serialization, "_package_registry", registry)


def _kernels(card):
    """Each kernel that a card has is chosen, so that the plans are a card's.

    It checks where its operands are. Then the CPU's code does the work, unseen, as one launch.
    """
    choose = dispatch.choose

    def launch(name, *args, **kwargs):
        reference = dispatch.KERNELS[name][0]
        with torch._C.DisableTorchFunction():
            if any(side_of(t) is HOST for t in tensors_in((*args, *kwargs.values()))):
                card.fault(f"the kernel {name} has an operand on the host")
        if card.capturing:  # a recording has to see operators
            return reference(*args, **kwargs)
        with card.unseen():
            compiled = choose(name, CPU, dispatch._placement(args)[1])
            result = compiled[1](*args, **kwargs) if compiled else NotImplemented
            result = reference(*args, **kwargs) if result is NotImplemented else result
            for tensor in tensors_in((result,)):
                put(tensor, CARD)
        return result

    def chosen(name, device, dtype):
        if device.type != "cuda":
            return choose(name, device, dtype)
        served = hasattr(cuda, name) or hasattr(triton, name)
        return ("stand-in", functools.partial(launch, name)) if served else None

    return mock.patch.object(dispatch, "choose", chosen)


def _graphs(card):
    class Recording(CpuRecording):
        def _capture(self, work, device, beside):
            def without_waits():
                with card.setting(capturing=True, no_waiting="during a capture"):
                    work()

            super()._capture(without_waits, device, beside)

        def replay(self):
            with card.unseen():
                super().replay()

    return mock.patch.dict(capture.RECORDINGS, {"cuda": Recording})


@contextmanager
def runtime(card):
    with ExitStack() as stack:
        for patch in (
            *(_torch_cuda(card), _pickles(), _kernels(card), _graphs(card)),
            mock.patch.object(torch, "autocast", _Autocast),
            mock.patch.object(torch.Tensor, "record_stream", lambda *_: None),
            mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda _: False),
            mock.patch.dict(dispatch.BACK_ENDS, cuda={}),
            mock.patch.multiple(CpuRecording, made=[], replays=0),
        ):
            stack.enter_context(patch)
        yield
