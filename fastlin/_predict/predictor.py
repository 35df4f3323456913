"""The one loop that predicts, for `predict`, `calibrate`, `module()`, guards and integrations."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from .._data import Batch, Batches, NamedParts, Padding, prefetched
from .._forms import Form
from .._jacobian import Jacobian
from .._likelihood import FunctionTask, Likelihood, TaskLikelihood
from .._model import locked
from .._operators import Block, DatasetJacobian, Step
from .._planner import Linearizer, Workload
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Stage, show_progress, with_progress
from .._runtime.ranks import Ranks
from .batch_size import choose_batch_size
from .bound import BoundModel
from .collector import Collector
from .function_prediction import FunctionPrediction
from .input_gradients import attach
from .moments import Moments
from .named import ByName, NamedPrediction
from .prediction import Prediction

R = TypeVar("R")
_ALONE, _UNWEIGHTED = Ranks(), Likelihood()


@dataclass
class Predictor:
    """A model, the posterior of its weights, and what its outputs mean."""

    bound: BoundModel
    form: Form
    likelihood: TaskLikelihood

    def __post_init__(self) -> None:
        self._device: torch.device | None = None

    def bind(self) -> Linearizer:
        """Check the `locked` model, and move the form to its device."""
        linearizer = self.bound.checked()
        if (device := linearizer.adapter.device) != self._device:
            with torch.inference_mode(False):
                self._move(device)
            self._device = device
        return linearizer

    def _move(self, device: torch.device) -> None:
        self.form = self.form.to(device)

    @property
    def dividing(self) -> Ranks:
        """The ranks that divide the batches. Those that each hold a part of the samples cannot."""
        return self.bound.ranks if self.form.shard.split == "examples" else _ALONE

    def workload(self) -> Workload:
        """After `bind`, return what each batch's Jacobian is wanted for."""
        return self.form.workload(self.bound.linearizer)

    def predict(
        self, inputs: Any, batch_size: int | None = None, keep_samples: bool | None = None
    ) -> Prediction:
        """See `Posterior.predict`."""
        if keep_samples not in (None, True, False):
            raise FastlinError(f"keep_samples must be True, False or None, not {keep_samples!r}.")
        if torch._C._are_functorch_transforms_active():
            raise FastlinError(
                "torch.func cannot transform predict. Use autograd, or a last layer's module()."
            )
        watching = torch.is_grad_enabled()
        with locked(self.bound.model):
            linearizer, batches = self.bind(), self.bound.batches(inputs, batch_size)
            attaching = watching and batches.whole is not None and _requires_grad(batches.whole)
            if attaching and self.bound.ranks.size > 1:
                raise FastlinError(
                    "A prediction over several ranks cannot be differentiated. Detach the inputs, "
                    "or load the posterior without a group."
                )

            if self.likelihood.has_targets and isinstance(
                self.bound.conventions.roles.weights, int
            ):
                _warn_of_a_pair(batches.peek(1)[0])

            def collect(form: Form, enlarge: bool) -> tuple[Moments | ByName, TaskLikelihood]:
                workload = self._planned(batches, enlarge=enlarge and not attaching)
                if not attaching:
                    self._trim(batches, uneven=batches.resizable)
                keep, budget = attaching or keep_samples, workload.budget
                collector = Collector(
                    form, self.likelihood, keep, batches.count, budget, self.dividing
                )

                def add(batch: Batch, jacobian: Jacobian) -> None:
                    if watching and not (attaching or batch.number) and _requires_grad(batch):
                        warn(
                            "these batches require grad, but a prediction can be differentiated "
                            "only with respect to tensors that are passed whole."
                        )
                    # A gradient follows the noise before the weights divide it.
                    collector.add(batch._replace(weights=None) if attaching else batch, jacobian)

                self._pass(batches, workload, "predicting", add)
                return collector.finish(batches.order())

            moments, likelihood = self._run(partial(collect, form := self.form), batches)
            if attaching and moments.draws > moments.samples:  # autograd follows every draw
                form = form.with_samples(moments.draws)
                moments, likelihood = self._run(partial(collect, form), batches)
            if moments.sampled is not None:
                remark = "some are estimated from draws, since a row for each output costs too much"
                linearizer.log.add("Variances", remark, sampled_variances=True)

        def followed(plain: Moments, layout: NamedParts | None = None) -> Moments:
            found = attach(plain, batches, self.bound, form, self.form.shard.samples)
            if likelihood.has_targets and (whole := batches.whole):
                head = None if self.bound.readout.noise is None else found.noise
                scales = likelihood.scales.on(layout)
                found.noise = scales.own_noise(whole.inputs, found.output, head, whole)
            return found

        rest = self.form, likelihood, self.bound.progress
        if isinstance(moments, ByName):
            return NamedPrediction(moments.changed(followed) if attaching else moments, *rest)
        kind = FunctionPrediction if isinstance(likelihood, FunctionTask) else Prediction
        return kind(followed(moments) if attaching else moments, *rest)

    def each(
        self,
        batches: Batches,
        title: str,
        use: Callable[[Batch, Jacobian], R],
        *,
        products_only: bool = False,
        trimmed: Callable[[Padding], None] | None = None,
    ) -> list[R]:
        """After `bind`, return what `use` makes of each batch and its Jacobian: plain containers.

        With `products_only`, `use` only pushes samples through the model, in `batches` as they are.
        With `trimmed`, texts may be grouped by length, as each batch's `places` show. If so, it is
        called before the pass, and may still change how.
        """

        def collect(enlarge: bool) -> list[R]:
            workload = self._planned(batches, resize=not products_only, enlarge=enlarge)
            if trimmed is not None:
                self._trim(batches, uneven=batches.resizable and not products_only)
                if batches.padding is not None:
                    trimmed(batches.padding)
            found = list[R]()
            if products_only and workload.purpose == "sketch":
                workload = replace(workload, purpose="products")
            self._pass(batches, workload, title, lambda *given: found.append(use(*given)))
            return self.dividing.interleaved(found)

        return self._run(collect, batches)

    def _run(self, collect: Callable[[bool], R], batches: Batches) -> R:
        """Run `collect`, which may enlarge the batches. If they then fail, run it as they were."""
        linearizer, size = self.bound.linearizer, batches.size
        if batches.resizable:  # `choose_batch_size` holds the trial, and only if it must cut them
            batches.cut_matters = False
        try:
            return linearizer.run(partial(collect, True), batches)
        except FastlinError:
            if batches.size <= size:
                raise
        batches.resize(size)
        found = linearizer.run(partial(collect, False), batches)
        linearizer.log.add("Data", f"batches of {size}, since larger ones failed", batch=size)
        return found

    def _planned(self, batches: Batches, *, resize: bool = True, enlarge: bool = True) -> Workload:
        """Settle the size of the batches, and return the workload of one."""
        workload = self.workload()
        if self.form.shard.by_columns:  # half of the budget is for the rows that arrive
            workload = replace(workload, purpose="rows", budget=workload.budget // 2)
        if resize and batches.count != 1 and batches.resizable:
            choose_batch_size(self.bound, self.form if enlarge else None, batches, workload)
        return workload

    def _trim(self, batches: Batches, *, uneven: bool) -> None:
        """Spend nothing on padding. A small network's kernel pairs its rows as they are."""
        if self.form.subspace.purpose != "kernel" and self.bound.trims:
            leaves_out = None if self._writes_whole_rows() else self.likelihood.leaves_out
            self.bound.linearizer.trim(batches, leaves_out, uneven=uneven)

    def _writes_whole_rows(self) -> bool:
        """Whether every output, even at padding, takes a row as long as the parameters."""
        subspace = self.form.subspace
        return self.form.exact and not (subspace.head or subspace.takes_sweeps)

    def _pass(
        self,
        batches: Batches,
        workload: Workload,
        title: str,
        use: Callable[[Batch, Jacobian], None],
    ) -> None:
        """Give `use` each of this rank's batches, with its Jacobian."""
        linearizer, progress = self.bound.linearizer, self.bound.progress
        if batches.count == 1 and batches.fixed and self.bound.ranks.size == 1:
            # A lone batch has no other to share a pass with, so the loop would be all overhead.
            if progress:
                show_progress()
            with Stage(title, 1):
                for batch in prefetched(batches.at_hand(), linearizer.adapter.device):
                    use(batch, linearizer.jacobian(batch, workload))
            return
        J = DatasetJacobian(
            linearizer, batches, _UNWEIGHTED, shard=self.form.shard, progress=progress
        )

        def take(block: Block) -> tuple[()]:
            assert block.batch is not None
            use(block.batch, block.jacobian)
            return ()

        if self.dividing.size == 1:
            steps: Iterable[object] = map(take, J.blocks(workload, title=title))
        else:
            counts = J.each(
                Step(take, lambda *_: (), lambda *_: None, replayable=False), workload, 0
            )
            steps = with_progress((n for c in counts for n in range(c)), J.count, title)
        for _ in steps:
            pass


def _warn_of_a_pair(batch: Batch) -> None:
    if batch.weights is None and batch.labels is not None:
        warn(
            "the fit had weights, but a pair is read as (x, y), so these inputs have weight 1. "
            "Pass (x, None, w) for their own weights, or a bare x for weight 1."
        )


def _requires_grad(batch: Batch) -> bool:
    return any(tensor.requires_grad for tensor in batch.inputs.tensors())
