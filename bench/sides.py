"""The jobs that time one side of one case. Each yields a `Run`."""

import functools
import gc
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fastlin

from .agreement import Excerpt, columns
from .baseline import Inputs, TorchFuncSampler
from .cases import MOMENTUM, PRIOR_STD, SEED, Batch, Case
from .isolation import Skip
from .measure import peak_memory, prepare, seconds, total_memory

_LAST_LAYER_REPEATS = 3


@dataclass
class Run:
    """`figures` go into the results once `end` has been checked. torch.func also gives `start`."""

    figures: dict[str, Any]
    lr: float
    steps: int
    end: Excerpt
    start: Excerpt | None = None


def _set_up(case: Case, device: torch.device) -> tuple[Any, nn.Module, list[Batch]]:
    """The model, the module whose parameters are sampled, and the batches."""
    prepare(device)
    model: Any = case.model(device)
    sampled = model if case.params == "all" else model.score
    state = 2 * 4 * case.samples * sum(p.numel() for p in sampled.parameters())
    if state > 0.85 * total_memory(device):
        raise Skip(f"the offsets and velocities alone take {state / 1e9:.0f} GB")
    return model, sampled, case.batches(model)


def _step_figures(case: Case, steps: Sequence[float]) -> dict[str, Any]:
    """The median, over the rounds after the first, of a round's mean step time."""
    rounds = [steps[i : i + case.shapes] for i in range(case.shapes, len(steps), case.shapes)]
    median = statistics.median(statistics.fmean(one) for one in rounds)
    return {"seconds": median, "step_seconds": list(steps), "warm_up_steps": case.shapes}


def _fit(case: Case, model: nn.Module, batches: list[Batch], samples: int, lr: float | None) -> Any:
    return fastlin.fit(
        model,
        list(batches),
        task=case.task,
        params=case.params,
        samples=samples,
        prior_std=PRIOR_STD,
        seed=SEED,
        solver=fastlin.SGD(lr=lr, momentum=MOMENTUM, epochs=case.epochs),
        dtype=getattr(torch, case.dtype),
        progress=False,
    )


def _learning_rate(case: Case, model: nn.Module, batches: list[Batch]) -> float:
    """fastlin's own rate, raised so that a short run moves the state well clear of rounding.

    That rate allows for momentum repeating a gradient for ever, and here it does so for a few
    steps. It comes from a fit of its own, whose Jacobians no timed step can reuse.
    """
    lr: float = _fit(case, model, batches[: max(2, case.shapes)], 1, None).report.lr
    return lr / (1 - MOMENTUM ** len(batches))


@torch.no_grad()
def _forward_pass(model: nn.Module, batches: list[Batch]) -> None:
    for x, _ in batches:
        model(**x) if isinstance(x, Mapping) else model(x)


def _time_last_layer(
    case: Case, model: nn.Module, batches: list[Batch], device: torch.device
) -> tuple[Any, dict[str, Any]]:
    """Whole fits, each between two forward passes so that a drift in speed cancels."""
    posteriors = [_fit(case, model, batches[: case.shapes], case.samples, None)]
    forward = functools.partial(_forward_pass, model, batches)
    _forward_pass(model, batches[: case.shapes])

    def fit() -> None:
        posteriors[0] = _fit(case, model, batches, case.samples, None)

    fits, forwards = [], [seconds(forward, device)]
    for _ in range(_LAST_LAYER_REPEATS):
        fits.append(seconds(fit, device))
        forwards.append(seconds(forward, device))
    ratios = [took / statistics.fmean(forwards[i : i + 2]) for i, took in enumerate(fits)]
    return posteriors[0], {
        "seconds": statistics.median(fits),
        "fit_seconds": fits,
        "forward_seconds": forwards,
        "forward_passes": statistics.median(ratios),
    }


def run_fastlin(case: Case, device: torch.device) -> Iterator[Run]:
    model, sampled, batches = _set_up(case, device)
    if case.params == "all":
        lr = _learning_rate(case, model, batches)
        if device.type == "cuda":  # blocked steps would compile their kernels after the warm-up
            _fit(case, model, batches, case.samples, lr)
            gc.collect()
        posterior = _fit(case, model, batches, case.samples, lr)
        figures = _step_figures(case, posterior.report.step_seconds)
        figures["fit_seconds"] = [posterior.report.seconds]
    else:
        posterior, figures = _time_last_layer(case, model, batches, device)
    figures["peak_memory"] = peak_memory(device)
    figures["plan"] = str(posterior.explain())
    sizes = {name: p.numel() for name, p in sampled.named_parameters()}
    blocks = posterior._offsets.split(list(sizes.values()), 1)
    end = {
        name: block[:, columns(block.shape[1])].cpu().numpy()
        for name, block in zip(sizes, blocks, strict=True)
    }
    yield Run(figures, posterior.report.lr, len(batches) * case.epochs, end)


def _features(model: Any, device: torch.device, dtype: torch.dtype, x: Any) -> Tensor:
    """What GPT-2's head reads. With padding on the left, that is the last position."""
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
    with torch.no_grad(), autocast:
        hidden: Tensor = model.transformer(**x).last_hidden_state
    return hidden[:, -1].contiguous()


def run_torch_func(
    case: Case, device: torch.device, lr: float, chunk: int, compiler: str | None
) -> Iterator[Run]:
    """Over the last layer, a step runs the backbone once and differentiates only the head."""
    model, sampled, batches = _set_up(case, device)
    dtype = getattr(torch, case.dtype)
    if case.architecture == "gpt2" and case.params == "all":
        model.set_attn_implementation("eager")  # fused attention has no forward-mode rule
    sampler = TorchFuncSampler(
        sampled,
        samples=case.samples,
        prior_std=PRIOR_STD,
        seed=SEED,
        lr=lr,
        momentum=MOMENTUM,
        chunk=chunk,
        dtype=dtype,
        compiler=compiler,
    )

    def excerpt() -> Excerpt:
        return {
            name: sampler.offsets_at(name, columns(p.numel())).cpu().numpy()
            for name, p in sampled.named_parameters()
        }

    start = excerpt()
    if case.params == "all":
        steps = [seconds(functools.partial(sampler.step, *batch), device) for batch in batches]
        figures = _step_figures(case, steps)
    else:
        features: Callable[[Inputs], Tensor] = functools.partial(_features, model, device, dtype)
        if compiler is not None:
            features = torch.compile(features, backend=compiler)

        def descend(over: list[Batch]) -> None:
            for x, y in over:
                sampler.step(features(x), y)

        warm_up = seconds(lambda: descend(batches[: case.shapes]), device)
        sampler.reset()
        epochs = [seconds(lambda: descend(batches), device) for _ in range(case.epochs)]
        figures = {"seconds": sum(epochs), "epoch_seconds": epochs, "warm_up_seconds": warm_up}
    figures |= {"peak_memory": peak_memory(device), "chunk": chunk, "compiler": compiler}
    yield Run(figures, lr, len(batches) * case.epochs, excerpt(), start)
