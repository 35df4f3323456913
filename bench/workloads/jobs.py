"""The timed jobs: for each kind of case, one that runs fastlin and one that runs the baseline.

A job is a generator that runs in a process of its own and yields one `Run`. Each of the two
implementations is a "side" of the comparison.
"""

import functools
import gc
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import fastlin
from fastlin._kernels import fill_normal

from ..harness.agreement import Subsample, compared_columns
from ..harness.isolation import Job, Skip
from ..harness.measure import has_bfloat16, held_memory, peak_memory, prepare, seconds, total_memory
from .baseline import Inputs, TorchFuncSampler
from .cases import MOMENTUM, SEED, Batch, Case

#: The steps of torch.func that are timed in a streaming fit.
_TIMED_STEPS = 20
#: Timings of fastlin's whole fit, whose median is kept.
_FIT_REPEATS = 3
#: Columns in each float64 product of the autograd reference.
_BLOCK_COLUMNS = 1 << 16


@dataclass
class Run:
    """What a job yields: its measurements, and the values that the agreement check compares.

    `figures` go into the results once `end` has been checked. The baseline also gives `start`.
    """

    figures: dict[str, Any]
    lr: float | None
    steps: int
    end: Subsample
    start: Subsample | None = None


def set_up(case: Case, device: torch.device) -> tuple[Any, nn.Module]:
    """Builds the model, and returns it with the module whose parameters are sampled."""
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
    """Summarises step times as the median, over the rounds after the first, of a round's mean.

    fastlin's steps need the `mean` instead, since one of them may bear a pass that serves many.
    """
    rounds = [steps[i : i + case.shapes] for i in range(case.shapes, len(steps), case.shapes)]
    middle = statistics.fmean if mean else statistics.median
    seconds = middle([statistics.fmean(one) for one in rounds])
    return {"seconds": seconds, "step_seconds": list(steps), "warm_up_steps": case.shapes}


def fit_case(
    case: Case, model: nn.Module, batches: Iterable[Batch], solver: Any = None
) -> fastlin.Posterior:
    """Calls `fastlin.fit` with the case's settings, and its SGD unless `solver` is given."""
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


def subsample_offsets(offsets: Tensor, sampled: nn.Module) -> Subsample:
    """Each parameter's compared columns, from fastlin's offsets (T, P)."""
    sizes = {name: p.numel() for name, p in sampled.named_parameters()}
    blocks = offsets.split(list(sizes.values()), 1)
    return {
        name: block[:, compared_columns(block.shape[1])].cpu().numpy()
        for name, block in zip(sizes, blocks, strict=True)
    }


def run_from_posterior(
    posterior: fastlin.Posterior, sampled: nn.Module, figures: dict[str, Any]
) -> Run:
    """The `Run` of a timed fit, with its peak memory and plan added to `figures`."""
    offsets, report = posterior._form.offsets, posterior.report
    figures = figures | {"peak_memory": peak_memory(offsets.device), "plan": posterior.explain()}
    return Run(figures, report.lr, report.steps, subsample_offsets(offsets, sampled))


