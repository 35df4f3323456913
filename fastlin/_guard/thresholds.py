"""All that a guard learns from held-out scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._runtime.arguments import share
from .._runtime.errors import FastlinError
from .._tuning import best_temperature
from . import softmax
from .acceptance import Acceptance, Plan
from .ranking import Ranking
from .risk import Risk, Surprise
from .ties import Ties

#: One example in this many shapes the risk, up to `_MOST_SHAPING`, as do those without labels. The
#: rest test its limits.
_SHAPING, _MOST_SHAPING = 5, 1000
#: The most logits that are worked on at once, and from which the temperature is fitted.
_AT_ONCE, _MOST_TEMPERED = 1 << 22, 1 << 24


@dataclass(frozen=True, eq=False)
class Thresholds:
    """The temperature, the risk's shape, and the threshold of each decision at any level.

    No score depends on the examples that set its threshold, so each guarantee is exact.

    Held-out examples that repeat others may have leaked in, or inputs may repeat by nature, as an
    empty message does. The data cannot show which, so each threshold holds with them and without.
    Since both may happen at once, it also holds with only those that recur in the held-out set.
    """

    novelty: Ranking
    #: The new held-out examples; those with a label; and those that tested the risk's limits.
    examples: int
    labelled: int = 0
    tested: int = 0
    #: None unless the model is a classifier.
    risk: Risk | None = None
    #: These need labels too.
    misfit: Ranking | None = None
    acceptance: Acceptance | None = None
    temperature: float = 1.0
    accuracy: float = math.nan

    @classmethod
    def fit(
        cls,
        logits: Tensor | None,
        novelty: Tensor,
        labels: Tensor | None = None,
        examples: Tensor | None = None,
        new: Tensor | None = None,
        common: Tensor | None = None,
        ties: Ties | None = None,
    ) -> "Thresholds":
        """Learn from M held-out rows, none of them padding.

        Args:
            logits: (M, C), or (M, 1) for one logit. None if the model is not a classifier.
            novelty: (M,).
            labels: (M,) class numbers, negative where a row has none.
            examples: (M,) whole numbers, the same for the rows of one example. By default each
                row is an example.
            new: (M,), False for rows that count only where they make a threshold stricter, such
                as those that repeat training or earlier held-out ones. By default none is.
            common: (M,), True for rows whose example is in the held-out set more than once.
            ties: The room for rounding in scores that recur. By default there is none.
        """
        novelty = novelty.detach().float().cpu()
        new = torch.ones_like(novelty, dtype=torch.bool) if new is None else new.cpu()
        if not new.any():
            raise FastlinError("held_out has no examples. Pass some that the model never saw.")
        # The rows that may be like those to come. Each set holds the one before it.
        samples = [new]
        for rows in (new if common is None else new | common, torch.ones_like(new)):
            samples += [rows] * (not rows.equal(samples[-1]))
        examples = torch.arange(len(novelty), device="cpu") if examples is None else examples.cpu()
        examples = examples.unique(return_inverse=True)[1]
        is_new = examples[new].bincount(minlength=int(examples.max()) + 1) > 0
        _require_finite(novelty.isfinite())
        ranked = novelty if ties is None else ties.novelty(novelty)
        found = cls(_ranking(ranked, samples), int(is_new.sum()))
        if logits is None:
            return found

        logits = logits.detach()
        labels = torch.full_like(examples, -1) if labels is None else labels.cpu().long()
        if (largest := int(labels.max())) >= (classes := max(2, logits.shape[1])):
            raise FastlinError(f"The labels must be from 0 to {classes - 1}, not {largest}.")
        _require_finite(in_parts(softmax.usable, logits))
        known = labels >= 0
        labels_in = examples[known].bincount(minlength=len(is_new))
        shapes = _shaping(is_new) | (labels_in == 0)
        shaping, tested = shapes[examples] & new, known & ~shapes[examples]
        risk = Risk.shaped_by(ranked[shaping], _temperature(logits, labels, known & shaping))
        if not (known & new).any():
            return replace(found, risk=risk)

        risks = in_parts(risk.to(logits.device).of, logits, novelty)
        risks = risk.if_familiar(risks, novelty)
        chances = in_parts(lambda part: softmax.doubt(part, risk.temperature).sigmoid(), logits)
        wrong = in_parts(lambda part: part.argmax(1), logits) != labels
        misfit = in_parts(
            lambda part, own: softmax.misfit(part).gather(1, own)[:, 0],
            logits,
            labels.clamp_min(0)[:, None],
        )
        bands = []
        if ties is not None:
            tops = in_parts(lambda part: part.amax(1), logits)
            misfit = ties.misfit(misfit, tops)
            bands = ties.risk(risks[shaping], tops[shaping], risk.temperature)
        sizes = examples[shaping & known if (shaping & known).any() else shaping].bincount()
        count = int((is_new & ~shapes).sum())
        plan = Plan.of(risks[shaping], chances[shaping], sizes[sizes > 0], count, bands)
        return replace(
            found,
            labelled=int((labels_in[is_new] > 0).sum()),
            tested=count,
            risk=risk,
            misfit=_ranking(misfit, [known & rows for rows in samples]),
            acceptance=Acceptance.of(
                plan, risks, wrong, examples, [tested & rows for rows in samples]
            ),
            temperature=_temperature(logits, labels, known & new),
            accuracy=1 - float(wrong[known & new].double().mean()),
        )

    def require_classes(self, wanted: str) -> Risk:
        if self.risk is None:
            raise FastlinError(
                f'`{wanted}` is for task="classification". This guard has `novelty`, `p_value` '
                "and `unfamiliar`."
            )
        return self.risk

    def require_labels(self, wanted: str) -> tuple[Ranking, Acceptance]:
        self.require_classes(wanted)
        if self.misfit is None or self.acceptance is None:
            raise FastlinError(
                f"`{wanted}` needs labels, and held_out had none. Build the guard with labelled "
                'held-out data: a pair (x, y), or mappings with the key "labels". `label`, '
                "`novelty`, `p_value`, `risk` and `unfamiliar` need none."
            )
        return self.misfit, self.acceptance

    def p_value_limit(self, false_alarms: float) -> float:
        """The p-value at or below which an input is unfamiliar."""
        limit = share("false_alarms", false_alarms)
        if self.examples < (needed := _to_rank(limit)):
            raise _too_few(f"false_alarms={limit:g}", f"{needed:,}", self.examples)
        return limit

    def misfit_limit(self, level: float, size: Tensor) -> Tensor:
        """The largest misfit of a class in the set, for examples of `size` rows."""
        level, (misfit, _) = share("level", level), self.require_labels("prediction_set")
        if self.labelled < (needed := _to_rank(1 - level)):
            raise _too_few(f"level={level:g}", f"{needed:,} labelled", self.labelled)
        return misfit.limit(1 - level, size)

    def accepts(self, error_rate: float, risk: Tensor, novelty: Tensor) -> Tensor:
        """Which inputs are accepted, on the device of the thresholds."""
        limit = self.risk_limit(error_rate)
        return self.require_classes("accepted").if_familiar(risk, novelty) <= limit

    def risk_limit(self, error_rate: float) -> float:
        """The largest risk that is accepted, or minus infinity if none can be."""
        rate, (_, acceptance) = share("error_rate", error_rate), self.require_labels("accepted")
        limit = acceptance.limit(rate)
        if limit == -math.inf and self.tested < (needed := acceptance.examples_needed(rate)):
            needed += min(math.ceil(needed / (_SHAPING - 1)), _MOST_SHAPING)
            raise _too_few(f"error_rate={rate:g}", f"{needed:,} labelled", self.labelled)
        return limit

    def why_none_accepted(self, error_rate: float) -> str:
        least = math.ceil(min(self.require_labels("accepted")[1].error_rates) * 1e4) / 1e4
        return (
            f"Nothing is accepted at error_rate={error_rate:g}. The least that the held-out labels "
            f"support is {least:g}, and the model agrees with {self.accuracy:.0%} of them. More "
            "labels may lower that. If the model should do better, check that they are in the "
            "order of their inputs."
        )

    def to(self, device: torch.device) -> "Thresholds":
        return replace(
            self,
            novelty=self.novelty.to(device),
            risk=None if self.risk is None else self.risk.to(device),
            misfit=None if self.misfit is None else self.misfit.to(device),
        )

    def state_dict(self) -> dict[str, Tensor]:
        state = {"novelty": torch.stack(self.novelty)}
        numbers: dict[str, Any] = {"counts": (self.examples, self.labelled, self.tested)}
        if self.risk is not None:
            state["surprise"] = torch.stack(self.risk.surprise)
            numbers["temperatures"] = self.temperature, self.risk.temperature
            numbers["most_novel"] = self.risk.most_novel
        if self.misfit is not None and self.acceptance is not None:
            state["misfit"] = torch.stack(self.misfit)
            numbers |= self.acceptance._asdict() | {"accuracy": self.accuracy}
        for name, values in numbers.items():
            state[name] = torch.tensor(values, dtype=torch.float64, device="cpu")
        return state

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> "Thresholds":
        found = cls(Ranking(*state["novelty"].clone()), *state["counts"].long().tolist())
        if "surprise" in state:
            temperature, for_risk = state["temperatures"].tolist()
            risk = Risk(Surprise(*state["surprise"].clone()), for_risk, float(state["most_novel"]))
            found = replace(found, risk=risk, temperature=temperature)
        if "misfit" in state:
            limits, rates = (tuple(state[name].tolist()) for name in ("limits", "error_rates"))
            acceptance = Acceptance(limits, rates, float(state["fullness"]))
            misfit, accuracy = Ranking(*state["misfit"].clone()), float(state["accuracy"])
            found = replace(found, misfit=misfit, acceptance=acceptance, accuracy=accuracy)
        return found


def in_parts(function: Callable[..., Tensor], logits: Tensor, *columns: Tensor) -> Tensor:
    """`function` of `logits` (M, C) and other `columns`, a few rows at a time, to the CPU."""
    step = max(1, _AT_ONCE // logits.shape[1])
    parts = zip(
        *(values.to(logits.device).split(step) for values in (logits, *columns)), strict=True
    )
    return torch.cat([function(softmax.by_class(part), *rest) for part, *rest in parts]).cpu()


def _temperature(logits: Tensor, labels: Tensor, counted: Tensor) -> float:
    """The best temperature for the `counted` rows, or 1 if there are none."""
    if not len(rows := counted.nonzero()[:, 0]):
        return 1.0
    rows = rows[shuffled(len(rows))[: max(1, _MOST_TEMPERED // logits.shape[1])]]
    kept = softmax.by_class(logits[rows.to(logits.device)])
    return best_temperature(kept.cpu(), labels[rows])


def _ranking(scores: Tensor, samples: list[Tensor]) -> Ranking:
    """Rank among the first sample's scores, each raised to the same quantile of the others'."""
    own, *others = (scores[rows].sort(descending=True).values for rows in samples)
    for other in others:
        own = own.maximum(other[torch.arange(len(own), device="cpu") * len(other) // len(own)])
    return Ranking.of(own)


def _shaping(new: Tensor) -> Tensor:
    """Choose at random which examples shape the risk: the same share of the `new` and the rest."""
    count, chosen = int(new.sum()), torch.zeros_like(new)
    wanted = max(1, min(count // _SHAPING, _MOST_SHAPING))
    for kind in (new, ~new):
        size = int(kind.sum())
        chosen[kind] = shuffled(size) < wanted * size // count
    return chosen


def shuffled(count: int) -> Tensor:
    """The numbers below `count`, in a random order that is always the same."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")


def _require_finite(finite: Tensor) -> None:
    if not finite.all():
        raise FastlinError(
            f"The model's output or the novelty is NaN or infinite on {int((~finite).sum()):,} "
            "held-out rows. Check those inputs."
        )


def _to_rank(p_value: float) -> int:
    """The fewest examples among which a p-value can be this small."""
    return math.ceil((1 - 1e-9) / p_value) - 1


def _too_few(wanted: str, needed: str, present: int) -> FastlinError:
    return FastlinError(
        f"{wanted} needs at least {needed} held-out examples, and this guard has {present:,}. "
        "Hold out more, or ask for less. For a tagger, an example is a sentence."
    )
