"""The results files, and the tables and charts that are made from them."""

import json
import shutil
import subprocess
from dataclasses import asdict

import pytest

from bench import report
from bench.__main__ import parse
from bench.harness import results
from bench.harness.environment import RESULTS, current_commit, is_clean
from bench.report import charts, suite
from bench.workloads.cases import CASES, SUITES

MACHINE = {"cpu": "Z80", "gpu": None, "threads": 2, "device": "cpu", "commit": "abc1234"}
MACHINE["versions"] = {"torch": "2.11"}


def side(step, job, **others):
    figures = {"step_seconds": step, "job_seconds": job, "extrapolated": False}
    return {"status": "ok", "peak_memory": 2e9, **figures, **others}


def record(name, floor=None, date="Monday", **sides):
    return {
        "title": CASES[name].title,
        "case": asdict(CASES[name]),
        "sides": {key.replace("_", "-"): value for key, value in sides.items()},
        "floor": floor and {"seconds": floor},
        "environment": MACHINE | {"date": date},
    }


def run(*records):
    cases = {record["case"]["name"]: record for record in records}
    return {"small": False, "stages": {}, "environment": MACHINE, "cases": cases}


SKIPPED = {"status": "skipped", "reason": "too many FLOPs"}
RUN = run(
    record(
        "gpt2-full",
        4,
        fastlin=side(6, 60, steps_outside=2, shortcuts=["blocks"]),
        usual=side(66, 540, extrapolated=True),
        expert=side(15, 130, chunks=2),
        usual_compiled={"status": "failed", "reason": "no c++"},
        expert_compiled=side(12, 90, start_up_seconds=200, peak_memory=3e9),
    ),
    record(
        "resnet18-100",
        fastlin=side(4, 30),
        usual=side(2, 15, extrapolated=True),
        expert=SKIPPED,
        expert_compiled=SKIPPED,
    ),
    record("toy", fastlin=side(None, 0.01, shortcuts=["one block"]), usual=side(None, 1)),
)


def test_the_manual_has_the_tables_of_the_recorded_results():
    recorded = report.recorded(RESULTS)
    for page in (report.DOCS / name for name in report.PAGES):
        assert page.read_text("utf-8") == report.filled(page, recorded), "python -m bench report"


def test_the_speed_up_is_against_the_fastest_rival():
    assert suite.step_table(RUN).splitlines()[2:] == [
        "| GPT-2 | 6,000 | 66,000 | - | 15,000 | 12,000 | 2.00x | 4,000 |",
        "| ResNet-18, 100 classes | 4,000 | 2,000 | - | - | - | 0.50x | - |",
    ]
    assert charts.speed_bars(RUN["cases"]) == {
        "GPT-2": {"usual": 11, "expert": 2},
        "ResNet-18, 100 classes": {"usual": 0.5},
    }


def test_whole_jobs_and_their_notes():
    assert suite.job_table(RUN).splitlines()[2:] == [
        "| GPT-2 | 8 | 60.0 | ~540 | 90.0† | 1.50x |",
        "| ResNet-18, 100 classes | 6 | 30.0 | ~15.0 | - | ~0.50x |",
        "| Cubic | 5,000 | 0.01 | 1.00 | - | 100x |",
        "",
        "- GPT-2: fastlin takes several steps in each sweep of the samples.",
        "- GPT-2: expert takes its examples in chunks.",
        "- GPT-2: usual-compiled, failed: no c++.",
        "- ResNet-18, 100 classes: expert, skipped: too many FLOPs.",
        "- Cubic: fastlin takes all epochs at once, from one Gram matrix.",
    ]
    assert suite.overhead_table(RUN).splitlines()[2:4] == [
        "| GPT-2 | 2.00 | - | 200 | 2.00 | 3.00 |",
        "| ResNet-18, 100 classes | - | - | - | 2.00 | 2.00 |",
    ]


def test_the_papers_job_is_estimated_from_a_fit_and_a_prediction():
    fit = record("imdb", fastlin=side(0.036, 0.036 * 80 + 360), usual=side(0.5, 40))
    text = report.terminal_table(run(fit, record("imdb-predict", fastlin=side(0.0144, 1))))
    assert text.endswith("like for like with the paper's own time.\nGPT-2, IMDB: fastlin 0.75 h")


def test_the_papers_job_on_sketched_rows_is_estimated_from_its_batches():
    job = {
        "title": "GPT-2",
        "width": 4096,
        "batches": 125,
        "fit_seconds": 25,
        "predict_seconds": 11,
    }
    assert suite.sketched_estimate(job) == "GPT-2 of width 4,096, a different computation: 0.50 h"


