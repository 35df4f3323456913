"""Starting a fit whose `task` is a function, and taking that function again for a saved one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._data import prefetched
from .._likelihood import FunctionTask, TaskLikelihood, function_task
from .._likelihood.function import Signature
from .._model import Packing, Readout, Unpacking
from .._planner import Linearizer
from .._runtime.errors import FastlinError
from .._runtime.files import Json
from .._runtime.log import Log
from .opening import Opened


def packing(readout: Readout) -> Readout:
    """`readout`, such that the function may take several tensors, or those that it names."""
    return replace(readout, names=(), packing=Packing(readout.names))


def _taking(likelihood: FunctionTask, readout: Readout) -> FunctionTask:
    if readout.packing is None or not readout.packing.parts:
        return likelihood
    return replace(likelihood, function=Unpacking(likelihood.function, readout.packing))


def tried(likelihood: FunctionTask, opened: Opened[Any]) -> FunctionTask:
    """The likelihood, once its function has been tried on the first batch's output."""
    linearizer, batches, ranks = opened.linearizer, opened.batches, opened.ranks

    def first_output() -> Tensor:
        adapter = linearizer.adapter
        batch = next(prefetched(batches.peek(1), adapter.device))
        return adapter.forward(batch.inputs).detach().to(adapter.state_dtype)

    output = linearizer.run(first_output, batches)
    own = _taking(likelihood, opened.readout)
    _, found = ranks.run_each(lambda: own.begun(output).signature, lambda one: one and list(one))
    own = replace(own, signature=Signature(*found[0]))
    if ranks.size > 1:
        ranks.run_each(lambda: own.require_unchanged(output))
    return own


def require_unchanged(likelihood: TaskLikelihood, linearizer: Linearizer) -> None:
    """Raise if `task` is a function, and no longer gives what it gave in the fit."""
    if isinstance(likelihood, FunctionTask):
        adapter = linearizer.adapter
        likelihood.require_unchanged(
            torch.empty(0, dtype=adapter.state_dtype, device=adapter.device)
        )


def explain(likelihood: TaskLikelihood, log: Log) -> None:
    if isinstance(likelihood, FunctionTask) and (signature := likelihood.signature):
        remark = "by its Fisher information; any tensor that `task` closes over is held fixed"
        log.add("Likelihood", f"{signature.family}, {remark}", family=signature.family)


def described(likelihood: TaskLikelihood) -> Json:
    """What a file holds of the function, if there is one."""
    return {"signature": likelihood.signature} if isinstance(likelihood, FunctionTask) else {}


def given_again(fitted: Json, task: Any, readout: Readout) -> FunctionTask | None:
    """The likelihood of a file's `fitted` part, if that had a function, which `task` must be."""
    if "signature" not in fitted:
        if task is not None and task != fitted["task"]:
            raise FastlinError(f"This posterior's task is {fitted['task']!r}. Leave `task` out.")
        return None
    signature = Signature(*fitted["signature"])
    if not callable(task):
        raise FastlinError(
            f"This posterior's `task` was a function to a {signature.family}, and functions are "
            "not saved. Pass it again: fastlin.load(path, model, task=...)."
        )
    own = _taking(function_task(task, None), readout)
    return replace(own, signature=signature, class_axis=fitted["class_axis"])
