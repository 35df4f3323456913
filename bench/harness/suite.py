"""Runs a suite: its stages, then its cases, saving the results after each."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..workloads.cases import Case
from ..workloads.kernels import run_kernels
from . import results
from .comparison import DISAGREES, Comparison
from .environment import collect_environment
from .gpu_tests import run_gpu_tests
from .isolation import FAILED, OK, OUT_OF_MEMORY, OUT_OF_TIME, Isolator, Job
from .roofline import count_case, estimate, measure_rates

#: Seconds for each stage of the GPU suite, which leaves over half its budget for the cases.
_TEST_LIMIT, _SANITIZER_LIMIT, _KERNEL_LIMIT = 150, 120, 75


@dataclass(frozen=True)
class Plan:
    """A run's settings. `limit` bounds one side of a case and `budget` the run, in seconds."""

    cases: list[Case]
    device: torch.device
    output: Path
    gpu_stages: bool
    sanitize: bool
    small: bool
    compiler: str | None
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
        self._floors: dict[str, dict[str, Any]] = {}

    def run(self) -> None:
        """Runs everything. Compiling is slow, so the compiled baselines come last."""
        plan = self._plan
        self._record_environment()
        if plan.gpu_stages:
            self._stage(
                "tests", run_gpu_tests, False, limit=plan.budget if plan.small else _TEST_LIMIT
            )
            if plan.sanitize:
                self._stage("sanitizer", run_gpu_tests, True, limit=_SANITIZER_LIMIT)
            self._stage("kernels", run_kernels, plan.device, plan.small, limit=_KERNEL_LIMIT)
        else:
            self._stage("rates", measure_rates, plan.device, plan.small, limit=plan.limit)
        comparisons = [Comparison(c, plan.device, self._isolator, plan.limit) for c in plan.cases]
        for comparison in comparisons:
            _announce(comparison.case.name)
            comparison.run_fastlin()
            comparison.run_torch_func(None, plan.chunk)
            if comparison.outcomes["fastlin"].status == OK:
                self._estimate_floor(comparison.case)
            self._record(comparison)
        if plan.compiler is not None:
            for comparison in comparisons[:1] if plan.small else comparisons:
                _announce(f"{comparison.case.name}, compiled")
                # Under a budget, a compilation may take all that is left.
                limit = plan.budget if plan.gpu_stages else plan.limit
                comparison.run_torch_func(plan.compiler, plan.chunk, limit)
                self._record(comparison)

    @property
    def passed(self) -> bool:
        """False after a failure or a disagreement, or if a stage or every case ran out of time.

        torch.compile's failures are only recorded.
        """
        stages = self.results["stages"]
        ours = {record["sides"]["fastlin"]["status"] for record in self.results["cases"].values()}
        if OUT_OF_TIME in ours and OK not in ours:
            return False
        if any(stage["status"] in (OUT_OF_TIME, OUT_OF_MEMORY) for stage in stages.values()):
            return False
        parts = [*stages.values(), *stages.get("kernels", {}).get("values", ())]
        for record in self.results["cases"].values():
            if record["sides"]["fastlin"]["status"] == OUT_OF_MEMORY:
                return False
            for name, side in record["sides"].items():
                if name != "compiled" or side["status"] == DISAGREES:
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

    def _stage(self, name: str, job: Job, *args: Any, limit: float) -> None:
        _announce(name)
        self.results["stages"][name] = asdict(self._isolator.run(job, *args, limit=limit))
        self._save()

    def _estimate_floor(self, case: Case) -> None:
        rates = self.results["stages"].get("rates", {}).get("values")
        if rates and case.timed != "fit" and case.shapes == 1:
            outcome = self._isolator.run(count_case, case, limit=self._plan.limit)
            if outcome.status == OK:
                self._floors[case.name] = estimate(case, outcome.values[0], rates[0])

    def _record(self, comparison: Comparison) -> None:
        """Saves a case with its own environment, since a file may gather several runs."""
        name = comparison.case.name
        context = {"floor": self._floors.get(name), "environment": self.results["environment"]}
        self.results["cases"][name] = comparison.record() | context
        self._save()

    def _save(self) -> None:
        results.add(self._plan.output, self.results)


def _announce(what: str) -> None:
    print(f"running {what}", file=sys.stderr, flush=True)
