"""Building a guard and checking with it, counted in the model's own forward passes."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import fastlin

from ..harness.measure import peak_memory, prepare, seconds
from .defaults import Network, forward_seconds, model_and_data

CASES = {
    "resnet": Network("ResNet-18, 100 classes, 8,192 images", 8192, 512, (32,)),
    "gpt2": Network("GPT-2 124M, 512 reviews of 128 tokens", 512, 32, (4, 8), 128),
}
PARAMS = "last_layer", "all"
#: The timed checks, and the examples that compile a GPU's kernels.
_CHECKS, _WARM_UP = 3, 64


def cost_job(
    case: Network, params: Sequence[str], device: torch.device, small: bool
) -> Iterator[dict[str, Any]]:
    """A job that yields the figures for each of `params`, in turn."""
    prepare(device)
    if small:
        case = case.shrunk()._replace(examples=256, predicted=4)
    sizes = [case.examples - case.examples // 8, case.examples // 8, case.predicted]
    model, data = model_and_data(case._replace(examples=sum(sizes)), device, small)
    train, held_out, new = data.split(sizes)
    with torch.no_grad():
        outputs = map(model, held_out.split(max(case.batches)))
        labels = torch.cat([getattr(output, "logits", output).argmax(1) for output in outputs])
    guards: list[fastlin.Guard] = []
    passes: list[float] = []

    def build(params: Any, most: int | None = None) -> None:
        data = train[:most], (held_out[:most], labels[:most])
        guards[:] = [fastlin.guard(model, *data, params=params, progress=False)]

    def check() -> None:
        verdict = guards[0].check(new)
        decisions = verdict.unfamiliar(0.1), verdict.prediction_set(0.9), verdict.accepted(0.5)
        if not all(values.isfinite().all() for values in (verdict.risk, verdict.probs, *decisions)):
            raise RuntimeError("the verdict is not finite")

    def timed(work: Callable[[], None], examples: int) -> tuple[float, float]:
        """The seconds that `work` takes, and the same in passes over that many examples."""
        took = seconds(work, device)
        passes.append(forward_seconds(case, model, new, 2 if case.tokens else 8))
        return took, took / (min(passes[-2:]) * examples)

    for name in params:
        if device.type == "cuda":
            build(name, _WARM_UP)
            check()
        passes[:] = [forward_seconds(case, model, new)]
        building = timed(partial(build, name), case.examples)
        checks = [timed(check, len(new)) for _ in range(_CHECKS)]
        yield {
            "title": f"{case.title}, {name}",
            "build_seconds": building[0],
            "build_passes": building[1],
            "check_seconds": statistics.median(took for took, _ in checks),
            "check_passes": statistics.median(ratio for _, ratio in checks),
            "first_check_passes": checks[0][1],
            "forward_seconds_per_example": passes.copy(),
            "peak_memory": peak_memory(device),
            "plan": guards[0].explain(),
        }


def describe_guard(record: dict[str, Any]) -> str:
    """One line for what `cost_job` yields."""
    return (
        f"{record['title']}: building a guard {record['build_seconds']:.1f} s, "
        f"{record['build_passes']:.2f} passes; check {record['check_passes']:.2f} passes"
    )
