"""Metropolis chains whose proposals come from the prior: what the two models share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from .._runtime.log import progress_bar
from ._arguments import Array, BadValue
from ._distributions import half_cauchy

#: Draws from the prior in search of a start.
_STARTS = 200
#: Each half of a chain needs two draws for a variance.
FEWEST_DRAWS = 4


class State(NamedTuple):
    """`scales` is whatever the model needs to rebuild its kernel."""

    scales: Any
    noise: float
    #: The scales to report, in arrays that later steps leave alone.
    traced: dict[str, Array]
    largest_variance: float


class Chain(ABC):
    """Subclasses hold the scales and the kernel. The noise variance is sampled here."""

    def __init__(self, y: Array, noise: float | None, rng: np.random.Generator) -> None:
        self.y, self.rng, self.fixed_noise = y, rng, noise
        self.noise, self.log_likelihood = math.nan, -math.inf

    @abstractmethod
    def draw_scales(self) -> None:
        """Replace all the scales by a draw from the prior."""

    @abstractmethod
    def update_scales(self) -> dict[str, Array]:
        """Give each scale one proposal. Returns 1 for those accepted, and 0 for the rest."""

    @abstractmethod
    def likelihood_at(self, noise: float) -> float:
        """The log likelihood of the present kernel."""

    @abstractmethod
    def state(self) -> State: ...

    def start(self) -> None:
        for _ in range(_STARTS):
            self.draw_scales()
            self.noise = self.fixed_noise or half_cauchy(self.rng)
            self.log_likelihood = self.likelihood_at(self.noise)
            if self.log_likelihood > -math.inf:
                return
        raise BadValue(
            f"None of {_STARTS} draws from the prior gave a finite likelihood in float64. Scale X "
            "and y to about 1; failing that, raise alpha or noise_variance, or use fewer layers."
        )

    def accepts(self, log_likelihood: float) -> bool:
        """Proposals come from the prior, so it cancels from the ratio."""
        accepted = log_likelihood > self.log_likelihood - self.rng.standard_exponential()
        if accepted:
            self.log_likelihood = log_likelihood
        return accepted

    def update_noise(self) -> dict[str, Any]:
        if self.fixed_noise is not None:
            return {}
        noise = half_cauchy(self.rng)
        if accepted := self.accepts(self.likelihood_at(noise)):
            self.noise = noise
        return {"noise_variance": float(accepted)}


class Model(Protocol):
    """A prior over kernels, at the training inputs."""

    @property
    def alpha(self) -> float: ...

    def chain(self, y: Array, noise: float | None, rng: np.random.Generator) -> Chain: ...

    def blocks(self, scales: Any, x: Array, joint: bool) -> tuple[Array, Array, Array]:
        """Train by train, train by test, and test by test or, unless `joint`, its diagonal."""


@dataclass(frozen=True)
class Schedule:
    chains: int
    iterations: int
    burn_in: int
    thin: int

    @property
    def kept(self) -> range:
        """Counted back from the last iteration, so that none is wasted."""
        return range(self.iterations - 1, self.burn_in - 1, -self.thin)


@dataclass(frozen=True)
class Draws:
    states: list[State]
    #: The draws by name, each of shape (chains, kept states, ...).
    trace: dict[str, Array]
    #: After the burn-in, over all chains, for whatever was sampled.
    acceptance: dict[str, Array]


def run_chains(
    model: Model,
    y: Array,
    noise: float | None,
    schedule: Schedule,
    rng: np.random.Generator,
    progress: bool,
) -> Draws:
    states, records = [], []
    accepted: dict[str, Any] = {}
    kept, total = schedule.kept, schedule.chains * schedule.iterations
    bar = progress_bar(None, total, "sampling", "it", disable=not progress)
    # A proposal that overflows has no likelihood, and is rejected.
    with bar, np.errstate(all="ignore"):
        for seed in rng.integers(2**63, size=schedule.chains):
            chain = model.chain(y, noise, np.random.default_rng(seed))
            chain.start()
            for iteration in range(schedule.iterations):
                moves = chain.update_scales() if model.alpha < 2 else {}
                moves |= chain.update_noise()
                if iteration >= schedule.burn_in:
                    for name, moved in moves.items():
                        accepted[name] = accepted.get(name, 0) + moved
                if iteration in kept:
                    states.append(chain.state())
                    shared = {"noise_variance": chain.noise, "log_likelihood": chain.log_likelihood}
                    records.append({**states[-1].traced, **shared})
                bar.update()
    columns = {name: np.array([record[name] for record in records]) for name in records[0]}
    trace = {name: v.reshape(schedule.chains, -1, *v.shape[1:]) for name, v in columns.items()}
    proposals = schedule.chains * (schedule.iterations - schedule.burn_in)
    acceptance = {name: np.asarray(times / proposals) for name, times in accepted.items()}
    return Draws(states, trace, acceptance)


def _of_ranks(halves: Array) -> Array:
    chains, draws, *rest = halves.shape
    ranks = rankdata(halves.reshape(chains * draws, *rest), axis=0).reshape(halves.shape)
    scores = ndtri((ranks - 3 / 8) / (chains * draws + 1 / 4))
    within = (scores - scores[:, :1]).var(1, ddof=1).mean(0)  # Exactly 0 if nothing moved.
    between = scores.mean(1).var(0, ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt((draws - 1) / draws + between / within)


def rhat(trace: Array) -> Array:
    """The worse of bulk and tail for (chains, draws, ...): inf if stuck, NaN if too short."""
    if trace.shape[1] < FEWEST_DRAWS:
        return np.full(trace.shape[2:], np.nan)
    half = trace.shape[1] // 2
    halves = np.concatenate([trace[:, :half], trace[:, -half:]])
    distances = np.abs(halves - np.median(halves, axis=(0, 1)))
    worse = np.fmax.reduce(_of_ranks(np.stack([halves, distances], 2)))
    return np.where(np.isnan(worse), np.inf, worse)
