"""Noticing that a model's state may have changed, without reading all of it."""

import functools
import random
import weakref
from collections.abc import Callable
from itertools import compress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._runtime.digest import digest
from .fingerprint import own_state
from .parts import kinds_of, locked_modules, modules_of, parameters_of, saves_more

#: A tensor of up to `_WHOLE` entries is compared whole, and a larger one at `_PROBES` places.
_WHOLE, _PROBES = 1024, 64
_HEADER = attrgetter("_version", "shape", "dtype"), Tensor.stride, Tensor.data_ptr
_VERSION, _BUFFERS = attrgetter("_version"), attrgetter("_buffers")

#: Weak references to the watches that have remembered a state.
_watches: set["weakref.ref[Watch]"] = set()
#: Whether a compiled optimiser has stepped some model since a watch last looked.
_compiled = SimpleNamespace(stepped=False)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused optimiser leaves version counters alone, and may move only a table's few rows."""
    if torch.compiler.is_compiling():
        _compiled.stepped = True  # which the compiled code repeats, with no break in its graph
    elif _watches:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for watch in filter(None, (reference() for reference in _watches.copy())):
            if (marks := watch._marks) and not stepped.isdisjoint(marks.ids):
                watch.forget()


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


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


def _reader(tensor: Tensor, in_full: bool) -> Callable[[], bytes]:
    """A function that reads a CPU tensor's probed entries, or all, without any torch call.

    It keeps no memory alive, so its caller must hold the storage, at the same address.
    """
    span, places = _places(tensor.shape, tensor.stride(), tensor.device)
    layout = {"data": (tensor.data_ptr(), True), "shape": (span,), "typestr": f"u{tensor.itemsize}"}
    entries = np.asarray(SimpleNamespace(__array_interface__=layout))
    if places is None:
        return entries.tobytes
    if in_full:
        return functools.partial(xxhash.xxh3_128_digest, entries.data)
    index = np.array(places.tolist())
    return lambda: entries[index].tobytes()


def _probed(tensors: list[Tensor]) -> list[bytes]:
    """The probed entries of any tensors, with one wait for each dtype and device."""
    groups = dict[object, list[Tensor]]()
    for t in tensors:
        span, places = _places(t.shape, t.stride(), device := t.device)
        entries = t.data.as_strided((span,), (1,))
        probes = entries if places is None else entries[places]
        groups.setdefault((t.dtype, device), []).append(probes)
    return [torch.cat(parts).view(torch.uint8).cpu().numpy().tobytes() for parts in groups.values()]


def _saved_buffers(modules: list[nn.Module]) -> list[Tensor]:
    return [
        buffer
        for module in filter(_BUFFERS, modules)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in getattr(module, "_non_persistent_buffers_set", ())
    ]


def _state(model: nn.Module) -> tuple[list[Tensor], list[object]]:
    """The model's parameters and persistent buffers, and the state of modules that save more."""
    modules, rest = locked_modules(model) or modules_of(model), []
    if kinds_of(modules).saving_more:
        special = set(filter(saves_more, set(map(type, modules))))
        rest = [value for m in modules if type(m) in special for value in own_state(m)]
        modules = [m for m in modules if type(m) not in special]
    return [*parameters_of(modules), *_saved_buffers(modules)], rest


def _has_version(t: Tensor) -> bool:
    plain = type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
    return plain and not (t.is_quantized or t.is_nested or t.is_meta or t.is_inference())


