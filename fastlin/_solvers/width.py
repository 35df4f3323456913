"""Whether a descent should run on sketched rows, and at what width."""

import math
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._data import is_finite
from .._forms import Scales
from .._jacobian import Jacobian
from .._operators import Block
from .._planner import Workload
from .._runtime.arguments import integer
from .._runtime.errors import FastlinError, bad_gradient
from .._runtime.memory import format_bytes
from .._runtime.scratch import at_once
from .learning_rate import rate_for
from .sketch import widest
from .state import AnyJacobian

Width = int | Literal["auto"] | None

#: A width is enough at this many times the directions that the descent removes.
MARGIN = 12
#: The sketch's squared error in a mean, over the posterior's variance, is about this times the
#: mean's squared length over a sample's. It is 1 for a converged descent, and more on the way.
MEAN_ERROR = 2
#: "auto" keeps between the first and the last. It goes on to the second where that costs little.
_NARROWEST, _AMPLE, _WIDEST = 2048, 16384, 65536
#: The examples that show how many directions there are: at least, and at most; and their width.
_FEWEST_TRIED, _MOST_TRIED, _TRIAL_WIDTH = 128, 1024, 8192
#: The batches that data of unknown length is taken to have.
_UNKNOWN = 1024
#: Seconds, by the cost model, of a job that is too short to hurry and of one that takes minutes.
_MOMENT, _MINUTES = 1.0, 120.0
#: Bytes a second at which rows come back from a file.
_FROM_FILE = 3e9
#: How many times as quick a sketch must be, to be taken and to be suggested.
_WORTH_TAKING, _WORTH_SAYING = 1.5, 5
#: The descents that rows are taken to serve, if they are kept.
_RUNS = 4


class Effort(NamedTuple):
    """How far a descent goes. Without `lr` it is found, and without `scales` no mean is weighed."""

    epochs: int
    lr: float | None
    momentum: float
    scales: Scales | None = None
    #: What the mean's J D is drawn towards on one batch's block, if anything but zero.
    target: Callable[[Block], Tensor | None] = attrgetter("target")


def checked_width(width: object) -> Width:
    if isinstance(width, str) and width != "auto":
        raise FastlinError(f'width must be "auto" or a whole number, not {width!r}.')
    return None if width is None else "auto" if isinstance(width, str) else integer("width", width)


def power_of_two(least: float) -> int:
    return 1 << math.ceil(math.log2(max(1, least)))


