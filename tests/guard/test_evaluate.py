"""`Guard.evaluate`: each figure against scikit-learn or float64, and each kind of task."""

import re
from html.parser import HTMLParser
from types import SimpleNamespace

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score, roc_curve
from torch import nn

import fastlin
from fastlin import FastlinError
from fastlin._guard import rivals
from fastlin._guard.evaluation import findings, measuring, statistics
from fastlin._guard.evaluation.figures import ClassFigures, Figures, Levels

matplotlib.use("Agg")
WIDTH = 12
NAMES = ["<script>alert(1)</script>", r"$\frac{$ & a_b", "two\nlines\x1b[2J", '"</td>']


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    pyplot.close("all")


def network(outputs, sharpness=40):
    model = nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, outputs))
    model[2].weight.data *= sharpness
    return model.requires_grad_(False)


def inputs(*shape):
    """Familiar inputs vary along only half of the axes."""
    return torch.randn(*shape, WIDTH) * torch.tensor([1.0, 0.05]).repeat(WIDTH // 2)


def strange(*shape):
    return torch.randn(*shape, WIDTH)


def labelled(model, *shape):
    """Inputs, and labels of which the model is too sure."""
    logits = model(x := inputs(*shape)) / 2
    if logits.shape[-1] == 1:
        return x, torch.bernoulli(logits[..., 0].sigmoid()).long()
    return x, torch.distributions.Categorical(logits=logits).sample()


def build(model, train, held_out, *args, **kwargs):
    return fastlin.guard(model, train, held_out, *args, batch_size=500, progress=False, **kwargs)


def mean(values):
    return pytest.approx(float(values.double().mean()), rel=1e-5)


def area(positives, negatives):
    truth = [1] * len(positives) + [0] * len(negatives)
    return pytest.approx(roc_auc_score(truth, torch.cat((positives, negatives))), abs=1e-4)


class Page(HTMLParser):
    def __init__(self, report, folder):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        report.save(folder / "report.html")
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)


def shown(report, folder):
    """Print, plot and save it, and return what is printed."""
    page, text = Page(report, folder), str(report)
    assert not re.search(r"\b(nan|inf|None)\b", " ".join([text, *page.texts[3:]]))
    assert set(report.findings + report.notes) <= set(page.texts)
    assert len(report.plot().axes) == len(report.charts)
    return text


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, train, far = network(4), inputs(800), strange(150)
    guard, (x, y) = build(model, train, labelled(model, 1500)), labelled(model, 700)
    levels = {"false_alarms": 0.1, "error_rate": 0.05, "level": 0.95}
    report, verdict = guard.evaluate((x, y), {"far": far}, **levels), guard.check(x)
    return SimpleNamespace(**locals(), wrong=verdict.label != y)


def scores_of(case, x):
    logits, verdict = case.model(x).double(), case.guard.check(x)
    known = case.model[:2](case.train), case.model(case.train).argmax(1)
    return {
        "risk": verdict.risk,
        "novelty": verdict.novelty,
        "softmax": logits.softmax(1).sort().values[:, :-1].sum(1),
        "temperature": verdict.probs.double().sort().values[:, :-1].sum(1),
        "kNN": rivals.Neighbours(*known)(case.model[:2](x)),
        "Mahalanobis": rivals.Mahalanobis(*known)(case.model[:2](x)),
    }


def test_rankings(case):
    report, wrong = case.report, case.wrong
    test, far = scores_of(case, case.x), scores_of(case, case.far)
    assert report.mistakes == {name: area(s[wrong], s[~wrong]) for name, s in test.items()}
    assert report.unfamiliar == {"far": {name: area(far[name], s) for name, s in test.items()}}
    for name, score in test.items():
        errors = wrong[score.argsort()].cumsum(0) / torch.arange(1, 701)
        assert report.mean_error[name] == pytest.approx(float(errors.mean()), rel=1e-3)
    drawn = {chart.title: chart.curves for chart in report.charts}
    kept, errors = map(torch.tensor, drawn["Risk against coverage"]["risk"])
    order = case.verdict.risk.argsort()
    assert errors.tolist() == [mean(wrong[order[:count]]) for count in (700 * kept).round().long()]
    asked, flagged = drawn["False alarms"]["novelty"]
    assert flagged[1:] == [mean(case.verdict.unfamiliar(share)) for share in asked[1:]]


