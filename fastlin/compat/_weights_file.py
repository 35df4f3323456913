"""LinearSampling's weight files: {"info": settings, "training": {"0": entry, "1": entry, ...}}."""

import os
import pickle
import time
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .._operators import Store
from .._runtime.errors import warn
from .._runtime.files import PathLike, check_writable, replacing
from .._runtime.memory import available
from ._errors import Divergence, InvalidValue, MissingFile
from ._samples import is_network_digest

_CPU = torch.device("cpu")


class WeightsFile(AbstractContextManager["WeightsFile"]):
    """Every epoch's weights and metrics. The file is always whole, whatever stops the writing."""

    def __init__(self, path: PathLike, info: dict[str, Any]) -> None:
        self._path, self._info = check_writable(path), info
        self._store = Store(available(_CPU) // 8, _CPU)
        self._entries: list[tuple[Callable[[], Tensor] | None, dict[str, float]]] = []
        self._written, self._due = 0, 0.0

    def add(self, weights: Tensor, metrics: dict[str, float]) -> None:
        """Add an epoch. Each write holds them all, so writing is held to half of the time."""
        self._entries.append((self._store.keep(weights.T.cpu()), metrics))
        if time.monotonic() >= self._due:
            self._write()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if isinstance(error, Divergence):  # the metrics stay, but `last_weights` will refuse it
            self._info, self._written = {**self._info, "diverged": True}, 0
        try:
            if self._written < len(self._entries):
                self._write()
        finally:
            self._store.close()

    def _write(self) -> None:
        began = time.monotonic()
        with replacing(self._path, RuntimeError) as partial, open(partial, "wb") as file:
            training = {
                str(epoch): {"weights": load().T, **metrics}
                for epoch, (load, metrics) in enumerate(self._entries)
                if load is not None
            }
            torch.save({"info": self._info, "training": training}, file)
        self._written, self._due = len(self._entries), 2 * time.monotonic() - began


def last_weights(source: Any, network: nn.Module) -> Tensor:
    """The last epoch's (P, S) weights, on the CPU. They may be mapped from the file.

    `network` must match the file's digest of its weights, which LinearSampling's own files lack.
    """
    try:
        mapped = isinstance(source, str | os.PathLike) and zipfile.is_zipfile(source)
        contents = torch.load(source, _CPU, weights_only=True, mmap=mapped)
        weights = list(contents["training"].values())[-1]["weights"].detach()
        info, epochs = dict(contents.get("info", {})), len(contents["training"])
    except FileNotFoundError as error:
        raise MissingFile(f"There is no file {source}. Check the path.") from error
    except pickle.UnpicklingError as error:
        raise InvalidValue(
            f"{source} is damaged, or holds more than tensors and numbers, which is unsafe to "
            "load. Pass a file that train(save_weights=...) wrote."
        ) from error
    except (OSError, EOFError, RuntimeError, LookupError, TypeError, AttributeError) as error:
        raise InvalidValue(
            f"{source} is truncated or damaged, or was not written by train(save_weights=...) "
            f"({error!r}). Copy or save it again."
        ) from error
    if info.get("diverged"):
        raise InvalidValue(
            f"The descent that wrote {source} diverged. Train again with a lower lr."
        )
    if "network" in info and not is_network_digest(network, info["network"]):
        raise InvalidValue(
            f"{source} was trained around other weights than this network's. Load the network's "
            "own weights first, or train again."
        )
    if epochs < info.get("epochs", epochs):
        warn(
            f"{source} holds only {epochs} of {info['epochs']} epochs: its training was cut short."
        )
    if weights.ndim != 2 or not all(sample.isfinite().all() for sample in weights.T):
        raise InvalidValue(
            f"The weights in {source} are not a finite (P, S) matrix. If their descent diverged, "
            "train again with a lower lr."
        )
    assert isinstance(weights, Tensor)
    return weights
