"""Trying the schedules that run on a tape, from the cheapest, for one path through the model."""

import math
from collections.abc import Iterator

from torch import Tensor

from .._jacobian import Jacobian, OutputInfo
from .._jacobian.head_reading import Resamplings, as_features, stacked_features
from .._jacobian.rows import RowBuffer
from .._jacobian.separated import separated
from .._jacobian.sketched import Sketcher
from .._jacobian.streamed import Streamed, sweep_bytes
from .._runtime.memory import require
from .._runtime.scratch import fits
from .._tape import MOST_SIZES, Separation, Site, Tape, survey
from .._tape.rules.indexing import IndexPut, OtherScatter, ScatterAdd, SegmentReduce
from . import layers
from .cost import Workload
from .grouping import Grouping
from .layers import Extent, Plan

#: Every layout is confirmed at this many sizes of batch, lest the survey rest on a coincidence.
_SIZES_CONFIRMED = 3
_DEPENDENT = "examples depend on each other"


def _pools(tape: Tape, known: Separation) -> bool:
    """Whether values that the survey took for shared are added up by index, as a graph's are."""
    steps = [tape.ops[at] for at in known.shared]
    steps += [tape.ops[at].keeping(slots) for at, slots in known.slots.items()]
    pooling = IndexPut | ScatterAdd | OtherScatter | SegmentReduce
    adding = (op for op in steps if isinstance(op.rule, pooling))
    return any(isinstance(op.inputs[-1], int) for op in adding)


