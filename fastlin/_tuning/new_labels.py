"""Telling mistakes among an update's labels from true surprises."""

from .._data import Batch, Batches
from .._jacobian import Jacobian
from .._likelihood.named import aligned
from .._likelihood.outliers import NEAREST
from .._predict import Predictor, moments_of

#: If more than this share of the new labels are far out, the data have changed.
_MOST = 0.2


def are_mistakes(predictor: Predictor, batches: Batches) -> bool:
    """Whether the outliers in `batches` are few, and all lie where the posterior is sure."""
    likelihood = predictor.likelihood

    def counted(batch: Batch, jacobian: Jacobian) -> tuple[int, int, int]:
        output, layout = jacobian.output, jacobian.info.layout
        batch, scales = (
            aligned(likelihood.read(batch), layout, output),
            likelihood.scales.on(layout),
        )
        if (wild := likelihood.weighted(batch, jacobian).outliers) is None:
            return output.numel(), 0, 0
        moments = moments_of(predictor.form, jacobian).summarised(None)
        target, gain = likelihood.target(batch, output), scales.gain_at(output)
        assert target is not None and moments.shift is not None and moments.variance is not None
        errors = target.view_as(output) - scales.shift * moments.shift
        sure = errors.abs() > NEAREST * moments.variance.sqrt() * (1 if gain is None else gain)
        return output.numel(), int(wild.sum()), int((wild & sure).sum())

    labels, wild, sure = map(sum, zip(*predictor.each(batches, "checking", counted), strict=True))
    return bool(sure == wild <= _MOST * labels)
