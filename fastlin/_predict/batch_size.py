"""Choosing how many examples to predict at a time, from the model and the memory budget."""

import math
from contextlib import suppress
from functools import partial

from .._data import Batch, Batches, prefetched
from .._forms import Form
from .._model import IndependenceCheck, ModelAdapter, modules_of
from .._model.parts import kinds_of
from .._planner import Linearizer, Workload
from .._runtime.errors import FastlinError
from .._runtime.scratch import piece_on
from .bound import BoundModel

#: The bytes that a batch may write on a CPU. A larger one is no quicker for each example.
_BATCH_BYTES = 1 << 25
#: The trial of a cut takes three passes, so data of up to this many batches gains by going whole,
#: if it writes at most so many times `_BATCH_BYTES`.
_UNCUT_BATCHES, _UNCUT_BYTES = 3, 8
#: Batches are not made smaller than this.
_FEWEST = 8


def choose_batch_size(
    bound: BoundModel, form: Form | None, batches: Batches, workload: Workload
) -> None:
    """In a session, give `resizable` batches the quickest size that changes no output.

    Tensors whose examples affect each other go through whole. Without a `form`, no more is done.
    """
    first, size, ranks = batches.peek(1)[0], batches.size, bound.ranks
    # A data set's texts are padded to the longest in each batch, which the first does not show.
    ragged = not batches.whole and (bound.conventions.native or "input_ids" in first.inputs.kwargs)
    # A stream may not give its first batch again.
    if form and batches.may_read_ahead and not ragged and first.inputs.examples() == size:
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in first.inputs.tensors())
        key = shapes, type(form.subspace), form.subspace.width
        best = bound.batch_size(key, lambda: _quickest(bound.linearizer, form, first, workload))
        size = min(best, max(size, math.ceil((batches.examples or best) / ranks.size)))
        examples, tried = batches.examples or 0, batches.whole and not batches.is_batch_first
        if (
            tried
            and form.subspace.head
            and ranks.size == 1
            and 1 < examples / size <= _UNCUT_BATCHES
        ):
            fitting = bound.batch_size(
                (key, "whole"), lambda: _most_uncut(bound.linearizer, first, workload)
            )
            size = examples if examples <= fitting else size
    if batches.whole and size >= (batches.examples or 0):
        batches.keep_whole()
    elif batches.whole or size != batches.size:
        adapter, inputs = bound.linearizer.adapter, (batches.whole or first).inputs
        known = batches.is_batch_first and not adapter.uses_batch_statistics  # as in a fit
        splits = known or adapter.splits(inputs, size)
        if all(ranks.all_gather_object(splits)):
            batches.resize(size)
        elif batches.whole:
            batches.keep_whole()


def _is_scripted(adapter: ModelAdapter) -> bool:
    """Whether some of what the model writes cannot be seen."""
    return kinds_of(modules_of(adapter.model)).scripted


def _written(adapter: ModelAdapter, first: Batch, count: int) -> int:
    """The bytes that a pass writes for `count` of the `first` batch's examples."""
    inputs, check = first.inputs.part(0, count), IndependenceCheck()
    adapter.forward(inputs, "plain", check)
    if not check.nbytes:  # a model's very first pass is not followed
        adapter.forward(inputs, "plain", check)
    return check.nbytes + sum(t.numel() * t.itemsize for t in inputs.tensors())


def _most_uncut(linearizer: Linearizer, first: Batch, workload: Workload) -> int:
    """The number of examples like those of the `first` batch that one pass can afford."""
    adapter = linearizer.adapter
    most = min(workload.budget // 8, _UNCUT_BYTES * piece_on(adapter.device, _BATCH_BYTES))
    with suppress(FastlinError):
        return 0 if _is_scripted(adapter) else most // max(1, _written(adapter, first, 2) // 2)
    return 0


def _quickest(linearizer: Linearizer, form: Form, first: Batch, workload: Workload) -> int:
    """The number of examples like those of the `first` batch that are best taken together."""
    adapter, size = linearizer.adapter, first.inputs.examples() or 0
    most = min(workload.budget // 8, piece_on(adapter.device, _BATCH_BYTES))
    if _is_scripted(adapter):
        return size
    written = partial(_written, adapter, first)
    with suppress(FastlinError):  # the pass itself says what is wrong with the inputs
        each = (pair := written(2)) / min(2, size)
        large = 2 * size * each > most
        if large and (
            size <= _FEWEST or not form.subspace.takes_sweeps or adapter.device.type != "cpu"
        ):
            return size
        few = next(prefetched([first.part(0, _FEWEST, 0) if large else first], adapter.device))
        jacobian = linearizer.jacobian(few, workload)
        output, sweeps = jacobian.output, jacobian.sketcher
        if large and sweeps:  # an example's rows should share one sweep that stays in the cache
            rows = min(output[0].numel(), workload.vectors)
            return min(size, _FEWEST * max(1, sweeps.chunk // rows))
        if large or not linearizer.is_taped:  # untaped, each row takes a pass over the whole batch
            return size
        if size > 3 and pair + written(4) > 2 * written(3):  # as when it pairs all the examples
            return size
        entries = form.subspace.entries(jacobian) if form.exact or sweeps else 0
        if not form.projects(jacobian):  # every batch makes the draws anew, and writes few rows
            entries /= output[0].numel()
        elif workload.one_row:
            entries /= output[0].numel()
        entries += 2 * workload.vectors * output.numel()  # for the samples, if they are read
        each *= 1 if jacobian.head_term else 3
        return max(size, int(most / (each + entries * output.element_size() / size)))
    return size
