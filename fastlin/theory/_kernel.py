"""The kernel of a user's model on their data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from .._likelihood import OutputRange, Task, check_unused_labels, likelihood_of, require_logits
from .._model import Columns, ModelAdapter, Params, choose, detached, locked
from .._operators.gram import gram
from .._planner import Linearizer
from .._runtime.arguments import integer, one_of
from .._runtime.errors import FastlinError, warn
from .._runtime.memory import available, require
from .._runtime.ranks import Ranks
from ._energy import FreeEnergy
from ._evidence import Evidence
from ._residuals import Residuals, residuals
from ._sample import draw, thin

Mean = Literal["model", "zero"]

MAX_ROWS = 4096
#: Matrices of the Gram matrix's size that are alive while it is decomposed, besides itself.
_WORKSPACE = 6
_CPU = torch.device("cpu")


@dataclass(eq=False)
class Kernel:
    """A model's Gram matrix on some data, from `empirical_kernel` or `compare_kernels`.

    A kernel's tensors are on the CPU. It holds no reference to the model, which may go on training.

    Attributes:
        gram: The matrix J J' in float64. It has a row for each entry of the output, example by
            example.
        examples: The position in the data of each row's example, counted in the order that the data
            was read.
        subsampled: Whether any of the data was left out.
    """

    gram: Tensor
    examples: Tensor
    subsampled: bool
    _residuals: Residuals | None
    _dtype: torch.dtype
    _explanation: str
    _n_params: int

    def __repr__(self) -> str:
        note = ", subsampled" if self.subsampled else ""
        return f"Kernel({len(self.gram):,} x {len(self.gram):,}{note})"

    @cached_property
    def eigenvalues(self) -> Tensor:
        """The eigenvalues of `gram`, in ascending order. They are never negative."""
        return torch.linalg.eigvalsh(self.gram).clamp(min=0)

    @cached_property
    def _evidence(self) -> Evidence:
        if self._residuals is None:
            raise FastlinError(
                "This kernel was made without a task, so it has no labels to explain. Pass "
                "task='regression', 'classification' or 'multilabel' to empirical_kernel."
            )
        with detached(_CPU):
            return Evidence(*self._residuals.observed(self.gram), self._dtype, self._n_params)

    def free_energy(
        self, *, noise: float | None = None, precision: float | None = None
    ) -> FreeEnergy:
        """Return the `FreeEnergy` of the residuals under a Gaussian process with this kernel.

        An argument that you leave out takes the value that minimises the free energy, and the
        result holds that value. The first call decomposes the Gram matrix, and later calls cost
        almost nothing.

        Args:
            noise: The variance of the observation noise. It may be 0 if the kernel is invertible.
            precision: The prior's precision, which is `1 / prior_std^2`. It may be infinite.
        """
        return self._evidence.free_energy(noise, precision)

    def explain(self) -> str:
        """Return text that says how much data was used, and which schedule and kernels ran."""
        return self._explanation


def measure(
    model: nn.Module,
    data: Any,
    task: Task | None,
    choices: Sequence[Params],
    mean: Mean,
    max_rows: int,
    seed: int,
    batch_size: int | None,
    dtype: torch.dtype,
    memory: float | str | None,
    progress: bool,
) -> list[Kernel]:
    """A kernel for each choice of parameters, all on the same draw from the data."""
    if task is not None:
        likelihood_of(task)
    one_of("mean", mean, ("model", "zero"))
    if dtype not in (torch.float32, torch.float64):
        raise FastlinError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}.")
    max_rows = integer("max_rows", max_rows)
    rng = np.random.default_rng(integer("seed", seed, 0, 2**64))
    with locked(model):
        adapter, names = ModelAdapter(model, dtype), [choose(model, params) for params in choices]
        # Each has an adapter of its own, so that the checks of its first pass see its parameters.
        columns = ["last_layer" if chosen is None else Columns(model, chosen) for chosen in names]
        linearizers = [Linearizer(adapter.model, chosen, dtype, memory) for chosen in columns]
    try:
        budget = linearizers[0].budget
        parts, total = draw(adapter, data, batch_size, max_rows, budget, rng, progress)
    except FastlinError as error:
        if adapter.model is model or not isinstance(error.__cause__, RuntimeError):
            raise
        hint = f"It ran as a copy in {dtype}; if it fixes a dtype of its own, pass that as `dtype`."
        raise FastlinError(f"{error} {hint}") from error.__cause__

    with detached(_CPU):
        examples = torch.cat([p.examples.repeat_interleave(p.output[0].numel()) for p in parts])
        if task is None:
            for part in parts:
                check_unused_labels(part.batch, part.output)
            left, finest = None, torch.arange(len(examples), device="cpu")
        else:
            left = residuals(parts, task, mean == "model")
            finest = left.predictions
        rows = thin([examples, finest], max_rows, rng)
        used = len(examples[rows].unique())
        subsampled = used < total or len(rows) < len(examples)
        examples, left = examples[rows], None if left is None else left.at(rows)
    require(
        (len(choices) + _WORKSPACE) * 8 * len(rows) ** 2,
        available(_CPU),
        f"Decomposing a Gram matrix of {len(rows):,} rows",
        "Lower `max_rows`",
    )
    extent = f"{len(rows):,} outputs of {used:,} of the {total:,} examples"
    if subsampled:
        warn(
            f"the data has more than max_rows={max_rows} outputs, so the kernel is of a random "
            f"subsample: {extent}. Raise `max_rows`, or pass less data."
        )

    def kernel(linearizer: Linearizer) -> Kernel:
        batches, heights = [part.batch for part in parts], [part.output.numel() for part in parts]
        with detached(_CPU):
            matrix, info = gram(linearizer, batches, heights, rows, progress)
        if task in ("classification", "multilabel"):
            seen = OutputRange()
            for part in parts:
                seen.add(part.output, info.ending)
            require_logits(
                seen.kind(Ranks()), task == "classification" and parts[0].output[0].numel() > 1
            )
        explanation = f"{'Data':<12}{extent}\n{linearizer.explain()}"
        return Kernel(
            matrix, examples, subsampled, left, dtype, explanation, linearizer.columns.n_params
        )

    return list(map(kernel, linearizers))


def empirical_kernel(
    model: nn.Module,
    data: Any,
    task: Task | None = None,
    *,
    params: Params = "all",
    mean: Mean = "model",
    max_rows: int = MAX_ROWS,
    seed: int = 0,
    batch_size: int | None = None,
    dtype: torch.dtype = torch.float64,
    memory: float | str | None = None,
    progress: bool = True,
) -> Kernel:
    """Return the Gram matrix of `model`'s Jacobian on `data`, as a `Kernel`.

    The result also gives the matrix's eigenvalues and free energy. The model runs in eval mode, on
    its own device, and is left as it was found.

    The labels must line up with the outputs, so shift a language model's labels first. Labels of
    -100 are skipped. A classifier's residuals are treated as Gaussian, so its best precision does
    not give a `prior_std` for `fastlin.fit`.

    Args:
        model: The trained network, as for `fastlin.fit`.
        data: The data, in any form that `fastlin.fit` takes. It is read once.
        task: How labels become residuals. "regression" gives `y - f(x)`. "classification" and
            "multilabel" give the labels minus the predicted probabilities. Without a task, the data
            needs no labels, and the kernel has no free energy.
        params: The parameters, as for `fastlin.fit`. "all" gives the neural tangent kernel, and
            "last_layer" gives the conjugate kernel.
        mean: The prior's mean: "model" for the model's output, as in `fastlin.fit`, or "zero".
        max_rows: The most rows that the Gram matrix may have. Each output of each example is a row.
            Time grows as the cube of `max_rows`, and memory is about `64 * max_rows**2` bytes
            besides the Jacobians.

            Larger data is subsampled at random, with a warning. Tensors and indexable data sets are
            subsampled by example. Batches that you made, and batches whose examples affect each
            other, are kept or dropped whole.
        seed: The seed of the subsample.
        batch_size: The batch size for data that is not in batches already. The default is 32, or
            more for tensors, if the model is small and its examples do not affect each other.
        dtype: torch.float64, which keeps the small eigenvalues, or torch.float32. A model in
            another dtype is copied.
        memory: The most memory for the Jacobians, as for `fastlin.fit`. A lower limit costs more
            passes.
        progress: Whether to show a progress bar for work that takes more than a moment.

    Raises:
        FastlinError: If the input is bad, or the job does not fit in memory.
    """
    return measure(
        model, data, task, [params], mean, max_rows, seed, batch_size, dtype, memory, progress
    )[0]
