"""Saving a fit as it goes, and resuming it."""

import dataclasses
import time
from typing import Any

import torch
from torch import Tensor

from . import _files
from ._data import Batches
from ._errors import FastlinError
from ._solvers import Run

#: Seconds between checkpoints: at least this, and at least ten times as long as one takes.
INTERVAL = 30.0
_TENSORS = ("offsets", "carry", "slack", "extra")


class FileCheckpoint:
    """Made before the data is first read, since resuming rewinds the generators that shuffle it."""

    def __init__(self, path: _files.PathLike, job: dict[str, Any], batches: Batches) -> None:
        """`job` holds the settings that must be the same for a fit to be the same one."""
        self._path, self._batches = _files.check_writable(path), batches
        self._saved = _files.read(path, "checkpoint") if self._path.exists() else None
        _files.remove_unfinished(self._path)
        self._next = time.monotonic() + INTERVAL
        if self._saved:
            batches.rewind_generators(self._saved[0]["first pass"])
        self._first_pass = batches.generators()
        self._job = {**job, "data": batches.identity()}
        if self._saved and (
            changed := [k for k, v in self._job.items() if self._saved[0]["job"].get(k) != v]
        ):
            raise FastlinError(
                f"The checkpoint {path} is from a fit with different {', '.join(changed)}. Use the "
                "same ones to resume it, or another path to start afresh."
            )

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, run: Run) -> None:
        began = time.monotonic()
        names = (field.name for field in dataclasses.fields(run) if field.name not in _TENSORS)
        header = {
            "job": self._job,
            "run": {name: getattr(run, name) for name in names},
            "slack": [part.shape[1] for part in run.slack],
            "first pass": self._first_pass,
            "this pass": self._batches.place(),
        }
        tensors = {"offsets": run.offsets} | ({} if run.carry is None else {"carry": run.carry})
        tensors |= {"slack": torch.cat(run.slack, 1)} if run.slack else {}
        tensors |= {name: tensor.clone() for name, tensor in run.extra.items()}
        _files.write(self._path, "checkpoint", header, tensors)
        now = time.monotonic()
        self._next = now + (INTERVAL and max(INTERVAL, 10 * (now - began)))

    def restore(self, offsets: Tensor, solver: str) -> Run | None:
        if self._saved is None:
            return None
        (header, tensors), self._saved = self._saved, None
        if tensors["offsets"].shape != offsets.shape:
            raise FastlinError(
                f"The checkpoint {self._path} is from a fit of other parameters. Use the same "
                "model to resume it, or another path to start afresh."
            )
        run = Run(offsets.copy_(tensors.pop("offsets")), **header["run"])
        if run.solver != solver:
            raise FastlinError(
                f"The checkpoint {self._path} is from {run.solver}, but here fastlin chose "
                f"{solver}. Resume it with the memory that it had, or use another path."
            )
        if "carry" in tensors:
            run.carried().copy_(tensors.pop("carry"))
        if "slack" in tensors:
            parts = tensors.pop("slack").split(header["slack"], 1)
            run.slack = [part.to(offsets.device, copy=True).contiguous() for part in parts]
        run.extra = {name: t.to(offsets.device, copy=True) for name, t in tensors.items()}
        self._batches.resume(header["this pass"])
        return run
