"""From a batch of inputs to a Jacobian that has been checked against autograd."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from .._data import Batch, Batches, is_finite
from .._errors import FastlinError, warn
from .._heap import recycling, release, tidy
from .._kernels import Segments
from .._memory import require
from .._model import Columns, Program, Subject
from .._ranks import Team
from .._tape import Tape, Weight, nodes, record
from . import planner
from .autograd import Autograd, twice_differentiable
from .cost import Machine
from .discovery import Dropped, discover
from .notes import Notes
from .operator import Jacobian
from .planner import Job, Purpose
from .rows import RowBuffer, Rows
from .schedules import Built, Path
from .selfcheck import disagreement

R = TypeVar("R")
#: What torch raises for a derivative that it lacks, and a rule for a variant that it misreads.
_FAULTS = (RuntimeError, NotImplementedError, IndexError, TypeError, ValueError, AssertionError)


class Rerouted(Exception):
    """A check put off to spare the device a wait has failed, so the work must be done again."""


def _fault(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


class Linearizer:
    """Builds the Jacobians of one model. It is called inside `borrowed` or `run`.

    Each path through the model is checked the first time that a batch takes it. A schedule that
    fails gives way to a slower one, with a warning, down to one backward pass for each row.
    """

    def __init__(self, subject: Subject, names: list[str] | None, samples: int, room: int) -> None:
        """`names` are the chosen parameters; None asks for the last layer."""
        self.subject, self.samples = subject, samples
        #: Bytes that one Jacobian and its sweeps may take.
        self.room = room
        self.machine = Machine.of(subject.device, subject.dtype)
        self.purpose: Purpose = "products"
        self.notes = Notes()
        self._columns: Columns | None = None
        self._paths: dict[object, Path] = defaultdict(Path)
        self._general: str | None = None  # why the tape was given up
        self._doubts: list[Tensor] | None = None if subject.device.type == "cpu" else []
        if names is not None:
            self._adopt(Columns(subject.model, names))

    def _adopt(self, columns: Columns) -> None:
        self._columns = columns
        pairs = zip(columns.parameters, columns.starts, strict=True)
        self._weights = {id(p): Weight.whole(start, p.shape) for p, start in pairs}

    @property
    def has_columns(self) -> bool:
        return self._columns is not None

    @property
    def columns(self) -> Columns:
        assert self._columns is not None, "the last layer is found by the first batch"
        return self._columns

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """The model in eval mode, with autograd following the chosen parameters alone."""
        with self.subject.borrowed():
            if self._columns is not None:
                self.subject.differentiate(self._columns.parameters)
            yield

    def run(self, work: Callable[[], R], batches: Batches | None = None) -> R:
        """Do `work` with the model borrowed, and again if a check that was put off fails.

        `batches` are the data that it reads.
        """
        if batches is not None and not batches.repeatable:
            self._doubts = None
        with self.borrowed(), recycling() if self.subject.device.type == "cpu" else nullcontext():
            try:
                result = work()
                self.settle()
                return result
            except Rerouted:
                pass  # leaving this clause frees what the first attempt held
            except FastlinError:
                # A schedule that has gone wrong may first show as divergence.
                if not self._doubts or torch.stack(self._doubts).all():
                    raise
            self._doubts = None
            if batches is not None:
                batches.begin_again()
            return work()

    def plan_with(self, team: Team) -> None:
        """Ranks must plan alike, and none may start its work again on its own."""
        if team.size > 1:
            self.machine, self._doubts = Machine(*team.tell(self.machine)[0]), None

    def settle(self) -> None:
        """Read the checks that were put off. After a failure, none is put off again."""
        if self._doubts:
            holds, self._doubts = bool(torch.stack(self._doubts).all()), []
            if not holds:
                self._doubts = None
                raise Rerouted

    def __call__(
        self,
        batch: Batch,
        *,
        products: int,
        exact: bool = True,
        buffer: RowBuffer | None = None,
        program: Program | None = None,
    ) -> Jacobian:
        """A Jacobian planned for `products` products. Unless `exact`, its output may be rounded."""
        tidy()
        buffer = buffer or RowBuffer()
        if self._columns is None:
            columns, output = discover(self.subject, batch.inputs, exact)
            self._adopt(columns)
            self.subject.differentiate(columns.parameters)
            try:
                if jacobian := self._taped(output, batch, products, buffer):
                    return jacobian
            except Dropped:
                self._paths.clear()
            del output
        if self._general is None:
            output = self.subject.forward(batch.inputs, exact=exact, program=program)
            if jacobian := self._taped(output, batch, products, buffer):
                return jacobian
            del output
        with twice_differentiable():
            output = self.subject.forward(batch.inputs)
        return self._untaped(output, batch, buffer)

    def joint(
        self, batch: Batch, count: int, single: Program, products: int, exact: bool
    ) -> Jacobian | str:
        """The Jacobian of `count` batches concatenated, which can be split; or why there is none.

        `single` is the pass of one such batch.
        """
        tidy()
        if self._general is not None:
            return self._general
        program = Program()
        output = self.subject.forward(batch.inputs, exact=exact, program=program)
        if not program.repeats(single):
            return f"the model {program.doubt or 'makes other calls on several at once'}"
        jacobian = self._taped(output, batch, products, RowBuffer(), count)
        if jacobian is None or not all(term.divisible for _, term in jacobian.terms):
            return "the schedule that suits them cannot be split by example"
        return jacobian

    def _values(self, output: Tensor, batch: Batch) -> Tensor:
        values = output.detach().to(self.subject.state_dtype, copy=True).contiguous()
        if (values.is_cpu or not self._paths) and not is_finite(values):
            raise FastlinError(
                f"The model's output is NaN or infinite on batch {batch.number}. Check that "
                "batch's inputs, and the model's weights."
            )
        return values

    def _plain(self, output: Tensor) -> Autograd:
        return Autograd(output, self.columns.parameters, list(self._weights.values()))

    def _taped(
        self, output: Tensor, batch: Batch, products: int, buffer: RowBuffer, batches: int = 1
    ) -> Jacobian | None:
        values = self._values(output, batch)
        try:
            tape = record(output, self._weights, self.subject.dtype)
        except _FAULTS as error:
            self._general = f"its forward pass could not be read ({_fault(error)})"
            self._warn("Self-check", f"a slower schedule runs on this model: {self._general}.")
            return None
        if tape.output is None:
            if not self._paths:
                raise FastlinError(
                    "The model's output does not depend on the chosen parameters. Choose others, "
                    "and check that the forward pass does not detach or run under torch.no_grad()."
                )
            self._warn(
                "Warning",
                "on some batches the model's output does not depend on the chosen parameters, so "
                "it has no variance there. If the model has several heads, name all in `params`.",
            )
            return Jacobian.of(values, self.columns.width, None)
        examples = len(values)
        path = self._paths[tape.signature, examples > 1]
        outputs = values.numel() // examples
        limits = self.room, self.machine
        job = Job(examples, outputs, self.samples, products, *limits, self.purpose, batches)
        for name in path.schedules():
            if name == "streamed" and batches > 1:
                return None
            try:
                built = path.build(name, tape, values, job, buffer, self._doubts)
                if built is None:
                    continue
                jacobian = Jacobian.of(values, self.columns.width, built.rows, *built.terms)
                fault = self._check(path, name, built, jacobian, output, tape)
            except _FAULTS as error:
                fault = _fault(error)
            if fault is None:
                return jacobian
            path.failed.add(name)
            self._step_down(name, fault)
        if batches == 1:
            self._general = "no faster schedule applies"
        return None

    def _check(
        self,
        path: Path,
        name: str,
        built: Built,
        jacobian: Jacobian,
        output: Tensor,
        tape: Tape | None,
    ) -> str | None:
        if (name, built.variant) not in path.checked:
            eps = tape.eps if tape else torch.finfo(output.dtype).eps
            if fault := disagreement(jacobian, self._plain(output), self.columns.names, eps):
                return fault
            release(jacobian.width * output.element_size())  # autograd's gradients
            path.checked.add((name, built.variant))
            self.notes.schedule(name, built, tape, self.columns, output.shape)
        return None

    def _step_down(self, name: str, fault: str) -> None:
        name = "rows and factored" if name == "separated" else name
        message = f"the {name} schedule failed on this model ({fault}), so a slower one runs."
        self._warn("Self-check", message)

    def _warn(self, heading: str, message: str) -> None:
        if self.notes.add(heading, message):
            warn(message)

    def _untaped(self, output: Tensor, batch: Batch, buffer: RowBuffer) -> Jacobian:
        values, width, plain = self._values(output, batch), self.columns.width, self._plain(output)
        path = self._paths[tuple(map(nodes.name, nodes.ancestry(output.grad_fn)))]
        reason = self._general or ""
        if "autograd" in planner.SCHEDULES and "autograd" not in path.failed:
            jacobian = Jacobian.of(values, width, None, plain)
            try:
                fault = self._check(
                    path, "autograd", Built(None, [], reason), jacobian, output, None
                )
            except _FAULTS as error:
                fault = _fault(error)
            if fault is None:
                return jacobian
            path.failed.add("autograd")
            self._step_down("autograd", fault)
        shape = values.numel(), width
        needed = shape[0] * width * values.element_size()
        require(
            needed,
            self.room,
            "This model's Jacobian, which must be dense,",
            "Use a smaller batch, or raise `memory`",
        )
        rows = Rows(buffer.take(shape, values.dtype, values.device).zero_(), Segments([(0, width)]))
        plain.accumulate(rows.matrix, torch.eye(shape[0], dtype=values.dtype, device=values.device))
        self.notes.schedule("dense", Built(None, [], reason), None, self.columns, output.shape)
        return Jacobian.of(values, width, rows)
