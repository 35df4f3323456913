"""From the scores of test data to an evaluation's figures."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..._runtime.errors import FastlinError
from ...metrics import _binned, auroc, classification_ece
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
#: The most rows of a data set that are measured.
_MOST_ROWS = 1 << 17


class _Rows:
    """The rows of some examples that are not padding, with every score, on the CPU."""

    def __init__(self, scored: Scores, thresholds: Thresholds, rivals: _Rivals) -> None:
        self.verdict = verdict = Verdict(thresholds, scored.logits, scored.novelty, scored.real)
        places = verdict.mask.nonzero()
        self.available = len(places)
        if self.available > _MOST_ROWS:
            places = places[shuffled(self.available)[:_MOST_ROWS].to(places.device)]
        self._places, self.examples = places.unbind(1), places[:, 0].cpu()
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
    report.unit = "tokens" if test.novelty.ndim > 1 else "inputs"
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
    accepted = _accept(report, thresholds, rows, others)
    labels = None if test.labels is None else rows.flat(test.labels)
    if labels is None or not (labels >= 0).any():
        report.notes.append("The test data has no labels, so nothing about mistakes is measured.")
        return report

    if not (known := labels >= 0).all():
        report.notes.append(f"Only {int(known.sum()):,} of the test {report.unit} have labels.")
    labels, examples = labels[known], rows.examples[known]
    wrong = rows.flat(rows.verdict.label)[known] != labels
    report.accuracy = 1 - _mean(wrong)
    _find_mistakes(report, {name: s[known] for name, s in rows.scores.items()}, wrong, examples)
    if accepted is not None and (kept := accepted[known]).any():
        report.error_rate = _mean(wrong[kept])
        counts = len(examples[kept].unique()), thresholds.tested
        what = "mistakes among the accepted"
        report.findings += findings.missed(what, report.error_rate, levels.error_rate, *counts)

    logits = softmax.by_class(rows.logits.cpu()[known])
    _probabilities(report, thresholds, logits, labels)
    covered = sizes = None
    if (sets := _attempt(report, lambda: rows.verdict.prediction_set(levels.level))) is not None:
        sets = rows.flat(sets)[known]
        covered, sizes = sets.gather(1, labels[:, None])[:, 0], sets.sum(1)
        report.coverage = {"guard": _mean(covered), **report.coverage}
        report.set_size = {"guard": _mean(sizes), **report.set_size}
        counts = len(examples.unique()), thresholds.labelled
        what = "sets without the true class"
        report.findings += findings.missed(what, _mean(~covered), 1 - levels.level, *counts)
    decided = (None if values is None else values[known] for values in (flagged, accepted))
    report.by_class = _by_class(class_names, labels, ~wrong, covered, sizes, *decided)
    report.findings += findings.classes_left_behind(report, len(labels) / len(examples.unique()))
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
    curves = {s: statistics.roc_curve(other.scores[s], test.scores[s]) for s in scores}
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
        limit = thresholds.risk_limit(report.levels.error_rate)
        return rows.flat(rows.verdict.risk <= limit)

    if (accepted := _attempt(report, lambda: decide(test))) is None:
        return None
    if thresholds.risk_limit(report.levels.error_rate) == -math.inf:
        report.notes.append(thresholds.why_none_accepted(report.levels.error_rate))
    report.accepted = _mean(accepted)
    report.unfamiliar_accepted = {name: _mean(decide(other)) for name, other in others.items()}
    return accepted


def _probabilities(
    report: Evaluation, thresholds: Thresholds, logits: Tensor, labels: Tensor
) -> None:
    """Score the probabilities, and the sets of likeliest classes that add up to the level."""
    temperatures, curves = {"softmax": 1.0}, {}
    if thresholds.labelled:
        temperatures["temperature"] = thresholds.temperature
    for name, temperature in temperatures.items():
        tempered = softmax.tempered(logits, temperature)
        probs = tempered.softmax(1)
        report.nll[name] = _mean(cross_entropy(tempered, labels, reduction="none"))
        report.calibration_error[name] = classification_ece(probs, labels)
        curves[name] = _binned(probs, labels, 10)[1:]
        ordered, order = probs.sort(descending=True)
        inside = ordered.cumsum(1) - ordered < report.levels.level
        report.coverage[name] = _mean(inside[order == labels[:, None]])
        report.set_size[name] = _mean(inside.sum(1))
    if thresholds.labelled:
        report.nll = {"guard": report.nll["temperature"], **report.nll}
        errors = report.calibration_error
        report.calibration_error = {"guard": errors["temperature"], **errors}
        curves = {"guard": curves["temperature"], "softmax": curves["softmax"]}
        report.findings.append(findings.probabilities(report.nll))
    report.charts.append(Chart("Calibration", "confidence", "accuracy", _listed(curves)))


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
