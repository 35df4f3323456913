"""From the scores of test data to an evaluation's figures."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..._runtime.errors import FastlinError
from ...metrics import _calibration_error, _in_bins, auroc
from .. import softmax
from ..rivals import Mahalanobis, Neighbours
from ..scorer import Scores
from ..thresholds import Thresholds, in_parts, shuffled
from ..verdict import Verdict
from . import findings, statistics
from .figures import OWN, Chart, ClassFigures, Levels
from .report import Evaluation

_Rivals = dict[str, Callable[[Tensor], Tensor]]
#: The scores whose curves are drawn. The temperature's would hide the softmax's.
_UNDRAWN = "temperature"
#: The false alarms up to which the share that is flagged is drawn.
_DRAWN = 0.2
#: The bins of confidence, and the fewest rows in one that is drawn.
_BINS, _FEWEST_IN_BIN = 15, 10
#: The most rows of a data set that are measured.
_MOST_ROWS = 1 << 17


class _Rows:
    """The rows of some examples that are not padding, with every score, on the CPU.

    If any have labels, the rest are left out.
    """

    def __init__(self, scored: Scores, thresholds: Thresholds, rivals: _Rivals) -> None:
        self.verdict = verdict = Verdict(thresholds, scored.logits, scored.novelty, scored.real)
        counted, labels = verdict.mask, scored.labels
        if labels is not None and (known := counted & (labels >= 0)).any():
            counted = known
        else:
            labels = None
        places = counted.nonzero()
        self.available = len(places)
        if self.available > _MOST_ROWS:
            places = places[shuffled(self.available)[:_MOST_ROWS].to(places.device)]
        self._places, self.examples = places.unbind(1), places[:, 0].cpu()
        self.labels = None if labels is None else self.flat(labels)
        self.p_value = self.flat(verdict.p_value)
        scores = {"novelty": self.flat(verdict.novelty)}
        if scored.logits is not None:
            self.logits = logits = scored.logits[self._places]
            scores = {"risk": self.flat(verdict.risk), **scores}
            scores["softmax"] = in_parts(softmax.doubt, logits)
            if thresholds.labelled:
                heat = thresholds.temperature
                scores["temperature"] = in_parts(lambda part: softmax.doubt(part, heat), logits)
        assert scored.features is not None
        features = scored.features[self._places]
        scores |= {name: rival(features).cpu() for name, rival in rivals.items()}
        self.scores = {name: s.double().nan_to_num(math.inf) for name, s in scores.items()}

    def flat(self, values: Tensor) -> Tensor:
        return values[self._places].cpu()


def measure(
    thresholds: Thresholds,
    training: tuple[Tensor, Tensor],
    test: Scores,
    unfamiliar: dict[str, Scores],
    levels: Levels,
    class_names: list[str],
) -> Evaluation:
    """Evaluate a guard. `training` holds features (M, W) of training data, and their classes."""
    rivals: _Rivals = {"kNN": Neighbours(*training), "Mahalanobis": Mahalanobis(*training)}
    if test.logits is None:  # a regression's features grow as it extrapolates
        rivals["raw Mahalanobis"] = Mahalanobis(*training, normalise=False)
    rows = _Rows(test, thresholds, rivals)
    report = Evaluation(levels, len(rows.examples))
    report.unit = {1: "inputs", 2: "tokens"}.get(test.novelty.ndim, "positions")
    if rows.available > report.inputs:
        report.notes.append(f"The test {report.unit} are a random sample of {rows.available:,}.")
    others = {name: _Rows(scored, thresholds, rivals) for name, scored in unfamiliar.items()}
    for name, other in others.items():
        _find_unfamiliar(report, name, other, rows)
    if not others:
        report.notes.append('To compare scores on unfamiliar inputs, pass unfamiliar={"name": x}.')

    flagged = _flag(report, thresholds, rows, others)
    if test.logits is None:
        return report
    if not thresholds.labelled:
        report.notes.append(
            "The held-out data had no labels, so there is no temperature, no prediction set and "
            "no limit on the risk."
        )
    accepted = _accept(report, thresholds, rows, others) if thresholds.labelled else None
    if (labels := rows.labels) is None:
        report.notes.append("The test data has no labels, so nothing about mistakes is measured.")
        return report

    wrong, examples = rows.flat(rows.verdict.label) != labels, len(rows.examples.unique())
    report.accuracy = 1 - _mean(wrong)
    _find_mistakes(report, rows.scores, wrong, rows.examples)
    if accepted is not None and accepted.any():
        report.error_rate = _mean(wrong[accepted])
        counts = len(rows.examples[accepted].unique()), thresholds.tested
        what = "mistakes among the accepted"
        report.findings += findings.missed(what, report.error_rate, levels.error_rate, *counts)

    _probabilities(report, thresholds, rows.logits, labels)
    covered, sizes = _sets(report, thresholds, rows, labels)
    report.by_class = _by_class(class_names, labels, ~wrong, covered, sizes, flagged, accepted)
    report.findings += findings.classes_left_behind(report, len(labels) / examples)
    return report


def _compare(
    report: Evaluation,
    name: str | None,
    scores: dict[str, Tensor],
    positive: Tensor,
    examples: Tensor,
) -> dict[str, float]:
    """Each score's AUROC on the unfamiliar set `name`, or for None on mistakes."""
    aurocs = {score: auroc(s[positive], s[~positive]) for score, s in scores.items()}
    task, own = ("Mistakes", "risk") if name is None else (f'Unfamiliar, "{name}"', "novelty")
    free = {score: values for score, values in scores.items() if score not in OWN}
    report.leads[name] = leads = statistics.leads(scores[own], free, positive, examples)
    report.findings.append(findings.comparison(task, own, aurocs, leads))
    return aurocs


