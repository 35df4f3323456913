"""The Laplace posterior of a last layer under a softmax, where the whole matrix is too large.

With K classes of W features, that matrix has a side of K W. Here each class has its own block, of
side W: the features' Gram matrix, weighted by p (1 - p). That weight is nearly zero for most of an
example's classes, so a large fit gives each class only a sample of the rows, drawn by leverage.
"""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._forms import Form, Full, PerOutput, Softmax, Spectral
from .._jacobian import Jacobian
from .._jacobian.features import Features, Head
from .._jacobian.mixed import Mixed, SoftmaxRoot
from .._jacobian.weighted import Weighted
from .._operators import Block
from .._planner import Workload
from .._runtime.log import eigh
from . import exact, head, scales
from .accumulator import Settings, Solution, no_data
from .driver import Run
from .head_rows import HeadRows, Plain
from .scales import Prior
from .state import TaskJacobian

#: The most entries in all the classes' bases.
_LARGEST = 1 << 28
#: Past this many multiply-adds in the Gram matrices, rows are sampled.
_MOST_WORK = 2e10
#: The most and the fewest rows drawn for each degree of freedom; a variance grows by at most about
#: the inverse. Between those, the number times the classes.
_MOST_DRAWN, _FEWEST_DRAWN, _DRAWN = 24, 8, 4800
#: An example that is this sure of its class has no confusions to speak of.
_SURE = 1e-6
#: Of the counter-based noise.
_STREAM = 3


def by_class(jacobian: Jacobian) -> Features | None:
    """Return the rows of each class's block, if `jacobian` is a last layer's under a softmax."""
    return found[0] if (found := _with_probabilities(jacobian)) else None


def _with_probabilities(jacobian: Jacobian) -> tuple[Features, Tensor] | None:
    """`by_class`, and each row's probabilities, (M, K)."""
    term = jacobian.terms[0][1] if len(jacobian.terms) == 1 and jacobian.rows is None else None
    factors = None  # of examples' weights, or of padding
    if type(term) is Weighted:
        factors, term = term.scaled(torch.ones_like(jacobian.output)), term.inner
    if not isinstance(term, Mixed):
        return None
    inner, root = term.inner, term.root
    if not (isinstance(inner, Features) and isinstance(root, SoftmaxRoot) and inner.is_alike):
        return None
    whole = inner.classes * inner.head.width == jacobian.n_params
    if not whole or root.grouping != (inner.classes, inner.positions):
        return None
    top = root.probs.argmax(1, True)  # whose 1 - p would round to zero
    rest = (1 - root.probs).scatter_(1, top, root.probs.scatter(1, top, 0).sum(1, True))
    # Of two classes, each block holds half of the curvature along their gap. With more it soon
    # holds nearly all that the other classes' own uncertainty leaves.
    slopes = root.scales * (rest * (1 + max(1, inner.classes - 1) ** -2)).sqrt()
    if root.slopes is not None:  # as of a temperature; but a softmax must not see the common part
        slope = root.slopes.gather(1, top)
        if ((root.slopes - slope).abs() * root.probs > 1e-3 * slope.abs() * rest).any():
            return None
        slopes = slopes * slope
    slopes = slopes if factors is None else slopes * factors.reshape(slopes.shape)
    slopes = inner.by_feature(slopes.reshape(1, -1))[0]
    slopes = slopes if inner.slopes is None else slopes * inner.slopes
    probs = inner.by_feature(root.probs.reshape(1, -1))[0]
    return Features(inner.head, inner.features, slopes, inner.positions), probs


class _Rows(HeadRows):
    #: See `Softmax`. It is of this rank's rows.
    confusions: Tensor | float = 0.0

    def _take(self, block: Block) -> tuple[()]:
        jacobian = block.jacobian
        if found := _with_probabilities(jacobian):
            term, probs = found
            assert term.slopes is not None
            # The squared slopes are p (1 - p), times what the example counts for.
            counts = term.slopes.square().sum(1) * term.features.square().sum(1)
            exact = probs.double()
            others = 1 - (exact / exact.sum(1, True)).square().sum(1)
            weighted = probs * (counts / others.clamp_min(_SURE)).to(probs)[:, None]
            self.confusions = self.confusions + (weighted.T @ probs).double()
            jacobian = Jacobian.of(jacobian.output, jacobian.n_params, None, term)
        return super()._take(block._replace(jacobian=jacobian))


