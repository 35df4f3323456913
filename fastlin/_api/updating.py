"""Adding data to a fitted posterior."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .._data import check_ahead
from .._forms import Sketched
from .._likelihood import OutputScales, TaskLikelihood
from .._operators import DatasetJacobian
from .._runtime.errors import FastlinError, warn
from .._runtime.log import Log
from .._solvers import scales
from .._solvers.update import (
    Settings,
    Updatable,
    Updated,
    classes_of,
    outputs_of,
    updated,
    with_squares,
)
from .files import Header

if TYPE_CHECKING:
    from .posterior import Posterior

_HEADING = f"\n{'Updated':<12}"
_MOVED = "; an update has since moved one of the scales"


class History(NamedTuple):
    """What a posterior has been through."""

    #: In the fit and since. Random rows take their signs from a batch's number.
    batches: int
    updates: int = 0
    #: The last warning on each topic. Only the first is issued.
    doubts: dict[str, str] | None = None


def update(posterior: "Posterior", data: Any, batch_size: int | None) -> None:
    """Give `posterior` a form that has `data` too. What it held before is not written to."""
    if not isinstance(posterior._form, Updatable):
        raise FastlinError(
            "This posterior holds only samples, as those of SGD and Projection do, so it cannot "
            "take more data. Fit on all the data, or leave `solver` out for a posterior that can."
        )
    linearizer = posterior._bound()
    form = with_squares(posterior._form, posterior.report.residuals[-1])
    header, ranks = posterior._header, form.shard.ranks
    settings = Settings(**header.settings or {})
    if header.settings is None and isinstance(form, Sketched):
        settings = settings._replace(width=form.matrix.width)
    history = History(**header.history or {"batches": outputs_of(form)})

    batches, likelihood = posterior._batches(data, batch_size), posterior._likelihood()
    batches.spare_global_generator()
    batches.share(ranks)
    ranks.run_each(lambda: check_ahead(batches, targets=form.has_targets))
    if ranks.size > 1:
        ranks.assert_same({"data": batches.identity(), "batch size": batch_size})
    likelihood.settle_ignored(batches)
    likelihood.ignores &= settings.ignores

    def work() -> tuple[Updated, OutputScales]:
        likelihood.begin(batches)
        with DatasetJacobian(
            linearizer, batches, likelihood, shard=form.shard, progress=posterior._progress
        ) as J:
            J.log = Log()  # what it says of one update would pile up in the linearizer's
            workload = linearizer.workload(form.shard.samples, 2)
            return updated(form, J, workload, settings, history.batches), _output_scales(form, J)

    (new, residual, doubts), output_scales = linearizer.run(work, batches)
    earlier = history.doubts or {}
    for topic in sorted(doubts.keys() - earlier.keys()):
        warn(doubts[topic])
    history = History(history.batches + (batches.count or 0), history.updates + 1, earlier | doubts)
    header = _with_examples(header, likelihood)._replace(
        explanation=header.explanation.partition(_HEADING)[0] + _explanation(new, history),
        settings=settings._replace(ignores=likelihood.ignores)._asdict(),
        history=history._asdict(),
    )
    if header.calibration and new.scales != form.scales:
        header = header._replace(calibration=header.calibration.removesuffix(_MOVED) + _MOVED)
    report = replace(posterior.report, residuals=(residual,))
    # In one step, which Ctrl-C cannot divide.
    vars(posterior).update(_form=new, _header=header, _scales=output_scales, report=report)


def _output_scales(old: Updatable, J: DatasetJacobian[TaskLikelihood]) -> OutputScales:
    """The outputs' scales, with a variance head's mean taken over the new data too."""
    own = J.likelihood.scales
    if own.head is None or not (sums := scales.head_sums(J).values()):
        return own
    count, squares, _ = map(sum, zip(*sums, strict=True))
    before = outputs_of(old) * classes_of(old.spectrum)
    return replace(own, head=((own.head**2 * before + squares) / (before + count)) ** 0.5)


def _with_examples(header: Header, likelihood: TaskLikelihood) -> Header:
    """`header`, with the hashes of a regression's new examples. It has none if most repeat."""
    if (statistics := likelihood.statistics) is None:
        return header
    if header.examples is not None:
        return header._replace(examples=statistics.keys_with(header.examples))
    return header if header.settings else header._replace(examples=statistics.keys())


def _explanation(form: Updatable, history: History) -> str:
    times = "once" if history.updates == 1 else f"{history.updates:,} times"
    rows = f"{form.spectrum.height:,} rows"
    if isinstance(form, Sketched):
        width, _, height, outputs = form.resolution
        random = f" that stand for {outputs:,} outputs" * (height < outputs)
        now = f"Sketch at width {width:,}, of {rows}{random}"
    else:
        now = f"Exact, of {rows}"
    lines = f"{times} since the fit above, and is now {now}", *(history.doubts or {}).values()
    return _HEADING + f"\n{'':<12}".join(lines)
