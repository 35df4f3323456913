"""The schedules that run on a tape, tried from the cheapest, for one path through the model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._memory import require
from .._tape import Separation, Site, Tape, survey
from . import planner
from .features import as_features
from .planner import Job, Plan
from .rows import RowBuffer, Rows
from .separated import separated
from .streamed import Streamed, sweep_bytes
from .term import Term


class Built(NamedTuple):
    """A Jacobian's parts, why they were chosen, and what the self-check knows them by."""

    rows: Rows | None
    terms: list[Term]
    reason: str
    variant: object = None


class Path:
    """What is known about the tapes of one signature."""

    def __init__(self) -> None:
        self.failed: set[str] = set()
        self.checked: set[tuple[str, object]] = set()
        self._separation: Separation | str | None = None
        self._plans: dict[object, tuple[float, Plan]] = {}
        self._streamed_because = "the faster schedules failed"

    def schedules(self) -> Iterator[str]:
        """Those still worth trying. `build` declines the ones that do not suit a batch."""
        allowed = set(planner.SCHEDULES)
        if allowed & {"rows", "factored"}:
            allowed.add("separated")
        # Streaming needs every step's tangent, and may fail where a dearer separation would not.
        for name in ("features", "separated", "streamed", "separated"):
            if name in allowed and name not in self.failed:
                yield name

    def build(
        self,
        name: str,
        tape: Tape,
        output: Tensor,
        job: Job,
        buffer: RowBuffer,
        doubts: list[Tensor] | None,
    ) -> Built | None:
        """Layouts that need confirming are confirmed at once, or else noted in `doubts`."""
        if name == "features":
            if (features := as_features(tape, output)) is None:
                return None
            reason = "the parameters are one linear layer's"
            return Built(None, [features], reason, features.positions)
        if name == "streamed":
            require(
                sweep_bytes(tape),
                job.room,
                "A sweep of one sample",
                "Use a smaller batch, or raise `memory`",
            )
            return Built(None, [Streamed(tape, job.room)], self._streamed_because)
        chosen = self._separate(tape, output, job, doubts)
        if isinstance(chosen, str):
            self._streamed_because = chosen
            return None
        rows, terms = separated(tape, *chosen, output, buffer)
        return Built(rows, terms, "examples are independent and outputs few", chosen[2].rows)

    def _separate(
        self, tape: Tape, output: Tensor, job: Job, doubts: list[Tensor] | None
    ) -> tuple[Separation, list[Site], Plan] | str:
        """How to separate the examples, or why they are better streamed."""
        key = job, *(op.rule.shape for op in tape.ops)
        rival, plan = self._plans.get(key) or (planner.streamed_seconds(tape, job), None)
        limit = (
            math.inf if "streamed" in self.failed or "streamed" not in planner.SCHEDULES else rival
        )
        many = f"it is the cheaper for {job.outputs:,} outputs and {job.samples} samples"
        too_large = "rows and factors would not fit in memory"
        if plan is None and (least := planner.backward_seconds(tape, job)) >= limit:
            return too_large if least == math.inf and job.outputs <= job.samples else many

        known, sites = self._separation, None
        if (
            isinstance(known, Separation)
            and (sites := known.sites(tape, job.examples))
            and known.watched
        ):
            holds = known.confirm(tape, sites, output)
            if doubts is not None:
                doubts.append(holds)
            elif not holds:
                sites = None
        if not sites and not isinstance(known, str):
            known = survey(tape, output)
            if known != self._separation:
                self._separation, plan = known, None
                self._plans.clear()
                self.checked.clear()
            sites = (
                known.sites(tape, job.examples, fresh=True)
                if isinstance(known, Separation)
                else None
            )
        if not isinstance(known, Separation) or not sites:
            where = known if isinstance(known, str) else "the output"
            return f"examples depend on each other (seen at {where})"

        plan = plan or planner.plan(tape, known, sites, job)
        self._plans[key] = rival, plan
        coupled = 2 * sum(tape.ops[at].rule.work for at in known.shared) > sum(
            op.rule.work for op in tape.ops
        )
        if coupled and limit < math.inf:
            return "examples depend on each other"
        if plan.seconds >= limit:
            return too_large if plan.seconds == math.inf else many
        return known, sites, plan