def _find_unfamiliar(report: Evaluation, name: str, other: _Rows, test: _Rows) -> None:
    scores = {score: torch.cat((s, test.scores[score])) for score, s in other.scores.items()}
    examples = torch.cat((-1 - other.examples, test.examples))
    report.unfamiliar[name] = _compare(report, name, scores, examples < 0, examples)
    drawn = dict.fromkeys(("novelty", *scores))  # the first is on top
    curves = {s: statistics.roc_curve(other.scores[s], test.scores[s]) for s in drawn}
    curves.pop(_UNDRAWN, None)
    axes = f"test {report.unit} flagged", f"unfamiliar {report.unit} flagged"
    report.charts.append(Chart(f"Finding: {name}", *axes, _listed(curves)))


def _find_mistakes(
    report: Evaluation, scores: dict[str, Tensor], wrong: Tensor, examples: Tensor
) -> None:
    if wrong.all() or not wrong.any():
        every = "wrong" if wrong.any() else "right"
        report.notes.append(f"Every test prediction is {every}, so no score can find mistakes.")
        return
    report.mistakes = _compare(report, None, scores, wrong, examples)
    curves = {score: statistics.error_curve(s, wrong) for score, s in scores.items()}
    report.mean_error = {score: _mean(errors) for score, (_, errors) in curves.items()}
    curves.pop(_UNDRAWN, None)
    # The first few rows alone would give shares of 0 or 1.
    first = len(wrong) // 100
    curves = {
        s: statistics.thinned(*(v[first:] for v in (x, x, y))) for s, (x, y) in curves.items()
    }
    axes = f"{report.unit} kept, lowest score first", "mistakes among those kept"
    report.charts.append(Chart("Risk against coverage", *axes, _listed(curves), diagonal=False))


def _flag(
    report: Evaluation, thresholds: Thresholds, test: _Rows, others: dict[str, _Rows]
) -> Tensor | None:
    """Measure `unfamiliar`, and return which test rows it flags."""
    asked, shares = report.levels.false_alarms, _DRAWN * statistics.SHARES
    counts = torch.searchsorted(test.p_value.sort().values, shares.float(), right=True)
    curves = _listed({"novelty": (shares, counts / report.inputs)})
    report.charts.append(Chart("False alarms", "asked for", f"test {report.unit} flagged", curves))
    if (flagged := _attempt(report, lambda: test.flat(test.verdict.unfamiliar(asked)))) is None:
        return None
    report.false_alarms = _mean(flagged)
    for name, other in others.items():
        report.unfamiliar_flagged[name] = _mean(other.flat(other.verdict.unfamiliar(asked)))
    sizes = len(test.examples.unique()), thresholds.examples
    report.findings += findings.missed("false alarms", report.false_alarms, asked, *sizes)
    return flagged


