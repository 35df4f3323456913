"""Capturing a function's work on the device as a CUDA graph, unless that would bake a value in."""

import functools
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .threads import Assigned

R = TypeVar("R")

#: Calls that read a tensor, or make one from Python's values, without going by way of an operator.
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu, Tensor.__repr__}
_MAKERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}
#: Operators that wait for the device inside, though torch does not tag them so.
_WAITING = {
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"),
    *("linalg_pinv", "linalg_matrix_exp", "histc", "multinomial", "_embedding_bag_backward"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NeedsHost(BaseException):
    """The work reads a value on the host, or takes one from it. The argument names the call.

    It is no `Exception`, so that neither a model's handlers nor a schedule's fall-back can hide it.
    """


class Guard(TorchDispatchMode):
    """Stops work that needs the host before the device sees it, and keeps what the work reads.

    A graph holds only addresses, so whatever was there before the capture must outlive it.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._made = device, set[int]()
        self.kept: dict[int, object] = {}

    def keep(self, operands: Iterable[object]) -> None:
        """Hold the `operands` of an operator or a kernel, but for tensors that the work made."""
        for operand in tree_leaves(operands):
            if not isinstance(operand, Tensor):
                self.kept[id(operand)] = operand
            elif (storage := operand.untyped_storage()).data_ptr() not in self._made:
                self.kept[storage.data_ptr()] = storage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if any(t.layout != torch.strided or t.is_nested for t in tensors):
            raise NeedsHost(f"{name} of a sparse or nested tensor")
        here = [t.device == self._device for t in tensors]
        target = kwargs.get("device")
        copies = name in ("_to_copy", "copy_")
        moved = copies and target is not None and (target.type == self._device.type) != here[0]
        mixed = any(here) and any(
            not at and (t.ndim or copies) for t, at in zip(tensors, here, strict=True)
        )
        if name in _INDEXING:
            reads = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        else:
            reads = name in _WAITING or not _TAGS.isdisjoint(op.tags)
        if moved or mixed or (reads and any(here)):
            raise NeedsHost("item" if name == "_local_scalar_dense" else name)
        self.keep(tensors)
        result = op(*args, **kwargs)
        for t in tree_leaves(result):
            if isinstance(t, Tensor) and t.layout == torch.strided:
                if (address := t.untyped_storage().data_ptr()) not in self.kept:
                    self._made.add(address)
        return result


class _PythonValues(TorchFunctionMode):
    """Stops calls that move values between Python and a tensor where `Guard` cannot see them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        here = bool(args) and isinstance(args[0], Tensor) and args[0].device == self._device
        if call in _MAKERS:
            target = kwargs.get("device")
            here = here if target is None else torch.device(target).type == self._device.type
            data = kwargs.get("data", args[-1] if args else None)
            # An empty list copies nothing. Hugging Face's caches start with one.
            empty = isinstance(data, list | tuple) and not data
            needs = here and not (empty or isinstance(data, Tensor))
        elif call in _INDEXERS:
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            needs = here and any(hasattr(i, "__len__") and not torch.is_tensor(i) for i in indices)
        else:
            needs = here and call in _READERS
        if needs:
            raise NeedsHost(call.__name__)
        return call(*args, **kwargs)


#: The guard of the capture that this thread is making, if any.
capturing: ContextVar[Guard | None] = ContextVar("capturing", default=None)


_one_at_a_time = threading.Lock()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures, since each stream keeps its own memory and cuBLAS workspace.

    Torch deals out the same few streams in turn, and its priority keeps this one from those that
    copy batches.
    """
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing a dead CUDA graph, the user's or ours, would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Recording(Generic[R]):
    """What `work` launches on a CUDA device. Capturing it runs nothing.

    Each `replay` reads and writes the very memory that the capture did, and so fills `results`.
    Recordings made `beside` each other share their working memory, and so a replay of one may
    overwrite the results of another.
    """

    results: R
    #: The bytes by which the capture enlarged that working memory.
    nbytes: int

    def __init__(
        self, work: Callable[[], R], device: torch.device, beside: "Recording[Any] | None"
    ) -> None:
        guard = Guard(device)

        def guarded() -> None:
            with Assigned(capturing, guard), _PythonValues(device), guard:
                self.results = work()

        with _one_at_a_time, _collector_paused():
            self._capture(guarded, device, beside)
        self._kept = guard.kept

    def _capture(self, work: Callable[[], None], device: torch.device, beside: Any) -> None:
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        pool = beside._graph.pool() if beside else torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(device)
        if beside is None:
            torch.cuda.empty_cache()  # which torch cannot do for itself during a capture
        before = torch.cuda.memory_reserved(device)
        with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            # A loader's thread may be pinning memory, which the default mode would forbid.
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                self._end(pool)
        self.nbytes = torch.cuda.memory_reserved(device) - before

    def _end(self, pool: Any) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # Some releases of torch then go on allocating from the pool, and refuse to draw random
            # numbers until a capture succeeds.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
            with suppress(RuntimeError):
                trivial, cell = torch.cuda.CUDAGraph(), torch.empty(1, device=self._device)
                trivial.capture_begin(capture_error_mode="thread_local")
                cell.zero_()
                trivial.capture_end()
            raise

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()


#: The kind of recording for each type of device that has one.
RECORDINGS: dict[str, type[Recording[Any]]] = {"cuda": Recording}