@pytest.mark.parametrize("name", SUITES)
def test_every_case_has_a_title_of_its_own(name):
    assert len({case.title for case in SUITES[name]}) == len(SUITES[name])


@pytest.fixture
def write(tmp_path):
    """Runs the report on copies of the pages, with only the results that it is given."""
    for name in report.PAGES:
        shutil.copy(report.DOCS / name, tmp_path)

    def command(**files):
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        report.main(["--results", str(tmp_path), "--docs", str(tmp_path)])
        return (tmp_path / "benchmarks.md").read_text("utf-8")

    return command


def test_the_report_replaces_only_what_lies_between_the_markers(write, tmp_path):
    keys = "side", "launches", "host_seconds", "forward_seconds"
    sides = ("fastlin", 1079, 0.025, 0.008), ("usual", 3132, 0.1, 0.008)
    rows = [dict(zip(keys, figures, strict=True), job="GPT-2") for figures in sides]
    host = {"environment": MACHINE, "rows": rows}
    closeness = json.loads((RESULTS / "cpu-closeness.json").read_text())
    page = write(cpu=RUN, host=host, **{"cpu-closeness": closeness})
    assert f"<!--jobs-->\n\n{suite.job_table(RUN)}\n\n<!--/jobs-->" in page
    assert "| GPT-2 | fastlin | 1,079 | 25.0 | 3.12 |\n|  | usual | 3,132 | 100 | 12.5 |" in page
    assert "Z80" in page
    assert "<!--sketch-->\n\nNo result is on record." in page
    before = (report.DOCS / "benchmarks.md").read_text("utf-8")
    assert report._MARKED.sub("", page) == report._MARKED.sub("", before)
    for name in "speed", "closeness":
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (run(record("mlp", fastlin=side(1, 2, commit="abc1234-dirty"))), "(abc1234-dirty)"),
        (RUN | {"environment": MACHINE | {"commit": None}}, "clean commit (none)"),
        ({"cases": {}}, "clean commit (none)"),
        (RUN | {"small": True}, "smoke test"),
        (run(record("mlp", 2, fastlin=side(3, 9), usual=side(1, 9))), "usual's 1.00 s beats"),
    ],
)
def test_results_that_cannot_be_quoted_are_refused(content, message, write, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        write(cpu=content)
    assert message in capsys.readouterr().err
    for name in report.PAGES:
        assert (tmp_path / name).read_bytes() == (report.DOCS / name).read_bytes()


def test_a_beaten_floor_is_not_printed_as_one():
    text = report.terminal_table(run(record("mlp", 2, fastlin=side(1, 9))))
    assert "2,000" not in text and "fastlin's 1.00 s beats the floor" in text


def test_a_page_without_its_markers_is_refused(write, tmp_path, capsys):
    page = tmp_path / "experiments.md"
    page.write_text(page.read_text("utf-8").replace("<!--/uci-->", ""), "utf-8")
    with pytest.raises(SystemExit, match="2"):
        write(cpu=RUN)
    assert "experiments.md needs one pair of markers" in capsys.readouterr().err
    assert not (tmp_path / "speed.png").exists()


def test_the_long_tables_are_printed_on_request(capsys):
    report.main(["--long"])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("RMSE: paper", "MI-OOD", "RMSE ratio", "beats random"))


def test_results_and_pages_leave_a_commit_clean(tmp_path):
    def git(*arguments):
        settings = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        subprocess.run(["git", *settings, *arguments], cwd=tmp_path, check=True)

    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message=start")
    for name in "bench/results/cpu.json", "docs/speed.png", "README.md", "bench/new.py":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        assert is_clean(current_commit(tmp_path)) == (name != "bench/new.py")


def test_a_later_run_adds_its_cases_and_replaces_its_namesakes(tmp_path):
    path = tmp_path / "cpu.json"
    results.add(path, RUN)
    later = (record(name, date="Tuesday", fastlin=side(1, 2)) for name in ("mlp", "gpt2-full"))
    results.add(path, run(*later))
    cases = results.read(path)["cases"]
    assert list(cases) == ["gpt2-full", "mlp", "resnet18-100", "toy"]
    assert "usual" not in cases["gpt2-full"]["sides"]
    assert [cases[n]["environment"]["date"] for n in ("mlp", "toy")] == ["Tuesday", "Monday"]


@pytest.mark.parametrize(
    "text",
    ["", "[]", json.dumps(RUN | {"small": True}), json.dumps(RUN | {"cases": {"mlp": {}}})],
    ids=["empty", "a list", "a smoke test", "another benchmark"],
)
def test_a_run_refuses_to_add_to_an_unlike_file(text, tmp_path):
    (tmp_path / "cpu.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        parse(["--output", str(tmp_path / "cpu.json")])
