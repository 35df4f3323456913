"""A guard, to and from the header and the tensors of a file.

| JSON | tensors | holds |
|---|---|---|
| `binding`, `readout`, `likelihood`, `head`, `axes` | | the model, and how its output is read |
| `pooled` | `pooled.*`, `sums.*`, `tables.*` | the last layer's part of the novelty |
| `whole` | `whole.*` | the gradients' part |
| | `thresholds.*` | what the decisions go by |
| `counts`, `training` | `held_out.*`, `sample.*`, `keys` | what `update` and `evaluate` need |
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._data import pad_of
from .._forms import Form, Hashed
from .._jacobian.features import Head
from .._model import Readout, Selector
from .._predict import Binding, BoundModel
from .._runtime.files import Json, Placed, Tensors
from .._runtime.ranks import Ranks
from .by_class import ClassSums, ClassTables
from .novelty import ByClass, Novelty
from .own_class import own_class_of
from .repeats import Hashes
from .rows import Reader, Rows
from .scorer import Scorer
from .state import Counts, State
from .thresholds import Thresholds

_LAYOUT = "class_axis", "by_position", "output_kind"


def state_dict(state: State) -> tuple[Json, Tensors]:
    scorer = state.scorer
    bound, likelihood, head = scorer.bound, scorer.likelihood, scorer.reader.head
    header: Json = {"binding": bound.binding._asdict(), "readout": bound.readout.describe()}
    header["likelihood"] = {name: getattr(likelihood, name) for name in ("task", *_LAYOUT)}
    header |= {"head": head and head.describe(), "counts": state.counts._asdict()}
    header |= {"axes": scorer.reader.axes, "training": state.training[1:]}
    groups = {"thresholds": state.thresholds.state_dict()}
    groups |= {"held_out": state.held_out._asdict(), "sample": state.sample._asdict()}
    if by_class := scorer.novelty.by_class:
        header["pooled"], groups["pooled"] = by_class.pooled.state_dict()
        groups |= {"sums": by_class.sums._asdict(), "tables": by_class.tables._asdict()}
    if whole := scorer.novelty.whole:
        header["whole"], groups["whole"] = whole.state_dict()
    tensors = {f"{g}.{name}": part for g, group in groups.items() for name, part in group.items()}
    return header, tensors | {"keys": state.training.distinct}


def from_state_dict(
    header: Json,
    tensors: Tensors,
    model: nn.Module,
    output: Selector | None,
    ranks: Ranks,
    placed: Placed,
) -> State:
    """Read what `state_dict` gave, for a `locked` model."""

    def group(name: str, copy: Placed = Tensor.clone) -> dict[str, Any]:
        parts = ((key.partition("."), part) for key, part in tensors.items())
        return {own: copy(part) for (first, _, own), part in parts if first == name}

    def form(name: str, copy: Placed) -> Form:
        return Form.from_state_dict(header[name], group(name, torch.detach), ranks, copy)

    by_class = whole = sketch = None
    if "pooled" in header:
        tables = ClassTables(**group("tables", lambda part: placed(part).contiguous()))
        by_class = ByClass(form("pooled", Tensor.clone), ClassSums(**group("sums")), tables)
    if "whole" in header:
        sketch = (whole := form("whole", placed)).subspace
    assert sketch is None or isinstance(sketch, Hashed)
    readout = Readout.described(header["readout"], output, None)
    bound = BoundModel(model, Binding(**header["binding"]), readout, ranks)
    saved = header["likelihood"]
    likelihood = replace(
        own_class_of(saved["task"]),
        conventions=bound.conventions,
        pad=pad_of(model),
        **{name: saved[name] for name in _LAYOUT},
    )
    head = header["head"] and Head.described(header["head"])
    reader = Reader(likelihood, head, sketch, header["axes"])
    return State(
        Scorer.of(bound, reader, Novelty(by_class, whole)),
        Thresholds.from_state_dict(group("thresholds")),
        Rows(**group("held_out")),
        Rows(**group("sample")),
        Hashes(tensors["keys"].clone(), *header["training"]),
        Counts(**header["counts"]),
    )
