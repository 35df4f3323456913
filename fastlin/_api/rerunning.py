"""Running a descent again on the rows that its fit kept."""

import copy
import time
from dataclasses import replace
from typing import Any, NamedTuple

from .._forms import Form
from .._likelihood import TaskLikelihood
from .._predict import Predictor
from .._runtime.errors import FastlinError
from .._runtime.log import Log
from .._runtime.memory import watch_peak
from .._solvers import Descents, Driver, Report
from .files import Record

_HEADING = "Rerun"
_REPLACED = f"{'First fit':<12}made the rows; the rerun at the end replaces its descent\n"


class Kept(NamedTuple):
    """What starts further descents, and the fit's likelihood, before any calibration."""

    descents: Descents
    likelihood: TaskLikelihood


def rerun(
    predictor: Predictor, record: Record, kept: Kept | None, changes: dict[str, Any]
) -> tuple[Predictor, Record, Report, Kept]:
    """Return the parts of a posterior whose solver has these `changes`. The model is `locked`."""
    if kept is None:
        raise FastlinError(
            "This posterior has no rows to run on. Saving, pickling or copying one drops them, so "
            'call rerun on the original, which must be fitted with SGD(width="auto", '
            "keep_rows=True); or fit again."
        )
    began, linearizer, J = time.perf_counter(), predictor.bind(), copy.copy(kept.descents.J)
    if linearizer.adapter.device != J.device:
        raise FastlinError(f"The rows are on {J.device}. Move the model back there, or fit again.")
    J.log, J.passes, peak = Log(), 0, watch_peak(J.device)
    descents = kept.descents._replace(J=J, solver=replace(kept.descents.solver, **changes))

    def work() -> tuple[Form, Report]:
        driver = Driver(descents.start(None), J)
        return driver.solve(), driver.report(began, peak())

    form, report = linearizer.run(work)
    log = Log()
    log.add(_HEADING, "the current descent, on the same rows")
    for (_, remark), facts in J.log.remarks.items():
        log.add(_HEADING, remark, **facts)
    first = record.explanation.removeprefix(_REPLACED).partition(f"\n\n{_HEADING} ")[0]
    explanation = f"{_REPLACED}{first}\n\n{log.text({})}"
    choices = {"fit": record.choices["fit"], "rerun": log.choices()}
    record = record._replace(explanation=explanation, calibration="", choices=choices)
    predictor = Predictor(predictor.bound, form, kept.likelihood)
    return predictor, record, report, kept._replace(descents=descents)
