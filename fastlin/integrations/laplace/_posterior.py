"""laplace-torch's full Gauss-Newton posterior, held as samples instead of a matrix."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from laplace.baselaplace import ParametricLaplace
from laplace.curvature import GGNInterface
from laplace.likelihoods import CategoricalLikelihood, HeteroscedasticGaussianLikelihood, Likelihood
from laplace.utils.heteroscedastic_utils import joins_outputs
from torch import Tensor, nn

from ... import _kernels as kernels
from ..._api.upgrade import upgraded_fingerprint
from ..._data import Batch, one_argument
from ..._jacobian import VECTORS_AT_ONCE, Jacobian, vector_groups
from ..._likelihood import Likelihood as CoreLikelihood
from ..._likelihood import Matrices, SoftmaxHessian, check_loss, labels_of
from ..._model import check_fingerprint, detached, fingerprint, locked, twice_differentiable
from ..._operators import Block, GaussNewton, repeatable_batches
from ..._planner import Linearizer
from ..._runtime.arguments import integer, real
from ..._runtime.errors import FastlinError, bad_gradient
from ..._runtime.memory import require
from ._backend import FastlinGGN
from ._precision import ARRAYS, DATA_STREAM, Precision

#: What `backend_kwargs` may hold, since any other value would ask for another matrix.
_BACKEND_DEFAULTS = {"stochastic": False, "last_layer": False, "subnetwork_indices": None}


class _Drawn(NamedTuple):
    """The samples' offsets from the mean, (T, P), and the hyperparameters that they are for."""

    offsets: Tensor
    factor: float
    prior: Tensor


class _Weights(CoreLikelihood):
    """The Hessians of one of laplace-torch's likelihoods."""

    def __init__(self, theirs: Likelihood) -> None:
        self._theirs = theirs

    def hessian(self, batch: Batch, output: Tensor) -> Matrices | SoftmaxHessian:
        if output.ndim < 2:
            raise FastlinError(
                f"The model's output has shape {tuple(output.shape)}, but laplace-torch reads its "
                "last axis as the outputs of one example. Return (N, 1), and labels of that shape."
            )
        theirs, labels = self._theirs, labels_of(batch, output)
        check_loss(theirs.loss(output, labels), batch)
        if type(theirs) is not CategoricalLikelihood or theirs.weight is not None:
            return Matrices(theirs.output_hessian(output, labels))
        probs = output.softmax(-1)
        if not labels.is_floating_point():
            probs *= (labels != theirs.ignore_index).unsqueeze(-1)
        return SoftmaxHessian(probs)


def _read(key: str, item: Any) -> Batch:
    if isinstance(item, Mapping):
        return Batch(one_argument(item), item.get(key))
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise FastlinError(
            f"The loader gave a {type(item).__name__} that is neither a pair (X, y) nor a mapping. "
            "Pass a DataLoader or a list of batches."
        )
    return Batch(one_argument(item[0]), item[1])


