"""Saving a fit as it goes, and resuming it."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _files
from ._data import Batches
from ._errors import FastlinError
from ._jacobian import Problem
from ._ranks import Team
from ._solvers import Run

#: Seconds between checkpoints: at least this, and at least ten times as long as one takes.
INTERVAL = 30.0
_NOT_JSON = ("shard", "offsets", "carry", "slack", "extra")


class FileCheckpoint:
    """Made before the data is first read, since resuming rewinds the generators that shuffle it."""

    def __init__(
        self, path: _files.PathLike, job: dict[str, Any], batches: Batches, team: Team
    ) -> None:
        """`job` holds the settings that must be the same for a fit to be the same one."""
        self._path, _ = team.attempt(lambda: _files.check_writable(path))
        self._batches, self._team, self._width = batches, team, 0
        #: Whether the steps read the data, and not a cache of it.
        self._reading: Callable[[], bool] = lambda: False
        self._saved, found = team.attempt(
            lambda: _files.read(path, "checkpoint") if self._path.exists() else None,
            lambda saved: saved and saved[0]["run"],
        )
        if any(other != found[0] for other in found):
            raise FastlinError(
                f"The ranks do not see the same checkpoint at {path}. Put it on a shared disk."
            )
        team.lead(lambda: _files.remove_unfinished(self._path))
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
        return any(self._team.tell(time.monotonic() >= self._next))

    def save(self, run: Run) -> None:
        began, shard, width = time.monotonic(), run.shard, self._width
        names = (field.name for field in dataclasses.fields(run) if field.name not in _NOT_JSON)
        header = {
            "job": self._job,
            "run": {name: getattr(run, name) for name in names},
            "slack": [part.shape[1] for part in run.slack],
            "first pass": self._first_pass,
            "this pass": self._batches.place(run.batch if run.batch and self._reading() else None),
        }
        tensors = {"offsets": shard.whole(run.offsets, width)}
        if run.carry is not None:
            tensors["carry"] = shard.whole(run.carry, width)
        if run.slack:
            tensors["slack"] = shard.whole(torch.cat(run.slack, 1), None)
        for name, tensor in run.extra.items():
            tensors[name] = shard.whole(tensor.clone(), width, samples=False)
        self._team.lead(lambda: _files.write(self._path, "checkpoint", header, tensors))
        now = time.monotonic()
        self._next = now + (INTERVAL and max(INTERVAL, 10 * (now - began)))

    def restore(self, offsets: Tensor, solver: str, problem: Problem) -> Run | None:
        shard, self._width = problem.shard, problem.width
        self._reading = lambda: problem.cache is None
        if self._saved is None:
            return None
        (header, tensors), self._saved = self._saved, None
        if tensors["offsets"].shape != (shard.samples, problem.width):
            raise FastlinError(
                f"The checkpoint {self._path} is from a fit of other parameters. Use the same "
                "model to resume it, or another path to start afresh."
            )
        run = Run(offsets.copy_(shard.part(tensors.pop("offsets"))), shard=shard, **header["run"])
        if run.solver != solver:
            raise FastlinError(
                f"The checkpoint {self._path} is from {run.solver}, but here fastlin chose "
                f"{solver}. Resume it with the memory that it had, or use another path."
            )
        if "carry" in tensors:
            run.carried().copy_(shard.part(tensors.pop("carry")))
        if "slack" in tensors:
            parts = shard.part(tensors.pop("slack"), columns=False).split(header["slack"], 1)
            run.slack = [part.to(offsets.device, copy=True).contiguous() for part in parts]
        for name, tensor in tensors.items():
            run.extra[name] = shard.part(tensor, samples=False).to(offsets.device, copy=True)
        self._batches.resume(header["this pass"])
        return run