def sketching(workload: Workload) -> tuple[Workload, int]:
    """Divide a `workload` into that of the pass, and the bytes of rows that stay in memory."""
    return replace(workload, purpose="sketch").less(held := workload.budget // 2), held


def _spare_disk() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:  # there is no folder to write in
        return 0


def require_room(nbytes: int, workload: Workload) -> None:
    """Raise, before the pass, unless memory and the temporary folder hold this much of rows."""
    if nbytes > (held := sketching(workload)[1]) and nbytes > (room := held + _spare_disk()):
        raise FastlinError(
            f"The sketched rows, one for each output, would take {format_bytes(nbytes)}, but "
            f"memory and the temporary folder have room for {format_bytes(room)}. Use a smaller "
            "width, point TMPDIR at a larger disk, or leave width out."
        )


class _Times:
    """Rough seconds for the whole job, by each route, if every batch is like this `jacobian`'s."""

    def __init__(
        self, J: AnyJacobian, jacobian: Jacobian, workload: Workload, effort: Effort, apart: bool
    ) -> None:
        """`apart` says whether one sweep sketches a row of every example."""
        self._workload, self._itemsize, self._n_params = workload, J.dtype.itemsize, J.n_params
        self._held = sketching(workload)[1]
        self._disk = min(J.shard.ranks.all_gather_object(_spare_disk()))
        count, rows, examples = J.count or _UNKNOWN, jacobian.n_rows, len(jacobian.output)
        self._steps, self._epochs, self.rows = effort.epochs * count, effort.epochs, count * rows
        seconds, samples, outputs = workload.machine.seconds, workload.vectors, rows / examples
        terms = [term for _, term in jacobian.terms]
        work = max(1, jacobian.sweep_work, rows * jacobian.fused.width + sum(t.work for t in terms))
        sweep, calls = seconds(work), seconds(calls=20 + sum(term.calls for term in terms))
        # A step streams each sample there and back, or else first writes out rows or factors.
        sweeps = min(3 * samples, outputs + 2 * samples * min(1, rows * J.n_params / work))
        state = samples * J.n_params * self._itemsize
        self.exact = self._steps * ((1 + sweeps) * sweep + 2 * calls + seconds(traffic=5 * state))
        self.exact_fits = state * (2 if effort.momentum else 1) <= workload.budget
        turns = jacobian.sketcher.turns if jacobian.sketcher else 1
        self.sweeping = count * (
            (1 + 1.5 * (turns * outputs if apart else rows)) * sweep + 3 * calls
        )

    def spilled(self, width: int) -> int:
        return max(0, self.rows * min(width, self._n_params) * self._itemsize - self._held)

    def sketched(self, width: int, runs: int = 1) -> float:
        """For each of the `runs` that share one pass."""
        if self.spilled(width) > self._disk:
            return math.inf
        ring = min(self._n_params, max(width, _AMPLE)) * self._itemsize
        hashing = self._workload.machine.seconds(traffic=16 * self.rows * ring)
        return (self.sweeping + hashing) / runs + self.descending(width)

    def descending(self, width: int) -> float:
        entries = self._epochs * self.rows * min(width, self._n_params)
        work, traffic = 2 * self._workload.vectors * entries, 2 * entries * self._itemsize
        reading = self._epochs * self.spilled(width) / _FROM_FILE
        return self._workload.machine.seconds(work, traffic, 6 * self._steps) + reading


def choose_width(
    J: AnyJacobian,
    workload: Workload,
    width: Width,
    effort: Effort,
    *,
    reused: bool = False,
    required: bool = False,
) -> int | None:
    """Return the width to sketch at, or None for the exact descent.

    If the rows will be `reused`, "auto" compares a few runs. If they are `required`, as the later
    runs will have no data, it always sketches, and warns where that does not pay.
    """
    if width is None:
        return None
    if J.last_layer or (J.may_be_head and J.first(workload).jacobian.features):
        found, why = None, "a last layer's features already take only one pass"
    elif width == "auto":
        choice = _automatic(J, workload, effort, _RUNS if reused else 1, required)
        found, why, wasteful = J.shard.ranks.all_gather_object(choice)[0]
        if wasteful:
            J.log.warn(
                "keeping the rows does not pay here: an exact fit is about as quick as a rerun, or "
                "quicker, and holds no rows. Leave keep_rows out, and call fit for each setting.",
                "Solver",
                wasteful_rows=True,
            )
    else:
        found, why = width, "given"
    if found is None:
        J.keep_order()
        J.untrim()
        J.forget()
        J.log.add("Solver", f"the exact descent, as {why}", sketched=False)
        return None
    found = min(found, J.n_params)
    why = "one for each parameter, so that nothing is lost" if found == J.n_params else why
    remark = f"one pass, and then a descent on rows sketched to width {found:,} ({why})"
    J.log.add("Solver", remark, sketched=True, width=found)
    return found


class _Choice(NamedTuple):
    width: int | None
    why: str
    #: Whether the rows take noticeable time, and save none.
    wasteful: bool = False


def _automatic(
    J: AnyJacobian, workload: Workload, effort: Effort, runs: int, required: bool
) -> _Choice:
    first = J.first(passing := sketching(workload)[0])
    times = _Times(J, first.jacobian, workload, effort, first.jacobian.sketcher is not None)
    shape = first.jacobian.output.shape
    has_mean = bool(effort.scales) and effort.target(first) is not None
    del first
    possible = times.exact_fits and (J.is_repeatable or effort.epochs == 1)
    exact = times.exact if possible and not required else math.inf
    quicker = _Choice(None, "that is the quicker")
    if exact < max(_MOMENT, _WORTH_TAKING * times.sketched(_NARROWEST, runs)):
        return quicker
    needed: float = MARGIN * times.rows
    if J.n_params > _NARROWEST and (needed > _AMPLE or has_mean):
        J.trim()
        needed = MARGIN * _directions(J, passing, effort, shape, times.rows)
    if min(needed, J.n_params) > _WIDEST and exact < _MINUTES:
        return _Choice(None, "no sketch is wide enough for it")
    width = power_of_two(min(max(needed, _NARROWEST), _WIDEST))
    while (
        width < _AMPLE
        and 4 * times.descending(2 * width) < times.sweeping
        and not times.spilled(2 * width)
    ):
        width *= 2
    sketched = times.sketched(width, runs)
    pays = not possible or times.exact >= _WORTH_TAKING * sketched
    if not pays and not required:
        return quicker
    why = f"for an estimate of {math.ceil(needed / MARGIN):,} directions"
    return _Choice(width, why, wasteful=not pays and runs * sketched >= _MOMENT)


def _trial(
    J: AnyJacobian, workload: Workload, effort: Effort, examples: int
) -> tuple[Tensor, Tensor]:
    """The kernel and the targets of one random output from each of some batches' `examples`."""
    most = at_once(_MOST_TRIED, 4 * _TRIAL_WIDTH * J.dtype.itemsize)
    wanted = min(most, max(_FEWEST_TRIED, examples * (J.count or _UNKNOWN) // 8))
    subspace = widest(J, None, _TRIAL_WIDTH, 0)
    matrix = subspace.folded(min(_TRIAL_WIDTH, subspace.width)).matrix
    generator, rows, targets = torch.Generator().manual_seed(0), [], []
    for block in J.probes(workload, spread=True, count=-(-wanted // examples)):
        output = block.jacobian.output
        units = output.new_zeros(len(output), output[0].numel())
        chosen = torch.randint(units.shape[1], (len(units), 1), generator=generator, device="cpu")
        units.scatter_(1, chosen.to(J.device), 1)
        if block.batch is not None and block.batch.number >= 0:  # or it repeats the first
            rows.append(block.jacobian.sketch(matrix, units[None])[:wanted, 0].clone())
            target = 0 if (aim := effort.target(block)) is None else aim.view_as(units)
            targets.append((units * target).sum(1)[:wanted])
        del block
    if not is_finite(sketches := torch.cat(rows)[:wanted]):
        raise bad_gradient("the batches tried for a width")
    return (sketches @ sketches.T).cpu().double(), torch.cat(targets)[:wanted].cpu().double()


def _directions(
    J: AnyJacobian, workload: Workload, effort: Effort, shape: torch.Size, rows: int
) -> float:
    """Estimate from above how many directions the descent removes, or as many as its mean needs.

    It shrinks the variance along a direction of curvature c by exp(-2 t c), where t is the sum of
    its steps: much as a ridge of 1 / (2 t) would. That ridge's degrees of freedom are at most the
    mean of h / (1 - h) over the leverages h of a sample of the rows, times the sample's size.
    """
    kernel, targets = _trial(J, workload, effort, shape[0])
    values, vectors = torch.linalg.eigh(kernel / len(kernel))
    if not (steepest := max(float(values[-1]), float(values.sum()) / shape.numel())) > 0:
        return 0.0
    values, scales = values.clamp_min(0), effort.scales or Scales(math.inf, 0.0)
    lr = effort.lr or rate_for(J, effort.momentum, steepest)
    length = lr * effort.epochs * (J.count or _UNKNOWN) / (1 - effort.momentum)
    ridge = max(0.5 / length, scales.ridge / rows)
    unexplained = vectors.square() @ (ridge / (values + ridge))
    removed = min(rows, float((1 / unexplained - 1).sum()))
    moved = values * (targets @ vectors / (values + ridge)).square() / len(kernel)
    return max(removed, MEAN_ERROR * float(moved.sum()) / scales.prior_std**2)


def suggest_width(J: AnyJacobian, workload: Workload, effort: Effort, how: str) -> None:
    """Warn if the exact descent will take minutes, and passing `how` would cut that fivefold."""
    if J.cache is not None or J.last_layer or not J.count:
        return
    times = _Times(J, J.first(workload).jacobian, workload, effort, not J.mixes_examples)
    gain = times.exact / times.sketched(min(_WIDEST, max(_AMPLE, MARGIN * times.rows)))
    if times.exact >= _MINUTES and gain >= _WORTH_SAYING:
        J.log.warn(
            f"this descent will take minutes or more. With {how} it runs on sketched rows, about "
            f"{float(f'{gain:.1g}'):.0f} times as fast, and gives nearly the same variances.",
            "Solver",
            suggested_width=True,
        )
