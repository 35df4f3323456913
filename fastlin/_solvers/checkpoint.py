"""Saving a fit as it goes, and resuming it."""

import time
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from .._data import Batches
from .._forms import Scales
from .._likelihood import TaskLikelihood
from .._runtime import files
from .._runtime.checksum import checksum
from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from .._runtime.ranks import Ranks
from .scales import noise_sums
from .state import AnyJacobian, Residual, State, TaskJacobian

#: Seconds between checkpoints: at least this, and at least ten times as long as one takes.
INTERVAL = 30.0
_SUM, _LEGACY = "sums.", ("began in format 1", "checksums")
_IN_HEADER = (
    "solver scales start lr momentum epoch batch steps residuals squares count rows".split()
)


class Checkpoint:
    """A fit's file. It is opened before the data is first read, as it may replay a shuffle."""

    def __init__(
        self,
        path: files.PathLike,
        job: dict[str, Any],
        upgrade: Callable[[files.Json, files.Tensors], None],
        batches: Batches,
        ranks: Ranks,
    ) -> None:
        """`job` holds the settings that must be the same for a fit to be the same one.

        `upgrade` brings a file of an earlier format up to date.
        """
        self._path, _ = ranks.run_each(lambda: files.check_writable(path))
        self._ranks = ranks
        self._saved, found = ranks.run_each(
            lambda: files.read(path, "checkpoint") if self._path.exists() else None,
            lambda saved: saved and saved[0]["run"],
        )
        if any(other != found[0] for other in found):
            raise FastlinError(
                f"The ranks do not see the same checkpoint at {path}. Put it on a shared disk."
            )
        ranks.on_rank0(lambda: files.remove_unfinished(self._path))
        self._next = time.monotonic() + INTERVAL
        header = self._saved[0] if self._saved else {}
        if self._saved:
            upgrade(*self._saved)
        #: What `upgrade` has noted of a fit that an earlier release began. It is saved again.
        self.legacy = {key: header[key] for key in _LEGACY if header.get(key)}
        by = checksum if "checksums" in self.legacy else digest
        if batches.loader:
            batches.loader.digest = by
        self._first_pass = batches.loader and batches.loader.track(header.get("first pass"))
        self._job: dict[str, Any] = {}
        self.add_to_job({**job, "data": batches.identity(by)})

    def add_to_job(self, job: dict[str, Any]) -> None:
        """Take more settings, which must be those of any saved fit."""
        self._job |= job
        header = self._saved and self._saved[0]
        if changed := [k for k, v in job.items() if header and header["job"].get(k) != v]:
            raise FastlinError(
                f"The checkpoint {self._path} is from a fit with different {', '.join(changed)}. "
                "Use the same ones to resume it, or another path to start afresh."
            )

    def saved_run(self) -> dict[str, Any]:
        """Where the saved run stands, and whether it keeps "noise"; empty if there is none."""
        header = self._saved and self._saved[0]
        return header["run"] | {"noise": bool(header["slack"])} if header else {}

    def saved_sums(self) -> dict[str, Tensor]:
        """The `sums` of the saved state."""
        tensors = self._saved[1] if self._saved else {}
        return {k.removeprefix(_SUM): v for k, v in tensors.items() if k.startswith(_SUM)}

    def due(self) -> bool:
        return any(self._ranks.all_gather_object(time.monotonic() >= self._next))

    def save(self, state: State, J: AnyJacobian) -> None:
        began, shard, loader = time.monotonic(), state.shard, J.batches.loader
        header: dict[str, Any] = {
            "job": self._job,
            "run": {name: getattr(state, name) for name in _IN_HEADER},
            "slack": [part.shape[1] for part in state.noise],
            **self.legacy,
            "first pass": self._first_pass,
            "this pass": loader and loader.position(None if J.cache else state.batch or None),
        }
        if isinstance(J.likelihood, TaskLikelihood):
            header["variance head"] = noise_sums(cast(TaskJacobian, J))
        tensors = {"offsets": shard.whole(state.offsets, J.n_params)}
        if state.velocity is not None:
            tensors["carry"] = shard.whole(state.velocity, J.n_params)
        if state.noise:
            tensors["slack"] = shard.whole(torch.cat(state.noise, 1), None)
        for name, tensor in state.extra.items():
            tensors[name] = shard.whole(tensor, J.n_params, samples=False)
        tensors |= {_SUM + name: tensor for name, tensor in state.sums.items()}
        state.sums = {}
        self._ranks.on_rank0(lambda: files.write(self._path, "checkpoint", header, tensors))
        now = time.monotonic()
        self._next = now + (INTERVAL and max(INTERVAL, 10 * (now - began)))

    def restore(self, solver: str, offsets: Tensor, J: AnyJacobian) -> State | None:
        """The saved state, if there is one, with its offsets written into `offsets`."""
        if self._saved is None:
            return None
        (header, tensors), self._saved, shard = self._saved, None, J.shard
        if (saved := header["run"]["solver"]) != solver:
            raise FastlinError(
                f"The checkpoint {self._path} is from {saved}, but here fastlin chose {solver}. "
                "Resume it with the memory that it had, or use another path."
            )
        tensors = {name: t for name, t in tensors.items() if not name.startswith(_SUM)}
        if tensors["offsets"].shape != (shard.samples, J.n_params if offsets.numel() else 0):
            raise FastlinError(
                f"The checkpoint {self._path} is from a fit of other parameters. Use the same "
                "model to resume it, or another path to start afresh."
            )
        offsets.copy_(shard.part(tensors.pop("offsets")))
        state = State(offsets=offsets, shard=shard, **header["run"])
        state.scales, state.start = Scales(*state.scales), Residual(*state.start)
        if "carry" in tensors:
            state.ensure_velocity().copy_(shard.part(tensors.pop("carry")))
        if "slack" in tensors:
            parts = shard.part(tensors.pop("slack"), columns=False).split(header["slack"], 1)
            state.noise = [part.to(offsets.device, copy=True).contiguous() for part in parts]
        for name, tensor in tensors.items():
            state.extra[name] = shard.part(tensor, samples=False).to(offsets.device, copy=True)
        if isinstance(J.likelihood, TaskLikelihood):
            for number, sums in header.get("variance head", {}).items():
                J.tally.noise_sums[int(number)] = torch.tensor(sums, dtype=torch.float64)
        J.batches.seek(header["this pass"])
        return state
