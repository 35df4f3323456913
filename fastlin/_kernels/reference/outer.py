"""Writing out a layer's rows of the Jacobian, from its inputs and its cotangents."""

import torch
from torch import Tensor

from ..dispatch import kernel
from ..matmul import matmul, takes_onednn

#: Entries of a temporary product; small enough to stay in cache until it is copied.
_PIECE = 1 << 20


@kernel(lambda draw: (draw(5, 2, 19, 37), draw(2, 5, 3, 19), draw(5, 3, 37), True))
def outer_sums(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """Write, or `add`, to `out` (N, C, A, B): `left` (C, N, S, A) by `right` (N, S, B), over S.

    `out` has unit stride along either A or B.
    """
    examples, outputs, height, width = out.shape
    put = Tensor.add_ if add else Tensor.copy_
    if height * width < _PIECE // 4:  # small: outputs join the rows of one product per example
        step = max(1, _PIECE // (outputs * height * width))
        for n in range(0, examples, step):
            folded = left[:, n : n + step].permute(1, 2, 0, 3).flatten(2).mT
            product = torch.bmm(folded, right[n : n + step])
            put(out[n : n + step], product.unflatten(1, (outputs, height)))
        return
    for target, a in zip(out.unbind(1), left, strict=True):
        target, a, b = (target, a, right) if target.stride(2) == 1 else (target.mT, right, a)
        if takes_onednn(a, a.shape[1], height, width):
            for one, x, y in zip(target, a, b, strict=True):
                put(one, matmul(x.T, y))
        elif out.is_cpu:  # where baddbmm_ would copy a strided target
            for one, x, y in zip(target, a, b, strict=True):
                one.addmm_(x.T, y, beta=int(add))
        else:
            target.baddbmm_(a.mT, b, beta=int(add))


@kernel(lambda draw: (draw(5, 2, 37), draw(2, 5, 3, 37), draw(5, 3, 37), True))
def entry_sums(out: Tensor, left: Tensor, right: Tensor | None, add: bool) -> None:
    """As `outer_sums` with the entrywise product, into `out` (N, C, A). None stands for ones."""
    terms = left if right is None else left * right
    sums = (terms[:, :, 0] if terms.shape[2] == 1 else terms.sum(2)).transpose(0, 1)
    (out.add_ if add else out.copy_)(sums)
