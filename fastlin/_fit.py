"""Fitting a posterior."""

import dataclasses
import time
from typing import Any

import torch
from torch import nn

from . import _kernels as kernels
from . import _memory
from ._checkpoint import FileCheckpoint
from ._data import Batches, check_ahead
from ._errors import FastlinError
from ._files import PathLike
from ._fitted import Fitted, Parts
from ._jacobian import Linearizer, Problem, SharedProblem, listed
from ._labels import Labels
from ._model import Params, Subject, choose, fingerprint
from ._posterior import Posterior
from ._ranks import Team
from ._report import Report
from ._settings import integer, real
from ._solvers import SGD, Monitor, Request, Solution, Solver, solve
from ._task import Task, check_task, class_axis, no_target


def fit(
    model: nn.Module,
    data: Any,
    task: Task,
    *,
    params: Params = "last_layer",
    samples: int = 10,
    prior_std: float | None = None,
    noise_std: float | None = None,
    seed: int = 0,
    solver: Solver | None = None,
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    group: Any = None,
) -> Posterior:
    """Sample the posterior of `model`, linearised around its present weights.

    The model runs in eval mode, on its own device, and is left as it was found.

    Args:
        model: The trained network. It returns a tensor with examples along the first axis, or an
            object with `logits`.
        data: The training data: a DataLoader, a Dataset, a list of batches, or a tuple `(x, y)` of
            tensors or arrays. A batch is `(x, y)`, a bare `x`, or a mapping with `labels`; a
            mapping is passed to the model as keywords. Only regression needs labels.
        task: "regression", "classification" or "multilabel".
        params: "last_layer", "all", "trainable", or one or several names, globs, modules or
            parameters.
        samples: How many samples to draw.
        prior_std: The prior's standard deviation for each parameter. Left out, it lets an output
            vary by one logit, or as much as the labels do; with `solver=SGD(...)` it is 0.01.
        noise_std: The standard deviation of the noise on each training output, which may be 0. Left
            out, it is estimated; with `solver=SGD(...)` it is 0.
        seed: Fixes the draws from the prior. The order of a shuffling loader is the loader's own.
        solver: `Exact`, `Projection` or `SGD`. None leaves the choice to fastlin.
        batch_size: For data that is not in batches already; 32 if left out.
        dtype: torch.float32 or torch.float64, for which the model is copied if it is in another; or
            torch.bfloat16, for products in bfloat16 beside a float32 state. Left out, the model's.
        memory: What may be allocated beyond the model and its forward pass, in bytes or as a size
            such as "8GB". Left out, three quarters of what is free.
        checkpoint: A file in which progress is saved, and from which the same call resumes.
        progress: Whether work that takes more than a moment shows a progress bar.
        group: A torch.distributed process group to divide the work and the samples among. Each of
            its ranks makes the same call, with the same model and all of the data.

    Raises:
        FastlinError: For bad input, divergence, or a job that does not fit in memory.
    """
    began = time.perf_counter()
    check_task(task)
    samples, seed = integer("samples", samples), integer("seed", seed, 0, 2**64)
    prior_std = None if prior_std is None else real("prior_std", prior_std)
    noise_std = None if noise_std is None else real("noise_std", noise_std, zero=True)
    if solver is not None and not isinstance(solver, Solver):
        raise FastlinError(
            f"solver must be a solver such as fastlin.SGD(epochs=10), not {solver!r}."
        )
    subject = Subject(model, dtype)
    team = Team(group, subject.device)
    names, room = choose(model, params), team.budget(memory, subject.device)
    batches = Batches(data, batch_size)
    regression = task == "regression"
    batches.share(team)
    team.attempt(lambda: check_ahead(batches, targets=regression))
    if subject.uses_batch_statistics:
        batches.warn_of_default_size()
    weights, dtype_name = fingerprint(model), str(subject.dtype).removeprefix("torch.")
    job: dict[str, Any] = {"weights": weights, "task": task, "params": names, "dtype": dtype_name}
    job |= {"samples": samples, "seed": seed, "prior_std": prior_std, "noise_std": noise_std}
    job |= {"solver": solver and type(solver).__name__}
    job |= dataclasses.asdict(solver) if solver else {}
    team.agree(job | {"checkpoint": checkpoint is None})
    saving = None if checkpoint is None else FileCheckpoint(checkpoint, job, batches, team)
    if team.size > 1:
        team.agree({"data": batches.identity()})
    linearizer = Linearizer(subject, names, samples, room)
    linearizer.plan_with(team)
    monitor = Monitor(subject.device, progress and team.rank == 0, saving)

    def work() -> tuple[Solution, Problem]:
        linearizer.room, labels = room, Labels(batches) if regression else None
        if labels and noise_std is None and not isinstance(solver, SGD):
            labels.check_units()
        kind = Problem if team.size == 1 else SharedProblem
        problem = kind(
            linearizer, batches, labels.target if labels else no_target, regression, team
        )
        request = Request(prior_std, noise_std, seed, names is None, labels)
        try:
            return solve(solver, problem, monitor, request), problem
        finally:
            problem.close()

    with kernels.logged(linearizer.notes.kernels):
        solution, problem = linearizer.run(work, batches)

    columns, notes = linearizer.columns, linearizer.notes
    summary = (
        f"{'Samples':<12}{samples} of {columns.width:,} parameters ({listed(columns.names)}), "
        f"{dtype_name} on {subject.device}"
    )
    axis = class_axis(problem.output_shape, batches.head(1)[0].labels) or notes.class_axis
    explanation = f"{summary}\n{notes.text(subject.device)}"
    fitted = Fitted(
        task,
        columns.names,
        dtype_name,
        solution.prior_std,
        seed,
        batches.typical_size(),
        axis,
        weights,
        explanation,
        solution.noise_std,
        solution.centre,
        problem.shard.split,
    )
    report = Report(
        lr=solution.lr,
        residuals=tuple(solution.residuals),
        passes=problem.passes,
        steps=solution.steps,
        seconds=time.perf_counter() - began,
        step_seconds=tuple(monitor.step_seconds),
        peak_memory=_memory.peak(subject.device),
    )
    parts = Parts(solution.offsets, problem.shard, columns.width, solution.spectrum, fitted, report)
    return Posterior(model, parts, memory, progress)
