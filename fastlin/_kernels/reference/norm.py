"""T-wide tangents and cotangents of layer, RMS and batch normalisation.

`unit` is the normalised input and `rstd` the reciprocal of the deviation it was divided by. None
stands for a zero tangent, an absent weight, or a cotangent that `wanted` did not ask for.
"""

from typing import Any

from torch import Tensor

from ..dispatch import kernel
from ..probe import Draw

Cotangents = tuple[Tensor | None, Tensor | None, Tensor | None]


def _project(t: Tensor, unit: Tensor, axes: tuple[int, ...], centred: bool) -> Tensor:
    """Remove from `t` what normalising over `axes` removes. This map is its own transpose."""
    out = t.addcmul((t * unit).mean(axes, keepdim=True), unit, value=-1)
    return out.sub_(t.mean(axes, keepdim=True)) if centred else out


def _add_affine(out: Tensor | None, dw: Tensor | None, db: Tensor | None, unit: Tensor) -> Tensor:
    if dw is not None:
        out = unit * dw if out is None else out.addcmul_(unit, dw)
    if db is not None:
        out = db.expand(len(db), *unit.shape).clone() if out is None else out.add_(db)
    assert out is not None
    return out


def _layer_primals(draw: Draw) -> tuple[Any, ...]:
    return draw(5, 37), draw(5), draw(37), True


def _batch_primals(draw: Draw) -> tuple[Any, ...]:
    return draw(4, 5, 7), draw(5), draw(5), True


@kernel(lambda draw: (draw(3, 5, 37), draw(3, 37), draw(3, 37), *_layer_primals(draw)))
def layer_norm_jvp(
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    centred: bool,
) -> Tensor:
    """`dx` (T, R, D), `dw` and `db` (T, D), `unit` (R, D), `rstd` (R,). RMS norm is not centred."""
    if dx is not None:
        gain = rstd[:, None] if weight is None else rstd[:, None] * weight
        dx = _project(dx, unit, (-1,), centred).mul_(gain)
    dw, db = (None if t is None else t[:, None] for t in (dw, db))
    return _add_affine(dx, dw, db, unit)


@kernel(lambda draw: (draw(3, 5, 37), *_layer_primals(draw), (True, True, True)))
def layer_norm_vjp(
    g: Tensor,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    centred: bool,
    wanted: tuple[bool, bool, bool],
) -> Cotangents:
    """The cotangents of the input, the weight and the bias, from `g` (T, R, D)."""
    dx = None
    if wanted[0]:
        dx = _project(g if weight is None else g * weight, unit, (-1,), centred)
        dx.mul_(rstd[:, None])
    return dx, (g * unit).sum(1) if wanted[1] else None, g.sum(1) if wanted[2] else None


@kernel(lambda draw: (draw(3, 4, 5, 7), draw(3, 5), draw(3, 5), *_batch_primals(draw)))
def batch_norm_jvp(
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    coupled: bool,
) -> Tensor:
    """`dx` (T, N, K, S), `dw` and `db` (T, K), `unit` (N, K, S), `rstd` and `weight` (K,).

    `coupled` says that the statistics are the batch's own, over N and S, and not running ones.
    """
    if dx is not None:
        gain = (rstd if weight is None else rstd * weight)[:, None]
        dx = _project(dx, unit, (1, 3), True).mul_(gain) if coupled else dx * gain
    dw, db = (None if t is None else t[:, None, :, None] for t in (dw, db))
    return _add_affine(dx, dw, db, unit)


@kernel(lambda draw: (draw(3, 4, 5, 7), *_batch_primals(draw), (True, True, True)))
def batch_norm_vjp(
    g: Tensor,
    unit: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    coupled: bool,
    wanted: tuple[bool, bool, bool],
) -> Cotangents:
    """The cotangents of the input, the weight and the bias, from `g` (T, N, K, S)."""
    dx = None
    if wanted[0]:
        gain = (rstd if weight is None else rstd * weight)[:, None]
        dx = _project(g, unit, (1, 3), True).mul_(gain) if coupled else g * gain
    return dx, (g * unit).sum((1, 3)) if wanted[1] else None, g.sum((1, 3)) if wanted[2] else None
