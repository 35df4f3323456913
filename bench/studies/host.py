"""What one step of SGD asks of a GPU's host: its launches, and its time without CUDA graphs.

It needs no GPU. Launches are counted on the full-sized model at ten samples, on the `meta` device,
under the GPU's cost model. The host's time is the processor time of a twin with the same layers but
almost no width, and two samples, made to follow the same plan. That leaves out the launches and the
arithmetic of fastlin's own kernels, but not the twin's other arithmetic. Both figures are of a
float32 step after the first few.
"""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from fastlin._data import Batch, Batches, as_inputs
from fastlin._forms import Scales
from fastlin._likelihood import Likelihood
from fastlin._model import adapter
from fastlin._operators import DatasetJacobian
from fastlin._planner import Linearizer, layers, schedules
from fastlin._planner.cost import Machine
from fastlin._runtime.memory import allocate_padded
from fastlin._runtime.ranks import Ranks, Shard
from fastlin._solvers import Residual, State
from fastlin._solvers.descent import Descent

from ..harness.environment import collect_environment
from ..harness.stand_in import Launches, accelerator_branches, efficient_attention, gpu_back_ends
from ..workloads import baseline, models
from ..workloads.baseline import Inputs

_META, _SAMPLES, _CARD_BYTES = torch.device("meta"), 10, 59_000_000_000
#: Steps in which a fit still checks its plan, and finds that these batches cannot share a pass.
_WARM_UP = 4


class Job(NamedTuple):
    title: str
    #: Builds the model and a batch, or if its argument is true, their narrow twins.
    build: Callable[[bool], tuple[nn.Module, Inputs]]
    rivals: tuple[str, ...] = ("usual", "expert")


def _gpt2(narrow: bool) -> tuple[nn.Module, Inputs]:
    from transformers import GPT2Config, GPT2ForSequenceClassification

    sizes: Any = {"n_embd": 16, "n_head": 2, "vocab_size": 101, "n_positions": 16} if narrow else {}
    tokens: Any = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 100)
    # torch.func cannot make the key-value cache on the meta device.
    config = GPT2Config(num_labels=2, use_cache=False, **sizes, **tokens)
    mask = torch.ones(4, 6 if narrow else 256, dtype=torch.long)
    mask[0, :2] = 0
    inputs = {"input_ids": torch.randint(100, mask.shape), "attention_mask": mask}
    return GPT2ForSequenceClassification(config), inputs


def _resnet50(classes: int) -> Callable[[bool], tuple[nn.Module, Inputs]]:
    def build(narrow: bool) -> tuple[nn.Module, Inputs]:
        if not narrow:
            return models.resnet((3, 4, 6, 3), True, classes, False), torch.randn(32, 3, 32, 32)
        model = models.resnet((3, 4, 6, 3), True, 2, False, base=1)
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                nn.init.constant_(norm.bias, 2.0)  # or so few channels might all be dead
        return model, torch.randn(3, 3, 4, 4)

    return build


JOBS = {
    "gpt2": Job("GPT-2 124M, 4 x 256 tokens, padded", _gpt2),
    "resnet50-10": Job("ResNet-50, 10 classes, batch 32", _resnet50(10)),
    "resnet50-100": Job("ResNet-50, 100 classes, batch 32", _resnet50(100), ("usual",)),
}


@contextlib.contextmanager
def _fastlin_steps(model: nn.Module, inputs: Inputs, samples: int) -> Iterator[tuple[Any, Any]]:
    """Gives what takes the next step of a fit whose warm-up is over, and the fit's linearizer."""
    device = next(model.parameters()).device
    with mock.patch.object(adapter, "device_of", return_value=device):
        linearizer = Linearizer(model, "all", memory=1 << 30)
    linearizer.adapter._first_pass_done = True
    offsets = allocate_padded(
        (samples, linearizer.columns.n_params), torch.float32, device, zero=True
    )
    state = State("SGD", offsets, Shard(Ranks(), samples), Scales(1, 0), Residual(1, 1), 0.1, 0.9)
    workload = replace(
        linearizer.workload(samples, 2),
        budget=_CARD_BYTES - 2 * offsets.nbytes,
        machine=Machine.of(_META, torch.float32),
    )
    batches = Batches(iter(lambda: Batch(as_inputs(inputs), None), None), None)
    with linearizer.session(), DatasetJacobian(linearizer, batches, Likelihood()) as J:
        linearizer._pending_checks = []
        steps = Descent(state, J, workload, False).steps(1)
        for _ in range(_WARM_UP):
            next(steps)
        yield (lambda: next(steps)), linearizer


