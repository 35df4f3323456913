"""The survey's jobs, each of which runs in a process of its own."""

import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .feature import Feature, Race

Clock = Callable[[], float]
#: A side is repeated until it has had this many seconds.
_ENOUGH = 0.6
#: A quick side is called this many seconds in a row, so that it runs with warm caches.
_TURN = 0.05


def features_of(area: str) -> Mapping[str, Feature]:
    """The features in the module called `area`, by name."""
    found: Mapping[str, Feature] = importlib.import_module(f".{area}", __package__).FEATURES
    return found


def race_at(area: str, name: str, size: int) -> Race:
    """The feature's job at `size`, the same on every run."""
    torch.manual_seed(0)
    return features_of(area)[name].build(size)


def _timed(work: Callable[[], Any], clock: Clock) -> tuple[float, Any]:
    start = clock()
    answer = work()
    return clock() - start, answer


def _medians(sides: Mapping[str, Callable[[], Any]], clock: Clock) -> dict[str, float]:
    """Each side's median seconds. They take turns, so that a drift in speed reaches them all."""
    times: dict[str, list[float]] = {side: [] for side in sides}
    while waiting := [side for side in sides if sum(times[side]) < _ENOUGH]:
        for side in waiting:
            end = clock() + _TURN
            while clock() < end:
                times[side].append(_timed(sides[side], clock)[0])
    return {side: statistics.median(found) for side, found in times.items()}


def first_call(area: str, name: str, size: int, side: str, clock: Clock) -> Iterator[float]:
    """Yields the seconds of a side's first call in this process."""
    yield _timed(getattr(race_at(area, name, size), side), clock)[0]


def error_of(race: Race) -> float:
    """How far fastlin's answer is from the plain way's."""
    return race.error(race.ours(), race.plain())


def later_calls(area: str, name: str, size: int, clock: Clock) -> Iterator[dict[str, float]]:
    """Yields the seconds of each side once it is warm, after checking that the answers agree."""
    race = race_at(area, name, size)
    if not (error := error_of(race)) <= race.tolerance:
        raise ValueError(f"at size {size}, the error {error:.3g} is above {race.tolerance:g}")
    sides = {"ours": race.ours, "plain": race.plain, "floor": race.floor}
    yield {"size": size, "error": error} | _medians(sides, clock)


def tenfold(area: str, name: str, clock: Clock) -> Iterator[float]:
    """Yields fastlin's seconds at ten times the large size, after one call at the small size."""
    small, large = features_of(area)[name].sizes
    race_at(area, name, small).ours()
    yield _medians({"ours": race_at(area, name, 10 * large).ours}, clock)["ours"]


CLOCKS: dict[str, Clock] = {"wall": time.perf_counter, "processor": time.process_time}
