"""The Jacobian, the Gauss-Newton matrix and the tangent kernel, as curvlinops operators.

fastlin computes their products. They compose with curvlinops' own operators, and work in its
solvers and estimators. Below, N is the number of examples, C the number of outputs for each
example, and P the number of parameters.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._data import Batch, one_argument
from .._likelihood import Loss
from .._model import locked
from .._operators import GaussNewton, JacobianProducts, Products, repeatable_batches
from .._planner import Linearizer
from .._runtime.arguments import integer
from .._runtime.errors import FastlinError, needs, warn

with needs("curvlinops", "curvlinops-for-pytorch"):
    from curvlinops._torch_base import PyTorchLinearOperator

__all__ = ["GGNLinearOperator", "JacobianLinearOperator", "KernelLinearOperator"]


def _read(item: Any) -> Batch:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise FastlinError(
            f"The data gave a {type(item).__name__} that is not a pair. Pass a DataLoader or a "
            "list of batches (X, y); for one batch, [(X, y)]."
        )
    return Batch(one_argument(item[0]), item[1] if isinstance(item[1], Tensor) else None)


def _linearizer(model: nn.Module, params: list[Tensor], memory: float | str | None) -> Linearizer:
    if not all(isinstance(p, Tensor) for p in params):
        raise FastlinError("params must hold the model's own parameters, as model.parameters().")
    linearizer = Linearizer(model, params, memory=memory)
    if len(linearizer.columns.names) != len(params) or any(p.is_complex() for p in params):
        raise FastlinError(
            "params holds a parameter twice, or one that is empty or not floating-point. Remove it."
        )
    modal = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
    with locked(model):
        training = any(isinstance(module, modal) and module.training for module in model.modules())
    if training:
        warn(
            "the model is in training mode, but this operator runs it in eval mode, unlike "
            "curvlinops' own. Call model.eval() first."
        )
    return linearizer


class _Space:
    """Tensors of `shapes` with a trailing column axis, and their `places` in fastlin's rows."""

    def __init__(self, shapes: list[torch.Size], places: list[slice]) -> None:
        self.shapes, self._places = shapes, places

    @classmethod
    def of_parameters(cls, linearizer: Linearizer, params: list[Tensor]) -> "_Space":
        """`params` may be in any order."""
        columns, own = linearizer.columns, dict(linearizer.model.named_parameters())
        starts = {id(own[name]): at for name, at in zip(columns.names, columns.starts, strict=True)}
        places = [slice(starts[id(p)], starts[id(p)] + p.numel()) for p in params]
        return cls([p.shape for p in params], places)

    @classmethod
    def of_outputs(cls, J: JacobianProducts) -> "_Space":
        if len({shape[1:] for shape in J.shapes}) > 1:
            raise FastlinError(
                "The model's outputs differ in shape from batch to batch, so they do not stack. "
                "Pad the inputs to one size, or use fastlin.integrations.scipy."
            )
        shape = torch.Size((sum(shape[0] for shape in J.shapes), *J.shapes[0][1:]))
        return cls([shape], [slice(0, J.n_rows)])

    def rows(self, tensors: list[Tensor]) -> Tensor:
        pairs = sorted(zip(self._places, tensors, strict=True), key=lambda pair: pair[0].start)
        return torch.cat([t.detach().reshape(-1, t.shape[-1]).T for _, t in pairs], 1)

    def tensors(self, rows: Tensor) -> list[Tensor]:
        pairs = zip(self._places, self.shapes, strict=True)
        return [rows[:, place].T.reshape(*shape, len(rows)) for place, shape in pairs]


