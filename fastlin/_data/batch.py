"""One batch: the arguments of one call of the model, and its labels."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.digest import digest
from .._runtime.errors import FastlinError


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "biuf":
        raise FastlinError(
            f"An array of dtype {value.dtype} is not numeric. Convert it to numbers."
        )
    value = np.require(value, value.dtype.newbyteorder("="), ["C"])
    if not value.flags.writeable:  # torch would warn; but data is only read, and may be huge
        interface = value.__array_interface__ | {"data": (value.ctypes.data, False)}
        value = np.asarray(SimpleNamespace(__array_interface__=interface, owner=value))
    return torch.from_numpy(value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each array in it. Containers keep their types."""
    if is_array(value):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: _mapped(function, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        result = copy.copy(value)
        for key, item in items.items():
            result[key] = item
        return result
    if isinstance(value, tuple | list):
        parts = [_mapped(function, item) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


class Inputs(NamedTuple):
    """The arguments of one forward pass. The model is called as `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, function: Callable[[Any], Any]) -> "Inputs":
        return Inputs(_mapped(function, self.args), _mapped(function, self.kwargs))

    def tensors(self) -> list[Tensor]:
        if not self.kwargs and all(type(value) is Tensor for value in self.args):
            return list(self.args)
        found: list[Tensor] = []
        self.map(found.append)
        return found

    def examples(self) -> int | None:
        """The length of the first axis, if all the tensors agree on it."""
        lengths = {len(tensor) for tensor in self.tensors() if tensor.ndim}
        return lengths.pop() if len(lengths) == 1 else None

    def is_empty(self) -> bool:
        tensors = self.tensors()
        return bool(tensors) and not any(tensor.numel() for tensor in tensors)

    def part(self, start: int, stop: int) -> "Inputs":
        return self.map(lambda tensor: tensor[start:stop] if tensor.ndim else tensor)


class Batch(NamedTuple):
    inputs: Inputs
    labels: Tensor | None
    #: Its place in a pass over the data, from 0.
    number: int = 0
    #: True where NumPy masked a label, which is then zero; or None if it masked none.
    masked: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        labels, masked = (None if t is None else function(t) for t in (self.labels, self.masked))
        return Batch(self.inputs.map(function), labels, self.number, masked)

    def required_labels(self, purpose: str, remedy: str = "") -> Tensor:
        if self.labels is None:
            raise FastlinError(
                f"{purpose} needs labels, and batch {self.number} has none. Pass (x, y), or a "
                f"mapping with 'labels'.{remedy}"
            )
        return self.labels

    def copy(self) -> "Batch":
        """A copy that can be kept: a loader may fill the same tensors again for its next batch."""
        return self.map(lambda tensor: tensor.detach().clone())

    def part(self, start: int, stop: int, number: int) -> "Batch":
        labels, masked = (None if t is None else t[start:stop] for t in (self.labels, self.masked))
        return Batch(self.inputs.part(start, stop), labels, number, masked)

    def digest(self) -> str:
        return digest([*self.inputs.tensors(), self.labels])


def _numbers(value: Any, what: str) -> Tensor:
    try:
        return _tensor(value) if is_array(value) else _tensor(np.asarray(value))
    except (ValueError, FastlinError) as error:
        raise FastlinError(
            f"{what} cannot be made into a tensor of numbers ({error}). Pass tensors or numeric "
            "arrays; from a tokenizer, ask for padding=True and return_tensors='pt'."
        ) from error


def as_inputs(x: Any) -> Inputs:
    """`x` as arguments: a mapping gives keywords, less its labels, and a tuple gives several."""
    if isinstance(x, Inputs):
        return x
    if isinstance(x, Mapping):
        kwargs = {key: value for key, value in x.items() if key != "labels"}
        for key, value in kwargs.items():
            if isinstance(value, list) and value and isinstance(value[0], list):
                kwargs[key] = _numbers(value, repr(key))
        return Inputs((), kwargs).map(_tensor)
    return Inputs(tuple(x) if type(x) in (tuple, list) else (x,), {}).map(_tensor)


def one_argument(x: Any) -> Inputs:
    """`x` as the model's one argument, even if it is a mapping, as other libraries pass it."""
    return as_inputs((x,))


def as_batch(item: Any, number: int) -> Batch:
    """A batch from `(x, y)`, `(x,)`, a bare `x`, or a mapping that may hold `labels`."""
    if isinstance(item, Batch):
        return item._replace(number=number)
    labels = None
    if type(item) in (tuple, list):
        if len(item) not in (1, 2):
            raise FastlinError(
                f"Batch {number} has {len(item)} parts. A batch is (x, y), a bare x, or a mapping "
                "with 'labels'. For a model with several inputs, use ((x1, x2), y); for several "
                "batches, use a list and not a tuple."
            )
        item, labels = item[0], item[1] if len(item) == 2 else None
    if labels is None and isinstance(item, Mapping):
        labels = item.get("labels")
    masked = None
    if np.ma.is_masked(labels):
        masked, labels = _tensor(np.ma.getmaskarray(labels)), np.ma.filled(labels, 0)
    labels = None if labels is None else _numbers(labels, f"The labels of batch {number}")
    return Batch(as_inputs(item), labels, number, masked)
