"""An evaluation's conclusions, in sentences."""

import math

import scipy

from .figures import Figures
from .statistics import Lead

#: A promise is reported as missed if it is by this many standard errors.
_MISSED = 3.0
#: The chance that any class is said to be left behind, if none is.
_BY_CHANCE = 0.01
#: In AUROC: a gap that does not matter, a margin that could hide one that does, and a poor score.
_NEGLIGIBLE, _VAGUE, _NEAR_CHANCE = 0.005, 0.05, 0.6
_NAMES = {"softmax": "the softmax", "temperature": "the softmax with a temperature"}


def comparison(task: str, own: str, aurocs: dict[str, float], leads: dict[str, Lead]) -> str:
    """Say whether the guard's score `own` beats every free score at `task`, beyond chance."""
    better = [name for name, lead in leads.items() if -lead.gap > max(lead.margin, _NEGLIGIBLE)]
    equal = [name for name, lead in leads.items() if lead.gap <= max(lead.margin, _NEGLIGIBLE)]
    rival = max(better or equal or list(leads), key=aurocs.__getitem__)
    name, (gap, margin) = _NAMES.get(rival, rival), leads[rival]
    if better:
        outcome = f"{name} is better than the guard's {own}"
    elif not equal:
        outcome = f"the guard's {own} beats every free score, of which the best is {name}"
    elif margin > _VAGUE:
        outcome = f"there is too little data to tell {name} from the guard's {own}"
    else:
        outcome = f"{name} is {'about ' * (abs(gap) > margin)}as good as the guard's {own}"
    first, second = (own, rival) if not equal else (rival, own)
    spread = f"; gap {abs(gap):.3f} ± {margin:.3f}" if math.isfinite(margin) else ""
    figures = f"AUROC {aurocs[first]:.3f} against {aurocs[second]:.3f}{spread}"
    useless = " No score is much better than chance." * (max(aurocs.values()) < _NEAR_CHANCE)
    return f"{task}: {outcome} ({figures}).{useless}"


def probabilities(nll: dict[str, float]) -> str:
    return (
        "Probabilities: the guard's are the softmax with a temperature, so that is as good (NLL "
        f"{nll['guard']:.3f} with it, and {nll['softmax']:.3f} without)."
    )


def missed(what: str, share: float, promised: float, *counts: int) -> list[str]:
    """A sentence if `share` is above `promised` by more than samples of these sizes can explain."""
    variance = promised * (1 - promised) * sum(1 / count for count in counts)
    if share <= promised + _MISSED * math.sqrt(variance) + 1 / min(counts):
        return []
    return [
        f"Missed: {what} are {share:.1%}, where at most {100 * promised:g}% was asked for. That is "
        "beyond chance, so the test data is probably unlike the held-out data."
    ]


def classes_left_behind(figures: Figures, rows_in_example: float) -> list[str]:
    """A sentence if the sets clearly cover some classes less often than their level."""
    level = figures.levels.level
    behind = []
    for row in figures.by_class:
        if row.coverage is not None and row.coverage < level:
            count = max(1, row.inputs / rows_in_example)
            chance = scipy.special.betainc(
                (1 - row.coverage) * count, row.coverage * count + 1, 1 - level
            )
            if chance * len(figures.by_class) < _BY_CHANCE:
                behind.append((row.coverage, row.name, row.inputs))
    if not behind:
        return []
    coverage, name, count = min(behind)
    some = "one class gets" if len(behind) == 1 else f"{len(behind):,} classes get"
    return [
        f"Classes: the sets' {100 * level:g}% is over all classes together, and {some} clearly "
        f'less. The lowest is class "{name}", at {coverage:.1%} of {count:,} {figures.unit}.'
    ]
