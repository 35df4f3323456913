"""The job that times a step of `Projection`, and the plain autograd that checks it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import fastlin
from fastlin._kernels import fill_normal

from . import sides
from .cases import SEED, Case
from .sides import Run

#: Columns in each float64 product.
_PIECE = 1 << 16


def run_fastlin(case: Case, device: torch.device) -> Iterator[Run]:
    model, _ = sides.set_up(case, device)
    posterior = sides.fit(case, model, case.batches(model), fastlin.Projection(epochs=1))
    figures = sides.step_figures(case, posterior.report.step_seconds)
    yield sides.fitted(posterior, model, figures | {"fit_seconds": [posterior.report.seconds]})


def _write_jacobian(rows: Tensor, model: Any, inputs: Any) -> None:
    """Into `rows` (N, C, P), with a backward pass for each output of each example."""
    parameters = list(model.parameters())
    for i, example in enumerate(rows):
        logits = model(**{name: x[i : i + 1] for name, x in inputs.items()}).logits[0]
        for row, logit in zip(example, logits, strict=True):
            gradients = torch.autograd.grad(logit, parameters, retain_graph=True)
            torch.cat([gradient.flatten() for gradient in gradients], out=row)


def _products(a: Tensor, b: Tensor) -> Tensor:
    pieces = zip(a.split(_PIECE, 1), b.split(_PIECE, 1), strict=True)
    return torch.stack([x.double() @ y.double().T for x, y in pieces]).sum(0)


def run_reference(case: Case, device: torch.device) -> Iterator[Run]:
    """D -= D J' (J J')^-1 J for each batch of a classifier of text, with J written out."""
    model, _ = sides.set_up(case, device)
    width, batches = sum(p.numel() for p in model.parameters()), case.batches(model)
    offsets = torch.empty(case.samples, width, device=device)
    fill_normal(offsets, SEED, case.prior_std)
    start = sides.flat_excerpt(offsets, model)
    rows = offsets.new_empty(case.batch * case.outputs, width)
    for inputs, _ in batches:
        _write_jacobian(rows.view(case.batch, case.outputs, width), model, inputs)
        moves = torch.linalg.solve(_products(rows, rows), _products(rows, offsets))
        offsets.addmm_(moves.T.float(), rows, alpha=-1)
    yield Run({}, None, len(batches), sides.flat_excerpt(offsets, model), start)
