"""The results file, and the table and chart that are made from it."""

import json
from dataclasses import asdict

import pytest

from bench import report
from bench.__main__ import parse
from bench.harness import results
from bench.workloads.cases import CASES, SUITES

MACHINE = {"cpu": "Z80", "gpu": None, "threads": 2, "device": "cpu", "versions": {"torch": "2.11"}}
RATES = {"float32": 3e11, "bfloat16": None, "bandwidth": 4e10}


def record(name, floor=None, date="Monday", **times):
    """Each side is its seconds, or its whole record."""
    ok = {"status": "ok", "peak_memory": 2e9}
    sides = {k: ok | (v if isinstance(v, dict) else {"seconds": v}) for k, v in times.items()}
    timed = [side for side in sides if side != "fastlin" and "seconds" in sides[side]]
    baseline = min(timed, key=lambda side: sides[side]["seconds"], default=None)
    return {
        "title": CASES[name].title,
        "case": asdict(CASES[name]),
        "sides": sides,
        "baseline": baseline,
        "speed_up": baseline and sides[baseline]["seconds"] / sides["fastlin"]["seconds"],
        "floor": floor and {"seconds": floor, "rates": RATES},
        "environment": MACHINE | {"date": date},
    }


def run(*records):
    cases = {record["case"]["name"]: record for record in records}
    return {"small": False, "stages": {}, "environment": MACHINE, "cases": cases}


RUN = run(
    record("mlp", 0.0015, fastlin=0.004, eager=0.013, compiled=0.002),
    record(
        "features",
        fastlin={"seconds": 20, "memory_added": 6e8},
        eager={"seconds": 150, "estimate": {"timed_steps": 20, "steps": 800}},
    ),
    record("gpt2-full", 4, fastlin=6, eager=66, compiled={"status": "failed", "reason": "no c++"}),
    record("gpt2-bfloat16", fastlin=3, eager=40, compiled=30),
    record("gpt2-projection", fastlin=5, reference={}),
)

TABLE = """\
| workload | fastlin | eager torch.func | compiled | speed-up | floor |
|---|---|---|---|---|---|
| MLP step, batch 200 | 4.00 ms, 2.00 GB | 13.0 ms, 2.00 GB | 2.00 ms, 2.00 GB | 0.50x | 1.50 ms |
| Linear head, 2-epoch fit, 100,000 features, 1,000 classes | 20.0 s, 2.00 GB | \
about 150 s, 2.00 GB | not run | about 7.50x |  |
| GPT-2 124M step, 4 x 256 tokens | 6.00 s, 2.00 GB | 66.0 s, 2.00 GB | failed | 11.0x | 4.00 s |
| GPT-2 124M step, 4 x 256 tokens, bfloat16 | 3.00 s, 2.00 GB | 40.0 s, 2.00 GB | \
30.0 s, 2.00 GB | 10.0x; 22.0x against float32 |  |
| GPT-2 124M Projection step, 4 x 256 tokens | 5.00 s, 2.00 GB | none | none |  |  |
"""


def test_the_manual_has_the_table_of_the_recorded_results():
    page = (report.DOCS / "benchmarks.md").read_text()
    table = report.markdown_table(results.read(report.CPU_RESULTS))
    assert page == report.with_table(page, table), "run python -m bench report"


def test_the_table_and_its_notes():
    text = report.markdown_table(RUN)
    assert text.startswith(TABLE)
    assert "Z80, 2 threads" in text and "300 GFLOP/s in float32, 40 GB/s" in text
    assert "adds 600 MB to the process at its peak, over its budget of 500 MB" in text
    assert "estimated from 20 of its 800 steps" in text and "compiled, failed: no c++" in text
    assert "another run" not in text


def test_a_baseline_from_another_run_and_a_skip_are_marked():
    later = record("gpt2-bfloat16", date="Tuesday", fastlin=3, eager=40)
    assert "float32 baseline is from another run" in report.markdown_table(
        run(RUN["cases"]["gpt2-full"], later)
    )
    skipped = record("gpt2-bfloat16", fastlin={"status": "skipped", "reason": "no bfloat16"})
    text = report.markdown_table(run(RUN["cases"]["gpt2-full"], skipped))
    assert "| skipped | not run | not run |  |  |" in text and "skipped: no bfloat16" in text


def test_the_chart_has_a_bar_for_each_speed_up():
    assert [label for _, _, label in report.chart_bars(RUN["cases"])] == [
        "0.50x",
        "about 7.50x, eager only",
        "11.0x, eager only",
        "10.0x",
        "22.0x, eager only",
    ]


def test_every_case_has_a_title_of_its_own():
    assert len({case.title for case in SUITES["cpu"]}) == len(SUITES["cpu"])


def test_the_report_replaces_only_what_lies_between_the_markers(tmp_path):
    results.add(tmp_path / "cpu.json", RUN)
    page = tmp_path / "benchmarks.md"
    page.write_text("before\n<!-- table -->stale<!-- /table -->\nafter\n")
    report.main([str(tmp_path / "cpu.json"), "--docs", str(tmp_path)])
    table = report.markdown_table(RUN)
    assert page.read_text() == f"before\n<!-- table -->\n\n{table}\n\n<!-- /table -->\nafter\n"
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["", "<!-- table -->", "<!-- /table --><!-- table -->"])
def test_a_page_without_its_markers_is_refused(text, tmp_path, capsys):
    results.add(tmp_path / "cpu.json", RUN)
    (tmp_path / "benchmarks.md").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        report.main([str(tmp_path / "cpu.json"), "--docs", str(tmp_path)])
    assert "needs one <!-- table -->" in capsys.readouterr().err
    assert not (tmp_path / "speed.png").exists()


def test_a_later_run_adds_its_cases_and_replaces_its_namesakes(tmp_path):
    path = tmp_path / "cpu.json"
    results.add(path, RUN)
    later = (record(name, date="Tuesday", fastlin=1, eager=2) for name in ("toy", "mlp"))
    results.add(path, run(*later))
    cases = results.read(path)["cases"]
    assert list(cases)[:3] == ["mlp", "toy", "features"] and len(cases) == 6
    assert "compiled" not in cases["mlp"]["sides"]
    assert [cases[n]["environment"]["date"] for n in ("mlp", "features")] == ["Tuesday", "Monday"]


@pytest.mark.parametrize(
    "text",
    ["", "[]", json.dumps(RUN | {"small": True}), json.dumps(RUN | {"cases": {"mlp": {}}})],
    ids=["empty", "a list", "a smoke test", "another benchmark"],
)
def test_a_run_refuses_to_add_to_an_unlike_file(text, tmp_path):
    (tmp_path / "cpu.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        parse(["--output", str(tmp_path / "cpu.json")])