def make_baseline(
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


def subsample_baseline(sampler: TorchFuncSampler, sampled: nn.Module) -> Subsample:
    """Each parameter's compared columns, from the baseline's offsets."""
    return {
        name: sampler.offsets_at(name, compared_columns(p.numel())).cpu().numpy()
        for name, p in sampled.named_parameters()
    }


def baseline_figures(device: torch.device, chunk: int, compiler: str | None) -> dict[str, Any]:
    return {"peak_memory": peak_memory(device), "chunk": chunk, "compiler": compiler}


# A step of SGD over all the parameters


def learning_rate(case: Case, model: nn.Module, batches: list[Batch]) -> float:
    """fastlin's own rate, raised so that a short run moves the state well clear of rounding.

    That rate allows for momentum repeating a gradient for ever, and here it does so for a few
    steps. It comes from a fit of its own, whose Jacobians no timed step can reuse.
    """
    lr = fit_case(replace(case, samples=1), model, batches[: max(2, case.shapes)]).report.lr
    assert lr is not None
    return lr / (1 - MOMENTUM ** len(batches))


def fastlin_step(case: Case, device: torch.device) -> Iterator[Run]:
    model, _ = set_up(case, device)
    batches = case.batches(model)
    case = replace(case, lr=case.lr or learning_rate(case, model, batches))
    if device.type == "cuda":  # blocked steps would compile their kernels after the warm-up
        fit_case(case, model, batches)
        gc.collect()
    posterior = fit_case(case, model, batches)
    figures = step_figures(case, posterior.report.step_seconds, mean=True)
    yield run_from_posterior(
        posterior, model, figures | {"fit_seconds": [posterior.report.seconds]}
    )


def torch_func_step(
    case: Case, device: torch.device, lr: float, chunk: int, compiler: str | None
) -> Iterator[Run]:
    model, _ = set_up(case, device)
    sampler = make_baseline(case, model, lr, chunk, compiler)
    start = subsample_baseline(sampler, model)
    steps = [seconds(functools.partial(sampler.step, *b), device) for b in case.batches(model)]
    figures = step_figures(case, steps) | baseline_figures(device, chunk, compiler)
    yield Run(figures, lr, len(steps), subsample_baseline(sampler, model), start)


# A whole fit, after a warm-up


@torch.no_grad()
def _forward_pass(model: nn.Module, batches: list[Batch]) -> None:
    for x, _ in batches:
        model(**x) if isinstance(x, Mapping) else model(x)


def fastlin_fit(case: Case, device: torch.device) -> Iterator[Run]:
    """Times whole fits, each between two forward passes so that drift cancels in their ratio."""
    model, sampled = set_up(case, device)
    batches = case.batches(model)
    posteriors = [fit_case(case, model, batches[: case.shapes])]
    forward = functools.partial(_forward_pass, model, batches)
    _forward_pass(model, batches[: case.shapes])

    def fit() -> None:
        posteriors[0] = fit_case(case, model, batches)

    fits, forwards = [], [seconds(forward, device)]
    for _ in range(_FIT_REPEATS):
        fits.append(seconds(fit, device))
        forwards.append(seconds(forward, device))
    figures: dict[str, Any] = {"seconds": statistics.median(fits), "fit_seconds": fits}
    if sampled is not model:
        ratios = [took / statistics.fmean(forwards[i : i + 2]) for i, took in enumerate(fits)]
        figures |= {"forward_seconds": forwards, "forward_passes": statistics.median(ratios)}
    yield run_from_posterior(posteriors[0], sampled, figures)


def _backbone(model: Any, case: Case, compiler: str | None) -> Callable[[Inputs], Tensor]:
    """A function from tokens to the input of GPT-2's head: the last position's hidden state.

    The padding is on the left, so that position is always a real token.
    """
    device, bfloat16 = model.device.type, case.dtype == "bfloat16"

    def features(x: Any) -> Tensor:
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            hidden: Tensor = model.transformer(**x).last_hidden_state
        return hidden[:, -1].contiguous()

    return features if compiler is None else torch.compile(features, backend=compiler)


def torch_func_fit(
    case: Case, device: torch.device, lr: float, chunk: int, compiler: str | None
) -> Iterator[Run]:
    """Times the whole loop of steps.

    Over the last layer, a step runs the backbone once and differentiates only the head.
    """
    model, sampled = set_up(case, device)
    batches = case.batches(model)
    sampler = make_baseline(case, sampled, lr, chunk, compiler)
    start = subsample_baseline(sampler, sampled)
    backbone = None if sampled is model else _backbone(model, case, compiler)

    def take_steps(over: list[Batch]) -> None:
        for x, y in over:
            sampler.step(backbone(x) if backbone else x, y)

    warm_up = seconds(lambda: take_steps(batches[: case.shapes]), device)
    sampler.reset()
    figures = {
        "seconds": seconds(lambda: take_steps(batches * case.epochs), device),
        "warm_up_seconds": warm_up,
        **baseline_figures(device, chunk, compiler),
    }
    end = subsample_baseline(sampler, sampled)
    yield Run(figures, lr, len(batches) * case.epochs, end, start)


# A last-layer fit on more features than its memory budget holds


class RandomFeatures:
    """Random features that are made as they are asked for, so that the data takes no memory.

    They are positive, as after a ReLU. Centred ones would let a fit drive every offset to zero,
    where a wrong program agrees with a right one.
    """

    def __init__(self, case: Case, head: nn.Linear) -> None:
        self._case, self._head = case, head

    def __len__(self) -> int:
        return self._case.rounds

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(SEED)
        for _ in range(len(self)):
            x = torch.rand(self._case.batch, self._head.in_features, generator=generator)
            yield x.to(self._head.weight.device), None


def fastlin_streaming_fit(case: Case, device: torch.device) -> Iterator[Run]:
    """Times one fit, after a tiny one so that loading code counts as neither time nor memory."""
    tiny, _ = set_up(case.shrunk(), device)
    fit_case(case.shrunk(), tiny, RandomFeatures(case.shrunk(), tiny))
    head, _ = set_up(case, device)
    before, posteriors = held_memory(device), []
    took = seconds(
        lambda: posteriors.append(fit_case(case, head, RandomFeatures(case, head))), device
    )
    run = run_from_posterior(posteriors[0], head, {"seconds": took, "memory_before": before})
    run.figures["memory_added"] = run.figures["peak_memory"] - before
    yield run


def torch_func_streaming_fit(
    case: Case, device: torch.device, lr: float, chunk: int, compiler: str | None
) -> Iterator[Run]:
    """Estimates the time of torch.func's fit, which would take minutes to run in full.

    Only the first steps have all the samples and are timed. The estimate is their median times the
    number of steps. The fit then finishes with the first sample alone, which is the one compared.
    """
    head, _ = set_up(case, device)
    sampler = make_baseline(case, head, lr, chunk, compiler)
    start = {name: rows[:1] for name, rows in subsample_baseline(sampler, head).items()}
    batches = itertools.chain.from_iterable([RandomFeatures(case, head)] * case.epochs)
    count = case.rounds * case.epochs
    warm_up, *steps = (
        seconds(functools.partial(sampler.step, *batch), device)
        for batch in itertools.islice(batches, 1 + min(_TIMED_STEPS, count // 2))
    )
    figures = {
        "seconds": count * statistics.median(steps),
        "estimate": {"timed_steps": len(steps), "steps": count},
        "step_seconds": [warm_up, *steps],
        "checked_samples": 1,
        **baseline_figures(device, chunk, compiler),
    }
    sampler.keep_first_sample()
    for batch in batches:
        sampler.step(*batch)
    yield Run(figures, lr, count, subsample_baseline(sampler, head), start)


# A prediction, with the prior's draw as the samples on both sides


def _time_predictions(
    case: Case, batches: list[Batch], predict: Callable[[Inputs], Tensor], device: torch.device
) -> tuple[dict[str, Any], Subsample]:
    """Times `predict` on each batch, and returns the figures and each batch's samples."""
    found: list[Tensor] = []

    def timed(x: Inputs) -> float:
        return seconds(lambda: found.append(predict(x)), device)

    figures = step_figures(case, [timed(x) for x, _ in batches])
    return figures, {f"batch {i}": samples.cpu().numpy() for i, samples in enumerate(found)}


def fastlin_prediction(case: Case, device: torch.device) -> Iterator[Run]:
    """Times `predict`. The posterior comes from a minimal fit, and its samples are drawn afresh."""
    model, _ = set_up(case, device)
    solver = fastlin.SGD(lr=1e-9, momentum=0, epochs=1)
    posterior = fit_case(case, model, case.shrunk().batches(model)[:1], solver)
    fill_normal(posterior._form.offsets, SEED, case.prior_std)
    figures, end = _time_predictions(
        case, case.batches(model), lambda x: posterior.predict([(x, None)]).samples, device
    )
    figures |= {"peak_memory": peak_memory(device), "plan": posterior.explain()}
    yield Run(figures, None, 1, end)


def torch_func_prediction(
    case: Case, device: torch.device, lr: None, chunk: int, compiler: str | None
) -> Iterator[Run]:
    """Times `predict`. `start` is the network's own output, so the error is relative to J D."""
    model, _ = set_up(case, device)
    batches = case.batches(model)
    sampler = make_baseline(case, model, 0.0, chunk, compiler)
    figures, end = _time_predictions(case, batches, sampler.predict, device)
    figures |= baseline_figures(device, chunk, compiler)
    with torch.no_grad():
        outputs = [model(**x).logits if isinstance(x, Mapping) else model(x) for x, _ in batches]
    start = {name: output.cpu().numpy() for name, output in zip(end, outputs, strict=True)}
    yield Run(figures, lr, 1, end, start)


# A step of Projection, which torch.func lacks


def fastlin_projection(case: Case, device: torch.device) -> Iterator[Run]:
    model, _ = set_up(case, device)
    posterior = fit_case(case, model, case.batches(model), fastlin.Projection(epochs=1))
    figures = step_figures(case, posterior.report.step_seconds)
    yield run_from_posterior(
        posterior, model, figures | {"fit_seconds": [posterior.report.seconds]}
    )


def _write_jacobian(rows: Tensor, model: Any, inputs: Any) -> None:
    """Writes J into `rows` (N, C, P), with a backward pass for each output of each example."""
    parameters = list(model.parameters())
    for i, example in enumerate(rows):
        logits = model(**{name: x[i : i + 1] for name, x in inputs.items()}).logits[0]
        for row, logit in zip(example, logits, strict=True):
            gradients = torch.autograd.grad(logit, parameters, retain_graph=True)
            torch.cat([gradient.flatten() for gradient in gradients], out=row)


def _float64_product(a: Tensor, b: Tensor) -> Tensor:
    blocks = zip(a.split(_BLOCK_COLUMNS, 1), b.split(_BLOCK_COLUMNS, 1), strict=True)
    return torch.stack([x.double() @ y.double().T for x, y in blocks]).sum(0)


def autograd_projection(case: Case, device: torch.device) -> Iterator[Run]:
    """The untimed reference: D -= D J' (J J')^-1 J on each batch of text, with a dense J."""
    model, _ = set_up(case, device)
    width, batches = sum(p.numel() for p in model.parameters()), case.batches(model)
    offsets = torch.empty(case.samples, width, device=device)
    fill_normal(offsets, SEED, case.prior_std)
    start = subsample_offsets(offsets, model)
    rows = offsets.new_empty(case.batch * case.outputs, width)
    for inputs, _ in batches:
        _write_jacobian(rows.view(case.batch, case.outputs, width), model, inputs)
        moves = torch.linalg.solve(_float64_product(rows, rows), _float64_product(rows, offsets))
        offsets.addmm_(moves.T.float(), rows, alpha=-1)
    yield Run({}, None, len(batches), subsample_offsets(offsets, model), start)


#: By `Case.kind`. Each takes the case and the device.
FASTLIN_JOBS: dict[str, Job] = {
    "step": fastlin_step,
    "fit": fastlin_fit,
    "stream": fastlin_streaming_fit,
    "predict": fastlin_prediction,
    "projection": fastlin_projection,
}
#: Each also takes fastlin's learning rate, the samples to run at once, and the compiler or None.
TORCH_FUNC_JOBS: dict[str, Job] = {
    "step": torch_func_step,
    "fit": torch_func_fit,
    "stream": torch_func_streaming_fit,
    "predict": torch_func_prediction,
}
