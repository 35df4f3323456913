"""Runs one case with fastlin and with the baseline, and keeps their times only if they agree."""

from dataclasses import asdict
from typing import Any

import torch

from ..workloads.cases import Case
from ..workloads.jobs import FASTLIN_JOBS, TORCH_FUNC_JOBS, Run, autograd_projection
from .agreement import Agreement, compare
from .isolation import OK, OUT_OF_MEMORY, Isolator, Outcome

DISAGREES, UNCHECKED = "disagrees", "unchecked"


class Comparison:
    """The runs of one case, by side: "fastlin", "eager", "compiled" or "reference".

    fastlin runs first, since its learning rate serves the others. torch.func has no Projection, so
    there the "reference" side checks fastlin's with plain autograd, and is not timed.
    """

    def __init__(self, case: Case, device: torch.device, isolator: Isolator, limit: float) -> None:
        self.case, self._device, self._isolator, self._limit = case, device, isolator, limit
        self.outcomes: dict[str, Outcome] = {}

    def run_fastlin(self) -> None:
        job = FASTLIN_JOBS[self.case.kind], self.case, self._device
        self.outcomes["fastlin"] = self._isolator.run(*job, limit=self._limit)

    def run_torch_func(self, compiler: str | None, chunk: int | None, limit: float = 0) -> None:
        """Runs the baseline on `chunk` samples at once, or on all, and on fewer until they fit."""
        if (ours := self._run("fastlin")) is None:
            return
        if self.case.kind == "projection":
            if compiler is None:
                check = autograd_projection, self.case, self._device
                self.outcomes["reference"] = self._isolator.run(*check, limit=self._limit)
            return
        samples = self.case.samples
        if eager := self._run("eager"):
            chunk = eager.figures["chunk"]
        chunk = min(chunk or samples, samples)
        while True:
            job = TORCH_FUNC_JOBS[self.case.kind], self.case, self._device, ours.lr, chunk, compiler
            outcome = self._isolator.run(*job, limit=limit or self._limit)
            if outcome.status != OUT_OF_MEMORY or chunk == 1:
                break
            chunk = next(n for n in range(chunk // 2, 0, -1) if samples % n == 0)
        self.outcomes["eager" if compiler is None else "compiled"] = outcome

    def _run(self, side: str) -> Run | None:
        outcome = self.outcomes.get(side)
        return outcome.values[0] if outcome and outcome.status == OK else None

    def _agreements(self) -> dict[str, Agreement]:
        ours, found = self._run("fastlin"), {}
        for side in ("eager", "compiled", "reference"):
            if ours and (run := self._run(side)) and run.start:
                checked = run.figures.get("checked_samples")
                got = {name: end[:checked] for name, end in ours.end.items()}
                found[side] = compare(run.start, run.end, got, run.steps, self.case.dtype)
        return found

    def record(self) -> dict[str, Any]:
        """The case's entry in the results. A side has figures only if another agrees with it."""
        agreements = self._agreements()
        agreed = [side for side, agreement in agreements.items() if agreement.fault is None]
        sides: dict[str, dict[str, Any]] = {}
        for side, outcome in self.outcomes.items():
            if outcome.status != OK:
                sides[side] = {"status": outcome.status, "reason": outcome.reason}
            elif side in agreed or (side == "fastlin" and agreed):
                sides[side] = {"status": OK, **outcome.values[0].figures}
            elif side in agreements:
                sides[side] = {"status": DISAGREES, "reason": agreements[side].fault}
            else:
                sides[side] = {"status": UNCHECKED, "reason": "no other side confirms it"}
            if side in agreements:
                sides[side]["agreement"] = asdict(agreements[side])
        timed = [side for side in agreed if side != "reference"]
        fastest = min(timed, key=lambda side: sides[side]["seconds"], default=None)
        ours = self._run("fastlin")
        return {
            "title": self.case.title,
            "case": asdict(self.case),
            "timed": self.case.timed,
            "lr": ours and ours.lr,
            "sides": sides,
            "baseline": fastest,
            "speed_up": fastest and sides[fastest]["seconds"] / sides["fastlin"]["seconds"],
        }
