"""The user's data, in any of its forms, as passes over numbered batches."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from .._runtime.arguments import integer
from .._runtime.digest import digest
from .._runtime.errors import FastlinError, warn
from .._runtime.ranks import Ranks
from .arrays import is_array, is_numbers
from .batch import Batch
from .collate import collated
from .containers import fields_of, is_indivisible
from .dealt import Dealt, Elsewhere
from .graphs import is_edge_index, is_list_of_graphs
from .padding import Group, Padding
from .replay import Loader
from .samplers import undivided, whole_of
from .sparse import in_row_order
from .tokens import Conventions, is_of_examples


def _is_pair(data: Any) -> bool:
    """Whether a list is `[x, y]`, as a loader yields it, and not two batches."""
    if not isinstance(data, list) or len(data) != 2 or not is_array(y := data[1]):
        return False
    if is_indivisible(x := data[0]) or is_indivisible(y) or not is_array(x):
        return is_indivisible(x) and not is_indivisible(y)
    if x.shape[:1] != y.shape[:1] or len(x.shape) != len(y.shape):
        return bool(x.shape[:1] == y.shape[:1])
    whole = getattr(x, "_base", None)
    if whole is None or whole is not getattr(y, "_base", None):  # not the halves of one tensor
        warn(
            "a list of two arrays of equal length is read as two batches of inputs. Pass (x, y) "
            "for inputs and labels, or [(a,), (b,)] for two batches."
        )
    return False


def _is_plain_loader(source: object) -> bool:
    return type(source) is DataLoader and not isinstance(source.dataset, IterableDataset)


def _is_whole(data: Any) -> bool:
    """Whether `data` is all the examples at once, and not a source of batches or of examples."""
    if isinstance(data, Mapping) and data and all(map(is_of_examples, data.values())):
        raise FastlinError(f"The data has several splits, {', '.join(map(repr, data))}. Pass one.")
    if isinstance(data, tuple | Mapping):
        return True
    if hasattr(data, "column_names"):
        return False
    if isinstance(data, Dataset) or (isinstance(data, Iterable) and fields_of(data)):
        return False
    return is_array(data) or is_indivisible(data) or _is_pair(data)


def _keeping_masks(source: Any) -> Any:
    """`source`, or a copy of it if it is a loader whose default `collate_fn` would drop masks."""
    plain = type(source) is DataLoader and source.collate_fn is default_collate
    if not plain or type(source.dataset) is TensorDataset:
        return source
    loader = copy.copy(source)
    loader.collate_fn, loader._iterator = collated, None
    return loader


class Batches:
    """The data as a sequence of batches. Batches that the user made stay as they are."""

    def __init__(
        self,
        data: Any,
        batch_size: int | None,
        default_size: int = 32,
        read: Callable[[Any], Batch] | None = None,
        conventions: Conventions | None = None,
        whole: Batch | None = None,
    ) -> None:
        """With `read`, `data` is another library's iterable, whose items it turns into batches.

        A `whole` that has been read already takes the place of `data`.
        """
        self.size = default_size if batch_size is None else integer("batch_size", batch_size)
        self._size_given, self.conventions = batch_size is not None, conventions or Conventions()
        #: All the examples at once, if that is how they came.
        self.whole: Batch | None = None
        self._examples = 0
        self._counted: int | None = None
        #: Whether cutting `whole` changes the model's output, or None until that has been tried.
        self.cut_matters: bool | None = None
        #: If it does not, the bytes that a forward pass writes for each example, or 0 if unknown.
        self.row_bytes = 0.0
        #: While a pass may take larger batches, the size to go back to.
        self.usual_size: int | None = None
        #: Whether trimming its padding has been tried; and if that is done, how, and the batches.
        self.padding_tried = self.regrouped = False
        self.padding: Padding | None = None
        self._worth, self._groups = math.inf, list[Group]()
        self._source: Iterable[Any] = ()
        #: Whether the batches are made here, rather than by the user.
        self._made_here = True
        roles = self.conventions.roles
        data = undivided(data)
        if type(data) is TensorDataset and read is None:
            data = tuple(data.tensors)
        if whole is not None:
            self._hold(whole)
        elif read is not None:
            self._source = list(map(read, data)) if isinstance(data, list | tuple) else data
        elif is_numbers(data):
            self._hold(roles.batch((data,), 0))
        elif type(data) is torch.Tensor or _is_whole(data):
            self._hold(self.conventions.with_decoder_inputs(roles.batch(data, 0)))
        elif isinstance(data, Dataset) or is_list_of_graphs(data) or is_of_examples(data):
            self._source = self._loader_of(data)
        elif isinstance(data, str | bytes) or not isinstance(data, Iterable):
            raise FastlinError(
                "The data must be a DataLoader, a Dataset, a list of batches or a tuple (x, y) of "
                f"tensors or arrays, not a {type(data).__name__}."
            )
        elif batch_size not in (None, getattr(data, "batch_size", None)):
            raise FastlinError(
                f"batch_size={batch_size} was given, but the data already comes in batches, which "
                "are never split. Leave batch_size out, or pass a Dataset or tensors."
            )
        else:
            self._source, self._made_here = _keeping_masks(data), False
        if isinstance(items := self._source, list):
            self._source = [item for at, item in enumerate(items) if roles.filled_batch(item, at)]
        #: Whether every pass gives the same batches.
        self.fixed = self.whole is not None or isinstance(self._source, list)
        #: Whether batches may be read early. Other iterables could change the model as they go.
        self.may_read_ahead = self.fixed or _is_plain_loader(self._source)
        self.repeatable = not isinstance(self._source, Iterator)
        self.count = -(-self._examples // self.size) if self.whole else self._length(self._source)
        self._peeked: list[Batch] = []
        self._open: Iterator[Batch] | None = None
        #: Reads the data afresh in each pass. None if the batches are `fixed`.
        self.loader = None if self.fixed else Loader(self._source, read, roles)
        #: Once every pass must be the same: the error if one is not, and the batches' digests.
        self._if_changed: str | None = None
        self._digests: list[str | None] = []

    def _loader_of(self, dataset: Any) -> DataLoader[Any]:
        if not isinstance(dataset, Sized | IterableDataset):
            raise FastlinError("The Dataset has no __len__. Give it one, or pass a DataLoader.")
        # Its own generator: a loader otherwise draws from the global one on every pass.
        settings: Any = {"collate_fn": self.conventions.collated, "generator": torch.Generator()}
        return DataLoader(cast(Any, dataset), self.size, **settings)

    def _hold(self, whole: Batch) -> None:
        inputs, examples = whole.inputs, whole.inputs.examples()
        ragged = whole.layout is not None and whole.layout.flat
        if examples is None or ragged:
            if ragged or inputs.is_indivisible() or any(map(is_edge_index, inputs.tensors())):
                self._source, self._made_here = [whole], False
                return
            if not (shapes := [tuple(tensor.shape) for tensor in whole.inputs.tensors()]):
                raise FastlinError(
                    "The inputs hold no tensors. Pass tensors or arrays with one row for each "
                    "example; from a tokenizer, ask for return_tensors='pt'."
                )
            raise FastlinError(
                f"The inputs, of shapes {shapes}, have no common first axis to take batches along. "
                "Pass tensors or arrays with one row for each example, or a list of batches."
            )
        if whole.labels is not None and whole.labels.shape[:1] != (examples,):
            raise FastlinError(
                f"There are {examples} inputs, but the labels have shape "
                f"{tuple(whole.labels.shape)}. Give one label for each input. If the model takes "
                "the sequence first, pass a list of batches, such as [(x, y)]."
            )
        if whole.weights is not None and len(whole.weights) != examples:
            raise FastlinError(
                f"There are {examples} inputs, but the weights have shape "
                f"{tuple(whole.weights.shape)}. Give one weight for each input."
            )
        for value in (*inputs.args, *inputs.kwargs.values()) if examples > self.size else ():
            if (
                isinstance(value, list | tuple)
                and len(value) == examples
                and not is_array(value[0])
            ):
                raise FastlinError(
                    "One input is a Python list with an entry for each example, which cannot be "
                    "split into batches. Make it a tensor, or pass a list of batches."
                )
        self.whole, self._examples = Batch(inputs.map(in_row_order), *whole[1:]), examples

    @staticmethod
    def _length(source: Any) -> int | None:
        try:
            return len(source) if isinstance(source, Sized) else None
        except TypeError:  # a loader over an iterable data set
            return None

    def warn_of_default_size(self) -> None:
        """Warn a model that uses batch statistics, if the size of its batches was not given."""
        if not self._size_given and self._made_here and self.count != 1:
            warn(
                "the model normalises by each batch's own statistics, so its output depends on the "
                f"default batch size of {self.size}. Pass the batch_size that it was trained with."
            )

    def spare_global_generator(self) -> None:
        """Keep a loader from drawing a seed for workers that it lacks: a fit may be shuffling."""
        source: Any = self._source
        if self.loader and _is_plain_loader(source) and not source.num_workers:
            self.loader.source = copy.copy(source)
            self.loader.source.generator = source.generator or torch.Generator()

    def keep_whole(self) -> None:
        """Make data that came all at once a single batch."""
        self.resize(self._examples)

    def trim(self, padding: Padding | None, regroup: bool = False, worth: float = math.inf) -> None:
        """Trim the `padding` of data that came whole, or with None stop. See `Padding.groups`."""
        self.padding, self.regrouped, self._worth = padding, regroup, worth
        self.resize(self.size)

    def untrim(self) -> None:
        """Go back to the batches as they were before any trial of trimming."""
        self.padding_tried = False
        if self.padding:
            self.trim(None)

    @cached_property
    def examples(self) -> int | None:
        """How many examples there are, if that can be told without a pass."""
        source = self._source
        if self.fixed:
            sizes = (
                [self._examples] if self.whole else [b.inputs.examples() for b in self.at_hand()]
            )
            return None if None in sizes else sum(filter(None, sizes))
        if isinstance(source, DataLoader) and source.batch_size:
            iterable = isinstance(source.dataset, IterableDataset)
            return self._length(source.dataset if iterable else source.sampler)
        return None

    @property
    def resizable(self) -> bool:
        """Whether the size of the batches was left to fastlin."""
        source = self._source
        own = self.whole is not None or (self._made_here and isinstance(source, DataLoader))
        return own and not (self._size_given or self.cut_matters)

    @property
    def is_grown(self) -> bool:
        """Whether the batches are larger than their `usual_size`."""
        return self.usual_size is not None and self.size > self.usual_size

    @property
    def is_batch_first(self) -> bool:
        """Whether the model's library is known to take examples along the first axis."""
        return self.conventions.native

    def resize(self, size: int) -> None:
        """Make `resizable` batches of another size. The first pass has not gone beyond `peek`."""
        self.size, self.count = size, self.examples and -(-self.examples // size)
        self._groups = (
            self.padding.groups(size, self.regrouped, self._worth) if self.padding else []
        )
        self.count = len(self._groups) or self.count
        if self.loader and isinstance(self._source, DataLoader):
            generator, self._source = self._source.generator, self._loader_of(self._source.dataset)
            self._source.generator, self.loader.source = generator, self._source
        self.restart()

    def limit_logits(self, device: torch.device, budget: int) -> None:
        """Make `resizable` batches small enough for a language model's output on `device`."""
        if self.conventions.vocabulary and self.resizable:
            size = self.conventions.batch_size(self.peek(1)[0].inputs, self.size, device, budget)
            if size < self.size:
                self.resize(size)

    @property
    def numbered(self) -> int:
        """After a pass, how many examples it had; or batches, if examples could not be counted."""
        return self._examples or self._counted or self.count or 0

    def typical_size(self) -> int:
        return self.size if self._made_here else self.peek(1)[0].inputs.examples() or self.size

    def order(self) -> list[int] | None:
        """The examples' places, in the order in which a pass takes them, if that is another."""
        return [at for g in self._groups for at in g.places.tolist()] if self.regrouped else None

    def _at(self, number: int) -> Batch:
        if (batch := self.whole) is not None:
            places, trim = self._groups[number] if self._groups else (None, None)
            if self.regrouped and places is not None:
                # Indexing by a tensor on the host would wait for the device.
                at = partial(torch.from_numpy(places).to, non_blocking=True)
                batch = batch.map(lambda t: t[at(t.device)] if t.ndim else t)
                return batch._replace(number=number, places=places.tolist(), trim=trim)
            own = range(number * self.size, min((number + 1) * self.size, self._examples))
            batch = batch if self.count == 1 else batch.part(own.start, own.stop, number)
            return batch._replace(places=own, trim=trim)
        assert isinstance(self._source, list)
        batch = self.conventions.roles.batch(self._source[number], number)
        return self.conventions.with_decoder_inputs(batch)

    def at_hand(self) -> Iterator[Batch]:
        """Every batch if the data is `fixed`, and otherwise none."""
        return map(self._at, range((self.count or 0) if self.fixed else 0))

    def _fresh(self) -> Iterator[Batch]:
        seen, done = 0, cast(int | None, 0)
        for batch in self.loader or self.at_hand():
            if self.whole is None:
                count = batch.inputs.examples()
                places = None if done is None or count is None else range(done, done + count)
                batch, done = batch._replace(places=places), places.stop if places else None
            if not isinstance(batch, Elsewhere):
                batch = self.conventions.with_decoder_inputs(batch)
            self._check_repeats(seen, batch)
            seen += 1
            yield batch
        if not seen and self.loader and self.loader.passes > 1:
            raise FastlinError(
                "The data was empty on a second pass, so it can be read only once. Pass a list of "
                "batches, or a loader that starts afresh each time."
            )
        if not seen:
            raise FastlinError(
                "The data is empty. Pass at least one example; if it is an iterator that has "
                "already been used, pass a list or a DataLoader."
            )
        self._check_repeats(seen, None)
        self.count, self._counted = seen, done

    def __iter__(self) -> Iterator[Batch]:
        rest, self._open = self._open, None
        return self._fresh() if rest is None else chain(self._peeked, rest)

    def peek(self, count: int) -> list[Batch]:
        """Return the first `count` batches without consuming them: the first pass yields them."""
        if self._open is None and not self._peeked:
            self._open = self._fresh()
        for batch in islice(self._open or (), max(0, count - len(self._peeked))):
            self._peeked.append(batch if self.fixed else batch.copy())
        return self._peeked[:count]

    def last(self) -> Batch | None:
        """The last batch, or one of its size, if that can be had without a pass over the data."""
        if self.fixed and self.count:
            return self._at(self.count - 1)
        loader, first = self._source, self.peek(1)[0]
        if isinstance(loader, DataLoader) and loader.batch_size and not loader.drop_last:
            short = (self._length(loader.sampler) or 0) % loader.batch_size
            if short and first.inputs.examples() == loader.batch_size:
                return first.part(0, short, -1)
        return None

    def is_first(self, batch: Batch) -> bool:
        """Whether `batch` has the values of the one that `peek` gives first."""
        return batch.number == 0 and (self.loader is None or self.loader.passes == 1)

    def identity(self, by: Callable[[Iterable[object]], str] = digest) -> list[object]:
        """Enough to tell this data from other data, short of reading a loader through."""
        known = self.at_hand() if self.fixed else self.peek(1)
        return [self._length(self._source), by(t for b in known for t in b.contents())]

    def require_repeats(self, message: str, *, replay: bool) -> None:
        """Raise `message`, formatted with a batch's number, if a pass differs from the first.

        With `replay`, every pass draws the same random numbers. The first must not have gone
        beyond `peek`.
        """
        self._if_changed = message
        if replay and (loader := self.loader):
            if getattr(self._source, "persistent_workers", False) and not loader.passes:
                iter(self._source)  # starting the workers draws a number that later passes do not
            if not loader.isolated:  # other threads may have drawn between its batches
                self.restart()
            loader.replay()
        for batch in self._peeked:
            self._check_repeats(batch.number, batch)

    @property
    def repeats(self) -> bool:
        """Whether every pass gives the same batches."""
        return self.fixed or self._if_changed is not None

    def _check_repeats(self, number: int, batch: Batch | None) -> None:
        """Compare a batch, or None for the end of a pass, with the first pass's."""
        if self._if_changed is not None:
            seen = batch and batch.digest()
            self._digests += [seen] * (number == len(self._digests))
            if self._digests[number] != seen:
                raise FastlinError(self._if_changed.format(number))

    def can_start_again(self) -> bool:
        """Go back to before the first pass, unless the data can be read only once and has been."""
        if self.repeatable:
            self.restart()
        return self.repeatable or self._open is not None

    def restart(self) -> None:
        """Go back to before the first pass."""
        self._open, self._peeked = None, []
        if self.loader:
            self.loader.restart()

    def share(self, ranks: Ranks) -> None:
        """Shuffle as the first rank does, and compare each pass with the other ranks'.

        The batches of a loader that had a distributed sampler are dealt among the ranks.
        """
        if ranks.size > 1:
            if self.loader and (found := whole_of(self._source)) and found[0].replicas > 1:
                self.loader = Dealt(self.loader, ranks)
                self._source, self.count = self.loader.source, len(self.loader.source)
            states = ranks.all_gather_object(self.loader and self.loader.states())[0]
            if self.loader and states:
                self.loader.track(states, lambda seen: ranks.assert_same({"data": seen}))

    @property
    def dealt(self) -> Dealt | None:
        """The loader, if each of its batches is read by only one rank."""
        return self.loader if isinstance(self.loader, Dealt) else None

    def keep_shuffle(self) -> None:
        """Before any batch is read: follow a distributed sampler's order, not its data set's."""
        if found := whole_of(self._source):
            found[0].shuffled = True

    def seek(self, position: dict[str, Any] | None) -> None:
        """Make the pass that `Loader.position` was taken in the present one, or else the next."""
        if self.loader and position and not self.loader.seek(position, self._open):
            self._open = None
