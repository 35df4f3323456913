"""Which parts of a user's batch are the model's inputs, the labels and the examples' weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from torch import Tensor

from .._runtime.errors import FastlinError
from .arrays import is_array, is_keywords, is_numbers
from .batch import Batch, Inputs, as_batch
from .containers import fields_of, found, is_indivisible, mapped
from .frames import aligned, is_pandas
from .graphs import is_graph, is_list_of_graphs
from .layout import is_names, quoted
from .signature import Signature
from .weights import weight_tensor

#: The keys under which a mapping's labels are looked for, unless it has "labels".
OTHER_LABEL_KEYS = "label", "target", "targets", "y"
#: The keys of tensors that only number the examples.
_OF_NUMBERING = re.compile(r"(.*_)?(id|idx|index)")
PAIRS = "A pair is read as (x, y): pass two inputs as ((x1, x2), None), and two batches as a list."
_SAVED = "labels", "weights", "of_noise"


def is_key(value: object) -> bool:
    """Whether `value` is a string, other than a number such as YAML makes of 1e-3."""
    return isinstance(value, str) and not re.fullmatch(r"[\d.]+(e[-+]?\d+)?", value)


def _stem(key: object) -> str:
    """A key without its case, its punctuation or its plural."""
    return re.sub(r"[\W_]|s$", "", str(key).lower())


def _named_parts(x: Any) -> Mapping[Any, Any]:
    """What a mapping, a frame, a graph or a dataclass holds under each name."""
    if is_keywords(x) or (is_pandas(x) and x.ndim == 2):
        return dict(x.items())
    if is_graph(x):
        return {name: value for store in x.stores for name, value in store.items()}
    return fields_of(x)


def _is_tensor(value: Any) -> bool:
    return is_array(value) or is_indivisible(value)


def _without_gaps(x: Any, y: Any) -> Any:
    """A graph or a dataclass, in which any labels `y` that it holds are finite, as inputs are."""
    if y is None or type(x) is Tensor or not is_indivisible(x):
        return x
    labels = [id(tensor) for tensor in found(y) if tensor.is_floating_point()]
    return mapped(Tensor.nan_to_num, x, lambda value: id(value) in labels) if labels else x


def _are_alike(x: Any, y: Any) -> bool:
    """Whether the array `x` and `y` could be two batches of inputs."""
    same_type = str(getattr(x, "dtype", "")) == str(getattr(y, "dtype", ""))
    return is_array(y) and same_type and tuple(x.shape[1:]) == tuple(y.shape[1:])


def _without_numbering(tensors: dict[Any, Any]) -> list[Any]:
    """The keys of `tensors`; or of the only real-valued table or images, if the rest are ids."""
    rest = [
        k for k, v in tensors.items() if not _OF_NUMBERING.fullmatch(str(k)) or len(v.shape) > 1
    ]
    lone = tensors[rest[0]] if len(rest) == 1 else None
    plain = isinstance(lone, Tensor) and lone.is_floating_point() and lone.ndim > 1
    return rest if plain else list(tensors)


@dataclass(frozen=True)
class Roles:
    """How to read the user's batches. The default takes labels from "labels", and no weights."""

    #: The key of the labels, if the user gave one; or the keys of several, which name outputs.
    labels: str | list[str] | None = None
    #: The key or the position of the examples' weights; or if `of_noise`, of their noise's size.
    weights: str | int | None = None
    of_noise: bool = False
    #: Whether a batch that lacks those weights is an error, as in a fit or a regression's update.
    needs_weights: bool = False
    signature: Signature = field(default_factory=Signature)

    @classmethod
    def given(cls, labels: Any, weights: Any, noise_std: Any = None) -> "Roles":
        """From `fit`'s arguments. `noise_std` counts only if it is a key."""
        if is_names(labels):
            labels = sorted(set(labels))
        elif not isinstance(labels, str | None):
            raise FastlinError(
                f"labels must be the key under which a batch has its labels, such as 'target', or "
                f"a list of keys, not a {type(labels).__name__}. Pass the labels themselves in the "
                "data, as (x, y)."
            )
        if isinstance(weights, bool) or not isinstance(weights, str | Integral | None):
            raise FastlinError(
                "weights must be the key or the position at which a batch has each example's "
                f"weight, not a {type(weights).__name__}. Pass (x, y, w) as data, and weights=2."
            )
        if (of_noise := is_key(noise_std)) and weights is not None:
            raise FastlinError(
                f"noise_std={noise_std!r} and weights={weights!r} both set each example's noise. "
                "Pass one of them."
            )
        key = noise_std if of_noise else int(weights) if isinstance(weights, Integral) else weights
        return cls(labels, key, of_noise, needs_weights=key is not None)

    def describe(self) -> dict[str, Any]:
        """What a file keeps, as keywords for this class."""
        return {name: getattr(self, name) for name in _SAVED}

    @property
    def keys(self) -> list[str]:
        """The keys that the user named."""
        return [k for k in (self.labels, *self.label_names, self.weights) if isinstance(k, str)]

    @property
    def label_names(self) -> tuple[str, ...]:
        """The keys of the labels, if the user gave a list of them."""
        return tuple(self.labels) if isinstance(self.labels, list) else ()

    def batch(self, item: Any, number: int) -> Batch:
        if isinstance(item, Batch):
            return item._replace(number=number)
        if type(item) is Tensor and self.weights is None:  # there is nothing to take apart
            return Batch(Inputs((item,), {}), None, number)
        parts = list(item) if type(item) in (tuple, list) else [item]
        weights = self._take_weights(parts, number)
        if len(parts) > 2 and weights is not None:
            raise FastlinError(
                f"Batch {number} has {len(parts)} parts beside its weights. Pass just (x, y, w); "
                "or for a model with several inputs, ((x1, x2), y, w)."
            )
        if len(parts) not in (1, 2):
            return as_batch(parts, number)  # which says what is wrong
        second = parts[1] if len(parts) == 2 else None
        x, y = self._split(parts[0], second, number)
        if type(x) is not Tensor or weights is not None:
            x, y, weights = aligned((x, y, weights))
        required = self.signature.required  # a sequence-to-sequence model is given its "labels"
        if second is not None and len({*required} - {"labels"}) > 1 and is_array(x):
            raise FastlinError(
                f"The model's forward needs {quoted(required)}, but batch {number} "
                f"has one input. {PAIRS}"
            )
        paired = second is not None and not is_keywords(x)
        try:
            batch = as_batch([x] if y is None and len(parts) == 1 else [x, y], number)
        except FastlinError as error:  # if the inputs are at fault, it is raised again
            batch = as_batch([x, None], number)._replace(unread=str(error))
            if paired and self._reads_a_second(x):
                raise FastlinError(f"{error} {PAIRS}") from error
        if y is None and self.labels and is_keywords(parts[0]):
            if len(parts[0]) > len(batch.inputs.args) + len(batch.inputs.kwargs):
                fault = f"labels={self.labels!r} names nothing in batch {number}"
                batch = batch._replace(unread=f"{fault}, which has the keys {quoted(parts[0])}.")
        if paired and is_array(x) and (self.signature.takes_two or _are_alike(x, y)):
            batch = batch._replace(may_be_input=True)
        if weights is None:
            return batch
        return batch._replace(weights=weight_tensor(weights, number, of_noise=self.of_noise))

    def _reads_a_second(self, x: Any) -> bool:
        """Whether `forward` names an input to follow `x`, and has no argument for labels."""
        signature = self.signature
        named = signature.takes_two and len(signature.names) > 1
        return named and is_array(x) and not signature.takes_labels

    def filled_batch(self, item: Any, number: int) -> Batch | None:
        """`batch`, or None if it has no examples, as when a `collate_fn` dropped them all."""
        if item is None or (type(item) in (tuple, list, dict) and not item):
            return None
        batch = self.batch(item, number)
        return None if batch.is_empty() else batch

    def label_key(self, mapping: Mapping[Any, Any]) -> Any:
        """The key of a mapping's labels, or None. It is never guessed to be an input's."""
        if self.label_names:
            return None
        if self.labels is not None or "labels" in mapping:
            return self.labels or "labels"
        others = [key for key in mapping if key != self.weights]
        keys = [k for k in OTHER_LABEL_KEYS if k in others and not self.signature.may_read(k)]
        if len(keys) > 1 and self.signature.takes_any:  # whose forward ignores them all
            return None
        if len(keys) > 1:
            raise FastlinError(
                f"A batch has the keys {quoted(keys)}, any of which may hold its labels. Say "
                f"which, as in labels={keys[0]!r}."
            )
        return keys[0] if keys and len(others) > 1 else None

    def _take_weights(self, parts: list[Any], number: int) -> Any:
        """The weights that a batch's `parts` hold, if any. A part of their own is removed."""
        if (key := self.weights) is None:
            return None
        misspelt = False
        if isinstance(key, int):
            there = len(parts) > 2 and 0 < abs(key) < len(parts)  # a pair is always (x, y)
            weights, held = parts.pop(key) if there else None, f"{len(parts)} part(s)"
        else:
            named = {name: value for part in parts for name, value in _named_parts(part).items()}
            weights, held = named.get(key), f"the keys {quoted(named)}" if named else "no keys"
            others = {*named} - {*self.keys, *self.signature.inputs}
            misspelt = _stem(key) in map(_stem, others)
        if weights is None and (self.needs_weights or misspelt):
            raise FastlinError(
                f"{'noise_std' if self.of_noise else 'weights'}={key!r} names nothing in batch "
                f"{number}, which has {held}. Pass batches (x, y, w) or (x, None, w) with "
                "weights=2, or mappings with a key for each example's weight or noise. Where all "
                "examples count alike, pass ones."
            )
        return weights

    def _split(self, x: Any, y: Any, number: int) -> tuple[Any, Any]:
        """The inputs, as `as_batch` takes them, and the labels: `y`, or those that `x` holds."""
        if is_keywords(y) and self.keys:
            y = self._chosen(y) if self.labels else {k: y[k] for k in y if k != self.weights}
        if type(x) in (tuple, list):
            return (x,) if self._is_one_argument(x, y) else x, y
        if is_keywords(x):
            key = self.label_key(x)
            # A key that the user named is an input as well, if `forward` cannot do without it.
            needed = {*self.signature.required} - {"labels"} | {*(self.signature.entries or ())}
            taken = {"labels", key, *self.keys} - needed
            inputs = {name: value for name, value in x.items() if name not in taken}
            if y is None and (self.label_names or key is not None):
                y = self._chosen(x) if self.label_names else x.get(key)
            return self._arguments(inputs, number), y
        if y is None and not self.labels and is_array(own := fields_of(x).get("labels")):
            y = own
        if not self.keys:
            return _without_gaps(x, y), y
        if y is None or (self.label_names and is_pandas(y)):
            y = self._chosen(_named_parts(x if y is None else y))
        return _without_gaps(self.without_columns(x), y), self.without_columns(y)

    def _chosen(self, parts: Mapping[Any, Any]) -> Any:
        """The labels that the user named among `parts`: one, a mapping of several, or None."""
        if not self.label_names:
            return parts.get(self.labels)
        return {name: parts[name] for name in self.label_names if name in parts} or None

    def without_columns(self, table: Any) -> Any:
        """A frame without the columns that the user named. Anything else stays as it is."""
        is_frame = is_pandas(table) and table.ndim == 2
        return table.drop(columns=self.keys, errors="ignore") if is_frame else table

    def _is_one_argument(self, x: Any, y: Any) -> bool:
        """Whether a tuple or a list goes to `forward` whole, as it cannot take the items apart.

        So do a detector's images, however few, which each have a mapping as their labels.
        """
        most, required = self.signature.positional, self.signature.required
        if type(y) in (tuple, list) and 0 < len(y) == len(x) and all(map(is_keywords, y)):
            if not self.signature.takes_two or (most is None and len(required) < 2):
                return True
        too_many = most is not None and 0 < most < len(x) and len(required) < 2
        return too_many and not (is_numbers(x) or is_list_of_graphs(x))

    def _arguments(self, inputs: dict[Any, Any], number: int) -> Any:
        """A mapping's `inputs` as `forward` can take them, without metadata that it cannot."""
        signature = self.signature
        if signature.entries is not None:
            first, *rest = signature.names
            if first not in inputs or is_array(inputs[first]):  # or else that is the mapping
                keywords = {name: inputs[name] for name in rest if name in inputs}
                return {first: inputs} | keywords if keywords else (inputs,)
        own = {key: value for key, value in inputs.items() if key in signature.names}
        others = {key: value for key, value in inputs.items() if key not in own}
        if not others or (signature.takes_any and not signature.unfilled(own)):
            return inputs
        tensors = [key for key, value in others.items() if _is_tensor(value)]
        if not (unfilled := signature.unfilled(own)):
            # A tensor may be a misnamed input, or weights that the user expects to count.
            spare = len(own) == len(signature.names)
            if all(spare and key != "w" and "weight" not in str(key) for key in tensors):
                return own
            raise self._ambiguous(tensors, number)
        if len(tensors) > 1 and all(is_array(others[key]) for key in tensors):
            tensors = _without_numbering({key: others[key] for key in tensors})
        tensors = tensors or [k for k, v in others.items() if is_numbers(v) or found(v, _is_tensor)]
        if not tensors:
            return inputs
        if len(tensors) > 1 or len(unfilled) > 1:
            raise self._ambiguous(tensors, number)
        lone = others[tensors[0]]
        if own or signature.positional == 0:
            return own | {unfilled[0]: lone}
        return lone if is_numbers(lone) else (lone,)

    def _ambiguous(self, keys: list[Any], number: int) -> FastlinError:
        named = f"weights={keys[-1]!r}"
        named = named if self.labels else f"labels={keys[-1]!r} or {named}"
        return FastlinError(
            f"Batch {number} has tensors under {quoted(keys)}, but the model's forward takes "
            f"{quoted(self.signature.names)}. If one holds the labels or the examples' weights, "
            f"name it, as in {named}. Otherwise give the inputs the names of those arguments, or "
            "delete the other keys in the data set or the loader's collate_fn. If forward "
            "takes the whole mapping, annotate its argument as a dict."
        )