def _rival_step(side: str, model: nn.Module, inputs: Inputs, samples: int) -> Callable[[], None]:
    rival = baseline.RIVALS[side](model, samples=samples, prior_std=1, seed=0, lr=0.1, momentum=0.9)
    rival._autocast = contextlib.nullcontext  # type: ignore[assignment]
    with mock.patch.object(baseline, "fill_normal", lambda offsets, *_: offsets.zero_()):
        rival.draw()
    rival.step(inputs)  # which makes the velocities
    return lambda: rival.step(inputs)


def _processor_seconds(work: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    work()
    return statistics.median(once() for _ in range(repeats))


def _launches(step: Callable[[], Any], counter: Launches) -> int:
    counter.counts.clear()
    taken = step()
    return round(counter.counts.total() / (len(taken.bounds) - 1 if taken else 1))


def _survey(model: nn.Module, inputs: Inputs) -> object:
    """Where the twin keeps its examples. The full model has no values to tell that by."""
    found, survey = [], schedules.survey

    def noted(*arguments: Any) -> object:
        found.append(survey(*arguments))
        return found[-1]

    with mock.patch.object(schedules, "survey", noted):
        linearizer = Linearizer(model, "all")
        workload = replace(linearizer.workload(1, 1), schedules=frozenset(["rows", "factored"]))
        linearizer.run(lambda: linearizer.jacobian(Batch(as_inputs(inputs), None), workload))
    return found[-1]


def _columns(model: nn.Module) -> list[range]:
    sizes = [p.numel() for p in model.parameters()]
    return [range(start := sum(sizes[:i]), start + size) for i, size in enumerate(sizes)]


def measure(job: Job, repeats: int) -> list[dict[str, Any]]:
    """A row of the results for fastlin, and one for each rival."""
    torch.manual_seed(0)
    twin, twin_inputs = job.build(True)
    with _META:
        model, inputs = job.build(False)
    separation, plan = _survey(twin.eval(), twin_inputs), layers.plan
    plans: list[layers.Plan] = []

    def noted(*arguments: Any) -> layers.Plan:
        plans.append(plan(*arguments))
        return plans[-1]

    with mock.patch.object(schedules, "survey", lambda *_: separation):
        with (
            mock.patch.object(F, "scaled_dot_product_attention", efficient_attention),
            mock.patch.object(layers, "plan", noted),
            Launches() as counter,
            gpu_back_ends(counter),
        ):
            with _fastlin_steps(model.eval(), inputs, _SAMPLES) as (step, linearizer):
                launches = [_launches(step, counter)]
                streamed = "streamed" in linearizer.log.choices()["schedule"]
            for side in job.rivals:
                launches.append(_launches(_rival_step(side, model, inputs, _SAMPLES), counter))

        pairs = zip(_columns(twin), _columns(model), strict=True)
        rows = frozenset(own for own, full in pairs if not streamed and full in plans[-1].rows)
        with (
            mock.patch.object(layers, "plan", lambda *a: layers.Plan(rows, 0, plan(*a).budget)),
            mock.patch.object(layers, "streamed_seconds", lambda *_: -1 if streamed else 1e9),
            accelerator_branches(),
            gpu_back_ends(),
            _fastlin_steps(twin, twin_inputs, 2) as (step, _),
        ):
            seconds = [_processor_seconds(step, repeats)]
    given = as_inputs(twin_inputs)
    forward = _processor_seconds(lambda: twin(*given.args, **given.kwargs), repeats)
    for side in job.rivals:
        seconds.append(_processor_seconds(_rival_step(side, twin, twin_inputs, 2), repeats))
    return [
        {"job": job.title, "side": side, "launches": count}
        | {"host_seconds": took, "forward_seconds": forward}
        for side, count, took in zip(("fastlin", *job.rivals), launches, seconds, strict=True)
    ]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench study host", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    parser.add_argument("--repeats", type=int, default=21, help="timed steps, whose median counts")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    options = parser.parse_args(argv)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no job named {unknown.pop()}")
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # a GPU's host spends nothing on its set-up
    torch.set_flush_denormal(True)  # memory that no kernel has written may hold anything
    rows = [row for name in options.jobs or JOBS for row in measure(JOBS[name], options.repeats)]
    for row in rows:
        print(
            f"{row['job']:<38}{row['side']:<12}{row['launches']:>6,} launches "
            f"{1e3 * row['host_seconds']:6.1f} ms (forward: {1e3 * row['forward_seconds']:.1f})"
        )
    if options.output:
        results = {"environment": next(collect_environment(torch.device("cpu"))), "rows": rows}
        options.output.write_text(json.dumps(results, indent=1) + "\n")
