"""The timed jobs of fastlin and of its rivals, and the one clock that times them all.

Each implementation is a "side". A side's job is a single call that goes from the model and its
batches to the result. `measure` times that call from outside, at two sizes, and a step is the
difference over the batches between them. So set-up cancels, and nothing is hidden by reading
batches ahead, by sharing a pass among several, or by work that a device has queued.
"""

import gc
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import fastlin
from fastlin._kernels import fill_normal
from fastlin._runtime.heap import Heap

from ..harness.agreement import Subsample, compared_columns
from ..harness.isolation import Skip
from ..harness.measure import has_bfloat16, peak_memory, prepare, seconds, total_memory
from .baseline import RIVALS, Inputs
from .cases import MOMENTUM, SEED, Batch, Case

#: The share of the device's memory that the expert's rows may take at once.
_ROWS_SHARE = 0.2
#: On a CPU they are quicker if they stay in so many bytes of cache, where several examples' do.
_CACHED_ROWS = 24 << 20


@dataclass
class Run:
    """A side's measurements, and by the job's size the values that the agreement check compares.

    A rival also gives the `start` that they moved from.
    """

    figures: dict[str, Any]
    ends: dict[int, Subsample]
    start: Subsample = field(default_factory=dict)


def set_up(case: Case, device: torch.device) -> tuple[Any, nn.Module]:
    """Builds the model, and returns it with the module whose parameters are sampled."""
    prepare(device)
    if case.dtype == "bfloat16" and not case.small and not has_bfloat16(device):
        raise Skip("this processor has no bfloat16 instructions")
    model: Any = case.model(device)
    sampled = model if case.params == "all" else getattr(model, "score", model)
    state = (1 if case.kind == "predict" else 2) * 4 * case.samples * _parameters(sampled)
    if state > 0.85 * total_memory(device):
        raise Skip(f"the samples' state alone takes {state / 1e9:.0f} GB")
    return model, sampled


def _parameters(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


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
        progress=False,
    )


def learning_rate(case: Case, device: torch.device) -> Iterator[float]:
    """Yields fastlin's own rate, raised so that a short run moves the state clear of rounding.

    That rate allows for momentum repeating a gradient for ever, and here it has only so many steps.
    """
    case = replace(case, samples=1)
    model, _ = set_up(case, device)
    batches = replace(case, count=min(case.count, 4 if case.lengths_vary else 2)).batches(model)
    lr = fit_case(replace(case, epochs=1), model, batches).report.lr
    assert lr is not None
    yield lr / (1 - MOMENTUM ** (case.count * case.epochs))


class Side(ABC):
    """One implementation of a case, with its model and batches ready."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.model, self.sampled = set_up(case, device)
        self.batches = case.batches(self.model)
        #: What the results say about how it ran.
        self.details: dict[str, Any] = {}
        self._predicted: list[Tensor] = []

    @abstractmethod
    def run(self, size: int) -> None:
        """The whole job: this is what the clock covers."""

    @abstractmethod
    def take_offsets(self) -> Subsample:
        """Each parameter's compared columns after a fit, whose memory is then freed."""

    def take_result(self) -> Subsample:
        if self.case.kind != "predict":
            return self.take_offsets()
        return {f"batch {i}": part.float().cpu().numpy() for i, part in enumerate(self._predicted)}

    def _data(self, size: int) -> tuple[list[Batch], int]:
        """The batches and the epochs of a job."""
        if self.case.kind == "fit":
            return self.batches, size
        return self.batches[:size], self.case.epochs