class PlanCache:
    """What is known about one path through the model: its plans, and how its checks have gone."""

    def __init__(self, info: OutputInfo, of_linear: bool = False, named: bool = False) -> None:
        """`of_linear` says that a chosen bias is an `nn.Linear`'s, whichever step adds it.

        `named` says that the output is several, joined.
        """
        self._of_linear, self._named = of_linear, named
        self.info = info
        self.failed: set[str] = set()
        #: Each schedule that has agreed with autograd, with the variant of it that did.
        self.checked: set[tuple[str, object]] = set()
        #: Why each schedule is the one that runs, where it is.
        self.reasons = {
            "features": "the parameters are one linear layer's",
            "separated": "examples are independent and outputs few",
            "sketched": "examples are independent",
            "grouped": "examples depend on each other only within their groups",
            "streamed": "the faster schedules failed",
        }
        self._separation: Separation | str | None = None
        #: Whether the latest survey showed examples that depend on each other.
        self._dependent = False
        self._grouping = Grouping()
        self._resamplings: Resamplings = {}
        self._plans: dict[object, tuple[float, Plan]] = {}
        #: The first few sizes of batch, at which every layout has been confirmed.
        self._sizes: set[object] = set()

    def schedules(self, workload: Workload) -> Iterator[str]:
        """The schedules still worth trying. `build` declines those that do not suit a batch."""
        allowed = workload.schedules
        separable = "rows" in allowed or "factored" in allowed
        # Streaming needs every step's tangent, and may fail where a dearer separation would not.
        names = "features", "separated", "grouped", "streamed", "separated"
        first = {"sketch": ["sketched"], "kernel": ["separated", "sketched"]}
        for name in (*first.get(workload.purpose, ()), *names):
            usable = separable if name in ("separated", "sketched") else name in allowed
            if name == "grouped":
                usable = "rows" in allowed and self._dependent
            if usable and name not in self.failed:
                yield name

    def build(
        self,
        name: str,
        tape: Tape,
        blank: Jacobian,
        size: Extent,
        workload: Workload,
        buffer: RowBuffer,
        pending_checks: list[Tensor] | None,
    ) -> Jacobian | None:
        """`blank`, a Jacobian of zeros, filled in by the schedule `name`; or None if it declines.

        Layouts that need confirming are confirmed at once, or else added to `pending_checks`.
        """
        output, n_params = blank.output, blank.n_params
        if name == "features":
            adds_bias = workload.unscaled or self._of_linear
            features = (stacked_features(tape, output) if self._named else None) or as_features(
                tape, output, self._resamplings, workload.unscaled, adds_bias
            )
            if features is None and not workload.schedules & {"rows", "factored"}:
                self.reasons["streamed"] = "the Jacobian is not one linear layer's features"
            return Jacobian.of(output, n_params, None, features) if features else None
        if name in ("streamed", "sketched"):
            remedy = "Use a smaller batch, or raise `memory`"
            require(sweep_bytes(tape), workload.budget, "A sweep of one sample", remedy)
        if name == "streamed":
            budget = workload.budget - 2 * workload.vectors * output.nbytes  # for the products
            return Jacobian.of(output, n_params, None, Streamed(tape, budget))
        if name == "sketched":
            apart = self._apart(tape, output, workload, pending_checks, may_stream=True)
            if isinstance(apart, str):
                return None
            sketcher = Sketcher(tape, apart[0].shared, apart[1], workload.budget)
            return Jacobian.of(output, n_params, None, sketcher)
        if name == "grouped":
            if size.batches > 1:
                return None
            if isinstance(found := self._grouping.jacobian(tape, blank, workload, buffer), str):
                self.reasons["streamed"] = f"{_DEPENDENT}, and {found}"
                return None
            return found
        chosen = self._separate(tape, output, size, workload, pending_checks)
        if isinstance(chosen, str):
            self.reasons["streamed"] = chosen
            return None
        separation, sites, plan = chosen
        rows, terms = separated(
            tape, separation, sites, plan.rows, plan.segments, plan.budget, output, buffer
        )
        jacobian = Jacobian.of(output, n_params, rows, *terms)
        jacobian.sweep_work = 2 * tape.work
        return jacobian

    def _separate(
        self,
        tape: Tape,
        output: Tensor,
        size: Extent,
        workload: Workload,
        pending_checks: list[Tensor] | None,
    ) -> tuple[Separation, list[Site], Plan] | str:
        """How to separate the examples, or why they are better streamed."""
        key = size, workload, tape.shapes
        rival, plan = self._plans.get(key) or (layers.streamed_seconds(tape, size, workload), None)
        may_stream = "streamed" in workload.schedules and "streamed" not in self.failed
        limit = rival if may_stream else math.inf
        many = f"it is the cheaper for {size.outputs:,} outputs and {workload.vectors} samples"
        too_large = "rows and factors would not fit in memory"
        if plan is None and (least := layers.backward_seconds(tape, size, workload)) >= limit:
            return too_large if least == math.inf and size.outputs <= workload.vectors else many

        apart = self._apart(tape, output, workload, pending_checks, may_stream)
        if isinstance(apart, str):
            return apart
        if (known := self._plans.get(key)) is None:
            if len(self._plans) >= MOST_SIZES:
                del self._plans[next(iter(self._plans))]
            known = self._plans[key] = rival, layers.plan(tape, *apart, size, workload)
        plan = known[1]
        if plan.seconds >= limit:
            return too_large if plan.seconds == math.inf else many
        return *apart, plan

    def _apart(
        self,
        tape: Tape,
        output: Tensor,
        workload: Workload,
        pending_checks: list[Tensor] | None,
        may_stream: bool,
    ) -> tuple[Separation, list[Site]] | str:
        """Where the weights meet each example's own path, or why they cannot be told apart."""
        probes = 1 + max(1, math.ceil(math.log(len(output), 17)))  # as many as `survey` pulls back
        if may_stream and not fits(probes * sweep_bytes(tape), workload.budget):
            return "telling the examples apart would not fit in memory"
        new = len(self._sizes) < _SIZES_CONFIRMED and tape.shapes not in self._sizes
        sites = self._sites(tape, output, pending_checks, new and len(output) > 1)
        if len(self._sizes) < _SIZES_CONFIRMED:
            self._sizes.add(tape.shapes)
        known, self._dependent = self._separation, True
        if not isinstance(known, Separation) or not sites:
            return f"{_DEPENDENT} (seen at {known if isinstance(known, str) else 'the output'})"
        shared_work = sum(tape.ops[at].rule.work for at in known.shared)
        if may_stream and 2 * shared_work > tape.work:
            return _DEPENDENT
        # Each row would pass through all of the shared steps, which here hold every group's work.
        needs_rows = workload.purpose not in ("products", "gram") and "grouped" not in self.failed
        if may_stream and needs_rows and known.shared and _pools(tape, known):
            if not isinstance(self._grouping.groups(tape, output), str):
                return _DEPENDENT
        self._dependent = False
        return known, sites

    def _sites(
        self, tape: Tape, output: Tensor, pending_checks: list[Tensor] | None, unproven: bool
    ) -> list[Site] | None:
        """This batch's sites: from the last survey if it still holds, or else from a new one."""
        known = self._separation
        if isinstance(known, str):
            return None
        if known is not None and (sites := known.sites(tape, len(output))):
            if not known.watched and not unproven:
                return sites
            holds = known.confirm(tape, sites, output, every=unproven)
            if pending_checks is not None:
                pending_checks.append(holds)
            if pending_checks is not None or holds:
                return sites
        found = survey(tape, output)
        if found != known:
            self._separation = found
            self._plans.clear()
            self._sizes.clear()
            self.checked.clear()
        return None if isinstance(found, str) else found.sites(tape, len(output), fresh=True)