def _accept(
    report: Evaluation, thresholds: Thresholds, test: _Rows, others: dict[str, _Rows]
) -> Tensor | None:
    """Measure `accepted`, and return which test rows it accepts."""

    def decide(rows: _Rows) -> Tensor:
        scores = rows.verdict.risk, rows.verdict.novelty
        return rows.flat(thresholds.to(scores[0].device).accepts(report.levels.error_rate, *scores))

    if (accepted := _attempt(report, lambda: decide(test))) is None:
        return None
    if thresholds.risk_limit(report.levels.error_rate) == -math.inf:
        report.notes.append(thresholds.why_none_accepted(report.levels.error_rate))
    report.accepted = _mean(accepted)
    report.unfamiliar_accepted = {name: _mean(decide(other)) for name, other in others.items()}
    return accepted


def _sets(
    report: Evaluation, thresholds: Thresholds, test: _Rows, labels: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Measure `prediction_set`, and return whether each test row's covers, and its size."""
    level = report.levels.level
    decide = partial(test.verdict.prediction_set, level)
    if not thresholds.labelled or (sets := _attempt(report, decide)) is None:
        return None, None
    sets = test.flat(sets)
    covered, sizes = sets.gather(1, labels[:, None])[:, 0], sets.sum(1)
    report.coverage = {"guard": _mean(covered), **report.coverage}
    report.set_size = {"guard": _mean(sizes), **report.set_size}
    what, counts = "sets without the true class", (len(test.examples.unique()), thresholds.labelled)
    report.findings += findings.missed(what, _mean(~covered), 1 - level, *counts)
    return covered, sizes


def _probabilities(
    report: Evaluation, thresholds: Thresholds, logits: Tensor, labels: Tensor
) -> None:
    """Score the probabilities, and the sets of likeliest classes that add up to the level."""
    temperatures, curves = {"softmax": 1.0}, {}
    if thresholds.labelled:
        temperatures["temperature"] = thresholds.temperature
    for name, temperature in temperatures.items():
        each = in_parts(partial(_of_each, temperature, report.levels.level), logits, labels)
        losses, confidence, right, covered, sizes = each.T
        report.nll[name], report.coverage[name] = _mean(losses), _mean(covered)
        report.set_size[name] = _mean(sizes)
        bins = _in_bins(confidence, right, _BINS)
        report.calibration_error[name] = _calibration_error(*bins)
        curves[name] = bins[1][drawn := bins[0] >= _FEWEST_IN_BIN], bins[2][drawn]
    if thresholds.labelled:
        report.nll = {"guard": report.nll["temperature"], **report.nll}
        errors = report.calibration_error
        report.calibration_error = {"guard": errors["temperature"], **errors}
        curves = {"guard": curves["temperature"], "softmax": curves["softmax"]}
        report.findings.append(findings.probabilities(report.nll))
    if any(len(confidence) for confidence, _ in curves.values()):
        across = f"confidence, in bins of at least {_FEWEST_IN_BIN} inputs"
        report.charts.append(Chart("Calibration", across, "accuracy", _listed(curves)))


def _of_each(temperature: float, level: float, logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's loss, confidence and rightness, and its set's coverage and size."""
    log_probs, own = softmax.tempered(logits, temperature).log_softmax(1), labels[:, None]
    ordered, order = log_probs.exp().sort(descending=True, stable=True)
    inside = ordered.cumsum(1) - ordered < level
    loss, right = -log_probs.gather(1, own)[:, 0], logits.argmax(1) == labels
    columns = loss, ordered[:, 0], right, inside[order == own], inside.sum(1)
    return torch.stack([column.cpu().double() for column in columns], 1)


def _by_class(names: list[str], labels: Tensor, *columns: Tensor | None) -> list[ClassFigures]:
    present, own, counts = labels.unique(return_inverse=True, return_counts=True)
    means = [
        [None] * len(present)
        if values is None
        else (own.bincount(values.double()) / counts).tolist()
        for values in columns
    ]
    named = [names[label] for label in present.tolist()]
    return [ClassFigures(*row) for row in zip(named, counts.tolist(), *means, strict=True)]


def _attempt(report: Evaluation, decide: Callable[[], Tensor]) -> Tensor | None:
    """A decision; or if the held-out set cannot support it, None, and a note of why."""
    try:
        return decide()
    except FastlinError as error:
        report.notes.append(str(error))
        return None


def _mean(values: Tensor) -> float:
    return float(values.double().mean())


def _listed(curves: dict[str, tuple[Tensor, Tensor]]) -> dict[str, tuple[list[float], list[float]]]:
    return {name: (x.tolist(), y.tolist()) for name, (x, y) in curves.items()}