def test_probabilities_and_free_sets(case):
    report, y = case.report, case.y.numpy()
    tables = {"softmax": case.model(case.x).double(), "temperature": case.verdict.probs.log()}
    for name, logits in tables.items():
        probs = logits.double().softmax(1).numpy()
        assert report.nll[name] == pytest.approx(log_loss(y, probs), rel=1e-4)
        gaps = probs.max(1) - (probs.argmax(1) == y)
        sums = stats.binned_statistic(probs.max(1), gaps, "sum", 15, (0, 1)).statistic
        assert report.calibration_error[name] == pytest.approx(abs(sums).sum() / 700, rel=1e-4)
        sets = [
            np.argsort(-p)[: np.searchsorted(np.sort(p)[::-1].cumsum(), 0.95) + 1] for p in probs
        ]
        assert report.coverage[name] == pytest.approx(np.mean([*map(np.isin, y, sets)]))
        assert report.set_size[name] == pytest.approx(np.mean([*map(len, sets)]))
    assert report.nll["guard"] == report.nll["temperature"] < report.nll["softmax"]


def test_decisions_are_those_of_check(case):
    report, verdict, far = case.report, case.verdict, case.guard.check(case.far)
    flagged, accepted = verdict.unfamiliar(0.1), verdict.accepted(0.05)
    sets = verdict.prediction_set(0.95)
    covered, sizes = sets[range(700), case.y], sets.sum(1)
    assert (report.inputs, report.accuracy) == (700, mean(~case.wrong))
    assert (report.false_alarms, report.accepted) == (mean(flagged), mean(accepted))
    assert report.error_rate == mean(case.wrong[accepted]) and report.error_rate > 0
    assert (report.coverage["guard"], report.set_size["guard"]) == (mean(covered), mean(sizes))
    assert report.unfamiliar_flagged == {"far": mean(far.unfamiliar(0.1))}
    assert report.unfamiliar_accepted == {"far": mean(far.accepted(0.05))}
    columns = ~case.wrong, covered, sizes, flagged, accepted
    assert [tuple(row) for row in report.by_class] == [
        (str(c), (case.y == c).sum(), *(mean(column[case.y == c]) for column in columns))
        for c in range(4)
    ]
    assert not any("Missed" in sentence for sentence in report.findings)


@pytest.mark.parametrize(("positives", "negatives"), [(30, 40), (20_000, 50), (50, 20_000)])
@pytest.mark.parametrize("steps", [2, 1e6])
def test_the_roc_curve_is_scikit_learns(positives, negatives, steps):
    truth = torch.arange(positives + negatives) < positives
    scores = (steps * (torch.randn(len(truth)).double() + 2 * truth)).round()
    alarms, hits = statistics.roc_curve(scores[truth], scores[~truth])
    x, y, _ = roc_curve(truth, scores)
    assert alarms.numpy() == pytest.approx(np.interp(alarms + hits, x + y, x))
    assert float(torch.trapezoid(hits, alarms)) == pytest.approx(np.trapezoid(y, x), abs=3e-3)


def test_leads_are_delongs_and_copies_add_no_evidence():
    positive = torch.arange(300) < 100
    own, other = ((torch.randn(300) + shift * positive).round().double() for shift in (2, 1))
    pairs = [(s[:100, None] - s[100:]).sign() / 2 for s in (own, other)]
    gaps = pairs[0] - pairs[1]
    deviation = (gaps.mean(1).var() / 100 + gaps.mean(0).var() / 200).sqrt()
    for copies in (1, 5):
        a, b, *rest = (t.repeat(copies) for t in (own, other, positive, torch.arange(300)))
        lead = statistics.leads(a, {"other": b}, *rest)["other"]
        assert lead.gap == mean(gaps)
        assert lead.margin == pytest.approx(stats.t.ppf(0.975, 99) * float(deviation), rel=0.005)


