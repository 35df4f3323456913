"""A regression's noise as a function of the input."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from .._data import Inputs

#: The most columns of a table that are used.
_WIDEST = 512


def columns_of(inputs: Inputs, output: Tensor) -> Tensor:
    """Return the numbers that an example's noise may depend on, (N, F).

    They are a table's first columns, and the mean and the deviation of any larger array of floats,
    such as an image. Inputs go by their shapes, which are the same whether they come by name or by
    position, so those that share one are left out.
    """
    shaped = [t for t in inputs.tensors() if t.ndim and not (t.is_nested or t.is_complex())]
    shaped = [t for t in shaped if t.shape[0] == output.shape[0]]
    kinds = [(t.ndim, int(t.shape[1]) if t.ndim == 2 else 0) for t in shaped]
    found, counts = [output.new_zeros(output.shape[0], 1)], Counter(kinds)
    for _, at in sorted((kind, at) for at, kind in enumerate(kinds) if counts[kind] == 1):
        values, wide = shaped[at], shaped[at].ndim > 2 or shaped[at].shape[1:] > (_WIDEST,)
        if values.layout != torch.strided:
            if wide:
                continue
            values = values.to_dense()
        if values.ndim <= 2:
            found.append(values.reshape(output.shape[0], -1)[:, :_WIDEST].to(output))
        if wide and values.is_floating_point():
            values = values.to(output).flatten(1)
            spread = (values.var(1, correction=0) + 1e-30).sqrt()
            found.append(torch.stack((values.mean(1), spread), 1))
    return torch.cat(found, 1).nan_to_num()


class NoiseProfile(NamedTuple):
    """A factor on the noise, whose logarithm is a weighted sum of K products of two ramps.

    A ramp rises from 0 to 1 along one column, and is flat beyond, so the factor is bounded.
    """

    #: Each ramp's place in `columns_of`, (2K,). Place 0 stands for the output itself.
    places: Tensor
    #: Each ramp's start and slope, (2, 2K).
    ramps: Tensor
    #: For each output, in a shape that broadcasts: the weights, and then the least and the greatest
    #: logarithm in the training data, (..., K + 2).
    weights: Tensor
    #: It has an entry for each column that the training inputs had.
    layout: Tensor

    @property
    def least(self) -> Tensor:
        """The logarithm of each output's least factor."""
        return self.weights[..., -2]

    @property
    def greatest(self) -> Tensor:
        return self.weights[..., -1]

    def at(self, inputs: Inputs, output: Tensor) -> Tensor | None:
        """Return the factor on each entry of `output`, or None for inputs of another shape."""
        dtype, output = output.dtype, output.to(torch.promote_types(output.dtype, torch.float32))
        columns = columns_of(inputs if len(self.layout) > 1 else Inputs((), {}), output)
        places = self.places.to(output.device)
        if columns.shape[1] != self.layout.shape[0]:
            return None
        values = columns[:, places].reshape(output.shape[0], *[1] * (output.ndim - 1), -1)
        values = torch.where(places == 0, output[..., None], values)
        (starts, slopes), weights = self.ramps.to(output), self.weights.to(output)
        first, second = ((values - starts) * slopes).clamp(0, 1).chunk(2, -1)
        logs = (first * second * weights[..., :-2]).sum(-1)
        return logs.clamp(weights[..., -2], weights[..., -1]).exp().to(dtype)
