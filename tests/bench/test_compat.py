import json

from bench.report import studies
from bench.studies import compat


def test_the_benchmark_times_the_noise_apart(tmp_path):
    path = tmp_path / "compat.json"
    compat.main(["mlp", "resnet18-last", "--small", "--repeats", "1", "--output", str(path)])
    cases = json.loads(path.read_text())["cases"]
    assert list(cases) == ["mlp", "resnet18-last"]
    for figures in cases.values():
        assert figures["fit"]["noise_seconds"][0] and figures["compat"]["noise_seconds"][0]
        assert figures["ratio"] == figures["compat"]["seconds"][0] / figures["fit"]["seconds"][0]


def test_a_full_batch_is_also_timed_with_its_bar(tmp_path, monkeypatch):
    def train(self, *settings, verbose):
        shown.append(verbose)
        return real(self, *settings, verbose=verbose)

    kind = type(
        compat.LinearSampling.Posterior(compat.JOBS["toy"].model("cpu"), "DNN", "regression")
    )
    shown, real, path = [], kind.train, tmp_path / "compat.json"
    monkeypatch.setattr(kind, "train", train)
    compat.main(["toy", "--small", "--repeats", "1", "--output", str(path)])
    toy = (results := json.loads(path.read_text()))["cases"]["toy"]
    assert shown == [False, True]
    assert toy["verbose_ratio"] == toy["verbose"]["seconds"][0] / toy["compat"]["seconds"][0]
    assert f"at most {toy['verbose_ratio']:.1f}." in studies.compat(results)