class FastlinLaplace(ParametricLaplace):
    """The posterior of `FullLaplace`, without a stored Jacobian or a P x P matrix.

    Its precision is the prior's plus the likelihood's Gauss-Newton matrix, which weights a
    classifier's Jacobian by the softmax Hessian. `fastlin.fit` does not. Covariances are those of
    `samples` draws, so a variance has a relative standard error of sqrt(2 / samples).

    `fit` takes one pass and keeps the loader. The draws are solved for, in further passes, when
    they are first needed for a prior precision and a noise level.

    `backend_kwargs` may only repeat the back end's defaults. `asdl_fisher_kwargs` has no effect, as
    in `FullLaplace`. The other arguments are laplace-torch's, and:
        samples: How many draws. Memory holds up to six copies of the parameters for each.
        seed: Fixes the draws.
        tolerance: Solving stops once no output's standard deviation can be off by more than this
            share of the true one, and the log determinant by more than its square.
        max_passes: The most passes for either. Stopping there gives a warning.
        memory: As for `fastlin.fit`.
    """

    _key = ("all", "fastlin")

    def __init__(
        self,
        model: nn.Module,
        likelihood: Likelihood | str | nn.Module,
        sigma_noise: float | Tensor = 1.0,
        prior_precision: float | Tensor = 1.0,
        prior_mean: float | Tensor = 0.0,
        temperature: float = 1.0,
        enable_backprop: bool = False,
        dict_key_x: str = "input_ids",
        dict_key_y: str = "labels",
        backend: type[GGNInterface] | GGNInterface | None = None,
        backend_kwargs: dict[str, Any] | None = None,
        asdl_fisher_kwargs: dict[str, Any] | None = None,
        *,
        samples: int = 32,
        seed: int = 0,
        tolerance: float = 0.1,
        max_passes: int = 500,
        memory: float | str | None = None,
    ) -> None:
        # lightning-uq-box builds a copy from the attributes that are named like the arguments.
        if backend is not None and not issubclass(
            backend if isinstance(backend, type) else type(backend), GGNInterface
        ):
            raise FastlinError(
                f"This posterior always uses the Gauss-Newton matrix, and not {backend!r}. Leave "
                "backend out."
            )
        if refused := [
            name
            for name, value in (backend_kwargs or {}).items()
            if name not in _BACKEND_DEFAULTS or value is not _BACKEND_DEFAULTS[name]
        ]:
            raise FastlinError(
                "This posterior always uses the exact Gauss-Newton matrix of the trainable "
                f"parameters, so backend_kwargs cannot set {', '.join(refused)}. Leave that out."
            )
        super().__init__(
            model,
            likelihood,
            sigma_noise,
            prior_precision,
            prior_mean,
            temperature,
            enable_backprop,
            dict_key_x,
            dict_key_y,
            FastlinGGN,
            backend_kwargs,
            asdl_fisher_kwargs,
        )
        self.samples, self.seed = integer("samples", samples), integer("seed", seed, 0, 2**64)
        self.tolerance, self.memory = real("tolerance", tolerance), memory
        self.max_passes = integer("max_passes", max_passes)
        self._linearizer = Linearizer(model, self.params, memory=memory)

    def _init_H(self) -> None:
        #: Draws from N(0, G), for the Gauss-Newton matrix G.
        self.H: Tensor | None = None
        self._precision: Precision | None = None
        self._drawn: _Drawn | None = None
        self._fingerprint = ""

    @joins_outputs
    def fit(self, train_loader: Any, override: bool = True, progress_bar: bool = False) -> None:
        """Take one pass over `train_loader`, whose shuffling and augmentation later ones repeat."""
        if not override:
            raise FastlinError(
                "This posterior stores no matrix to add to, so override=False is not supported. "
                "Fit it to all the data at once."
            )
        self._init_H()
        with locked(self.model):
            self.model.eval()
        read, theirs = partial(_read, self.dict_key_y), cast(Likelihood, self.likelihood)
        batches = repeatable_batches(train_loader, ordered=False, read=read)
        self._linearizer = Linearizer(self.model, self.params, memory=self.memory)
        likelihood, reserved = _Weights(theirs.fit_likelihood), self._state_bytes()
        G = GaussNewton(self._linearizer, batches, likelihood, cache=True, reserved=reserved)
        sketch = G.sweep(partial(self._sketch, G), self.samples)
        if not sketch.sum().isfinite():
            raise bad_gradient("some of the training data")
        self.H = sketch
        self._precision = Precision(
            G, self.H, self.seed, self.tolerance, self.max_passes, progress_bar
        )
        self._fingerprint = fingerprint(self.model)
        self.mean = torch.cat([p.detach().flatten() for p in self.params])
        self.model.output_size = self.n_outputs  # type: ignore[assignment]

    def _state_bytes(self) -> int:
        linearizer, n_params = self._linearizer, self._linearizer.columns.n_params
        needed = ARRAYS * self.samples * n_params * linearizer.adapter.state_dtype.itemsize
        what = f"The state of {self.samples} samples of {n_params:,} parameters"
        remedy = "Use fewer samples, freeze some parameters, or raise `memory`"
        require(needed, linearizer.workload(self.samples, 2).budget, what, remedy)
        return needed

    def _sketch(self, G: GaussNewton, blocks: Iterable[Block]) -> Tensor:
        """J' e for draws e from N(0, W). The same pass sums the loss and counts the data."""
        sketch, top = G.zeros(self.samples, G.n_params), 0
        likelihood = cast(Likelihood, self.likelihood).fit_likelihood
        self.loss, self.n_data, self.n_obs = 0.0, 0, 0
        for block in blocks:
            jacobian, output = block.jacobian, block.jacobian.output
            assert block.batch and isinstance(block.hessian, Matrices | SoftmaxHessian)
            noise = output.new_empty(self.samples, jacobian.n_rows)
            kernels.fill_normal(noise, self.seed, 1.0, 0, top, DATA_STREAM)
            noise = block.hessian.sqrt_times(noise.view(-1, *output.shape)).flatten(1)
            for group in vector_groups(self.samples):
                jacobian.add_vjp_(sketch[group], noise[group])
            top, labels = top + jacobian.n_rows, labels_of(block.batch, output)
            self.loss += likelihood.loss_factor * likelihood.loss(output, labels)
            self.n_data += len(output)
            self.n_obs += likelihood.n_observations(output, labels)
            self.n_outputs = output.shape[-1]
        return sketch

    def explain(self) -> str:
        """How many passes were taken, which schedules and kernels ran, and why."""
        if self._precision is None:
            return self._linearizer.explain()
        return f"{'Passes':<12}{self._precision.G.sweeps}\n{self._precision.G.explain()}"

    def _check_weights(self) -> None:
        self._check_H_init()
        self._fingerprint = upgraded_fingerprint(self._fingerprint, self.model)
        check_fingerprint(self.model, self._fingerprint)

    def _with_data(self) -> Precision:
        if self._precision is None:
            raise FastlinError(
                "A loaded posterior has no training data, so it can predict only with the "
                "hyperparameters that it was saved with. Call fit again."
            )
        return self._precision

    def _hyperparameters(self) -> tuple[Tensor, Tensor]:
        """The Gauss-Newton matrix's factor, and the prior's precision as (1,) or (P,)."""
        prior = torch.as_tensor(self.prior_precision)
        both = self._H_factor, prior if prior.numel() == 1 else self.prior_precision_diag
        if not all(((0 < value) & (value < torch.inf)).all() for value in both):
            raise FastlinError(
                "prior_precision, sigma_noise and temperature must be positive and finite."
            )
        return both

    @joins_outputs
    def _offsets(self) -> Tensor:
        self._check_weights()
        with detached(self._device):
            given, prior = self._hyperparameters()
            factor, drawn = float(given.detach()), self._drawn
            if drawn and drawn.factor == factor and torch.equal(drawn.prior, prior):
                return drawn.offsets
            precision, self._drawn = self._with_data(), None
            start = None if drawn is None else drawn.offsets * drawn.prior.sqrt()
            del drawn
            self._drawn = _Drawn(precision.draw(factor, prior, start), factor, prior.clone())
        return self._drawn.offsets

    def _deviations(self, X: Any) -> tuple[Tensor, Tensor]:
        """The output (B, ..., C), and J D for each offset D, (T, B, ..., C)."""
        offsets = self._offsets()

        def use(jacobian: Jacobian) -> tuple[Tensor, Tensor]:
            moved = torch.cat(
                [jacobian.jvp(offsets[group]) for group in vector_groups(len(offsets))]
            )
            return jacobian.output, moved.view(-1, *jacobian.output.shape)

        if self.enable_backprop:
            output, deviations = self._differentiable(X, offsets)
        else:
            vectors = min(len(offsets), VECTORS_AT_ONCE)
            output, deviations = self._linearizer.at(one_argument(X), use, vectors, 1)
        if str(self.likelihood) == HeteroscedasticGaussianLikelihood.name:
            output, deviations = output.chunk(2, -1)[0], deviations.chunk(2, -1)[0]
        return output, deviations

    @torch.enable_grad()
    def _differentiable(self, X: Any, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `_deviations` through torch.func, so that they are differentiable in `X`."""
        chosen = set(map(id, self.params))
        weights = {name: p.detach() for name, p in self.model.named_parameters() if id(p) in chosen}
        parts = offsets.split([p.numel() for p in weights.values()], 1)
        tangents = {
            name: part.view(len(part), *p.shape).to(p)
            for (name, p), part in zip(weights.items(), parts, strict=True)
        }

        def forward(weights: dict[str, Tensor]) -> Any:
            return torch.func.functional_call(self.model, weights, (X,))

        def push(tangent: dict[str, Tensor]) -> Any:
            return torch.func.jvp(forward, (weights,), (tangent,))

        with locked(self.model), twice_differentiable():
            outputs, deviations = torch.func.vmap(push)(tangents)
        return outputs[0], deviations

    @staticmethod
    def _covariance(deviations: Tensor) -> Tensor:
        """The covariance of the last axis over the draws, whose mean is known to be zero."""
        columns = deviations.movedim(0, -1)
        return columns @ columns.mT / len(deviations)

    def _glm_predictive_distribution(self, X: Any, joint: bool = False) -> tuple[Tensor, Tensor]:
        output, deviations = self._deviations(X)
        if joint:
            output, deviations = output.flatten(), deviations.flatten(1)
        return output, self._covariance(deviations)

    def _glm_predictive_marginals(self, x: Any) -> tuple[Tensor, Tensor]:
        output, deviations = self._deviations(x)
        return output, deviations.square().mean(0)

    def _glm_functional_samples(
        self,
        f_mu: Tensor,
        f_var: Tensor,
        n_samples: int,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        if diagonal_output or 2 * f_mu.shape[-1] <= self.samples:
            return super()._glm_functional_samples(
                f_mu, f_var, n_samples, diagonal_output, generator
            )
        # With few draws for its size, the covariance may have no Cholesky factor.
        noise = f_mu.new_empty(n_samples, *f_mu.shape).normal_(generator=generator)
        return f_mu + Matrices(f_var).sqrt_times(noise)

    def functional_variance(self, Js: Tensor) -> Tensor:
        """The covariance (B, ..., C, C) of each example's outputs, for Jacobians (B, ..., C, P)."""
        self._check_jacobians(Js)
        return self._covariance((Js @ self._offsets().T.to(Js)).movedim(-1, 0))

    def functional_covariance(self, Js: Tensor) -> Tensor:
        """The covariance of all the outputs, (B C, B C)."""
        return self.functional_variance(Js.flatten(0, -2)[None])[0]

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Weights (n_samples, P), as Gaussian mixtures of the draws, whose covariance they have."""
        offsets = self._offsets()
        mixing = offsets.new_empty(n_samples, len(offsets)).normal_(generator=generator)
        mean = torch.as_tensor(self.mean)
        return torch.addmm(mean.to(offsets), mixing, offsets, alpha=len(offsets) ** -0.5).to(mean)

    @joins_outputs
    def square_norm(self, value: Tensor) -> Tensor:
        """(value - mean)' precision (value - mean), in one pass. It can be differentiated once."""
        self._check_weights()
        delta = value - self.mean
        pushed = self._with_data().G.product(delta[None])[0].to(delta)
        curved = (2 * delta - delta.detach()) @ pushed
        return self._H_factor * curved + delta @ (self.prior_precision_diag * delta)

    @property
    @joins_outputs
    def log_det_ratio(self) -> Tensor:
        """An estimate, from as many probes as there are samples."""
        self._check_weights()
        factor, prior = self._hyperparameters()
        if prior.numel() > 1 and prior.requires_grad and torch.is_grad_enabled():
            raise FastlinError(
                "This posterior's marginal likelihood can be differentiated only in a scalar prior "
                "precision. Pass prior_structure='scalar', or detach the prior precision."
            )
        return self._with_data().log_det_ratio(factor, prior)

    @property
    def log_det_posterior_precision(self) -> Tensor:
        return self.log_det_ratio + self.log_det_prior_precision

    def state_dict(self) -> dict[str, Any]:
        """The state, with the draws for the present hyperparameters, and without the data."""
        return super().state_dict() | {"offsets": self._offsets(), "weights": self._fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        factor, prior = self._hyperparameters()
        offsets = state_dict["offsets"].to(self._device).contiguous()
        self._drawn = _Drawn(offsets, float(factor.detach()), prior.detach().clone())
        self._precision, self._fingerprint, self.samples = None, state_dict["weights"], len(offsets)
