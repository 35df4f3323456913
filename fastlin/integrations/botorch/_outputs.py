"""Counting a model's outputs, which BoTorch asks for before it gives any input."""

import copy
from contextlib import suppress

import torch

from ..._api.posterior import Posterior
from ..._data import Inputs
from ..._runtime.errors import FastlinError

#: After the sizes of the model's own tensors, inputs of up to this width are tried.
_WIDEST = 32


def count_outputs(posterior: Posterior) -> int:
    """The outputs for each point, from the first width of input that the model accepts."""
    trial = copy.copy(posterior)
    trial._linearizer = None  # the posterior's own would remember how the inputs had to be cast
    linearizer, model = trial._bound(), posterior._model
    tensors = *model.parameters(), *model.buffers()
    widths = [*(size for tensor in tensors for size in tensor.shape[::-1]), *range(1, _WIDEST + 1)]
    with linearizer.session():
        linearizer.adapter.warns_of_hidden = False
        for width in dict.fromkeys(widths):
            with suppress(FastlinError):
                output = linearizer.adapter.forward(Inputs((torch.full((2, width), 0.5),), {}))
                if output.ndim <= 2 and len(output) == 2:
                    return output[0].numel()
    raise FastlinError(
        "The model's outputs could not be counted. It must take points of shape (N, d), and give "
        "(N,) or (N, m). If it does, pass num_outputs=m."
    )
