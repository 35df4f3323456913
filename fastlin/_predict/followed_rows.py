"""Rows of the Jacobian that autograd can follow back to the inputs."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from .._data import Inputs
from .._model import IndependenceCheck
from .._planner import Linearizer
from .._runtime import nodes
from .._runtime.errors import FastlinError
from .._runtime.precision import between_passes, has_convolutions
from .._runtime.scratch import at_once
from .._tape import as_real

#: Entries of the rows that are held at once, and how often each is copied on the way.
_ENTRIES, _COPIES = 1 << 22, 12


def _ancestry(output: Tensor) -> list[nodes.Node]:
    """The output's graph, which must have second derivatives."""
    found = list(nodes.ancestry(output.grad_fn)) if output.grad_fn else []
    for node in found:
        # Autograd silently leaves out whatever such a function's backward does in other ways.
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise FastlinError(
                "A prediction's gradient needs the model's second derivatives, which cannot be "
                f"trusted through the custom function {nodes.name(node)}. Write it with "
                "torch's own operations, or use finite differences."
            )
    return found


class _Substituted(TorchFunctionMode):
    """Gives torch's functions `others` in place of `parameters`. The model is not changed."""

    def __init__(self, parameters: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        super().__init__()
        self._others = dict(zip(map(id, parameters), others, strict=True))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(lambda v: self._others.get(id(v), v), (args, kwargs or {}))
        return function(*args, **kwargs)


class Pass:
    """A forward pass, whose `output` is the part `at` of the prediction's first axis."""

    def __init__(self, at: slice, output: Tensor, parameters: Sequence[Tensor]) -> None:
        self.at, self.output, self._parameters = at, output, parameters

    def _gradients(self, cotangent: Tensor, batched: bool = False) -> Tensor:
        """J'u, with a row for each of the cotangents if `batched`."""
        rows = len(cotangent) if batched else 1
        parts = torch.autograd.grad(
            self.output,
            self._parameters,
            cotangent.to(self.output),
            create_graph=True,
            allow_unused=True,
            is_grads_batched=batched,
        )
        flat = [
            as_real(p.new_zeros(rows, *p.shape) if part is None else part).reshape(rows, -1)
            for part, p in zip(parts, self._parameters, strict=True)
        ]
        return torch.cat(flat, 1)

    def vjp(self, cotangents: Tensor) -> Tensor:
        """J'u for each of `cotangents` (R, N, ...), as (R, P)."""
        if len(cotangents) > 1:
            try:
                return self._gradients(cotangents, batched=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # some operation's backward cannot be batched
                pass
        return torch.cat([self._gradients(one) for one in cotangents])


class SeparatePass:
    """A pass in which each example has its own view of the parameters, and so its own gradient."""

    def __init__(self, at: slice, output: Tensor, views: Sequence[Tensor]) -> None:
        self.at, self.output, self._views = at, output, views

    def vjp(self, cotangents: Tensor) -> Tensor:
        """J'u for each example's share of `cotangents` (R, N, C), as (N, R, P)."""
        rows = []
        for cotangent in cotangents.to(self.output):
            parts = torch.autograd.grad(
                self.output, self._views, cotangent, create_graph=True, materialize_grads=True
            )
            rows.append(torch.cat([as_real(part).reshape(len(part), -1) for part in parts], 1))
        return torch.stack(rows, 1)


class FollowedRows:
    """The passes that gave `output`, run again on `leaves`, inside a session of `linearizer`."""

    def __init__(self, linearizer: Linearizer, leaves: Inputs, size: int, output: Tensor) -> None:
        """`size` is the prediction's batch size."""
        self._adapter, self._columns = linearizer.adapter, linearizer.columns
        self._leaves, self._size, self._output = leaves, size, output
        self._examples = leaves.examples() or 0
        self._vmapped, self._largest, row = False, output.abs().max(), self._columns.n_params
        #: How many rows to take at once.
        self.step = at_once(max(1, _ENTRIES // row), _COPIES * row * output.element_size())

    def close(self) -> None:
        """What a model keeps of its last pass, as pruning does, must not be left as vmap's."""
        if self._vmapped:
            self._adapter.forward(self._leaves.part(0, 2))

    @cached_property
    def _independent(self) -> bool:
        """Whether there are several examples, and the model's calls act on each of them alone."""
        if self._examples < 2 or len(self._output) != self._examples:
            return False
        check = IndependenceCheck()
        try:
            self._adapter.forward(self._leaves.part(0, 2), "plain", check)
        except FastlinError:
            return False
        return check.obstacle is None

    def passes(self) -> Iterator[tuple[Pass, Tensor | None]]:
        """Each batch's pass, and the noise that a variance head gives it."""
        done = 0
        for start in range(0, self._examples, self._size):
            output = self._adapter.attached(self._leaves.part(start, start + self._size))
            at, done = slice(done, done + len(output)), done + len(output)
            if _ancestry(output) and output.requires_grad:
                yield Pass(at, output, self._columns.parameters), self._adapter.noise

    def separate_passes(self, rows: int, multiple: int = 1) -> Iterator[SeparatePass]:
        """Passes that have room for this many `rows` of each example, for as long as vmap works.

        Where it fits, each has a whole `multiple` of examples.
        """
        size = min(self.step // rows, self._size)
        if size == 0 or not self._independent:
            return
        size = size // multiple * multiple or size
        self._vmapped = True
        for start in range(0, self._examples, size):
            if not (found := self._separate(slice(start, min(start + size, self._examples)))):
                return
            yield found

    def _separate(self, at: slice) -> SeparatePass | None:
        part, parameters = self._leaves.part(at.start, at.stop), self._columns.parameters
        expected = self._output[at].flatten().view(at.stop - at.start, -1)
        views = [p.detach().expand(len(expected), *p.shape).requires_grad_() for p in parameters]

        def one(views: list[Tensor], tensors: list[Tensor]) -> Tensor:
            own = (tensor[None] for tensor in tensors)
            example = part.map(lambda tensor: next(own) if tensor.ndim else tensor)
            with _Substituted(parameters, views):
                return self._adapter.attached(example).flatten()

        try:
            with torch.autograd.graph.disable_saved_tensors_hooks("it would rerun outside vmap"):
                output = torch.func.vmap(one)(views, [t for t in part.tensors() if t.ndim])
        except torch.OutOfMemoryError:
            raise
        except (FastlinError, RuntimeError):
            return None
        reached = {id(node.variable) for node in _ancestry(output) if nodes.is_leaf(node)}
        if not reached or reached & set(map(id, parameters)) or output.shape != expected.shape:
            return None
        convolves = has_convolutions(self._adapter.model)
        tolerance = between_passes(output.dtype, output.device, convolves) * self._largest
        agrees = (output.detach() - expected).abs().max() <= tolerance
        return SeparatePass(at, output, views) if agrees else None

    def rows(self, wanted: Tensor, multiple: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows of J for the outputs `wanted` (M,), in order: their numbers (R,), and (R, P).

        Where it can, a piece holds a whole `multiple` of them.
        """
        wanted, dtype = wanted.view(len(self._output), -1), self._output.dtype
        each, done = wanted.shape[1], 0
        if not (most := int(wanted.sum(1).max())):
            return
        for separate in self.separate_passes(most, max(1, multiple // each)):
            own, done = wanted[separate.at], separate.at.stop
            if own.any():  # the kth cotangent picks each example's kth wanted output
                place = own.cumsum(1) - 1
                units = own & (place == torch.arange(most, device=own.device)[:, None, None])
                rows = separate.vjp(units).flatten(0, 1)
                taken = units.any(2).T.flatten()
                numbers = own.flatten().nonzero()[:, 0] + separate.at.start * each
                yield numbers, (rows if taken.all() else rows[taken]).to(dtype)
        if not wanted[done:].any():
            return
        wanted = wanted.clone()
        wanted[:done] = False
        for whole, _ in self.passes():
            numbers = wanted[whole.at].flatten().nonzero()[:, 0]
            step = min(self.step, self.swept_at_once)
            for some in numbers.split(step // multiple * multiple or step) if len(numbers) else ():
                units = whole.output.new_zeros(len(some), whole.output.numel())
                units = units.scatter_(1, some[:, None], 1).view(-1, *whole.output.shape)
                yield some + whole.at.start * each, whole.vjp(units).to(dtype)

    @cached_property
    def swept_at_once(self) -> int:
        """How many cotangents may go through a batch together. Each keeps a graph of its own."""
        graph = self._adapter.saved_bytes(self._leaves.part(0, self._size))
        return at_once(min(self.step, max(1, 4 * _ENTRIES // max(1, graph))), 4 * graph)
