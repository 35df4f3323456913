"""Write the results' table into benchmarks.md, and their chart beside it as speed.png."""

import argparse
from pathlib import Path

from . import chart, markdown
from .harness import results
from .harness.environment import CHECKOUT

RESULTS, DOCS = CHECKOUT / "bench" / "results" / "cpu.json", CHECKOUT / "docs"
START, END = "<!-- table -->", "<!-- /table -->"


def with_table(page: str, table: str) -> str:
    """`page` with `table` in place of what lies between the markers."""
    if (page.count(START), page.count(END)) != (1, 1) or page.index(START) > page.index(END):
        raise ValueError(f"benchmarks.md needs one {START} and, after it, one {END}")
    return f"{page[: page.index(START)]}{START}\n\n{table}\n\n{page[page.index(END) :]}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    add = parser.add_argument
    add("json", nargs="?", type=Path, default=RESULTS, help="default: bench/results/cpu.json")
    add("--docs", type=Path, default=DOCS, help="the folder with benchmarks.md; default: docs")
    options = parser.parse_args(argv)
    page, picture = options.docs / "benchmarks.md", options.docs / "speed.png"
    try:
        found = results.read(options.json)
        text = with_table(page.read_text(), markdown.table(found))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not any(chart.bars(found["cases"])):
        parser.error(f"no case in {options.json} has a speed-up to draw")
    chart.draw(found["cases"], picture)
    page.write_text(text)
    print(f"written to {page} and {picture}")


if __name__ == "__main__":
    main()
