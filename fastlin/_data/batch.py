"""A batch: the arguments of one call of the model, and its labels."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._runtime.digest import digest
from .._runtime.errors import FastlinError
from .arrays import input_tensor, is_array, is_keywords, is_numbers, label_tensors
from .collate import collated
from .containers import fields_of, found, is_indivisible, mapped
from .frames import aligned
from .graphs import is_graph, is_list_of_graphs, labels_of_graph
from .layout import NamedParts, joined_labels
from .sparse import rows, stored

if TYPE_CHECKING:
    from .padding import Trim

#: The most examples that a message names.
_NAMED = 32
#: More examples than any batch has.
_IN_A_BATCH = 1 << 32


def _are_plain(values: Iterable[object]) -> bool:
    """Whether all of `values` are ordinary tensors, so that there is nothing to search."""
    for value in values:  # a generator would take twice as long
        if type(value) is not Tensor or value.is_nested:
            return False
    return True


class Inputs(NamedTuple):
    """The arguments of one forward pass. The model is called as `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The places among `tensors` of those that came as tables, lists or SciPy matrices, whose
    #: dtype does not show whether the model takes integers.
    untyped: tuple[int, ...] = ()

    def map(self, function: Callable[[Any], Any]) -> "Inputs":
        args, kwargs, untyped = self
        args = tuple(map(function, args)) if _are_plain(args) else mapped(function, args)
        return Inputs(args, mapped(function, kwargs) if kwargs else {}, untyped)

    def tensors(self) -> list[Tensor]:
        values = [*self.args, *self.kwargs.values()]
        return values if _are_plain(values) else found(values)

    def is_indivisible(self) -> bool:
        """Whether the inputs hold a graph, a packed sequence or the like, so cannot be sliced."""
        return bool(found(self[:2], is_indivisible))

    def examples(self) -> int | None:
        """The length of the first axis, if all the tensors agree on it and it can be divided."""
        if not _are_plain(tensors := [*self.args, *self.kwargs.values()]):
            tensors = [] if self.is_indivisible() else found(tensors)
        lengths = {t.shape[0] for t in tensors if t.ndim}
        return lengths.pop() if len(lengths) == 1 else None

    def is_empty(self) -> bool:
        tensors = [tensor for tensor in self.tensors() if tensor.ndim]
        return not any(map(Tensor.numel, tensors)) and not all(t.size(0) for t in tensors)

    def part(self, start: int, stop: int) -> "Inputs":
        return self.map(lambda tensor: rows(tensor, start, stop))


class Batch(NamedTuple):
    inputs: Inputs
    labels: Tensor | None
    #: The batch's index in a pass over the data, from 0. Empty batches are not counted.
    number: int = 0
    #: True where NumPy masked a label, which is then zero; or None if it masked none.
    masked: Tensor | None = None
    #: Each example's place in the data, in order, if examples can be counted. It is a range unless
    #: they were grouped by length.
    places: Sequence[int] | None = None
    #: The columns that the model is given, if some of the padding is left out.
    trim: "Trim | None" = None
    #: Each example's weight, (N,), or each label's; or None if all are 1.
    weights: Tensor | None = None
    #: If the labels came as a mapping, where each name's lie in `labels`.
    layout: NamedParts | None = None
    #: If it came with labels that are no tensor, the error for a task that needs them.
    unread: str = ""
    #: Whether its labels were the second of a pair, and could have been meant as an input.
    may_be_input: bool = False

    @property
    def name(self) -> str:
        return name_of(self.number, self.places)

    @property
    def trimmed(self) -> Inputs:
        """The inputs as the model gets them."""
        return self.inputs if self.trim is None else self.trim.of(self.inputs)

    def numbered(self, rows: Tensor) -> Tensor:
        """Numbers for the examples in these `rows`, which rise in the order of the user's data."""
        if self.places is None or isinstance(self.places, range):
            return rows + self.number * _IN_A_BATCH
        return rows.new_tensor(self.places)[rows]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return self._with(self.inputs.map(function), function)

    def _with(self, inputs: Inputs, function: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with these `inputs`, and with `function` applied to its other tensors."""
        own = self.labels, self.masked, self.weights
        labels, masked, weights = (None if t is None else function(t) for t in own)
        return self._replace(inputs=inputs, labels=labels, masked=masked, weights=weights)

    def required_labels(self, purpose: str, remedy: str = "") -> Tensor:
        if self.labels is None:
            raise FastlinError(
                self.unread
                or f"{purpose} needs labels, and {self.name} has none. Pass (x, y), or a "
                "mapping with 'labels'. If they are under another key, or one that `forward` also "
                f"takes, give that key as labels= to fit or guard.{remedy}"
            )
        return self.labels

    def copy(self) -> "Batch":
        """A copy that can be kept: a loader may fill the same tensors again for its next batch."""
        return self.map(lambda tensor: tensor.detach().clone())

    def part(self, start: int, stop: int, number: int) -> "Batch":
        part = self._with(self.inputs.part(start, stop), lambda tensor: tensor[start:stop])
        return part._replace(number=number, places=None, trim=None)

    def is_empty(self) -> bool:
        """Whether the batch has no examples. Empty labels suffice, as inputs may be shared."""
        if self.labels is None:
            return self.inputs.is_empty()
        return not self.labels.numel() and 0 in map(Tensor.numel, self.inputs.tensors())

    def contents(self) -> list[Tensor | None]:
        """Dense tensors that together hold all its values."""
        parts = [part.resolve_conj() for tensor in self.inputs.tensors() for part in stored(tensor)]
        packed = found(self.inputs[:2], lambda value: isinstance(value, PackedSequence))
        weights = [] if self.weights is None else [self.weights]
        return [*parts, *(one.batch_sizes for one in packed), self.labels, self.masked, *weights]

    def digest(self, by: Callable[[Iterable[object]], str] = digest) -> str:
        return by(self.contents())


def name_of(number: int, places: Sequence[int] | None) -> str:
    """What a message calls a batch: by its number, or by its examples if they were regrouped."""
    if places is None or isinstance(places, range):
        return f"batch {number}"
    more = f" and {len(places) - _NAMED:,} more" * (len(places) > _NAMED)
    return f"the batch of examples {', '.join(map(str, places[:_NAMED]))}{more}"


def as_inputs(x: Any) -> Inputs:
    """`x` as arguments: a mapping gives keywords, less its labels, and a tuple gives several."""
    if isinstance(x, Inputs):
        return x
    if type(x) is Tensor:
        return Inputs((x,), {})
    untyped = set()

    def converted(value: Any, what: str = "The inputs") -> Any:
        if is_indivisible(value):
            return value
        tensor = input_tensor(value, what)
        if not isinstance(value, Tensor | np.ndarray):
            untyped.add(id(tensor))
        return tensor

    args: tuple[Any, ...] = ()
    kwargs = {}
    if is_keywords(x):
        kwargs = {key: value for key, value in x.items() if key != "labels"}
        for key, value in kwargs.items():
            if isinstance(value, list) and value and isinstance(value[0], list):
                kwargs[key] = converted(value, repr(key))
    elif is_numbers(x) or (type(x) is list and not x):
        args = (converted(x),)
    elif is_list_of_graphs(x):
        args = (collated(x),)
    else:
        args = tuple(x) if type(x) in (tuple, list) else (x,)
    parts = mapped(converted, aligned((args, kwargs)), lambda v: is_array(v) or is_indivisible(v))
    tensors = found(parts) if untyped else ()
    return Inputs(parts[0], parts[1], tuple(at for at, t in enumerate(tensors) if id(t) in untyped))


def one_argument(x: Any) -> Inputs:
    """`x` as the model's one argument, even if it is a mapping, as other libraries pass it."""
    return as_inputs(x if type(x) is Tensor else (x,))


def _own_labels(x: Any) -> Any:
    """The labels that a graph or a dataclass carries, if it carries one set of them."""
    held = labels_of_graph(x) if is_graph(x) else [fields_of(x).get("labels")]
    numeric = len(held) == 1 and (is_array(held[0]) or is_numbers(held) or is_numbers(held[0]))
    return held[0] if numeric else None


def as_batch(item: Any, number: int) -> Batch:
    """A batch from `(x, y)`, `(x,)`, or a bare `x`, which may hold its labels."""
    if isinstance(item, Batch):
        return item._replace(number=number)
    parts: Any = item if type(item) in (tuple, list) else (item,)
    if len(parts) not in (1, 2):
        raise FastlinError(
            f"Batch {number} has {len(parts)} parts. A batch is (x, y), a bare x, or a mapping "
            "with 'labels'. If the third part is each example's weight, pass weights=2 to fit; if "
            "it is a noise sigma, first make it the weight 1 / sigma**2. For a model with several "
            "inputs, use ((x1, x2), y); for several batches, use a list and not a tuple."
        )
    x, y = parts[0], parts[1] if len(parts) == 2 else None
    if type(x) is not Tensor:
        if y is None and is_keywords(x):
            x, y = {key: value for key, value in x.items() if key != "labels"}, x.get("labels")
        elif len(parts) == 1:
            y = _own_labels(x)
        x, y = aligned((x, y))
    if y is not None and is_keywords(y):
        joined, masked, layout = joined_labels(y, number)
        return Batch(as_inputs(x), joined, number, masked, layout=layout)
    labels, masked = (None, None) if y is None else label_tensors(y, number)
    return Batch(as_inputs(x), labels, number, masked)