@pytest.mark.parametrize(
    ("own", "free", "margin", "words"),
    [
        (0.9, 0.8, 0.02, "novelty beats every free score, of which the best is kNN"),
        (0.9, 0.89, 0.02, "kNN is as good as"),
        (0.999, 0.998, 0.0001, "kNN is about as good as"),
        (0.8, 0.9, 0.02, "kNN is better than"),
        (0.9, 0.8, 0.2, "too little data"),
        (0.55, 0.51, 0.02, "No score is much better than chance"),
    ],
)
def test_it_says_where_a_free_score_is_as_good(own, free, margin, words):
    aurocs = {"novelty": own, "softmax": 0.3, "kNN": free}
    leads = {name: statistics.Lead(own - aurocs[name], margin) for name in ("softmax", "kNN")}
    assert words in findings.comparison("Far", "novelty", aurocs, leads)


def test_it_says_when_promises_are_missed(case):
    x = torch.cat((case.x, case.far.repeat(2, 1)))
    text = " ".join(case.guard.evaluate((x, torch.randint(4, (1000,))), error_rate=0.05).findings)
    for what in ("false alarms", "mistakes among the accepted", "sets without the true class"):
        assert f"Missed: {what}" in text


@pytest.mark.parametrize(
    ("outputs", "params"), [(1, "last_layer"), (2, "last_layer"), (1000, "last_layer"), (3, "all")]
)
def test_classifiers(outputs, params, tmp_path):
    model = network(outputs).requires_grad_()
    guard = build(model, inputs(600), labelled(model, 500), params=params)
    x, y = labelled(model, 300)
    report, verdict = guard.evaluate((x, y), {"far": strange(100)}), guard.check(x)
    wrong = verdict.label != y
    assert report.mistakes["risk"] == area(verdict.risk[wrong], verdict.risk[~wrong])
    assert report.nll["guard"] == mean(-verdict.probs[range(300), y].log())
    assert report.unfamiliar["far"]["novelty"] > 0.9 and len(report.by_class) == len(y.unique())
    assert len(shown(report, tmp_path).splitlines()) < 60


def test_a_rare_class_that_is_never_predicted_is_pointed_out(tmp_path):
    model = network(4)
    model[2].bias.data[3] = -1000

    def with_rare(count):
        x, y = labelled(model, count)
        return x, y.where(torch.arange(count) % 50 > 0, 3)

    guard = build(model, inputs(500), with_rare(500))
    report = guard.evaluate(with_rare(500), class_names=dict(enumerate(["a", "b", "c", "rare"])))
    assert report.by_class[3][:4] == ("rare", 10, 0, 0)
    assert 'lowest is class "rare", at 0.0% of 10 inputs' in " ".join(
        shown(report, tmp_path).split()
    )


def test_among_many_classes_none_is_pointed_out_by_chance():
    hits = torch.rand(3000, 10) < 0.9
    rows = [ClassFigures("a", 10, 1, share, 1, 0, 1) for share in hits.double().mean(1).tolist()]
    figures = Figures(Levels(0.05, 0.02, 0.9), 30_000, by_class=rows)
    assert min(row.coverage for row in rows) <= 0.5 and not findings.classes_left_behind(figures, 1)


def test_a_tagger_counts_the_tokens_that_have_labels(tmp_path, monkeypatch):
    model = network(3)

    def sentences(count, length):
        x, y = labelled(model, count, length)
        return x, y.where(torch.arange(length) < torch.randint(1, length + 1, (count, 1)), -100)

    guard = build(model, sentences(200, 7), sentences(400, 7))
    test, far = [sentences(60, 7), sentences(40, 5)], {"far": strange(30, 9)}
    report = guard.evaluate(test, far, error_rate=0.2)
    verdicts = [(guard.check(x), y, y >= 0) for x, y in test]
    wrong = torch.cat([(v.label != y)[known] for v, y, known in verdicts])
    risk = torch.cat([v.risk[known] for v, _, known in verdicts])
    assert report.accuracy == mean(~wrong) and report.accepted > 0.5
    assert report.mistakes["risk"] == area(risk[wrong], risk[~wrong])
    assert sum(row.inputs for row in report.by_class) == report.inputs == len(wrong)
    assert report.false_alarms == mean(torch.cat([v.unfamiliar()[at] for v, _, at in verdicts]))
    assert "test tokens" in shown(report, tmp_path)
    monkeypatch.setattr(measuring, "_MOST_ROWS", 200)
    sampled = guard.evaluate(test, far)
    assert sampled.inputs == 200 and "random sample" in shown(sampled, tmp_path)


