"""What ran and why, in words."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from .. import _kernels as kernels
from .._model import Columns
from .._tape import Tape
from .schedules import Built

_TITLES = {
    "separated": "rows and factored",
    "features": "last-layer features",
    "autograd": "whole-model autograd",
    "dense": "dense rows, one backward pass each",
}


def listed(names: Sequence[str]) -> str:
    shown = names if len(names) <= 4 else [*names[:2], "...", names[-1]]
    return ", ".join(shown)


def _class_axis(tape: Tape, shape: torch.Size) -> int | None:
    products = [at for at, op in enumerate(tape.ops) if op.rule.work and op.rule.in_place]
    if not products or len(shape) < 2:
        return None
    head, *later = tape.ops[products[-1] :]
    ends = (1, len(shape) - 1) if head.name.startswith("Convolution") else (len(shape) - 1, 1)
    fitting = [axis for axis in ends if shape[axis] == head.rule.shape[1]]
    moved = any(op.name.startswith(("Permute", "Transpose")) for op in later)
    return fitting[0] if fitting and not (moved and len(set(fitting)) > 1) else None


class Notes:
    """Remarks under headings, each kept once."""

    def __init__(self) -> None:
        self._remarks: dict[str, dict[str, None]] = defaultdict(dict)
        #: (back end, kernel) for each kernel that has run.
        self.kernels: set[tuple[str, str]] = set()
        #: The axis of the output that the last product wrote its features along, where known.
        self.class_axis: int | None = None
        #: Whether the output was seen to come straight out of a softmax or a sigmoid.
        self.normalised = False

    def add(self, heading: str, remark: str) -> bool:
        """Whether the remark is new."""
        new = remark not in self._remarks[heading]
        self._remarks[heading][remark] = None
        return new

    def schedule(
        self, name: str, built: Built, tape: Tape | None, columns: Columns, shape: torch.Size
    ) -> None:
        """Note a schedule that has passed its check."""
        self.add("Schedule", f"{_TITLES.get(name, name)}, because {built.reason}")
        if name != "dense":
            self.add("Self-check", "agrees with autograd on each path through the model")
        if tape is None:
            return
        used = {weight.columns.start for weight in tape.weights}
        in_rows = (
            {c.start for c in built.variant} if isinstance(built.variant, frozenset) else set()
        )
        groups: dict[str, dict[str, int]] = defaultdict(dict)
        for title, parameter, start in zip(
            columns.names, columns.parameters, columns.starts, strict=True
        ):
            if start not in used:
                groups["not reached, so left at the prior"][title] = parameter.numel()
            elif name == "separated":
                groups["rows" if start in in_rows else "factored"][title] = parameter.numel()
        for group, sizes in groups.items():
            self.add("Schedule", f"  {group}: {sum(sizes.values()):,} in {listed(list(sizes))}")
        if generic := sorted({op.name for op in tape.ops if op.rule.generic}):
            self.add("Schedule", f"  through autograd, having no rule: {', '.join(generic)}")
        steps = [op.name for op in tape.ops if not op.rule.is_view]
        self.normalised = " ".join(steps).split()[-1:] in (["Softmax0"], ["Sigmoid0"])
        self.class_axis = _class_axis(tape, shape)

    def text(self, device: torch.device) -> str:
        by_back_end = defaultdict(list)
        for back_end, kernel in sorted(self.kernels):
            by_back_end[back_end].append(kernel)
        ran = [f"{back_end}: {', '.join(names)}" for back_end, names in by_back_end.items()]
        ran += [
            f"{back_end} is unavailable: {why}" for back_end, why in kernels.missing(device).items()
        ]
        sections = {**self._remarks, "Kernels": ran}
        return "\n".join(
            f"{heading if index == 0 else '':<12}{remark}"
            for heading, remarks in sections.items()
            for index, remark in enumerate(remarks)
        )
