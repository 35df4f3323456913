"""Noticing that a model's state may have changed, without reading all of it."""

import functools
import random
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._runtime.digest import digest
from .fingerprint import own_state
from .parts import locked_modules, modules_of

#: A tensor of up to `_WHOLE` entries is compared whole, and a larger one at `_PROBES` places.
_WHOLE, _PROBES = 1024, 64
_PLAIN, _STRIDED = (Tensor, nn.Parameter), torch.strided

#: Weak references to the watches that have remembered a state.
_watches: set["weakref.ref[Watch]"] = set()
#: Whether a compiled optimiser has stepped some model since a watch last looked.
_compiled = SimpleNamespace(stepped=False)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused optimiser leaves version counters alone, and may move only a table's few rows."""
    if torch.compiler.is_compiling():
        _compiled.stepped = True  # which the compiled code repeats, with no break in its graph
        return
    if not _watches:
        return
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for reference in _watches.copy():
        if (watch := reference()) is not None and not stepped.isdisjoint(watch.tensors):
            watch.forget()


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _saves_more(kind: type[nn.Module]) -> bool:
    """Whether such a module's state may be other than its parameters and persistent buffers."""
    return (
        kind._save_to_state_dict is not nn.Module._save_to_state_dict
        or kind.get_extra_state is not nn.Module.get_extra_state
        or issubclass(kind, torch.jit.ScriptModule)
    )


@functools.lru_cache(maxsize=1024)
def _places(
    shape: tuple[int, ...], strides: tuple[int, ...], device: torch.device
) -> tuple[int, Tensor | None]:
    """The entries that a tensor spans; and if they are many, a random one from each part."""
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if span <= _WHOLE or 0 in shape:
        return 0 if 0 in shape else span, None
    chance, part = random.Random(0), span // _PROBES
    with torch.inference_mode(False):
        places = [start + chance.randrange(part) for start in range(0, part * _PROBES, part)]
        return span, torch.tensor(places, device=device)


@functools.lru_cache(maxsize=4096)
def _reader(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], bytes]:
    """A function that reads a CPU tensor's probed entries, ten times faster than torch can.

    It keeps no memory alive, so its caller must hold a tensor that lies at `address`.
    """
    span, places = _places(shape, strides, torch.device("cpu"))
    layout = {"data": (address, True), "shape": (span,), "typestr": f"=u{dtype.itemsize}"}
    entries = np.asarray(SimpleNamespace(__array_interface__=layout))
    if places is None:
        return entries.tobytes
    index = np.array(places.tolist())
    return lambda: entries[index].tobytes()


class _Marks(NamedTuple):
    """What is compared in place of a state. It keeps none of the model's memory alive."""

    #: For each tensor: its identity, its version, its storage, where it lies in that, and what
    #: `_reader` gives.
    headers: list[tuple[Any, ...]]
    #: The bytes of the other tensors' probed entries, for each dtype and device.
    probes: list[Tensor]
    #: The digest of whatever has no version counter, if there is any.
    rest: str | None

    def same(self, other: "_Marks") -> bool:
        alike = self.headers == other.headers and self.rest == other.rest
        return alike and all(map(torch.equal, self.probes, other.probes))


def _versions(model: nn.Module) -> _Marks:
    """Marks that read no values."""
    headers: list[tuple[Any, ...]] = []
    for module in modules_of(model):
        for t in module._parameters.values():
            if t is not None:
                place = t.data_ptr() if t.layout is _STRIDED else 0
                headers.append((id(t), t._version, weakref.ref(t), place))
        if module._buffers:
            passing = getattr(module, "_non_persistent_buffers_set", ())
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in passing:
                    headers.append((id(buffer), buffer._version, weakref.ref(buffer), 0))
    return _Marks(headers, [], None)


def _marks(model: nn.Module) -> _Marks:
    tensors: list[Tensor | None] = []
    rest: list[object] = []
    for module in locked_modules(model) or modules_of(model):
        if _saves_more(type(module)):
            rest += own_state(module)
            continue
        tensors += module._parameters.values()
        if module._buffers:
            passing = module._non_persistent_buffers_set
            tensors += (t for name, t in module._buffers.items() if name not in passing)
    headers, probes = [], dict[object, list[Tensor]]()
    for t in tensors:
        if t is None or (type(t) not in _PLAIN and nn.parameter.is_lazy(t)):
            continue
        odd = type(t) not in _PLAIN or t.layout is not _STRIDED or t.is_quantized or t.is_nested
        if odd or t.is_inference() or t.is_meta:
            rest.append(t)
            continue
        data = t.data  # which holds its memory, whatever another thread does to `t`
        address, shape, strides, dtype = data.data_ptr(), data.shape, data.stride(), data.dtype
        if address and data.is_cpu and not dtype.is_complex:
            read = _reader(address, shape, strides, dtype)()
        else:
            read, (span, places) = None, _places(shape, strides, data.device)
            entries = data.as_strided((span,), (1,))
            probed = entries if places is None else entries[places]
            probes.setdefault((dtype, data.device), []).append(probed)
        storage = weakref.ref(t.untyped_storage())  # another may come to have its address
        headers.append((id(t), t._version, storage, address, shape, strides, dtype, read))
    values = [torch.cat(parts).view(torch.uint8) for parts in probes.values()]
    return _Marks(headers, values, digest(rest) if rest else None)


class Watch:
    """Whether a model is as it was at `remember`, as far as that can be told cheaply.

    It sees tensors that are replaced, edited in place or stepped by an optimiser. An edit that
    bypasses the version counter, as through `.data`, it sees only if a probed entry changes.
    """

    def __init__(self, probes: bool = True) -> None:
        """Without `probes` it reads no values at all, for a model that is fastlin's own."""
        self._probes, self._look = probes, _marks if probes else _versions
        self._marks: _Marks | None = None
        #: The `id` of each tensor that is watched.
        self.tensors: frozenset[int] = frozenset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy remembers nothing, since it goes with other tensors."""
        return Watch, (self._probes,)

    @property
    def digests(self) -> bool:
        """Whether some of the state has no version counter, and is read in full at each look."""
        return (marks := self._marks) is not None and marks.rest is not None

    def remember(self, model: nn.Module) -> None:
        _follow_optimizers()
        _watches.add(weakref.ref(self, _watches.discard))
        marks = self._look(model)
        self.tensors, self._marks = frozenset(header[0] for header in marks.headers), marks

    def forget(self) -> None:
        self._marks = None

    def tensors_unchanged(self) -> bool:
        """Compare versions alone, for when torch has put stand-ins in the tensors' places."""
        if (marks := self._marks) is None:
            return False
        held = ((reference(), version) for _, version, reference, _ in marks.headers)
        return all(t is not None and t._version == version for t, version in held)

    def unchanged(self, model: nn.Module) -> bool:
        """Whether there is no sign of change. If there is, only a digest can tell for sure."""
        if self._probes and _compiled.stepped:
            _compiled.stepped = False
            for watch in filter(None, (reference() for reference in _watches.copy())):
                if watch._probes:
                    watch.forget()
        if (marks := self._marks) is not None and marks.same(self._look(model)):
            return True
        self.forget()
        return False
