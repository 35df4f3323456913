"""Keeping a tensor in one batch where cutting it would change the model's output."""

from .._data import Batches
from .._model import ModelAdapter
from .._runtime.errors import FastlinError
from .._runtime.log import Log
from .._runtime.memory import available
from .._runtime.ranks import Ranks


def settle_cut(adapter: ModelAdapter, batches: Batches, ranks: Ranks, log: Log) -> None:
    """In a session, make one batch of tensors whose rows affect each other, if fastlin may.

    A given `batch_size` is kept, and so are the batches of a batch norm, which warns of them.
    """
    if batches.whole and (batches.count or 0) > 1 and batches.cut_matters is None:
        (_, fault), found = ranks.run_each(lambda: _tried(adapter, batches), list)
        batches.cut_matters = any(matters for matters, _ in found)
        if batches.cut_matters:
            batches.keep_whole()
        elif fault:
            log.warn(fault, "Data")
    if batches.cut_matters:
        log.add("Data", "one batch, since the rows of the inputs affect each other", whole=True)


def _tried(adapter: ModelAdapter, batches: Batches) -> tuple[bool, str]:
    """Whether to keep the tensors whole, and a warning if they should be but are too large."""
    assert batches.whole is not None
    inputs, size, free = batches.whole.inputs, batches.size, batches.resizable
    may_be_sequences = any(t.ndim + (not t.is_floating_point()) > 2 for t in inputs.tensors())
    if batches.is_batch_first or not (free or may_be_sequences):
        return False, ""
    with adapter.trial(inputs) as trial:
        if adapter.uses_batch_statistics or (changes := trial.changes_output(size)) is None:
            return free and trial.needs_all_rows(size), ""
        batches.row_bytes = 0.0 if changes or trial.is_unseen else trial.row_bytes
        if not changes or (free and 2 * trial.rows * trial.row_bytes <= available(adapter.device)):
            return changes, ""
        if trial.has_examples_second():
            why = "are too large for one pass" if free else f"were given batch_size={size}"
            raise FastlinError(
                f"The inputs {why}, but their examples lie along the second axis, and cutting the "
                "first changes the model's output. For a model that takes the sequence first, pass "
                "a list of your own batches."
            )
    return False, free * (
        "the rows of the inputs affect each other, but are too many for one pass, so the output "
        f"depends on the default batch size of {size}. Pass batch_size, or a list of batches."
    )
