import json

from bench.studies import compat


def test_the_benchmark_times_the_noise_apart(tmp_path):
    path = tmp_path / "compat.json"
    compat.main(["mlp", "resnet18-last", "--small", "--repeats", "1", "--output", str(path)])
    cases = json.loads(path.read_text())["cases"]
    assert list(cases) == ["mlp", "resnet18-last"]
    for figures in cases.values():
        assert figures["fit"]["noise_seconds"][0] and figures["compat"]["noise_seconds"][0]
        assert figures["ratio"] == figures["compat"]["seconds"][0] / figures["fit"]["seconds"][0]
