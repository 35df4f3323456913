"""A stand-in on the CPU for a CUDA graph, with what makes those hard to use.

Capturing leaves no effect and no values. A replay repeats the operators on the very same memory,
with the same numbers, and runs none of the Python around them. It spoils the results of the
recordings that share its memory.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.harness.stand_in import accelerator_branches
from fastlin._kernels import dispatch
from fastlin._operators import dataset, joining
from fastlin._planner import Linearizer
from fastlin._runtime import capture


def storages(tree):
    tensors = (t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and not t.is_meta)
    return {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}


def written_by(op, args, kwargs):
    named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    writes = (a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    return [named.get(name) for name in writes]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], {}, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for address, storage in storages(written := written_by(op, args, kwargs or {})).items():
            if address not in self.made and address not in self.before:
                with no_dispatch():
                    self.before[address] = storage, storage.clone()
        result = op(*args, **kwargs)
        new = {a: s for a, s in storages(result).items() if a not in storages((args, kwargs))}
        self.made |= new
        if new or (written and torch.Tag.inplace_view not in op.tags):
            call = args, kwargs, result if new else None
            self.calls.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, call)))
        return result


class CpuRecording(capture.Recording):
    #: Every one that has been made, and how often they have been replayed in all.
    made, replays = [], 0

    def _capture(self, work, device, beside):
        self.operators = Operators()
        # transformers asks this, and then keeps from reading its masks.
        telling = mock.patch(
            "transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True
        )
        try:
            with telling, self.operators:
                work()
        finally:
            with no_dispatch():
                for storage, values in self.operators.before.values():
                    storage.copy_(values)
                self.spoil()
        self.sharing = beside.sharing if beside else []
        self.sharing.append(self)
        self.nbytes = 0 if beside else sum(s.nbytes() for s in self.operators.made.values())
        CpuRecording.made.append(self)

    def spoil(self):
        for storage in self.operators.made.values():
            storage.fill_(255)  # NaN, or -1

    def replay(self):
        CpuRecording.replays += 1
        for other in self.sharing:
            other.spoil()
        for op, args, kwargs, result in self.operators.calls:
            again = op(*args, **kwargs)
            single = isinstance(result, torch.Tensor | None)
            for own, new in [(result, again)] if single else zip(result, again, strict=True):
                if isinstance(own, torch.Tensor):
                    own.untyped_storage().copy_(new.untyped_storage())


@contextmanager
def like_a_gpu(graphs=True):
    """Fits take a device's branches, with reference kernels, and run the model for every step."""
    bind = Linearizer._bind

    def deferring(linearizer):
        bind(linearizer)
        linearizer._defers = True

    with ExitStack() as stack:
        stack.enter_context(accelerator_branches())
        for owner, name, value in [
            (dispatch, "choose", lambda *_: None),
            (Linearizer, "_bind", deferring),
            (joining, "_FEWEST", 1 << 30),
            (dataset, "WORTH_KEEPING", 0),
            (CpuRecording, "made", []),
            (CpuRecording, "replays", 0),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(
            mock.patch.dict(capture.RECORDINGS, {"cpu": CpuRecording} if graphs else {})
        )
        yield CpuRecording
