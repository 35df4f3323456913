"""Algorithm 1 of Wilson et al. (arXiv:2605.30741)."""

from dataclasses import KW_ONLY, dataclass

from torch.linalg import LinAlgError

from .._errors import FastlinError, warn
from .._jacobian import Problem
from .._settings import integer, real
from . import health, scales, slack
from .descent import descend, descend_with_noise
from .learning_rate import rate_after_divergence, safe_rate
from .monitor import Diverged, Monitor
from .run import Run
from .scales import Request
from .solution import Solution

_RESTARTS = 4


@dataclass(frozen=True)
class SGD:
    """Gradient descent with momentum on the mean square residual, from draws of the prior.

    Each batch gives one step: `V = momentum * V + gradient`, then `D -= lr * V`.

    Args:
        lr: The learning rate. If None, it is found from the largest eigenvalue of the batches'
            operators, and `posterior.report.lr` holds it.
        momentum: At least 0 and below 1. Zero halves the memory that the samples take.
        epochs: The most passes over the data.
        tolerance: Stop after the first pass whose residual is at most this share of the prior's.
    """

    lr: float | None = None
    momentum: float = 0.9
    epochs: int = 10
    _: KW_ONLY
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.lr is not None:
            object.__setattr__(self, "lr", real("lr", self.lr))
        object.__setattr__(self, "momentum", real("momentum", self.momentum, fraction=True))
        object.__setattr__(self, "epochs", integer("epochs", self.epochs))
        if self.tolerance is not None:
            object.__setattr__(self, "tolerance", real("tolerance", self.tolerance, fraction=True))


def _descend(sgd: SGD, run: Run, problem: Problem, monitor: Monitor, seed: int) -> None:
    while run.epoch < sgd.epochs and not health.reached(run, sgd.tolerance):
        until = sgd.epochs if sgd.tolerance is None else run.epoch + 1
        if problem.ridge:
            descend_with_noise(run, problem, monitor, seed, sgd.epochs, until)
        else:
            descend(run, problem, monitor, until)


def solve(sgd: SGD, problem: Problem, monitor: Monitor, request: Request) -> Solution:
    last_layer = request.last_layer
    problem.prepare(2 if sgd.momentum else 1, sgd.epochs, last_layer, monitor.batches)
    offsets = problem.new_state()
    run = monitor.checkpoint.restore(offsets, "SGD", problem) if monitor.checkpoint else None
    chosen = request.given() or (run.scales if run else scales.measure(request, problem, offsets))
    if run is not None:
        run.scales = chosen
    if chosen[1]:
        problem.ridge = scales.ridge(chosen)
        slack.reserve(problem, 2 * problem.samples, sgd.epochs)
        problem.notes.add("Solver", "with noise, steps are taken singly, never in blocks")
    lr = run.lr if run else sgd.lr or safe_rate(problem, sgd.momentum, last_layer)
    for restarts_left in range(_RESTARTS, -1, -1):
        if run is None:
            problem.draw(offsets, request.seed, chosen[0])
            start = health.gauge(problem, offsets)
            run = Run(offsets, lr, sgd.momentum, start, "SGD", chosen, problem.shard)
        try:
            monitor.begin(run, problem.count and problem.count * sgd.epochs)
            _descend(sgd, run, problem, monitor, request.seed)
            run.carry = None
            end = health.gauge(problem, offsets)
            if health.diverged(run, end) or (
                health.suspect(run, end) and lr > 1.5 * safe_rate(problem, sgd.momentum, last_layer)
            ):
                raise Diverged
            break
        except (Diverged, LinAlgError):  # a Gram matrix that holds NaN has no eigenvalues
            run = None
        finally:
            monitor.close()
        lower = rate_after_divergence(problem, sgd.momentum, last_layer, lr)
        if sgd.lr or not restarts_left or not (problem.cache or problem.batches.repeatable):
            raise FastlinError(
                f"The descent diverged at lr={lr:g}. Use lr={lower:g} or less"
                + (", or leave lr out to have it found." if sgd.lr else ".")
            )
        message = (
            f"the descent diverged at lr={lr:g}, which was found from a few batches, so it starts "
            f"again at lr={lower:g}."
        )
        problem.notes.add("Warning", message)
        warn(message)
        lr = lower
    assert run is not None
    origin = "given" if sgd.lr else "from the largest eigenvalue of the batch operator"
    problem.notes.add(
        "Solver", f"SGD, {run.epoch} epochs, momentum {sgd.momentum:g}, lr {lr:g} ({origin})"
    )
    scales.note(request, chosen, problem)
    health.doubts(run, end, problem, sgd.tolerance)
    return Solution(offsets, "sampled", *chosen, run.residuals, run.steps, run.lr)
