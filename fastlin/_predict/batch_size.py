"""Choosing how many examples to predict at a time, from the model and the memory budget."""

import math
from contextlib import suppress

import torch

from .._data import Batch, Batches, prefetched
from .._forms import Form
from .._model import IndependenceCheck, modules_of
from .._planner import Linearizer, Workload
from .._runtime.errors import FastlinError
from .._runtime.scratch import piece_on
from .bound import BoundModel

#: The bytes that a batch may write on a CPU. A larger one is no quicker for each example.
_BATCH_BYTES = 1 << 25


def choose_batch_size(
    bound: BoundModel, form: Form | None, batches: Batches, workload: Workload
) -> None:
    """In a session, enlarge `resizable` batches as far as that pays and changes no output.

    Tensors whose examples affect each other go through whole. Without a `form`, no more is done.
    """
    linearizer = bound.linearizer
    first, adapter, ranks = batches.peek(1)[0], linearizer.adapter, bound.ranks
    # A data set's texts are padded to the longest in each batch, which the first does not show.
    if form and (
        batches.whole or not (bound.conventions.native or "input_ids" in first.inputs.kwargs)
    ):
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in first.inputs.tensors())
        key = shapes, type(form.subspace), form.subspace.width
        size = bound.batch_size(key, lambda: _largest(linearizer, form, first, workload))
        size = min(size, math.ceil((batches.examples or size) / ranks.size))
    else:
        size = batches.size
    if batches.whole and size >= (batches.examples or 0):
        batches.keep_whole()
    elif batches.whole or size > batches.size:
        if all(ranks.all_gather_object(adapter.splits((batches.whole or first).inputs))):
            batches.resize(max(size, batches.size))
        elif batches.whole:
            batches.keep_whole()


def _largest(linearizer: Linearizer, form: Form, first: Batch, workload: Workload) -> int:
    """The most examples like those of the `first` batch that are worth taking together."""
    adapter, examples = linearizer.adapter, first.inputs.examples() or 0
    most = min(workload.budget // 8, piece_on(adapter.device, _BATCH_BYTES))
    if not examples:
        return 0
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules_of(adapter.model)):
        return examples  # what it writes cannot be seen
    with suppress(FastlinError):  # the pass itself says what is wrong with the inputs
        few, check = first.inputs.part(0, 2), IndependenceCheck()
        adapter.forward(few, "plain", check)
        if not check.nbytes:  # a model's very first pass is not followed
            adapter.forward(few, "plain", check)
        each = (check.nbytes + sum(t.numel() * t.itemsize for t in few.tensors())) / (
            few.examples() or 1
        )
        if 2 * examples * each > most:
            return examples
        jacobian = linearizer.jacobian(next(prefetched([first], adapter.device)), workload)
        output = jacobian.output
        if not linearizer.is_taped:  # each row may then take a pass over the whole batch
            return examples
        entries = form.subspace.entries(jacobian) if form.exact else 0
        entries += 2 * workload.vectors * output.numel()  # for the samples, if they are read
        each *= 1 if jacobian.features else 3
        return max(examples, int(most / (each + entries * output.element_size() / examples)))
    return examples
