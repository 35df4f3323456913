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

#: Every layout is confirmed at this many sizes of batch, lest the survey rest on a coincidence.
_SIZES_CONFIRMED = 3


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
        key = job, *(shape for op in tape.ops for shape in op.rule.out_shapes)
        rival, plan = self._plans.get(key) or (planner.streamed_seconds(tape, job), None)
        may_stream = "streamed" in planner.SCHEDULES and "streamed" not in self.failed
        limit = rival if may_stream else math.inf
        many = f"it is the cheaper for {job.outputs:,} outputs and {job.samples} samples"
        too_large = "rows and factors would not fit in memory"
        if plan is None and (least := planner.backward_seconds(tape, job)) >= limit:
            return too_large if least == math.inf and job.outputs <= job.samples else many

        unproven = plan is None and len(self._plans) < _SIZES_CONFIRMED and job.examples > 1
        sites = self._sites(tape, output, doubts, unproven)
        known = self._separation
        if not isinstance(known, Separation) or not sites:
            where = known if isinstance(known, str) else "the output"
            return f"examples depend on each other (seen at {where})"
        if key not in self._plans:
            self._plans[key] = rival, planner.plan(tape, known, sites, job)
        plan = self._plans[key][1]
        shared_work = sum(tape.ops[at].rule.work for at in known.shared)
        if may_stream and 2 * shared_work > sum(op.rule.work for op in tape.ops):
            return "examples depend on each other"
        if plan.seconds >= limit:
            return too_large if plan.seconds == math.inf else many
        return known, sites, plan

    def _sites(
        self, tape: Tape, output: Tensor, doubts: list[Tensor] | None, unproven: bool
    ) -> list[Site] | None:
        """This batch's sites: from the last survey if it still holds, or else from a new one."""
        known = self._separation
        if isinstance(known, str):
            return None
        if known is not None and (sites := known.sites(tape, len(output))):
            if not known.watched and not unproven:
                return sites
            holds = known.confirm(tape, sites, output, every=unproven)
            if doubts is not None:
                doubts.append(holds)
            if doubts is not None or holds:
                return sites
        found = survey(tape, output)
        if found != known:
            self._separation = found
            self._plans.clear()
            self.checked.clear()
        return None if isinstance(found, str) else found.sites(tape, len(output), fresh=True)
