"""The torch calls of one forward pass, as evidence that batches can share a pass.

Suppose that a pass on one batch and a pass on several, joined, make the same calls with the same
arguments, and that each call acts on every example alone. No value of the data then reached Python,
so any batch of that shape would have made those calls, and the joint pass computed each batch's own
function.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .examplewise import QUERIES, RESHAPES, TESTS, Call

_PLAIN = NoneType, EllipsisType, bool, int, float, str, torch.dtype, torch.device
_UNSEEN = "works on its data out of sight, as TorchScript or an autograd.Function does"


class _NotIndependent(Exception):
    """Raised with what the model does that may involve the whole batch, in words."""


def _owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


class IndependenceCheck(TorchFunctionMode):
    """Records a forward pass's torch calls, and whether each acts on every example alone.

    It never changes the pass, and stops following one that has made over `most_bytes`.
    """

    def __init__(self, most_bytes: float = math.inf) -> None:
        super().__init__()
        #: The size of the tensors that the pass made, as far as it was followed.
        self.nbytes = 0
        #: Why the pass is not known to act on each example alone, or None if it is.
        self.obstacle: str | None = "takes a schedule whose passes are not followed"
        self._most_bytes, self._examples = most_bytes, 0
        self._steps: list[object] = []
        #: By `id`, each tensor of the pass, its number, its version and whether it is data.
        self._made: dict[int, tuple[Tensor, int, int, bool]] = {}
        #: The tensors from before the pass. They are known by `id`, and so must stay alive.
        self._outside: list[Tensor] = []

    def repeats(self, other: "IndependenceCheck") -> bool:
        """Whether both passes act on each example alone, by the same calls."""
        return self.obstacle is None and other.obstacle is None and self._steps == other._steps

    def follow(self, run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Record `run`, which calls the model on `inputs`, with examples on their first axis."""
        self.obstacle, self._examples = None, len(inputs[0])
        with self._noting_obstacle():
            self._keep(inputs, True)
        try:
            with self:
                output = run()
            if self.obstacle is None:
                with self._noting_obstacle():
                    data: list[Tensor] = []
                    self._steps.append(self._described(output, data, []))
                    if not data:
                        raise _NotIndependent(_UNSEEN)
            return output
        finally:
            self._made.clear()

    @contextmanager
    def _noting_obstacle(self) -> Iterator[None]:
        try:
            yield
        except _NotIndependent as obstacle:
            self.obstacle = str(obstacle)
            self._made.clear()
            self._outside.clear()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.nbytes > self._most_bytes or function in QUERIES:
            return function(*args, **kwargs)
        call = Call(args, kwargs, [], [], [])
        if self.obstacle is None:
            with self._noting_obstacle():  # before the call, which may write to its operands
                given = self._described((args, tuple(kwargs.items())), call.data, call.fixed)
        try:
            result = function(*args, **kwargs)
        except Exception:  # if the model catches it, it has learnt something of the data
            self.obstacle = self.obstacle or "catches an error from torch"
            raise
        source = _owner(args[0]) if args and isinstance(args[0], Tensor) else None
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor):
                call.results.append(part)
                self.nbytes += part.numel() * part.element_size() * (_owner(part) is not source)
        if self.obstacle is None:
            with self._noting_obstacle():
                self._add(function, call, given)
        return result

    def _add(self, function: Callable[..., Any], call: Call, given: object) -> None:
        if self.nbytes > self._most_bytes:
            raise _NotIndependent("is too large to follow")
        if call.data:
            if not torch.is_grad_enabled():
                raise _NotIndependent("works on its data with gradients off")
            test = TESTS.get(function)
            if not (test and call.results and "out" not in call.kwargs and test(call)):
                name = getattr(getattr(function, "__self__", function), "__name__", None)
                name = name or getattr(function, "__name__", "a function")
                raise _NotIndependent(f"calls {name} in a way that may involve the whole batch")
            if function in RESHAPES:
                given = self._made[id(call.data[0])][1]
        self._steps.append((function, given))
        self._keep(call.results, bool(call.data))

    def _keep(self, tensors: Sequence[Tensor], from_data: bool) -> None:
        for tensor in tensors:
            if from_data and tensor.shape[:1] != (self._examples,):
                raise _NotIndependent("moves its examples off the first axis")
            if tensor.is_inference():
                raise _NotIndependent("works in inference mode")
            self._made[id(tensor)] = tensor, len(self._steps), tensor._version, from_data
            self._steps.append((tensor.shape[from_data:], tensor.dtype))

    def _described(self, value: Any, data: list[Tensor], fixed: list[Tensor]) -> object:
        """`value` in a form that can be compared. Its tensors are added to `data` or `fixed`."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, tuple | list):
            return [self._described(part, data, fixed) for part in value]
        if type(value) not in (Tensor, nn.Parameter) or value.is_inference():
            raise _NotIndependent(f"passes a {type(value).__name__} to torch")
        if id(value) not in self._made:
            fixed.append(value)
            self._outside.append(value)
            return id(value), value._version
        _, number, version, from_data = self._made[id(value)]
        if version != value._version:
            raise _NotIndependent("writes to a tensor through a view, or out of sight")
        (data if from_data else fixed).append(value)
        return (number,)
