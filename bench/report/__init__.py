"""Write every table and chart of benchmarks.md and experiments.md from the recorded results.

Each goes between the markers <!--NAME--> and <!--/NAME-->. Results must be from a clean commit.
"""

import argparse
import json
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..harness.environment import CHECKOUT, RESULTS, is_clean
from . import charts, experiments, guard, studies, suite, survey
from .cells import duration
from .suite import headline, terminal_table

__all__ = ["duration", "headline", "main", "terminal_table"]

DOCS = CHECKOUT / "docs"
_MISSING = "No result is on record."
_MARKED = re.compile(r"<!--([\w-]+)-->.*?<!--/\1-->", re.DOTALL)


class Part(NamedTuple):
    """A part of a page. `text` takes the contents of `files`, and `chart` draws NAME.png."""

    files: tuple[str, ...]
    text: Callable[..., str]
    chart: Callable[[Any, Path], None] | None = None
    caption: str = ""


PAGES = {
    "benchmarks.md": {
        "survey-summary": Part(("cpu-survey",), survey.summary),
        "survey": Part(("cpu-survey",), survey.jobs),
        "survey-misses": Part(("cpu-survey",), survey.misses),
        "survey-extremes": Part(("cpu-survey",), survey.extremes),
        "guard-means": Part(("guard",), guard.means),
        "guard-tasks": Part(("guard",), guard.tasks),
        "sketch": Part(("cpu-sketch",), studies.sketch),
        "guard-cost": Part(("cpu-guard-cost",), studies.guard_cost),
        "closeness": Part(
            ("cpu-closeness",), studies.closeness, charts.closeness, "Cost against error"
        ),
        "laplace": Part(("cpu-laplace",), studies.laplace),
        "descent": Part(("descent",), studies.descent),
        "speed": Part(("cpu",), suite.step_table, charts.speed, "Speed-ups over each rival"),
        "jobs": Part(("cpu",), suite.job_table),
        "overheads": Part(("cpu",), suite.overhead_table),
        "epochs": Part(("cpu-epochs",), studies.epochs),
        "host": Part(("host",), studies.host),
        "tokens": Part(("cpu-tokens",), studies.token_costs),
        "padding": Part(("cpu-padding",), studies.padding),
        "molecules": Part(("cpu-molecules",), studies.molecules),
        "imdb": Part(("cpu-imdb",), studies.imdb),
        "compat": Part(("cpu-compat",), studies.compat),
        "precision": Part(("precision",), studies.precision),
        "scaling": Part(("cpu-scaling",), studies.scaling),
        "ranks": Part(("cpu-ranks",), studies.ranks),
        "updating": Part(("cpu-updating",), studies.updating),
    },
    "experiments.md": {
        "intervals": Part(("intervals",), experiments.intervals),
        "awkward": Part(("intervals",), experiments.awkward),
        "uci": Part(("paper-uci",), experiments.uci),
        "images": Part(("paper-lenet", "paper-resnet9"), experiments.images),
        "width": Part(("paper-width",), experiments.width),
        "projection": Part(("paper-projection",), experiments.projection),
        "tokens": Part(("cpu-tokens",), experiments.token_scores),
        "optimisation": Part(("optimisation",), experiments.optimisation),
        "stable": Part(("stable",), experiments.stable),
    },
}


def recorded(folder: Path) -> dict[str, Any]:
    """The files in `folder` that the pages use. Raises ValueError for any that cannot be quoted."""
    names = {name for parts in PAGES.values() for part in parts.values() for name in part.files}
    found, faults = {}, []
    for name in sorted(names):
        if not (path := folder / f"{name}.json").exists():
            continue
        found[name] = json.loads(path.read_text())
        commits = set(studies.values_of(found[name], "commit")) or {None}
        if unclean := sorted(commit or "none" for commit in commits if not is_clean(commit)):
            faults.append(f"{path.name} was not made at a clean commit ({', '.join(unclean)})")
        if any(studies.values_of(found[name], "small")):
            faults.append(f"{path.name} is from a smoke test")
    if faults:
        raise ValueError("; ".join(faults))
    return found


def _text(name: str, part: Part, results: dict[str, Any]) -> str:
    if not all(file in results for file in part.files):
        return _MISSING
    paragraphs = part.text(*(results[file] for file in part.files)).split("\n\n")
    paragraphs += [f"![{part.caption}]({name}.png)"] if part.chart else []
    wrapped = (p if p[0] in "|-!" else textwrap.fill(p, 100) for p in paragraphs)
    return "\n\n".join(wrapped)


def filled(page: Path, results: dict[str, Any]) -> str:
    """The page, with what lies between each pair of markers made afresh."""
    parts, text = PAGES[page.name], page.read_text("utf-8")
    if sorted(_MARKED.findall(text)) != (wanted := sorted([*parts, "machines"])):
        raise ValueError(f"{page.name} needs one pair of markers for each of {', '.join(wanted)}")
    texts = {name: _text(name, part, results) for name, part in parts.items()}
    used = [results[file] for part in parts.values() for file in part.files if file in results]
    texts["machines"] = studies.machines(used) if used else _MISSING
    return _MARKED.sub(lambda m: f"<!--{m[1]}-->\n\n{texts[m[1]]}\n\n<!--/{m[1]}-->", text)


def _long_tables(results: dict[str, Any]) -> Iterator[str]:
    # Imported here, since these studies need the dev extra.
    from ..studies import intervals, optimisation
    from ..studies.paper import tables

    makers = {"paper-uci": tables.uci, "paper-lenet": tables.images, "paper-resnet9": tables.images}
    makers |= {"intervals": intervals.table, "optimisation": optimisation.table}
    makers |= {"guard": guard.long_tables}
    for name in filter(results.__contains__, makers):
        yield f"## {name}\n\n{makers[name](results[name]['sets'])}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench report", description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, default=RESULTS, help="their folder; default: bench/results")
    add("--docs", type=Path, default=DOCS, help="the pages' folder; default: docs")
    add("--long", action="store_true", help="write nothing, and print the experiments' full tables")
    options = parser.parse_args(argv)
    try:
        results = recorded(options.results)
        pages = {options.docs / name: filled(options.docs / name, results) for name in PAGES}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.long:
        print(*_long_tables(results), sep="\n\n")
        return
    for page, text in pages.items():
        page.write_text(text, "utf-8")
        for name, part in PAGES[page.name].items():
            if absent := [file for file in part.files if file not in results]:
                print(f"{page.name}: {name} needs {absent[0]}.json")
            elif part.chart:
                part.chart(results[part.files[0]], options.docs / f"{name}.png")
    print(f"written to {options.docs}")
