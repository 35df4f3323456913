"""One batch's Jacobian, and its Gauss-Newton matrix, written out.

A `hessian` is the loss's, (..., C, C) for an output of shape (..., C). None is the identity.
"""

import dataclasses
from collections import Counter

import torch
from torch import Tensor

from ..._jacobian import Jacobian
from ..._jacobian.factored import Linear, Lookup
from ..._jacobian.features import Features
from ..._jacobian.term import Term
from .._engine import groups, matrix

#: Planning for this many vectors separates the examples wherever that is possible. Otherwise each
#: row takes a sweep of the whole batch.
VECTORS = 1 << 16
#: Entries of the rows that are weighted at a time, few enough to stay in cache.
_PIECE = 1 << 18


def _zeros(jacobian: Jacobian, height: int, what: str) -> Tensor:
    remedy = 'Use smaller batches or fewer parameters, or hessian_structure="fastlin"'
    output = jacobian.output
    return matrix((height, jacobian.width), output.dtype, output.device, what, remedy)


def rows(jacobian: Jacobian) -> Tensor:
    """J, of shape (M, P)."""
    held = jacobian.rows
    if held is not None and held.segments.width == jacobian.width:
        return held.matrix.to(jacobian.output.dtype)
    dense = _zeros(jacobian, jacobian.height, "This batch's Jacobian")
    if held is not None:
        for columns, packed in held.segments:
            dense[:, columns] = held.matrix[:, packed]
    for _, term in jacobian.terms:
        _add_rows(dense, term)
    return dense


def _add_rows(dense: Tensor, term: Term) -> None:
    if isinstance(term, Linear):
        target = term.weights[0].view(dense).unflatten(0, (len(term.right), -1))
        left, right = term.left.transpose(0, 1).mT.to(dense), term.right[:, None].to(dense)
        if right.shape[2] == 1:
            target.addcmul_(left, right)
        else:
            target += (left.flatten(1, 2) @ right[:, 0]).view(target.shape)
    elif isinstance(term, Lookup):
        target = term.weights[0].view(dense).unflatten(0, (len(term.ids), -1))
        ids = term.ids[:, None, :, None].long()
        cotangents = term.left.transpose(0, 1).masked_fill(ids == term.padding, 0)
        target.scatter_add_(2, ids.expand_as(cotangents), cotangents.to(dense))
    elif isinstance(term, Features) and term.positions == 1:
        _add_head(dense, term)
    else:
        for group in groups(len(dense)):
            units = dense.new_zeros(len(dense[group]), len(dense))
            units[:, group].diagonal().fill_(1)
            term.accumulate(dense[group], units)


def _add_head(dense: Tensor, term: Features) -> None:
    """Each class's row holds the features, in that class's columns."""
    inputs = term.head.weight.shape[1]
    slopes = 1 if term.slopes is None else term.slopes[:, None]
    for weight, features in zip(term.head, term.features.tensor_split([inputs], 1), strict=True):
        if weight is not None:
            target = weight.view(dense).view(len(features), term.classes, term.classes, -1)
            target.diagonal(0, 1, 2).add_(features[..., None] * slopes)


def _weighted(values: Tensor, output: Tensor, hessian: Tensor | None) -> Tensor:
    """W times `values` (M, Q)."""
    if hessian is None:
        return values
    return (hessian @ values.reshape(*output.shape, -1)).view(values.shape)


def gauss_newton(jacobian: Jacobian, hessian: Tensor | None, chosen: Tensor | None) -> Tensor:
    """J'W J, in the columns `chosen` or else in all."""
    if chosen is not None:
        part = rows(jacobian)[:, chosen]
        return part.T @ _weighted(part, jacobian.output, hessian)
    total = _zeros(jacobian, jacobian.width, "The full Gauss-Newton matrix")
    weighted = _weighted(rows(jacobian), jacobian.output, hessian)
    for group in groups(len(total)):  # a factored layer costs 1 / C of a product with its rows
        jacobian.accumulate(total[group], weighted[:, group].T.contiguous())
    return total


def diagonal(jacobian: Jacobian, hessian: Tensor | None) -> Tensor:
    """The diagonal of J'W J. A layer that each example passes through once needs no rows."""
    output = jacobian.output
    total = output.new_zeros(1, jacobian.width)

    def squares(values: Tensor) -> Tensor:
        values = values.to(output)
        return _weighted(values, output, hessian) * values

    def add(target: Tensor, values: Tensor) -> None:
        step = max(256, _PIECE // len(values))
        for part, piece in zip(target.split(step), values.split(step, 1), strict=True):
            part += squares(piece).sum(0)

    uses = Counter(weight.columns for _, term in jacobian.terms for weight in term.weights)
    others = []
    for at, term in jacobian.terms:
        if not isinstance(term, Linear) or term.right.shape[1] > 1:
            others.append((at, term))
        elif uses[term.weights[0].columns] > 1:
            others.append((at, term))
        else:
            left = squares(term.left.transpose(0, 1).reshape(jacobian.height, -1))
            left = left.unflatten(0, (len(term.right), -1)).sum(1)
            term.weights[0].view(total)[0] = left.T @ torch.square(term.right[:, 0].to(output))
    if jacobian.rows is not None:
        for columns, packed in jacobian.rows.segments:
            add(total[0, columns], jacobian.rows.matrix[:, packed])
    if others:
        dense = rows(dataclasses.replace(jacobian, rows=None, terms=others))
        for span in {weight.columns for _, term in others for weight in term.weights}:
            add(total[0, span.start : span.stop], dense[:, span.start : span.stop])
    return total[0]