class Fastlin(Side):
    """A prediction's posterior comes from a minimal fit, with the prior's draw as its samples."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self._posterior: Any = None
        if case.kind == "predict":
            solver = fastlin.SGD(lr=1e-9, momentum=0, epochs=1)
            self._posterior = fit_case(
                case, self.model, case.shrunk().batches(self.model)[:1], solver
            )
            fill_normal(self._posterior._predictor.form.distribution.offsets, SEED, case.prior_std)

    def run(self, size: int) -> None:
        batches, epochs = self._data(size)
        if self.case.kind == "predict":
            self._predicted = self._posterior.predict(batches).samples.split(self.case.batch, 1)
        else:
            self._posterior = fit_case(replace(self.case, epochs=epochs), self.model, batches)

    def take_result(self) -> Subsample:
        self.details["plan"] = self._posterior.explain()
        fitted = self._posterior._record.choices["fit"]
        bound = self._posterior._predictor.bound
        since = bound.linearizer.log.choices() if self.case.kind == "predict" else {}
        shared = any(True in each.get("shared_passes", ()) for each in (fitted, since))
        self.details["shortcuts"] = fitted.get("shortcut", []) + ["shared passes"] * shared
        return super().take_result()

    def take_offsets(self) -> Subsample:
        offsets, self._posterior = self._posterior._predictor.form.distribution.offsets, None
        found, start = {}, 0
        for name, p in self.sampled.named_parameters():
            found[name] = offsets[:, start + compared_columns(p.numel())].cpu().numpy()
            start += p.numel()
        return found


class TorchFunc(Side):
    """A rival, with the allocator's settings that a fit of fastlin's has.

    For a last layer it runs the backbone once for each batch, and keeps the features.
    """

    def __init__(
        self, case: Case, device: torch.device, rival: str, compiler: str | None, chunk: int | None
    ) -> None:
        super().__init__(case, device)
        whole = case.samples if rival == "usual" else case.batch
        most = min(chunk or whole, whole)
        if rival == "expert":
            example = 4 * case.outputs * _parameters(self.sampled)
            cached = device.type == "cpu" and 4 * example <= _CACHED_ROWS
            allowed = _CACHED_ROWS if cached else _ROWS_SHARE * total_memory(device)
            most = min(most, max(1, int(allowed / example)))
        # Chunks of one size need one compilation.
        chunk = next(n for n in range(most, 0, -1) if whole % n == 0)
        self.details |= {"chunk": chunk, "chunks": whole // chunk, "compiler": compiler}
        self._rival = RIVALS[rival](
            self.sampled,
            samples=case.samples,
            prior_std=case.prior_std,
            seed=SEED,
            lr=case.lr or 0.0,
            momentum=MOMENTUM,
            chunk=chunk,
            dtype=getattr(torch, case.dtype),
            compiler=compiler,
        )
        self._features: Callable[[Inputs], Tensor] | None = None
        if self.sampled is not self.model:
            self._features = self._last_hidden_state
            if compiler is not None:
                self._features = torch.compile(self._features, backend=compiler)
        if case.kind == "predict":
            self._rival.draw()

    def run(self, size: int) -> None:
        batches, epochs = self._data(size)
        with Heap(self.device.type == "cpu") as heap:

            def each(over: list[Batch]) -> Iterator[Batch]:
                for batch in over:
                    heap.check()
                    yield batch

            if self.case.kind == "predict":
                self._predicted = [self._rival.predict(x) for x, _ in each(batches)]
                return
            if self._features is not None:
                batches = [(self._features(x), y) for x, y in each(batches)]
            self._rival.draw()
            for x, y in each(batches * epochs):
                self._rival.step(x, y)

    def take_offsets(self) -> Subsample:
        found = {
            name: self._rival.offsets_at(name, compared_columns(p.numel())).cpu().numpy()
            for name, p in self.sampled.named_parameters()
        }
        self._rival.release()
        return found

    @torch.no_grad()
    def start(self, size: int) -> Subsample:
        """What a job moves away from: the prior's draw, or for a prediction the model's output."""
        if self.case.kind != "predict":
            self._rival.draw()
            return self.take_offsets()
        inputs = (x for x, _ in self.batches[:size])
        outputs = (
            self.model(**x).logits if isinstance(x, Mapping) else self.model(x) for x in inputs
        )
        return {f"batch {i}": output.cpu().numpy() for i, output in enumerate(outputs)}

    def _last_hidden_state(self, inputs: Any) -> Tensor:
        """The input of GPT-2's head. The padding is on the left, so the last token is real."""
        bfloat16 = self.case.dtype == "bfloat16"
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, enabled=bfloat16):
            hidden: Tensor = self.model.transformer(**inputs).last_hidden_state
        return hidden[:, -1].contiguous()


