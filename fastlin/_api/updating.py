"""Adding data to a fitted posterior."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._likelihood import OutputScales, Tally, TaskLikelihood
from .._operators import DatasetJacobian
from .._predict import Predictor
from .._runtime.errors import warn
from .._runtime.log import Log
from .._solvers import scales
from .._solvers.accumulator import Settings, Solution
from .._solvers.update import require_updatable, updated
from .._tuning import are_mistakes
from . import function_tasks
from .files import Record

_MOVED = "; an update has since moved one of the scales"


class History(NamedTuple):
    """What a posterior has been through."""

    #: `Batches.numbered`, in the fit and since, from which random rows take their signs. Saved
    #: files hold this name.
    batches: int
    updates: int = 0
    #: The last warning on each topic; only the first is issued. Saved files hold this name.
    doubts: dict[str, str] | None = None


def update(
    predictor: Predictor, record: Record, data: Any, batch_size: int | None
) -> tuple[Predictor, Record, float]:
    """Return the posterior with `data` too, and its residual. The model is `locked`."""
    require_updatable(predictor.form.distribution)
    linearizer, form, bound = predictor.bind(), predictor.form, predictor.bound
    function_tasks.require_unchanged(predictor.likelihood, linearizer)
    settings, history = Settings(**record.settings), History(**record.history)
    regresses = predictor.likelihood.has_targets
    batches = bound.batches(data, batch_size, targets=regresses, weighed=regresses)
    likelihood = replace(predictor.likelihood, scales=predictor.likelihood.scales.for_update())

    def work(likelihood: TaskLikelihood) -> tuple[Solution, Tally, OutputScales]:
        tally, shard = Tally(likelihood, batches), replace(form.shard, split="samples")
        with DatasetJacobian(
            linearizer, batches, likelihood, tally=tally, shard=shard, progress=bound.progress
        ) as J:
            J.log = Log()  # what it says of one update would pile up in the linearizer's
            workload = linearizer.workload(form.shard.samples, 2)
            solution = updated(
                form.distribution, form.subspace, J, workload, settings, history.batches
            )
            return solution, tally, _output_scales(form.distribution.labels, J)

    # Labels past the fit's own limit are left out, if a second look bears that out.
    limits = likelihood.scales.limits
    strict = replace(likelihood, outliers="rare")
    tried = limits is not None and batches.repeatable and bool(limits[1].isfinite().all())
    found = linearizer.run(partial(work, strict if tried else likelihood), batches)
    if tried and found[1].outliers.warning(bound.ranks)[0]:
        again = bound.batches(data, batch_size, targets=True)
        if not are_mistakes(replace(predictor, likelihood=strict), again):
            found = linearizer.run(partial(work, likelihood), batches)
    (new, residual, warnings), tally, output_scales = found
    earlier = history.doubts or {}
    for topic in sorted(warnings.keys() - earlier.keys()):
        warn(warnings[topic])
    if limits is not None and (wild := tally.outliers.warning(bound.ranks))[0]:
        warn(wild[1])
    log, count, warnings = Log(), history.updates + 1, earlier | warnings
    history = History(history.batches + batches.numbered, count, warnings)
    times = "once" if count == 1 else f"{count:,} times"
    remark = f"{times} since the fit above, and is now {new.distribution}"
    log.add("Updated", remark, updates=count, **new.distribution.facts())
    for message in warnings.values():
        log.add("Updated", message, update_warning=message)
    explanation = record.explanation.partition("\nUpdated ")[0] + "\n" + log.text({})
    calibration = record.calibration
    if calibration and new.scales != form.scales:
        calibration = calibration.removesuffix(_MOVED) + _MOVED
    examples = record.examples
    if examples is not None:
        examples = tally.labels.keys_with(examples) if len(examples) else tally.labels.keys()
    held = settings._asdict(), history._asdict(), examples
    record = Record(explanation, calibration, *held, record.choices | {"update": log.choices()})
    result = Predictor(bound, new, replace(predictor.likelihood, scales=output_scales))
    return result, record, residual


def _output_scales(before: int, J: DatasetJacobian[TaskLikelihood]) -> OutputScales:
    """The outputs' scales, with a variance head's mean over the labels `before` and since."""
    own = J.likelihood.scales
    if own.head is None or not (sums := scales.noise_sums(J).values()):
        return own
    count, squares, _ = map(sum, zip(*sums, strict=True))
    return replace(own, head=((own.head**2 * before + squares) / (before + count)) ** 0.5)
