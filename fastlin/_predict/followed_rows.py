"""Rows of the Jacobian that autograd can follow back to the inputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from .._data import Inputs
from .._model import IndependenceCheck
from .._planner import Linearizer
from .._runtime import nodes
from .._runtime.backward import pulled_back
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


class _LinearLayers(TorchFunctionMode):
    """Notes the inputs and outputs of linear layers, and takes their `parameters` off the graph.

    The model must act on each of its `examples` alone. Any other use leaves a parameter on it.
    """

    def __init__(self, parameters: Sequence[Tensor], examples: int) -> None:
        super().__init__()
        self._parameters, self._examples = parameters, examples
        self._places = {id(p): at for at, p in enumerate(parameters)}
        self.outputs: list[GradientEdge] = []
        #: Each call's inputs, and the places among the parameters of its weight and its bias.
        self._calls: list[tuple[Tensor, int | None, int | None]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.linear or kwargs:
            return function(*args, **(kwargs or {}))
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        places = self._places.get(id(weight)), self._places.get(id(bias))
        usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
        # With the parameters detached, only what follows from the examples requires grad.
        of_examples = x.requires_grad and x.ndim > 1 and len(x) == self._examples
        if places == (None, None) or not (usual and of_examples):
            return function(*args)
        output = function(x, *(t.detach() if id(t) in self._places else t for t in args[1:]))
        if output.ndim > 2:  # it is a view, whose edge an operation in place would replace
            output = output.clone()
        self.outputs.append(get_gradient_edge(output))
        self._calls.append((x.reshape(len(x), -1, x.shape[-1]).clone(), *places))
        return output

    def shares(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        """Each parameter's gradient for each example, from the cotangents of the `outputs`."""
        found: dict[int, Tensor] = {}

        def add(at: int, share: Tensor) -> None:
            found[at] = found[at] + share if at in found else share

        for g, (x, weight, bias) in zip(cotangents, self._calls, strict=True):
            if g is None:
                continue
            g = g.reshape(len(g), -1, g.shape[-1])
            if weight is not None:
                add(weight, torch.bmm(g.mT, x))
            if bias is not None:
                add(bias, g.sum(1))
        return [
            found[at] if at in found else p.new_zeros(self._examples, *p.shape)
            for at, p in enumerate(self._parameters)
        ]


class Pass:
    """A forward pass, whose `output` is the part `at` of the prediction's first axis."""

    def __init__(self, at: slice, output: Tensor, parameters: Sequence[Tensor]) -> None:
        self.at, self.output, self._parameters = at, output, parameters

    def _gradients(self, cotangent: Tensor, batched: bool = False) -> Tensor:
        """J'u, with a row for each of the cotangents if `batched`."""
        rows = len(cotangent) if batched else 1
        arguments = [self.output], self._parameters, [cotangent.to(self.output)]
        if batched:
            parts: Sequence[Tensor | None] = torch.autograd.grad(
                *arguments, create_graph=True, allow_unused=True, is_grads_batched=True
            )
        else:
            parts = pulled_back(*arguments, create_graph=True)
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
    """A pass from which each example gets its own gradient."""

    def __init__(
        self,
        at: slice,
        output: Tensor,
        sources: Sequence[Tensor | GradientEdge],
        shares: Callable[[Sequence[Tensor | None]], list[Tensor]],
    ) -> None:
        """`shares` turns the cotangents of `sources` into each parameter's gradients, (N, ...)."""
        self.at, self.output, self.sources, self._shares = at, output, sources, shares

    def vjp(self, cotangents: Tensor) -> Tensor:
        """J'u for each example's share of `cotangents` (R, N, C), as (N, R, P)."""
        rows = []
        for cotangent in cotangents.to(self.output):
            found = pulled_back([self.output], self.sources, [cotangent], create_graph=True)
            parts = [as_real(part).reshape(len(part), -1) for part in self._shares(found)]
            rows.append(torch.cat(parts, 1))
        return torch.stack(rows, 1) if rows[1:] else rows[0][:, None]


class FollowedRows:
    """The passes that gave `output`, run again on `leaves`, inside a session of `linearizer`."""

    def __init__(self, linearizer: Linearizer, leaves: Inputs, size: int, output: Tensor) -> None:
        """`size` is the prediction's batch size."""
        self._adapter, self._columns = linearizer.adapter, linearizer.columns
        self._leaves, self._size, self._output = leaves, size, output
        self._examples = leaves.examples() or 0
        self._vmapped, self._largest, row = False, output.abs().max(), self._columns.n_params
        #: Whether the parameters may all be those of linear layers.
        self._linear = all(
            p.ndim in (1, 2) and not p.is_complex() for p in self._columns.parameters
        )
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
        """Passes that have room for this many `rows` of each example, for as long as they work.

        Where it fits, each has a whole `multiple` of examples.
        """
        size = min(self.step // rows, self._size)
        if size == 0 or not self._independent:
            return
        size = size // multiple * multiple or size
        for start in range(0, self._examples, size):
            if not (found := self._separate(slice(start, min(start + size, self._examples)))):
                return
            yield found

    def _separate(self, at: slice) -> SeparatePass | None:
        """A pass through linear layers if those hold all of the parameters, or else under vmap."""
        part = self._leaves.part(at.start, at.stop)
        found = self._checked(self._by_layers, at, part) if self._linear else None
        self._linear = found is not None
        return found or self._checked(self._by_views, at, part)

    def _by_layers(self, at: slice, part: Inputs) -> SeparatePass | None:
        with _LinearLayers(self._columns.parameters, at.stop - at.start) as layers:
            output = self._adapter.attached(part)
        if not layers.outputs:
            return None
        return SeparatePass(at, output.reshape(len(output), -1), layers.outputs, layers.shares)

    def _by_views(self, at: slice, part: Inputs) -> SeparatePass:
        """Give each example its own view of the parameters."""
        parameters, self._vmapped = self._columns.parameters, True
        views = [
            p.detach().expand(at.stop - at.start, *p.shape).requires_grad_() for p in parameters
        ]

        def one(views: list[Tensor], tensors: list[Tensor]) -> Tensor:
            own = (tensor[None] for tensor in tensors)
            example = part.map(lambda tensor: next(own) if tensor.ndim else tensor)
            with _Substituted(parameters, views):
                return self._adapter.attached(example).flatten()

        def shares(found: Sequence[Tensor | None]) -> list[Tensor]:
            return [
                torch.zeros_like(v) if g is None else g for v, g in zip(views, found, strict=True)
            ]

        output = torch.func.vmap(one)(views, [t for t in part.tensors() if t.ndim])
        return SeparatePass(at, output, views, shares)

    def _checked(
        self, run: Callable[[slice, Inputs], SeparatePass | None], at: slice, part: Inputs
    ) -> SeparatePass | None:
        """The pass, if it runs, gives the prediction's output, and has stood in for each weight."""
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks("it would rerun differently"):
                found = run(at, part)
        except torch.OutOfMemoryError:
            raise
        except (FastlinError, RuntimeError):
            return None
        if found is None:
            return None
        output, expected = found.output, self._output[at].reshape(at.stop - at.start, -1)
        reached = {id(node.variable) for node in _ancestry(output) if nodes.is_leaf(node)}
        missed = reached - set(map(id, (*self._leaves.tensors(), *found.sources)))
        if not reached or missed or output.shape != expected.shape:
            return None
        convolves = has_convolutions(self._adapter.model)
        tolerance = between_passes(output.dtype, output.device, convolves) * self._largest
        return found if (output.detach() - expected).abs().max() <= tolerance else None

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
