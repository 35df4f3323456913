"""The exact posterior of few rows and many parameters, held as the rows' factors and their kernel.

With K = J J' and R the ridge, a row z has the variance z z' - z J'(K + R)^-1 J z'. That cancels, so
all of it is in float64, where the products of float32 factors are exact.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _kernels as kernels
from .._jacobian import Jacobian, pairing
from .._runtime.files import Json, Placed, Tensors
from .._runtime.log import counted, eigh
from .._runtime.memory import require_free
from .._runtime.scratch import at_once, piece_on
from .cholesky import Cholesky
from .distribution import Candidates, Distribution, Factor, stacked
from .spectral import RIDGES
from .subspace import Full, Projected

#: Entries in float64 that are held at once: of the kernel with new rows, or of whole rows.
_PIECE = 1 << 21
#: A variance gains this share of the prior's, which is more than rounding can take from it.
_ROUNDING = 2e-15
#: Past this many rows, calibration tries at most `_NEARBY` ridges on each side of the fitted one.
_MOST_DECOMPOSED, _NEARBY = 4100, 3


@dataclass(frozen=True)
class Factored(Full):
    """All of the chosen weights, with rows that stay as each layer's inputs and cotangents."""

    purpose: ClassVar = "kernel"

    def entries(self, jacobian: Jacobian) -> float:
        return 2 * jacobian.n_rows * pairing.work(jacobian)

    def project(self, jacobian: Jacobian, chosen: Tensor | None = None) -> Iterator[Projected]:
        if chosen is not None or pairing.work(jacobian) == math.inf:
            return super().project(jacobian, chosen)
        rows = pairing.flat(jacobian, dtype=jacobian.output.dtype)
        return iter([Projected(None, replace(rows, output=jacobian.output))])

    @classmethod
    def from_state_dict(cls, saved: Json, tensors: Tensors, placed: Placed) -> "Factored":
        return cls(saved["parameters"])


