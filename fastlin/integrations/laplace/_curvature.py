"""One of laplace-torch's likelihoods, as a root of its Hessian that seeds the rows of J."""

from dataclasses import dataclass, field
from typing import NamedTuple

from laplace.likelihoods import CategoricalLikelihood, Likelihood
from torch import Tensor

from ..._data import Batch
from ..._jacobian import Grouping, Jacobian, MatrixRoot, Root, SoftmaxRoot
from ..._likelihood import Logits, Weights, check_loss, labels_of, square_roots
from ..._runtime.errors import FastlinError


class Counts(NamedTuple):
    """A batch's loss, examples and observations, and the length of its output's last axis."""

    loss: Tensor
    examples: int
    observations: int
    outputs: int
    rows: int


@dataclass(frozen=True)
class Curvature(Logits):
    """Rows whose Gram matrix is the Gauss-Newton matrix of `theirs`, at unit noise."""

    reads_output = keeps_batches = True

    theirs: Likelihood = field(kw_only=True)
    #: Of each batch that has been seen, by its number.
    counts: dict[int, Counts] = field(default_factory=dict)
    output_kind: str | None = "logits"

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return False

    def read(self, batch: Batch) -> Batch:
        return batch

    def weighted(self, batch: Batch, jacobian: Jacobian) -> Weights:
        if (output := jacobian.output).ndim < 2:
            raise FastlinError(
                f"The model's output has shape {tuple(output.shape)}, but laplace-torch reads its "
                "last axis as the outputs of one example. Return (N, 1), and labels of that shape."
            )
        theirs, labels = self.theirs, labels_of(batch, output)
        check_loss(loss := theirs.loss(output, labels), batch)
        sizes = len(output), theirs.n_observations(output, labels), output.shape[-1], output.numel()
        self.counts[batch.number] = Counts(theirs.loss_factor * loss, *sizes)
        return Weights(None, None, None, root=self._root(output, labels))

    def _root(self, output: Tensor, labels: Tensor) -> Root:
        theirs, size = self.theirs, output.shape[-1]
        if type(theirs) is not CategoricalLikelihood or theirs.weight is not None:
            matrices = theirs.output_hessian(output, labels).expand(*output.shape, size)
            roots = square_roots(matrices.reshape(-1, 1, size, size))
            return MatrixRoot(Grouping(size, 1), roots.to(output))
        scales = (probs := output.softmax(-1)).sqrt()
        if not labels.is_floating_point():
            scales *= (labels != theirs.ignore_index).unsqueeze(-1)
        return SoftmaxRoot(Grouping(size, 1), *(t.reshape(-1, size, 1) for t in (probs, scales)))
