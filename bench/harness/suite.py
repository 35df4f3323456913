"""Runs a suite: its stages, then its cases, saving the results after each side."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..workloads import guarding
from ..workloads.cases import Case
from ..workloads.defaults import NETWORKS, language_job, sketch_job
from ..workloads.kernels import check_kernels, run_kernels
from ..workloads.sketched import IMDB, IMDB_WIDTH, sketched_job
from . import results, roofline
from .comparison import COMPILED, DISAGREES, EAGER, Comparison
from .environment import collect_environment
from .gpu_tests import missing_packages, run_gpu_tests
from .isolation import FAILED, OK, OUT_OF_MEMORY, OUT_OF_TIME, Isolator, Job

#: Seconds for each stage of the GPU suite.
_LIMITS = {"tests": 150, "sanitizer": 120, "kernels": 75, "sketch": 45, "language model": 30}
_LIMITS |= {"kernel checks": 75, "guard": 45, "sketched rows": 60}
_GUARDED = guarding.CASES["gpt2"], guarding.PARAMS


@dataclass(frozen=True)
class Plan:
    """A run's settings. `limit` bounds one side of a case and `budget` the run, in seconds."""

    cases: list[Case]
    sides: tuple[str, ...]
    device: torch.device
    output: Path
    resume: bool
    gpu_stages: bool
    sanitize: bool
    small: bool
    compiler: str
    chunk: int | None
    limit: float
    budget: float


class Suite:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        preload = [__name__, "torch._dynamo"]
        if any(case.architecture == "gpt2" for case in plan.cases):
            preload.append("transformers.models.gpt2.modeling_gpt2")
        self._isolator = Isolator(preload, plan.budget)
        self.results: dict[str, Any] = {"small": plan.small, "stages": {}, "cases": {}}
        if plan.resume and plan.output.exists():
            self.results["stages"] = results.read(plan.output)["stages"]

    def run(self, show: Callable[[dict[str, Any]], None]) -> None:
        """Runs everything. Compiling is slow, so it comes last, for the faster rivals first.

        The GPU suite calls `show` with its results as soon as they have its headline.
        """
        plan = self._plan
        self._record_environment()
        folder = plan.output.with_name(f".{plan.output.stem}_cache")
        context = plan.device, self._isolator, self.results["environment"], folder
        comparisons = [Comparison(case, *context) for case in plan.cases]
        if plan.gpu_stages:
            self._headline(comparisons[0])
            show(self.results)
            self._later_stages()
        else:
            self._stage("peak", roofline.measure_peak)
        for comparison in comparisons[1:] if plan.gpu_stages else comparisons:
            self._eager(comparison)
        # In the GPU suite, a compilation may take all the time that is left.
        limit = plan.budget if plan.gpu_stages else plan.limit
        for place in range(len(COMPILED)):
            for comparison in comparisons[:1] if plan.small else comparisons:
                self._side(comparison, comparison.compiled_by_promise()[place], limit)

    @property
    def passed(self) -> bool:
        """False after a failure or a disagreement, or if a stage or every case ran out of time.

        torch.compile's failures are only recorded.
        """
        stages, cases = self.results["stages"], self.results["cases"].values()
        ours = {r["sides"]["fastlin"]["status"] for r in cases if "fastlin" in r["sides"]}
        if OUT_OF_MEMORY in ours or (OUT_OF_TIME in ours and OK not in ours):
            return False
        if any(stage["status"] in (OUT_OF_TIME, OUT_OF_MEMORY) for stage in stages.values()):
            return False
        parts = [*stages.values(), *stages.get("kernels", {}).get("values", ())]
        for record in cases:
            for name, side in record["sides"].items():
                if name not in COMPILED or side["status"] == DISAGREES:
                    parts.append(side)
        return all(part["status"] not in (FAILED, DISAGREES) for part in parts)

    def _record_environment(self) -> None:
        outcome = self._isolator.run(collect_environment, self._plan.device, limit=120)
        if outcome.status == FAILED:  # an import may have started CUDA, which forks cannot use
            self._isolator.stop_forking()
            outcome = self._isolator.run(collect_environment, self._plan.device, limit=120)
        if outcome.status != OK:
            raise SystemExit(f"cannot run on {self._plan.device}: {outcome.reason}")
        self.results["environment"] = outcome.values[0]

    def _headline(self, first: Comparison) -> None:
        """What matters most, in case the card is soon gone. `first` times torch.func's step."""
        device, small, network = self._plan.device, self._plan.small, NETWORKS["gpt2"]
        if absent := missing_packages():
            print(f"The tests will fail without: {absent}", file=sys.stderr, flush=True)
        self._stage("kernel checks", check_kernels, device)
        self._stage("sketch", sketch_job, network.shrunk() if small else network, device, small)
        self._stage("guard", guarding.cost_job, *_GUARDED, device, small)
        case, width = (IMDB.shrunk(), 256) if small else (IMDB, IMDB_WIDTH)
        self._stage("sketched rows", sketched_job, case, width, device)
        self._eager(first)

    def _later_stages(self) -> None:
        device, small = self._plan.device, self._plan.small
        self._stage("tests", run_gpu_tests, False)
        if self._plan.sanitize:
            self._stage("sanitizer", run_gpu_tests, True)
        self._stage("kernels", run_kernels, device, small)
        self._stage("language model", language_job, device, small)

    def _eager(self, comparison: Comparison) -> None:
        self._find_floor(comparison)
        for side in EAGER:
            self._side(comparison, side, self._plan.limit)

    def _stage(self, name: str, job: Job, *args: Any) -> None:
        plan, stages = self._plan, self.results["stages"]
        if stages.get(name, {}).get("status") == OK:
            return
        _announce(name)
        limit = plan.budget if plan.small else _LIMITS.get(name, plan.limit)
        stages[name] = asdict(self._isolator.run(job, *args, limit=limit))
        results.add(plan.output, self.results)

    def _find_floor(self, comparison: Comparison) -> None:
        case, peak = comparison.case, self.results["stages"].get("peak", {}).get("values")
        applies = case.kind != "fit" and case.dtype == "float32" and not case.lengths_vary
        if peak and applies and self._plan.device.type == "cpu" and not comparison.progress.floor:
            outcome = self._isolator.run(roofline.count_case, case, limit=self._plan.limit)
            if outcome.status == OK:
                comparison.progress.floor = roofline.floor(case, outcome.values[0], peak[0])

    def _side(self, comparison: Comparison, side: str, limit: float) -> None:
        """Runs a side if it is wanted, and saves the case. A spent budget replaces no result."""
        plan, name = self._plan, comparison.case.name
        if side not in plan.sides:
            return
        spent = self._isolator.seconds_left <= 0
        if not (comparison.is_done(side) and (plan.resume or spent)):
            _announce(f"{name}, {side}")
            comparison.run(side, limit, plan.compiler, plan.chunk)
        self.results["cases"][name] = comparison.record()
        results.add(plan.output, self.results)


def _announce(what: str) -> None:
    print(f"running {what}", file=sys.stderr, flush=True)
