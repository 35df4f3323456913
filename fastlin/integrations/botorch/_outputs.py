"""Counting a model's outputs, which BoTorch asks for before it gives any input."""

from contextlib import suppress

import torch

from ..._data import Inputs
from ..._predict import BoundModel
from ..._runtime.errors import FastlinError

#: After the sizes of the model's own tensors, inputs of up to this width are tried.
_WIDEST = 32


def count_outputs(bound: BoundModel) -> int:
    """The outputs for each point, from the first width of input that the model accepts."""
    # The posterior's own would remember how the trial inputs had to be cast.
    trial = BoundModel(bound.model, bound.binding, bound.readout, bound.ranks, bound.memory)
    linearizer, model = trial.checked(), bound.model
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
