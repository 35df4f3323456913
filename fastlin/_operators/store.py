"""Keeping tensors for later epochs: in memory up to a budget, and in a temporary file past it."""

import io
import pickle
import tempfile
from collections.abc import Callable
from typing import IO, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._runtime.errors import FastlinError

T = TypeVar("T")


class Store:
    """Holds objects whose tensors stay in memory up to `budget` bytes, and on disk after that."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.budget, self.device = budget, device
        self.resident = self.spilled = 0
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def keep(self, value: T) -> Callable[[], T] | None:
        """A function that gives `value` back, or None if it holds a graph and does not fit."""
        tensors: list[Tensor] = []

        class Splitter(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, Tensor):
                    return None
                tensors.append(part)
                return len(tensors) - 1

        # Pickling only parts an object from its tensors. These bytes never leave the process.
        skeleton = io.BytesIO()
        try:
            Splitter(skeleton).dump(value)
        except (TypeError, RuntimeError, AttributeError, pickle.PicklingError):
            self.resident += getattr(value, "nbytes", 0)
            return (lambda: value) if self.resident <= self.budget else None
        size = sum(tensor.nbytes for tensor in tensors)
        fits = self.resident + size <= self.budget
        self.resident += size if fits else 0
        loaders = [self._resident(t) if fits or not t.ndim else self._spill(t) for t in tensors]

        class Reader(pickle.Unpickler):
            def persistent_load(self, index: int) -> Tensor:
                return loaders[index]()

        def load() -> T:
            return Reader(io.BytesIO(skeleton.getvalue())).load()

        tensors.clear()
        if not fits:
            return load
        kept = load()
        return lambda: kept

    @staticmethod
    def _resident(tensor: Tensor) -> Callable[[], Tensor]:
        """Keep `tensor` in memory. A view is copied: its base may be large, or be overwritten."""
        own = (
            tensor
            if tensor._base is None and tensor.untyped_storage().nbytes() <= tensor.nbytes
            else tensor.clone()
        )
        return lambda: own

    def _spill(self, tensor: Tensor) -> Callable[[], Tensor]:
        if not tensor.numel():
            return self._resident(tensor)
        shape, dtype, size = tensor.shape, tensor.dtype, tensor.nbytes
        offset = self.spilled + -self.spilled % 64
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="fastlin-")
            self._file.seek(offset)
            self._file.write(tensor.contiguous().flatten().cpu().view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise FastlinError(
                "Features past the memory budget could not be written to a temporary file: "
                f"{error}. Point TMPDIR at a larger disk, or raise `memory`."
            ) from error
        self.spilled = offset + size
        file = self._file

        def load() -> Tensor:  # mapped only while in use, so the pages do not stay resident
            raw = torch.from_numpy(np.memmap(file, np.uint8, "r+", offset, (size,)))
            return raw.view(dtype).view(shape).to(self.device)

        return load
