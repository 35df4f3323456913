"""Building a guard, and checking inputs with it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from .._data import Roles, column_names, is_data_module, own_split, pad_of, unpacked
from .._guard import Thresholds, Verdict
from .._guard import files as guard_files
from .._guard.evaluation import Evaluation, evaluate
from .._guard.module import GuardModule
from .._guard.own_class import own_class_of
from .._guard.state import State, built, first_pass, updated
from .._likelihood import Task
from .._model import Params, Readout, Selector, locked
from .._model.parallel import unwrapped
from .._runtime import files
from .._runtime.arguments import integer
from .._runtime.errors import FastlinError
from .._runtime.log import Choices, Log, listed
from .._runtime.threads import claim
from .opening import Opened
from .torchrun import going_on, starting


class Guard:
    """A detector of a model's unfamiliar inputs and likely mistakes, from `guard` or `load`.

    The guard does not copy the model, so the model must keep the weights that it had when the guard
    was built. A guard notices changed weights as a `Posterior` does.

    Threads may share a guard, and their calls take turns with the model. With a `group`, every rank
    must make the same calls.
    """

    def __init__(self, state: State, explanation: str, choices: Choices) -> None:
        self._state, self._explanation, self._choices = state, explanation, choices
        #: The thresholds and a device; and a copy of them there, which spares each call its own.
        self._placed: tuple[object, Thresholds] | None = None

    def __repr__(self) -> str:
        state = self._state
        sizes = f"{state.training.examples:,} training and {state.thresholds.examples:,} held-out"
        return f"Guard({state.scorer.likelihood.task}, {sizes} examples)"

    def _going_on(self, call: str, *data: Any) -> AbstractContextManager[None]:
        state = self._state
        return going_on(call, state.scorer, lambda: guard_files.state_dict(state), *data)

    def check(self, inputs: Any, *, batch_size: int | None = None) -> Verdict:
        """Return a `Verdict` on `inputs`, on the model's device.

        A check takes one forward pass. It also takes one backward pass, unless the guard is on a
        last linear layer. Further passes test any new path through the model, and any operation
        that might mix the examples. Inputs or outputs that are NaN or infinite are an error.

        Args:
            inputs: The inputs, in any form that `fit` takes for its data. Labels are not used. A
                loader with a `DistributedSampler` gives every rank all the verdicts, in the data
                set's order.
            batch_size: The batch size for tensors, arrays or a Dataset. By default it is chosen
                from the model and the guard's `memory`.
        """
        state = self._state
        inputs = state.scorer.bound.intake(inputs, "predict")
        with self._going_on("check", inputs):
            scores = state.scorer.scores(inputs, batch_size)
        key, placed = (state.thresholds, scores.novelty.device), self._placed
        if placed is None or placed[0] != key:
            self._placed = placed = key, state.thresholds.to(key[1])
        return Verdict(placed[1], scores.logits, scores.novelty, scores.real)

    def evaluate(
        self,
        test: Any,
        unfamiliar: Mapping[str, Any] | None = None,
        *,
        false_alarms: float = 0.05,
        error_rate: float = 0.02,
        level: float = 0.9,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        batch_size: int | None = None,
    ) -> Evaluation:
        """Return an `Evaluation` that compares the guard with four simpler scores on your data.

        Those scores are the softmax, the softmax with a temperature, and the kNN and Mahalanobis
        distances. Evaluating takes one pass over each data set. You can print, `plot` or `save` the
        result.

        Args:
            test: Familiar data that neither the model nor the guard has seen, in any form that
                `fit` takes. Without labels, nothing about mistakes is measured. Positions whose
                label is NaN or -100 are left out. Examples that repeat training or held-out
                examples are left out with a warning.
            unfamiliar: A mapping from names to sets of inputs that ought to be flagged.
            false_alarms: The rate to pass to `Verdict.unfamiliar`.
            error_rate: The rate to pass to `Verdict.accepted`.
            level: The level to pass to `Verdict.prediction_set`.
            class_names: The classes' names, as a list or as a mapping from class numbers.
            batch_size: The batch size, as for `check`.
        """
        levels = {"false_alarms": false_alarms, "error_rate": error_rate, "level": level}
        test = own_split(test, "test", self._state.scorer.bound.model)
        others = unfamiliar.values() if isinstance(unfamiliar, Mapping) else ()
        with self._going_on("evaluate", test, *others):
            return evaluate(self._state, test, unfamiliar, class_names, batch_size, **levels)

    def update(self, data: Any, *, batch_size: int | None = None) -> "Guard":
        """Add `data` to the familiar inputs in place, and return the guard.

        The result is that of building a guard on all the data. The held-out set is scored again,
        from Jacobian rows that the guard keeps. So the guarantees still hold for inputs like the
        held-out ones, unless you picked `data` from the held-out set by its scores. A failed update
        leaves the guard as it was.

        Args:
            data: Only the new data, in any form that `fit` takes. It needs no labels.
            batch_size: The batch size for tensors, arrays or a Dataset. The default is the batch
                size of the training data.
        """
        # The model may be lent while the data is read, but another update must not come between.
        with claim({id(self)}), locked(self._state.scorer.bound.model):
            data = self._state.scorer.bound.intake(data, "train")
            with self._going_on("update", data):
                state = updated(self._state, data, batch_size)
            self._state = state
        return self

    def module(
        self,
        *,
        false_alarms: float | None = 0.05,
        level: float | None = 0.9,
        error_rate: float | None = 0.02,
    ) -> GuardModule:
        """Return an `nn.Module` that takes the model's arguments, and gives the guard's verdict.

        The module returns a named tuple, whose fields are listed in the module's `output_names`.
        For a classifier they are `label`, `probs`, `novelty`, `p_value`, `risk`, `unfamiliar`,
        `prediction_set` and `accepted`. Fields that need held-out labels are left out if there were
        none. For other tasks the fields are the model's `output`, `novelty`, `p_value` and
        `unfamiliar`.

        For a last layer's guard, the module is plain tensor operations, which torch can compile and
        export. It then marks an example with NaN or infinite inputs or outputs as unfamiliar and
        not accepted. The first call down each path through the model is compared with `check`, so
        call the module once before you export it. For any other guard, the module calls `check`.
        The module's own `explain()` says which way it works.

        The module holds its own copy of the model and the guard, so a later `update` does not
        change it. It does not split batches.

        Args:
            false_alarms: The rate for `Verdict.unfamiliar`, or None to leave that field out.
            level: The level for `Verdict.prediction_set`, or None to leave that field out.
            error_rate: The rate for `Verdict.accepted`, or None to leave that field out.

        Raises:
            FastlinError: If there are too few held-out examples for one of these three arguments.
        """
        state = self._state
        levels = {"unfamiliar": false_alarms}
        if state.thresholds.labelled:
            levels |= {"prediction_set": level, "accepted": error_rate}
        wanted = {name: share for name, share in levels.items() if share is not None}
        return GuardModule.of(state.scorer, state.thresholds, wanted)

    def explain(self) -> str:
        """Return text that names the weights and held-out examples used, and what ran and why."""
        state = self._state
        text, since = (
            f"{state.explain().text({})}\n{self._explanation}",
            state.scorer.bound.explain(),
        )
        return f"{text}\n\nSince it was built\n{since}" if since else text

    def save(self, path: files.PathLike) -> None:
        """Write the guard, without the model, to a safetensors file that `load` reads.

        The file holds the held-out set's features, logits and labels, the features of a sample of
        the training data, and a hash of every example. The module from `module()` holds none of
        that data.
        """
        bound = self._state.scorer.bound
        with locked(bound.model):
            header, tensors = guard_files.state_dict(self._state)
        header |= {"explanation": self._explanation, "choices": self._choices}
        bound.ranks.on_rank0(lambda: files.write(path, "guard", header, tensors))


_NOT_LABELS = (
    " If those are the training labels, put them in a pair, and add a second data set: "
    "guard(model, (x, y), (x_held_out, y_held_out))."
)


def _could_be_labels(held_out: Any, train: Any) -> bool:
    """Whether both are arrays of one length, and their examples differ in shape."""
    shape, other = (tuple(getattr(data, "shape", ())) for data in (held_out, train))
    return bool(shape) and shape[:1] == other[:1] and shape != other


def guard(
    model: Any,
    train: Any,
    held_out: Any = None,
    task: Task = "classification",
    params: Params = "last_layer",
    *,
    output: Selector | None = None,
    labels: str | None = None,
    weights: None = None,
    class_axis: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
    memory: float | str | None = None,
    progress: bool = True,
    group: Any = None,
) -> Guard:
    """Return a `Guard`, which flags inputs that are unfamiliar or that `model` may get wrong.

    For example::

        guard = fastlin.guard(model, x_train, (x_held_out, y_held_out))
        verdict = guard.check(x_test)
        flagged = verdict.unfamiliar(false_alarms=0.05)  # unlike the training data
        safe = verdict.accepted(error_rate=0.02)  # safe to act on verdict.label

    Building a guard takes one pass over each data set. The model runs in eval mode, on its own
    device, and is left as it was found. Padding is left out. A label of NaN or -100 marks an input
    or a token as unlabelled, but that input still counts for the novelty.

    Args:
        model: The trained network, whose output has examples along the first axis. You can also
            pass a Hugging Face pipeline, and the data may then be strings.
        train: The data that counts as familiar, usually the training data, in any form that `fit`
            takes. It needs no labels.
        held_out: Data that the model was not trained on, and that is like the inputs you will
            check. The guarantees hold for inputs like these. Without labels, a verdict has no
            `probs`, `prediction_set` or `accepted`. If `train` is a Lightning data module, the
            default is its validation set. One graph may be both `train` and `held_out`, if it has a
            `train_mask` and a `val_mask`.

            A held-out input that repeats a training input, or another held-out input, counts only
            where it makes a threshold stricter. But if three quarters of both sets are repeats, as
            when inputs take few values, repeats count like any other example. So split off
            `held_out` before you oversample `train`.
        task: "classification", "regression" or "multilabel". For the last two, a verdict has only
            `novelty`, `p_value` and `unfamiliar`.
        params: The weights from which the novelty is computed, in any form that `fit` takes.
            "last_layer" needs no backward pass. "all" needs one, and is better at finding inputs
            that are far from the training data.
        output: Picks the output from what the model returns, as for `fit`.
        labels: The labels' key in a mapping, as for `fit`.
        weights: Must be None. Unlike `fit`, a guard counts every example alike.
        class_axis: The output's axis of classes. You need it only if the output has three or more
            axes, and neither the labels nor the last layer identify the axis.
        seed: The seed of the hashes and the random directions.
        batch_size: The batch size for data that is not in batches already. The default is 32, or
            fewer if a forward pass would take too much memory. On a CPU, a last layer's guard may
            take more if that changes no output.
        dtype: The dtype to compute in, as for `fit`. The default is the model's dtype.
        memory: The most memory to allocate beyond the model and its forward pass, in bytes or as a
            size such as "8GB". The default is three quarters of the free memory. With too little,
            the guard keeps fewer directions and held-out examples, and `explain()` says so.
        progress: Whether to show a progress bar for work that takes more than a moment.
        group: A torch.distributed process group whose ranks divide the batches, as for `fit`.
            Without a `group`, a `DistributedSampler` or a `DistributedDataParallel` model also
            works as for `fit`.

    Raises:
        FastlinError: If the input is bad, or the job does not fit in memory.
    """
    likelihood, seed = own_class_of(task), integer("seed", seed, 0, 2**64)
    roles = Roles.given(labels, None)
    if weights is not None:
        raise FastlinError(
            "A guard takes no weights: its guarantees count each held-out input once. Pass batches "
            "without them, and drop any examples that should not count."
        )
    if is_data_module(train):
        held_out = train if held_out is None else held_out
    elif held_out is None or (held_out is train and not hasattr(train, "val_mask")):
        raise FastlinError(
            f"held_out is {'None' if held_out is None else 'the training data'}. It must be other "
            "data of the same kind, which the model was not trained on. Its own training data "
            "looks too familiar and too easy, so no guarantee would hold."
        )
    model, pipeline = unpacked(model)
    train = own_split(train, "train", unwrapped(model))  # whose sampler may suggest the ranks
    held_out = own_split(held_out, "val", unwrapped(model))
    with starting("guard", model, group, train, held_out) as ranks:
        model = unwrapped(model)
        opened = Opened(
            model,
            train,
            replace(likelihood, pad=pad_of(model)),
            Readout(output, None),
            roles,
            params=params,
            class_axis=class_axis,
            batch_size=batch_size,
            dtype=dtype,
            memory=memory,
            ranks=ranks,
            pipeline=pipeline,
        )
        linearizer, batches = opened.linearizer, opened.batches
        held_out = opened.intake(held_out, "val")
        opened.ranks.assert_same(opened.job() | {"seed": seed})
        opened.assert_same_data()
        batches.limit_logits(opened.device, linearizer.budget)
        familiar = first_pass(linearizer, batches, opened.likelihood, seed, progress)
        (bound := opened.bound(linearizer, progress)).adopt(linearizer)
        if not bound.binding.columns:
            bound.binding = bound.binding._replace(columns=column_names(held_out, roles.keys))
        try:
            state = built(bound, familiar, held_out, batch_size)
        except FastlinError as error:
            hint = _NOT_LABELS if _could_be_labels(held_out, train) else ""
            raise FastlinError(f"In held_out: {error}{hint}") from error
        columns, log = linearizer.columns, linearizer.log
        explanation = (
            f"{'Weights':<12}{columns.n_params:,} ({listed(columns.names)}), "
            f"{opened.dtype_name} on {opened.device}\n{linearizer.explain()}"
        )
        linearizer.log = Log()
    return Guard(state, explanation, log.choices())
