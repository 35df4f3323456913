"""Runs one case with fastlin and with its rivals, and keeps their times only if they agree."""

import contextlib
import pickle
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..workloads import jobs
from ..workloads.cases import Case
from .agreement import Agreement, compare
from .environment import is_clean
from .isolation import OK, OUT_OF_MEMORY, SKIPPED, Isolator, Outcome

DISAGREES, UNCHECKED = "disagrees", "unchecked"
EAGER = ("fastlin", "usual", "expert")
COMPILED = ("usual-compiled", "expert-compiled")
SIDES = EAGER + COMPILED


@dataclass
class Progress:
    """What has been run of a case. It is kept on disk, so that sides can be run at other times.

    `job` has all that must be the same for them to be compared.
    """

    job: dict[str, Any]
    lr: float | None = None
    floor: dict[str, Any] | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    #: Each side's commit and date.
    origins: dict[str, dict[str, Any]] = field(default_factory=dict)


class Comparison:
    """The runs of one case, by side. Those in `folder` from the same job and machine are kept."""

    def __init__(
        self,
        case: Case,
        device: torch.device,
        isolator: Isolator,
        environment: dict[str, Any],
        folder: Path,
    ) -> None:
        self.case, self._device, self._isolator = case, device, isolator
        self._environment, self._path = environment, folder / f"{case.name}.pickle"
        machine = [environment[key] for key in ("cpu", "threads", "gpu")]
        job = asdict(case) | {"machine": machine, "torch": environment["versions"]["torch"]}
        self.progress = Progress(job, case.lr)
        with contextlib.suppress(OSError, pickle.UnpicklingError, AttributeError, EOFError):
            if (earlier := pickle.loads(self._path.read_bytes())).job == job:
                self.progress = earlier

    def is_done(self, side: str) -> bool:
        """Whether `side` has a time, from this commit or from any clean one."""
        if self._run(side) is None:
            return False
        commit = self.progress.origins[side]["commit"]
        return is_clean(commit) or commit == self._environment["commit"]

    def run(self, side: str, limit: float, compiler: str | None, chunk: int | None) -> None:
        self.progress.outcomes[side] = self._outcome(side, limit, compiler, chunk)
        self.progress.origins[side] = {key: self._environment[key] for key in ("commit", "date")}
        self.save()

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(pickle.dumps(self.progress))

    def _outcome(self, side: str, limit: float, compiler: str | None, chunk: int | None) -> Outcome:
        """A rival takes at most `chunk` samples or examples at once, and fewer until they fit."""
        rival, _, compiled = side.partition("-")
        if reason := jobs.reason_to_skip(self.case, rival, bool(compiled)):
            return Outcome(SKIPPED, reason)
        if self.progress.lr is None and self.case.kind != "predict":
            found = self._isolator.run(jobs.learning_rate, self.case, self._device, limit=limit)
            if found.status != OK:
                return found
            self.progress.lr = found.values[0]
        job = replace(self.case, lr=self.progress.lr), self._device
        if side == "fastlin":
            return self._isolator.run(jobs.fastlin_job, *job, limit=limit)
        if compiled and (eager := self._run(rival)):
            chunk = eager.figures["chunk"]
        whole = self.case.samples if rival == "usual" else self.case.batch
        chunk = min(chunk or whole, whole)
        while True:
            settings = rival, compiler if compiled else None, chunk
            outcome = self._isolator.run(jobs.rival_job, *job, *settings, limit=limit)
            if outcome.status != OUT_OF_MEMORY or chunk == 1:
                return outcome
            chunk //= 2

    def _run(self, side: str) -> jobs.Run | None:
        outcome = self.progress.outcomes.get(side)
        return outcome.values[0] if outcome and outcome.status == OK else None

    def compiled_by_promise(self) -> list[str]:
        """The compiled sides, with that of the faster eager rival first."""

        def eager_seconds(side: str) -> float:
            run = self._run(side.partition("-")[0])
            return (run and run.figures["job_seconds"]) or float("inf")

        return sorted(COMPILED, key=eager_seconds)

    def _agreement(self, ours: jobs.Run, theirs: jobs.Run) -> Agreement:
        """Compares the results of the rival's longest job."""
        case, size = self.case, max(theirs.ends)
        steps = {"step": size, "fit": size * case.count, "predict": 1}[case.kind]
        return compare(theirs.start, theirs.ends[size], ours.ends[size], steps, case.dtype)

    def record(self) -> dict[str, Any]:
        """The case's entry in the results. A side has figures only if another agrees with it."""
        ours, progress = self._run("fastlin"), self.progress
        runs = {side: run for side in SIDES[1:] if (run := self._run(side))}
        agreements = {side: self._agreement(ours, run) for side, run in runs.items() if ours}
        agreed = [side for side, agreement in agreements.items() if agreement.fault is None]
        sides: dict[str, dict[str, Any]] = {}
        for side in filter(progress.outcomes.__contains__, SIDES):
            if (outcome := progress.outcomes[side]).status != OK:
                sides[side] = {"status": outcome.status, "reason": outcome.reason}
            elif side in agreed or (side == "fastlin" and agreed):
                sides[side] = {"status": OK, **outcome.values[0].figures}
            elif side in agreements:
                sides[side] = {"status": DISAGREES, "reason": agreements[side].fault}
            else:
                sides[side] = {"status": UNCHECKED, "reason": "no other side confirms it"}
            if side in agreements:
                sides[side]["agreement"] = asdict(agreements[side])
            sides[side] |= progress.origins[side]
        return {
            "title": self.case.title,
            "case": asdict(self.case),
            "lr": progress.lr,
            "floor": progress.floor,
            "sides": sides,
            "environment": self._environment,
        }