def measure(build: Callable[[Case], Side], case: Case, name: str, twin: bool) -> tuple[Side, Run]:
    """Times the side that `build` makes, whose `name` is "fastlin" or a rival's.

    The short job warms it up, and what that takes beyond a warm run is its start-up: compiling,
    mostly. Where a CPU takes minutes and `twin` allows, the job on a tiny twin warms it up instead.
    """
    (short, long), side = case.sizes(name), build(case)
    ends: dict[int, Subsample] = {}

    def timed(size: int) -> float:
        if not case.small:  # so that a full collection does not fall due within the job
            gc.collect()
        took = seconds(lambda: side.run(size), side.device)
        ends[size] = side.take_result()
        return took

    first = None
    twin = twin and case.twin and not case.small
    if twin and case.slow and case.repeats == 1 and side.device.type == "cpu":
        build(case.shrunk()).run(2)
    else:
        first = timed(short)
    if name == "fastlin" and case.slow and case.slow_sizes[1] not in (short, long):
        timed(case.slow_sizes[1])  # for the slow rivals to be compared with
    times = [(timed(short), timed(long)) for _ in range(case.repeats)]
    brief, whole = map(statistics.median, zip(*times, strict=True))
    figures = summary(case, (short, long), brief, whole) | {
        "start_up_seconds": first and max(0.0, first - brief),
        "sizes": [short, long],
        "job_times": times,
        "peak_memory": peak_memory(side.device),
    }
    return side, Run(figures | side.details, ends)


def summary(case: Case, sizes: tuple[int, int], brief: float, whole: float) -> dict[str, Any]:
    """The times of a step and of the case's whole job, from those of jobs of the two `sizes`.

    A "fit" has no step, since fastlin may take all its epochs at once. Nor has a job whose steps
    are lost in the clock's noise.
    """
    (short, long), extrapolated = sizes, sizes[1] < case.size
    step = (whole - brief) / (long - short) if whole > brief and case.kind != "fit" else None
    return {
        "step_seconds": step,
        "job_seconds": (step and whole + (case.size - long) * step) if extrapolated else whole,
        "extrapolated": extrapolated,
        "steps_outside": step and whole / step - long,
    }


def fastlin_job(case: Case, device: torch.device) -> Iterator[Run]:
    # No tiny twin can make a first prediction's check, or first touch the samples' memory. Left to
    # the short job, either would make the step seem quicker than it is.
    yield measure(lambda own: Fastlin(own, device), case, "fastlin", twin=False)[1]


def rival_job(
    case: Case, device: torch.device, rival: str, compiler: str | None, chunk: int | None
) -> Iterator[Run]:
    def build(own: Case) -> TorchFunc:
        return TorchFunc(own, device, rival, compiler, chunk)

    side, run = measure(build, case, rival, compiler is None)
    assert isinstance(side, TorchFunc)
    yield replace(run, start=side.start(max(run.ends)))


def reason_to_skip(case: Case, rival: str, compiled: bool) -> str | None:
    """Why this rival cannot be the fastest, if that is known without running it."""
    products = case.samples * (1 if case.kind == "predict" else 2)
    if rival == "expert" and case.outputs > products:
        return "its backward pass for each class takes more FLOPs than the usual sweeps"
    if compiled and case.lengths_vary:
        return "it would compile again for each length"
    return None
