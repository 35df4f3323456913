"""Plain strings, tokenised as a Hugging Face pipeline would. The library is not imported."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._runtime.errors import REFUSALS, FastlinError, summary
from .arrays import is_array, is_numbers
from .collate import with_batches
from .frames import aligned, is_pandas
from .layout import quoted
from .roles import OTHER_LABEL_KEYS
from .samplers import bare, replicas_of
from .tokens import IGNORED, Conventions

#: The names of a text and of its partner, for a tokenizer.
_PAIR = "text", "text_pair"


def is_pipeline(model: object) -> bool:
    return hasattr(model, "_preprocess_params") and not isinstance(model, nn.Module)


def _only_iterates(data: Any) -> bool:
    """Whether `data` is a source of batches other than torch's, such as a user's own loader."""
    return isinstance(data, Iterable) and not (
        isinstance(data, Dataset) or hasattr(data, "__getitem__")
    )


@dataclass(frozen=True)
class _Changed:
    """A `function` of each batch of a `source`, which can be read as often as that can."""

    function: Callable[[Any], Any]
    source: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.function, self.source)


def _first(values: Any) -> Any:
    """The first entry, other than a missing one, of something that holds several; or None."""
    if isinstance(values, str | Tensor | Mapping | DataLoader | IterableDataset):
        return None
    indexed = hasattr(values, "__len__") and hasattr(values, "__getitem__")
    if not indexed or getattr(values, "ndim", 1) != 1:
        return None
    entries = values.array if is_pandas(values) else values
    present = (entries[at] for at in range(len(values)))
    return next((entry for entry in present if not _is_missing(entry)), None)


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"


def _has_texts(values: Any) -> bool:
    return isinstance(_first(values), str)


def _columns(data: Any) -> Any:
    """A table or a sequence of examples with texts, as a mapping or a tuple of columns."""
    if is_pandas(data) and data.ndim == 2:
        return dict(data.items())
    if hasattr(data, "column_names") and hasattr(data, "__len__") and not isinstance(data, Mapping):
        names = data.column_names
        return data if "input_ids" in names else {name: list(data[name]) for name in names}
    if isinstance(data, tuple) and not isinstance(data[0] if data else None, Mapping):
        return data
    first = _first(data)
    named = isinstance(first, Mapping) and "input_ids" not in first
    if not (named or isinstance(first, tuple)):
        return data
    if not any(isinstance(v, str) for v in (first.values() if named else first[:1])):
        return data
    rows = [data[at] for at in range(len(data))]
    if named:
        return {name: [row.get(name) for row in rows] for name in first}
    return tuple(map(list, zip(*rows, strict=True)))


@dataclass(frozen=True)
class Texts:
    """Reads data that holds texts, in any form, for a `pipeline`'s model."""

    pipeline: Any
    conventions: Conventions

    def read(self, data: Any) -> Any:
        """`data`, with its texts tokenised and class names numbered. Other data is unchanged."""
        if isinstance(data := bare(data), DataLoader):
            return with_batches(data, self._collated)
        if isinstance(data, Iterator):
            return map(self._collated, data)
        if _only_iterates(data) and not (replicas_of(data) or is_array(data)):
            return _Changed(self._collated, data)
        if type(data) is not list or _has_texts(data):
            return self._batch(data)
        if len(data) == 2 and _has_texts(data[0]) and self._are_labels(data[1]):
            return self._batch(tuple(data))
        columns = _columns(data)
        return list(map(self._collated, data)) if columns is data else self._batch(columns)

    def _are_labels(self, values: Any) -> bool:
        """Whether the second of a list of two is the first's labels, and not a batch of texts."""
        if is_array(values) or is_numbers(values):
            return True
        names = set(self.pipeline.model.config.id2label.values())
        return _has_texts(values) and all(_is_missing(v) or v in names for v in _entries(values))

    def _collated(self, batch: Any) -> Any:
        """A loader makes a list of the parts of a batch, which is not one of examples."""
        is_of_parts = type(batch) is list and not isinstance(_first(batch), str | Mapping)
        return self._batch(tuple(batch) if is_of_parts else batch)

    def _batch(self, item: Any) -> Any:
        item = _columns([item] if isinstance(item, str) else item)
        if _has_texts(item):
            return self._encoded(item)
        if isinstance(item, Mapping):
            return self._table(item)
        if type(item) not in (tuple, list) or not item:
            return item
        x, *rest = aligned(tuple(item))
        return self._batch(x), *map(self._numbered, rest)

    def _table(self, table: Mapping[Any, Any]) -> Any:
        """The tokens of a table's texts, beside its labels and weights."""
        roles = self.conventions.roles
        table = {name: [v] if isinstance(v, str) else v for name, v in table.items()}
        kept = [name for name in table if name in (*roles.keys, "labels", *OTHER_LABEL_KEYS)]
        texts = [name for name, values in table.items() if name not in kept and _has_texts(values)]
        if not texts or "input_ids" in table:
            return table
        if "text" in texts:
            texts = [name for name in _PAIR if name in texts]
        elif len(texts) > 1:
            raise FastlinError(
                f"The columns {quoted(texts)} all hold strings. Name the one to read "
                "'text', and its partner in a pair 'text_pair'; or pass (texts, labels)."
            )
        encoding = self._encoded(*(table[name] for name in texts))
        return encoding | {name: self._numbered(table[name]) for name in kept}

    def _numbered(self, labels: Any) -> Any:
        """Class names as the model's numbers for them. Other labels are unchanged."""
        if not _has_texts(labels):
            return labels
        names = self.pipeline.model.config.id2label
        numbers = {name: int(number) for number, name in names.items()}
        if unknown := [name for name in labels if not _is_missing(name) and name not in numbers]:
            raise FastlinError(
                f"The label {unknown[0]!r} is not among the model's classes, such as "
                f"{quoted(list(numbers)[:8])}. Use those names or their numbers. "
                "Pass a pair of texts as {'text': ..., 'text_pair': ...}."
            )
        return np.array([IGNORED if _is_missing(name) else numbers[name] for name in labels])

    def _encoded(self, *columns: Any) -> dict[str, Tensor]:
        """The tokens of one column of texts, or of two that are paired, padded to one length."""
        if getattr(self.pipeline, "tokenizer", None) is None:
            raise FastlinError(
                f"The {type(self.pipeline).__name__} has no tokenizer, so it cannot read strings. "
                "Pass the tensors that its processor makes."
            )
        rows = zip(*map(_entries, columns), strict=True)
        encoding = self.conventions.collated([self._tokens(at, r) for at, r in enumerate(rows)])
        return dict(encoding)

    def _tokens(self, at: int, texts: tuple[Any, ...]) -> dict[str, Tensor]:
        pipeline = self.pipeline
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise FastlinError(f"Text {at} is {wrong[0]!r}, not a string. Fill it in or drop it.")
        given = dict(zip(_PAIR, map(str, texts), strict=True)) if texts[1:] else str(texts[0])
        try:
            made = pipeline.preprocess(given, **copy.deepcopy(pipeline._preprocess_params))
            pieces = list(made) if isinstance(made, Iterator) else [made]
        except REFUSALS as error:
            raise FastlinError(
                f"The {type(pipeline).__name__} could not tokenise text {at} ({summary(error)})."
            ) from error
        if len(pieces) != 1:
            raise FastlinError(
                f"The {type(pipeline).__name__} makes {len(pieces)} inputs of text {at}, and "
                "fastlin needs one. Tokenise the inputs yourself, and pass those."
            )
        tokens = {name: t[0] for name, t in pieces[0].items() if isinstance(t, Tensor)}
        if not 0 < (length := len(tokens["input_ids"])) <= pipeline.tokenizer.model_max_length:
            raise FastlinError(
                f"Text {at} has {length:,} tokens, and the model takes from 1 to "
                f"{pipeline.tokenizer.model_max_length:,}. To cut long texts short, build the "
                "pipeline with truncation=True."
            )
        return tokens


def _entries(column: Any) -> list[Any]:
    """A column's values in order. Iterating over a torch Dataset might never end."""
    return column.tolist() if is_pandas(column) else [column[at] for at in range(len(column))]
