"""From a batch of inputs to a Jacobian that has been checked against autograd."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from .. import _kernels as kernels
from .._data import Batch, Batches, Inputs, is_finite, prefetched
from .._jacobian import Jacobian, OutputInfo
from .._jacobian.autograd import Autograd
from .._jacobian.features import Head, plain_features, plain_path
from .._jacobian.rows import RowBuffer
from .._jacobian.widened import widened
from .._model import (
    Columns,
    IndependenceCheck,
    Mode,
    ModelAdapter,
    Params,
    Readout,
    Watch,
    check_fingerprint,
    choose,
    detached,
    enter_eval,
    fingerprint,
    locked,
    locked_modules,
    modules_of,
)
from .._model.parallel import refuse_data_parallel
from .._model.parts import parameters_of
from .._runtime import nodes
from .._runtime.capture import capturing
from .._runtime.errors import FastlinError, summary
from .._runtime.heap import Heap
from .._runtime.log import Job, Log, Stage, listed
from .._runtime.memory import heap_bound, require
from .._runtime.ranks import Ranks
from .._runtime.scratch import scratch_within
from .._runtime.threads import usual_backends, while_claimed
from .._runtime.undo import Undo
from .._tape import Readings, Tape, Unsupported, Weight, record
from . import unread_logits
from .cost import Machine, Workload
from .discovery import SavedTensorDropped, find_last_layer, is_tied
from .layers import Extent
from .output_info import describe_output
from .quantised import QuantisationWatch, has_quantised_parts, refuse_quantised
from .schedules import PlanCache
from .selfcheck import disagreement, reproduces_output, rounding_unit, sketch_disagreement
from .trimming import LeavesOut, settle_padding
from .whole import settle_cut

R = TypeVar("R")
#: What torch raises for a derivative that it lacks, and a rule for a variant that it misreads.
_FAULTS = (RuntimeError, NotImplementedError, IndexError, TypeError, ValueError, AssertionError)
#: On the CPU, a forward pass that keeps more bytes than this is no faster for each example.
_CPU_GRAPH = 3 << 28
#: Parameters up to which the graph of a default batch is measured only if memory is short.
_SMALL_MODEL = 1 << 20
#: Entries of an output, such as a language model's, that are too many to copy.
_WORTH_SHARING = 1 << 22
_TITLES = {
    "separated": "rows and factored",
    "sketched": "sketched rows",
    "grouped": "a row of every group from each sweep",
    "features": "last-layer features",
    "autograd": "whole-model autograd",
    "dense": "dense rows, one backward pass each",
    "unreached": "not reached, so left at the prior",
}


class DeferredCheckFailed(Exception):
    """A check put off to spare the device a wait has failed, so the work must be done again."""


def _fault(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError) or capturing.get():  # no schedule's fault
        raise error
    return summary(error)


class Linearizer:
    """Builds the Jacobians of one model, inside `run`. It is the only cache tied to a model.

    Each path through the model is checked the first time that a batch takes it. A schedule that
    fails gives way to a slower one, with a warning, down to one backward pass for each row. What
    was learnt is dropped when the model gets other parameters, another dtype or another device.
    """

    def __init__(
        self,
        model: nn.Module,
        params: Params | Columns,
        dtype: torch.dtype | None = None,
        memory: float | str | None = None,
        ranks: Ranks | None = None,
        readout: Readout | None = None,
        head_only: bool | None = None,
    ) -> None:
        """`params`, `dtype` and `memory` are as for `fit`.

        With `head_only`, an embedding that is tied to the last layer is treated as a constant. Left
        out, that happens if fastlin finds the last layer itself.
        """
        self.model, self.ranks, self.log = model, ranks or Ranks(), Log()
        self._dtype, self._memory, self._readout = dtype, memory, readout
        self._heap = Heap(False)
        #: The fingerprint that the model was last found to have, and a watch on it since then.
        self._fingerprint: str | None = None
        self._watch = Watch()
        #: The results of checks that have been put off, or None while they are read at once.
        self._pending_checks: list[Tensor] | None = None
        with locked(model):
            refuse_data_parallel(model)
            self._bind()
            self._adopt(params.names if isinstance(params, Columns) else choose(model, params))
            self._bound_to = self._identity()
        #: Whether the parameters were asked for as the last layer, which the first batch finds.
        self.last_layer = self._names is None
        self.head_only, self._may_untie = bool(head_only), head_only is None
        #: Whether to refuse a quantised layer even where the adapter lets parameters be hidden.
        self.needs_whole_gradient = False

    def __getstate__(self) -> dict[str, Any]:
        """Plans know parameters by their identity, which a copy does not share."""
        return vars(self) | {"_bound_to": None, "_plans": {}, "_readings": {}, "_plain": {}}

    def _identity(self, weights: str | None = None) -> object:
        """The ranks, the parameters, and if those had to be copied, their fingerprint `weights`."""
        held = parameters_of(modules_of(self.model))
        parameters = [(id(p), p.device, p.dtype, p.shape) for p in held]
        values = self.adapter.model is self.model or weights or fingerprint(self.model)
        return self.ranks.size, parameters, values

    def _bind(self) -> None:
        """Start afresh with the model as it is now. Ranks all plan as the first one does."""
        self.adapter = adapter = ModelAdapter(self.model, self._dtype, self._readout)
        #: The bytes that a job may allocate.
        self.budget = self.ranks.budget(self._memory, adapter.device)
        self._machine, self._library = Machine.of(adapter.device, adapter.dtype), None
        if self.ranks.size > 1:
            measures = adapter.device.type == "cpu" and self.ranks.rank == 0  # the others wait
            library = kernels.measured_library() if measures else None
            speeds, self._library = self.ranks.all_gather_object([self._machine, library])[0]
            self._machine = Machine(*speeds)
        self._plans: dict[object, PlanCache] = {}
        self._untaped_because: str | None = None
        self._has_second_derivatives = True
        #: Whether the model may be quantised. It is None until a pass has been watched.
        self._quantised: bool | None = None
        # Reading a check stalls an accelerator; but no rank may start its work again on its own.
        self._defers = adapter.device.type != "cpu" and self.ranks.size == 1

    def _adopt(self, names: list[str] | None) -> None:
        #: The chosen parameters. There are none until the last layer has been found.
        self.columns = columns = Columns(self.adapter.model, names or ())
        self._names = names
        self._readings: Readings = {}
        #: For each `plain_path` whose tape has passed its check, what that tape showed.
        self._plain: dict[object, tuple[Head, OutputInfo]] = {}
        weights = map(Weight.whole, columns.starts, columns.shapes)
        self._weights = dict(zip(map(id, columns.parameters), weights, strict=True))

    def refresh(self, weights: str | None = None) -> None:
        """Follow the model as it is now. If given, `weights` must be its fingerprint."""
        with nullcontext() if locked_modules(self.model) else locked(self.model):
            if weights is not None:
                if (untouched := self.is_untouched(weights)) and self.ranks.size == 1:
                    return
                self.ranks.run_each(
                    lambda: None if untouched else check_fingerprint(self.model, weights)
                )
            if any(self.ranks.all_gather_object(self._identity(weights) != self._bound_to)):
                self._watch.forget()
                self._bind()
                self._adopt(self._names)
                self._bound_to = self._identity(weights)
            if weights is not None:
                self.trust(weights)

    def trust(self, weights: str) -> None:
        """Take `weights` for the `locked` model's fingerprint, until it shows signs of a change."""
        self._fingerprint = weights
        if self._watch.remember(self.model):
            remark = "some have no version counter, so they are read in full at every call"
            self.log.add("Weights", remark, weights_reread=True)

    def is_untouched(self, weights: str) -> bool:
        """Whether the `locked` model is as it was when it was found to have this fingerprint."""
        return weights == self._fingerprint and self._watch.unchanged(self.model)

    @property
    def is_taped(self) -> bool:
        """Whether every pass so far has been read into a tape."""
        return self._untaped_because is None

    def workload(self, vectors: int, products: int, **fields: Any) -> Workload:
        """A workload with the whole memory budget, as it was when the model was first seen."""
        return Workload(vectors, products, self.budget, self._machine, **fields)

    def explain(self) -> str:
        return self.log.text(kernels.missing(self.adapter.device))

    @contextmanager
    def session(self) -> Iterator[Undo]:
        """The model in eval mode for this thread, with autograd following the chosen parameters."""
        with Undo() as undo:
            if (modules := locked_modules(self.model)) is None:
                undo.enter(locked(self.model))
            adapter, chosen = self.adapter, self.columns.parameters
            if modules is None or adapter.model is not self.model:
                modules = modules_of(adapter.model)
            undo += detached(adapter.device)
            enter_eval(modules, adapter.device, chosen if self._names else None, undo)
            undo.enter(kernels.logged(self.log.kernels))
            if self._library:
                undo.enter(kernels.using_library(self._library))
            undo.enter(scratch_within(self.budget))
            heap = undo.enter(
                Heap(adapter.device.type == "cpu", heap_bound(self._memory, self.budget))
            )
            adapter.constant_lookups = chosen if self.head_only else []
            held = heap, self._pending_checks

            def swap() -> None:
                nonlocal held
                held, (self._heap, self._pending_checks) = (self._heap, self._pending_checks), held

            def take_charge(undo: Undo) -> None:  # other sessions may run while a loader is read
                swap()
                undo.append(swap)

            while_claimed(take_charge, undo)
            yield undo

    def size_for_graph(self, inputs: Inputs, size: int, budget: int) -> int:
        """In a session: `size`, or fewer if `size` examples like `inputs` keep a large graph."""
        adapter = self.adapter
        most = min(budget // 8, _CPU_GRAPH if adapter.device.type == "cpu" else math.inf)
        tight = self.columns.n_params > _SMALL_MODEL or most < _CPU_GRAPH // 2
        if tight and (inputs.examples() or 0) > 2:
            with suppress(FastlinError):  # a model that cannot take two examples
                pairs = max(1, most // max(1, adapter.saved_bytes(two := inputs.part(0, 2))))
                fitting = 2 << int(math.log2(pairs))
                size = fitting if fitting < size and adapter.splits(two) else size
        return size

    def keep_graph_whole(self, batches: Batches) -> None:
        """In a session, make one batch of tensors whose rows affect each other."""
        settle_cut(self.adapter, batches, self.ranks, self.log)

    def trim(
        self,
        batches: Batches,
        leaves_out: LeavesOut | None,
        regroup: bool | None = None,
        uneven: bool = False,
    ) -> None:
        """Until `run` ends, spend nothing on the padding of `batches`. See `settle_padding`."""
        inner = [] if self.last_layer else self.columns.parameters
        settle_padding(
            self.adapter, inner, batches, self.ranks, self.log, leaves_out, regroup, uneven
        )

    def run(self, work: Callable[[], R], batches: Batches | None = None) -> R:
        """Do `work`, which reads `batches`, in a session; and again if a deferred check fails."""
        with self.session() as undo:
            undo.enter(Job())
            if batches is not None:
                undo.append(batches.untrim)
                self.keep_graph_whole(batches)
            repeatable = batches is None or batches.repeatable
            self._pending_checks = [] if self._defers and repeatable else None
            try:
                result = work()
                self.flush_checks()
                return result
            except DeferredCheckFailed:
                pass  # leaving this clause frees what the first attempt held
            except FastlinError:
                # A schedule that has gone wrong may first show as divergence.
                if not self._pending_checks or torch.stack(self._pending_checks).all():
                    raise
            self._defers, self._pending_checks = False, None
            if batches is not None:
                batches.untrim()
                batches.restart()
            return work()

    @contextmanager
    def checks_apart(self) -> Iterator[list[Tensor]]:
        """Collects the checks that are put off in a capture, for `put_off` after each replay."""
        outer, checks = self._pending_checks, list[Tensor]()
        self._pending_checks = None if outer is None else checks
        try:
            yield checks
        finally:
            self._pending_checks = outer

    def put_off(self, checks: list[Tensor]) -> None:
        if checks:
            assert self._pending_checks is not None
            self._pending_checks += checks

    @property
    def defers(self) -> bool:
        """Whether work may run ahead of its checks. It may not once one of them has failed."""
        return self._defers

    def start_again(self) -> NoReturn:
        """Give up work that rests on doubtful replays. If it can, `run` does it again eagerly."""
        if self._pending_checks is not None:
            raise DeferredCheckFailed
        raise FastlinError(
            "Steps that were replayed as CUDA graphs may be wrong, and this work cannot start "
            "again. Keep the model's Python state fixed, or set FASTLIN_CUDA_GRAPHS=0."
        )

    def flush_checks(self) -> None:
        """Read the checks that were put off."""
        if self._pending_checks:
            passed, self._pending_checks = bool(torch.stack(self._pending_checks).all()), []
            if not passed:
                raise DeferredCheckFailed

    def at(self, inputs: Inputs, use: Callable[[Jacobian], R], vectors: int, products: int) -> R:
        """Run `use` on the Jacobian at one batch, in a session of its own, for its result."""
        if inputs.is_empty():
            raise FastlinError("The inputs are empty. Pass at least one example.")
        with locked(self.model):
            self.refresh()
            batch = next(prefetched([Batch(inputs, None)], self.adapter.device))
            return self.run(lambda: use(self.jacobian(batch, self.workload(vectors, products))))

    def jacobian(
        self,
        batch: Batch,
        workload: Workload,
        mode: Mode = "plain",
        buffer: RowBuffer | None = None,
        check: IndependenceCheck | None = None,
    ) -> Jacobian:
        """The Jacobian at `batch`, with its rows in `buffer`. `check` follows the forward pass."""
        if (trim := batch.trim) is not None:
            narrow = batch._replace(inputs=batch.trimmed, trim=None)
            found = self.jacobian(narrow, workload, mode, buffer, check)
            if not (trim.padding.by_token and trim.padding.restores):
                return found
            return widened(found, trim.real(batch.inputs).to(self.adapter.device), trim.positions)
        return self._laid_out(self._built(batch, workload, mode, buffer or RowBuffer(), check))

    def _laid_out(self, jacobian: Jacobian) -> Jacobian:
        """`jacobian`, with the layout of the latest pass's named outputs."""
        if (layout := self.adapter.layout) is not None:
            jacobian.info = jacobian.info._replace(layout=layout)
        return jacobian

    def _built(
        self,
        batch: Batch,
        workload: Workload,
        mode: Mode,
        buffer: RowBuffer,
        check: IndependenceCheck | None,
    ) -> Jacobian:
        self._heap.check()
        adapter = self.adapter
        # "autocast" is asked for only by fits that do not read the output.
        unread = mode == "autocast" and self._may_skip_logits(workload)
        if unread and self._names is None:
            self._rehearse(batch, workload, mode)
        if self._names is None:
            with QuantisationWatch() as watch:
                columns, output = find_last_layer(adapter, batch.inputs, mode)
            self._adopt(columns.names)
            adapter.differentiate(columns.parameters)
            self.head_only = self._may_untie and is_tied(output, columns)
            if self.head_only:
                adapter.constant_lookups = columns.parameters
                self.log.add("Choice", "the last layer's tied embedding is fixed", untied=True)
            self._check_quantised(batch, watch)
            try:
                if not self.head_only:
                    if jacobian := self._taped(output, batch, workload, buffer, discovered=True):
                        return jacobian
            except (SavedTensorDropped, CheckpointError):
                self._plans.clear()
            del output
        if self._untaped_because is None:
            made_up = False
            if self._quantised is None:
                with QuantisationWatch() as watch:
                    output = adapter.forward(batch.inputs, mode, check)
                self._check_quantised(batch, watch)
            elif unread and self._plain:
                output, made_up = self._without_logits(batch.inputs, mode, check)
            else:
                output = adapter.forward(batch.inputs, mode, check)
            if jacobian := self._taped(output, batch, workload, buffer, made_up=made_up):
                return jacobian
            del output
        output = adapter.forward(batch.inputs, "twice differentiable")
        return self._untaped(output, batch, workload, buffer)

    def _may_skip_logits(self, workload: Workload) -> bool:
        """A sketch reads the likeliest classes, and a GPU checks its replays by their output."""
        features = workload.purpose != "sketch" and "features" in workload.schedules
        return features and self.adapter.device.type == "cpu" and self._readout in (None, Readout())

    def _rehearse(self, batch: Batch, workload: Workload, mode: Mode) -> None:
        """Find and check a language model's head on a few tokens, so that no batch needs logits."""
        if (few := unread_logits.opening(self.adapter.model, batch.inputs)) is not None:
            opening = batch._replace(inputs=few)
            with suppress(FastlinError):  # the batch itself will show what is wrong
                self._built(opening, workload, mode, RowBuffer(), None)
                if not self._plain:  # that pass followed every weight, so its path was another
                    self._built(opening, workload, mode, RowBuffer(), None)

    def _without_logits(
        self, inputs: Inputs, mode: Mode, check: IndependenceCheck | None
    ) -> tuple[Tensor, bool]:
        """A pass's output, and whether it is made up: a language model's, from a known head."""
        adapter = self.adapter
        if layer := unread_logits.vocabulary_layer(adapter.model, self.columns.parameters):
            # The model may fail on made-up logits, as when it writes to them.
            with suppress(FastlinError):
                with unread_logits.skipping(layer) as skipped:
                    output = adapter.forward(inputs, mode, check)
                known = plain_path(output, self._weights)[0] in self._plain
                if not skipped or (known and len(skipped) == 1):
                    return output, bool(skipped)
                del output
        return adapter.forward(inputs, mode, check), False

    def _check_quantised(self, batch: Batch, watch: QuantisationWatch) -> None:
        """After the first pass, which `watch` followed, refuse a layer that hides a gradient."""
        refuses = self.adapter.warns_of_hidden or self.needs_whole_gradient
        quantised = refuses and (watch.seen or has_quantised_parts(self.adapter.model))
        if quantised:
            refuse_quantised(self.adapter, batch.inputs, self.last_layer)
        self._quantised = quantised

    def joint_jacobian(
        self, batch: Batch, count: int, single: IndependenceCheck, workload: Workload, mode: Mode
    ) -> Jacobian | str:
        """The Jacobian of `count` batches concatenated, which can be split; or why there is none.

        `single` has followed the pass of one such batch.
        """
        self._heap.check()
        if self._untaped_because is not None:
            return self._untaped_because
        check = IndependenceCheck()
        output = self.adapter.forward(batch.inputs, mode, check)
        if not check.repeats(single):
            return f"the model {check.obstacle or 'makes other calls on several at once'}"
        jacobian = self._taped(output, batch, workload, RowBuffer(), count)
        if jacobian is None or not all(term.divisible for _, term in jacobian.terms):
            return "the schedule that suits them cannot be split by example"
        if self.adapter.layout is not None and self.adapter.layout.flat:
            return "its outputs differ in length"
        return self._laid_out(jacobian)

    def _blank(self, output: Tensor, batch: Batch, made_up: bool = False) -> Jacobian:
        """A Jacobian of zeros, with the output, checked."""
        dtype, shape = self.adapter.state_dtype, output.shape
        if made_up:  # its entries are all the same, and would be slow to write out
            output = output.detach()[(0,) * len(shape)]
        if output.dtype == dtype and output.numel() < _WORTH_SHARING:
            values = output.clone(memory_format=torch.contiguous_format)
        else:
            values = output.detach().to(dtype).contiguous()
        if (values.is_cpu or not self._plans) and not is_finite(values):
            raise FastlinError(
                f"The model's output is NaN or infinite on {batch.name}. Check that "
                "batch's inputs, and the model's weights."
            )
        values = values.expand(shape) if made_up else values
        return Jacobian(values, self.columns.n_params, None, [], noise=self.adapter.noise)

    def _plans_for(self, path: object, output: Tensor, batch: Batch) -> PlanCache:
        if path not in self._plans:
            if self._plans and self._quantised:  # the first path may have missed the layer
                refuse_quantised(self.adapter, batch.inputs, self.last_layer)
            layers = (m for m in modules_of(self.adapter.model) if isinstance(m, nn.Linear))
            of_linear = any(id(m.bias) in self._weights for m in layers)
            named = self.adapter.layout is not None
            self._plans[path] = PlanCache(describe_output(output), of_linear, named)
        return self._plans[path]

    def _autograd(self, output: Tensor) -> Autograd:
        return Autograd(output, self.columns.parameters, list(self._weights.values()))

    @usual_backends
    def _taped(
        self,
        output: Tensor,
        batch: Batch,
        workload: Workload,
        buffer: RowBuffer,
        batches: int = 1,
        discovered: bool = False,
        made_up: bool = False,
    ) -> Jacobian | None:
        """The Jacobian from a tape, if any. A `discovered` pass had other parameters followed."""
        blank = self._blank(output, batch, made_up)
        self._heap.anticipate()
        path, product = plain_path(output, self._weights)
        try:
            if path in self._plain and "features" in workload.schedules:
                head, blank.info = self._plain[path]
                inputs = product._saved_mat1 if product.next_functions[2:] else product._saved_self
                if inputs.layout == torch.strided and inputs.shape[0] % output.shape[0] == 0:
                    rounded = self.adapter.dtype
                    inputs = inputs if inputs.dtype == rounded else inputs.to(rounded)
                    term = plain_features(head, inputs, blank.output)
                    blank.terms, blank.budget = [(slice(0, blank.n_rows), term)], workload.budget
                    return blank
            tape = record(output, self._weights, self.adapter.dtype, self._readings)
        except Unsupported as reason:
            self._untaped_because, self._has_second_derivatives = str(reason), False
            return None
        except _FAULTS as error:
            if discovered and isinstance(error, CheckpointError):
                raise
            self._untaped_because = why = f"its forward pass could not be read ({_fault(error)})"
            self.log.warn(f"a slower schedule runs on this model: {why}.", "Self-check")
            return None
        if tape.output is None:
            if not self._plans:
                raise FastlinError(
                    "The model's output does not depend on the chosen parameters. Choose others, "
                    "and check that the forward pass does not detach or run under torch.no_grad()."
                )
            self.log.warn(
                "on some batches the model's output does not depend on the chosen parameters, so "
                "it has no variance there. If the model has several heads, name all in `params`."
            )
            return blank
        examples = output.shape[0]
        plans = self._plans_for((tape.signature, examples > 1), output, batch)
        size, pending = Extent(examples, blank.n_rows // examples, batches), self._pending_checks
        for name in plans.schedules(workload):
            if name == "streamed" and batches > 1:
                return None
            try:
                jacobian = plans.build(name, tape, blank, size, workload, buffer, pending)
            except _FAULTS as error:
                self._step_down(plans, name, _fault(error))
                continue
            if jacobian and self._passes_check(
                plans, name, jacobian, output, tape, workload, batch
            ):
                if path is not None and jacobian.features:
                    self._plain[path] = jacobian.features.head, plans.info
                return jacobian
        if batches == 1:
            self._untaped_because = "no faster schedule applies"
        return None

    def _untaped(
        self, output: Tensor, batch: Batch, workload: Workload, buffer: RowBuffer
    ) -> Jacobian:
        blank, term = self._blank(output, batch), self._autograd(output)
        path = tuple(map(nodes.name, nodes.ancestry(output.grad_fn)))
        plans = self._plans_for(path, output, batch)
        values, shape = blank.output, (blank.n_rows, blank.n_params)
        if self._has_second_derivatives and "autograd" in set(workload.schedules) - plans.failed:
            jacobian = Jacobian.of(values, blank.n_params, None, term)
            if self._passes_check(plans, "autograd", jacobian, output, None, workload, batch):
                return jacobian
        what, remedy = "This model's Jacobian, which must be dense,", "Use a smaller batch"
        require(values.nbytes * shape[1], workload.budget, what, f"{remedy}, or raise `memory`")
        matrix = buffer.take(shape, values.dtype, values.device).zero_()
        term.add_rows_(matrix)
        remark = f"{_TITLES['dense']}, because {self._untaped_because}"
        self.log.add("Schedule", remark, schedule="dense")
        rows = Jacobian.of_matrix(values, matrix).rows
        return replace(blank, rows=rows, info=plans.info, budget=workload.budget)

    def _passes_check(
        self,
        plans: PlanCache,
        name: str,
        jacobian: Jacobian,
        output: Tensor,
        tape: Tape | None,
        workload: Workload,
        batch: Batch,
    ) -> bool:
        """Whether the schedule `name` agrees with autograd. Each variant of it is compared once."""
        jacobian.info, jacobian.budget = plans.info, workload.budget
        jacobian.noise = self.adapter.noise
        checks = [sketch_disagreement] if jacobian.sketcher else []
        if name != "sketched" or output[0].numel() > workload.most_sketched:
            checks.append(disagreement)
        features = jacobian.features
        variant = name, (features.positions if features else jacobian.fused, len(checks))
        if variant in plans.checked:
            return True
        self._heap.check()
        eps = rounding_unit(output, tape)
        try:
            plain, names = self._autograd(output), self.columns.names
            if reproduces_output(jacobian, self.columns.parameters, eps):
                checks = []
            with Stage("checking", 1):
                faults = (check(jacobian, plain, names, eps, batch.name) for check in checks)
                fault = next(filter(None, faults), None)
        except _FAULTS as error:
            fault = _fault(error)
        if fault is not None:
            self._step_down(plans, name, fault)
            return False
        self._heap.release(jacobian.n_params * output.element_size())  # autograd's gradients
        plans.checked.add(variant)
        why = plans.reasons.get(name, self._untaped_because)
        self.log.add(
            "Schedule", f"{_TITLES.get(name, name)}, because {why}", schedule=name, why=why
        )
        against = "autograd" if checks else "the output"
        self.log.add("Self-check", f"agrees with {against} on each path taken", self_check=against)
        if tape is not None:
            self._log_layers(tape, jacobian if name == "separated" else None)
        return True

    def _step_down(self, plans: PlanCache, name: str, fault: str) -> None:
        plans.failed.add(name)
        title = _TITLES[name] if name == "separated" else name
        message = f"the {title} schedule failed on this model ({fault}), so a slower one runs."
        self.log.warn(message, "Self-check", failed=name)

    def _log_layers(self, tape: Tape, mixture: Jacobian | None) -> None:
        """Note the parameters that are not reached, and how a `mixture` holds the others."""
        used = {weight.columns for weight in tape.weights}
        groups: dict[str, dict[str, int]] = defaultdict(dict)
        for name, (columns, *_) in zip(self.columns.names, self._weights.values(), strict=True):
            if columns not in used:
                groups["unreached"][name] = len(columns)
            elif mixture is not None:
                in_rows = any(low <= columns.start < high for low, high in mixture.fused.ranges)
                groups["rows" if in_rows else "factored"][name] = len(columns)
        for group, sizes in groups.items():
            remark = f"  {_TITLES.get(group, group)}: {sum(sizes.values()):,} in {listed([*sizes])}"
            self.log.add("Schedule", remark, **{f"{group}_params": [*sizes]})
        if generic := sorted({op.name for op in tape.ops if op.rule.generic}):
            remark = f"  through autograd, having no rule: {', '.join(generic)}"
            self.log.add("Schedule", remark, without_rule=generic)