class _Marks:
    """What is compared in place of a model's state. It keeps none of the model's memory alive."""

    def __init__(self, model: nn.Module, in_full: bool) -> None:
        tensors, rest = _state(model)
        self.ids, self._types = list(map(id, tensors)), list(map(type, tensors))
        self._versioned = list(map(_has_version, tensors))
        self._digested = [not (_has_version(t) or nn.parameter.is_lazy(t)) for t in tensors]
        self.digests = bool(rest) or any(self._digested)
        plain = list(compress(tensors, self._versioned))
        raw = [t.is_cpu and t.data_ptr() > 0 and not t.is_complex() for t in plain]
        self._readers = [_reader(t, in_full) for t in compress(plain, raw)]
        self._others, self._read_others = [not r for r in raw], digest if in_full else _probed
        self._storages = [weakref.ref(t.untyped_storage()) for t in plain]
        self._headers = [list(map(read, plain)) for read in _HEADER]
        self._values = self._read(tensors, plain, rest)

    def _read(self, tensors: list[Tensor], plain: list[Tensor], rest: list[object]) -> object:
        others = list(compress(plain, self._others))
        rest = [*compress(tensors, self._digested), *rest]
        own = [read() for read in self._readers]
        return own, others and self._read_others(others), rest and digest(rest)

    def match(self, model: nn.Module) -> bool:
        tensors, rest = _state(model)
        if list(map(id, tensors)) != self.ids or list(map(type, tensors)) != self._types:
            return False
        plain = list(compress(tensors, self._versioned))
        try:
            storages = list(map(Tensor.untyped_storage, plain))  # held while they are read
            headers = [list(map(read, plain)) for read in _HEADER]
        except RuntimeError:  # a sparse or inference tensor has come to have an old one's `id`
            return False
        same = headers == self._headers and list(map(weakref.ref, storages)) == self._storages
        return same and self._read(tensors, plain, rest) == self._values


class _Versions:
    """Marks that read no values."""

    digests = False

    def __init__(self, model: nn.Module) -> None:
        self._marks = self.ids, self.references, self.versions, _ = self._read(model)

    @staticmethod
    def _read(model: nn.Module) -> tuple[list[int], list[Any], list[int], list[int]]:
        parameters = parameters_of(modules := modules_of(model))
        tensors = parameters + _saved_buffers(modules)
        places = [t.data_ptr() for t in parameters if t.layout == torch.strided]
        return [*map(id, tensors)], [*map(weakref.ref, tensors)], [*map(_VERSION, tensors)], places

    def match(self, model: nn.Module) -> bool:
        return self._read(model) == self._marks


class Watch:
    """Whether a model is as it was at `remember`, as far as that can be told cheaply.

    It sees tensors that are replaced, edited in place or stepped by an optimiser. An edit that
    bypasses the version counter, as through `.data`, it sees only if a probed entry changes.
    """

    def __init__(self, probes: bool = True, suspects: bool = True, in_full: bool = False) -> None:
        """Without `probes` it reads no values at all, for a model that is fastlin's own.

        Without `suspects` it ignores optimisers' steps, and so reports only certain changes.
        With `in_full` it probes every entry, and so misses no edit.
        """
        self._probes, self._suspects, self._in_full = probes, suspects, in_full
        self._marks: _Marks | _Versions | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy remembers nothing, since it goes with other tensors."""
        return Watch, (self._probes, self._suspects, self._in_full)

    def remember(self, model: nn.Module) -> bool:
        """Returns whether some of the state has no version counter, and so is read in full."""
        if self._suspects:
            _follow_optimizers()
            _watches.add(weakref.ref(self, _watches.discard))
        self._marks = _Marks(model, self._in_full) if self._probes else _Versions(model)
        return self._marks.digests

    def forget(self) -> None:
        self._marks = None

    def tensors_unchanged(self) -> bool:
        """Compare versions alone, for when torch has put stand-ins in the tensors' places."""
        if not isinstance(marks := self._marks, _Versions):
            return False
        held = zip((reference() for reference in marks.references), marks.versions, strict=True)
        return all(t is not None and t._version == version for t, version in held)

    def unchanged(self, model: nn.Module) -> bool:
        """Whether there is no sign of change. If there is, only a digest can tell for sure."""
        if self._probes and _compiled.stepped:
            _compiled.stepped = False
            for reference in _watches.copy():
                if (watch := reference()) and watch._probes:
                    watch.forget()
        if (marks := self._marks) is not None and marks.match(model):
            return True
        self.forget()
        return False
