"""What the two sides of every kind of case have in common."""

import gc
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fastlin

from ..harness.agreement import Excerpt, columns
from ..harness.isolation import Skip
from ..harness.measure import has_bfloat16, peak_memory, prepare, total_memory
from .baseline import TorchFuncSampler
from .cases import MOMENTUM, SEED, Batch, Case


@dataclass
class Run:
    """`figures` go into the results once `end` has been checked. torch.func also gives `start`."""

    figures: dict[str, Any]
    lr: float | None
    steps: int
    end: Excerpt
    start: Excerpt | None = None


def set_up(case: Case, device: torch.device) -> tuple[Any, nn.Module]:
    """The model, and the module whose parameters are sampled."""
    prepare(device)
    if case.dtype == "bfloat16" and not case.small and not has_bfloat16(device):
        raise Skip("this processor has no bfloat16 instructions")
    model: Any = case.model(device)
    sampled = model if case.params == "all" else getattr(model, "score", model)
    copies = 1 if case.kind in ("projection", "predict") else 2
    state = copies * 4 * case.samples * sum(p.numel() for p in sampled.parameters())
    if state > 0.85 * total_memory(device):
        raise Skip(f"the samples' state alone takes {state / 1e9:.0f} GB")
    gc.collect()  # the imports leave a full collection due, which would fall in a timed step
    return model, sampled


def step_figures(case: Case, steps: Sequence[float], *, mean: bool = False) -> dict[str, Any]:
    """The median, over the rounds after the first, of a round's mean step time.

    fastlin's steps need the `mean`, since one of them may bear a pass that serves many.
    """
    rounds = [steps[i : i + case.shapes] for i in range(case.shapes, len(steps), case.shapes)]
    middle = statistics.fmean if mean else statistics.median
    seconds = middle([statistics.fmean(one) for one in rounds])
    return {"seconds": seconds, "step_seconds": list(steps), "warm_up_steps": case.shapes}


def fit(
    case: Case, model: nn.Module, batches: Iterable[Batch], solver: Any = None
) -> fastlin.Posterior:
    """With the case's own SGD, unless `solver` is given."""
    return fastlin.fit(
        model,
        batches,
        task=case.task,  # type: ignore[arg-type]
        params=case.params,
        samples=case.samples,
        prior_std=case.prior_std,
        noise_std=0.0,
        seed=SEED,
        solver=solver or fastlin.SGD(lr=case.lr, momentum=MOMENTUM, epochs=case.epochs),
        dtype=getattr(torch, case.dtype),
        memory=case.memory,
        progress=False,
    )


def flat_excerpt(offsets: Tensor, sampled: nn.Module) -> Excerpt:
    """Of offsets that are laid out as (T, P)."""
    sizes = {name: p.numel() for name, p in sampled.named_parameters()}
    blocks = offsets.split(list(sizes.values()), 1)
    return {
        name: block[:, columns(block.shape[1])].cpu().numpy()
        for name, block in zip(sizes, blocks, strict=True)
    }


def fitted(posterior: fastlin.Posterior, sampled: nn.Module, figures: dict[str, Any]) -> Run:
    """fastlin's side, once it has been timed."""
    offsets, report = posterior._offsets, posterior.report
    figures = figures | {"peak_memory": peak_memory(offsets.device), "plan": posterior.explain()}
    return Run(figures, report.lr, report.steps, flat_excerpt(offsets, sampled))


def sampler_for(
    case: Case, sampled: Any, lr: float, chunk: int, compiler: str | None
) -> TorchFuncSampler:
    if case.architecture == "gpt2" and case.params == "all":
        sampled.set_attn_implementation("eager")  # fused attention has no forward-mode rule
    return TorchFuncSampler(
        sampled,
        samples=case.samples,
        prior_std=case.prior_std,
        seed=SEED,
        lr=lr,
        momentum=MOMENTUM,
        chunk=chunk,
        dtype=getattr(torch, case.dtype),
        compiler=compiler,
    )


def sampler_excerpt(sampler: TorchFuncSampler, sampled: nn.Module) -> Excerpt:
    return {
        name: sampler.offsets_at(name, columns(p.numel())).cpu().numpy()
        for name, p in sampled.named_parameters()
    }


def sampler_figures(device: torch.device, chunk: int, compiler: str | None) -> dict[str, Any]:
    return {"peak_memory": peak_memory(device), "chunk": chunk, "compiler": compiler}