class _Operator(PyTorchLinearOperator):
    """`forward` maps rows of `domain` to rows of `image`, and `backward` is its transpose."""

    def __init__(
        self,
        source: Products,
        domain: _Space,
        image: _Space,
        forward: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(domain.shapes, image.shapes)
        self._source, self._domain, self._image = source, domain, image
        self._forward, self._backward = forward, backward

    @property
    def device(self) -> torch.device:
        """The device on which the products are computed."""
        return self._source.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the products."""
        self._source.linearizer.refresh()
        return self._source.linearizer.adapter.dtype

    def explain(self) -> str:
        """Return text that says which schedules and kernels ran, and why."""
        return self._source.explain()

    def _matmat(self, X: list[Tensor]) -> list[Tensor]:
        rows = self._forward(self._domain.rows(X))
        return self._image.tensors(rows.to(self._source.linearizer.adapter.dtype))

    def _adjoint(self) -> "_Operator":
        if self.SELF_ADJOINT:  # curvlinops' inverses call this directly
            return self
        return _Operator(self._source, self._image, self._domain, self._backward, self._forward)


class JacobianLinearOperator(_Operator):
    """The Jacobian J, of shape (N C, P). It replaces curvlinops' class of the same name.

    `adjoint()` returns the transpose.

    Args:
        model_func: The network, which must be an `nn.Module`. It runs in eval mode.
        params: The parameters to differentiate with respect to, in the order of the columns.
        data: Batches `(X, y)`, which must be the same on every pass. `X` is the model's one
            argument.
        progressbar: Whether to show a progress bar for each pass over the data.
        check_deterministic: Has no effect, since every pass is checked.
        num_data: Has no effect, since the rows are counted.
        batch_size_fn: Has no effect, for the same reason.
        memory: The memory limit, as for `fastlin.fit`.
        cache: Whether to keep the batches' Jacobians while the weights stay the same. They are kept
            only if they fit in half of `memory` and in 1 GiB.
    """

    def __init__(
        self,
        model_func: nn.Module,
        params: Iterable[Tensor],
        data: Iterable[Any],
        progressbar: bool = False,
        check_deterministic: bool = True,
        num_data: int | None = None,
        batch_size_fn: Callable[[Any], int] | None = None,
        *,
        memory: float | str | None = None,
        cache: bool = True,
    ) -> None:
        params = list(params)
        linearizer = _linearizer(model_func, params, memory)
        batches = repeatable_batches(data, ordered=True, read=_read)
        J = JacobianProducts(linearizer, batches, cache=cache, progress=progressbar)
        spaces = _Space.of_parameters(linearizer, params), _Space.of_outputs(J)
        super().__init__(J, *spaces, J.jvp, J.vjp)


class KernelLinearOperator(_Operator):
    """The empirical tangent kernel J J', of shape (N C, N C).

    The arguments are as for `JacobianLinearOperator`.
    """

    SELF_ADJOINT = True

    def __init__(
        self,
        model_func: nn.Module,
        params: Iterable[Tensor],
        data: Iterable[Any],
        progressbar: bool = False,
        *,
        memory: float | str | None = None,
        cache: bool = True,
    ) -> None:
        linearizer = _linearizer(model_func, list(params), memory)
        batches = repeatable_batches(data, ordered=True, read=_read)
        J = JacobianProducts(linearizer, batches, cache=cache, progress=progressbar)
        outputs = _Space.of_outputs(J)
        super().__init__(J, outputs, outputs, J.kernel, J.kernel)


class GGNLinearOperator(_Operator):
    """The Gauss-Newton matrix of `loss_func` over the data, of shape (P, P).

    It replaces curvlinops' class of the same name. As in curvlinops, `block_sizes` must be None.
    The other arguments are as for `JacobianLinearOperator`, with two differences:

    - A loader may shuffle and augment. Its first pass's random draws are used for every product.
    - For a loss with reduction "mean", each batch is weighted by `batch_size_fn(X) / num_data`. By
      default both numbers are found from the data.
    """

    SELF_ADJOINT = True

    def __init__(
        self,
        model_func: nn.Module,
        loss_func: nn.Module,
        params: Iterable[Tensor],
        data: Iterable[Any],
        progressbar: bool = False,
        check_deterministic: bool = True,
        num_data: int | None = None,
        block_sizes: list[int] | None = None,
        batch_size_fn: Callable[[Any], int] | None = None,
        *,
        memory: float | str | None = None,
        cache: bool = True,
    ) -> None:
        if block_sizes is not None:
            raise FastlinError(
                "block_sizes is not supported, as it is not by curvlinops' own GGNLinearOperator. "
                "Make an operator for each block's parameters."
            )
        params, loss = list(params), Loss(loss_func, batch_size_fn)
        examples = None if num_data is None else integer("num_data", num_data)
        linearizer = _linearizer(model_func, params, memory)
        batches = repeatable_batches(data, ordered=False, read=_read)
        G = GaussNewton(linearizer, batches, loss, cache=cache, progress=progressbar)
        space = _Space.of_parameters(linearizer, params)
        product = partial(G.product, mean=loss.averages, examples=examples)
        super().__init__(G, space, space, product, product)
