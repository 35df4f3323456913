"""LinearSampling's weight files: {"info": settings, "training": {"0": entry, "1": entry, ...}}.

After a sketched descent, an entry has "coordinates" (k, S) in place of "weights" (P, S), and the
settings describe the sketch.
"""

import json
import os
import pickle
import time
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .._data import is_finite
from .._forms import Hashed
from .._operators import Store
from .._runtime.errors import warn
from .._runtime.files import PathLike, check_writable, replacing
from .._runtime.memory import available
from ._errors import Divergence, InvalidValue, MissingFile
from ._sampler import Offsets
from ._samples import is_network_digest

_CPU = torch.device("cpu")
_DAMAGE = OSError, EOFError, RuntimeError, LookupError, TypeError, AttributeError, ValueError
_OTHER_FILE = "If posterior.save wrote it, pass it to fastlin.load."


class WeightsFile(AbstractContextManager["WeightsFile"]):
    """Every epoch's weights and metrics. The file is always whole, whatever stops the writing."""

    def __init__(self, path: PathLike, info: dict[str, Any]) -> None:
        self._path, self._info = check_writable(path), info
        self._store = Store(available(_CPU) // 8, _CPU)
        self._entries: list[tuple[Callable[[], Tensor] | None, dict[str, float]]] = []
        self._written, self._due, self._key = 0, 0.0, "weights"

    def add(self, weights: Tensor, metrics: dict[str, float]) -> None:
        """Add an epoch. Each write holds them all, so writing is held to half of the time."""
        self._entries.append((self._store.keep(weights.T.cpu()), metrics))
        if time.monotonic() >= self._due:
            self._write()

    def add_sketched(self, offsets: Offsets, metrics: dict[str, float]) -> None:
        """As `add`, for the coordinates of a sketch."""
        assert offsets.sketch is not None
        self._info["sketch"] = json.dumps([offsets.names, offsets.sketch.state_dict()[0]])
        self._key = "coordinates"
        self.add(offsets.values.T, metrics)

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
                str(epoch): {self._key: load().T, **metrics}
                for epoch, (load, metrics) in enumerate(self._entries)
                if load is not None
            }
            torch.save({"info": self._info, "training": training}, file)
        self._written, self._due = len(self._entries), 2 * time.monotonic() - began


def last_weights(source: Any, network: nn.Module) -> Tensor | Offsets:
    """The last epoch's (P, S) weights or sketched offsets, on the CPU. They may be memory-mapped.

    `network` must match the file's digest of its weights, which LinearSampling's own files lack.
    """
    try:
        mapped = isinstance(source, str | os.PathLike) and zipfile.is_zipfile(source)
        contents = torch.load(source, _CPU, weights_only=True, mmap=mapped)
        info, epochs = dict(contents.get("info", {})), len(contents["training"])
        entry, sketched = list(contents["training"].values())[-1], None
        weights = entry["coordinates" if "sketch" in info else "weights"].detach()
        if "sketch" in info:
            names, described = json.loads(info["sketch"])
            sketched = Offsets(weights.T, list(names), _sketch(described, len(weights)))
    except FileNotFoundError as error:
        raise MissingFile(f"There is no file {source}. Check the path.") from error
    except pickle.UnpicklingError as error:
        raise InvalidValue(
            f"{source} cannot be read here. {_OTHER_FILE} Otherwise it is damaged, or holds more "
            "than tensors and numbers, which is unsafe to load. Pass a file that "
            "train(save_weights=...) wrote."
        ) from error
    except _DAMAGE as error:
        raise InvalidValue(
            f"{source} cannot be read here ({error!r}). {_OTHER_FILE} Otherwise it was not "
            "written by train(save_weights=...), or is truncated or damaged: copy or save it again."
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
    if weights.ndim != 2 or not all(map(is_finite, weights.T)):
        raise InvalidValue(
            f"The weights in {source} are not a finite (P, S) matrix. If their descent diverged, "
            "train again with a lower lr."
        )
    assert isinstance(weights, Tensor)
    return sketched or weights


def _sketch(described: Any, size: int) -> Hashed:
    sketch = Hashed.from_state_dict(described, {}, lambda tensor: tensor)
    if (sketch.size, sketch.n_params) != (size, sketch.matrix.n_params):
        raise ValueError("the sketch does not fit the coordinates")
    return sketch