class _Linear(torch.autograd.Function):
    """A linear `function` that autograd cannot see into, given with its `transpose`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], transpose: Any) -> Any:
        ctx.reversed = transpose, function
        return function(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return _Linear.apply(g, *ctx.reversed), None, None


@dataclass(frozen=True, kw_only=True)
class Kernel(Distribution):
    """The posterior of the flat training `rows`, whose `output` holds their targets."""

    rows: Jacobian
    cholesky: Cholesky
    #: The dtype of what it returns.
    dtype: torch.dtype
    #: During calibration only: the eigenvalues and eigenvectors of K, or else a few factors.
    spectrum: tuple[Tensor, Tensor] | None = None
    tried: tuple[Cholesky, ...] = ()

    @property
    def labels(self) -> int:
        return self.rows.n_rows

    def __str__(self) -> str:
        return f"Exact, from the factored kernel of {self.labels:,} rows"

    def facts(self) -> dict[str, Any]:
        return {"solver": "Exact", "rows": self.labels, "paired": True}

    @cached_property
    def squares(self) -> Tensor:
        return pairing.squares(self.rows)

    @cached_property
    def _noises(self) -> Tensor:
        """The root of each row's ridge."""
        return self.cholesky.ridges(self.squares).sqrt()

    @cached_property
    def _weights(self) -> Tensor:
        """The rows' weights in the mean, (1, n)."""
        return self.cholesky.solve(self.rows.output[None])

    def eigenvalues(self) -> Tensor:
        """Return those of K, on the CPU. They take a decomposition."""
        values: Tensor = torch.linalg.eigvalsh(pairing.cross(self.rows, self.rows))
        return values.clamp_min(0).cpu()

    def misfit(self) -> float:
        """Return the mean square training residual of the posterior's mean."""
        return float((self._weights * self._noises**2).square().mean())

    def _mixed(self, weights: Tensor, onto: Tensor) -> Tensor:
        self.rows.add_vjp_(onto, weights.contiguous())
        return onto

    @cached_property
    def _mean(self) -> Tensor:
        return self._mixed(self._weights, self.squares.new_zeros(1, self.size))[0].to(self.dtype)

    def mean(self) -> Tensor | None:
        return self._mean if self.has_targets else None

    def _residuals(self, rows: Tensor) -> Tensor:
        """Return [z - a J, a R^1/2] for each row z, where a = z J'(K + R)^-1. No squares cancel."""
        own = rows.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        a = self.cholesky.solve(self.rows.jvp(own))
        both = torch.cat((self._mixed(-a, own), a * self._noises), 1)
        return both.mul_(self.scales.prior_std).to(rows.dtype)

    def _conditioned(self, white: Tensor) -> Tensor:
        """The transpose of `_residuals`, which is Matheron's rule for `white` (T, P + n)."""
        own = white[:, : self.size].to(torch.float64, copy=True).contiguous()
        misses = white[:, self.size :] * self._noises - self.rows.jvp(own)
        own = self._mixed(self.cholesky.solve(misses), own)
        return own.mul_(self.scales.prior_std).to(white.dtype)

    def _step(self, width: int) -> int:
        return max(1, at_once(piece_on(self.squares.device, _PIECE), 32) // width)

    def root(self, rows: Tensor) -> Tensor:
        parts = rows.split(self._step(self.size))
        return torch.cat([_Linear.apply(p, self._residuals, self._conditioned) for p in parts])

    def factor(self, jacobian: Jacobian) -> Factor:
        output, remedy = jacobian.output, "Predict fewer inputs at a time"
        needed = 2 * (self.size + self.labels) * output.nbytes
        require_free(needed, output.device, "This covariance", remedy)
        parts = pairing.parts(jacobian, self._step(self.size))
        return Factor.of(stacked((self.root(p.dense(remedy)) for p in parts), jacobian.n_rows))

    def _draws(self) -> Iterator[Tensor]:
        count, step = self.shard.samples, self._step(self.size)
        for first in range(0, count, step):
            shape = min(step, count - first), self.size + self.labels
            white = self.squares.new_empty(shape, dtype=self.dtype)
            kernels.fill_normal(white, self.seed, 1.0, first)  # a row's noise goes by its number
            yield self._conditioned(white)

    @cached_property
    def _held(self) -> list[Tensor]:
        entries = self.shard.samples * self.size
        return list(self._draws()) if at_once(entries, self.dtype.itemsize) == entries else []

    def draws(self) -> Iterator[Tensor]:
        return iter(self._held) if self._held else self._draws()

    def _crossed(self, jacobian: Jacobian, size: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield in pieces the prior's covariance of each `size` rows, and J times those rows."""
        step = max(1, self._step(self.labels + size) // size) * size
        parts = list(pairing.parts(jacobian, step)) if jacobian.n_rows > step else [jacobian]
        for part in map(pairing.flat, counted(parts)):
            one = part.n_rows == size > 1  # a large set, which only `cross` takes in pieces
            prior = pairing.cross(part, part)[None] if one else pairing.grams(part, size)
            prior.diagonal(0, 1, 2).mul_(1 + _ROUNDING)
            yield prior, pairing.cross(self.rows, part)

    def row_norms(self, jacobian: Jacobian) -> Tensor:
        return pairing.squares(jacobian).sqrt()

    def blocks(self, jacobian: Jacobian, size: int) -> Tensor:
        return self.covariances([jacobian], size).to(self.dtype)

    def covariances(self, parts: Sequence[Jacobian], size: int) -> Tensor:
        found, rows = [], pairing.joined([*map(pairing.flat, parts)]) if parts[1:] else parts[0]
        for prior, columns in self._crossed(rows, size):
            w = self.cholesky.whiten_(columns).unflatten(1, (-1, size))
            seen = (
                w.square_().sum(0)[..., None] if size == 1 else torch.einsum("nia,nib->iab", w, w)
            )
            least = _ROUNDING * prior.diagonal(0, 1, 2)
            prior.sub_(seen).diagonal(0, 1, 2).clamp_(min=least)
            found.append(prior.mul_(self.scales.prior_std**2))
        return torch.cat(found)

    def variance(self, jacobian: Jacobian) -> Tensor:
        return self.blocks(jacobian, 1).flatten()

    def rescaled(self, factor: float, noise_std: float) -> "Kernel":
        new = super().rescaled(factor, noise_std)
        ridge, known = new.scales.ridge, (self.cholesky, *self.tried)
        same = [
            cholesky for cholesky in known if math.isclose(cholesky.ridge, ridge, rel_tol=1e-12)
        ]
        cholesky = same[0] if same else Cholesky(ridge).extended(self.rows)
        return replace(new, cholesky=cholesky, spectrum=None, tried=())

    def for_calibration(self, budget: int) -> "Kernel":
        """Decompose K; or where that is dear, factorise it at a few ridges near the fitted one."""
        factors = budget // (4 * self.labels**2)
        if self.labels <= _MOST_DECOMPOSED and factors >= 8:
            values, vectors = eigh(pairing.cross(self.rows, self.rows))
            return replace(self, spectrum=(values.clamp_min(0), vectors))
        most = max(0, min(_NEARBY, factors // 4))
        others = (Cholesky(self.cholesky.ridge * 3.0**power) for power in range(-most, most + 1))
        tried = [
            c.extended(self.rows) if n != most else self.cholesky for n, c in enumerate(others)
        ]
        return replace(self, tried=tuple(tried))

    def noises(self, mean_variance: float) -> Tensor:
        ridges = RIDGES * float(self.squares.mean())
        ridges = ridges.new_tensor([c.ridge for c in self.tried]) if self.tried else ridges
        return ridges * self.fitted_scales.prior_std**2

    def _at_ridges(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means, and what the data take off the variances, both (G, M), for J z'."""
        columns = torch.cat((columns, self.rows.output[:, None]), 1)
        if self.spectrum is None:
            white = (cholesky.whiten_(columns.clone()) for cholesky in self.tried)
            means, seen = zip(*((w[:, -1] @ w, w.square().sum(0)) for w in white), strict=True)
            return torch.stack(means)[:, :-1], torch.stack(seen)[:, :-1]
        values, inside = self.spectrum[0], self.spectrum[1].T @ columns
        inverses = 1 / (values + RIDGES.to(values)[:, None] * self.squares.mean())
        return (inverses * inside[:, -1]) @ inside[:, :-1], inverses @ inside[:, :-1].square()

    def candidates(self, jacobian: Jacobian) -> Candidates:
        means, variances = [], []
        for prior, columns in self._crossed(jacobian):
            mean, seen = self._at_ridges(columns)
            means.append(mean.to(self.dtype))
            variances.append((prior.flatten() - seen).maximum(_ROUNDING * prior.flatten()).cpu())
        entries = torch.arange(jacobian.n_rows, device=jacobian.output.device)
        variance = torch.cat(variances, 1) * self.fitted_scales.prior_std**2
        return Candidates(entries, torch.cat(means, 1), variance)

    def to(self, device: torch.device) -> "Kernel":
        if self.rows.output.device == device:
            return self
        return replace(self, **self._read(*self.state_dict(), lambda t: t.to(device)))

    def state_dict(self) -> tuple[Json, Tensors]:
        saved, tensors = pairing.state_dict(self.rows, self.dtype)
        ridge, panels, free = self.cholesky
        tensors |= {f"panel{at}": panel for at, panel in enumerate(panels)}
        dtype = str(self.dtype).removeprefix("torch.")
        return {"rows": saved, "cholesky": [ridge, len(panels), free], "dtype": dtype}, tensors

    @staticmethod
    def _read(saved: Json, tensors: Tensors, placed: Placed) -> dict[str, Any]:
        def read(name: str) -> Tensor:
            return placed(tensors[name].flatten()[None]).view(tensors[name].shape)

        ridge, count, free = saved["cholesky"]
        cholesky = Cholesky(ridge, tuple(read(f"panel{at}") for at in range(count)), free)
        rows = pairing.from_state_dict(saved["rows"], read)
        return {"rows": rows, "cholesky": cholesky, "dtype": getattr(torch, saved["dtype"])}

    @classmethod
    def from_state_dict(
        cls, saved: Json, tensors: Tensors, placed: Placed, **fields: Any
    ) -> "Kernel":
        return cls(**fields, **cls._read(saved, tensors, placed))
