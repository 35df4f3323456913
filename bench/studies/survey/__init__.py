"""Time each public feature beside the best plain way to get the same answer, and beside a floor.

Each feature has a small job and a large one. No time counts unless the two answers agree. The sides
take turns in one process, and each one's median is kept. The small job is also timed as the first
call of a new process, which has imported the libraries and built the model. fastlin alone then runs
at ten times the large size. Models and data are random.
"""

import argparse
from typing import Any

from ...harness import recording
from ...harness.isolation import OK, Job
from . import timing
from .timing import CLOCKS, Clock, features_of

#: The modules that list features.
AREAS = (
    *("starting", "fitting", "predicting", "updating", "guarding"),
    *("sampling", "dropin", "backends", "texts", "processes"),
)
_LIMIT = 300
_TEXTS = ("title", "unit", "plain", "floor", "reason")


def _measure(run: recording.Recording, area: str, name: str, clock: Clock, only: str | None) -> Any:
    def result(job: Job, *arguments: Any) -> Any:
        outcome = run.isolator.run(job, area, name, *arguments, clock, limit=_LIMIT)
        if outcome.status != OK:
            raise SystemExit(f"{name}: {outcome.status}: {outcome.reason}")
        return outcome.values[0]

    small, large = features_of(area)[name].sizes
    stages = {
        "lesser": lambda: result(timing.later_calls, small),
        "first": lambda: {s: result(timing.first_call, small, s) for s in ("ours", "plain")},
        "greater": lambda: result(timing.later_calls, large),
        "tenfold": lambda: result(timing.tenfold),
    }
    return {stage: measure() for stage, measure in stages.items() if only in (None, stage)}


def _line(name: str, record: dict[str, Any]) -> str:
    parts = [name]
    for stage in filter(record.__contains__, ("lesser", "greater", "first")):
        times = record[stage]
        floor = f", {times['ours'] / times['floor']:.2f} floors" if "floor" in times else ""
        speed_up = times["plain"] / times["ours"]
        parts.append(f"{stage}: {1e3 * times['ours']:.3g} ms, {speed_up:.2f}x{floor}")
    if "tenfold" in record:
        parts.append(f"tenfold: {record['tenfold']:.3g} s")
    return " | ".join(parts)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench study survey", description=__doc__)
    add = parser.add_argument
    add("--areas", nargs="+", choices=AREAS, default=AREAS, help="default: all")
    add("--features", nargs="+", metavar="NAME", help="default: all of those areas'")
    add("--only", choices=("lesser", "first", "greater", "tenfold"), help="one stage of each")
    add("--clock", choices=CLOCKS, default="wall", help="the processor's suits a busy machine")
    options = recording.parse(parser, argv)
    if (options.only or options.clock != "wall") and not options.output:
        parser.error("--only and --clock need --output, so that they do not replace real results")
    chosen = [
        (area, name, feature)
        for area in options.areas
        for name, feature in features_of(area).items()
        if not options.features or name in options.features
    ]
    if unknown := set(options.features or ()) - {name for _, name, _ in chosen}:
        parser.error(f"no such feature: {', '.join(sorted(unknown))}")
    run = recording.Recording("survey", options, [f"{__name__}.{area}" for area in options.areas])
    for area, name, feature in chosen:
        only = "lesser" if options.small else options.only
        record = _measure(run, area, name, CLOCKS[options.clock], only)
        print(_line(name, record), flush=True)
        texts = {key: getattr(feature, key) for key in _TEXTS}
        run.records[name] = (
            texts | record | {"small": options.small, "environment": run.environment}
        )
        run.save()
