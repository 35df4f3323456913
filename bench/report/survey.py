"""The tables of the study `survey`, each with the widest gap first."""

from typing import Any

from .cells import duration, markdown, ratio, rounded

Record = dict[str, Any]
#: A job meets its target at this speed-up, or within this many floors if it is not the slower.
SPEED_UP, FLOORS = 2.0, 1.2
_SIZES = "lesser", "greater"


def _speed_up(times: Record) -> float:
    return float(times["plain"] / times["ours"])


def gap(times: Record) -> float:
    """How many times as fast the job would have to be to meet its target. At most 1 if it does."""
    near_the_floor = min(times["plain"], FLOORS * times["floor"])
    return float(times["ours"] / max(times["plain"] / SPEED_UP, near_the_floor))


def _by_gap(results: Record) -> list[Record]:
    return sorted(results.values(), key=lambda record: -max(gap(record[s]) for s in _SIZES))


def _size(record: Record, size: int) -> str:
    return f"{size:,} {record['unit'].removesuffix('s') if size == 1 else record['unit']}"


def summary(results: Record) -> str:
    """How many of the jobs meet the target, and how many are slower than the plain way."""
    rows = [["jobs", "in all", "meet the target", "miss it, but are no slower", "are slower"]]
    for title, size in zip(("small", "large"), _SIZES, strict=True):
        jobs = [record[size] for record in results.values()]
        met, slower = sum(gap(job) <= 1 for job in jobs), sum(_speed_up(job) < 1 for job in jobs)
        rows.append([title, *map(str, (len(jobs), met, len(jobs) - met - slower, slower))])
    return markdown(rows)


def jobs(results: Record) -> str:
    """Each feature at both sizes."""
    rows = [["feature", "the plain way", "size", "fastlin's time", "speed-up", "floors", "gap"]]
    for record in _by_gap(results):
        names = record["title"], record["plain"]
        for times in (record[size] for size in _SIZES):
            figures = duration(times["ours"]), ratio(_speed_up(times))
            floors = rounded(times["ours"] / times["floor"])
            miss = f"**{rounded(gap(times))}**" if gap(times) > 1 else "met"
            rows.append([*names, _size(record, times["size"]), *figures, floors, miss])
            names = "", ""
    return markdown(rows)


def misses(results: Record) -> str:
    """The floor and the reason of each feature that misses its target at either size."""
    missed = [r for r in _by_gap(results) if max(gap(r[size]) for size in _SIZES) > 1]
    rows = ([record["title"], record["floor"], record["reason"]] for record in missed)
    return markdown([["feature", "its floor", "where the rest of the time goes"], *rows])


def extremes(results: Record) -> str:
    """Each feature's first call in a process, and its growth at ten times the large size."""
    header = ["feature", "first call", "the plain way's first call", "speed-up"]
    rows = [[*header, "tenfold size", "its time", "growth"]]
    for record in sorted(results.values(), key=lambda record: _speed_up(record["first"])):
        first, large = record["first"], record["greater"]
        cold = duration(first["ours"]), duration(first["plain"]), ratio(_speed_up(first))
        grown = duration(record["tenfold"]), ratio(record["tenfold"] / large["ours"])
        rows.append([record["title"], *cold, _size(record, 10 * large["size"]), *grown])
    return markdown(rows)
