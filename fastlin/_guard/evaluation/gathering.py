"""Checking an evaluation's arguments, and scoring its data."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..._runtime.arguments import share
from ..._runtime.errors import FastlinError, warn
from ..scorer import Scores
from ..state import State
from .figures import Levels
from .measuring import measure
from .report import Evaluation


def evaluate(
    state: State,
    test: Any,
    unfamiliar: Mapping[str, Any] | None,
    class_names: Any,
    batch_size: int | None,
    **asked: float,
) -> Evaluation:
    """See `Guard.evaluate`. `asked` has the members of `Levels`."""
    levels = Levels(**{name: share(name, value) for name, value in asked.items()})
    sets, names = _named(unfamiliar), _class_names(class_names, state)

    def scores(name: str, data: Any, labels: bool) -> Scores:
        try:
            data = state.scorer.bound.intake(data, "test")
            scored = state.scorer.scores(data, batch_size, labels=labels, features=True)
        except FastlinError as error:
            raise FastlinError(f"While scoring {name}: {error}") from error
        return _nonempty(name, scored)

    scored, notes = _without_repeats(scores("test", test, True), state)
    others = {name: scores(f"unfamiliar[{name!r}]", x, False) for name, x in sets.items()}
    training = state.sample.features, state.sample.classes
    report = measure(state.thresholds, training, scored, others, levels, names)
    report.notes[:0] = notes
    return report


def _named(unfamiliar: Any) -> dict[str, Any]:
    if unfamiliar is None:
        return {}
    if not isinstance(unfamiliar, Mapping) or not all(isinstance(key, str) for key in unfamiliar):
        raise FastlinError(
            'unfamiliar must map names, as strings, to sets of inputs: unfamiliar={"name": inputs}.'
            " Test inputs and their labels go together, as in evaluate((x, y))."
        )
    return dict(unfamiliar)


def _class_names(given: Any, state: State) -> list[str]:
    if not state.scorer.likelihood.has_classes:
        return []
    count = max(2, state.held_out.logits.shape[1])
    if given is None:
        return [str(number) for number in range(count)]
    if isinstance(given, Mapping):
        given = [given[number] for number in range(count) if number in given]
    ordered = isinstance(given, Iterable) and not isinstance(given, str | bytes | set | frozenset)
    names = list(given.tolist() if hasattr(given, "tolist") else given) if ordered else []
    if len(names) != count:
        raise FastlinError(
            f"class_names must name each of the {count:,} classes, as a list in order or a mapping "
            "from their numbers."
        )
    return [str(name) for name in names]


def _nonempty(name: str, scored: Scores) -> Scores:
    if scored.real is not None and not scored.real.any():
        raise FastlinError(f"{name} is all padding. Pass some inputs that count.")
    return scored


def _without_repeats(scored: Scores, state: State) -> tuple[Scores, list[str]]:
    """Mask the examples that the guard has met, which would flatter it; and note that."""
    assert scored.keys is not None
    keys = scored.keys.cpu()
    trained = torch.isin(keys, state.training.distinct)
    held_out = torch.isin(keys, state.held_out.keys) & ~trained
    counts = {"training": int(trained.sum()), "held-out": int(held_out.sum())}
    found = " and ".join(f"{count:,} repeat {kind} ones" for kind, count in counts.items() if count)
    if not found:
        return scored, []
    found = f"Of the {len(keys):,} test examples, {found}"
    if state.counts.by_nature:
        return scored, [f"{found}. They were kept, since most training inputs repeat too."]
    if (repeats := trained | held_out).all():
        raise FastlinError(f"{found}. Evaluate on data that neither model nor guard has seen.")
    warn(note := f"{found}. They were left out.")
    new = (~repeats).to(scored.novelty.device).view(-1, *[1] * (scored.novelty.ndim - 1))
    real = new.expand_as(scored.novelty) if scored.real is None else scored.real & new
    return _nonempty("What is new in test", scored._replace(real=real)), [note]