def _thin(rows: HeadRows, J: TaskJacobian, prior: Prior, ridge: float | None) -> None:
    """Keep each class's rows with chances that follow their leverages, and reweight them.

    The Gram matrices stay unbiased, so their inverses err wide. The leverages, and the `ridge` if
    it is not known, are those that the matrices' diagonals give in one basis of the features.
    """
    like = torch.empty(0, dtype=J.dtype, device=J.device)
    width, pieces = rows.head.width, rows.as_kept
    gram, diagonals = like.new_zeros(width, width), like.new_zeros(rows.head.classes, width)
    for features, slopes, _ in pieces():
        weighted = features * slopes.norm(dim=1, keepdim=True)
        gram += kernels.matmul(weighted.T, weighted)
    if not (gram := rows.sum_over_ranks(gram.cpu().double())).trace().isfinite():
        return  # which the decomposition reports
    basis = eigh(gram)[1].to(like)
    for features, slopes, _ in pieces():
        diagonals += kernels.matmul(slopes.square().T, kernels.matmul(features, basis).square_())
    values = rows.sum_over_ranks(diagonals.cpu().double())
    if ridge is None:
        level = float(values.sum()) / rows.totals.labels
        chosen = scales.from_sums(
            prior, J, level, lambda *_: 0.0, lambda at: float((values / (values + at)).sum())
        )
        ridge = chosen.ridge
    each = max(_FEWEST_DRAWN, min(_MOST_DRAWN, _DRAWN / len(values)))
    inverses, done = (each / (values + ridge)).T.to(like), 0

    def thinned(piece: Plain) -> Plain:
        nonlocal done
        leverages = kernels.matmul(kernels.matmul(piece.features, basis).square_(), inverses)
        chances = leverages.mul_(piece.slopes.square()).clamp_max_(1)
        draws, done = torch.empty_like(chances), done + len(chances)
        kernels.fill_normal(draws, prior.seed, 1.0, done, rows.ranks.rank * draws.shape[1], _STREAM)
        slopes = (piece.slopes * chances.rsqrt()).where(torch.special.ndtr(draws) < chances, 0)
        return piece._replace(slopes=slopes.T.contiguous().T)  # each class reads its own

    rows.change(thinned)
    J.log.add("Data", "each class has a sample of the rows, drawn by leverage", thinned=True)


def extended(earlier: Form, J: TaskJacobian, workload: Workload, settings: Settings) -> Solution:
    """Add the data to an `earlier` posterior of a `LastLayer`, which for a fit is of no data.

    Raises:
        NotPlainFeatures: If some batch is not that layer's features under a softmax.
    """
    old, layer, budget = earlier.distribution, earlier.subspace.head, workload.budget
    assert layer is not None and isinstance(old, Spectral | PerOutput)
    prior = Prior(settings.prior_std, settings.noise_std, old.seed)
    entries = min(_LARGEST, budget // (3 * J.dtype.itemsize))
    rank = max(1, entries // (layer.classes * layer.width))
    J.divide(replace(J.shard, split="examples"))
    with closing(_Rows(J, layer, budget // 4)) as rows:
        rows.read(workload.less(budget // 2))
        J.forget()
        limited = settings._replace(rank=rank if rank < layer.width else None)
        own = torch.as_tensor(rows.confusions, dtype=torch.float64).cpu()
        confusions = rows.sum_over_ranks(own.expand(layer.classes, layer.classes).clone())
        confusions += old.confusions if isinstance(old, Softmax) else 0
        if isinstance(later := head.with_later(old, rows, settings, budget), Softmax):
            form = replace(earlier, distribution=replace(later, confusions=confusions))
            return head.solution(form, False, J, settings)
        if layer.classes > 2 and rows.totals.labels * layer.width**2 / 2 > _MOST_WORK:
            _thin(rows, J, prior, old.scales.ridge if old.labels else None)
        kind = partial(Softmax, confusions=confusions)
        posterior = head.per_output(old, rows, J, limited, budget, kind=kind)
    if posterior.bases.shape[1] == (limited.rank or math.inf):
        remark = f"each class keeps {rank:,} directions, and the prior in the others"
        J.log.add("Solver", remark, class_rank=rank)
    return head.solution(replace(earlier, distribution=posterior), not old.labels, J, settings)


def fitted(layer: Head, J: TaskJacobian, prior: Prior, workload: Workload) -> Run[Form]:
    like = torch.empty(0, dtype=J.dtype, device=J.device)
    empty = no_data(J, Full.of(J.n_params, layer), prior, like)
    solution = extended(empty, J, workload, Settings.of(None, prior))
    remark = f"a block of {layer.width:,} features for each of {layer.classes:,} classes"
    close = "exact" if layer.classes == 2 else "close to fastlin.Exact(), which couples them all"
    J.log.add("Solver", f"{remark}; that is {close}", **solution.form.distribution.facts())
    return exact.Solved("Exact", J, solution)
