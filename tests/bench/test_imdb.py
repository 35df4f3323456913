"""The study records what the example writes. tests/test_examples.py runs the example itself."""

import json
from pathlib import Path

from bench.report import studies
from bench.studies import imdb


def test_the_examples_results_gain_their_environment(tmp_path, monkeypatch):
    row = {"posterior": "last layer", "varroc_id": 0.5, "max_softmax_auroc": 0.75, "fit_seconds": 2}

    def example(argv):
        options = imdb.imdb_gpt2.arguments().parse_args(argv)
        assert options.data == Path("reviews.csv")
        rows = [row | {"train": options.train}]
        options.json.write_text(json.dumps({"settings": {"device": "cpu"}, "posteriors": rows}))

    monkeypatch.setattr(imdb.imdb_gpt2, "main", example)
    imdb.main(["reviews.csv", "--train", "20", "--output", str(tmp_path / "a.json")])
    results = json.loads((tmp_path / "a.json").read_text())
    assert "commit" in results["environment"]
    assert studies.imdb(results).endswith("| last layer | 20 | 0.500 | 0.750 | 2.00 |")
