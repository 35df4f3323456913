"""laplace-torch's full Gauss-Newton posterior, without its matrix."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from laplace.baselaplace import ParametricLaplace
from laplace.curvature import CurvlinopsGGN, GGNInterface
from laplace.likelihoods import HeteroscedasticGaussianLikelihood, Likelihood
from laplace.utils.heteroscedastic_utils import joins_outputs
from torch import Tensor, nn

from ..._api.upgrade import upgraded_fingerprint
from ..._data import Batch, one_argument, prefetched
from ..._forms import Form
from ..._jacobian import VECTORS_AT_ONCE, Jacobian, vector_groups
from ..._likelihood import Matrices
from ..._model import check_fingerprint, detached, fingerprint, locked, twice_differentiable
from ..._operators import GaussNewton, repeatable_batches
from ..._planner import Linearizer
from ..._predict.moments import moments_of
from ..._runtime.arguments import integer, real
from ..._runtime.errors import FastlinError
from ..._runtime.memory import require
from ..._solvers import Prior
from ._backend import FastlinGGN
from ._curvature import Curvature
from ._one_pass import OnePass
from ._precision import ARRAYS, Precision

#: What `backend_kwargs` may hold, since any other value would ask for another matrix.
_BACKEND_DEFAULTS = {"stochastic": False, "last_layer": False, "subnetwork_indices": None}


class _Drawn(NamedTuple):
    """The samples' offsets from the mean, (T, P), and the hyperparameters that they are for."""

    offsets: Tensor
    factor: float
    prior: Tensor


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
    """The same posterior as `FullLaplace`, without a stored Jacobian or a P x P matrix.

    The posterior's precision is the prior's precision plus the likelihood's Gauss-Newton matrix.
    `fit` computes it in one pass, exactly or from a sketch, as `fastlin.fit` does for a function as
    `task`. That one pass serves any scalar prior precision and any noise, and gives covariances
    without sampling error.

    The posterior also keeps the loader, for further passes. These are needed if the prior differs
    between parameters, or if a sketch could miss `tolerance`. Conjugate gradients then solve for
    `samples` draws, and a variance has a relative standard error of `sqrt(2 / samples)`. A sketch's
    variances have the same error if an example has over 32 outputs, or with `enable_backprop`.

    Arguments that are not listed below are the same as in laplace-torch. `backend_kwargs` may only
    repeat the backend's defaults. As in `FullLaplace`, `asdl_fisher_kwargs` has no effect.

    Args:
        samples: The number of draws. Each takes up to six copies of the parameters in memory.
        seed: The seed of the draws.
        tolerance: The relative error allowed in an output's standard deviation. A sketch is used if
            twice its standard error is within `tolerance`. Further passes stop once the error is
            certain to be within `tolerance`, and the log determinant is within its square.
        max_passes: The most further passes for the draws, and also for the log determinant.
            Reaching this limit gives a warning.
        memory: The memory limit, as for `fastlin.fit`.

    Attributes:
        mean: The trained weights, of shape (P,).
        H: An empty tensor, since no matrix is stored.
        loss: The loss, summed over the training data.
        n_data: The number of training examples.
        n_obs: The number of observations in the training data.
        n_outputs: The number of the model's outputs.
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
        #: Empty once fitted, since no matrix is held.
        self.H: Tensor | None = None
        self._one_pass: OnePass | None = None
        self._precision: Precision | None = None
        self._drawn: _Drawn | None = None
        self._fingerprint = ""

    @joins_outputs
    def fit(self, train_loader: Any, override: bool = True, progress_bar: bool = False) -> None:
        """Fit the posterior in one pass over `train_loader`.

        Any later passes repeat this pass's shuffling and augmentation. `override` must be True.
        """
        if not override:
            raise FastlinError(
                "This posterior stores no matrix to add to, so override=False is not supported. "
                "Fit it to all the data at once."
            )
        self._init_H()
        read, theirs = partial(_read, self.dict_key_y), cast(Likelihood, self.likelihood)
        batches = repeatable_batches(train_loader, ordered=False, read=read)
        curvature, ridge = Curvature(theirs=theirs.fit_likelihood), self._ridge() or 1.0
        prior = Prior(ridge**-0.5, 1.0, self.seed)
        with locked(self.model):
            self.model.eval()
            linearizer = self._linearizer = Linearizer(self.model, self.params, memory=self.memory)
            # Further passes need less memory. Any other fault comes again in the first of them.
            with suppress(FastlinError):
                self._one_pass = OnePass.fit(
                    linearizer, batches, curvature, prior, self.samples, progress_bar
                )
        G = GaussNewton(linearizer, batches, curvature, cache=True, reserved=self._state_bytes())
        settings = self.samples, self.seed, self.tolerance, self.max_passes, progress_bar
        precision = Precision(G, *settings)
        if not (self._one_pass and self._one_pass.serves(ridge, self.tolerance)):
            self._require_memory()
            precision.sketch()
        loss, examples, observations, outputs, _ = zip(*curvature.counts.values(), strict=True)
        self.loss, self.n_data, self.n_obs = sum(loss), sum(examples), sum(observations)
        self.n_outputs, self._precision = outputs[-1], precision
        self._fingerprint = fingerprint(self.model)
        self.mean = torch.cat([p.detach().flatten() for p in self.params])
        self.H = self.mean.new_empty(0)
        self.model.output_size = self.n_outputs

    def _state_bytes(self) -> int:
        linearizer = self._linearizer
        entries = ARRAYS * self.samples * linearizer.columns.n_params
        return entries * linearizer.adapter.state_dtype.itemsize

    def _require_memory(self) -> None:
        """Raise unless conjugate gradients have room."""
        what = f"The state of {self.samples} samples of {self.n_params:,} parameters"
        remedy = "Use fewer samples, freeze some parameters, or raise `memory`"
        require(self._state_bytes(), self._linearizer.budget, what, remedy)

    def explain(self) -> str:
        """Return text that says how many passes were taken, and what ran and why.

        The text names the solver, the schedules and the kernels.
        """
        lines = [f"{'Solver':<12}{self._one_pass.form.distribution}"] if self._one_pass else []
        if self._precision is not None:
            G = self._precision.G
            lines += [f"{'Passes':<12}{len(lines) + G.sweeps}"]
            if G.sweeps:
                return "\n".join([*lines, G.explain()])
        return "\n".join([*lines, self._linearizer.explain()])

    def _check_weights(self, *, in_full: bool = True) -> None:
        """Unless `in_full`, the weights are read only if they show signs of a change."""
        self._check_H_init()
        self._fingerprint = upgraded_fingerprint(self._fingerprint, self.model)
        if in_full:
            check_fingerprint(self.model, self._fingerprint)
        else:
            self._linearizer.refresh(self._fingerprint)

    def _with_data(self) -> Precision:
        if self._precision is None:
            raise FastlinError(
                "A loaded posterior has no training data, which this needs. Call fit again, or "
                "keep the hyperparameters that it was saved with."
            )
        return self._precision

    def _iterative(self) -> Precision:
        precision = self._with_data()
        self._require_memory()
        return precision

    def _hyperparameters(self) -> tuple[Tensor, Tensor]:
        """The Gauss-Newton matrix's factor, and the prior's precision as (1,) or (P,)."""
        prior = torch.as_tensor(self.prior_precision)
        both = self._H_factor, prior if prior.numel() == 1 else self.prior_precision_diag
        if not all(((0 < value) & (value < torch.inf)).all() for value in both):
            raise FastlinError(
                "prior_precision, sigma_noise and temperature must be positive and finite."
            )
        return both

    def _ridge(self) -> float | None:
        """The prior's precision over that factor, if it is one valid number."""
        prior = torch.as_tensor(self.prior_precision).detach().flatten()
        ridge = float(prior[0] / self._H_factor.detach())
        return ridge if 0 < ridge < torch.inf and (prior == prior[0]).all() else None

    def _serving(self, *, runs_model: bool = True) -> OnePass | None:
        """The fit's one pass, if that serves the present hyperparameters.

        It checks the weights: in full, if the caller `runs_model` or must take further passes.
        """
        held, ridge = self._one_pass, self._ridge()
        serving = held if held and ridge and held.serves(ridge, self.tolerance) else None
        self._check_weights(in_full=runs_model or serving is None)
        return serving

    def _form(self) -> Form | None:
        """The posterior at the present hyperparameters, unless that takes further passes."""
        if (held := self._serving()) is None:
            return None
        with detached(self._device):
            factor, prior = self._hyperparameters()
            return held.at(float(factor.detach()), float(prior.detach().flatten()[0]))

    @joins_outputs
    def _offsets(self) -> Tensor:
        form = self._form()
        with detached(self._device):
            given, prior = self._hyperparameters()
            factor, drawn = float(given.detach()), self._drawn
            if drawn and drawn.factor == factor and torch.equal(drawn.prior, prior):
                return drawn.offsets
            if form is not None:
                self._drawn = _Drawn(form.draws(), factor, prior.clone())
                return self._drawn.offsets
            precision, self._drawn = self._iterative(), None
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
        return output, deviations

    def _exact(self, X: Any, joint: bool) -> tuple[Tensor, Tensor] | None:
        """The output, and the covariance of its last axis or all of it, if it takes no draws."""
        if (form := self._form()) is None:
            return None
        if self.enable_backprop:
            if form.distribution.approximate:
                return None
            with locked(self.model), twice_differentiable():
                rows, output = CurvlinopsGGN.jacobians(self.backend, X, enable_backprop=True)
            rows = rows.flatten(0, -2)[None] if joint else rows
            return output, self.functional_variance(rows)
        linearizer, inputs = self._linearizer, one_argument(X)

        def use(jacobian: Jacobian) -> tuple[Tensor, Tensor] | None:
            if not form.projects(jacobian):
                return None
            output, moments = jacobian.output, moments_of(form, jacobian, torch.inf)
            size = output.numel() if joint else output.shape[-1]
            if (found := moments.covariances(size)) is None:
                factor = moments.factor  # which is computed each time that it is read
                assert factor is not None
                found = (roots := factor.rows.unflatten(0, (-1, size))) @ roots.mT
            return output, found.to(output)

        if inputs.is_empty():
            raise FastlinError("The inputs are empty. Pass at least one example.")
        with locked(self.model):
            linearizer.refresh()
            batch = next(prefetched([Batch(inputs, None)], linearizer.adapter.device))
            return linearizer.run(
                lambda: use(linearizer.jacobian(batch, form.workload(linearizer)))
            )

    def _means(self, values: Tensor, *axes: int) -> Tensor:
        """Leave out of these `axes` a heteroscedastic model's variances, which follow its means."""
        if str(self.likelihood) == HeteroscedasticGaussianLikelihood.name:
            for axis in axes:
                values = values.chunk(2, axis)[0]
        return values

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

    @joins_outputs
    def _glm_predictive_distribution(self, X: Any, joint: bool = False) -> tuple[Tensor, Tensor]:
        if (exact := self._exact(X, joint)) is None:
            output, deviations = (self._means(part, -1) for part in self._deviations(X))
            if joint:
                output, deviations = output.flatten(), deviations.flatten(1)
            return output, self._covariance(deviations)
        output, covariance = exact
        if not joint:
            return self._means(output, -1), self._means(covariance.view(*output.shape, -1), -1, -2)
        covariance = self._means(covariance.view(*output.shape, *output.shape), output.ndim - 1, -1)
        output = self._means(output, -1).flatten()
        return output, covariance.reshape(len(output), -1)

    @joins_outputs
    def _glm_predictive_marginals(self, x: Any) -> tuple[Tensor, Tensor]:
        if (exact := self._exact(x, joint=False)) is None:
            output, deviations = self._deviations(x)
            variance = deviations.square().mean(0)
        else:
            output, variance = exact[0], exact[1].diagonal(0, -2, -1).reshape(exact[0].shape)
        return self._means(output, -1), self._means(variance, -1)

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
        """Return the covariance of each example's outputs, of shape (B, ..., C, C).

        `Js` holds the Jacobians, of shape (B, ..., C, P).
        """
        self._check_jacobians(Js)
        if (form := self._form()) is not None:
            rows = Js.flatten(0, -2).to(self._linearizer.adapter.state_dtype)
            roots = form.root(rows).unflatten(0, Js.shape[:-1])
            return (roots @ roots.mT).to(Js)
        return self._covariance((Js @ self._offsets().T.to(Js)).movedim(-1, 0))

    def functional_covariance(self, Js: Tensor) -> Tensor:
        """Return the joint covariance of all the examples' outputs, of shape (B C, B C)."""
        return self.functional_variance(Js.flatten(0, -2)[None])[0]

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Return samples of the weights, of shape (n_samples, P).

        If further passes were needed, each sample is a random combination of the `samples` stored
        draws, with Gaussian coefficients.
        """
        mean = torch.as_tensor(self.mean)
        if self._form() is not None and self._one_pass is not None:
            device = generator.device if generator else "cpu"
            seed = int(torch.randint(2**62, (), generator=generator, device=device))
            with detached(self._device):
                offsets = self._one_pass.draws(n_samples, seed)
            return mean + offsets.to(mean)
        offsets = self._offsets()
        mixing = offsets.new_empty(n_samples, len(offsets)).normal_(generator=generator)
        return torch.addmm(mean.to(offsets), mixing, offsets, alpha=len(offsets) ** -0.5).to(mean)

    @joins_outputs
    def square_norm(self, value: Tensor) -> Tensor:
        """Return `(value - mean)' precision (value - mean)`, from one pass over the data.

        You can differentiate the result once.
        """
        self._check_weights()
        delta = value - self.mean
        pushed = self._with_data().G.product(delta[None])[0].to(delta)
        curved = (2 * delta - delta.detach()) @ pushed
        return self._H_factor * curved + delta @ (self.prior_precision_diag * delta)

    @property
    @joins_outputs
    def log_det_ratio(self) -> Tensor:
        """The log determinant of the posterior's precision, minus that of the prior's precision.

        It comes from the fit's eigenvalues. If further passes are needed, it is estimated from
        `samples` random probes.
        """
        held = self._serving(runs_model=False)  # tuning reads this at every step
        factor, prior = self._hyperparameters()
        if prior.numel() > 1 and prior.requires_grad and torch.is_grad_enabled():
            raise FastlinError(
                "This posterior's marginal likelihood can be differentiated only in a scalar prior "
                "precision. Pass prior_structure='scalar', or detach the prior precision."
            )
        if held is not None:
            return held.log_det_ratio(prior.flatten()[0] / factor.squeeze())
        return self._iterative().log_det_ratio(factor, prior)

    @property
    def log_det_posterior_precision(self) -> Tensor:
        """The log determinant of the posterior's precision, computed from `log_det_ratio`."""
        return self.log_det_ratio + self.log_det_prior_precision

    def state_dict(self) -> dict[str, Any]:
        """Return the posterior's state, without the training data.

        The state includes the draws if the current hyperparameters need them.
        """
        own: dict[str, Any] = {"offsets": None if self._serving() else self._offsets()}
        own |= {"one pass": self._one_pass and self._one_pass.state_dict()}
        own |= {"tolerance": self.tolerance, "weights": self._fingerprint}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the posterior from a state that `state_dict` returned."""
        super().load_state_dict(state_dict)
        self._precision, self._drawn, self._fingerprint = None, None, state_dict["weights"]
        saved, self.tolerance = (
            state_dict.get("one pass"),
            state_dict.get("tolerance", self.tolerance),
        )
        self._one_pass = OnePass.from_state_dict(saved, self._device) if saved else None
        if self._one_pass is not None:
            self.samples = self._one_pass.form.shard.samples
        if (offsets := state_dict["offsets"]) is not None:
            factor, prior = self._hyperparameters()
            offsets, self.samples = offsets.to(self._device).contiguous(), len(offsets)
            self._drawn = _Drawn(offsets, float(factor.detach()), prior.detach().clone())
