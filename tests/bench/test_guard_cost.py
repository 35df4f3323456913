"""The study of a guard's cost runs, on tiny models, and its table has every figure."""

import json

from bench import studies
from bench.report.studies import guard_cost


def test_each_model_is_timed_for_the_last_layer_and_for_all_weights(tmp_path, in_process):
    assert studies.main(["guard-cost", "--small", "--output", str(tmp_path / "a.json")]) == 0
    records = json.loads((tmp_path / "a.json").read_text())
    assert list(records) == ["resnet", "gpt2"]
    for record in records.values():
        last, whole = record["params"].values()
        assert "of a gradient" in whole["plan"] and "of a gradient" not in last["plan"]
        assert "224 examples" in last["plan"]
    assert len(guard_cost(records).splitlines()) == 2 + 4