@pytest.mark.parametrize(("task", "outputs"), [("regression", 1), ("multilabel", 5)])
def test_tasks_without_classes(task, outputs, tmp_path):
    guard = build(network(outputs), inputs(500), inputs(200), task)
    x, far = inputs(200), strange(100)
    report = guard.evaluate((x, torch.rand(200, outputs).round()), {"far": far})
    novelties = guard.check(far).novelty, guard.check(x).novelty
    assert report.unfamiliar["far"]["novelty"] == area(*novelties)
    assert report.false_alarms == mean(guard.check(x).unfamiliar())
    assert (report.accuracy, report.mistakes, report.nll) == (None, {}, {})
    assert "softmax" not in shown(report, tmp_path)


def test_without_labels(case, tmp_path):
    report = case.guard.evaluate(case.x, {"far": case.far})
    assert report.unfamiliar == case.report.unfamiliar and report.accuracy is None
    assert "The test data has no labels" in shown(report, tmp_path)
    report = build(case.model, case.train, inputs(200)).evaluate((case.x, case.y))
    assert report.mistakes["softmax"] == case.report.mistakes["softmax"]
    assert list(report.nll) == ["softmax"] and report.accepted is None
    assert shown(report, tmp_path).count("had no labels") == 1


@pytest.mark.parametrize("count", [1, 2, 30])
def test_too_little_data_is_noted(case, count, tmp_path):
    guard = build(case.model, case.train, labelled(case.model, 5))
    report = guard.evaluate((case.x[:count], case.y[:count]), {"far": case.far[:count]})
    assert (report.false_alarms, report.accepted, report.coverage.get("guard")) == (None,) * 3
    assert shown(report, tmp_path).count("needs at least") == 3


def test_repeats_are_left_out(case):
    x, y = torch.cat((case.train[:50], case.x)), torch.cat((case.y[:50], case.y))
    with pytest.warns(RuntimeWarning, match="50 repeat training ones"):
        report = case.guard.evaluate((x, y))
    assert report.inputs == 700 and report.mistakes == pytest.approx(case.report.mistakes, abs=1e-4)
    with pytest.raises(FastlinError, match="neither model nor guard has seen"):
        case.guard.evaluate(case.train)


def test_a_loaded_guard_gives_the_same_report(case, tmp_path):
    case.guard.save(tmp_path / "guard")
    loaded = fastlin.load(tmp_path / "guard", case.model)
    assert str(loaded.evaluate((case.x, case.y), {"far": case.far}, **case.levels)) == str(
        case.report
    )


def test_names_stay_text(case, tmp_path):
    sets = dict.fromkeys(NAMES, case.far)
    report = case.guard.evaluate((case.x, case.y), sets, class_names=NAMES)
    page, escaped = Page(report, tmp_path), [*NAMES[:2], r"two\nlines\x1b[2J", NAMES[3]]
    assert all(page.texts.count(name) >= 3 and name in str(report) for name in escaped)
    assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
    assert "\x1b" not in str(report)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        report.plot().savefig(tmp_path / "plot.svg")
    assert r"$\frac{$ &amp; a_b" in (tmp_path / "plot.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"unfamiliar": torch.zeros(3, WIDTH)}, "must map names"),
        ({"unfamiliar": {"far": torch.zeros(0, WIDTH)}}, "unfamiliar\\['far'\\]"),
        ({"unfamiliar": {"far": torch.full((3, WIDTH), torch.nan)}}, "unfamiliar\\['far'\\]"),
        ({"class_names": ["a"]}, "each of the 4 classes"),
        ({"class_names": "abcd"}, "each of the 4 classes"),
        ({"level": 90}, "level must be"),
        ({"test": (torch.zeros(3, WIDTH), torch.tensor([0, 1, 4]))}, "labels"),
    ],
)
def test_bad_arguments(case, arguments, message):
    with pytest.raises(FastlinError, match=message):
        case.guard.evaluate(**{"test": case.x} | arguments)


def test_it_is_not_saved_under_the_name_of_a_picture(tmp_path):
    x = torch.randn(300, 3)
    report = fastlin.guard(nn.Linear(3, 2), x[:100], x[100:200]).evaluate(x[200:])
    with pytest.raises(FastlinError, match="savefig"):
        report.save(tmp_path / "report.png")
    assert not list(tmp_path.iterdir())
