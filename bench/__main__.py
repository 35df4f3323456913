"""Time fastlin and its rivals in torch.func on the same job, after checking that they agree."""

import argparse
import math
import sys
import time
from pathlib import Path

import torch

from . import report, studies
from .harness import results
from .harness.comparison import EAGER, SIDES
from .harness.environment import RESULTS
from .harness.suite import Plan, Suite
from .workloads.cases import CASES, SUITES

#: With the time to start and to stop, the GPU suite ends within nine minutes.
_GPU_BUDGET = 510

_OTHER_COMMANDS = """\
other commands, each with its own --help:
  python -m bench report        write the recorded results' tables and charts into the manual
  python -m bench study NAME    run one of the studies
"""


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog=f"{_OTHER_COMMANDS}\n{studies.listing()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", help=f"default: the whole suite. Any of {', '.join(CASES)}")
    add("--suite", choices=SUITES, default="cpu", help="gpu also runs the tests and the kernels")
    add("--small", action="store_true", help="a smoke test: tiny models, and one compiled case")
    add("--device", help="default: cuda for the gpu suite unless --small, otherwise cpu")
    add("--sanitize", action="store_true", help="also run the CUDA tests under compute-sanitizer")
    add("--sides", nargs="+", choices=SIDES, help="run these, and keep the others' earlier runs")
    add("--no-compile", action="store_true", help="leave out the compiled rivals")
    add("--resume", action="store_true", help="leave out what --output has from a clean commit")
    add("--chunk", type=_positive, help="most samples, or the expert's examples, taken at once")
    add("--limit", type=_positive, help="seconds for one side of a case; default: 1800, gpu 90")
    add("--budget", type=_positive, help=f"seconds in all; default: no bound, gpu {_GPU_BUDGET}")
    add("--output", type=Path, help="a JSON file to add to; default: a new one in bench/results")
    return parser


def parse(argv: list[str] | None) -> Plan:
    parser = _parser()
    options = parser.parse_args(argv)
    gpu = options.suite == "gpu"
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no case named {unknown[0]}. The cases are {', '.join(CASES)}")
    if options.sanitize and not gpu:
        parser.error("--sanitize needs --suite gpu")
    if options.resume and not options.output:
        parser.error("--resume needs --output")
    try:
        device = torch.device(options.device or ("cuda" if gpu and not options.small else "cpu"))
    except RuntimeError:
        parser.error(f"{options.device!r} is not a device")
    if device.type == "cuda" and not torch.cuda.device_count():
        parser.error("there is no CUDA device. --suite gpu --small runs the suite on the CPU")
    cases = [CASES[name] for name in options.cases] or SUITES[options.suite]
    if options.output and options.output.exists():
        try:
            results.check_addable(options.output, options.small, device.type)
        except ValueError as error:
            parser.error(str(error))
    if options.small:  # a case with 100 samples takes the same paths as its twin with 10
        cases = [case.shrunk() for case in cases if options.cases or case.samples <= 10]
    sides = [side for side in options.sides or SIDES if side in EAGER or not options.no_compile]
    stem = f"{device.type}{'-small' * options.small}-{time.strftime('%Y%m%d-%H%M%S')}"
    return Plan(
        cases=cases,
        sides=tuple(sides),
        device=device,
        output=options.output or RESULTS / f"{stem}.json",
        resume=options.resume,
        gpu_stages=gpu,
        sanitize=options.sanitize,
        small=options.small,
        # aot_eager traces the step as Inductor would, but generates no code.
        compiler="aot_eager" if options.small else "inductor",
        chunk=options.chunk,
        limit=options.limit or (90 if gpu else 1800),
        budget=options.budget or (_GPU_BUDGET if gpu else math.inf),
    )


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["study"]:
        return studies.main(argv[1:])
    if argv[:1] == ["report"]:
        report.main(argv[1:])
        return 0
    plan = parse(argv)
    suite = Suite(plan)
    suite.run(lambda found: print(report.headline(found), end="\n\n", flush=True))
    print(f"{report.terminal_table(suite.results)}\n\nwritten to {plan.output}")
    return 0 if suite.passed else 1


if __name__ == "__main__":
    sys.exit(main())
