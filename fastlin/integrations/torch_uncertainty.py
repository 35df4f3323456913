"""A fastlin posterior as a post-processing step of torch-uncertainty."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .._api.fit import fit
from .._api.posterior import Posterior
from .._runtime.errors import FastlinError, needs

with needs("torch-uncertainty", "torch-uncertainty and lightning"):
    from torch_uncertainty.post_processing import PostProcessing

__all__ = ["FastlinPostProcessing"]


class FastlinPostProcessing(PostProcessing):
    """A post-processing step that gives class probabilities from a calibrated posterior.

    The posterior is calibrated on the data that torch-uncertainty's routine holds out. A model with
    one logit gives two columns, which the routine's binary metrics do not accept.

    Args:
        model: The trained classifier. You can leave it for the routine to set.
        train_data: The data to fit the posterior to, in any form that `fastlin.fit` takes. It must
            differ from the routine's held-out data, since the variance is too small on the data
            that it was fitted to.
        options: Any keyword arguments of `fastlin.fit`.

    Attributes:
        posterior: The calibrated posterior, once `fit` has run.
        trained: Whether `fit` has run for the current model.
    """

    def __init__(self, model: nn.Module | None = None, *, train_data: Any, **options: Any) -> None:
        super().__init__(model)
        try:
            inspect.signature(fit).bind(model, train_data, "classification", **options)
        except TypeError as error:
            raise FastlinError(
                f"The options must be keywords of fastlin.fit, other than the task: {error}."
            ) from error
        self._train_data, self._options = train_data, options
        self.posterior: Posterior | None = None

    def set_model(self, model: nn.Module) -> None:
        """Attach a model. If it differs from the current model, `fit` must run again."""
        if model is not self.model:
            self.posterior, self.trained = None, False
        super().set_model(model)

    def fit(self, dataloader: Any) -> None:
        """Fit the posterior to the training data, and calibrate it on `dataloader`."""
        if self.model is None:
            raise FastlinError("There is no model to fit. Pass one, or call set_model first.")
        self.posterior, self.trained = None, False
        posterior = fit(self.model, self._train_data, "classification", **self._options)
        self.posterior, self.trained = posterior.calibrate(dataloader), True

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the classes' log-probabilities, since the routine applies a softmax to them.

        A model with one logit gives two columns.
        """
        if self.posterior is None:
            raise FastlinError("The posterior has not been fitted. Call fit(dataloader) first.")
        probs = self.posterior.predict(inputs).probs
        if probs.shape[1:] in ((), (1,)):
            probs = torch.column_stack((1 - probs, probs))
        return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()
