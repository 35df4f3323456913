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
    """Says when not to trust a model. `guard` and `load` return one.

    The model is not copied, so it must keep the weights that the guard was built at. Changes are
    noticed as they are for a `Posterior`. With a `group`, every rank must make the same calls.
    Threads may share a guard: their calls take turns with the model.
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

        It takes one forward pass, and one backward pass unless the guard is on a last linear
        layer. Further passes test a new path through the model, and any step that might mix the
        examples. Inputs or outputs that are NaN or infinite are an error.

        Args:
            inputs: In any form that `fit` takes for its data. Labels are not used. A loader with
                a `DistributedSampler` gives every rank all the verdicts, in the data set's order.
            batch_size: For tensors, arrays or a Dataset. Left out, it is chosen from the model and
                `memory`.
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
        """Compare the guard with the softmax, a temperature, kNN and Mahalanobis on your data.

        It takes one pass over each data set. Print the `Evaluation`, `plot` it or `save` it.

        Args:
            test: Familiar data that neither the model nor the guard has seen, in any form that
                `fit` takes. Without labels, nothing about mistakes is measured. Positions whose
                label is NaN or -100 are left out, and so, with a warning, are examples that repeat
                training or held-out ones.
            unfamiliar: Sets of inputs that ought to be flagged, by name.
            false_alarms: As for `Verdict.unfamiliar`.
            error_rate: As for `Verdict.accepted`.
            level: As for `Verdict.prediction_set`.
            class_names: A name for each class, in order or by its number.
            batch_size: As for `check`.
        """
        levels = {"false_alarms": false_alarms, "error_rate": error_rate, "level": level}
        test = own_split(test, "test", self._state.scorer.bound.model)
        others = unfamiliar.values() if isinstance(unfamiliar, Mapping) else ()
        with self._going_on("evaluate", test, *others):
            return evaluate(self._state, test, unfamiliar, class_names, batch_size, **levels)

    def update(self, data: Any, *, batch_size: int | None = None) -> "Guard":
        """Make `data` familiar too, in place, as building on all of it would. Returns the guard.

        The held-out set is scored again from rows that the guard keeps. So the guarantees still
        hold, for inputs like the held-out ones, unless `data` was picked from those by their
        scores. If it fails, the guard is left as it was.

        Args:
            data: The new data alone, in any form that `fit` takes. It needs no labels.
            batch_size: For tensors, arrays or a Dataset. Left out, it is the training data's.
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
        """Return an `nn.Module` that takes the model's arguments, and returns a named tuple.

        The tuple has `label`, `probs`, `novelty`, `p_value`, `risk`, `unfamiliar`, `prediction_set`
        and `accepted`, less those that need labels which the held-out data lacked. For other tasks
        than classification it has the model's `output`, `novelty`, `p_value` and `unfamiliar`. The
        module's `output_names` lists them.

        For a last layer the module is plain tensor operations, which torch can compile and export.
        An example whose inputs or outputs are NaN or infinite is then unfamiliar and not accepted.
        Otherwise it runs `check`; its own `explain()` says which. The first call down each path is
        compared with `check`, so call the module once before you export it.

        It holds a copy of the model and of the guard, which a later `update` does not change. It
        does not split batches.

        Args:
            false_alarms: As for `Verdict.unfamiliar`. None leaves that decision out.
            level: As for `Verdict.prediction_set`, or None.
            error_rate: As for `Verdict.accepted`, or None.

        Raises:
            FastlinError: If there are too few held-out examples for one of the levels.
        """
        state = self._state
        levels = {"unfamiliar": false_alarms}
        if state.thresholds.labelled:
            levels |= {"prediction_set": level, "accepted": error_rate}
        wanted = {name: share for name, share in levels.items() if share is not None}
        return GuardModule.of(state.scorer, state.thresholds, wanted)

    def explain(self) -> str:
        """Say what the novelty rests on, which held-out examples count, and what ran and why."""
        state = self._state
        text, since = (
            f"{state.explain().text({})}\n{self._explanation}",
            state.scorer.bound.explain(),
        )
        return f"{text}\n\nSince it was built\n{since}" if since else text

    def save(self, path: files.PathLike) -> None:
        """Write the guard, without the model, to a safetensors file that `load` reads.

        The file has the features, logits and labels of the held-out set, the features of a sample
        of the training data, and a hash of every example. `module()` has none of those.
        """
        bound = self._state.scorer.bound
        with locked(bound.model):
            header, tensors = guard_files.state_dict(self._state)
        header |= {"explanation": self._explanation, "choices": self._choices}
        bound.ranks.on_rank0(lambda: files.write(path, "guard", header, tensors))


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
    """Build a `Guard`, which flags inputs that `model` may get wrong or has not seen the like of.

    It takes one pass over each data set. The model runs in eval mode, on its own device, and is
    left as it was found. Padding is left out. A label of NaN or -100 marks an input or a token that
    has none, and that still counts for the novelty. One graph may be both data sets, if it has a
    `train_mask` and a `val_mask`.

    Args:
        model: The trained network. Its output has examples along the first axis. It may be a
            Hugging Face pipeline, and the data may then be strings.
        train: The data that counts as familiar, usually the training data, in any form that `fit`
            takes. It needs no labels.
        held_out: Data like that to come, which the model was not trained on. The guarantees are
            for inputs like these. Without labels there is no `probs`, `prediction_set` or
            `accepted`. Examples whose inputs repeat those of `train`, or each other's, count
            only where they make a threshold stricter. If three quarters of both sets are repeats,
            as when inputs take few values, they count as any others do. So oversample `train` only
            after `held_out` has been split off. Leave it out if `train` is a Lightning data module,
            whose validation set it then is.
        task: "classification"; or "regression" or "multilabel", which have only `novelty`,
            `p_value` and `unfamiliar`.
        params: The weights that the novelty rests on, as for `fit`. "last_layer" needs no backward
            pass. "all" needs one, and is better at inputs that are far from the training data.
        output: Picks the output from what the model returns, as for `fit`.
        labels: The key of the labels in a mapping, as for `fit`.
        weights: Refused. Unlike `fit`, a guard counts every example alike.
        class_axis: The output's axis of classes, where it has three axes or more and neither the
            labels nor the last layer show which.
        seed: Fixes the hashes and the random directions.
        batch_size: For data that is not in batches already. Left out, 32; or fewer, if a forward
            pass would hold too much memory.
        dtype: As for `fit`. Left out, the model's.
        memory: The most to allocate beyond the model and its forward pass, in bytes or as a size
            such as "8GB". Left out, three quarters of what is free. With too little, the guard
            keeps fewer directions and held-out examples, and `explain()` says so.
        progress: Whether work that takes more than a moment shows a progress bar.
        group: A torch.distributed process group to divide the batches among. It is as for `fit`,
            and so are a `DistributedSampler` and a `DistributedDataParallel` model without one.

    Raises:
        FastlinError: For bad input, or a job that does not fit in memory.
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
            raise FastlinError(f"In held_out: {error}") from error
        columns, log = linearizer.columns, linearizer.log
        explanation = (
            f"{'Weights':<12}{columns.n_params:,} ({listed(columns.names)}), "
            f"{opened.dtype_name} on {opened.device}\n{linearizer.explain()}"
        )
        linearizer.log = Log()
    return Guard(state, explanation, log.choices())
